"""What the float network does on calibration samples, and the scale that suits each tensor."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bittrue.graphs import evaluate
from bittrue.graphs.errors import InputError
from bittrue.graphs.evaluate import by_group, windows
from bittrue.graphs.formats import MAX_BIAS, MAX_FRACTION, Fixed, Format, Minifloat, Scaled
from bittrue.graphs.graph import Graph, Node
from bittrue.graphs.ops import Array, Conv
from bittrue.graphs.progress import progress
from bittrue.graphs.samples import batches, count_samples

_MOST_SAMPLES, _FEWEST_SAMPLES = 512, 16
_VALUE_BUDGET, _MAC_BUDGET = 2**26, 2**36

_EXAMPLE_VALUES = 2**23

_DROPPED_BITS = 19  # a bin is a float32's sign, exponent and four mantissa bits
_BINS = 1 << 32 - _DROPPED_BITS

# Later data will go further than calibration saw. These imagined values, as multiples of the extremes seen and with
# their weights, buy headroom where it is cheap (wide formats) and not where it is dear.
_TAIL, _TAIL_WEIGHTS = np.array([1.5, 2.25, 3.4]), np.array([0.3, 0.03, 0.003])


_SHRINK = 2.0 ** -(np.arange(25) / 5)

Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)


def sample_count(graph: Graph) -> int:
    """How many samples to calibrate on unless told: fewer for large networks, whose every sample says more."""
    largest, macs = max(map(math.prod, graph.shapes.values())), graph.macs
    return max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, _VALUE_BUDGET // largest, _MAC_BUDGET // max(macs, 1)))


class Spread:
    """How one tensor's values are spread, and their mean over the samples."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self._counts = np.zeros(_BINS, np.float32)
        self._total: Array | float = 0.0
        self._squares: Array | float = 0.0
        self._samples = 0

    def add(self, batch: Array) -> None:
        values = batch.astype(np.float32).ravel()
        self._counts += np.bincount(values.view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
        self.low, self.high = float(np.minimum(self.low, values.min())), float(np.maximum(self.high, values.max()))
        self._total += batch.sum(axis=0)
        self._squares += np.einsum("nhwc,nhwc->c", batch, batch) / (batch.shape[1] * batch.shape[2])
        self._samples += len(batch)

    @property
    def mean(self) -> Array:
        return np.asarray(self._total / self._samples)

    @property
    def rms(self) -> Array:
        """Of each channel."""
        return np.asarray(np.sqrt(self._squares / self._samples))

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def histogram(self) -> tuple[Array, Array]:
        """Values, each standing for those within about 3% of it, and their counts."""
        bins = np.flatnonzero(self._counts).astype(np.uint32)
        centres = (bins << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).view(np.float32).astype(np.float64)
        return np.where(np.abs(centres) < 1e-38, 0, centres).clip(self.low, self.high), self._counts[bins]

    def error(self, format: Format, scale: float, bounds: Bounds = UNBOUNDED) -> float:
        """The squared error to expect. `bounds` are those that no value can pass."""
        return _error(*self._with_tail(bounds), format, scale)

    def best(self, formats: Sequence[Format], bounds: Bounds = UNBOUNDED) -> tuple[Format, float]:
        """Of `formats`, the one and the scale with the least error."""
        values, weights = self._with_tail(bounds)
        options = [option for format in formats for option in _options(format, values.min(), values.max())]
        errors = np.array([_error(values, weights, *option) for option in options])
        return options[np.argmax(errors <= errors.min() * 1.001)]

    def covering(self, format: Format) -> tuple[Format, float]:
        """Ristretto's way: the finest scale at which the largest value seen needs no further integer bit."""
        if format.scale or isinstance(format, Scaled):
            return _options(format, self.low, self.high)[0]
        return format, covering_scale(np.array(self.peak or 1.0), format).item()

    def _with_tail(self, bounds: Bounds) -> tuple[Array, Array]:
        values, counts = self.histogram()
        seen = (self.low, self.high) if self.peak > 1e-30 else np.clip(bounds, -1, 1)
        tail = np.outer(seen, _TAIL).ravel().clip(*bounds)
        return np.concatenate([values, tail]), np.concatenate([counts, _TAIL_WEIGHTS, _TAIL_WEIGHTS])


def covering_scale(peaks: Array, format: Format) -> Array:
    """The least power of two at which a format reaches `peaks`, give or take its last code."""
    reach = format.high + 1 if isinstance(format, Fixed) else format.high
    return np.asarray(2.0 ** np.ceil(np.log2(np.maximum(peaks, 2.0**-MAX_FRACTION) / float(reach))))


def spare_binades(format: Format) -> int:
    """How many of a minifloat's top exponents can go unused while its smallest step stays too fine to matter.

    Left at the top, they are headroom. They also make the whole numbers smaller, and so every sum of them.
    """
    return max(format.high.bit_length() - format.precision - 9, 0) if format.precision else 0


def _options(format: Format, low: float, high: float) -> list[tuple[Format, float]]:
    """Scales worth trying for values from `low` to `high`, those with the most headroom first."""
    if format.scale:
        return [(format, format.scale)]
    if isinstance(format, Scaled):
        options = []
        lowest, steps = Fixed(format.bits, format.signed).low, 2**format.bits - 1
        for down, up in itertools.product(_SHRINK if low < 0 else [1], _SHRINK):
            scale = float(np.float32(max((max(high, 0) * up - min(low, 0) * down) / steps, 2.0**-MAX_FRACTION)))
            options.append((replace(format, zero=lowest + min(round(-min(low, 0) * down / scale), steps)), scale))
        return list(options)
    ample = 2 * covering_scale(np.array(max(-low, high)), format).item()
    scales = [ample / 2**finer for finer in range(-spare_binades(format), 13 - spare_binades(format))]
    if isinstance(format, Minifloat):
        usable = [scale for scale in scales if abs(1 - format.mantissa - math.log2(scale)) <= MAX_BIAS]
        return [(format, scale) for scale in [format.standard.scale or 1.0] * (format.bits >= 16) + usable]
    return [(format, min(max(scale, 2.0**-MAX_FRACTION), 2.0**MAX_FRACTION)) for scale in scales]


def _error(values: Array, weights: Array, format: Format, scale: float) -> float:
    excess = values - values.clip(format.low * scale, format.high * scale)
    if format.wrap:
        excess = (excess != 0) * 2.0**format.bits * scale
    step: Array | float = scale
    if isinstance(format, Minifloat):
        step = np.maximum(np.ldexp(1.0, np.frexp(values)[1] - format.precision), scale * format.least)
    return float(np.maximum(excess**2, np.minimum(values**2, np.square(step) / 12)) @ weights)


class Examples:
    """A convolution at some places of the calibration samples: enough to show how its inputs correlate."""

    def __init__(self, node: Node, samples: int) -> None:
        assert isinstance(node.op, Conv)
        self.node, self.conv = node, node.op
        height, width, channels = node.shape
        total, size = samples * height * width, max(self.conv.groups * self.conv.weights[0].size, 4 * channels)
        count = min(total, max(_EXAMPLE_VALUES // size, 4096), 2**15)
        chosen = np.sort(np.random.default_rng(0).choice(total, count, replace=False))
        self.places = np.unravel_index(chosen, (samples, height, width))
        self._sums: list[Array] = []

    def add(self, batch: Array, first: int) -> None:
        """The float inputs of the samples from `first` on."""
        here = slice(*np.searchsorted(self.places[0], [first, first + len(batch)]))
        sample, row, column = (axis[here] for axis in self.places)
        if sample.size:
            patches = by_group(windows(batch, self.conv.window)[sample - first, row, column], self.conv)
            weights = self.conv.weights.reshape(self.conv.groups, -1, patches.shape[2])
            gains = np.broadcast_to(self.node.gain.ravel(), len(self.conv.weights)).reshape(self.conv.groups, 1, -1)
            self._sums.append((patches @ weights.mT * gains).astype(np.float32))

    def against(self, inputs: Array, scale: float) -> tuple[Array, Array]:
        """Quantised `inputs` there, (groups, places, weights of one output), and the float sums in their steps."""
        patches = by_group(windows(inputs, self.conv.window)[self.places], self.conv)
        return patches.astype(np.float64), np.concatenate(self._sums, axis=1, dtype=np.float64) / scale


class Calibration:
    """Raw `samples` by input name, and the spread of every tensor on them. It serves any number of Plans."""

    def __init__(self, graph: Graph, samples: Mapping[str, Array]) -> None:
        self.graph, self.samples = graph, samples
        self.count = count_samples(samples)
        self.spreads = {name: Spread() for name in graph.shapes}
        convs = [node for node in graph.nodes if isinstance(node.op, Conv) and not node.weight_format]
        self.examples = {node.name: Examples(node, self.count) for node in convs}
        batch = evaluate.batch_size(graph)
        with progress("Calibrating", self.count) as advance, np.errstate(all="ignore"):
            for number, part in enumerate(batches(samples, batch)):
                # In float64, so that one CPU's order of summation does not lead to other codes than another's.
                for name, values in evaluate.trace(graph, part, np.float64):
                    self.spreads[name].add(values)
                    if not math.isfinite(self.spreads[name].low + self.spreads[name].high):
                        raise InputError(
                            f"{name!r} is NaN or infinite on the calibration samples. "
                            "Check the samples, the preprocessing and the model's weights."
                        )
                    for reader in self.examples.keys() & graph.dag.successors(name):
                        self.examples[reader].add(values, number * batch)
                advance(count_samples(part))
