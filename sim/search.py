"""The fewest bits for an accuracy budget.

Noise from different layers adds up, near enough. So each width of each layer is tried alone, in the float network.
Taking always the step that saves the most for the least noise then gives a line of ever cheaper Plans, and real runs
find the last one on it that keeps the accuracy.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from bittrue.graphs.errors import InputError
from bittrue.graphs.graph import Graph, Node
from bittrue.graphs.ops import Conv
from bittrue.graphs.plan import LayerPlan, Plan
from bittrue.sim.blame import Ablation
from bittrue.sim.choices import Choices
from bittrue.sim.equalization import pairs
from bittrue.sim.lowering import OPERAND
from bittrue.sim.trials import Bench, Result, Trials, score

Variable = tuple[str, str]
"""A layer, and "weight_bits" or "act_bits"."""

_WIDTHS = (16, 12, 8, 7, 6, 5, 4, 3, 2, 1)
_ABLATION_VALUES, _ABLATION_MACS = 2**25, 2**32
_ABLATION_RUNS = 2**11 + 2**8  # samples times layers: each layer's trial runs the rest of the network
_OPERATIONS_SHARE = 0.02  # when weight bits are what counts, activations still give up bits that cost next to nothing
# From half of a 95% interval to a one-sided 95% bound on the drop of as many other samples, which have their own error.
_MARGIN = 1.645 / 1.96 * math.sqrt(2)


@dataclass(frozen=True)
class Found:
    """`drop` and its `margin` for sampling error are those on the samples that chose the Plan."""

    plan: Plan
    within_budget: bool
    drop: float
    margin: float


def search_layers(trials: Trials, plan: Plan, max_drop: float, minimize: str) -> Found:
    graph = trials.bench.graph
    widths = _free_widths(graph, plan)
    base = plan if plan.equalize is not None or not widths else _unequalized(trials, plan)
    tried = sorted({width for choices in widths.values() for width in choices}, reverse=True)
    uniform = [
        _with_widths(base, {v: min(c, key=lambda each: abs(each - width)) for v, c in widths.items()})
        for width in tried
    ]
    noises = dict(zip(tried, trials.run(sensitivities, uniform, "Trying each layer alone"), strict=True))
    table = {
        (name, key): {w: noises[w].get(key, {}).get(name, 0.0) for w in choices}
        for (name, key), choices in widths.items()
    }
    line = list(_cheaper_and_cheaper(graph, plan, table, minimize))
    best, good, bad = _judge(trials, _with_widths(base, line[0]), max_drop), 0, len(line)
    while best.within_budget and bad - good > 1:
        # Two at a time, which a cluster can run side by side.
        places = sorted({good + max((bad - good) * third // 3, 1) for third in (1, 2)})
        plans = [_with_widths(base, line[place]) for place in places]
        for place, each, result in zip(places, plans, trials.run(score, plans, "Searching"), strict=True):
            found = _found(each, result, max_drop)
            if place < bad:
                best, good, bad = (found, place, bad) if found.within_budget else (best, good, place)
    return best


def search_groups(trials: Trials, plan: Plan, max_drop: float) -> Found:
    """Ristretto's: halve the width of convolution weights, dense weights and activations, each with the rest wide.

    Ristretto stops there. Here, while the three together miss the budget, the group that lost most alone is doubled.
    """
    graph = trials.bench.graph
    widths = _free_widths(graph, plan)

    def group(variable: Variable) -> str:
        return (
            "activations"
            if variable[1] == "act_bits"
            else "dense"
            if graph.shapes[variable[0]][:2] == (1, 1)
            else "conv"
        )

    def judge(bits: dict[str, int]) -> Found:
        chosen = {v: min(choices, key=lambda each: abs(each - bits.get(group(v), 16))) for v, choices in widths.items()}
        return _judge(trials, _with_widths(plan, chosen), max_drop)

    bits = dict.fromkeys(sorted(set(map(group, widths))), 16)
    for name in bits:
        while bits[name] > 1 and judge({name: bits[name] // 2}).within_budget:
            bits[name] //= 2
    while not (found := judge(bits)).within_budget and (narrow := [name for name in bits if bits[name] < 16]):
        bits[max(narrow, key=lambda name: judge({name: bits[name]}).drop)] *= 2
    return found


def sensitivities(bench: Bench, plan: Plan) -> Result:
    """The Task that gives the output noise due to each layer's weights alone, and to each operand's format alone."""
    program, graph = bench.quantizer.program(plan), bench.quantizer.calibration(plan).graph
    values, layers = sum(map(math.prod, graph.shapes.values())), sum(isinstance(n.op, Conv) for n in graph.nodes)
    count = min(
        _ABLATION_VALUES // values, _ABLATION_MACS // max(program.macs, 1), _ABLATION_RUNS // max(layers, 1), 256
    )
    ablation = Ablation(graph, {name: x[: max(count, 4)] for name, x in bench.calibration.items()})
    steps = {step.name: step for step in program.steps}
    result: Result = {"weight_bits": {}, "act_bits": {}}
    for name, layer in plan.layers.items():
        if layer.weight_bits and layer.weight_bits <= 8:
            result["weight_bits"][name] = ablation.noise(name, ablation.with_weights(graph.named[name], steps[name]))
        if layer.act_bits and layer.act_bits <= 8:
            result["act_bits"][name] = ablation.noise(
                name, ablation.rounded(name, steps.get(name + OPERAND, steps[name]).output)
            )
    return result


def _unequalized(trials: Trials, plan: Plan) -> Plan:
    """Every Plan on the line must quantise the same Graph, or their layers' noises would not compare."""
    return replace(plan, equalize=False) if pairs(trials.bench.graph) else plan


def _free_widths(graph: Graph, plan: Plan) -> dict[Variable, tuple[int, ...]]:
    """What the search may choose, widest first. Whatever the Plan or an option sets stays as it is."""
    if plan.scheme == "fixed" or plan.bits:
        raise InputError(
            "The search chooses widths layer by layer, so it takes neither --bits nor --scheme fixed. Use sweep."
        )
    choices, least = (
        Choices(graph, replace(plan, act_bits=None, weight_bits=None)),
        2 if plan.scheme in ("minifloat", "pow2") else 1,
    )
    widths: dict[Variable, tuple[int, ...]] = {}
    for node in graph.nodes:
        layer = choices.layer(node)
        if isinstance(node.op, Conv) and not (
            node.weight_format or any(p.weights or p.weight_bits for p in (plan, layer))
        ):
            widths[node.name, "weight_bits"] = tuple(
                w for w in _WIDTHS if least <= w <= (8 if plan.scheme == "pow2" else 16)
            )
        pinned = node.grid or any(p.activations or p.act_bits for p in (plan, layer))
        if choices.is_operand(node.name) and not (pinned or node.selects or choices.is_normalised_input(node)):
            widths[node.name, "act_bits"] = _WIDTHS[:-1]
    if not widths:
        raise InputError("There is nothing to search: the Plan, the options or the model fix every width. Free some.")
    return widths


def _with_widths(plan: Plan, widths: dict[Variable, int]) -> Plan:
    layers = dict(plan.layers)
    for (name, key), bits in widths.items():
        layers[name] = replace(layers.get(name, LayerPlan()), **{key: bits})  # type: ignore[arg-type]
    return replace(plan, layers=layers)


def _cheaper_and_cheaper(
    graph: Graph, plan: Plan, noises: dict[Variable, dict[int, float]], minimize: str
) -> Iterator[dict[Variable, int]]:
    choices = Choices(graph, replace(plan, act_bits=None, weight_bits=None))
    convs = [(node, node.op.weights.size, _maker(graph, node)) for node in graph.nodes if isinstance(node.op, Conv)]
    touching = {
        v: [conv for conv in convs if v[0] == (conv[0].name if v[1] == "weight_bits" else conv[2])] for v in noises
    }
    share = 1.0 if minimize == "operations" else _OPERATIONS_SHARE
    all_weights, all_macs = sum(size for _, size, _ in convs), sum(node.macs for node, _, _ in convs)
    chosen = {variable: next(iter(table)) for variable, table in noises.items()}

    def saving(variable: Variable) -> float:
        """For each bit less."""
        total = 0.0
        for node, size, maker in touching[variable]:
            if variable[1] == "weight_bits":
                other = chosen.get((maker, "act_bits"), plan.act_bits or 8)
                total += (1 - share) * size / all_weights
            else:
                other = chosen.get((node.name, "weight_bits"), plan.weight_bits or choices.weights(node)[0].bits)
            total += share * node.macs * other / (8 * all_macs)
        return total or 1e-12

    yield dict(chosen)
    # Past 8 bits the noise is too small to measure well, so all layers come down together.
    for ceiling in (12, 8):
        chosen = {variable: max(w for w in table if w <= ceiling) for variable, table in noises.items()}
        yield dict(chosen)
    while moves := [
        ((table[bits] - table[chosen[v]]) / (saving(v) * (chosen[v] - bits)), v, bits)
        for v, table in noises.items()
        for bits in table
        if bits == chosen[v] - 1
    ]:
        _, variable, chosen[variable] = min(moves)
        yield dict(chosen)


def _maker(graph: Graph, conv: Node) -> str:
    """The node that decides the format of a convolution's input."""
    name = conv.inputs[0]
    while name in graph.named and graph.named[name].selects:
        name = graph.named[name].inputs[0]
    return name


def _judge(trials: Trials, plan: Plan, max_drop: float) -> Found:
    return _found(plan, trials.run(score, [plan], "Searching")[0], max_drop)


def _found(plan: Plan, result: Result, max_drop: float) -> Found:
    if result["drop_interval"] is None:
        raise InputError("A drop in accuracy needs labels or targets, and a few samples. Add them to the data.")
    margin = (result["drop_interval"][1] - result["drop"]) * _MARGIN
    return Found(plan, result["drop"] + margin <= max_drop, result["drop"], margin)
