"""The files of a folder for a Jetson."""

import hashlib
import io
import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

import numpy as np
import onnx

from bittrue.golden import board
from bittrue.golden.jetson.runs import STAMP_DIGITS
from bittrue.golden.jetson.tensorrt import input_name
from bittrue.golden.model import list_calls
from bittrue.graphs.ops import Array
from bittrue.graphs.program import Program
from bittrue.graphs.program_file import to_bytes

SOURCES = ("block_kernels", "board", "gpu", "kernels", "limbs", "runner", "tuned_kernels", "wide_kernels")

_SCRIPT = """\
#!/usr/bin/env python3
from pathlib import Path

from golden.board import main

main(Path(__file__).resolve().parent)
"""


def program_hash(program: Program) -> str:
    """The SHA-256 of its `.bt` file."""
    return hashlib.sha256(to_bytes(program)).hexdigest()


def raw_samples(program: Program, codes: Mapping[str, Array]) -> dict[str, Array]:
    """Samples that the Program encodes as these codes."""
    return {i.port.name: i.port.restore(codes[i.tensor.name] * i.tensor.scale) for i in program.inputs}


def packed_files(program: Program, codes: Mapping[str, Array], export: onnx.ModelProto | None) -> dict[str, bytes]:
    """By path within the folder. TensorRT's `export` is given the first sample."""
    arrays: dict[str, Any] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            fits_bytes = value.min() >= -128 and value.max() < 128  # all are whole numbers
            arrays[key := str(len(arrays))] = value.astype(np.int8) if fits_bytes else value
            return {"array": key, "type": value.dtype.name}
        if isinstance(value, tuple | list):
            return list(map(plain, value))
        return value.item() if isinstance(value, np.generic) else value

    digest, files, trtexec = program_hash(program), {}, []
    if export:
        files[model := f"bittrue_{digest[:STAMP_DIGITS]}.onnx"] = export.SerializeToString()
        first = raw_samples(program, {name: x[:1] for name, x in codes.items()}).values()
        files |= {f"{input_name(n)}.bin": x.astype("<f4").tobytes() for n, x in enumerate(first)}
        loads = ",".join(f"{input_name(n)}:{input_name(n)}.bin" for n in range(len(first)))
        trtexec = [f"--onnx={model}", "--int8", "--fp16", f"--loadInputs={loads}", "--dumpProfile"]
        trtexec.append("--separateProfileRun")
    network = {
        "program": digest,
        "inputs": {name: plain(x) for name, x in codes.items()},
        "outputs": [port.tensor for port in program.outputs],
        "calls": {"plain": plain(list_calls(program)), "tuned": plain(list_calls(program, tuned=True))},
        "trtexec": trtexec,
    }
    np.savez_compressed(archive := io.BytesIO(), **arrays)
    golden = resources.files("bittrue.golden")
    command = " ".join(["trtexec", *trtexec, "--exportOutput=outputs.json > trtexec.log"])
    readme = (golden / "jetson" / "README.md").read_text("utf-8")
    return files | {
        "README.md": (readme.replace("COMMAND", command) if export else readme.partition("\n## TensorRT")[0]).encode(),
        "program.bt": to_bytes(program),
        "run.py": _SCRIPT.encode(),
        board.NETWORK: json.dumps(network).encode(),
        board.ARRAYS: archive.getvalue(),
        "golden/__init__.py": b"",
        **{f"golden/{name}.py": (golden / f"{name}.py").read_bytes() for name in SOURCES},
    }
