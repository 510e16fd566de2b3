"""Any data movement: each input runs through a ring just long enough for the order in which it is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from amaranth import Cat, Const, Module, Mux, Signal, Value

from bittrue.graphs.ops import Array, Move
from bittrue.graphs.program import Step, Tensor
from bittrue.hdl.arithmetic import Pipeline, code_bits, holding, update
from bittrue.hdl.constants import Constants
from bittrue.hdl.memories import Image, Ram, address_bits
from bittrue.hdl.numbers import from_ordinal
from bittrue.hdl.stages.base import HANDSHAKE, Stage, earliest_starts


@dataclass(frozen=True, eq=False)
class _Ring:
    """The output values at `places` are this input's values at `picks`. None before `floors` is read from then on."""

    tensor: Tensor
    places: Array
    picks: Array
    floors: Array
    lead: float
    capacity: int

    @property
    def depth(self) -> int:
        return 1 << address_bits(self.capacity)

    def steps(self, positions: Array) -> Array:
        return np.diff(positions, append=positions[0] + self.tensor.size)


class MoveStage(Stage):
    """The order of reading is stored as the steps between addresses, which repeat from row to row."""

    def __init__(self, name: str, step: Step, period: int) -> None:
        super().__init__(name, step, period)
        assert isinstance(step.op, Move)
        sizes = [tensor.size for tensor in step.inputs]
        index = step.op.index(sizes).ravel()
        blank = index == 0
        # A zero reads its neighbour's value and drops it, so nothing leaves before its frame has begun to arrive.
        index = index[np.maximum.accumulate(np.where(blank, blank.argmin(), np.arange(index.size)))].clip(min=1)
        self.rings = []
        for tensor, first in zip(step.inputs, np.cumsum([1, *sizes[:-1]]), strict=True):
            if (places := np.flatnonzero((first <= index) & (index < first + tensor.size))).size:
                self.rings.append(self._size_ring(tensor, places, index[places] - first))
        self.inputs = tuple(ring.tensor for ring in self.rings)
        source, jump, release = np.zeros((3, index.size), np.int64)
        for k, ring in enumerate(self.rings):
            source[ring.places] = k
            jump[ring.places], release[ring.places] = ring.steps(ring.picks), ring.steps(ring.floors)
        fields = {"source": source, "blank": blank, "jump": jump, "release": release}
        self.order = Constants(step.shape, {name: array.reshape(step.shape) for name, array in fields.items()})

    def _size_ring(self, tensor: Tensor, places: Array, picks: Array) -> _Ring:
        floors = np.minimum.accumulate(picks[::-1])[::-1]
        pace, reads = self.period / tensor.size, places * (self.period / self.step.output.size)
        lead = float((picks * pace - reads).max()) + HANDSHAKE
        capacity = math.ceil(((lead + reads + HANDSHAKE) / pace - floors).max()) + 2
        return _Ring(tensor, places, picks, floors, lead, capacity)

    @property
    def sum_latency(self) -> int:
        return 2

    @property
    def leads(self) -> Sequence[float]:
        return [ring.lead for ring in self.rings]

    @property
    def rams(self) -> list[tuple[int, int]]:
        return [*super().rams, *((ring.depth, code_bits(ring.tensor)) for ring in self.rings)]

    @property
    def roms(self) -> list[tuple[int, int]]:
        return [*super().roms, *self.order.roms]

    def images(self, step: Step) -> dict[str, Image]:
        return super().images(step) | self.order.named(f"{self.name}_order")

    @property
    def reaches(self) -> Sequence[Array]:
        places = np.arange(self.step.output.size)
        return [np.append(r.floors, r.tensor.size)[r.places.searchsorted(places)] + r.capacity - 1 for r in self.rings]

    def departures(self, arrivals: Sequence[Array]) -> Array:
        available = np.zeros(self.step.output.size, np.int64)
        for ring, times in zip(self.rings, arrivals, strict=True):
            available[ring.places] = times[ring.picks] + 1
        return earliest_starts(available, np.arange(available.size)) + self.latency

    def build_sums(self, m: Module, inputs: Sequence[Any], room: Value) -> tuple[Value, Value, Value]:
        take = Signal()
        ready, order = self.order.build(m, f"{self.name}_order", take)
        present, rams = [], []
        for k, (ring, port) in enumerate(zip(self.rings, inputs, strict=True)):
            m.submodules[f"ring{k}"] = ram = Ram(ring.depth, port.payload.shape())
            first, floor = int(ring.picks[0]), int(ring.floors[0])
            shape = holding(-2 * ring.tensor.size - 1, ring.capacity)
            # Both count the values written: those after the next to be read, and those that are still needed.
            ahead, held = Signal(shape, init=-first - 1, name=f"ahead{k}"), Signal(shape, init=-floor, name=f"held{k}")
            address = Signal.like(ram.address, init=first % ring.depth, name=f"pick{k}")
            m.d.comb += [
                ram.write.eq(port.valid & port.ready),
                ram.write_data.eq(port.payload),
                ram.read.eq(take & (order["source"] == k)),
                ram.address.eq(address),
            ]
            m.d.sync += [
                ahead.eq(Mux(ram.read, ahead - order["jump"] + ram.write, ahead + ram.write)),
                held.eq(Mux(ram.read, held - order["release"] + ram.write, held + ram.write)),
                port.ready.eq(held < ring.capacity - 1),
            ]
            update(m, ram.write_address, ram.write, ram.write_address + 1)
            update(m, address, ram.read, address + order["jump"])
            present.append((order["source"] == k) & ~ahead[-1])
            rams.append(ram)
        m.d.comb += take.eq(room & ready & Cat(present).any())
        pipe = Pipeline(m, take, **order)
        pipe.step()
        value = Const(0)
        for k, (ring, ram) in enumerate(zip(self.rings, rams, strict=True)):
            picked = ram.data if self.step.only_picks else from_ordinal(m, ram.data, ring.tensor.format).value
            value = Mux((pipe["source"] == k) & ~pipe["blank"].any(), picked, value)
        pipe.step(self.requantization.sum_shape, value=value)
        return take, pipe.valid, pipe["value"]
