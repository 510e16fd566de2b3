"""A fixed filter: a windowed stage whose lanes shift and add, with the weights built into its logic."""

from functools import cached_property

import numpy as np
from amaranth import Const, Module, Mux, Value

from bittrue.graphs.ops import Array, Conv
from bittrue.graphs.program import Step
from bittrue.hdl.arithmetic import Pipeline, code_bits
from bittrue.hdl.loops import Loops
from bittrue.hdl.memories import Image
from bittrue.hdl.numbers import from_ordinal
from bittrue.hdl.reloading import require_fit
from bittrue.hdl.shift_add import ShiftAdd
from bittrue.hdl.stages.base import Stage
from bittrue.hdl.stages.windowed import WindowedStage


class FilterStage(WindowedStage):
    """Every group has the same weights, so a counter through one burst, or one group's bursts, selects them."""

    @cached_property
    def _lanes(self) -> ShiftAdd:
        assert isinstance(self.step.op, Conv)
        first = self.step.op.weights[: self.sweep.abreast * self.sweep.geometry.outputs]
        return ShiftAdd(self.sweep.arrange(first.astype(np.int64)))

    @property
    def _product_steps(self) -> int:
        return self._lanes.steps

    @property
    def roms(self) -> list[tuple[int, int]]:
        return self.requantization.constants.roms

    @property
    def logic(self) -> dict[str, int]:
        s, total = self.sweep, self.requantization.sum_shape.width
        counts = self._lanes.logic(code_bits(self.inputs[0]))
        return counts | {"adders": counts["adders"] + s.sums * (s.terms - 1) * total}

    def images(self, step: Step) -> dict[str, Image]:
        assert isinstance(step.op, Conv) and isinstance(self.step.op, Conv)
        require_fit(bool((step.op.weights != self.step.op.weights).any()), False, "another fixed filter")
        return Stage.images(self, step)

    def _fetch_weights(self, m: Module, pipe: Pipeline) -> Value:
        s = self.sweep
        turn = Loops(m, [s.steps * (1 if s.abreast > 1 else s.folds)], pipe.valid, "tap").track([1], "tap")
        pipe.step(**{name: _choose(values, turn) for name, values in self._lanes.fields.items()})
        return Const(0)

    def _terms(self, m: Module, pipe: Pipeline, values: list[Value], code: Value) -> list[Value]:
        s, xs = self.sweep, [from_ordinal(m, value, self.inputs[0].format).value for value in values]
        return self._lanes.apply(pipe, [xs[s.bank(lane)] for lane in range(s.lanes)], self.requantization.sum_shape)


def _choose(values: Array, index: Value) -> Value:
    """`values[index]`, as logic."""
    if (values == values[0]).all():
        return Const(int(values[0]))
    bit = (len(values) - 1).bit_length() - 1
    return Mux(index[bit], _choose(values[1 << bit :], index), _choose(values[: 1 << bit], index))
