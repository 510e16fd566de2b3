"""Operators that move values without changing them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from bittrue.graphs.formats import Grid
from bittrue.graphs.importer.builder import Builder
from bittrue.graphs.importer.runtime import run_node
from bittrue.graphs.importer.table import Refusal, operator
from bittrue.graphs.importer.values import (
    FLOATS,
    INTEGERS,
    Activation,
    Constant,
    Value,
    activation,
    constant,
    scalar,
    type_name,
)
from bittrue.graphs.ops import MAX_TENSOR_SIZE, Array
from bittrue.graphs.rounding import Rounding

_EXACT = 2**24  # float32, the one type that every operator takes, holds whole numbers up to here


def follow(g: Builder, integers: Array, others: Sequence[Array | None], limit: int = MAX_TENSOR_SIZE) -> list[Array]:
    """Let onnxruntime run the node in hand on whole numbers, to see where each goes."""

    def run(part: Array) -> list[Array]:
        return [y.astype(np.int32) for y in run_node(g.node, [part.astype(np.float32), *others], g.opset, limit)]

    if np.abs(integers).max() <= _EXACT:
        return run(integers)
    return [high * _EXACT + low for high, low in zip(run(integers // _EXACT), run(integers % _EXACT), strict=True)]


def _moved(g: Builder, x: Activation, others: Sequence[Value | None]) -> list[Activation]:
    arrays = [constant(value, f"number {i + 2}") if value else None for i, value in enumerate(others)]
    indices = follow(g, x.index, arrays)
    groups: Sequence[Array | None] = [None] * len(indices) if x.groups is None else follow(g, x.groups, arrays)
    if x.softmax and any(index.size != x.index.size for index in indices):
        g.decoded(x)
    return [replace(x, index=index, groups=group) for index, group in zip(indices, groups, strict=True)]


@operator("DepthToSpace", "Expand", "Flatten", "Gather", "Slice", "SpaceToDepth", "Split", moves=True)
@operator("Squeeze", "Tile", "Transpose", "Unsqueeze", moves=True)
def move(g: Builder, x: Value, *others: Value | None, **attributes: Any) -> list[Activation]:
    """Every attribute. Shapes, axes and indices must be constant."""
    return _moved(g, activation(x, "data"), others)


@operator("Reshape", moves=True)
def reshape(g: Builder, x: Value, shape: Value, *, allowzero: int = 0) -> list[Activation]:
    """The shape may be computed from other shapes, or have the batch size baked in."""
    x, sizes = activation(x, "data"), constant(shape, "shape").copy()
    describes_batch = sizes.min(initial=1) <= 0 or math.prod(sizes.tolist()) == g.batch * x.index.size
    if sizes.size and sizes[0] > 0 and sizes[0] % g.batch == 0 and describes_batch:
        sizes[0] //= g.batch
    return _moved(g, x, [Constant(sizes)])


@operator("Resize", "Upsample")
def resize(g: Builder, x: Value, *others: Value | None, mode: str = "nearest", **attributes: Any) -> list[Activation]:
    """`mode` nearest, with any coordinate transformation but tf_crop_and_resize."""
    x = activation(x, "X")
    if mode != "nearest":
        raise Refusal(f"mode is {mode}, and only nearest is supported", "mode")
    if attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Refusal("tf_crop_and_resize is not supported", "coordinate_transformation_mode")
    if len(others) == 3 and others[2] and (sizes := constant(others[2], "sizes").copy()).size == len(x.shape):
        sizes[0] = 1 if sizes[0] == g.batch else sizes[0]
        others = (*others[:2], Constant(sizes))
    return _moved(g, x, others)


@operator("Pad")
def pad(g: Builder, x: Value, *others: Value | None, value: float = 0.0, **attributes: Any) -> Activation:
    """Every mode, with constant pads and value. Zeros ahead of a convolution become its own padding."""
    if len(others) > 1:
        value, others = scalar(others[1], "constant_value", 0.0), (others[0], None, *others[2:])
    for attribute in g.node.attribute:
        if attribute.name == "value":
            attribute.f = 0
    [padded] = _moved(g, x := activation(x, "data"), others)
    if not value:
        return padded
    [inside] = _moved(g, replace(x, index=np.ones_like(x.index)), others)  # the zeros of an earlier Pad stay zeros
    return g.scaled(padded, offset=value * (inside.index == 0))


@operator("Concat")
def concat(g: Builder, *parts: Value, axis: int) -> Activation:
    """Constants may be among the parts."""
    tensors: list[str] = []
    indices, offsets, count = [], [], 0
    for part in parts:
        if isinstance(part, Activation):
            indices.append(np.where(part.index > 0, part.index + count, 0))
            tensors += part.tensors
            count += sum(math.prod(g.shapes[name]) for name in part.tensors)
            if count > 16 * MAX_TENSOR_SIZE or sum(index.size for index in indices) > MAX_TENSOR_SIZE:
                raise Refusal(f"its output is past the limit of {MAX_TENSOR_SIZE:,} values")
        else:
            indices.append(np.zeros(part.shape, np.int32))
        offsets.append(part.value if isinstance(part, Constant) else np.broadcast_to(np.float32(0), part.shape))
    joined = Activation(tuple(tensors), np.concatenate(indices, axis), parts[0].dtype)
    has_constants = any(isinstance(part, Constant) for part in parts)
    return g.scaled(joined, offset=np.concatenate(offsets, axis)) if has_constants else joined


@operator("Identity", moves=True, folds=False)
def identity(g: Builder, x: Value) -> Value:
    """No effect."""
    return x


@operator("Dropout", moves=True, folds=False)
def dropout(
    g: Builder, x: Value, chance: Value | None = None, training: Value | None = None, *, ratio: float = 0, seed: int = 0
) -> Value:
    """Inference only, so no effect. The mask must be unused."""
    if scalar(training, "training_mode", 0) and scalar(chance, "ratio", 0.5):
        raise Refusal("it is in training mode; export the model for inference", "training_mode")
    return x


@operator("Cast", moves=True)
def cast(g: Builder, x: Activation, *, to: int, saturate: int = 1, round_mode: str = "up") -> Activation:
    """To a float type it has no effect, since the formats decide the precision. To an integer it rounds toward zero."""
    if to == x.dtype or (to in FLOATS and not x.coding) or (to in FLOATS and x.softmax):
        return replace(x, dtype=to)
    if to in FLOATS:
        return replace(g.decoded(x), dtype=to)
    if to not in INTEGERS or INTEGERS[to].bits < 8:
        raise Refusal(f"a Cast to {type_name(to)} is not supported", "to")
    codes, before = INTEGERS[to], INTEGERS.get(x.dtype)
    if before and not codes.low <= before.low <= before.high <= codes.high:
        raise Refusal(f"a Cast from {type_name(x.dtype)} to {type_name(to)} can wrap", "to")
    x = g.decoded(x)
    return replace(x if before else g.scaled(x, grid=Grid(1.0, codes.low, codes.high, Rounding.ZERO)), dtype=to)


@operator("CastLike", moves=True, folds=False)
def cast_like(g: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    """As Cast."""
    if isinstance(x, Activation):
        return cast(g, x, to=like.dtype)
    if like.dtype not in (*FLOATS, TensorProto.INT32, TensorProto.INT64):
        raise Refusal(f"a constant cast to {type_name(like.dtype)} is not supported")
    return replace(
        x, value=x.value.astype(np.float32 if like.dtype in FLOATS else type_name(like.dtype)), dtype=like.dtype
    )


@operator("Shape", moves=True, folds=False)
def shape(g: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Constant:
    """Known at import. Any other standard operator whose inputs are all constant is evaluated then too."""
    return Constant(np.array(x.shape[start:end], np.int64), TensorProto.INT64)
