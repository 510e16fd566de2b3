"""The fast engine: vector kernels that are compiled once, and driven by tables.

Most steps run on bytes, as one list of jobs that keeps a block of samples in cache (schedule.py, machine.py). Those
that round within their sums, or are too wide, run in float64 (real_steps.py).
"""

from bittrue.sim.engine.simulator import Simulator, count_threads, record_exact_sums, run_step

__all__ = ["Simulator", "count_threads", "record_exact_sums", "run_step"]
