"""The vector kernels that form sums: each works on one tile of a few pixels by one vector of channels, or two.

Every argument is a 64-bit integer, most of them addresses. Shapes, strides and widths all arrive as data, so one
compilation serves every network. A tile's `sums` are stored as [vector][pixel][lane]. `pixels` is its table of offsets:
each pixel's input, then each one's output, then each one's constants.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

from bittrue.sim.engine.memory import CACHE_LINE
from bittrue.sim.engine.vectors import I8, I16, I32, I64, InstructionSet, Value, Variable, kernel

SIGN_BIT = 2**31
BUTTERFLIES = (3, 2, 1)
"""How many levels of a Hadamard transform may be done in registers at once."""

Totals = list[list[Variable]]
Update = Callable[[InstructionSet, Value, list[Value], Totals], None]
"""Adds one tap to a tile's totals, from the address of its weights and that of each pixel's input."""


def origins(isa: InstructionSet, x: Value, pixels: Value) -> list[Value]:
    return [x + pixels.offset(pixel) for pixel in range(isa.pixels)]


def accumulate(
    isa: InstructionSet,
    update: Update,
    parts: list[Totals],
    x: Value,
    pixels: Value,
    taps: Value,
    count: Value,
    w: Value,
) -> None:
    """Each tap has an offset and weights for each of the `parts`."""
    starts, size = origins(isa, x, pixels), len(parts[0]) * isa.lanes * 4
    if update is add_dots and isa.bundled:
        add_bundles(isa, w, starts, parts[0])
        return
    with count.times() as tap:
        for number, totals in enumerate(parts):
            offset = (taps + tap * (4 * len(parts))).offset(number)
            update(isa, w + (tap * len(parts) + number) * size, [start + offset for start in starts], totals)
        if update in (add_dots, add_words) and size > CACHE_LINE:
            for line in range(0, size, CACHE_LINE):  # the next block's weights, which may be far from the core
                (w + (count + tap) * size + line).prefetch()


def add_dots(isa: InstructionSet, w: Value, addresses: list[Value], totals: Totals, words: bool = False) -> None:
    """Each tap is four input bytes, or two words, shared by all the tile's channels."""
    weights = [(w + vector * isa.lanes * 4).load(I32, isa.lanes) for vector in range(len(totals))]
    for pixel, address in enumerate(addresses):
        four = address.load(I32).spread(isa.lanes)
        for row, weight in zip(totals, weights, strict=True):
            row[pixel].value = (isa.short_product if words else isa.dot)(row[pixel].value, four, weight)


add_words = partial(add_dots, words=True)


def add_bundles(isa: InstructionSet, w: Value, starts: list[Value], totals: Totals) -> None:
    """All the taps of `add_dots`, from what bundles.py has laid out at `w`."""
    size, rows = len(totals) * isa.lanes * 4, w + w.offset(1)
    for vector, row in enumerate(totals):
        for total in row:
            total.value += (rows + vector * isa.lanes * 4).load(I32, isa.lanes)
    entry, weights = Variable(w + 8), Variable(rows + size)
    with w.offset(0).few_times():
        count, factor = entry.value.offset(0), (entry.value + 4).load(I32).spread(isa.lanes)
        centres = [(weights.value + vector * isa.lanes * 4).load(I16, 2 * isa.lanes) for vector in range(len(totals))]
        sums = [[Variable(centre) for _ in starts] for centre in centres]
        entry.value, weights.value = entry.value + 8, weights.value + size

        def add_tap() -> None:
            add_dots(isa, weights.value, [start + entry.value.offset(0) for start in starts], sums)
            entry.value, weights.value = entry.value + 4, weights.value + size

        add_tap()
        with (count - 1).few_times():
            add_tap()
        for total, part in zip(chain(*totals), chain(*sums), strict=True):
            total.value = isa.short_product(total.value, part.value, factor)


def add_lanes(isa: InstructionSet, w: Value, addresses: list[Value], totals: Totals, short: bool = False) -> None:
    """Each tap is one byte for each channel, times that channel's own weight: of 32 bits, or of 16 if `short`."""
    for vector, row in enumerate(totals):
        weights = (w + vector * isa.lanes * 4).load(I32, isa.lanes)
        for total, address in zip(row, addresses, strict=True):
            x = _bytes(isa, address + vector * isa.lanes)
            total.value = isa.short_product(total.value, x, weights) if short else total.value + x * weights


def _bytes(isa: InstructionSet, address: Value) -> Value:
    return address.load(I8, isa.lanes).to(I32, signed=False)


def _codes(isa: InstructionSet, addresses: list[Value], base: Value | int, planes: Value, stride: Value) -> list[Value]:
    """`base` plus what all the planes hold."""
    codes = [Variable(_bytes(isa, address) + base) for address in addresses]
    with (planes - 1).few_times() as below:
        for code, address in zip(codes, addresses, strict=True):
            code.value += _bytes(isa, address + (below + 1) * stride) << (below + 1) * 8
    return [code.value for code in codes]


def _filled(isa: InstructionSet, like: Value, value: int = 0) -> list[Variable]:
    return [Variable(like.constant(I32, [value] * isa.lanes)) for _ in range(isa.pixels)]


def _keep(isa: InstructionSet, sums: Value, values: Iterable[Value]) -> None:
    for place, value in enumerate(values):
        (sums + place * isa.lanes * 4).store(value)


def _summing(update: Update, vectors: int) -> Callable[..., None]:
    def form(isa: InstructionSet, sums: Value, x: Value, pixels: Value, taps: Value, count: Value, w: Value) -> None:
        totals = [_filled(isa, x) for _ in range(vectors)]
        accumulate(isa, update, [totals], x, pixels, taps, count, w)
        _keep(isa, sums, (total.value for row in totals for total in row))

    return form


dot_one, dot_two, lanewise = (kernel(_summing(*each)) for each in ((add_dots, 1), (add_dots, 2), (add_lanes, 1)))
words_one, words_two = (kernel(_summing(add_words, vectors)) for vectors in (1, 2))


@kernel
def maximum(
    isa: InstructionSet, sums: Value, x: Value, pixels: Value, taps: Value, count: Value, planes: Value, stride: Value
) -> None:
    """The greatest stored value among the taps, less SIGN_BIT so that 32 bits compare as signed."""

    def update(isa: InstructionSet, _: Value, addresses: list[Value], totals: Totals) -> None:
        for total, code in zip(totals[0], _codes(isa, addresses, -SIGN_BIT, planes, stride), strict=True):
            total.value = total.value.max(code)

    greatest = _filled(isa, x, -SIGN_BIT)
    accumulate(isa, update, [[greatest]], x, pixels, taps, count, x)
    _keep(isa, sums, (total.value for total in greatest))


@kernel
def shrink(
    isa: InstructionSet, sums: Value, x: Value, pixels: Value, taps: Value, count: Value, passes: Value, table: Value
) -> None:
    """Each tap is an input, which has a row in `passes`. `table` has its pixels' gains, and then their thresholds."""
    totals, starts = _filled(isa, x), origins(isa, x, pixels)
    with count.times() as number:
        base, planes, stride = ((passes + number * 40 + 8 * field).load(I64) for field in (2, 3, 4))
        offset, own = (taps + number * 4).offset(0), table + number * (isa.pixels * 8)
        codes = _codes(isa, [start + offset for start in starts], base, planes, stride)
        for pixel, (total, code) in enumerate(zip(totals, codes, strict=True)):
            gain, threshold = ((own + 4 * place).load(I32).spread(isa.lanes) for place in (pixel, isa.pixels + pixel))
            total.value += (code - code.min(threshold).max(threshold * -1)) * gain
    _keep(isa, sums, (total.value for total in totals))


@kernel
def transform(
    isa: InstructionSet, sums: Value, x: Value, pixels: Value, taps: Value, count: Value, passes: Value, table: Value
) -> None:
    """A whole line for each pixel, whose taps are loaded as tiles of `sums`. Further tiles are combined from those.

    `table` has the offset of the first that is loaded and the number of further ones. For each it then has its offset
    and its number of terms, and for each term an offset and a coefficient. Last, for each of BUTTERFLIES,
    come their number and for each its first tile's offset and the distance to the next.
    """
    base, planes, stride = ((passes + 8 * field).load(I64) for field in (2, 3, 4))
    starts, size, loaded = origins(isa, x, pixels), isa.lanes * 4, sums + table.offset(0)
    with count.times() as tap:
        offset = (taps + tap * 4).offset(0)
        codes = _codes(isa, [start + offset for start in starts], base, planes, stride)
        _keep(isa, loaded + tap * (isa.pixels * size), codes)
    entry = Variable(table + 8)
    with table.offset(1).times():
        head, totals = entry.value, _filled(isa, x)
        with head.offset(1).few_times() as number:
            term = head + 8 + number * 8
            source, coefficient = sums + term.offset(0), (term + 4).load(I32).spread(isa.lanes)
            for pixel, total in enumerate(totals):
                total.value += (source + pixel * size).load(I32, isa.lanes) * coefficient
        entry.value = head + 8 + head.offset(1) * 8
        _keep(isa, sums + head.offset(0), (total.value for total in totals))
    for levels in BUTTERFLIES:
        head = entry.value
        with head.offset(0).few_times() as number:
            first, distance = ((head + number * 8).offset(field) for field in (1, 2))
            for pixel in range(isa.pixels):
                places = [sums + first + distance * k + pixel * size for k in range(2**levels)]
                values = [place.load(I32, isa.lanes) for place in places]
                for bit in (1 << level for level in range(levels)):
                    values = [values[k ^ bit] - v if k & bit else v + values[k ^ bit] for k, v in enumerate(values)]
                for place, value in zip(places, values, strict=True):
                    place.store(value)
        entry.value = head + 4 + head.offset(0) * 8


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
