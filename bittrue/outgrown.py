"""Formats whose scale a Plan pins, and which the model's values have outgrown, as happens after retraining."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bittrue.graphs.formats import Fixed, Format
from bittrue.graphs.plan import LayerPlan, Plan
from bittrue.graphs.program import Program, Tensor
from bittrue.sim.calibration import Calibration, Spread
from bittrue.sim.choices import Choices
from bittrue.sim.lowering import source_of

# A well-chosen scale also clips, about as much as it rounds. It is outgrown once clipping is nearly all of the error,
# and is more than a trace of the signal.
_OF_THE_ERROR, _OF_THE_SIGNAL = 0.9, 1e-3


def outgrown(program: Program, plan: Plan, calibration: Calibration) -> Iterator[str]:
    """A sentence for each. `plan` is the one that was given, and not the Program's own, which pins every scale."""
    graph, spreads, choices = calibration.graph, calibration.spreads, Choices(calibration.graph, plan)

    def of_tensor(what: str, name: str, x: Tensor) -> Iterator[str]:
        # Values that a maximum goes on to drop may be clipped freely.
        if all(_clips(spreads[each], x.format, x.scale) for each in (name, choices.carried_to(name))):
            yield _sentence(what, spreads[name], x.format, x.scale)

    for source in program.inputs:
        if _pins(plan.inputs.get(source.port.name) or plan.input):
            yield from of_tensor(f"input {source.port.name!r}", source.tensor.name, source.tensor)
    for step in program.steps:
        node = graph.named[source_of(step, graph)]
        layer = plan.layers.get(node.name, LayerPlan())
        if _pins(layer.activations or plan.activations) and not (node.grid or step.only_picks):
            yield from of_tensor(f"activations of {node.name!r}", node.name, step.output)
        format = layer.weights or plan.weights
        if format and format.scale and node.name in calibration.examples and step.weight_scales is not None:
            spread = Spread()
            spread.add(node.scaled_weights / step.weight_scales.reshape(-1, 1, 1, 1) * format.scale)
            if _clips(spread, format, format.scale):
                yield _sentence(f"weights of {node.name!r}", spread, format, format.scale)


def _pins(format: Format | None) -> bool:
    return bool(format and format.scale)


def _limits(format: Format, scale: float) -> tuple[float, float]:
    return float(format.low) * scale, float(format.high) * scale


def _clips(spread: Spread, format: Format, scale: float) -> bool:
    (values, counts), (low, high) = spread.histogram(), _limits(format, scale)
    excess = values - values.clip(low - scale, high + scale)  # tanh's 1 is a step past s8.7, and no fault
    error = spread.error(replace(format, wrap=False) if isinstance(format, Fixed) else format, scale, (low, high))
    return bool(excess**2 @ counts > max(_OF_THE_ERROR * error, _OF_THE_SIGNAL * values**2 @ counts))


def _sentence(what: str, spread: Spread, format: Format, scale: float) -> str:
    (values, counts), (low, high) = spread.histogram(), _limits(format, scale)
    share = np.average(values != values.clip(low, high), weights=counts)
    return (
        f"{format.at(scale)} is too small for {share:.1%} of the {what}: it holds {low:.4g} to {high:.4g}, and the "
        f"values reach from {spread.low:.4g} to {spread.high:.4g}. Change that format; `bittrue simulate` shows what "
        "it costs."
    )
