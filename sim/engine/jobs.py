"""One Step as jobs for the machine: where each reads and writes, as tables of offsets."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from bittrue.graphs import transforms
from bittrue.graphs.ops import Array, Conv, Lookup, Move, Pool, Product, Shrink, Sum, Transform, Window
from bittrue.graphs.program import Step, Tensor
from bittrue.graphs.rounding import Rounding
from bittrue.sim.engine import machine
from bittrue.sim.engine.constants import can_sweep, fits_32_bits, for_sweeps, for_tiles
from bittrue.sim.engine.folding import best_fold, folded
from bittrue.sim.engine.machine import Job
from bittrue.sim.engine.memory import Buffer
from bittrue.sim.engine.passes import word_centres
from bittrue.sim.engine.products import loops, products, word_products
from bittrue.sim.engine.tiles import BUTTERFLIES, SIGN_BIT
from bittrue.sim.engine.vectors import InstructionSet


def transfer_jobs(kind: int, number: int, buffer: Buffer, places: Array) -> Iterator[Job]:
    """READ or WRITE array `number`, whose values belong at `places`."""
    width = buffer.coding.dtype.itemsize
    for plane in range(buffer.coding.planes):
        yield {
            "kind": kind,
            "count": places.size,
            "table": places.astype(np.int32),
            "source": number,
            "source_stride": places.size * width,
            "target": buffer.plane(plane),
            "target_stride": buffer.sample_stride,
            "value": plane,
            "width": width,
        }


def copy_jobs(move: Move, inputs: Sequence[Buffer], output: Buffer) -> Iterator[Job]:
    """A Move between buffers of one coding."""
    sizes = [int(np.prod(x.shape)) for x in inputs]
    index, sources, places = move.index(sizes), move.sources(), output.places()
    zeros = places[sources < 0]
    yield from _fill(output, _runs(zeros, zeros), -output.coding.base)
    for number, (x, first) in enumerate(zip(inputs, np.cumsum([1, *sizes]), strict=False)):
        taken = sources == number
        runs = _runs(places[taken], x.places().ravel()[index[taken] - first])
        for plane in range(output.coding.planes):
            yield {
                "kind": machine.COPY,
                "count": len(runs),
                "table": runs,
                "source": x.plane(plane),
                "source_stride": x.sample_stride,
                "target": output.plane(plane),
                "target_stride": output.sample_stride,
            }


def can_translate(step: Step, x: Buffer) -> bool:
    """Whether a step is a table alone, on at most two bytes."""
    return isinstance(step.op, Lookup) and not (step.rescales or step.format.precision) and x.coding.planes <= 2


def translate_jobs(step: Step, x: Buffer, output: Buffer) -> Iterator[Job]:
    """Byte by byte, borders and all, so the table has an entry for any two bytes. A lone plane serves as both."""
    assert isinstance(step.op, Lookup)
    codes = np.arange(2**16) % 256**x.coding.planes + x.coding.base
    stored = step.op.table.take(codes - step.op.first, mode="clip").astype(np.int64).clip(*step.rounded_range)
    for plane in range(output.coding.planes):
        yield {
            "kind": machine.TRANSLATE,
            "count": x.sample_stride,
            "lookup": (stored - output.coding.base >> 8 * plane).astype(np.uint8),
            "source": x.start,
            "source_stride": x.sample_stride,
            "value": x.plane_stride * (x.coding.planes - 1),
            "target": output.plane(plane),
            "target_stride": output.sample_stride,
        }


def tile_jobs(
    step: Step, inputs: Sequence[Buffer], output: Buffer, isa: InstructionSet, first_channel: int, words: Buffer | None
) -> Iterator[Job]:
    """Any other step. Its inputs' borders are filled first, since other tensors have used their space."""
    swept, value_bytes = can_sweep(step, output.coding) and not words, 2 if words else 1
    fold = best_fold(step, isa.lanes, value_bytes, swept and not isa.bundled) if step.shape == output.shape else 1
    step = folded(step, fold)
    op, x = step.op, inputs[0]
    window = op.window if isinstance(op, Conv | Pool) else Window(stride=(1, fold))
    takes_maximum = isinstance(op, Pool) and op.kind == "max"
    if any(window.pads):
        yield from _fill(x, x.border_runs(window.pads), 0 if takes_maximum else -x.coding.base)
    if isinstance(op, Transform):
        window = Window((1, x.shape[1]) if op.axis else (x.shape[0], 1))
    rows, columns = (window.cells(x.shape, axis) for axis in (0, 1))
    origins = x.pixels(rows[:, 0], columns[:, 0])
    taps = (x.pixels(rows[0], columns[0]) - origins[0, 0]).ravel()
    narrow = fits_32_bits(step)
    correction: Array | int = 0
    if words:
        yield from _join(step.inputs[0], x, words)
        job, correction = word_products(step, x, words, taps, isa, narrow)
    elif isinstance(op, Conv | Sum) or (isinstance(op, Pool) and not takes_maximum):
        job, correction = products(step, inputs, taps, isa, narrow, swept)
    else:
        job = _selection(step, inputs, taps, isa)
        narrow &= not isinstance(op, Lookup | Product)
        correction = SIGN_BIT + x.coding.base if takes_maximum else 0
    narrow &= np.array_equal(job["shifts"], [0])  # any other passes are combined in 64 bits
    constants, places = (
        for_sweeps(step, correction, output.coding, isa.lanes)
        if job["swept"] and not takes_maximum
        else for_tiles(step, correction, output.coding, narrow, isa.lanes)
    )
    samples = np.arange(x.samples)[:, None, None]

    def in_tiles(*columns: Array) -> Array:
        return _in_tiles(np.broadcast_arrays(samples, np.zeros(step.shape[:2], int), *columns)[2:], op, isa)

    if step.requantizer.rounding is Rounding.STOCHASTIC:
        indices = np.arange(0, step.output.size, step.shape[2]).reshape(step.shape[:2])
        seed, layer = step.requantizer.key
        job |= {"draws": in_tiles(samples, indices), "seed": seed, "layer": layer}
    if isinstance(op, Shrink):
        job["lookup"] = in_tiles(*(column for pair in zip(op.gains, op.thresholds, strict=True) for column in pair))
    targets = samples * output.sample_stride + output.pixels(np.arange(step.shape[0]), np.arange(step.shape[1]) * fold)
    yield (
        job
        | constants
        | {
            "count": origins.size,
            "line": step.shape[op.axis] if isinstance(op, Transform) else 1,
            "table": in_tiles((samples * x.sample_stride + origins) * value_bytes, targets, places),
            "target": output.start + first_channel,
            "target_stride": output.plane_stride,
            "planes": output.coding.planes,
        }
    )


def _in_tiles(columns: Sequence[Array], op: object, isa: InstructionSet) -> Array:
    """Numbers for each sample and pixel, as [tile][column][pixel]. The last tile repeats its last pixel.

    A transform's tile is one place along each of a few lines, and all the places of those lines follow one another.
    """
    stacked = np.array(columns, np.int32)
    lines = np.moveaxis(stacked, 2 + op.axis, 0) if isinstance(op, Transform) else stacked[None]
    lines = lines.reshape(*lines.shape[:2], -1)
    padded = np.pad(lines, [(0, 0), (0, 0), (0, -lines.shape[2] % isa.pixels)], "edge")
    return padded.reshape(*lines.shape[:2], -1, isa.pixels).transpose(2, 0, 1, 3)


def _runs(targets: Array, sources: Array) -> Array:
    """Rows of (target, source, length)."""
    starts = np.flatnonzero((np.diff(targets, prepend=-2) != 1) | (np.diff(sources, prepend=-2) != 1))
    return np.stack([targets[starts], sources[starts], np.diff(starts, append=targets.size)], axis=1).astype(np.int32)


def _fill(buffer: Buffer, runs: Array, stored: int) -> Iterator[Job]:
    for plane in range(buffer.coding.planes if len(runs) else 0):
        yield {
            "kind": machine.FILL,
            "count": len(runs),
            "table": runs,
            "target": buffer.plane(plane),
            "target_stride": buffer.sample_stride,
            "value": stored >> 8 * plane & 255,
        }


def _join(tensor: Tensor, x: Buffer, words: Buffer) -> Iterator[Job]:
    """Each two planes as signed words, borders and all, so that every offset doubles."""
    for word, centre in enumerate(word_centres(tensor, x)):
        yield {
            "kind": machine.JOIN,
            "count": x.sample_stride,
            "source": x.plane(2 * word),
            "source_stride": x.sample_stride,
            "value": x.plane_stride * (2 * word + 1 < x.coding.planes),
            "base": centre,
            "target": words.plane(2 * word),
            "target_stride": 2 * x.sample_stride,
        }


def _selection(step: Step, inputs: Sequence[Buffer], taps: Array, isa: InstructionSet) -> Job:
    """A job that loads whole codes, from all their planes: for a maximum, a table, a product or a transform."""
    op, channels = step.op, step.shape[2]
    swept = step.only_picks and inputs[0].coding.planes == 1
    width = isa.lanes * (4 if swept else 1)
    blocks = [(first, min(width, channels - first), first) for first in range(0, channels, width)]
    passes = [
        (number * taps.size, taps.size, x.coding.base * (not isinstance(op, Lookup)), x.coding.planes, x.plane_stride)
        for number, x in enumerate(inputs)
    ]
    if isinstance(op, Shrink):  # one pass, whose taps are the inputs
        passes[0] = (0, len(inputs), *passes[0][2:])
    job = loops(blocks, passes, [taps + x.start for x in inputs]) | {"swept": swept}
    match op:
        case Lookup(table, first):
            codes = np.arange(inputs[0].coding.base, step.inputs[0].high + 1)
            entries = table.take(codes - first, mode="clip").astype(np.int64)
            return job | {"kind": machine.LOOKUP, "lookup": entries, "lookup_last": entries.size - 1}
        case Transform():
            return job | {"kind": machine.TRANSFORM, "lookup": _terms(op, isa)}
        case Shrink():
            return job | {"kind": machine.SHRINK, "pass_count": 1}
    return job | {"kind": machine.PRODUCT if isinstance(op, Product) else machine.MAXIMUM}


def _terms(op: Transform, isa: InstructionSet) -> Array:
    """The table for `tiles.transform`. The factors go back and forth between two lines, and end in the first."""
    factors = [op.matrix] if op.kind == "dct" else transforms.factors(op.kind, op.size, op.inverse)
    outputs, inputs = op.matrix.shape
    levels = len(factors) - (inputs < op.size) if op.kind == "hadamard" else 0  # for the butterflies, which cannot pad
    if factors := factors[: len(factors) - levels]:
        factors[0] = factors[0][:, :inputs]
        factors[-1] = factors[-1][: op.size if levels else outputs]
    tile = isa.pixels * isa.lanes * 4
    lines = [left % 2 * op.size * tile for left in range(len(factors), -1, -1)]
    table = [lines[0], sum(map(len, factors))]
    for factor, source, target in zip(factors, lines, lines[1:], strict=False):
        for place, row in enumerate(factor):
            used = np.flatnonzero(row)
            table += [target + place * tile, used.size, *np.stack([source + used * tile, row[used]], axis=1).flat]
    places, distance = np.arange(op.size), op.size >> levels
    for at_once in BUTTERFLIES:
        pairs = []
        while distance << at_once <= op.size:
            pairs += [(first * tile, distance * tile) for first in places[places // distance % 2**at_once == 0]]
            distance <<= at_once
        table += [len(pairs), *chain(*pairs)]
    return np.array(table, np.int32)
