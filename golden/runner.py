"""Runs a network that is given as plain data, kernel by kernel. It needs nothing of bittrue but the kernels."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import numba
import numpy as np

from . import kernels, wide_kernels

if TYPE_CHECKING:
    from .kernels import Codes


FRAMES = "\0frames"
"""The name under which kernels can read each sample's frame number."""


class Call(NamedTuple):
    """kernel(output, *inputs, *constants). An output starts as zeros, of `shape` for each sample.

    With `limbs`, tensors are float64, and a kernel of wide_kernels.py that `works` gets `work` after its output.
    """

    kernel: str
    output: str
    shape: tuple[int, int, int]
    inputs: tuple[str, ...]
    constants: tuple[Any, ...]
    limbs: int = 0
    works: bool = False


def run(calls: list[Call], inputs: dict[str, Codes], frames: Codes) -> dict[str, Codes]:
    """Every tensor's values by name, as int64 or float64."""
    tensors = dict(inputs)
    work = np.zeros(0, np.int64)
    for call in calls:
        dtype = np.float64 if call.limbs else np.int64
        if call.output not in tensors:
            tensors[call.output] = np.zeros((len(frames), *call.shape), dtype)
            work = np.zeros((tensors[call.output].size, 2, call.limbs), np.int64)
        arguments = [frames if name == FRAMES else np.ascontiguousarray(tensors[name], dtype) for name in call.inputs]
        _for_cpu(call.kernel)(0, 1, tensors[call.output], *[work] * call.works, *arguments, *call.constants)
    return tensors


@lru_cache(maxsize=None)
def _for_cpu(kernel: str) -> Callable[..., None]:
    function = getattr(kernels, kernel, None) or getattr(wide_kernels, kernel)
    compiled: Callable[..., None] = numba.njit(function, nogil=True, cache=True)
    return compiled
