"""The `.bt` file: safetensors for the arrays, with the structure as JSON in its metadata. Nothing in it is code."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from bittrue.graphs.chebyshev import Iteration, Series
from bittrue.graphs.datapath import Datapath, Register
from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike, check_replaceable, replacing
from bittrue.graphs.formats import Fixed, Minifloat, Scaled, Signs
from bittrue.graphs.ops import Array, Conv, Lookup, Move, Pool, Product, Shrink, Sum, Transform, Window, require
from bittrue.graphs.ports import Port, Softmax
from bittrue.graphs.program import Input, Program, Requantizer, Step, Tensor
from bittrue.graphs.rounding import Rounding

VERSION = 2
"""Version 1 lacks transforms, soft thresholds, fixed filters and series. The fields' defaults stand in for them."""

_KEY = "bittrue"  # one key only: safetensors writes several in no fixed order
_OPS = (Conv, Iteration, Lookup, Move, Pool, Product, Series, Shrink, Sum, Transform, Window)
_NUMBERS = (Datapath, Fixed, Minifloat, Register, Requantizer, Scaled, Signs)
_RECORDS = {kind.__name__: kind for kind in (*_OPS, *_NUMBERS, Input, Port, Program, Softmax, Step, Tensor)}


def to_bytes(program: Program) -> bytes:
    """The file's content, which depends on the Program alone."""
    arrays: dict[str, Array] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[key := str(len(arrays))] = np.ascontiguousarray(value)
            return {"array": key}
        if isinstance(value, Rounding):
            return {"rounding": value}
        if dataclasses.is_dataclass(value):
            fields = {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
            return {"record": type(value).__name__, **fields}
        if isinstance(value, tuple):
            return [encode(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    structure = encode(program)
    header = {"version": VERSION, "sha256": _digest(structure, arrays), "program": structure}
    return safetensors.numpy.save(arrays, metadata={_KEY: json.dumps(header)})


def save(program: Program, path: PathLike) -> None:
    check_replaceable(Path(path), is_program_file)
    with replacing(Path(path)) as scratch:
        scratch.write_bytes(to_bytes(program))


def load(path: PathLike) -> Program:
    def decode(value: Any) -> Any:
        match value:
            case {"array": key}:
                return arrays[key]
            case {"record": kind, **fields}:
                return _RECORDS[kind](**{str(name): decode(item) for name, item in fields.items()})
            case {"rounding": mode}:
                return Rounding(mode)
            case list():
                return tuple(map(decode, value))
        return value

    if not Path(path).is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    try:
        header = _header(Path(path))
        if header["version"] > VERSION:
            raise InputError(
                f"{path} has format version {header['version']}, and this bittrue reads up to {VERSION}. Upgrade it."
            )
        arrays = safetensors.numpy.load_file(path)
        require(_digest(header["program"], arrays) == header["sha256"], "its checksum is wrong")
        program: Program = decode(header["program"])
        require(isinstance(program, Program), "it holds something else")
    except InputError:
        raise
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged or is not a bittrue Program ({error}). Write it again with `bittrue quantize`."
        ) from error
    return program


def is_program_file(path: Path) -> bool:
    try:
        return bool(_header(path))
    except (safetensors.SafetensorError, OSError, ValueError):
        return False


def _header(path: Path) -> Any:
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
    require(_KEY in metadata, "it has no Program in its metadata")
    return json.loads(metadata[_KEY])


def _digest(structure: Any, arrays: dict[str, Array]) -> str:
    digest = hashlib.sha256(json.dumps(structure).encode())
    for key, array in sorted(arrays.items()):
        digest.update(f"{key}{array.dtype.str}{array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()
