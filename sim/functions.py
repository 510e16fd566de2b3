"""Functions of one value as piecewise Chebyshev series, and the choice between such a series and a plain table."""

import bisect
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from bittrue.graphs.chebyshev import MAX_FRACTION, Iteration, Series
from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import Array
from bittrue.sim.minimax import minimax

MULTIPLIER_BITS = 2**12
"""How many bits of memory one multiplier counts as."""
EXACT_TABLE_BITS = 2**16
"""A table of up to this size is kept, since it rounds correctly. It takes a 12-bit input to a 16-bit output."""

_FIT_ERROR = 0.4
"""In output steps. The last rounding takes 0.5 more, and the rest is left for the coefficients and the iteration."""
_TOLERANCE = 1 - 2**-8
"""A little under one step, as another implementation of the real function may differ in its last digits."""
_FLAT = 0.25
"""Toward either end, a function counts as constant while it stays within so many steps of its last value."""
_POINTS = 32
"""For each degree. A longer segment is fitted at so many of its codes, and all are checked afterwards."""
_MAX_DEGREE = 8
_FEW_SEGMENTS = 32
_GRID = 2**12
_HUGE = 2**36


class _Layout(NamedTuple):
    """Segments of `2**bits` codes. `first` counts from the target's lowest code."""

    segments: int
    bits: int
    first: int


class Target:
    """A real function at every input code, in output steps. Where it is NaN, any result will do."""

    def __init__(self, function: Callable[[Array], Array], codes: range, low: int, high: int) -> None:
        self.codes, self.low, self.high = codes, low, high
        with np.errstate(all="ignore"):
            values = np.broadcast_to(function(np.arange(codes.start, codes.stop, dtype=np.float64)), len(codes))
        # Processors differ in the last digit of tanh or exp, which should not lead to another circuit.
        values = np.rint(values.astype(np.float64).clip(-_HUGE, _HUGE) * _GRID) / _GRID
        known = np.flatnonzero(~np.isnan(values))
        self.known, self.wanted = known + codes.start, values[known].clip(low, high)
        self.values = np.interp(np.arange(len(codes)), known, values[known]) if known.size else values
        self._key = codes, low, high, values.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and self._key == other._key

    def errors(self, series: Series) -> Array:
        """In steps, for each code at which the function is a number."""
        return np.asarray(series(self.known) - self.wanted)

    def is_met_by(self, series: Series) -> bool:
        return bool(abs(self.errors(series)).max() <= _TOLERANCE)

    @cached_property
    def layouts(self) -> list[_Layout]:
        """The ways to cover the span in which the clipped function varies, from the fewest segments on.

        A polynomial follows a kink badly, so segments meet where kinks tend to be: at zero, or at an end.
        """
        values = self.values.clip(self.low, self.high)
        leaves, arrives = (np.flatnonzero(abs(values - end) > _FLAT) for end in (values[0], values[-1]))
        ends = int(leaves[0]) - 1 if leaves.size else 0, int(arrives[-1]) + 1 if arrives.size else 0
        start, stop = min(ends), max(ends) + 1
        layouts = []
        for bits in range(1, max((stop - start - 1).bit_length(), 1) + 1):
            firsts = (start - (start - edge) % (1 << bits) for edge in (-self.codes.start, 0, start, stop))
            layouts += [_Layout(-(first - stop >> bits), bits, first) for first in dict.fromkeys(firsts)]
        return sorted(layouts, key=lambda layout: (layout.segments, layout.bits)) if self.known.size else []

    @cached_property
    def roughest(self) -> int:
        """The place at which a fit is most likely to fail."""
        return int(abs(np.diff(self.values.clip(self.low, self.high), 2)).argmax()) + 1


def table_bits(codes: range, low: int, high: int) -> int:
    return len(codes) * Fixed.holding(min(low, 0), max(high, 0)).bits


def memory_bits(series: Series) -> int:
    return len(series.coefficients) * sum(series.widths)


def size_in_bits(series: Series) -> int:
    """Its memory, and the multipliers that give a value in every cycle."""
    return memory_bits(series) + _multiplier_bits(series.iteration)


def choose_series(
    function: Callable[[Array], Array], codes: range, low: int, high: int, *, always: bool = False
) -> Series | None:
    """The smallest series within one step of `clip(function(x), low, high)` for all `codes`, unless a table is smaller.

    `function` takes real x, counted in input steps, and gives output steps. With `always`, a table is no rival.
    """
    rival = np.inf if always else table_bits(codes, low, high)
    return None if rival <= EXACT_TABLE_BITS else smallest_series(Target(function, codes, low, high), rival)


@lru_cache(maxsize=8)  # a search for widths asks for the same function again and again
def smallest_series(target: Target, rival: float = np.inf) -> Series | None:
    """The smallest of any degree, if it has under `rival` bits. It has one lane, as more can only add multipliers."""
    best = None
    for degree in range(1, _MAX_DEGREE + 1):
        if series := fit_series(target, degree, 1, rival):
            best, rival = series, size_in_bits(series)
    return best


def fit_series(target: Target, degree: int, lanes: int, rival: float = np.inf) -> Series | None:
    """The series of that degree with the fewest segments, and then the fewest bits, if it has under `rival` bits."""
    room = rival - _multiplier_bits(Iteration(degree, lanes, 1))
    for layout in target.layouts:
        if layout.segments * (degree + 1) >= room:
            break
        if layout.segments > _FEW_SEGMENTS:  # most layouts fail, and one segment can show that
            first = target.roughest - (target.roughest - layout.first) % (1 << layout.bits)
            if _fit(target, _Layout(1, layout.bits, first), degree) is None:
                continue
        if (real := _fit(target, layout, degree)) is None:
            continue
        if layout.segments * np.frexp(abs(real).max(axis=0))[1].clip(min=1).sum() >= room:
            break
        if series := _in_whole_numbers(target, layout, real, lanes):
            return series if size_in_bits(series) < rival else None
    return None


def _multiplier_bits(iteration: Iteration) -> int:
    return MULTIPLIER_BITS * (iteration.products + iteration.degree)


def _fit(target: Target, layout: _Layout, degree: int) -> Array | None:
    """Real coefficients for each segment, if all come close enough."""
    length, points = 1 << layout.bits, _POINTS * degree
    share = np.arange(points + 1) / points
    crowded = np.unique(np.rint(share * share * (3 - 2 * share) * (length - 1)))  # errors change fastest at the ends
    within = crowded.astype(np.int64) if length > points else np.arange(length)
    t = (2 * within + 1 - length) / length
    rows = target.values.take(layout.first + np.arange(layout.segments)[:, None] * length + within, mode="clip")
    clipped = rows.clip(target.low, target.high)
    coefficients, errors = minimax(t, clipped, degree, _FIT_ERROR)
    failed = errors > _FIT_ERROR
    if failed.any() and (rows != clipped)[failed].any(axis=1).all():
        # Where clipping makes the kink, follow the function past it, and leave the kink to the series' own clamp.
        coefficients[failed], errors[failed] = minimax(t, rows[failed], degree, _FIT_ERROR)
    return coefficients if errors.max() <= _FIT_ERROR else None


def _in_whole_numbers(target: Target, layout: _Layout, real: Array, lanes: int) -> Series | None:
    """With as few guard bits as will do, and then as few fraction bits in the coefficients."""
    degree, first, bits = real.shape[1] - 1, target.codes.start + layout.first, layout.bits

    def series(fraction: int, places: int) -> Series:
        iteration, whole = Iteration(degree, lanes, fraction), np.rint(np.ldexp(real, places)).astype(np.int64)
        return Series(iteration, whole, first, bits, fraction + places, target.low, target.high)

    def least(numbers: range, make: Callable[[int], Series]) -> int:
        """The last one is known to do."""
        return numbers[bisect.bisect_left(numbers[:-1], True, key=lambda n: target.is_met_by(make(n)))]

    places = 4 + degree.bit_length()
    fraction = min(MAX_FRACTION, 59 - places - (int(abs(real).max() + 1) * (degree + 1)).bit_length())
    if fraction < bits or not target.is_met_by(series(fraction, places)):
        return None
    fraction = least(range(bits, fraction + 1), lambda n: series(n, places)) if degree > 1 else bits
    return series(fraction, least(range(places + 1), lambda n: series(fraction, n)))
