"""The two kinds of memory that every circuit is built from, and a FIFO.

In Verilog they are instances of two small modules, which can be swapped for macros. Elsewhere, as in Amaranth's
simulator, they are ordinary Amaranth memories.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from amaranth import ClockSignal, Instance, Module, Mux, Shape, Signal
from amaranth.lib import memory, stream, wiring
from amaranth.lib.wiring import In, Out

from bittrue.graphs.ops import Array
from bittrue.hdl.arithmetic import update


def address_bits(depth: int) -> int:
    return max((depth - 1).bit_length(), 1)


@dataclass(frozen=True, eq=False)
class Image:
    """The content of a ROM. `codes` is (words, fields); the first field takes the lowest bits of a word."""

    codes: Array
    widths: tuple[int, ...]

    @property
    def width(self) -> int:
        return sum(self.widths)

    @property
    def bits(self) -> int:
        return len(self.codes) * self.width

    def to_bits(self, multiple: int) -> Array:
        """(words, bits), the lowest first, with zeros up to a `multiple` of bits."""
        bits, start = np.zeros((len(self.codes), -(-self.width // multiple) * multiple), np.uint8), 0
        for codes, width in zip(self.codes.T, self.widths, strict=True):
            for bit in range(width):
                bits[:, start + bit] = codes >> bit & 1
            start += width
        return bits

    def to_bytes(self) -> bytes:
        """Each word in whole bytes, the lowest first."""
        return np.packbits(self.to_bits(8), bitorder="little").tobytes()

    def to_hex(self) -> bytes:
        """One word a line, for `$readmemh`."""
        nibbles = np.packbits(self.to_bits(4).reshape(len(self.codes), -1, 4), axis=2, bitorder="little")[:, ::-1, 0]
        text = np.frombuffer(b"0123456789abcdef", np.uint8)[nibbles]
        return np.pad(text, ((0, 0), (0, 1)), constant_values=ord("\n")).tobytes()


@dataclass
class VerilogPlatform:
    """Elaborating for this platform instantiates `{name}_rom` and `{name}_ram`, and collects what they hold."""

    name: str
    images: dict[str, Image] = field(default_factory=dict)
    rams: list[tuple[int, int]] = field(default_factory=list)
    """Each one's depth and width."""
    loading: Callable[[str], dict[str, Any]] | None = None
    """If set, each ROM becomes a `{name}_store`, and this gives its write port."""


class Rom(wiring.Component):
    """`data` takes the word at `address` on each clock edge with `read` high. `name` names the hex image."""

    def __init__(self, name: str, image: Image) -> None:
        self.name, self.image = name, image
        super().__init__({"address": In(address_bits(len(image.codes))), "read": In(1), "data": Out(image.width)})

    def elaborate(self, platform: Any) -> Any:
        depth, width = len(self.image.codes), self.image.width
        if isinstance(platform, VerilogPlatform):
            file = f"{platform.name}_{self.name}.hex"
            platform.images[file] = self.image
            if platform.loading:
                port = platform.loading(self.name)
                sizes = {"write": 1, "write_address": len(self.address), "write_data": width}
                writing = {f"i_{name}": port[name][:size] for name, size in sizes.items()}
                return _instance(f"{platform.name}_store", self, depth, width, **writing)
            return _instance(f"{platform.name}_rom", self, depth, width, p_IMAGE=file)
        m = Module()
        words = [int(line, 16) for line in self.image.to_hex().split()]
        m.submodules.words = cells = memory.Memory(shape=width, depth=depth, init=words)
        _read(m, cells, self)
        return m


class Ram(wiring.Component):
    """One write port and one read port like a `Rom`'s. No circuit uses a word read in the cycle that writes it."""

    def __init__(self, depth: int, shape: Shape) -> None:
        self.depth, address = depth, address_bits(depth)
        writing = {"write_address": In(address), "write": In(1), "write_data": In(shape)}
        super().__init__({**writing, "address": In(address), "read": In(1), "data": Out(shape)})

    def elaborate(self, platform: Any) -> Any:
        if isinstance(platform, VerilogPlatform):
            platform.rams.append((self.depth, len(self.data)))
            return _instance(f"{platform.name}_ram", self, self.depth, len(self.data))
        m = Module()
        m.submodules.words = cells = memory.Memory(shape=self.data.shape(), depth=self.depth, init=[])
        port = cells.write_port()
        m.d.comb += [port.addr.eq(self.write_address), port.en.eq(self.write), port.data.eq(self.write_data)]
        _read(m, cells, self)
        return m


def _read(m: Module, cells: memory.Memory, owner: Rom | Ram) -> None:
    port = cells.read_port()
    m.d.comb += [port.addr.eq(owner.address), port.en.eq(owner.read), owner.data.eq(port.data)]


def _instance(module: str, owner: Rom | Ram, depth: int, width: int, **more: Any) -> Instance:
    ports = {f"{'i' if m.flow == In else 'o'}_{n}": getattr(owner, n) for n, m in owner.signature.members.items()}
    sizes = {"p_DEPTH": depth, "p_WIDTH": width, "p_ADDRESS_BITS": address_bits(depth)}
    return Instance(module, i_clk=ClockSignal(), **sizes, **more, **ports)


class Fifo(wiring.Component):
    """Holds `depth` values, and one more at its output. A value takes `LATENCY` cycles to pass."""

    LATENCY = 2

    def __init__(self, depth: int, shape: Shape) -> None:
        self.depth = depth
        super().__init__({"i": In(stream.Signature(shape)), "o": Out(stream.Signature(shape))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.ram = ram = Ram(self.depth, self.i.payload.shape())
        stored = Signal(range(self.depth + 1))
        m.d.comb += [
            self.i.ready.eq(stored != self.depth),
            ram.write.eq(self.i.valid & self.i.ready),
            ram.write_data.eq(self.i.payload),
            ram.read.eq(stored.any() & (self.o.ready | ~self.o.valid)),
            self.o.payload.eq(ram.data),
        ]
        m.d.sync += [
            stored.eq(Mux(ram.write == ram.read, stored, stored + Mux(ram.write, 1, -1))),
            self.o.valid.eq(ram.read | (self.o.valid & ~self.o.ready)),
        ]
        for address, step in (ram.write_address, ram.write), (ram.address, ram.read):
            update(m, address, step, Mux(address == self.depth - 1, 0, address + 1))
        return m
