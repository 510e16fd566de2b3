"""Integers of any size for the golden kernels, in arrays that the caller provides.

A number is the sum of `number[i] * 2**(BITS * i)`. After `carry`, every limb but the last is from 0 to 2**BITS - 1,
and the last has the sign: two's complement. Between carries, a limb has room for 2**26 terms.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .kernels import AWAY, CEIL, EVEN, FLOOR, INWARD, OUTWARD, STOCHASTIC, UP, ZERO, helper

if TYPE_CHECKING:
    from .kernels import Codes

BITS = 18
"""Three limbs hold a float64's 53 bits, and the product of two limbs is far from overflowing."""
MASK = (1 << BITS) - 1
RANDOM_BITS = 16


@helper
def clear(number: Codes) -> None:
    for i in range(len(number)):
        number[i] = 0


@helper
def add_integer(number: Codes, value: int, position: int) -> None:
    """number += value * 2**position"""
    i, rest, sign = position // BITS, abs(value), -1 if value < 0 else 1
    while rest:
        number[i] += sign * ((rest & MASK) << position % BITS)
        i, rest = i + 1, rest >> BITS


@helper
def split(value: float) -> tuple[int, int]:
    """A whole float as (integer of at most 53 bits, position of its lowest bit)."""
    if abs(value) < 2.0**53:
        return int(value), 0
    fraction, exponent = math.frexp(value)
    return int(fraction * 2.0**53), exponent - 53


@helper
def add_product(number: Codes, a: float, b: float, position: int) -> None:
    """number += a * b * 2**position, for whole floats."""
    (first, first_position), (second, second_position) = split(a), split(b)
    position += first_position + second_position
    first, rest = -first if second < 0 else first, abs(second)
    while rest and first:
        add_integer(number, first * (rest & 511), position)  # nine bits at a time, to stay within 63
        position, rest = position + 9, rest >> 9


@helper
def carry(number: Codes) -> None:
    for i in range(len(number) - 1):
        number[i + 1] += number[i] >> BITS
        number[i] &= MASK


@helper
def take_sign(number: Codes) -> int:
    """Leave the magnitude, and return 1 or -1."""
    carry(number)
    if number[len(number) - 1] >= 0:
        return 1
    give_sign(number, -1)
    return -1


@helper
def give_sign(number: Codes, sign: int) -> None:
    for i in range(len(number)):
        number[i] *= sign
    carry(number)


@helper
def bit(number: Codes, position: int) -> int:
    return int(number[position // BITS] >> position % BITS) & 1 if position >= 0 else 0


@helper
def length(magnitude: Codes) -> int:
    for i in range(len(magnitude) - 1, -1, -1):
        if magnitude[i]:
            return i * BITS + math.frexp(float(magnitude[i]))[1]
    return 0


@helper
def any_below(number: Codes, position: int) -> bool:
    for i in range(position // BITS):
        if number[i]:
            return True
    return position > 0 and number[position // BITS] & (1 << position % BITS) - 1 != 0


@helper
def clear_below(number: Codes, position: int) -> None:
    for i in range(position // BITS):
        number[i] = 0
    number[position // BITS] = number[position // BITS] >> position % BITS << position % BITS


@helper
def round_to(number: Codes, shift: int, precision: int, least: int, rounding: int, random: int) -> None:
    """To a multiple of 2**shift with at most `precision` bits, if that is not 0. Under `least` bits, it becomes 0."""
    sign = take_sign(number)
    dropped = max(shift, length(number) - precision) if precision else shift
    if rounding == STOCHASTIC:
        give_sign(number, sign)
        add_integer(number, random >> max(RANDOM_BITS - dropped, 0), max(dropped - RANDOM_BITS, 0))
        carry(number)
        clear_below(number, dropped)  # in two's complement, that is the floor
        sign = take_sign(number)
    elif any_below(number, dropped):
        if rounding in (FLOOR, CEIL, ZERO, OUTWARD):
            grows = rounding == OUTWARD or (rounding == CEIL and sign > 0) or (rounding == FLOOR and sign < 0)
        elif not bit(number, dropped - 1) or any_below(number, dropped - 1):
            grows = bit(number, dropped - 1) == 1
        elif rounding == EVEN:
            grows = bit(number, dropped) == 1
        else:
            grows = rounding != INWARD and (rounding == AWAY or (rounding == UP and sign > 0))
        clear_below(number, dropped)
        add_integer(number, 1 if grows else 0, dropped)
        carry(number)
    give_sign(number, 0 if length(number) < least else sign)


@helper
def compare(a: Codes, b: Codes) -> int:
    for i in range(len(a) - 1, -1, -1):
        if a[i] != b[i]:
            return 1 if a[i] > b[i] else -1
    return 0


@helper
def clamp(number: Codes, low: Codes, high: Codes) -> None:
    if compare(number, low) < 0:
        for i in range(len(number)):
            number[i] = low[i]
    elif compare(number, high) > 0:
        for i in range(len(number)):
            number[i] = high[i]


@helper
def wrap(number: Codes, bits: int, signed: bool) -> None:
    """Keep the lowest `bits`."""
    negative = signed and bit(number, bits - 1) == 1
    for i in range(bits // BITS + 1, len(number)):
        number[i] = 0
    number[bits // BITS] &= (1 << bits % BITS) - 1
    add_integer(number, -1 if negative else 0, bits)
    carry(number)


@helper
def to_float(number: Codes, shift: int) -> float:
    """number / 2**shift, which must fit a float64 exactly. It spoils the number."""
    sign, total = take_sign(number), 0.0
    for i in range(len(number)):
        if number[i]:
            total += math.ldexp(float(number[i]), int(BITS * i - shift))
    return sign * total
