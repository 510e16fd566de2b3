"""Cycles of third-party networks, predicted and measured in Verilator, and how busy that keeps the multipliers.

Usage: python benchmarks/hardware.py CORPUS [NAME ...]
Exits with 1 if a code differs from the golden model's.
"""

import sys
import tempfile
from pathlib import Path

import bittrue

FRAMES = 6
IMAGENET = {"scale": "1/255", "mean": "0.485,0.456,0.406", "std": "0.229,0.224,0.225"}
NETWORKS = {
    "lenet_caffe": ("mnist", 64, {"scale": "1/256"}),
    "mnist8_cntk": ("mnist", 32, {"scale": "1/255"}),
    "cifar10_caffe_cmsis": ("cifar10", 128, {}),
    "resnet8_cifar10_tf2onnx_nhwc": ("cifar10", 100, {}),
    "resnet20_cifar10_torch": ("cifar10", 256, IMAGENET),
}


def quantized(corpus: Path, name: str) -> bittrue.Program:
    data, _, options = NETWORKS[name]
    return bittrue.quantize(corpus / f"models/{name}.onnx", corpus / f"datasets/{data}_train.npz", **options)


def main(corpus: Path, names: list[str]) -> int:
    print("| Network | Budget | Used | Cycles | Predicted | Latency | Predicted | Busy | Memory bits | Mismatches |")
    print("|---" * 10 + "|")
    mismatches = 0
    for name in names or NETWORKS:
        (data, budget, _), program = NETWORKS[name], quantized(corpus, name)
        with tempfile.TemporaryDirectory() as folder:
            design = bittrue.write_verilog(program, folder, multipliers=budget)
            run = bittrue.cosimulate(folder, corpus / f"datasets/{data}_test.npz", frames=FRAMES, simulator="verilator")
        mismatches += run.mismatches
        if run.failure:
            print(f"{name}: {run.failure.message}")
            continue
        cycles = (run.cycles_per_frame, design.cycles_per_frame, run.latency_cycles, design.latency_cycles)
        busy = f"{design.macs / (budget * run.cycles_per_frame):.1%}"
        cells = (f"`{name}`", budget, design.multipliers, *map("{:,}".format, cycles), busy, f"{design.memory_bits:,}")
        print("|", " | ".join(map(str, (*cells, run.mismatches))), "|", flush=True)
    return int(mismatches > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
