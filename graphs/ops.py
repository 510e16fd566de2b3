"""The primitives that every network is lowered to.

A Graph holds them with real constants and a Program with integer ones. They act on one sample. Every tensor has the
shape (height, width, channels), and is stored and streamed in that order, channels fastest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from bittrue.graphs import transforms
from bittrue.graphs.chebyshev import Series

Shape = tuple[int, int, int]
Array = NDArray[Any]

MAX_TENSOR_SIZE = 2**26
"""Values in one tensor of one sample: 1024 x 1024 pixels of 64 channels."""
MAX_FIXED_WEIGHT = 2**15 - 1
FIXED_FILTER = "bittrue: fixed filter"
"""The doc_string that marks an ONNX Conv as one."""


def require(condition: object, problem: str) -> None:
    """Hold a structure to its rules. Whoever builds one from a user's file adds the file's name and the remedy."""
    if not condition:
        raise ValueError(problem)


@dataclass(frozen=True)
class Window:
    """A sliding window. Pairs are (vertical, horizontal); `pads` is (top, left, bottom, right)."""

    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)

    def __post_init__(self) -> None:
        require(min(*self.kernel, *self.stride, *self.dilation) > 0, "kernel, stride and dilation must be positive")
        require(min(self.pads) >= 0, "pads must not be negative")

    def span(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def padded(self, shape: Shape) -> Shape:
        top, left, bottom, right = self.pads
        return top + shape[0] + bottom, left + shape[1] + right, shape[2]

    def positions(self, shape: Shape) -> tuple[int, int]:
        """How many times the window fits, down and across."""
        padded = self.padded(shape)
        require(math.prod(padded) <= 2 * MAX_TENSOR_SIZE, f"the padded input, {padded}, is past the limit on size")
        rows, columns = ((padded[axis] - self.span(axis)) // self.stride[axis] + 1 for axis in (0, 1))
        require(min(rows, columns) > 0, f"a {self.kernel} window does not fit an input of {shape[0]} x {shape[1]}")
        return rows, columns

    def cells(self, shape: Shape, axis: int) -> Array:
        """For each position and tap along one axis, the input's row or column. Those outside the input are padding."""
        starts = np.arange(self.positions(shape)[axis]) * self.stride[axis] - self.pads[axis]
        return starts[:, None] + np.arange(self.kernel[axis]) * self.dilation[axis]


@dataclass(frozen=True, eq=False)
class Conv:
    """Multiply-accumulate over a window, padded with zeros. A dense layer is a window that covers its whole input.

    `weights` is (outputs, kernel rows, kernel columns, input channels of one group). A `fixed` filter's are not
    learnt: they are small whole numbers, the same for every group, which a circuit builds from shifts and adds.
    """

    weights: Array
    window: Window = Window()
    groups: int = 1
    fixed: bool = False

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        [shape] = inputs
        outputs, rows, columns, channels = self.weights.shape
        require((rows, columns) == self.window.kernel, "the weights do not have the kernel's shape")
        require(channels * self.groups == shape[2], f"the weights take {channels * self.groups} of {shape[2]} channels")
        require(outputs % self.groups == 0, f"{outputs} outputs do not divide into {self.groups} groups")
        require(
            not self.fixed or can_be_fixed(self.weights, self.groups), "the weights are not those of a fixed filter"
        )
        return *self.window.positions(shape), outputs


def can_be_fixed(weights: Array, groups: int) -> bool:
    filters = weights.reshape(groups, -1)
    return bool(
        (filters == np.rint(filters[0])).all() and np.abs(filters[0].astype(np.float64)).max() <= MAX_FIXED_WEIGHT
    )


@dataclass(frozen=True, eq=False)
class Pool:
    """The maximum or the sum of a window, channel by channel. Padding takes no part."""

    kind: Literal["max", "sum"]
    window: Window

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        [shape] = inputs
        require(self.kind in ("max", "sum"), f"{self.kind!r} is not a kind of pooling")
        for axis in (0, 1):
            cells = self.window.cells(shape, axis)
            real = (cells >= 0) & (cells < shape[axis])
            require(self.kind == "sum" or real.any(axis=1).all(), "a window lies wholly in the padding")
        return *self.window.positions(shape), shape[2]


@dataclass(frozen=True, eq=False)
class Sum:
    """A weighted sum of equally shaped tensors. `gains` is (inputs, channels), or (inputs, 1) for all channels."""

    gains: Array

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        [shape] = set(inputs)
        require(self.gains.shape in ((len(inputs), 1), (len(inputs), shape[2])), "the gains do not fit the inputs")
        return shape


@dataclass(frozen=True, eq=False)
class Product:
    """The product of two equally shaped tensors."""

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        first, second = inputs
        require(first == second, "the factors differ in shape")
        return first


@dataclass(frozen=True, eq=False)
class Lookup:
    """A function of one value: `table[ordinal - first]`. Only a Program has it; a Graph has the real function.

    The ordinal counts codes from zero, so for all but a minifloat it is the value itself. With a `series`, the table
    only lists that series' values: a circuit evaluates it, and holds no table.
    """

    table: Array
    first: int
    series: Series | None = None

    def __post_init__(self) -> None:
        listed = not self.series or (self.series(np.arange(self.table.size) + self.first) == self.table).all()
        require(listed, "the table is not that of its series")

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        [shape] = inputs
        require(self.table.ndim == 1, "the table is not a list")
        return shape


@dataclass(frozen=True, eq=False)
class Transform:
    """`matrix @ x` down each column (`axis` 0) or along each row (1), for every channel.

    The matrix is that of transforms.py, less the inputs that would be padding or, if `inverse`, the outputs that would
    be cropped. A Program has the DCT's rounded to whole numbers.
    """

    kind: transforms.Kind
    axis: int
    inverse: bool
    matrix: Array

    @property
    def size(self) -> int:
        """How many frequencies there are."""
        return int(self.matrix.shape[self.inverse])

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        [(height, width, channels)] = inputs
        outputs, length = self.matrix.shape
        require(self.kind in transforms.KINDS and self.axis in (0, 1), "there is no such transform")
        require(transforms.has_size(self.kind, self.size) and self.size == max(outputs, length), "it has no such size")
        require(length == (height, width)[self.axis], "the transform does not fit its input")
        full = transforms.matrix(self.kind, self.size, self.inverse)
        require(self.kind == "dct" or (self.matrix == full[:outputs, :length]).all(), "the matrix is not of its kind")
        return (height, outputs, channels) if self.axis else (outputs, width, channels)


@dataclass(frozen=True, eq=False)
class Shrink:
    """A weighted sum of soft thresholds: each input moves toward zero by its threshold, and stops there.

    `gains` and `thresholds` are (inputs, height, width): one for each frequency, shared by the channels.
    """

    gains: Array
    thresholds: Array

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        [shape] = set(inputs)
        require(self.gains.shape == self.thresholds.shape == (len(inputs), *shape[:2]), "the gains do not fit")
        require(self.thresholds.min() >= 0, "a threshold is negative")
        return shape


@dataclass(frozen=True, eq=False)
class Move:
    """Any data movement: reshape, transpose, slice, pad, concatenation, broadcast.

    The output, in storage order, is the `runs` one after another. Each is (input, start, length): so many consecutive
    values of that input, or zeros where the input is -1.
    """

    runs: Array
    shape: Shape

    @classmethod
    def picking(cls, index: Array, sizes: Sequence[int]) -> Self:
        """The move that takes `index` from inputs of `sizes`, laid end to end and counted from 1. Index 0 is a zero."""
        flat, firsts = index.ravel(), np.cumsum([1, *sizes])
        follows = np.where(flat[:-1] == 0, flat[1:] == 0, flat[1:] == flat[:-1] + 1)
        for first in firsts[1:-1]:
            follows &= flat[1:] != first
        starts = np.flatnonzero(np.concatenate([[True], ~follows]))
        source = np.searchsorted(firsts, flat[starts], side="right") - 1
        start = np.where(source < 0, 0, flat[starts] - firsts[source])
        runs = np.stack([source, start, np.diff(starts, append=flat.size)], axis=1, dtype=np.int32)
        height, width, channels = index.shape
        return cls(runs, (height, width, channels))

    def sources(self) -> Array:
        """For each output value, the input that it comes from, or -1."""
        return np.repeat(self.runs[:, 0], self.runs[:, 2]).reshape(self.shape)

    def index(self, sizes: Sequence[int]) -> Array:
        """The inverse of `picking`."""
        source, start, length = self.runs.astype(np.int64).T
        shift = np.cumsum([1, *sizes])[source] + start - (np.cumsum(length) - length)
        index = (np.repeat(shift, length) + np.arange(length.sum())).reshape(self.shape)
        return np.where(self.sources() < 0, 0, index)

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        source, start, length = self.runs.astype(np.int64).T
        require(length.min() > 0 and length.sum() == math.prod(self.shape), "the runs do not fill the output")
        require(source.min() >= -1 and source.max() < len(inputs), "a run names no input")
        sizes = np.array([*map(math.prod, inputs), MAX_TENSOR_SIZE])
        require(start.min() >= 0 and (start + length <= sizes[source]).all(), "a run lies outside its input")
        return self.shape


def constants_of(op: object) -> list[Array]:
    return [value for value in vars(op).values() if isinstance(value, np.ndarray)]


def is_fixed(op: object) -> bool:
    return isinstance(op, Conv) and op.fixed


def count_macs(op: object, output: Shape) -> int:
    """Multiply-accumulates of one sample. What takes only shifts and adds does not count."""
    match op:
        case Conv(weights, fixed=False):
            return int(output[0] * output[1] * weights.size)
        case Transform("dct", matrix=matrix):
            return int(math.prod(output) * matrix.shape[1])
        case Shrink(gains):
            return math.prod(output) * len(gains)
    return 0


def compact(constant: Any) -> Array:
    """A constant that broadcasts to (height, width, channels), with each axis along which it is uniform cut to one."""
    array: Array = np.array(constant, ndmin=3, copy=None)
    for axis in range(3):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return array


def selects(op: object) -> bool:
    """Whether the primitive only picks among its inputs' values."""
    return isinstance(op, Move) or (isinstance(op, Pool) and op.kind == "max")
