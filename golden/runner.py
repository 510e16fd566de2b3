"""Runs a network that is given as plain data, kernel by kernel. It needs nothing of bittrue but the kernels."""

from __future__ import annotations

import math
import zlib
from functools import lru_cache, partial
from types import FunctionType
from typing import TYPE_CHECKING, Any, Callable, Iterable, Mapping, NamedTuple, Protocol

import numba
import numpy as np

from . import kernels, wide_kernels

if TYPE_CHECKING:
    from .kernels import Codes


FRAMES = "\0frames"
"""The name under which kernels can read each sample's frame number."""
WORDS = "words"
"""Among a Call's types: bytes, read four at a time as int32."""


class Call(NamedTuple):
    """kernel(output, *inputs, *constants). An output starts as zeros, of `shape` for each sample.

    With `limbs`, tensors are float64, and a kernel of wide_kernels.py that `works` gets `work` after its output.
    A tuned kernel names the `types` of its output and inputs. It gets them flat, and its output is not cleared.
    """

    kernel: str
    output: str
    shape: tuple[int, int, int]
    inputs: tuple[str, ...]
    constants: tuple[Any, ...]
    limbs: int = 0
    works: bool = False
    types: tuple[str, ...] = ()

    @property
    def layer(self) -> str:
        """What a step keeps only for itself is named after it, a NUL and a word."""
        return self.output.partition("\0")[0]

    @property
    def all_types(self) -> tuple[str, ...]:
        plain = "float64" if self.limbs else "int64"
        return self.types or tuple("int64" if name == FRAMES else plain for name in (self.output, *self.inputs))


class Device(Protocol):
    """Where buffers lie and kernels run. A launch may return before it is done, but launches keep their order."""

    name: str

    def empty(self, size: int, dtype: str) -> Any: ...
    def constant(self, array: Codes) -> Any: ...
    def put(self, buffer: Any, values: Codes) -> None: ...
    def get(self, buffer: Any) -> Codes: ...
    def bind(self, kernel: str, arguments: tuple[Any, ...]) -> Callable[[], None]: ...
    def wait(self) -> None: ...


class Cpu:
    name = "the CPU"

    def empty(self, size: int, dtype: str) -> Codes:
        return np.empty(size, dtype)

    def constant(self, array: Codes) -> Codes:
        return array

    def put(self, buffer: Codes, values: Codes) -> None:
        buffer[:] = values

    def get(self, buffer: Codes) -> Codes:
        return buffer

    def bind(self, kernel: str, arguments: tuple[Any, ...]) -> Callable[[], None]:
        return partial(_for_cpu(kernel, tuple(map(numba.typeof, (0, 1, *arguments)))), 0, 1, *arguments)

    def wait(self) -> None:
        pass


@lru_cache(maxsize=None)
def _for_cpu(kernel: str, types: tuple[Any, ...]) -> Any:
    """Under a name for each signature, since processes that save two of one function at once can cross their files."""
    source = getattr(kernels, kernel, None) or getattr(wide_kernels, kernel)
    function = FunctionType(source.__code__, source.__globals__)
    function.__qualname__ = f"{kernel}_{zlib.crc32(str(types).encode()):08x}"
    try:
        return numba.njit(types, nogil=True, cache=True)(function)
    except (RuntimeError, OSError):  # no folder can be written, or the disk is full
        return numba.njit(types, nogil=True)(function)


class Network:
    """Calls whose constants lie on a device. `shapes` has one sample's, for each input."""

    def __init__(self, calls: Iterable[Call], shapes: Mapping[str, tuple[int, ...]], device: Device) -> None:
        def placed(constant: Any) -> Any:
            return device.constant(constant) if isinstance(constant, np.ndarray) else constant

        self.calls = [call._replace(constants=tuple(map(placed, call.constants))) for call in calls]
        self.shapes = {**shapes, **{call.output: call.shape for call in self.calls}, FRAMES: ()}
        self.device = device
        self.work_size = max((2 * call.limbs * math.prod(call.shape) for call in self.calls), default=0)

    @property
    def sample_bytes(self) -> int:
        """The memory that a Batch takes for each sample."""
        buffers = {
            (name, _stored(dtype))
            for call in self.calls
            for name, dtype in zip((call.output, *call.inputs), call.all_types)
        }
        sizes = [math.prod(self.shapes[name]) * np.dtype(dtype).itemsize for name, dtype in buffers]
        return sum(sizes) + 8 * self.work_size


class Batch:
    """A network's buffers for `count` samples, at least one, and its launches in order, each with its layer's name.

    Between `load` and `fetch`, nothing leaves the device.
    """

    def __init__(self, network: Network, count: int) -> None:
        self.network, self.device, self.count = network, network.device, count
        self.launches: list[tuple[str, Callable[[], None]]] = []
        self._buffers: dict[tuple[str, str], Any] = {}
        self._made: dict[str, Any] = {}
        self._inputs: dict[str, Codes] = {}
        self._work = self.device.empty(max(count * network.work_size, 1), "int64")
        for call in network.calls:
            self._add(call)

    def load(self, inputs: Mapping[str, Codes], frames: Codes) -> None:
        self._inputs = {**inputs, FRAMES: frames}
        for (name, dtype), buffer in self._buffers.items():
            if name not in self._made:
                self.device.put(buffer, np.ascontiguousarray(self._inputs[name], dtype).reshape(buffer.size))

    def compute(self) -> None:
        for _, launch in self.launches:
            launch()

    def fetch(self, name: str) -> Codes:
        """A tensor as (samples, height, width, channels), in the type in which it was made."""
        if name not in self._made:
            return self._inputs[name]
        return self.device.get(self._made[name]).reshape(self.count, *self.network.shapes[name])

    def _add(self, call: Call) -> None:
        names, is_new = (call.output, *call.inputs), call.output not in self._made
        arrays = [self._buffer(name, dtype, call.layer) for name, dtype in zip(names, call.all_types)]
        self._made[call.output] = arrays[0]
        if not call.types:
            if is_new:
                self._launch(call.layer, "clear", arrays[0])
            arrays = [array.reshape(self.count, *self.network.shapes[name]) for name, array in zip(names, arrays)]
        if call.works:
            size = arrays[0].size
            arrays.insert(1, self._work[: size * 2 * call.limbs].reshape(size, 2, call.limbs))
        self._launch(call.layer, call.kernel, *arrays, *call.constants)

    def _buffer(self, name: str, dtype: str, layer: str) -> Any:
        """A tensor in one type, flat. If it was made in another, it is converted here."""
        key = name, _stored(dtype)
        if key not in self._buffers:
            self._buffers[key] = self.device.empty(self.count * math.prod(self.network.shapes[name]), key[1])
            if name in self._made:
                self._launch(layer, "convert", self._buffers[key], self._made[name])
        return self._buffers[key].view(np.dtype(np.int32)) if dtype == WORDS else self._buffers[key]

    def _launch(self, layer: str, kernel: str, *arguments: Any) -> None:
        self.launches.append((layer, self.device.bind(kernel, arguments)))


def _stored(dtype: str) -> str:
    return "uint8" if dtype == WORDS else dtype
