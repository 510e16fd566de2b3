"""What happens to raw samples before the model sees them."""

import math
from dataclasses import dataclass

import numpy as np

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Array
from bittrue.graphs.ports import Port

MAX_IMAGE_SIDE = 8192


@dataclass(frozen=True)
class Preprocessing:
    """`(x * scale - mean) / std`, after `bgr` has reversed the channels. All of that becomes part of the circuit.

    `resize` (the shorter side, or height and width) and a centre `crop` are done as images are read.
    """

    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    resize: tuple[int, ...] = ()
    crop: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, (self.scale, *self.mean, *self.std))) or 0 in (self.scale, *self.std):
            raise InputError("The scale, mean and std must be finite, and the scale and std must not be zero.")
        for name, sides in (("resize", self.resize), ("crop", self.crop)):
            if len(sides) > 2 or not all(0 < side <= MAX_IMAGE_SIDE for side in sides):
                raise InputError(f"{name} is {sides}. Give one side, or height and width, from 1 to {MAX_IMAGE_SIDE}.")

    @property
    def changes_values(self) -> bool:
        return self.scale != 1 or any(self.mean) or set(self.std) != {1}

    def channel_axis(self, port: Port) -> int:
        """Of a batch, having checked that the settings suit the input."""
        axis = 1 if port.channels_first else len(port.shape)
        channels = (1, *port.shape)[axis]
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channels):
                raise InputError(
                    f"{name} has {len(values)} values, but the input {port.name!r} has {channels} channels. "
                    "Give one value, or one for each channel."
                )
        if self.bgr and channels != 3:
            raise InputError(f"bgr needs 3 channels, but the input {port.name!r} has {channels}. Leave it out.")
        return axis

    def gain_and_offset(self, port: Port) -> tuple[Array, Array]:
        """The arithmetic as `x * gain + offset`, both broadcasting over a batch in the model's layout."""
        shape = (-1, *[1] * (len(port.shape) - self.channel_axis(port)))
        mean, std = np.reshape(self.mean, shape), np.reshape(self.std, shape)
        return self.scale / std, -mean / std

    def apply(self, samples: Array, port: Port) -> Array:
        """What the original model takes, as floats."""
        values = np.flip(samples, self.channel_axis(port)) if self.bgr else samples
        exact = np.result_type(samples.dtype, np.float32)
        if not self.changes_values:
            return values.astype(exact)
        gain, offset = self.gain_and_offset(port)
        return np.asarray(values * gain.astype(exact) + offset.astype(exact))
