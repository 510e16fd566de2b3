"""Everything that goes into a design's folder: the RTL, its test, its Program and its README."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from bittrue.graphs.ops import Array
from bittrue.graphs.program import Program, Tensor
from bittrue.graphs.program_file import to_bytes
from bittrue.hdl.arithmetic import code_shape
from bittrue.hdl.memories import Image
from bittrue.hdl.network import axis_ports
from bittrue.hdl.planner import Design
from bittrue.hdl.verilog import emit, render, top_module

Trace = Mapping[str, Array]
"""The golden codes of every tensor by name, each (frames, height, width, channels)."""


@dataclass(frozen=True)
class LayerCost:
    """`cycles` is what the layer would take for a frame if it never waited."""

    name: str
    module: str
    multipliers: int
    cycles: int
    memory_bits: int


def layer_costs(design: Design, name: str) -> tuple[LayerCost, ...]:
    return tuple(
        LayerCost(s.step.name, f"{name}_{s.name}", folding.multipliers, folding.cycles, design.stage_memory_bits(s))
        for s, folding in zip(design.stages, design.foldings, strict=True)
    )


def design_files(design: Design, name: str, trace: Trace) -> dict[str, bytes]:
    """By path within the folder. The first frame of `trace` is the known answer."""
    inputs, outputs = axis_ports(design.program)
    streams = _streams(design)
    description = {
        "cycles_per_frame": design.period,
        "latency_cycles": design.latency,
        "multipliers": design.multipliers,
        "quiet_cycles": 32 + max((stage.spacing + stage.latency for stage in design.stages), default=0),
        "streams": streams,
    }
    known = {port.prefix: trace[port.tensor.name][0].ravel() for port in inputs + outputs}
    shared = {"top": top_module(name), "inputs": inputs, "outputs": outputs}
    bench = resources.files("bittrue.hdl.bench")
    return {
        **{f"rtl/{file}": content for file, content in emit(design, name).items()},
        **{f"test/{file}": (bench / file).read_bytes() for file in ("run.py", "checks.py")},
        **{f"test/{p.prefix}.hex": Image(known[p.prefix][:, None], (p.width,)).to_hex() for p in inputs + outputs},
        "test/harness.v": render("harness.v", streams=streams, **shared),
        "test/design.json": json.dumps(description, indent=1).encode() + b"\n",
        "test/vectors.npz": pack_vectors(design.program, trace),
        "program.bt": to_bytes(design.program),
        "README.md": render(
            "README.md", name=name, design=design, layers=layer_costs(design, name), known=known, quote=_quote, **shared
        ),
    }


def pack_vectors(program: Program, trace: Trace) -> bytes:
    """The file in which the test finds its frames, and the codes to expect of each stream."""
    file = io.BytesIO()
    arrays: dict[str, Any] = {
        key: trace[name].astype(np.int16 if program.tensors[name].format.bits < 16 else np.int64)
        for name, key in vector_keys(program).items()
    }
    np.savez_compressed(file, **arrays)
    return file.getvalue()


def vector_keys(program: Program) -> dict[str, str]:
    return {name: f"tensor{k}" for k, name in enumerate(program.tensors)}


def _streams(design: Design) -> list[dict[str, Any]]:
    keys = vector_keys(design.program)

    def stream(kind: str, id: str, name: str, x: Tensor, bits: int, signed: bool) -> dict[str, Any]:
        codes = {"shape": x.shape, "size": x.size, "bits": bits, "signed": signed}
        return {"kind": kind, "id": id, "name": name, "vectors": keys[x.name], **codes}

    inputs, outputs = axis_ports(design.program)
    layers = [(s.name, s.step.output, code_shape(s.step.output)) for s in design.stages]
    return [
        *(stream("input", p.prefix, p.name, p.tensor, p.tensor.format.bits, p.tensor.format.signed) for p in inputs),
        *(stream("layer", id, x.name, x, shape.width, shape.signed) for id, x, shape in layers),
        *(stream("output", p.prefix, p.name, p.tensor, p.width, p.tensor.format.signed) for p in outputs),
    ]


def _quote(text: str) -> str:
    """Anyone's text as Markdown code that stays within its table cell."""
    return "`" + json.dumps(text, ensure_ascii=not text.isprintable()).replace("`", r"\u0060").replace("|", r"\|") + "`"
