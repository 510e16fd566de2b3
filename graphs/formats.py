"""Number formats and rounding modes."""

import math
import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

import numpy as np

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Array

MAX_BITS = 32
MAX_FRACTION = 100


class Rounding(StrEnum):
    """Which neighbouring code a value takes. The first four go to the nearer one and differ only in ties."""

    EVEN = "even"
    AWAY = "away"  # ties away from zero
    UP = "up"  # ties toward plus infinity: add a half, then drop bits
    INWARD = "inward"  # ties toward zero
    FLOOR = "floor"
    CEIL = "ceil"
    ZERO = "zero"
    OUTWARD = "outward"  # always away from zero

    def apply(self, values: Array) -> Array:
        """Round real values to whole ones."""
        if self is Rounding.EVEN:
            return np.asarray(np.rint(values))
        below = np.floor(values)
        rest = values - below
        upward: dict[Rounding, Array | bool] = {
            Rounding.AWAY: values > 0,
            Rounding.UP: True,
            Rounding.INWARD: values < 0,
            Rounding.FLOOR: False,
            Rounding.CEIL: True,
            Rounding.ZERO: values < 0,
            Rounding.OUTWARD: values > 0,
        }
        nearest = self in (Rounding.AWAY, Rounding.UP, Rounding.INWARD)
        return np.asarray(
            below + (np.where(rest == 0.5, upward[self], rest > 0.5) if nearest else (rest > 0) & upward[self])
        )


@dataclass(frozen=True)
class Fixed:
    """Two's-complement or unsigned codes. `bits` counts the sign; without `fraction`, calibration picks the scale."""

    bits: int
    signed: bool = True
    fraction: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `s8`, `u4`, `s8.5` or `u8.-2`."""
        match = re.fullmatch(r"([su])(\d{1,3})(?:\.(-?\d{1,3}))?(?::sat)?", text.strip().lower())
        if not match:
            raise InputError(
                f"{text!r} is not a number format. Write s8 (signed, 8 bits), u4 (unsigned) or s8.5 (5 fraction bits)."
            )
        bits, fraction = int(match[2]), None if match[3] is None else int(match[3])
        if not 2 <= bits <= MAX_BITS:
            raise InputError(f"The format {text!r} has {bits} bits. Choose from 2 to {MAX_BITS}.")
        if abs(fraction or 0) > MAX_FRACTION:
            raise InputError(f"The format {text!r} has {fraction} fraction bits. Stay within ±{MAX_FRACTION}.")
        return cls(bits, match[1] == "s", fraction)

    @classmethod
    def holding(cls, low: int, high: int) -> Self:
        """The narrowest format with a code for every integer from `low` to `high`."""
        if low >= 0:
            return cls(max(high.bit_length(), 1), signed=False)
        return cls(max((~low).bit_length(), max(high, 0).bit_length()) + 1)

    @property
    def low(self) -> int:
        return -(1 << self.bits - 1) if self.signed else 0

    @property
    def high(self) -> int:
        return (1 << self.bits - self.signed) - 1

    def at(self, scale: float) -> Self:
        """This format with the fraction that `scale` amounts to, or with none if it is not a power of two."""
        mantissa, exponent = math.frexp(scale)
        return type(self)(self.bits, self.signed, 1 - exponent if mantissa == 0.5 else None)

    def __str__(self) -> str:
        return f"{'s' if self.signed else 'u'}{self.bits}" + ("" if self.fraction is None else f".{self.fraction}")


@dataclass(frozen=True)
class Grid:
    """The values `code * scale` for codes from `low` to `high`, of at most `precision` significant bits if given."""

    scale: float
    low: int
    high: int
    rounding: Rounding = Rounding.EVEN
    precision: int | None = None

    def codes(self, values: Array) -> Array:
        """The codes of real values, as whole floats."""
        steps = (values / self.scale).clip(self.low, self.high)
        if self.precision is None:
            return self.rounding.apply(steps)
        excess = (np.frexp(steps)[1] - self.precision).clip(min=0)
        return np.asarray(np.ldexp(self.rounding.apply(np.ldexp(steps, -excess)), excess).clip(self.low, self.high))
