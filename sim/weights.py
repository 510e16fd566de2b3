"""Rounding a layer's weights so that its outputs, rather than the weights themselves, change least.

The weights are first refitted, by least squares, so that the inputs that the layer really gets, with all the errors of
the layers before it, give the float network's sums. Then each weight is rounded in turn, and those still to come make
up for its error as far as the correlation of their inputs allows, as in GPTQ (Frantar et al., arXiv 2210.17323).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bittrue.graphs.formats import Format, Scaled
from bittrue.graphs.ops import Array, Conv
from bittrue.graphs.whole import narrowest
from bittrue.sim.calibration import covering_scale, spare_binades

_NEAREST_FROM = 12  # significant bits: from here up, the nearest value is as good
_SPAN = 2048  # weights that make up for one another; the cost grows with its cube
_BLOCK = 64
_DAMPING, _REFIT_DAMPING = 0.01, 0.05


@dataclass(frozen=True)
class Rounded:
    """Weights as whole steps of `format`, and what a step is worth for each output."""

    values: Array
    format: Format
    scales: Array


def gains_from_inputs(formats: Sequence[Format]) -> bool:
    """Whether compensation is worth its time. At a pinned scale, even a wide format may leave weights few bits."""
    return any(((f.precision or 0) if f.scale else f.bits) < _NEAREST_FROM for f in formats)


def round_weights(
    conv: Conv,
    formats: Sequence[Format],
    least: Array,
    unit: float,
    examples: tuple[Array, Array] | None,
    *,
    per_tensor: bool,
    by_error: bool,
) -> Rounded:
    """In the best of `formats`, scaled to reach at least `least`. A format's own scale counts in `unit`.

    With `examples` of the layer's inputs and of the sums that they should give, the rounding is compensated. Unless
    `by_error`, scales just cover the largest weight.
    """
    weights = conv.weights.reshape(conv.groups, len(conv.weights) // conv.groups, -1)
    least = np.full((1, 1, 1), least.max()) if per_tensor else least.reshape(*weights.shape[:2], 1)
    floors = [least / 2 ** min(f.high.bit_length(), 32) for f in formats]
    importance = np.ones(weights.shape[2])
    spans: list[_Span] = []
    if examples:
        weights, spans, importance = _refitted(weights, *examples)
    tried = [
        _nearest_scales(weights, f, _scales(weights, f, finest, unit, by_error), importance)
        for f, finest in zip(formats, floors, strict=True)
    ]
    best = min(range(len(formats)), key=lambda number: tried[number][1])
    format, scales = formats[best], tried[best][0][None]
    if not spans:
        values = _nearest(weights, scales[0], format)
    else:
        if format.bits <= 6 and not format.scale:  # compensation changes which scale is best, so try the neighbours
            factors = [1, 1.15, 1.3] if isinstance(format, Scaled) else [1, 2, 0.5]
            scales = np.maximum(scales * np.reshape(factors, (3, 1, 1, 1)), floors[best])
        parts = [_compensated(weights[..., span.columns] / scales, format, span.factor) for span in spans]
        choice = _least(np.sum([loss for _, loss in parts], axis=0) * scales**2, scales)
        values = np.concatenate([np.take_along_axis(part, choice, 0)[0] for part, _ in parts], axis=2)
        values = values.take(np.concatenate([span.columns for span in spans]).argsort(), axis=2)
        scales = np.take_along_axis(scales, choice, 0)
    each = np.broadcast_to(scales[0], (*weights.shape[:2], 1)).ravel().copy()
    return Rounded(narrowest(values).reshape(conv.weights.shape), format, each)


def _scales(weights: Array, format: Format, finest: Array, unit: float, by_error: bool) -> Array:
    """Those worth trying, along a new first axis: for each output, or for all if `finest` is."""
    if format.scale:
        return np.full((1, 1, 1, 1), format.scale * unit)
    peaks = np.abs(weights).max(axis=2 if finest.size > 1 else None, keepdims=True).astype(np.float64)
    if isinstance(format, Scaled):
        ample, factors = peaks / max(format.high, 1), 0.93 ** np.arange(4 if format.bits > 6 else 24)
    else:
        ample, factors = (
            covering_scale(peaks, format) * 2.0 ** (spare_binades(format) * by_error),
            2.0 ** -np.arange(-1, 1 if format.bits > 8 or spare_binades(format) else 6),
        )
    scales = np.maximum(ample * (factors.reshape(-1, 1, 1, 1) if by_error else np.ones((1, 1, 1, 1))), finest)
    if isinstance(format, Scaled):
        return np.asarray(scales.astype(np.float32), np.float64)
    return np.asarray(scales)


def _nearest(weights: Array, scales: Array, format: Format) -> Array:
    exact = np.float32 if format.bits <= 24 and not format.precision else np.float64
    return format.round(np.divide(weights, scales, dtype=exact))


def _nearest_scales(weights: Array, format: Format, scales: Array, importance: Array) -> tuple[Array, float]:
    """The scales with the least weighted error under rounding to the nearest value, and that error."""
    errors = np.zeros((len(scales), *weights.shape[:2], 1))
    for error, scale in zip(errors, scales, strict=True):
        lost = _nearest(weights, scale, format)
        lost *= scale
        lost -= weights
        error[..., 0] = np.einsum("gok,gok,gok->go", lost, lost, np.broadcast_to(importance, lost.shape))
    choice = _least(errors, scales)
    return np.take_along_axis(scales, choice, 0)[0], float(np.take_along_axis(errors, choice, 0).sum())


def _least(errors: Array, scales: Array) -> Array:
    """The index of the best scale: for each output, or for all if they share one."""
    return np.asarray((errors if scales[0].size > 1 else errors.sum(axis=(1, 2), keepdims=True)).argmin(axis=0)[None])


@dataclass(frozen=True)
class _Span:
    """Weights that make up for one another, the liveliest last, and the Cholesky factor of their inputs' covariance."""

    columns: Array
    factor: Array


def _refitted(weights: Array, inputs: Array, sums: Array) -> tuple[Array, list[_Span], Array]:
    """The new weights, their spans, and each input's variance. Means are left out: the bias will take those."""
    count, size = inputs.shape[1:]
    spans, weights, variances = [], weights.astype(np.float64), np.zeros((len(weights), 1, size))
    missing = sums - inputs @ weights.mT
    missing -= missing.mean(axis=1, keepdims=True)
    for first in range(0, size, length := -(-size // -(-size // _SPAN))):
        part = slice(first, first + length)
        rows = inputs[..., part]
        # Sums of products of narrow values are exact, so they are the same on every CPU.
        totals, squares = rows.sum(axis=1, keepdims=True), rows.mT @ rows
        covariance = squares - totals.mT * totals / count
        variance = variances[:, 0, part] = covariance.diagonal(axis1=1, axis2=2) + 1e-3 * count
        # With few examples for its size, the covariance is mostly chance, and is trusted less.
        level = variance.mean(axis=1) + 1e-9 * squares.diagonal(axis1=1, axis2=2).mean(axis=1)
        damping = level[:, None, None] * np.eye(rows.shape[2])
        change = np.linalg.solve(covariance + damping * max(_REFIT_DAMPING, 2 * size / count), rows.mT @ missing)
        weights[..., part] += change.mT
        missing -= rows @ change - totals / count @ change
        order = variance.mean(axis=0).argsort(kind="stable")
        damped = covariance[:, order][:, :, order] + damping * max(_DAMPING, 0.1 * rows.shape[2] / count)
        spans.append(_Span(first + order, np.linalg.cholesky(damped)))
    return weights, spans, variances


def _compensated(steps: Array, format: Format, factor: Array) -> tuple[Array, Array]:
    """Values for `steps`, which is (scales, groups, outputs, weights), and each output's squared error."""
    pivots = factor.diagonal(axis1=1, axis2=2)
    feedback = (factor / pivots[:, None]).mT.copy()
    scales, groups, outputs, size = steps.shape
    wanted = steps.transpose(1, 3, 0, 2).reshape(groups, size, scales * outputs)
    values, errors, losses = np.zeros_like(wanted), np.zeros_like(wanted), np.zeros((groups, scales * outputs))
    for end in range(size, 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        targets = wanted[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for j in reversed(range(start, end)):
            target = targets[:, j - start] + (feedback[:, j, None, j + 1 : end] @ errors[:, j + 1 : end])[:, 0]
            values[:, j] = format.round(target)
            errors[:, j] = wanted[:, j] - values[:, j]
            losses += ((target - values[:, j]) * pivots[:, j, None]) ** 2
    rounded = narrowest(values).reshape(groups, size, scales, outputs)
    return rounded.transpose(2, 0, 3, 1), losses.reshape(groups, scales, outputs, 1).swapaxes(0, 1)
