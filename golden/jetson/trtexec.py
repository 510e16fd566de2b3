"""What TensorRT's trtexec prints and exports, from release 7 to 10."""

import json
import re
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np

from bittrue.golden.jetson.runs import STAMP_DIGITS, Answers, Log, Run

CONSOLE = re.compile(r"&&&& \w+ TensorRT\.trtexec|=== (?:Model Options|Performance summary) ===|Timing trace has \d")
EXPORT = re.compile(r'\[\s*\{\s*"(?:count|name|dimensions|\w+Ms)"\s*:')

_NUMBER = r"\d+(?:\.\d*)?(?:e[-+]?\d+)?"
_PREFIX = re.compile(r"^(?:\[\d[^]\n]{0,30}\] ?)?\[[IWEV]\] ?", re.MULTILINE)
_STAMP = re.compile(rf"bittrue_([0-9a-f]{{{STAMP_DIGITS}}})")
_WARM_UP_MS = 200  # trtexec's default; older releases export the warm-up with the rest


def read_console(text: str) -> Log:
    log = Log()
    for part in _split_runs(_PREFIX.sub("", text)):
        if "&&&& FAILED" in part:
            reason = _find(r"^(.*\b(?:Error|ERROR|Assertion|failed)\b.*)", part) or "it gives no reason"
            log.notes.append(f"A run failed: {reason[:300]}")
        elif run := _read_run(part):
            log.runs.append(run)
            log.cut |= "&&&& RUNNING" in part and "&&&& PASSED" not in part
        elif "&&&& PASSED" in part:
            log.notes.append("A run timed nothing, and is left out.")
        else:
            log.cut = True
    return log


def _split_runs(text: str) -> list[str]:
    """At trtexec's banners, or at the nearest thing to one in an excerpt."""
    marks = ("&&&& RUNNING TensorRT.trtexec", "=== Model Options ===", "Timing trace has", "=== Performance summary")
    mark = next((mark for mark in marks if mark in text), marks[0])
    first, *others = text.split(mark)
    return [first] * bool(_read_run(first)) + [mark + part for part in others]


def _find(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text, re.MULTILINE)
    return found[1].strip() if found else None


def _read_run(text: str) -> Run | None:
    throughput = _find(rf"^[Tt]hroughput: ({_NUMBER}) qps", text)
    summary = _find(r"^Latency: (min = .*mean = .* ms, median.*)", text) or ""
    mean = _find(rf"mean = ({_NUMBER}) ms", summary) or _find(
        rf"^Host [Ll]atency\s+min: .*\s+max: .*\s+mean: ({_NUMBER}) ms", text
    )
    layers = _read_profile(text)
    if not (throughput and mean) and not layers:
        return None
    implicit, explicit = int(_find(r"^Batch: (\d+)$", text) or 1), _explicit_batch(text)
    fields = {
        "tensorrt": _find(r"^TensorRT version: (.*)", text),
        "precision": _find(r"^Precision: (.*)", text) if not _find(r"^Load engine: (.+)", text) else None,
        "model": _find(r"^(?:Model|Prototxt|Load engine): (.+)", text) or _find(r"--loadEngine=(\S+)", text),
    }
    known: dict[str, Any] = {
        "device": _find(r"^Selected Device: (.*)", text),
        "batch": implicit * explicit,
        "layers_ms": layers,
        "program": _find(_STAMP.pattern, text),
        "details": {name: value for name, value in fields.items() if value},
    }
    if not (throughput and mean):  # with a profiler attached, new releases report no timing of the whole
        return Run("trtexec profile", latency_ms=sum(layers.values()), **known)
    p90 = _find(rf"percentile\(90%\) = ({_NUMBER}) ms", summary)
    known |= {"latency_ms": float(mean), "p90_ms": float(p90) if p90 else None, "throughput": float(throughput)}
    return Run("trtexec", fps=float(throughput) * explicit, **known)  # its queries count an implicit batch already


def _explicit_batch(text: str) -> int:
    """The first dimension that all bindings share. With an implicit batch, an image has three and this is not one."""
    bindings = re.findall(r"binding for .* with dimensions (\d+(?:x\d+)*)", text)
    shapes = [each.split("x") for each in bindings or re.findall(r"^Input inference shape ?: .*=([\dx]+)$", text, re.M)]
    is_explicit = _find(r"^Batch: (\d+)$", text) is None or any(len(shape) > 3 for shape in shapes)
    shared = len({shape[0] for shape in shapes}) == 1 and all(len(shape) > 1 for shape in shapes)
    return max(int(shapes[0][0]), 1) if is_explicit and shared else 1


def _read_profile(text: str) -> dict[str, float]:
    """--dumpProfile's table, if it is whole. The name moved from the first column to the last in release 8.6."""
    found = re.search(r"^=== Profile \((\d+) iterations ?\) ===\n(.*)\n", text, re.MULTILINE)
    layers: dict[str, float] = {}
    if not found or not int(found[1]):
        return {}
    numbers = 4 if "Median" in found[2] else 3
    for line in text[found.end() :].splitlines():
        if found[2].lstrip().startswith("Layer"):
            name, *figures = line.strip().rsplit(None, numbers) or [""]
        else:
            *figures, name = line.strip().split(None, numbers) or [""]
        if name == "Total":
            return layers
        if len(figures) == numbers and re.fullmatch(_NUMBER, figures[0]):
            layers[name] = layers.get(name, 0) + float(figures[0]) / int(found[1])  # the printed mean has few digits
    return {}


def read_exports(text: str) -> Log:
    """--exportProfile, --exportTimes and --exportOutput, one after another."""
    log = Log()
    for rows in _documents(text, log):
        if "values" in rows[0]:
            outputs = {str(row["name"]): np.array(row["values"], np.float64).reshape(1, -1) for row in rows}
            log.answers[len(log.runs)] = Answers(outputs, None, exact=False)
            log.runs.append(Run("trtexec outputs", program=_find(_STAMP.pattern, " ".join(outputs))))
        elif "latencyMs" in rows[0]:
            log.runs.append(_read_times(rows))
        else:
            layers: dict[str, float] = {}
            for row in rows["count" in rows[0] :]:
                layers[str(row["name"])] = layers.get(row["name"], 0) + float(row["averageMs"])
            if not layers:
                raise ValueError("a profile has no layers")
            log.runs.append(Run("trtexec profile", latency_ms=sum(layers.values()), layers_ms=layers))
    return log


def _documents(text: str, log: Log) -> Iterator[Any]:
    text, end = re.sub(r"(?<=[ ,\[])-?(?:nan|inf)(?=[ ,\]])", "NaN", text).strip(), 0  # as C++ prints them
    while end < len(text):
        try:
            rows, end = json.JSONDecoder().raw_decode(text, text.index("[", end))
        except ValueError:
            log.cut = True
            if not (resumed := EXPORT.search(text, text.find("{", end) + 1 or len(text))):
                return
            end = resumed.start()
        else:
            yield rows


def _read_times(rows: list[dict[str, float]]) -> Run:
    """It does not show the batch, so its calls cannot be counted as frames."""
    timed = [row for row in rows if row["startComputeMs"] >= _WARM_UP_MS] or rows
    # Release 7 exports the marks under one another's names; the earliest start and the latest end are still right.
    start = min(value for key, value in timed[0].items() if key.startswith("start"))
    end = max(value for key, value in timed[-1].items() if key.startswith("end") and key != "endToEndMs")
    latencies = [float(row["latencyMs"]) for row in timed]
    mean, p90, throughput = fmean(latencies), float(np.percentile(latencies, 90)), 1000 * len(timed) / (end - start)
    return Run("trtexec times", None, None, mean, p90, throughput, details={"calls": str(len(timed))})
