"""Sliding windows, pooling and reductions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from bittrue.graphs.importer.builder import Builder, numbered
from bittrue.graphs.importer.table import Refusal, operator
from bittrue.graphs.importer.values import Activation, Value, constant
from bittrue.graphs.ops import Array, Pool, Window


def as_image(x: Activation) -> Array:
    """The index of an (N, C, H, W) or (N, C, W) value, as (height, width, channels)."""
    if len(x.shape) not in (3, 4):
        raise Refusal(f"it is {len(x.shape) - 2}-D, and only 1-D and 2-D are supported", "kernel_shape")
    if x.shape[0] != 1:
        raise Refusal(f"one sample gives it a batch of {x.shape[0]}")
    return x.index.reshape(x.shape[1], -1, x.shape[-1]).transpose(1, 2, 0)


def from_image(like: Activation, tensor: str, index: Array) -> Activation:
    """The inverse of `as_image`."""
    channels_first = index.transpose(2, 0, 1)[None]
    return Activation((tensor,), channels_first[:, :, 0] if len(like.shape) == 3 else channels_first, like.dtype)


def pair(values: Sequence[int] | None, default: int) -> tuple[int, int]:
    """An attribute for (height, width), where 1-D data has a height of one."""
    *_, first, second = default, default, *(values or ())
    return first, second


def sliding(
    x: Activation,
    kernel: Sequence[int],
    auto_pad: str,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
) -> Window:
    rank = len(x.shape) - 2
    for name, values, count in (
        ("kernel_shape", kernel, 1),
        ("dilations", dilations, 1),
        ("strides", strides, 1),
        ("pads", pads, 2),
    ):
        if values and len(values) != count * rank:
            raise Refusal(f"{name} is {list(values)}, but the input is {rank}-D", name)
    window = Window(pair(kernel, 1), pair(strides, 1), pair(dilations, 1))
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        sizes = as_image(x).shape
        total = np.array(
            [max((sizes[a] - 1) // window.stride[a] * window.stride[a] + window.span(a) - sizes[a], 0) for a in (0, 1)]
        )
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return replace(window, pads=(*before.tolist(), *(total - before).tolist()))
    if auto_pad not in ("NOTSET", "VALID", ""):
        raise Refusal(f"auto_pad is {auto_pad}", "auto_pad")
    if auto_pad == "VALID" or not pads:
        return window
    return replace(window, pads=(*pair(pads[:rank], 0), *pair(pads[rank:], 0)))


@operator("AveragePool", "MaxPool")
def pool(
    g: Builder,
    x: Activation,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> Activation:
    """1-D and 2-D, with every attribute. MaxPool's indices must be unused."""
    index = as_image(x)
    window = asked = sliding(x, kernel_shape, auto_pad, dilations, pads, strides)
    if ceil_mode:
        ends = []
        for axis in (0, 1):
            stride, data_end = asked.stride[axis], asked.pads[axis] + index.shape[axis]
            last = -(-(data_end + asked.pads[axis + 2] - asked.span(axis)) // stride) * stride
            last -= stride if last >= data_end else 0  # no window starts in the padding after the data
            ends.append(max(last + asked.span(axis) - data_end, 0))
        window = replace(asked, pads=(*asked.pads[:2], ends[0], ends[1]))
    tensor = g.stored(x, index)
    if g.node.op_type == "MaxPool":
        result = g.add(Pool("max", window), [tensor])
    else:
        counted = asked.pads if count_include_pad else (0, 0, 0, 0)
        cells = [window.cells(index.shape, axis) for axis in (0, 1)]
        counts = [
            ((cells[a] >= -counted[a]) & (cells[a] < index.shape[a] + counted[a + 2])).sum(axis=1) for a in (0, 1)
        ]
        if not all(count.all() for count in counts):
            raise Refusal("a window lies wholly in the padding", "pads")
        result = g.add(Pool("sum", window), [tensor], gain=1 / np.outer(*counts)[..., None])
    return from_image(x, result, numbered(g.shapes[result]))


def _reduce(g: Builder, x: Activation, axes: Sequence[int], kind: Literal["max", "sum"], mean: bool) -> Activation:
    """Reduce `axes`, and keep them with a size of one."""
    reduced = sorted(np.lib.array_utils.normalize_axis_tuple(tuple(axes), len(x.shape)))
    kept_shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    terms = np.sort(np.moveaxis(x.index, reduced, range(len(reduced))).reshape(-1, math.prod(kept_shape)), axis=0)
    count, results = terms.shape
    if count == 1:
        return x
    if kind == "sum" and len(x.tensors) == count and all(math.prod(g.shapes[name]) == results for name in x.tensors):
        indices = (terms - np.arange(count)[:, None] * results).reshape(count, *kept_shape)
        if indices.min() > 0 and indices.max() <= results:  # whole tensors, stacked only to be added
            parts = [replace(x, tensors=(name,), index=index) for name, index in zip(x.tensors, indices, strict=True)]
            return g.sum(parts, [1 / count if mean else 1] * count)
    order = np.argsort(terms[0], kind="stable")
    height, width, channels = g.shapes[x.tensors[0]]
    if (height * width, channels) == terms.shape:
        shape, kernel = (height, width, channels), (height, width)
    else:
        channels = math.gcd(channels, results)
        shape, kernel = (count, results // channels, channels), (count, 1)
    tensor = g.add(Pool(kind, Window(kernel)), [g.stored(x, terms[:, order].reshape(shape))], 1 / count if mean else 1)
    return Activation((tensor,), numbered([results])[np.argsort(order)].reshape(kept_shape), x.dtype)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(g: Builder, x: Activation) -> Activation:
    """Any number of axes."""
    mean = g.node.op_type == "GlobalAveragePool"
    return _reduce(g, x, range(2, len(x.shape)), "sum" if mean else "max", mean)


@operator("ReduceMax", "ReduceMean", "ReduceSum")
def reduce(
    g: Builder,
    x: Activation,
    axes_input: Value | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Activation:
    """Over any constant axes within a sample."""
    axes = constant(axes_input, "axes").ravel().tolist() if axes_input else axes
    if not axes and not noop_with_empty_axes:
        axes = range(len(x.shape))
    if g.node.op_type != "ReduceMax":
        g.check_arithmetic(x, exact=g.node.op_type == "ReduceSum")
    result = _reduce(g, x, axes, "max" if g.node.op_type == "ReduceMax" else "sum", g.node.op_type == "ReduceMean")
    return result if keepdims else replace(result, index=result.index.squeeze(tuple(axes)))


@operator("LRN")
def lrn(
    g: Builder, x: Activation, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Activation:
    """A square, a window sum across channels, a function and a product."""
    squares = g.product(x, x)
    rows = np.moveaxis(squares.index, 1, -1)
    window = Window((1, size), pads=(0, (size - 1) // 2, 0, size // 2))
    sums = g.add(Pool("sum", window), [g.stored(squares, rows.reshape(-1, x.shape[1], 1))])
    near = Activation((sums,), np.moveaxis(numbered(rows.shape), -1, 1))
    return g.product(x, g.function(near, partial(_damping, alpha / size, beta, bias)))


def _damping(alpha: float, beta: float, bias: float, squares: Array) -> Array:
    return (bias + alpha * squares) ** -beta
