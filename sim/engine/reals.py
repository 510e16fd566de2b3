"""The float64 kernels, compiled, with the tables that drive them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numba
import numpy as np

from bittrue.graphs.datapath import Register
from bittrue.graphs.formats import Format, Minifloat
from bittrue.graphs.ops import Array, Conv
from bittrue.graphs.program import Step
from bittrue.graphs.rounding import Rounding
from bittrue.sim.engine import real_tiles as tiles
from bittrue.sim.engine.machine import compile_cached, source_stamp
from bittrue.sim.engine.memory import aligned
from bittrue.sim.engine.vectors import INSTRUCTION_SETS

_TILES_AT_ONCE = 16
_RULE_COUNT = len(tiles.RULES)


@dataclass
class SumRecord:
    """What an accumulator met: how often a register overflowed, and how far exact partial sums would have gone."""

    overflows: int = 0
    low: float = 0
    high: float = 0

    def add(self, overflows: int, low: float, high: float) -> None:
        self.overflows, self.low, self.high = self.overflows + overflows, min(self.low, low), max(self.high, high)


def _rules(format: Format, step: Any, low: Any, high: Any, rounding: Rounding) -> tuple[Array, int]:
    """`tiles.RULES` for a format whose own step is worth `step`, and the flags."""
    nearest = {True: np.nextafter(0.5, 0), False: 0.5}
    thresholds = [nearest[grows] if rounding.is_nearest else float(not grows) for grows in rounding.outward]
    flushes = isinstance(format, Minifloat) and not format.subnormals
    least = format.least if isinstance(format, Minifloat) else 0
    relative = 2.0 ** (1 - format.precision) if format.precision else 0
    rules = [step, relative, low, high, least * step, float(format.low) * step, 2.0**format.bits * step, *thresholds]
    flags = tiles.IN_USE | (tiles.EVEN if rounding is Rounding.EVEN else tiles.ROUNDS)
    return np.array(
        np.broadcast_arrays(*rules), np.float64
    ), flags | tiles.FLUSHES * flushes | tiles.WRAPS * format.wrap


class Rounder:
    """Rounds arrays to a format, of which one step is worth `step`, within `low` and `high` steps."""

    def __init__(
        self, isa: str, format: Format, rounding: Rounding, low: float, high: float, step: float = 1.0
    ) -> None:
        self.isa, self.lanes, self._run = isa, INSTRUCTION_SETS[isa].lanes // 2, _compile_rounder(isa)
        rules, self.flags = _rules(format, step, float(low) * step, float(high) * step, rounding)
        self.rules = aligned(rules[:, None].repeat(self.lanes, axis=1))

    def __call__(self, values: Array, random: Array | None = None, out: Array | None = None) -> Array:
        """`values` is contiguous float64, or float32 without `random`."""
        out = np.empty_like(values) if out is None else out
        whole = values.size - values.size % self.lanes
        flat = [array.reshape(-1) for array in (out, values, *([] if random is None else [random]))]
        self._round_vectors(flat)
        if whole < values.size:
            self._round_vectors(tails := [np.resize(array[whole:], self.lanes) for array in flat])
            flat[0][whole:] = tails[0][: values.size - whole]
        return out

    def _round_vectors(self, arrays: list[Array]) -> None:
        target, source, *random = (array.ctypes.data for array in arrays)
        self._run(
            target,
            source,
            arrays[0].size // self.lanes,
            self.rules.ctypes.data,
            self.flags,
            sum(random),
            arrays[0].itemsize,
        )


class Convolver:
    """A Conv step's sums, with its bias. Through its datapath if `in_steps`, and otherwise in any order."""

    def __init__(self, isa: str, step: Step, *, in_steps: bool, inexact_sums: bool = False) -> None:
        assert isinstance(step.op, Conv)
        self.step, self.op, self.in_steps, self._run = step, step.op, in_steps, _compile_convolver(isa)
        self.lanes, self.pixels = INSTRUCTION_SETS[isa].lanes // 2, INSTRUCTION_SETS[isa].pixels
        op, path, window = step.op, step.datapath, step.op.window
        self.padded = _, width, channels = window.padded(step.inputs[0].shape)
        rows, columns = (window.cells(step.inputs[0].shape, axis) + window.pads[axis] for axis in (0, 1))
        self.origins = (np.add.outer(rows[:, 0] * width, columns[:, 0]) * channels * 8).ravel()
        taps = (
            np.add.outer(np.add.outer(rows[0] * width, columns[0]) * channels, np.arange(op.weights.shape[3])).ravel()
            * 8
        )
        self.group = min(path.group, taps.size) if path and in_steps else 1
        self.taps = np.pad(taps, (0, -taps.size % self.group))
        weights = np.ldexp(op.weights.reshape(len(op.weights), -1).T, path.lift if path else 0, dtype=np.float64)
        weights = self._blocked(np.pad(weights, [(0, self.taps.size - taps.size), (0, 0)]))
        self.weights = aligned(weights.reshape(self.taps.size, -1, 2 * self.lanes).swapaxes(0, 1))
        self.bias = self._blocked(np.broadcast_to(step.bias, (*step.bias.shape[:2], step.shape[2])))
        registers = [self._register(r, path.rounding) for r in (path.accumulator, path.products)] if path else []
        tables, self.flags = zip(*(registers or [self._register(None, Rounding.EVEN)] * 2), strict=True)
        self.flags = (self.flags[0] | tiles.INEXACT_SUM * inexact_sums, self.flags[1])
        self.rules = aligned(
            self._blocked(np.concatenate(tables), "edge").reshape(2 * _RULE_COUNT, -1, self.lanes).swapaxes(0, 1)
        )

    def _blocked(self, values: Array, mode: Any = "constant") -> Array:
        """With each group's channels filled up to whole blocks."""
        grouped = np.asarray(values, np.float64).reshape(*values.shape[:-1], self.op.groups, -1)
        filling = [(0, 0)] * (grouped.ndim - 1) + [(0, -grouped.shape[-1] % (2 * self.lanes))]
        return np.asarray(np.pad(grouped, filling, mode).reshape(*values.shape[:-1], -1))

    def _register(self, register: Register | None, rounding: Rounding) -> tuple[Array, int]:
        if not register:
            return np.zeros((_RULE_COUNT, self.step.shape[2])), 0
        format = register.format
        low, high = (-np.inf, np.inf) if format.wrap else (limit.astype(np.float64) for limit in register.limits)
        rules, flags = _rules(format, np.ldexp(1.0, register.shift), low, high, rounding)
        return rules, flags if format.precision or register.shift.any() else flags & ~(tiles.EVEN | tiles.ROUNDS)

    def __call__(self, x: Array, record: SumRecord | None = None) -> Array:
        count, (height, width, channels), (top, left, _, _) = len(x), self.step.shape, self.op.window.pads
        pixels = count * height * width
        # Pixels that only fill up the last tile read one more sample, of zeros.
        padded = np.zeros((count + bool(pixels % self.pixels), *self.padded))
        padded[:count, top : top + x.shape[1], left : left + x.shape[2]] = x
        origins = np.add.outer(np.arange(count) * padded[0].nbytes, self.origins).ravel()
        origins = np.pad(origins, (0, -pixels % self.pixels), constant_values=count * padded[0].nbytes)
        sums = np.empty((len(origins), self.bias.shape[2]))
        sums[:pixels].reshape(count, height, width, -1)[:], sums[pixels:] = self.bias, 0
        seen = np.zeros((3, self.lanes))
        flags = [flags | tiles.COUNTS * bool(record) for flags in self.flags]
        geometry = (
            len(self.weights) // self.op.groups,
            self.op.weights.shape[3] * 8,
            self.group if self.in_steps else 0,
        )
        self._run(sums, padded.ctypes.data, origins, self.taps, self.weights, self.rules, seen, *geometry, *flags)
        if record:
            record.add(
                int(seen[0].view(np.int64).sum()),
                min(seen[1].min(), self.bias.min()),
                max(seen[2].max(), self.bias.max()),
            )
        per_group = channels // self.op.groups
        return (
            sums[:pixels]
            .reshape(count, height, width, self.op.groups, -1)[..., :per_group]
            .reshape(count, *self.step.shape)
        )


@cache
def _compile_rounder(isa: str) -> Callable[..., int]:
    stamp = source_stamp()

    def round_values(target: int, source: int, count: int, rules: int, flags: int, random: int, size: int) -> int:
        arguments = (target, source, count, rules, flags, random)
        if random:
            tiles.round_stochastically(isa, arguments)
        elif size == 8:
            tiles.round_doubles(isa, arguments)
        else:
            tiles.round_singles(isa, arguments)
        return stamp

    return compile_cached(round_values, isa, *[numba.int64] * 7)


@cache
def _compile_convolver(isa: str) -> Callable[..., int]:
    stamp, pixels, vector_bytes = source_stamp(), INSTRUCTION_SETS[isa].pixels, INSTRUCTION_SETS[isa].lanes * 4

    def convolve(
        sums: Any,
        x: int,
        origins: Any,
        taps: Any,
        weights: Any,
        rules: Any,
        record: Any,
        blocks_in_group: int,
        group_bytes: int,
        products_in_step: int,
        accumulator_flags: int,
        product_flags: int,
    ) -> int:
        sums_at, origins_at, taps_at = (
            np.int64(sums.ctypes.data),
            np.int64(origins.ctypes.data),
            np.int64(taps.ctypes.data),
        )
        weights_at, rules_at, record_at = (
            np.int64(weights.ctypes.data),
            np.int64(rules.ctypes.data),
            np.int64(record.ctypes.data),
        )
        row = sums.strides[0]
        for start in range(0, len(origins), _TILES_AT_ONCE * pixels):
            for block in range(len(weights)):
                w, inputs = weights_at + block * weights.strides[0], x + block // blocks_in_group * group_bytes
                for pixel in range(start, min(start + _TILES_AT_ONCE * pixels, len(origins)), pixels):
                    place, tile = sums_at + pixel * row + block * 2 * vector_bytes, origins_at + pixel * 8
                    if not products_in_step:
                        tiles.multiply_add(isa, (place, row, inputs, tile, taps_at, len(taps), w))
                        continue
                    for vector in range(2):
                        skip, table = vector * vector_bytes, rules_at + (2 * block + vector) * rules.strides[0]
                        where = (place + skip, row, inputs, tile, taps_at, len(taps) // products_in_step, w + skip)
                        how = (products_in_step, table, accumulator_flags, product_flags, record_at)
                        tiles.step_by_step(isa, where + how)
        return stamp

    integers, plane, cube = numba.int64[::1], numba.float64[:, ::1], numba.float64[:, :, ::1]
    return compile_cached(convolve, isa, plane, numba.int64, integers, integers, cube, cube, plane, *[numba.int64] * 5)


def random_fractions(isa: str, key: tuple[int, int], frames: Array, shape: tuple[int, ...]) -> Array:
    """Stochastic rounding's numbers, from 0 up to 1, for each frame and each value of a tensor."""
    size, lanes = math.prod(shape), INSTRUCTION_SETS[isa].lanes
    fractions = np.empty(len(frames) * size + lanes)  # each frame's last vector runs over into the next
    for number, frame in enumerate(frames.tolist()):
        _compile_draw(isa)(fractions.ctypes.data + 8 * number * size, -(-size // lanes), frame, *key)
    return fractions[:-lanes].reshape(len(frames), *shape)


@cache
def _compile_draw(isa: str) -> Callable[..., int]:
    stamp = source_stamp()

    def draw(target: int, count: int, frame: int, seed: int, layer: int) -> int:
        tiles.draw(isa, (target, count, frame, seed, layer))
        return stamp

    return compile_cached(draw, isa, *[numba.int64] * 5)
