"""A Program as calls of the golden kernels."""

from collections.abc import Iterator, Mapping

import numpy as np

from bittrue.golden import kernels, runner
from bittrue.graphs.ops import Array, Conv, Lookup, Move, Pool, Product, Sum, Window
from bittrue.graphs.program import Program, Step
from bittrue.graphs.samples import Samples

_BATCH_VALUES = 2**22


class Golden:
    """The reference executor: slow, plain, and sharing no arithmetic with the fast engine or the hardware."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._calls = [
            runner.Call(kernel, step.name, step.shape, inputs, constants)
            for step in program.steps
            for kernel, inputs, constants in _describe(step)
        ]

    def trace_codes(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Every tensor's codes by name, each (samples, height, width, channels), from those of the inputs."""
        return runner.run(self._calls, dict(inputs))

    def trace(self, samples: Samples) -> dict[str, Array]:
        """Every tensor's codes, from raw samples."""
        return self.trace_codes(self.program.encode(samples))

    def run(self, samples: Samples) -> dict[str, Array]:
        """The model's outputs by name, as real values in its own layout."""
        codes = self.program.encode(samples)
        count = len(next(iter(codes.values())))
        batch = max(1, _BATCH_VALUES // sum(tensor.size for tensor in self.program.tensors.values()))
        parts = [
            self.program.decode(self.trace_codes({name: x[start : start + batch] for name, x in codes.items()}))
            for start in range(0, max(count, 1), batch)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _describe(step: Step) -> Iterator[tuple[str, tuple[str, ...], tuple[object, ...]]]:
    names = tuple(tensor.name for tensor in step.inputs)
    match step.op:
        case Conv(weights, window, groups):
            yield "conv", names, (_int64(weights), _window(window), groups)
        case Pool(kind, window):
            yield "pool", names, (_window(window), kind == "max")
        case Sum(gains):
            for name, gain in zip(names, gains, strict=True):
                yield "add", (name,), (_int64(gain[None, None]),)
        case Product():
            yield "product", names, ()
        case Lookup(table, first):
            yield "lookup", names, (_int64(table), first)
        case Move(runs, shape):
            places = np.concatenate([np.arange(start, start + length) for _, start, length in runs.tolist()])
            sources = np.repeat(runs[:, 0], runs[:, 2])
            for source, name in enumerate(names):
                yield "move", (name,), (_int64(np.where(sources == source, places, -1).reshape(shape)),)
    r = step.requantizer
    constants = map(_int64, (step.bias, r.multiplier, r.offset, r.shift))
    yield "requantize", (), (*constants, kernels.ROUNDINGS.index(r.rounding), r.precision or 0, r.low, r.high)


def _window(window: Window) -> Array:
    return _int64(np.array([window.kernel, window.stride, window.dilation, window.pads[:2]]))


def _int64(constant: Array) -> Array:
    return np.array(constant, np.int64, order="C")
