"""The vector kernels for the commonest steps, which go from input bytes to output bytes in registers, tile after tile.

Their requantiser is one fused multiply-add in float32. That rounds the exact product once, with ties to even. Adding
`MAGIC` makes it round to a whole number, which stands in the float's low bits. constants.py says when this is exact.
"""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from bittrue.sim.engine.tiles import Totals, Update, accumulate, add_dots, add_lanes, origins
from bittrue.sim.engine.vectors import I8, I16, I32, InstructionSet, Value, Variable, kernel

MAGIC = 3 * 2**22
"""From 2**23 to 2**24, float32 has just the whole numbers."""


def _scaled(sums: Value, gain: Value, magic: Value) -> Value:
    builder, floats = sums.builder, ir.VectorType(ir.FloatType(), sums.lanes)
    factor, addend = (Value(builder, builder.bitcast(bits.ir, floats)) for bits in (gain, magic))
    result = Value(builder, builder.sitofp(sums.ir, floats)).call(f"llvm.fma.v{sums.lanes}f32", floats, factor, addend)
    return Value(builder, builder.bitcast(result.ir, sums.ir.type))


def _wanted(like: Value, lanes: int, count: Value) -> Value:
    return like.constant(I8, list(range(lanes))) < count.min(lanes)


def _sweep(update: Update, vectors: int) -> Callable[..., None]:
    def sweep(
        isa: InstructionSet,
        x: Value,
        y: Value,
        table: Value,
        tiles: Value,
        taps: Value,
        count: Value,
        channels: Value,
        w: Value,
        constants: Value,
        magic: Value,
        low: Value,
        high: Value,
        stride: Value,
        split: Value,
    ) -> None:
        """`constants` has a row of gains, and then one of biases for each kind of pixel. Gains, `magic` and the limits
        are floats' bits. `stride` leads to the output's second plane, or is 0. After the `count` taps come `split`
        more, in which each vector reads a place of its own."""
        size, wanted = isa.lanes * 4, _wanted(x, vectors * isa.lanes, channels)
        gains = [(constants + vector * size).load(I32, isa.lanes) for vector in range(vectors)]
        magic, low, high = (bits.to(I32).spread(isa.lanes) for bits in (magic, low, high))
        with tiles.times() as number:
            pixels = table + number * (isa.pixels * 12)
            biases = origins(isa, constants, pixels + isa.pixels * 8)
            totals = [[Variable((bias + v * size).load(I32, isa.lanes)) for bias in biases] for v in range(vectors)]
            accumulate(isa, update, [totals], x, pixels, taps, count, w)
            if update is add_dots and vectors == 2 and not isa.bundled:
                accumulate(
                    isa, update, [totals[:1], totals[1:]], x, pixels, taps + count * 4, split, w + count * 2 * size
                )
            codes = [
                [
                    _scaled(row[pixel].value, gain, magic).max(low).min(high).view(I8)
                    for row, gain in zip(totals, gains, strict=True)
                ]
                for pixel in range(isa.pixels)
            ]
            places = origins(isa, y, pixels + isa.pixels * 4)

            def store(plane: int) -> None:
                for place, code in zip(places, codes, strict=True):
                    isa.store(place + stride * plane, code[0].pick(code[-1], range(plane, vectors * size, 4)), wanted)

            store(0)
            with (stride * -1 < 0).when():
                store(1)

    return sweep


dot_one, dot_two = (kernel(_sweep(add_dots, vectors)) for vectors in (1, 2))
lanewise_one, lanewise_two = (kernel(_sweep(partial(add_lanes, short=True), vectors)) for vectors in (1, 2))


@kernel
def maximum(
    isa: InstructionSet, x: Value, y: Value, table: Value, tiles: Value, taps: Value, count: Value, channels: Value
) -> None:
    """A max pool that leaves its bytes as they are, so a vector holds four times the channels."""
    lanes = isa.lanes * 4

    def update(isa: InstructionSet, _: Value, addresses: list[Value], totals: Totals) -> None:
        for total, address in zip(totals[0], addresses, strict=True):
            total.value = total.value.call(f"llvm.umax.v{lanes}i8", total.value.ir.type, address.load(I8, lanes))

    wanted = _wanted(x, lanes, channels)
    with tiles.times() as number:
        pixels = table + number * (isa.pixels * 12)
        greatest = [Variable(x.constant(I8, [0] * lanes)) for _ in range(isa.pixels)]
        accumulate(isa, update, [[greatest]], x, pixels, taps, count, x)
        for place, total in zip(origins(isa, y, pixels + isa.pixels * 4), greatest, strict=True):
            isa.store(place, total.value, wanted)


@kernel
def join(isa: InstructionSet, y: Value, x: Value, stride: Value, centre: Value, count: Value) -> None:
    """`count` words, less `centre`, from the bytes at `x` and those `stride` further on, or zeros if that is 0."""
    lanes, factor = isa.lanes * 2, stride.min(1) * 256
    with ((count + lanes - 1) >> lanes.bit_length() - 1).times() as part:
        done = part * lanes
        low, high = ((x + done + offset).load(I8, lanes).to(I16, signed=False) for offset in (0, stride))
        isa.store(y + done * 2, (low + high * factor - centre).view(I8), _wanted(x, 2 * lanes, (count - done) * 2))


def _runs(fills: bool) -> Callable[..., None]:
    def run(isa: InstructionSet, y: Value, x: Value, table: Value, count: Value) -> None:
        """Rows of (target, source, length) are copied from `x`, or filled with that byte."""
        lanes = isa.lanes * 4
        with count.times() as number:
            target, source, length = ((table + number * 12).offset(field) for field in range(3))
            with ((length + lanes - 1) >> lanes.bit_length() - 1).times() as part:
                done = part * lanes
                values = x.to(I8).spread(lanes) if fills else (x + source + done).load(I8, lanes)
                isa.store(y + target + done, values, _wanted(x, lanes, length - done))

    return run


copy, fill = kernel(_runs(fills=False)), kernel(_runs(fills=True))
