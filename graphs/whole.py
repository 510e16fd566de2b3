"""Arrays of whole numbers of any size.

They are integers where they fit 62 bits, and otherwise float64, which holds every value of every format exactly.
"""

import numpy as np

from bittrue.graphs.ops import Array

INTEGER_LIMIT = 2**62


def whole(values: Array) -> Array:
    """Whole floats as int64, if all fit."""
    return values.astype(np.int64) if np.abs(values).max(initial=0) < INTEGER_LIMIT else values.astype(np.float64)


def narrowest(values: Array) -> Array:
    """Whole numbers in the narrowest signed type that holds them."""
    size = max(-int(values.min(initial=0)), int(values.max(initial=0)) + 1)
    return values.astype(np.min_scalar_type(-size) if size <= INTEGER_LIMIT else np.float64)


def is_whole(values: Array) -> bool:
    return values.dtype.kind in "iu" or (
        values.dtype == np.float64 and bool((np.isfinite(values) & (values == np.rint(values))).all())
    )


def unbounded(values: Array) -> Array:
    """As Python's integers, for arithmetic that must not overflow or round."""
    return np.asarray(np.frompyfunc(int, 1, 1)(values), object)


def lowest_bit(values: Array) -> Array:
    """The position of each number's lowest set bit, which is negative in a fraction. For zero it is 2000."""
    fraction, exponent = np.frexp(np.asarray(values, np.float64))
    bits = np.ldexp(fraction, 53).astype(np.int64)
    return np.where(bits == 0, 2000, exponent - 53 + np.bitwise_count((bits & -bits) - 1).astype(np.int64))
