"""The format in which a circuit takes its input."""

import math

import numpy as np

from bittrue.graphs.formats import Fixed, Format
from bittrue.graphs.ops import Array, Sum
from bittrue.graphs.ports import Port
from bittrue.graphs.program import Input, Tensor
from bittrue.graphs.rounding import Rounding
from bittrue.sim.calibration import Calibration
from bittrue.sim.choices import Choices

_INTEGER_TYPES = [Fixed(bits, signed) for bits in (8, 16) for signed in (False, True)]


def lower_input(port: Port, calibration: Calibration, choices: Choices) -> Input:
    """Integers keep their type. Floats take the model's own quantiser, or the activations' width and at least 8."""
    samples, spread = calibration.samples[port.name], calibration.spreads[port.tensor]
    format, is_integer = choices.input(port.name), samples.dtype.kind in "iu"
    if not format and not is_integer and (tensor := _quantised_by_the_model(port, choices)):
        return Input(port, tensor)
    format = format or (_type_of(samples) if is_integer else choices.float_input(signed=spread.low < 0))
    holds_them = is_integer and not format.precision and format.low <= samples.min() and samples.max() <= format.high
    if holds_them and not format.scale:
        scale = 1.0
    else:
        chosen, scale = spread.covering(format) if choices.is_literal else spread.best([format])
        # Values on a grid of their own, such as whole numbers kept as floats, should stay exact.
        exact = (step for step in (scale, scale / 2, scale / 4) if _is_exact(samples, chosen, step))
        format, scale = chosen, chosen.scale or next(exact, scale)
    tensor = Tensor(port.tensor, port.stored_shape, format.at(None), scale, format.low, format.high)
    return Input(port, tensor, whole=bool(holds_them and scale == 1 and not format.wrap))


def _type_of(samples: Array) -> Fixed:
    if samples.itemsize <= 2:
        return Fixed(8 * samples.itemsize, samples.dtype.kind == "i")
    low, high = samples.min(), samples.max()  # int32 and int64 say nothing of the sensor: they are just defaults
    return next((format for format in _INTEGER_TYPES if format.low <= low and high <= format.high), Fixed(32))


def _is_exact(samples: Array, format: Format, scale: float) -> bool:
    steps = samples.astype(np.float64) / scale
    return np.array_equal(steps, format.round(steps))


def _quantised_by_the_model(port: Port, choices: Choices) -> Tensor | None:
    """If the model starts by rounding its input, the host does exactly that, rather than round twice."""
    node = choices.graph.only_reader(choices.carried_to(port.tensor))
    if not (node and (grid := node.grid) and isinstance(node.op, Sum) and node.op.gains.size == node.gain.size == 1):
        return None
    gain = node.gain.item() * node.op.gains.item()
    plain = grid.rounding is Rounding.EVEN and not (grid.format and grid.format.precision) and not node.offset.any()
    if not (plain and gain > 0 and grid.low <= 0 <= grid.high and math.isfinite(grid.scale / gain)):
        return None
    return Tensor(
        port.tensor,
        port.stored_shape,
        grid.format or Fixed.holding(grid.low, grid.high),
        grid.scale / gain,
        grid.low,
        grid.high,
    )
