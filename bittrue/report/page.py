"""The report: one HTML file that needs nothing else, and runs no script."""

from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
import numpy as np

from bittrue.exploration import sweep_job
from bittrue.graphs.files import replacing
from bittrue.graphs.ops import Array
from bittrue.graphs.plan import Plan
from bittrue.graphs.ports import Port
from bittrue.graphs.program import Program
from bittrue.graphs.progress import progress
from bittrue.graphs.samples import fit_layout
from bittrue.quantization import Job
from bittrue.report import charts
from bittrue.sim.calibration import Spread
from bittrue.sim.engine import Simulator
from bittrue.sim.lowering import OPERAND
from bittrue.simulation import Simulation

_MARK = b'<meta name="generator" content="bittrue">'
_WIDTHS = (2, 3, 4, 5, 6, 8, 12, 16)
_SWEEP_SAMPLES, _SWEEP_MACS = 2000, 2**37
_MOST_HISTOGRAMS = 60
_EXAMPLES = 3


@dataclass(frozen=True)
class _Edge:
    """From one row of the layer table down to another, in a lane of its own to the left of them."""

    start: int
    end: int
    lane: int


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK in file.read(400)


def write_report(path: Path, job: Job, program: Program, scored: Array, result: Simulation) -> None:
    curve = _curve(job, scored, result)
    with progress("Writing the report"):
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
        )
        page = environment.get_template("page.html").render(
            name=Path(job.reference.model.name).name if job.reference else "A saved Program",
            result=result,
            unit={"top1": "%"}.get(result.metric or "", " dB"),
            metric=charts.METRICS.get(result.metric or "", "").partition(",")[0],
            macs=program.macs,
            sources=[(source.port.name, source.tensor) for source in program.inputs],
            edges=_edges(program),
            curve=curve,
            histograms=_histograms(job, program, scored, result),
            examples=_examples(job, program, scored[:_EXAMPLES], result),
        )
        with replacing(path) as scratch:
            scratch.write_text(page, "utf-8")


def _curve(job: Job, scored: Array, result: Simulation) -> dict[str, object] | None:
    if not job.quantizer or job.quantizer.graph.is_quantized:
        return None
    count = min(len(scored), _SWEEP_SAMPLES, max(_SWEEP_MACS // max(job.macs, 1), 32))
    plain = Plan(seed=job.plan.seed, method=job.plan.method, preprocessing=job.plan.preprocessing)
    sweep = sweep_job(
        replace(job, plan=plain),
        scored[np.arange(count) * len(scored) // count],
        _WIDTHS,
        [job.plan.scheme or "dynamic"],
    )
    # The curve may be on fewer samples, so this network goes on it by its drop.
    score = result.quantized if sweep.float is None or result.drop is None else sweep.float - result.drop
    mark = (result.mean_weight_bits, score) if result.mean_weight_bits and score is not None else None
    return {"image": charts.as_data_url(charts.accuracy(sweep, mark)), "samples": count}


def _edges(program: Program) -> list[_Edge]:
    rows = {name: row for row, name in enumerate(program.tensors)}
    free_from: list[int] = []
    edges = []
    for start, end in sorted({(rows[x.name], rows[step.name]) for step in program.steps for x in step.inputs}):
        lane = 0
        if end > start + 1:
            lane = next((n for n, row in enumerate(free_from, 1) if row <= start), len(free_from) + 1)
            free_from[lane - 1 : lane] = [end]
        edges.append(_Edge(start, end, lane))
    return edges


def _histograms(job: Job, program: Program, scored: Array, result: Simulation) -> list[dict[str, object]]:
    """Of the float tensors or, for a Program alone, of its own. Where there are many, those with the most noise."""
    assert job.data
    layers = [layer for layer, step in zip(result.layers, program.steps, strict=True) if not step.only_picks]
    shown = sorted(layers, key=lambda layer: layer.sqnr_db or -(layer.saturated or 0))[:_MOST_HISTOGRAMS]
    if job.quantizer:
        spreads = job.quantizer.calibration(Plan.parse(program.plan)).spreads
    else:
        spreads = {}
        for name, values in (
            Simulator(program, job.threads).trace(job.data.samples(scored[: result.layer_samples])).items()
        ):
            spreads.setdefault(name, Spread()).add(values * program.tensors[name].scale)
    return [
        {"layer": layer, "image": charts.as_data_url(charts.histogram(spread, program.tensors[layer.name]))}
        for layer in layers
        if layer in shown
        for spread in [spreads.get(layer.name) or spreads[layer.name.removesuffix(OPERAND)]]
    ]


def _examples(job: Job, program: Program, indices: Array, result: Simulation) -> str | None:
    assert job.data
    port, source, samples = program.outputs[0], program.inputs[0].port, job.data.samples(indices)
    if not _is_image(port):
        return None
    ours = Simulator(program, job.threads).run(samples, indices)[port.name]
    rows = [("input", source.store(samples[source.name]))] if _is_image(source) else []
    if result.metric == "psnr" and (truth := job.data.truth(indices)) is not None:
        rows.append(("target", port.store(fit_layout(truth, port))))
    if job.reference:
        meant = job.reference.run(samples)[port.name]
        rows += [
            ("float", port.store(meant)),
            ("bit-true", port.store(ours)),
            ("difference, stretched", port.store(ours - meant)),
        ]
    else:
        rows.append(("bit-true", port.store(ours)))
    return charts.as_data_url(charts.images(rows))


def _is_image(port: Port) -> bool:
    height, width, channels = port.stored_shape
    return len(port.shape) == 3 and min(height, width) > 3 and channels in (1, 3)
