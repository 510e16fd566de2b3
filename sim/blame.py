"""Which layer loses the accuracy, and whether range or resolution is to blame.

Each suspect is tried alone: its error is put into the float network, and the noise at the outputs is measured.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import networkx as nx
import numpy as np

from bittrue.graphs import evaluate
from bittrue.graphs.formats import MAX_BITS, Fixed, Format, Minifloat, Scaled, Signs
from bittrue.graphs.graph import Graph, Node
from bittrue.graphs.ops import Array, Conv
from bittrue.graphs.plan import LayerPlan, Plan
from bittrue.graphs.program import Program, Step, Tensor
from bittrue.graphs.samples import slices
from bittrue.sim.calibration import Calibration, Spread
from bittrue.sim.engine import Simulator, run_step
from bittrue.sim.lowering import source_of
from bittrue.sim.metrics import decibels


@dataclass(frozen=True)
class Cause:
    """`sqnr_db` is the outputs' signal-to-noise ratio if this were the only error. `remedy` is TOML for the Plan."""

    layer: str
    part: str
    blame: str
    sqnr_db: float
    remedy: str


class Ablation:
    """The float network on a few samples, ready to be disturbed at any one tensor."""

    def __init__(self, graph: Graph, samples: Mapping[str, Array]) -> None:
        self.graph, self.values = graph, evaluate.collect(graph, samples, graph.shapes)
        self.signal = sum(_energy(self.values[name]) for name in graph.output_tensors)

    def noise(self, name: str, disturbed: Array) -> float:
        """The squared error of the outputs when the tensor `name` is `disturbed`, as a share of their energy."""
        later = nx.descendants(self.graph.dag, name)
        nodes, total = [node for node in self.graph.nodes if node.name in later], 0.0
        for part in slices(len(disturbed), evaluate.batch_size(self.graph)):
            changed = {name: disturbed[part].astype(np.float32)}
            for node in nodes:
                changed[node.name] = evaluate.evaluate(
                    node, [changed.get(x, self.values[x][part]) for x in node.inputs]
                )
            total += sum(_energy(changed[x] - self.values[x][part]) for x in self.graph.output_tensors & changed.keys())
        return min(float(np.nan_to_num(total / (self.signal or 1), nan=1e30)), 1e30)

    def with_weights(self, node: Node, step: Step) -> Array:
        """A convolution's output with the step's weights. Their mean error is left out, as the bias corrects it.

        They may also make up for errors of earlier layers, which are absent here. That is not their own error, and
        plain rounding at the same scales is then the fairer measure.
        """
        assert isinstance(node.op, Conv)
        inputs = [self.values[node.inputs[0]]]
        errors = [
            evaluate.apply(replace(node.op, weights=_weight_error(node, step, plain)), inputs)
            for plain in (False, True)
        ]
        error = min((error - error.mean(axis=(0, 1, 2)) for error in errors), key=_energy)
        return evaluate.finish(node, evaluate.apply(node.op, inputs), error)

    def clipped(self, name: str, x: Tensor) -> Array:
        values = self.values[name]
        inside = values.clip(max(x.format.low * x.scale, -1e38), min(x.format.high * x.scale, 1e38))
        return np.where(inside == values, values, self.rounded(name, x)) if x.format.wrap else inside

    def rounded(self, name: str, x: Tensor) -> Array:
        return x.format.round(self.values[name].astype(np.float64) / x.scale) * x.scale


def find_causes(program: Program, calibration: Calibration, samples: Mapping[str, Array], most: int) -> list[Cause]:
    """The worst first. Only the `most` suspects that do the greatest harm to their own tensor are tried."""
    ablation = Ablation(calibration.graph, samples)
    suspects: list[tuple[float, Cause, str, Array]] = []
    for cause, name, disturbed in _suspects(program, calibration, ablation, samples):
        harm = _energy(disturbed - ablation.values[name]) / (_energy(ablation.values[name]) or 1)
        suspects = sorted([*suspects, (harm, cause, name, disturbed.astype(np.float32))], key=lambda s: -s[0])[:most]
    causes = [replace(cause, sqnr_db=decibels(1, ablation.noise(name, x))) for harm, cause, name, x in suspects if harm]
    return sorted(causes, key=lambda cause: cause.sqnr_db)


def _suspects(
    program: Program, calibration: Calibration, ablation: Ablation, samples: Mapping[str, Array]
) -> Iterator[tuple[Cause, str, Array]]:
    graph = calibration.graph
    split = {source_of(step, graph) for step in program.steps if step.name not in graph.named}

    def of_tensor(name: str, x: Tensor, part: str, key: str) -> Iterator[tuple[Cause, str, Array]]:
        clipped, mended = ablation.clipped(name, x), _mended(x, calibration.spreads[name])
        plan = Plan(inputs={key: mended}) if part == "input" else Plan(layers={name: LayerPlan(**{key: mended})})  # type: ignore[arg-type]
        yield _cause(name, part, "range", plan), name, clipped
        yield _cause(name, part, "resolution", plan), name, ablation.values[name] + ablation.rounded(name, x) - clipped

    for source in program.inputs:
        yield from of_tensor(source.tensor.name, source.tensor, "input", source.port.name)
    actual = Simulator(program).trace(samples) if not all(step.is_exact for step in program.steps) else {}
    for step in program.steps:
        node = graph.named[source_of(step, graph)]
        if not (node.grid or step.only_picks):
            yield from of_tensor(node.name, step.output, "activations", "skip" if step.name in split else "activations")
        if isinstance(step.op, Conv) and step.weight_format and not node.weight_format:
            yield _of_weights(node, step, step.weight_format), node.name, ablation.with_weights(node, step)
        if step.datapath and not step.is_exact:
            yield _of_datapath(step), node.name, ablation.values[node.name] + _datapath_error(step, actual) * step.scale


def _cause(layer: str, part: str, blame: str, mend: Plan) -> Cause:
    return Cause(layer, part, blame, math.nan, mend.to_toml().partition("\n\n")[2].strip())


def _of_weights(node: Node, step: Step, format: Format) -> Cause:
    assert isinstance(node.op, Conv) and step.weight_scales is not None
    meant, scales = node.scaled_weights, step.weight_scales.reshape(-1, 1, 1, 1)
    beyond = _energy(meant - meant.clip(float(format.low) * scales, float(format.high) * scales))
    blame = "range" if beyond > _energy(_weight_error(node, step, plain=True)) / 2 else "resolution"
    mended = format.at(None) if format.scale else _wider(format)
    return _cause(node.name, "weights", blame, Plan(layers={node.name: LayerPlan(weights=mended)}))


def _of_datapath(step: Step) -> Cause:
    assert step.datapath
    register = step.datapath.accumulator
    rounds = step.datapath.products or (register and (register.format.precision or register.shift.any()))
    safe = Fixed(min(step.exact_accumulator.bits + (not step.exact_accumulator.signed), 128))
    mend = LayerPlan(accumulator=safe if register else None, products=safe if step.datapath.products else None)
    return _cause(step.name, "accumulator", "resolution" if rounds else "range", Plan(layers={step.name: mend}))


def _datapath_error(step: Step, values: Mapping[str, Array]) -> Array:
    assert step.datapath
    exact = replace(step, datapath=replace(step.datapath, accumulator=None, products=None))
    return np.subtract(values[step.name], run_step(exact, values), dtype=np.float64)


def _weight_error(node: Node, step: Step, plain: bool) -> Array:
    assert (
        isinstance(node.op, Conv)
        and isinstance(step.op, Conv)
        and step.weight_format
        and step.weight_scales is not None
    )
    meant, scales = node.scaled_weights, step.weight_scales.reshape(-1, 1, 1, 1)
    return np.asarray(
        (step.weight_format.round(meant / scales) if plain else step.op.weights) * scales - meant, np.float32
    )


def _mended(x: Tensor, spread: Spread) -> Format:
    """The same width at a better scale, or with a sign, if that would do much good. Otherwise more bits."""
    free = (
        replace(x.format, signed=x.format.signed or spread.low < 0, wrap=False)
        if isinstance(x.format, Fixed)
        else x.format
    )
    format, scale = spread.best([free.at(None)])
    return (
        format.at(scale) if spread.error(format, scale) < spread.error(x.format, x.scale) / 4 else _wider(free.at(None))
    )


def _wider(format: Format) -> Format:
    if isinstance(format, Minifloat):
        return Minifloat.usual(format.exponent, min(format.mantissa + 2, 23))
    bits = min(format.bits + 2, MAX_BITS)
    return (
        Fixed(bits)
        if isinstance(format, Signs)
        else (Scaled if isinstance(format, Scaled) else Fixed)(bits, format.signed)
    )


def _energy(values: Array) -> float:
    return float(np.square(values, dtype=np.float64).sum())
