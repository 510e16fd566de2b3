"""Circuits with room for other weights, and the test of whether new ones fit."""

from dataclasses import fields, replace
from functools import cached_property

import numpy as np
from amaranth import Shape

from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import Array, Conv, Lookup, Move, Shrink, Transform
from bittrue.graphs.program import Program, Step
from bittrue.graphs.rounding import Rounding
from bittrue.graphs.whole import unbounded

SHIFT_MARGIN = 4
"""By how many bits the shifts of new weights may lie outside those of the first, in a design that loads its weights."""


class MisfitError(Exception):
    """New constants need something that the circuit lacks."""


def require_fit(needed: Shape | bool, room: Shape | bool, what: str) -> None:
    if isinstance(needed, bool) or isinstance(room, bool):
        if needed > room:
            raise MisfitError(f"it needs {what}, which the circuit lacks")
        return
    new, old = (Fixed(shape.width, shape.signed) for shape in (needed, room))
    if new.low < old.low or new.high > old.high:
        raise MisfitError(f"{what} need {new}, and the circuit has {old}")


class AnyWeights(Step):
    """A step whose ranges hold for any learnt constants, with a bias as large as their sum or as its own."""

    @cached_property
    def exact_range(self) -> tuple[Array, Array]:
        match self.op:
            case Conv(weights, fixed=False):
                assert self.weight_format
                gain = max(-self.weight_format.low, self.weight_format.high) * weights[0].size
            case Conv(weights) | Transform(matrix=weights):
                gain = int(abs(unbounded(weights)).reshape(len(weights), -1).sum(axis=1).max())
            case _:
                assert isinstance(self.op, Shrink)
                gain = gain_limit(self.op) * len(self.inputs)
        size = gain * max(max(-x.low, x.high) for x in self.inputs)
        size <<= int(self.datapath.lift.max()) if self.datapath else 0
        high = np.full((1, 1, 1), size + max(size, 2 * int(abs(unbounded(self.bias)).max())), object)
        return -high, high

    @cached_property
    def rounded_range(self) -> tuple[int, int]:
        return self.requantizer.low, self.requantizer.high


def gain_limit(op: Shrink) -> int:
    """Gains have no format of their own, so new ones may have as many bits as the first."""
    return max((1 << int(np.abs(op.gains.astype(np.float64)).max()).bit_length()) - 1, 3)


def require_same_structure(new: Program, old: Program) -> None:
    """All but the constants and the scales must be equal."""
    if [_ports(new), len(new.steps)] != [_ports(old), len(old.steps)]:
        raise MisfitError("The model has other inputs, outputs or layers than the design.")
    for step, other in zip(new.steps, old.steps, strict=True):
        wanted, built = _structure(new, step), _structure(old, other)
        if changed := [what for what in wanted if wanted[what] != built[what]]:
            raise MisfitError(f"Layer {step.name!r} does not fit the design: it differs in its {changed[0]}.")


def _ports(program: Program) -> object:
    inputs = [(x.shape, x.format.at(None), x.low, x.high) for x in (source.tensor for source in program.inputs)]
    return inputs, [list(program.tensors).index(port.tensor) for port in program.outputs]


def _structure(program: Program, step: Step) -> dict[str, object]:
    r, path = step.requantizer, step.datapath
    registers = (path.accumulator, path.products) if path else ()
    settings = {name: value for name, value in vars(step.op).items() if not isinstance(value, np.ndarray)}
    return {
        "operation": (
            type(step.op),
            {} if isinstance(step.op, Lookup) else settings,
            step.op.runs.tolist() if isinstance(step.op, Move) else None,
        ),
        "shape": step.shape,
        "inputs": [list(program.tensors).index(x.name) for x in step.inputs],
        "weight format": step.weight_format and step.weight_format.at(None),
        "output format": (step.format.at(None), r.low, r.high),
        "rounding": (r.rounding, r.key if r.rounding is Rounding.STOCHASTIC else None),
        "datapath": path and (path.group, path.rounding, [x and (x.format, x.shift.tolist()) for x in registers]),
        "scale": bool(step.format.precision) and step.only_picks,
    }


def with_room(program: Program) -> Program:
    """The same Program, with the ranges that other weights could reach."""
    tensors, steps = dict(program.tensors), []
    for step in program.steps:
        parts = {field.name: getattr(step, field.name) for field in fields(step)}
        parts["inputs"] = tuple(tensors[x.name] for x in step.inputs)
        if isinstance(op := step.op, Lookup):  # the entries that it lacks cannot be reached yet
            ordinals = parts["inputs"][0].ordinals
            codes = np.array(ordinals)
            table = op.series(codes) if op.series else op.table.take(codes - op.first, mode="clip")
            parts["op"] = Lookup(table, ordinals.start, op.series)
        steps.append((AnyWeights if isinstance(step.op, Conv | Transform | Shrink) else Step)(**parts))
        tensors[step.name] = steps[-1].output
    return replace(program, steps=tuple(steps))
