"""Everything that goes into a design's folder: the RTL, its test, its Program and its README."""

import io
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib import resources
from typing import Any

import numpy as np

from bittrue.graphs.formats import Minifloat, Scaled
from bittrue.graphs.ops import Array
from bittrue.graphs.program import Program, Tensor
from bittrue.graphs.program_file import to_bytes
from bittrue.hdl.arithmetic import code_shape
from bittrue.hdl.devices import DEFAULT_CLOCK_MHZ
from bittrue.hdl.external import axi_members
from bittrue.hdl.memories import Image
from bittrue.hdl.planner import Design
from bittrue.hdl.ports import AxisPort, axis_ports
from bittrue.hdl.verilog import render, top_module

Trace = Mapping[str, Array]
"""The golden values of tensors by name, each (frames, height, width, channels)."""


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


def design_files(
    design: Design, name: str, verilog: Mapping[str, bytes], program: Program, trace: Trace, clock_mhz: float | None
) -> dict[str, bytes]:
    """By path within the folder, for a design that holds the constants of `program`.

    The first frame of `trace` is the known answer.
    """
    inputs, outputs = axis_ports(program, design.options.stream_bits, design.options.unroll)
    streams, images = _streams(design, inputs, outputs), _image_files(design, name, program)
    load_bytes = len(images.get(f"{name}_load.bin", b""))
    description = {
        "name": name,
        "request": design.request,
        "options": asdict(design.options),
        "clock_mhz": clock_mhz,
        "cycles_per_frame": design.period,
        "latency_cycles": design.latency,
        "multipliers": design.multipliers,
        "load_bytes": load_bytes,
        "quiet_cycles": 32 + max((stage.spacing + stage.latency for stage in design.stages), default=0),
        "streams": streams,
    }
    known = {port.prefix: _port_codes(port, trace)[0].ravel() for port in inputs + outputs}
    shared = {"name": name, "top": top_module(name), "inputs": inputs, "outputs": outputs, "design": design}
    shared |= {"load_bytes": load_bytes, "axi": axi_members(design.feeds) if design.feeds else {}}
    bench, clock = resources.files("bittrue.hdl.bench"), clock_mhz or DEFAULT_CLOCK_MHZ
    sdc = f"create_clock -name clk -period {1000 / clock:.3f} [get_ports clk]\n".encode()
    return {
        **{f"rtl/{file}": content for file, content in {**verilog, **images}.items()},
        **{f"test/{file}": (bench / file).read_bytes() for file in ("run.py", "checks.py", "frames.py")},
        **{f"test/{port.prefix}.hex": _beats(port, known[port.prefix]).to_hex() for port in inputs + outputs},
        "test/harness.v": render("harness.v", streams=streams, **shared),
        "test/design.json": json.dumps(description, indent=1).encode() + b"\n",
        "test/vectors.npz": pack_vectors(program, trace),
        f"constraints/{name}.sdc": sdc,
        f"constraints/{name}.xdc": sdc,
        f"constraints/{name}.lpf": f'FREQUENCY PORT "clk" {clock:g} MHZ;\n'.encode(),
        f"{name}.core": render("core", images=[file for file in images if file.endswith(".hex")], **shared),
        "program.bt": to_bytes(program),
        "README.md": render("README.md", layers=layer_costs(design, name), known=known, quote=_quote, **shared),
    }


def _image_files(design: Design, name: str, program: Program) -> dict[str, bytes]:
    images, outside = design.images(program)
    files = {f"{name}_memory.bin": b"".join(outside)} if outside else {}
    if design.loads:
        return files | {f"{name}_load.bin": b"".join(image.to_bytes() for image in images.values())}
    return files | {f"{name}_{label}.hex": image.to_hex() for label, image in images.items()}


def _port_codes(port: AxisPort, trace: Trace) -> Array:
    """As signed numbers, if the format's are in two's complement."""
    values, format = trace[port.tensor.name], port.format
    if isinstance(format, Minifloat):
        return format.encode(values)
    return values.astype(np.int64) + (format.zero if isinstance(format, Scaled) else 0)


def _beats(port: AxisPort, codes: Array) -> Image:
    return Image(np.pad(codes, (0, -codes.size % port.lanes)).reshape(-1, port.lanes), (port.slot,) * port.lanes)


def pack_vectors(program: Program, trace: Trace) -> bytes:
    """The file in which the test finds what to expect: the ports' codes, and the ordinals of the layers in `trace`."""
    inputs, outputs = axis_ports(program)
    arrays: dict[str, Any] = {port.prefix: _port_codes(port, trace) for port in inputs + outputs}
    if all(step.name in trace for step in program.steps):
        arrays |= {f"layer{k}": step.output.ordinal(trace[step.name]) for k, step in enumerate(program.steps)}
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


def _streams(design: Design, inputs: list[AxisPort], outputs: list[AxisPort]) -> list[dict[str, Any]]:
    def stream(kind: str, id: str, name: str, x: Tensor, **more: object) -> dict[str, Any]:
        return {"kind": kind, "id": id, "name": name, "shape": x.shape, "size": x.size, **more}

    def port(kind: str, p: AxisPort) -> dict[str, Any]:
        x, format = p.tensor, p.format
        return stream(kind, p.prefix, p.name, x, vectors=p.prefix) | {
            "bits": format.bits if kind == "input" else p.slot,
            "signed": format.signed and not format.precision,
            "slot": p.slot,
            "lanes": p.lanes,
            "code_bits": format.bits,
            "mantissa": format.mantissa if isinstance(format, Minifloat) else None,
            "zero": format.zero if isinstance(format, Scaled) else 0,
            "wrap": format.wrap,
            "scale": x.scale,
            "low": float(x.low),
            "high": float(x.high),
        }

    layers = [(s.name, s.step.output, code_shape(s.step.output)) for s in design.stages]
    return [
        *(port("input", p) for p in inputs),
        *(
            stream("layer", id, x.name, x, vectors=f"layer{k}", bits=shape.width, signed=shape.signed)
            | {"lanes": x.size if design.options.unroll else 1}
            for k, (id, x, shape) in enumerate(layers)
        ),
        *(port("output", p) for p in outputs),
    ]


def _quote(text: str) -> str:
    """Anyone's text as Markdown code that stays within its table cell."""
    return "`" + json.dumps(text, ensure_ascii=not text.isprintable()).replace("`", r"\u0060").replace("|", r"\|") + "`"
