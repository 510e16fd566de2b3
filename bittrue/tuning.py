"""Winning back accuracy by training the quantised network."""

import shutil
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
from threadpoolctl import threadpool_limits

from bittrue.data import Data
from bittrue.float_tuning import check_training
from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike, cache_folder
from bittrue.graphs.ops import Array
from bittrue.graphs.plan import Plan, check_known
from bittrue.graphs.program import Program
from bittrue.graphs.program_file import to_bytes
from bittrue.graphs.progress import progress
from bittrue.graphs.rounding import Rounding
from bittrue.graphs.samples import fingerprints
from bittrue.loading import Source, open_for, open_source
from bittrue.quantization import Options, check_destination, prepare, save
from bittrue.sim.metrics import Number
from bittrue.sim.trials import digest
from bittrue.simulation import Simulation, batches, check_report, evaluate

_MOST_VALIDATION = 5000
_ROUNDINGS = {"nearest": Rounding.EVEN, "stochastic": Rounding.STOCHASTIC}


@dataclass(frozen=True, kw_only=True)
class Finetuning(Simulation):
    """`best_epoch` is 0 if training brought nothing. The validation samples are a slice of the training data."""

    best_epoch: int
    validation_samples: int
    validation_before: Number
    validation_after: Number


def finetune(
    model: Source,
    train: Data,
    data: Data,
    calib: Data | None = None,
    *,
    output: PathLike | None = None,
    epochs: int = 5,
    learning_rate: float = 0.015,
    weight_rounding: str = "nearest",
    labels: PathLike | Array | None = None,
    limit: int | None = None,
    report: PathLike | None = None,
    **options: Unpack[Options],
) -> Finetuning:
    """Quantise, train the weights and biases on `train`, and score `data`. An interrupted run resumes by itself.

    `learning_rate` counts in the gaps between a weight's neighbouring values. Without `calib`, `train` calibrates.
    """
    check_known(weight_rounding, _ROUNDINGS, "weight rounding")
    check_training(epochs, learning_rate, highest_rate=10)
    if output:
        check_destination(output, options.get("plan"))
    check_report(report)
    with progress("Loading PyTorch"):
        import torch

        from bittrue.training.trainer import Settings, Trainer

    source = open_source(model, train)
    job = prepare(
        source, train if calib is None and not isinstance(source, Program) else calib, options, data, labels, limit
    )
    program, lessons = job.program, open_for(train, job.program, job.plan.preprocessing, training=True)
    if len(lessons) < 4 or not any(step.weight_format for step in program.steps):
        raise InputError(f"There is too little to train: {len(lessons)} samples, and {program.macs} MACs. Give more.")
    with progress("Reading the training samples", len(lessons)):
        seen = np.concatenate([fingerprints(lessons.samples(part)) for part in batches(job, np.arange(len(lessons)))])
    # Not those that calibrated, on which the first Program would look better than it is.
    order = np.random.default_rng([job.plan.seed, 2]).permutation(len(lessons))
    order = order[np.isin(seen[order], program.fingerprints).argsort(kind="stable")]
    validation = np.sort(order[: min(max(len(lessons) // 10, 2), _MOST_VALIDATION)])
    settings = Settings(epochs, learning_rate, _ROUNDINGS[weight_rounding], job.plan.seed, job.threads)
    key = digest(
        to_bytes(program),
        seen,
        lessons.truth(np.arange(min(len(lessons), 4096))),
        str(replace(settings, threads=0)),
        str(bool(job.quantizer)),
    )
    teacher = job.quantizer.calibration(Plan.parse(program.plan)).graph if job.quantizer else None
    threads_before = torch.get_num_threads()
    try:
        with threadpool_limits(1, "blas"), torch.random.fork_rng():  # idle BLAS threads would spin against PyTorch's
            torch.set_num_threads(job.threads)
            trainer = Trainer(program, teacher, lessons, validation, settings)
            tuned, best = trainer.train(checkpoint := cache_folder() / "checkpoints" / key)
    finally:
        torch.set_num_threads(threads_before)
    tuned = replace(tuned, fingerprints=np.union1d(program.fingerprints, seen))
    if output:
        save(tuned, output, options.get("plan"))
    result = evaluate(job, tuned, job.scored, report=report)
    shutil.rmtree(checkpoint, ignore_errors=True)
    if not best.epoch:
        result.notes.append("No epoch did better on the validation samples, so the weights are as they were.")
    return Finetuning(
        **vars(result),
        best_epoch=best.epoch,
        validation_samples=len(validation),
        validation_before=trainer.first.score,
        validation_after=best.score,
    )
