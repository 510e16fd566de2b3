"""From a model and samples to a Program: the step that every job starts with."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypedDict, Unpack

import numpy as np
from threadpoolctl import threadpool_limits

from bittrue.data import Data, Dataset
from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike, check_replaceable
from bittrue.graphs.ops import Array
from bittrue.graphs.plan import Plan, is_unedited_plan
from bittrue.graphs.ports import Port
from bittrue.graphs.program import Program
from bittrue.graphs.program_file import is_program_file
from bittrue.graphs.samples import fingerprints
from bittrue.loading import Source, open_for, open_source
from bittrue.outgrown import outgrown
from bittrue.sim.calibration import sample_count
from bittrue.sim.engine import count_threads
from bittrue.sim.quantizer import Quantizer
from bittrue.sim.reference import Reference


class FloatOptions(TypedDict, total=False):
    """Those of the shared options that a float model can use."""

    calib_samples: int | None
    scale: float | str | None
    mean: float | Sequence[float] | str | None
    std: float | Sequence[float] | str | None
    bgr: bool | None
    resize: int | Sequence[int] | str | None
    crop: int | Sequence[int] | str | None
    seed: int | None
    threads: int | None


class Options(FloatOptions, total=False):
    """The command line's shared options, under the same names. docs/commands.md describes each."""

    plan: Plan | PathLike | None
    bits: int | None
    weight_bits: int | None
    act_bits: int | None
    scheme: str | None
    method: str | None
    equalize: bool | None
    functions: str | None
    weights: str | None
    weight_scales: str | None
    activations: str | None
    input: str | None
    rounding: str | None
    accumulator: str | None
    products: str | None
    group: int | None
    accumulator_rounding: str | None
    layers: Mapping[str, Mapping[str, object]] | None


@dataclass(frozen=True)
class Job:
    """A network, ready to be quantised or `loaded` as a Program, and its data.

    `covered` are the indices of `data` to run, and `spent` those of them that calibrate.
    """

    plan: Plan
    threads: int
    data: Dataset | None
    covered: Array
    spent: Array
    loaded: Program | None = None
    quantizer: Quantizer | None = None
    reference: Reference | None = None

    @cached_property
    def program(self) -> Program:
        if not self.quantizer:
            assert self.loaded
            return self.loaded
        with threadpool_limits(self.threads):
            program = self.quantizer.program(self.plan)
        for warning in outgrown(program, self.plan, self.quantizer.calibration(Plan.parse(program.plan))):
            logging.getLogger("bittrue").warning("Warning: %s", warning)
        return program

    @property
    def outputs(self) -> tuple[Port, ...]:
        return (self.quantizer.graph if self.quantizer else self.program).outputs

    @property
    def macs(self) -> int:
        return (self.quantizer.graph if self.quantizer else self.program).macs

    @property
    def scored(self) -> Array:
        return np.setdiff1d(self.covered, self.spent)

    def count_overlap(self, samples: Mapping[str, Array]) -> int:
        """How many of these also calibrate."""
        assert self.quantizer
        return int(np.isin(fingerprints(samples), fingerprints(self.quantizer.samples)).sum())

    @staticmethod
    def having_seen(program: Program, samples: Mapping[str, Array]) -> Program:
        """The Program, marked as owing something to these samples too, so that scoring it on them says so."""
        return replace(program, fingerprints=np.union1d(program.fingerprints, fingerprints(samples)))


def quantize(model: Source, calib: Data | None = None, **options: Unpack[Options]) -> Program:
    """Choose every format and round every constant, judging by the raw samples in `calib`."""
    return prepare(model, calib, options).program


def prepare(
    source: Source,
    calib: Data | None,
    options: Options,
    data: Data | None = None,
    labels: PathLike | Array | None = None,
    limit: int | None = None,
) -> Job:
    """Without `calib`, a seeded slice of `data` calibrates."""
    settings = {name: value for name, value in options.items() if name not in ("plan", "threads") and value is not None}
    threads, plan = count_threads(options.get("threads")), Plan.of(options.get("plan"), **settings)
    model = open_source(source, data if calib is None else calib)
    if isinstance(model, Program):
        plan = _stored_plan(model, settings, plan, {"calib": calib, "plan": options.get("plan")})
    elif not model.has_free_sizes:
        model.graph(None, plan.preprocessing)  # the model's faults come before the data's
    dataset = None if data is None else open_for(data, model, plan.preprocessing, labels)
    covered = dataset.leading(limit) if dataset else np.arange(0)
    if isinstance(model, Program):
        return Job(plan, threads, dataset, covered, covered[:0], loaded=model)
    pool = dataset if calib is None else open_for(calib, model, plan.preprocessing, training=True)
    if pool is None:
        raise InputError(f"Quantising {model.name} takes samples to calibrate on. Give them with --calib.")
    if dataset and dataset.ports != pool.ports:
        shapes = [[port.shape for port in each.ports] for each in (pool, dataset)]
        raise InputError(
            f"The calibration samples are {shapes[0]} and the data's {shapes[1]}. A circuit has one size: use --crop."
        )
    graph = model.graph({port.name: port.shape for port in pool.ports}, plan.preprocessing)
    chosen = pool.draw(plan.seed, plan.calib_samples, sample_count(graph), covered if calib is None else None)
    samples = pool.finite_samples(chosen)
    spent = np.intersect1d(chosen, covered) if calib is None else chosen[:0]
    reference = Reference(model, graph, plan.preprocessing, samples, threads)
    return Job(plan, threads, dataset, covered, spent, None, Quantizer(graph, samples, threads), reference)


def _stored_plan(program: Program, settings: dict[str, object], given: Plan, others: dict[str, object]) -> Plan:
    """A Program's every choice is made, so options may only repeat its preprocessing."""
    stored = Plan.parse(program.plan)
    refused = [name for name, value in others.items() if value is not None]
    for name in settings.keys() - {"seed"}:
        if name not in vars(stored.preprocessing) or getattr(given.preprocessing, name) != getattr(
            stored.preprocessing, name
        ):
            refused.append(name)
    if refused:
        raise InputError(
            f"--{min(refused).replace('_', '-')} cannot change a Program, which is already quantised and has its "
            "preprocessing built in. Leave it out, or give the ONNX file."
        )
    return stored


def save(program: Program, path: PathLike, keep: Plan | PathLike | None = None) -> Path | None:
    """Write a `.bt` file, and its Plan beside it. Returns the Plan's path, unless that is `keep`, edited, and stays."""
    plan_path = check_destination(path, keep)
    program.save(path)
    if plan_path:
        Plan.parse(program.plan).save(plan_path)
    return plan_path


def check_destination(path: PathLike, keep: Plan | PathLike | None = None) -> Path | None:
    if Path(path).suffix.lower() != ".bt":
        raise InputError(f"A Program's file name ends in .bt, and {path} does not. Choose another.")
    check_replaceable(Path(path), is_program_file)
    plan_path = Path(path).with_suffix(".toml")
    if (
        keep
        and not isinstance(keep, Plan)
        and plan_path.resolve() == Path(keep).resolve()
        and plan_path.is_file()
        and not is_unedited_plan(plan_path)
    ):
        return None
    check_replaceable(plan_path, is_unedited_plan)
    return plan_path
