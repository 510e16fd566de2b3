"""The per-layer table: formats, and how much each tensor suffers from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bittrue.graphs import evaluate
from bittrue.graphs.formats import MAX_BITS, Fixed
from bittrue.graphs.graph import Graph, Node
from bittrue.graphs.ops import Array, Conv, Lookup, Pool, Shape
from bittrue.graphs.program import Program, Step
from bittrue.sim.engine import Simulator, run_step
from bittrue.sim.scoring import Noise

_MOST_SAMPLES = 256
_VALUE_BUDGET = 2**24


@dataclass(frozen=True)
class Layer:
    """`activations` is the output's format. `saturated` is the share of its values, from 0 to 1, that did not fit."""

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


def operation(op: object, shape: Shape) -> str:
    if isinstance(op, Conv) and shape[:2] == (1, 1):
        return "dense"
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
            str(step.accumulator) if operation(step.op, step.shape) not in ("lookup", "max pool", "move") else None,
        )
        for step in program.steps
    ]


def input_formats(program: Program) -> dict[str, str]:
    return {source.port.name: str(source.tensor.format.at(source.tensor.scale)) for source in program.inputs}


def mean_weight_bits(program: Program) -> float | None:
    layers = [
        (s.op.weights.size, s.weight_format.bits) for s in program.steps if isinstance(s.op, Conv) and s.weight_format
    ]
    return sum(size * bits for size, bits in layers) / sum(size for size, _ in layers) if layers else None


def sample_count(program: Program) -> int:
    """How many samples `measure` should be given."""
    return max(1, min(_MOST_SAMPLES, _VALUE_BUDGET // sum(tensor.size for tensor in program.tensors.values())))


def measure(simulator: Simulator, graph: Graph | None, samples: Mapping[str, Array]) -> list[Layer]:
    """The table with saturation, and with each tensor's noise against the float Graph if there is one."""
    program, codes = simulator.program, simulator.trace(samples)
    noises = {name: Noise() for name in codes}
    if graph:
        batch = evaluate.batch_size(graph)
        for start in range(0, len(next(iter(samples.values()))), batch):
            part = slice(start, start + batch)
            for name, meant in evaluate.trace(graph, {name: x[part] for name, x in samples.items()}):
                noises[name].add(codes[name][part] * np.float32(program.tensors[name].scale), meant)
    return [
        replace(
            layer,
            sqnr_db=noises[step.name].db if graph else None,
            saturated=_saturated(step, graph.named[step.name] if graph else None, codes, simulator.threads),
        )
        for layer, step in zip(describe(program), program.steps, strict=True)
    ]


def _saturated(step: Step, node: Node | None, codes: Mapping[str, Array], threads: int) -> float:
    """The limits of a ReLU or Clip are meant, and do not count. Without the Graph, a lower limit of 0 is a ReLU's."""
    r, own = step.requantizer, codes[step.name]
    low = r.low if (node.low / step.scale < r.low - 1 if node else r.low == step.format.low < 0) else -math.inf
    high = r.high if (node.high / step.scale > r.high + 1 if node else r.high == step.format.high) else math.inf
    at_limit = (own <= low) | (own >= high)
    if isinstance(step.op, Lookup):  # its table is already clamped
        return float(np.mean(at_limit & (own != 0)))
    if not at_limit.any():
        return 0.0
    wide = Fixed(MAX_BITS)
    unclamped = run_step(
        replace(step, requantizer=replace(r, low=wide.low, high=wide.high), format=wide), codes, threads
    )
    return float(np.mean((unclamped < low) | (unclamped > high)))
