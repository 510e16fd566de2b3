"""Spreads a budget of multipliers over the steps of a Program, sizes the FIFOs, and predicts the result."""

import bisect
import math
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bittrue.graphs.errors import InputError
from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import Conv, Move, Pool, Product
from bittrue.graphs.program import Program, Step
from bittrue.graphs.rounding import Rounding
from bittrue.hdl.arithmetic import Factor, code_bits
from bittrue.hdl.memories import Fifo
from bittrue.hdl.requantizer import Requantization
from bittrue.hdl.stages.base import HANDSHAKE, Stage
from bittrue.hdl.stages.move import MoveStage
from bittrue.hdl.stages.pointwise import PointwiseStage, WireStage, gain_factors
from bittrue.hdl.stages.windowed import WindowedStage
from bittrue.hdl.sweep import Geometry, Sweep

DEFAULT_MULTIPLIERS = 64
"""The budget when none is given, unless four times the minimum is more."""
MAX_MULTIPLIERS = 2**14
"""More than the DSP blocks of the largest FPGAs."""
MAX_WEIGHT_BITS = 2**29
"""More than the block RAM of the largest FPGAs."""


@dataclass(frozen=True)
class Folding:
    """One way to build a step, with the cycles that it takes for a frame."""

    cycles: int
    multipliers: int
    sweep: Sweep | None = None


@dataclass(frozen=True, eq=False)
class Design:
    """A Program with everything decided that its circuit needs. A frame takes `period` cycles.

    `at_limit` says that no number of multipliers would make it faster.
    """

    program: Program
    period: int
    foldings: tuple[Folding, ...]
    stages: tuple[Stage, ...]
    at_limit: bool

    @property
    def multipliers(self) -> int:
        return sum(folding.multipliers for folding in self.foldings)

    @cached_property
    def fifo_depths(self) -> dict[Stage, list[int]]:
        """For each input of each stage, room for the values that arrive while the stage waits for its other inputs."""
        starts = {source.tensor.name: 0.0 for source in self.program.inputs}
        depths = {}
        for stage in self.stages:
            ready = [starts[x.name] + lead for x, lead in zip(stage.inputs, stage.leads, strict=True)]
            start = max(ready)
            if any(start - Fifo.LATENCY < time < start for time in ready):
                start += Fifo.LATENCY  # a FIFO cannot delay by less
            depths[stage] = [
                math.ceil((start - time + HANDSHAKE) * x.size / self.period) + 1 if time < start else 0
                for x, time in zip(stage.inputs, ready, strict=True)
            ]
            starts[stage.step.name] = start + stage.lag
        return depths

    def stage_memory_bits(self, stage: Stage) -> int:
        fifos = zip(self.fifo_depths[stage], stage.inputs, strict=True)
        return stage.memory_bits + sum(depth * code_bits(x) for depth, x in fifos)

    @property
    def memory_bits(self) -> int:
        return sum(map(self.stage_memory_bits, self.stages))

    @cached_property
    def latency(self) -> int:
        """Cycles from the first input value of a lone frame to its last output value, both counted."""
        times = {source.tensor.name: np.arange(source.tensor.size) for source in self.program.inputs}
        for stage in self.stages:
            fifos = zip(self.fifo_depths[stage], stage.inputs, strict=True)
            times[stage.step.name] = stage.departures([times[x.name] + Fifo.LATENCY * bool(n) for n, x in fifos])
        return max(int(times[port.tensor][-1]) for port in self.program.outputs) + 1


def _check_formats(program: Program) -> None:
    ports = [*(source.tensor for source in program.inputs), *(program.tensors[port.tensor] for port in program.outputs)]
    problems = [(x.name, f"a port of {x.format}") for x in ports if getattr(x.format, "zero", 0)]
    problems += [(x.name, str(x.format)) for x in program.tensors.values() if x.format.precision or x.format.wrap]
    for step in program.steps:
        weights = step.weight_format
        if weights and (weights.precision or weights.bits < Fixed.holding(weights.low, weights.high).bits):
            problems.append((step.name, f"{weights} weights"))
        if not step.is_exact or not step.fits_words or step.requantizer.rounding is Rounding.STOCHASTIC:
            problems.append((step.name, "its datapath"))
    if problems:
        raise InputError("{!r} cannot be built, because of {}. Use plain fixed point.".format(*problems[0]))


def plan(program: Program, *, multipliers: int | None = None, cycles: int | None = None) -> Design:
    """The fastest design within `multipliers`, or else the smallest that takes at most `cycles` for a frame."""
    _check_formats(program)
    convs = [(s.op, s.weight_format) for s in program.steps if isinstance(s.op, Conv) and s.weight_format]
    weight_bits = sum(op.weights.size * format.bits for op, format in convs)
    if weight_bits > MAX_WEIGHT_BITS:
        raise InputError(
            f"The weights take {weight_bits:,} bits, and a design keeps at most {MAX_WEIGHT_BITS:,} on the chip. "
            "Use fewer bits or a smaller network."
        )
    options = [_foldings(step) for step in program.steps]
    largest = max(tensor.size for tensor in program.tensors.values())

    def choose(period: int) -> list[Folding]:
        return [next(folding for folding in foldings if folding.cycles <= period) for foldings in options]

    def cost(period: int) -> int:
        return sum(folding.multipliers for folding in choose(period))

    fastest, slowest = (max([largest, *(foldings[end].cycles for foldings in options)]) for end in (-1, 0))

    def fastest_within(budget: int) -> int:
        return fastest + bisect.bisect_left(range(fastest, slowest), True, key=lambda period: cost(period) <= budget)

    minimum = cost(slowest)
    if cycles is None:
        budget = max(DEFAULT_MULTIPLIERS, 4 * minimum) if multipliers is None else multipliers
        if budget < minimum:
            raise InputError(f"This network needs at least {minimum} multipliers, not {budget}. Raise --multipliers.")
        if budget > MAX_MULTIPLIERS:
            raise InputError(f"A design has at most {MAX_MULTIPLIERS} multipliers, not {budget}. Lower --multipliers.")
        cycles = fastest_within(budget)
    elif cycles < (least := fastest_within(MAX_MULTIPLIERS)):
        raise InputError(
            f"That frame rate leaves {cycles:,} cycles for a frame, and this network takes at least {least:,}. "
            "Lower --fps or raise --clock."
        )
    foldings = tuple(choose(cycles))
    period = max([largest, *(folding.cycles for folding in foldings)])
    stages = (_stage(k, step, period, f.sweep) for k, (step, f) in enumerate(zip(program.steps, foldings, strict=True)))
    return Design(program, period, foldings, tuple(stages), at_limit=period == fastest)


def identifier(text: str) -> str:
    """The part of anyone's text that is safe in a name, in Verilog and on any file system."""
    return "_".join(re.findall(r"[a-z0-9]+", text.lower()))[-40:].strip("_")


def _foldings(step: Step) -> list[Folding]:
    """From the cheapest to the fastest, without those that cost more than a faster one."""
    factors = [Factor("multiplier", step.requantizer.multiplier), *gain_factors(step)]
    fixed = sum(factor.multipliers for factor in factors) + isinstance(step.op, Product)
    if not isinstance(step.op, Conv | Pool):
        return [Folding(step.output.size, fixed)]
    foldings: list[Folding] = []
    # Among equally many lanes, reads that stay in step with the pixels need no rotator, and fewer banks less RAM.
    for sweep in sorted(
        Geometry.of(step).sweeps(), key=lambda s: (s.lanes, s.geometry.channels % s.banks > 0, s.banks)
    ):
        if not foldings or sweep.cycles < foldings[-1].cycles:
            foldings.append(Folding(sweep.cycles, fixed + sweep.lanes * isinstance(step.op, Conv), sweep))
    return foldings


def _stage(number: int, step: Step, period: int, sweep: Sweep | None) -> Stage:
    name = f"l{number}_{identifier(step.name) or 'layer'}"
    if sweep:
        return WindowedStage(name, step, period, sweep)
    if not isinstance(step.op, Move):
        return PointwiseStage(name, step, period)
    if [x.size for x in step.inputs] != [step.output.size] or step.op.runs.tolist() != [[0, 0, step.output.size]]:
        return MoveStage(name, step, period)
    return (PointwiseStage if Requantization(step).latency else WireStage)(name, step, period)
