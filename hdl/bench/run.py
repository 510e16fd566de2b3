"""Builds the Verilog in ../rtl and runs the cocotb tests of checks.py on it. Exits with 1 if one fails.

Needs `pip install cocotb cocotbext-axi numpy`, and on PATH Icarus Verilog 11 or Verilator 5.036, or a later one.
"""

import argparse
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import cocotb
from cocotb_tools import config
from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner

PRODUCTS = {"icarus": "sim.vvp", "verilator": "harness"}
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def sources(design: Path) -> list[Path]:
    return [*sorted((design / "rtl").glob("*.v")), design / "test" / "harness.v"]


def cached_build(design: Path, cache: Path, version: str, waves: bool = False) -> Path:
    """Where Verilator's program for this design is kept. Hex images are read when it starts, so they do not count."""
    digest = hashlib.sha256()
    for source in sources(design):
        digest.update(hashlib.sha256(source.read_bytes()).digest())
    return cached_runtime(cache, version, waves) / digest.hexdigest()[:32]


def cached_runtime(cache: Path, version: str, waves: bool = False) -> Path:
    """Where Verilator's own library is kept, which takes longer to compile than most designs."""
    recipe = hashlib.sha256(f"{version} {cocotb.__version__} {waves}".encode() + Path(__file__).read_bytes())
    return cache / recipe.hexdigest()[:32]


def build_icarus(design: Path, work: Path) -> None:
    names = [Path(shutil.copy(source, work)).name for source in sources(design)]
    command = ["iverilog", "-g2005", "-s", "harness", "-o", PRODUCTS["icarus"]]
    helpers = Path(shutil.which("iverilog") or ".").parent.parent / "lib" / "ivl"
    if helpers.is_dir():  # iverilog hands their path to a shell unquoted, so it must have no spaces
        (work / "ivl").unlink(missing_ok=True)
        (work / "ivl").symlink_to(helpers)
        command += ["-B", "./ivl"]
    subprocess.run([*command, *names], cwd=work, check=True)


def build_verilator(design: Path, work: Path, cache: Path, waves: bool) -> None:
    version = subprocess.check_output(["verilator_bin", "--version"], text=True).split()[1]
    program = cached_build(design, cache, version, waves)
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            _compile(design, Path(folder), program, waves)
    shutil.copy(program, work / PRODUCTS["verilator"])
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(config.libs_dir), os.getenv("LD_LIBRARY_PATH")]))


def _compile(design: Path, folder: Path, program: Path, waves: bool) -> None:
    # Make cannot cope with spaces in paths, so it sees only copies and links with plain, relative names.
    root = subprocess.check_output(["verilator_bin", "--getenv", "VERILATOR_ROOT"], text=True).rstrip("\n")
    (folder / "root").symlink_to(root)
    (folder / "libs").symlink_to(config.libs_dir)
    main = config.share_dir / "lib" / "verilator" / "verilator.cpp"
    names = [Path(shutil.copy(source, folder)).name for source in [*sources(design), main]]
    options = "-cc --exe --vpi --timing -O3 --x-assign unique -Wno-fatal -Wno-lint -Wno-style --top-module harness"
    output = ["--no-MMD", "-Mdir", ".", "--prefix", "Vtop", "-o", "harness", "-LDFLAGS", "-Llibs -lcocotbvpi_verilator"]
    output += ["-CFLAGS", "-DVL_VALUE_STRING_MAX_WORDS=512"]  # for an unrolled design's ports
    command = ["verilator_bin", *options.split(), *output, *["--trace"] * waves, *names]
    subprocess.run(command, cwd=folder, env={**os.environ, "VERILATOR_ROOT": "root"}, check=True)
    for library in program.parent.glob("verilated*.o"):
        shutil.copy(library, folder)
    make = ["make", "-f", "Vtop.mk", f"-j{os.cpu_count()}", "VERILATOR_ROOT=root", "CURDIR=.", "OPT_FAST=-O1"]
    subprocess.run(make, cwd=folder, check=True)
    for file, name in [*((o, o.name) for o in folder.glob("verilated*.o")), (folder / "harness", program.name)]:
        Path(shutil.copy(file, program.with_name(f".{uuid.uuid4().hex}"))).replace(program.with_name(name))


def simulate(options: argparse.Namespace, work: Path) -> bool:
    design, icarus = options.design.absolute(), options.simulator == "icarus"
    for file in [*design.glob("rtl/*.hex"), *design.glob("rtl/*.bin"), design / "test" / "design.json"]:
        shutil.copy(file, work)
    shutil.copy(options.vectors or design / "test" / "vectors.npz", work / "vectors.npz")
    if icarus:
        build_icarus(design, work)
    else:
        build_verilator(design, work, (options.cache or work).absolute(), bool(options.waves))
    plusargs = [f"+stalls={options.seed}", f"+first_sample={options.first_sample}", *["+fast"] * options.fast]
    plusargs += ["+verilator+rand+reset+2", "+verilator+seed+1"]  # registers power up with random contents
    if options.waves:
        first, cycles = options.waves
        plusargs += [
            f"+waves_from={first}",
            f"+waves_cycles={cycles}",
            f"+waves_file=waves.{'fst' if icarus else 'vcd'}",
        ]
    results = get_runner(options.simulator).test(
        "checks",
        "harness",
        hdl_toplevel_lang="verilog",
        build_dir=work,
        results_xml=str(work / "results.xml"),
        plusargs=plusargs,
        testcase="without_stalls" if options.fast else None,
        waves=icarus and bool(options.waves),
    )
    tests, failed = get_results(results)
    return tests > 0 and not failed


def stop(number: int, frame: object) -> None:
    """Leave by an exception, on whose way out the simulator is stopped. A second signal must not cut that short."""
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulator", choices=PRODUCTS, default="icarus")
    parser.add_argument("--design", type=Path, default=Path(__file__).absolute().parent.parent, help="holds rtl/")
    parser.add_argument("--vectors", type=Path, help="golden codes of every stream, in place of vectors.npz")
    parser.add_argument("--first-sample", type=int, default=0, help="the number by which to call their first frame")
    parser.add_argument("--fast", action="store_true", help="no stalls, and inputs from files, not cocotbext-axi")
    parser.add_argument("--seed", type=int, default=0, help="of the stalls")
    parser.add_argument("--work", type=Path, help="a folder in which to keep logs, results.xml and the waveform")
    parser.add_argument("--cache", type=Path, help="a folder in which to keep Verilator's builds")
    parser.add_argument("--waves", type=int, nargs=2, metavar=("FIRST", "CYCLES"), help="record these, then stop")
    options = parser.parse_args()
    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.work or Path(scratch)).absolute()
        work.mkdir(parents=True, exist_ok=True)
        try:
            sys.exit(0 if simulate(options, work) else 1)
        except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
            print(error, file=sys.stderr)
            sys.exit(2)


if __name__ == "__main__":
    main()
