"""From sums to codes: bias, multiplier, offset, shift, rounding and saturation, one value in each cycle."""

from typing import Any

import numpy as np
from amaranth import Module, Mux, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from bittrue.graphs.formats import Minifloat
from bittrue.graphs.ops import Array
from bittrue.graphs.program import Step
from bittrue.graphs.rounding import Rounding
from bittrue.graphs.whole import unbounded
from bittrue.hdl.arithmetic import Factor, Pipeline, clamp, code_shape, holding, named, wrap
from bittrue.hdl.constants import Constants
from bittrue.hdl.datapath import headroom
from bittrue.hdl.reloading import SHIFT_MARGIN, AnyWeights, require_fit
from bittrue.hdl.rounding import random_bits, round_off, rounding_steps


class Requantization:
    """What one step's requantiser has to do. The parts that its constants make needless are left out."""

    def __init__(self, step: Step, exact: bool = True) -> None:
        """Unless `exact`, the sum passes through the step's datapath even where that changes nothing."""
        r, (low, high), (least, greatest) = step.requantizer, step.sum_range, step.scaled_range
        self.step, roomy = step, isinstance(step, AnyWeights)
        register = step.datapath.accumulator if step.datapath and not (exact and step.is_exact) else None
        self._headroom = np.atleast_1d(headroom(register))
        self._bias = unbounded(step.bias) * (register is None)
        sums = np.stack([low - self._bias, high - self._bias])
        self.sum_shape = code_shape(step.output) if step.only_picks else holding(*sums << unbounded(self._headroom))
        """Of the sums that come in. They lack the bias, unless an inexact accumulator began with it."""
        products = sums * unbounded(r.multiplier)
        self.product_shape = holding(products, products)
        self.scaled_shape = holding(least, greatest)
        self.factor = Factor("multiplier", r.multiplier)
        self.least_shift = max(int(r.shift.min()) - SHIFT_MARGIN * roomy, 0)
        self.fields = fields = self._fields(self)
        room = {"addend": self.scaled_shape, "shift": holding(0, fields["shift"] + SHIFT_MARGIN)} if roomy else {}
        self.constants = Constants(step.shape, fields, room)
        self.scales = bool((r.multiplier != 1).any() or self._headroom.any())
        self.adds = roomy or bool(fields["addend"].any())
        self.rounds = roomy or bool(r.shift.any()) or (step.format.precision is not None and not step.only_picks)
        self.clamps = self.rounds or step.format.wrap or bool(least.min() < r.low or greatest.max() > r.high)

    def _fields(self, source: "Requantization") -> dict[str, Array]:
        r = source.step.requantizer
        return {
            **self.factor.fields_for(r.multiplier),
            "addend": source._bias * unbounded(r.multiplier) + unbounded(r.offset),
            "shift": r.shift - self.least_shift,
            "headroom": source._headroom,
        }

    def refilled(self, new: "Requantization") -> Constants:
        """The constants with which this circuit does the work of `new`."""
        for what in "sum", "product", "scaled":
            require_fit(getattr(new, f"{what}_shape"), getattr(self, f"{what}_shape"), f"its {what} values")
        require_fit(new.clamps, self.clamps, "saturation")
        require_fit(new.rounds, self.rounds, "rounding")
        return self.constants.refilled(self._fields(new))

    @property
    def latency(self) -> int:
        precision = self.step.format.precision
        return self.scales + self.adds + self.rounds * (rounding_steps(precision) + bool(precision)) + self.clamps


class Requantizer(wiring.Component):
    """Takes the sums of a frame in storage order, once `ready` has risen after reset, and never stalls.

    Each ordinal comes on `code`, `plan.latency` cycles after its sum. `name` starts the names of the hex images.
    """

    def __init__(self, plan: Requantization, name: str) -> None:
        self.plan, self.name = plan, name
        sums = {"sum": In(plan.sum_shape), "sum_valid": In(1), "ready": Out(1)}
        super().__init__({**sums, "code": Out(code_shape(plan.step.output)), "code_valid": Out(1)})

    def elaborate(self, platform: Any) -> Module:
        m, plan, r = Module(), self.plan, self.plan.step.requantizer
        ready, constants = plan.constants.build(m, f"{self.name}_requantizer", self.sum_valid)
        if plan.rounds and r.rounding is Rounding.STOCHASTIC:
            primed, constants["random"] = random_bits(m, r.key, plan.step.output.size, self.sum_valid)
            ready &= primed
        pipe = Pipeline(m, self.sum_valid, value=self.sum, **constants)
        m.d.comb += [self.ready.eq(ready), self.code.eq(requantize(pipe, plan)), self.code_valid.eq(pipe.valid)]
        assert pipe.depth == plan.latency
        return m


def requantize(pipe: Pipeline, plan: Requantization) -> Value:
    """The arithmetic alone. The pipeline holds the sum as `value`, and the fields of `plan.constants`."""
    r, format, shape = plan.step.requantizer, plan.step.format, code_shape(plan.step.output)
    if plan.scales:
        pipe.step(plan.product_shape, value=plan.factor.apply(pipe, pipe["value"] >> pipe["headroom"]))
    if plan.adds:
        pipe.step(plan.scaled_shape, value=pipe["value"] + pipe["addend"])
    if plan.rounds:
        round_off(pipe, plan.least_shift, r.rounding, format.precision)
    low, high = r.low, r.high
    if isinstance(format, Minifloat) and plan.rounds:
        value, binades = pipe["value"], pipe["excess"].shift_left(format.mantissa)
        ordinal = value + Mux(value < 0, -binades, binades)
        pipe.step(value=ordinal if format.subnormals else Mux(abs(value) < format.least, 0, ordinal))
        low, high = format.ordinal(np.array([low, high], np.float64)).tolist()
    if plan.clamps:
        value = named(pipe.m, clamp(pipe["value"], low, high), "clamped")
        pipe.step(shape, value=wrap(value, format.bits, format.signed) if format.wrap else value)
    return pipe["value"]
