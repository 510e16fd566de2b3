"""The planner's estimates beside Yosys's counts.

Usage, from the repository's root:
    python -m benchmarks.hardware_resources fit TARGET...
        the weights for hdl/estimate.py, from random Programs
    python -m benchmarks.hardware_resources check CORPUS TARGET NAME...
        the errors on networks that had no part in that: those of benchmarks/hardware.py, or of OTHERS here
"""

import sys
import tempfile
from importlib import resources
from pathlib import Path

import numpy as np

import bittrue
from benchmarks.hardware import NETWORKS, quantized
from benchmarks.hardware_external import dense_layers
from bittrue.graphs.ops import Window
from bittrue.hdl.devices import DEVICES
from bittrue.hdl.estimate import count_parts
from bittrue.hdl.planner import plan
from tests.hdl.circuits import conv
from tests.programs import program_of, random_program, source

DESIGNS = 14
KINDS = ("conv", "conv", "conv", "dense", "max", "sum", "move")
LAYERS = ((3, 1, 5, 13), (8, 2, 3, 15), (16, 32, 3, 16), (5, 6, 3, 27), (12, 24, 3, 22))
"""Convolutions with more lanes than those: input and output channels, kernel size and budget."""
FITTED = {
    "lut": ("control", "requantizer", "shifts", "adders", "banks", "sums", "padding", "selects", "rom"),
    "ff": ("control", "requantizer", "adders", "banks", "sums"),
}


DEMO = resources.files("bittrue.demo")
E3M2 = {"scale": "1/255", "weights": "e3m2", "activations": "e3m2"}
OTHERS = {
    "e3m2": lambda: (bittrue.quantize(DEMO / "fashion.onnx", DEMO / "train.npz", **E3M2), {"multipliers": 24}),
    "external": lambda: (dense_layers(200), {"multipliers": 24, "memory_bits": 256, "on_chip_bits": 0}),
    "series": lambda: (random_program(1, ("filter", "series", "transform", "shrink"), 8, 8, 8, 8), {}),
}


def synthesized(program: bittrue.Program, target: str, **options: int) -> tuple[object, object]:
    """The estimate, and what Yosys makes."""
    device = next(device.name for device in DEVICES.values() if device.family == target)
    with tempfile.TemporaryDirectory() as folder:
        predicted = bittrue.write_verilog(program, folder, device=device, **options).resources
        return predicted, bittrue.synthesize(folder, target)


def nonnegative_fit(table: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Least squares by coordinate descent."""
    weights = np.zeros(table.shape[1])
    for _ in range(3000):
        for k, column in enumerate(table.T):
            weights[k] = max(weights[k] + column @ (wanted - table @ weights) / (column @ column + 1e-12), 0)
    return weights


def fit(target: str) -> None:
    """Least squares on the relative error, with no negative weight."""
    parts, results = [], []
    designs = [(random_program(seed, KINDS, 2, 14, 16, 8), (6, 12, 24)[seed % 3]) for seed in range(DESIGNS)]
    for channels, outputs, kernel, budget in LAYERS:
        x, window = source((20, 20, channels)), Window((kernel, kernel), pads=(kernel // 2,) * 4)
        designs.append((program_of([x], conv("c", x.tensor, outputs, window, shift=11)), budget))
    for program, budget in designs:
        parts.append(count_parts(plan(program, multipliers=budget), target))
        results.append(synthesized(program, target, multipliers=budget)[1])
    for resource, kinds in FITTED.items():
        counted = np.array([getattr(result, resource) for result in results])
        table = np.array([[counts[kind] for kind in kinds] for counts in parts]) / counted[:, None]
        weights = nonnegative_fit(table, 1 - np.array([counts[resource] for counts in parts]) / counted)
        print(target, resource, {kind: float(f"{w:.3g}") for kind, w in zip(kinds, weights, strict=True) if w})


def check(corpus: Path, target: str, names: list[str]) -> None:
    for name in names:
        program, options = (
            OTHERS[name]() if name in OTHERS else (quantized(corpus, name), {"multipliers": NETWORKS[name][1]})
        )
        predicted, real = synthesized(program, target, **options)
        cells = [f"{getattr(real, kind):,} ({getattr(predicted, kind):,})" for kind in ("lut", "ff", "dsp", "bram")]
        print(f"| `{name}` | {target} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "fit":
        for target in sys.argv[2:]:
            fit(target)
    else:
        check(Path(sys.argv[2]), sys.argv[3], sys.argv[4:])
