"""Charts, drawn by matplotlib without a screen."""

import base64
import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure

from bittrue.graphs.errors import InputError
from bittrue.graphs.files import replacing
from bittrue.graphs.ops import Array
from bittrue.graphs.program import Tensor
from bittrue.sim.calibration import Spread

if TYPE_CHECKING:
    from bittrue.exploration import Sweep

METRICS = {"top1": "top-1 accuracy, %", "psnr": "PSNR, dB", "sqnr_db": "signal-to-noise, dB"}

_MARK = "drawn by bittrue"
_KINDS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}
_BLUE, _RED, _GREY = "#2563a8", "#c2410c", "#6b7280"


def _axes(width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def accuracy(sweep: "Sweep", mark: tuple[float, float] | None = None) -> Figure:
    """Against width, with each point's interval. `mark` is one more network's mean width and score."""
    figure, axes = _axes(7, 3.4)
    for scheme, group in itertools.groupby(sweep.points, lambda point: point.scheme):
        points = list(group)
        bits, scores = [point.bits for point in points], np.array([point.quantized for point in points], float)
        margins = np.array([np.ptp(point.drop_interval or 0) / 2 for point in points])
        [line] = axes.plot(bits, scores, marker="o", markersize=4, label=scheme)
        axes.fill_between(bits, scores - margins, scores + margins, color=line.get_color(), alpha=0.15, linewidth=0)
    if sweep.float is not None:
        axes.axhline(sweep.float, color=_GREY, linestyle="--", linewidth=1, label="float")
    if mark:
        axes.plot(*mark, "*", color=_RED, markersize=12, label="this network")
    axes.set(xlabel="bits", ylabel=METRICS[sweep.metric], xticks=sorted({point.bits for point in sweep.points}))
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, loc="lower right")
    return figure


def histogram(spread: Spread, x: Tensor) -> Figure:
    """A tensor's float values. Red is what the format cannot reach."""
    figure, axes = _axes(2.9, 1.35)
    values, counts = spread.histogram()
    low, high = (min(max(end * x.scale, -4 * spread.peak), 4 * spread.peak) for end in (x.format.low, x.format.high))
    left, right = min(low, spread.low), max(high, spread.high, 1e-30)
    # Each value stands for a bin of its own, 6% wide, so share its count out or the chart would be a comb.
    blurred = np.outer(values, np.linspace(0.97, 1.03, 9)).clip(spread.low, spread.high)
    totals, edges = np.histogram(blurred, 64, (left, right), weights=np.outer(counts, np.full(9, 1 / 9)))
    centres = (edges[1:] + edges[:-1]) / 2
    axes.bar(centres, totals, np.diff(edges), color=np.where((centres < low) | (centres > high), _RED, _BLUE), log=True)
    axes.axvspan(low, high, color=_BLUE, alpha=0.1, linewidth=0)
    axes.set_yticks([], minor=True)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.tick_params(labelsize=7)
    return figure


def images(rows: Sequence[tuple[str, Array]]) -> Figure:
    """Named rows of (samples, height, width, 1 or 3 channels). Each column has one scale of brightness."""
    count = len(rows[0][1])
    figure = Figure((2.2 * len(rows), 2.2 * count), layout="constrained")
    for line, sample in zip(figure.subplots(count, len(rows), squeeze=False), range(count), strict=True):
        for axes, (name, batch) in zip(line, rows, strict=True):
            low, high = np.percentile(batch, [0.1, 99.9])
            axes.imshow(
                ((batch[sample] - low) / (high - low or 1)).clip(0, 1).squeeze(-1 if batch.shape[3] == 1 else ()),
                "gray",
                vmin=0,
                vmax=1,
            )
            axes.set(xticks=[], yticks=[], title=name if sample == 0 else "")
    return figure


def as_data_url(figure: Figure) -> str:
    figure.savefig(content := io.BytesIO(), format="png", dpi=144)
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()


def check_kind(path: Path) -> None:
    if path.suffix.lower() not in _KINDS:
        raise InputError(f"A plot's file name ends in {', '.join(_KINDS)}, and {path} does not. Choose another.")


def save(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=144, metadata={_KINDS[path.suffix.lower()]: _MARK})


def is_ours(path: Path) -> bool:
    return _MARK.encode() in path.read_bytes()
