"""Chebyshev polynomials in fixed point, several at a time, and functions as piecewise series of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_FRACTION = 27
MAX_DEGREE = 64
MAX_LANES = 16
"""Within these three, every product fits 62 bits."""


def round_off(values: Any, bits: int) -> Any:
    """values / 2**bits, with ties to even."""
    return (values + ((1 << bits - 1) - 1) + (values >> bits & 1)) >> bits if bits else values


@dataclass(frozen=True)
class Iteration:
    """T[k+j] = round(U[j] * T[k] - U[j-1] * T[k-1]) for j = 1..`lanes`, from T[0] = 1 and T[1] = x up to T[`degree`].

    All numbers have `fraction` fraction bits, and x is from -1 to 1. Products are exact, and each lane rounds once,
    with ties to even. U[0] = 1, U[1] = 2x and U[j+1] = round(2x * U[j] - U[j-1]) are computed once. A round starts from
    the last two values of the one before, so one lane gives the serial recurrence. Nothing saturates.
    """

    degree: int
    lanes: int
    fraction: int

    def __post_init__(self) -> None:
        limits = {"degree": MAX_DEGREE, "lanes": MAX_LANES, "fraction": MAX_FRACTION}
        for name, limit in limits.items():
            if not 1 <= getattr(self, name) <= limit:
                raise ValueError(f"{name} is {getattr(self, name)}, and must be from 1 to {limit}")

    @property
    def rounds(self) -> int:
        return -(-(self.degree - 1) // self.lanes)

    @property
    def steps(self) -> int:
        """Multiplications that must follow one another: those that give U, then the rounds."""
        return self.rounds and min(self.lanes, self.degree - 1) - 1 + self.rounds

    @property
    def products(self) -> int:
        """Two a lane, but only one in the first lane and in the first round. That round's products also give U."""
        return self.rounds and 2 * (self.degree - 1) - self.steps

    def coefficients(self, x: NDArray[Any]) -> NDArray[np.int64]:
        """U[0] to U[lanes], along a new first axis."""
        x = np.asarray(x, np.int64)
        u = [np.full_like(x, 1 << self.fraction), 2 * x]
        while len(u) <= self.lanes:
            u.append(round_off(u[1] * u[-1] - u[0] * u[-2], self.fraction))
        return np.stack(u)

    def __call__(self, x: NDArray[Any]) -> NDArray[np.int64]:
        """T[0] to T[degree], along a new first axis."""
        u = self.coefficients(x)
        t = [u[0], u[1] >> 1]
        for _ in range(self.rounds):
            t.extend(round_off(u[1:] * t[-1] - u[:-1] * t[-2], self.fraction))
        return np.stack(t[: self.degree + 1])


def choose_lanes(degree: int, multipliers: int | None = None, among: Sequence[int] | None = None) -> int:
    """Add lanes while a round's 2m - 1 products have a multiplier each, and the rounds saved outlast the new U."""
    counts = sorted(among or range(1, MAX_LANES + 1))
    affordable = [lanes for lanes in counts if multipliers is None or 2 * lanes - 1 <= multipliers] or counts[:1]
    return min(affordable, key=lambda lanes: Iteration(degree, lanes, 1).steps)


@dataclass(frozen=True, eq=False)
class Series:
    """A function of a whole number x, in segments of `2**segment_bits` codes from `first` on.

        place = clamp(x - first, 0, all codes - 1)
        t     = (2 * (place within its segment) + 1) / 2**segment_bits - 1
        y     = clamp(round(sum of coefficients[segment][k] * T[k](t) / 2**shift), low, high)

    So t is the middle of a code, and exact. The iteration's further fraction bits are its guard bits.
    """

    iteration: Iteration
    coefficients: NDArray[np.int64]
    first: int
    segment_bits: int
    shift: int
    low: int
    high: int

    def __post_init__(self) -> None:
        fraction, table = self.iteration.fraction, self.coefficients
        if table.dtype != np.int64 or table.ndim != 2 or table.shape[1] != self.iteration.degree + 1 or not len(table):
            raise ValueError("a series' coefficients do not fit its degree")
        if not (0 <= self.segment_bits <= fraction and 0 <= self.shift <= 60 and self.low <= self.high):
            raise ValueError("a series' segments, shift or limits are out of range")
        if np.abs(table.astype(np.float64)).sum(axis=1).max() >= 2.0 ** (60 - fraction):
            raise ValueError("a series' sums need more than 62 bits")

    @property
    def codes(self) -> int:
        return len(self.coefficients) << self.segment_bits

    @property
    def guard_bits(self) -> int:
        return self.iteration.fraction - self.segment_bits

    @property
    def widths(self) -> tuple[int, ...]:
        """The bits of each degree's coefficients, in two's complement."""
        return tuple(int(np.maximum(column, ~column).max()).bit_length() + 1 for column in self.coefficients.T)

    def position(self, within: NDArray[Any]) -> NDArray[np.int64]:
        """t, for places within a segment."""
        return np.asarray(2 * within + 1 - (1 << self.segment_bits) << self.guard_bits)

    def __call__(self, x: NDArray[Any]) -> NDArray[np.int64]:
        place = (np.asarray(x, np.int64) - self.first).clip(0, self.codes - 1)
        segment, length = place >> self.segment_bits, 1 << self.segment_bits
        within = place & length - 1
        # All segments have the same T, which for many codes is quicker to list once.
        listed, picks = (np.arange(length), within) if length < place.size else (within, ...)
        polynomials = self.iteration(self.position(listed))
        sums = sum(column[segment] * t[picks] for column, t in zip(self.coefficients.T, polynomials, strict=True))
        return np.asarray(round_off(sums, self.shift)).clip(self.low, self.high)
