"""A data set fitted to a model's inputs, whatever it was read from."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bittrue.data import arrays
from bittrue.data.images import Framing, ImageFiles, read_folder
from bittrue.data.rows import Contents, Rows
from bittrue.data.tables import read_table
from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike
from bittrue.graphs.ops import Array
from bittrue.graphs.ports import Port
from bittrue.graphs.preprocessing import Preprocessing
from bittrue.graphs.samples import Samples, by_input

Data = PathLike | Samples | tuple[Samples, Array]
"""A path, samples, or samples and their labels."""

_TABLES = (".csv", ".tsv", ".txt")


class Dataset:
    """`ports` are the model's inputs, with any free size taken from the samples."""

    def __init__(self, contents: Contents, ports: Sequence[Port], preprocessing: Preprocessing, name: str) -> None:
        self.contents, self.name = contents, name
        counts = {key: len(rows) for key, rows in contents.inputs.items()}
        self._length = min(counts.values())
        if len(set(counts.values())) > 1:
            raise InputError(f"The inputs in {name} have different numbers of samples, {counts}. Give each the same.")
        if not self._length:
            raise InputError(f"{name} has no samples. Give at least one.")
        if contents.truth is not None and len(contents.truth) != self._length:
            raise InputError(
                f"{name} has {self._length} samples but {len(contents.truth)} labels. Give one for each sample."
            )
        reframed = preprocessing.resize or preprocessing.crop
        self._framings = {
            port.name: Framing(port, preprocessing)
            for port in ports
            if reframed and not isinstance(contents.inputs[port.name], ImageFiles)
        }
        first = self._read(np.arange(1))
        self.ports = [_sized(port, first[port.name].shape[1:]) for port in ports]
        # A stand-in of the whole shape, so that a message about the shape shows what the user has.
        by_input({key: np.broadcast_to(x, (self._length, *x.shape[1:])) for key, x in first.items()}, self.ports)

    def __len__(self) -> int:
        return self._length

    def samples(self, indices: Array) -> dict[str, Array]:
        """Raw samples by input name, in the model's layout."""
        return by_input(self._read(indices), self.ports)

    def finite_samples(self, indices: Array) -> dict[str, Array]:
        """For work in float, where a NaN would spread unseen."""
        samples = self.samples(indices)
        for name, x in samples.items():
            if not np.isfinite(x).all():
                raise InputError(
                    f"{self.name} holds NaN or infinity, for the input {name!r}. Remove or repair those samples."
                )
        return samples

    def truth(self, indices: Array) -> Array | None:
        """Labels, or the outputs that are wanted."""
        if self.contents.truth is None:
            return None
        truth = self.contents.truth[indices]
        if truth.dtype.kind not in "biuf" or not np.isfinite(truth).all():
            raise InputError(f"The labels of {self.name} are not all finite numbers. Give class indices, from 0.")
        return truth.astype(np.uint8) if truth.dtype.kind == "b" else truth

    def leading(self, limit: int | None) -> Array:
        """The indices of the first `limit` samples or, if the classes come one after another, of some from each."""
        if limit is not None and limit < 1:
            raise InputError(f"The limit is {limit}. Give 1 or more.")
        count = min(limit or len(self), len(self))
        return np.arange(count) * len(self) // count if self.contents.sorted_by_class else np.arange(count)

    def draw(self, seed: int, count: int | None, usual: int, scored: Array | None) -> Array:
        """The indices of `count` samples to calibrate on, or else of the `usual` number.

        If some are also to be `scored`, the others go first, and those give up only a small share.
        """
        order = np.random.default_rng(seed).permutation(size := len(self))
        if scored is not None:
            order = order[np.isin(order, scored).argsort(kind="stable")]
            count = count or min(usual, max(size // 10, min(size // 2, 32), size - len(scored)))
            if not 0 < count < size:
                raise InputError(
                    f"{self.name} has too few samples ({size}) both to calibrate and to score. Give --calib too."
                )
        return np.sort(order[: count or usual])

    def _read(self, indices: Array) -> dict[str, Array]:
        samples = {name: rows[indices] for name, rows in self.contents.inputs.items()}
        return samples | {name: framing.batch(samples[name], self.name) for name, framing in self._framings.items()}


def open_data(
    data: Data,
    ports: Sequence[Port],
    preprocessing: Preprocessing,
    labels: PathLike | Array | None = None,
    *,
    training: bool = False,
) -> Dataset:
    """`ports` have 0 for a free size. Where a file has both, `training` takes the training samples, not the test's."""
    names = [port.name for port in ports]
    if isinstance(data, tuple):
        data, labels = data
    try:
        if isinstance(data, str | os.PathLike):
            name, contents = str(data), _read(Path(data), ports, preprocessing, training)
        else:
            given = (
                {key: np.asarray(x) for key, x in data.items()}
                if isinstance(data, Mapping)
                else {"x": np.asarray(data)}
            )
            name, contents = "The data", arrays.choose_arrays(given, names, training, "The data")
        if labels is not None:
            truth = (
                _read_labels(Path(labels))
                if isinstance(labels, str | os.PathLike)
                else Contents({}, np.atleast_1d(labels))
            )
            contents = replace(contents, truth=truth.truth, classes=truth.classes)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename}: {error.strerror}. Check the path and its permissions."
        ) from error
    return Dataset(contents, ports, preprocessing, name)


def _read(path: Path, ports: Sequence[Port], preprocessing: Preprocessing, training: bool) -> Contents:
    path.stat()
    suffix, port = path.suffix.lower(), ports[0]
    if suffix == ".npz" and not path.is_dir():
        return arrays.read_npz(path, [port.name for port in ports], training)
    if len(ports) > 1:
        raise InputError(
            f"The model has the inputs {[port.name for port in ports]}. Give an .npz file with an array of each name."
        )
    if path.is_dir():
        idx = sorted(
            file for file in path.iterdir() if arrays.IDX_NAME.search(file.name) and "images" in file.name.lower()
        )
        if not idx:
            return read_folder(path, port, preprocessing)
        path = min(idx, key=lambda file: ("train" in file.name.lower()) != training)
    if arrays.IDX_NAME.search(path.name):
        beside = arrays.idx_labels_beside(path)
        return Contents({port.name: arrays.read_idx(path)}, arrays.read_idx(beside) if beside else None)
    if suffix == ".npy":
        return Contents({port.name: arrays.NpyFile(path)})
    if suffix in _TABLES:
        return read_table(path, port)
    raise InputError(
        f"{path} is not a kind of data that bittrue reads. Give .npz, .npy, .csv, an MNIST idx file or a folder of "
        "images."
    )


def _read_labels(path: Path) -> Contents:
    path.stat()
    if path.suffix.lower() in _TABLES:
        return read_table(path, None)
    rows: Rows = arrays.read_idx(path) if arrays.IDX_NAME.search(path.name) else arrays.NpyFile(path)
    return Contents({}, rows)


def _sized(port: Port, given: tuple[int, ...]) -> Port:
    """The port with its free sizes filled in from a sample's shape, as it is or with its channels put in place."""
    if all(port.shape):
        return port
    as_model = [(1, *given), given[-1:] + given[:-1]] if port.channels_first else [(*given, 1), given[1:] + given[:1]]
    for shape in (given, *as_model):
        if len(shape) == len(port.shape) and all(
            wanted in (0, size) for wanted, size in zip(port.shape, shape, strict=True)
        ):
            return replace(port, shape=shape)
    wanted = ", ".join(str(size or "any") for size in port.shape)
    raise InputError(
        f"The input {port.name!r} takes samples of shape ({wanted}), but the data's are {given}. Reshape the data."
    )
