"""Weights that stream from outside the chip, once for each frame, through one AXI4 read port."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from amaranth import Cat, Module, Mux, Signal, unsigned
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bittrue.hdl.arithmetic import named, update
from bittrue.hdl.loops import Loops
from bittrue.hdl.memories import Fifo, Image

ADDRESS_BITS = 64
BURST = 16
PAGE = 4096
"""No AXI burst may cross a multiple of so many bytes, so each layer's weights begin at one."""
_CHUNK_BITS = 2**24


@dataclass(frozen=True)
class Feed:
    """One layer's `words` of `width` bits, which lie end to end in a memory that is `memory_bits` wide."""

    words: int
    width: int
    memory_bits: int
    latency: int

    @property
    def beats(self) -> int:
        return -(-self.words * self.width // self.memory_bits)

    @property
    def size(self) -> int:
        """In bytes, up to the next page."""
        return -(-self.beats * self.memory_bits // (8 * PAGE)) * PAGE

    @property
    def depth(self) -> int:
        """Beats that may be under way or waiting: enough to cover the latency, and other layers' bursts."""
        return 1 << (self.latency + 4 * BURST - 1).bit_length()

    @property
    def unit(self) -> int:
        """Beats and words both begin at multiples of so many bits."""
        return math.gcd(self.memory_bits, self.width)

    @property
    def held_bits(self) -> int:
        """Of the register in which beats become words."""
        return self.memory_bits + 2 * self.width

    @property
    def shifter_levels(self) -> int:
        """Of the shifter that puts a beat behind what that register holds."""
        return (2 * self.width // self.unit).bit_length()

    def to_bytes(self, image: Image) -> bytes:
        step = 8 * max(_CHUNK_BITS // (8 * self.width), 1)
        parts = (Image(image.codes[start : start + step], image.widths) for start in range(0, self.words, step))
        return b"".join(np.packbits(p.to_bits(1), bitorder="little").tobytes() for p in parts).ljust(self.size, b"\0")


def axi_members(feeds: Sequence[Feed]) -> dict[str, Any]:
    ids, data = max((len(feeds) - 1).bit_length(), 1), feeds[0].memory_bits
    outputs = {"arid": ids, "araddr": ADDRESS_BITS, "arlen": 8, "arsize": 3, "arburst": 2, "arvalid": 1, "rready": 1}
    inputs = {"arready": 1, "rid": ids, "rdata": data, "rresp": 2, "rlast": 1, "rvalid": 1}
    members = {f"m_axi_{n}": Out(w) for n, w in outputs.items()} | {f"m_axi_{n}": In(w) for n, w in inputs.items()}
    return members | {"weights_address": In(ADDRESS_BITS), "memory_error": Out(1)}


class Gearbox(wiring.Component):
    """Cuts a feed's beats into its words, and drops the padding after the last."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        super().__init__({"i": In(stream.Signature(feed.memory_bits)), "o": Out(stream.Signature(feed.width))})

    def elaborate(self, platform: Any) -> Module:
        m, feed, unit = Module(), self.feed, self.feed.unit
        beat, word = feed.memory_bits // unit, feed.width // unit
        padding = feed.beats * beat - feed.words * word
        held, level = Signal(feed.held_bits), Signal(range(beat + 2 * word + 1))
        m.d.comb += [self.i.ready.eq(level <= 2 * word), self.o.valid.eq(level >= word), self.o.payload.eq(held)]
        words = Loops(m, [feed.words], self.o.valid & self.o.ready, "word")
        taken = named(m, self.i.valid & self.i.ready, "taken")
        placed = Mux(taken, self.i.payload, 0)
        for power, bit in enumerate(level[: feed.shifter_levels]):
            placed = named(m, Mux(bit, placed.shift_left(unit << power), placed)[: len(held)], "placed")
        both = named(m, held | placed, "both")
        rest = Mux(words.ending(), both.shift_right((word + padding) * unit), both.shift_right(word * unit))
        m.d.sync += [
            held.eq(Mux(words.advance, rest, both)),
            level.eq(level + Mux(taken, beat, 0) - Mux(words.advance, Mux(words.ending(), word + padding, word), 0)),
        ]
        return m


class WeightReader(wiring.Component):
    """Gives each feed's words on `o0`, `o1`, ..., over and over. It asks for a burst only when it has room."""

    def __init__(self, feeds: Sequence[Feed]) -> None:
        self.feeds = feeds
        outputs = {f"o{k}": Out(stream.Signature(feed.width)) for k, feed in enumerate(feeds)}
        super().__init__(axi_members(feeds) | outputs)
        self.outputs = [getattr(self, name) for name in outputs]

    def elaborate(self, platform: Any) -> Module:
        m, size = Module(), self.feeds[0].memory_bits // 8
        turn, start = Signal(range(len(self.feeds) + 1)), 0
        free = named(m, self.m_axi_arready | ~self.m_axi_arvalid, "free")
        m.d.comb += [self.m_axi_arsize.eq(size.bit_length() - 1), self.m_axi_arburst.eq(1), self.m_axi_rready.eq(1)]
        update(m, turn, free, Mux(turn == len(self.feeds) - 1, 0, turn + 1))
        update(m, self.memory_error, self.m_axi_rvalid & self.m_axi_rresp[1], 1)
        asks = []
        for k, (feed, output) in enumerate(zip(self.feeds, self.outputs, strict=True)):
            m.submodules[f"beats{k}"] = fifo = Fifo(feed.depth, unsigned(feed.memory_bits))
            m.submodules[f"gearbox{k}"] = gearbox = Gearbox(feed)
            wiring.connect(m, fifo.o, gearbox.i)
            wiring.connect(m, gearbox.o, wiring.flipped(output))
            m.d.comb += [
                fifo.i.payload.eq(self.m_axi_rdata),
                fifo.i.valid.eq(self.m_axi_rvalid & (self.m_axi_rid == k)),
            ]
            reserved = Signal(range(feed.depth + 1), name=f"reserved{k}")
            bursts = Loops(m, [-(-feed.beats // BURST)], free & (turn == k) & (reserved <= feed.depth - BURST), "burst")
            length = Mux(bursts.ending(), (feed.beats - 1) % BURST + 1, BURST)
            m.d.sync += reserved.eq(reserved + Mux(bursts.advance, length, 0) - (fifo.o.valid & fifo.o.ready))
            offset = bursts.track([BURST * size], f"offset{k}", start)
            with m.If(bursts.advance):
                m.d.sync += self.m_axi_araddr.eq(self.weights_address + offset)
                m.d.sync += [self.m_axi_arid.eq(k), self.m_axi_arlen.eq(length - 1)]
            asks.append(bursts.advance)
            start += feed.size
        update(m, self.m_axi_arvalid, free, Cat(asks).any())
        return m
