"""What the Chebyshev pipeline costs and how exact it is, alone or as the unit for one function."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from amaranth import Shape

from bittrue.graphs.chebyshev import MAX_DEGREE, MAX_FRACTION, MAX_LANES, Iteration, Series, choose_lanes
from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike
from bittrue.graphs.formats import MAX_BITS, Fixed, parse_format
from bittrue.graphs.ops import Array, Lookup
from bittrue.graphs.plan import check_known
from bittrue.graphs.ports import Port
from bittrue.graphs.program import Input, Program, Requantizer, Step, Tensor
from bittrue.graphs.progress import progress
from bittrue.graphs.whole import narrowest
from bittrue.hdl.chebyshev import iteration_flow, series_flow
from bittrue.hdl.dataflow import Schedule
from bittrue.sim.functions import Target, fit_series, memory_bits, size_in_bits, smallest_series, table_bits

Numbers = int | Iterable[int] | None

FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": lambda x: x * math.erfc(-x / math.sqrt(2)) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "exp": np.exp,
    "decay": lambda x: np.exp(-x),
    "lrn": lambda x: (1 + x) ** -0.75,
}
FRAME = 256
"""The values in one frame of a unit that is written alone."""

_UNSIGNED = ("decay", "lrn")
_INTEGER_BITS = 4
_MAX_INPUT_BITS = 20
_MAX_POLYNOMIAL_BITS = 18
_MAX_SCALE = 100
_MAX_CIRCUITS = 256
_EVERY_X_FRACTION = 16


@dataclass(frozen=True)
class Unit:
    """One circuit. Errors are in steps of its results. It takes a value every `interval` cycles.

    For the iteration alone, `guard_bits` are the lowest of its `bits`, to be dropped for an error of at most one step.
    For a function they are what the iteration has beyond the bits of a place in a segment.
    """

    bits: int
    degree: int
    lanes: int
    guard_bits: int
    max_error: float
    rms_error: float
    multipliers: int
    interval: int
    latency_cycles: int
    segments: int | None = None
    memory_bits: int | None = None
    table_bits: int | None = None
    input: str | None = None
    result: str | None = None
    chosen: bool = False


@dataclass(frozen=True)
class ChebyshevResult:
    """`written` is the circuit in `directory`, whose top module is `top`."""

    function: str | None
    units: tuple[Unit, ...]
    written: Unit | None = None
    directory: str | None = None
    top: str | None = None


def chebyshev(
    function: str | Callable[[Any], Any] | None = None,
    *,
    degree: Numbers = None,
    lanes: Numbers = None,
    bits: Numbers = None,
    multipliers: int | None = None,
    input: str | None = None,
    result: str | None = None,
    directory: PathLike | None = None,
    name: str = "chebyshev",
) -> ChebyshevResult:
    """A circuit for each `degree`, number of `lanes` and width in `bits`, on at most so many `multipliers`.

    Without a `function`, each is the iteration alone. With one, by name or as your own function of a number or an
    array, each is a unit from the format `input` to the format `result` that errs by at most one step.
    The chosen circuit is written to `directory`, if that is given. docs/chebyshev.md has the defaults.
    """
    degrees, lane_counts = _numbers(degree, "--degree", 1, MAX_DEGREE), _numbers(lanes, "--lanes", 1, MAX_LANES)
    if multipliers is not None and multipliers < 1:
        raise InputError(f"--multipliers is {multipliers}. Give at least 1.")
    if function is None:
        if input is not None or result is not None:
            raise InputError("--input and --result are the formats of a function. Name one, such as tanh.")
        label, widths = None, _numbers(bits, "--bits", 3, MAX_FRACTION + 2) or [18]
        degrees = degrees or [8, 16, 32]
    else:
        if bits is not None and input is not None and result is not None:
            raise InputError("--input and --result already give both widths. Leave out --bits.")
        label = function.strip().lower() if isinstance(function, str) else getattr(function, "__name__", "function")
        formats = _format(input, "--input", _MAX_INPUT_BITS), _format(result, "--result", MAX_BITS)
        widths = _numbers(bits, "--bits", 2, MAX_BITS) or [next((format.bits for format in formats if format), 16)]
    if math.prod(len(numbers) or 1 for numbers in (widths, degrees, lane_counts)) > _MAX_CIRCUITS:
        raise InputError(f"That is more than {_MAX_CIRCUITS} circuits. Give fewer of --degree, --lanes and --bits.")
    if directory is not None and (len(widths) > 1 or (function is None and len(degrees) > 1)):
        raise InputError(f"One circuit can be written. Give one value for --bits{' and --degree' * (not function)}.")

    with progress("Trying circuits"):
        if function is None:
            units = [u for w in widths for k in degrees for u in _iterations(k, w, lane_counts, multipliers)]
        else:
            if named := isinstance(function, str):
                check_known(str(label), FUNCTIONS, "function")
            apply = FUNCTIONS[str(label)] if isinstance(function, str) else function
            jobs = [_Job.of(apply, not (named and label in _UNSIGNED), width, *formats) for width in widths]
            fits = {job: job.fits(degrees, lane_counts or [1]) for job in jobs}
            units = [
                replace(job.describe(series, multipliers), chosen=series is min(found, key=size_in_bits))
                for job, found in fits.items()
                for series in found
            ]
    if directory is None:
        return ChebyshevResult(label, tuple(units))

    from bittrue.hardware import write_verilog  # slow to import

    if function is None:
        job, series = _polynomial(next(unit for unit in units if unit.chosen))
    else:
        job, series = jobs[0], min(fits[jobs[0]], key=size_in_bits)
    written = replace(job.describe(series, multipliers), chosen=True)
    design = write_verilog(job.program(series), directory, multipliers=written.multipliers, name=name)
    return ChebyshevResult(label, tuple(units), written, design.directory, design.top)


def _numbers(given: Numbers, option: str, least: int, most: int) -> list[int]:
    numbers = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    for number in numbers:
        if not (isinstance(number, int | np.integer) and least <= number <= most):
            raise InputError(f"{option} is {number!r}. Give whole numbers from {least} to {most}.")
    return sorted(set(map(int, numbers)))


def _format(text: str | None, option: str, most: int) -> Fixed | None:
    if text is None:
        return None
    format = parse_format(text)
    if not isinstance(format, Fixed) or format.fraction is None or format.wrap or format.bits > most:
        raise InputError(f"{option} is {text}. Give fixed point of up to {most} bits with its fraction, as in s16.12.")
    return format


def _iterations(degree: int, bits: int, lane_counts: list[int], multipliers: int | None) -> list[Unit]:
    """The rule chooses, among `lane_counts` if there are any."""
    chosen = choose_lanes(degree, multipliers, lane_counts or None)
    one, units = 1 << bits - 2, []
    if bits - 2 <= _EVERY_X_FRACTION:
        x = np.arange(-one, one + 1)
    else:
        x = np.random.default_rng(0).integers(-one, one + 1, 2**_EVERY_X_FRACTION)
    ends = one - np.arange(min(one, 2**14))  # where the errors are greatest
    exact = np.cos(np.arange(degree + 1)[:, None] * np.arccos((tried := np.concatenate([x, ends, -ends])) / one)) * one
    for lanes in lane_counts or sorted({1, 2, 3, 8, chosen}):
        iteration = Iteration(degree, lanes, bits - 2)
        errors = iteration(tried) - exact
        worst, rms = float(abs(errors).max()), _rms(errors[:, : len(x)])
        guard = math.ceil(math.log2(2 * worst)) if worst > 1 else 0
        schedule = Schedule.quickest(iteration_flow(iteration), multipliers)
        units.append(Unit(bits, degree, lanes, guard, worst, rms, *_speed(schedule), chosen=lanes == chosen))
    return units


def _rms(errors: Array) -> float:
    return math.sqrt(np.square(errors).mean())


def _speed(schedule: Schedule) -> tuple[int, int, int]:
    return len(schedule.turns), schedule.interval, schedule.latency


@dataclass(frozen=True)
class _Job:
    """A function between two formats."""

    input: Fixed
    result: Fixed
    target: Target

    @classmethod
    def of(cls, function: Callable[[Any], Any], signed: bool, bits: int, x: Fixed | None, y: Fixed | None) -> Self:
        """A format that is not given has `bits`: the input's with four integer bits, the result's as it needs."""
        x = x or Fixed(min(bits, _MAX_INPUT_BITS), signed, min(bits, _MAX_INPUT_BITS) - _INTEGER_BITS)
        codes = range(x.low, x.high + 1)
        values = _evaluate(function, np.array(codes) * _scale(x))
        finite = values[np.isfinite(values)]
        if not finite.size:
            raise InputError(f"The function is not a number for any input of {x}. Give another --input.")
        if not y:
            signed, integer_bits = bool(finite.min() < 0), math.ceil(math.log2(abs(finite).max() or 1))
            y = Fixed(bits, signed, min(max(bits - signed - integer_bits, -_MAX_SCALE), _MAX_SCALE))
        return cls(x, y, Target(lambda _: values / _scale(y), codes, y.low, y.high))

    def fits(self, degrees: list[int], lane_counts: list[int]) -> list[Series]:
        if not degrees:
            smallest = smallest_series(self.target)
            degrees = sorted({1, 2, 3, 4, smallest.iteration.degree if smallest else 1})
        fits = [fit_series(self.target, degree, lanes) for degree in degrees for lanes in lane_counts]
        if not any(fits):
            raise InputError(f"No series comes within one step of {self.result}. Lower --bits or --degree.")
        return [series for series in fits if series]

    def describe(self, series: Series, multipliers: int | None) -> Unit:
        target, iteration = self.target, series.iteration
        errors = target.errors(series)
        schedule = Schedule.densest(series_flow(series, Shape(self.input.bits, self.input.signed)), multipliers)
        return Unit(
            self.result.bits,
            iteration.degree,
            iteration.lanes,
            series.guard_bits,
            float(abs(errors).max()),
            _rms(errors),
            *_speed(schedule),
            segments=len(series.coefficients),
            memory_bits=memory_bits(series),
            table_bits=table_bits(target.codes, target.low, target.high),
            input=str(self.input),
            result=str(self.result),
        )

    def program(self, series: Series) -> Program:
        x, y = self.input.at(None), self.result.at(None)
        tensor = Tensor("x", (1, 1, FRAME), x, _scale(self.input), x.low, x.high)
        lookup = Lookup(narrowest(series(np.arange(x.low, x.high + 1))), x.low, series)
        step = Step("y", lookup, (tensor,), Requantizer(y.low, y.high), y, _scale(self.result))
        return Program((Input(Port("x", "x", (FRAME,)), tensor),), (step,), (Port("y", "y", (FRAME,)),))


def _scale(format: Fixed) -> float:
    assert format.scale
    return format.scale


def _evaluate(function: Callable[[Any], Any], x: Array) -> Array:
    def one(number: np.float64) -> Any:
        try:
            return function(number)
        except (ValueError, ZeroDivisionError):  # as `math` says that a number is outside the domain
            return np.nan

    with np.errstate(all="ignore"):
        try:
            values = np.asarray(function(x.copy()))
        except (TypeError, ValueError):
            values = np.array([one(number) for number in x])
    if values.dtype.kind not in "biuf" or values.shape not in ((), x.shape):
        raise InputError("The function must give one real number for each number that it is given.")
    return np.broadcast_to(values.astype(np.float64), x.shape)


def _polynomial(unit: Unit) -> tuple[_Job, Series]:
    """T[degree] as a series of one term and one segment. So code n stands for the middle of its step."""
    fraction = unit.bits - 2
    if fraction > _MAX_POLYNOMIAL_BITS:
        raise InputError(f"The iteration alone can be written with --bits of up to {_MAX_POLYNOMIAL_BITS + 2}.")
    x, y, one = Fixed(fraction, True, fraction - 1), Fixed(unit.bits, True, fraction), 1 << fraction
    coefficients = np.eye(unit.degree + 1, dtype=np.int64)[-1:]
    series = Series(Iteration(unit.degree, unit.lanes, fraction), coefficients, x.low, fraction, 0, y.low, y.high)
    codes = range(x.low, x.high + 1)
    target = Target(lambda n: np.cos(unit.degree * np.arccos((2 * n + 1) / one)) * one, codes, y.low, y.high)
    return _Job(x, y, target), series
