"""The commands that make convolutions cheaper, and build the network to try that on."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bittrue
from bittrue.cli.common import QUANTIZING, Labels, Limit, command, say, say_notes, say_table
from bittrue.cli.networks import METRICS

if TYPE_CHECKING:
    from bittrue.approximation import Approximation
    from bittrue.automap import Automap

_EPOCHS, _RATE = "Passes over the training samples.", "As a share of the size of each layer's weights."
Seed = Annotated[int, typer.Option(help="Sets every random choice.", metavar="N")]
Threads = Annotated[int | None, typer.Option(help="Default: all cores.", metavar="N", show_default=False)]
CalibSamples: Any = QUANTIZING["calib_samples"]
Scale: Any = QUANTIZING["scale"]
Mean: Any = QUANTIZING["mean"]
Std: Any = QUANTIZING["std"]
Bgr: Any = QUANTIZING["bgr"]
Resize: Any = QUANTIZING["resize"]
Crop: Any = QUANTIZING["crop"]


def _show_approximation(result: "Approximation") -> None:
    rows = [
        (
            layer.name,
            layer.reason,
            layer.filters,
            None if layer.energy_kept is None else f"{layer.energy_kept:.1%}",
            f"{layer.macs_before:,}",
            f"{layer.macs_after:,}",
            f"{layer.additions:,}" if layer.additions else None,
        )
        for layer in result.layers
    ]
    header = ("layer", "left alone because", "filters", "energy kept", "MACs before", "MACs after", "additions")
    say_table(header, rows, left=2)
    say()
    say(
        f"{result.macs_before:,} MACs a sample became {result.macs_after:,}, and {result.additions:,} additions in "
        "fixed filters."
    )
    if result.metric:
        title, unit, drop_unit = METRICS[result.metric]
        say(f"{title} on {result.samples:,} samples, in float")
        for name, score in ("before", result.before), ("after", result.after):
            if score is not None:
                say(f"  {name:6}  {score:6.2f}{unit}")
        if result.drop is not None:
            interval = "  (95% interval {:.2f} to {:.2f})".format(*result.drop_interval) if result.drop_interval else ""
            say(f"  {'drop':6}  {result.drop:6.2f}{drop_unit}{interval}")
    say(f"Wrote {result.path}.")
    say_notes(result.notes)


def _show_automap(result: "Automap") -> None:
    say(f"{result.parameters:,} parameters, {result.macs:,} MACs a sample, from {result.rows} rows of k-space")
    say(f"PSNR on {result.samples:,} images")
    say(f"  inverse DFT  {result.inverse_dft:6.2f} dB")
    say(f"  AUTOMAP      {result.psnr:6.2f} dB")
    say(f"Wrote {', '.join(filter(None, (result.model, result.train, result.test)))}.")
    say("k-space has a wide range: quantise it with --input s16.")
    say_notes(result.notes)


@command(_show_approximation)
def approximate(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A float ONNX file.", show_default=False)],
    method: Annotated[str, typer.Option(help="basis or chebnet.", metavar="NAME")],
    order: Annotated[int, typer.Option(help="Keep the degrees below this.", metavar="K")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The new model.", metavar="M.onnx")],
    layers: Annotated[
        str | None, typer.Option(help="all, or names with commas. Default: those that get cheaper.", metavar="NAMES")
    ] = None,
    calib: Annotated[Path | None, typer.Option(help="Samples whose activations to fit.", metavar="D")] = None,
    train: Annotated[Path | None, typer.Option(help="Samples to fit and then fine-tune on.", metavar="D")] = None,
    data: Annotated[Path | None, typer.Option(help="Samples to score both models on.", metavar="D")] = None,
    labels: Labels = None,
    limit: Limit = None,
    shape: Annotated[str | None, typer.Option(help="One sample's shape, if it is free.", metavar="C,H,W")] = None,
    epochs: Annotated[int | None, typer.Option(help=f"{_EPOCHS} Default 5.", metavar="N")] = None,
    learning_rate: Annotated[float | None, typer.Option(help=f"{_RATE} Default 0.01.", metavar="RATE")] = None,
    calib_samples: CalibSamples = None,
    scale: Scale = None,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = None,
    resize: Resize = None,
    crop: Crop = None,
    seed: Seed = 0,
    threads: Threads = None,
) -> "Approximation":
    """Rewrite convolutions as fixed Chebyshev filters and a 1x1 mix."""
    return bittrue.approximate(**locals())


@command(_show_automap)
def automap(
    train: Annotated[Path, typer.Option(help="Grey images to train on: arrays, or a folder.", metavar="D")],
    output: Annotated[Path, typer.Option("--output", "-o", help="For the model and its k-space.", metavar="DIR")],
    data: Annotated[Path | None, typer.Option(help="Images to score on.", metavar="D")] = None,
    size: Annotated[int, typer.Option(help="The images' side.", metavar="N")] = 64,
    noise: Annotated[float, typer.Option(help="Deviation in k-space, for images with a peak of 1.", metavar="S")] = 0.1,
    keep: Annotated[float, typer.Option(help="The share of k-space's rows that is sampled.", metavar="SHARE")] = 0.75,
    epochs: Annotated[int, typer.Option(help=_EPOCHS, metavar="N")] = 8,
    learning_rate: Annotated[float, typer.Option(help=_RATE, metavar="RATE")] = 0.04,
    seed: Seed = 0,
    threads: Threads = None,
) -> "Automap":
    """Build k-space from images, train the MRI network AUTOMAP on it, and write it as ONNX."""
    settings: dict[str, Any] = {"epochs": epochs, "learning_rate": learning_rate, "seed": seed, "threads": threads}
    return bittrue.train_automap(train, output, data, size=size, noise=noise, keep=keep, **settings)
