"""Rounding plain arrays to a number format."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from bittrue.graphs.errors import InputError
from bittrue.graphs.formats import Minifloat, Signs, parse_format
from bittrue.graphs.ops import Array
from bittrue.graphs.plan import check_known
from bittrue.graphs.rounding import Rounding
from bittrue.sim.engine.reals import Rounder, random_fractions
from bittrue.sim.engine.vectors import choose_instruction_set


def round_to(values: ArrayLike, format: str, rounding: str = "even", *, seed: int = 0) -> Array:
    """The values that `format` has for these. Here `s8` means whole numbers, and `e4m3` has its usual bias.

    The result is float32 if `values` are and it holds the format, and otherwise float64. NaN stays NaN.
    """
    rounder, fits_float32 = _rounder(format, rounding)
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"The values are of type {array.dtype}. Give real numbers.")
    single = array.dtype == np.float32 and fits_float32
    if rounding != Rounding.STOCHASTIC:
        return rounder(np.asarray(array, np.float32 if single else np.float64, order="C"))
    random = random_fractions(rounder.isa, (seed, 0), np.zeros(1, np.int64), (array.size,))
    return rounder(np.asarray(array, np.float64, order="C"), random).astype(np.float32 if single else np.float64)


@lru_cache
def _rounder(name: str, rounding: str) -> tuple[Rounder, bool]:
    check_known(rounding, list(map(str, Rounding)), "rounding mode")
    format = parse_format(name)
    format = format.standard if isinstance(format, Minifloat) else format
    step = format.scale or 1.0
    if isinstance(format, Signs) or np.frexp(step)[0] != 0.5:
        raise InputError(f"{name} is neither fixed point nor a minifloat. Choose one of those.")
    low, high = (-np.inf, np.inf) if format.wrap else (format.low, format.high)
    fits_float32 = (format.precision or format.bits) <= 24 and step >= 2.0**-149 and format.high * step < 2.0**128
    return Rounder(choose_instruction_set(None), format, Rounding(rounding), low, high, step), fits_float32
