"""A sum of products as a job, with its weights packed for the kernels."""

from collections.abc import Sequence

import numpy as np

from bittrue.graphs.ops import Array, Conv, Sum
from bittrue.graphs.program import Step
from bittrue.sim.engine import machine
from bittrue.sim.engine.bundles import bundled
from bittrue.sim.engine.machine import Job
from bittrue.sim.engine.memory import Buffer
from bittrue.sim.engine.passes import Pass, in_bytes, in_one, in_words, top_of, word_centres
from bittrue.sim.engine.tiles import SIGN_BIT
from bittrue.sim.engine.vectors import InstructionSet


def loops(blocks: Sequence[tuple[int, ...]], passes: Sequence[tuple[int, ...]], taps: Sequence[Array]) -> Job:
    return {
        "blocks": np.array(blocks, np.int64),
        "block_count": len(blocks),
        "passes": np.array(passes, np.int64),
        "pass_count": len(passes),
        "shifts": np.zeros(1, np.int64),
        "starts": np.zeros(len(blocks) * len(passes), np.int64),
        "taps": np.concatenate(taps).astype(np.int32),
    }


def needs_words(step: Step, x: Buffer) -> bool:
    """Whether it is a convolution across channels with an operand of more than a byte."""
    op = step.op
    if not isinstance(op, Conv) or _is_depthwise(op, x):
        return False
    return x.coding.planes > 1 or not _fit(op.weights, np.int8)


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
    elif _is_depthwise(op, inputs[0]):
        weights = [op.weights.reshape(channels, -1, 1)]
    else:
        taps, in_fours = _gathered(taps, op.weights, 4)
        weights, groups, shared = [in_fours], op.groups, True
    correction = sum(w.sum(axis=(1, 2), dtype=np.int64) * x.coding.base for x, w in zip(inputs, weights, strict=True))
    passes = [
        Pass(taps + x.plane(plane), np.full(taps.size, top_of(tensor, x, 8 * plane, 8)), w, 8 * plane)
        for x, tensor, w in zip(inputs, step.inputs, weights, strict=True)
        for plane in range(x.coding.planes)
    ]
    whole = None if shared else in_one(passes)
    # A narrow sum may wrap on the way, and so may a sweep's, but only 16-bit weights are swept.
    if whole and (narrow or (swept and _fit(whole.weights, np.int16)) or _largest_sum(passes) < SIGN_BIT):
        passes = [whole]
    else:
        passes = in_bytes(passes) or passes[:1]
    swept = swept and len(passes) == 1 and not passes[0].shift and _fit(passes[0].weights, np.int16)
    if swept and shared and groups == 1 and isa.lanes < channels <= 2 * isa.lanes and not isa.bundled:
        return _split_sweep(passes[0], isa.lanes), correction
    job = _packed(passes, isa, machine.DOT if shared else machine.LANEWISE, swept, groups, inputs[0].shape[2])
    return job, correction


def word_products(
    step: Step, x: Buffer, words: Buffer, taps: Array, isa: InstructionSet, narrow: bool
) -> tuple[Job, Array]:
    """As `products`, for a convolution that reads `x` from `words`."""
    assert isinstance(step.op, Conv)
    taps, weights = _gathered(taps, step.op.weights, 2)
    centres = word_centres(step.inputs[0], x)
    wholes = [
        Pass(2 * taps + words.plane(2 * word), np.full(taps.size, max(centre, top - centre)), weights, 16 * word)
        for word, centre in enumerate(centres)
        for top in [top_of(step.inputs[0], x, 16 * word, 16)]
    ]
    lower, *upper = (in_words(whole, narrow and len(wholes) == 1) or [whole.only(slice(1))] for whole in wholes)
    job = _packed(sum(upper, lower), isa, machine.WORDS, False, step.op.groups, 2 * x.shape[2])
    if upper and not centres[1]:
        job |= {"upper": words.plane(2), "upper_bytes": 2 * words.plane_stride, "lower_count": len(lower)}
    base = x.coding.base + sum(centre << 16 * word for word, centre in enumerate(centres))
    return job, weights.sum(axis=(1, 2), dtype=np.int64) * base


def _is_depthwise(op: Conv, x: Buffer) -> bool:
    return 1 < op.groups == len(op.weights) == x.shape[2]


def _largest_sum(passes: Sequence[Pass]) -> float:
    return float(np.max(sum(p.reach.sum(axis=1) * 2.0**p.shift for p in passes)))


def _fit(weights: Array, kind: type[np.signedinteger]) -> bool:
    return np.can_cast(weights.dtype, kind) or np.array_equal(weights, weights.astype(kind))


def _packed(passes: Sequence[Pass], isa: InstructionSet, kind: int, swept: bool, groups: int, pixel_bytes: int) -> Job:
    """Blocks of channels, with the 32 bits that each lane has for each tap."""
    shared, lane = kind != machine.LANEWISE, f"i{4 // passes[0].weights.shape[2]}"
    weights = np.concatenate([p.weights.astype(lane) for p in passes], axis=1)
    width, per_group = isa.lanes * (2 if shared or swept else 1), len(weights) // groups
    firsts = np.cumsum([0, *(p.taps.size for p in passes)])
    blocks, packed, starts, size = [], [], [], 0
    for group in range(groups):
        for first in range(group * per_group, (group + 1) * per_group, width):
            count = min(width, (group + 1) * per_group - first)
            blocks.append((first, count, group * pixel_bytes // groups if shared else first))
            block = np.zeros((weights.shape[1], count + -count % isa.lanes), np.int32)
            block[:, :count] = np.ascontiguousarray(weights[first : first + count]).view(np.int32)[..., 0].T
            if kind == machine.DOT and isa.bundled:
                parts = [
                    bundled(own, p.taps, p.tops) for own, p in zip(np.split(block, firsts[1:-1]), passes, strict=True)
                ]
                block, places = np.concatenate(parts), np.cumsum([0, *(part.nbytes for part in parts)])
            else:
                places = firsts * block.shape[1] * 4
            starts.append(size + places[:-1])
            packed.append(block)
            size += block.nbytes
    rows = [(int(first), p.taps.size, 0, 0, 0) for first, p in zip(firsts, passes, strict=False)]
    return loops(blocks, rows, [p.taps for p in passes]) | {
        "kind": kind,
        "swept": swept,
        "shifts": np.array([p.shift for p in passes]),
        "starts": np.concatenate(starts),
        "weights": np.concatenate(packed, axis=None),
    }


def _split_sweep(only: Pass, lanes: int) -> Job:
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
    return job | {"kind": machine.DOT, "swept": True, "split": count, "weights": weights}


def _gathered(taps: Array, weights: Array, size: int) -> tuple[Array, Array]:
    """Neighbouring input values as taps of `size`. Values that only fill up a tap get a weight of zero."""
    offsets = np.add.outer(taps, np.arange(weights.shape[3])).ravel()
    positions = np.arange(offsets.size)
    run_starts = np.maximum.accumulate(np.where(np.diff(offsets, prepend=-2) != 1, positions, 0))
    place = (positions - run_starts) % size
    rows = weights.reshape(len(weights), -1)
    if np.count_nonzero(place == 0) * size > offsets.size:
        spread = np.zeros((len(weights), np.count_nonzero(place == 0) * size), weights.dtype)
        spread[:, (np.cumsum(place == 0) - 1) * size + place] = rows
        rows = spread
    return offsets[place == 0], rows.reshape(len(weights), -1, size)
