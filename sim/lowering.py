"""From a calibrated Graph and a Plan to a Program, one node after another."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bittrue.graphs.errors import InputError
from bittrue.graphs.evaluate import apply
from bittrue.graphs.formats import Fixed, Grid
from bittrue.graphs.graph import Function, Node
from bittrue.graphs.ops import Array, Conv, Lookup, Move, Product, Sum, compact
from bittrue.graphs.plan import LayerPlan, Plan
from bittrue.graphs.program import MAX_SUM_BITS, Op, Program, Requantizer, Step, Tensor
from bittrue.graphs.progress import progress
from bittrue.graphs.samples import fingerprints
from bittrue.sim.calibration import Calibration
from bittrue.sim.choices import Choices
from bittrue.sim.constants import as_fraction
from bittrue.sim.engine import run_step
from bittrue.sim.inputs import lower_input
from bittrue.sim.weights import COMPENSATED_BELOW, as_codes, round_weights

_MAX_TABLE = 2**20
_GIVEN_GAIN_BITS = 22  # about what the float32 scales of a quantised model hold
_ENOUGH_FOR_A_MEAN = 16


@dataclass(frozen=True)
class _Sums:
    """An integer primitive, whose result stands for `result * unit + offset`."""

    op: Op
    unit: Array
    offset: Array
    weight_format: Fixed | None = None
    weight_scales: Array | None = None


def lower(calibration: Calibration, plan: Plan, threads: int | None = None) -> Program:
    return _Lowering(calibration, plan, threads).program()


class _Lowering:
    def __init__(self, calibration: Calibration, plan: Plan, threads: int | None) -> None:
        self.calibration, self.plan, self.threads = calibration, plan, threads
        self.graph = calibration.graph
        self.choices = Choices(self.graph, plan)
        self.tensors: dict[str, Tensor] = {}
        self.codes: dict[str, Array] = {}  # of the calibration samples, while a later layer's rounding needs them
        self.chosen: dict[str, LayerPlan] = {}

    def program(self) -> Program:
        graph = self.graph
        inputs = tuple(lower_input(port, self.calibration, self.choices) for port in graph.inputs)
        self.tensors = {source.tensor.name: source.tensor for source in inputs}
        self.codes = {i.tensor.name: i.port.store(i.encode(self.calibration.samples[i.port.name])) for i in inputs}
        last_to_need_codes = max((number for number, node in enumerate(graph.nodes) if self._is_tuned(node)), default=0)
        steps = []
        with progress("Quantising", len(graph.nodes)) as advance:
            for number, node in enumerate(graph.nodes):
                try:
                    steps.append(step := self._step(node, tuple(self.tensors[name] for name in node.inputs)))
                except ValueError as error:
                    raise InputError(
                        f"{node.name!r} cannot be quantised: {error}. Choose other formats for it."
                    ) from error
                self.tensors[node.name] = step.output
                if number < last_to_need_codes:
                    self.codes[node.name] = run_step(step, self.codes, self.threads)
                    for name in graph.last_reads[node.name]:
                        del self.codes[name]
                advance(1)
        # Formats are written out layer by layer, so the settings that led to them are spent.
        plan = Plan(
            rounding=self.plan.rounding,
            calib_samples=self.plan.calib_samples,
            seed=self.plan.seed,
            preprocessing=self.plan.preprocessing,
            inputs={i.port.name: i.tensor.format.at(i.tensor.scale) for i in inputs if _is_plain(i.tensor)},
            layers={name: layer for name, layer in self.chosen.items() if layer != LayerPlan()},
        )
        return Program(inputs, tuple(steps), graph.outputs, plan.to_toml(), fingerprints(self.calibration.samples))

    def _is_tuned(self, node: Node) -> bool:
        return (
            isinstance(node.op, Conv) and not node.weight_format and self.choices.weights(node).bits < COMPENSATED_BELOW
        )

    def _step(self, node: Node, inputs: tuple[Tensor, ...]) -> Step:
        x, layer = inputs[0], self.choices.layer(node)
        alike = all((other.format, other.scale) == (x.format, x.scale) for other in inputs)
        untouched = not (node.is_scaled or node.is_clipped or node.grid or layer.activations)
        if node.selects and alike and untouched and not isinstance(node.op, Function):
            return Step(node.name, node.op, inputs, Requantizer(x.format.low, x.format.high), x.format, x.scale)
        step = self._lookup(node, node.op, x) if isinstance(node.op, Function) else self._arithmetic(node, inputs)
        self.chosen[node.name] = replace(
            layer,
            weights=self.choices.weights(node) if isinstance(node.op, Conv) and not node.weight_format else None,
            activations=None if node.grid else step.format.at(step.scale),
        )
        return step

    def _lookup(self, node: Node, function: Function, x: Tensor) -> Step:
        if x.high - x.low >= _MAX_TABLE:
            raise ValueError(f"its input is {x.format}, and a function takes at most 20 bits")
        values = function.apply(np.arange(x.low, x.high + 1) * x.scale) * node.gain.item() + node.offset.item()
        values = values.clip(node.low, node.high)
        if not np.isfinite(values).all():
            raise ValueError("it is NaN or infinite for some of its input's codes")
        format, grid = self._output(node, (values.min(), values.max()), None)
        table = as_codes(grid.codes(values), format)
        return Step(node.name, Lookup(table, x.low), (x,), Requantizer(format.low, format.high), format, grid.scale)

    def _arithmetic(self, node: Node, inputs: tuple[Tensor, ...]) -> Step:
        sums = self._sums(node, inputs)
        described: dict[str, Any] = {"weight_format": sums.weight_format, "weight_scales": sums.weight_scales}
        bare = Step(node.name, sums.op, inputs, Requantizer(0, 0), Fixed(2), **described)
        unit, offset, bias = compact(sums.unit), sums.offset, bare.bias
        with np.errstate(all="ignore"):
            in_units = np.where(unit != 0, offset / unit, 0)
        on_grid = np.allclose(in_units, np.rint(in_units), rtol=2e-7, atol=1e-6) and bool(unit.all())
        # A layer's bias starts its accumulator. Only a quantised model's, if between two steps, waits for the
        # requantiser.
        is_bias = isinstance(node.op, Conv) and (on_grid or not node.weight_format)
        if is_bias and np.abs(in_units).max() < 2.0 ** (MAX_SUM_BITS - 2):
            bare = replace(bare, bias=(bias := compact(np.rint(in_units)).astype(np.int64)))
            offset, on_grid = np.zeros((1, 1, 1)), True
        ends = [end * unit + offset for end in bare.sum_range]
        low, high = np.clip([np.minimum(*ends).min(), np.maximum(*ends).max()], node.low, node.high).tolist()
        format, grid = self._output(node, (low, high), abs(unit.item()) if on_grid and unit.size == 1 else None)
        bits = min(self._gain_bits(format.bits), MAX_SUM_BITS - 3 - bare.accumulator.bits)
        multiplier, added, shift = as_fraction(unit / grid.scale, offset / grid.scale, max(bits, 1))
        lowest, highest = grid.codes(np.array([node.low, node.high])).astype(np.int64).tolist()
        requantizer = Requantizer(lowest, highest, shift, multiplier, added, grid.rounding, grid.precision)
        return Step(node.name, sums.op, inputs, requantizer, format, grid.scale, bias, **described)

    def _width(self, node: Node) -> int:
        if format := self.choices.activations(node):
            return format.bits
        floor = self.tensors[node.inputs[0]].format.bits if self.choices.is_normalised_input(node) else 0
        return max(self.choices.bits(node.name), floor)

    def _gain_bits(self, width: int) -> int:
        return _GIVEN_GAIN_BITS if self.graph.is_quantized else min(width + 4, _GIVEN_GAIN_BITS)

    def _output(self, node: Node, bounds: tuple[float, float], exact: float | None) -> tuple[Fixed, Grid]:
        """The format of a node's output. No value passes `bounds`, and all are multiples of `exact` if it is given."""
        if node.grid:
            lowest, highest = node.grid.codes(np.array([node.low, node.high])).astype(np.int64).tolist()
            return Fixed.holding(lowest, highest), node.grid
        choices = self.choices
        format = choices.activations(node) or Fixed(self._width(node), signed=bounds[0] < 0)
        exact_fits = exact and format.low <= round(bounds[0] / exact) and round(bounds[1] / exact) <= format.high
        if format.fraction is not None:
            scale = 2.0**-format.fraction
        elif exact and exact_fits and (self.graph.is_quantized or math.frexp(exact)[0] == 0.5):
            scale = exact
        else:
            final = choices.carried_to(node.name)
            scale = self.calibration.spreads[final].best_scale(
                format, bounds if final == node.name else (-math.inf, math.inf)
            )
        return Fixed(format.bits, format.signed), Grid(scale, format.low, format.high, choices.rounding(node))

    def _sums(self, node: Node, inputs: tuple[Tensor, ...]) -> _Sums:
        scales, op = np.array([x.scale for x in inputs]), node.op
        match op:
            case Conv() if node.weight_format:
                codes = replace(op, weights=as_codes(op.weights, node.weight_format))
                weight_scales = np.broadcast_to(node.gain.ravel(), len(op.weights)).copy()
                return _Sums(codes, scales * node.gain, node.offset, node.weight_format, weight_scales)
            case Conv():
                return self._rounded(node, op, inputs[0])
            case Sum(gains) if len(inputs) == 1:
                return _Sums(Sum(np.ones((1, 1), np.int64)), gains * scales * node.gain, node.offset)
            case Sum(gains):
                # All that can go into the gains does, so that the requantiser only has to shift.
                inner = node.gain if node.gain.shape[:2] == (1, 1) else np.ones((1, 1, 1))
                gains = gains * scales[:, None] * inner
                unit = np.ldexp(math.frexp(node.grid.scale)[0] if node.grid else 1.0, np.frexp(np.abs(gains).max())[1])
                width = max(self._width(node), *(x.format.bits for x in inputs))
                whole, _, shift = as_fraction(gains / unit, np.zeros((1, 1, 1)), self._gain_bits(width))
                whole = np.broadcast_to(whole[0], (len(inputs), whole.shape[2]))
                outer = 1.0 if inner is node.gain else node.gain
                return _Sums(Sum(whole.copy()), np.ldexp(unit, -shift) * outer, node.offset)
            case Product():
                return _Sums(op, scales.prod() * node.gain, node.offset)
            case Move():
                return _Sums(op, scales[op.sources()] * node.gain, node.offset)
        assert not isinstance(op, Function)
        return _Sums(op, scales * node.gain, node.offset)

    def _rounded(self, node: Node, conv: Conv, x: Tensor) -> _Sums:
        format, spreads, offset = self.choices.weights(node), self.calibration.spreads, node.offset
        real = replace(conv, weights=conv.weights * node.gain.astype(np.float32).reshape(-1, 1, 1, 1))
        # Steps far finer than the output can show would only widen the bias and the accumulator.
        largest = np.broadcast_to(
            np.maximum(np.abs(offset).max(axis=(0, 1)), spreads[node.name].peak), len(conv.weights)
        )
        spare = min(format.bits + x.format.bits + 10, MAX_SUM_BITS - 8)
        finest = np.ldexp(1.0, (np.frexp(largest / x.scale + 1e-30)[1] - spare).clip(-120, 120))
        inputs = self.codes[x.name] if self._is_tuned(node) else None
        codes, scales = round_weights(real, format, finest, inputs)
        rounded = replace(conv, weights=codes)
        if inputs is not None and len(inputs) * node.shape[0] * node.shape[1] >= _ENOUGH_FOR_A_MEAN:
            # The bias takes up the mean error of this layer's weights, and of all that came before.
            meant = apply(real, [spreads[x.name].mean[None]])
            got = apply(rounded, [inputs.mean(axis=0, keepdims=True)]) * scales * x.scale
            offset = offset + (meant - got).mean(axis=(0, 1, 2))
        return _Sums(rounded, scales * x.scale, offset, Fixed(format.bits, format.signed), scales)


def _is_plain(tensor: Tensor) -> bool:
    """Whether a format alone describes it, which is not so for some inputs that the model itself quantises."""
    format = tensor.format.at(tensor.scale)
    return format.fraction is not None and format.bits > 1 and (tensor.low, tensor.high) == (format.low, format.high)
