"""The arithmetic contract as plain scalar loops: the judge of the fast engine and of the circuit.

Each kernel computes the output values `first`, `first + stride`, ... and allocates nothing, so that numba can compile
this one source for a CPU (0, 1) and for a grid of CUDA threads. Tensors are int64 (samples, height, width, channels).
All that goes to a Jetson, as jetson/packing.py lists it, needs only numpy and numba 0.58, and runs on Python 3.8.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, TypeVar

import numba.extending

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Codes = NDArray[Any]

_Function = TypeVar("_Function", bound=Callable[..., Any])

ROUNDINGS = ("even", "away", "up", "inward", "floor", "ceil", "zero", "outward", "stochastic")
EVEN, AWAY, UP, INWARD, FLOOR, CEIL, ZERO, OUTWARD, STOCHASTIC = range(len(ROUNDINGS))


def helper(function: _Function) -> _Function:
    """Let kernels call `function` on either target."""
    numba.extending.register_jitable(function)
    return function


@helper
def locate(i: int, out: Codes) -> tuple[int, int, int, int]:
    _, height, width, channels = out.shape
    return i // (height * width * channels), i // (width * channels) % height, i // channels % width, i % channels


@helper
def broadcast(constant: Codes, row: int, column: int, channel: int) -> Any:
    return constant[row % constant.shape[0], column % constant.shape[1], channel % constant.shape[2]]


@helper
def cell(window: Codes, axis: int, position: int, tap: int) -> Any:
    """`window` has the rows kernel, stride, dilation and leading pad, and a column for each axis."""
    return position * window[1, axis] + tap * window[2, axis] - window[3, axis]


@helper
def divide(value: Any, bits: int, rounding: int) -> Any:
    """value / 2**bits, rounded."""
    step = 1 << bits
    below = value >> bits
    rest = value - below * step
    if rest == 0 or rounding == FLOOR:
        return below
    above = below + 1
    toward_zero, from_zero = (below, above) if value > 0 else (above, below)
    if rounding == CEIL:
        return above
    if rounding == ZERO:
        return toward_zero
    if rounding == OUTWARD:
        return from_zero
    if rest != step - rest:
        return below if rest < step - rest else above
    if rounding == UP:
        return above
    if rounding == AWAY:
        return from_zero
    if rounding == INWARD:
        return toward_zero
    return below if below % 2 == 0 else above


def clear(first: int, stride: int, out: Codes) -> None:
    """Like the next, it takes flat tensors."""
    for i in range(first, out.size, stride):
        out[i] = 0


def convert(first: int, stride: int, out: Codes, x: Codes) -> None:
    for i in range(first, out.size, stride):
        out[i] = x[i]


def conv(first: int, stride: int, out: Codes, x: Codes, weights: Codes, window: Codes, groups: int) -> None:
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        depth = weights.shape[3]
        base = channel // (out.shape[3] // groups) * depth
        total = 0
        for j in range(window[0, 0]):
            for k in range(window[0, 1]):
                r, c = cell(window, 0, row, j), cell(window, 1, column, k)
                if 0 <= r < x.shape[1] and 0 <= c < x.shape[2]:
                    for d in range(depth):
                        total += x[n, r, c, base + d] * weights[channel, j, k, d]
        out[n, row, column, channel] = total


def pool(first: int, stride: int, out: Codes, x: Codes, window: Codes, take_max: bool) -> None:
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        result, seen = out[n, row, column, channel], False
        for j in range(window[0, 0]):
            for k in range(window[0, 1]):
                r, c = cell(window, 0, row, j), cell(window, 1, column, k)
                if 0 <= r < x.shape[1] and 0 <= c < x.shape[2]:
                    value = x[n, r, c, channel]
                    result, seen = (max(result, value) if take_max else result + value) if seen else value, True
        out[n, row, column, channel] = result


def add(first: int, stride: int, out: Codes, x: Codes, gain: Codes) -> None:
    """Add one term of a weighted sum to `out`."""
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        out[n, row, column, channel] += x[n, row, column, channel] * broadcast(gain, row, column, channel)


def product(first: int, stride: int, out: Codes, x: Codes, y: Codes) -> None:
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        out[n, row, column, channel] = x[n, row, column, channel] * y[n, row, column, channel]


def lookup(first: int, stride: int, out: Codes, x: Codes, table: Codes, first_code: int) -> None:
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        out[n, row, column, channel] = table[x[n, row, column, channel] - first_code]


@helper
def next_coefficient(t: Any, u: Any, before: Any, fraction: int) -> Any:
    """U[j+1] from U[j] and U[j-1]."""
    return divide(2 * t * u - (before << fraction), fraction, EVEN)


@helper
def series_point(code: Any, segments: int, settings: Codes) -> tuple[Any, Any]:
    """A code's segment, and its place there from -1 to 1."""
    fraction, length = settings[1], 1 << settings[3]
    place = min(max(code - settings[2], 0), segments * length - 1)
    return place // length, (2 * (place % length) + 1 - length) * ((1 << fraction) // length)


@helper
def series_value(total: Any, settings: Codes) -> Any:
    return min(max(divide(total, settings[4], EVEN), settings[5]), settings[6])


@helper
def _chebyshev_lane(t: int, j: int, newest: int, older: int, fraction: int) -> Any:
    """U[j] * newest - U[j-1] * older"""
    before, u = 1 << fraction, 2 * t
    for _ in range(j - 1):
        before, u = u, next_coefficient(t, u, before, fraction)
    return divide(u * newest - before * older, fraction, EVEN)


def series(first: int, stride: int, out: Codes, x: Codes, coefficients: Codes, settings: Codes) -> None:
    """`settings` has lanes, fraction, first code, segment bits, shift, low and high."""
    lanes, fraction = settings[0], settings[1]
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        segment, t = series_point(int(x[n, row, column, channel]), len(coefficients), settings)
        older, newest = 1 << fraction, t
        seeds = older, newest
        total = coefficients[segment, 0] * older + coefficients[segment, 1] * newest
        for k in range(2, coefficients.shape[1]):
            lane = (k - 2) % lanes + 1
            if lane == 1:
                seeds = older, newest
            older, newest = newest, _chebyshev_lane(t, lane, seeds[1], seeds[0], fraction)
            total += coefficients[segment, k] * newest
        out[n, row, column, channel] = series_value(total, settings)


@helper
def along(x: Codes, axis: int, n: int, row: int, column: int, channel: int, place: int) -> Any:
    return x[n, row, place, channel] if axis else x[n, place, column, channel]


def transform(first: int, stride: int, out: Codes, x: Codes, matrix: Codes, axis: int) -> None:
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        total = 0
        for place in range(matrix.shape[1]):
            total += matrix[column if axis else row, place] * along(x, axis, n, row, column, channel, place)
        out[n, row, column, channel] = total


def shrink(first: int, stride: int, out: Codes, x: Codes, gains: Codes, thresholds: Codes) -> None:
    """Add one input's soft threshold to `out`."""
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        value, threshold = x[n, row, column, channel], thresholds[row, column]
        if abs(value) > threshold:
            out[n, row, column, channel] += gains[row, column] * (value - threshold if value > 0 else value + threshold)


def move(first: int, stride: int, out: Codes, x: Codes, picks: Codes) -> None:
    """Copy what one input contributes. `picks` has each output value's place in that input, or -1."""
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        if picks[row, column, channel] >= 0:
            _, r, c, d = locate(picks[row, column, channel], x)
            out[n, row, column, channel] = x[n, r, c, d]


def requantize(
    first: int,
    stride: int,
    out: Codes,
    bias: Codes,
    multiplier: Codes,
    offset: Codes,
    shift: Codes,
    rounding: int,
    low: int,
    high: int,
) -> None:
    """Turn the sums in `out` into codes."""
    for i in range(first, out.size, stride):
        n, row, column, channel = locate(i, out)
        total = out[n, row, column, channel] + broadcast(bias, row, column, channel)
        value = total * broadcast(multiplier, row, column, channel) + broadcast(offset, row, column, channel)
        out[n, row, column, channel] = min(
            max(divide(value, broadcast(shift, row, column, channel), rounding), low), high
        )
