"""From sums to codes: bias, multiplier, offset, shift, rounding and saturation, one value in each cycle."""

from typing import Any

import numpy as np
from amaranth import Const, Module, Mux, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from bittrue.graphs.program import Step
from bittrue.graphs.rounding import Rounding
from bittrue.hdl.arithmetic import Factor, Pipeline, clamp, code_shape, holding
from bittrue.hdl.constants import Constants


class Requantization:
    """What one step's requantiser has to do. The parts that its constants make needless are left out."""

    def __init__(self, step: Step) -> None:
        r, (low, high), (least, greatest) = step.requantizer, step.sum_range, step.scaled_range
        self.step = step
        self.sum_shape = holding(low - step.bias, high - step.bias)
        """Of the sums that come in. They lack the bias, which is added here together with the offset."""
        products = np.stack([low - step.bias, high - step.bias]) * r.multiplier
        self.product_shape = holding(products, products)
        self.scaled_shape = holding(least, greatest)
        self.factor = Factor("multiplier", r.multiplier)
        addend = step.bias * r.multiplier + r.offset
        self.least_shift = int(r.shift.min())
        fields = {**self.factor.fields, "addend": addend, "shift": r.shift - self.least_shift}
        self.constants = Constants(step.shape, fields)
        self.scales, self.adds = bool((r.multiplier != 1).any()), bool(addend.any())
        self.rounds = bool(r.shift.any()) or step.format.precision is not None
        self.clamps = self.rounds or bool(least.min() < r.low or greatest.max() > r.high)

    @property
    def latency(self) -> int:
        floats = self.step.format.precision is not None
        return self.scales + self.adds + 3 * self.rounds + 3 * floats + self.clamps


class Requantizer(wiring.Component):
    """Takes the sums of a frame in storage order, once `ready` has risen after reset, and never stalls.

    Each code comes `plan.latency` cycles after its sum. `name` starts the names of the hex images.
    """

    def __init__(self, plan: Requantization, name: str) -> None:
        self.plan, self.name = plan, name
        sums = {"sum": In(plan.sum_shape), "sum_valid": In(1), "ready": Out(1)}
        super().__init__({**sums, "code": Out(code_shape(plan.step.output)), "code_valid": Out(1)})

    def elaborate(self, platform: Any) -> Module:
        m, plan, r = Module(), self.plan, self.plan.step.requantizer
        precision = plan.step.format.precision
        ready, constants = plan.constants.build(m, f"{self.name}_requantizer", self.sum_valid)
        pipe = Pipeline(m, self.sum_valid, value=self.sum, **constants)
        if plan.scales:
            pipe.step(plan.product_shape, value=plan.factor.apply(pipe, pipe["value"]))
        if plan.adds:
            pipe.step(plan.scaled_shape, value=pipe["value"] + pipe["addend"])
        if precision:
            self._limit_precision(pipe, precision)
        if plan.rounds:
            self._round(pipe)
        if precision:
            # Rounding at most doubles the magnitude, or raises it to one.
            shape = holding(-(2 << plan.scaled_shape.width), 2 << plan.scaled_shape.width)
            pipe.step(shape, value=pipe["value"] << pipe["excess"])
        if plan.clamps:
            pipe.step(self.code.shape(), value=clamp(pipe["value"], r.low, r.high))
        assert pipe.depth == plan.latency
        m.d.comb += [self.ready.eq(ready), self.code.eq(pipe["value"]), self.code_valid.eq(pipe.valid)]
        return m

    def _limit_precision(self, pipe: Pipeline, precision: int) -> None:
        """Lengthen the shift by the `excess` of significant bits."""
        pipe.step(above=abs(pipe["value"]).shift_right(self.plan.least_shift + precision) >> pipe["shift"])
        excess = Const(0, 1)
        for place, bit in enumerate(pipe["above"]):
            excess = Mux(bit, place + 1, excess)
        most = int(self.plan.step.requantizer.shift.max()) - self.plan.least_shift + len(pipe["above"])
        pipe.step(holding(0, most), excess=excess, shift=pipe["shift"] + excess)

    def _round(self, pipe: Pipeline) -> None:
        # With a zero appended, the lowest bit that survives the shift is worth a half, even if the shift is zero.
        doubled, least, shift = pipe["value"].shift_left(1), self.plan.least_shift, pipe["shift"]
        upper = doubled.shift_right(least)
        rest = doubled[:least].any()
        if not isinstance(shift, Const):
            for place, bit in enumerate(upper[: 2 ** len(shift) - 1]):
                rest |= bit & (shift > place)
            upper >>= shift
        pipe.step(floor=upper.shift_right(1), half=upper[0] if len(upper) else Const(0), rest=rest)
        floor = pipe["floor"]
        odd = floor[0] if len(floor) else Const(0)
        pipe.step(up=_rounds_up(self.plan.step.requantizer.rounding, floor < 0, odd, pipe["half"], pipe["rest"]))
        pipe.step(value=pipe["floor"] + pipe["up"])


def _rounds_up(rounding: Rounding, negative: Value, odd: Value, half: Value, rest: Value) -> Value:
    """Whether to add one to the floor. `half` is the first bit dropped, and `rest` says if any later one is set."""
    return {
        Rounding.EVEN: half & (rest | odd),
        Rounding.AWAY: half & (rest | ~negative),
        Rounding.UP: half,
        Rounding.INWARD: half & (rest | negative),
        Rounding.FLOOR: Const(0),
        Rounding.CEIL: half | rest,
        Rounding.ZERO: (half | rest) & negative,
        Rounding.OUTWARD: (half | rest) & ~negative,
    }[rounding]
