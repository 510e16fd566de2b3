"""The commands that write a circuit and test it."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bittrue
from bittrue.cli.common import Model, OptionalData, command, say, say_table

if TYPE_CHECKING:
    from bittrue.hardware import ToolsResult, VerilogResult
    from bittrue.hdl.cosim import CosimResult

Simulator = Annotated[str | None, typer.Option(help="icarus or verilator.", metavar="NAME", show_default=False)]


def show_verilog(result: "VerilogResult") -> None:
    rows = [(x.name, x.multipliers or None, f"{x.cycles:,}", f"{x.memory_bits:,}") for x in result.layers]
    say_table(("layer", "multipliers", "busy cycles", "memory bits"), rows)
    say()
    busy = f", busy {result.utilization:.1f}% of the time" if result.utilization else ""
    rate = "" if result.fps is None else f" ({result.fps:,.1f} frames a second)"
    say(f"{result.multipliers:,} multipliers{busy}, and {result.memory_bits:,} bits of memory.")
    say(f"Predicted: {result.cycles_per_frame:,} cycles a frame{rate}, latency {result.latency_cycles:,} cycles.")
    if result.at_limit:
        say("More multipliers would not make it faster: layers pass on at most one value a cycle.")
    say(f"Wrote {result.top}; {Path(result.directory, 'README.md')} describes its ports.")


def show_cosim(result: "CosimResult") -> None:
    frames = f"{result.frames:,} frame{'s' * (result.frames != 1)}"
    say(
        f"{result.mismatches:,} mismatches in {result.values:,} values: {frames} through every layer, "
        f"without and with stalls, in {result.simulator.title()}."
    )
    if result.latency_cycles is not None:
        period = "" if result.cycles_per_frame is None else f"{result.cycles_per_frame:,} cycles a frame, "
        say(f"Measured: {period}latency {result.latency_cycles:,} cycles.")
    if failure := result.failure:
        say(f"First failure, {'with' if failure.stalls else 'without'} stalls, in cycle {failure.cycle:,}:")
        say(failure.message)
        if failure.waveform:
            say(f"Waveform: {shlex.quote(failure.waveform)}")


def _show_tools(result: "ToolsResult") -> None:
    say_table(("simulator", "version", "folder"), [(t.name, t.version, t.folder) for t in result.tools], left=3)


@command(show_verilog)
def verilog(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.", metavar="DIR")],
    multipliers: Annotated[
        int | None, typer.Option(help="Use at most N. Default: 64, or four times the minimum.", metavar="N")
    ] = None,
    fps: Annotated[float | None, typer.Option(help="Or: the fewest that reach this frame rate.", metavar="F")] = None,
    clock: Annotated[float | None, typer.Option(help="The clock frequency, for --fps.", metavar="MHZ")] = None,
    name: Annotated[str, typer.Option(help="Starts every module's and file's name.", metavar="TEXT")] = "network",
    **options: Any,
) -> "VerilogResult":
    """Write a model as Verilog, with its cocotb test."""
    program = bittrue.quantize(model, **options)
    return bittrue.write_verilog(program, output, multipliers=multipliers, fps=fps, clock_mhz=clock, name=name)


@command(show_cosim, failed=lambda result: result.mismatches)
def cosim(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="What `verilog` wrote.", show_default=False)],
    data: OptionalData = None,
    frames: Annotated[int, typer.Option(help="How many samples, or random frames without --data.", metavar="N")] = 4,
    simulator: Simulator = None,
    seed: Annotated[int, typer.Option(help="Chooses the stalls and the random frames.", metavar="N")] = 0,
) -> "CosimResult":
    """Run the Verilog against the golden model, in the simulator that should finish sooner unless one is named."""
    return bittrue.cosimulate(directory, data, frames=frames, simulator=simulator, seed=seed)


@command(_show_tools)
def tools(simulator: Simulator = None) -> "ToolsResult":
    """Find the HDL simulators, or install conda-forge's into your cache."""
    return bittrue.find_tools(simulator)
