"""The tuned kernels whose threads work together, through shared memory. They exist only for CUDA.

Every thread of a block reaches every barrier, whether or not it has a value to compute.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numba.cuda
from llvmlite import ir
from numpy import int32, int64, uint32

from .kernels import EVEN, divide
from .tuned_kernels import inside, place_window, split, store

if TYPE_CHECKING:
    from .kernels import Codes
    from .tuned_kernels import Numbers

cuda: Any = numba.cuda  # it makes its names as it is imported, out of the sight of a type checker

THREADS = 128
SIMULATED = bool(getattr(numba.config, "ENABLE_CUDASIM", False))

# A thread sums 8 pixels by 4 channels in registers, so 12 loads from shared memory feed 32 dp4a instructions.
_PIXELS, _CHANNELS = 8, 4
_TILE = THREADS * _PIXELS * _CHANNELS
_NOWHERE = -(2**30)

if SIMULATED:

    def dp4a(x: Any, weights: Any, total: Any) -> Any:
        """total + four unsigned bytes of `x` times four signed bytes of `weights`"""
        if x and weights:
            x, weights = int(x), int(weights)
            total += sum((x >> n & 255) * ((weights >> n & 255 ^ 128) - 128) for n in (0, 8, 16, 24))
        return total

else:
    from numba.cuda.extending import intrinsic

    def _dp4a(context: Any, x: Any, weights: Any, total: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            word = ir.IntType(32)
            instruction = ir.InlineAsm(ir.FunctionType(word, [word] * 3), "dp4a.u32.s32 $0, $1, $2, $3;", "=r,r,r,r")
            return builder.call(instruction, arguments)

        return numba.int32(numba.int32, numba.int32, numba.int32), emit

    dp4a = intrinsic(_dp4a)  # type: ignore[assignment]


def configure(kernel: str, arguments: tuple[Any, ...]) -> tuple[Any, int] | None:
    """If the kernel is one of these: its function, and how many blocks of THREADS these arguments need."""
    if kernel == "tiled_conv":
        out, _, weights, _, sizes, *_ = arguments
        tiles, _, depth, width = weights.shape
        return _tiled_conv(depth, width), -(-(out.size // sizes[5]) // (_TILE // width)) * tiles
    if kernel == "chebyshev_rounds":
        _, u, _, lanes, _ = arguments
        return _chebyshev_rounds(), -(-(u.size // (lanes + 1)) // (THREADS // lanes))
    return None


@lru_cache(maxsize=None)
def _tiled_conv(depth: int, width: int) -> Any:
    """A convolution of bytes as a matrix product: a block makes a tile `width` channels wide, `depth` words a step."""
    length, across = _TILE // width, width // _CHANNELS
    down, loaders = THREADS // across, THREADS // depth
    pitch = length + 4  # so that the threads that fill a row and those that fill a column meet in no bank
    weights_at = depth * pitch
    shared_words, window_words = max(weights_at + depth * width, _TILE), 3 * length
    pixel_loads, weight_loads, window_loads = length // loaders, depth * width // THREADS, -(-length // THREADS)
    sums = _PIXELS * _CHANNELS

    def tiled_conv(
        out: Codes,
        x: Codes,
        weights: Codes,
        taps: Codes,
        sizes: Numbers,
        window: Numbers,
        padding: int,
        scaling: Codes,
        limits: Numbers,
    ) -> None:
        """`x` and `sizes` count words. `weights` is (tiles, steps, depth, width), and zero past the real ones.

        `taps` has, for each word of a window, its row, column and distance from the first. `padding` is four zeros.
        """
        shared = cuda.shared.array(shared_words, int32)  # a line each: the simulator tells them apart by it
        windows = cuda.shared.array(window_words, int32)
        totals, own = cuda.local.array(sums, int32), cuda.local.array(_CHANNELS, int32)
        thread, outputs = cuda.threadIdx.x, sizes[5]
        block, tile = split(cuda.blockIdx.x, weights.shape[0])
        first, pixels = block * length, split(out.size, outputs)[0]
        for turn in range(window_loads):
            pixel = turn * THREADS + thread
            if pixel < length:
                origin, top, left = place_window(min(first + pixel, pixels - 1), sizes, window)
                windows[uint32(pixel)] = origin
                windows[uint32(length + pixel)] = top if first + pixel < pixels else _NOWHERE
                windows[uint32(2 * length + pixel)] = left
        for i in range(sums):
            totals[i] = 0
        (loader, word), (row, column) = split(thread, depth), split(thread, across)
        cuda.syncthreads()

        for step in range(weights.shape[1]):
            tap = uint32(step * depth + word)
            tap_row, tap_column, distance = taps[0, tap], taps[1, tap], taps[2, tap]
            for turn in range(pixel_loads):
                pixel = turn * loaders + loader
                r, c = windows[uint32(length + pixel)] + tap_row, windows[uint32(2 * length + pixel)] + tap_column
                value = int32(padding)
                if inside(r, sizes[0]) & inside(c, sizes[1]):
                    value = x[uint32(windows[uint32(pixel)] + distance)]
                shared[uint32(word * pitch + pixel)] = value
            for turn in range(weight_loads):
                k, channel = split(turn * THREADS + thread, width)
                shared[uint32(weights_at + k * width + channel)] = weights[
                    uint32(tile), step, uint32(k), uint32(channel)
                ]
            cuda.syncthreads()
            for k in range(depth):
                for j in range(_CHANNELS):
                    own[j] = shared[weights_at + k * width + j * across + int64(uint32(column))]
                for i in range(_PIXELS):
                    value = shared[k * pitch + i * down + int64(uint32(row))]
                    for j in range(_CHANNELS):
                        totals[i * _CHANNELS + j] = dp4a(value, own[j], totals[i * _CHANNELS + j])
            cuda.syncthreads()

        # Through shared memory, so that the sums stay in registers above, and neighbours write neighbouring bytes.
        for i in range(_PIXELS):
            for j in range(_CHANNELS):
                shared[uint32((i * down + row) * width + j * across + column)] = totals[i * _CHANNELS + j]
        cuda.syncthreads()
        start, within = split(thread, width)
        channel = tile * width + within
        if channel < outputs:
            for pixel in range(start, min(length, pixels - first), THREADS // width):
                total = int64(shared[uint32(pixel * width + within)])
                store(out, (first + pixel) * outputs + channel, channel, total, scaling, limits)

    return cuda.jit(tiled_conv)


@lru_cache(maxsize=None)
def _chebyshev_rounds() -> Any:
    def chebyshev_rounds(values: Codes, u: Codes, degree: int, lanes: int, fraction: int) -> None:
        """T[0] to T[degree] of each value, by `lanes` threads, which read their coefficients from global memory.

        Each round, thread j computes T[k+j] = U[j] * T[k] - U[j-1] * T[k-1], and the last two broadcast theirs.
        """
        latest, thread = cuda.shared.array(THREADS, int64), cuda.threadIdx.x
        team, teams, j = thread // lanes, THREADS // lanes, thread % lanes + 1
        i, last = cuda.blockIdx.x * teams + team, min((team + 1) * lanes, THREADS) - 1
        busy = team < teams and i * (lanes + 1) < u.size
        own = before = older = newest = int64(0)
        if busy:
            at = i * (lanes + 1)
            own, before, older, newest = u[at + j], u[at + j - 1], u[at], u[at + 1] >> 1
            if j == 1:
                values[i * (degree + 1)], values[i * (degree + 1) + 1] = older, newest
        for k in range(1, degree, lanes):
            latest[thread] = divide(own * newest - before * older, fraction, EVEN)
            if busy and k + j <= degree:
                values[i * (degree + 1) + k + j] = latest[thread]
            cuda.syncthreads()
            older, newest = latest[last - 1] if lanes > 1 else newest, latest[last]
            cuda.syncthreads()

    return cuda.jit(chebyshev_rounds)
