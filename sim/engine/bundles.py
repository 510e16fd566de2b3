"""Weights laid out for AVX2, whose byte products are fast only while their sums stay within 16 bits.

The weights are known beforehand, so taps are put into bundles whose sums span less than 2**16 for any input. Each
bundle starts from a constant that centres that span, and only its end is widened. A tap whose two neighbouring products
could saturate by themselves becomes two: the weights' low four bits, and the rest, which counts 16 times.

`tiles.add_bundles` reads the result, which is a table of 32-bit numbers and then rows of vectors:

    table: bundles, offset of the rows, and for each bundle its taps, its factor twice in 16 bits, and the taps' offsets
    rows:  what undoes the centring, and for each bundle its centre and the taps' weights
"""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np

from bittrue.graphs.ops import Array
from bittrue.sim.engine.machine import compile_cached
from bittrue.sim.engine.memory import CACHE_LINE

_OPEN = 8  # how many of the latest bundles a tap may join
_MOST_TAPS = 32


def bundled(weights: Array, offsets: Array, tops: Array) -> Array:
    """`weights` is (taps, lanes) of four bytes each. `tops` has the greatest byte that each tap can read."""
    taps, lanes = weights.shape
    table, rows = np.empty(6 * taps + CACHE_LINE, np.int32), np.empty((4 * taps + 1, lanes), np.int32)
    pairs = np.ascontiguousarray(weights).view(np.int8)
    used = _compiled()(pairs, offsets.astype(np.int32), tops.astype(np.int32), table, rows.view(np.int8))
    return np.concatenate([table[: table[1] // 4], rows[:used]], axis=None)


@cache
def _compiled() -> Callable[..., int]:
    words, rows = numba.int32[::1], numba.int8[:, ::1]
    return compile_cached(_bundle, "avx2", rows, words, words, words, rows)


def _bundle(weights: Array, offsets: Array, tops: Array, table: Array, rows: Array) -> int:
    """Fill in `table` and `rows`, and return how many rows there are."""
    count, width = weights.shape
    sums = width // 2
    # Digit 0 of a tap has its weights or their low bits, and digit 1 their high bits or nothing.
    digits = np.empty((2, count, width), np.int8)
    for tap in range(count):
        greatest = 0
        for i in range(sums):
            greatest = max(greatest, abs(weights[tap, 2 * i] + weights[tap, 2 * i + 1]))
        is_split = greatest * tops[tap] >= 2**15
        for i in range(width):
            digits[1, tap, i] = (weights[tap, i] + 8 >> 4) * is_split
            digits[0, tap, i] = weights[tap, i] - 16 * digits[1, tap, i]

    members, sizes = np.empty((2 * count, _MOST_TAPS), np.int32), np.empty(2 * count, np.int32)
    spans, span = np.empty((_OPEN, sums), np.int32), np.empty(sums, np.int32)
    bundles = first = 0
    for digit in range(2):
        first = bundles
        for tap in range(count):
            widest = 0
            for i in range(sums):
                a, b = np.int32(digits[digit, tap, 2 * i]), np.int32(digits[digit, tap, 2 * i + 1])
                span[i] = (abs(a) + abs(b)) * tops[tap]
                widest |= span[i]
            if not widest:
                continue
            chosen = max(first, bundles - _OPEN)
            while chosen < bundles:
                widest = 0
                for i in range(sums):
                    widest |= spans[chosen % _OPEN, i] + span[i]
                if widest < 2**16 and sizes[chosen] < _MOST_TAPS:
                    break
                chosen += 1
            if chosen == bundles:
                bundles, sizes[chosen], spans[chosen % _OPEN] = bundles + 1, 0, 0
            for i in range(sums):
                spans[chosen % _OPEN, i] += span[i]
            members[chosen, sizes[chosen]] = tap
            sizes[chosen] += 1

    centres, undo, entry, row = rows.view(np.int16), rows.view(np.int32)[0], 2, 1
    undo[:] = 0
    for size in range(1, _MOST_TAPS + 1):  # in order of size, so that the kernel's branches can be predicted
        for bundle in range(bundles):
            if sizes[bundle] == size:
                digit = int(bundle >= first)
                table[entry], table[entry + 1], centres[row] = size, 0x10001 << 4 * digit, -(2**15)
                for place in range(size):
                    tap = members[bundle, place]
                    table[entry + 2 + place] = offsets[tap]
                    for i in range(width):
                        rows[row + 1 + place, i] = digits[digit, tap, i]
                    for i in range(sums):
                        least = min(digits[digit, tap, 2 * i], 0) + min(digits[digit, tap, 2 * i + 1], 0)
                        centres[row, i] -= least * tops[tap]
                for i in range(sums // 2):
                    undo[i] -= centres[row, 2 * i] + centres[row, 2 * i + 1] << 4 * digit
                entry, row = entry + 2 + size, row + 1 + size
    table[0], table[1] = bundles, 4 * entry + -4 * entry % CACHE_LINE
    return row
