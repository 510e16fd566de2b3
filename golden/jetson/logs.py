"""Telling a log's kind by its content, and the record that a packed folder writes."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from bittrue.golden.board import RECORD_KEY, RECORD_VERSION
from bittrue.golden.jetson import mlperf, tegrastats, trtexec
from bittrue.golden.jetson.runs import Answers, Log, Run
from bittrue.graphs.errors import InputError

MAX_BYTES = 2**29

_NOISE = re.compile(r"\x1b\[[\d;]*m|\x00")  # a terminal's colours, and what a power cut leaves in a file


def read_log(path: Path) -> Log:
    """It has at least one run."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is past the limit of {MAX_BYTES >> 20} MiB. Give the part that has the run.")
        text = _NOISE.sub("", path.read_text("utf-8-sig", "replace")).replace("\xa0", " ")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of one log.") from error
    try:
        log = _read_text(text, path)
        for run in log.runs:
            figures = [run.latency_ms, run.throughput, run.batch]
            if not all(0 < figure < math.inf for figure in figures if figure is not None):
                raise ValueError("a time, a rate or a batch is not a positive number")
            if not all(0 <= figure < math.inf for figure in run.layers_ms.values()):
                raise ValueError("a layer's time is negative or not a number")
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged or cut ({cause}). Copy it from the board again.") from error
    if not log.runs:
        why = "It was cut before the figures of its first." if log.cut else " ".join(log.notes)
        raise InputError(f"{path} has no complete run. {why} Give the whole log of a run that finished.")
    if log.cut:
        log.notes.append("It was cut. Only what is complete was read.")
    return log


def _read_text(text: str, path: Path) -> Log:
    start = text.lstrip()
    if start.startswith("{") and f'"{RECORD_KEY}"' in text:
        return _read_record(json.loads(text), path)
    if trtexec.EXPORT.match(start):
        return trtexec.read_exports(text)
    if trtexec.CONSOLE.search(text):
        return trtexec.read_console(text)
    if mlperf.TITLE in text:
        return mlperf.read(text)
    if tegrastats.SAMPLE.search(text):
        return tegrastats.read(text)
    raise InputError(
        f"{path} is not a log that bittrue knows. Give a run record, a trtexec log or JSON export, a tegrastats log "
        "or an MLPerf summary, as UTF-8 text."
    )


def _read_record(record: dict[str, Any], path: Path) -> Log:
    if record[RECORD_KEY] > RECORD_VERSION:
        raise InputError(f"{path} is a record of a later bittrue. Upgrade this one.")
    inputs, outputs = (
        {name: np.array(rows, np.float64, ndmin=2) for name, rows in record[key].items()}
        for key in ("inputs", "outputs")
    )
    latencies, batch, mode = record["latencies_ms"], int(record["batch"]), record["mode"]
    described = {"mode": mode, "kernels": record["kernels"], "on": record["device"], "power mode": record["power_mode"]}
    run = Run(
        {"cpu": "golden on CPU", "cuda": "golden on CUDA", "simulator": "golden on simulated CUDA"}[mode],
        device=str(record["board"]),
        batch=batch,
        latency_ms=fmean(latencies),
        p90_ms=float(np.percentile(latencies, 90)),
        throughput=1000 * batch / fmean(latencies),
        fps=1000 * batch / fmean(latencies),
        layers_ms={name: float(ms) for name, ms in record["layers_ms"].items()},
        program=str(record["program"]),
        details={name: str(value) for name, value in (described | record["versions"]).items() if value},
    )
    log = Log(answers={0: Answers(outputs, inputs, exact=True)})
    _add_with_power(log, run, record["tegrastats"])
    if engine := record.get("tensorrt"):
        console = trtexec.read_console(engine["log"])
        log.notes += [f"TensorRT: {note}" for note in console.notes or ["It did not finish."] * (not console.runs)]
        for timed in console.runs[:1]:
            for answers in trtexec.read_exports(engine["outputs"]).answers.values():
                log.answers[1] = replace(answers, inputs={name: rows[:1] for name, rows in inputs.items()})
            _add_with_power(log, replace(timed, device=run.device, program=run.program), engine["tegrastats"])
    return log


def _add_with_power(log: Log, run: Run, samples: str) -> None:
    if tegrastats.SAMPLE.search(samples):
        power = tegrastats.read(samples)
        run = replace(run, power_w=power.runs[0].power_w, rails_w=power.runs[0].rails_w)
        log.notes += [note for note in power.notes if note not in log.notes]
    log.runs.append(run)
