"""The commands that read, quantise and simulate a network."""

import textwrap
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bittrue
from bittrue.cli.common import (
    Data,
    Labels,
    Limit,
    Model,
    OptionalData,
    ProgramOutput,
    Report,
    command,
    say,
    say_notes,
    say_table,
)

if TYPE_CHECKING:
    from bittrue.checking import Check
    from bittrue.exporting import Export
    from bittrue.inspection import Inspection
    from bittrue.sim.layers import Layer
    from bittrue.simulation import Simulation

Backend = Annotated[str, typer.Option(help="fast, golden, or cuda: the golden model on a GPU.", metavar="NAME")]

METRICS = {
    "top1": ("Top-1 accuracy", "%", " points"),
    "psnr": ("PSNR", " dB", " dB"),
    "sqnr_db": ("Signal-to-noise against the float model", " dB", " dB"),
}


def _show_layers(layers: Sequence["Layer"]) -> None:
    header = (
        "layer",
        "operation",
        "output",
        "MACs",
        "weights",
        "activations",
        "accumulator",
        "safe",
        "needed",
        "overflows",
        "SQNR dB",
        "saturated",
    )
    narrow = any(
        layer.safe_bits and layer.accumulator not in (f"s{layer.safe_bits}", f"u{layer.safe_bits}") for layer in layers
    )
    rows = [
        (
            layer.name,
            layer.operation,
            "x".join(map(str, layer.shape)),
            f"{layer.macs:,}" if layer.macs else None,
            layer.weights,
            layer.activations,
            layer.accumulator,
            layer.safe_bits if narrow else None,
            layer.needed_bits,
            layer.overflows if narrow else None,
            None if layer.sqnr_db is None else f"{layer.sqnr_db:.1f}",
            None if layer.saturated is None else f"{layer.saturated:.2%}",
        )
        for layer in layers
    ]
    say_table(header, rows, left=2)


def _show_inspection(result: "Inspection") -> None:
    _show_layers(result.layers)
    say_table(("unsupported node", "operator", "attribute", "reason"), map(astuple, result.unsupported), left=4)
    say()
    for name, shape in result.input_shapes.items():
        say(f"Input {name!r}: {shape} {result.inputs.get(name, '')}".rstrip())
    for name, shape in result.output_shapes.items():
        say(f"Output {name!r}: {shape}")
    say(f"{result.parameters:,} parameters" + ("" if result.macs is None else f", {result.macs:,} MACs a sample"))
    if result.unsupported:
        say("Replace the unsupported nodes, or cut the model before them. docs/operators.md lists what is supported.")
    say_notes(result.notes)


def show_simulation(result: "Simulation") -> None:
    _show_layers(result.layers)
    say()
    say(", ".join(f"Input {name!r} is {format}" for name, format in result.inputs.items()) + ".")
    if result.metric:
        title, unit, drop_unit = METRICS[result.metric]
        say(f"{title} on {result.samples:,} samples")
        for name in ("float", "quantized"):
            if (score := getattr(result, name)) is not None:
                say(f"  {name:9}  {score:6.2f}{unit}" + (f"  (top-5 {result.top5[name]:.2f}%)" if result.top5 else ""))
        if result.drop is not None:
            interval = "  (95% interval {:.2f} to {:.2f})".format(*result.drop_interval) if result.drop_interval else ""
            say(f"  {'drop':9}  {result.drop:6.2f}{drop_unit}{interval}")
    for worst in result.causes[:1]:
        say(
            f"The worst error is the {worst.blame} of the {worst.part} of {worst.layer!r} ({worst.sqnr_db:.1f} dB "
            "alone). In the Plan:"
        )
        say(textwrap.indent(worst.remedy, "  "))
    say_notes(result.notes)


def _show_check(result: "Check") -> None:
    say(
        f"{result.mismatches:,} mismatches in {result.values:,} values of {result.samples:,} samples "
        f"({result.instruction_set} kernels, against the golden model on {result.device})."
    )
    if first := result.first:
        say(
            f"The first is in {first.layer!r}, sample {first.sample}, at {first.index}: "
            f"{first.fast}, where the golden model has {first.golden}."
        )


@command(_show_inspection, failed=lambda result: result.unsupported)
def inspect(
    model: Model,
    shape: Annotated[str | None, typer.Option(help="One sample's shape, if it is free.", metavar="C,H,W")] = None,
) -> "Inspection":
    """List a model's layers, and every node that cannot be imported."""
    return bittrue.inspect(model, shape)


@command(show_simulation)
def simulate(
    model: Model,
    data: Data,
    labels: Labels = None,
    limit: Limit = None,
    backend: Backend = "fast",
    outputs: Annotated[Path | None, typer.Option(help="Write every sample's outputs here.", metavar="F.npz")] = None,
    report: Report = None,
    **options: Any,
) -> "Simulation":
    """Report the accuracy that the circuit will have, beside the float model's."""
    return bittrue.simulate(
        model, data, labels=labels, limit=limit, backend=backend, outputs=outputs, report=report, **options
    )


@command(_show_inspection)
def quantize(
    model: Model,
    output: ProgramOutput,
    **options: Any,
) -> "Inspection":
    """Save a model as a Program of integers, with a Plan that you can edit."""
    program = bittrue.quantize(model, **options)
    plan = bittrue.save(program, output, keep=options["plan"])
    return replace(bittrue.inspect(program), notes=[f"Wrote {output}" + (f" and {plan}." if plan else ".")])


@command(_show_check, failed=lambda result: result.mismatches)
def check(
    model: Model,
    data: Data,
    limit: Limit = None,
    backend: Annotated[str, typer.Option(help="golden, or cuda: the same on a GPU.", metavar="NAME")] = "golden",
    **options: Any,
) -> "Check":
    """Compare the fast engine with the golden model, on every value of every tensor."""
    return bittrue.check(model, data, limit=limit, backend=backend, **options)


def _show_export(result: "Export") -> None:
    say(f"Wrote {result.path}.")
    say_notes(result.notes)


@command(_show_export)
def export(
    model: Model,
    to: Annotated[str, typer.Option(help="qonnx, qdq or vectors.", metavar="KIND")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A file, or a folder for vectors.", metavar="PATH")],
    data: OptionalData = None,
    limit: Annotated[int | None, typer.Option(help="Samples in the vectors. Default 4.", metavar="N")] = None,
    **options: Any,
) -> "Export":
    """Write quantised ONNX, or constants and test vectors for your own RTL or firmware."""
    return bittrue.export(model, to, output, data=data, limit=limit, **options)
