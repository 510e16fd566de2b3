"""A Hadamard transform as a chain of butterflies with delay feedback: one line of memory, and a value a cycle."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from amaranth import Module, Mux, Shape, Value, signed
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bittrue.graphs.ops import Array, Transform
from bittrue.graphs.program import Step
from bittrue.hdl.arithmetic import Pipeline, code_shape, named
from bittrue.hdl.loops import Loops
from bittrue.hdl.memories import Fifo
from bittrue.hdl.stages.base import Stage, earliest_starts
from bittrue.hdl.stages.transform import slab_size

_RESULTS = 2
"""The depth of the FIFO after a butterfly: the least that passes a value in every cycle."""


def takes_butterflies(step: Step) -> bool:
    """Padding and cropping would make the streams uneven, and a minifloat's sums would be far wider than its codes."""
    op, x = step.op, step.inputs[0]
    whole = isinstance(op, Transform) and op.kind == "hadamard" and step.shape == x.shape
    return whole and slab_size(step) >= Fifo.LATENCY and not x.format.precision


class Butterfly(wiring.Component):
    """Turns `distance` values and as many more into their sums, and then their differences. `shape` holds both.

    One FIFO keeps the first values until their partners come, and then the differences until the sums have left.
    """

    def __init__(self, distance: int, given: Shape, shape: Shape) -> None:
        self.distance, self.shape = distance, shape
        super().__init__({"i": In(stream.Signature(given)), "o": Out(stream.Signature(shape))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.delay = delay = Fifo(self.distance, self.shape)
        m.submodules.results = results = Fifo(_RESULTS, self.shape)
        partners = Loops(m, (2, self.distance), self.i.valid & self.i.ready, "take").last[0]
        differences = Loops(m, (2, self.distance), results.i.valid & results.i.ready, "give").last[0]
        can_pair = named(m, ~differences & delay.o.valid & results.i.ready, "can_pair")
        due, x, kept = differences | (partners & self.i.valid), self.i.payload, delay.o.payload
        m.d.comb += [
            self.i.ready.eq(Mux(partners, can_pair, delay.i.ready)),
            delay.i.valid.eq(self.i.valid & self.i.ready),
            delay.i.payload.eq(Mux(partners, kept - x, x)),
            delay.o.ready.eq(due & results.i.ready),
            results.i.valid.eq(due & delay.o.valid),
            results.i.payload.eq(Mux(differences, kept, kept + x)),
        ]
        wiring.connect(m, results.o, wiring.flipped(self.o))
        return m


class ButterflyStage(Stage):
    """The levels commute, so the longest delay comes first, where the values are narrowest."""

    @cached_property
    def _levels(self) -> list[tuple[int, Shape]]:
        """Each one's distance in the stream, and what holds its results."""
        assert isinstance(self.step.op, Transform)
        given, size = code_shape(self.inputs[0]), self.step.op.size
        bits = given.width + (not given.signed)
        return [((size >> n) * slab_size(self.step), signed(bits + n)) for n in range(1, size.bit_length())]

    @property
    def sum_latency(self) -> int:
        return 1

    @property
    def leads(self) -> Sequence[float]:
        pace = self.period / self.step.output.size
        return [sum(distance * pace + Fifo.LATENCY for distance, _ in self._levels)]

    @property
    def rams(self) -> list[tuple[int, int]]:
        fifos = [(depth, shape.width) for distance, shape in self._levels for depth in (distance, _RESULTS)]
        return [*super().rams, *fifos]

    @property
    def logic(self) -> dict[str, int]:
        bits = sum(shape.width for _, shape in self._levels)
        return {"lut": 3 * bits, "control": sum(5 * distance.bit_length() for distance, _ in self._levels)}

    @property
    def reaches(self) -> Sequence[Array]:
        return [np.arange(self.step.output.size) + sum(distance + _RESULTS + 2 for distance, _ in self._levels)]

    def departures(self, arrivals: Sequence[Array]) -> Array:
        [times] = arrivals
        for distance, _ in self._levels:
            partners = times.reshape(-1, 2, distance)[:, 1:].repeat(2, axis=1).ravel()
            times = earliest_starts(partners, np.arange(times.size)) + Fifo.LATENCY
        return times + self.latency

    def build_sums(self, m: Module, inputs: Sequence[Any], room: Value) -> tuple[Value, Value, Value]:
        [source] = inputs
        for number, (distance, shape) in enumerate(self._levels):
            m.submodules[f"level{number}"] = level = Butterfly(distance, source.payload.shape(), shape)
            wiring.connect(m, source, level.i)
            source = level.o
        m.d.comb += source.ready.eq(room)
        pipe = Pipeline(m, take := source.valid & room)
        pipe.step(self.requantization.sum_shape, total=source.payload)
        return take, pipe.valid, pipe["total"]
