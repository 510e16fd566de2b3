"""A sum of products as passes, each of which has operands that a kernel takes and a sum that fits 32 bits."""

import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from bittrue.graphs.ops import Array
from bittrue.graphs.program import Tensor
from bittrue.sim.engine.memory import Buffer
from bittrue.sim.engine.tiles import SIGN_BIT

_SAFE_TAPS = 2**14  # so many times 4 * 255 * 128 is under 2**31
_FEWEST_TAPS = 6  # a pass costs about as much again as so many taps
_SHIFT = attrgetter("shift")


class Pass(NamedTuple):
    """Weights are (channels, taps, values of a tap). The pass counts `2**shift` times."""

    taps: Array
    tops: Array
    """The greatest magnitude that each tap can read."""
    weights: Array
    shift: int

    def only(self, taps: Array | slice) -> "Pass":
        return Pass(self.taps[taps], self.tops[taps], self.weights[:, taps], self.shift)

    @property
    def reach(self) -> Array:
        """How far each tap can move each channel's sum."""
        return np.asarray(np.abs(self.weights, dtype=np.float64).sum(axis=2) * self.tops)


def top_of(tensor: Tensor, x: Buffer, first_bit: int, bits: int) -> int:
    """The most that those bits of a stored value, or of a zero in the border, can be."""
    return min(max(tensor.high, 0) - x.coding.base >> first_bit, (1 << bits) - 1)


def word_centres(tensor: Tensor, x: Buffer) -> list[int]:
    """What is taken from each two planes to make them signed words. An upper word keeps its zeros if it can."""
    tops = [top_of(tensor, x, 8 * plane, 16) for plane in range(0, x.coding.planes, 2)]
    return [0 if word and top < 2**15 else (top + 1) // 2 for word, top in enumerate(tops)]


def in_one(passes: Sequence[Pass]) -> Pass:
    """With weights of any size, and without idle taps."""
    whole = _concatenated([p._replace(weights=p.weights.astype(np.int64) << p.shift, shift=0) for p in passes])
    return whole.only(np.flatnonzero(whole.weights.any(axis=(0, 2))))


def in_bytes(passes: Sequence[Pass]) -> list[Pass]:
    """With weights of one signed byte. Those of one shift are joined, as far as no sum can overflow."""
    parts = sorted((part for whole in passes for part in _digits(whole, 8)), key=_SHIFT)
    joined = (_concatenated(list(group)) for _, group in itertools.groupby(parts, _SHIFT))
    return [run for whole in joined for run in _runs(whole, _SAFE_TAPS)]


def in_words(whole: Pass, may_wrap: bool) -> list[Pass]:
    """With weights of 16 bits or fewer: the fewest digits whose sums need not be cut into very short runs.

    If the sum `may_wrap`, a lone pass need not be cut at all.
    """
    bits = max(int(whole.weights.max()), ~int(whole.weights.min())).bit_length() + 1
    if may_wrap and bits <= 16:
        return list(_digits(whole, 16))
    for count in itertools.count(-(-bits // 16)):
        digits = list(_digits(whole, -(-bits // count)))
        if all(lengths := list(map(_safe_length, digits))):
            break
    return [run for digit, length in zip(digits, lengths, strict=True) for run in _runs(digit, length)]


def _safe_length(whole: Pass) -> int:
    """For runs that cannot overflow, or 0 if they would be too short."""
    reach, length = whole.reach, whole.taps.size
    while (worst := np.add.reduceat(reach, range(0, whole.taps.size, length), axis=1).max()) >= SIGN_BIT:
        length = min(int(length * max(SIGN_BIT / worst, 0.5)), length - 1)
        if length < _FEWEST_TAPS:
            return 0
    return length


def _runs(whole: Pass, length: int) -> Iterator[Pass]:
    return (whole.only(slice(first, first + length)) for first in range(0, whole.taps.size, length))


def _concatenated(passes: Sequence[Pass]) -> Pass:
    taps, tops, weights, shifts = zip(*passes, strict=True)
    return Pass(np.concatenate(taps), np.concatenate(tops), np.concatenate(weights, axis=1), shifts[0])


def _digits(whole: Pass, bits: int) -> Iterator[Pass]:
    """Passes with signed weights of so many bits, and without idle taps."""
    rest, shift, half = whole.weights, whole.shift, 1 << bits - 1
    while rest.size:
        if -half <= rest.min() and rest.max() < half:
            digit, rest = rest, rest[:0]
        else:
            rest = rest.astype(np.promote_types(rest.dtype, np.int32))
            digit = ((rest & 2 * half - 1) ^ half) - half
            rest = (rest >> bits) + (digit < 0)
        part, used = Pass(whole.taps, whole.tops, digit, shift), np.any(np.any(digit, axis=0), axis=1)
        if used.any():
            yield part if used.all() else part.only(used)
        shift += bits
