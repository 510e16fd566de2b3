"""Choosing how to score a Program's outputs from what the data has to compare them with."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Array
from bittrue.graphs.plan import Plan
from bittrue.graphs.ports import Port
from bittrue.graphs.preprocessing import Preprocessing
from bittrue.graphs.program import Program
from bittrue.graphs.samples import fit_layout
from bittrue.sim.metrics import Accuracy, Fidelity, Noise, Score, are_labels


class Scorer:
    """Labels or targets score the first output. Without them, the noisiest output against the float model does.

    `classes` are the labels' names, if they had any.
    """

    def __init__(self, program: Program, classes: Sequence[str] = ()) -> None:
        self.program, self.classes, self.port = program, classes, program.outputs[0]
        self.metric: Accuracy | Fidelity | None = None
        self.notes: list[str] = []
        self.noises: dict[str, Noise] = {}

    def add(self, truth: Array | None, quantized: Mapping[str, Array], meant: Mapping[str, Array] | None) -> None:
        for name, values in (meant or {}).items():
            if not np.isfinite(values).all():
                raise InputError(f"The float model's output {name!r} is NaN or infinite. Check the preprocessing.")
            self.noises.setdefault(name, Noise()).add(quantized[name], values)
        shape = self.port.shape
        if truth is not None and truth[0].size == 1 and math.prod(shape) != max(shape, default=1):
            self.notes = [f"The labels are not used, since the output {self.port.name!r} is {shape}, not class scores."]
        elif truth is not None:
            self.metric = self.metric or self._choose(truth)
            truth = self.as_output(truth) if isinstance(self.metric, Fidelity) else truth
            self.metric.add(truth, quantized[self.port.name], meant[self.port.name] if meant else None)

    def score(self) -> Score:
        if self.metric:
            return self.metric.score()
        if self.noises:
            return Score("sqnr_db", quantized=min(noise.db for noise in self.noises.values()), notes=self.notes)
        return Score(None, notes=[*self.notes, "There is no score without labels, since a Program has no float model."])

    def _choose(self, truth: Array) -> Accuracy | Fidelity:
        shape = self.port.shape
        if math.prod(shape) == max(shape, default=1) and are_labels(truth, shape):
            if len(self.classes) > max(math.prod(shape), 2):
                raise InputError(
                    f"The data names {len(self.classes)} classes, more than the model's output {shape} has. "
                    f"Look for strays among {', '.join(self.classes[:20])}."
                )
            return Accuracy(threshold=0.5 if self._is_chance() else 0.0)
        source, preprocessing = self._first_input()
        if len(source.shape) != len(shape) or not preprocessing.changes_values:
            return Fidelity(None)
        unscale = preprocessing.gain_and_offset(source)
        fits = all(a in (1, b) for x in unscale for a, b in zip(x.shape[::-1], shape[::-1], strict=False))
        return Fidelity(unscale if fits else None)

    def _is_chance(self) -> bool:
        """Whether a lone output is a probability, and not a logit."""
        return self.program.tensors[self.port.tensor].low == 0

    def _first_input(self) -> tuple[Port, Preprocessing]:
        return self.program.inputs[0].port, Plan.parse(self.program.plan).preprocessing

    def as_output(self, targets: Array) -> Array:
        try:
            return fit_layout(targets, self.port)
        except InputError as error:
            raise InputError(
                f"Each sample's y is {targets.shape[1:]}, which is neither a label nor shaped like the output "
                f"{self.port.name!r}, {self.port.shape}. Give class indices, one-hot rows or target outputs."
            ) from error
