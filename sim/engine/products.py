"""A sum of products as passes over bytes, with its weights packed for the kernels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from bittrue.graphs.ops import Array, Conv, Pool, Sum, Transform
from bittrue.graphs.program import Step
from bittrue.sim.engine import machine
from bittrue.sim.engine.bundles import bundled
from bittrue.sim.engine.folding import MOST_CHANNELS
from bittrue.sim.engine.machine import Job
from bittrue.sim.engine.memory import Buffer
from bittrue.sim.engine.tiles import SIGN_BIT
from bittrue.sim.engine.vectors import InstructionSet

_SAFE_TAPS = 2**14  # so many times 4 * 255 * 128 is under 2**31
_ORDER = attrgetter("upper_plane", "shift")


class _Pass(NamedTuple):
    """Weights are (channels, taps, bytes of a tap). The pass counts `2**shift` times."""

    taps: Array
    tops: Array
    """The greatest byte that each tap can read."""
    weights: Array
    shift: int
    upper_plane: int = 0
    """The offset of the plane that it reads, if that is the third or fourth."""


def most_passes(step: Step) -> int:
    """Four planes by eight bytes of weight, for each input and each run of taps that is safe to sum."""
    op = step.op
    if isinstance(op, Transform):
        return op.size  # room for two lines
    taps = op.weights[0].size if isinstance(op, Conv) else math.prod(op.window.kernel) if isinstance(op, Pool) else 1
    return 32 * len(step.inputs) * (taps * min(step.shape[1], MOST_CHANNELS) // _SAFE_TAPS + 1)


def loops(blocks: Sequence[tuple[int, ...]], passes: Sequence[tuple[int, ...]], taps: Sequence[Array]) -> Job:
    return {
        "blocks": np.array(blocks, np.int64),
        "block_count": len(blocks),
        "passes": np.array(passes, np.int64),
        "pass_count": len(passes),
        "starts": np.zeros(len(blocks) * len(passes), np.int64),
        "taps": np.concatenate(taps).astype(np.int32),
    }


def products(
    step: Step, inputs: Sequence[Buffer], taps: Array, isa: InstructionSet, narrow: bool, swept: bool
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
        _Pass(taps + x.plane(plane), np.full(taps.size, top), w, 8 * plane, x.plane(plane) if plane > 1 else 0)
        for x, tensor, w in zip(inputs, step.inputs, weights, strict=True)
        for plane in range(x.coding.planes)
        for top in [min(max(tensor.high, 0) - x.coding.base >> 8 * plane, 255)]
    ]
    # Few channels leave a tile's second vector free, so it takes the next byte of their weights.
    paired = bool(shared and groups == 1 and channels <= isa.lanes and (weights[0] != weights[0].astype(np.int8)).any())
    if not shared and (narrow or swept or _largest_sum(passes) < SIGN_BIT):
        merged = np.concatenate([p.weights.astype(np.int64) << p.shift for p in passes], axis=1)
        used = merged.any(axis=(0, 2))
        all_taps, tops = np.concatenate([p[:2] for p in passes], axis=1)[:, used]
        passes = [_Pass(all_taps, tops, merged[:, used], 0)]
    else:
        passes = list(_joined([part for whole in passes for part in _byte_passes(whole, isa.lanes * paired)])) or [
            passes[0]
        ]
    swept &= len(passes) == 1 and not (paired or passes[0].shift)
    swept = swept and (shared or np.array_equal(passes[0].weights, passes[0].weights.astype(np.int16)))
    if swept and shared and groups == 1 and isa.lanes < channels <= 2 * isa.lanes and not isa.bundled:
        return _split_sweep(passes[0], isa.lanes), correction
    all_weights = np.concatenate([p.weights.astype(np.int8 if shared else np.int32) for p in passes], axis=1)
    width, per_group = isa.lanes * (2 if shared or swept else 1), len(all_weights) // groups
    firsts = np.cumsum([0, *(p.taps.size for p in passes)])
    blocks, packed = [], []
    for group in range(groups):
        for first in range(group * per_group, (group + 1) * per_group, width):
            count = min(width, (group + 1) * per_group - first)
            blocks.append((first, min(count, channels), group * inputs[0].shape[2] // groups if shared else first))
            block = np.zeros((all_weights.shape[1], count + -count % isa.lanes), np.int32)
            block[:, :count] = np.ascontiguousarray(all_weights[first : first + count]).view(np.int32)[..., 0].T
            for p, start, end in zip(passes, firsts, firsts[1:], strict=False):
                own = block[start:end]
                packed.append(bundled(own, p.taps, p.tops) if shared and isa.bundled else own)
    rows = [
        (int(first), p.taps.size, 0, p.upper_plane, inputs[0].plane_stride)
        for first, p in zip(firsts, passes, strict=False)
    ]
    kind = machine.DOT if shared else machine.LANEWISE
    job = loops(blocks, rows, [p.taps for p in passes])
    shifts = np.array([p.shift + 8 * byte for p in passes for byte in range(1 + paired)])
    return job | {
        "kind": kind,
        "swept": swept,
        "paired": paired,
        "shifts": shifts,
        "starts": np.cumsum([0, *(each.nbytes for each in packed)]),
        "weights": np.concatenate(packed, axis=None),
    }, correction


def _split_sweep(only: _Pass, lanes: int) -> Job:
    """Two vectors. A tap that only the first one needs is paired with one that only the second needs."""
    channels = len(only.weights)
    halves = np.pad(only.weights.astype(np.int8), [(0, 2 * lanes - channels), (0, 0), (0, 0)]).view(np.int32)
    halves = halves.reshape(2, lanes, -1).transpose(2, 0, 1)
    needs = np.any(halves, axis=2)
    firsts, seconds = (np.flatnonzero(needs[:, half] & ~needs[:, 1 - half]) for half in (0, 1))
    count = min(firsts.size, seconds.size)
    pairs = np.stack([firsts[:count], seconds[:count]], axis=1)
    rest = np.delete(np.arange(len(halves)), pairs.ravel())
    job = loops([(0, channels, 0)], [(0, rest.size, 0, 0, 0)], [only.taps[rest], only.taps[pairs].ravel()])
    weights = np.concatenate([halves[rest], halves[pairs, [0, 1]]])
    return job | {"kind": machine.DOT, "swept": True, "paired": False, "split": count, "weights": weights}


def _largest_sum(passes: Sequence[_Pass]) -> float:
    return float(np.sum([np.abs(p.weights * 2.0**p.shift).sum(axis=2) @ p.tops for p in passes], axis=0).max())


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
        yield _Pass(whole.taps[used], whole.tops[used], kept, shift, whole.upper_plane)
        shift += 8 * len(parts)


def _joined(passes: Sequence[_Pass]) -> Iterator[_Pass]:
    """Those of one shift together, as far as no 32-bit sum can overflow, and those of upper planes last."""
    for (plane, shift), group in itertools.groupby(sorted(passes, key=_ORDER), _ORDER):
        all_taps, all_tops, all_weights, *_ = zip(*group, strict=True)
        taps, tops, weights = np.concatenate(all_taps), np.concatenate(all_tops), np.concatenate(all_weights, axis=1)
        for first in range(0, taps.size, _SAFE_TAPS):
            part = slice(first, first + _SAFE_TAPS)
            yield _Pass(taps[part], tops[part], weights[:, part], shift, plane)
