"""Running a Graph in floating point, to calibrate it and to see each tensor as it was meant to be."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bittrue.graphs.graph import FloatOp, Function, Graph, Node
from bittrue.graphs.ops import Array, Conv, Move, Pool, Product, Shrink, Sum, Transform, Window
from bittrue.graphs.samples import batches

_BATCH_VALUES = 2**19


def batch_size(graph: Graph) -> int:
    """How many samples to evaluate at once: so that the largest tensor stays in cache, unless weights are huge."""
    weights = max((node.op.weights.size for node in graph.nodes if isinstance(node.op, Conv)), default=0)
    return max(1, max(_BATCH_VALUES, weights // 16) // max(map(math.prod, graph.shapes.values())))


def trace(graph: Graph, inputs: Mapping[str, Array], dtype: type = np.float32) -> Iterator[tuple[str, Array]]:
    """Each tensor's name and values in turn, from raw samples by input name. Only what is still needed is kept."""
    live: dict[str, Array] = {port.tensor: port.store(inputs[port.name]).astype(dtype) for port in graph.inputs}
    yield from list(live.items())
    for node in graph.nodes:
        live[node.name] = evaluate(node, [live[name] for name in node.inputs])
        yield node.name, live[node.name]
        for name in graph.last_reads[node.name]:
            del live[name]


def collect(graph: Graph, inputs: Mapping[str, Array], tensors: Collection[str]) -> dict[str, Array]:
    """The named tensors, for any number of samples."""
    parts: dict[str, list[Array]] = {name: [] for name in tensors}
    for part in batches(inputs, batch_size(graph)):
        for name, values in trace(graph, part):
            parts.get(name, []).append(values)
    return {name: np.concatenate(values) for name, values in parts.items()}


def run(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The model's outputs by name, in its own layout."""
    kept = collect(graph, inputs, graph.output_tensors)
    return {port.name: port.finish(kept[port.tensor]) for port in graph.outputs}


def evaluate(node: Node, inputs: Sequence[Array]) -> Array:
    with np.errstate(all="ignore"):  # callers look for NaN and infinity in the result, and can name the node
        return finish(node, apply(node.op, inputs))


def finish(node: Node, values: Array, error: Array | None = None) -> Array:
    """What follows the primitive, with an `error` added before the clip."""
    with np.errstate(all="ignore"):
        if node.is_scaled:
            values = values * node.gain.astype(values.dtype) + node.offset.astype(values.dtype)
        values = values if error is None else values + error
        if node.is_clipped:
            values = values.clip(node.low, node.high)
        return (node.grid.steps(values) * node.grid.scale).astype(values.dtype) if node.grid else values


def apply(op: FloatOp, inputs: Sequence[Array]) -> Array:
    """A primitive alone, on batches of (samples, height, width, channels)."""
    x = inputs[0]
    result: Array
    match op:
        case Conv(weights, window, groups) if groups == x.shape[3] == len(weights) > 1:
            result = np.einsum("nhwijc,ijc->nhwc", windows(x, window), weights[..., 0].transpose(1, 2, 0).copy())
        case Conv(weights, window, groups):
            sums = by_group(windows(x, window), op) @ weights.reshape(groups, len(weights) // groups, -1).transpose(
                0, 2, 1
            )
            result = sums.transpose(1, 0, 2).reshape(len(x), *op.output_shape([x.shape[1:]]))
        case Pool(kind, window):
            cells, combine = (
                windows(x, window, -np.inf if kind == "max" else 0),
                np.maximum if kind == "max" else np.add,
            )
            if math.prod(window.kernel) > math.prod(cells.shape[1:3]):
                return np.asarray(combine.reduce(cells, axis=(3, 4)))
            # Tap by tap, since NumPy reduces short strided axes slowly.
            result = functools.reduce(combine, (cells[:, :, :, i, j] for i, j in np.ndindex(window.kernel)))
        case Sum(gains):
            result = sum(
                (term * gain for term, gain in zip(inputs, gains.astype(x.dtype), strict=True)), x.dtype.type(0)
            )
        case Product():
            result = x * inputs[1]
        case Function(_, function):
            result = function(x).astype(x.dtype)
        case Transform(axis=axis, matrix=matrix):
            lines = x if axis else x.reshape(len(x), x.shape[1], -1)
            result = (matrix.astype(x.dtype) @ lines).reshape(len(x), *op.output_shape([x.shape[1:]]))
        case Shrink():
            gains, thresholds = (constant[..., None].astype(x.dtype) for constant in (op.gains, op.thresholds))
            terms = (gain * shrink(z, t) for z, gain, t in zip(inputs, gains, thresholds, strict=True))
            result = functools.reduce(np.add, terms)
        case Move():
            flat = [np.zeros((len(x), 1), x.dtype), *(source.reshape(len(x), -1) for source in inputs)]
            result = np.concatenate(flat, axis=1).take(op.index([part.shape[1] for part in flat[1:]]), axis=1)
    return result


def shrink(x: Array, thresholds: Array) -> Array:
    return np.asarray(x - np.clip(x, -thresholds, thresholds))


def windows(x: Array, window: Window, padding: float = 0) -> Array:
    """A view of (samples, height, width, kernel rows, kernel columns, channels)."""
    top, left, bottom, right = window.pads
    if any(window.pads):
        x = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=padding)
    view = sliding_window_view(x, (window.span(0), window.span(1)), axis=(1, 2))
    (down, across), (rows, columns) = window.stride, window.dilation
    return np.moveaxis(view[:, ::down, ::across, :, ::rows, ::columns], 3, -1)


def by_group(cells: Array, conv: Conv) -> Array:
    """Windows as what each group's weights multiply: (groups, windows, weights of one output)."""
    grouped = np.moveaxis(cells.reshape(*cells.shape[:-1], conv.groups, -1), -2, 0)
    return grouped.reshape(conv.groups, -1, conv.weights[0].size)
