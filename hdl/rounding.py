"""Rounding to a fixed or floating grid, and the random bits of stochastic rounding."""

from amaranth import Cat, Const, Module, Mux, Signal, Value

from bittrue.graphs.rounding import RANDOM_BITS, Rounding
from bittrue.hdl.arithmetic import Pipeline, holding, named, update
from bittrue.hdl.loops import Loops

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_ROUNDS = 13
_KEY_PARITY = 0x1BD11BDA


def rounding_steps(precision: int | None) -> int:
    return 5 if precision else 3


def round_off(pipe: Pipeline, least: int, rounding: Rounding, precision: int | None) -> None:
    """Drop `least + shift` bits of `value`, and so many `excess` ones more that at most `precision` remain.

    `value`, `shift` and, for stochastic rounding, `random` are in the pipeline. A negative `least` appends zeros.
    """
    if precision:
        pipe.step(above=abs(pipe["value"]).shift_right(least + precision) >> pipe["shift"])
        excess = _bit_length(pipe.m, pipe["above"])
        most = len(pipe["above"]) + 2 ** len(pipe["shift"])
        pipe.step(holding(0, most), excess=excess, shift=pipe["shift"] + excess)
    # With zeros appended, the bits just below the result survive the shift, even if that is zero.
    guard, shift = RANDOM_BITS if rounding is Rounding.STOCHASTIC else 1, pipe["shift"]
    upper = named(pipe.m, pipe["value"].shift_right(least - guard), "upper")
    rest = pipe["value"][: max(least - guard, 0)].any()
    if not isinstance(shift, Const) or shift.value:
        rest |= Cat(bit & (shift > place) for place, bit in enumerate(upper[: 2 ** len(shift) - 1])).any()
    upper = named(pipe.m, (upper | Const(0, holding(0, 2**guard))) >> shift, "shifted")
    floor = upper.shift_right(guard)
    if precision and len(floor) > precision + 1:
        floor = floor[: precision + 1].as_signed()
    pipe.step(floor=floor, fraction=upper[:guard], rest=rest)
    if rounding is Rounding.STOCHASTIC:
        pipe.step(up=(pipe["fraction"] + pipe["random"])[RANDOM_BITS])
    else:
        pipe.step(up=_rounds_up(rounding, pipe["floor"] < 0, pipe["floor"][0], pipe["fraction"], pipe["rest"]))
    pipe.step(value=pipe["floor"] + pipe["up"])


def _rounds_up(rounding: Rounding, negative: Value, odd: Value, half: Value, rest: Value) -> Value:
    """Whether to add one to the floor. `half` is the first bit dropped, and `rest` says if any later one is set."""
    return {
        Rounding.EVEN: half & (rest | odd),
        Rounding.AWAY: half & (rest | ~negative),
        Rounding.UP: half,
        Rounding.INWARD: half & (rest | negative),
        Rounding.FLOOR: Const(0),
        Rounding.CEIL: half | rest,
        Rounding.ZERO: (half | rest) & negative,
        Rounding.OUTWARD: (half | rest) & ~negative,
    }[rounding]


def _bit_length(m: Module, value: Value) -> Value:
    length = Signal(range(len(value) + 2), name="length")
    if len(value) <= 1:
        m.d.comb += length.eq(value)
        return length
    half = 1 << (len(value) - 1).bit_length() - 1
    high = value[half:].any()
    m.d.comb += length.eq(_bit_length(m, named(m, Mux(high, value[half:], value[:half]), "part")) + Mux(high, half, 0))
    return length


def random_bits(m: Module, key: tuple[int, int], size: int, take: Value) -> tuple[Value, Value]:
    """Whether they are ready, and the top bits of Threefry-2x32-13 of (frame since reset, index within `size`).

    The rounds run ahead of the values, so they add nothing to the latency. `take` moves on to the next index.
    """
    keys = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    primed = Signal(_ROUNDS + _ROUNDS // 4, name="random_primed")
    advance = named(m, take | ~primed[-1], "random_advance")
    m.d.sync += primed.eq(Cat(1, primed))

    def register(value: Value) -> Signal:
        word = Signal(32, name="random", reset_less=True)
        update(m, word, advance, value)
        return word

    places = Loops(m, [size], advance, "random_place")
    a, b = Signal(32, init=keys[0], name="keyed_frame"), Signal(32, init=keys[1], name="keyed_index")
    update(m, a, advance & places.ending(), a + 1)
    update(m, b, advance, Mux(places.ending(), keys[1], b + 1))
    for number in range(_ROUNDS):
        total = named(m, a + b, "random_sum")
        a, b = register(total), register(b.rotate_left(_ROTATIONS[number % 8]) ^ total)
        if number % 4 == 3:
            turn = number // 4 + 1
            a, b = register(a + keys[turn % 3]), register(b + (keys[(turn + 1) % 3] + turn))
    return primed[-1], a[-RANDOM_BITS:]
