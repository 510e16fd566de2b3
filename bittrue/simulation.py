"""The accuracy of a quantised network, beside that of the float one."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np
from threadpoolctl import threadpool_limits

from bittrue.data import Data
from bittrue.golden.model import Golden, open_gpu
from bittrue.graphs.files import PathLike, check_replaceable
from bittrue.graphs.ops import Array
from bittrue.graphs.plan import Plan, check_known
from bittrue.graphs.program import Program
from bittrue.graphs.progress import progress
from bittrue.graphs.samples import fingerprints, slices
from bittrue.loading import Source
from bittrue.outputs import writing_outputs
from bittrue.quantization import Job, Options, prepare
from bittrue.sim import layers
from bittrue.sim.blame import Cause, find_causes
from bittrue.sim.engine import Simulator
from bittrue.sim.metrics import Score
from bittrue.sim.scorer import Scorer

_BATCH_VALUES = 2**21
_BATCH_MACS = 2**34
_SUSPECTS, _SUSPECTS_IN_A_REPORT = 8, 60
_BLAME_SAMPLES = 64


@dataclass(frozen=True, kw_only=True)
class Simulation(Score):
    """`overlap` counts scored samples that also calibrated or trained. `causes` of error come worst first.

    The `layers` are measured on the first `layer_samples`, but for overflows, which are counted on all.
    """

    samples: int
    calibration_samples: int
    overlap: int
    mean_weight_bits: float | None
    inputs: dict[str, str]
    layer_samples: int
    layers: list[layers.Layer]
    causes: list[Cause]


def simulate(
    model: Source,
    data: Data,
    calib: Data | None = None,
    *,
    labels: PathLike | Array | None = None,
    limit: int | None = None,
    backend: str = "fast",
    outputs: PathLike | None = None,
    report: PathLike | None = None,
    **options: Unpack[Options],
) -> Simulation:
    """Run `data` bit for bit and score it. `outputs` names an `.npz` file, which gets a row for each sample."""
    check_backend(backend)
    check_report(report)
    with writing_outputs(outputs) if outputs else nullcontext() as keep:
        job = prepare(model, calib, options, data, labels, limit)
        return evaluate(job, job.program, job.scored, backend=backend, keep=keep, report=report)


def evaluate(
    job: Job,
    program: Program,
    scored: Array,
    *,
    backend: str = "fast",
    keep: Callable[[Mapping[str, Array]], None] | None = None,
    report: PathLike | None = None,
) -> Simulation:
    """Score a Program on some of the job's data. `keep` is given the outputs of all that the job covers."""
    assert job.data
    simulator, scorer, overlap = Simulator(program, job.threads), Scorer(program, job.data.contents.classes), 0
    executor, simulator.records = simulator if backend == "fast" else golden_for(backend, program), {}
    counts_apart = executor is not simulator and not all(step.is_exact for step in program.steps)
    run = job.covered if keep else scored
    calibration = job.quantizer.calibration(Plan.parse(program.plan)) if job.quantizer else None
    with threadpool_limits(job.threads):
        with progress("Simulating", len(run)) as advance:
            for indices in batches(job, run):
                samples = job.data.samples(indices)
                results = executor.run(samples, indices)
                if counts_apart:
                    simulator.run(samples, indices)  # only the fast engine counts overflows
                advance(len(indices))
                if keep:
                    keep(results)
                    fresh = np.isin(indices, scored)
                    indices = indices[fresh]
                    samples, results = ({name: x[fresh] for name, x in arrays.items()} for arrays in (samples, results))
                if indices.size:
                    overlap += int(np.isin(fingerprints(samples), program.fingerprints).sum())
                    scorer.add(job.data.truth(indices), results, job.reference.run(samples) if job.reference else None)
        with progress("Measuring the layers"):
            samples = job.data.samples(few := scored[: layers.sample_count(program)])
            table = layers.measure(simulator, calibration.graph if calibration else None, samples, few)
            fewer = {
                name: x[: _BLAME_SAMPLES if report else -(-min(len(few), 2 * _BLAME_SAMPLES) // 4)]
                for name, x in samples.items()
            }
            causes = (
                find_causes(program, calibration, fewer, _SUSPECTS_IN_A_REPORT if report else _SUSPECTS)
                if calibration
                else []
            )
    score = scorer.score()
    result = Simulation(
        **vars(replace(score, notes=[*score.notes, *notes_on(job, overlap)])),
        samples=len(scored),
        calibration_samples=job.quantizer.count if job.quantizer else len(program.fingerprints),
        overlap=overlap,
        mean_weight_bits=layers.mean_weight_bits(program),
        inputs=layers.input_formats(program),
        layer_samples=len(few),
        layers=table,
        causes=causes,
    )
    if report:
        from bittrue.report.page import write_report

        write_report(Path(report), job, program, scored, result)
    return result


def check_backend(backend: str, known: tuple[str, ...] = ("fast", "golden", "cuda"), here: bool = True) -> None:
    """Before any long work. Unless it is to run `here`, no GPU is looked for."""
    check_known(backend, known, "backend")
    if backend == "cuda" and here:
        open_gpu()


def golden_for(backend: str, program: Program) -> Golden:
    return Golden(program, "cuda" if backend == "cuda" else "cpu")


def check_report(report: PathLike | None) -> None:
    if report:
        from bittrue.report.page import is_ours

        check_replaceable(Path(report), is_ours)


def batches(job: Job, indices: Array, values: int = 0) -> Iterator[Array]:
    """Runs of indices that take little memory, at so many `values` a sample beyond the ports', and little time."""
    assert job.data
    values += sum(math.prod(port.shape) for port in [*job.data.ports, *job.outputs])
    size = max(job.threads, min(_BATCH_VALUES // values, _BATCH_MACS // max(job.macs, 1), 2048))
    return (indices[part] for part in slices(len(indices), size))


def notes_on(job: Job, overlap: int) -> Iterator[str]:
    """What a reader of the score should know."""
    assert job.data
    if overlap:
        yield (
            "The data overlaps what calibrated, chose or trained the network: "
            f"{overlap} scored samples had a part in it."
        )
    if job.spent.size:
        yield (
            f"{job.spent.size} samples of the data calibrated, and are left out of the score. "
            "Give --calib to score them all."
        )
    if classes := job.data.contents.classes:
        shown, outputs = (
            ", ".join(classes[:3]) + (", ..." if len(classes) > 3 else "."),
            max(math.prod(job.outputs[0].shape), 2),
        )
        gap = (
            ""
            if len(classes) == outputs
            else f" The model has {outputs}: if any are skipped, name the classes by index."
        )
        yield f"The {len(classes)} classes count from 0 in sorted order: {shown}{gap}"
    for port in job.outputs:
        if port.softmax:
            yield (
                f"The final {'Log' * port.softmax.log}Softmax of {port.name!r} runs on the host in float, not in the "
                "circuit."
            )
    if job.reference and job.reference.graph.is_quantized:
        yield (
            "The model keeps its own quantisation, and the float figure includes it. "
            "Widths apply to what it leaves in float."
        )
    if job.reference and job.reference.note:
        yield job.reference.note
