"""A small dense layer with its weights built into adders, which takes a whole frame in every cycle."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from amaranth import Cat, Const, EnableInserter, Module, Shape, Signal, Value

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Array, Conv, Move, Sum, Window
from bittrue.graphs.program import Program, Step, Tensor
from bittrue.graphs.rounding import Rounding
from bittrue.graphs.whole import unbounded
from bittrue.hdl.adder_graph import AdderGraph, Node, Term
from bittrue.hdl.arithmetic import Pipeline, code_bits, code_shape, holding, narrowed, wrap
from bittrue.hdl.memories import Image
from bittrue.hdl.numbers import from_ordinal
from bittrue.hdl.reloading import MisfitError
from bittrue.hdl.requantizer import requantize
from bittrue.hdl.stages.base import Stage

MAX_MACS, MAX_VALUES = 2**13, 2**8
"""Of the network, and of one tensor."""
_ADDERS_IN_A_CYCLE = 2


def check_unrollable(program: Program) -> None:
    chain = [program.inputs[0].tensor, *(step.output for step in program.steps)]
    problems = [f"it has {program.macs:,} MACs, and the limit is {MAX_MACS:,}"] * (program.macs > MAX_MACS)
    problems += [f"{x.name!r} has over {MAX_VALUES} values" for x in chain if x.size > MAX_VALUES]
    if len(program.inputs) > 1 or [port.tensor for port in program.outputs] != [chain[-1].name]:
        problems.append("it has several inputs or outputs")
    for x, step in zip(chain, program.steps, strict=False):
        dense = isinstance(step.op, Conv) and (step.op.window.kernel, step.op.groups) == (x.shape[:2], 1)
        if step.inputs != (x,) or not (isinstance(step.op, Move | Sum) or (dense and _is_plain(step))):
            problems.append(f"{step.name!r} is not an exact dense layer, a scaling or a reshape in one chain")
        if step.requantizer.rounding is Rounding.STOCHASTIC:
            problems.append(f"{step.name!r} rounds stochastically")
    if problems:
        raise InputError(f"This network cannot be unrolled: {problems[0]}. Leave out --unroll.")


def _is_plain(step: Step) -> bool:
    assert isinstance(step.op, Conv)
    return step.is_exact and (step.op.window.pads, step.op.window.dilation) == (Window().pads, Window().dilation)


class UnrolledStage(Stage):
    """Its streams carry a frame's ordinals side by side, the first lowest. When its output is not taken, it halts."""

    def payload(self, tensor: Tensor) -> Shape:
        return Shape(tensor.size * code_bits(tensor))

    @cached_property
    def graph(self) -> AdderGraph:
        [x], size = self.inputs, self.step.output.size
        match self.step.op:
            case Conv(weights):
                return AdderGraph(unbounded(weights.reshape(size, -1)))
            case Sum(gains):
                return AdderGraph(np.diag(unbounded(np.broadcast_to(gains[0], x.shape).ravel())))
        assert isinstance(self.step.op, Move)
        return AdderGraph(np.eye(x.size + 1, dtype=int)[self.step.op.index([x.size]).ravel(), 1:])

    def shape_of(self, node: Node) -> Shape:
        ends = [node.weights * end for end in (self.inputs[0].low, self.inputs[0].high)]
        return holding(np.minimum(*ends).sum(), np.maximum(*ends).sum())

    @property
    def sum_latency(self) -> int:
        return max(-(-max(node.depth for node in self.graph.nodes) // _ADDERS_IN_A_CYCLE), 1)

    @property
    def latency(self) -> int:
        return self.sum_latency + self.requantization.latency

    @property
    def rams(self) -> list[tuple[int, int]]:
        return []

    @property
    def roms(self) -> list[tuple[int, int]]:
        return []

    def images(self, step: Step) -> dict[str, Image]:
        if step is not self.step:
            raise MisfitError("its weights are built into the logic")
        return {}

    def departures(self, arrivals: Sequence[Array]) -> Array:
        return np.full(self.step.output.size, arrivals[0][0] + self.latency)

    def build(self, m: Module, inputs: Sequence[Any], output: Any) -> None:
        inner, plan = Module(), self.requantization
        m.d.comb += inputs[0].ready.eq(output.ready | ~output.valid)
        m.submodules.adders = EnableInserter(inputs[0].ready)(inner)
        _, valid, sums = self.build_sums(inner, inputs, Const(1))
        fields = {name: np.broadcast_to(a, self.step.shape).ravel() for name, a in plan.fields.items()}
        codes = []
        for k, total in enumerate(sums):
            pipe = Pipeline(inner, valid, value=total, **{name: Const(int(a[k])) for name, a in fields.items()})
            codes.append(Signal(code_shape(self.step.output), name=f"code{k}"))
            inner.d.comb += codes[k].eq(requantize(pipe, plan))
        m.d.comb += [output.payload.eq(Cat(codes)), output.valid.eq(pipe.valid)]

    def build_sums(self, m: Module, inputs: Sequence[Any], room: Value) -> tuple[Value, Value, Any]:
        [x], [source], nodes = self.inputs, inputs, self.graph.nodes
        pipe = Pipeline(m, source.valid)
        for k in range(x.size):
            ordinal = source.payload.word_select(k, code_bits(x))
            ordinal = ordinal.as_signed() if code_shape(x).signed else ordinal
            pipe.add(**{f"node{k}": ordinal if self.step.only_picks else from_ordinal(m, ordinal, x.format).value})

        def shifted(term: Term) -> Value:
            return pipe[f"node{term[0]}"].shift_left(term[1])

        for number in sorted(range(x.size, len(nodes)), key=lambda number: nodes[number].depth):
            pipe.wait((nodes[number].depth - 1) // _ADDERS_IN_A_CYCLE - pipe.depth)
            a, b = nodes[number].terms
            if b[2] > 0 and a[1]:
                a, b = b, a
            total = _add_above(shifted(a), pipe[f"node{b[0]}"], *b[1:])
            pipe.add(**{f"node{number}": narrowed(m, total, self.shape_of(nodes[number]))})
        sums = [Const(0) if t is None else shifted(t) if t[2] > 0 else -shifted(t) for t in self.graph.outputs]
        pipe.step(self.requantization.sum_shape, **{f"sum{k}": total for k, total in enumerate(sums)})
        return room, pipe.valid, [pipe[f"sum{k}"] for k in range(len(sums))]


def _add_above(a: Value, b: Value, shift: int, sign: int) -> Value:
    """`a + sign * (b << shift)`. The bits below the shift pass by the adder, which synthesis does not see by itself."""
    upper = a.shift_right(shift) + b if sign > 0 else a.shift_right(shift) - b
    total = Cat(wrap(a, shift, False), upper) if shift else upper
    return total.as_signed() if upper.shape().signed else total
