"""Rounding modes."""

from enum import StrEnum

import numpy as np

from bittrue.graphs.ops import Array

RANDOM_BITS = 16
"""Stochastic rounding adds so many random bits below the lowest one kept, and then drops the rest."""


class Rounding(StrEnum):
    """Which neighbouring code a value takes. The first four go to the nearer one and differ only in ties."""

    EVEN = "even"
    AWAY = "away"  # ties away from zero
    UP = "up"  # ties toward plus infinity: add a half, then drop bits
    INWARD = "inward"  # ties toward zero
    FLOOR = "floor"
    CEIL = "ceil"
    ZERO = "zero"
    OUTWARD = "outward"  # always away from zero
    STOCHASTIC = "stochastic"

    @property
    def is_nearest(self) -> bool:
        return self in (Rounding.EVEN, Rounding.AWAY, Rounding.UP, Rounding.INWARD)

    @property
    def outward(self) -> tuple[bool, bool]:
        """Whether a positive and a negative value go away from zero: in a tie if `is_nearest`, or else always."""
        return (
            self in (Rounding.AWAY, Rounding.UP, Rounding.CEIL, Rounding.OUTWARD),
            self in (Rounding.AWAY, Rounding.FLOOR, Rounding.OUTWARD),
        )

    def apply(self, values: Array) -> Array:
        """Round real values to whole ones. A constant has no use for chance, so stochastic goes to the nearest."""
        if self in (Rounding.EVEN, Rounding.STOCHASTIC):
            return np.asarray(np.rint(values))
        rest, whole = np.modf(np.abs(values))
        outward = np.where(values < 0, self.outward[1], self.outward[0])
        grows = np.where(rest == 0.5, outward, rest > 0.5) if self.is_nearest else (rest > 0) & outward
        return np.asarray(np.copysign(whole + grows, values))


QONNX_ROUNDINGS = {
    "ROUND": Rounding.EVEN,
    "HALF_EVEN": Rounding.EVEN,
    "HALF_UP": Rounding.AWAY,
    "HALF_DOWN": Rounding.INWARD,
    "FLOOR": Rounding.FLOOR,
    "CEIL": Rounding.CEIL,
    "DOWN": Rounding.ZERO,
    "ROUND_TO_ZERO": Rounding.ZERO,
    "UP": Rounding.OUTWARD,
}
"""By QONNX's names for them. Of two names for one mode, exports use the first."""
