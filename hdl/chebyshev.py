"""The Chebyshev iteration as a circuit, and the function unit that sums a series on it."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
from amaranth import Cat, Const, Shape, Value, signed

from bittrue.graphs.chebyshev import Iteration, Series, round_off
from bittrue.graphs.ops import Array
from bittrue.hdl.arithmetic import clamp, holding
from bittrue.hdl.dataflow import Flow, FlowCircuit, Node, Schedule
from bittrue.hdl.memories import Image, address_bits

STEP_CYCLES = 4
"""From one value of the iteration to the next: operands, product, difference, rounding."""
SERIES_ROM = "series"

_LISTED_FRACTION = 16
"""With more fraction bits, the errors of any iteration add up to less than 1. With these, every x can be tried."""

_Term = tuple[Node | None, int]
"""A node shifted left. No node stands for the number 1."""


class IterationPipeline(FlowCircuit):
    """Takes x, from -1 to 1, and gives T[1] to T[degree] on `y`: one x a cycle, unless `multipliers` limits it."""

    def __init__(self, iteration: Iteration, multipliers: int | None = None) -> None:
        super().__init__(Schedule.quickest(iteration_flow(iteration), multipliers), "iteration")


class FunctionUnit(FlowCircuit):
    """Takes codes of `shape` and gives the series' values on `y[0]`: one a cycle, unless `multipliers` limits it."""

    def __init__(self, series: Series, shape: Shape, multipliers: int | None = None, name: str = "function") -> None:
        super().__init__(Schedule.densest(series_flow(series, shape), multipliers), name)


def iteration_flow(iteration: Iteration) -> Flow:
    flow = Flow(signed(iteration.fraction + 2))
    flow.outputs = _iterate(flow, iteration, flow.input, range(1, iteration.degree + 1), None)
    return flow


def series_flow(series: Series, shape: Shape) -> Flow:
    flow, iteration, bits, stored = Flow(shape), series.iteration, series.segment_bits, stored_degrees(series)
    offset = flow.logic("offset", lambda x: x - series.first, flow.input)
    last = series.codes - 1
    place = flow.logic("place", lambda x: clamp(x, 0, last), offset, shape=Shape(bits + _segment_bits(series)))
    t = flow.logic(
        "t", lambda x: (Cat(Const(1, 1), x[:bits]) ^ 1 << bits).as_signed().shift_left(series.guard_bits), place
    )
    segment = flow.logic("segment", lambda x: x[bits:], place)
    word = flow.read(SERIES_ROM, series_image(series, series), segment)
    ends = np.cumsum([series.widths[k] for k in stored]).tolist()
    coefficients = {
        k: flow.logic(f"c{k}", partial(_field, end - series.widths[k], end), word)
        for k, end in zip(stored, ends, strict=True)
    }
    degrees = [k for k in range(1, iteration.degree + 1) if series.coefficients[:, k].any()]
    positions = series.position(np.arange(1 << bits)) if bits <= _LISTED_FRACTION else None
    terms = [
        flow.product(coefficients[k], polynomial) if k in stored else polynomial
        for k, polynomial in zip(degrees, _iterate(flow, iteration, t, degrees, positions), strict=True)
    ]
    # The width holds for any coefficients that fit the ROM.
    sizes = [iteration.fraction + series.widths[0], *(term.shape.width for term in terms)]
    widest = signed(sum(1 << size for size in sizes).bit_length())
    total, shift = coefficients[0], iteration.fraction
    for k, term in zip(degrees, terms, strict=True):
        total, shift = flow.logic(f"sum{k}", partial(_shift_add, shift), total, term, shape=widest), 0
    rounded = flow.logic(
        "rounded",
        lambda x: round_off(x.shift_left(shift), series.shift),
        total,
        shape=signed(max(widest.width - series.shift, 1) + 1),
    )
    limits = series.low, series.high
    flow.outputs = [flow.logic("y", lambda x: clamp(x, *limits), rounded, shape=holding(*limits))]
    return flow


def stored_degrees(series: Series) -> list[int]:
    """Those whose coefficients are in the ROM. One that is 0 in all segments, or 1 in all, takes no multiplier."""
    columns = enumerate(series.coefficients.T)
    return [k for k, column in columns if not k or set(column.tolist()) not in ({0}, {1})]


def series_image(series: Series, built: Series) -> Image:
    """The coefficients of `series`, for a circuit that was built for `built`: a word for each segment."""
    stored = stored_degrees(built)
    return Image(series.coefficients[:, stored], tuple(built.widths[k] for k in stored))


def _segment_bits(series: Series) -> int:
    return address_bits(len(series.coefficients))


def _field(start: int, stop: int, word: Value) -> Value:
    return word[start:stop].as_signed()


def _shift_add(shift: int, total: Value, term: Value) -> Value:
    return total.shift_left(shift) + term


def _iterate(flow: Flow, iteration: Iteration, x: Node, degrees: Sequence[int], values: Array | None) -> list[Node]:
    """T of those `degrees`, and only what they need. `values` lists all that `x` can be, if that is known."""
    fraction = iteration.fraction
    u_shapes, t_shapes = _shapes(iteration, values)

    def times(a: _Term, b: _Term) -> _Term:
        return (flow.product(a[0], b[0]) if a[0] and b[0] else a[0] or b[0]), a[1] + b[1]

    def lane(name: str, shape: Shape, *terms: _Term) -> _Term:
        """The first term less the second, rounded."""

        def subtract(*values: Value) -> Value:
            first, second = (v.shift_left(shift) for v, (_, shift) in zip((*values, Const(1)), terms, strict=False))
            return first - second

        nodes = [node for node, _ in terms if node]
        exact = flow.logic(f"{name}_exact", subtract, *nodes, shape=signed(shape.width + fraction + 1))
        return flow.logic(name, lambda value: round_off(value, fraction), exact, shape=shape), 0

    @cache
    def u(j: int) -> _Term:
        if j < 2:
            return (x, 1) if j else (None, fraction)
        return lane(f"u{j}", u_shapes[j], times(u(1), u(j - 1)), times(u(0), u(j - 2)))

    @cache
    def t(k: int) -> _Term:
        if k < 2:
            return (x, 0) if k else (None, fraction)
        j = (k - 2) % iteration.lanes + 1
        return lane(f"t{k}", t_shapes[k], times(u(j), t(k - j)), times(u(j - 1), t(k - j - 1)))

    return [node for node, _ in map(t, degrees) if node]


def _shapes(iteration: Iteration, values: Array | None) -> tuple[list[Shape], list[Shape]]:
    """Those that hold each U and each T, whose rounding errors can take them well past their true limits."""
    one = 1 << iteration.fraction
    if values is None and iteration.fraction > _LISTED_FRACTION:
        u = [holding(-1, (j + 2) * one - 1) for j in range(iteration.lanes + 1)]
        return u, [signed(iteration.fraction + 2)] * (iteration.degree + 1)
    values = np.arange(-one, one + 1) if values is None else values
    u, t = (
        [holding(min(row.min(), -1), row.max()) for row in rows]
        for rows in (iteration.coefficients(values), iteration(values))
    )
    return u, t
