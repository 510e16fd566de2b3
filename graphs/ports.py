"""A network's inputs and outputs, and the way between the model's own layout and storage order."""

import math
from dataclasses import dataclass

import numpy as np

from bittrue.graphs.ops import Array, Shape


@dataclass(frozen=True)
class Softmax:
    """A model's final Softmax or LogSoftmax over `axes` of a sample. It runs on the host, in float."""

    axes: tuple[int, ...]
    log: bool = False
    quantize: tuple[float, int, int, int] | None = None
    """Scale, zero point, lowest and highest code of a quantiser that follows it."""
    dequantize: tuple[float, int] | None = None
    """Scale and zero point of a dequantiser that follows that."""

    def __call__(self, values: Array) -> Array:
        axes = tuple(axis + 1 for axis in self.axes)
        values = values - values.max(axis=axes, keepdims=True)
        powers = np.exp(values)
        total = powers.sum(axis=axes, keepdims=True)
        values = values - np.log(total) if self.log else powers / total
        if self.quantize:
            scale, zero, low, high = self.quantize
            values = (np.rint(values / scale) + zero).clip(low, high)
        if self.dequantize:
            values = (values - self.dequantize[1]) * self.dequantize[0]
        return np.asarray(values)


@dataclass(frozen=True)
class Port:
    """An input or output under the model's own `name`. `shape` is one sample's, in the model's own layout."""

    name: str
    tensor: str
    shape: tuple[int, ...]
    channels_first: bool = False
    softmax: Softmax | None = None

    @property
    def stored_shape(self) -> Shape:
        *pixels, width, channels = 1, 1, *(self.shape[1:] + self.shape[:1] if self.channels_first else self.shape)
        return math.prod(pixels), width, channels

    def store(self, samples: Array) -> Array:
        """A batch in the model's layout, as (samples, height, width, channels)."""
        return (np.moveaxis(samples, 1, -1) if self.channels_first else samples).reshape(-1, *self.stored_shape)

    def restore(self, stored: Array) -> Array:
        """The inverse of `store`."""
        if self.channels_first:
            return np.moveaxis(stored.reshape(-1, *self.shape[1:], self.shape[0]), -1, 1)
        return stored.reshape(-1, *self.shape)

    def finish(self, stored: Array) -> Array:
        """The model's output, in its own layout, from the real values of the last tensor."""
        values = self.restore(stored)
        return (self.softmax(values) if self.softmax else values).astype(np.float32, order="C")
