"""Rounding a layer's weights so that its outputs, rather than the weights themselves, change least.

Each weight is rounded in turn, and those still to come make up for its error as far as the correlation of their
inputs allows. This is the method of GPTQ (Frantar et al., arXiv 2210.17323).
"""

import numpy as np

from bittrue.graphs.evaluate import by_group, windows
from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import Array, Conv

COMPENSATED_BELOW = 12
"""From this width up, the nearest code is as good."""

_SPAN = 2048  # weights that make up for one another; the cost grows with its cube
_BLOCK = 64
_PATCH_VALUES = 2**24
_DAMPING = 0.01


def round_weights(conv: Conv, format: Fixed, finest: Array, inputs: Array | None) -> tuple[Array, Array]:
    """The codes, and a power-of-two scale for each output channel that is at least `finest`.

    `inputs` are the codes that the layer gets on the calibration samples.
    """
    weights = conv.weights.reshape(conv.groups, len(conv.weights) // conv.groups, -1)
    finest = finest.reshape(*weights.shape[:2], 1)
    rows = None if inputs is None or format.bits >= COMPENSATED_BELOW else _some_patches(inputs, conv)
    if format.fraction is not None:
        scales = np.full((1, *finest.shape), 2.0**-format.fraction)
    else:
        importance = np.ones(weights.shape[2]) if rows is None else rows.var(axis=1, keepdims=True) + 1e-3
        scales = _nearest_scales(weights, format, finest, importance)[None]
        if rows is not None and format.bits <= 6:  # compensation changes which scale is best, so try the neighbours
            scales = np.maximum(scales * np.reshape([1, 2, 0.5], (3, 1, 1, 1)), finest)
    if rows is None:
        codes = _nearest(weights / scales[0].astype(weights.dtype), format)
    else:
        spans = np.array_split(np.arange(weights.shape[2]), -(-weights.shape[2] // _SPAN))
        parts = [_compensated(weights[..., span] / scales, format, rows[..., span]) for span in spans]
        best = (sum(loss for _, loss in parts) * scales**2).argmin(axis=0)[None]
        codes = np.concatenate([np.take_along_axis(part, best, 0)[0] for part, _ in parts], axis=2)
        scales = np.take_along_axis(scales, best, 0)
    return as_codes(codes, format).reshape(conv.weights.shape), scales.ravel()


def as_codes(whole: Array, format: Fixed) -> Array:
    """In the narrowest signed type that holds the format."""
    return whole.astype(np.min_scalar_type(min(format.low, -format.high - 1)))


def _nearest(steps: Array, format: Fixed) -> Array:
    exact = steps if format.bits <= 24 else steps.astype(np.float64)
    return np.asarray(np.rint(exact).clip(format.low, format.high))


def _nearest_scales(weights: Array, format: Fixed, finest: Array, importance: Array) -> Array:
    """For each output, the scale with the least weighted error under rounding to the nearest code."""
    ample = np.ldexp(1.0, np.frexp(np.abs(weights).max(axis=2, keepdims=True) / format.high)[1])
    candidates = np.maximum(ample / 2.0 ** np.arange(2 if format.bits > 8 else 6)[:, None, None, None], finest)
    errors = []
    for scale in candidates:
        steps = weights / scale.astype(weights.dtype)
        steps -= _nearest(steps, format)
        errors.append(
            np.einsum("gok,gok,gok->go", steps, steps, np.broadcast_to(importance, steps.shape))[..., None] * scale**2
        )
    return np.take_along_axis(candidates, np.argmin(errors, axis=0)[None], 0)[0]  # type: ignore[no-any-return]


def _some_patches(inputs: Array, conv: Conv) -> Array:
    """(groups, patches, weights of one output): enough to show how inputs correlate, drawn from many samples."""
    height, width, _ = conv.output_shape([inputs.shape[1:]])
    cells = windows(inputs, conv.window)
    total, size = len(inputs) * height * width, conv.groups * conv.weights[0].size
    count = min(total, max(_PATCH_VALUES // size, 2 * _SPAN), 2**15)
    chosen = np.unravel_index(np.sort(np.random.default_rng(0).choice(total, count, replace=False)), cells.shape[:3])
    return by_group(cells[chosen], conv).astype(np.float64)


def _compensated(steps: Array, format: Fixed, rows: Array) -> tuple[Array, Array]:
    """Codes for `steps`, which is (scales, groups, outputs, weights), and each output's squared error."""
    count, size = rows.shape[1:]
    # Sums of products of codes are exact, so they are the same on every CPU. The bias will take the mean error.
    sums = rows.sum(axis=1, keepdims=True)
    covariance = rows.mT @ rows - sums.mT * sums / count
    variance = covariance.diagonal(axis1=1, axis2=2)
    # With few patches for its size, the covariance is mostly chance, and is trusted less.
    damping = (variance.mean(axis=1) + 1e-3 * count) * max(_DAMPING, 0.1 * size / count)
    order = variance.mean(axis=0).argsort(kind="stable")  # the loop runs backward: the liveliest inputs go first
    factor = np.linalg.cholesky(covariance[:, order][:, :, order] + damping[:, None, None] * np.eye(size))
    pivots = factor.diagonal(axis1=1, axis2=2)
    feedback = (factor / pivots[:, None]).mT.copy()
    scales, groups, outputs, _ = steps.shape
    wanted = steps[..., order].transpose(1, 3, 0, 2).reshape(groups, size, scales * outputs)
    errors, losses = np.zeros_like(wanted), np.zeros((groups, scales * outputs))
    for end in range(size, 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        targets = wanted[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for j in reversed(range(start, end)):
            target = targets[:, j - start] + (feedback[:, j, None, j + 1 : end] @ errors[:, j + 1 : end])[:, 0]
            code = _nearest(target, format)
            errors[:, j] = wanted[:, j] - code
            losses += ((target - code) * pivots[:, j, None]) ** 2
    codes = np.rint(wanted - errors)[:, order.argsort()].reshape(groups, size, scales, outputs)
    return as_codes(codes, format).transpose(2, 0, 3, 1), losses.reshape(groups, scales, outputs, 1).swapaxes(0, 1)
