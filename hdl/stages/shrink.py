"""A weighted sum of soft thresholds. Where there is time, several inputs take turns at one lane."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from amaranth import Cat, Const, Module, Mux, Shape, Signal, Value

from bittrue.graphs.ops import Array, Shrink
from bittrue.graphs.program import Step
from bittrue.hdl.arithmetic import Factor, Pipeline, accumulate, add_trees, holding, tree_depth
from bittrue.hdl.constants import Constants
from bittrue.hdl.loops import Loops
from bittrue.hdl.memories import Image
from bittrue.hdl.numbers import from_ordinal
from bittrue.hdl.reloading import AnyWeights, gain_limit
from bittrue.hdl.stages.base import Stage, earliest_starts


def gain_factor(step: Step) -> Factor:
    """What one lane multiplies by."""
    assert isinstance(step.op, Shrink)
    roomy = isinstance(step, AnyWeights)
    return Factor("gain", np.array([-1, 1], object) * gain_limit(step.op) if roomy else step.op.gains)


class ShrinkStage(Stage):
    """Input `k` has lane `k % lanes`."""

    def __init__(self, name: str, step: Step, period: int, lanes: int) -> None:
        super().__init__(name, step, period)
        self.lanes, self.spacing, self._factor = lanes, -(-len(step.inputs) // lanes), gain_factor(step)

    def _fields(self, step: Step) -> dict[str, Array]:
        assert isinstance(step.op, Shrink)
        fields: dict[str, Array] = {}
        for k, (gains, thresholds) in enumerate(zip(step.op.gains, step.op.thresholds, strict=True)):
            own = self._factor.fields_for(gains) | {"threshold": thresholds}
            fields |= {f"{name}{k}": array[..., None] for name, array in own.items()}
        return fields

    @cached_property
    def _constants(self) -> Constants:
        fields = self._fields(self.step)
        room: dict[str, Shape] = {}
        if isinstance(self.step, AnyWeights):
            gains = self._factor.fields["gain"]
            for k, x in enumerate(self.inputs):
                largest = max(-x.low, x.high, int(fields[f"threshold{k}"].max()))
                room |= {f"gain{k}": holding(gains, gains), f"threshold{k}": holding(0, largest)}
        return Constants(self.step.shape, fields, pixel_room=room)

    @property
    def sum_latency(self) -> int:
        return self.spacing + 3 + tree_depth(self.lanes) + (self.spacing > 1)

    @property
    def roms(self) -> list[tuple[int, int]]:
        return [*super().roms, *self._constants.roms]

    @property
    def _bits(self) -> int:
        return max(int(holding(min(x.low, -1), x.high).width) for x in self.inputs)

    @property
    def products(self) -> list[tuple[int, int, int]]:
        if not self._factor.multipliers:
            return []
        gains = self._factor.fields["gain"]
        return [(self._bits, holding(min(gains.min(), -1), gains).width, self.lanes)]

    @property
    def logic(self) -> dict[str, int]:
        total, waiting = self.requantization.sum_shape.width, len(self.inputs) - self.lanes
        adders = self.lanes * 2 * self._bits + (self.lanes - (self.spacing == 1)) * total
        return {"adders": adders, "selects": (self.lanes + 3 * waiting) * self._bits, "ff": 3 * waiting * self._bits}

    def images(self, step: Step) -> dict[str, Image]:
        return super().images(step) | self._constants.refilled(self._fields(step)).named(f"{self.name}_gains")

    def departures(self, arrivals: Sequence[Array]) -> Array:
        return earliest_starts(np.max(arrivals, axis=0), np.arange(self.step.output.size) * self.spacing) + self.latency

    def build_sums(self, m: Module, inputs: Sequence[Any], room: Value) -> tuple[Value, Value, Value]:
        take, busy, shape = Signal(), Signal(), self.requantization.sum_shape
        ready, fields = self._constants.build(m, f"{self.name}_gains", take)
        ends = Loops(m, [self.spacing], busy, "turn").ending()
        m.d.comb += take.eq(room & ready & (ends | ~busy) & Cat(port.valid for port in inputs).all())
        m.d.comb += [port.ready.eq(take) for port in inputs]
        m.d.sync += busy.eq(take | (busy & ~ends))
        for k, (x, port) in enumerate(zip(self.inputs, inputs, strict=True)):
            fields[f"x{k}"] = from_ordinal(m, port.payload, x.format).value

        terms = []
        for lane in range(self.lanes):
            turns = range(lane, self.spacing * self.lanes, self.lanes)
            names = ("x", "threshold", *self._factor.fields)
            own = {n: _in_turn(m, take, [fields.get(f"{n}{k}", Const(0)) for k in turns], n) for n in names}
            pipe = Pipeline(m, busy, ends=ends, **own)
            pipe.step(above=pipe["x"] - pipe["threshold"], below=pipe["x"] + pipe["threshold"])
            shrunk = Mux(pipe["above"] > 0, pipe["above"], Mux(pipe["below"] < 0, pipe["below"], 0))
            pipe.step(own["x"].shape(), shrunk=shrunk)
            pipe.step(shape, term=self._factor.apply(pipe, pipe["shrunk"]))
            terms.append(pipe["term"])
        [total] = add_trees(pipe, [terms], shape)
        if self.spacing > 1:
            total = accumulate(pipe, total, shape)
        assert self.spacing + pipe.depth == self.sum_latency
        return take, pipe.valid & pipe["ends"], total


def _in_turn(m: Module, load: Value, values: list[Value], name: str) -> Value:
    """A register that holds `values` one after another, from the cycle after `load`."""
    if isinstance(values[0], Const) and len(values) == 1:
        return values[0]
    following = None
    for value in reversed(values):
        value = value if following is None else Mux(load, value, following)
        following = Signal(value.shape(), name=name, reset_less=True)
        m.d.sync += following.eq(value)
    return following
