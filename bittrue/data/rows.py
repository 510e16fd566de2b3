"""What every reader gives back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Array

MAX_LOADED_BYTES = 2**32
"""For files that are read whole. `.npy` files and folders are read a batch at a time, and may be of any size."""


class Rows(Protocol):
    """An array, or something that reads an array's rows when asked."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Array, /) -> Array: ...


@dataclass(frozen=True)
class Contents:
    """Samples by input name, and labels or target outputs if there are any."""

    inputs: Mapping[str, Rows]
    truth: Rows | None = None
    classes: tuple[str, ...] = ()
    """Where labels were names: the name of each index."""
    sorted_by_class: bool = False


def check_loadable(size: int, what: str) -> None:
    if size > MAX_LOADED_BYTES:
        raise InputError(
            f"{what} is {size:,} bytes, past the limit of {MAX_LOADED_BYTES:,}. Save it as .npy, which streams."
        )


def narrowed(array: Array) -> Array:
    """Integers of NumPy's default types in the narrowest one that holds them all."""
    if array.dtype.kind not in "iu" or array.itemsize <= 2 or not array.size:
        return array
    low, high = int(array.min()), int(array.max())
    return array.astype(np.min_scalar_type(high if low >= 0 else min(low, -high - 1)))
