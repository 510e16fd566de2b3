"""What all stages share: a model of their timing, and the way from their sums to their output stream.

Buffers are sized from one schedule, in which a frame starts every `period` cycles and every stream spreads its values
evenly over that time. A stage waits only for data or for room, so with room enough for that schedule it runs at least
as fast, and no pattern of stalls can make it deadlock.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from amaranth import Module, Shape, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bittrue.graphs.ops import Array
from bittrue.graphs.program import Step, Tensor
from bittrue.hdl.arithmetic import code_bits, code_shape
from bittrue.hdl.external import Feed
from bittrue.hdl.memories import Fifo, Image
from bittrue.hdl.requantizer import Requantization, Requantizer

HANDSHAKE = 4
"""Cycles allowed for the news of a value, or of room for one, to pass through registered flags."""


class Stage(ABC):
    """The plan for one step's circuit, at `period` cycles a frame. `name` is a Verilog identifier."""

    burst = 1
    """How many sums are finished at once."""
    spacing = 1
    """The fewest cycles from one burst to the next."""
    feed: Feed | None = None
    """Its weights, if they come from outside the chip. They are then one more input, the last."""

    def __init__(self, name: str, step: Step, period: int) -> None:
        self.name, self.step, self.period = name, step, period
        self.inputs: tuple[Tensor, ...] = step.inputs

    def payload(self, tensor: Tensor) -> Shape:
        """What one beat of its streams carries."""
        return code_shape(tensor)

    @cached_property
    def requantization(self) -> Requantization:
        return Requantization(self.step)

    @property
    @abstractmethod
    def sum_latency(self) -> int:
        """Cycles from reserving room for a burst to its first sum."""

    @property
    def latency(self) -> int:
        """Cycles from reserving room for a burst to its first code at the output."""
        return self.sum_latency + self.requantization.latency + Fifo.LATENCY

    @property
    def leads(self) -> Sequence[float]:
        """In the schedule, how long before the stage starts a frame each input must start it."""
        return [0] * len(self.inputs)

    @property
    def lag(self) -> float:
        """In the schedule, how long after the stage starts a frame its output does."""
        return self.latency

    @abstractmethod
    def departures(self, arrivals: Sequence[Array]) -> Array:
        """The cycle in which each value of a lone frame leaves, from those in which the inputs' values arrive."""

    @property
    def reaches(self) -> Sequence[Array]:
        """For each input, and each value of the output, the last value that can be taken before work on that begins."""
        return [np.arange(self.step.output.size)] * len(self.inputs)

    @property
    def queue_depth(self) -> int:
        return 2 * self.burst + math.ceil((self.latency + HANDSHAKE) * self.burst / self.spacing)

    @property
    def rams(self) -> list[tuple[int, int]]:
        """Each one's depth and width."""
        return [(self.queue_depth, code_bits(self.step.output))]

    @property
    def roms(self) -> list[tuple[int, int]]:
        return self.requantization.constants.roms

    @property
    def products(self) -> list[tuple[int, int, int]]:
        """Multipliers of its own, for the estimate: the signed widths of both operands, and how many there are."""
        return []

    @property
    def logic(self) -> dict[str, int]:
        """Logic of its own, for the estimate: bits of each kind that estimate.py lists."""
        return {}

    def images(self, step: Step) -> dict[str, Image]:
        """What the ROMs must hold for this circuit to compute `step`: its own, or one with other constants.

        Raises `MisfitError` if no content would do.
        """
        new = self.requantization if step is self.step else Requantization(step, self.step.is_exact)
        return self.requantization.refilled(new).named(f"{self.name}_requantizer")

    @abstractmethod
    def build_sums(self, m: Module, inputs: Sequence[Any], room: Value) -> tuple[Value, Value, Value]:
        """How many sums are begun in this cycle, which takes `room`; whether one is finished; and that sum."""

    def build(self, m: Module, inputs: Sequence[Any], output: Any) -> None:
        """The arithmetic never stalls. Work on a value starts only once its place in the output queue is reserved."""
        m.submodules.requantizer = requantizer = Requantizer(self.requantization, self.name)
        m.submodules.queue = queue = Fifo(self.queue_depth, output.payload.shape())
        room, reserved = Signal(), Signal(range(self.queue_depth + 1))
        begun, valid, total = self.build_sums(m, inputs, room)
        m.d.sync += [
            reserved.eq(reserved + begun - (output.valid & output.ready)),
            room.eq(requantizer.ready & (reserved < self.queue_depth - self.burst)),
        ]
        m.d.comb += [
            requantizer.sum.eq(total),
            requantizer.sum_valid.eq(valid),
            queue.i.payload.eq(requantizer.code),
            queue.i.valid.eq(requantizer.code_valid),
        ]
        wiring.connect(m, queue.o, output)


class StageCircuit(wiring.Component):
    """A stage between streams `i0`, `i1`, ... and `o`, which carry one ordinal a beat, in storage order."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        inputs = {f"i{k}": In(stream.Signature(stage.payload(tensor))) for k, tensor in enumerate(stage.inputs)}
        if stage.feed:
            inputs["weights"] = In(stream.Signature(stage.feed.width))
        super().__init__({**inputs, "o": Out(stream.Signature(stage.payload(stage.step.output)))})
        self.inputs = [getattr(self, name) for name in inputs]

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        self.stage.build(m, [wiring.flipped(port) for port in self.inputs], wiring.flipped(self.o))
        return m


def earliest_starts(available: Array, offsets: Array) -> Array:
    """When jobs start that wait for `available` and follow each other no closer than they do in `offsets`."""
    starts: Array = offsets + np.maximum.accumulate(available - offsets)
    return starts
