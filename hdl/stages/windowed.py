"""Convolution, dense layers and pooling: a line buffer, an array of lanes, and their accumulators."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from amaranth import Cat, Const, Module, Mux, Shape, Signal, Value
from amaranth.lib import wiring

from bittrue.graphs.formats import Format, Signs
from bittrue.graphs.ops import Array, Conv, Pool
from bittrue.graphs.program import Step
from bittrue.hdl.arithmetic import (
    Pipeline,
    add_trees,
    code_bits,
    code_shape,
    holding,
    named,
    narrowed,
    tree_depth,
    update,
)
from bittrue.hdl.constants import Constants
from bittrue.hdl.datapath import InexactSum
from bittrue.hdl.external import Feed
from bittrue.hdl.line_buffer import Buffering, LineBuffer
from bittrue.hdl.loops import Loops
from bittrue.hdl.memories import Image, Rom
from bittrue.hdl.numbers import Number, from_code, from_ordinal, is_sign
from bittrue.hdl.reloading import require_fit
from bittrue.hdl.stages.base import Stage, earliest_starts
from bittrue.hdl.sweep import Sweep


def stored_format(step: Step) -> Format:
    """Binary weights among which are zeros take two bits."""
    assert isinstance(step.op, Conv) and step.weight_format
    return Signs(ternary=True) if step.weight_format == Signs() and not step.op.weights.all() else step.weight_format


def significand_bits(format: Format, low: int, high: int) -> int:
    """With the sign."""
    return format.precision + 1 if format.precision else int(holding(min(low, -1), high).width)


def operand_bits(step: Step) -> tuple[int, int]:
    """Of a Conv's multipliers, as signed numbers: the input's and the weight's. Zeros where a sign does instead."""
    [x], weights = step.inputs, stored_format(step)
    if is_sign(x.format) or is_sign(weights):
        return 0, 0
    return significand_bits(x.format, x.low, x.high), significand_bits(weights, weights.low, weights.high)


def can_pack(step: Step, dsp: tuple[int, int]) -> bool:
    """Whether two weights, a product's width apart, fit the wide operand of a DSP block."""
    x, w = operand_bits(step)
    return 0 < x <= dsp[1] and _packing_gap(step) + w + 1 <= dsp[0]


def _packing_gap(step: Step) -> int:
    [x], w = step.inputs, stored_format(step)
    if x.format.precision or w.precision:
        return sum(operand_bits(step))
    products = [a * b for a in (x.low, x.high) for b in (w.low, w.high)]
    return int(holding(min(*products, -1), max(products)).width)


class WindowedStage(Stage):
    """If `packed`, neighbouring sums share their multipliers."""

    def __init__(
        self, name: str, step: Step, period: int, sweep: Sweep, packed: bool = False, feed: Feed | None = None
    ) -> None:
        super().__init__(name, step, period)
        self.sweep, self.buffering, self.packed = sweep, Buffering(sweep, period), packed
        self.feed = feed
        self.burst, self.spacing = sweep.sums, sweep.steps + sweep.rest
        self.inexact = None if step.is_exact else InexactSum(step)
        self.is_conv, self.takes_max = isinstance(step.op, Conv), isinstance(step.op, Pool) and step.op.kind == "max"
        bursts = sweep.grouping[0] * sweep.folds
        self.by_lane = Constants((*step.shape[:2], bursts), self._lane_fields(self.inexact))

    def _lane_fields(self, inexact: InexactSum | None) -> dict[str, Array]:
        """The constants of an inexact sum, for each burst and each of its sums."""
        s, (groups, outputs), fields = self.sweep, self.sweep.grouping, {}
        channels = np.arange(groups)[:, None] * outputs + np.arange(s.folds * s.sums).clip(max=outputs - 1)
        for name, values in (inexact.fields if inexact else {}).items():
            values = np.array(values, ndmin=3)
            for lane, channel in enumerate(channels.reshape(-1, s.sums).T):
                fields[f"{name}{lane}"] = values[..., channel % values.shape[2]]
        return fields

    @cached_property
    def weight_bits(self) -> int:
        """Of one word."""
        return stored_format(self.step).bits * self.sweep.lanes if self.is_conv else 0

    def weights(self, step: Step) -> Image:
        """A word for each cycle of a window."""
        assert isinstance(step.op, Conv)
        format = stored_format(self.step)
        codes = np.empty(step.op.weights.shape, np.min_scalar_type(2**format.bits - 1))
        for channel, weights in enumerate(step.op.weights):  # one at a time, since encoding takes 64 bits a weight
            codes[channel] = format.encode(weights)
        return Image(self.sweep.arrange(codes), (format.bits,) * self.sweep.lanes)

    def images(self, step: Step) -> dict[str, Image]:
        inexact = InexactSum(step) if self.inexact else None
        if self.inexact and inexact:
            require_fit(inexact.product_shape, self.inexact.product_shape, "its products")
        require_fit(not step.is_exact, bool(inexact), "an accumulator that can overflow")
        images = super().images(step) | self.by_lane.refilled(self._lane_fields(inexact)).named(f"{self.name}_lanes")
        if self.is_conv:
            require_fit(stored_format(step).bits > stored_format(self.step).bits, False, "weights of zero")
            images[f"{self.name}_weights"] = self.weights(step)
        return images

    @property
    def _product_steps(self) -> int:
        return self.is_conv * (2 + self.packed) + (self.inexact.product_steps if self.inexact else 0)

    @property
    def _holds(self) -> bool:
        return bool(self.inexact and self.inexact.path.accumulator)

    @property
    def sum_latency(self) -> int:
        return LineBuffer.LATENCY + self._product_steps + tree_depth(self.sweep.terms) + self._holds + 2

    @property
    def leads(self) -> Sequence[float]:
        return [self.buffering.lead]

    @property
    def lag(self) -> float:
        bursts = self.sweep.geometry.corners.size * self.sweep.window_cycles // self.sweep.steps
        return self.period / bursts + self.latency

    @property
    def rams(self) -> list[tuple[int, int]]:
        beats = [(self.feed.depth, self.feed.memory_bits)] if self.feed else []
        return [*super().rams, *beats, *[(self.buffering.words, code_bits(self.inputs[0]))] * self.sweep.banks]

    @property
    def roms(self) -> list[tuple[int, int]]:
        weights = [(self.sweep.window_cycles, self.weight_bits)] if self.is_conv and not self.feed else []
        return [*super().roms, *self.by_lane.roms, *weights]

    @property
    def reaches(self) -> Sequence[Array]:
        corners = np.maximum.accumulate(self.sweep.geometry.corners)
        return [corners.repeat(self.step.shape[2]) + self.buffering.capacity - 1]

    def departures(self, arrivals: Sequence[Array]) -> Array:
        s, g = self.sweep, self.sweep.geometry
        starts = earliest_starts(arrivals[0][g.needs] + 2, s.start(np.arange(g.corners.size)))
        group, output = np.divmod(np.arange(self.step.shape[2]), s.grouping[1])
        reads = (group * s.folds + output // s.sums + 1) * self.spacing - s.rest
        if feed := self.feed:  # beyond what was fetched ahead, a beat a cycle
            reads = np.maximum(reads, (reads - 2) * feed.width // feed.memory_bits - feed.depth - 2)
        within = reads - 1 + output % s.sums
        times: Array = (starts[:, None] + within).ravel() + self.latency
        return times

    def build_sums(self, m: Module, inputs: Sequence[Any], room: Value) -> tuple[Value, Value, Value]:
        s, [x] = self.sweep, self.inputs
        m.submodules.lines = lines = LineBuffer(self.buffering, code_shape(x), x.ordinals[0] if self.takes_max else 0)
        wiring.connect(m, inputs[0], lines.i)
        m.d.comb += lines.room.eq(room)
        pipe = Pipeline(m, lines.reading, count=lines.begun)
        if self.feed:
            m.d.comb += [lines.supplied.eq(inputs[-1].valid), inputs[-1].ready.eq(lines.reading)]
            pipe.add(weights=inputs[-1].payload)
        pipe.wait(LineBuffer.LATENCY - 2)
        code = self._fetch_weights(m, pipe)
        pipe.wait(LineBuffer.LATENCY - pipe.depth)
        values = [lines.values[k] for k in range(s.banks)]
        terms = self._terms(m, pipe, values, code)
        shape = code_shape(x) if self.takes_max else self.requantization.sum_shape
        if self._holds:
            shape = Shape(max(map(len, terms)) + tree_depth(s.geometry.terms) + 1, signed=True)
        trees = add_trees(pipe, [terms[k : k + s.terms] for k in range(0, s.lanes, s.terms)], shape)
        totals = self._accumulate(m, pipe, trees, shape)
        assert pipe.depth + 1 == self.sum_latency
        valid, total = _serialize(m, totals, pipe.valid & pipe["count"].any(), pipe["count"])
        if self.takes_max and not self.step.only_picks:
            total = from_ordinal(m, total, x.format).value
        return lines.begun, valid, total

    def _fetch_weights(self, m: Module, pipe: Pipeline) -> Value:
        """Takes two steps, so that a register follows the ROM."""
        if not self.is_conv:
            return Const(0)
        if self.feed:
            pipe.wait(2)
            return pipe["weights"]
        m.submodules.weights = rom = Rom(f"{self.name}_weights", self.weights(self.step))
        address = Loops(m, [self.sweep.window_cycles], pipe.valid, "weight").track([1], "weight_address")
        m.d.comb += [rom.address.eq(address), rom.read.eq(pipe.valid)]
        pipe.step()
        pipe.step(weights=rom.data)
        return pipe["weights"]

    def _terms(self, m: Module, pipe: Pipeline, values: list[Value], code: Value) -> list[Value]:
        """What each lane adds to its sum, `_product_steps` later."""
        if self.is_conv:
            return self._multiply(m, pipe, values, code)
        return values if self.takes_max else [from_ordinal(m, value, self.inputs[0].format).value for value in values]

    def _multiply(self, m: Module, pipe: Pipeline, values: list[Value], code: Value) -> list[Value]:
        """The operands have registers of their own, which can be placed beside a DSP block."""
        s, format = self.sweep, stored_format(self.step)
        xs = [from_ordinal(m, value, self.inputs[0].format) for value in values]
        ws = [from_code(m, code.word_select(lane, format.bits), format) for lane in range(s.lanes)]
        pairs = [(k, k + s.terms) for k in range(s.lanes - s.terms) if self.packed and k // s.terms % 2 == 0]
        gap = _packing_gap(self.step) if pairs else 0
        for low, high in pairs:
            ws[low] = Number(ws[low].significand + ws[high].significand.shift_left(gap), ws[low].exponent)
        operands = registered(pipe, "operand", [*xs, *ws])
        xs, ws = operands[: len(xs)], operands[len(xs) :]
        products = [xs[s.bank(lane)] * w for lane, w in enumerate(ws)]
        for _, high in pairs:
            products[high] = Number(Const(0), products[high].exponent)
        products = registered(pipe, "product", products)
        if self.packed:
            for low, high in pairs:
                both = products[low].significand
                products[low] = Number(both[:gap].as_signed(), products[low].exponent)
                products[high] = Number(both.shift_right(gap) + both[gap - 1], products[high].exponent)
            products = registered(pipe, "unpacked", products)
        if not self.inexact:
            return [narrowed(m, product.value, self.requantization.sum_shape) for product in products]
        _, fields = self.by_lane.build(m, f"{self.name}_lanes", pipe.valid & pipe["count"].any())
        pipe.add(**fields)
        terms = [
            self.inexact.term(
                Pipeline(m, pipe.valid),
                product.value,
                fields[f"lift{k // s.terms}"],
                fields.get(f"align{k // s.terms}"),
            )
            for k, product in enumerate(products)
        ]
        pipe.wait(self.inexact.product_steps)
        return terms

    def _accumulate(self, m: Module, pipe: Pipeline, terms: list[Value], shape: Shape) -> list[Signal]:
        """Exact sums of a group of products, and after them any accumulator that is not exact."""
        ends = named(m, pipe["count"].any(), "group_ends")
        if self.inexact and self.inexact.group < self.sweep.geometry.terms:
            steps = self.inexact.group // self.sweep.terms
            turn = Signal(range(steps + 1), name="group_turn")
            ends = named(m, ends | (turn == steps - 1), "group_ends")
            update(m, turn, pipe.valid, Mux(ends, 0, turn + 1))
        fresh, totals = Signal(init=1), []
        update(m, fresh, pipe.valid, ends)
        for k, term in enumerate(terms):
            total = Signal(shape, name=f"accumulator{k}", reset_less=True)
            following = Mux(fresh | (term > total), term, total) if self.takes_max else Mux(fresh, 0, total) + term
            update(m, total, pipe.valid, following)
            totals.append(total)
        pipe.step(ends=ends)
        if self.inexact and self._holds:
            first, valid = Signal(init=1), named(m, pipe.valid & pipe["ends"], "group_valid")
            update(m, first, valid, pipe["count"].any())
            totals = [
                self.inexact.accumulate(m, valid, first, pipe[f"start{k}"], total, self.requantization.sum_shape)
                for k, total in enumerate(totals)
            ]
            pipe.step()
        return totals


def registered(pipe: Pipeline, name: str, numbers: list[Number]) -> list[Number]:
    """The same numbers, one step later."""
    exponents = {f"{name}_exponent{k}": n.exponent for k, n in enumerate(numbers) if n.exponent is not None}
    pipe.step(**{f"{name}{k}": number.significand for k, number in enumerate(numbers)}, **exponents)
    return [
        Number(pipe[f"{name}{k}"], None if n.exponent is None else pipe[f"{name}_exponent{k}"], n.is_sign)
        for k, n in enumerate(numbers)
    ]


def _serialize(m: Module, totals: list[Signal], load: Value, count: Value) -> tuple[Value, Value]:
    """Hand on the first `count` of `totals`, one in each of the following cycles."""
    waiting = [Signal.like(total, name=f"waiting{k}") for k, total in enumerate(totals)]
    occupied = Signal(len(totals))
    for k, total in enumerate(totals):
        m.d.sync += waiting[k].eq(Mux(load, total, waiting[min(k + 1, len(totals) - 1)]))
    m.d.sync += occupied.eq(Mux(load, Cat(count > k for k in range(len(totals))), occupied >> 1))
    return occupied[0], waiting[0]
