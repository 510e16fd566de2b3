"""The ways to build each step, with the cycles and the multipliers that they take."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Conv, Lookup, Move, Pool, Product, Shrink, Transform, is_fixed
from bittrue.graphs.program import Step
from bittrue.hdl.arithmetic import Factor
from bittrue.hdl.datapath import group_size
from bittrue.hdl.external import Feed
from bittrue.hdl.requantizer import Requantization
from bittrue.hdl.stages.base import Stage
from bittrue.hdl.stages.butterfly import ButterflyStage, takes_butterflies
from bittrue.hdl.stages.filter import FilterStage
from bittrue.hdl.stages.move import MoveStage
from bittrue.hdl.stages.pointwise import PointwiseStage, WireStage, gain_factors
from bittrue.hdl.stages.series import SeriesStage, series_foldings, series_of
from bittrue.hdl.stages.shrink import ShrinkStage, gain_factor
from bittrue.hdl.stages.transform import TransformStage
from bittrue.hdl.stages.windowed import WindowedStage, can_pack, stored_format
from bittrue.hdl.sweep import Geometry, Sweep, least_lanes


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
        return step.shape[:2] == (1, 1) and weight_bits(step) > self.on_chip_bits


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


def list_foldings(step: Step, options: Options) -> list[Folding]:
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


def _packs(step: Step, options: Options) -> bool:
    """Only sums that read the same values can share a multiplier."""
    shares = _is_learnt(step) and Geometry.of(step).outputs > 1
    return bool(shares and options.dsp and can_pack(step, options.dsp))


def _is_learnt(step: Step) -> bool:
    return isinstance(step.op, Conv) and not step.op.fixed


def weight_bits(step: Step) -> int:
    op, format = step.op, step.weight_format
    return op.weights.size * format.bits if isinstance(op, Conv) and not op.fixed and format else 0
