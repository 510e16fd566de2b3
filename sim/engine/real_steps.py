"""A step that the byte kernels cannot do, in float64.

Float64 is exact for most of them, which the proofs or the samples in hand show. Otherwise the result comes with a
bound on its error: where both ends round to the same value that value is right, and the rare others are recomputed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bittrue.graphs.evaluate import apply
from bittrue.graphs.formats import Format
from bittrue.graphs.ops import Array, Conv, Lookup, Pool, Product, Shrink, Sum, Transform, selects
from bittrue.graphs.program import Op, Step, Tensor
from bittrue.graphs.progress import notify
from bittrue.graphs.rounding import Rounding
from bittrue.graphs.whole import lowest_bit, unbounded
from bittrue.sim.engine.reals import Convolver, Rounder, SumRecord, random_fractions
from bittrue.sim.engine.unbounded import recompute

_EXACT = 2.0**53
_ROUNDABLE = 2.0**51  # the kernels' rounding needs two bits to spare
_EPSILON = 2.0**-52


class RealStep:
    def __init__(self, step: Step, isa: str) -> None:
        self.step, op, r = step, step.op, step.requantizer
        self.round = Rounder(isa, step.format, r.rounding, r.low, r.high)
        self.gain, self.offset = (
            np.ldexp(constant.astype(np.float64), -r.shift) for constant in (r.multiplier, r.offset)
        )
        self.picks = isinstance(op, Lookup) or selects(op)
        self.sums_are_exact = _largest(*step.exact_range) < _EXACT or (self.picks and not step.bias.any())
        self.scaling_is_exact = (not r.offset.any() and (np.abs(np.frexp(self.gain)[0]) == 0.5).all()) or (
            _largest(*step.scaled_range) + _largest(r.offset) < _EXACT
        )
        self.convolve: Convolver | None = None
        if isinstance(op, Conv):
            small, each_step_exact = _fits_float64(step)
            if step.is_exact or small or each_step_exact:
                self.convolve = Convolver(isa, step, in_steps=not step.is_exact, inexact_sums=not small)
                self.sums_are_exact |= not step.is_exact
            else:
                notify(
                    f"The datapath of {step.name!r} needs more than 53 bits at each step, which is very slow to "
                    "simulate."
                )
        factors = np.abs(_factors(op), dtype=np.float64)
        self.largest_factor, self.factor_bit = factors.max(axis=1), int(lowest_bit(factors).min())
        self.terms = math.prod(op.window.kernel) if isinstance(op, Pool) else factors.shape[1]
        self.factor_total = self.terms if isinstance(op, Pool) else factors.sum(axis=1).max()

    def __call__(self, inputs: Sequence[Array], frames: Array, record: SumRecord | None = None) -> Array:
        step, r = self.step, self.step.requantizer
        random = (
            random_fractions(self.round.isa, r.key, frames, step.shape) if r.rounding is Rounding.STOCHASTIC else None
        )
        if isinstance(step.op, Conv) and not self.convolve:
            everything = np.ones((len(frames), *step.shape), bool)
            return recompute(step, inputs, everything, random, record).reshape(everything.shape)
        if self.convolve:
            sums = self.convolve(inputs[0], record)
        else:
            inputs = [np.asarray(x, np.float64) for x in inputs]
            if isinstance(step.op, Lookup):
                results = step.op.table[step.inputs[0].ordinal(inputs[0]) - step.op.first]
            else:
                results = apply(step.op, inputs)
            inputs, sums = [results] if self.picks else inputs, np.add(results, step.bias, dtype=np.float64)
        error = self._error(inputs, sums)
        values = np.multiply(sums, self.gain, order="C")
        if self.offset.any():
            values += self.offset
        if error is None and not step.format.wrap:
            return self.round(values, random, out=values)
        error = np.zeros(1) if error is None else error
        rounded = self.round(values - error, random)
        doubtful = rounded != self.round(values + error, random)
        if step.format.wrap:  # far apart, two values may wrap to the same
            doubtful |= (error > 0.25) | (np.abs(values) >= _ROUNDABLE)
        if doubtful.any():
            rounded[doubtful] = recompute(step, inputs, doubtful, random, None)
        return rounded

    def _error(self, inputs: Sequence[Array], sums: Array) -> Array | None:
        """A bound on the error of `sums * gain + offset`, or None if it is exact."""
        if self.sums_are_exact and self.scaling_is_exact:
            return None
        step, r = self.step, self.step.requantizer
        sizes = [np.abs(x, dtype=np.float64) for x in inputs]
        keeps_bits = not (self.picks or isinstance(step.op, Shrink))
        bits = [_common_bit(size, x) if keeps_bits else 0 for size, x in zip(sizes, step.inputs, strict=False)]
        peaks = [float(size.max(initial=0)) for size in sizes]
        bit, peak = (sum(bits), math.prod(peaks)) if isinstance(step.op, Product) else (min(bits), max(peaks))
        bit = min(bit + self.factor_bit, int(lowest_bit(step.bias).min()), 900) if step.is_exact else 0
        peak = peak * self.factor_total + _largest(step.bias)
        sums_are_exact = self.sums_are_exact or peak < math.ldexp(_EXACT, bit)
        bit = min(bit + int(lowest_bit(r.multiplier).min()), int(lowest_bit(r.offset).min()), 900)
        peak = float(np.abs(sums).max(initial=0)) * _largest(r.multiplier) + _largest(r.offset)
        if sums_are_exact and (self.scaling_is_exact or peak < math.ldexp(_EXACT, bit)):
            return None
        magnitude = np.abs(sums) if sums_are_exact else (self._magnitude(sizes) + np.abs(step.bias)) * (self.terms + 2)
        return np.asarray(4 * _EPSILON * (magnitude * np.abs(self.gain) + np.abs(self.offset)))

    def _magnitude(self, sizes: Sequence[Array]) -> Array:
        """At least the sum of the terms' magnitudes."""
        op = self.step.op
        if isinstance(op, Conv):
            return np.asarray(
                apply(Pool("sum", op.window), [sizes[0].sum(axis=3, keepdims=True)]) * self.largest_factor
            )
        if self.picks or isinstance(op, Lookup):
            return sizes[0]
        if isinstance(op, Transform):
            return np.asarray(sizes[0].sum(axis=1 + op.axis, keepdims=True) * self.largest_factor.max())
        if isinstance(op, Shrink):
            return apply(Shrink(np.abs(op.gains), 0 * op.thresholds), sizes)
        return apply(Sum(np.abs(op.gains)) if isinstance(op, Sum) else op, sizes)


def _factors(op: Op) -> Array:
    """What the inputs are multiplied by: a row for each sum that has its own."""
    match op:
        case Conv(weights):
            return weights.reshape(len(weights), -1)
        case Sum(gains) | Shrink(gains):
            return gains.reshape(len(gains), -1).T
        case Transform(matrix=matrix):
            return matrix
    return np.ones((1, 1))


def _largest(*arrays: Array) -> float:
    return max(float(np.abs(array).max()) for array in arrays)


def _common_bit(size: Array, tensor: Tensor) -> int:
    """A bit below which all these values are zero. A minifloat has only so many bits under its first."""
    if not tensor.format.precision:
        return 0
    # Magnitudes are in the order of their bits, and taking one away sends zero to the far end.
    least = int((size.view(np.uint64) - np.uint64(1)).min(initial=2**63)) + 1
    return min(max((least >> 52) - 1022 - tensor.format.precision, 0), 400)


def _significant_bits(format: Format) -> int:
    return format.precision or max(-format.low, format.high).bit_length()


def _fits_float64(step: Step) -> tuple[bool, bool]:
    """Whether a datapath's numbers are all small enough to be exact; and whether, if not, each step still is."""
    path, (low, high) = step.datapath, step.exact_range
    if not path or step.is_exact:
        return True, True
    assert isinstance(step.op, Conv) and step.weight_format
    size = unbounded(high) - unbounded(low) + abs(unbounded(step.bias))
    total = replace(path, accumulator=None).bound(size, step.op.weights[0].size)[1]
    steps = [register.step.max() * 2.0 ** (register.format.bits * register.format.wrap) for register in path.registers]
    small = _largest(total) + _largest(*step.sum_range) + max(steps, default=0) < _ROUNDABLE
    operands = _significant_bits(step.weight_format) + _significant_bits(step.inputs[0].format)
    roundable = all(
        _significant_bits(register.format) <= 50 and not register.format.wrap for register in path.registers
    )
    return small, bool(path.accumulator and path.group == 1 and operands <= 53 and roundable)
