"""A long run of what the tests sample: random Programs at random budgets, in Icarus, against the golden model.

Usage, from the repository's root: python -m benchmarks.hardware_random [COUNT]
Exits with 1 if a code differs.
"""

import sys
import tempfile

import bittrue
from tests.programs import KINDS, random_program

MIXES = (
    {"kinds": KINDS, "max_steps": 6, "max_size": 5, "max_channels": 8},
    {"kinds": KINDS, "max_steps": 3, "max_size": 4, "max_channels": 5, "max_bits": 22},
    {"kinds": ("conv", "grouped", "depthwise", "dense"), "max_steps": 2, "max_size": 8, "max_channels": 9},
    {"kinds": ("move", "sum", "product", "max", "lookup"), "max_steps": 8, "max_size": 5, "max_channels": 4},
)


def main(count: int) -> int:
    failures, exact, worst_period, worst_latency = 0, 0, 0.0, 0.0
    for seed in range(count):
        program = random_program(seed, **MIXES[seed % len(MIXES)])
        with tempfile.TemporaryDirectory() as folder:
            design = bittrue.write_verilog(program, folder, multipliers=3 * len(program.steps) + seed % 41)
            run = bittrue.cosimulate(folder, frames=6, simulator="icarus", seed=seed)
        if run.failure:
            failures += 1
            print(f"Seed {seed}: {run.failure.message}", flush=True)
            continue
        exact += run.cycles_per_frame == design.cycles_per_frame
        worst_period = max(worst_period, abs(design.cycles_per_frame / run.cycles_per_frame - 1))
        worst_latency = max(worst_latency, abs(design.latency_cycles / run.latency_cycles - 1))
    print(f"{failures} of {count} failed. Cycles a frame were predicted exactly for {exact}.")
    print(f"Worst errors of prediction: {worst_period:.1%} in cycles a frame, {worst_latency:.1%} in latency.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 500))
