"""The port that fills a design's constant memories after reset."""

from collections.abc import Mapping
from typing import Any

from amaranth import Array, Cat, Module, ResetSignal, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bittrue.hdl.memories import Image


class Loader(wiring.Component):
    """Takes the bytes of `images` in their order. Then `done` rises, until reset.

    Its registers heed only the domain's own reset, so that `~done` can be inserted as the reset of all around it.
    """

    def __init__(self, images: Mapping[str, Image]) -> None:
        self._names = list(images)
        self._sizes = [(len(image.codes), -(-image.width // 8)) for image in images.values()]
        depths, lengths = zip(*self._sizes, strict=True)
        self.address = Signal(range(max(depths) + 1), reset_less=True)
        self._word = Signal(8 * max(lengths), reset_less=True, name="word")
        self._writes = Signal(len(images), reset_less=True, name="writes")
        super().__init__({"i": In(stream.Signature(8)), "done": Out(1)})

    def port(self, name: str) -> dict[str, Any]:
        """What a memory needs to take its image."""
        number = self._names.index(name)
        word = self._word[-8 * self._sizes[number][1] :]
        return {"write": self._writes[number], "write_address": self.address, "write_data": word}

    def elaborate(self, platform: Any) -> Module:
        m, count = Module(), len(self._sizes)
        image, byte = (
            Signal(range(count + 1), reset_less=True),
            Signal(range(len(self._word) // 8 + 1), reset_less=True),
        )
        word, done = Signal.like(self.address, name="word_number"), Signal(reset_less=True)
        last_word, last_byte = (Array(size - 1 for size in sizes)[image] for sizes in zip(*self._sizes, strict=True))
        m.d.comb += [self.i.ready.eq(image != count), self.done.eq(done)]
        m.d.sync += [self._writes.eq(0), self.address.eq(word), done.eq(image == count)]
        with m.If(self.i.valid & self.i.ready):
            m.d.sync += [self._word.eq(Cat(self._word[8:], self.i.payload)), byte.eq(byte + 1)]
            with m.If(byte == last_byte):
                m.d.sync += [self._writes.eq(Cat(image == k for k in range(count))), byte.eq(0), word.eq(word + 1)]
                with m.If(word == last_word):
                    m.d.sync += [word.eq(0), image.eq(image + 1)]
        with m.If(ResetSignal()):
            m.d.sync += [register.eq(0) for register in (image, byte, word, done, self._writes)]
        return m
