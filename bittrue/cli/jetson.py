"""The commands for runs on a Jetson."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bittrue
from bittrue.cli.common import Data, Model, app, command, say, say_notes, say_table

if TYPE_CHECKING:
    from bittrue.costs import Figure
    from bittrue.jetson import Comparison, Packing, Reading, Side


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _marked(figure: "Figure | None") -> str | None:
    return f"{_number(figure.value)} {figure.basis[0]}" if figure else None


def _show_packing(result: "Packing") -> None:
    say(f"Wrote {result.directory}, with {result.samples:,} samples. Copy it to the board, and there: python3 run.py")
    say_notes(result.notes)


def _show_reading(result: "Reading") -> None:
    rows = [
        (n, r.kind, r.device, r.batch, *map(_number, (r.latency_ms, r.p90_ms, r.throughput, r.fps, r.power_w)))
        for n, r in enumerate(result.runs, 1)
    ]
    say_table(("run", "kind", "device", "batch", "mean ms", "p90 ms", "per second", "frames/s", "W"), rows, left=3)
    for number, run in enumerate(result.runs, 1):
        facts = [f"{name} {value}" for name, value in run.details.items()]
        facts += [f"{rail} {watts:.3f} W" for rail, watts in run.rails_w.items()]
        if run.layers_ms:
            name, ms = max(run.layers_ms.items(), key=lambda item: item[1])
            facts.append(f"{len(run.layers_ms)} layers, the slowest {_short(name)!r} at {_number(ms)} ms")
        if facts:
            say(f"Run {number}: {'; '.join(facts)}.")
    say_notes(result.notes)


def _short(name: str) -> str:
    return textwrap.shorten(name, 60, placeholder="...") if " " in name[:50] else name[:60]


def _verdict(side: "Side") -> str:
    if side.allowed is None:
        return f"{side.mismatches:,} mismatches in {side.values:,} output codes."
    worst = "" if side.error is None else f" The furthest is {side.error:.1%} off."
    return f"{side.mismatches:,} of {side.values:,} outputs are off by over {side.allowed:.1%} of the largest.{worst}"


def _show_comparison(result: "Comparison") -> None:
    for number, side in enumerate(result.runs, 1):
        if any(row.layers for row in side.layers):
            rows = [
                (_short(" + ".join(r.layers) or r.name), _marked(r.ms), _marked(r.accelerator_ms)) for r in side.layers
            ]
            say_table(("layer", f"run {number}, ms", "circuit, ms"), rows)
            say()
    table: list[tuple[object, ...]] = [
        (
            *(n, s.kind, s.device, "this" if s.tied else "not known", s.batch),
            *map(_marked, (s.latency_ms, s.fps, s.power_w, s.energy_mj, s.break_even_w)),
        )
        for n, s in enumerate(result.runs, 1)
    ]
    if a := result.accelerator:
        figures = map(_marked, (a.latency_ms, a.fps, a.power_w, a.energy_mj, None))
        table.append((None, "circuit", f"{a.clock_mhz:g} MHz", "this", 1, *figures))
    header = ("run", "kind", "device", "model", "batch", "latency ms", "frames/s", "W", "mJ/frame", "break-even W")
    say_table(header, table, left=4)
    say("m: measured, s: simulated, e: estimated.")
    if any(side.break_even_w for side in result.runs):
        say("Below a run's break-even power, the circuit takes less energy for a frame than that run.")
    for number, side in enumerate(result.runs, 1):
        verdict = _verdict(side) if side.values else "No outputs to check."
        say(f"Run {number}, {side.file}: {verdict}" + ("" if side.tied else " Nothing ties it to this model."))
    say_notes(result.notes)


@command(_show_packing)
def pack(
    model: Model,
    data: Data,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.", metavar="DIR")],
    limit: Annotated[int | None, typer.Option(help="Samples to pack. Default 16.", metavar="N")] = None,
    **options: Any,
) -> "Packing":
    """Write a folder that runs and times a model on the board, with nothing there but numba."""
    return bittrue.pack_jetson(model, data, output, limit=limit, **options)


@command(_show_reading)
def read(file: Annotated[Path, typer.Argument(metavar="FILE", show_default=False)]) -> "Reading":
    """Show the runs in a run record, a trtexec log or JSON export, a tegrastats log or an MLPerf summary."""
    return bittrue.read_jetson(file)


@command(_show_comparison, failed=lambda result: result.mismatches)
def compare(
    model: Model,
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="What `read` reads.", show_default=False)],
    design: Annotated[Path | None, typer.Option(help="A folder that `verilog` wrote.", metavar="DIR")] = None,
    design_power: Annotated[float | None, typer.Option(help="Its power, for its energy.", metavar="WATTS")] = None,
    clock: Annotated[float | None, typer.Option(help="Its clock. Default: its goal.", metavar="MHZ")] = None,
    cosim: Annotated[bool, typer.Option("--cosim", help="Simulate its cycles. Default: predict them.")] = False,
    tolerance: Annotated[
        float | None, typer.Option(help="For TensorRT, of the largest output. Default 0.1.", metavar="SHARE")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="For an ONNX file, as it was packed.", metavar="D")] = None,
    **options: Any,
) -> "Comparison":
    """Check a board's outputs against the simulator, and set its costs beside a circuit's."""
    options |= {"design": design, "design_power": design_power, "clock_mhz": clock, "cosim": cosim, "data": data}
    options |= {} if tolerance is None else {"tolerance": tolerance}
    return bittrue.compare_jetson(model, runs, **options)


group = typer.Typer(help="Run a model on a Jetson, and compare.", no_args_is_help=True, rich_markup_mode=None)
group.registered_commands = [app.registered_commands.pop() for _ in (pack, read, compare)][::-1]
app.add_typer(group, name="jetson")
