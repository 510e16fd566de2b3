"""A Program as a PyTorch module that can learn: the same roundings, with gradients that pass straight through them.

Its sums are float32 and exact accumulators, so it only guides the training. Every score comes from the fast engine.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.graphs.formats import Format, Minifloat, Signs
from bittrue.graphs.ops import Array, Conv, Lookup, Move, Pool, Product, Shrink, Sum, Transform, compact
from bittrue.graphs.program import Program, Step
from bittrue.graphs.rounding import Rounding
from bittrue.graphs.whole import narrowest, whole
from bittrue.training.windows import convolve, pool

_DIRECTED = {Rounding.FLOOR: torch.floor, Rounding.CEIL: torch.ceil, Rounding.ZERO: torch.trunc}
_FINEST_GAP = 1 / 64  # of the weights' size: finer weights must still move enough to make up for coarse activations
_BIAS_GAP = 0.05  # of the output's size
_FLOAT32_STEPS = 2.0**100  # a wider format's own steps do not fit float32, and are too fine to matter


def _rounded(steps: Tensor, format: Format, rounding: Rounding) -> Tensor:
    if isinstance(format, Signs) and not format.ternary:
        return torch.where(steps + (torch.rand_like(steps) * 2 - 1) * (rounding is Rounding.STOCHASTIC) < 0, -1.0, 1.0)
    size = (
        torch.exp2((torch.frexp(steps)[1] - format.precision).clamp(min=0).to(steps.dtype))
        if format.precision
        else None
    )
    whole = steps if size is None else steps / size
    if rounding is Rounding.STOCHASTIC:
        whole = torch.floor(whole + torch.rand_like(whole))
    else:
        whole = _DIRECTED.get(rounding, torch.round)(whole)
    values = whole if size is None else whole * size
    return (
        values * (values.abs() >= format.least) if isinstance(format, Minifloat) and not format.subnormals else values
    )


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(context: object, steps: Tensor, format: Format, rounding: Rounding) -> Tensor:
        return _rounded(steps, format, rounding)

    @staticmethod
    def backward(context: object, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0], None, None


_round: Callable[[Tensor, Format, Rounding], Tensor] = _Round.apply


def _unit(format: Format, scale: float) -> float:
    """What one of this module's numbers is worth in a format's steps: 1, or for a huge range, 1 in real terms."""
    return 1.0 if format.high < _FLOAT32_STEPS else 1 / scale


def _quantized(numbers: Tensor, format: Format, rounding: Rounding, unit: float) -> Tensor:
    if unit == 1:
        return _round(numbers, format, rounding)
    return (_round(numbers.double() * unit, format, rounding) / unit).float()


class Layer(nn.Module):
    """One step, on NCHW tensors. A Conv's shadow weights and a correction to its bias are the parameters."""

    gain: Tensor
    offset: Tensor
    constant: Tensor
    slopes: Tensor
    reach: Tensor

    def __init__(self, step: Step, shadow: Array | None, weight_rounding: Rounding) -> None:
        super().__init__()
        self.step, self.weight_rounding, op, r = step, weight_rounding, step.op, step.requantizer
        self.unit, units = _unit(step.format, step.scale), np.array([_unit(x.format, x.scale) for x in step.inputs])
        self.worth = np.ldexp(r.multiplier.astype(np.float64), -r.shift) / self.unit
        gain, constant = self.worth * units[0], np.zeros(1)
        match op:
            case Conv(weights):
                assert step.weight_format and step.weight_scales is not None
                values = weights.astype(np.float64) if shadow is None else shadow
                # The parameters count in the gaps between neighbouring values, so that one rate suits every format.
                size = np.sqrt(np.square(values).mean(axis=(1, 2, 3), keepdims=True))
                reach = (size * max(2.0 ** (0.5 - (step.weight_format.precision or 99)), _FINEST_GAP)).clip(min=1)
                self.register_buffer(
                    "reach", torch.tensor(reach, dtype=torch.float64 if reach.max() > 1e20 else torch.float32)
                )
                first_values = torch.tensor((values / reach).transpose(0, 3, 1, 2), dtype=torch.float32)
                self.weights = nn.Parameter(first_values, requires_grad=not op.fixed)
                self.correction = nn.Parameter(torch.zeros(step.shape[2], 1, 1))
                self.size = 1.0  # what the correction counts in; set by `Network.calibrate`
                gain = gain * reach.ravel() * np.ldexp(1.0, step.datapath.lift if step.datapath else 0)
            case Sum(gains):
                constant = gains * units[:, None] * (largest := np.abs(self.worth).max() or 1)
                gain = self.worth / largest
            case Product():
                gain = gain * units[1]
            case Lookup(table, first):
                x = step.inputs[0]
                ordinals = np.arange(first, first + table.size)
                places = (x.format.from_ordinal(ordinals) if isinstance(x.format, Minifloat) else ordinals) / units[0]
                constant, gain = np.stack([places, table / self.unit]), self.worth * self.unit
                # Across several codes, since a table is a staircase.
                ahead, behind = (
                    np.clip(np.arange(table.size) + side * max(table.size // 128, 1), 0, table.size - 1)
                    for side in (1, -1)
                )
                self._keep("slopes", (constant[1, ahead] - constant[1, behind]) / (places[ahead] - places[behind]))
            case Transform(matrix=matrix):
                constant = matrix.astype(np.float64)
            case Shrink(gains, thresholds):
                largest, each = np.abs(self.worth).max() or 1, units[:, None, None]
                constant, gain = np.stack([gains * each * largest, thresholds / each]), self.worth / largest
            case Move():
                constant, gain = op.index([x.size for x in step.inputs]), self.worth * units[op.sources()]
        self._keep("constant", constant)
        self._keep("gain", compact(gain).transpose(2, 0, 1))
        self._keep(
            "offset",
            compact(step.bias * self.worth + np.ldexp(r.offset.astype(np.float64), -r.shift) / self.unit).transpose(
                2, 0, 1
            ),
        )

    def _keep(self, name: str, array: Array) -> None:
        self.register_buffer(
            name,
            torch.tensor(array if array.dtype.kind == "i" else array.clip(-3e38, 3e38).astype(np.float32)),
            persistent=False,
        )

    def forward(self, inputs: list[Tensor]) -> Tensor:
        step, x, r = self.step, inputs[0], self.step.requantizer
        match step.op:
            case Conv(_, window, groups):
                assert step.weight_format
                rounding = self.weight_rounding if self.training and not step.op.fixed else Rounding.EVEN
                weights = (_round(self._steps(), step.weight_format, rounding) / self.reach).float()
                # The gain is the same at every position, so it goes into the weights, which are far fewer.
                uniform = self.gain.shape[1:] == (1, 1)
                weights = weights * self.gain.reshape(-1, 1, 1, 1) if uniform else weights
                y = convolve(x, weights, None, window, groups)
                y = (y if uniform else y * self.gain) + (self.offset + self.correction * self.size)
            case Pool():
                y = pool(x, step.op)
            case Sum():
                y = sum(
                    (term * gain[:, None, None] for term, gain in zip(inputs[1:], self.constant[1:], strict=True)),
                    x * self.constant[0, :, None, None],
                )
            case Product():
                y = x * inputs[1]
            case Lookup():
                index = torch.bucketize(x.detach().contiguous(), self.constant[0]).clamp(max=len(self.slopes) - 1)
                y = self.constant[1][index] + self.slopes[index] * (x - x.detach())
            case Transform(axis=axis):
                y = x @ self.constant.T if axis else self.constant @ x
            case Shrink():
                terms = zip(inputs, *self.constant, strict=True)
                y = reduce(torch.add, (gain * (z - z.clamp(-threshold, threshold)) for z, gain, threshold in terms))
            case Move():
                flat = [x.new_zeros(len(x), 1), *(part.permute(0, 2, 3, 1).flatten(1) for part in inputs)]
                y = torch.cat(flat, dim=1)[:, self.constant].permute(0, 3, 1, 2)
        if step.only_picks:
            return y
        y = y if isinstance(step.op, Conv) else torch.addcmul(self.offset, y, self.gain)
        low, high = (max(min(end / self.unit, 3e38), -3e38) for end in (r.low, r.high))
        y = _quantized(y.clamp(low, high), step.format, r.rounding, self.unit)
        return torch.remainder(y - step.format.low, 2.0**step.format.bits) + step.format.low if step.format.wrap else y

    def _steps(self) -> Tensor:
        assert self.step.weight_format
        return (self.weights * self.reach).clamp(
            float(self.step.weight_format.low), float(self.step.weight_format.high)
        )

    @torch.no_grad()
    def settle(self, pull: float) -> None:
        """Keep shadow weights within the format, and move each a share `pull` of the way to its rounded value.

        Otherwise those that hardly matter drift to a boundary, and flip back and forth there, which is only noise.
        """
        if format := self.step.weight_format:
            steps = self._steps()
            self.weights.copy_(
                torch.lerp(steps, _rounded(steps, format, Rounding.EVEN).to(steps.dtype), pull) / self.reach
            )

    def learnt(self) -> Step:
        step = self.step
        if not (isinstance(step.op, Conv) and step.weight_format):
            return step
        steps = self.weights.detach().cpu().numpy().astype(np.float64) * self.reach.cpu().numpy()
        weights = narrowest(step.weight_format.round(steps)).transpose(0, 2, 3, 1).copy()
        correction = self.correction.detach().cpu().numpy().ravel() * self.size
        added = np.divide(
            correction,
            self.worth,
            out=np.zeros(np.broadcast_shapes(correction.shape, self.worth.shape)),
            where=self.worth != 0,
        )
        return replace(step, op=replace(step.op, weights=weights), bias=compact(whole(step.bias + np.rint(added))))


class Network(nn.Module):
    """`shadows` may give a Conv step's first shadow weights, in steps. They must round to its own."""

    def __init__(self, program: Program, shadows: Mapping[str, Array], weight_rounding: Rounding) -> None:
        super().__init__()
        self.program = program
        self.layers = [Layer(step, shadows.get(step.name), weight_rounding) for step in program.steps]
        self.registered = nn.ModuleList(self.layers)

    def forward(self, encoded: Mapping[str, Array]) -> dict[str, Tensor]:
        """Every tensor, as this module's numbers in NCHW, from what `Program.encode` gives."""
        device, values = next(self.buffers(), torch.zeros(0)).device, {}
        for x in (source.tensor for source in self.program.inputs):
            numbers = np.asarray(encoded[x.name] / _unit(x.format, x.scale), np.float32)
            values[x.name] = torch.from_numpy(numbers).to(device).permute(0, 3, 1, 2)
        for layer in self.layers:
            values[layer.step.name] = layer([values[x.name] for x in layer.step.inputs])
        return values

    def outputs(self, encoded: Mapping[str, Array]) -> dict[str, Tensor]:
        """The real values of the output tensors, before any Softmax, as (samples, height, width, channels)."""
        values, tensors = self(encoded), self.program.tensors
        worth = {
            p.tensor: _unit(tensors[p.tensor].format, tensors[p.tensor].scale) * tensors[p.tensor].scale
            for p in self.program.outputs
        }
        return {name: values[name].permute(0, 2, 3, 1) * scale for name, scale in worth.items()}

    @torch.no_grad()
    def calibrate(self, encoded: Mapping[str, Array]) -> None:
        values = self.eval()(encoded)
        for layer in self.layers:
            layer.size = values[layer.step.name].double().square().mean().sqrt().item() * _BIAS_GAP or 1.0

    def learnt(self) -> Program:
        tensors, steps = {source.tensor.name: source.tensor for source in self.program.inputs}, []
        for layer in self.layers:
            steps.append(replace(layer.learnt(), inputs=tuple(tensors[x.name] for x in layer.step.inputs)))
            tensors[layer.step.name] = steps[-1].output
        return replace(self.program, steps=tuple(steps))
