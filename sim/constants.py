"""Real gains and offsets as integers and shifts."""

import numpy as np

from bittrue.graphs.ops import Array, compact
from bittrue.graphs.program import MAX_SUM_BITS


def as_fraction(gains: Array, offsets: Array, bits: int) -> tuple[Array, Array, Array]:
    """(multipliers, offsets, shift) such that integers over `2**shift` stand for the reals.

    The last axis is the channels, and each has its own shift, which gives its largest gain `bits` bits. The fraction
    is in its lowest terms, so a gain that is a power of two needs no multiplier.
    """
    pixels = tuple(range(gains.ndim - 1))

    def magnitude(values: Array) -> Array:
        return np.asarray(np.frexp(np.abs(values).max(axis=pixels, keepdims=True))[1], np.int64)

    shift = np.minimum(bits - magnitude(gains), MAX_SUM_BITS - 4 - magnitude(offsets).clip(min=0)).clip(min=0)
    limit = 2.0**MAX_SUM_BITS  # past it, the Step's own proof refuses the layer
    whole = [np.rint(np.ldexp(values, shift)).clip(-limit, limit).astype(np.int64) for values in (gains, offsets)]
    used = 1 << shift
    for values in whole:
        used = used | np.bitwise_or.reduce(values, axis=pixels, keepdims=True)
    spare = np.bitwise_count((used & -used) - 1).astype(np.int64)
    return compact(whole[0] >> spare), compact(whole[1] >> spare), compact(shift - spare)
