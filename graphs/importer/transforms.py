"""Recognising a product with a constant matrix as a transform along the rows or columns of a map.

Frequencies are stored in the transform's own order. The model's order is then only an index, and its normalisation a
gain, which graphs/spectra.py folds away.
"""

from dataclasses import replace

import numpy as np

from bittrue.graphs import transforms
from bittrue.graphs.importer.builder import Builder, numbered
from bittrue.graphs.importer.values import Activation
from bittrue.graphs.ops import Array, Sum, Transform

_TOLERANCE = 2e-5  # of a row's largest entry: matrices are often worked out in float32


def as_transform(g: Builder, x: Activation, matrix: Array) -> Activation | None:
    """`x @ matrix.T`, if that is a known transform along an axis of one tensor. Zeros in `x` may be its padding."""
    rows = x.index.reshape(-1, x.shape[-1])
    if len(x.tensors) > 1 or len(rows) == 1 or not rows.any() or max(matrix.shape) > transforms.MAX_SIZE:
        return None
    is_live, shape = rows.any(axis=1), g.shapes[x.tensors[0]]
    for axis in (0, 1):
        length, stride = shape[axis], shape[2] * (1 if axis else shape[1])
        lines = rows[is_live, :length] - 1
        if length != lines.shape[1] or lines.min() < 0 or rows[:, length:].any():
            continue
        places = lines[0] // stride % length
        origins = lines - places * stride
        if (origins != origins[:, :1]).any() or (origins // stride % length).any() or len(set(places)) < length:
            continue
        # Hadamard's matrix is its own inverse, so only what came before tells the two apart.
        attempts = (_inverse, _forward) if axis in g.frequency_axes[x.tensors[0]] else (_forward, _inverse)
        for attempt in attempts:
            if found := attempt(g, x.tensors[0], axis, matrix.astype(np.float64), places):
                tensor, order = found
                starts = np.unravel_index(origins[:, 0], shape)
                index = np.zeros((len(rows), len(matrix)), np.int32)
                index[is_live] = np.moveaxis(numbered(g.shapes[tensor]), axis, -1)[starts[1 - axis], starts[2]][
                    :, order
                ]
                return replace(x, tensors=(tensor,), index=index.reshape(*x.shape[:-1], -1))
    return None


def _forward(g: Builder, tensor: str, axis: int, matrix: Array, places: Array) -> tuple[str, Array] | None:
    """The new tensor, and where each of the model's outputs is along its axis."""
    size, width = matrix.shape
    if width > size or (places != np.arange(len(places))).any():
        return None
    for kind in (kind for kind in transforms.KINDS if transforms.has_size(kind, size)):
        known = transforms.matrix(kind, size, False)[:, :width]
        order = np.abs(matrix @ (known / np.linalg.norm(known, axis=1, keepdims=True).clip(min=1e-30)).T).argmax(axis=1)
        if len(set(order)) == size and (gains := _multiples(matrix, known[order])) is not None:
            op = Transform(kind, axis, False, known[:, : len(places)])
            return g.add(op, [tensor], _along(axis, gains[order.argsort()])), order
    return None


def _inverse(g: Builder, tensor: str, axis: int, matrix: Array, places: Array) -> tuple[str, Array] | None:
    length, size = matrix.shape
    if not 1 < length <= size or len(places) != size:  # any one row at all is a multiple of the first
        return None
    for kind in (kind for kind in transforms.KINDS if transforms.has_size(kind, size)):
        known = transforms.matrix(kind, size, True)[:length]
        if (gains := _multiples(matrix.T, known.T[places])) is not None:
            gain = _along(axis, gains[places.argsort()])
            if gain.size > 1:
                tensor, gain = g.add(Sum(np.ones((1, 1))), [tensor], gain, suffix=":scale"), np.ones(1)
            return g.add(Transform(kind, axis, True, known), [tensor], gain), np.arange(length)
    return None


def _multiples(rows: Array, known: Array) -> Array | None:
    """What each known row must be multiplied by, if that is all the difference."""
    gains = (rows * known).sum(axis=1) / np.square(known, dtype=np.float64).sum(axis=1).clip(min=1e-30)
    errors = np.abs(rows - gains[:, None] * known).max(axis=1)
    return gains if gains.all() and (errors <= _TOLERANCE * np.abs(rows).max(axis=1)).all() else None


def _along(axis: int, gains: Array) -> Array:
    is_uniform = np.allclose(gains, gains[0], rtol=_TOLERANCE, atol=0)
    return np.expand_dims(gains.mean(keepdims=True) if is_uniform else gains, (1 - axis, 2))
