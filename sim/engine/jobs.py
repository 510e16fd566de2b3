"""One Step as jobs for the machine: tables of offsets, packed weights and requantiser constants."""

import itertools
import math
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from bittrue.graphs.ops import Array, Conv, Lookup, Move, Pool, Product, Sum, Window
from bittrue.graphs.program import Step
from bittrue.graphs.rounding import Rounding
from bittrue.sim.engine import machine
from bittrue.sim.engine.memory import Buffer
from bittrue.sim.engine.tiles import SIGN_BIT
from bittrue.sim.engine.vectors import InstructionSet

Job = dict[str, int | Array]
"""Fields of `machine.JOB`, with arrays where it has their addresses."""

_SAFE_TAPS = 2**14  # so many times 4 * 255 * 128 is under 2**31
_ORDER = attrgetter("upper_plane", "shift")


class _Pass(NamedTuple):
    """Weights are (channels, taps, bytes of a tap). The pass counts `2**shift` times."""

    taps: Array
    weights: Array
    shift: int
    upper_plane: int = 0
    """The offset of the plane that it reads, if that is the third or fourth."""


def most_passes(step: Step) -> int:
    """Four planes by eight bytes of weight, for each input and each run of taps that is safe to sum."""
    op = step.op
    taps = op.weights[0].size if isinstance(op, Conv) else math.prod(op.window.kernel) if isinstance(op, Pool) else 1
    return 32 * len(step.inputs) * (taps // _SAFE_TAPS + 1)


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
    yield from _fill(output, places[sources < 0], -output.coding.base)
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


def tile_jobs(step: Step, inputs: Sequence[Buffer], output: Buffer, isa: InstructionSet) -> Iterator[Job]:
    """Any other step. Its inputs' borders are filled first, since other tensors have used their space."""
    op, x = step.op, inputs[0]
    window = op.window if isinstance(op, Conv | Pool) else Window()
    takes_maximum = isinstance(op, Pool) and op.kind == "max"
    if any(window.pads):
        border = np.ones(x.sample_stride, bool)
        border[x.places()] = False
        yield from _fill(x, np.flatnonzero(border), 0 if takes_maximum else -x.coding.base)
    rows, columns = (window.cells(x.shape, axis) for axis in (0, 1))
    origins = x.pixels(rows[:, 0], columns[:, 0])
    taps = (x.pixels(rows[0], columns[0]) - origins[0, 0]).ravel()
    narrow = _fits_32_bits(step)
    correction: Array | int = 0
    if takes_maximum or isinstance(op, Lookup | Product):
        job = _selection(step, inputs, taps, isa)
        narrow &= takes_maximum
        correction = SIGN_BIT + x.coding.base if takes_maximum else 0
    else:
        job, correction = _products(step, inputs, taps, isa, narrow)
        narrow &= job["pass_count"] == 1 and not job["paired"]
    constants, kinds = _constants(step, correction, narrow, isa.lanes)
    row = constants[0].nbytes
    samples = np.arange(x.samples)[:, None, None]
    offsets = np.broadcast_arrays(
        samples * x.sample_stride + origins,
        samples * output.sample_stride + output.pixels(*map(np.arange, step.shape[:2])),
        (4 + 2 * kinds) * row,
    )
    if step.requantizer.rounding is Rounding.STOCHASTIC:
        indices = np.arange(origins.size).reshape(origins.shape) * step.shape[2]
        seed, layer = step.requantizer.key
        job |= {"draws": _in_tiles(np.broadcast_arrays(samples, indices), isa), "seed": seed, "layer": layer}
    low, high = step.rounded_range
    yield job | {
        "count": origins.size,
        "table": _in_tiles(offsets, isa),
        "target": output.start,
        "target_stride": output.plane_stride,
        "narrow": narrow,
        "plain": bool(kinds.size == 1 and (step.requantizer.multiplier == 1).all()),
        "constants": constants,
        "row": row,
        "low": low,
        "high": high,
        "base": output.coding.base,
        "planes": output.coding.planes,
        "precision": step.format.precision or 0,
    }


def _in_tiles(columns: Sequence[Array], isa: InstructionSet) -> Array:
    """Numbers for each pixel, as [tile][column][pixel]. The last tile repeats its last pixel."""
    table = np.pad(np.reshape(columns, (len(columns), -1)), [(0, 0), (0, -columns[0].size % isa.pixels)], "edge")
    return table.reshape(len(columns), -1, isa.pixels).transpose(1, 0, 2).astype(np.int32)


def _runs(targets: Array, sources: Array) -> Array:
    """Rows of (target, source, length)."""
    starts = np.flatnonzero((np.diff(targets, prepend=-2) != 1) | (np.diff(sources, prepend=-2) != 1))
    return np.stack([targets[starts], sources[starts], np.diff(starts, append=targets.size)], axis=1).astype(np.int32)


def _fill(buffer: Buffer, places: Array, stored: int) -> Iterator[Job]:
    runs = _runs(places, places)
    for plane in range(buffer.coding.planes if places.size else 0):
        yield {
            "kind": machine.FILL,
            "count": len(runs),
            "table": runs,
            "target": buffer.plane(plane),
            "target_stride": buffer.sample_stride,
            "value": stored >> 8 * plane & 255,
        }


def _selection(step: Step, inputs: Sequence[Buffer], taps: Array, isa: InstructionSet) -> Job:
    """A maximum over the taps. With one tap it just loads codes, for a table or a product."""
    channels = step.shape[2]
    blocks = [(first, min(isa.lanes, channels - first), first, 0) for first in range(0, channels, isa.lanes)]
    passes = [
        (
            number * taps.size,
            taps.size,
            x.coding.base if isinstance(step.op, Product) else 0,
            x.coding.planes,
            x.plane_stride,
        )
        for number, x in enumerate(inputs)
    ]
    job = _loops(blocks, passes, [taps + x.start for x in inputs]) | {"shifts": np.zeros(1, np.int64)}
    if not isinstance(step.op, Lookup):
        return job | {"kind": machine.PRODUCT if isinstance(step.op, Product) else machine.MAXIMUM}
    codes = np.arange(inputs[0].coding.base, step.inputs[0].high + 1)
    table = step.op.table.take(codes - step.op.first, mode="clip").astype(np.int64)
    return job | {"kind": machine.LOOKUP, "lookup": table, "lookup_last": table.size - 1}


def _loops(blocks: Sequence[tuple[int, ...]], passes: Sequence[tuple[int, ...]], taps: Sequence[Array]) -> Job:
    return {
        "blocks": np.array(blocks, np.int64),
        "block_count": len(blocks),
        "passes": np.array(passes, np.int64),
        "pass_count": len(passes),
        "taps": np.concatenate(taps).astype(np.int32),
    }


def _products(
    step: Step, inputs: Sequence[Buffer], taps: Array, isa: InstructionSet, narrow: bool
) -> tuple[Job, Array | int]:
    """The job for a sum of products, and what must be added to it because the inputs are stored less their base."""
    op, channels = step.op, step.shape[2]
    groups, shared = 1, False
    if isinstance(op, Sum):
        weights = list(np.broadcast_to(op.gains, (len(inputs), channels)).reshape(len(inputs), channels, 1, 1))
    elif not isinstance(op, Conv):
        weights = [np.ones((channels, taps.size, 1), np.int8)]
    elif op.groups == channels == inputs[0].shape[2]:
        weights = [op.weights.reshape(channels, -1, 1)]
    else:
        taps, in_fours = _in_fours(np.add.outer(taps, np.arange(op.weights.shape[3])).ravel(), op.weights)
        weights, groups, shared = [in_fours], op.groups, True
    correction = sum(w.sum(axis=(1, 2), dtype=np.int64) * x.coding.base for x, w in zip(inputs, weights, strict=True))
    passes = [
        _Pass(taps + x.plane(plane), w, 8 * plane, x.plane(plane) if plane > 1 else 0)
        for x, w in zip(inputs, weights, strict=True)
        for plane in range(x.coding.planes)
    ]
    # Few channels leave a tile's second vector free, so it takes the next byte of their weights.
    paired = bool(shared and groups == 1 and channels <= isa.lanes and (weights[0] != weights[0].astype(np.int8)).any())
    if not shared and (narrow or _largest_sum(passes) < SIGN_BIT):
        merged = np.concatenate([p.weights.astype(np.int64) << p.shift for p in passes], axis=1)
        passes = [_Pass(np.concatenate([p.taps for p in passes]), merged, 0)]
    else:
        passes = list(_joined([part for whole in passes for part in _byte_passes(whole, isa.lanes * paired)])) or [
            passes[0]
        ]
    all_weights = np.concatenate([p.weights.astype(np.int8 if shared else np.int32) for p in passes], axis=1)
    width, per_group = isa.lanes * (2 if shared else 1), len(all_weights) // groups
    blocks, packed, size = [], [], 0
    for group in range(groups):
        for first in range(group * per_group, (group + 1) * per_group, width):
            count = min(width, (group + 1) * per_group - first)
            blocks.append(
                (first, min(count, channels), group * inputs[0].shape[2] // groups if shared else first, size)
            )
            packed.append(np.zeros((all_weights.shape[1], count + -count % isa.lanes), np.int32))
            packed[-1][:, :count] = np.ascontiguousarray(all_weights[first : first + count]).view(np.int32)[..., 0].T
            size += packed[-1].nbytes
    firsts = np.cumsum([0, *(p.taps.size for p in passes)])
    rows = [
        (int(first), p.taps.size, 0, p.upper_plane, inputs[0].plane_stride)
        for first, p in zip(firsts, passes, strict=False)
    ]
    kind = machine.DOT if shared else machine.LANEWISE
    job = _loops(blocks, rows, [p.taps for p in passes])
    shifts = np.array([p.shift + 8 * byte for p in passes for byte in range(1 + paired)])
    return job | {
        "kind": kind,
        "paired": paired,
        "shifts": shifts,
        "weights": np.concatenate(packed, axis=None),
    }, correction


def _largest_sum(passes: Sequence[_Pass]) -> float:
    return float(np.sum([np.abs(p.weights * 255.0 * 2**p.shift).sum(axis=(1, 2)) for p in passes], axis=0).max())


def _in_fours(offsets: Array, weights: Array) -> tuple[Array, Array]:
    """Gather neighbouring input bytes into taps of four. Bytes that only fill up a tap get a weight of zero."""
    positions = np.arange(offsets.size)
    run_starts = np.maximum.accumulate(np.where(np.diff(offsets, prepend=-2) != 1, positions, 0))
    byte = (positions - run_starts) % 4
    rows = weights.reshape(len(weights), -1)
    if np.count_nonzero(byte == 0) * 4 > offsets.size:
        spread = np.zeros((len(weights), np.count_nonzero(byte == 0) * 4), weights.dtype)
        spread[:, (np.cumsum(byte == 0) - 1) * 4 + byte] = rows
        rows = spread
    return offsets[byte == 0], rows.reshape(len(weights), -1, 4)


def _byte_passes(whole: _Pass, pair_at: int) -> Iterator[_Pass]:
    """Passes with weights of one signed byte, and without idle taps. Channels from `pair_at` get the next byte."""
    rest, shift = whole.weights, whole.shift
    while rest.any():
        parts = []
        for _ in range(2 if pair_at else 1):
            parts.append(rest.astype(np.int8))
            rest = (rest.astype(np.promote_types(rest.dtype, np.int16)) >> 8) + (parts[-1] < 0)
        gap = np.zeros((max(pair_at - len(rest), 0), *rest.shape[1:]), np.int8)
        bytes_ = np.concatenate([parts[0], gap, *parts[1:]])
        used = np.flatnonzero(np.any(np.any(bytes_, axis=0), axis=1))
        kept = bytes_ if used.size == whole.taps.size else bytes_.take(used, axis=1)
        yield _Pass(whole.taps[used], kept, shift, whole.upper_plane)
        shift += 8 * len(parts)


def _joined(passes: Sequence[_Pass]) -> Iterator[_Pass]:
    """Those of one shift together, as far as no 32-bit sum can overflow, and those of upper planes last."""
    for (plane, shift), group in itertools.groupby(sorted(passes, key=_ORDER), _ORDER):
        all_taps, all_weights, *_ = zip(*group, strict=True)
        taps, weights = np.concatenate(all_taps), np.concatenate(all_weights, axis=1)
        for first in range(0, taps.size, _SAFE_TAPS):
            yield _Pass(taps[first : first + _SAFE_TAPS], weights[:, first : first + _SAFE_TAPS], shift, plane)


def _fits_32_bits(step: Step) -> bool:
    """Then anything on the way may wrap around: the value that is rounded is still right."""
    (least, greatest), r = step.scaled_range, step.requantizer
    top = max(int(greatest.max(initial=0)) + (1 << int(r.shift.max())), step.output.high)
    plain = not step.format.precision and r.rounding is not Rounding.STOCHASTIC
    return plain and least.min() >= -SIGN_BIT and top < SIGN_BIT


def _constants(step: Step, correction: Array | int, narrow: bool, lanes: int) -> tuple[Array, Array]:
    """The requantiser's rows, and for each pixel which multiplier and offset are its own."""
    r, channels = step.requantizer, step.shape[2]
    scaling = np.stack(np.broadcast_arrays(r.multiplier, (step.bias + correction) * r.multiplier + r.offset), axis=2)
    kinds = np.zeros(scaling.shape[:2], np.int64)
    scaling = scaling.reshape(kinds.size, 2, -1)
    if kinds.size > 1:
        as_bytes = scaling.reshape(kinds.size, -1).view(f"V{scaling[0].nbytes}")
        _, firsts, inverse = np.unique(as_bytes, return_index=True, return_inverse=True)
        scaling, kinds = scaling[firsts], inverse.reshape(kinds.shape)
    shift = r.shift.ravel()
    rounding = _rounding_constants(
        r.rounding, np.full_like(shift, 62) if step.format.precision else shift, 31 if narrow else 63
    )
    rows = np.zeros((4 + 2 * len(scaling), channels + -channels % lanes + lanes), np.int64)
    rows[:4, :channels] = np.broadcast_arrays(shift, *rounding)
    rows[4:, :channels] = scaling.reshape(2 * len(scaling), -1)
    return rows.astype(np.int32) if narrow else rows, kinds


def _rounding_constants(rounding: Rounding, shift: Array, sign: int) -> tuple[Array, Array, Array]:
    """(half, probe, mask) such that `(v + half + ((v >> probe) & mask)) >> shift` rounds as asked.

    Ties to even probes the lowest kept bit. The other modes probe the sign, and add one amount or another.
    """
    whole = (1 << shift) - 1
    under_half, half, nothing = whole >> 1, whole - (whole >> 1), 0 * shift
    if rounding is Rounding.EVEN:
        return under_half, shift, shift.clip(max=1)
    down, up = (under_half, half) if rounding.is_nearest else (nothing, whole)
    positive, negative = up if rounding.outward[0] else down, down if rounding.outward[1] else up
    return positive, nothing + sign, negative - positive
