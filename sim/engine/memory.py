"""Where tensors live in a thread's arena. Space is reused, so that a block of samples stays in cache throughout."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bittrue.graphs.ops import Array, Shape

CACHE_LINE = 64


def aligned(array: Array) -> Array:
    """A copy that starts on a cache line, so that no vector load straddles two."""
    raw = np.empty(array.nbytes + CACHE_LINE, np.uint8)
    copy = raw[-raw.ctypes.data % CACHE_LINE :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@dataclass(frozen=True)
class Coding:
    """`code - base` is stored, in so many `planes` of bytes."""

    base: int
    planes: int

    @classmethod
    def holding(cls, low: int, high: int) -> "Coding":
        """Alike for alike ranges where it can be, since equal codings move by plain copying."""
        planes = max(1, -(-(high - low).bit_length() // 8))
        half = 256**planes // 2
        return cls(-half if -half <= low < 0 and high < half else low, planes)

    @property
    def dtype(self) -> np.dtype[np.unsignedinteger]:
        return np.min_scalar_type(256**self.planes - 1)


@dataclass(eq=False)
class Buffer:
    """A tensor as [plane][sample][row][column][channel], with a border of (top, left, bottom, right) for padding."""

    shape: Shape
    coding: Coding
    border: tuple[int, ...] = (0, 0, 0, 0)
    start: int = 0
    samples: int = 1

    @property
    def row_stride(self) -> int:
        return (self.border[1] + self.shape[1] + self.border[3]) * self.shape[2]

    @property
    def sample_stride(self) -> int:
        return (self.border[0] + self.shape[0] + self.border[2]) * self.row_stride

    @property
    def plane_stride(self) -> int:
        return self.samples * self.sample_stride

    @property
    def footprint(self) -> int:
        """Bytes for each sample."""
        return math.ceil(self.coding.planes * self.sample_stride / CACHE_LINE) * CACHE_LINE

    def plane(self, number: int) -> int:
        return self.start + number * self.plane_stride

    def pixels(self, rows: Array, columns: Array) -> Array:
        """The offsets within a sample of a grid of pixels. Negative rows and columns are in the border."""
        down, across = (rows + self.border[0]) * self.row_stride, (columns + self.border[1]) * self.shape[2]
        return np.asarray(down[:, None] + across)

    def border_runs(self, pads: tuple[int, ...]) -> Array:
        """Rows of (offset, offset, length) that cover so much padding: all that lies between one row and the next."""
        (top, left, bottom, right), (height, width, _) = pads, self.shape
        starts, ends = self.pixels(np.arange(height), np.array([width, 0])).T
        first, last = self.pixels(np.array([-top, height - 1 + bottom]), np.array([-left, width + right])).diagonal()
        starts, ends = np.append(first, starts), np.append(ends, last)
        return np.stack([starts, starts, ends - starts], axis=1, dtype=np.int32)[ends > starts]

    def places(self) -> Array:
        """The offset within a sample of every value."""
        height, width, channels = (np.arange(size, dtype=np.int32) for size in self.shape)
        return np.add.outer(self.pixels(height, width), channels)


def allocate(uses: Sequence[Iterable[Buffer]]) -> int:
    """Give each buffer a `start` for one sample, free from its first use to its last. Returns the bytes needed."""
    last = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
    live: list[Buffer] = []
    needed = 0
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in live:
                buffer.start = 0
                for other in live:
                    if other.start - buffer.start >= buffer.footprint:
                        break
                    buffer.start = other.start + other.footprint
                bisect.insort(live, buffer, key=lambda placed: placed.start)
                needed = max(needed, buffer.start + buffer.footprint)
        live = [buffer for buffer in live if last[buffer] > time]
    return needed
