"""The order in which a Conv or a Pool reads its input, and the cycles that this takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bittrue.graphs.ops import Array, Conv, Pool, Window
from bittrue.graphs.program import Step


@dataclass(frozen=True)
class Geometry:
    """A windowed step as `groups`, each of `outputs` sums over `runs` stretches of `run` consecutive input values."""

    height: int
    width: int
    channels: int
    window: Window
    positions: tuple[int, int]
    groups: int
    outputs: int

    @classmethod
    def of(cls, step: Step) -> "Geometry":
        op, [x] = step.op, step.inputs
        assert isinstance(op, Conv | Pool)
        groups = op.groups if isinstance(op, Conv) else x.shape[2]
        return cls(*x.shape, op.window, step.shape[:2], groups, step.shape[2] // groups)

    @cached_property
    def whole_rows(self) -> bool:
        """Whether a run is a whole row of the kernel, rather than one group's channels of one pixel."""
        return self.groups == 1 and self.window.dilation == (1, 1)

    @cached_property
    def run(self) -> int:
        return self.window.kernel[1] * self.channels if self.whole_rows else self.channels // self.groups

    @cached_property
    def runs(self) -> tuple[int, int]:
        return self.window.kernel[0], 1 if self.whole_rows else self.window.kernel[1]

    @cached_property
    def terms(self) -> int:
        return self.run * math.prod(self.runs)

    @property
    def row(self) -> int:
        return self.width * self.channels

    @property
    def size(self) -> int:
        return self.height * self.row

    @cached_property
    def corners(self) -> Array:
        """For each window, the place in the frame of its top left corner. Padding makes the first ones negative."""
        rows, columns = (self.window.cells((self.height, self.width, self.channels), axis)[:, 0] for axis in (0, 1))
        corners: Array = (rows[:, None] * self.row + columns * self.channels).ravel()
        return corners

    @cached_property
    def extent(self) -> int:
        """How many values from its corner a window waits for, unless the frame ends first. One is always real."""
        cells = (self.window.span(0) - 1) * self.row + self.window.span(1) * self.channels
        return max(cells, 1 - int(self.corners[0]))

    @property
    def needs(self) -> Array:
        """For each window, the last value that it waits for."""
        needs: Array = np.minimum(self.corners + self.extent, self.size) - 1
        return needs

    def sweeps(self, paired: bool = False) -> Iterator["Sweep"]:
        """Every folding worth considering. Sums leave one a cycle, so a burst of more sums than steps must `rest`,
        which pays only where whole groups do not fill the steps.

        If `paired`, several sums come in an even number.
        """
        widths = {lanes for lanes in range(1, self.run + 1) if self.run % lanes == 0}
        if self.whole_rows:
            widths |= {lanes for lanes in least_lanes(self.terms) if lanes <= self.run}
        counts = least_lanes(self.outputs)
        if paired:
            counts = sorted(
                {1, *(2 * pairs for pairs in least_lanes(-(-self.outputs // 2)) if 2 * pairs <= self.outputs)}
            )
        for terms in sorted(widths):
            yield from (Sweep(self, sums, terms) for sums in counts if sums <= -(-self.terms // terms))
        if not (paired and self.outputs % 2):
            abreast = (groups * self.outputs for groups in least_lanes(self.groups)[1:])
            yield from (Sweep(self, sums, self.run) for sums in abreast if sums < 2 * math.prod(self.runs))


def least_lanes(total: int) -> list[int]:
    """For each number of rounds in which `total` things can be done, the fewest lanes that suffice."""
    return sorted({-(-total // rounds) for rounds in range(1, total + 1)})


@dataclass(frozen=True)
class Sweep:
    """A folding: in each cycle, `terms` terms are added to each of `sums` sums. Neither need divide its total."""

    geometry: Geometry
    sums: int
    terms: int

    @property
    def lanes(self) -> int:
        return self.sums * self.terms

    @property
    def abreast(self) -> int:
        """How many neighbouring groups a burst takes. If several, it takes all their sums and channels."""
        return -(-self.sums // self.geometry.outputs)

    @property
    def banks(self) -> int:
        """How many input values are read in a cycle."""
        return self.abreast * self.terms

    def bank(self, lane: int) -> int:
        """Which of those values a lane takes."""
        return lane // (self.terms * self.geometry.outputs) * self.terms + lane % self.terms

    @property
    def crosses(self) -> bool:
        """Whether one read can take the end of one kernel row and the start of the next."""
        return self.geometry.run % self.terms != 0

    @property
    def steps(self) -> int:
        """Reads for one burst of sums."""
        return -(-self.geometry.terms // self.terms)

    @property
    def rest(self) -> int:
        """Idle cycles after a burst, while its sums leave."""
        return max(self.sums - self.steps, 0)

    @property
    def grouping(self) -> tuple[int, int]:
        """The sums of one window as (groups, sums of each). Groups that are taken abreast count as one."""
        g = self.geometry
        return (1, g.groups * g.outputs) if self.abreast > 1 else (g.groups, g.outputs)

    @property
    def folds(self) -> int:
        """Bursts for one group."""
        return -(-self.grouping[1] // self.sums)

    @property
    def window_cycles(self) -> int:
        """Those that read."""
        return self.grouping[0] * self.folds * self.steps

    def start(self, window: Any) -> Any:
        """The earliest cycle for a window's number, or an array of them. A row ends with at least one idle cycle."""
        cycles = self.grouping[0] * self.folds * (self.steps + self.rest)
        return window * cycles + (0 if self.rest else window // self.geometry.positions[1])

    def arrange(self, weights: Array) -> Array:
        """Whole groups' weights as (cycles, lanes), with the terms of the first sum first. Idle lanes get zeros."""
        outputs = min(len(weights), self.grouping[1])
        groups = weights.reshape(-1, outputs, self.geometry.terms)
        padded = np.pad(groups, ((0, 0), (0, -outputs % self.sums), (0, -self.geometry.terms % self.terms)))
        return padded.reshape(-1, self.sums, self.steps, self.terms).swapaxes(1, 2).reshape(-1, self.lanes)

    @property
    def cycles(self) -> int:
        """For one frame."""
        return int(self.start(math.prod(self.geometry.positions)))
