"""The Program: a network as integer codes and constants, with every decision made.

It is the contract between the three executors. docs/arithmetic.md gives each formula.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike
from bittrue.graphs.formats import MAX_BITS, Fixed, Rounding
from bittrue.graphs.ops import (
    MAX_TENSOR_SIZE,
    Array,
    Conv,
    Lookup,
    Move,
    Pool,
    Product,
    Shape,
    Sum,
    count_macs,
    require,
)
from bittrue.graphs.ports import Port
from bittrue.graphs.samples import Samples, by_input

Op = Conv | Pool | Sum | Product | Lookup | Move

MAX_SUM_BITS = 62
"""No sum is wider, before or after the requantiser's multiplier, so rounding it stays within 64 bits."""


def _constant(value: int) -> Array:
    return np.full((1, 1, 1), value, np.int64)


@dataclass(frozen=True)
class Tensor:
    """Integer codes, each worth `scale`. They are proven to lie from `low` to `high`, which always includes zero."""

    name: str
    shape: Shape
    format: Fixed
    scale: float
    low: int
    high: int

    def __post_init__(self) -> None:
        require(min(self.shape) > 0 and self.size <= MAX_TENSOR_SIZE, f"a tensor of {self.shape} is empty or too large")
        require(0 < self.scale < math.inf, f"{self.scale} is not a scale")
        require(0 < self.format.bits <= MAX_BITS, f"{self.format} is wider than {MAX_BITS} bits")
        require(self.format.low <= self.low <= 0 <= self.high <= self.format.high, f"codes do not fit {self.format}")

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Requantizer:
    """code = clamp(round((sum * multiplier + offset) / 2**shift), low, high)

    `multiplier` and `offset` broadcast to (height, width, channels); `shift` is (1, 1, channels) or (1, 1, 1).
    With `precision`, rounding keeps at most that many significant bits, which makes the codes a minifloat's values.
    """

    low: int
    high: int
    shift: Array = field(default_factory=lambda: _constant(0))
    multiplier: Array = field(default_factory=lambda: _constant(1))
    offset: Array = field(default_factory=lambda: _constant(0))
    rounding: Rounding = Rounding.EVEN
    precision: int | None = None

    def __post_init__(self) -> None:
        require(self.low <= self.high, "the output range is empty")
        require(self.shift.shape[:2] == (1, 1), "the shift varies within a channel")
        require(self.shift.min() >= 0 and self.shift.max() <= MAX_SUM_BITS, "the shift is out of range")
        require(self.precision is None or 0 < self.precision <= MAX_BITS, "the precision is out of range")


@dataclass(frozen=True, eq=False)
class Step:
    """One primitive and its requantiser: output = requantizer(bias + op(inputs)). It is named as its output is.

    `bias` broadcasts to the output's shape. For a Conv, `weight_format` holds every weight, and `weight_scales` gives
    the real value of one code, for each output channel.
    """

    name: str
    op: Op
    inputs: tuple[Tensor, ...]
    requantizer: Requantizer
    format: Fixed
    scale: float = 1.0
    bias: Array = field(default_factory=lambda: _constant(0))
    weight_format: Fixed | None = None
    weight_scales: Array | None = None

    def __post_init__(self) -> None:
        op, r = self.op, self.requantizer
        for constant in (self.bias, r.multiplier, r.offset, r.shift):
            require(constant.dtype == np.int64 and constant.ndim == 3, "a constant is not a 3-D array of int64")
            require(np.broadcast_shapes(constant.shape, self.shape) == self.shape, "a constant does not fit the output")
        require(all(a.dtype.kind in "iu" for a in vars(op).values() if isinstance(a, np.ndarray)), "codes not integer")
        if isinstance(op, Conv):
            codes = self.weight_format
            require(codes and codes.low <= op.weights.min() and op.weights.max() <= codes.high, "weights do not fit")
        if isinstance(op, Lookup):
            [x] = self.inputs
            require(op.first <= x.low and x.high < op.first + op.table.size, "the table does not cover its input")
        # In float first, since the integers of the real proof could overflow.
        largest = np.maximum(*map(np.abs, self._bound_sums(np.float64)))
        largest = np.maximum(largest, largest * np.abs(r.multiplier) + np.abs(r.offset))
        require(largest.max() < 2 ** (MAX_SUM_BITS - 1), f"its sums need more than {MAX_SUM_BITS} bits")
        require(self.format.low <= r.low and r.high <= self.format.high, f"the output does not fit {self.format}")
        require(self.output.size, "the output is empty")

    @cached_property
    def shape(self) -> Shape:
        return self.op.output_shape([tensor.shape for tensor in self.inputs])

    @property
    def macs(self) -> int:
        return count_macs(self.op, self.shape)

    @cached_property
    def sum_range(self) -> tuple[Array, Array]:
        """The least and greatest sum, broadcasting to the output. Partial sums that start from the bias lie within."""
        return self._bound_sums(np.int64)

    @property
    def accumulator(self) -> Fixed:
        """The narrowest accumulator that cannot overflow, whatever the input and in any order of summation."""
        low, high = self.sum_range
        return Fixed.holding(int(low.min()), int(high.max()))

    @cached_property
    def scaled_range(self) -> tuple[Array, Array]:
        """The least and greatest `sum * multiplier + offset`, broadcasting to the output."""
        ends = [end * self.requantizer.multiplier + self.requantizer.offset for end in self.sum_range]
        return np.minimum(*ends), np.maximum(*ends)

    @cached_property
    def output(self) -> Tensor:
        r, (least, greatest) = self.requantizer, self.scaled_range
        low, high = r.low, r.high
        if r.precision is None:
            low, high = np.clip([(least >> r.shift).min(), -(-greatest >> r.shift).min()], low, high).tolist()
        return Tensor(self.name, self.shape, self.format, self.scale, min(low, 0), max(high, 0))

    def _bound_sums(self, dtype: type[np.number]) -> tuple[Array, Array]:
        lows, highs = np.array([(tensor.low, tensor.high) for tensor in self.inputs], dtype).T
        match self.op:
            case Conv(weights):
                up = weights.clip(min=0).sum(axis=(1, 2, 3), dtype=dtype)
                down = weights.sum(axis=(1, 2, 3), dtype=dtype) - up
                low, high = up * lows[0] + down * highs[0], up * highs[0] + down * lows[0]
            case Sum(gains):
                up, down = gains.clip(min=0).astype(dtype), gains.clip(max=0).astype(dtype)
                low, high = lows @ up + highs @ down, highs @ up + lows @ down
            case Pool("sum", window):
                low, high = lows * math.prod(window.kernel), highs * math.prod(window.kernel)
            case Product():
                corners = np.outer([lows[0], highs[0]], [lows[1], highs[1]])
                low, high = (
                    corners.min() * (self.inputs[0] != self.inputs[1]),
                    corners.max(),
                )  # a square is never negative
            case Lookup(table):
                low, high = table.astype(dtype).min(initial=0), table.astype(dtype).max(initial=0)
            case _:
                low, high = lows.min(), highs.max()
        return self.bias + low, self.bias + high


@dataclass(frozen=True, eq=False)
class Input:
    """How the host turns raw samples into the codes that the circuit takes."""

    port: Port
    tensor: Tensor
    whole: bool = False
    """The samples are integers and are their own codes, so any other value is an error rather than rounded."""

    def __post_init__(self) -> None:
        require((self.port.tensor, self.port.stored_shape) == (self.tensor.name, self.tensor.shape), "a port is astray")

    def encode(self, samples: Array) -> Array:
        """Codes in the model's own layout, of any integer type that holds them."""
        low, high = self.tensor.low, self.tensor.high
        if samples.dtype.kind in "iu" and self.tensor.scale == 1:
            limits = np.iinfo(samples.dtype)
            if (low <= limits.min and limits.max <= high) or (low <= samples.min() and samples.max() <= high):
                return samples
        if not np.isfinite(samples).all():
            raise InputError(f"The samples for {self.port.name!r} hold NaN or infinity. Remove or repair those.")
        exact = np.result_type(samples.dtype, np.float32 if self.tensor.format.bits <= 24 else np.float64)
        with np.errstate(over="ignore"):
            steps = np.divide(samples, self.tensor.scale, dtype=exact)
        codes: Array = np.rint(steps).clip(low, high)
        if self.whole and (codes != steps).any():
            raise InputError(
                f"The input {self.port.name!r} takes whole numbers from {low} to {high}, as in the calibration data, "
                f"but a sample holds {samples[codes != steps][0]}. Give raw samples, or choose a format with --input."
            )
        return codes.astype(np.int32 if self.tensor.format.bits < 32 else np.int64)


@dataclass(frozen=True, eq=False)
class Program:
    """Steps in an order in which they can run.

    No executor reads the last two fields: the Plan that makes this Program again, as TOML, and the `fingerprints` of
    the samples that calibrated it.
    """

    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Port, ...]
    plan: str = ""
    fingerprints: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    def __post_init__(self) -> None:
        known = {source.tensor.name: source.tensor for source in self.inputs}
        for step in self.steps:
            require(all(known.get(x.name) == x for x in step.inputs), f"{step.name!r} reads an unknown tensor")
            require(step.name not in known, f"two tensors are named {step.name!r}")
            known[step.name] = step.output
        for port in self.outputs:
            require(port.tensor in known and known[port.tensor].size == math.prod(port.shape), "a port is astray")

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {x.name: x for x in [*(i.tensor for i in self.inputs), *(step.output for step in self.steps)]}

    @property
    def macs(self) -> int:
        return sum(step.macs for step in self.steps)

    def encode(self, samples: Samples) -> dict[str, Array]:
        """Input codes by tensor name, each (samples, height, width, channels), from raw samples."""
        arrays = by_input(samples, [source.port for source in self.inputs])
        return {i.tensor.name: i.port.store(i.encode(arrays[i.port.name])) for i in self.inputs}

    def decode(self, codes: Mapping[str, Array]) -> dict[str, Array]:
        """Real outputs under the model's own names and in its own layout, from codes by tensor name."""
        return {port.name: port.finish(codes[port.tensor] * self.tensors[port.tensor].scale) for port in self.outputs}

    def save(self, path: PathLike) -> None:
        """Write a `.bt` file. It replaces only another `.bt` file."""
        from bittrue.graphs.program_file import save

        save(self, path)

    @staticmethod
    def load(path: PathLike) -> "Program":
        from bittrue.graphs.program_file import load

        return load(path)
