"""Scoring and training a float model, which approximating and AUTOMAP both do."""

import importlib.util
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from bittrue.data import Dataset
from bittrue.graphs import evaluate
from bittrue.graphs.convolutions import names_in, patched, read_convolutions, with_weights
from bittrue.graphs.errors import InputError
from bittrue.graphs.graph import Graph
from bittrue.graphs.importer import Model
from bittrue.graphs.ops import Array
from bittrue.graphs.ports import Port
from bittrue.graphs.preprocessing import Preprocessing
from bittrue.graphs.progress import progress
from bittrue.graphs.samples import slices
from bittrue.sim.metrics import Accuracy, Fidelity, Score
from bittrue.sim.reference import Reference
from bittrue.sim.scorer import Scorer

Run = Callable[[Mapping[str, Array]], dict[str, Array]]

_BATCH_VALUES = 2**21
_FEWEST_SAMPLES, _MOST_VALIDATION = 4, 2000


@dataclass(frozen=True)
class FloatModel:
    """A model, the size of its inputs and what is done to raw samples."""

    model: Model
    shapes: Mapping[str, tuple[int, ...]]
    preprocessing: Preprocessing
    threads: int

    @cached_property
    def graph(self) -> Graph:
        return self.model.graph(self.shapes, self.preprocessing)

    def runner(self, data: Dataset) -> Run:
        """onnxruntime on the model's own nodes."""
        return Reference(self.model, self.graph, self.preprocessing, data.samples(np.arange(1)), self.threads).run

    def batches(self, indices: Array) -> Iterator[Array]:
        size = max(_BATCH_VALUES // sum(math.prod(port.shape) for port in (*self.graph.inputs, *self.graph.outputs)), 1)
        return (indices[part] for part in slices(len(indices), size))

    def score(self, data: Dataset, indices: Array, rival: Run) -> Score:
        """In the Score, this model has the quantised network's place, and `rival` the float one's."""
        scorer, run = _FloatScorer(self), self.runner(data)
        with progress("Scoring", len(indices)) as advance:
            for part in self.batches(indices):
                samples = data.finite_samples(part)
                scorer.add(data.truth(part), run(samples), rival(samples))
                advance(len(part))
        return scorer.score()

    def tuned(
        self, data: Dataset, teacher: Graph | None, epochs: int, learning_rate: float, seed: int
    ) -> tuple[onnx.ModelProto, int]:
        """The model with its convolutions trained, and the epoch that it is from.

        They learn the data's target outputs or, if it has none or only labels, what the `teacher` gives.
        """
        with progress("Loading PyTorch"):
            from bittrue.training.floating import Schedule, train

        graph, layers = read_convolutions(self.model, self.graph.inputs, self.preprocessing)
        if len(data) < _FEWEST_SAMPLES or not layers:
            raise InputError(f"There is too little to train: {len(data)} samples, and {len(layers)} convolutions.")
        training, validation = hold_out(len(data), seed)
        scorer, first, few = _FloatScorer(self), graph.outputs[0], validation[:_FEWEST_SAMPLES]
        outputs = evaluate.run(teacher or self.graph, data.finite_samples(few))
        scorer.add(data.truth(few), outputs, outputs)
        metric = scorer.metric

        def lesson(indices: Array) -> tuple[dict[str, Array], dict[str, Array]]:
            samples, wanted = data.finite_samples(indices), {}
            if isinstance(metric, Fidelity) and not first.softmax and (truth := data.truth(indices)) is not None:
                targets = scorer.as_output(truth)
                wanted[first.name] = targets * metric.unscale[0] + metric.unscale[1] if metric.unscale else targets
            if teacher and len(wanted) < len(graph.outputs):
                meant = evaluate.collect(teacher, samples, teacher.output_tensors)
                wanted = {port.name: port.restore(meant[port.tensor]) for port in teacher.outputs} | wanted
            return samples, wanted

        has_classes = math.prod(first.shape) == max(first.shape, default=1) > 1
        classifies = has_classes and (isinstance(metric, Accuracy) or bool(first.softmax))
        schedule = Schedule(epochs, learning_rate, seed, self.threads)
        learnt, epoch = train(graph, layers, lesson, training, validation, schedule, classifies)
        taken = names_in(self.model.proto)
        patches = [with_weights(layer, *values, taken) for layer, values in zip(layers, learnt, strict=True)]
        return patched(self.model.proto, patches), epoch


def check_training(epochs: int, learning_rate: float, highest_rate: int = 1) -> None:
    if not (1 <= epochs <= 10_000 and 0 < learning_rate <= highest_rate):
        raise InputError(
            f"There are {epochs} epochs at a rate of {learning_rate}. "
            f"Give 1 to 10,000, at a rate from 0 to {highest_rate}."
        )
    if not importlib.util.find_spec("torch"):
        raise InputError("Training needs PyTorch. Install bittrue with its `train` extra.")


def hold_out(count: int, seed: int) -> tuple[Array, Array]:
    """The samples that train, and the tenth that only judges the training."""
    order = np.random.default_rng([seed, 2]).permutation(count)
    held = min(max(count // 10, 2), _MOST_VALIDATION)
    return np.sort(order[held:]), np.sort(order[:held])


class _FloatScorer(Scorer):
    """There is no Program yet, so the Graph and the preprocessing choose the metric."""

    def __init__(self, network: FloatModel) -> None:
        self.network, self.port = network, network.graph.outputs[0]
        self.classes, self.metric, self.notes, self.noises = (), None, [], {}

    def _is_chance(self) -> bool:
        last = self.network.graph.named.get(self.port.tensor)
        return bool(last and (last.low == 0 or "Sigmoid" in getattr(last.op, "name", "")))

    def _first_input(self) -> tuple[Port, Preprocessing]:
        return self.network.graph.inputs[0], self.network.preprocessing
