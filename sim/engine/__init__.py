"""The fast engine: a Program scheduled as jobs for a handful of vector kernels that are compiled once."""

from bittrue.sim.engine.simulator import Simulator

__all__ = ["Simulator"]
