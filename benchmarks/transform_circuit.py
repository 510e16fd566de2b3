"""The Hadamard ResNet-20 at 256 multipliers in Verilator: every layer under stalls, then a full pipeline's cycles.

Usage: python benchmarks/transform_circuit.py CORPUS
Exits with 1 if a code differs, or if a frame takes more than the target's cycles.
"""

import sys
import tempfile
from pathlib import Path

import bittrue

MULTIPLIERS = 256
TARGET = 113_000
"""1.4 times as fast as the plain ResNet-20 would be with no idle multiplier."""


def main(corpus: Path) -> int:
    program = bittrue.quantize(corpus / "models/cifar10_resnet20_ht1.onnx", corpus / "datasets/cifar10_train.npz")
    with tempfile.TemporaryDirectory() as folder:
        design = bittrue.write_verilog(program, folder, multipliers=MULTIPLIERS)
        print(f"{design.multipliers} multipliers, {design.memory_bits:,} bits of memory, {design.resources}")
        print(f"Predicted: {design.cycles_per_frame:,} cycles a frame, latency {design.latency_cycles:,}", flush=True)
        filled = design.latency_cycles // design.cycles_per_frame + 4
        for mode, frames in ("protocol", 3), ("fast", filled):
            data = corpus / "datasets/cifar10_test.npz"
            run = bittrue.cosimulate(folder, data, frames=frames, mode=mode, simulator="verilator")
            if run.failure:
                print(run.failure.message)
                return 1
            print(
                f"{mode}, {frames} frames: {run.mismatches} mismatches in {run.values:,} values, "
                f"{run.cycles_per_frame:,} cycles a frame, latency {run.latency_cycles:,}",
                flush=True,
            )
    return int(run.cycles_per_frame > TARGET)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
