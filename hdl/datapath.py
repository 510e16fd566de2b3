"""A convolution's sum where it is not exact: rounded products, and a narrow, wrapping or floating accumulator."""

import numpy as np
from amaranth import Const, Module, Mux, Shape, Signal, Value

from bittrue.graphs.datapath import Register
from bittrue.graphs.formats import Minifloat
from bittrue.graphs.ops import Array, Conv
from bittrue.graphs.program import Step
from bittrue.graphs.rounding import Rounding
from bittrue.graphs.whole import unbounded
from bittrue.hdl.arithmetic import Pipeline, Wires, clamp, holding, named, update, wrap
from bittrue.hdl.rounding import round_off, rounding_steps


def group_size(step: Step) -> int:
    """How many products are summed exactly before the accumulator acts: all of them, if their order does not matter."""
    assert isinstance(step.op, Conv)
    path, terms = step.datapath, int(step.op.weights[0].size)
    if step.is_exact or not path or not path.accumulator:
        return terms
    only_wraps = path.accumulator.format.wrap and not path.accumulator.shift.any()
    return terms if only_wraps else min(path.group, terms)


def headroom(register: Register | None) -> Array | int:
    """Each channel is shifted left by this within a register, so that all round and saturate at the same bits."""
    return register.shift.max() - register.shift if register else 0


class InexactSum:
    """The constants and the circuits of one step's `Datapath`."""

    def __init__(self, step: Step) -> None:
        assert step.datapath
        self.step, self.path, self.group = step, step.datapath, group_size(step)
        products, accumulator = headroom(self.path.products), headroom(self.path.accumulator)
        self.fields: dict[str, Array] = {"lift": self.path.lift + (products if self.path.products else accumulator)}
        """By output channel, or for `start` by output value."""
        self._drop = 0
        if self.path.products:
            align = np.atleast_1d(accumulator - products)
            self._drop = -int(align.min())
            self.fields["align"] = align + self._drop
        low, high = (unbounded(end) for end in step.exact_range)
        size = (high - low) << unbounded(self.fields["lift"] - self.path.lift)
        self.product_shape = holding(-size, size)
        """Holds a lifted product, and any sum of products that are not rounded."""
        if register := self.path.accumulator:
            start = np.frompyfunc(self._held_constant, 2, 1)(unbounded(step.bias), unbounded(register.shift))
            self.fields["start"] = start << unbounded(np.asarray(accumulator))

    @property
    def product_steps(self) -> int:
        return 1 + (2 + rounding_steps(self.path.products.format.precision) if self.path.products else 0)

    def term(self, pipe: Pipeline, product: Value, lift: Value, align: Value | None) -> Value:
        """A product as the accumulator takes it, `product_steps` later."""
        pipe.add(align=Const(0) if align is None else align)
        pipe.step(self.product_shape, value=product << lift)
        if self.path.products:
            hold(pipe, self.path.products, self.path.rounding)
            pipe.step(value=(pipe["value"] << pipe["align"]).shift_right(self._drop))
        return pipe["value"]

    def accumulate(self, m: Module, valid: Value, fresh: Value, start: Value, total: Value, shape: Shape) -> Signal:
        """One step of the accumulator in each cycle, so its rounding is not pipelined."""
        assert self.path.accumulator
        accumulator = Signal(shape, name="held_sum", reset_less=True)
        wires = Wires(m, valid, value=named(m, Mux(fresh, start, accumulator) + total, "unrounded"))
        hold(wires, self.path.accumulator, self.path.rounding)
        update(m, accumulator, valid, wires["value"])
        return accumulator

    def _held_constant(self, number: int, shift: int) -> int:
        """What the accumulator makes of a bias."""
        assert self.path.accumulator
        format = self.path.accumulator.format
        dropped = max(shift, 0, abs(number).bit_length() - format.precision if format.precision else 0)
        whole, rest = divmod(abs(number), 1 << dropped)
        # A small real number with the same sign, parity and side of the tie rounds in the same way.
        quarters = rest and 2 + (2 * rest > 1 << dropped) - (2 * rest < 1 << dropped)
        sign = -1 if number < 0 else 1
        number = sign * (whole & ~1) + int(self.path.rounding.apply(np.array(sign * (whole % 2 + quarters / 4))))
        number <<= dropped
        low, high = (end << max(shift, 0) >> max(-shift, 0) for end in (format.low, format.high))
        if format.wrap:
            return (number - low) % (1 << format.bits + shift) + low
        if isinstance(format, Minifloat) and not format.subnormals and number.bit_length() <= format.mantissa + shift:
            return 0
        return min(max(number, low), high)


def hold(pipe: Pipeline, register: Register, rounding: Rounding) -> None:
    """Turn the pipeline's `value` into one that the register holds at its greatest shift."""
    format, shift = register.format, int(register.shift.max())
    size = 2 << max(len(pipe["value"]), shift)
    least = max(shift, 0)
    pipe.add(shift=Const(0))
    round_off(pipe, least, rounding, format.precision)
    value = pipe["value"]
    if isinstance(format, Minifloat):
        if not format.subnormals and (bits := format.mantissa + shift - least) > 0:
            value = Mux(abs(value) < 1 << bits, 0, value)
        value = (value << pipe["excess"])[: holding(-size, size).width]
        value = named(pipe.m, value.as_signed() if pipe["value"].shape().signed else value, "rounded")
    low, high = (end >> least - shift for end in (format.low, format.high))
    value = wrap(value, format.bits, format.signed) if format.wrap else clamp(value, low, high)
    pipe.step(holding(low << least, high << least), value=value.shift_left(least))
