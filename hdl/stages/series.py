"""The stage of a Lookup that has a series: a function unit in place of the table."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from amaranth import Module, Signal, Value, signed

from bittrue.graphs.chebyshev import Series
from bittrue.graphs.ops import Array, Lookup
from bittrue.graphs.program import Step
from bittrue.hdl.arithmetic import code_shape, update
from bittrue.hdl.chebyshev import SERIES_ROM, series_flow, series_image, stored_degrees
from bittrue.hdl.dataflow import Flow, FlowCircuit, Schedule
from bittrue.hdl.memories import Image
from bittrue.hdl.reloading import MisfitError, require_fit
from bittrue.hdl.stages.base import Stage, earliest_starts


def series_of(step: Step) -> Series | None:
    return step.op.series if isinstance(step.op, Lookup) else None


def series_foldings(step: Step) -> list[tuple[int, int]]:
    """The cycles for a frame and the multipliers of each way to build it, from the cheapest to the fastest."""
    return [(step.output.size * interval, multipliers) for interval, multipliers in _flow(step).foldings.items()]


def _flow(step: Step) -> Flow:
    series = series_of(step)
    assert series
    return series_flow(series, code_shape(step.inputs[0]))


class SeriesStage(Stage):
    """`cycles` are those of one of the step's `series_foldings`."""

    def __init__(self, name: str, step: Step, period: int, cycles: int) -> None:
        super().__init__(name, step, period)
        series = series_of(step)
        assert series
        self.series, self.spacing = series, cycles // step.output.size

    @cached_property
    def schedule(self) -> Schedule:
        flow = _flow(self.step)
        return Schedule(flow, flow.foldings[self.spacing], self.spacing)

    def images(self, step: Step) -> dict[str, Image]:
        new, built = series_of(step), self.series
        if not new or _form(new) != _form(built):
            raise MisfitError(
                "its function needs another series than the circuit has (keep the scales of its input and output "
                "with --plan, or build with --functions table)"
            )
        for needed, room in zip(new.widths, built.widths, strict=True):
            require_fit(signed(needed), signed(room), "its series' coefficients")
        built_in = np.delete(new.coefficients != built.coefficients, stored_degrees(built), axis=1)
        require_fit(bool(built_in.any()), False, "another term in its series")
        return super().images(step) | {f"{self.name}_{SERIES_ROM}": series_image(new, built)}

    @property
    def sum_latency(self) -> int:
        return self.schedule.latency

    @property
    def leads(self) -> Sequence[float]:
        """A value waits in a register for its turn."""
        return [self.spacing]

    @property
    def roms(self) -> list[tuple[int, int]]:
        image = series_image(self.series, self.series)
        return [*super().roms, (len(image.codes), image.width)]

    @property
    def products(self) -> list[tuple[int, int, int]]:
        return [(first, second, 1) for first, second in self.schedule.operand_bits]

    @property
    def logic(self) -> dict[str, int]:
        schedule = self.schedule
        return {"ff": schedule.register_bits, "lut": schedule.logic_bits}

    def departures(self, arrivals: Sequence[Array]) -> Array:
        return earliest_starts(arrivals[0] + 1, np.arange(self.step.output.size) * self.spacing) + self.latency

    def build_sums(self, m: Module, inputs: Sequence[Any], room: Value) -> tuple[Value, Value, Value]:
        [source] = inputs
        m.submodules.unit = unit = FlowCircuit(self.schedule, self.name)
        waiting, value, take = Signal(), Signal(source.payload.shape(), reset_less=True), Signal()
        m.d.comb += [
            unit.i.payload.eq(value),
            unit.i.valid.eq(waiting & room),
            take.eq(unit.i.valid & unit.i.ready),
            source.ready.eq(take | ~waiting),
        ]
        update(m, waiting, source.ready, source.valid)
        update(m, value, source.ready, source.payload)
        return take, unit.valid, unit.y[0]


def _form(series: Series) -> object:
    """All but the coefficients' values."""
    return {**vars(series), "coefficients": series.coefficients.shape}
