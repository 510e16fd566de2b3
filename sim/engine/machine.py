"""The one compiled function, which carries out a list of jobs on block after block of samples.

A tensor is stored as planes of unsigned bytes: plane k has byte k of `code - base`. So the same kernels serve every
width: a wide product is several passes of narrow ones. A wide convolution first joins its input's planes into words.
"""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np

from bittrue.graphs.ops import Array
from bittrue.graphs.progress import notify, progress
from bittrue.sim.engine import requantizers, sweeps, tiles
from bittrue.sim.engine.tiles import SIGN_BIT
from bittrue.sim.engine.vectors import INSTRUCTION_SETS, at

DOT, WORDS, LANEWISE, MAXIMUM, TRANSFORM, SHRINK, LOOKUP, PRODUCT, COPY, FILL, JOIN, TRANSLATE, READ, WRITE = range(14)

_FIELDS = {
    "kind": "one of the constants above",
    "swept": "whether a kernel of sweeps.py does it",
    "split": "a sweep's further taps, with an offset for each of its two vectors",
    "line": "how many tiles in a row come from one transform; otherwise 1",
    "count": "pixels, lines, runs or values of one sample",
    "table": "address of the pixel tiles (input, output and constants offsets), the runs or the values' places",
    "source": "offset that a copy reads from, or the number of the array that READ or WRITE uses",
    "source_stride": "bytes from one sample to the next there",
    "target": "offset that is written",
    "target_stride": "bytes from one sample to the next there, or from one plane to the next for tiles",
    "value": "the byte to fill with, the offset to a word's or an index's high byte, or which byte to READ or WRITE",
    "width": "bytes of each value in that array",
    "blocks": "address of rows of (first channel, channels, input offset)",
    "block_count": "",
    "passes": "address of rows of (first tap, taps, a factor's base, planes, plane stride)",
    "pass_count": "",
    "starts": "address of the addresses of the weights, for each block and pass",
    "upper": "offset of a convolution's upper words",
    "upper_bytes": "their size, or 0 if their passes cannot be skipped",
    "lower_count": "the passes that are left if those words are all zeros",
    "shifts": "address of the power of two that each pass counts for",
    "taps": "address of the taps' offsets",
    "lookup": "address of the table, a transform's terms, or tiles of a Shrink's gains and thresholds",
    "lookup_last": "its last index",
    "narrow": "whether everything fits 32 bits",
    "plain": "whether the requantiser has no multiplier, and one offset for all pixels",
    "constants": "address of the requantiser's rows",
    "row": "bytes in each of them",
    "low": "",
    "high": "",
    "base": "or in a sweep, the float that is added; or what JOIN takes from each word",
    "planes": "of the output",
    "precision": "significant bits, or 0",
    "draws": "for stochastic rounding, address of tiles of each pixel's sample and index; otherwise 0",
    "seed": "",
    "layer": "",
}
JOB = np.dtype([(name, np.int64) for name in _FIELDS])
Job = dict[str, int | Array]
"""Fields of JOB, with arrays where it has their addresses."""

TOTALS_BYTES = PASS_BYTES = 1024
"""The scratch space has one vector's 64-bit totals, and then a tile's 32-bit sums for each pass."""
_TILES_AT_ONCE = 32  # their input stays in cache while one block of weights after another goes over it


def _part(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function into its caller, where the instruction set's name is a constant."""
    inlined: Callable[..., None] = numba.njit(function, inline="always")
    return inlined


@_part
def _move(isa: str, job: Any, arena: int, arrays: Array, first: int, samples: int) -> None:
    table, memory = at(job.table, np.int32), at(arena, np.uint8)
    kind, count, width = job.kind, job.count, job.width
    for sample in range(samples):
        target, source = job.target + sample * job.target_stride, arena + job.source + sample * job.source_stride
        if kind == COPY:
            sweeps.copy(isa, (arena + target, source, job.table, count))
        elif kind == FILL:
            sweeps.fill(isa, (arena + target, job.value, job.table, count))
        elif kind == JOIN:
            sweeps.join(isa, (arena + target, source, job.value, job.base, count))
        elif kind == TRANSLATE:
            entries, out = at(job.lookup, np.uint8), at(arena + target, np.uint8)
            low, high = at(source, np.uint8), at(source + job.value, np.uint8)
            for i in range(count):
                out[i] = entries[low[i] + 256 * high[i]]
        else:
            outside = at(arrays[job.source] + (first + sample) * job.source_stride + job.value, np.uint8)
            if kind == READ:
                for i in range(count):
                    memory[target + table[i]] = outside[i * width]
            else:
                for i in range(count):
                    outside[i * width] = memory[target + table[i]]


@_part
def _sweep(isa: str, lanes: int, pixels: int, job: Any, arena: int, samples: int) -> None:
    blocks, kind, count = at(job.blocks, np.int64), job.kind, at(job.passes, np.int64)[1]
    tile_count, second_plane = (samples * job.count + pixels - 1) // pixels, job.target_stride * (job.planes - 1)
    for start in range(0, tile_count, _TILES_AT_ONCE):
        table, some = job.table + start * pixels * 12, min(_TILES_AT_ONCE, tile_count - start)
        for block in range(job.block_count):
            channel, channels = blocks[3 * block], blocks[3 * block + 1]
            where = (
                arena + blocks[3 * block + 2],
                arena + job.target + channel,
                table,
                some,
                job.taps,
                count,
                channels,
            )
            how = (
                at(job.starts, np.int64)[block],
                job.constants + channel * 4,
                job.base,
                job.low,
                job.high,
                second_plane,
                job.split,
            )
            if kind == MAXIMUM:
                sweeps.maximum(isa, where)
            elif kind == DOT and channels > lanes:
                sweeps.dot_two(isa, where + how)
            elif kind == DOT:
                sweeps.dot_one(isa, where + how)
            elif channels > lanes:
                sweeps.lanewise_two(isa, where + how)
            else:
                sweeps.lanewise_one(isa, where + how)


@_part
def _compute(isa: str, lanes: int, pixels: int, job: Any, arena: int, scratch: int, frames: int, samples: int) -> None:
    blocks, passes = at(job.blocks, np.int64), at(job.passes, np.int64)
    sums, totals = at(scratch + TOTALS_BYTES, np.int32), at(scratch, np.int64)
    kind, narrow, line = job.kind, job.narrow, job.line
    tile_count, at_once = (samples * job.count + pixels - 1) // pixels * line, line if line > 1 else _TILES_AT_ONCE
    pass_count, plain, vector_bytes = job.pass_count, job.plain, pixels * lanes * 4
    if job.upper_bytes:  # a minifloat's upper words are mostly headroom
        upper, seen = at(arena + job.upper, np.uint8), np.uint8(0)
        for i in range(job.upper_bytes):
            seen = np.uint8(seen | upper[i])
        pass_count = pass_count if seen else job.lower_count
    for start in range(0, tile_count, at_once):
        for block in range(job.block_count):
            channel, channels, x = blocks[3 * block], blocks[3 * block + 1], arena + blocks[3 * block + 2]
            starts = at(job.starts + 8 * block * job.pass_count, np.int64)
            vectors = 1 + (channels > lanes)
            for number in range(start, min(start + at_once, tile_count)):
                tile = job.table + number * pixels * 12
                for p in range(pass_count):
                    tap, count, base = passes[5 * p], passes[5 * p + 1], passes[5 * p + 2]
                    where = (
                        scratch + TOTALS_BYTES + (p * 2 * vector_bytes if kind <= LANEWISE else 0),
                        x,
                        tile,
                        job.taps + tap * 4,
                        count,
                    )
                    w = starts[p]
                    if kind == WORDS and vectors == 2:
                        tiles.words_two(isa, where + (w,))  # noqa: RUF005
                    elif kind == WORDS:
                        tiles.words_one(isa, where + (w,))  # noqa: RUF005
                    elif vectors == 2:
                        tiles.dot_two(isa, where + (w,))  # noqa: RUF005 (numba has no starred tuples)
                    elif kind == DOT:
                        tiles.dot_one(isa, where + (w,))  # noqa: RUF005
                    elif kind == LANEWISE:
                        tiles.lanewise(isa, where + (w,))  # noqa: RUF005
                    elif kind == TRANSFORM:
                        if line == 1 or number == start:
                            tiles.transform(isa, where + (job.passes, job.lookup))  # noqa: RUF005
                    elif kind == SHRINK:
                        tiles.shrink(isa, where + (job.passes, job.lookup + number * pixels * count * 8))  # noqa: RUF005
                    else:
                        tiles.maximum(isa, where + (passes[5 * p + 3], passes[5 * p + 4]))  # noqa: RUF005
                    if kind == LOOKUP:
                        table, last = at(job.lookup, np.int64), job.lookup_last
                        for i in range(pixels * lanes):  # spare lanes hold anything
                            totals[i] = table[min(sums[i] + SIGN_BIT, last)]
                    elif kind == PRODUCT:
                        for i in range(pixels * lanes):
                            totals[i] = (sums[i] + SIGN_BIT + base) * (totals[i] if p else 1)
                for vector in range(vectors):
                    size, skipped = 4 if narrow else 8, vector * lanes
                    own = scratch + TOTALS_BYTES + (vector + (number - start) * (line > 1)) * vector_bytes
                    if not narrow and kind < LOOKUP:
                        tiles.combine(isa, (scratch, own, 2 * vector_bytes, job.shifts, pass_count))
                    arguments = (
                        own if narrow else scratch,
                        arena + job.target + channel + skipped,
                        tile,
                        channels - skipped,
                        job.constants + (channel + skipped) * size,
                        job.row,
                        job.low,
                        job.high,
                        job.base,
                        job.planes,
                        job.target_stride,
                        job.precision,
                        job.draws + number * pixels * 8,
                        frames,
                        channel + skipped,
                        job.seed,
                        job.layer,
                    )
                    if narrow and job.precision:
                        requantizers.requantize_32_minifloat(isa, arguments)
                    elif narrow and plain:
                        requantizers.requantize_32_plain(isa, arguments)
                    elif narrow:
                        requantizers.requantize_32(isa, arguments)
                    elif job.draws:
                        requantizers.requantize_stochastic(isa, arguments)
                    elif job.precision:
                        requantizers.requantize_64_minifloat(isa, arguments)
                    elif plain:
                        requantizers.requantize_64_plain(isa, arguments)
                    else:
                        requantizers.requantize_64(isa, arguments)


@cache
def compile_machine(isa: str) -> Callable[[Array, int, int, Array, int, int], int]:
    """`run(jobs, arena, scratch, the input, output and frame arrays, samples, samples in a block)`, by addresses."""
    lanes, pixels = INSTRUCTION_SETS[isa].lanes, INSTRUCTION_SETS[isa].pixels
    stamp = source_stamp()

    def run(jobs: Array, arena: int, scratch: int, arrays: Array, samples: int, block: int) -> int:
        for first in range(0, samples, block):
            for job in jobs:
                if job.kind >= COPY:
                    _move(isa, job, arena, arrays, first, min(block, samples - first))
                elif job.swept:
                    _sweep(isa, lanes, pixels, job, arena, min(block, samples - first))
                else:
                    _compute(
                        isa, lanes, pixels, job, arena, scratch, arrays[-1] + 8 * first, min(block, samples - first)
                    )
        return stamp

    whole = numba.int64
    return compile_cached(run, isa, numba.from_dtype(JOB)[::1], whole, whole, whole[::1], whole, whole)


def source_stamp() -> int:
    """numba's cache notices changes to a function's own file and closure, but not to the files of its kernels."""
    names = ("real_tiles.py", "requantizers.py", "sweeps.py", "tiles.py", "vectors.py")
    return zlib.crc32(b"".join(Path(__file__).with_name(name).read_bytes() for name in names))


def compile_cached(function: Callable[..., int], isa: str, *arguments: Any) -> Callable[..., int]:
    """Compile now, or load from disk."""
    function.__qualname__ = f"{function.__name__}_{isa}"
    with progress("Preparing the kernels"):
        try:
            compiled: Callable[..., int] = numba.njit(numba.int64(*arguments), nogil=True, cache=True)(function)
        except (RuntimeError, OSError):
            notify(
                "The kernels cannot be kept on disk, so each run compiles them. Set NUMBA_CACHE_DIR to a free folder."
            )
            compiled = numba.njit(numba.int64(*arguments), nogil=True)(function)
    return compiled
