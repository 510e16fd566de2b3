"""The accuracy of a quantised network, beside that of the float one."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
from threadpoolctl import threadpool_limits

from bittrue.data import Data
from bittrue.golden import Golden
from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike
from bittrue.graphs.ops import Array
from bittrue.graphs.plan import Plan, check_known
from bittrue.graphs.progress import progress
from bittrue.graphs.samples import fingerprints, fit_layout
from bittrue.loading import Source
from bittrue.outputs import writing_outputs
from bittrue.quantization import Job, Options, prepare
from bittrue.sim import layers
from bittrue.sim.engine import Simulator
from bittrue.sim.scoring import Accuracy, Fidelity, Noise, Score, are_labels

_BATCH_VALUES = 2**21
_BATCH_MACS = 2**34


@dataclass(frozen=True, kw_only=True)
class Simulation(Score):
    """`overlap` counts scored samples that also calibrated. The `layers` are measured on the first `layer_samples`."""

    samples: int
    calibration_samples: int
    overlap: int
    mean_weight_bits: float | None
    inputs: dict[str, str]
    layer_samples: int
    layers: list[layers.Layer]


def simulate(
    model: Source,
    data: Data,
    calib: Data | None = None,
    *,
    labels: PathLike | Array | None = None,
    limit: int | None = None,
    backend: str = "fast",
    outputs: PathLike | None = None,
    **options: Unpack[Options],
) -> Simulation:
    """Run `data` bit for bit and score it. `outputs` names an `.npz` file for the results, a row for each sample."""
    check_known(backend, ("fast", "golden"), "backend")
    with writing_outputs(outputs) if outputs else nullcontext() as keep:
        job = prepare(model, calib, options, data, labels, limit)
        assert job.data
        program, simulator = job.program, Simulator(job.program, job.threads)
        executor = simulator if backend == "fast" else Golden(program)
        scorer, overlap = _Scorer(job), 0
        scored = np.setdiff1d(job.covered, job.spent)
        with threadpool_limits(job.threads), progress("Simulating", len(job.covered)) as advance:
            for indices in batches(job, job.covered if keep else scored):
                samples = job.data.samples(indices)
                results = executor.run(samples)
                if keep:
                    keep(results)
                    fresh = np.isin(indices, scored)
                    indices = indices[fresh]
                    samples, results = ({name: x[fresh] for name, x in arrays.items()} for arrays in (samples, results))
                if indices.size:
                    overlap += int(np.isin(fingerprints(samples), program.fingerprints).sum())
                    scorer.add(job.data.truth(indices), results, job.reference.run(samples) if job.reference else None)
                advance(len(indices))
            few = scored[: layers.sample_count(program)]
            table = layers.measure(simulator, job.reference.graph if job.reference else None, job.data.samples(few))
    score = scorer.score()
    return Simulation(
        **vars(replace(score, notes=[*score.notes, *_notes(job, overlap)])),
        samples=len(scored),
        calibration_samples=len(program.fingerprints),
        overlap=overlap,
        mean_weight_bits=layers.mean_weight_bits(program),
        inputs=layers.input_formats(program),
        layer_samples=len(few),
        layers=table,
    )


def batches(job: Job, indices: Array, values: int = 0) -> Iterator[Array]:
    """Runs of indices that take little memory, at so many `values` a sample beyond the ports', and little time."""
    program = job.program
    values += sum(math.prod(port.shape) for port in [*(source.port for source in program.inputs), *program.outputs])
    size = max(job.threads, min(_BATCH_VALUES // values, _BATCH_MACS // max(program.macs, 1), 2048))
    return (indices[start : start + size] for start in range(0, len(indices), size))


class _Scorer:
    """Labels or targets score the first output. Without them, the noisiest output against the float model does."""

    def __init__(self, job: Job) -> None:
        self.job, self.port = job, job.program.outputs[0]
        self.metric: Accuracy | Fidelity | None = None
        self.noises = {port.name: Noise() for port in job.program.outputs}

    def add(self, truth: Array | None, quantized: dict[str, Array], meant: dict[str, Array] | None) -> None:
        for name, values in (meant or {}).items():
            if not np.isfinite(values).all():
                raise InputError(f"The float model's output {name!r} is NaN or infinite. Check the preprocessing.")
            self.noises[name].add(quantized[name], values)
        if truth is not None:
            self.metric = self.metric or self._choose(truth)
            truth = self._as_output(truth) if isinstance(self.metric, Fidelity) else truth
            self.metric.add(truth, quantized[self.port.name], meant[self.port.name] if meant else None)

    def score(self) -> Score:
        if self.metric:
            return self.metric.score()
        if self.job.reference:
            return Score("sqnr_db", quantized=min(noise.db for noise in self.noises.values()))
        return Score(None, notes=["There is no score: the data has no labels, and a Program has no float model."])

    def _choose(self, truth: Array) -> Accuracy | Fidelity:
        program = self.job.program
        if are_labels(truth, self.port.shape):
            if math.prod(self.port.shape) != max(self.port.shape, default=1):
                raise InputError(
                    f"The data has a class for each sample, but the output {self.port.name!r} is {self.port.shape}, "
                    "not a "
                    "score for each class. Give target outputs of that shape, or samples without labels."
                )
            assert self.job.data
            if len(classes := self.job.data.contents.classes) > max(*self.port.shape, 1, 2):
                raise InputError(
                    f"{self.job.data.name} names {len(classes)} classes, more than the model's output "
                    f"{self.port.shape} "
                    f"has. Look for strays among {', '.join(classes[:20])}."
                )
            return Accuracy(threshold=0.5 if program.tensors[self.port.tensor].low == 0 else 0.0)
        preprocessing, source = Plan.parse(program.plan).preprocessing, program.inputs[0].port
        alike = len(source.shape) == len(self.port.shape) and preprocessing.changes_values
        unscale = preprocessing.gain_and_offset(source) if alike else None
        fits = unscale and all(
            a in (1, b) for x in unscale for a, b in zip(x.shape[::-1], self.port.shape[::-1], strict=False)
        )
        return Fidelity(unscale if fits else None)

    def _as_output(self, targets: Array) -> Array:
        try:
            return fit_layout(targets, self.port)
        except InputError as error:
            raise InputError(
                f"Each sample's y is {targets.shape[1:]}, which is neither a label nor shaped like the output "
                f"{self.port.name!r}, {self.port.shape}. Give class indices, one-hot rows or target outputs."
            ) from error


def _notes(job: Job, overlap: int) -> Iterator[str]:
    program, reference = job.program, job.reference
    assert job.data
    if overlap:
        yield (
            f"The data overlaps the calibration samples: {overlap} of those scored also calibrated, so the score may "
            "flatter."
        )
    if job.spent.size:
        yield (
            f"{job.spent.size} samples of the data calibrated, and are left out of the score. "
            "Give --calib to score them all."
        )
    if classes := job.data.contents.classes:
        shown, outputs = (
            ", ".join(classes[:3]) + (", ..." if len(classes) > 3 else ""),
            max(math.prod(program.outputs[0].shape), 2),
        )
        gap = (
            ""
            if len(classes) == outputs
            else f" The model has {outputs}: if any are skipped, name the classes by index."
        )
        yield f"The {len(classes)} classes count from 0 in sorted order: {shown}{gap and '.'}{gap}"
    for port in program.outputs:
        if port.softmax:
            yield (
                f"The final {'Log' * port.softmax.log}Softmax of {port.name!r} runs on the host in float, not in the "
                "circuit."
            )
    if reference and reference.graph.is_quantized:
        yield (
            "The model keeps its own quantisation, and the float figure includes it. "
            "Widths apply to what it leaves in float."
        )
    if reference and reference.note:
        yield reference.note
