"""A Step's bias and requantiser as the byte kernels' constants, and which kernels are exact for it.

`correction` is what must be added to the kernels' sums because of the way that the inputs are stored.
"""

import numpy as np

from bittrue.graphs.ops import Array
from bittrue.graphs.program import Step
from bittrue.graphs.rounding import Rounding
from bittrue.sim.engine.machine import Job
from bittrue.sim.engine.memory import Coding
from bittrue.sim.engine.sweeps import MAGIC
from bittrue.sim.engine.tiles import SIGN_BIT

_FLOAT32_WHOLE = 2**24


def fits_32_bits(step: Step) -> bool:
    """Then anything on the way may wrap around: the value that is rounded is still right."""
    (least, greatest), r = step.scaled_range, step.requantizer
    top = max(int(greatest.max(initial=0)) + (1 << int(r.shift.max())), step.output.high)
    limit = SIGN_BIT // 2 if step.format.precision else SIGN_BIT  # a minifloat may round up to the next power of two
    return r.rounding is not Rounding.STOCHASTIC and least.min() >= -limit and top < limit


def can_sweep(step: Step, coding: Coding) -> bool:
    """Whether float32 requantises exactly. A sum too large for it does no harm if the result is then clamped anyway."""
    r, (least, greatest) = step.requantizer, step.sum_range
    if r.rounding is not Rounding.EVEN or step.format.precision or r.offset.any() or r.multiplier.shape[:2] != (1, 1):
        return False
    sizes, gains = np.maximum(-least, greatest), np.abs(np.ldexp(r.multiplier.astype(np.float64), -r.shift))
    clamped = gains * _FLOAT32_WHOLE > max(map(abs, step.rounded_range))
    exact = ((sizes <= _FLOAT32_WHOLE) | clamped).all() and np.abs(r.multiplier).max() <= _FLOAT32_WHOLE
    return bool(exact and sizes.max() < SIGN_BIT and coding.planes <= 2 and coding.base % 2 == 0)  # ties go to even


def for_sweeps(step: Step, correction: Array | int, coding: Coding, lanes: int) -> tuple[Job, Array]:
    """The job's fields, and for each pixel the offset of its own constants."""
    r, magic = step.requantizer, MAGIC - coding.base
    biases, kinds = _distinct(step.bias + correction)
    rows = _rows(1 + len(biases), step, lanes).astype(np.int32)
    gains = np.ldexp(r.multiplier.astype(np.float32), -r.shift).ravel()
    rows[0, : step.shape[2]], rows[1:, : step.shape[2]] = gains.view(np.int32), biases
    base, low, high = (np.float32(magic + code).view(np.int32).item() for code in (0, *step.rounded_range))
    return {"constants": rows, "base": base, "low": low, "high": high}, (1 + kinds) * rows[0].nbytes


def for_tiles(step: Step, correction: Array | int, coding: Coding, narrow: bool, lanes: int) -> tuple[Job, Array]:
    """As `for_sweeps`, for the kernels of requantizers.py."""
    r, channels, precision = step.requantizer, step.shape[2], step.format.precision or 0
    added = (step.bias + correction) * r.multiplier + r.offset
    scaling, kinds = _distinct(np.stack(np.broadcast_arrays(r.multiplier, added), axis=2))
    shift, sign = r.shift.ravel(), 31 if narrow else 63
    rounding = _rounding_constants(r.rounding, np.full_like(shift, sign - 1) if precision else shift, sign)
    rows = _rows(4 + 2 * len(scaling), step, lanes)
    rows[:4, :channels] = np.broadcast_arrays(shift, *rounding)
    rows[4:, :channels] = scaling.reshape(2 * len(scaling), -1)
    rows, (low, high) = rows.astype(np.int32) if narrow else rows, step.rounded_range
    plain = bool(kinds.size == 1 and (r.multiplier == 1).all())
    job: Job = {"constants": rows, "row": rows[0].nbytes, "narrow": narrow, "plain": plain, "precision": precision}
    return job | {"low": low, "high": high, "base": coding.base}, (4 + 2 * kinds) * rows[0].nbytes


def _rows(count: int, step: Step, lanes: int) -> Array:
    """With room for a vector that starts at any channel."""
    return np.zeros((count, step.shape[2] + -step.shape[2] % lanes + lanes), np.int64)


def _distinct(constants: Array) -> tuple[Array, Array]:
    """The different ones among those of each pixel, and which each pixel has."""
    rows = constants.reshape(-1, *constants.shape[2:])
    if len(rows) == 1:
        return rows, np.zeros((1, 1), np.int64)
    as_bytes = np.ascontiguousarray(rows).reshape(len(rows), -1).view(f"V{rows[0].nbytes}")
    _, firsts, inverse = np.unique(as_bytes, return_index=True, return_inverse=True)
    return rows[firsts], inverse.reshape(constants.shape[:2])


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
