"""Accuracy against width, and the fewest bits for an accuracy budget."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from bittrue.data import Data
from bittrue.data.rows import MAX_LOADED_BYTES
from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike, check_replaceable, replacing
from bittrue.graphs.ops import Array
from bittrue.graphs.plan import SCHEMES, WIDTHS, Plan, check_known
from bittrue.graphs.progress import progress
from bittrue.loading import Source
from bittrue.quantization import Job, Options, check_destination, prepare, save
from bittrue.sim.metrics import Interval, Number
from bittrue.sim.search import search_groups, search_layers
from bittrue.sim.trials import Bench, Trials, digest, score
from bittrue.simulation import Simulation, batches, check_backend, check_report, evaluate, golden_for, notes_on

_SCHEME_WIDTHS = {"minifloat": range(2, 33), "pow2": range(2, 9)}
_CSV_HEADER = ("scheme", "bits", "metric", "float", "quantized", "drop", "drop_low", "drop_high", "mean_weight_bits")


@dataclass(frozen=True)
class Point:
    scheme: str
    bits: int
    quantized: Number
    drop: Number
    drop_interval: Interval
    mean_weight_bits: Number


@dataclass(frozen=True)
class Sweep:
    samples: int
    metric: str
    float: Number
    points: list[Point]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Search(Simulation):
    """The score is on samples that had no part in the choice; `chosen_on` others made it, with `chosen_drop`.

    `met` says that the drop was within `max_drop` on those, with `margin` for sampling error, and also on these.
    """

    met: bool
    max_drop: Number
    chosen_on: int
    chosen_drop: Number
    margin: Number
    weight_bits: int
    bit_operations: int


def sweep(
    model: Source,
    data: Data,
    calib: Data | None = None,
    *,
    bits: Sequence[int] | str = "2..16",
    scheme: Sequence[str] | str | None = None,
    labels: PathLike | Array | None = None,
    limit: int | None = None,
    backend: str = "fast",
    scheduler: str | None = None,
    csv: PathLike | None = None,
    plot: PathLike | None = None,
    **options: Any,
) -> Sweep:
    """Score each of `bits`, as in `2..8,12`, under each `scheme`, or `all`. Finished points are kept."""
    from bittrue.report import charts

    for path, is_ours in ((csv, _is_our_csv), (plot, charts.is_ours)):
        if path:
            check_replaceable(Path(path), is_ours)
    if plot:
        charts.check_kind(Path(plot))
    widths = _read_widths(bits)
    check_backend(backend, here=not scheduler)
    job = prepare(model, calib, Options(**options), data, labels, limit)  # type: ignore[typeddict-item]
    schemes = scheme.lower().split(",") if isinstance(scheme, str) else list(scheme or [job.plan.scheme or "dynamic"])
    result = sweep_job(job, job.scored, widths, list(SCHEMES) if schemes == ["all"] else schemes, scheduler, backend)
    if csv:
        with replacing(Path(csv)) as scratch:
            scratch.write_text(_as_csv(result))
    if plot:
        charts.save(charts.accuracy(result), Path(plot))
    return result


def sweep_job(
    job: Job,
    indices: Array,
    widths: Sequence[int],
    schemes: Sequence[str],
    scheduler: str | None = None,
    backend: str = "fast",
) -> Sweep:
    settings = [(name.strip(), bits) for name in schemes for bits in widths if bits in _SCHEME_WIDTHS.get(name, WIDTHS)]
    if not settings:
        raise InputError(f"The scheme {schemes[0]} has none of the widths {list(widths)}. Choose others.")
    # The default scheme is left unsaid, since a model that quantises itself may leave it nothing to do.
    plans = [
        Plan.of(replace(job.plan, scheme=None), bits=bits, scheme=None if name == "dynamic" else name)
        for name, bits in settings
    ]
    with Trials(_bench(job, indices, backend), scheduler) as trials:
        results = trials.run(score, plans, "Sweeping")
    keys = [field.name for field in fields(Point)[2:]]
    points = [
        Point(*setting, *(result[key] for key in keys)) for setting, result in zip(settings, results, strict=True)
    ]
    points = [replace(point, drop_interval=point.drop_interval and tuple(point.drop_interval)) for point in points]  # type: ignore[arg-type]
    notes = [*results[0]["notes"], *notes_on(job, job.count_overlap(trials.bench.samples))]
    return Sweep(len(indices), results[0]["metric"], results[0]["float"], points, notes)


def search(
    model: Source,
    data: Data,
    calib: Data | None = None,
    *,
    max_drop: float,
    output: PathLike | None = None,
    minimize: str = "weights",
    strategy: str = "layers",
    labels: PathLike | Array | None = None,
    limit: int | None = None,
    backend: str = "fast",
    scheduler: str | None = None,
    report: PathLike | None = None,
    **options: Unpack[Options],
) -> Search:
    """Choose widths on half of `data` and report on the rest. `output` gets the Program, even if the budget is not met.

    `minimize` is `weights` or `operations`. The `strategy` is `layers`, or Ristretto's three `groups`.
    """
    check_known(minimize, ("weights", "operations"), "thing to minimise")
    check_known(strategy, ("layers", "groups"), "strategy")
    if not -100 <= max_drop <= 100:
        raise InputError(f"--max-drop is {max_drop}. Give points of accuracy, or dB of PSNR, such as 1.")
    if strategy == "groups" and minimize != "weights":
        raise InputError(
            "The groups are each made as narrow as they can be, so --minimize has no effect. Leave it out."
        )
    if output:
        check_destination(output, options.get("plan"))
    check_report(report)
    check_backend(backend)
    job = prepare(model, calib, options, data, labels, limit)
    shuffled = np.random.default_rng([job.plan.seed, 1]).permutation(job.scored)
    choosing, rest = (np.sort(half) for half in np.array_split(shuffled, 2))
    if not rest.size:
        raise InputError("A search needs samples both to choose on and to report on. Give more.")
    with Trials(bench := _bench(job, choosing, backend), scheduler) as trials:
        found = (
            search_layers(trials, job.plan, max_drop, minimize)
            if strategy == "layers"
            else search_groups(trials, job.plan, max_drop)
        )
    program = job.having_seen(replace(job, plan=found.plan).program, bench.samples)
    result = evaluate(job, program, rest, backend=backend, report=report)
    if output:
        save(program, output, options.get("plan"))
    met = found.within_budget and result.drop is not None and result.drop <= max_drop
    result.notes.extend([] if met else [_why_not_met(found.within_budget, found.margin, max_drop)])
    convs = [(step, step.weight_format.bits) for step in program.steps if step.weight_format]
    return Search(
        **vars(result),
        met=met,
        max_drop=max_drop,
        chosen_on=len(choosing),
        chosen_drop=found.drop,
        margin=found.margin,
        weight_bits=sum(step.macs // (step.shape[0] * step.shape[1]) * bits for step, bits in convs),
        bit_operations=sum(step.macs * bits * step.inputs[0].format.bits for step, bits in convs),
    )


def _why_not_met(within_budget: bool, margin: float, max_drop: float) -> str:
    if within_budget:
        return (
            "The choice kept the budget on the samples that made it, but not on the others. Lower --max-drop a little."
        )
    remedy = (
        "Give more samples, or raise --max-drop." if margin > max_drop else "Raise --max-drop, or free what is pinned."
    )
    return f"Even the widest formats miss the budget, with a margin of {margin:.2g} for sampling error. {remedy}"


def _bench(job: Job, indices: Array, backend: str) -> Bench:
    """With the samples and the float outputs in memory, since they are used again and again."""
    if not (job.quantizer and job.reference and job.data):
        raise InputError("A Program's widths are already chosen. Give the ONNX file.")
    graph = job.quantizer.graph
    size = 4 * len(indices) * sum(int(np.prod(port.shape)) for port in graph.outputs)
    if size + len(indices) * sum(x.nbytes for x in job.data.samples(indices[:1]).values()) > MAX_LOADED_BYTES:
        raise InputError(f"{len(indices):,} samples and their outputs are past the limit of 4 GiB. Use --limit.")
    samples, meant = [], []
    with progress("Running the float model", len(indices)) as advance:
        for part in batches(job, indices):
            samples.append(job.data.samples(part))
            meant.append(job.reference.run(samples[-1]))
            advance(len(part))
    joined, outputs = (
        {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} for parts in (samples, meant)
    )
    calibration, truth = job.quantizer.samples, job.data.truth(indices)
    key = digest(
        job.reference.model.proto.SerializeToString(deterministic=True),
        *calibration.values(),
        *joined.values(),
        indices,
        truth,
        backend,
    )
    executor = None if backend == "fast" else partial(golden_for, backend)
    bench = Bench(graph, calibration, joined, indices, truth, outputs, executor, key, job.threads)
    vars(bench)["quantizer"] = job.quantizer  # it may have calibrated already
    return bench


def _read_widths(bits: Sequence[int] | str) -> list[int]:
    widths: list[int] = []
    for part in bits.split(",") if isinstance(bits, str) else map(str, np.ravel(bits)):
        match = re.fullmatch(r"\s*(\d{1,3})\s*(?:(?:\.\.|-|:)\s*(\d{1,3})\s*)?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or span[0] not in WIDTHS or span[-1] not in WIDTHS:
            raise InputError(
                f"{part!r} is not a width or a range of them, from 1 to 32. Write, for example, 2..8,12,16."
            )
        widths += span
    return sorted(set(widths))


def _as_csv(result: Sweep) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(_CSV_HEADER)
    for point in result.points:
        interval = dict(zip(("drop_low", "drop_high"), point.drop_interval or (None, None), strict=True))
        row = {"metric": result.metric, "float": result.float} | asdict(point) | interval
        writer.writerow([row[name] for name in _CSV_HEADER])
    return text.getvalue()


def _is_our_csv(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(1000).strip() == ",".join(_CSV_HEADER).encode()
