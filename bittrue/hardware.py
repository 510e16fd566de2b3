"""From a Program to Verilog, and the proof that the two agree."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bittrue.data import Data
from bittrue.golden.model import Golden
from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike
from bittrue.graphs.folder import write_folder
from bittrue.graphs.plan import Plan, check_known
from bittrue.graphs.program import Program
from bittrue.graphs.program_file import to_bytes
from bittrue.graphs.progress import progress
from bittrue.graphs.samples import fingerprints, slices
from bittrue.hdl import synthesis
from bittrue.hdl.cosim import CosimResult, DesignFolder
from bittrue.hdl.delivery import LayerCost, Trace, design_files, layer_costs
from bittrue.hdl.devices import FAMILIES, Resources, find_device
from bittrue.hdl.estimate import advise, estimate
from bittrue.hdl.planner import Design, Options, plan
from bittrue.hdl.reloading import MisfitError
from bittrue.hdl.tools import SIMULATORS, Tool, provide_tool
from bittrue.hdl.verilog import emit, top_module
from bittrue.loading import open_for
from bittrue.sim.engine import Simulator
from bittrue.sim.scorer import Scorer

DEFAULT_FRAMES = 4

_STORED_FRAMES = 2
_BATCH_VALUES = 2**22
"""Of all watched tensors together, in one run of the simulator."""
_FAST_FRAMES = 1000
_BASIS = "basis.bt"
"""After new weights, the Program whose ranges sized the circuit."""


@dataclass(frozen=True)
class VerilogResult:
    """The figures are predictions. `utilization` is MACs / (multipliers x cycles), in percent.

    `at_limit` says that more multipliers would not help, since a stream carries at most one value a cycle.
    `resources` are estimated for the family `target`. `missed` says why the design does not fit its device, or why new
    weights do not fit the design.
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
    external_bytes: int
    target: str
    resources: Resources
    device: str | None
    missed: tuple[str, ...]
    weights_only: bool = False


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
    device: str | None = None,
    unroll: bool = False,
    pack_dsp: bool = False,
    load_weights: bool = False,
    stream_bits: int | None = None,
    on_chip_bits: int = Options.on_chip_bits,
    memory_bits: int = Options.memory_bits,
    memory_latency: int = Options.memory_latency,
) -> VerilogResult:
    """Write the fastest circuit within `multipliers`, or the smallest that reaches `fps` at `clock_mhz`.

    `name` starts the name of every module and file, so that several designs can share a chip.
    docs/hardware.md describes the rest.
    """
    top_module(name)
    part = None if device is None else find_device(device)
    if pack_dsp and not part:
        raise InputError("--pack-dsp depends on the widths of the part's DSP blocks. Name the part with --device.")
    dsp = FAMILIES[part.family].dsp if pack_dsp and part else None
    options = Options(load_weights, stream_bits, dsp, on_chip_bits, memory_bits, memory_latency, unroll)
    _check_positive({"--fps": fps, "--clock": clock_mhz})
    cycles = None
    if fps is not None:
        if multipliers is not None:
            raise InputError("--multipliers and --fps both set the size of the circuit. Give only one.")
        if clock_mhz is None:
            raise InputError("--fps needs the clock frequency. Add --clock, in MHz.")
        cycles = math.floor(clock_mhz * 1e6 / fps)
    with progress("Writing Verilog"):
        design = plan(program, multipliers=multipliers, cycles=cycles, options=options)
        try:
            files = design_files(design, name, emit(design, name), program, _known_answers(program), clock_mhz)
        except MisfitError as error:
            raise InputError(f"{error} Leave out --load-weights.") from error
        write_folder(Path(directory), files)
    result = _describe(design, directory, name, clock_mhz, part.family if part else "xc7")
    return replace(result, device=part.name, missed=advise(design, part)) if part else result


def update_weights(program: Program, directory: PathLike) -> VerilogResult:
    """Give the design in `directory` the constants of `program`, and leave its Verilog as it is.

    If they do not provably fit, nothing is written, and `missed` names the layer.
    """
    with progress("Fitting the new weights"):
        return replace(_update_weights(program, directory), weights_only=True)


def _update_weights(program: Program, directory: PathLike) -> VerilogResult:
    folder = DesignFolder(Path(directory))
    basis = Program.load(path) if (path := folder.path / _BASIS).exists() else folder.program
    design = plan(basis, **folder.request, options=folder.options)
    result, verilog = _describe(design, directory, folder.name, folder.clock_mhz, "xc7"), emit(design, folder.name)
    if not (top := folder.path / "rtl" / f"{result.top}.v").is_file() or top.read_bytes() != verilog[top.name]:
        raise InputError(
            f"{top} was edited, or another release wrote it, so new images might not suit it. Nothing was written. "
            "Write the whole design again: leave out --weights-only, and give the options that it was written with."
        )
    try:
        files = design_files(design, folder.name, verilog, program, _known_answers(program), folder.clock_mhz)
    except MisfitError as error:
        remedy = "Write a new design" + (
            "." if design.loads else ", with --load-weights to leave room for other weights."
        )
        return replace(result, missed=(f"{error} {remedy}",))
    # Memories that the user has swapped for macros, and constraints that were edited, stay as they are.
    keep = [f"rtl/{folder.name}_memories.v", *(file for file in files if file.startswith("constraints/"))]
    write_folder(folder.path, files | {_BASIS: to_bytes(basis)}, keep)
    return result


def _check_positive(options: dict[str, float | None]) -> None:
    for option, value in options.items():
        if value is not None and not 1e-9 < value < 1e12:
            raise InputError(f"{option} is {value}. Give a positive number.")


def _known_answers(program: Program) -> Trace:
    return Golden(program).trace_codes(program.random_inputs(_STORED_FRAMES, np.random.default_rng(0)))


def _describe(design: Design, directory: PathLike, name: str, clock_mhz: float | None, target: str) -> VerilogResult:
    program = design.program
    return VerilogResult(
        directory=str(directory),
        top=top_module(name),
        macs=program.macs,
        multipliers=design.multipliers,
        cycles_per_frame=design.period,
        latency_cycles=design.latency,
        memory_bits=design.memory_bits,
        utilization=100 * program.macs / (design.multipliers * design.period)
        if design.multipliers and not design.options.unroll
        else None,
        fps=None if clock_mhz is None else clock_mhz * 1e6 / design.period,
        at_limit=design.at_limit,
        layers=layer_costs(design, name),
        external_bytes=sum(feed.size for feed in design.feeds),
        target=target,
        resources=estimate(design, target),
        device=None,
        missed=(),
    )


def cosimulate(
    directory: PathLike,
    samples: Data | None = None,
    *,
    frames: int | None = None,
    mode: str = "protocol",
    simulator: str | None = None,
    seed: int = 0,
    junit: PathLike | None = None,
) -> CosimResult:
    """Run the Verilog in `directory` on the first `frames` raw samples, or on random codes.

    The protocol mode holds every layer to the golden model, without and with stalls. The fast mode holds the outputs
    to the simulator's, by default on all samples, and scores them. Without `simulator`, takes the one that should
    finish sooner. `seed` sets the stalls and the random codes.
    """
    check_known(mode, ("protocol", "fast"), "mode")
    if frames is not None and frames < 1:
        raise InputError(f"--frames is {frames}. Give at least 1.")
    if seed < 0:
        raise InputError(f"--seed is {seed}. Give 0 or more.")
    folder, fast = DesignFolder(Path(directory)), mode == "fast"
    program = folder.program
    data = None if samples is None else open_for(samples, program, Plan.parse(program.plan).preprocessing)
    if fast and data is None:
        raise InputError("The fast mode runs a data set. Give one with --data.")
    count = frames or (len(data) if fast and data else DEFAULT_FRAMES)
    indices = np.arange(count) if data is None else data.leading(count)
    ports = [*(source.tensor.name for source in program.inputs), *(port.tensor for port in program.outputs)]
    sizes = {name: x.size for name, x in program.tensors.items()}
    watched = ports if fast else list(sizes)
    size = min(max(_BATCH_VALUES // sum(sizes[name] for name in watched), DEFAULT_FRAMES), _FAST_FRAMES)
    batches = np.split(indices, range(size, len(indices), size))
    scorer, scored, overlap = Scorer(program, data.contents.classes if data else ()), iter(batches), 0

    def traces() -> Iterator[Trace]:
        """Each batch starts from reset, so its frames count from 0."""
        nonlocal overlap
        if data is None:
            golden, rng = Golden(program), np.random.default_rng(seed)
            yield from (golden.trace_codes(program.random_inputs(len(batch), rng)) for batch in batches)
            return
        engine = Simulator(program) if fast else Golden(program)
        few = max(_BATCH_VALUES // sum(sizes.values()), DEFAULT_FRAMES)
        for batch in batches:
            parts = []
            for part in slices(len(batch), few):
                raw = data.samples(batch[part])
                overlap += int(np.isin(fingerprints(raw), program.fingerprints).sum())
                parts.append({name: x for name, x in engine.trace(raw, part.start).items() if name in watched})
            yield {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def score(outputs: Trace) -> None:
        assert data
        scorer.add(data.truth(next(scored)), program.decode(outputs), None)

    report = None if junit is None else Path(junit)
    result = folder.check(traces(), len(indices), simulator, seed, fast, report, score if fast else None)
    if not fast or result.failure:
        return result
    notes = (f"{overlap} of these samples calibrated or trained the network.",) if overlap else ()
    scores = scorer.score()
    return replace(result, metric=scores.metric, score=scores.quantized, notes=notes)


def synthesize(
    directory: PathLike,
    target: str | None = None,
    *,
    device: str | None = None,
    place: bool = False,
    clock_mhz: float | None = None,
    liberty: PathLike | None = None,
) -> synthesis.SynthResult:
    """Count the cells that Yosys makes of the Verilog in `directory`, and with `place` find its clock frequency.

    Placing aims at `clock_mhz`, or else at the clock that the design was written for.
    """
    _check_positive({"--clock": clock_mhz})
    if clock_mhz and not place:
        raise InputError("--clock is the goal for placing. Add --place.")
    folder, cells = DesignFolder(Path(directory)), None if liberty is None else Path(liberty)
    clock_mhz = clock_mhz or folder.clock_mhz
    return synthesis.synthesize(folder.path / "rtl", folder.name, target, device, place, cells, clock_mhz)


def find_tools(simulator: str | None = None) -> ToolsResult:
    """Find one simulator, or both, on PATH or in the user's cache, or else install conda-forge's there."""
    return ToolsResult(tuple(map(provide_tool, SIMULATORS if simulator is None else [simulator])))
