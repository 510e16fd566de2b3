"""Constants that vary with the place in a frame, stored once for each distinct row, column and channel."""

import math
from collections.abc import Mapping

import numpy as np
from amaranth import Cat, Const, Module, Signal, Value

from bittrue.graphs.ops import Array, Shape, compact
from bittrue.hdl.arithmetic import holding, named, update
from bittrue.hdl.loops import Loops
from bittrue.hdl.memories import Image, Rom, address_bits

_AXES = ("rows", "columns", "channels")


class Constants:
    """Named fields that broadcast to `shape`. A uniform field costs nothing; the others share the words of one ROM.

    Where rows repeat, as those of a bias do that differs only at the border, a small index points at the distinct ones.
    """

    def __init__(self, shape: Shape, fields: Mapping[str, Array]) -> None:
        arrays = {name: compact(array).astype(np.int64) for name, array in fields.items()}
        self.shape = shape
        self.uniform = {name: int(array.item()) for name, array in arrays.items() if array.size == 1}
        self.varying = {name: holding(array, array) for name, array in arrays.items() if array.size > 1}
        self.images: dict[str, Image] = {}
        if not self.varying:
            return
        widths = tuple(shape.width for shape in self.varying.values())
        table = np.stack(np.broadcast_arrays(*(arrays[name] for name in self.varying)), axis=-1)
        indexes = {}
        for axis, length in enumerate(table.shape[:3]):
            seen: dict[bytes, int] = {}
            index = np.array([seen.setdefault(part.tobytes(), len(seen)) for part in np.moveaxis(table, axis, 0)])
            words = table[..., 0].size
            if (length - len(seen)) * (words // length) * sum(widths) > 2 * length * address_bits(words):
                indexes[axis] = index
                table = table.take(np.unique(index, return_index=True)[1], axis)
        self._strides = [math.prod(table.shape[axis + 1 : 3]) * (table.shape[axis] > 1) for axis in range(3)]
        for axis, index in indexes.items():
            offsets = index * self._strides[axis]
            self.images[_AXES[axis]] = Image(offsets[:, None], (holding(0, offsets).width,))
        self.images["table"] = Image(table.reshape(-1, len(widths)), widths)

    @property
    def memory_bits(self) -> int:
        return sum(image.bits for image in self.images.values())

    def build(self, m: Module, name: str, take: Value) -> tuple[Value, dict[str, Value]]:
        """Whether the fields are ready, as they are from a few cycles after reset, and their values at the present
        place. `take` moves on to the next place."""
        fields = {field: Const(value) for field, value in self.uniform.items()}
        if not self.varying:
            return Const(1), fields
        primed = Signal(2 if len(self.images) == 1 else 4, name="constants_primed")
        advance = named(m, take | ~primed[-1], "constants_advance")
        m.d.sync += primed.eq(Cat(1, primed))

        def register(value: Value, label: str) -> Signal:
            held = Signal(value.shape(), name=label, reset_less=True)
            update(m, held, advance, value)
            return held

        def read(label: str, address: Value) -> Signal:
            m.submodules[label] = rom = Rom(f"{name}_{label}", self.images[label])
            m.d.comb += [rom.address.eq(address), rom.read.eq(advance)]
            return rom.data

        outermost = next(axis for axis, stride in enumerate(self._strides) if stride)
        loops = Loops(m, [n if axis >= outermost else 1 for axis, n in enumerate(self.shape)], advance, "place")
        direct = [0 if label in self.images else stride for label, stride in zip(_AXES, self._strides, strict=True)]
        address = loops.track(direct, "place")
        if len(self.images) > 1:
            offsets = [
                read(label, loops.track([int(other == label) for other in _AXES], f"place_in_{label}"))
                for label in _AXES
                if label in self.images
            ]
            address = register(sum(offsets, register(address, "place_offset")), "table_place")
        word, start = register(read("table", address), "constants"), 0
        for field, shape in self.varying.items():
            fields[field] = Signal(shape, name=field)
            m.d.comb += fields[field].eq(word[start : start + shape.width])
            start += shape.width
        return primed[-1], fields
