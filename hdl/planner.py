"""Spreads a budget of multipliers over the steps of a Program, sizes the FIFOs, and predicts the result."""

import bisect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Conv, Lookup, Move, Pool, Product, Shrink, Transform, is_fixed
from bittrue.graphs.program import Program, Step
from bittrue.hdl.arithmetic import Factor, code_bits, code_shape
from bittrue.hdl.datapath import group_size
from bittrue.hdl.external import Feed
from bittrue.hdl.latency import predict_latency
from bittrue.hdl.memories import Fifo, Image
from bittrue.hdl.ports import axis_ports
from bittrue.hdl.reloading import MisfitError, require_fit, require_same_structure, with_room
from bittrue.hdl.requantizer import Requantization
from bittrue.hdl.stages.base import HANDSHAKE, Stage
from bittrue.hdl.stages.butterfly import ButterflyStage, takes_butterflies
from bittrue.hdl.stages.filter import FilterStage
from bittrue.hdl.stages.move import MoveStage
from bittrue.hdl.stages.pointwise import PointwiseStage, WireStage, gain_factors
from bittrue.hdl.stages.series import SeriesStage, series_foldings, series_of
from bittrue.hdl.stages.shrink import ShrinkStage, gain_factor
from bittrue.hdl.stages.transform import TransformStage
from bittrue.hdl.stages.unrolled import UnrolledStage, check_unrollable
from bittrue.hdl.stages.windowed import WindowedStage, can_pack, stored_format
from bittrue.hdl.sweep import Geometry, Sweep, least_lanes

DEFAULT_MULTIPLIERS = 64
"""The budget when none is given, unless four times the minimum is more."""
MAX_MULTIPLIERS = 2**14
"""More than the DSP blocks of the largest FPGAs."""
MAX_WEIGHT_BITS = 2**29
"""More than the block RAM of the largest FPGAs."""


@dataclass(frozen=True)
class Options:
    """What shapes a circuit besides its speed. docs/hardware.md describes each.

    `dsp` has the operand widths of the blocks into which to pack two products, if any.
    """

    load_weights: bool = False
    stream_bits: int | None = None
    dsp: tuple[int, int] | None = None
    on_chip_bits: int = 2**24
    memory_bits: int = 128
    memory_latency: int = 64
    unroll: bool = False

    def __post_init__(self) -> None:
        for option, bits in ("--stream-bits", self.stream_bits), ("--memory-bits", self.memory_bits):
            if bits not in (None, *(8 << k for k in range(8))):
                raise InputError(f"{option} is {bits}. Give a power of two from 8 to 1024.")
        if not 1 <= self.memory_latency <= 2048:
            raise InputError(f"--memory-latency is {self.memory_latency}. Give 1 to 2048 cycles.")
        if self.on_chip_bits < 0:
            raise InputError(f"--on-chip-bits is {self.on_chip_bits}. Give 0 or more.")

    def is_outside(self, step: Step) -> bool:
        """Whether it is a dense layer with too many weights to keep on the chip."""
        return step.shape[:2] == (1, 1) and _weight_bits(step) > self.on_chip_bits


@dataclass(frozen=True)
class Folding:
    """One way to build a step: the cycles that it takes for a frame, and what makes its `Stage`.

    `build` takes the stage's name, the step and the period.
    """

    cycles: int
    multipliers: int
    build: Callable[[str, Step, int], Stage]
    sweep: Sweep | None = None
    feed: Feed | None = None


@dataclass(frozen=True, eq=False)
class Design:
    """A Program with everything decided that its circuit needs. A frame takes `period` cycles.

    `at_limit` says that no number of multipliers would make it faster. No design has fewer than `minimum`.
    `request` is what `plan` was asked for.
    """

    program: Program
    period: int
    foldings: tuple[Folding, ...]
    stages: tuple[Stage, ...]
    at_limit: bool
    minimum: int
    options: Options
    request: dict[str, int | None]

    @property
    def feeds(self) -> list[Feed]:
        return [stage.feed for stage in self.stages if stage.feed]

    @property
    def loads(self) -> bool:
        return self.options.load_weights and any(stage.roms for stage in self.stages)

    def images(self, program: Program) -> tuple[dict[str, Image], list[bytes]]:
        """The memories' contents with which this circuit computes `program`: on the chip by name, and outside it.

        Raises `MisfitError`, naming the layer, if there are none.
        """
        require_same_structure(program, self.program)
        images: dict[str, Image] = {}
        outside = []
        for stage, step in zip(self.stages, program.steps, strict=True):
            try:
                require_fit(code_shape(step.output), code_shape(stage.step.output), "its outputs")
                if isinstance(step.op, Lookup | Pool):  # a table's ends, and the padding of a maximum, are built in
                    [new], [old] = step.inputs, stage.step.inputs
                    require_fit(new.low < old.low or new.high > old.high, False, "a wider range of inputs")
                images |= stage.images(step)
            except MisfitError as error:
                raise MisfitError(f"Layer {step.name!r} does not fit the design: {error}.") from error
            if stage.feed:
                outside.append(stage.feed.to_bytes(images.pop(f"{stage.name}_weights")))
        return images, outside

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

    def rams(self, stage: Stage) -> list[tuple[int, int]]:
        """The depth and width of a stage's own, and of the FIFOs before it."""
        fifos = zip(self.fifo_depths[stage], stage.inputs, strict=True)
        return [*stage.rams, *((depth, code_bits(x)) for depth, x in fifos if depth)]

    def stage_memory_bits(self, stage: Stage) -> int:
        return sum(depth * width for depth, width in self.rams(stage) + stage.roms)

    @property
    def memory_bits(self) -> int:
        return sum(map(self.stage_memory_bits, self.stages))

    @cached_property
    def latency(self) -> int:
        """Cycles from the first input value of a lone frame to its last output value, both counted."""
        if self.options.unroll:
            return sum(stage.latency for stage in self.stages) + 1
        return predict_latency(self.program, self.fifo_depths)


def plan(
    program: Program, *, multipliers: int | None = None, cycles: int | None = None, options: Options | None = None
) -> Design:
    """The fastest design within `multipliers`, or else the smallest that takes at most `cycles` for a frame."""
    options, request = options or Options(), {"multipliers": multipliers, "cycles": cycles}
    if options.unroll:
        return _unroll(program, options, request)
    axis_ports(program, options.stream_bits)  # refuses a stream that is too narrow
    weight_bits = sum(_weight_bits(step) for step in program.steps if not options.is_outside(step))
    if weight_bits > MAX_WEIGHT_BITS:
        raise InputError(
            f"The weights take {weight_bits:,} bits, and a design keeps at most {MAX_WEIGHT_BITS:,} on the chip. "
            "Use fewer bits or a smaller network."
        )
    if options.load_weights:
        program = with_room(program)
    choices = [_foldings(step, options) for step in program.steps]
    largest = max(tensor.size for tensor in program.tensors.values())
    # The layers whose weights are outside share one port, which gives a beat a cycle.
    floor = max(largest, sum(max(f.feed.beats if f.feed else 0 for f in foldings) for foldings in choices))

    def choose(period: int) -> list[Folding]:
        return [next(folding for folding in foldings if folding.cycles <= period) for foldings in choices]

    def cost(period: int) -> int:
        return sum(folding.multipliers for folding in choose(period))

    fastest, slowest = (max([floor, *(foldings[end].cycles for foldings in choices)]) for end in (-1, 0))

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
    period = max([largest, sum(f.feed.beats for f in foldings if f.feed), *(folding.cycles for folding in foldings)])
    stages = (foldings[k].build(_name(k, step), step, period) for k, step in enumerate(program.steps))
    return Design(program, period, foldings, tuple(stages), period <= fastest, minimum, options, request)


def _unroll(program: Program, options: Options, request: dict[str, int | None]) -> Design:
    if options != Options(unroll=True) or any(value is not None for value in request.values()):
        raise InputError("--unroll fixes the circuit's speed, ports and weights. Leave out the options that set them.")
    check_unrollable(program)
    stages = tuple(UnrolledStage(_name(k, step), step, 1) for k, step in enumerate(program.steps))
    counts = (stage.requantization.factor.multipliers * stage.step.output.size for stage in stages)
    foldings = tuple(Folding(1, count, UnrolledStage) for count in counts)
    return Design(program, 1, foldings, stages, False, sum(f.multipliers for f in foldings), options, request)


def _name(number: int, step: Step) -> str:
    return f"l{number}_{identifier(step.name) or 'layer'}"


def identifier(text: str) -> str:
    """The part of anyone's text that is safe in a name, in Verilog and on any file system."""
    return "_".join(re.findall(r"[a-z0-9]+", text.lower()))[-40:].strip("_")


def _packs(step: Step, options: Options) -> bool:
    """Only sums that read the same values can share a multiplier."""
    shares = _is_learnt(step) and Geometry.of(step).outputs > 1
    return bool(shares and options.dsp and can_pack(step, options.dsp))


def _is_learnt(step: Step) -> bool:
    return isinstance(step.op, Conv) and not step.op.fixed


def _weight_bits(step: Step) -> int:
    op, format = step.op, step.weight_format
    return op.weights.size * format.bits if isinstance(op, Conv) and not op.fixed and format else 0


def _foldings(step: Step, options: Options) -> list[Folding]:
    """From the cheapest to the fastest, without those that cost more than a faster one."""
    scaling, size = Factor("multiplier", step.requantizer.multiplier).multipliers, step.output.size

    def shared_out(terms: int, each: int, kind: Callable[..., Stage]) -> list[Folding]:
        """Lanes of `each` multipliers take the terms of one sum."""
        return [Folding(size * -(-terms // n), scaling + each * n, partial(kind, lanes=n)) for n in least_lanes(terms)]

    match step.op:
        case Conv() | Pool():
            return _windowed_foldings(step, options, scaling)
        case Transform() if takes_butterflies(step):
            return [Folding(size, scaling, ButterflyStage)]
        case Transform(kind, matrix=matrix):
            return shared_out(matrix.shape[1], kind == "dct", TransformStage)
        case Shrink():
            return shared_out(len(step.inputs), gain_factor(step).multipliers, ShrinkStage)
        case Lookup() if series_of(step):
            return [Folding(n, scaling + own, partial(SeriesStage, cycles=n)) for n, own in series_foldings(step)]
        case Move(runs):
            if [x.size for x in step.inputs] != [size] or runs.tolist() != [[0, 0, size]]:
                return [Folding(size, scaling, MoveStage)]
            return [Folding(size, scaling, PointwiseStage if Requantization(step).latency else WireStage)]
    own = sum(factor.multipliers for factor in gain_factors(step)) + isinstance(step.op, Product)
    return [Folding(size, scaling + own, PointwiseStage)]


def _windowed_foldings(step: Step, options: Options, scaling: int) -> list[Folding]:
    foldings: list[Folding] = []
    kind, packs = FilterStage if is_fixed(step.op) else WindowedStage, _packs(step, options)
    sweeps = list(Geometry.of(step).sweeps(paired=packs))
    if isinstance(step.op, Conv) and (group := group_size(step)) < step.op.weights[0].size:
        sweeps = [sweep for sweep in sweeps if group % sweep.terms == 0]
    if isinstance(step.op, Pool):  # a maximum has no tree
        sweeps = [sweep for sweep in sweeps if sweep.terms == 1]
    bits = stored_format(step).bits if options.is_outside(step) else 0
    if bits:  # idle lanes would waste the memory's bandwidth
        sweeps = [s for s in sweeps if s.window_cycles * s.lanes <= 1.01 * step.macs and not s.rest]
    # Among equally many lanes, reads that stay in step with the pixels need no rotator, and fewer banks less RAM.
    for sweep in sorted(sweeps, key=lambda s: (s.lanes, s.geometry.channels % s.banks > 0, s.banks)):
        if not foldings or sweep.cycles < foldings[-1].cycles:
            sizes = sweep.window_cycles, sweep.lanes * bits, options.memory_bits, options.memory_latency
            feed = Feed(*sizes) if bits else None
            build = partial(kind, sweep=sweep, packed=packs and sweep.sums > 1, feed=feed)
            foldings.append(Folding(sweep.cycles, scaling + sweep.lanes * _is_learnt(step), build, sweep, feed))
    return foldings
