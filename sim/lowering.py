"""From a calibrated Graph and a Plan to a Program, one node after another."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bittrue.graphs.errors import InputError
from bittrue.graphs.evaluate import apply
from bittrue.graphs.formats import Fixed, Format, Grid, Minifloat, Scaled
from bittrue.graphs.graph import Function, Graph, Node
from bittrue.graphs.ops import Array, Conv, Lookup, Move, Product, Shrink, Sum, Transform, compact, require
from bittrue.graphs.plan import LayerPlan, Plan
from bittrue.graphs.program import Op, Program, Requantizer, Step, Tensor
from bittrue.graphs.progress import progress
from bittrue.graphs.samples import fingerprints
from bittrue.graphs.whole import narrowest, whole
from bittrue.sim.calibration import UNBOUNDED, Bounds, Calibration
from bittrue.sim.choices import Choices
from bittrue.sim.constants import as_fraction, as_gains, significant
from bittrue.sim.datapaths import with_datapath
from bittrue.sim.engine import run_step
from bittrue.sim.functions import choose_series
from bittrue.sim.inputs import lower_input
from bittrue.sim.weights import gains_from_inputs, round_weights

OPERAND = ":operand"
"""Ends the name of the step that rounds a skip path's wide tensor again, for the multipliers."""

_MAX_TABLE = 2**20
_GIVEN_GAIN_BITS = 22  # about what the float32 scales of a quantised model hold
_BIAS_BITS = 40
_ENOUGH_FOR_A_MEAN = 16


@dataclass(frozen=True)
class _Sums:
    """A primitive with whole constants, whose result stands for `result * unit + offset`."""

    op: Op
    unit: Array
    offset: Array
    weight_format: Format | None = None
    weight_scales: Array | None = None


def source_of(step: Step, graph: Graph) -> str:
    """The name of the node that a step came from."""
    return step.name if step.name in graph.named else step.name.removesuffix(OPERAND)


def lower(calibration: Calibration, plan: Plan, threads: int | None = None) -> Program:
    return _Lowering(calibration, plan, threads).program()


class _Lowering:
    def __init__(self, calibration: Calibration, plan: Plan, threads: int | None) -> None:
        self.calibration, self.plan, self.threads = calibration, plan, threads
        self.graph, self.spreads = calibration.graph, calibration.spreads
        self.choices = Choices(self.graph, plan)
        self.tensors: dict[str, Tensor] = {}
        self.values: dict[str, Array] = {}  # on the calibration samples, while a later layer's rounding needs them
        self.chosen: dict[str, dict[str, Any]] = {node.name: {} for node in self.graph.nodes}

    def program(self) -> Program:
        graph, samples = self.graph, self.calibration.samples
        inputs = tuple(lower_input(port, self.calibration, self.choices) for port in graph.inputs)
        self.tensors = {source.tensor.name: source.tensor for source in inputs}
        self.values = {i.tensor.name: i.port.store(i.encode(samples[i.port.name])) for i in inputs}
        last_to_need_values = max((n for n, node in enumerate(graph.nodes) if self._is_tuned(node)), default=0)
        exact: list[Step] = []
        with progress("Quantising", len(graph.nodes)) as advance:
            for number, node in enumerate(graph.nodes):
                with _blaming(node.name):
                    for step in self._steps(node, number):
                        exact.append(step)
                        self.tensors[step.name] = step.output
                        if number < last_to_need_values:
                            self.values[step.name] = run_step(step, self.values, self.threads)
                for name in graph.last_reads[node.name]:
                    self.values.pop(name, None), self.values.pop(name + OPERAND, None)
                advance(1)
        pinned = {i.port.name: i.tensor.format.at(i.tensor.scale) for i in inputs if _is_plain(i.tensor)}
        steps = tuple(self._with_datapaths(exact))
        return Program(inputs, steps, graph.outputs, self._written_plan(pinned).to_toml(), fingerprints(samples))

    def _with_datapaths(self, steps: list[Step]) -> Iterator[Step]:
        """Last, so that asking for one changes nothing else. It does change what is proven of later tensors."""
        for step in steps:
            inputs = tuple(self.tensors[x.name] for x in step.inputs)
            with _blaming(step.name):
                step = step if inputs == step.inputs else replace(step, inputs=inputs)
                if isinstance(step.op, Conv) and (datapath := self.choices.datapath(self.graph.named[step.name])):
                    step = with_datapath(step, *datapath)
            self.tensors[step.name] = step.output
            yield step

    def _written_plan(self, inputs: dict[str, Format]) -> Plan:
        """Formats stand layer by layer, so the settings that led to them are spent."""
        spent: dict[str, Any] = dict.fromkeys(("weights", "weight_bits", "activations", "act_bits"))
        layers = {
            name: replace(self.choices.layer(node), **spent | self.chosen[name])
            for name, node in self.graph.named.items()
        }
        kept = {name: layer for name, layer in layers.items() if layer != LayerPlan()}
        return replace(self.plan, **spent, bits=None, scheme=None, input=None, inputs=inputs, layers=kept)

    def _is_tuned(self, node: Node) -> bool:
        is_rounded = isinstance(node.op, Conv) and not node.weight_format and not self.choices.is_literal
        return is_rounded and gains_from_inputs(self.choices.weights(node))

    def _steps(self, node: Node, number: int) -> Iterator[Step]:
        choices = self.choices
        narrow = {name for name in node.inputs if name in choices.splits and choices.leads_to_multipliers(node)}
        inputs = tuple(self.tensors[name + OPERAND * (name in narrow)] for name in node.inputs)
        x, is_split = inputs[0], node.name in choices.splits
        alike = all((other.format, other.scale) == (x.format, x.scale) for other in inputs)
        pinned = choices.layer(node).skip not in (None, x.format.at(x.scale)) if is_split else choices.is_pinned(node)
        if node.selects and alike and not (node.is_scaled or node.is_clipped or node.grid or pinned):
            assert not isinstance(node.op, Function)
            step = Step(node.name, node.op, inputs, Requantizer(x.format.low, x.format.high), x.format, x.scale)
        else:
            step = (
                self._lookup(node, x) if isinstance(node.op, Function) else self._arithmetic(node, inputs, 2 * number)
            )
            if not (node.grid or is_split):
                self.chosen[node.name]["activations"] = step.format.at(step.scale)
        yield step
        if is_split:
            copy = Node(node.name, Sum(np.ones((1, 1))), (node.name,), node.shape)
            again = self._arithmetic(copy, (step.output,), 2 * number + 1, as_operand=True)
            self.chosen[node.name] |= {"skip": step.format.at(step.scale), "activations": again.format.at(again.scale)}
            yield replace(again, name=node.name + OPERAND)

    def _lookup(self, node: Node, x: Tensor) -> Step:
        function = node.op
        assert isinstance(function, Function)
        # For every code, not just those proven to occur, so that the table outlasts a change to the layer before.
        every = replace(x, low=x.format.low, high=x.format.high).ordinals
        require(len(every) <= _MAX_TABLE, f"its input is {x.format}, and a function takes at most 20 bits")

        def real(steps: Array) -> Array:
            with np.errstate(all="ignore"):
                return np.asarray(function.apply(steps * x.scale) * node.gain.item() + node.offset.item())

        ordinals = np.arange(every.start, every.stop)
        values = real(x.format.from_ordinal(ordinals) if isinstance(x.format, Minifloat) else ordinals)
        values = values.clip(node.low, node.high)
        possible = values[x.ordinals.start - every.start : x.ordinals.stop - every.start]
        require(not np.isnan(possible).any(), "it is NaN for some of its input's values")
        format, scale = self._output(node, (possible.min(), possible.max()), None)
        grid = node.grid or Grid(scale, *_reach(format), self.choices.rounding(node), format)
        series, asked = None, self.choices.functions(node)
        is_plain = not (x.format.precision or format.precision or format.wrap) and grid.rounding.is_nearest
        require(is_plain or asked != "series", "a series takes fixed point that saturates, and rounds to the nearest")
        if is_plain and asked != "table":
            low, high = map(int, grid.steps(np.array([node.low, node.high])))
            series = choose_series(lambda steps: real(steps) / scale, every, low, high, always=asked == "series")
            require(series or not asked, "no series comes within one step of it")
        table = series(ordinals) if series else grid.steps(np.nan_to_num(values, posinf=1e100, neginf=-1e100))
        lookup = Lookup(narrowest(table), every.start, series)
        return Step(node.name, lookup, (x,), Requantizer(format.low, format.high), format, scale)

    def _arithmetic(self, node: Node, inputs: tuple[Tensor, ...], layer: int, *, as_operand: bool = False) -> Step:
        sums = self._sums(node, inputs)
        described: dict[str, Any] = {"weight_format": sums.weight_format, "weight_scales": sums.weight_scales}
        bare = Step(node.name, sums.op, inputs, Requantizer(0, 0), Fixed(2), **described)
        unit, offset = compact(sums.unit), sums.offset
        with np.errstate(all="ignore"):
            in_units = np.where(unit != 0, offset / unit, 0)
        on_grid = np.allclose(in_units, np.rint(in_units), rtol=2e-7, atol=1e-6) and bool(unit.all())
        # A layer's bias starts its accumulator. Only a quantised model's, if between two steps, is added later.
        if isinstance(node.op, Conv) and (on_grid or not node.weight_format):
            bare = replace(bare, bias=compact(whole(significant(np.rint(in_units), _BIAS_BITS))))
            offset, on_grid = np.zeros((1, 1, 1)), True
        ends = [end.astype(np.float64) * unit + offset for end in bare.exact_range]
        low, high = np.clip([np.minimum(*ends).min(), np.maximum(*ends).max()], node.low, node.high).tolist()
        exact = abs(unit.item()) if on_grid and unit.size == 1 else None
        format, scale = self._output(node, (low, high), exact, as_operand)
        bits = self._gain_bits(format)
        relative = isinstance(node.op, Move | Transform)
        multiplier, added, shift = as_fraction(unit / scale, offset / scale, bits, relative=relative)
        rounding = self.choices.rounding(node)
        limits = node.grid or Grid(scale, *_reach(format), rounding, None if format.wrap else format)
        lowest, highest = map(int, limits.steps(np.array([node.low, node.high])))
        requantizer = Requantizer(lowest, highest, shift, multiplier, added, rounding, (self.plan.seed, layer))
        return Step(node.name, sums.op, inputs, requantizer, format, scale, bare.bias, **described)

    def _gain_bits(self, format: Format) -> int:
        """Enough that a multiplier's own error is well under the output's step."""
        return _GIVEN_GAIN_BITS if self.graph.is_quantized else max(format.bits, 8) + 4

    def _formats(self, node: Node, signed: bool, as_operand: bool = False) -> list[Format]:
        choices = self.choices
        formats = choices.operand(node, signed) if as_operand else choices.output(node, signed)
        if choices.is_normalised_input(node) and not (
            choices.is_pinned(node) or choices.plan.activations or as_operand
        ):
            bits = self.tensors[node.inputs[0]].format.bits
            return formats if formats[0].bits >= bits else [Fixed(bits, signed)]
        return formats

    def _output(
        self, node: Node, bounds: Bounds, exact: float | None, as_operand: bool = False
    ) -> tuple[Format, float]:
        """A node's format and scale. No value passes `bounds`, and all are multiples of `exact` if it is given."""
        if grid := node.grid:
            lowest, highest = map(int, grid.steps(np.array([node.low, node.high])))
            return grid.format or Fixed.holding(min(lowest, 0), highest), grid.scale
        formats = self._formats(node, bool(bounds[0] < 0), as_operand)
        first, final = formats[0], self.choices.carried_to(node.name)
        fits = exact and first.low <= np.rint(bounds[0] / exact) and np.rint(bounds[1] / exact) <= first.high
        if (
            exact
            and fits
            and isinstance(first, Fixed)
            and not first.scale
            and (self.graph.is_quantized or first.at(exact).scale)
        ):
            return first, exact
        if self.choices.is_literal:
            format, scale = self.spreads[node.name].covering(first)
        else:
            format, scale = self.spreads[final].best(formats, bounds if final == node.name else UNBOUNDED)
        return format.at(None), scale

    def _sums(self, node: Node, inputs: tuple[Tensor, ...]) -> _Sums:
        scales, op = np.array([x.scale for x in inputs]), node.op
        match op:
            case Conv() if node.weight_format:
                weight_scales = np.broadcast_to(node.gain.ravel(), len(op.weights)).copy()
                given = replace(op, weights=narrowest(op.weights))
                return _Sums(given, scales * node.gain, node.offset, node.weight_format, weight_scales)
            case Conv():
                return self._rounded(node, op, inputs[0])
            case Sum(gains) if len(inputs) == 1:
                return _Sums(Sum(np.ones((1, 1), np.int64)), gains * scales * node.gain, node.offset)
            case Sum(gains):
                # All that can go into the gains does, so that the requantiser only has to shift.
                inner, outer = (node.gain[0], 1.0) if node.gain.shape[:2] == (1, 1) else (np.ones(1), node.gain)
                base = math.frexp(node.grid.scale)[0] if node.grid else 1.0
                peaks = np.array([self.spreads[name].peak for name in node.inputs]) / scales
                peaks = np.array(
                    [
                        peak if x.is_wide and peak else float(max(-x.low, x.high, 1))
                        for peak, x in zip(peaks, inputs, strict=True)
                    ]
                )
                bits = _GIVEN_GAIN_BITS if node.grid else self._gain_bits(self._formats(node, True)[0]) + 1
                factors, unit = as_gains(gains * scales[:, None] * inner / base, peaks, bits)
                return _Sums(Sum(factors), unit * base * outer, node.offset)
            case Product():
                return _Sums(op, scales.prod() * node.gain, node.offset)
            case Transform("dct"):
                bits = self.chosen[node.name]["weight_bits"] = self.choices.cosine_bits(node)
                one = 2.0 ** (bits - 1)
                cosines = whole(np.rint(op.matrix * one).clip(1 - one, one - 1))
                return _Sums(replace(op, matrix=cosines), scales * node.gain / one, node.offset)
            case Shrink():
                return self._shrink(node, op, inputs)
            case Move():
                return _Sums(op, scales[op.sources()] * node.gain, node.offset)
        assert not isinstance(op, Function)
        return _Sums(op, scales * node.gain, node.offset)

    def _shrink(self, node: Node, op: Shrink, inputs: tuple[Tensor, ...]) -> _Sums:
        """The largest gain has the output's width, so that no gain's error is more than a fraction of a step there."""
        format = self._formats(node, True)[0]
        scales, sizes = np.array([(x.scale, max(-x.low, x.high)) for x in inputs], np.float64).T[..., None, None]
        gains = op.gains * scales
        unit = 2.0 ** (math.frexp(np.abs(gains).max())[1] - format.bits - (format.precision or 0))
        thresholds = np.minimum(np.rint(op.thresholds / scales), sizes)
        return _Sums(Shrink(whole(np.rint(gains / unit)), whole(thresholds)), unit * node.gain, node.offset)

    def _rounded(self, node: Node, conv: Conv, x: Tensor) -> _Sums:
        choices, offset, formats = self.choices, node.offset, self.choices.weights(node)
        real = replace(conv, weights=conv.weights * node.gain.astype(np.float32).reshape(-1, 1, 1, 1))
        # Steps far finer than the output can show would only widen the bias and the accumulator.
        largest = np.maximum(np.abs(offset).max(axis=(0, 1)), self.spreads[node.name].peak)
        reach = min(max(-x.low, x.high, 1) * x.scale, 2.0**30 * self.spreads[node.inputs[0]].peak or math.inf)
        least = np.ldexp(1.0, (np.frexp(largest / reach + 1e-30)[1] - 10).clip(-90, 120))
        inputs = self.values[x.name] if self._is_tuned(node) else None
        examples = None if inputs is None else self.calibration.examples[node.name].against(inputs, x.scale)
        per_tensor = not formats[0].scale and choices.per_tensor(node)
        each = np.broadcast_to(least, len(conv.weights))
        weights = round_weights(
            real, formats, each, node.input_gain, examples, per_tensor=per_tensor, by_error=not choices.is_literal
        )
        self.chosen[node.name]["weights"] = weights.format
        rounded = replace(conv, weights=weights.values)
        if inputs is not None and len(inputs) * node.shape[0] * node.shape[1] >= _ENOUGH_FOR_A_MEAN:
            # The bias takes up the mean error of this layer's weights, and of all that came before.
            meant = apply(real, [self.spreads[node.inputs[0]].mean[None]])
            got = apply(rounded, [inputs.mean(axis=0, keepdims=True)]) * weights.scales * x.scale
            offset = offset + (meant - got).mean(axis=(0, 1, 2))
        return _Sums(rounded, weights.scales * x.scale, offset, weights.format, weights.scales)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{name!r} cannot be quantised: {error}. Choose other formats for it.") from error


def _reach(format: Format) -> tuple[int, int]:
    """Where to clamp. A format that wraps is not clamped short of any value that could arise."""
    return (-(2**200), 2**200) if format.wrap else (format.low, format.high)


def _is_plain(tensor: Tensor) -> bool:
    """Whether a format alone describes it, which is not so for some inputs that the model itself quantises."""
    format = tensor.format.at(tensor.scale)
    is_written_exactly = not isinstance(format, Scaled) or tensor.scale == float(np.float32(tensor.scale))
    return bool(format.scale) and is_written_exactly and (tensor.low, tensor.high) == (format.low, format.high)
