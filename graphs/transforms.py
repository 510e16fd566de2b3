"""The three transforms each in one order and normalisation. Others are a permutation and a scale away.

Hadamard and wavelet transforms are given as sparse whole factors, which is how they are computed. They work in place:
level `l` pairs the values that are `2**l` apart, and leaves their sum in the first and their difference in the second.
For Hadamard that is Sylvester's order. The wavelet is the full packet tree of Bior 1.3 with periodic ends, and follows
each level by a lifting step, as long as its bands have at least eight values.
"""

from functools import cache, reduce
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

Kind = Literal["hadamard", "wavelet", "dct"]
KINDS: tuple[Kind, ...] = get_args(Kind)

MAX_SIZE = 1024
LIFT = 8
"""A lifting step adds an eighth of its neighbours. To stay whole, it multiplies all values by this instead."""


def has_size(kind: Kind, size: int) -> bool:
    return 2 <= size <= MAX_SIZE and (kind == "dct" or size.bit_count() == 1)


def levels(kind: Kind, size: int) -> list[tuple[int, bool]]:
    """For each level of the forward transform, the distance between a pair and whether a lifting step follows."""
    return [(1 << level, kind == "wavelet" and size >> level >= 8) for level in range(size.bit_length() - 1)]


def factors(kind: Kind, size: int, inverse: bool) -> list[NDArray[np.int64]]:
    """Square matrices to apply one after another. The inverse undoes the forward transform, up to a power of two."""
    places, identity, found = np.arange(size), np.eye(size, dtype=np.int64), []
    for distance, lifts in levels(kind, size):
        is_sum = (places & distance == 0)[:, None]
        found.append(identity[places ^ distance] + np.where(is_sum, identity, -identity))
        if lifts:
            update = is_sum * (identity[(places + 3 * distance) % size] - identity[places - distance])
            found.append(LIFT * identity + (-update if inverse else update))
    return found[::-1] if inverse else found


@cache
def matrix(kind: Kind, size: int, inverse: bool) -> NDArray[Any]:
    """(outputs, inputs). The DCT-II's is real, with rows of equal length and no entry above 1."""
    if kind != "dct":
        product = reduce(lambda done, factor: factor @ done, factors(kind, size, inverse), np.eye(size))
        return product.astype(np.int64)
    frequencies, places = np.ogrid[:size, :size]
    cosines = np.cos(np.pi * frequencies * (2 * places + 1) / (2 * size)) * np.where(frequencies, 1, 0.5**0.5)
    return np.asarray(cosines.T if inverse else cosines)
