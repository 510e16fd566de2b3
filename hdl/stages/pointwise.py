"""Stages that make each value from the values at the same place of their inputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from amaranth import Cat, Module, Signal, Value

from bittrue.graphs.ops import Array, Lookup, Product, Sum
from bittrue.graphs.program import Step
from bittrue.graphs.whole import unbounded
from bittrue.hdl.arithmetic import Factor, Pipeline, add_trees, tree_depth
from bittrue.hdl.constants import Constants
from bittrue.hdl.memories import Image, Rom
from bittrue.hdl.numbers import from_ordinal
from bittrue.hdl.stages.base import Stage, earliest_starts


def gain_factors(step: Step) -> list[Factor]:
    return [Factor(f"gain{k}", gain) for k, gain in enumerate(step.op.gains)] if isinstance(step.op, Sum) else []


class PointwiseStage(Stage):
    """A Sum, a Product, a Lookup, or a Move that keeps every value in its place."""

    @cached_property
    def _factors(self) -> list[Factor]:
        return gain_factors(self.step)

    @cached_property
    def _gains(self) -> Constants:
        return Constants(self.step.shape, {name: a for factor in self._factors for name, a in factor.fields.items()})

    @cached_property
    def _table(self) -> Image | None:
        return self._table_of(self.step.op) if isinstance(self.step.op, Lookup) else None

    def _table_of(self, op: Lookup) -> Image:
        ordinals = self.inputs[0].ordinals
        entries = op.table.take(np.arange(ordinals.start, ordinals.stop) - op.first, mode="clip")[:, None]
        width = self.requantization.sum_shape.width
        return Image(entries.astype(np.int64) if width < 63 else unbounded(entries), (width,))

    def images(self, step: Step) -> dict[str, Image]:
        images = super().images(step)
        if isinstance(step.op, Sum):
            gains = zip(self._factors, step.op.gains, strict=True)
            fields = {name: array for factor, gain in gains for name, array in factor.fields_for(gain).items()}
            images |= self._gains.refilled(fields).named(f"{self.name}_gains")
        if isinstance(step.op, Lookup):
            images[f"{self.name}_lookup"] = self._table_of(step.op)
        return images

    @property
    def sum_latency(self) -> int:
        return {Sum: 2 + tree_depth(len(self.inputs)), Product: 2, Lookup: 3}.get(type(self.step.op), 1)

    @property
    def roms(self) -> list[tuple[int, int]]:
        table = [(len(self._table.codes), self._table.width)] if self._table else []
        return [*super().roms, *self._gains.roms, *table]

    def departures(self, arrivals: Sequence[Array]) -> Array:
        return earliest_starts(np.max(arrivals, axis=0), np.arange(self.step.output.size)) + self.latency

    def build_sums(self, m: Module, inputs: Sequence[Any], room: Value) -> tuple[Value, Value, Value]:
        take, shape = Signal(), self.requantization.sum_shape
        ready, gains = self._gains.build(m, f"{self.name}_gains", take)
        m.d.comb += take.eq(room & ready & Cat(port.valid for port in inputs).all())
        m.d.comb += [port.ready.eq(take) for port in inputs]
        pipe = Pipeline(m, take, **gains)
        pipe.step(**{f"x{k}": port.payload for k, port in enumerate(inputs)})
        xs = [from_ordinal(m, pipe[f"x{k}"], x.format) for k, x in enumerate(self.inputs)]
        if self._factors:
            terms = (
                replace(x, significand=f.apply(pipe, x.significand)) for x, f in zip(xs, self._factors, strict=True)
            )
            pipe.step(shape, **{f"x{k}": term.value for k, term in enumerate(terms)})
            pipe.add(x0=add_trees(pipe, [[pipe[f"x{k}"] for k in range(len(inputs))]], shape)[0])
        elif self._table:
            m.submodules.lookup = rom = Rom(f"{self.name}_lookup", self._table)
            m.d.comb += [rom.address.eq(pipe["x0"] - self.inputs[0].ordinals[0]), rom.read.eq(pipe.valid)]
            pipe.step()
            pipe.step(x0=rom.data.as_signed() if shape.signed else rom.data)
        elif isinstance(self.step.op, Product):
            pipe.step(shape, x0=(xs[0] * xs[1]).value)
        elif not self.step.only_picks:
            pipe.add(x0=xs[0].value)
        assert pipe.depth == self.sum_latency
        return take, pipe.valid, pipe["x0"]


class WireStage(PointwiseStage):
    """A reshape that changes no code."""

    @property
    def latency(self) -> int:
        return 0

    @property
    def rams(self) -> list[tuple[int, int]]:
        return []

    def build(self, m: Module, inputs: Sequence[Any], output: Any) -> None:
        [source] = inputs
        m.d.comb += [output.payload.eq(source.payload), output.valid.eq(source.valid), source.ready.eq(output.ready)]
