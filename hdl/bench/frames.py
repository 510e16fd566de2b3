"""Packs frames into the bytes of an input stream, and unpacks those of an output. Needs only numpy.

    ports = read_ports("design.json")
    data = pack(image, ports["s_axis"])          # real values, as (rows, columns, channels)
    scores = unpack(received, ports["m_axis"])

The first byte is the lowest of the first beat, as a DMA engine sends it.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

Port = dict[str, Any]


def read_ports(path: str | Path) -> dict[str, Port]:
    return {s["id"]: s for s in json.loads(Path(path).read_bytes())["streams"] if s["kind"] != "layer"}


def pack(frame: Any, port: Port) -> bytes:
    """One frame's raw values, rounded to the nearest code with ties to even."""
    frame, mantissa = np.asarray(frame), port["mantissa"]
    if list(frame.shape) != port["shape"] or not np.isfinite(frame).all():
        raise ValueError(f"A frame is {port['shape']} finite numbers, as rows, columns and channels.")
    # In float32 where that holds every code, as in bittrue's simulation.
    single = port["code_bits"] <= 24 and mantissa is None and not port["wrap"]
    steps = np.divide(frame.ravel(), port["scale"], dtype=np.result_type(frame, np.float32 if single else np.float64))
    steps = steps.astype(np.float64) if port["wrap"] else steps.astype(np.float64).clip(port["low"], port["high"])
    if mantissa is None:
        codes = np.rint(steps) % 2.0 ** port["code_bits"] + port["zero"]
    else:
        excess = (np.frexp(steps)[1].astype(np.int64) - mantissa - 1).clip(min=0)
        codes = (excess << mantissa) + np.rint(np.ldexp(abs(steps), -excess))
        codes += ((steps < 0) & (codes > 0)) * 2.0 ** (port["code_bits"] - 1)
    return to_bytes(codes, port)


def to_bytes(codes: Any, port: Port) -> bytes:
    """Each code in its slot."""
    return bytes(codes.astype("<i8").ravel().view(np.uint8).reshape(-1, 8)[:, : port["slot"] // 8].tobytes())


def unpack(data: bytes, port: Port) -> Any:
    """One frame's real values, as (rows, columns, channels). Bytes after its last code are ignored."""
    size = port["slot"] // 8
    slots = np.frombuffer(data, np.uint8, port["size"] * size).reshape(-1, size)
    return to_steps(slots @ 256 ** np.arange(size), port).reshape(port["shape"]) * port["scale"]


def to_steps(codes: Any, port: Port) -> Any:
    """Codes as whole numbers of steps."""
    sign, mantissa = 1 << port["code_bits"] - 1, port["mantissa"]
    if mantissa is None:
        return (codes & 2 * sign - 1) - 2 * (codes & sign) * port["signed"] - port["zero"]
    size = codes & sign - 1
    excess = ((size >> mantissa) - 1).clip(min=0)
    return np.where(codes & sign, -1, 1) * np.ldexp(size - (excess << mantissa), excess)
