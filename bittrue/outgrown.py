"""Formats whose scale a Plan pins, and which the model's values have outgrown, as happens after retraining."""

from collections.abc import Iterator

import numpy as np

from bittrue.graphs.formats import Format
from bittrue.graphs.plan import LayerPlan, Plan
from bittrue.graphs.program import Program
from bittrue.sim.calibration import Calibration, Spread
from bittrue.sim.choices import Choices
from bittrue.sim.lowering import source_of

# A well-chosen scale also clips, about as much as it rounds. It is outgrown once clipping is nearly all of the error,
# and is more than a trace of the signal.
_OF_THE_ERROR, _OF_THE_SIGNAL = 0.9, 1e-3


def outgrown(program: Program, plan: Plan, calibration: Calibration) -> Iterator[str]:
    """A sentence for each. `plan` is the one that was given, and not the Program's own, which pins every scale."""
    graph, spreads, choices = calibration.graph, calibration.spreads, Choices(calibration.graph, plan)
    for source in program.inputs:
        if _pins(plan.inputs.get(source.port.name) or plan.input):
            x = source.tensor
            yield from _judge(f"input {source.port.name!r}", spreads[choices.carried_to(x.name)], x.format, x.scale)
    for step in program.steps:
        node = graph.named[source_of(step, graph)]
        layer = plan.layers.get(node.name, LayerPlan())
        if _pins(layer.activations or plan.activations) and not (node.grid or step.only_picks):
            spread = spreads[choices.carried_to(node.name)]
            yield from _judge(f"activations of {node.name!r}", spread, step.format, step.scale)
        format = layer.weights or plan.weights
        if format and format.scale and node.name in calibration.examples and step.weight_scales is not None:
            spread = Spread()
            spread.add(node.scaled_weights / step.weight_scales.reshape(-1, 1, 1, 1) * format.scale)
            yield from _judge(f"weights of {node.name!r}", spread, step.weight_format or format, format.scale)


def _pins(format: Format | None) -> bool:
    return bool(format and format.scale)


def _judge(what: str, spread: Spread, format: Format, scale: float) -> Iterator[str]:
    values, counts = spread.histogram()
    low, high = float(format.low) * scale, float(format.high) * scale
    excess = values - values.clip(low - scale, high + scale)  # tanh's 1 is a step past s8.7, and no fault
    lost, signal = excess**2 @ counts, values**2 @ counts
    if lost > max(_OF_THE_ERROR * spread.error(format, scale, (low, high)), _OF_THE_SIGNAL * signal):
        share = np.average(excess != 0, weights=counts)
        yield (
            f"{format.at(scale)} is too small for {share:.1%} of the {what}: it holds {low:.4g} to {high:.4g}, and "
            f"they reach from {spread.low:.4g} to {spread.high:.4g}. Change that format; `bittrue simulate` shows "
            "what it costs."
        )
