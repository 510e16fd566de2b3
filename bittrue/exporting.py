"""A Program for other tools: as quantised ONNX, or as constants and test vectors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from bittrue.data import Data
from bittrue.golden import Golden
from bittrue.graphs.errors import InputError
from bittrue.graphs.export import PRODUCER, inexact_steps, to_onnx
from bittrue.graphs.files import PathLike, check_replaceable, replacing
from bittrue.graphs.folder import write_folder
from bittrue.graphs.plan import check_known
from bittrue.graphs.program import Program
from bittrue.graphs.progress import progress
from bittrue.graphs.vectors import vector_files
from bittrue.loading import Source
from bittrue.quantization import Options, prepare

_DEFAULT_SAMPLES = 4
_MAX_VECTOR_VALUES = 2**27


@dataclass(frozen=True)
class Export:
    path: str
    to: str
    notes: list[str]


def export(
    model: Source,
    to: str,
    path: PathLike,
    calib: Data | None = None,
    *,
    data: Data | None = None,
    limit: int | None = None,
    **options: Unpack[Options],
) -> Export:
    """`to` is qonnx, qdq or vectors. Vectors are for the first `limit` samples of `data` or `calib`, or random ones."""
    check_known(to, ("qonnx", "qdq", "vectors"), "kind of export")
    if to == "vectors":
        job = prepare(
            model, calib, options, calib if data is None else data, limit=_DEFAULT_SAMPLES if limit is None else limit
        )
        program, count = job.program, len(job.covered) or limit or _DEFAULT_SAMPLES
        if not 0 < count * sum(x.size for x in program.tensors.values()) <= max(_MAX_VECTOR_VALUES, count):
            raise InputError(
                f"Vectors for {count} samples are past the limit of {_MAX_VECTOR_VALUES:,} values. Lower --limit."
            )
        with progress("Writing vectors"):
            codes = (
                program.encode(job.data.samples(job.covered))
                if job.data
                else program.random_inputs(count, np.random.default_rng(0))
            )
            write_folder(Path(path), vector_files(program, Golden(program).trace_codes(codes)))
        return Export(str(path), to, [] if job.data else ["The inputs are random. Give --data for real ones."])
    if limit is not None or (data is not None and calib is not None):
        raise InputError("--limit and --data choose the samples of vectors, and ONNX has none. Leave them out.")
    check_replaceable(Path(path), is_our_model)
    program = prepare(model, data if calib is None else calib, options).program
    exported = to_onnx(program, "qonnx" if to == "qonnx" else "qdq")
    with replacing(Path(path)) as scratch:
        scratch.write_bytes(exported.SerializeToString())
    return Export(str(path), to, _notes(program))


def _notes(program: Program) -> list[str]:
    notes = ["It takes raw samples, as float32: the preprocessing is built in."]
    if inexact := inexact_steps(program):
        shown = ", ".join(map(repr, inexact[:5])) + (", ..." if len(inexact) > 5 else "")
        notes.append(
            f"Runtimes compute in float32, which is not proven exact for {shown}: a value there may be a step off."
        )
    return notes


def is_our_model(path: Path) -> bool:
    try:
        return bool(onnx.load(path, format="protobuf", load_external_data=False).producer_name == PRODUCER)
    except (DecodeError, OSError):
        return False
