"""Bit-true simulation of reduced-precision neural networks, and Verilog that is proven to match it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bittrue.approximation import approximate
    from bittrue.automap import train_automap
    from bittrue.checking import check
    from bittrue.demo import run_demo
    from bittrue.exploration import search, sweep
    from bittrue.exporting import export
    from bittrue.golden import Golden
    from bittrue.graphs.errors import InputError
    from bittrue.graphs.importer import Model, UnsupportedError
    from bittrue.graphs.plan import Plan
    from bittrue.graphs.program import Program
    from bittrue.graphs.progress import show_progress
    from bittrue.hardware import cosimulate, find_tools, synthesize, update_weights, write_verilog
    from bittrue.inspection import inspect
    from bittrue.iteration import chebyshev
    from bittrue.jetson import compare_jetson, pack_jetson, read_jetson
    from bittrue.loading import load, read_data
    from bittrue.quantization import quantize, save
    from bittrue.rounding import round_to
    from bittrue.sim.engine import Simulator
    from bittrue.simulation import simulate
    from bittrue.tuning import finetune

# Each name is imported when first used, so that `--help` is instant and simulating needs no HDL package.
_MODULES = {
    "Golden": "golden",
    "InputError": "graphs.errors",
    "Model": "graphs.importer",
    "Plan": "graphs.plan",
    "Program": "graphs.program",
    "Simulator": "sim.engine",
    "UnsupportedError": "graphs.importer",
    "approximate": "approximation",
    "chebyshev": "iteration",
    "check": "checking",
    "compare_jetson": "jetson",
    "cosimulate": "hardware",
    "export": "exporting",
    "find_tools": "hardware",
    "finetune": "tuning",
    "inspect": "inspection",
    "load": "loading",
    "pack_jetson": "jetson",
    "quantize": "quantization",
    "read_data": "loading",
    "read_jetson": "jetson",
    "round_to": "rounding",
    "run_demo": "demo",
    "save": "quantization",
    "search": "exploration",
    "show_progress": "graphs.progress",
    "simulate": "simulation",
    "sweep": "exploration",
    "synthesize": "hardware",
    "train_automap": "automap",
    "update_weights": "hardware",
    "write_verilog": "hardware",
}
__all__ = [
    "Golden",
    "InputError",
    "Model",
    "Plan",
    "Program",
    "Simulator",
    "UnsupportedError",
    "approximate",
    "chebyshev",
    "check",
    "compare_jetson",
    "cosimulate",
    "export",
    "find_tools",
    "finetune",
    "inspect",
    "load",
    "pack_jetson",
    "quantize",
    "read_data",
    "read_jetson",
    "round_to",
    "run_demo",
    "save",
    "search",
    "show_progress",
    "simulate",
    "sweep",
    "synthesize",
    "train_automap",
    "update_weights",
    "write_verilog",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'bittrue' has no attribute {name!r}")
        return getattr(import_module(f"bittrue.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
