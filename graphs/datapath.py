"""A MAC datapath that is not exact: products that are rounded, and an accumulator that is narrow or floating."""

import math
from dataclasses import dataclass

import numpy as np

from bittrue.graphs.formats import MAX_ACCUMULATOR_BITS, Fixed, Minifloat
from bittrue.graphs.ops import Array, require
from bittrue.graphs.rounding import Rounding
from bittrue.graphs.whole import unbounded

MAX_SHIFT = 900


@dataclass(frozen=True, eq=False)
class Register:
    """Holds a whole number in `format`, whose step is `2**shift` for each output channel.

    A minifloat's `shift` may be negative: it then has finer steps than any number that reaches it.
    """

    format: Fixed | Minifloat
    shift: Array

    def __post_init__(self) -> None:
        require(
            self.format.bits <= MAX_ACCUMULATOR_BITS and np.abs(self.shift).max() <= MAX_SHIFT, "a register is too wide"
        )
        require(self.shift.min() >= -spare_bits(self.format), "a register's limits are not whole numbers")

    @property
    def limits(self) -> tuple[Array, Array]:
        """The least and the greatest number that it holds, as Python's integers."""
        up, down = unbounded(self.shift.clip(min=0)), unbounded((-self.shift).clip(min=0))
        return self.format.low << up >> down, self.format.high << up >> down

    @property
    def step(self) -> Array:
        """The finest step between the numbers that it holds."""
        return np.asarray(np.ldexp(1.0, self.shift.clip(min=0)))


def spare_bits(format: Fixed | Minifloat) -> int:
    """How much finer than 1 a format's step may be while its limits stay whole numbers."""
    return (format.high & -format.high).bit_length() - 1 if isinstance(format, Minifloat) else 0


@dataclass(frozen=True, eq=False)
class Datapath:
    """sum = accumulator(bias), and then for each `group` of products: sum = accumulator(sum + their total).

    A product is `products(weight * input * 2**lift)`; `lift` makes room for a register with finer steps than the
    products'. They come by kernel row, then column, then channel, and padding counts as products of zero.
    A register that is None is exact.
    """

    accumulator: Register | None
    products: Register | None
    lift: Array
    group: int = 1
    rounding: Rounding = Rounding.EVEN

    def __post_init__(self) -> None:
        require(
            self.group > 0 and self.lift.min() >= 0 and self.lift.max() <= MAX_SHIFT,
            "the group or lift is out of range",
        )
        require(self.rounding is not Rounding.STOCHASTIC, "only a requantiser rounds stochastically")
        require(all(r.shift.shape == self.lift.shape for r in self.registers), "a register does not fit the channels")

    @property
    def registers(self) -> list[Register]:
        return [register for register in (self.accumulator, self.products) if register]

    def changes_nothing(self, low: Array, high: Array) -> bool:
        """Whether sums that exactly lie from `low` to `high` always come out exact."""
        register = self.accumulator
        if self.products or not register or register.format.precision or register.shift.any():
            return not self.registers
        return bool(register.format.low <= low.min() and high.max() <= register.format.high)

    def bound(self, size: Array, count: int) -> tuple[Array, Array]:
        """Limits on a sum of `count` products whose magnitudes, with the bias's, add up to at most `size`."""
        size = size.astype(np.float64)
        if products := self.products:
            # Wrapping makes no number larger, except a negative one that must be unsigned.
            largest = np.maximum(*map(np.abs, products.limits)).astype(np.float64)
            size = size + count * largest if products.format.wrap else 2 * size + count * products.step
        if accumulator := self.accumulator:
            steps, precision = -(-count // self.group) + 1, accumulator.format.precision
            growth = math.exp(min(steps * math.log1p(2.0 ** (1 - precision)), 700)) if precision else 1
            with np.errstate(over="ignore"):
                grown = (size + steps * accumulator.step) * growth
            # The nearest value to `sum + total` is no further from it than `sum` is.
            size = np.minimum(grown, 2 * size) if self.rounding.is_nearest else grown
        high = unbounded(np.ceil(size.clip(max=2.0**1000) * (1 + 2.0**-30)))
        if not accumulator:
            return -high, high
        least, greatest = accumulator.limits
        if accumulator.format.wrap:
            fits = (least <= -high) & (high <= greatest)
            return np.where(fits, -high, least), np.where(fits, high, greatest)
        return np.maximum(-high, least), np.minimum(high, greatest)
