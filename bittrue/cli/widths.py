"""The commands that look for fewer bits."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bittrue
from bittrue.cli.common import Data, Labels, Limit, Model, ProgramOutput, Report, command, say, say_notes, say_table
from bittrue.cli.networks import METRICS, Backend, show_simulation

if TYPE_CHECKING:
    from bittrue.exploration import Search, Sweep
    from bittrue.tuning import Finetuning

Scheduler = Annotated[str | None, typer.Option(help="A Dask scheduler, whose workers do the work.", metavar="ADDRESS")]


def _show_sweep(result: "Sweep") -> None:
    def figure(value: float | None) -> str | None:
        return None if value is None else f"{value:.2f}"

    title, unit, _ = METRICS[result.metric]
    say(
        f"{title} on {result.samples:,} samples"
        + ("" if result.float is None else f". Float: {result.float:.2f}{unit}")
    )
    rows = [
        (
            p.scheme,
            p.bits,
            figure(p.quantized),
            figure(p.drop),
            p.drop_interval and "{:.2f} to {:.2f}".format(*p.drop_interval),
        )
        for p in result.points
    ]
    say_table(("scheme", "bits", "quantized", "drop", "95% interval"), rows)
    say_notes(result.notes)


def _show_search(result: "Search") -> None:
    show_simulation(result)
    say(
        f"Chosen on {result.chosen_on:,} other samples, where the drop was {result.chosen_drop:.2f}, with a margin of "
        f"{result.margin:.2f}."
    )
    say(
        f"{result.mean_weight_bits or 0:.2f} bits a weight: {result.weight_bits:,} in all, and "
        f"{result.bit_operations:,} bit operations."
    )
    say(f"The budget of {result.max_drop:g} is " + ("met." if result.met else "NOT met. This is the best attempt."))


def _show_finetuning(result: "Finetuning") -> None:
    show_simulation(result)
    before, after = result.validation_before, result.validation_after
    if result.best_epoch:
        say(
            f"Kept epoch {result.best_epoch}: from {before:.2f} to {after:.2f} on {result.validation_samples:,} "
            "validation samples."
        )


@command(_show_sweep, resumes=True)
def sweep(
    model: Model,
    data: Data,
    bits: Annotated[str, typer.Option(help="Widths, such as 2..8,12,16.", metavar="LIST")] = "2..16",
    scheme: Annotated[
        str | None, typer.Option(help="Such as dynamic,minifloat, or all. Default dynamic.", metavar="LIST")
    ] = None,
    labels: Labels = None,
    limit: Limit = None,
    csv: Annotated[Path | None, typer.Option(help="Also write the table here.", metavar="F.csv")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw it: .png, .svg or .pdf.", metavar="F")] = None,
    backend: Backend = "fast",
    scheduler: Scheduler = None,
    **options: Any,
) -> "Sweep":
    """Show accuracy against width, for each scheme."""
    return bittrue.sweep(
        model,
        data,
        bits=bits,
        scheme=scheme,
        labels=labels,
        limit=limit,
        csv=csv,
        plot=plot,
        backend=backend,
        scheduler=scheduler,
        **options,
    )


@command(_show_search, failed=lambda result: not result.met, resumes=True)
def search(
    model: Model,
    data: Data,
    max_drop: Annotated[float, typer.Option(help="Points of accuracy, or dB of PSNR, to give up.", metavar="POINTS")],
    output: ProgramOutput,
    minimize: Annotated[
        str, typer.Option(help="weights (their bits) or operations (bit operations).", metavar="WHAT")
    ] = "weights",
    strategy: Annotated[str, typer.Option(help="layers, or Ristretto's three groups.", metavar="NAME")] = "layers",
    labels: Labels = None,
    limit: Limit = None,
    report: Report = None,
    backend: Backend = "fast",
    scheduler: Scheduler = None,
    **options: Any,
) -> "Search":
    """Find each layer's fewest bits within an accuracy budget."""
    options |= {
        "minimize": minimize,
        "strategy": strategy,
        "labels": labels,
        "limit": limit,
        "report": report,
        "backend": backend,
        "scheduler": scheduler,
    }
    return bittrue.search(model, data, max_drop=max_drop, output=output, **options)


@command(_show_finetuning, resumes=True)
def finetune(
    model: Model,
    train: Annotated[Path, typer.Option(help="Samples to train on, of the same kinds as --data.", metavar="D")],
    data: Data,
    output: ProgramOutput,
    epochs: Annotated[int, typer.Option(help="Passes over the training samples.", metavar="N")] = 5,
    learning_rate: Annotated[float, typer.Option(help="In steps of the weights' format.", metavar="RATE")] = 0.015,
    weight_rounding: Annotated[
        str, typer.Option(help="While training: nearest or stochastic.", metavar="MODE")
    ] = "nearest",
    labels: Labels = None,
    limit: Limit = None,
    report: Report = None,
    **options: Any,
) -> "Finetuning":
    """Win back accuracy by training the quantised network."""
    options |= {
        "epochs": epochs,
        "learning_rate": learning_rate,
        "weight_rounding": weight_rounding,
        "labels": labels,
        "limit": limit,
    }
    return bittrue.finetune(model, train, data, output=output, report=report, **options)
