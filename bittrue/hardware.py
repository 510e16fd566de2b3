"""From a Program to Verilog, and the proof that the two agree."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import bittrue
from bittrue.golden.model import Golden
from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike
from bittrue.graphs.folder import write_folder
from bittrue.graphs.program import Program
from bittrue.graphs.progress import progress
from bittrue.graphs.samples import Samples, by_input
from bittrue.hdl.cosim import CosimResult, DesignFolder
from bittrue.hdl.delivery import LayerCost, Trace, design_files, layer_costs
from bittrue.hdl.planner import plan
from bittrue.hdl.tools import SIMULATORS, Tool, provide_tool
from bittrue.hdl.verilog import top_module

DEFAULT_FRAMES = 4

_STORED_FRAMES = 2
_BATCH_VALUES = 2**22
"""Of all tensors together, in one run of the simulator."""


@dataclass(frozen=True)
class VerilogResult:
    """The figures are predictions. `utilization` is MACs / (multipliers x cycles), in percent.

    `at_limit` says that more multipliers would not help, since a stream carries at most one value a cycle.
    """

    directory: str
    top: str
    macs: int
    multipliers: int
    cycles_per_frame: int
    latency_cycles: int
    memory_bits: int
    utilization: float | None
    fps: float | None
    at_limit: bool
    layers: tuple[LayerCost, ...]


@dataclass(frozen=True)
class ToolsResult:
    tools: tuple[Tool, ...]


def write_verilog(
    program: Program,
    directory: PathLike,
    *,
    multipliers: int | None = None,
    fps: float | None = None,
    clock_mhz: float | None = None,
    name: str = "network",
) -> VerilogResult:
    """Write the fastest circuit within `multipliers`, or the smallest that reaches `fps` at `clock_mhz`.

    `name` starts the name of every module and file, so that several designs can share a chip.
    """
    top = top_module(name)
    for option, value in ("--fps", fps), ("--clock", clock_mhz):
        if value is not None and not 1e-9 < value < 1e12:
            raise InputError(f"{option} is {value}. Give a positive number.")
    cycles = None
    if fps is not None:
        if multipliers is not None:
            raise InputError("--multipliers and --fps both set the size of the circuit. Give only one.")
        if clock_mhz is None:
            raise InputError("--fps needs the clock frequency. Add --clock, in MHz.")
        cycles = math.floor(clock_mhz * 1e6 / fps)
    with progress("Writing Verilog"):
        design = plan(program, multipliers=multipliers, cycles=cycles)
        trace = Golden(program).trace_codes(program.random_inputs(_STORED_FRAMES, np.random.default_rng(0)))
        write_folder(Path(directory), design_files(design, name, trace))
    return VerilogResult(
        directory=str(directory),
        top=top,
        macs=program.macs,
        multipliers=design.multipliers,
        cycles_per_frame=design.period,
        latency_cycles=design.latency,
        memory_bits=design.memory_bits,
        utilization=100 * program.macs / (design.multipliers * design.period) if design.multipliers else None,
        fps=None if clock_mhz is None else clock_mhz * 1e6 / design.period,
        at_limit=design.at_limit,
        layers=layer_costs(design, name),
    )


def cosimulate(
    directory: PathLike,
    samples: Samples | PathLike | None = None,
    *,
    frames: int = DEFAULT_FRAMES,
    simulator: str | None = None,
    seed: int = 0,
) -> CosimResult:
    """Run the Verilog in `directory` against the golden model, on the first `frames` raw samples or on random codes.

    `samples` may also be a data file. Without `simulator`, takes the one that should finish sooner.
    `seed` sets the stalls and the random codes.
    """
    if frames < 1:
        raise InputError(f"--frames is {frames}. Give at least 1.")
    if seed < 0:
        raise InputError(f"--seed is {seed}. Give 0 or more.")
    folder = DesignFolder(Path(directory))
    program = folder.program
    if isinstance(samples, str | os.PathLike):
        samples = bittrue.read_data(samples, program, frames)
    arrays = None if samples is None else by_input(samples, [source.port for source in program.inputs])
    if arrays is not None and not (frames := min(frames, *map(len, arrays.values()))):
        raise InputError("There are no samples. Give at least one, or none at all for random frames.")

    def traces() -> Iterator[Trace]:
        golden, rng = Golden(program), np.random.default_rng(seed)
        batch = max(DEFAULT_FRAMES, _BATCH_VALUES // sum(tensor.size for tensor in program.tensors.values()))
        for start in range(0, frames, batch):
            count = min(batch, frames - start)
            if arrays is None:
                yield golden.trace_codes(program.random_inputs(count, rng))
            else:
                yield golden.trace({name: array[start : start + count] for name, array in arrays.items()})

    return folder.check(traces(), frames, simulator, seed)


def find_tools(simulator: str | None = None) -> ToolsResult:
    """Find one simulator, or both, on PATH or in the user's cache, or else install conda-forge's there."""
    return ToolsResult(tuple(map(provide_tool, SIMULATORS if simulator is None else [simulator])))
