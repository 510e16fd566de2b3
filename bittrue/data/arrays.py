"""NumPy's `.npy` and `.npz`, and MNIST's idx files. Nothing is ever unpickled."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np

from bittrue.data.rows import Contents, check_loadable, narrowed
from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Array

_SAMPLES = ("x", "x_test", "test_x", "test_images", "images", "data", "x_train", "train_x", "train_images")
_TRUTHS = ("y", "y_test", "test_y", "test_labels", "labels", "labels", "y_train", "train_y", "train_labels")
_OTHER_TRUTHS = ("y", "labels", "label", "targets", "target")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
IDX_NAME = re.compile(r"idx\d-\w+(\.gz)?$|\.idx(\.gz)?$", re.IGNORECASE)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        OSError,
        ValueError,
        EOFError,
        KeyError,
        RuntimeError,
        TokenError,
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
    ) as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            cause = "holds Python objects or is not a NumPy file, and bittrue never unpickles"
        else:
            cause = f"is cut short, damaged or not {kind} ({error})"
        raise InputError(f"{path} {cause}. Save it again, with plain arrays of numbers.") from error


class NpyFile:
    """The file is mapped anew for each read, so that the pages already used do not add up in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._length = len(np.atleast_1d(self._mapped()))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, indices: Array) -> Array:
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        return np.concatenate([np.array(np.atleast_1d(self._mapped())[run]) for run in runs])

    def _mapped(self) -> Array:
        with _reading(self.path, "a .npy file"):
            return np.lib.format.open_memmap(self.path, "r")


def read_npz(path: Path, inputs: Sequence[str], training: bool) -> Contents:
    with _reading(path, "an .npz file"), path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        for member in arrays.zip.infolist() if arrays.zip else ():
            check_loadable(member.file_size, f"{member.filename} in {path}")
        return choose_arrays(arrays, inputs, training, str(path))


def choose_arrays(arrays: Mapping[str, Array], inputs: Sequence[str], training: bool, source: str) -> Contents:
    """Arrays named after the model's inputs, or else by a usual name. `training` prefers Keras's `x_train`."""
    names = {name.lower(): name for name in arrays}
    pairs = list(zip(_SAMPLES, _TRUTHS, strict=True))
    usual = [pair for pair in sorted(pairs, key=lambda pair: ("train" in pair[0]) != training) if pair[0] in names]
    truths: Sequence[str] = _OTHER_TRUTHS
    if all(name in arrays for name in inputs):
        chosen = {name: name for name in inputs}
    elif len(inputs) == 1 and usual:
        chosen, truths = {inputs[0]: names[usual[0][0]]}, (usual[0][1], *(() if "_" in usual[0][0] else truths))
    elif len(inputs) == len(arrays) == 1:
        chosen = {inputs[0]: next(iter(arrays))}
    else:
        wanted = f"x, or {inputs[0]!r}," if len(inputs) == 1 else f"{list(inputs)}, after the model's inputs,"
        raise InputError(f"{source} has the arrays {list(arrays)}. Name the samples {wanted} and any labels y.")
    truth = next((names[name] for name in truths if name in names and names[name] not in chosen.values()), None)
    samples = {name: narrowed(np.atleast_1d(arrays[key])) for name, key in chosen.items()}
    return Contents(samples, None if truth is None else np.atleast_1d(arrays[truth]))


def read_idx(path: Path) -> Array:
    with _reading(path, "an idx file"), (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        zero, kind, rank = struct.unpack(">HBB", file.read(4))
        if zero or kind not in _IDX_TYPES or not rank:
            raise ValueError("its header is wrong")
        shape, dtype = struct.unpack(f">{rank}I", file.read(4 * rank)), np.dtype(_IDX_TYPES[kind])
        check_loadable(size := math.prod(shape) * dtype.itemsize, str(path))
        return np.frombuffer(file.read(size + 1), dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def idx_labels_beside(images: Path) -> Path | None:
    """`t10k-labels-idx1-ubyte` for `t10k-images-idx3-ubyte`, compressed or not."""
    wanted = images.name.lower().removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
    found = (path for path in sorted(images.parent.iterdir()) if path.name.lower().removesuffix(".gz") == wanted)
    return next(found, None) if "images" in images.name.lower() else None
