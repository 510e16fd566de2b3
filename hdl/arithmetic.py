"""Pipelined integer arithmetic, in the widths that proven ranges allow."""

from collections.abc import Sequence

import numpy as np
from amaranth import Const, Module, Mux, Shape, Signal, Value

from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import Array
from bittrue.graphs.program import Tensor
from bittrue.graphs.whole import unbounded
from bittrue.hdl.reloading import require_fit


def holding(low: int | Array, high: int | Array) -> Shape:
    """The narrowest shape for zero and every integer from the least of `low` to the greatest of `high`."""
    format = Fixed.holding(min(int(np.min(low)), 0), max(int(np.max(high)), 0))
    return Shape(format.bits, format.signed)


def code_shape(tensor: Tensor) -> Shape:
    return holding(tensor.ordinals[0], tensor.ordinals[-1])


def code_bits(tensor: Tensor) -> int:
    return int(code_shape(tensor).width)


def named(m: Module, value: Value, name: str) -> Value:
    """An expression as a signal. Amaranth builds an unnamed one again wherever it is used."""
    if isinstance(value, Const | Signal):
        return value
    signal = Signal(value.shape(), name=name)
    m.d.comb += signal.eq(value)
    return signal


def narrowed(m: Module, value: Value, shape: Shape) -> Value:
    """As a signal of `shape`, which is known to hold it, if that is narrower."""
    signal = Signal(shape if shape.width <= len(value) else value.shape(), name="term")
    m.d.comb += signal.eq(value)
    return signal


def update(m: Module, register: Signal, enable: Value, value: Value | int) -> None:
    m.d.sync += register.eq(Mux(enable, value, register))


def add_modulo(m: Module, value: Value, change: Value, modulus: int) -> tuple[Value, Value]:
    """The sum of two numbers below `modulus`, and whether it wrapped round."""
    moved = named(m, value + change, "moved")
    return Mux(moved >= modulus, moved - modulus, moved), moved >= modulus


def clamp(value: Value, low: int, high: int) -> Value:
    """Only the comparisons that the value's shape makes necessary are built."""
    format, result = Fixed(len(value), value.shape().signed), value
    if high < format.high:
        result = Mux(value > high, high, result)
    return Mux(value < low, low, result) if low > format.low else result


def wrap(value: Value, bits: int, signed: bool) -> Value:
    kept = (value | Const(0, bits))[:bits]
    return kept.as_signed() if signed else kept


class Pipeline:
    """Registers that never stall. `valid` is the only one that is reset, and says which cycles carry a value.

    `pipe.step(total=a + b)` ends a clock cycle. From then on `pipe["total"]` is that sum, delayed to the present step.
    """

    def __init__(self, m: Module, valid: Value, **values: Value) -> None:
        self.m, self.valid, self.depth = m, valid, 0
        self._values: dict[str, tuple[int, Value]] = {}
        self.add(**values)

    def add(self, **values: Value) -> None:
        """Name values that belong to the present step."""
        self._values |= {name: (self.depth, value) for name, value in values.items()}

    def step(self, shape: Shape | None = None, **values: Value) -> None:
        """`shape` is known to hold all of `values`, and is used where it is narrower than their own."""
        self.depth += 1
        valid = Signal(name=f"valid_{self.depth}")
        self.m.d.sync += valid.eq(self.valid)
        self.valid = valid
        self.add(**{name: self._register(name, self.depth, value, shape) for name, value in values.items()})

    def wait(self, steps: int) -> None:
        for _ in range(steps):
            self.step()

    def __getitem__(self, name: str) -> Value:
        depth, value = self._values[name]
        for later in range(depth + 1, self.depth + 1):
            value = self._register(name, later, value)
        self.add(**{name: value})
        return value

    def _register(self, name: str, depth: int, value: Value, shape: Shape | None = None) -> Value:
        if isinstance(value, Const):
            return value
        if not len(value):
            return Const(0)  # Verilog has no empty registers
        shape = shape if shape is not None and shape.width <= len(value) else value.shape()
        register = Signal(shape, name=f"{name}_{depth}", reset_less=True)
        self.m.d.sync += register.eq(value)
        return register


class Wires(Pipeline):
    """The same arithmetic within one cycle."""

    def step(self, shape: Shape | None = None, **values: Value) -> None:
        self.add(**{name: named(self.m, value, name) if len(value) else Const(0) for name, value in values.items()})


def tree_depth(terms: int) -> int:
    return (terms - 1).bit_length()


def add_trees(pipe: Pipeline, trees: Sequence[Sequence[Value]], shape: Shape) -> list[Value]:
    """The sum of each of equally long lists, after `tree_depth` steps. `shape` holds every partial sum."""
    while len(trees[0]) > 1:
        pairs = range(0, len(trees[0]), 2)
        sums = {f"sum{t}_{k}": sum(tree[k + 1 : k + 2], tree[k]) for t, tree in enumerate(trees) for k in pairs}
        pipe.step(shape, **sums)
        trees = [[pipe[f"sum{t}_{k}"] for k in pairs] for t in range(len(trees))]
    return [tree[0] for tree in trees]


def accumulate(pipe: Pipeline, term: Value, shape: Shape) -> Value:
    """One step later, the sum of the terms so far. It starts afresh after a term that has `ends` set."""
    fresh, total = Signal(init=1), Signal(shape, name="accumulator", reset_less=True)
    update(pipe.m, fresh, pipe.valid, pipe["ends"])
    update(pipe.m, total, pipe.valid, Mux(fresh, 0, total) + term)
    pipe.step()
    return total


class Factor:
    """Multiplication by constants, which takes no multiplier where each is zero or plus or minus a power of two."""

    def __init__(self, name: str, values: Array) -> None:
        self.name, sizes = name, abs(unbounded(values))
        self.multipliers = int((sizes & (sizes - 1)).any())
        common = int(np.bitwise_or.reduce(sizes, axis=None)) or 1
        self._least = (common & -common).bit_length() - 1
        self.fields = self.fields_for(values)
        """What `apply` needs to find in the pipeline."""

    def fields_for(self, values: Array) -> dict[str, Array]:
        values = unbounded(values)
        require_fit(bool((values % (1 << self._least)).any()), False, f"a finer {self.name}")
        values = values >> self._least
        if self.multipliers:
            return {self.name: values}
        require_fit(bool((abs(values) & (abs(values) - 1)).any()), False, f"a real multiplier for its {self.name}")
        exponents = np.log2(np.abs(values.astype(np.float64)).clip(min=1)).astype(np.int64)
        return {f"{self.name}_shift": exponents, f"{self.name}_sign": np.sign(values)}

    def apply(self, pipe: Pipeline, value: Value) -> Value:
        if self.multipliers:
            return (value * pipe[self.name]).shift_left(self._least)
        shifts, signs = self.fields.values()
        if (signs != 1).any():
            sign = pipe[f"{self.name}_sign"]
            value = Mux(sign.any(), Mux(sign < 0, -value, value), 0)
        return (value << pipe[f"{self.name}_shift"] if shifts.any() else value).shift_left(self._least)
