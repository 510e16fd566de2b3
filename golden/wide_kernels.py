"""The kernels for all that 64-bit integers cannot do: minifloats, narrow accumulators, wrapping, huge sums.

They follow the rules of kernels.py. Tensors and constants are whole numbers in float64. `work` has, for each output
value, two numbers in limbs: the sum, and one for scratch.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from . import limbs
from .kernels import STOCHASTIC, along, broadcast, cell, helper, locate

if TYPE_CHECKING:
    from .kernels import Codes

# A register's rules are rows of these for each channel, beside its lowest and highest number in limbs.
IN_USE, SHIFT, PRECISION, LEAST_BITS, WRAP_BITS, SIGNED = range(6)

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_WORD = 0xFFFFFFFF


@helper
def _hold(number: Codes, rules: Codes, limits: Codes, rounding: int, random: int) -> None:
    """What a register, or the requantiser's output, makes of a number."""
    if rules[IN_USE]:
        limbs.round_to(number, rules[SHIFT], rules[PRECISION], rules[LEAST_BITS], rounding, random)
        limbs.clamp(number, limits[0], limits[1])
        if rules[WRAP_BITS]:
            limbs.wrap(number, rules[WRAP_BITS], rules[SIGNED] != 0)


@helper
def threefry(key0: int, key1: int, count0: int, count1: int) -> int:
    """The first word of Threefry-2x32 with 13 rounds (Salmon et al., SC11): only additions, rotations and XORs."""
    keys = (key0, key1, key0 ^ key1 ^ 0x1BD11BDA)
    a, b = (count0 + key0) & _WORD, (count1 + key1) & _WORD
    for step in range(13):
        a = (a + b) & _WORD
        b = ((b << _ROTATIONS[step % 8] | b >> 32 - _ROTATIONS[step % 8]) & _WORD) ^ a
        if step % 4 == 3:
            turn = step // 4 + 1
            a, b = (a + keys[turn % 3]) & _WORD, (b + keys[(turn + 1) % 3] + turn) & _WORD
    return a


def start(first: int, stride: int, out: Codes, work: Codes, bias: Codes) -> None:
    for i in range(first, out.size, stride):
        _, row, column, channel = locate(i, out)
        limbs.clear(work[i, 0])
        limbs.add_product(work[i, 0], broadcast(bias, row, column, channel), 1.0, 0)


def mac(
    first: int,
    stride: int,
    out: Codes,
    work: Codes,
    x: Codes,
    weights: Codes,
    window: Codes,
    groups: int,
    lift: Codes,
    rules: Codes,
    limits: Codes,
    group: int,
    rounding: int,
) -> None:
    """A convolution through a datapath. `rules` and `limits` are by channel, for the accumulator and the products."""
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        total, product = work[i, 0], work[i, 1]
        depth, count = weights.shape[3], weights[0].size
        base = channel // (out.shape[3] // groups) * depth
        _hold(total, rules[channel, 0], limits[channel, 0], rounding, 0)
        for number in range(count):
            j, k, d = number // depth // window[0, 1], number // depth % window[0, 1], number % depth
            r, c = cell(window, 0, row, j), cell(window, 1, column, k)
            if 0 <= r < x.shape[1] and 0 <= c < x.shape[2]:
                if rules[channel, 1, IN_USE]:
                    limbs.clear(product)
                    limbs.add_product(product, x[n, r, c, base + d], weights[channel, j, k, d], lift[channel])
                    _hold(product, rules[channel, 1], limits[channel, 1], rounding, 0)
                    for limb in range(len(total)):
                        total[limb] += product[limb]
                else:
                    limbs.add_product(total, x[n, r, c, base + d], weights[channel, j, k, d], lift[channel])
            if (number + 1) % group == 0 or number + 1 == count:
                _hold(total, rules[channel, 0], limits[channel, 0], rounding, 0)
            if number % 2**20 == 0:
                limbs.carry(total)


def term(first: int, stride: int, out: Codes, work: Codes, x: Codes, gain: Codes) -> None:
    """Add one term of a weighted sum."""
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        limbs.add_product(work[i, 0], x[n, row, column, channel], broadcast(gain, row, column, channel), 0)


def times(first: int, stride: int, out: Codes, work: Codes, x: Codes, y: Codes) -> None:
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        limbs.add_product(work[i, 0], x[n, row, column, channel], y[n, row, column, channel], 0)


def transformed(first: int, stride: int, out: Codes, work: Codes, x: Codes, matrix: Codes, axis: int) -> None:
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        for place in range(matrix.shape[1]):
            value = along(x, axis, n, row, column, channel, place)
            limbs.add_product(work[i, 0], value, matrix[column if axis else row, place], 0)


def shrunk(first: int, stride: int, out: Codes, work: Codes, x: Codes, gains: Codes, thresholds: Codes) -> None:
    """Add one input's soft threshold."""
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        value, threshold = x[n, row, column, channel], thresholds[row, column]
        if abs(value) > threshold:
            limbs.add_product(work[i, 0], value, gains[row, column], 0)
            limbs.add_product(work[i, 0], -threshold if value > 0 else threshold, gains[row, column], 0)


def look_up(first: int, stride: int, out: Codes, x: Codes, table: Codes, first_ordinal: int, precision: int) -> None:
    """`precision` is that of a minifloat input, or 0."""
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        size, ordinal = abs(x[n, row, column, channel]), 0
        while precision and size >= 1 << precision:  # each binade has so many codes; CUDA's ** is not exact
            size, ordinal = size / 2, ordinal + (1 << precision - 1)
        ordinal = int(math.copysign(ordinal + size, x[n, row, column, channel]))
        out[n, row, column, channel] = table[ordinal - first_ordinal]


def finish(
    first: int,
    stride: int,
    out: Codes,
    work: Codes,
    frames: Codes,
    multiplier: Codes,
    offset: Codes,
    rules: Codes,
    limits: Codes,
    rounding: int,
    seed: int,
    layer: int,
) -> None:
    """The requantiser: from the sums in `work` to the values in `out`."""
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        total, scaled = work[i, 0], work[i, 1]
        sign = limbs.take_sign(total)
        limbs.clear(scaled)
        limbs.add_product(scaled, broadcast(offset, row, column, channel), 1.0, 0)
        for limb in range(len(total)):
            limbs.add_product(
                scaled, broadcast(multiplier, row, column, channel), float(sign * total[limb]), limbs.BITS * limb
            )
        random = threefry(seed, layer, frames[n] & _WORD, i % out[0].size) >> 16 if rounding == STOCHASTIC else 0
        _hold(scaled, rules[channel], limits[channel], rounding, random)
        out[n, row, column, channel] = limbs.to_float(scaled, rules[channel, SHIFT])
