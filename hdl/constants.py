"""Constants that vary with the place in a frame, stored once for each distinct row, column and channel."""

import copy
import math
from collections.abc import Mapping

import numpy as np
from amaranth import Cat, Const, Module, Signal, Value
from amaranth import Shape as Width

from bittrue.graphs.ops import Array, Shape, compact
from bittrue.graphs.whole import unbounded
from bittrue.hdl.arithmetic import holding, named, update
from bittrue.hdl.loops import Loops
from bittrue.hdl.memories import Image, Rom, address_bits
from bittrue.hdl.reloading import MisfitError, require_fit

_AXES = ("rows", "columns", "channels")


class Constants:
    """Named fields that broadcast to `shape`. A uniform field costs nothing; the others share the words of one ROM.

    Where rows repeat, as those of a bias do that differs only at the border, a small index points at the distinct ones.
    The fields in `room` are stored in that width for every channel, so that other values can take their place.
    """

    def __init__(self, shape: Shape, fields: Mapping[str, Array], room: Mapping[str, Width] = {}) -> None:
        arrays = {name: _exact(compact(array)) for name, array in fields.items()}
        arrays |= {name: arrays[name].repeat(shape[2] // arrays[name].shape[2], axis=2) for name in room}
        self.shape = shape
        self.uniform = {name: int(a.item()) for name, a in arrays.items() if a.size == 1 and name not in room}
        self.varying = {name: room.get(name, holding(a, a)) for name, a in arrays.items() if name not in self.uniform}
        self.images: dict[str, Image] = {}
        if not self.varying:
            return
        widths = tuple(shape.width for shape in self.varying.values())
        table = np.stack(np.broadcast_arrays(*(arrays[name] for name in self.varying)), axis=-1)
        indexes: dict[int, Array] = {}
        self._indexes = indexes
        for axis, length in enumerate(table.shape[: 2 if room else 3]):
            seen: dict[tuple[int, ...], int] = {}
            parts = np.moveaxis(table, axis, 0).reshape(length, -1).tolist()
            index = np.array([seen.setdefault(tuple(part), len(seen)) for part in parts])
            words = table[..., 0].size
            if (length - len(seen)) * (words // length) * sum(widths) > 2 * length * address_bits(words):
                indexes[axis] = index
                table = table.take(np.unique(index, return_index=True)[1], axis)
        self._stored = table.shape[:3]
        self._strides = [math.prod(table.shape[axis + 1 : 3]) * (table.shape[axis] > 1) for axis in range(3)]
        for axis, index in indexes.items():
            offsets = index * self._strides[axis]
            self.images[_AXES[axis]] = Image(offsets[:, None], (holding(0, offsets).width,))
        self.images["table"] = Image(table.reshape(-1, len(widths)), widths)

    @property
    def roms(self) -> list[tuple[int, int]]:
        return [(len(image.codes), image.width) for image in self.images.values()]

    def named(self, name: str) -> dict[str, Image]:
        """The images, under the names that `build` gives them."""
        return {f"{name}_{label}": image for label, image in self.images.items()}

    def refilled(self, fields: Mapping[str, Array]) -> "Constants":
        """Other values in the same circuit, if they fit its widths and repeat where the first ones did."""
        arrays = {name: _exact(compact(array)) for name, array in fields.items()}
        for name, value in self.uniform.items():
            if (arrays[name] != value).any():
                raise MisfitError(f"its {name} has changed, and the circuit has that built in")
        other = copy.copy(self)
        if self.varying:
            for name, shape in self.varying.items():
                require_fit(holding(arrays[name], arrays[name]), shape, f"the values of its {name}")
            table = np.stack(np.broadcast_arrays(*(arrays[name] for name in self.varying)), axis=-1)
            for axis, length in enumerate(self._stored):
                index = self._indexes.get(axis, np.arange(self.shape[axis]) % length)
                if table.shape[axis] == 1:
                    table = table.repeat(length, axis)
                    continue
                whole, table = table, table.take(np.unique(index, return_index=True)[1], axis)
                require_fit(bool((table.take(index, axis) != whole).any()), False, f"constants for more {_AXES[axis]}")
            other.images = self.images | {
                "table": Image(table.reshape(-1, table.shape[3]), self.images["table"].widths)
            }
        return other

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

        outermost = next((axis for axis, stride in enumerate(self._strides) if stride), 3)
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


def _exact(array: Array) -> Array:
    """As int64, or else as Python's integers."""
    return array.astype(np.int64) if max(-int(array.min()), int(array.max())) < 2**62 else unbounded(array)
