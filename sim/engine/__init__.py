"""The fast engine: a Program scheduled as jobs for a handful of vector kernels that are compiled once."""

from bittrue.sim.engine.simulator import Simulator, count_threads, run_step

__all__ = ["Simulator", "count_threads", "run_step"]
