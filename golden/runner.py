"""Runs a network that is given as plain data, kernel by kernel. It needs nothing of bittrue but kernels.py."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import numba
import numpy as np

from . import kernels

if TYPE_CHECKING:
    from .kernels import Codes


class Call(NamedTuple):
    """kernel(output, *inputs, *constants). An output starts as zeros, of `shape` for each sample."""

    kernel: str
    output: str
    shape: tuple[int, int, int]
    inputs: tuple[str, ...]
    constants: tuple[Any, ...]


def run(calls: list[Call], inputs: dict[str, Codes]) -> dict[str, Codes]:
    """Every tensor's codes, by name."""
    tensors = {name: np.ascontiguousarray(codes, np.int64) for name, codes in inputs.items()}
    samples = len(next(iter(tensors.values())))
    for call in calls:
        if call.output not in tensors:
            tensors[call.output] = np.zeros((samples, *call.shape), np.int64)
        _for_cpu(call.kernel)(0, 1, tensors[call.output], *(tensors[name] for name in call.inputs), *call.constants)
    return tensors


@lru_cache(maxsize=None)
def _for_cpu(kernel: str) -> Callable[..., None]:
    compiled: Callable[..., None] = numba.njit(getattr(kernels, kernel), nogil=True, cache=True)
    return compiled
