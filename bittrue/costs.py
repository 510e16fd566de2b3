"""Latency, throughput and energy of a Jetson's run and of a generated circuit, each with how it is known."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bittrue.golden.jetson.packing import program_hash
from bittrue.golden.jetson.runs import Run
from bittrue.graphs.errors import InputError
from bittrue.graphs.program import Program

Basis = Literal["measured", "simulated", "estimated"]


@dataclass(frozen=True)
class Figure:
    value: float
    basis: Basis


@dataclass(frozen=True)
class LayerTime:
    """A row of a profile, for one frame, and the `layers` of the Program that it covers.

    The circuit's stages all work at once, so `accelerator_ms` is the time of the slowest of them.
    """

    name: str
    layers: list[str]
    ms: Figure
    accelerator_ms: Figure | None


@dataclass(frozen=True)
class Costs:
    """`energy_mj` is for one frame. Below `break_even_w`, the circuit takes less than that."""

    latency_ms: Figure | None
    fps: Figure | None
    power_w: Figure | None
    energy_mj: Figure | None
    break_even_w: Figure | None
    layers: list[LayerTime]


@dataclass(frozen=True)
class Accelerator:
    """Its power is the user's figure, and without one it has no energy."""

    directory: str
    clock_mhz: float
    latency_ms: Figure
    fps: Figure
    power_w: Figure | None
    energy_mj: Figure | None
    layers_ms: dict[str, float]
    notes: list[str] = field(default_factory=list)


def accelerator_of(
    directory: Path, program: Program, clock_mhz: float | None, power_w: float | None, cosim: bool
) -> Accelerator:
    from bittrue.hardware import cosimulate
    from bittrue.hdl.cosim import DesignFolder
    from bittrue.hdl.delivery import layer_costs
    from bittrue.hdl.devices import DEFAULT_CLOCK_MHZ
    from bittrue.hdl.planner import plan

    folder = DesignFolder(directory)
    if program_hash(folder.program) != program_hash(program):
        raise InputError(
            f"{directory} is the circuit of another Program. Write it from this one with `bittrue verilog`."
        )
    clock = clock_mhz or folder.clock_mhz or DEFAULT_CLOCK_MHZ
    source = "as given" if clock_mhz else "its goal" if folder.clock_mhz else "a guess: give --clock"
    notes = [f"The circuit's times take a clock of {clock:g} MHz ({source}). `synth --place` finds what it reaches."]
    period, latency = folder.period, folder.latency
    basis: Basis = "estimated"
    if cosim:
        proof = cosimulate(directory, frames=2)
        if proof.mismatches or not (proof.cycles_per_frame and proof.latency_cycles):
            raise InputError(f"The circuit in {directory} fails its co-simulation. Run `bittrue cosim` to see where.")
        period, latency, basis = proof.cycles_per_frame, proof.latency_cycles, "simulated"
    design, fps = plan(program, **folder.request, options=folder.options), clock * 1e6 / period
    # After new weights, or under another release, planning again need not give the circuit that is there.
    stages = layer_costs(design, folder.name) if design.period == folder.period else ()
    return Accelerator(
        str(directory),
        clock,
        latency_ms=Figure(latency / clock / 1000, basis),
        fps=Figure(fps, basis),
        power_w=Figure(power_w, "estimated") if power_w else None,
        energy_mj=Figure(1000 * power_w / fps, "estimated") if power_w else None,
        layers_ms={stage.name: stage.cycles / clock / 1000 for stage in stages},
        notes=notes,
    )


def costs_of(run: Run, program: Program, accelerator: Accelerator | None, lent: Figure | None) -> Costs:
    """`lent` is the power of a log of its own, for a run that has none."""
    basis: Basis = "simulated" if run.details.get("mode") == "simulator" else "measured"
    power = Figure(run.power_w, basis) if run.power_w else lent if run.fps else None
    energy = Figure(1000 * power.value / run.fps, power.basis) if power and run.fps else None
    stages, steps = accelerator.layers_ms if accelerator else {}, {step.name for step in program.steps}
    layers = []
    for name, ms in run.layers_ms.items():
        covered = _layers_in(name, steps)
        slowest = max((stages[layer] for layer in covered if layer in stages), default=None)
        circuit = None if slowest is None else Figure(slowest, "estimated")
        layers.append(LayerTime(name, covered, Figure(ms / (run.batch or 1), basis), circuit))
    return Costs(
        # The layers of a profile add up to less than a call takes.
        Figure(run.latency_ms, "estimated" if run.kind == "trtexec profile" else basis) if run.latency_ms else None,
        Figure(run.fps, basis) if run.fps else None,
        power,
        energy,
        Figure(energy.value * accelerator.fps.value / 1000, "estimated") if energy and accelerator else None,
        layers,
    )


def _layers_in(row: str, steps: Collection[str]) -> list[str]:
    """TensorRT joins the names of the nodes that it fuses. An export's nodes are named `layer/Operator_number`."""
    if row in steps:
        return [row]
    found = []
    for node in [] if "eformat" in row else re.split(r" \+ | \|\| |, ?|\.\.\.|[][(){}]", row):
        layer, _, operator = node.rpartition("/")
        if node in steps or (layer in steps and not re.match(r"constant|(Deq|Q)uantizeLinear", operator)):
            found.append(node if node in steps else layer)
    return list(dict.fromkeys(found))
