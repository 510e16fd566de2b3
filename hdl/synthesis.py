"""Yosys and nextpnr on the Verilog of a design. Each runs in a child, since an error in Yosys ends its process."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from bittrue.graphs.errors import InputError
from bittrue.graphs.progress import progress
from bittrue.hdl.devices import DEFAULT_CLOCK_MHZ, DEVICES, FAMILIES, Device, Resources, find_device

TARGETS = (*FAMILIES, "asic")

_YOSYS = "import sys; from pyosys import libyosys as y; y.run_pass(sys.argv[1], y.Design())"
_NEXTPNR = "import sys, yowasp_nextpnr_{0} as tool; sys.exit(tool.run_nextpnr_{0}(sys.argv[1:]))"


@dataclass(frozen=True)
class Macro:
    """So many memories of one `kind` (rom, ram or store) and size."""

    kind: str
    depth: int
    width: int
    count: int


@dataclass(frozen=True)
class SynthResult:
    """`cells` counts the netlist's cells by type. On an ASIC, `memories` are left out of every other figure.

    `missed` says how the design fails to fit `device` or to reach its clock.
    """

    target: str
    cells: dict[str, int]
    lut: int | None = None
    ff: int | None = None
    dsp: int | None = None
    bram: int | None = None
    large_ram: int | None = None
    device: str | None = None
    fmax_mhz: float | None = None
    critical_path: tuple[str, str] | None = None
    gates: int | None = None
    area_um2: float | None = None
    delay_ns: float | None = None
    memories: tuple[Macro, ...] = ()
    missed: tuple[str, ...] = ()


def run_yosys(script: str, folder: Path) -> str:
    """The log. The script names only files in `folder`, by plain names, so no one's text is read as a command."""
    return _run("Yosys", [_YOSYS, script], folder)


def run_nextpnr(family: str, options: str, folder: Path) -> str:
    """The log. nextpnr sees only the files in `folder`."""
    return _run("nextpnr", [_NEXTPNR.format(family), *options.split()], folder)


def synthesize(
    rtl: Path,
    name: str,
    target: str | None,
    device: str | None = None,
    place: bool = False,
    liberty: Path | None = None,
    clock_mhz: float | None = None,
) -> SynthResult:
    """`name` is the design's. Placing aims at `clock_mhz`, and counts it as missed if it is given and not reached."""
    part = None if device is None else find_device(device)
    target = _check(target, part, place, liberty)
    with tempfile.TemporaryDirectory(prefix="bittrue-") as scratch:
        work = Path(scratch)
        for file in [*rtl.glob("*.v"), *rtl.glob("*.hex")]:
            shutil.copy(file, work)
        read = f"read_verilog -defer {name}_top.v {name}_memories.v; hierarchy -top {name}_top"
        with progress("Synthesising"):
            if target == "asic":
                return _asic(work, name, liberty)
            # Without pins, since a design is a block within a chip, and a small package has too few.
            unpinned = "delete -port x:* w:clk %d; " * (target == "ice40")
            netlist = f"; {unpinned}write_json netlist.json" * place
            run_yosys(f"{read}; {FAMILIES[target].command} -top {name}_top; {_stat()}{netlist}", work)
        cells = _statistics(work)["num_cells_by_type"]
        used = _count(cells, target)
        result = SynthResult(target, cells, **asdict(used))
        if place and not part:
            parts = [each for each in DEVICES.values() if each.family == target]
            part = next((each for each in parts if not used.exceeding(each.resources)), parts[-1])
        if part:
            result = replace(result, device=part.name, missed=part.shortfalls(used, "takes"))
            if place and not result.missed:
                return _place(result, work, part, clock_mhz)
        return result


def _check(target: str | None, part: Device | None, place: bool, liberty: Path | None) -> str:
    target = target or ("asic" if liberty else part.family if part else None)
    if target is None or target not in TARGETS:
        raise InputError(f"Give --target one of {', '.join(TARGETS)}, or name a part with --device.")
    if part and part.family != target:
        raise InputError(f"{part.name} belongs to {part.family}, not {target}. Leave out --target or --device.")
    if liberty and target != "asic":
        raise InputError("--liberty describes an ASIC's cells. Use it with --target asic.")
    if place and not any(device.nextpnr for device in DEVICES.values() if device.family == target):
        raise InputError(f"nextpnr cannot place {target}. Use --place with ecp5 or ice40.")
    if place and not importlib.util.find_spec(f"yowasp_nextpnr_{target}"):
        raise InputError("--place needs nextpnr. Install it with: pip install 'bittrue[pnr]'")
    return target


def _run(tool: str, arguments: list[str], folder: Path) -> str:
    command = [sys.executable, "-P", "-c", *arguments]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    log = run.stdout + run.stderr
    if run.returncode:
        reason = " ".join(
            re.findall(r".*ERROR.*", log)[-1:] or [f"exit status {run.returncode}", *log.strip().splitlines()[-1:]]
        )
        raise InputError(f"{tool} failed. Check the files that it was given, and the free memory. It says: {reason}")
    return log


def _stat(options: str = "") -> str:
    return f"tee -q -o stat.json stat -json {options}"


def _statistics(work: Path) -> Any:
    statistics = json.loads((work / "stat.json").read_bytes())["design"]
    cells = statistics["num_cells_by_type"]
    return statistics | {"num_cells_by_type": {kind: n for kind, n in cells.items() if kind != "$scopeinfo"}}


def _count(cells: dict[str, int], target: str) -> Resources:
    used: Counter[str] = Counter()
    for pattern, (resource, each) in FAMILIES[target].cells.items():
        used[resource] += each * sum(count for kind, count in cells.items() if re.fullmatch(pattern, kind))
    return Resources(**used)


def _place(result: SynthResult, work: Path, part: Device, clock_mhz: float | None) -> SynthResult:
    options = f"{part.nextpnr} --json netlist.json --report report.json --timing-allow-fail --seed 1"
    # DSP blocks lie in a few rows. With the default weight on timing, their registers are placed far from them.
    options += f" --freq {float(clock_mhz or DEFAULT_CLOCK_MHZ)} --placer-heap-timingweight 50"
    try:
        with progress("Placing and routing"):
            run_nextpnr(part.family, options, work)
    except InputError as error:
        if not re.search("Unable to (place|find)|Failed to (expand|route)", str(error)):
            raise
        return replace(result, missed=(f"It does not fit {part.name}: {str(error).split('ERROR: ')[-1]}",))
    report = json.loads((work / "report.json").read_bytes())
    if not report["fmax"]:  # no path from a register to a register
        return result
    fmax = round(min(clock["achieved"] for clock in report["fmax"].values()), 1)
    path = next(p["path"] for p in report["critical_paths"] if "posedge" in p["from"] and "posedge" in p["to"])
    missed = [f"It reaches {fmax} MHz, short of {clock_mhz} MHz."] if clock_mhz and fmax < clock_mhz else []
    ends = path[0]["to"]["cell"], path[-1]["to"]["cell"]
    return replace(result, fmax_mhz=fmax, critical_path=ends, missed=tuple(missed))


def _asic(work: Path, name: str, liberty: Path | None) -> SynthResult:
    # As black boxes the memories keep their parameters, which tell their sizes.
    read = f"read_verilog -lib {name}_memories.v; read_verilog {name}_top.v"
    script = f"{read}; synth -flatten -top {name}_top -noabc; json -o macros.json t:{name}_*; "
    if liberty:
        try:
            shutil.copy(liberty, work / "cells.lib")
        except OSError as error:
            raise InputError(f"Cannot read {liberty}: {error.strerror}. Give a Liberty file.") from error
        (work / "abc.constr").write_text("set_load 5\n")  # with constraints, ABC also buffers and sizes its gates
        script = f"read_liberty -lib -ignore_miss_func cells.lib; {script}dfflibmap -liberty cells.lib; "
        script += f"abc -liberty cells.lib -constr abc.constr; opt_clean -purge; {_stat('-liberty cells.lib')}"
    else:
        script += f"dffunmap; abc -g simple; opt_clean -purge; {_stat()}"
    delays = re.findall(r"Delay *= *([\d.]+) ps", run_yosys(script, work))
    modules = json.loads((work / "macros.json").read_bytes())["modules"].values()
    macros = Counter(
        (cell["type"].removeprefix(f"{name}_"), *(int(cell["parameters"][size], 2) for size in ("DEPTH", "WIDTH")))
        for module in modules
        for cell in module["cells"].values()
    )
    statistics = _statistics(work)
    cells = {kind: n for kind, n in statistics["num_cells_by_type"].items() if not kind.startswith(f"{name}_")}
    ff = None if liberty else sum(n for kind, n in cells.items() if "DFF" in kind)
    return SynthResult(
        "asic",
        cells,
        ff=ff,
        gates=sum(cells.values()) - (ff or 0),
        area_um2=round(statistics["area"], 1) if liberty else None,
        delay_ns=float(delays[-1]) / 1000 if delays else None,
        memories=tuple(
            Macro(str(kind), int(depth), int(width), n) for (kind, depth, width), n in sorted(macros.items())
        ),
    )
