"""The vector kernels: each works on one tile of a few pixels by one vector of channels, or two.

Every argument is a 64-bit integer, most of them addresses. Shapes, strides, widths and rounding modes all arrive as
data, so one compilation serves every network. A tile's `sums` are stored as [vector][pixel][lane].
"""

import inspect
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from bittrue.graphs.rounding import RANDOM_BITS
from bittrue.sim.engine.vectors import I8, I32, I64, INSTRUCTION_SETS, InstructionSet, Value, Variable

SIGN_BIT = 2**31


def kernel(emit: Callable[..., None]) -> Any:
    """Make `emit(isa, *values)` callable from numba as `kernel(isa_name, (integers...))`."""
    count = len(inspect.signature(emit).parameters) - 1

    def typed(context: Any, name: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            unpacked = (Value(builder, builder.extract_value(values[1], i)) for i in range(count))
            emit(INSTRUCTION_SETS[name.literal_value], *unpacked)

        if not isinstance(name, numba.types.StringLiteral):
            return None
        return numba.void(name, numba.types.UniTuple(numba.int64, count)), generate

    typed.__name__ = typed.__qualname__ = emit.__name__
    return intrinsic(prefer_literal=True)(typed)


def _accumulate(
    isa: InstructionSet,
    sums: Value,
    x: Value,
    pixels: Value,
    taps: Value,
    count: Value,
    initial: list[int],
    update: Callable[[Value, list[Value], list[list[Variable]]], None],
) -> None:
    """The loop that all tiles share: `update(tap number, address of each pixel's tap, totals by vector and pixel)`."""
    origins = [x + pixels.offset(pixel) for pixel in range(isa.pixels)]
    totals = [[Variable(x.constant(I32, [value] * isa.lanes)) for _ in origins] for value in initial]
    with count.times() as tap:
        offset = (taps + tap * 4).offset(0)
        update(tap, [origin + offset for origin in origins], totals)
    for place, total in enumerate(total for row in totals for total in row):
        (sums + place * isa.lanes * 4).store(total.value)


def _dot(vectors: int) -> Callable[..., None]:
    def dot(isa: InstructionSet, sums: Value, x: Value, pixels: Value, taps: Value, count: Value, w: Value) -> None:
        """Each tap is four input bytes, shared by all the tile's channels."""

        def update(tap: Value, addresses: list[Value], totals: list[list[Variable]]) -> None:
            weights = [
                (w + (tap * vectors + vector) * (isa.lanes * 4)).load(I32, isa.lanes) for vector in range(vectors)
            ]
            for pixel, address in enumerate(addresses):
                four = address.load(I32).spread(isa.lanes)
                for row, weight in zip(totals, weights, strict=True):
                    row[pixel].value = isa.dot(row[pixel].value, four, weight)

        _accumulate(isa, sums, x, pixels, taps, count, [0] * vectors, update)

    return dot


dot_one, dot_two = kernel(_dot(1)), kernel(_dot(2))


@kernel
def lanewise(isa: InstructionSet, sums: Value, x: Value, pixels: Value, taps: Value, count: Value, w: Value) -> None:
    """Each tap is one byte for each channel, times that channel's own 32-bit weight."""

    def update(tap: Value, addresses: list[Value], totals: list[list[Variable]]) -> None:
        weights = (w + tap * (isa.lanes * 4)).load(I32, isa.lanes)
        for total, address in zip(totals[0], addresses, strict=True):
            total.value += address.load(I8, isa.lanes).to(I32, signed=False) * weights

    _accumulate(isa, sums, x, pixels, taps, count, [0], update)


@kernel
def maximum(
    isa: InstructionSet, sums: Value, x: Value, pixels: Value, taps: Value, count: Value, planes: Value, stride: Value
) -> None:
    """The greatest stored value among the taps, less SIGN_BIT so that 32 bits compare as signed."""

    def update(tap: Value, addresses: list[Value], totals: list[list[Variable]]) -> None:
        stored = [Variable(address.load(I8, isa.lanes).to(I32, signed=False) + -SIGN_BIT) for address in addresses]
        with (planes - 1).times() as below:
            for value, address in zip(stored, addresses, strict=True):
                value.value += (address + (below + 1) * stride).load(I8, isa.lanes).to(I32, signed=False) << (
                    below + 1
                ) * 8
        for total, value in zip(totals[0], stored, strict=True):
            total.value = total.value.max(value.value)

    _accumulate(isa, sums, x, pixels, taps, count, [-SIGN_BIT], update)


@kernel
def combine(isa: InstructionSet, totals: Value, sums: Value, stride: Value, shifts: Value, count: Value) -> None:
    """One vector's 64-bit `totals` from `count` passes' `sums`, which are `stride` apart."""
    results = [Variable(totals.constant(I64, [0] * isa.lanes)) for _ in range(isa.pixels)]
    with count.times() as number:
        shift = (shifts + number * 8).load(I64)
        for pixel, result in enumerate(results):
            result.value += (sums + number * stride + pixel * isa.lanes * 4).load(I32, isa.lanes).to(I64) << shift
    for pixel, result in enumerate(results):
        (totals + pixel * isa.lanes * 8).store(result.value)


def random_bits(frame: Value, index: Value, seed: Value, layer: Value, lanes: int) -> Value:
    """Stochastic rounding's bits for `lanes` values from `index` on: Threefry-2x32 with 13 rounds."""
    keys = (seed, layer, seed ^ layer ^ 0x1BD11BDA)
    a, b = (frame + seed).to(I32).spread(lanes), frame.constant(I32, list(range(lanes))) + (index + layer)
    for number, rotation in enumerate((13, 15, 26, 6, 17, 29, 16, 24, 13, 15, 26, 6), 1):
        a += b
        b = b.call(f"llvm.fshl.v{lanes}i32", b.ir.type, b, b.constant(I32, [rotation] * lanes)) ^ a
        if number % 4 == 0:
            a, b = a + keys[number // 4 % 3], b + (keys[(number // 4 + 1) % 3] + number // 4)
    return ((a + b) >> 32 - RANDOM_BITS) & (1 << RANDOM_BITS) - 1


def _requantize(
    lane: Any, *, plain: bool = False, minifloat: bool = False, stochastic: bool = False
) -> Callable[..., None]:
    """A `plain` one has no multiplier, and the same offset for every pixel."""
    size = lane.width // 8

    def requantize(
        isa: InstructionSet,
        sums: Value,
        y: Value,
        pixels: Value,
        channels: Value,
        constants: Value,
        row: Value,
        low: Value,
        high: Value,
        base: Value,
        planes: Value,
        stride: Value,
        precision: Value,
        draws: Value,
        frames: Value,
        channel: Value,
        seed: Value,
        layer: Value,
    ) -> None:
        """Scale, round, clamp and store one vector of `channels` for each pixel.

        `constants` has rows of `row` bytes: shift, half, probe and mask, then a multiplier and an offset for each kind
        of pixel. Every rounding mode is `(v + half + ((v >> probe) & mask)) >> shift`; see jobs.py.
        For stochastic rounding, `draws` has each pixel's sample and the index of its first value.
        """
        shift, half, probe, mask = ((constants + row * i).load(lane, isa.lanes) for i in range(4))
        codes = []
        for pixel in range(isa.pixels):
            scaling = constants + (row * 4 if plain else pixels.offset(2 * isa.pixels + pixel))
            value = (sums + pixel * isa.lanes * size).load(lane, isa.lanes)
            value = (value if plain else value * scaling.load(lane, isa.lanes)) + (scaling + row).load(lane, isa.lanes)
            if minifloat:
                code = _round_to_precision(value, shift, half, probe, mask, precision)
            elif stochastic:
                frame, index = (frames + draws.offset(pixel) * 8).load(I64), draws.offset(isa.pixels + pixel) + channel
                code = (
                    value + ((random_bits(frame, index, seed, layer, isa.lanes).to(I64) << shift) >> RANDOM_BITS)
                ) >> shift
            else:
                code = (value + half + ((value >> probe) & mask)) >> shift
            codes.append((code.max(low).min(high) - base).to(I32))
        wanted = y.constant(I32, list(range(isa.lanes))) < channels
        places = [y + pixels.offset(isa.pixels + pixel) for pixel in range(isa.pixels)]
        for place, code in zip(places, codes, strict=True):
            isa.store(place, code.to(I8), wanted)
        with (planes - 1).times() as below:
            for place, code in zip(places, codes, strict=True):
                isa.store(place + (below + 1) * stride, (code >> (below + 1) * 8).to(I8), wanted)

    return requantize


def _round_to_precision(value: Value, shift: Value, half: Value, probe: Value, mask: Value, precision: Value) -> Value:
    """Here the number of bits to drop depends on the value. So the constants are those for dropping 62, and are
    applied to the dropped bits, moved up to fill 62, below the lowest kept bit and the sign."""
    zeros = value.max(value * -1).call(
        f"llvm.ctlz.v{value.lanes}i64", value.ir.type, Value(value.builder, ir.IntType(1)(0))
    )
    dropped = (zeros * -1 + 64 - precision).max(shift)
    kept = value >> dropped
    rest = (value - (kept << dropped)) << (dropped * -1 + 62)
    context = ((value >> 63) << 63) + ((kept & 1) << 62)
    return (kept + ((rest + half + ((context >> probe) & mask)) >> 62)) << (dropped - shift)


requantize_32, requantize_32_plain = kernel(_requantize(I32)), kernel(_requantize(I32, plain=True))
requantize_64, requantize_64_plain = kernel(_requantize(I64)), kernel(_requantize(I64, plain=True))
requantize_stochastic = kernel(_requantize(I64, stochastic=True))
requantize_minifloat = kernel(_requantize(I64, minifloat=True))


def _at(context: Any, address: Any, kind: Any) -> Any:
    """An address as a pointer to `kind`, for indexing."""
    pointer = numba.types.CPointer(kind.dtype)
    return pointer(numba.int64, kind), lambda context, b, _, values: b.inttoptr(
        values[0], context.get_value_type(pointer)
    )


at: Any = intrinsic(_at)


@kernel
def copy_bytes(isa: InstructionSet, to: Value, source: Value, count: Value) -> None:
    numba.core.cgutils.raw_memcpy(to.builder, to.pointer(I8).ir, source.pointer(I8).ir, count.ir, 1)
