"""The vector kernels that turn a tile's sums into codes, for any format and rounding mode. See tiles.py."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from bittrue.graphs.rounding import RANDOM_BITS
from bittrue.sim.engine.vectors import I8, I32, I64, InstructionSet, Value, kernel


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
        of pixel. Every rounding mode is `(v + half + ((v >> probe) & mask)) >> shift`; see constants.py.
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
        with (planes - 1).few_times() as below:
            for place, code in zip(places, codes, strict=True):
                isa.store(place + (below + 1) * stride, (code >> (below + 1) * 8).to(I8), wanted)

    return requantize


def _round_to_precision(value: Value, shift: Value, half: Value, probe: Value, mask: Value, precision: Value) -> Value:
    """Here the number of bits to drop depends on the value. So the constants are those for dropping all but a lane's
    top two, and are applied to the dropped bits, moved up to fill those, below the lowest kept bit and the sign."""
    sign: int = value.ir.type.element.width - 1
    dropped = (_bit_length(value.max(value * -1)) - precision).max(shift)
    kept = value >> dropped
    rest = (value - (kept << dropped)) << (dropped * -1 + (sign - 1))
    context = ((value >> sign) << sign) + ((kept & 1) << sign - 1)
    return (kept + ((rest + half + ((context >> probe) & mask)) >> sign - 1)) << (dropped - shift)


def _bit_length(size: Value) -> Value:
    """From a float's exponent, since AVX2 cannot count zeros. Zero has a negative length."""
    is_single = bool(size.ir.type.element == I32)
    kind, fraction, bias = (ir.FloatType(), 23, 127) if is_single else (ir.DoubleType(), 52, 1023)
    lone = size & ((size >> 1) ^ -1)  # with the second bit clear, it cannot round up to the next power of two
    real = size.builder.uitofp(lone.ir, ir.VectorType(kind, size.lanes))
    return (Value(size.builder, size.builder.bitcast(real, size.ir.type)) >> fraction) - (bias - 1)


requantize_32, requantize_32_plain = kernel(_requantize(I32)), kernel(_requantize(I32, plain=True))
requantize_64, requantize_64_plain = kernel(_requantize(I64)), kernel(_requantize(I64, plain=True))
requantize_stochastic = kernel(_requantize(I64, stochastic=True))
requantize_32_minifloat, requantize_64_minifloat = (kernel(_requantize(lane, minifloat=True)) for lane in (I32, I64))
