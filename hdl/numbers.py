"""Number formats in a circuit.

A stream carries a value's ordinal in two's complement: the value itself, or for a minifloat how many codes it is from
zero. Ordinals keep zero and the order, so padding, maxima, tables and data movement need not know the format.
"""

from dataclasses import dataclass

from amaranth import Cat, Const, Module, Mux, Value

from bittrue.graphs.formats import Fixed, Format, Minifloat, Scaled, Signs
from bittrue.graphs.program import Tensor
from bittrue.hdl.arithmetic import clamp, holding, named, wrap


@dataclass(frozen=True)
class Number:
    """`significand << exponent`. If `is_sign`, the significand is -1, 0 or 1, and takes no multiplier."""

    significand: Value
    exponent: Value | None = None
    is_sign: bool = False

    @property
    def value(self) -> Value:
        return self.significand if self.exponent is None else self.significand << self.exponent

    def __mul__(self, other: "Number") -> "Number":
        if self.is_sign and not other.is_sign:
            return other * self
        a, b = self.significand, other.significand
        product = Mux(b.any(), Mux(b < 0, -a, a), 0) if other.is_sign else a * b
        exponents = [e for e in (self.exponent, other.exponent) if e is not None]
        return Number(product, sum(exponents[1:], exponents[0]) if exponents else None)


def is_sign(format: Format) -> bool:
    return isinstance(format, Signs) or format.precision == 1


def from_ordinal(m: Module, ordinal: Value, format: Format) -> Number:
    if not isinstance(format, Minifloat):
        return Number(ordinal, is_sign=is_sign(format))
    return _from_fields(m, ordinal < 0, named(m, abs(ordinal), "magnitude"), format)


def from_code(m: Module, code: Value, format: Format) -> Number:
    """From the bits that `format.encode` gives."""
    if isinstance(format, Minifloat):
        return _from_fields(m, code[-1], code[:-1], format)
    if format == Signs():
        return Number(Cat(1, code).as_signed(), is_sign=True)
    value = code.as_signed() if format.signed else code
    if isinstance(format, Scaled) and format.zero:
        shape = holding(format.low, format.high)
        value = wrap(value - format.zero, shape.width, shape.signed)
    return Number(value, is_sign=is_sign(format))


def _from_fields(m: Module, negative: Value, magnitude: Value, format: Minifloat) -> Number:
    field = magnitude[format.mantissa : format.bits - 1] if len(magnitude) > format.mantissa else Const(0, 1)
    size = Cat(magnitude[: format.mantissa], field.any())
    exponent = Mux(field.any(), field - 1, 0)[: len(field)]
    return Number(named(m, Mux(negative, -size, size), "significand"), named(m, exponent, "exponent"), is_sign(format))


def port_format(tensor: Tensor) -> Format:
    """A tensor of signs may also hold zeros, so it takes two bits."""
    return Fixed(2) if isinstance(tensor.format, Signs) else tensor.format


def read_port(m: Module, code: Value, tensor: Tensor) -> Value:
    """The ordinal of a port's code. One outside the tensor's range saturates, as infinity and NaN do."""
    format, ordinals = port_format(tensor), tensor.ordinals
    if isinstance(format, Minifloat):
        size = code[:-1] if format.subnormals else Mux(code[:-1] < format.least, 0, code[:-1])
        ordinal = Mux(code[-1], -size, size)
    else:
        ordinal = from_code(m, code, format).value
    return clamp(named(m, ordinal, "ordinal"), ordinals[0], ordinals[-1])


def write_port(ordinal: Value, tensor: Tensor) -> Value:
    format = tensor.format
    if isinstance(format, Minifloat):
        return abs(ordinal) | (ordinal < 0).shift_left(format.bits - 1)
    return ordinal + format.zero if isinstance(format, Scaled) and format.zero else ordinal
