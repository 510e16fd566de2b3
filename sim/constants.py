"""Real gains and offsets as whole numbers and shifts."""

import numpy as np

from bittrue.graphs.datapath import MAX_SHIFT
from bittrue.graphs.ops import Array, compact
from bittrue.graphs.whole import lowest_bit, whole

_LEAST_GAIN = 2.0**-300  # no format spans enough for less to matter


def significant(values: Array, bits: int | Array) -> Array:
    """Rounded to so many significant bits."""
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits))


def as_fraction(gains: Array, offsets: Array, bits: int, *, relative: bool = False) -> tuple[Array, Array, Array]:
    """(multipliers, offsets, shift) such that whole numbers over `2**shift` stand for the reals.

    Each channel has its own shift, which gives `bits` bits to its largest gain or, if `relative`, to every gain.
    The fraction is in its lowest terms, so a gain that is a power of two needs no multiplier.
    """
    sizes = np.abs(gains := significant(np.where(np.abs(gains) < _LEAST_GAIN, 0, gains), bits))
    largest = sizes.max(axis=(0, 1), keepdims=True)
    leading = np.where(sizes > 0, sizes, largest).min(axis=(0, 1), keepdims=True) if relative else largest
    shift = (bits - np.frexp(leading)[1].astype(np.int64)).clip(0, MAX_SHIFT)
    scaled = [np.rint(np.ldexp(values, shift)) for values in (gains, offsets)]
    spare = shift
    for values in scaled:
        spare = np.minimum(spare, lowest_bit(values).min(axis=(0, 1), keepdims=True))
    multipliers, added = (compact(whole(np.ldexp(values, -spare))) for values in scaled)
    return multipliers, added, compact(shift - spare)


def as_gains(gains: Array, peaks: Array, bits: int) -> tuple[Array, Array]:
    """Whole gains for the terms of a sum, and each channel's unit. `peaks` are the sizes of the terms' values.

    A gain is rounded as finely as it takes for its term's error to be `bits` bits below the largest term.
    """
    largest = (np.abs(gains) * peaks[:, None]).max(axis=0)
    exponents = np.frexp(largest / peaks[:, None])[1] - bits
    rounded = np.ldexp(np.rint(np.ldexp(gains, -exponents)), exponents)
    lowest = np.where(rounded.any(axis=0), lowest_bit(rounded).min(axis=0), 0)
    return whole(np.ldexp(rounded, -lowest)), np.ldexp(1.0, lowest)
