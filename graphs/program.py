"""The Program: a network as integer codes and constants, with every decision made.

It is the contract between the three executors. docs/arithmetic.md gives each formula.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bittrue.graphs.datapath import MAX_SHIFT, Datapath
from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike
from bittrue.graphs.formats import MAX_BITS, Fixed, Format, Minifloat
from bittrue.graphs.ops import (
    MAX_TENSOR_SIZE,
    Array,
    Conv,
    Lookup,
    Move,
    Pool,
    Product,
    Shape,
    Shrink,
    Sum,
    Transform,
    constants_of,
    count_macs,
    require,
    selects,
)
from bittrue.graphs.ports import Port
from bittrue.graphs.ranges import WORD_LIMIT, SumBounds
from bittrue.graphs.rounding import Rounding
from bittrue.graphs.samples import Samples, by_input
from bittrue.graphs.whole import is_whole, unbounded

Op = Conv | Pool | Sum | Product | Lookup | Transform | Shrink | Move

MAX_SUM_BITS = 1000
"""Before or after the requantiser's multiplier. An exact sum of float32 products takes under 600."""


def _constant(value: int) -> Array:
    return np.full((1, 1, 1), value, np.int64)


@dataclass(frozen=True)
class Tensor:
    """Whole numbers that `format` has, each worth `scale`. They are proven to lie from `low` to `high`, around zero.

    Executors give them as integers or, if `is_wide`, as float64.
    """

    name: str
    shape: Shape
    format: Format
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

    @property
    def is_wide(self) -> bool:
        return self.high - self.low >= 2**32

    def ordinal(self, values: Array) -> Array:
        """How many codes each value is above or below zero, which is how a Lookup finds it."""
        return self.format.ordinal(values) if isinstance(self.format, Minifloat) else np.asarray(values, np.int64)

    @property
    def ordinals(self) -> range:
        first, last = self.ordinal(np.array([self.low, self.high], np.float64)).tolist()
        return range(first, last + 1)


@dataclass(frozen=True, eq=False)
class Requantizer:
    """value = clamp(round((sum * multiplier + offset) / 2**shift), low, high)

    `multiplier` and `offset` broadcast to (height, width, channels); `shift` is (1, 1, channels) or (1, 1, 1).
    Rounding goes to a value that the output's format has. If that format wraps, it does so after the clamp.
    Stochastic rounding draws its bits from `key`, which is (seed, layer), and the frame and the value's index.
    """

    low: int
    high: int
    shift: Array = field(default_factory=lambda: _constant(0))
    multiplier: Array = field(default_factory=lambda: _constant(1))
    offset: Array = field(default_factory=lambda: _constant(0))
    rounding: Rounding = Rounding.EVEN
    key: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        require(self.low <= self.high, "the output range is empty")
        require(self.shift.shape[:2] == (1, 1) and self.shift.dtype == np.int64, "the shift varies within a channel")
        require(self.shift.min() >= 0 and self.shift.max() <= MAX_SHIFT, "the shift is out of range")
        require(len(self.key) == 2 and all(0 <= part < 2**32 for part in self.key), "the key is out of range")
        require(all(float(limit) == limit for limit in (self.low, self.high)), "a limit has too many bits")


@dataclass(frozen=True, eq=False)
class Step:
    """One primitive and its requantiser: output = requantizer(bias + op(inputs)). It is named as its output is.

    `bias` broadcasts to the output's shape. Constants are whole numbers, as in whole.py. Only a Conv has the rest:
    `weight_format` holds every weight, `weight_scales` gives the real value of one step for each output channel, and
    `datapath` says how the sum departs from the exact one, if it does.
    """

    name: str
    op: Op
    inputs: tuple[Tensor, ...]
    requantizer: Requantizer
    format: Format
    scale: float = 1.0
    bias: Array = field(default_factory=lambda: _constant(0))
    weight_format: Format | None = None
    weight_scales: Array | None = None
    datapath: Datapath | None = None

    def __post_init__(self) -> None:
        op, r = self.op, self.requantizer
        for constant in (self.bias, r.multiplier, r.offset, r.shift):
            require(constant.dtype in (np.int64, np.float64) and constant.ndim == 3, "a constant is not a 3-D array")
            require(np.broadcast_shapes(constant.shape, self.shape) == self.shape, "a constant does not fit the output")
        require(all(map(is_whole, self._constants)), "a constant is not a whole number")
        if isinstance(op, Conv):
            codes = self.weight_format
            fits = codes and codes.low <= int(op.weights.min()) and int(op.weights.max()) <= codes.high
            require(fits, "the weights do not fit their format")
        if isinstance(op, Lookup):
            needed = self.inputs[0].ordinals
            require(op.first <= needed.start and needed.stop <= op.first + op.table.size, "the table is too short")
            require(not (op.series and self.inputs[0].format.precision), "a series takes no minifloat")
        if self.datapath:
            fits = isinstance(op, Conv) and not op.fixed and self.datapath.lift.shape == self.shape[2:]
            require(fits, "a datapath does not fit")
        require(self._largest < 2.0**MAX_SUM_BITS, f"its sums need more than {MAX_SUM_BITS} bits")
        limits = np.array([r.low, r.high], np.float64)
        require(self.format.wrap or (self.format.round(limits) == limits).all(), f"{self.format} lacks its limits")
        require(self.output.size, "the output is empty")

    @cached_property
    def shape(self) -> Shape:
        return self.op.output_shape([tensor.shape for tensor in self.inputs])

    @property
    def macs(self) -> int:
        return count_macs(self.op, self.shape)

    @property
    def rescales(self) -> bool:
        """Whether it adds to its primitive's result, or multiplies it."""
        r = self.requantizer
        return bool(self.bias.any() or r.offset.any() or r.shift.any() or (r.multiplier != 1).any())

    @cached_property
    def only_picks(self) -> bool:
        """Whether it is a Move or a maximum that leaves the values that it picks as they are."""
        r = self.requantizer
        kept = all(
            (x.format, x.scale) == (self.format, self.scale) and r.low <= x.low and x.high <= r.high
            for x in self.inputs
        )
        return selects(self.op) and kept and not self.rescales

    @cached_property
    def fits_words(self) -> bool:
        """Whether its constants, tensors and exact sums all fit 64-bit integers. Its ranges are int64 if so."""
        small = (
            self._largest < WORD_LIMIT
            and self.requantizer.shift.max() <= 62
            and not any(x.is_wide for x in self.inputs)
        )
        return bool(small and all(constant.dtype.kind != "f" for constant in self._constants))

    @cached_property
    def exact_range(self) -> tuple[Array, Array]:
        """The least and greatest exact sum, broadcasting to the output. Partial sums from the bias on lie within."""
        return self._sums.as_numbers((lambda a: np.asarray(a, np.int64)) if self.fits_words else unbounded)

    @property
    def exact_accumulator(self) -> Fixed:
        """The narrowest accumulator that cannot overflow, whatever the input and in any order of summation."""
        low, high = self.exact_range
        return Fixed.holding(int(low.min()), int(high.max()))

    @property
    def accumulator(self) -> Fixed | Minifloat:
        return (
            self.datapath.accumulator.format if self.datapath and self.datapath.accumulator else self.exact_accumulator
        )

    @cached_property
    def is_exact(self) -> bool:
        """Whether the sum is that of the plain products, so that it may be taken in any order."""
        path = self.datapath
        return not path or (not path.lift.any() and path.changes_nothing(*self.exact_range))

    @cached_property
    def sum_range(self) -> tuple[Array, Array]:
        """Limits on what the accumulator holds, at every step."""
        low, high = self.exact_range
        if not self.datapath or self.datapath.changes_nothing(low, high):
            return low, high
        assert isinstance(self.op, Conv)
        return self.datapath.bound(
            unbounded(high) - unbounded(low) + abs(unbounded(self.bias)), self.op.weights[0].size
        )

    @cached_property
    def scaled_range(self) -> tuple[Array, Array]:
        """The least and greatest `sum * multiplier + offset`, broadcasting to the output."""
        multiplier, offset = self.requantizer.multiplier, self.requantizer.offset
        if self.sum_range[0].dtype == object:
            multiplier, offset = unbounded(multiplier), unbounded(offset)
        ends = [end * multiplier + offset for end in self.sum_range]
        return np.minimum(*ends), np.maximum(*ends)

    @cached_property
    def rounded_range(self) -> tuple[int, int]:
        """Limits on the values after the clamp, and before any wrapping."""
        r, (least, greatest) = self.requantizer, self.scaled_range
        shift = unbounded(r.shift) if least.dtype == object else r.shift
        low, high = int((least >> shift).min()), -int((-greatest >> shift).min())
        if self.format.precision:  # outward to values that it has; within them, a flush only goes toward zero
            low, high = -_round_up(-min(low, 0), self.format), _round_up(max(high, 0), self.format)
        return min(max(low, r.low), r.high), min(max(high, r.low), r.high)

    @cached_property
    def output(self) -> Tensor:
        low, high = self.rounded_range
        if low < self.format.low or self.format.high < high:
            low, high = self.format.low, self.format.high
        return Tensor(self.name, self.shape, self.format, self.scale, min(low, 0), max(high, 0))

    @property
    def _constants(self) -> list[Array]:
        return [self.bias, self.requantizer.multiplier, self.requantizer.offset, *constants_of(self.op)]

    @cached_property
    def _largest(self) -> float:
        """About the largest exact number on the way, in float since the integers of the real proof could overflow."""
        r = self.requantizer
        with np.errstate(all="ignore"):
            sums = np.maximum(*map(np.abs, self._sums.as_numbers(lambda a: np.asarray(a, np.float64))))
            return float(np.maximum(sums, sums * np.abs(r.multiplier) + np.abs(r.offset)).max())

    @cached_property
    def _sums(self) -> SumBounds:
        return SumBounds(self.op, self.inputs, self.bias, self.datapath.lift if self.datapath else None)


def _round_up(value: int, format: Format) -> int:
    assert format.precision
    excess = max(value.bit_length() - format.precision, 0)
    return -(-value >> excess) << excess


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
        """The tensor's values in the model's own layout, of any type that holds them."""
        x = self.tensor
        if samples.dtype.kind in "iu" and x.scale == 1 and not x.format.precision and samples.size:
            limits = np.iinfo(samples.dtype)
            if (x.low <= limits.min and limits.max <= x.high) or (x.low <= samples.min() and samples.max() <= x.high):
                return samples
        if not np.isfinite(samples).all():
            raise InputError(f"The samples for {self.port.name!r} hold NaN or infinity. Remove or repair those.")
        single = x.format.bits <= 24 and not x.format.precision and not x.format.wrap
        with np.errstate(over="ignore"):
            steps = np.divide(
                samples, x.scale, dtype=np.result_type(samples.dtype, np.float32 if single else np.float64)
            )
        values = x.format.round(steps)
        if (x.low, x.high) != (x.format.low, x.format.high):
            values = values.clip(float(x.low), float(x.high))
        if self.whole and (values != steps).any():
            raise InputError(
                f"The input {self.port.name!r} takes whole numbers from {x.low} to {x.high}, as in the calibration "
                "data, "
                f"but a sample holds {samples[values != steps][0]}. Give raw samples, or choose a format with --input."
            )
        return values if x.is_wide else values.astype(np.int32 if single else np.int64)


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

    def random_inputs(self, count: int, rng: np.random.Generator) -> dict[str, Array]:
        """As `encode` gives them, with every code equally likely."""
        inputs = {}
        for x in (source.tensor for source in self.inputs):
            drawn = rng.integers(x.ordinals.start, x.ordinals.stop, (count, *x.shape))
            inputs[x.name] = x.format.round(x.format.from_ordinal(drawn)) if isinstance(x.format, Minifloat) else drawn
        return inputs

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
