"""A Program as calls of the golden kernels."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from bittrue.golden import kernels, limbs, runner
from bittrue.golden.tuning import series_settings, tuned_calls
from bittrue.graphs.chebyshev import Series
from bittrue.graphs.errors import InputError
from bittrue.graphs.formats import Format, Minifloat
from bittrue.graphs.ops import (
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
    Window,
    constants_of,
)
from bittrue.graphs.plan import check_known
from bittrue.graphs.program import Program, Step
from bittrue.graphs.rounding import Rounding
from bittrue.graphs.samples import Samples, count_samples, frame_numbers

if TYPE_CHECKING:
    from bittrue.golden.gpu import Gpu

_CPU_BYTES = 2**26
_SPARE_BITS = 3 * limbs.BITS  # for the sign, for rounding up, and because a term is added in whole limbs

_Call = tuple[str, tuple[str, ...], tuple[object, ...]]
_Rules = tuple[list[int], list[list[int]]]


class Golden:
    """The reference executor: plain, and sharing no arithmetic with the fast engine or the hardware.

    The `device` is `cpu` or `cuda`. On CUDA, fixed point goes through the `tuned` kernels, and one thread at a time may
    use it. `frames` numbers the samples for stochastic rounding: the first one's number, or each one's.
    """

    def __init__(self, program: Program, device: str = "cpu", tuned: bool = True) -> None:
        check_known(device, ("cpu", "cuda"), "device")
        self.program, gpu = program, open_gpu() if device == "cuda" else None
        calls = list_calls(program, tuned and gpu is not None and gpu.has_dp4a)
        self._faults = gpu_faults if gpu else nullcontext
        with self._faults():
            self.network = runner.Network(calls, input_shapes(program), gpu or runner.Cpu())
        self.batch_size = max((gpu.budget if gpu else _CPU_BYTES) // max(self.network.sample_bytes, 1), 1)
        # A GPU allocates slowly, so it keeps its buffers. On the CPU, each call has its own.
        self._kept: dict[int, runner.Batch] | None = {} if gpu else None

    def trace_codes(self, inputs: Mapping[str, Array], frames: int | Array = 0) -> dict[str, Array]:
        """Every tensor's values by name, each (samples, height, width, channels), from those of the inputs."""
        return self._values(inputs, frames, self.program.tensors)

    def trace(self, samples: Samples, frames: int | Array = 0) -> dict[str, Array]:
        """Every tensor's values, from raw samples."""
        return self.trace_codes(self.program.encode(samples), frames)

    def run(self, samples: Samples, frames: int | Array = 0) -> dict[str, Array]:
        """The model's outputs by name, as real values in its own layout."""
        wanted = [port.tensor for port in self.program.outputs]
        return self.program.decode(self._values(self.program.encode(samples), frames, wanted))

    def _values(self, inputs: Mapping[str, Array], frames: int | Array, wanted: Iterable[str]) -> dict[str, Array]:
        numbers = frame_numbers(frames, count_samples(inputs))
        tensors = [self.program.tensors[name] for name in wanted]
        values = {x.name: np.empty((len(numbers), *x.shape), np.float64 if x.is_wide else np.int64) for x in tensors}
        if not len(numbers):
            return values
        size = math.ceil(len(numbers) / math.ceil(len(numbers) / self.batch_size))
        with self._faults():
            batch = self.batch(size)
            for start in range(0, len(numbers), size):
                part = slice(first := min(start, len(numbers) - size), first + size)  # the last overlaps, to be full
                batch.load({name: x[part] for name, x in inputs.items()}, numbers[part])
                batch.compute()
                for name, result in values.items():
                    result[part] = batch.fetch(name)
        return values

    def batch(self, count: int) -> runner.Batch:
        """The buffers and launches for so many samples."""
        kept = {} if self._kept is None else self._kept
        if count not in kept:
            kept.clear()
            kept[count] = runner.Batch(self.network, count)
        return kept[count]


def open_gpu() -> "Gpu":
    """The CUDA device, or an error that says what is missing."""
    if not find_spec("numba_cuda"):
        raise InputError(
            "The cuda backend needs numba-cuda. Install bittrue with its `cuda` extra, or choose another --backend."
        )
    try:
        from bittrue.golden.gpu import Gpu

        return Gpu()
    except Exception as error:  # numba's, the bindings' and the loader's share no base class
        cause = " ".join(str(error).split())[:200].rstrip(" .:")
        raise InputError(
            f"The cuda backend finds no NVIDIA GPU that it can use ({cause}). Check the driver with nvidia-smi, or "
            "choose another --backend."
        ) from error


@contextmanager
def gpu_faults() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if "OUT_OF_MEMORY" not in str(error):
            raise
        raise InputError("The GPU is out of memory. Stop what else uses it, or choose another --backend.") from error


def input_shapes(program: Program) -> dict[str, Shape]:
    return {source.tensor.name: source.tensor.shape for source in program.inputs}


def list_calls(program: Program, tuned: bool = False) -> list[runner.Call]:
    calls: list[runner.Call] = []
    for step in program.steps:
        calls += ((tuned and tuned_calls(step)) or _plain(step)) if _is_plain(step) else _wide(step)
    return calls


def _is_plain(step: Step) -> bool:
    integers = not any(x.format.precision or x.format.wrap for x in (step.output, *step.inputs))
    return step.fits_words and integers and not step.datapath and step.requantizer.rounding is not Rounding.STOCHASTIC


def _plain(step: Step) -> Iterator[runner.Call]:
    names, r = tuple(tensor.name for tensor in step.inputs), step.requantizer
    calls: list[_Call]
    match step.op:
        case Conv(weights, window, groups):
            calls = [("conv", names, (_int64(weights), _window(window), groups))]
        case Pool(kind, window):
            calls = [("pool", names, (_window(window), kind == "max"))]
        case Sum(gains):
            calls = [("add", (name,), (_int64(gain[None, None]),)) for name, gain in zip(names, gains, strict=True)]
        case Product():
            calls = [("product", names, ())]
        case Lookup(table, first, series):
            calls = [_series(series, names) if series else ("lookup", names, (_int64(table), first))]
        case Transform(axis=axis, matrix=matrix):
            calls = [("transform", names, (_int64(matrix), axis))]
        case Shrink(gains, thresholds):
            calls = [("shrink", (name,), (_int64(gains[k]), _int64(thresholds[k]))) for k, name in enumerate(names)]
        case Move():
            calls = _moves(step.op, names)
    constants = map(_int64, (step.bias, r.multiplier, r.offset, r.shift))
    calls.append(("requantize", (), (*constants, kernels.ROUNDINGS.index(r.rounding), r.low, r.high)))
    return (runner.Call(kernel, step.name, step.shape, inputs, constants) for kernel, inputs, constants in calls)


def _wide(step: Step) -> Iterator[runner.Call]:
    names, r, count = tuple(tensor.name for tensor in step.inputs), step.requantizer, _count_limbs(step)
    channels = step.shape[2]
    # A step that only picks values leaves them in its output, from where they go into the sum.
    picks: list[_Call] = []
    sums: list[_Call] = [("term", (step.name,), (np.ones((1, 1, 1)),))]
    match step.op:
        case Conv(weights, window, groups):
            sums = [("mac", names, (_float64(weights), _window(window), groups, *_datapath(step, count)))]
        case Pool("sum", window):
            ones = np.ones((channels, *window.kernel, 1))
            sums = [("mac", names, (ones, _window(window), channels, *_datapath(step, count)))]
        case Sum(gains):
            sums = [("term", (name,), (_float64(gain[None, None]),)) for name, gain in zip(names, gains, strict=True)]
        case Product():
            sums = [("times", names, ())]
        case Transform(axis=axis, matrix=matrix):
            sums = [("transformed", names, (_float64(matrix), axis))]
        case Shrink(gains, thresholds):
            sums = [("shrunk", (name,), (_float64(gains[k]), _float64(thresholds[k]))) for k, name in enumerate(names)]
        case Lookup(series=Series() as series):
            picks = [_series(series, names)]
        case Pool(_, window):
            picks = [("pool", names, (_window(window), True))]
        case Lookup(table, first):
            picks = [("look_up", names, (_float64(table), first, step.inputs[0].format.precision or 0))]
        case Move():
            picks = _moves(step.op, names)
    shifts = np.broadcast_to(r.shift.ravel(), channels).tolist()
    rules = [_rules(step.format, shift, r.low << shift, r.high << shift, count) for shift in shifts]
    constants = (_float64(r.multiplier), _float64(r.offset), *map(_int64, zip(*rules, strict=True)))
    finish = ("finish", (runner.FRAMES,), (*constants, kernels.ROUNDINGS.index(r.rounding), *r.key))
    for works, calls in ((False, picks), (True, [("start", (), (_float64(step.bias),)), *sums, finish])):
        for kernel, inputs, arguments in calls:
            yield runner.Call(kernel, step.name, step.shape, inputs, arguments, count, works)


def _series(series: Series, names: tuple[str, ...]) -> _Call:
    return "series", names, (_int64(series.coefficients), series_settings(series))


def _moves(move: Move, names: tuple[str, ...]) -> list[_Call]:
    places = np.concatenate([np.arange(start, start + length) for _, start, length in move.runs.tolist()])
    sources = np.repeat(move.runs[:, 0], move.runs[:, 2])
    return [
        ("move", (name,), (_int64(np.where(sources == source, places, -1).reshape(move.shape)),))
        for source, name in enumerate(names)
    ]


def _count_limbs(step: Step) -> int:
    """From the sizes of the operands alone: the judge does not rely on the Program's proofs."""
    r, path = step.requantizer, step.datapath

    def bits(*numbers: object) -> int:
        return max(int(np.max(np.abs(np.array(number, np.float64)))).bit_length() for number in numbers)

    own = [] if isinstance(step.op, Move) else constants_of(step.op)
    inputs = [bits(x.format.low, x.format.high) for x in step.inputs]
    total = max((sum if isinstance(step.op, Product) else max)(inputs) + bits(1, *own) + 28, bits(step.bias))
    if path:
        held = [max(int(each.shift.max()), 0) + bits(each.format.low, each.format.high) + 28 for each in path.registers]
        total = max([total + int(path.lift.max()), *held])
    scaled = max(total + bits(r.multiplier), bits(r.offset), int(r.shift.max()) + bits(r.low, r.high, 2**32))
    return math.ceil((scaled + _SPARE_BITS) / limbs.BITS)


def _datapath(step: Step, count: int) -> tuple[object, ...]:
    path, channels = step.datapath, step.shape[2]
    rules, limits = np.zeros((channels, 2, 6), np.int64), np.zeros((channels, 2, 2, count), np.int64)
    if not path:
        return np.zeros(channels, np.int64), rules, limits, 1, 0
    for place, register in enumerate((path.accumulator, path.products)):
        for channel, shift in enumerate(register.shift.tolist() if register else ()):
            assert register
            ends = (register.format.low, register.format.high)
            low, high = (end << shift if shift > 0 else end >> -shift for end in ends)
            if register.format.wrap:  # no clamp
                low, high = (sign << limbs.BITS * (count - 1) for sign in (-1, 1))
            rules[channel, place], limits[channel, place] = _rules(register.format, shift, low, high, count)
    return _int64(path.lift), rules, limits, path.group, kernels.ROUNDINGS.index(path.rounding)


def _rules(format: Format, shift: int, low: int, high: int, count: int) -> _Rules:
    """As wide_kernels.py lists them, and the two limits in limbs."""
    least = format.mantissa + shift + 1 if isinstance(format, Minifloat) and not format.subnormals else 0
    rules = [1, max(shift, 0), format.precision or 0, least, (format.bits + shift) * format.wrap, format.signed]
    top = limbs.BITS * (count - 1)
    return rules, [
        [*(end >> place & limbs.MASK for place in range(0, top, limbs.BITS)), end >> top] for end in (low, high)
    ]


def _window(window: Window) -> Array:
    return _int64([window.kernel, window.stride, window.dilation, window.pads[:2]])


def _int64(constant: object) -> Array:
    return np.array(constant, np.int64, order="C")


def _float64(constant: Array) -> Array:
    return np.array(constant, np.float64, order="C")
