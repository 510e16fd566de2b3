"""Any transform as a product with its matrix: a buffer of two lines, and lanes that share out each sum's terms.

A line is what one product takes for all channels: a row of the frame, or for a transform down the columns all of it.
It is `length` slabs, each the `inner` values that follow one another in the stream.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from amaranth import Module, Mux, Signal, Value

from bittrue.graphs.ops import Array, Transform
from bittrue.graphs.program import Step
from bittrue.hdl.arithmetic import (
    Pipeline,
    accumulate,
    add_modulo,
    add_trees,
    code_bits,
    holding,
    named,
    narrowed,
    tree_depth,
    update,
)
from bittrue.hdl.constants import Constants
from bittrue.hdl.loops import Loops
from bittrue.hdl.memories import Image, Ram
from bittrue.hdl.numbers import Number, from_ordinal
from bittrue.hdl.shift_add import ShiftAdd
from bittrue.hdl.stages.base import HANDSHAKE, Stage, earliest_starts
from bittrue.hdl.stages.windowed import registered, significand_bits

# The loops of the reader, outermost first.
OUTPUT, PLACE, STEP = range(3)


def slab_size(step: Step) -> int:
    assert isinstance(step.op, Transform)
    return math.prod(step.shape[step.op.axis + 1 :])


class TransformStage(Stage):
    """Slab `n` is kept in bank `n % lanes`. The DCT's lanes are multipliers; the others' shift and add."""

    def __init__(self, name: str, step: Step, period: int, lanes: int) -> None:
        super().__init__(name, step, period)
        assert isinstance(step.op, Transform)
        self.outputs, self.length = step.op.matrix.shape
        self.lanes, self.inner, self.multiplies = lanes, slab_size(step), step.op.kind == "dct"
        self.spacing = -(-self.length // lanes)
        self.line = self.length * self.inner
        pace, sum_pace = period / step.inputs[0].size, period / step.output.size
        # The first slab of sums can start as the last slab of values comes in.
        first = (self.line - self.inner) * pace
        self._lead = first + max((self.inner - 1) * (pace - sum_pace), 0) + HANDSHAKE
        self.capacity = max(self.line + math.ceil((self._lead + HANDSHAKE) / pace) + 2, 2 * self.line)
        self.depth = 2 * self.spacing * self.inner + self.capacity - 2 * self.line

    def _by_lane(self, step: Step) -> Array:
        """(outputs, 1, steps, lanes), with zeros for idle lanes."""
        assert isinstance(step.op, Transform)
        padded = np.pad(step.op.matrix, ((0, 0), (0, -self.length % self.lanes)))
        return padded.reshape(self.outputs, 1, self.spacing, self.lanes)

    def _entries(self, step: Step) -> dict[str, Array]:
        return {f"entry{lane}": entries for lane, entries in enumerate(np.moveaxis(self._by_lane(step), -1, 0))}

    @cached_property
    def _shift_add(self) -> ShiftAdd:
        return ShiftAdd(self._by_lane(self.step))

    @cached_property
    def _matrix(self) -> Constants:
        fields = self._entries(self.step) if self.multiplies else self._shift_add.fields
        return Constants((self.outputs, self.inner, self.spacing), fields)

    @property
    def sum_latency(self) -> int:
        return 3 + (2 if self.multiplies else self._shift_add.steps) + tree_depth(self.lanes) + 1

    @property
    def leads(self) -> Sequence[float]:
        return [self._lead]

    @property
    def lag(self) -> float:
        return self.period / self.step.output.size + self.latency

    @property
    def rams(self) -> list[tuple[int, int]]:
        return [*super().rams, *[(self.depth, code_bits(self.inputs[0]))] * self.lanes]

    @property
    def roms(self) -> list[tuple[int, int]]:
        return [*super().roms, *self._matrix.roms]

    @property
    def products(self) -> list[tuple[int, int, int]]:
        [x], entries = self.inputs, self._by_lane(self.step)
        bits = holding(min(entries.min(), -1), entries).width
        return [(significand_bits(x.format, x.low, x.high), bits, self.lanes)] * self.multiplies

    @property
    def logic(self) -> dict[str, int]:
        bits, total = code_bits(self.inputs[0]), self.requantization.sum_shape.width
        counts = {} if self.multiplies else self._shift_add.logic(bits)
        adders = counts.get("adders", 0) + (self.lanes - 1) * total
        control = 6 * self.capacity.bit_length()
        return counts | {"adders": adders, "sums": total, "control": control, "ff": self.lanes * bits}

    def images(self, step: Step) -> dict[str, Image]:
        matrix = self._matrix.refilled(self._entries(step)) if self.multiplies else self._matrix
        return super().images(step) | matrix.named(f"{self.name}_matrix")

    @property
    def reaches(self) -> Sequence[Array]:
        return [np.arange(self.step.output.size) // (self.outputs * self.inner) * self.line + self.capacity - 1]

    def departures(self, arrivals: Sequence[Array]) -> Array:
        last_slabs = arrivals[0].reshape(-1, self.length, self.inner)[:, -1:]
        available = last_slabs.repeat(self.outputs, axis=1).ravel() + 1
        starts = earliest_starts(available, np.arange(available.size) * self.spacing)
        return starts + (self.spacing - 1 + self.latency)

    def build_sums(self, m: Module, inputs: Sequence[Any], room: Value) -> tuple[Value, Value, Value]:
        [source], shape = inputs, self.requantization.sum_shape
        reading, rams = Signal(), [Ram(self.depth, source.payload.shape()) for _ in range(self.lanes)]
        reader = Loops(m, (self.outputs, self.inner, self.spacing), reading, "read")
        ready, fields = self._matrix.build(m, f"{self.name}_matrix", reading)
        present, ends = self._fill(m, source, rams, reader), reader.last[STEP]
        m.d.comb += reading.eq(ready & present & (room | ~ends))

        pipe = Pipeline(m, reading, ends=ends, **fields)
        address, _ = reader.track_modulo((0, 1, self.inner), self.spacing * self.inner, 0, self.depth, "read_word")
        pipe.step(address=address)
        for ram in rams:
            m.d.comb += [ram.address.eq(pipe["address"]), ram.read.eq(pipe.valid)]
        pipe.step()
        # The lanes that are idle in a sum's last step read words that were never written.
        busy = self.length - (self.spacing - 1) * self.lanes
        pipe.step(**{f"x{k}": ram.data if k < busy else Mux(pipe["ends"], 0, ram.data) for k, ram in enumerate(rams)})
        xs = [from_ordinal(m, pipe[f"x{k}"], self.inputs[0].format) for k in range(self.lanes)]
        if self.multiplies:
            operands = registered(pipe, "operand", xs)
            products = registered(pipe, "product", [x * Number(pipe[f"entry{k}"]) for k, x in enumerate(operands)])
            terms = [narrowed(m, product.value, shape) for product in products]
        else:
            terms = self._shift_add.apply(pipe, [x.value for x in xs], shape)
        total = accumulate(pipe, add_trees(pipe, [terms], shape)[0], shape)
        assert pipe.depth == self.sum_latency
        return reading & ends, pipe.valid & pipe["ends"], total

    def _fill(self, m: Module, source: Any, rams: list[Ram], reader: Loops) -> Value:
        """Write the input into the banks. Says whether the values of the present sum are all there."""
        writer = Loops(m, (self.length, self.inner), source.valid & source.ready, "write")
        write, (last_slab, ends_slab) = writer.advance, writer.last
        bank, address = Signal(range(self.lanes + 1), name="write_bank"), Signal(range(self.depth), name="write_word")
        wraps = named(m, last_slab | (bank == self.lanes - 1), "banks_wrap")
        update(m, bank, write & ends_slab, Mux(wraps, 0, bank + 1))
        move = Mux(ends_slab & ~wraps, (1 - self.inner) % self.depth, 1)
        update(m, address, write, add_modulo(m, address, move, self.depth)[0])
        for number, ram in enumerate(rams):
            m.submodules[f"bank{number}"] = ram
            m.d.comb += [ram.write.eq(write & (bank == number)), ram.write_address.eq(address)]
            m.d.comb += ram.write_data.eq(source.payload)

        # Both count the values written: those after the last that the present sum needs, and those from its line on.
        wait = self.line - self.inner + 1
        ahead, held = Signal(holding(-wait, self.capacity), init=-wait), Signal(range(self.capacity + 1))
        first_slab, ends_line = Signal(init=1), named(m, reader.advance & reader.ending(), "ends_line")
        update(m, first_slab, reader.advance & reader.ending(PLACE), reader.last[OUTPUT])
        needs_next = reader.advance & reader.last[STEP] & first_slab & ~reader.last[PLACE]
        m.d.sync += [
            ahead.eq(Mux(ends_line, ahead - wait + write, ahead - needs_next + write)),
            held.eq(Mux(ends_line, held - self.line + write, held + write)),
            source.ready.eq(held < self.capacity - 1),
        ]
        return ~ahead[-1]
