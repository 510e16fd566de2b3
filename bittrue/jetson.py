"""A Program on a Jetson: the folder that goes there, the logs that come back, and their figures beside a circuit's."""

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np
import onnx

from bittrue.costs import Accelerator, Costs, Figure, accelerator_of, costs_of
from bittrue.data import Data
from bittrue.golden.jetson.logs import read_log
from bittrue.golden.jetson.packing import packed_files, program_hash, raw_samples
from bittrue.golden.jetson.runs import STAMP_DIGITS, Answers, Run
from bittrue.golden.jetson.tensorrt import for_tensorrt, input_name, output_name
from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike
from bittrue.graphs.folder import write_folder
from bittrue.graphs.importer.runtime import open_session
from bittrue.graphs.ops import Array
from bittrue.graphs.program import Program
from bittrue.graphs.progress import progress
from bittrue.loading import Source
from bittrue.quantization import Options, prepare
from bittrue.sim.engine import Simulator

DEFAULT_SAMPLES = 16
TOLERANCE = 0.1
"""How much further from the simulator TensorRT may be than its export is, as a share of the largest output."""

_MAX_VALUES = 2**24  # of the inputs and outputs together, since a record lists them all


@dataclass(frozen=True)
class Packing:
    """`export_error` is that of the export for TensorRT on the first sample, as TOLERANCE counts."""

    directory: str
    program: str
    samples: int
    export_error: float | None
    notes: list[str]


@dataclass(frozen=True)
class Reading:
    runs: list[Run]
    cut: bool
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Side(Costs):
    """One run. It is `tied` if its log shows that it ran this Program. `values` of its outputs were checked.

    For TensorRT, `error` is their greatest distance as TOLERANCE counts, and `mismatches` are those past `allowed`.
    """

    file: str
    kind: str
    device: str | None
    batch: int | None
    tied: bool
    values: int = 0
    mismatches: int = 0
    error: float | None = None
    allowed: float | None = None


@dataclass(frozen=True)
class Comparison:
    program: str
    values: int
    mismatches: int
    runs: list[Side]
    accelerator: Accelerator | None
    notes: list[str]


def pack_jetson(
    model: Source,
    data: Data,
    directory: PathLike,
    calib: Data | None = None,
    *,
    limit: int | None = None,
    **options: Unpack[Options],
) -> Packing:
    """Write a folder that runs the model on a board, on the first `limit` samples."""
    job = prepare(model, calib, options, data)
    assert job.data
    program, notes = job.program, []
    ports = [*(source.port for source in program.inputs), *program.outputs]
    most = max(_MAX_VALUES // sum(program.tensors[port.tensor].size for port in ports), 1)
    indices = job.data.leading(min(DEFAULT_SAMPLES, most) if limit is None else limit)
    if len(indices) > most:
        raise InputError(f"A run record holds at most {most:,} samples of this model. Lower --limit.")
    with progress("Packing"):
        codes, digest = program.encode(job.data.samples(indices)), program_hash(program)
        try:
            export = for_tensorrt(program, digest[:STAMP_DIGITS])
        except InputError as error:
            export = None
            notes.append(
                "TensorRT is left out, since " + " ".join(str(error).split("\n")[:2]).replace("   ", " ") + "."
            )
        first = raw_samples(program, {name: x[:1] for name, x in codes.items()})
        distance = _export_error(program, export, first) if export else None
        write_folder(Path(directory), packed_files(program, codes, export))
    return Packing(str(directory), digest, len(indices), distance, notes)


def _export_error(program: Program, export: onnx.ModelProto, samples: dict[str, Array]) -> float:
    """In onnxruntime, node by node."""
    session = open_session(copy.deepcopy(export), optimize=False)
    outputs = session.run(None, {input_name(n): x.astype(np.float32) for n, x in enumerate(samples.values())})
    return float(_distances(program, samples, outputs).max())


def read_jetson(path: PathLike) -> Reading:
    """The runs in a run record, a trtexec log or export, a tegrastats log or an MLPerf summary."""
    log = read_log(Path(path))
    return Reading(log.runs, log.cut, log.notes)


def compare_jetson(
    model: Source,
    runs: PathLike | Sequence[PathLike],
    calib: Data | None = None,
    *,
    data: Data | None = None,
    design: PathLike | None = None,
    design_power: float | None = None,
    clock_mhz: float | None = None,
    cosim: bool = False,
    tolerance: float = TOLERANCE,
    **options: Unpack[Options],
) -> Comparison:
    """Check the outputs in logs against the simulator, and set their costs beside those of the circuit in `design`.

    An ONNX model takes the `data`, `calib` and options that packed it. `cosim` simulates the cycles of the circuit.
    """
    for option, value in {"--design-power": design_power, "--clock": clock_mhz, "--cosim": cosim or None}.items():
        if value is not None and design is None:
            raise InputError(f"{option} is about the circuit. Name its folder with --design.")
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{option} is {value}. Give a positive number.")
    if not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance is {tolerance}. Give a share of the largest output, such as 0.1.")
    logs = {Path(path): read_log(Path(path)) for path in ([runs] if isinstance(runs, str | os.PathLike) else runs)}
    program = prepare(model, calib, options, data).program
    digest, notes = program_hash(program), [f"{path}: {note}" for path, log in logs.items() for note in log.notes]
    listed = [(path, run, log.answers.get(n)) for path, log in logs.items() for n, run in enumerate(log.runs)]
    for path, run, _ in listed:
        if run.program not in (None, digest, digest[:STAMP_DIGITS]):
            raise InputError(
                f"{path} is a run of another Program ({str(run.program)[:STAMP_DIGITS]}, and this is "
                f"{digest[:STAMP_DIGITS]}). Give the program.bt of the folder that ran, or pack this model."
            )
    accelerator = None if design is None else accelerator_of(Path(design), program, clock_mhz, design_power, cosim)
    notes += accelerator.notes if accelerator else []

    powers = [run.power_w for _, run, _ in listed if run.kind == "tegrastats" and run.power_w]
    lent = Figure(powers[0], "estimated") if len(powers) == 1 else None
    if any(run.fps and not run.power_w for _, run, _ in listed) and powers:
        notes.append(
            "A run without power of its own takes the mean of the whole tegrastats log, which may cover other work."
            if lent
            else "There are several tegrastats logs, so none is matched to a run. Give one at a time for energy."
        )
    sides = []
    for path, run, answers in listed:
        costs = vars(costs_of(run, program, accelerator, lent))
        side = Side(**costs, file=str(path), kind=run.kind, device=run.device, batch=run.batch, tied=bool(run.program))
        if answers and not side.tied:
            notes.append(f"{path}: its outputs are not those of a packed export, so they cannot be checked.")
        elif answers:
            side = _checked(side, program, answers, tolerance, digest[:STAMP_DIGITS])
        sides.append(side)
    values, mismatches = sum(side.values for side in sides), sum(side.mismatches for side in sides)
    return Comparison(digest, values, mismatches, sides, accelerator, notes)


def _checked(side: Side, program: Program, answers: Answers, tolerance: float, stamp: str) -> Side:
    try:
        samples = _samples(program, answers, Path(side.file).parent)
        if not answers.exact:
            outputs = [answers.outputs[output_name(n, stamp)] for n in range(len(program.outputs))]
            distances = _distances(program, samples, outputs)
            allowed = tolerance + _export_error(program, for_tensorrt(program, stamp), samples)
            far = int(np.count_nonzero(~(distances <= allowed)))
            worst = float(distances.max()) if np.isfinite(distances).all() else None
            return replace(side, values=distances.size, mismatches=far, error=worst, allowed=allowed)
        right = Simulator(program).values(samples, [port.tensor for port in program.outputs])
        wrong = [answers.outputs[name].reshape(codes.shape) != codes for name, codes in right.items()]
    except (ValueError, KeyError) as error:
        raise InputError(
            f"The inputs and outputs in {side.file} do not fit the Program ({error}). Copy it from the board again."
        ) from error
    except OSError as error:
        raise InputError(
            f"{side.file} needs the sample that it answers, {error.filename}. Put it in the packed folder."
        ) from error
    return replace(side, values=sum(x.size for x in wrong), mismatches=sum(int(x.sum()) for x in wrong))


def _samples(program: Program, answers: Answers, folder: Path) -> dict[str, Array]:
    if answers.inputs is None:
        ports = enumerate(source.port for source in program.inputs)
        return {p.name: np.fromfile(folder / f"{input_name(n)}.bin", "<f4").reshape(1, *p.shape) for n, p in ports}
    tensors = (source.tensor for source in program.inputs)
    codes = {x.name: answers.inputs[x.name].reshape(-1, *x.shape) for x in tensors}
    return raw_samples(program, codes)


def _distances(program: Program, samples: dict[str, Array], outputs: Sequence[Array]) -> Array:
    """Of each value from the simulator's, as a share of the largest of that output, or of one step if all are 0."""
    right, shares = Simulator(program).run(samples), []
    for port, given in zip(program.outputs, outputs, strict=True):
        exact = right[port.name].astype(np.float64)
        size = np.abs(exact).max() or program.tensors[port.tensor].scale
        shares.append(np.abs(given.reshape(exact.shape) - exact).ravel() / size)
    return np.concatenate(shares)
