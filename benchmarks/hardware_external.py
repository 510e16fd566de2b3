"""Two dense layers of random weights that lie outside the chip, written as Verilog and co-simulated in the fast mode.

Usage, from the repository's root: python -m benchmarks.hardware_external [WIDTH]
The layers are 2 x WIDTH -> WIDTH -> WIDTH. The default, 4096, makes 50 million weights. Exits with 1 if a code differs.
"""

import resource
import sys
import tempfile
import time

import numpy as np

import bittrue
from bittrue.graphs.ops import Conv, Window
from tests.hdl.circuits import step
from tests.programs import program_of, random_samples, source

FRAMES = 3


def dense_layers(width: int) -> bittrue.Program:
    x, rng, steps = source((1, 1, 2 * width), "s8"), np.random.default_rng(0), []
    for name in "first", "second":
        given = steps[-1].output if steps else x.tensor
        weights = rng.integers(-128, 128, (width, *given.shape), np.int8)
        steps.append(step(name, Conv(weights, Window()), given, shift=7 + given.size.bit_length() // 2))
    return program_of([x], *steps)


def main(width: int = 4096) -> int:
    program, start = dense_layers(width), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        design = bittrue.write_verilog(program, folder, multipliers=128, memory_bits=512, on_chip_bits=0)
        written = time.perf_counter()
        run = bittrue.cosimulate(folder, random_samples(program, FRAMES), mode="fast", simulator="verilator")
    print(f"{program.macs:,} weights on {design.multipliers} multipliers: {run.mismatches} mismatches")
    print(f"{run.cycles_per_frame} cycles a frame, {design.cycles_per_frame} predicted")
    print(f"Written in {written - start:.1f} s; {FRAMES} frames co-simulated in {time.perf_counter() - written:.1f} s")
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")
    return int(run.mismatches > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
