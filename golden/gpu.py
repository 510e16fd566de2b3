"""A CUDA device for the runner, through numba-cuda or the CUDA target of numba 0.58."""

from __future__ import annotations

import warnings
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Callable

from . import block_kernels, kernels, tuned_kernels, wide_kernels
from .block_kernels import SIMULATED, THREADS, cuda

if TYPE_CHECKING:
    from .kernels import Codes

_MAX_BLOCKS = 8192  # enough to fill any device; past it, a thread takes several values
_MAX_BYTES = 2**30  # which also keeps every buffer within a 32-bit index

warnings.filterwarnings("ignore", ".*Grid size")  # numba's, at each small layer


class Gpu:
    """The current device. Creating it raises if there is none. All work goes to the default stream, in order."""

    def __init__(self) -> None:
        context, self.simulated = cuda.current_context(), SIMULATED
        self.name, self.capability, self.budget = "numba's CUDA simulator", (9, 0), _MAX_BYTES
        """`budget` is the memory that one batch may take."""
        if not SIMULATED:
            name = context.device.name
            self.name = name.decode() if isinstance(name, bytes) else str(name)
            self.capability = tuple(context.device.compute_capability)
            self.budget = min(context.get_memory_info().free // 2, _MAX_BYTES)

    @property
    def has_dp4a(self) -> bool:
        return self.capability >= (6, 1)

    def empty(self, size: int, dtype: str) -> Any:
        return cuda.device_array(size, dtype)

    def constant(self, array: Codes) -> Any:
        return cuda.to_device(array)

    def put(self, buffer: Any, values: Codes) -> None:
        buffer.copy_to_device(values)

    def get(self, buffer: Any) -> Codes:
        values: Codes = buffer.copy_to_host()
        return values

    def bind(self, kernel: str, arguments: tuple[Any, ...]) -> Callable[[], None]:
        function, arguments, blocks, threads = configure(kernel, arguments)
        compiled = function.specialize(*arguments)  # so that no launch has to work out the types again

        def launch() -> None:
            compiled[blocks, threads](*arguments)

        return launch

    def wait(self) -> None:
        cuda.synchronize()


def configure(kernel: str, arguments: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...], int, int]:
    """The function to launch, its arguments, and the numbers of blocks and threads."""
    together = block_kernels.configure(kernel, arguments)
    if together:
        return together[0], arguments, together[1], THREADS
    # A simulated thread is one of the operating system's.
    blocks, threads = (2, 2) if SIMULATED else (min(-(-arguments[0].size // THREADS), _MAX_BLOCKS), THREADS)
    return _on_a_grid(kernel), (arguments,), blocks, threads


@lru_cache(maxsize=None)
def _on_a_grid(kernel: str) -> Any:
    """A kernel of the CPU's, unchanged: each thread starts at its own value and strides by the whole grid."""
    module = next(module for module in (kernels, wide_kernels, tuned_kernels) if hasattr(module, kernel))
    body = cuda.jit(getattr(module, kernel), device=True)

    def entry(arguments: tuple[Any, ...]) -> None:
        body(cuda.grid(1), cuda.gridsize(1), *arguments)

    entry.__name__ = entry.__qualname__ = kernel  # for profilers
    return cuda.jit(entry)
