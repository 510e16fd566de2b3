"""The line buffer: takes a frame one value at a time, and gives out its windows several values at a time.

It is a ring spread over as many banks as values are read at once, so any run of consecutive values can be read in one
cycle. Where a read crosses from one kernel row to the next, unused slots after each row of the frame make the second
part begin in the bank where the first ends.
"""

import math
from typing import Any

import numpy as np
from amaranth import Cat, Const, Module, Mux, Shape, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bittrue.hdl.arithmetic import Pipeline, holding, named, update
from bittrue.hdl.loops import Loops
from bittrue.hdl.memories import Ram, address_bits
from bittrue.hdl.stages.base import HANDSHAKE
from bittrue.hdl.sweep import Sweep

# The loops of a sweep, outermost first.
ROW, COLUMN, GROUP, FOLD, TAP_ROW, TAP_COLUMN, CHUNK = range(7)


class Buffering:
    """The size of a line buffer that keeps up with a frame every `period` cycles."""

    def __init__(self, sweep: Sweep, period: int) -> None:
        g = sweep.geometry
        self.sweep = sweep
        pace, window_pace = period / g.size, period / g.corners.size
        starts = np.arange(g.corners.size) * window_pace
        self.lead = float((g.needs * pace - starts).max()) + HANDSHAKE
        self.capacity = math.ceil(((self.lead + starts + window_pace + HANDSHAKE) / pace - g.corners).max()) + 2
        """How far writing may run ahead of the present window's corner."""
        corners = np.append(g.corners, g.corners[0] + g.size)
        self.backtrack = int((np.maximum.accumulate(corners) - corners).max())
        """How far the corner can move backwards, which it does only with wide padding."""
        self.pitch = g.row + ((g.run - g.row) % sweep.banks if sweep.crosses else 0)
        values = self.capacity + self.backtrack + 2  # reads are still under way when their window is released
        slots = values + (values // g.row + 2) * (self.pitch - g.row)
        self.words = 1 << address_bits(-(-slots // sweep.banks))


class LineBuffer(wiring.Component):
    """`values` are the terms of one cycle, with `fill` for padding, `LATENCY` cycles after `reading` was high.

    The last read of a burst waits for `room`; in that cycle `begun` counts the burst's sums.
    Every read waits for `supplied`.
    """

    LATENCY = 5

    def __init__(self, buffering: Buffering, shape: Shape, fill: int) -> None:
        self.buffering, self.sweep, self.shape, self.fill = buffering, buffering.sweep, shape, fill
        control = {
            "room": In(1),
            "supplied": In(1, init=1),
            "reading": Out(1),
            "begun": Out(range(self.sweep.sums + 1)),
        }
        values = Out(data.ArrayLayout(shape, self.sweep.banks))
        super().__init__({"i": In(stream.Signature(shape)), **control, "values": values})

    def elaborate(self, platform: Any) -> Module:
        m, sweep, g = Module(), self.sweep, self.sweep.geometry
        rams = [Ram(self.buffering.words, self.shape) for _ in range(sweep.banks)]
        for bank, ram in enumerate(rams):
            m.submodules[f"bank{bank}"] = ram
        write = Signal()
        m.d.comb += write.eq(self.i.valid & self.i.ready)
        writer = Loops(m, (g.height, g.row), write, "write")
        pitch = self.buffering.pitch
        word, bank = writer.track_ring((pitch, 1), g.height * pitch, 0, len(rams), self.buffering.words, "write")
        for number, ram in enumerate(rams):
            m.d.comb += [ram.write.eq(write & (bank == number)), ram.write_address.eq(word)]
            m.d.comb += ram.write_data.eq(self.i.payload)

        taps = (1, 1, sweep.steps) if sweep.crosses else (*g.runs, g.run // sweep.terms)
        reader = Loops(m, (*g.positions, sweep.grouping[0], sweep.folds, *taps), self.reading, "read")
        self._control(m, writer, reader)
        self._read(m, reader, rams)
        return m

    def _control(self, m: Module, writer: Loops, reader: Loops) -> None:
        """Both sides decide from registered flags, which may be late but are never early."""
        sweep, g, capacity = self.sweep, self.sweep.geometry, self.buffering.capacity
        stride = g.window.stride[1] * g.channels
        moves = reader.changes((g.window.stride[0] * g.row, stride, 0, 0, 0, 0, 0), g.size)
        start, most = -int(g.corners[0]), max(capacity, -int(g.corners[0])) + self.buffering.backtrack
        least = -max(moves) - max(int(g.corners.max()) - g.size, 0)
        level = Signal(holding(least, most), init=start)  # values written, from the window's corner on
        frames = Signal(range(-1, (most + int(g.corners.max())) // g.size + 3))  # wholly written, less wholly read
        m.d.sync += [
            level.eq(Mux(self.reading, level - reader.select(moves) + writer.advance, level + writer.advance)),
            frames.eq(frames + (writer.advance & writer.ending()) - (self.reading & reader.ending())),
            self.i.ready.eq(level < capacity - 1),
        ]
        present, complete = Signal(), named(m, frames > 0, "complete")
        next_present = ~reader.last[COLUMN] & (complete | (level >= g.extent + stride))
        coming = Mux(self.reading & reader.ending(GROUP), next_present, complete | (level >= g.extent))
        burst_ends, tail = reader.ending(TAP_ROW), sweep.grouping[1] - (sweep.folds - 1) * sweep.sums
        if sweep.rest:
            resting = Signal(range(sweep.rest + 1))
            m.d.sync += resting.eq(Mux(self.reading & burst_ends, sweep.rest - 1, resting - resting.any()))
            coming &= ~(self.reading & burst_ends) & ~resting.any()
        m.d.sync += present.eq(coming)
        m.d.comb += self.reading.eq(present & self.supplied & (self.room | ~burst_ends))
        m.d.comb += self.begun.eq(Mux(self.reading & burst_ends, Mux(reader.last[FOLD], tail, sweep.sums), 0))

    def _read(self, m: Module, reader: Loops, rams: list[Ram]) -> None:
        sweep, g, banks, pitch = self.sweep, self.sweep.geometry, len(rams), self.buffering.pitch
        window, (top, left, _, _) = g.window, g.window.pads
        # Each loop's step: down in rows, and across in values.
        down = (window.stride[0], 0, 0, 0, window.dilation[0], 0, 0)
        by_channel = (g.channels // g.groups, banks if sweep.abreast > 1 else 0)
        across = (0, window.stride[1] * g.channels, *by_channel, 0, window.dilation[1] * g.channels, sweep.terms)
        strides = [rows * pitch + values for rows, values in zip(down, across, strict=True)]
        start = -top * pitch - left * g.channels
        word, bank = reader.track_ring(strides, g.height * pitch, start, banks, self.buffering.words, "read")
        y = reader.track(down, "y", -top) if any(window.pads[::2]) else None
        x_steps = (*across[:CHUNK], 0) if sweep.crosses else across
        x = reader.track(x_steps, "x", -left * g.channels) if any(window.pads[1::2]) else None

        crossed, skip = Const(0, banks), (pitch - g.run) // banks % self.buffering.words
        if sweep.crosses:
            along, rows, skipped = self._follow_rows(m, reader, skip)
            crossed = Cat(along >= g.run - lane for lane in range(banks))
            word, y, x = word + skipped, None if y is None else y + rows, None if x is None else x + along
        pipe = Pipeline(m, self.reading, bank=bank, last=reader.last[CHUNK])
        places = {name: value for name, value in (("y", y), ("x", x)) if value is not None}
        pipe.step(word=word[: len(rams[0].address)], crossed=crossed, **places)

        # Lane l is in bank (first + l) % banks, and in the next word if that has wrapped round.
        first = pipe["bank"]
        jumps = _rotate(m, list(pipe["crossed"])[::-1], first, "jump")[::-1] if sweep.crosses else [Const(0)] * banks
        words = [Mux(jumps[b], skip, 0) + pipe["word"] + (first > b) for b in range(banks)]
        addresses = {f"address{b}": word[: len(rams[b].address)] for b, word in enumerate(words)}
        pipe.step(real=self._real_lanes(pipe, set(places)), **addresses)
        for number, ram in enumerate(rams):
            m.d.comb += [ram.address.eq(pipe[f"address{number}"]), ram.read.eq(pipe.valid)]
        pipe.step()
        pipe.step(**{f"stored{b}": ram.data for b, ram in enumerate(rams)})
        lanes = _rotate(m, [pipe[f"stored{b}"] for b in range(banks)], pipe["bank"], "rotated")
        pipe.step(self.shape, **{f"lane{k}": Mux(pipe["real"][k], lane, self.fill) for k, lane in enumerate(lanes)})
        assert pipe.depth == self.LATENCY
        m.d.comb += [self.values[k].eq(pipe[f"lane{k}"]) for k in range(banks)]

    def _follow_rows(self, m: Module, reader: Loops, skip: int) -> tuple[Signal, Signal, Signal]:
        """For reads that cross: the first lane's place in its kernel row, that row, and the words skipped so far."""
        g, lanes = self.sweep.geometry, self.sweep.terms
        along, rows, skipped = Signal(range(g.run)), Signal(range(g.runs[0] + 1)), Signal(range(self.buffering.words))
        wraps = named(m, along >= g.run - lanes, "wraps")
        for register, on, over in (along, lanes, lanes - g.run), (rows, 0, 1), (skipped, 0, skip):
            update(m, register, self.reading, Mux(reader.last[CHUNK], 0, Mux(wraps, register + over, register + on)))
        return along, rows, skipped

    def _real_lanes(self, pipe: Pipeline, padded: set[str]) -> Value:
        """For each lane, whether it holds a value of the frame: not padding, and not past the window's end."""
        sweep, g = self.sweep, self.sweep.geometry

        def inside(rows: int, values: int) -> Value:
            real = Const(1)
            for name, offset, length in ("y", rows, g.height), ("x", values, g.row):
                if name in padded:
                    real &= (pipe[name] >= -offset) & (pipe[name] < length - offset)
            return real

        if not sweep.crosses and (not g.whole_rows or g.channels % sweep.terms == 0):
            return inside(0, 0).replicate(sweep.banks)
        lanes = [inside(0, lane) for lane in range(sweep.banks)]
        if sweep.crosses:
            lanes = [Mux(pipe["crossed"][k], ~pipe["last"] & inside(1, k - g.run), x) for k, x in enumerate(lanes)]
        return Cat(lanes)


def _rotate(m: Module, items: list[Value], amount: Value, name: str) -> list[Value]:
    """items[(amount + k) % len(items)] for each k."""
    if isinstance(amount, Const):
        return items[amount.value :] + items[: amount.value]
    for power, bit in enumerate(amount):
        moved = [Mux(bit, items[(k + (1 << power)) % len(items)], item) for k, item in enumerate(items)]
        items = [named(m, item, f"{name}{k}_{power}") for k, item in enumerate(moved)]
    return items
