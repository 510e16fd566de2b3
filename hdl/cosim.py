"""Runs the cocotb bench on a design's folder, with the files that are in it now."""

import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from bittrue.graphs.errors import InputError
from bittrue.graphs.files import cache_folder, check_replaceable, replacing
from bittrue.graphs.program import Program
from bittrue.graphs.progress import notify, progress
from bittrue.graphs.samples import count_samples
from bittrue.hdl.bench import frames as packing
from bittrue.hdl.bench import run
from bittrue.hdl.delivery import Trace, pack_vectors
from bittrue.hdl.planner import Options
from bittrue.hdl.tools import Tool, find_tool, provide_tool
from bittrue.hdl.verilog import top_module

_WAVE_CYCLES = (2000, 50)
"""How much of a failure's past and future the waveform shows."""


@dataclass(frozen=True)
class Failure:
    """The first thing that went wrong. `index` is (row, column, channel); `kind` is mismatch, protocol or hang."""

    kind: str
    message: str
    layer: str
    stream: str
    sample: int
    index: tuple[int, int, int]
    cycle: int
    stalls: bool
    expected: int | None = None
    actual: int | None = None
    waveform: str | None = None


@dataclass(frozen=True)
class CosimResult:
    """`values` counts the codes of every layer and output, once without stalls and once with.

    Cycles are measured without stalls; `cycles_per_frame` takes two frames. A failure always counts as a mismatch.
    The fast mode checks only the outputs, without stalls. With labels or targets, `score` is that of the circuit's own
    outputs, by `metric`.
    """

    simulator: str
    frames: int
    values: int
    mismatches: int
    cycles_per_frame: int | None
    latency_cycles: int | None
    failure: Failure | None
    mode: str = "protocol"
    metric: str | None = None
    score: float | None = None
    notes: tuple[str, ...] = ()


class DesignFolder:
    """What `bittrue verilog` wrote."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        remedy = "Give a folder that `bittrue verilog` wrote, or write it again."
        for part in "program.bt", "rtl", "test/harness.v", "test/design.json":
            if not (path / part).exists():
                raise InputError(f"There is no {path / part}. {remedy}")
        self.program = program = Program.load(path / "program.bt")
        tensors = [*(i.tensor for i in program.inputs), *(step.output for step in program.steps)]
        shapes = [list(x.shape) for x in [*tensors, *(program.tensors[port.tensor] for port in program.outputs)]]
        try:
            description = json.loads((path / "test" / "design.json").read_bytes())
            described = [stream["shape"] for stream in description["streams"]]
            self.name, self.clock_mhz = description["name"], description["clock_mhz"]
            top_module(self.name)
            self.request = {key: description["request"][key] for key in ("multipliers", "cycles")}
            self.options = Options(**description["options"])
            self._outputs = [stream for stream in description["streams"] if stream["kind"] == "output"]
            self.period, self.latency = int(description["cycles_per_frame"]), int(description["latency_cycles"])
            self.multipliers, self.load_bytes = int(description["multipliers"]), int(description["load_bytes"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path / 'test' / 'design.json'} is damaged. {remedy}") from error
        if described != shapes:
            raise InputError(f"{path / 'program.bt'} is not the Program that the design was made from. {remedy}")

    @property
    def _writing_again(self) -> str:
        program, folder = (shlex.quote(str(path)) for path in (self.path / "program.bt", self.path))
        return f"Run `bittrue verilog {program} -o {folder}` again, with the same options."

    def quicker_simulator(self, frames: int, fast: bool = False) -> str:
        """From rough rates of one core. Only the order of magnitude matters."""
        cycles = (1 if fast else 2.5) * (self.load_bytes + frames * self.period + self.latency)
        size = self.multipliers + 12 * len(self.program.steps)
        verilator, cache = find_tool("verilator"), cache_folder() / "builds"
        seconds = 0 if verilator else 40
        if not verilator or not run.cached_runtime(cache, verilator.version).exists():
            seconds += 15
        if not verilator or not run.cached_build(self.path, cache, verilator.version).exists():
            seconds += 5 + size // 20
        return "icarus" if cycles * size * 1.2e-6 <= seconds + 1 else "verilator"

    def check(
        self,
        traces: Iterable[Trace],
        frames: int,
        simulator: str | None,
        seed: int,
        fast: bool = False,
        junit: Path | None = None,
        keep: Callable[[Trace], None] | None = None,
    ) -> CosimResult:
        """Simulate each batch of `frames` in all, up to the first that fails. `keep` is given the circuit's outputs."""
        if b"harness_axi_source" not in (self.path / "test" / "harness.v").read_bytes():
            raise InputError(f"{self.path} has the test bench of an earlier release. {self._writing_again}")
        if junit:
            check_replaceable(junit, lambda path: path.read_bytes().startswith(b'<testsuites name="bittrue"'))
        report = ElementTree.Element("testsuites", name="bittrue")
        tool = provide_tool(self.quicker_simulator(frames, fast) if simulator is None else simulator)
        done, values, mismatches, failure = 0, 0, 0, None
        measured: dict[str, Any] = {}
        with progress("Running the golden model"):
            first = next(others := iter(traces))
        # Frames are counted batch by batch, so a lone batch would stand at zero until its end.
        with progress(f"Co-simulating in {tool.name}", frames if count_samples(first) < frames else None) as advance:
            for trace in itertools.chain([first], others):
                with tempfile.TemporaryDirectory(prefix="bittrue-") as scratch:
                    work = Path(scratch)
                    (work / "golden.npz").write_bytes(pack_vectors(self.program, trace))
                    arguments = [f"--seed={seed + done}", f"--first-sample={done}", *["--fast"] * fast]
                    passes = self._run(tool, work, arguments)
                    report.extend(ElementTree.parse(work / "results.xml").getroot())
                    if found := passes[0]["failure"] or passes[-1]["failure"]:
                        failure = Failure(**found | {"index": tuple(found["index"])}, stalls=not passes[0]["failure"])
                        failure = self._with_waveform(failure, tool, work, arguments)
                    elif keep:
                        keep(self._read_outputs(work))
                count = count_samples(trace)
                done, measured = done + count, measured or passes[0]
                values += sum(p["values"] for p in passes)
                mismatches += sum(p["mismatches"] for p in passes)
                advance(count)
                if failure:
                    break
        cycles, latency = measured.get("cycles_per_frame"), measured.get("latency_cycles")
        if junit:
            with replacing(junit) as scratch_file:
                scratch_file.write_bytes(ElementTree.tostring(report))
        return CosimResult(
            tool.name, done, values, mismatches, cycles, latency, failure, "fast" if fast else "protocol"
        )

    def _read_outputs(self, work: Path) -> Trace:
        with np.load(work / "without_stalls.npz") as codes:
            return {
                port.tensor: packing.to_steps(codes[stream["id"]], stream).reshape(-1, *stream["shape"])
                for port, stream in zip(self.program.outputs, self._outputs, strict=True)
            }

    def _start(self, tool: Tool, work: Path, arguments: list[str]) -> str:
        # A process of its own, because cocotb's runner takes its settings from the environment.
        environment = {
            name: value
            for name, value in tool.environment().items()
            if not name.startswith(("COCOTB_", "PYTEST_")) and name not in ("WAVES", "GUI", "MAKEFLAGS")
        }
        places = {"design": self.path, "work": work, "vectors": work / "golden.npz", "cache": cache_folder() / "builds"}
        command = [sys.executable, run.__file__, f"--simulator={tool.name}", *arguments]
        command += [f"--{option}={path}" for option, path in places.items()]
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, env=environment, text=True, errors="replace", **pipes) as process:
            try:
                return str(process.communicate()[0])
            finally:  # not killed, so that it can stop its simulator
                process.terminate()
                process.stdout.close()  # type: ignore[union-attr]
                process.wait()

    def _run(self, tool: Tool, work: Path, arguments: list[str]) -> list[dict[str, Any]]:
        log = self._start(tool, work, arguments)
        findings = [work / "without_stalls.json", work / "with_stalls.json"][: 1 if "--fast" in arguments else 2]
        if not all(path.exists() for path in findings):
            ending = "\n".join(log.splitlines()[-20:])
            raise InputError(
                f"{tool.name} could not build or run {self.path}. The log ends:\n{ending}\n"
                f"Its files may have been changed. {self._writing_again}"
            )
        return [json.loads(path.read_bytes()) for path in findings]

    def _with_waveform(self, failure: Failure, tool: Tool, work: Path, arguments: list[str]) -> Failure:
        """Repeat the run, which is deterministic, and record the cycles around the failure."""
        notify("The circuit failed. Running it again to record a waveform.")
        before, after = _WAVE_CYCLES
        first = max(failure.cycle - before, 0)
        self._start(tool, work, [*arguments, "--waves", str(first), str(failure.cycle + after - first)])
        for waves in work.glob("waves.*"):
            folder = self.path if os.access(self.path, os.W_OK) else None
            handle, name = tempfile.mkstemp(waves.suffix, "failure-", folder)
            os.close(handle)
            return replace(failure, waveform=str(shutil.copy(waves, name)))
        return failure
