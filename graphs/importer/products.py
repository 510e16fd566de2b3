"""Convolutions and matrix products, which all become the Conv primitive."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.graphs.formats import Fixed
from bittrue.graphs.importer.builder import Builder, check_size, numbered
from bittrue.graphs.importer.table import Refusal, operator
from bittrue.graphs.importer.transforms import as_transform
from bittrue.graphs.importer.values import Activation, Constant, Value, activation, constant
from bittrue.graphs.importer.windows import as_image, from_image, pair, sliding
from bittrue.graphs.ops import FIXED_FILTER, Array, Conv, Window, can_be_fixed
from bittrue.graphs.whole import lowest_bit


def _multiply(
    g: Builder,
    tensor: str,
    weights: Value,
    arrange: Callable[[Array], Array],
    window: Window,
    groups: int = 1,
    bias: Any = 0.0,
) -> str:
    """Add a Conv whose weights are `arrange(weights)`. Weights that the model quantised stay its codes."""
    values = np.ascontiguousarray(arrange(constant(weights, "weights")), np.float32)
    if g.node.doc_string == FIXED_FILTER:
        scales = np.ldexp(1.0, lowest_bit(values).min(axis=(1, 2, 3)) * values.any(axis=(1, 2, 3)))
        if can_be_fixed(codes := values / scales[:, None, None, None], groups):
            format = Fixed.holding(min(int(codes.min()), -1), max(int(codes.max()), 0))
            return g.add(
                Conv(codes.astype(np.float32), window, groups, True), [tensor], scales, bias, weight_format=format
            )
    if not isinstance(weights, Constant) or weights.codes is None:
        return g.add(Conv(values, window, groups), [tensor], offset=bias)
    codes = np.ascontiguousarray(
        arrange(weights.codes), np.float32 if np.abs(weights.codes).max() <= 2**24 else np.float64
    )
    rows, largest = np.arange(len(codes)), np.abs(codes).reshape(len(codes), -1).argmax(axis=1)
    code, value = (array.reshape(len(codes), -1)[rows, largest].astype(np.float64) for array in (codes, values))
    scales = np.divide(value, code, out=np.zeros(len(codes)), where=code != 0)
    if not np.allclose(codes * scales[:, None, None, None], values, rtol=1e-3, atol=0):
        raise Refusal("its weights are quantised with several scales for one output", "weights")
    return g.add(Conv(codes, window, groups), [tensor], scales, bias, weight_format=weights.format)


def _as_2d(weights: Array) -> Array:
    return weights[:, :, None] if weights.ndim == 3 else weights


def _kernel(weights: Value, kernel_shape: Sequence[int] | None) -> tuple[int, ...]:
    kernel = constant(weights, "weights").shape[2:]
    if kernel_shape and tuple(kernel_shape) != kernel:
        raise Refusal(f"kernel_shape is {kernel_shape}, but the weights have {kernel}", "kernel_shape")
    return kernel


@operator("Conv")
def conv(
    g: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Activation:
    """1-D and 2-D, with every attribute. Weights and bias must be constant."""
    x = activation(x, "X")
    index = as_image(x)
    window = sliding(x, _kernel(weights, kernel_shape), auto_pad, dilations, pads, strides)
    bias_values = constant(bias, "B", 0.0)
    if window == Window() and g.frequency_axes[x.tensors[0]] and g.is_whole(x):
        pixels, channels = np.divmod(index - 1, g.shapes[x.tensors[0]][2])
        if (channels == np.arange(index.shape[2])).all() and (pixels == pixels[..., :1]).all():
            # A mix treats all frequencies alike, so they can stay in the order in which they are stored.
            result = _multiply(
                g, x.tensors[0], weights, lambda w: _as_2d(w).transpose(0, 2, 3, 1), window, group, bias_values
            )
            return from_image(x, result, numbered(g.shapes[result]).reshape(pixels[..., 0].size, -1)[pixels[..., 0]])
    rows, columns = (np.flatnonzero(index.any(axis=axes)) for axes in ((1, 2), (0, 2)))
    if rows.size:  # borders of zeros are padding, and need not be stored
        zeros = (rows[0], columns[0], index.shape[0] - 1 - rows[-1], index.shape[1] - 1 - columns[-1])
        window = replace(window, pads=tuple(np.add(window.pads, zeros).tolist()))
        index = index[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    # Channels that are merely in another order, as after --bgr, are put right in the weights.
    order = np.argsort(index[0, 0], kind="stable") if group == 1 and weights.shape[1] == index.shape[2] else slice(None)
    tensor = g.stored(x, index[..., order])
    result = _multiply(
        g, tensor, weights, lambda w: _as_2d(w)[:, order].transpose(0, 2, 3, 1), window, group, bias_values
    )
    return from_image(x, result, numbered(g.shapes[result]))


@operator("ConvTranspose")
def conv_transpose(
    g: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Activation:
    """1-D and 2-D, with every attribute. It becomes a convolution for each phase of the stride, then interleaved."""
    x = activation(x, "X")
    index = as_image(x)
    asked = sliding(x, _kernel(weights, kernel_shape), "NOTSET", dilations, pads, strides)
    stride, span, size = np.array(asked.stride), np.array([asked.span(0), asked.span(1)]), np.array(index.shape[:2])
    full = (size - 1) * stride + span + pair(output_padding, 0)
    start, length = np.array(asked.pads[:2]), full - asked.pads[:2] - asked.pads[2:]
    if output_shape or auto_pad.startswith("SAME"):
        length = np.array(pair(output_shape[2 - len(x.shape) :], 1)) if output_shape else size * stride
        cut = (full - length).clip(min=0)
        start = cut // 2 if auto_pad == "SAME_UPPER" else cut - cut // 2
    # Output `stride * q + r` sums the inputs `q - j` times the weights `stride * j + r`.
    taps, outputs = -(-span // stride), weights.shape[1] * group
    check_size([*length.tolist(), outputs])
    check_size([*(taps * stride).tolist(), weights.shape[1]])
    before = (taps - 1 - start // stride).clip(min=0)
    after = ((start + length - 1) // stride - (size - 1)).clip(min=0)

    def arrange(w: Array) -> Array:
        spread = np.zeros((*w.shape[:2], *(taps * stride)), w.dtype)
        spread[..., : span[0] : asked.dilation[0], : span[1] : asked.dilation[1]] = _as_2d(w)
        phases = spread.reshape(group, -1, w.shape[1], taps[0], stride[0], taps[1], stride[1])[:, :, :, ::-1, :, ::-1]
        return phases.transpose(0, 4, 6, 2, 3, 5, 1).reshape(outputs * stride.prod(), *taps, -1)

    biases = np.broadcast_to(constant(bias, "B", 0.0), outputs).reshape(group, 1, -1).repeat(stride.prod(), axis=1)
    window = Window(tuple(taps.tolist()), pads=(*before.tolist(), *after.tolist()))
    result = _multiply(g, g.stored(x, index), weights, arrange, window, group, biases.ravel())
    height, width, _ = g.shapes[result]
    woven = numbered((height, width, group, *stride, outputs // group)).transpose(0, 3, 1, 4, 2, 5)
    top, left = start - (taps - 1 - before) * stride
    image = woven.reshape(height * stride[0], width * stride[1], outputs)
    return from_image(x, result, image[top : top + length[0], left : left + length[1]])


def _transposed(value: Value) -> Value:
    if len(value.shape) < 2:
        return value
    if isinstance(value, Activation):
        return replace(value, index=value.index.mT)
    return replace(value, value=value.value.mT, codes=None if value.codes is None else value.codes.mT)


@operator("MatMul")
def matmul(g: Builder, a: Value, b: Value) -> Activation:
    """Either factor may be the constant one: a vector, or one matrix. A DCT, Hadamard or wavelet matrix along a
    map's rows or columns becomes a [transform](transforms.md)."""
    if isinstance(a, Constant):
        product = matmul(g, _transposed(activation(b, "B")), _transposed(a))
        return activation(_transposed(product), "Y") if min(len(a.shape), len(b.shape)) > 1 else product
    if isinstance(b, Activation):
        raise Refusal("both factors depend on the data; one must be a constant")
    if math.prod(b.shape[:-2]) != 1:
        raise Refusal("its constant factor is a stack of matrices")
    depth, outputs = b.shape[-2:] if len(b.shape) > 1 else (b.shape[0], 1)
    if a.shape[-1] != depth:
        raise Refusal(f"one sample's {a.shape} cannot be multiplied by {b.shape}")
    leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape_out = (*leading, *a.shape[-2:-1], *([outputs] if len(b.shape) > 1 else []))
    if (
        b.codes is None
        and len(b.shape) > 1
        and (transformed := as_transform(g, a, constant(b, "B").reshape(depth, outputs).T))
    ):
        return replace(transformed, index=transformed.index.reshape(shape_out))
    rows = a.index.reshape(-1, depth)
    if len(rows) == 1:  # a dense layer: take the input as it is stored, and reorder the weights instead
        a = g.whole(a)
        rows = a.index.reshape(1, depth)
    row_order, column_order = np.argsort(rows[:, 0], kind="stable"), np.argsort(rows[0], kind="stable")
    shape = g.shapes[a.tensors[0]]
    if len(rows) > 1 and (shape[0] * shape[1], shape[2]) != rows.shape:
        shape = (1, len(rows), depth)
    kernel = shape[:2] if len(rows) == 1 else (1, 1)
    tensor = g.stored(a, rows[row_order][:, column_order].reshape(shape))
    result = _multiply(
        g,
        tensor,
        b,
        lambda w: w.reshape(depth, outputs).T[:, column_order].reshape(outputs, *kernel, -1),
        Window(kernel),
    )
    return Activation((result,), numbered((len(rows), outputs))[np.argsort(row_order)].reshape(shape_out), a.dtype)


@operator("Gemm")
def gemm(
    g: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Activation:
    """Every attribute. A or B must be constant."""
    if isinstance(a, Constant) and isinstance(b, Constant):
        raise Refusal("both A and B are constant")
    product = matmul(g, _transposed(a) if transA else a, _transposed(b) if transB else b)
    if isinstance(c, Activation):
        return g.sum([product, c], [alpha, beta])
    return g.scaled(product, alpha, beta * constant(c, "C", 0.0))
