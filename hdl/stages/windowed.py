"""Convolution, dense layers and pooling: a line buffer, an array of lanes, and their accumulators."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import wiring

from bittrue.graphs.ops import Array, Conv, Pool
from bittrue.graphs.program import Step
from bittrue.hdl.arithmetic import Pipeline, add_trees, code_bits, code_shape, tree_depth, update
from bittrue.hdl.line_buffer import Buffering, LineBuffer
from bittrue.hdl.loops import Loops
from bittrue.hdl.memories import Image, Rom
from bittrue.hdl.stages.base import Stage, earliest_starts
from bittrue.hdl.sweep import Sweep


class WindowedStage(Stage):
    def __init__(self, name: str, step: Step, period: int, sweep: Sweep) -> None:
        super().__init__(name, step, period)
        self.sweep, self.buffering = sweep, Buffering(sweep, period)
        self.burst, self.spacing = sweep.sums, sweep.steps

    @cached_property
    def weights(self) -> Image | None:
        """A word for each cycle of a window, with the terms of the first sum lowest. Idle lanes get zeros."""
        if not isinstance(op := self.step.op, Conv):
            return None
        assert self.step.weight_format
        s, (groups, outputs) = self.sweep, self.sweep.grouping
        padded = np.zeros((groups, s.folds * s.sums, s.steps * s.terms), op.weights.dtype)
        padded[:, :outputs, : s.geometry.terms] = op.weights.reshape(groups, outputs, -1)
        words = padded.reshape(-1, s.sums, s.steps, s.terms).swapaxes(1, 2).reshape(-1, s.lanes)
        return Image(words, (self.step.weight_format.bits,) * s.lanes)

    @property
    def sum_latency(self) -> int:
        return LineBuffer.LATENCY + isinstance(self.step.op, Conv) + tree_depth(self.sweep.terms) + 2

    @property
    def leads(self) -> Sequence[float]:
        return [self.buffering.lead]

    @property
    def lag(self) -> float:
        bursts = self.sweep.geometry.corners.size * self.sweep.window_cycles // self.sweep.steps
        return self.period / bursts + self.latency

    @property
    def memory_bits(self) -> int:
        lines = self.sweep.banks * self.buffering.words * code_bits(self.inputs[0])
        return super().memory_bits + lines + (self.weights.bits if self.weights else 0)

    def departures(self, arrivals: Sequence[Array]) -> Array:
        s, g = self.sweep, self.sweep.geometry
        windows = np.arange(g.corners.size)
        starts = earliest_starts(arrivals[0][g.needs] + 2, windows * s.window_cycles + windows // g.positions[1])
        group, output = np.divmod(np.arange(self.step.shape[2]), s.grouping[1])
        within = (group * s.folds + output // s.sums + 1) * s.steps - 1 + output % s.sums
        times: Array = (starts[:, None] + within).ravel() + self.latency
        return times

    def build_sums(self, m: Module, inputs: Sequence[Any], room: Value) -> tuple[Value, Value, Value]:
        op, s, shape = self.step.op, self.sweep, self.requantization.sum_shape
        takes_max = isinstance(op, Pool) and op.kind == "max"
        [x] = self.inputs
        m.submodules.lines = lines = LineBuffer(self.buffering, code_shape(x), x.low if takes_max else 0)
        wiring.connect(m, inputs[0], lines.i)
        m.d.comb += lines.room.eq(room)
        pipe = Pipeline(m, lines.reading, count=lines.begun)
        while pipe.depth < LineBuffer.LATENCY - 2:
            pipe.step()
        weights = self._fetch_weights(m, pipe)
        if s.geometry.channelwise:
            terms = [[lines.values[k]] for k in range(s.sums)]
        else:
            terms = [[lines.values[k] for k in range(s.terms)]] * s.sums
        if weights:
            values = [value for row in terms for value in row]
            pipe.step(shape, **{f"product{k}": x * w for k, (x, w) in enumerate(zip(values, weights, strict=True))})
            terms = [[pipe[f"product{row * s.terms + k}"] for k in range(s.terms)] for row in range(s.sums)]
        totals = self._accumulate(m, pipe, add_trees(pipe, terms, shape), takes_max)
        assert pipe.depth + 1 == self.sum_latency
        return lines.begun, *_serialize(m, totals, pipe.valid & pipe["finished"], pipe["count"])

    def _fetch_weights(self, m: Module, pipe: Pipeline) -> list[Value]:
        """Takes two steps, so that a register stands between the ROM and the multipliers."""
        if not self.weights:
            pipe.step()
            pipe.step()
            return []
        assert self.step.weight_format
        m.submodules.weights = rom = Rom(f"{self.name}_weights", self.weights)
        address = Loops(m, [self.sweep.window_cycles], pipe.valid, "weight").track([1], "weight_address")
        m.d.comb += [rom.address.eq(address), rom.read.eq(pipe.valid)]
        pipe.step()
        bits, signed = self.step.weight_format.bits, self.step.weight_format.signed
        codes = [rom.data.word_select(lane, bits) for lane in range(self.sweep.lanes)]
        pipe.step(**{f"weight{lane}": code.as_signed() if signed else code for lane, code in enumerate(codes)})
        return [pipe[f"weight{lane}"] for lane in range(self.sweep.lanes)]

    def _accumulate(self, m: Module, pipe: Pipeline, terms: list[Value], takes_max: bool) -> list[Signal]:
        fresh, totals = Signal(init=1), []
        update(m, fresh, pipe.valid, pipe["count"].any())
        for k, term in enumerate(terms):
            total = Signal(self.requantization.sum_shape, name=f"accumulator{k}", reset_less=True)
            following = Mux(fresh | (term > total), term, total) if takes_max else Mux(fresh, 0, total) + term
            update(m, total, pipe.valid, following)
            totals.append(total)
        pipe.step(finished=pipe["count"].any())
        return totals


def _serialize(m: Module, totals: list[Signal], load: Value, count: Value) -> tuple[Value, Value]:
    """Hand on the first `count` of `totals`, one in each of the following cycles."""
    waiting = [Signal.like(total, name=f"waiting{k}") for k, total in enumerate(totals)]
    occupied = Signal(len(totals))
    for k, total in enumerate(totals):
        m.d.sync += waiting[k].eq(Mux(load, total, waiting[min(k + 1, len(totals) - 1)]))
    m.d.sync += occupied.eq(Mux(load, Cat(count > k for k in range(len(totals))), occupied >> 1))
    return occupied[0], waiting[0]
