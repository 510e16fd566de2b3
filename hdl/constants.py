"""Constants that vary with the place in a frame, stored once for each distinct row, column and channel."""

import copy
import math
import string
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

    Fields that vary only from pixel to pixel get a ROM of their own, if they would make the others' longer.
    So that other values can take their place, the fields in `room` are stored in that width for every channel, and
    those in `pixel_room` for every pixel.
    """

    def __init__(
        self,
        shape: Shape,
        fields: Mapping[str, Array],
        room: Mapping[str, Width] = {},
        pixel_room: Mapping[str, Width] = {},
    ) -> None:
        arrays = {name: _exact(compact(array)) for name, array in fields.items()}
        for names, least in (room, (1, 1, shape[2])), (pixel_room, (*shape[:2], 1)):
            arrays |= {n: np.broadcast_to(arrays[n], np.broadcast_shapes(arrays[n].shape, least)) for n in names}
        widths = {**room, **pixel_room}
        self.uniform = {name: int(a.item()) for name, a in arrays.items() if a.size == 1 and name not in widths}
        self.varying = {name: widths.get(name, holding(a, a)) for name, a in arrays.items() if name not in self.uniform}
        by_pixel = [name for name in self.varying if arrays[name].shape[2] == 1]
        others = [name for name in self.varying if name not in by_pixel]
        apart = by_pixel and others and all(arrays[name].shape[:2] == (1, 1) for name in others)
        self._tables = {}
        for prefix, group in ({"": others, "pixel_": by_pixel} if apart else {"": list(self.varying)}).items():
            whole = [axis for axis, kept in enumerate((pixel_room, pixel_room, room)) if kept.keys() & group]
            if group:
                self._tables[prefix] = _Table(shape, {name: self.varying[name] for name in group}, arrays, whole)

    @property
    def roms(self) -> list[tuple[int, int]]:
        return [(len(image.codes), image.width) for image in self.named("").values()]

    def named(self, name: str) -> dict[str, Image]:
        """The images, under the names that `build` gives them."""
        tables = self._tables.items()
        return {f"{name}_{prefix}{label}": image for prefix, table in tables for label, image in table.images.items()}

    def refilled(self, fields: Mapping[str, Array]) -> "Constants":
        """Other values in the same circuit, if they fit its widths and repeat where the first ones did."""
        arrays = {name: _exact(compact(array)) for name, array in fields.items()}
        for name, value in self.uniform.items():
            if (arrays[name] != value).any():
                raise MisfitError(f"its {_spoken(name)} has changed, and the circuit has that built in")
        other = copy.copy(self)
        other._tables = {prefix: table.refilled(arrays) for prefix, table in self._tables.items()}
        return other

    def build(self, m: Module, name: str, take: Value) -> tuple[Value, dict[str, Value]]:
        """Whether the fields are ready, as they are from a few cycles after reset, and their values at the present
        place. `take` moves on to the next place."""
        ready, fields = Const(1), {field: Const(value) for field, value in self.uniform.items()}
        for prefix, table in self._tables.items():
            primed, values = table.build(m, name, prefix, take)
            ready, fields = ready & primed, fields | values
        return ready, fields


class _Table:
    """The ROM of some `fields`.

    Where rows repeat, as those of a bias do that differs only at the border, a small index points at the distinct ones.
    So it is with columns and channels, except along the axes that are to be kept `whole`.
    """

    def __init__(self, shape: Shape, fields: dict[str, Width], arrays: Mapping[str, Array], whole: list[int]) -> None:
        self.shape, self.fields = shape, fields
        self.images: dict[str, Image] = {}
        self._indexes: dict[int, Array] = {}
        widths, table = tuple(field.width for field in fields.values()), self._stack(arrays)
        for axis, length in enumerate(table.shape[:3]):
            if axis in whole or length == 1:
                continue
            seen: dict[tuple[int, ...], int] = {}
            parts = np.moveaxis(table, axis, 0).reshape(length, -1).tolist()
            index = np.array([seen.setdefault(tuple(part), len(seen)) for part in parts])
            words = table[..., 0].size
            if (length - len(seen)) * (words // length) * sum(widths) > 2 * length * address_bits(words):
                self._indexes[axis] = index
                table = table.take(np.unique(index, return_index=True)[1], axis)
        self._stored = table.shape[:3]
        self._strides = [math.prod(table.shape[axis + 1 : 3]) * (table.shape[axis] > 1) for axis in range(3)]
        for axis, index in self._indexes.items():
            offsets = index * self._strides[axis]
            self.images[_AXES[axis]] = Image(offsets[:, None], (holding(0, offsets).width,))
        self.images["table"] = Image(table.reshape(-1, len(widths)), widths)

    def _stack(self, arrays: Mapping[str, Array]) -> Array:
        return np.stack(np.broadcast_arrays(*(arrays[name] for name in self.fields)), axis=-1)

    def refilled(self, arrays: Mapping[str, Array]) -> "_Table":
        for name, shape in self.fields.items():
            require_fit(holding(arrays[name], arrays[name]), shape, f"the values of its {_spoken(name)}")
        table = self._stack(arrays)
        for axis, length in enumerate(self._stored):
            index = self._indexes.get(axis, np.arange(self.shape[axis]) % length)
            if table.shape[axis] == 1:
                table = table.repeat(length, axis)
                continue
            whole, table = table, table.take(np.unique(index, return_index=True)[1], axis)
            require_fit(bool((table.take(index, axis) != whole).any()), False, f"constants for more {_AXES[axis]}")
        other = copy.copy(self)
        other.images = self.images | {"table": Image(table.reshape(-1, table.shape[3]), self.images["table"].widths)}
        return other

    def build(self, m: Module, name: str, prefix: str, take: Value) -> tuple[Value, dict[str, Value]]:
        primed = Signal(2 if len(self.images) == 1 else 4, name="constants_primed")
        advance = named(m, take | ~primed[-1], "constants_advance")
        m.d.sync += primed.eq(Cat(1, primed))

        def register(value: Value, label: str) -> Signal:
            held = Signal(value.shape(), name=label, reset_less=True)
            update(m, held, advance, value)
            return held

        def read(label: str, address: Value) -> Signal:
            m.submodules[prefix + label] = rom = Rom(f"{name}_{prefix}{label}", self.images[label])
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
        word, start, fields = register(read("table", address), "constants"), 0, {}
        for field, shape in self.fields.items():
            fields[field] = Signal(shape, name=field)
            m.d.comb += fields[field].eq(word[start : start + shape.width])
            start += shape.width
        return primed[-1], fields


def _spoken(field: str) -> str:
    """As users know it."""
    return field.replace("addend", "bias").replace("_", " ").rstrip(string.digits)


def _exact(array: Array) -> Array:
    """As int64, or else as Python's integers."""
    return array.astype(np.int64) if max(-int(array.min()), int(array.max())) < 2**62 else unbounded(array)
