"""The Builder: what operators use to add nodes to the Graph without thinking about layouts."""

import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from bittrue.graphs.formats import Grid
from bittrue.graphs.graph import FloatOp, Function, Node
from bittrue.graphs.importer.table import Refusal
from bittrue.graphs.importer.values import FLOATS, INTEGERS, Activation
from bittrue.graphs.ops import (
    MAX_TENSOR_SIZE,
    Array,
    Move,
    Product,
    Shape,
    Sum,
    Transform,
    Window,
    compact,
    constants_of,
)
from bittrue.graphs.ports import Port


def check_size(shape: Sequence[int]) -> None:
    if not 0 < math.prod(shape) <= MAX_TENSOR_SIZE:
        raise Refusal(f"a tensor of shape {tuple(shape)} is empty, or past the limit of {MAX_TENSOR_SIZE:,} values")


def numbered(shape: Sequence[int]) -> Array:
    """The index of a tensor in its own storage order."""
    check_size(shape)
    return np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)


class Builder:
    """`node`, `name` and `opset` describe the ONNX node in hand. `batch` is the size baked into the model, or 1."""

    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.node = onnx.NodeProto()
        self.name = ""
        self.opset = 0
        self.nodes: list[Node] = []
        self.shapes: dict[str, Shape] = {}
        self.frequency_axes: defaultdict[str, set[int]] = defaultdict(set)
        """The axes along which each tensor has been transformed, and not yet back."""
        self._transformed: set[str] = set()
        self._moves: dict[tuple[object, ...], str] = {}
        self._suffixes: dict[str, Iterator[int]] = {}

    def declare(self, name: str, shape: Shape) -> str:
        """Reserve a name for a tensor: the one given, numbered if it is taken."""
        check_size(shape)
        unique = name
        while unique in self.shapes:
            unique = f"{name}#{next(self._suffixes.setdefault(name, itertools.count(2)))}"
        self.shapes[unique] = shape
        return unique

    def add(
        self, op: FloatOp, inputs: Sequence[str], gain: Any = 1.0, offset: Any = 0.0, *, suffix: str = "", **stage: Any
    ) -> str:
        """Add a node under the name of the ONNX node in hand, and return its tensor."""
        shape = op.output_shape([self.shapes[name] for name in inputs])
        gain, offset = compact(np.asarray(gain, np.float64)), compact(np.asarray(offset, np.float64))
        constants = [gain, offset, *constants_of(op)]
        if not all(np.isfinite(constant).all() for constant in constants):
            raise Refusal("its constants hold or lead to NaN or infinity")
        name = self.declare(self.name + (":move" if isinstance(op, Move) else suffix), shape)
        self.nodes.append(Node(name, op, tuple(inputs), shape, gain, offset, **stage))
        axes = self.frequency_axes[inputs[0]]
        if isinstance(op, Transform):
            self._transformed.add(name)
            self.frequency_axes[name] = axes - {op.axis} if op.inverse else axes | {op.axis}
        elif not isinstance(op, Move) and getattr(op, "window", Window()) == Window():
            self.frequency_axes[name] = axes
        return name

    def view(self, port: Port, dtype: int) -> Activation:
        """A tensor as the model sees it through a port."""
        return Activation((port.tensor,), port.restore(numbered((1, *port.stored_shape))), dtype)

    def stored(self, x: Activation, index: Array) -> str:
        """A tensor that holds the values of `x` at `index`, which is (height, width, channels)."""
        check_size(index.shape)
        if self.shapes[x.tensors[0]] == index.shape and np.array_equal(index, numbered(index.shape)):
            return x.tensors[0]
        move = Move.picking(index, [math.prod(self.shapes[name]) for name in x.tensors])
        key = (x.tensors, move.shape, hashlib.sha256(move.runs.tobytes()).digest())
        if key not in self._moves:
            self._moves[key] = self.add(move, x.tensors)
        return self._moves[key]

    def is_whole(self, x: Activation) -> bool:
        """Whether `x` shows every value of one tensor exactly once."""
        if len(x.tensors) > 1 or x.index.size != math.prod(self.shapes[x.tensors[0]]):
            return False
        seen = np.zeros(x.index.size + 1, bool)
        seen[x.index.ravel("K")] = True
        return bool(seen[1:].all())

    def whole(self, x: Activation) -> Activation:
        """`x` as a view of one whole tensor, which is stored anew if need be."""
        if self.is_whole(x):
            return x
        # Keep as the channel axis the one along which values are most often neighbours in storage.
        steps = [np.count_nonzero(np.diff(x.index, axis=axis) == 1) for axis in range(x.index.ndim)]
        axis = int(np.argmax(steps)) if any(steps) else min(1, x.index.ndim - 1)
        moved = np.moveaxis(x.index, axis, -1) if x.shape else x.index
        tensor = self.stored(x, moved.reshape(Port("", "", moved.shape).stored_shape))
        index = np.moveaxis(numbered(moved.shape), -1, axis) if x.shape else numbered(())
        return replace(x, tensors=(tensor,), index=index)

    def in_order_of(self, x: Activation, array: Array) -> Array:
        """An array that broadcasts to the whole view `x`, rearranged into the storage order of its tensor."""
        if array.size == 1:
            return np.reshape(array, (1, 1, 1))
        stored = np.empty(x.index.size, array.dtype)
        stored[x.index - 1] = array
        return stored.reshape(self.shapes[x.tensors[0]])

    def elementwise(
        self, op: FloatOp, operands: Sequence[Activation], gain: Any = 1.0, offset: Any = 0.0, **stage: Any
    ) -> Activation:
        """A node over operands and constants that broadcast as in ONNX."""
        shape = np.broadcast_shapes(np.shape(gain), np.shape(offset), *(x.shape for x in operands))
        check_size(shape)
        operands = [replace(x, index=np.broadcast_to(x.index, shape)) for x in operands]
        first = self.whole(next(filter(self.is_whole, operands), operands[0]))
        inputs = [self.stored(x, self.in_order_of(first, x.index)) for x in operands]
        gain, offset = (self.in_order_of(first, np.asarray(c)) for c in (gain, offset))
        tensor = self.add(op, inputs, gain, offset, **stage)
        return Activation((tensor,), first.index, first.dtype)

    def scaled(self, x: Activation, gain: Any = 1.0, offset: Any = 0.0, **stage: Any) -> Activation:
        """`x * gain + offset`, clipped or rounded if `stage` says so."""
        is_gain = (
            np.size(gain) == 1 and max(np.ndim(gain), np.ndim(offset)) <= x.index.ndim and not (stage or np.any(offset))
        )
        if is_gain and len(x.tensors) == 1 and x.tensors[0] in self._transformed and np.size(offset) == 1:
            # A transform's normalisation. The view may have padding, which is better never stored.
            self._transformed.add(tensor := self.add(Sum(np.ones((1, 1))), x.tensors, np.ravel(gain)))
            return replace(x, tensors=(tensor,))
        return self.elementwise(Sum(np.ones((1, 1))), [x], gain, offset, **stage)

    def sum(self, terms: Sequence[Activation], gains: Sequence[float], offset: Any = 0.0) -> Activation:
        if len(terms) == 1:
            return self.scaled(terms[0], gains[0], offset)
        return self.elementwise(Sum(np.array(gains, np.float64)[:, None]), terms, offset=offset)

    def product(self, x: Activation, y: Activation) -> Activation:
        return self.elementwise(Product(), [x, y])

    def function(self, x: Activation, apply: Callable[[Array], Array]) -> Activation:
        return self.elementwise(Function(self.node.op_type, apply), [x])

    def decoded(self, x: Activation) -> Activation:
        """`x` with tensors that hold the ONNX value itself."""
        if x.softmax:
            raise Refusal("it follows a Softmax, and only a final Softmax is supported")
        if x.coding is None:
            return x
        (scale, zero), codes = x.coding, INTEGERS.get(x.dtype)
        return self.scaled(x, 1 / scale, zero, grid=Grid(1.0, codes.low, codes.high) if codes else None)

    def check_arithmetic(self, x: Activation, *, exact: bool = False) -> None:
        """Integer tensors wrap and truncate. Only 32 and 64 bits, for operations that are `exact`, act as reals."""
        if x.dtype not in FLOATS and not (exact and INTEGERS[x.dtype].bits == 32):
            raise Refusal("integer arithmetic, which wraps or truncates, is not supported; Cast to float first")
