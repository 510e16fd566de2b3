"""Neighbouring pixels of a row as one pixel with more channels, where a step's own would leave lanes idle.

Channels are stored fastest, so the folded step writes the very same bytes.
"""

from dataclasses import replace

import numpy as np

from bittrue.graphs.ops import Array, Conv, Sum, Window
from bittrue.graphs.program import Step

_MOST_CHANNELS = 96
_REQUANTIZER_TAPS = 5  # what finishing a vector costs
_TILE_TAPS = 3  # and finding a pixel's input and output, for one vector or for two


def best_fold(step: Step, lanes: int, value_bytes: int, can_split: bool) -> int:
    """How many pixels to join for the fewest vector operations. A split sweep skips each vector's idle taps."""
    op, (_, width, channels) = step.op, step.shape
    if not (isinstance(op, Sum) or (isinstance(op, Conv) and op.groups == 1)):
        return 1

    def cost(fold: int) -> float:
        taps = len(step.inputs)
        if isinstance(op, Conv):
            rows, columns, depth = op.weights.shape[1:]
            splits = can_split and fold * channels == 2 * lanes and fold % 2 == 0
            reach = fold // 2 if splits else fold
            across = op.window.span(1) + (reach - 1) * op.window.stride[1] if reach > 1 else columns
            taps = rows * -(-across * depth * value_bytes // 4)
        vectors = -(-fold * channels // lanes)
        return (vectors * (taps + _REQUANTIZER_TAPS) + -(-vectors // 2) * _TILE_TAPS) / fold

    return min((n for n in range(1, max(_MOST_CHANNELS // channels, 1) + 1) if width % n == 0), key=cost)


def folded(step: Step, fold: int) -> Step:
    if fold == 1:
        return step
    op, inputs, r, (height, width, channels) = step.op, step.inputs, step.requantizer, step.shape

    def joined(constant: Array) -> Array:
        rows, columns, _ = constant.shape
        return np.broadcast_to(constant, (rows, max(columns, fold), channels)).reshape(rows, -1, fold * channels)

    if isinstance(op, Conv):
        window, (_, rows, _, depth) = op.window, op.weights.shape
        stride, span = window.stride[1], window.span(1)
        weights = np.zeros((fold, channels, rows, span + (fold - 1) * stride, depth), op.weights.dtype)
        for pixel, own in enumerate(weights):
            own[:, :, pixel * stride : pixel * stride + span : window.dilation[1]] = op.weights
        wide = Window(weights.shape[2:4], (window.stride[0], stride * fold), (window.dilation[0], 1), window.pads)
        op = Conv(weights.reshape(-1, *weights.shape[2:]), wide)
    else:
        assert isinstance(op, Sum)
        op = Sum(joined(op.gains[:, None])[:, 0])
        inputs = tuple(replace(x, shape=(height, width // fold, fold * channels)) for x in inputs)
    requantizer = replace(r, multiplier=joined(r.multiplier), offset=joined(r.offset), shift=joined(r.shift))
    return replace(step, op=op, inputs=inputs, requantizer=requantizer, bias=joined(step.bias), datapath=None)
