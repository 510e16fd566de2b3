"""Remez's exchange algorithm, for many polynomials at once.

It uses only element-wise arithmetic, which rounds alike on every processor, as linear algebra libraries do not.
"""

import numpy as np

from bittrue.graphs.ops import Array

_SETTLED = 1 + 2**-7
"""How near the worst error must come to its lower bound."""


def minimax(x: Array, y: Array, degree: int, limit: float = np.inf) -> tuple[Array, Array]:
    """For each row of `y`, the Chebyshev series with the least greatest error at the rising points `x`, and that error.

    A row is given up, with an infinite error, as soon as it is certain to err by more than `limit`.
    """
    if len(x) <= degree + 1:
        order = _scattered(len(x))
        return _interpolate(np.broadcast_to(x[order], y.shape), y[:, order], degree), np.zeros(len(y))
    count = degree + 2
    order = _scattered(count)
    signs = 1.0 - 2 * (order % 2)
    reference = np.tile(np.arange(count) * (len(x) - 1) // (count - 1), (len(y), 1))
    series, errors, rows = np.zeros((len(y), degree + 1)), np.full(len(y), np.inf), np.arange(len(y))
    for _ in range(20 * count):
        # The polynomial whose error at the reference points is `level`, with alternating signs.
        points, values = x[reference[:, order]], np.take_along_axis(y[rows], reference[:, order], axis=1)
        level = _divided(points, values)[:, -1] / _divided(points, np.broadcast_to(signs, points.shape))[:, -1]
        hopeful = abs(level) <= limit
        rows, reference, level = rows[hopeful], reference[hopeful], level[hopeful]
        points, values = points[hopeful], values[hopeful]
        fit = _interpolate(points[:, :-1], (values - level[:, None] * signs)[:, :-1], degree)
        misses = y[rows] - np.polynomial.chebyshev.chebval(x, fit.T)
        worst = abs(misses).argmax(axis=1)
        miss = misses[np.arange(len(rows)), worst]
        better = abs(miss) < errors[rows]
        series[rows[better]], errors[rows[better]] = fit[better], abs(miss[better])
        going = (abs(miss) > abs(level) * _SETTLED + 2**-12) & (reference != worst[:, None]).all(axis=1)
        if not going.any():
            break
        rows, reference = rows[going], _exchange(reference[going], worst[going], ((miss < 0) == (level < 0))[going])
    return series, errors


def _exchange(reference: Array, worst: Array, like_first: Array) -> Array:
    """Put `worst` in place of one point, so that the errors' signs still alternate.

    `like_first` says whether its error has the sign of that at the first point.
    """
    count = reference.shape[1]
    place = (reference < worst[:, None]).sum(axis=1)
    # Of its two neighbours, the one with its own sign goes. If that would lie past an end, the far end goes.
    leaving = np.where((place % 2 == 0) == like_first, place, place - 1) % count
    return np.sort(np.where(np.arange(count) == leaving[:, None], worst[:, None], reference), axis=1)


def _scattered(count: int) -> Array:
    """Places in the order of their reversed bits. With points in rising order, Newton's form is unstable."""
    return np.array(sorted(range(count), key=lambda place: f"{place:08b}"[::-1]))


def _divided(x: Array, y: Array) -> Array:
    """Newton's divided differences, along each row."""
    table = y.astype(np.float64)
    for k in range(1, x.shape[1]):
        table[:, k:] = (table[:, k:] - table[:, k - 1 : -1]) / (x[:, k:] - x[:, :-k])
    return table


def _interpolate(x: Array, y: Array, degree: int) -> Array:
    """The Chebyshev series through each row's points, by Horner's rule with x T[k] = (T[k+1] + T[|k-1|]) / 2."""
    differences, series = _divided(x, y), np.zeros((len(y), degree + 1))
    for k in reversed(range(x.shape[1])):
        half, series = series / 2, series * -x[:, k : k + 1]
        series[:, 1:] += half[:, :-1]
        series[:, :-1] += half[:, 1:]
        series[:, 1] += half[:, 0]
        series[:, 0] += differences[:, k]
    return series
