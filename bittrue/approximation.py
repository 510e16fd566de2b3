"""Cheaper convolutions: fixed Chebyshev filters and a 1x1 mix, fitted to a trained model's own."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np
import onnx
from threadpoolctl import threadpool_limits

from bittrue.data import Data, Dataset
from bittrue.exporting import is_our_model
from bittrue.float_tuning import FloatModel, check_training
from bittrue.graphs import evaluate
from bittrue.graphs.convolutions import Convolution, Patch, names_in, patched, read_convolutions
from bittrue.graphs.errors import InputError
from bittrue.graphs.export import PRODUCER
from bittrue.graphs.files import PathLike, check_replaceable, replacing
from bittrue.graphs.filter_banks import BANKS, count_additions
from bittrue.graphs.fitting import Fit
from bittrue.graphs.graph import Graph
from bittrue.graphs.importer import Model
from bittrue.graphs.importer.table import ONNX_DOMAINS, Refusal
from bittrue.graphs.ops import Array
from bittrue.graphs.plan import Plan, check_known
from bittrue.graphs.progress import progress
from bittrue.graphs.samples import fingerprints
from bittrue.inspection import inspect
from bittrue.loading import Source, open_for, open_source
from bittrue.quantization import FloatOptions
from bittrue.sim.calibration import sample_count
from bittrue.sim.engine import count_threads
from bittrue.sim.metrics import Interval, Number, Score

MAX_ORDER = 32


@dataclass(frozen=True)
class Layer:
    """A convolution that is rewritten, or else has a `reason`. `energy_kept` is the share that the filters span."""

    name: str
    macs_before: int
    macs_after: int
    additions: int = 0
    filters: int | None = None
    energy_kept: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Approximation:
    """Counts are for one sample. `additions` are the new fixed filters', which no count of MACs includes.

    `before` and `after` are the float models' scores. `best_epoch` is 0 if training brought nothing.
    """

    path: str
    macs_before: int
    macs_after: int
    additions: int
    layers: list[Layer]
    fitted_samples: int
    best_epoch: int | None
    samples: int
    metric: str | None
    before: Number
    after: Number
    drop: Number
    drop_interval: Interval
    notes: list[str]


def approximate(
    model: Source,
    output: PathLike,
    *,
    method: str,
    order: int,
    layers: str | Sequence[str] | None = None,
    calib: Data | None = None,
    train: Data | None = None,
    data: Data | None = None,
    labels: PathLike | Array | None = None,
    limit: int | None = None,
    shape: Sequence[int] | str | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    **options: Unpack[FloatOptions],
) -> Approximation:
    """Rewrite convolutions with degrees below `order`, by the `method` basis or chebnet, and write ONNX to `output`.

    `layers` is "all" or names; without it, those that get cheaper. The mixes are fitted to activations on `calib`, or
    else `train`, or else a slice of `data`, and with none of them to the weights. `train` fine-tunes; `data` scores.
    `shape` is one sample's, for a model that leaves sizes free and is given no data.
    """
    check_known(method, BANKS, "method")
    for name in options:
        check_known(name, FloatOptions.__annotations__, "option")
    if not 1 <= order <= MAX_ORDER:
        raise InputError(f"--order is {order}. Give 1 to {MAX_ORDER}.")
    if train is None and (epochs, learning_rate) != (None, None):
        raise InputError("--epochs and --learning-rate are for fine-tuning. Give its samples with --train.")
    epochs, learning_rate = 5 if epochs is None else epochs, 0.01 if learning_rate is None else learning_rate
    if train is not None:
        check_training(epochs, learning_rate)
    if data is None and (labels is not None or limit is not None):
        raise InputError("--labels and --limit are for the samples that are scored. Give those with --data.")
    _check_output(model, Path(output))
    threads, plan = count_threads(options.pop("threads", None)), Plan.of(None, **options)
    source = open_source(model, next((given for given in (calib, train, data) if given is not None), None))
    if not isinstance(source, Model):
        raise InputError("A Program is already quantised. Give the ONNX file that it was made from.")
    pool, lessons = (
        None if given is None else open_for(given, source, plan.preprocessing, training=True)
        for given in (calib, train)
    )
    judge = None if data is None else open_for(data, source, plan.preprocessing, labels)
    shapes, notes = _sizes(source, [given for given in (pool, lessons, judge) if given], shape)
    original = FloatModel(source, shapes, plan.preprocessing, threads)
    if original.graph.is_quantized:
        raise InputError(f"{source.name} is already quantised, and would lose its codes. Give the float model.")
    with threadpool_limits(threads):
        graph, convolutions = read_convolutions(source, original.graph.inputs, plan.preprocessing)
        fits, table = _choose(source, convolutions, method, order, layers, threads)
        scored, fitted = judge.leading(limit) if judge else np.arange(0), np.arange(0)
        pool = pool or lessons or judge
        if pool and any(fit.needs_samples for fit in fits):
            fitted = pool.draw(plan.seed, plan.calib_samples, sample_count(graph), scored if pool is judge else None)
            scored = np.setdiff1d(scored, fitted) if pool is judge else scored
            _fit(graph, [fit for fit in fits if fit.needs_samples], pool, fitted)
        opset = max(entry.version for entry in source.proto.opset_import if entry.domain in ONNX_DOMAINS)
        taken = names_in(source.proto)
        proto = patched(source.proto, [fit.write(Patch(fit.layer, opset, taken)) for fit in fits])
        result, best_epoch = replace(original, model=Model(proto, str(output))), None
        if lessons:
            proto, best_epoch = result.tuned(lessons, original.graph, epochs, learning_rate, plan.seed)
            result = replace(original, model=Model(proto, str(output)))
        macs, additions = result.graph.macs, count_additions(result.graph) - count_additions(original.graph)
        _write(proto, Path(output))
        score = result.score(judge, scored, original.runner(judge)) if judge else Score(None)
    if judge and pool is judge and fitted.size:
        notes.append(f"{fitted.size} samples of the data were fitted to, and are left out of the score.")
    elif judge and pool and (overlap := _overlap(original, (judge, scored), (pool, fitted), lessons)):
        notes.append(
            f"The data overlaps what fitted or trained the network: {overlap} scored samples had a part in it."
        )
    if not fits:
        notes.append("No layer was rewritten.")
    elif not pool and any(fit.needs_samples for fit in fits):
        notes.append("The mixes are fitted to the weights alone. --calib fits far better, and --train better still.")
    if best_epoch == 0:
        notes.append("No epoch did better on the validation samples, so the weights are as they were fitted.")
    return Approximation(
        path=str(output),
        macs_before=original.graph.macs,
        macs_after=macs,
        additions=additions,
        layers=table,
        fitted_samples=fitted.size,
        best_epoch=best_epoch,
        samples=scored.size,
        metric=score.metric,
        before=score.float,
        after=score.quantized,
        drop=score.drop,
        drop_interval=score.drop_interval,
        notes=[*score.notes, *notes],
    )


def _check_output(model: Source, output: Path) -> None:
    if output.suffix.lower() != ".onnx":
        raise InputError(f"The result is ONNX, and {output} does not end in .onnx. Choose another name.")
    if isinstance(model, str | Path) and output.resolve() == Path(model).resolve():
        raise InputError(f"{output} is the model itself, which would be lost. Choose another name.")
    check_replaceable(output, is_our_model)


def _write(proto: onnx.ModelProto, output: Path) -> None:
    proto.producer_name, proto.producer_version = PRODUCER, ""
    with replacing(output) as scratch:
        scratch.write_bytes(proto.SerializeToString())


def _sizes(
    model: Model, datasets: Sequence[Dataset], shape: Sequence[int] | str | None
) -> tuple[dict[str, tuple[int, ...]], list[str]]:
    """Each input's shape, and a note if that had to be assumed."""
    found = [{port.name: port.shape for port in data.ports} for data in datasets]
    if shape or not found:
        inspection = inspect(model, shape)
        found.append(inspection.input_shapes)
    if other := next((shapes for shapes in found if shapes != found[0]), None):
        raise InputError(f"The samples are of two sizes, {found[0]} and {other}. Bring them to one with --crop.")
    return found[0], [] if datasets else list(inspection.notes)


def _choose(
    model: Model,
    convolutions: Sequence[Convolution],
    method: str,
    order: int,
    layers: str | Sequence[str] | None,
    threads: int,
) -> tuple[list[Fit], list[Layer]]:
    known = [layer.name for layer in convolutions]
    if isinstance(layers, str):
        listed = [layers] if layers in known else [name.strip() for name in layers.split(",")]
        layers = known if layers == "all" else listed
    named = None if layers is None else set(layers)
    for name in sorted((named or set()) - set(known)):
        close = ", ".join(difflib.get_close_matches(name, known, 8, 0)) or "none"
        raise InputError(f"{model.name} has no convolution named {name!r}. The closest of those it has: {close}.")
    fits, table = [], []
    with progress("Choosing the filters", len(convolutions)) as advance:
        for layer in convolutions:
            row = Layer(layer.name, layer.node.macs, layer.node.macs)
            if named is not None and layer.name not in named:
                row = replace(row, reason="it was not named")
            elif layer.weights[0, 0].size == 1:
                row = replace(row, reason="it is a 1x1 mix already")
            else:
                try:
                    fit = Fit(layer, BANKS[method](layer.window(model.has_free_sizes), order), threads)
                    if named is None and fit.cost.operations >= row.macs_before:
                        raise Refusal(f"it would take {fit.cost.macs:,} MACs and {fit.cost.additions:,} additions")
                except Refusal as refusal:
                    if named is not None:
                        raise InputError(
                            f"The layer {layer.name!r} cannot be rewritten: {refusal}. Leave it out of --layers."
                        ) from refusal
                    row = replace(row, reason=str(refusal))
                else:
                    fits.append(fit)
                    kept, filters = round(1 - fit.missed, 9), len(fit.bank.stencils)
                    row = Layer(layer.name, row.macs_before, fit.cost.macs, fit.cost.additions, filters, kept)
            table.append(row)
            advance(1)
    return fits, table


def _fit(graph: Graph, fits: Sequence[Fit], pool: Dataset, indices: Array) -> None:
    watched = {name for fit in fits for name in (*fit.layer.x.tensors, *fit.layer.y.tensors)}
    batch = 4 * evaluate.batch_size(graph)
    with progress("Fitting to activations", len(indices)) as advance:
        for part in np.split(indices, range(batch, len(indices), batch)):
            tensors = {name: x for name, x in evaluate.trace(graph, pool.finite_samples(part)) if name in watched}
            if not all(np.isfinite(x).all() for x in tensors.values()):
                raise InputError(f"On {pool.name}, the model gives NaN or infinity. Check the preprocessing.")
            for fit in fits:
                fit.observe(tensors)
            advance(len(part))
    for fit in fits:
        fit.solve()


def _overlap(
    network: FloatModel, scored: tuple[Dataset, Array], fitted: tuple[Dataset, Array], lessons: Dataset | None
) -> int:
    """How many of the scored samples were also fitted to or trained on."""

    def prints(data: Dataset, indices: Array) -> list[int]:
        return [key for part in network.batches(indices) for key in fingerprints(data.samples(part)).tolist()]

    seen = prints(*fitted) + (prints(lessons, np.arange(len(lessons))) if lessons else [])
    return int(np.isin(prints(*scored), seen).sum())
