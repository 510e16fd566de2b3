"""What the float network does on calibration samples, and the scale that suits each tensor."""

import math
from collections.abc import Mapping

import numpy as np

from bittrue.graphs import evaluate
from bittrue.graphs.errors import InputError
from bittrue.graphs.formats import MAX_FRACTION, Fixed
from bittrue.graphs.graph import Graph
from bittrue.graphs.ops import Array
from bittrue.graphs.progress import progress

_MOST_SAMPLES, _FEWEST_SAMPLES = 512, 16
_VALUE_BUDGET, _MAC_BUDGET = 2**26, 2**36

_DROPPED_BITS = 19  # a bin is a float32's sign, exponent and four mantissa bits
_BINS = 1 << 32 - _DROPPED_BITS

# Later data will go further than calibration saw. These imagined values, as multiples of the extremes seen and with
# their weights, buy headroom where it is cheap (wide formats) and not where it is dear.
_TAIL, _TAIL_WEIGHTS = np.array([1.5, 2.25, 3.4]), np.array([0.3, 0.03, 0.003])


def sample_count(graph: Graph) -> int:
    """How many samples to calibrate on unless told: fewer for large networks, whose every sample says more."""
    largest, macs = max(map(math.prod, graph.shapes.values())), sum(node.macs for node in graph.nodes)
    return max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, _VALUE_BUDGET // largest, _MAC_BUDGET // max(macs, 1)))


class Spread:
    """How one tensor's values are spread, and their mean over the samples."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self._counts = np.zeros(_BINS, np.float32)
        self._total: Array | float = 0.0
        self._samples = 0

    def add(self, batch: Array) -> None:
        values = batch.astype(np.float32).ravel()
        self._counts += np.bincount(values.view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
        self.low, self.high = float(np.minimum(self.low, values.min())), float(np.maximum(self.high, values.max()))
        self._total += batch.sum(axis=0)
        self._samples += len(batch)

    @property
    def mean(self) -> Array:
        return np.asarray(self._total / self._samples)

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def best_scale(self, format: Fixed, bounds: tuple[float, float] = (-math.inf, math.inf)) -> float:
        """The power of two with the least squared error. `bounds` are those that no value can pass."""
        bins = np.flatnonzero(self._counts).astype(np.uint32)
        centres = (bins << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).view(np.float32).astype(np.float64)
        seen = (self.low, self.high) if self.peak > 1e-30 else np.clip(bounds, -1, 1)
        values = np.concatenate([centres.clip(self.low, self.high), np.outer(seen, _TAIL).ravel().clip(*bounds)])
        weights = np.concatenate([self._counts[bins], _TAIL_WEIGHTS, _TAIL_WEIGHTS])
        ample = math.frexp(np.abs(values).max() / format.high)[1]
        scales = np.ldexp(1.0, np.arange(ample, ample - 12, -1).clip(-MAX_FRACTION, MAX_FRACTION))[:, None]
        excess = values - values.clip(format.low * scales, format.high * scales)
        errors = np.maximum(excess**2, np.minimum(values**2, scales**2 / 12)) @ weights
        return float(scales[errors.argmin(), 0])


class Calibration:
    """Raw `samples` by input name, and the spread of every tensor on them. It serves any number of Plans."""

    def __init__(self, graph: Graph, samples: Mapping[str, Array]) -> None:
        self.graph, self.samples = graph, samples
        self.count = len(next(iter(samples.values())))
        self.spreads = {name: Spread() for name in graph.shapes}
        batch = evaluate.batch_size(graph)
        with progress("Calibrating", self.count) as advance, np.errstate(all="ignore"):
            for start in range(0, self.count, batch):
                part = {name: x[start : start + batch] for name, x in samples.items()}
                # In float64, so that one CPU's order of summation does not lead to other codes than another's.
                for name, values in evaluate.trace(graph, part, np.float64):
                    self.spreads[name].add(values)
                    if not math.isfinite(self.spreads[name].low + self.spreads[name].high):
                        raise InputError(
                            f"{name!r} is NaN or infinite on the calibration samples. "
                            "Check the samples, the preprocessing and the model's weights."
                        )
                advance(min(batch, self.count - start))
