"""Folders of images, and bringing images to a model's size."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from bittrue.data.rows import Contents
from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import MAX_TENSOR_SIZE, Array
from bittrue.graphs.ports import Port
from bittrue.graphs.preprocessing import Preprocessing

_FORMATS = {".bmp": "BMP", ".gif": "GIF", ".jpeg": "JPEG", ".jpg": "JPEG", ".png": "PNG", ".webp": "WEBP"}
_FORMATS |= {".pgm": "PPM", ".ppm": "PPM", ".tif": "TIFF", ".tiff": "TIFF"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_DEEP_MODES = {"I;16": np.uint16, "I;16B": np.uint16, "I": np.int32, "F": np.float32}


class Framing:
    """Resizes and crops (height, width, channels) images for one input.

    What `resize` and `crop` leave open, the model's own size decides: cover it, then take the centre.
    """

    def __init__(self, port: Port, preprocessing: Preprocessing) -> None:
        if len(port.shape) not in (2, 3):
            raise InputError(
                f"The input {port.name!r} takes {port.shape}, which is not an image. Give arrays, of that shape."
            )
        stored = (*port.shape, 1) if len(port.shape) == 2 else np.roll(port.shape, -port.channels_first).tolist()
        self.size, self.channels = (stored[0], stored[1]), stored[2]
        self.resize, self.crop = preprocessing.resize, (preprocessing.crop * 2)[:2]
        self.channels_first = port.channels_first and len(port.shape) == 3

    def __call__(self, image: Array, name: str) -> Array:
        """The image in the model's layout."""
        size = np.array(image.shape[:2])
        crop = self.crop or (self.size if all(self.size) else None)
        if len(self.resize) == 2:
            size = np.array(self.resize)
        elif self.resize:
            size = size * self.resize[0] // size.min()
        elif crop and not self.crop:
            size = np.rint(size * (crop / size).max()).astype(int)
        if size.prod() > MAX_TENSOR_SIZE:
            raise InputError(
                f"{name} would be {size[0]} x {size[1]} once resized, which is past the limit. Crop it first."
            )
        if tuple(size) != image.shape[:2]:
            image = np.stack([_resized(plane, size[1], size[0]) for plane in np.moveaxis(image, 2, 0)], axis=2)
        if crop:
            top, left = (size - crop) // 2
            if min(top, left) < 0:
                raise InputError(
                    f"{name} is {size[0]} x {size[1]}, too small to crop to {crop[0]} x {crop[1]}. "
                    "Give a larger --resize."
                )
            image = image[top : top + crop[0], left : left + crop[1]]
        return np.moveaxis(image, 2, 0) if self.channels_first else image

    def batch(self, samples: Array, name: str) -> Array:
        """Images that are already arrays, with their channels first, last or left out."""
        samples = samples[..., None] if samples.ndim == 3 else samples
        if samples.ndim != 4 or (self.channels and self.channels not in samples.shape[1::2]):
            raise InputError(
                f"{name} has samples of {samples.shape[1:]}, which cannot be resized or cropped to {self.channels} "
                "channels. Check the data."
            )
        first, last = (size == self.channels for size in samples.shape[1::2])
        images = np.moveaxis(samples, 1, 3) if (self.channels_first if first == last else first) else samples
        return np.stack([self(image, f"A sample of {name}") for image in images])


def _resized(plane: Array, width: int, height: int) -> Array:
    exact = plane if plane.dtype == np.uint8 else plane.astype(np.float32)
    resized = np.asarray(Image.fromarray(exact).resize((width, height), Image.Resampling.BILINEAR))
    return (np.rint(resized) if resized.dtype.kind == "f" and plane.dtype.kind != "f" else resized).astype(plane.dtype)


class ImageFiles:
    """Decoded when asked for."""

    def __init__(self, folder: Path, names: list[str], framing: Framing) -> None:
        if framing.channels not in _MODES:
            raise InputError(
                f"The model takes {framing.channels or 'any number of'} channels, and images have 1, 3 or 4. "
                "Give arrays."
            )
        self.folder, self.names, self.framing = folder, names, framing
        self._first = self._read(0)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, indices: Array) -> Array:
        images = [self._read(index) for index in indices]
        for index, image in zip(indices, images, strict=True):
            if (image.shape, image.dtype) != (self._first.shape, self._first.dtype):
                raise InputError(
                    f"In {self.folder}, {self.names[index]} is {image.shape} of {image.dtype}, but {self.names[0]} is "
                    f"{self._first.shape} of {self._first.dtype}. Use one depth, and --resize or --crop for one size."
                )
        return np.stack(images)

    def _read(self, index: int) -> Array:
        path = self.folder / self.names[index]
        try:
            with Image.open(path, formats=sorted(set(_FORMATS.values()))) as image:
                if image.mode in _DEEP_MODES:  # converting would clip these to 8 bits
                    pixels = np.asarray(image, _DEEP_MODES[image.mode])[..., None].repeat(self.framing.channels, axis=2)
                else:
                    whole = image.convert("RGBA") if image.mode == "P" else image  # a palette may hold transparency
                    pixels = np.atleast_3d(np.asarray(whole.convert(_MODES[self.framing.channels])))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"The image {path} cannot be read ({error}). Repair or remove it.") from error
        return self.framing(pixels, f"The image {path}")


def read_folder(folder: Path, port: Port, preprocessing: Preprocessing) -> Contents:
    """A folder for each class, or images alone. Classes count in sorted order, unless all are named by their index."""
    classes = sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and _is_visible(entry.name))
    groups = [[f"{name}/{file}" for file in _image_names(folder / name)] for name in classes]
    names = [name for group in groups for name in group]
    framing = Framing(port, preprocessing)
    if not names:
        if not (names := list(_image_names(folder))):
            raise InputError(
                f"{folder} has no images ({', '.join(_FORMATS)}). Give a folder with a folder of them for each class."
            )
        return Contents({port.name: ImageFiles(folder, names, framing)})
    by_index = all(name.isdecimal() and len(name) < 10 for name, group in zip(classes, groups, strict=True) if group)
    labels = [
        int(name) if by_index and group else n for n, (name, group) in enumerate(zip(classes, groups, strict=True))
    ]
    truth = np.repeat(labels, [len(group) for group in groups])
    return Contents({port.name: ImageFiles(folder, names, framing)}, truth, () if by_index else tuple(classes), True)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "@eaDir")


def _image_names(folder: Path) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if _is_visible(entry.name):
            if entry.is_dir(follow_symlinks=False):
                yield from (f"{entry.name}/{name}" for name in _image_names(Path(entry.path)))
            elif Path(entry.name).suffix.lower() in _FORMATS:
                yield entry.name
