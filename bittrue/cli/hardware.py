"""The commands that write a circuit and test it."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bittrue
from bittrue.cli.common import Model, OptionalData, command, say, say_notes, say_table
from bittrue.graphs.errors import InputError

if TYPE_CHECKING:
    from bittrue.hardware import ToolsResult, VerilogResult
    from bittrue.hdl.cosim import CosimResult
    from bittrue.hdl.devices import Resources
    from bittrue.hdl.synthesis import SynthResult

Simulator = Annotated[str | None, typer.Option(help="icarus or verilator.", metavar="NAME", show_default=False)]
Directory = Annotated[Path, typer.Argument(metavar="DIR", help="What `verilog` wrote.", show_default=False)]
Part = Annotated[str | None, typer.Option(help="Such as up5k, lfe5u-45f or xc7z020.", metavar="PART")]


def _help(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


def _resources(used: "Resources | SynthResult") -> str:
    large = f", {used.large_ram} large RAMs" if used.large_ram else ""
    return f"{used.lut:,} LUTs, {used.ff:,} flip-flops, {used.dsp:,} DSP blocks, {used.bram:,} block RAMs{large}"


def show_verilog(result: "VerilogResult") -> None:
    if result.missed and not result.device:
        say(f"{result.missed[0]} Nothing was written.")
        return
    if result.weights_only:
        say(f"The new weights fit. {result.directory} has their images and test vectors, and the same Verilog.")
        return
    rows = [(x.name, x.multipliers or None, f"{x.cycles:,}", f"{x.memory_bits:,}") for x in result.layers]
    say_table(("layer", "multipliers", "busy cycles", "memory bits"), rows)
    say()
    busy = f", busy {result.utilization:.1f}% of the time" if result.utilization else ""
    rate = "" if result.fps is None else f" ({result.fps:,.1f} frames a second)"
    say(f"{result.multipliers:,} multipliers{busy}, and {result.memory_bits:,} bits of memory.")
    say(f"Predicted: {result.cycles_per_frame:,} cycles a frame{rate}, latency {result.latency_cycles:,} cycles.")
    say(f"Estimated for {result.target}: {_resources(result.resources)}.")
    if result.external_bytes:
        say(f"Each frame reads {result.external_bytes:,} bytes of weights from outside the chip.")
    if result.at_limit:
        limit = "the memory port or a stream" if result.external_bytes else "a stream or a layer's reading"
        say(f"More multipliers would not make it faster: {limit} is at its limit.")
    if result.device:
        say(" ".join(result.missed) or f"It should fit {result.device}.")
    say(f"Wrote {result.top}; {Path(result.directory, 'README.md')} describes its ports.")


def show_cosim(result: "CosimResult") -> None:
    frames = f"{result.frames:,} frame{'s' * (result.frames != 1)}"
    simulator = result.simulator.title()
    checked = "at the outputs" if result.mode == "fast" else "through every layer, without and with stalls"
    say(f"{result.mismatches:,} mismatches in {result.values:,} values: {frames} {checked}, in {simulator}.")
    if result.score is not None:
        say(f"From the circuit's own outputs, {result.metric} is {result.score:.2f}.")
    say_notes(result.notes)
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


def _show_synth(result: "SynthResult") -> None:
    if result.gates is None:
        say(f"{result.target}: {_resources(result)}.")
    else:
        size = f"and {result.ff:,} flip-flops" if result.area_um2 is None else f"with {result.area_um2:,} um2 of area"
        say(f"Without memories: {result.gates:,} gates {size}.")
        if result.delay_ns:
            say(f"The longest path through logic takes {result.delay_ns:.2f} ns, without wires and flip-flops.")
        say_table(("memory", "depth", "width", "count"), [(m.kind, m.depth, m.width, m.count) for m in result.memories])
    if result.fmax_mhz and result.critical_path:
        say(f"Placed on {result.device}: {result.fmax_mhz} MHz, set by the path {' -> '.join(result.critical_path)}.")
    if result.device:
        say(" ".join(result.missed) or f"It fits {result.device}.")


@command(show_verilog, failed=lambda result: result.missed)
def verilog(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.", metavar="DIR")],
    multipliers: Annotated[int | None, _help("Use at most N. Default: 64, or four times the minimum.", "N")] = None,
    fps: Annotated[float | None, _help("Or: the fewest that reach this frame rate.", "F")] = None,
    clock: Annotated[float | None, _help("The clock frequency, for --fps and the constraints.", "MHZ")] = None,
    name: Annotated[str | None, _help("Starts every module's and file's name. Default: network.", "TEXT")] = None,
    unroll: Annotated[bool, typer.Option("--unroll", help="A small dense network, at a frame a cycle.")] = False,
    device: Part = None,
    pack_dsp: Annotated[bool, typer.Option("--pack-dsp", help="Two products in each DSP block of --device.")] = False,
    stream_bits: Annotated[int | None, _help("The width of tdata. Default: one code a beat.", "N")] = None,
    load_weights: Annotated[bool, typer.Option("--load-weights", help="Any weights, loaded through a port.")] = False,
    weights_only: Annotated[bool, typer.Option("--weights-only", help="New weights for DIR's Verilog.")] = False,
    on_chip_bits: Annotated[int | None, _help("Larger dense layers stream their weights. Default 2^24.", "N")] = None,
    memory_bits: Annotated[int | None, _help("The width of the AXI4 port for that. Default 128.", "N")] = None,
    memory_latency: Annotated[int | None, _help("Its latency in cycles. Default 64.", "N")] = None,
    **options: Any,
) -> "VerilogResult":
    """Write a model as Verilog, with its cocotb test."""
    design: dict[str, Any] = {"multipliers": multipliers, "fps": fps, "clock_mhz": clock, "name": name}
    design |= {"device": device, "pack_dsp": pack_dsp or None, "load_weights": load_weights or None}
    design |= {"stream_bits": stream_bits, "on_chip_bits": on_chip_bits, "unroll": unroll or None}
    design |= {"memory_bits": memory_bits, "memory_latency": memory_latency}
    given = {option: value for option, value in design.items() if value is not None}
    if weights_only and given:
        option = min(given).removesuffix("_mhz").replace("_", "-")
        raise InputError(f"--weights-only keeps the design as it is. Leave out --{option}.")
    program = bittrue.quantize(model, **options)
    return bittrue.update_weights(program, output) if weights_only else bittrue.write_verilog(program, output, **given)


@command(show_cosim, failed=lambda result: result.mismatches)
def cosim(
    directory: Directory,
    data: OptionalData = None,
    frames: Annotated[int | None, _help("How many. Default: 4, or in the fast mode all of --data.", "N")] = None,
    mode: Annotated[str, _help("protocol (default), or fast: only the outputs, and their score.", "NAME")] = "protocol",
    simulator: Simulator = None,
    seed: Annotated[int, typer.Option(help="Chooses the stalls and the random frames.", metavar="N")] = 0,
    junit: Annotated[Path | None, _help("Write the results as JUnit XML.", "F.xml")] = None,
) -> "CosimResult":
    """Run the Verilog against the golden model, in the simulator that should finish sooner unless one is named."""
    return bittrue.cosimulate(directory, data, frames=frames, mode=mode, simulator=simulator, seed=seed, junit=junit)


@command(_show_synth, failed=lambda result: result.missed)
def synth(
    directory: Directory,
    target: Annotated[str | None, _help("ecp5, ice40, xc7, xcup or asic. Default: that of --device.", "NAME")] = None,
    device: Part = None,
    place: Annotated[bool, typer.Option("--place", help="Place and route, for the clock frequency.")] = False,
    clock: Annotated[float | None, _help("The frequency that --place must reach.", "MHZ")] = None,
    liberty: Annotated[Path | None, _help("An ASIC's standard cells, for area and delay.", "F.lib")] = None,
) -> "SynthResult":
    """Synthesise the Verilog with Yosys, and count what it takes."""
    return bittrue.synthesize(directory, target, device=device, place=place, clock_mhz=clock, liberty=liberty)


@command(_show_tools)
def tools(simulator: Simulator = None) -> "ToolsResult":
    """Find the HDL simulators, or install conda-forge's into your cache."""
    return bittrue.find_tools(simulator)
