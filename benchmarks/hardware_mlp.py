"""A random int8 MLP 16-16-8, with 16 multipliers and unrolled, co-simulated and synthesised for Xilinx 7.

Usage, from the repository's root: python -m benchmarks.hardware_mlp
"""

import tempfile

import numpy as np

import bittrue
from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import Window
from tests.hdl.circuits import conv
from tests.programs import program_of, source


def main() -> None:
    x, rng = source((1, 1, 16), "s8"), np.random.default_rng(0)
    hidden = conv("hidden", x.tensor, 16, Window(), bias=rng.integers(-4096, 4096, 16), format=Fixed(7, signed=False))
    program = program_of([x], hidden, conv("out", hidden.output, 8, Window(), bias=rng.integers(-4096, 4096, 8)))
    for options in {"multipliers": 16}, {"unroll": True}:
        with tempfile.TemporaryDirectory() as folder:
            predicted = bittrue.write_verilog(program, folder, **options).resources
            run, cells = bittrue.cosimulate(folder, frames=16, simulator="icarus"), bittrue.synthesize(folder, "xc7")
        print(f"{options}: {run.mismatches} mismatches, latency {run.latency_cycles}, period {run.cycles_per_frame}")
        print(f"  {cells.lut} LUTs ({predicted.lut} predicted), {cells.ff} FFs, {cells.dsp} DSPs, {cells.bram} RAMs")


if __name__ == "__main__":
    main()
