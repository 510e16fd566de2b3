"""Number formats.

Whatever its format, a value is a whole number of steps, from `low` to `high`, and a tensor's scale says what one step
is worth. For a minifloat the step is its smallest subnormal. `encode` gives the bits that stand for such a number.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Array, require
from bittrue.graphs.rounding import Rounding

MAX_BITS = 32
MAX_ACCUMULATOR_BITS = 128
MAX_FRACTION = 100
MAX_BIAS = 300


class _Integers:
    """What the formats with evenly spaced values share."""

    precision: ClassVar[None] = None
    wrap: bool = False
    bits: int
    low: int
    high: int

    def round(self, steps: Array, rounding: Rounding = Rounding.EVEN) -> Array:
        """The values, as whole floats, that real numbers of steps become."""
        if not self.wrap:
            return rounding.apply(np.clip(steps, float(self.low), float(self.high)))
        return np.asarray((rounding.apply(steps) % 2.0**self.bits - self.low) % 2.0**self.bits + self.low)

    def encode(self, values: Array) -> Array:
        """Bit patterns, as non-negative integers."""
        return values.astype(np.int64) & (1 << self.bits) - 1


@dataclass(frozen=True)
class Fixed(_Integers):
    """Two's-complement or unsigned. `bits` counts the sign; without `fraction`, calibration picks a power of two."""

    bits: int
    signed: bool = True
    fraction: int | None = None
    wrap: bool = False

    @classmethod
    def holding(cls, low: int, high: int) -> Self:
        """The narrowest format with a code for every integer from `low` to `high`."""
        if low >= 0:
            return cls(max(high.bit_length(), 1), signed=False)
        return cls(max((~low).bit_length(), max(high, 0).bit_length()) + 1)

    @property
    def low(self) -> int:  # type: ignore[override]
        return -(1 << self.bits - 1) if self.signed else 0

    @property
    def high(self) -> int:  # type: ignore[override]
        return (1 << self.bits - self.signed) - 1

    @property
    def scale(self) -> float | None:
        return None if self.fraction is None else 2.0**-self.fraction

    def at(self, scale: float | None) -> Self:
        """This format pinned to `scale`, if its notation can say so, and otherwise free."""
        exponent = _exponent(scale)
        return replace(self, fraction=None if exponent is None else -exponent)

    def __str__(self) -> str:
        fraction = "" if self.fraction is None else f".{self.fraction}"
        return f"{'s' if self.signed else 'u'}{self.bits}{fraction}{':wrap' * self.wrap}"


@dataclass(frozen=True)
class Scaled(_Integers):
    """Integers with any float32 scale. The bits are those of `value + zero`."""

    bits: int
    signed: bool = True
    scale: float | None = None
    zero: int = 0

    def __post_init__(self) -> None:
        require(self.low <= 0 <= self.high, f"the zero point {self.zero} is not a code")

    @property
    def low(self) -> int:  # type: ignore[override]
        return Fixed(self.bits, self.signed).low - self.zero

    @property
    def high(self) -> int:  # type: ignore[override]
        return Fixed(self.bits, self.signed).high - self.zero

    def at(self, scale: float | None) -> Self:
        return replace(self, scale=scale)

    def encode(self, values: Array) -> Array:
        return super().encode(values.astype(np.int64) + self.zero)

    def __str__(self) -> str:
        codes = Fixed(self.bits, self.signed)
        return f"{codes}:scaled" if self.scale is None else f"{codes}*{np.float32(self.scale)!s}@{self.zero}"


@dataclass(frozen=True)
class Signs(_Integers):
    """Weights of -1 and +1 in one bit, which is set for -1; or, if `ternary`, also 0, in two's complement."""

    ternary: bool = False
    signed: ClassVar[bool] = True
    scale: ClassVar[None] = None
    low = -1
    high = 1

    @property
    def bits(self) -> int:  # type: ignore[override]
        return 1 + self.ternary

    def at(self, scale: float | None) -> Self:
        return self

    def round(self, steps: Array, rounding: Rounding = Rounding.EVEN) -> Array:
        return super().round(steps, rounding) if self.ternary else np.where(steps < 0, -1, 1).astype(steps.dtype)

    def encode(self, values: Array) -> Array:
        return super().encode(values) if self.ternary else (values < 0).astype(np.int64)

    def __str__(self) -> str:
        return "ternary" if self.ternary else "binary"


@dataclass(frozen=True)
class Minifloat:
    """A sign, an exponent and a mantissa. It saturates. Without `bias`, calibration picks one.

    `top` says what the highest codes are: "finite" numbers, one NaN ("fn"), or infinities and NaNs ("ieee").
    Without `subnormals`, a result that would be one is zero.
    """

    exponent: int
    mantissa: int
    bias: int | None = None
    top: str = "finite"
    subnormals: bool = True
    signed: ClassVar[bool] = True
    wrap: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require(
            1 <= self.exponent <= 8 and 0 <= self.mantissa <= 23, "the exponent has 1 to 8 bits, the mantissa 0 to 23"
        )
        require(abs(self.bias or 0) <= MAX_BIAS, f"the bias is within ±{MAX_BIAS}")
        fits = {"finite": True, "fn": self.mantissa > 0, "ieee": self.exponent > 1}
        require(fits.get(self.top), f"it is too small for :{self.top}")

    @classmethod
    def usual(cls, exponent: int, mantissa: int, bias: int | None = None) -> Self:
        """With the highest codes as OCP or IEEE 754 has them, where one of them has the format."""
        tops = {(4, 3): "fn", (5, 2): "ieee", (5, 10): "ieee", (8, 7): "ieee", (8, 23): "ieee"}
        return cls(exponent, mantissa, bias, tops.get((exponent, mantissa), "finite"))

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa

    @property
    def precision(self) -> int:
        return self.mantissa + 1

    @property
    def high(self) -> int:
        return (2**self.precision - 1 - (self.top == "fn")) << 2**self.exponent - 2 - (self.top == "ieee")  # type: ignore[no-any-return]

    @property
    def low(self) -> int:
        return -self.high

    @property
    def least(self) -> int:
        """The smallest value above zero."""
        return 1 if self.subnormals else 1 << self.mantissa

    @property
    def scale(self) -> float | None:
        return None if self.bias is None else 2.0 ** (1 - self.bias - self.mantissa)

    @property
    def standard(self) -> Self:
        """With its own bias, or else the one that IEEE 754 would give it."""
        return self if self.bias is not None else replace(self, bias=2 ** (self.exponent - 1) - 1)

    def at(self, scale: float | None) -> Self:
        exponent = _exponent(scale)
        return replace(self, bias=None if exponent is None else 1 - self.mantissa - exponent)

    def round(self, steps: Array, rounding: Rounding = Rounding.EVEN) -> Array:
        steps = np.clip(np.asarray(steps, np.float64), float(self.low), float(self.high))
        excess = (np.frexp(steps)[1] - self.precision).clip(min=0)
        values: Array = np.ldexp(rounding.apply(np.ldexp(steps, -excess)), excess)
        return values if self.subnormals else np.where(np.abs(values) < self.least, 0, values)

    def ordinal(self, values: Array) -> Array:
        """How many codes each value is above or below zero."""
        size = np.abs(np.asarray(values, np.float64))
        excess = (np.frexp(size)[1].astype(np.int64) - self.precision).clip(min=0)
        codes = (excess << self.mantissa) + np.ldexp(size, -excess).astype(np.int64)
        return np.asarray(np.where(np.less(values, 0), -codes, codes))

    def from_ordinal(self, ordinals: Array) -> Array:
        excess = ((np.abs(ordinals) >> self.mantissa) - 1).clip(min=0)
        return np.asarray(np.sign(ordinals) * np.ldexp(np.abs(ordinals) - (excess << self.mantissa), excess))

    def encode(self, values: Array) -> Array:
        return np.asarray(np.abs(self.ordinal(values)) | (values < 0).astype(np.int64) << self.bits - 1, np.int64)

    def __str__(self) -> str:
        if self == Minifloat(self.exponent, 0):
            return f"pow2.{self.bits}"
        bias = "" if self.bias is None else f"b{self.bias}"
        top = "" if self.top == self.usual(self.exponent, self.mantissa).top else f":{self.top}"
        return f"e{self.exponent}m{self.mantissa}{bias}{top}{':nosub' * (not self.subnormals)}"


Format = Fixed | Scaled | Signs | Minifloat

NAMED = {
    "fp4_e2m1": "e2m1b1",
    "fp6_e2m3": "e2m3b1",
    "fp6_e3m2": "e3m2b3",
    "fp8_e4m3": "e4m3b7",
    "fp8_e5m2": "e5m2b15",
    "float16": "e5m10b15",
    "bfloat16": "e8m7b127",
    "float32": "e8m23b127",
}
_ALIASES = {"fp4": "fp4_e2m1", "fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}


def parse_format(text: str, max_bits: int = MAX_BITS) -> Format:
    """Read the notation of docs/formats.md."""
    name, *flags = (part.strip() for part in text.lower().split(":"))
    name = re.sub(r"^float([468])_(e\dm\d)(fn)?$", r"fp\1_\2", name)  # as NumPy's and PyTorch's types are named
    name = NAMED.get(_ALIASES.get(name, name), name)
    try:
        format = _base_format(name, max_bits)
        require(not {"sat", "wrap"} <= set(flags), "it cannot both saturate and wrap")
        for flag in flags:
            format = _flagged(format, flag)
    except ValueError as error:
        raise InputError(
            f"{text!r} is not a number format: {error}. Write, for example, s8, u4, s8.5, s12:wrap, u8:scaled, e4m3, "
            "e4m3b7, float16, pow2.4 or binary. See docs/formats.md."
        ) from error
    return format


def _base_format(name: str, max_bits: int) -> Format:
    if name in ("binary", "ternary"):
        return Signs(name == "ternary")
    if match := re.fullmatch(r"pow2\.(\d{1,2})", name):
        require(2 <= int(match[1]) <= 8, "a power-of-two code has 2 to 8 bits")
        return Minifloat(int(match[1]) - 1, 0)
    if match := re.fullmatch(r"e(\d{1,2})m(\d{1,2})(?:b(-?\d{1,4}))?", name):
        return Minifloat.usual(int(match[1]), int(match[2]), None if match[3] is None else int(match[3]))
    match = re.fullmatch(r"([su])(\d{1,4})(?:\.(-?\d{1,4})|\*([-+.e\d]+)(?:@(-?\d{1,10}))?)?", name)
    if not match:
        raise ValueError("its name is unknown")
    bits, signed = int(match[2]), match[1] == "s"
    require(1 <= bits <= max_bits, f"it has {bits} bits, and the limit is 1 to {max_bits}")
    if match[4]:
        require(1e-37 < float(match[4]) < 1e37, "its scale is out of range")
        return Scaled(bits, signed, float(np.float32(match[4])), int(match[5] or 0))
    require(abs(int(match[3] or 0)) <= MAX_FRACTION, f"its fraction bits are past ±{MAX_FRACTION}")
    return Fixed(bits, signed, None if match[3] is None else int(match[3]))


def _flagged(format: Format, flag: str) -> Format:
    match format, flag:
        case _, "sat":
            return format
        case Fixed(), "wrap":
            return replace(format, wrap=True)
        case Fixed(bits, signed, None, False), "scaled":
            return Scaled(bits, signed)
        case Minifloat(), "finite" | "fn" | "ieee":
            return replace(format, top=flag)
        case Minifloat(), "nosub":
            return replace(format, subnormals=False)
    raise ValueError(f"{format} does not take :{flag}")


def _exponent(scale: float | None) -> int | None:
    mantissa, exponent = math.frexp(scale or 0)
    return exponent - 1 if mantissa == 0.5 else None


@dataclass(frozen=True)
class Grid:
    """Where a tensor's real values go: to steps of `scale`, from `low` to `high`, that `format` has."""

    scale: float
    low: int
    high: int
    rounding: Rounding = Rounding.EVEN
    format: Format | None = None
    """By default the narrowest fixed-point one."""

    def steps(self, values: Array) -> Array:
        """As whole floats."""
        steps = np.clip(values / self.scale, float(self.low), float(self.high))
        return self.format.round(steps, self.rounding) if self.format else self.rounding.apply(steps)
