"""The choice between a plain table and a Chebyshev series, for a function of one value."""

from collections.abc import Callable

from bittrue.graphs.chebyshev import Series
from bittrue.graphs.ops import Array


def choose_series(
    function: Callable[[Array], Array], codes: range, low: int, high: int, *, always: bool = False
) -> Series | None:
    """The smallest series within one step of `clip(function(x), low, high)` for all `codes`, unless a table is smaller.

    `function` takes real x, counted in input steps, and gives output steps. With `always`, a table is no rival.
    """
    return None
