"""A long run of what the tests sample: random networks in random formats and budgets, against the golden model.

Usage, from the repository's root: python -m benchmarks.hardware_random [COUNT [FIRST]]
Exits with 1 if a code differs.
"""

import sys
import tempfile

import bittrue
from tests.hdl.circuits import quantized_network


def main(count: int = 500, first: int = 0) -> int:
    failures = 0
    for seed in range(first, first + count):
        program, budget = quantized_network(seed)
        with tempfile.TemporaryDirectory() as folder:
            bittrue.write_verilog(program, folder, multipliers=budget)
            run = bittrue.cosimulate(folder, frames=2, simulator="icarus", seed=seed)
        failures += bool(run.failure)
        print(f"Seed {seed}: {run.failure.message if run.failure else 'matches'}", flush=True)
    print(f"{failures} of {count} failed.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
