"""Vector kernels in float64, which holds any minifloat, and any whole number of up to 53 bits, exactly.

A register, or the requantiser's output, is a table of `RULES`, each a vector, and a word of flags. Branches on the
flags go around the whole tile, so they cost little and one compilation serves every format.
"""

from collections.abc import Callable, Iterator

from llvmlite import ir

from bittrue.graphs.rounding import RANDOM_BITS
from bittrue.sim.engine.requantizers import random_bits
from bittrue.sim.engine.vectors import I64, InstructionSet, Value, Variable, kernel

F32, F64 = ir.FloatType(), ir.DoubleType()

RULES = ("step", "relative_step", "low", "high", "least", "wrap_low", "wrap_span", "positive", "negative")
"""The last two are the fractions above which a positive and a negative number go away from zero."""
IN_USE, ROUNDS, EVEN, FLUSHES, WRAPS, INEXACT_SUM, COUNTS = (1 << bit for bit in range(7))

_EXPONENT, _SIGN = 0x7FF << 52, -(2**63)


class Real(Value):
    """A vector of float64."""

    def _new(self, value: ir.Value) -> "Real":
        return Real(self.builder, value)

    def __add__(self, other: Value | float) -> "Real":
        return self._new(self.builder.fadd(self.ir, self._like(other)))

    def __sub__(self, other: Value | float) -> "Real":
        return self._new(self.builder.fsub(self.ir, self._like(other)))

    def __mul__(self, other: Value | float) -> "Real":
        return self._new(self.builder.fmul(self.ir, self._like(other)))

    def __lt__(self, other: Value | float) -> Value:
        return Value(self.builder, self.builder.fcmp_ordered("<", self.ir, self._like(other)))

    def differs(self, other: Value | float) -> Value:
        return Value(self.builder, self.builder.fcmp_ordered("!=", self.ir, self._like(other)))

    def function(self, name: str, *others: Value) -> Value:
        return self.call(f"llvm.{name}.v{self.lanes}f64", self.ir.type, *others)

    @property
    def bits(self) -> Value:
        return Value(self.builder, self.builder.bitcast(self.ir, ir.VectorType(I64, self.lanes)))


def _real(value: Value) -> Real:
    return Real(value.builder, value.builder.bitcast(value.ir, ir.VectorType(F64, value.lanes)))


def _inverse(power_of_two: Real) -> Real:
    return _real(power_of_two.bits * -1 + (2046 << 52))


def _load(address: Value, lanes: int) -> Real:
    return _real(address.load(F64, lanes))


Flags = Value | int
"""Known when the kernel runs, or already when it is compiled."""


def _if(flags: Flags, flag: int, *, clear: bool = False) -> Iterator[None]:
    """`for _ in _if(...)` emits its body under a branch or, if the flags are known, either plainly or not at all."""
    if isinstance(flags, int):
        yield from [None] * (bool(flags & flag) != clear)
    else:
        with flags.builder.if_then(flags.builder.icmp_signed("==" if clear else "!=", (flags & flag).ir, I64(0))):
            yield


def _update(numbers: list[Variable], function: Callable[[Real], Value]) -> None:
    for number in numbers:
        number.value = function(_real(number.value))


class _Register:
    def __init__(self, rules: Value, flags: Flags, lanes: int) -> None:
        self.rules, self.flags, self.lanes = rules, flags, lanes

    def _rule(self, name: str) -> Real:
        return _load(self.rules + RULES.index(name) * self.lanes * 8, self.lanes)

    def round(self, numbers: list[Variable], random: Real | None = None) -> None:
        """`random` is from 0 up to 1, and makes it stochastic."""
        rule = self._rule

        def step_of(x: Real) -> Real:
            return _real((_real(x.bits & _EXPONENT) * rule("relative_step")).max(rule("step")))

        def to_even(x: Real) -> Real:
            # Beside this number the unit in the last place is the step, so the addition itself rounds.
            large = step_of(x) * (1.5 * 2**52)
            return (x + large) - large

        def by_thresholds(x: Real) -> Value:
            step = step_of(x)
            steps = _real(x.function("fabs")) * _inverse(step)
            below = _real(steps.function("floor"))
            # floor(x + random): a positive number grows from 1 - random on, and a negative one past random.
            positive = rule("positive") if random is None else _real((random * -1.0 + 1.0).bits - 1)
            threshold = _real((x < 0.0).choose(rule("negative") if random is None else random, positive))
            return (_real((threshold < steps - below).choose(below + 1.0, below)) * step).function("copysign", x)

        if random is None:
            for _ in _if(self.flags, EVEN):
                _update(numbers, to_even)
            for _ in _if(self.flags, ROUNDS):
                _update(numbers, by_thresholds)
        else:
            _update(numbers, by_thresholds)
        for _ in _if(self.flags, FLUSHES):
            _update(numbers, lambda x: (_real(x.function("fabs")) < rule("least")).choose(x * 0.0, x))

    def clamp(self, numbers: list[Variable]) -> None:
        low, high = self._rule("low"), self._rule("high")
        _update(numbers, lambda x: high.min(low.max(x)))  # in this order, NaN stays NaN

    def wrap(self, numbers: list[Variable]) -> None:
        def wrapped(x: Real) -> Real:
            span = self._rule("wrap_span")
            return x - span * ((x - self._rule("wrap_low")) * _inverse(span)).function("floor")

        for _ in _if(self.flags, WRAPS):
            _update(numbers, wrapped)

    def hold(self, numbers: list[Variable], overflows: Variable) -> None:
        for _ in _if(self.flags, IN_USE):
            self.round(numbers)
            before = [_real(number.value) for number in numbers]
            self.clamp(numbers)
            self.wrap(numbers)
            for _ in _if(self.flags, COUNTS):
                for number, wanted in zip(numbers, before, strict=True):
                    overflows.value = wanted.differs(number.value).choose(overflows.value + 1, overflows.value)


def _add_to_odd(a: Real, b: Real) -> Real:
    """An inexact sum gets an odd last bit, so that rounding it again to fewer bits gives what rounding once would."""
    total = a + b
    taken = total - a
    error = (a - (total - taken)) + (b - taken)
    toward_zero = total.bits + (((error.bits & _SIGN) + (total.bits & _SIGN)) >> 63)
    return _real(error.differs(0.0).choose(_real((toward_zero & -2) + 1), total))


@kernel
def multiply_add(
    isa: InstructionSet, sums: Value, row: Value, x: Value, pixels: Value, taps: Value, count: Value, w: Value
) -> None:
    """Add to `sums`, two vectors for each pixel, the products in any order."""
    lanes = isa.lanes // 2
    origins = [x + (pixels + 8 * pixel).load(I64) for pixel in range(isa.pixels)]
    places = [[sums + row * pixel + vector * lanes * 8 for vector in (0, 1)] for pixel in range(isa.pixels)]
    totals = [[Variable(_load(place, lanes)) for place in pair] for pair in places]
    with count.times() as tap:
        offset = (taps + tap * 8).load(I64)
        weights = [_load(w + (tap * 2 + vector) * (lanes * 8), lanes) for vector in (0, 1)]
        for origin, pair in zip(origins, totals, strict=True):
            value = _real((origin + offset).load(F64).spread(lanes))
            for total, weight in zip(pair, weights, strict=True):
                total.value = value.function("fmuladd", weight, total.value)
    for pair, addresses in zip(totals, places, strict=True):
        for total, place in zip(pair, addresses, strict=True):
            place.store(total.value)


@kernel
def step_by_step(
    isa: InstructionSet,
    sums: Value,
    row: Value,
    x: Value,
    pixels: Value,
    taps: Value,
    count: Value,
    w: Value,
    group: Value,
    rules: Value,
    accumulator_flags: Value,
    product_flags: Value,
    record: Value,
) -> None:
    """The same for one vector, through a datapath: `count` steps of `group` products.

    With COUNTS, `record` keeps three vectors: overflows, and the least and greatest that exact partial sums reach.
    """
    arguments, builder = (isa, sums, row, x, pixels, taps, count, w), sums.builder
    # The usual datapaths get loops of their own, with no branch in them.
    key = (product_flags & IN_USE) * 1024 + (group - 1) * 2048 + accumulator_flags
    usual = [IN_USE | more | counts for more in (0, WRAPS, EVEN) for counts in (0, COUNTS)] + [COUNTS]
    other, done = builder.append_basic_block(), builder.append_basic_block()
    switch = builder.switch(key.ir, other)
    for flags in usual:
        switch.add_case(I64(flags), block := builder.append_basic_block())
        builder.position_at_end(block)
        _steps(*arguments, Value(builder, I64(1)), rules, flags, 0, record)
        builder.branch(done)
    builder.position_at_end(other)
    _steps(*arguments, group, rules, accumulator_flags, product_flags, record)
    builder.branch(done)
    builder.position_at_end(done)


def _steps(
    isa: InstructionSet,
    sums: Value,
    row: Value,
    x: Value,
    pixels: Value,
    taps: Value,
    count: Value,
    w: Value,
    group: Value,
    rules: Value,
    accumulator_flags: Flags,
    product_flags: Flags,
    record: Value,
) -> None:
    lanes = isa.lanes // 2
    accumulator = _Register(rules, accumulator_flags, lanes)
    products = _Register(rules + len(RULES) * lanes * 8, product_flags, lanes)
    origins = [x + (pixels + 8 * pixel).load(I64) for pixel in range(isa.pixels)]
    totals, exact = ([Variable(_load(sums + row * pixel, lanes)) for pixel in range(isa.pixels)] for _ in range(2))
    overflows, least, greatest = (
        Variable(record.load(I64, lanes)),
        *(Variable(_load(record + i * lanes * 8, lanes)) for i in (1, 2)),
    )

    def products_of(tap: Value) -> list[Variable]:
        offset, weight = (taps + tap * 8).load(I64), _load(w + tap * (lanes * 16), lanes)
        terms = [Variable(weight * _real((origin + offset).load(F64).spread(lanes))) for origin in origins]
        products.hold(terms, overflows)
        return terms

    accumulator.hold(totals, overflows)
    with count.times() as step:
        terms = products_of(step * group)
        with (group - 1).times() as member:
            for term, more in zip(terms, products_of(step * group + member + 1), strict=True):
                term.value = term.value + more.value
        for _ in _if(accumulator_flags, INEXACT_SUM):
            for total, term in zip(totals, terms, strict=True):
                total.value = _add_to_odd(_real(total.value), _real(term.value))
        for _ in _if(accumulator_flags, INEXACT_SUM, clear=True):
            for total, term in zip(totals, terms, strict=True):
                total.value = total.value + term.value
        for _ in _if(accumulator_flags, COUNTS):
            for total, term in zip(exact, terms, strict=True):
                total.value = total.value + term.value
                least.value, greatest.value = least.value.min(total.value), greatest.value.max(total.value)
        accumulator.hold(totals, overflows)
    for pixel, total in enumerate(totals):
        (sums + row * pixel).store(total.value)
    for i, kept in enumerate((overflows, least, greatest)):
        (record + i * lanes * 8).store(kept.value)


def _rounder(element: ir.Type, stochastic: bool) -> Callable[..., None]:
    def round_vectors(
        isa: InstructionSet, target: Value, source: Value, count: Value, rules: Value, flags: Value, random: Value
    ) -> None:
        """Clamp, round and wrap `count` vectors. The limits are values of the format, so the clamp may come first."""
        lanes, builder = isa.lanes // 2, target.builder
        register, size = _Register(rules, flags, lanes), lanes * (8 if element is F64 else 4)
        with count.times() as i:
            loaded = (source + i * size).load(element, lanes).ir
            numbers = [Variable(Real(builder, builder.fpext(loaded, ir.VectorType(F64, lanes))))]
            register.clamp(numbers)
            register.round(numbers, _load(random + i * size, lanes) if stochastic else None)
            register.wrap(numbers)
            (target + i * size).store(
                Value(builder, builder.fptrunc(numbers[0].value.ir, ir.VectorType(element, lanes)))
            )

    return round_vectors


round_doubles, round_singles = kernel(_rounder(F64, False)), kernel(_rounder(F32, False))
round_stochastically = kernel(_rounder(F64, True))


@kernel
def draw(isa: InstructionSet, target: Value, count: Value, frame: Value, seed: Value, layer: Value) -> None:
    """Stochastic rounding's fractions for one frame's first `count` whole vectors of values."""
    with count.times() as i:
        bits = random_bits(frame, i * isa.lanes, seed, layer, isa.lanes)
        fractions = Real(i.builder, i.builder.sitofp(bits.ir, ir.VectorType(F64, isa.lanes))) * 2.0**-RANDOM_BITS
        (target + i * isa.lanes * 8).store(fractions)
