"""Giving an exact Conv step the narrow or floating datapath that the Plan asks for. No other format changes."""

from dataclasses import replace

import numpy as np

from bittrue.graphs.datapath import Datapath, Register, spare_bits
from bittrue.graphs.formats import Fixed, Minifloat
from bittrue.graphs.ops import Array, Conv, compact, require
from bittrue.graphs.program import Step
from bittrue.graphs.rounding import Rounding
from bittrue.graphs.whole import whole


def with_datapath(
    step: Step,
    accumulator: Fixed | Minifloat | None,
    products: Fixed | Minifloat | None,
    group: int,
    rounding: Rounding,
) -> Step:
    formats = [format.standard if isinstance(format, Minifloat) else format for format in (accumulator, products)]
    unpinned = [np.zeros(step.shape[2], np.int64), _keeping_the_top(step, products) if products else None]
    shifts = [_in_products(step, f) if f and f.scale else default for f, default in zip(formats, unpinned, strict=True)]
    used = [(format, shift) for format, shift in zip(formats, shifts, strict=True) if format and shift is not None]
    lift = np.max([-shift - spare_bits(format) for format, shift in used], axis=0).clip(min=0)
    registers = [
        Register(f, shift + lift) if f and shift is not None else None for f, shift in zip(formats, shifts, strict=True)
    ]
    r, path = step.requantizer, Datapath(registers[0], registers[1], lift, group, rounding)
    bias, offset = (compact(whole(np.ldexp(constant, lift))) for constant in (step.bias, r.offset))
    return replace(step, bias=bias, datapath=path, requantizer=replace(r, offset=offset, shift=compact(r.shift + lift)))


def _in_products(step: Step, format: Fixed | Minifloat) -> Array:
    """The format's step, as a power of two of each channel's product's."""
    assert step.weight_scales is not None and format.scale
    units = np.abs(step.weight_scales) * step.inputs[0].scale / format.scale
    fraction, exponent = np.frexp(np.where(units == 0, 1, units))
    require((fraction == 0.5).all(), f"{format} counts in powers of two, and the layer's products do not")
    return np.asarray(1 - exponent, np.int64)


def _keeping_the_top(step: Step, format: Fixed | Minifloat) -> Array:
    """The shift at which the widest product that the formats allow just fits."""
    x, w = step.inputs[0].format, step.weight_format
    assert isinstance(step.op, Conv) and w
    corners = [a * b for a in (x.low, x.high) for b in (w.low, w.high)]
    return np.full(step.shape[2], max(Fixed.holding(min(corners), max(corners)).bits - format.bits, 0))
