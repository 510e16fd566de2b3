"""The whole job on a small network that ships with the package. README.md here says where it comes from."""

import shlex
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from bittrue.graphs.files import PathLike, check_replaceable, replacing
from bittrue.graphs.progress import notify
from bittrue.hardware import VerilogResult, cosimulate, write_verilog
from bittrue.hdl.cosim import CosimResult
from bittrue.quantization import quantize, save
from bittrue.simulation import Simulation, simulate

_WIDTHS = (16, 8, 6, 4, 3)
_BUILT_BITS, _MULTIPLIERS, _FRAMES = 8, 32, 3
_SCALE = "1/255"


@dataclass(frozen=True)
class Demo:
    """`commands` do the same from a shell."""

    accuracy: dict[int, Simulation]
    built_bits: int
    verilog: VerilogResult
    cosim: CosimResult
    commands: list[str]


def run_demo(directory: PathLike = "bittrue-demo") -> Demo:
    """Score the network at several widths, write one of them as Verilog, and co-simulate that."""
    folder = Path(directory)
    model, train, test = (_unpack(name, folder) for name in ("fashion.onnx", "train.npz", "test.npz"))
    program_file, design = folder / "fashion.bt", folder / "design"
    commands: list[str] = []

    def announce(*words: object) -> None:
        commands.append(shlex.join(["bittrue", *map(str, words)]))
        notify(f"Running {words[0]}" + (f" at {words[-1]} bits" if words[0] == "simulate" else ""))

    accuracy = {}
    for bits in _WIDTHS:
        announce("simulate", model, "--data", test, "--calib", train, "--scale", _SCALE, "--bits", bits)
        accuracy[bits] = simulate(model, test, train, scale=_SCALE, bits=bits)
    announce("quantize", model, "--calib", train, "--scale", _SCALE, "--bits", _BUILT_BITS, "-o", program_file)
    save(program := quantize(model, train, scale=_SCALE, bits=_BUILT_BITS), program_file)
    announce("verilog", program_file, "--multipliers", _MULTIPLIERS, "-o", design)
    verilog = write_verilog(program, design, multipliers=_MULTIPLIERS)
    announce("cosim", design, "--data", test, "--frames", _FRAMES)
    cosim = cosimulate(design, test, frames=_FRAMES)
    return Demo(accuracy, _BUILT_BITS, verilog, cosim, commands)


def _unpack(name: str, folder: Path) -> Path:
    content, path = resources.files(__name__).joinpath(name).read_bytes(), folder / name
    check_replaceable(path, lambda existing: existing.read_bytes() == content)
    with replacing(path) as scratch:
        scratch.write_bytes(content)
    return path
