"""Fixed point as a GPU likes it: narrow flat tensors, 32-bit indices, and the requantiser in the same pass.

They follow the rules of kernels.py, whose plain kernels judge them. A buffer has fewer than 2**31 values. Numba widens
all integer arithmetic to 64 bits, and the casts let the compiler narrow it again; an unsigned index spares the test
for a negative one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy import int32, int64, uint32

from .kernels import divide, helper, next_coefficient, series_point, series_value

if TYPE_CHECKING:
    from .kernels import Codes

    Numbers = tuple[int, ...]


@helper
def split(a: Any, b: Any) -> tuple[Any, Any]:
    """divmod, for what is not negative."""
    quotient = int32(uint32(a) // uint32(b))
    return quotient, int32(a - quotient * b)


@helper
def store(out: Codes, i: Any, channel: Any, total: Any, scaling: Codes, limits: Numbers) -> None:
    """Requantise a sum. `scaling` has multiplier, offset and shift for each channel, or for each value of a sample."""
    by_channel, rounding, low, high = limits
    row = uint32(channel if by_channel else split(i, scaling.shape[0])[1])
    out[uint32(i)] = min(max(divide(total * scaling[row, 0] + scaling[row, 1], scaling[row, 2], rounding), low), high)


@helper
def place_window(pixel: Any, sizes: Numbers, window: Numbers) -> tuple[Any, Any, Any]:
    """For an output pixel, counted through the batch: its window's first value, top row and left column.

    `sizes` has the input's and the output's shapes. `window` has kernel, stride, dilation and leading pad, in pairs.
    """
    rest, column = split(pixel, sizes[4])
    n, row = split(rest, sizes[3])
    top, left = int32(row * window[2] - window[6]), int32(column * window[3] - window[7])
    return int32(((n * sizes[0] + top) * sizes[1] + left) * sizes[2]), top, left


@helper
def inside(place: Any, length: Any) -> Any:
    return uint32(place) < uint32(length)


def pack(first: int, stride: int, out: Codes, x: Codes, channels: int, padded: int, base: int) -> None:
    """As unsigned bytes counted from `base`, with each pixel filled up to whole words."""
    for i in range(first, out.size, stride):
        pixel, channel = split(i, padded)
        out[uint32(i)] = int64(x[uint32(pixel * channels + channel)]) - base if channel < channels else 0


def direct_conv(
    first: int,
    stride: int,
    out: Codes,
    x: Codes,
    weights: Codes,
    sizes: Numbers,
    window: Numbers,
    groups: int,
    scaling: Codes,
    limits: Numbers,
) -> None:
    """Any convolution or window sum. `weights` is flat, by row, column, input channel and output channel."""
    height, width, channels, _, _, outputs = sizes
    depth, per_group = split(channels, groups)[0], split(outputs, groups)[0]
    for i in range(first, out.size, stride):
        pixel, channel = split(i, outputs)
        origin, top, left = place_window(pixel, sizes, window)
        origin, total = int32(origin + split(channel, per_group)[0] * depth), int64(0)
        for j in range(window[0]):
            for k in range(window[1]):
                down, across = j * window[4], k * window[5]
                if inside(top + down, height) and inside(left + across, width):
                    at, tap = origin + (down * width + across) * channels, (j * window[1] + k) * depth
                    for d in range(depth):
                        total += int64(x[uint32(at + d)]) * int64(weights[uint32((tap + d) * outputs + channel)])
        store(out, i, channel, total, scaling, limits)


def direct_max(
    first: int, stride: int, out: Codes, x: Codes, sizes: Numbers, window: Numbers, scaling: Codes, limits: Numbers
) -> None:
    height, width, channels, _, _, _ = sizes
    for i in range(first, out.size, stride):
        pixel, channel = split(i, channels)
        origin, top, left = place_window(pixel, sizes, window)
        best = int32(-(2**31))
        for j in range(window[0]):
            for k in range(window[1]):
                down, across = j * window[4], k * window[5]
                if inside(top + down, height) and inside(left + across, width):
                    best = max(best, int32(x[uint32(origin + (down * width + across) * channels + channel)]))
        store(out, i, channel, int64(best), scaling, limits)


def direct_sum(
    first: int, stride: int, out: Codes, x: Codes, y: Codes, gains: Codes, scaling: Codes, limits: Numbers
) -> None:
    for i in range(first, out.size, stride):
        channel = uint32(split(i, gains.shape[1])[1])
        total = int64(x[uint32(i)]) * gains[0, channel] + int64(y[uint32(i)]) * gains[1, channel]
        store(out, i, channel, total, scaling, limits)


def direct_move(
    first: int, stride: int, out: Codes, x: Codes, picks: Codes, sizes: Numbers, scaling: Codes, limits: Numbers
) -> None:
    """What one input contributes. `picks` has places in the output, and under each its place in `x`, or -1."""
    input_size, output_size, channels = sizes
    for i in range(first, out.size // output_size * picks.shape[1], stride):
        n, k = split(i, picks.shape[1])
        place, pick = picks[0, uint32(k)], picks[1, uint32(k)]
        value = int64(0) if pick < 0 else int64(x[uint32(n * input_size + pick)])
        store(out, n * output_size + place, split(place, channels)[1], value, scaling, limits)


def direct_lookup(
    first: int,
    stride: int,
    out: Codes,
    x: Codes,
    table: Codes,
    start: int,
    channels: int,
    scaling: Codes,
    limits: Numbers,
) -> None:
    for i in range(first, out.size, stride):
        store(out, i, split(i, channels)[1], table[int64(x[uint32(i)]) - start], scaling, limits)


def chebyshev_coefficients(first: int, stride: int, out: Codes, x: Codes, segments: int, settings: Codes) -> None:
    """U[0] to U[lanes] for each value, once, into global memory. `settings` is as for the plain series."""
    lanes, fraction = settings[0], settings[1]
    for i in range(first, x.size, stride):
        _, t = series_point(int64(x[i]), segments, settings)
        before, u = int64(0), 1 << fraction
        for j in range(lanes + 1):
            out[i * (lanes + 1) + j] = u
            before, u = u, next_coefficient(t, u, before, fraction)


def chebyshev_sum(
    first: int,
    stride: int,
    out: Codes,
    x: Codes,
    values: Codes,
    coefficients: Codes,
    settings: Codes,
    channels: int,
    scaling: Codes,
    limits: Numbers,
) -> None:
    """The series, from T[0] to T[degree] of each value."""
    segments, terms = coefficients.shape
    for i in range(first, out.size, stride):
        segment, total = series_point(int64(x[i]), segments, settings)[0], int64(0)
        for k in range(terms):
            total += coefficients[segment, k] * values[i * terms + k]
        store(out, i, split(i, channels)[1], series_value(total, settings), scaling, limits)
