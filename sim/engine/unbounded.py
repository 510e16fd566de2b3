"""The last resort: chosen output values in Python's own integers. It is exact for any format, and slow."""

from collections.abc import Sequence

import numpy as np

from bittrue.graphs.datapath import Register
from bittrue.graphs.evaluate import shrink, windows
from bittrue.graphs.formats import Format, Minifloat
from bittrue.graphs.ops import Array, Conv, Pool, Product, Shrink, Sum, Transform
from bittrue.graphs.program import Step
from bittrue.graphs.rounding import RANDOM_BITS, Rounding
from bittrue.graphs.whole import unbounded
from bittrue.sim.engine.reals import SumRecord

_TERMS_AT_ONCE = 2**20
_bit_length = np.frompyfunc(int.bit_length, 1, 1)


def recompute(
    step: Step, inputs: Sequence[Array], wanted: Array, random: Array | None, record: SumRecord | None
) -> Array:
    """The values where `wanted` is set. A step that only picks values is given the picked ones as its input."""
    places = np.argwhere(wanted)
    terms = step.op.weights[0].size if isinstance(step.op, Conv) else 64
    parts = np.array_split(places, min(len(places) * terms // _TERMS_AT_ONCE + 1, len(places)))
    return np.concatenate([_values(step, inputs, tuple(part.T), random, record) for part in parts])


def _values(
    step: Step, inputs: Sequence[Array], index: tuple[Array, ...], random: Array | None, record: SumRecord | None
) -> Array:
    r, path, channel = step.requantizer, step.datapath, index[3]
    bias, multiplier, offset, shift = (
        unbounded(np.broadcast_to(constant, step.shape)[index[1:]])
        for constant in (step.bias, r.multiplier, r.offset, r.shift)
    )
    x, w = _factors(step, inputs, index)
    products = unbounded(x) * unbounded(w)
    if path:
        overflows = [0]

        def hold(register: Register | None, numbers: Array) -> Array:
            if not register:
                return numbers
            shift, (low, high) = unbounded(register.shift[channel]), (limit[channel] for limit in register.limits)
            rounded = _round(numbers, register.format, shift, path.rounding, None)
            held = (
                _wrap(rounded, register.format, shift)
                if register.format.wrap
                else np.minimum(np.maximum(rounded, low), high)
            )
            overflows[0] += int(np.count_nonzero(held != rounded))
            return held

        products = hold(path.products, products << unbounded(path.lift[channel]))
        steps = np.add.reduceat(products, np.arange(0, len(products), path.group))
        total = hold(path.accumulator, bias)
        for added in steps:
            total = hold(path.accumulator, total + added)
        if record:
            exact = np.cumsum([bias, *steps], axis=0)
            record.add(overflows[0], exact.min(), exact.max())
    else:
        total = bias + products.sum(axis=0)
    chance = None if random is None else unbounded(random[index] * 2**RANDOM_BITS)
    values = (_round(total * multiplier + offset, step.format, shift, r.rounding, chance) >> shift).clip(r.low, r.high)
    return np.asarray(_wrap(values, step.format, 0) if step.format.wrap else values, np.float64)


def _factors(step: Step, inputs: Sequence[Array], index: tuple[Array, ...]) -> tuple[Array, Array]:
    """Two arrays that broadcast to (terms, values), in the order of summation."""
    sample, row, column, channel = index
    one = np.ones((1, 1))
    match step.op:
        case Conv(weights, window, groups):
            cells = windows(inputs[0], window)
            grouped = cells.reshape(*cells.shape[:5], groups, -1)[
                sample, row, column, :, :, channel // (len(weights) // groups)
            ]
            return grouped.reshape(len(channel), -1).T, weights[channel].reshape(len(channel), -1).T
        case Pool("sum", window):
            return windows(inputs[0], window)[sample, row, column, :, :, channel].reshape(len(channel), -1).T, one
        case Sum(gains):
            return np.stack([x[index] for x in inputs]), gains[:, channel % gains.shape[1]]
        case Product():
            return inputs[0][index][None], inputs[1][index][None]
        case Transform(axis=axis, matrix=matrix):
            lines = inputs[0][sample, row, :, channel] if axis else inputs[0][sample, :, column, channel]
            return lines.T, matrix[index[1 + axis]].T
        case Shrink(gains, thresholds):
            values = unbounded(np.stack([x[index] for x in inputs]))
            return shrink(values, unbounded(thresholds[:, row, column])), gains[:, row, column]
    return inputs[0][index][None], one


def _round(numbers: Array, format: Format, shift: Array, rounding: Rounding, random: Array | None) -> Array:
    """To a number that `format` has, if its step is `2**shift`."""
    size = abs(numbers)
    dropped = np.maximum(shift, np.maximum(_bit_length(size) - format.precision, 0) if format.precision else 0)
    if random is not None:
        rounded = numbers + (random << dropped >> RANDOM_BITS) >> dropped << dropped
    else:
        kept, negative = size >> dropped, numbers < 0
        twice_rest, step = 2 * (size - (kept << dropped)), 1 << dropped
        outward = (kept & 1) == 1 if rounding is Rounding.EVEN else np.where(negative, *rounding.outward[::-1])
        grows = (
            (twice_rest > step) | ((twice_rest == step) & outward)
            if rounding.is_nearest
            else (twice_rest > 0) & outward
        )
        rounded = np.where(negative, -1, 1).astype(object) * (kept + unbounded(grows) << dropped)
    if isinstance(format, Minifloat) and not format.subnormals:
        rounded = np.where(_bit_length(rounded) <= format.mantissa + shift, 0, rounded)
    return np.asarray(rounded, object)


def _wrap(numbers: Array, format: Format, shift: Array | int) -> Array:
    low = format.low << shift
    return np.asarray((numbers - low) % (1 << format.bits + shift) + low, object)
