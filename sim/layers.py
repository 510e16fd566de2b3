"""The per-layer table: formats, and how much each tensor suffers from them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bittrue.graphs import evaluate
from bittrue.graphs.formats import Fixed, Minifloat
from bittrue.graphs.graph import Graph, Node
from bittrue.graphs.ops import Array, Conv, Lookup, Pool, Shape, Transform, is_fixed, selects
from bittrue.graphs.program import Program, Step
from bittrue.graphs.rounding import Rounding
from bittrue.graphs.samples import slices
from bittrue.sim.engine import Simulator, record_exact_sums, run_step
from bittrue.sim.lowering import OPERAND, source_of
from bittrue.sim.metrics import Noise

_MOST_SAMPLES = 256
_VALUE_BUDGET = 2**24


@dataclass(frozen=True)
class Layer:
    """`activations` is the output's format. `saturated` is the share of its values, from 0 to 1, that did not fit.

    `safe_bits` is the accumulator that is proven never to overflow, and `needed_bits` the one that the data needed.
    Both count in the products' steps. `overflows` counts the times that the accumulator or a product did not fit.
    """

    name: str
    operation: str
    shape: Shape
    macs: int
    weights: str | None = None
    activations: str | None = None
    scale: float | None = None
    accumulator: str | None = None
    sqnr_db: float | None = None
    saturated: float | None = None
    safe_bits: int | None = None
    needed_bits: int | None = None
    overflows: int | None = None


def operation(op: object, shape: Shape) -> str:
    if is_fixed(op):
        return "fixed filter"
    if isinstance(op, Lookup) and op.series:
        return "series"
    if isinstance(op, Conv) and shape[:2] == (1, 1):
        return "dense"
    if isinstance(op, Transform):
        return f"inverse {op.kind}" if op.inverse else op.kind
    return f"{op.kind} pool" if isinstance(op, Pool) else type(op).__name__.lower()


def describe(program: Program) -> list[Layer]:
    return [
        Layer(
            step.name,
            operation(step.op, step.shape),
            step.shape,
            step.macs,
            str(step.weight_format) if step.weight_format else None,
            str(step.format.at(step.scale)),
            step.scale,
            str(step.accumulator) if not (isinstance(step.op, Lookup) or selects(step.op)) else None,
            safe_bits=step.exact_accumulator.bits if isinstance(step.op, Conv) else None,
        )
        for step in program.steps
    ]


def input_formats(program: Program) -> dict[str, str]:
    return {source.port.name: str(source.tensor.format.at(source.tensor.scale)) for source in program.inputs}


def mean_weight_bits(program: Program) -> float | None:
    layers = [
        (s.op.weights.size, s.weight_format.bits)
        for s in program.steps
        if isinstance(s.op, Conv) and s.weight_format and not s.op.fixed
    ]
    return sum(size * bits for size, bits in layers) / sum(size for size, _ in layers) if layers else None


def sample_count(program: Program) -> int:
    """How many samples `measure` should be given."""
    return max(1, min(_MOST_SAMPLES, _VALUE_BUDGET // sum(tensor.size for tensor in program.tensors.values())))


def measure(simulator: Simulator, graph: Graph | None, samples: Mapping[str, Array], frames: Array) -> list[Layer]:
    """The table with what the samples show, against the float Graph if there is one.

    An accumulator that is not exact is judged instead on all that the simulator's `records` have gathered.
    """
    program, records = simulator.program, dict(simulator.records or {})
    values = Simulator(program, simulator.threads).trace(samples, frames)
    noises = {name: Noise() for name in values}
    if graph:
        for part in slices(len(frames), evaluate.batch_size(graph)):
            for name, meant in evaluate.trace(graph, {name: x[part] for name, x in samples.items()}):
                for copy in noises.keys() & {name, name + OPERAND}:
                    noises[copy].add(values[copy][part] * program.tensors[copy].scale, meant)
    table = []
    for layer, step in zip(describe(program), program.steps, strict=True):
        node = graph.named[source_of(step, graph)] if graph else None
        saturated = _saturated(step, node, values, simulator.threads)
        layer = replace(layer, sqnr_db=noises[step.name].db if graph else None, saturated=saturated)
        if isinstance(step.op, Conv):
            record = records.get(step.name) or record_exact_sums(step, values[step.inputs[0].name])
            needed = Fixed.holding(min(int(record.low), -step.exact_accumulator.signed), int(record.high))
            layer = replace(layer, needed_bits=needed.bits, overflows=record.overflows)
        table.append(layer)
    return table


def _saturated(step: Step, node: Node | None, values: Mapping[str, Array], threads: int) -> float:
    """The limits of a ReLU or Clip are meant, and do not count. Without the Graph, a lower limit of 0 is a ReLU's."""
    r, format, own = step.requantizer, step.format, values[step.name]
    low, high = float(max(r.low, format.low)), float(min(r.high, format.high))
    cuts_low = node.low / step.scale < low - 1 if node else r.low <= format.low < 0
    cuts_high = node.high / step.scale > high + 1 if node else r.high >= format.high
    at_limit = (cuts_low & (own <= low)) | (cuts_high & (own >= high))
    if isinstance(step.op, Lookup) and node:  # within a step is no fault of range, as with a tanh that reaches 1
        meant = evaluate.evaluate(node, [values[step.inputs[0].name] * step.inputs[0].scale]) / step.scale
        return float(np.mean((meant < low - 1) | (meant > high + 1)))
    if isinstance(step.op, Lookup):  # its table is already clamped
        return float(np.mean(at_limit & (own != 0)))
    if step.only_picks or not (format.wrap or at_limit.any()):
        return 0.0
    # Run it again with room to spare, and see what lies outside.
    room = Minifloat(8, format.precision - 1) if format.precision else Fixed(32)
    rounding = Rounding.EVEN if r.rounding is Rounding.STOCHASTIC else r.rounding
    reach = [
        int(end)
        for end in room.round(np.array([2 * low - 2 if cuts_low else low, 2 * high + 2 if cuts_high else high]))
    ]
    free = run_step(
        replace(step, requantizer=replace(r, low=reach[0], high=reach[1], rounding=rounding), format=room),
        values,
        threads,
    )
    return float(np.mean((free < low) | (free > high)))
