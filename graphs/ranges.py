"""The proof of how small and how large each primitive's sums can be, whatever its inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bittrue.graphs.ops import Array, Conv, Lookup, Pool, Product, Shrink, Sum, Transform

if TYPE_CHECKING:
    from bittrue.graphs.program import Op, Tensor

WORD_LIMIT = 2**61
"""Numbers below this can be rounded within 64 bits."""


@dataclass(frozen=True, eq=False)
class SumBounds:
    """Of `bias + op(inputs)`. A datapath's `lift` shifts each output's products left."""

    op: "Op"
    inputs: Sequence["Tensor"]
    bias: Array
    lift: Array | None

    def as_numbers(self, number: Callable[[Any], Array]) -> tuple[Array, Array]:
        """The least and the greatest, broadcasting to the output, worked out in the type that `number` converts to."""
        lows, highs = number(np.array([(tensor.low, tensor.high) for tensor in self.inputs], object)).T
        match self.op:
            case Conv():
                up, down = map(number, self._weight_totals)
                if self.lift is not None:
                    up, down = (total * number(np.ldexp(1.0, self.lift)) for total in (up, down))
                low, high = up * lows[0] + down * highs[0], up * highs[0] + down * lows[0]
            case Sum(gains):
                up, down = number(gains.clip(min=0)), number(gains.clip(max=0))
                low, high = lows @ up + highs @ down, highs @ up + lows @ down
            case Pool("sum", window):
                low, high = lows * math.prod(window.kernel), highs * math.prod(window.kernel)
            case Product():
                corners = np.outer(np.append(lows[:1], highs[:1]), np.append(lows[1:], highs[1:]))
                is_square = self.inputs[0] == self.inputs[1]
                low, high = corners.min() * (not is_square), corners.max()
            case Lookup(table):
                low, high = number(np.array([table.min(initial=0), table.max(initial=0)]))
            case Transform(axis=axis, matrix=matrix):
                up, down = (
                    np.expand_dims(number(part).sum(axis=1), (1 - axis, 2))
                    for part in (matrix.clip(min=0), matrix.clip(max=0))
                )
                low, high = up * lows[0] + down * highs[0], up * highs[0] + down * lows[0]
            case Shrink(gains):
                up, down = (number(np.moveaxis(part, 0, -1)) for part in (gains.clip(min=0), gains.clip(max=0)))
                low, high = (up @ lows + down @ highs)[..., None], (up @ highs + down @ lows)[..., None]
            case _:
                low, high = lows.min(), highs.max()
        return number(self.bias) + low, number(self.bias) + high

    @cached_property
    def _weight_totals(self) -> tuple[Array, Array]:
        """Each output's positive and negative weights, added up: exactly, or rounded outward if they are huge."""
        assert isinstance(self.op, Conv)
        weights = self.op.weights.reshape(len(self.op.weights), -1)
        if weights.dtype.kind == "i" and max(-int(weights.min()), int(weights.max())) * weights.shape[1] < WORD_LIMIT:
            up = weights.clip(min=0).sum(axis=1, dtype=np.int64)
            return up, weights.sum(axis=1, dtype=np.int64) - up
        up, down = (part.sum(axis=1, dtype=np.float64) for part in (weights.clip(min=0), weights.clip(max=0)))
        return np.ceil(up * (1 + 2.0**-30)), np.floor(down * (1 + 2.0**-30))
