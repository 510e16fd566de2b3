"""Matching arrays of samples to a model's inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Array
from bittrue.graphs.ports import Port

Samples = Array | Mapping[str, Array]
"""Raw samples along the first axis: one array, or one for each input by name."""


def count_samples(samples: Mapping[str, Array]) -> int:
    return len(next(iter(samples.values())))


def slices(count: int, size: int) -> list[slice]:
    """So many samples, `size` at a time."""
    return [slice(start, start + size) for start in range(0, count, size)]


def batches(samples: Mapping[str, Array], size: int) -> Iterator[dict[str, Array]]:
    for part in slices(count_samples(samples), size):
        yield {name: x[part] for name, x in samples.items()}


def by_input(samples: Samples, ports: Sequence[Port]) -> dict[str, Array]:
    """One array for each input, of equal length and in the model's own layout. No values are copied."""
    names = [port.name for port in ports]
    if not isinstance(samples, Mapping):
        if len(ports) > 1:
            raise InputError(f"The model has the inputs {names}. Give an array for each, under its name.")
        samples = {names[0]: samples}
    if missing := [name for name in names if name not in samples]:
        raise InputError(f"There are no samples for the input {missing[0]!r}, only for {list(samples)}. Add them.")
    arrays = {port.name: fit_layout(np.asarray(samples[port.name]), port) for port in ports}
    if len(set(map(len, arrays.values()))) > 1:
        counts = {name: len(array) for name, array in arrays.items()}
        raise InputError(f"The inputs have different numbers of samples, {counts}. Give each the same number.")
    return arrays


def fit_layout(samples: Array, port: Port) -> Array:
    """View a batch in the model's layout, if its shape leaves no doubt about how."""
    if samples.dtype.kind not in "biuf":
        raise InputError(f"The samples for {port.name!r} are of type {samples.dtype}. Give real numbers or integers.")
    if samples.dtype.kind == "b":
        samples = samples.view(np.uint8)
    given, wanted = samples.shape[1:], port.shape
    if samples.ndim and given == wanted:
        return samples
    if samples.ndim and _without_ones(given) == _without_ones(wanted):
        return samples.reshape(len(samples), *wanted)
    if len(given) == len(wanted) > (1 if port.channels_first else 2):
        moved = np.moveaxis(samples, -1, 1) if port.channels_first else np.moveaxis(samples, 1, -1)
        if moved.shape[1:] == wanted:
            return moved
    # Rows of a table for a one-channel image, or such images for a model that starts with a dense layer.
    # Two axes alone could be channels and time in either order, so the image must show its channel axis.
    flat, image = sorted([given, wanted], key=lambda shape: len(_without_ones(shape)))
    is_grey = len(_without_ones(image)) == 2 and ((len(image) == 3 and 1 in image[::2]) or image[0] == image[1])
    if is_grey and _without_ones(flat) == (math.prod(image),):
        return samples.reshape(len(samples), *wanted)
    single = " This looks like one sample: add a first axis." if samples.shape == wanted else ""
    raise InputError(
        f"The input {port.name!r} takes samples of shape {wanted}, but the data is {samples.shape}, with the samples "
        f"along the first axis.{single or ' Reshape the data, or for images use --resize and --crop.'}"
    )


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def frame_numbers(frames: int | Array, count: int) -> Array:
    """Each sample's place in the stream, on which stochastic rounding depends: given, or counted from the first's."""
    numbers = np.arange(count) + frames if np.ndim(frames) == 0 else np.asarray(frames)
    if numbers.shape != (count,) or numbers.dtype.kind not in "iu":
        raise InputError(
            f"There are {count} samples, but the frame numbers are {numbers.shape} of {numbers.dtype}. Give one each."
        )
    return np.ascontiguousarray(numbers, np.int64)


def fingerprints(samples: Mapping[str, Array]) -> Array:
    """A 64-bit hash of each sample's values, whatever their type, to recognise those that calibration saw."""
    rows = np.concatenate([x.reshape(len(x), -1) for x in samples.values()], axis=1, dtype=np.float32, casting="unsafe")
    factors = np.random.PCG64(0).random_raw(rows.shape[1]) | np.uint64(1)  # the raw stream is stable across versions
    return np.asarray(np.einsum("nv,v->n", rows.view(np.uint32), factors, dtype=np.uint64).view(np.int64))
