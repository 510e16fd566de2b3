"""The function unit: how long a fit takes, and what the 16-bit tanh costs as a series and as a table.

Usage, from the repository's root: python -m benchmarks.functions [fit | synth | place]
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import bittrue
from bittrue.iteration import FUNCTIONS

DEVICE = "lfe5u-85f"


def fit() -> None:
    for name in FUNCTIONS:
        start = time.process_time()
        [unit] = (unit for unit in bittrue.chebyshev(name).units if unit.chosen)
        seconds = time.process_time() - start
        size = f"degree {unit.degree}, {unit.segments} segments, {unit.memory_bits:,} bits"
        print(f"{name}, {unit.input} to {unit.result}: {size}, error {unit.max_error:.2f}; all fits {seconds:.2f} s")


def synth(place: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bittrue.chebyshev("tanh", directory=scratch)
        series = bittrue.Program.load(Path(scratch, "program.bt"))
        [step] = series.steps
        table = replace(series, steps=(replace(step, op=replace(step.op, series=None)),))
        for name, program, multipliers in ("series", series, 3), ("folded", series, 1), ("table", table, 0):
            design = bittrue.write_verilog(program, Path(scratch, name), multipliers=multipliers, device=DEVICE)
            print(name, "estimated:", design.resources)
            print(name, "measured:", bittrue.synthesize(design.directory, device=DEVICE, place=place), flush=True)


if __name__ == "__main__":
    task = sys.argv[1] if sys.argv[1:] else "fit"
    fit() if task == "fit" else synth(task == "place")
