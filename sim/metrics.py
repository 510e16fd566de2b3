"""Metrics that take the quantised network and the float one on the same samples, batch after batch."""

import math
from dataclasses import dataclass, field

import numpy as np

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Array

MAX_DB = 200.0
"""What an exact match reports, since JSON has no infinity."""

Number = float | None
Interval = tuple[float, float] | None

_Z = 1.959964  # 95% of a normal distribution
_PSNR_PEAKS = (1.0, 255.0)


def decibels(signal: float, noise: float) -> float:
    if not (signal and noise):
        return -MAX_DB if noise else MAX_DB
    return min(max(10 * math.log10(signal / noise), -MAX_DB), MAX_DB)


@dataclass(frozen=True)
class Score:
    """Accuracies are in percent, the others in dB. `drop_interval` is a paired 95% interval."""

    metric: str | None
    float: Number = None
    quantized: Number = None
    drop: Number = None
    drop_interval: Interval = None
    top5: dict[str, Number] | None = None
    notes: list[str] = field(default_factory=list)


class Noise:
    """Signal-to-noise against the float network."""

    def __init__(self) -> None:
        self.signal = self.noise = 0.0

    def add(self, quantized: Array, meant: Array) -> None:
        self.signal += float(np.square(meant, dtype=np.float64).sum())
        self.noise += float(np.square(quantized - meant, dtype=np.float64).sum())

    @property
    def db(self) -> float:
        return decibels(self.signal, self.noise)


class Accuracy:
    """Top-1 and top-5. A single output is the second class from `threshold` up."""

    def __init__(self, threshold: float) -> None:
        self.threshold, self.classes = threshold, 0
        self.ranks: dict[bool, list[Array]] = {False: [], True: []}

    def add(self, labels: Array, quantized: Array, meant: Array | None) -> None:
        rows = np.arange(len(labels))
        for is_float, outputs in ((False, quantized), (True, meant)):
            if outputs is not None:
                scores = outputs.reshape(len(outputs), -1)
                scores = np.hstack([np.full_like(scores, self.threshold), scores]) if scores.shape[1] == 1 else scores
                self.classes = scores.shape[1]
                truth = self.indices(labels)
                own = scores[rows, truth, None]
                # A tie goes to the lower class, as with argmax.
                ahead = (scores > own) | ((scores == own) & (np.arange(self.classes) < truth[:, None]))
                self.ranks[is_float].append(ahead.sum(axis=1).clip(max=255).astype(np.uint8))

    def indices(self, labels: Array) -> Array:
        labels = labels.reshape(len(labels), -1)
        if labels.shape[1] > 1:
            if labels.shape[1] != self.classes or not _is_one_hot(labels):
                raise InputError(
                    f"The labels are not all one-hot over the model's {self.classes} classes. Correct them."
                )
            return np.asarray(labels.argmax(axis=1))
        if (wrong := (labels != np.rint(labels)) | (labels < 0) | (labels >= self.classes)).any():
            raise InputError(
                f"A label is {labels[wrong][0]}, but the model has the classes 0 to {self.classes - 1}. "
                "Give labels that count from 0, in the model's own order."
            )
        return labels[:, 0].astype(np.int64)

    def score(self) -> Score:
        ours, theirs = (
            np.concatenate(self.ranks[is_float]) if self.ranks[is_float] else None for is_float in (False, True)
        )
        assert ours is not None

        def within(ranks: Array | None, places: int) -> float | None:
            return None if ranks is None else 100 * int(np.count_nonzero(ranks < places)) / ranks.size

        top5 = {"float": within(theirs, 5), "quantized": within(ours, 5)} if self.classes > 5 else None
        if theirs is None:
            return Score("top1", quantized=within(ours, 1), top5=top5)
        lost, gained = (int(np.count_nonzero((a == 0) & (b > 0))) for a, b in ((theirs, ours), (ours, theirs)))
        # Agresti and Min's half a sample in each cell keeps the interval honest when few answers differ.
        drop, count = 100 * (lost - gained) / ours.size, ours.size + 2
        margin = 100 * _Z * math.sqrt(lost + gained + 1 - (lost - gained) ** 2 / count) / count
        chance, notes = 1 / self.classes, []
        if np.mean(theirs == 0) < chance + min(1.5 * chance + 3 * math.sqrt(chance / ours.size), (1 - chance) / 5):
            notes.append(
                f"The float score is near chance ({100 * chance:.3g}%). The likely cause is preprocessing: check "
                "--scale, --mean, --std and --bgr, and then the order of the labels."
            )
        return Score("top1", within(theirs, 1), within(ours, 1), drop, (drop - margin, drop + margin), top5, notes)


class Fidelity:
    """Mean PSNR per sample against target images. `unscale` takes outputs back to the range of raw samples."""

    def __init__(self, unscale: tuple[Array, Array] | None) -> None:
        self.unscale, self.peak = unscale, 0.0
        self.errors: dict[bool, list[Array]] = {False: [], True: []}

    def add(self, targets: Array, quantized: Array, meant: Array | None) -> None:
        if not self.errors[False] and self.unscale:
            # Targets may be raw like the samples, or in the output's own range. The wrong reading is far off.
            first = quantized if meant is None else meant
            if self._errors(first, targets, None).sum() <= self._errors(first, targets, self.unscale).sum():
                self.unscale = None
        self.peak = max(
            self.peak, 255 if targets.dtype == np.uint8 and targets.max() > 1 else float(np.abs(targets).max())
        )
        for is_float, outputs in ((False, quantized), (True, meant)):
            if outputs is not None:
                self.errors[is_float].append(self._errors(outputs, targets, self.unscale))

    @staticmethod
    def _errors(outputs: Array, targets: Array, unscale: tuple[Array, Array] | None) -> Array:
        values = (outputs - unscale[1]) / unscale[0] if unscale else outputs.astype(np.float64)
        return np.asarray(np.square(values - targets).reshape(len(values), -1).mean(axis=1))

    def score(self) -> Score:
        peak = next((usual for usual in _PSNR_PEAKS if usual / 8 < self.peak <= usual), self.peak or 1.0)
        psnr = {
            is_float: 10 * np.log10(peak**2 / np.concatenate(errors).clip(min=peak**2 * 10 ** (-MAX_DB / 10)))
            for is_float, errors in self.errors.items()
            if errors
        }
        notes = [
            f"PSNR is for a peak of {peak:g}"
            + (", with the preprocessing undone on the outputs." if self.unscale else ".")
        ]
        if True not in psnr:
            return Score("psnr", quantized=float(psnr[False].mean()), notes=notes)
        drops = psnr[True] - psnr[False]
        drop = float(drops.mean())
        margin = _Z * float(drops.std(ddof=1)) / math.sqrt(drops.size) if drops.size > 1 else None
        interval = None if margin is None else (drop - margin, drop + margin)
        return Score("psnr", float(psnr[True].mean()), float(psnr[False].mean()), drop, interval, notes=notes)


def are_labels(truth: Array, output_shape: tuple[int, ...]) -> bool:
    """Whether `truth` names classes, rather than giving the outputs that are wanted."""
    rows, classes = truth.reshape(len(truth), -1), math.prod(output_shape)
    if rows.shape[1] == 1:
        return classes > 1 or bool(np.isin(rows, (0, 1)).all())
    return max(truth.shape[1:]) == rows.shape[1] and (
        _is_one_hot(rows) or (rows.shape[1] != classes and rows.max() <= 1)
    )


def _is_one_hot(rows: Array) -> bool:
    return bool(np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all())
