"""Runs a packed network on this board, times it, and writes one run record for `bittrue jetson compare`."""

from __future__ import annotations

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator

import numba
import numpy as np

from .runner import Batch, Call, Cpu, Device, Network

if TYPE_CHECKING:
    from .kernels import Codes

RECORD_KEY, RECORD_VERSION = "bittrue_run", 1
NETWORK, ARRAYS = "network.json", "arrays.npz"

_WARM_UP = 0.2
"""As a share of the timed seconds."""
_PROFILE_RUNS = 20
_PROGRAMS = os.pathsep.join([*os.get_exec_path(), "/usr/src/tensorrt/bin", "/usr/sbin"])


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run on one core, and not on the GPU")
    parser.add_argument("--batch", type=int, default=1, help="frames in each timed call (default 1)")
    parser.add_argument("--seconds", type=float, default=10, help="how long to time, after warming up (default 10)")
    parser.add_argument("--no-tensorrt", action="store_true", help="leave out trtexec, which takes minutes to build")
    parser.add_argument("-o", "--output", type=Path, help="the record (default: run.json here, or the next free name)")
    options = parser.parse_args()
    names = (folder / f"run{number if number > 1 else ''}.json" for number in range(1, sys.maxsize))
    path = options.output or next(name for name in names if not name.exists())
    if options.batch < 1 or not 0 <= options.seconds <= 3600:
        parser.error("--batch is at least 1, and --seconds is from 0 to 3600")
    if path.exists() or not os.access(path.parent, os.W_OK):
        parser.error(f"{path} exists, or its folder cannot be written. Choose another with -o.")
    try:
        network = json.loads((folder / NETWORK).read_bytes())
        with np.load(folder / ARRAYS) as file:
            arrays = dict(file)
    except Exception as error:  # each layer of a damaged archive has its own
        parser.error(f"this folder is incomplete ({error}). Copy all of it again.")

    record = {RECORD_KEY: RECORD_VERSION, "program": network["program"], **_describe_board()}
    device: Device = Cpu()
    record.update(mode="cpu", kernels="plain")
    if not options.cpu:
        try:
            from .gpu import Gpu

            device = gpu = Gpu()
        except Exception as error:  # numba's and the loader's share no base class
            parser.error(f"numba finds no CUDA device ({' '.join(str(error).split())}). See README.md, or add --cpu.")
        record.update(mode="simulator" if gpu.simulated else "cuda", kernels="tuned" if gpu.has_dp4a else "plain")
    calls = [Call(*_restore(call, arrays)) for call in network["calls"][record["kernels"]]]
    inputs = {name: _restore(codes, arrays) for name, codes in network["inputs"].items()}
    shapes = {name: codes.shape[1:] for name, codes in inputs.items()}
    runnable = Network(calls, shapes, device)
    if not options.cpu and options.batch > max(gpu.budget // max(runnable.sample_bytes, 1), 1):
        parser.error(f"a batch of {options.batch} does not fit the GPU's memory. Lower --batch.")
    print(f"Compiling for {device.name}, then timing for {options.seconds:g} s", flush=True)
    record.update(device=device.name, batch=options.batch)
    record.update(_measure(Batch(runnable, options.batch), inputs, network["outputs"], options.seconds))

    trtexec = shutil.which("trtexec", path=_PROGRAMS)
    if trtexec and network["trtexec"] and not (options.cpu or options.no_tensorrt):
        print("Building and timing the TensorRT engine", flush=True)
        record["tensorrt"] = _run_tensorrt([trtexec, *network["trtexec"]], folder, options.seconds)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.part")
    scratch.write_text(json.dumps(record) + "\n")
    scratch.replace(path)
    print(f"{np.mean(record['latencies_ms']):.3f} ms a call. Wrote {path}")


def _restore(value: Any, arrays: dict[str, Codes]) -> Any:
    if isinstance(value, dict):
        return arrays[value["array"]].astype(value["type"], order="C")
    return tuple(_restore(item, arrays) for item in value) if isinstance(value, list) else value


def _measure(batch: Batch, inputs: dict[str, Codes], outputs: list[str], seconds: float) -> dict[str, Any]:
    """A call's latency runs from its inputs on the host to its outputs on the host."""
    count = len(next(iter(inputs.values())))
    turns = [np.arange(start, start + batch.count) % count for start in range(0, count, batch.count)]
    loads = [({name: codes[frames] for name, codes in inputs.items()}, frames) for frames in turns]

    def call(number: int) -> dict[str, Codes]:
        batch.load(*loads[number % len(loads)])
        batch.compute()
        return {name: batch.fetch(name).copy() for name in outputs}

    def latencies(seconds: float) -> list[float]:
        marks = [time.perf_counter()]
        while len(marks) == 1 or marks[-1] - marks[0] < seconds:
            call(len(marks))
            marks.append(time.perf_counter())
        return [round(1000 * each, 6) for each in np.diff(marks).tolist()]

    def rows(codes: Codes) -> Any:
        return codes[:count].reshape(count, -1).tolist()

    results = [call(number) for number in range(len(loads))]
    latencies(_WARM_UP * seconds)
    with _tegrastats() as power:
        timed = latencies(seconds)
    layers, runs = dict.fromkeys((layer for layer, _ in batch.launches), 0.0), min(len(timed), _PROFILE_RUNS)
    for layer, launch in batch.launches * runs:
        start = time.perf_counter()
        launch()
        batch.device.wait()
        layers[layer] += 1000 * (time.perf_counter() - start) / runs
    return {
        "latencies_ms": timed,
        "layers_ms": layers,
        "tegrastats": "".join(power),
        "inputs": {name: rows(codes) for name, codes in inputs.items()},
        "outputs": {name: rows(np.concatenate([result[name] for result in results])) for name in outputs},
    }


@contextmanager
def _tegrastats() -> Iterator[list[str]]:
    """Yield a list that afterwards has what tegrastats printed meanwhile, if the board has it."""
    lines: list[str] = []
    program = shutil.which("tegrastats", path=_PROGRAMS)
    if not program:
        yield lines
        return
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen([program, "--interval", "100"], stdout=log) as process:
            try:
                yield lines
            finally:
                process.terminate()
        log.seek(0)
        lines += [line for line in log if line.endswith("\n")]


def _run_tensorrt(command: list[str], folder: Path, seconds: float) -> dict[str, str]:
    """Power is sampled only while trtexec times, and not while it builds. If it fails, its log says why."""
    log: list[str] = []
    power: list[str] = []
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as sampling:
        exported = Path(scratch) / "outputs.json"
        command = [*command, f"--duration={max(round(seconds), 1)}", f"--exportOutput={exported}"]
        pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=folder, errors="replace", **pipes) as process:
            for line in process.stdout or ():
                log.append(line)
                if "Starting inference" in line and not power:
                    power = sampling.enter_context(_tegrastats())
                elif "Warmup completed" in line:  # it says so only when the timing is over
                    sampling.close()
        sampling.close()
        if process.returncode:
            print("trtexec failed:\n" + "".join(log[-10:]), file=sys.stderr)
        outputs = exported.read_text() if exported.exists() else ""
    return {"log": "".join(log), "tegrastats": "".join(power), "outputs": outputs}


def _describe_board() -> dict[str, Any]:
    def first_line(path: str) -> str | None:
        return Path(path).read_text(errors="replace").split("\n")[0].strip("\0 ") if os.access(path, os.R_OK) else None

    nvpmodel = shutil.which("nvpmodel", path=_PROGRAMS)
    answer = subprocess.run([nvpmodel, "-q"], capture_output=True, errors="replace").stdout if nvpmodel else ""
    modes = [line.partition(":")[2].strip() for line in answer.splitlines() if "Power Mode" in line]
    toolkit = Path("/usr/local/cuda")
    return {
        "board": first_line("/proc/device-tree/model") or f"{platform.system()} {platform.machine()}",
        "power_mode": modes[0] if modes else None,
        "versions": {
            "python": platform.python_version(),
            "numpy": np.__version__,
            "numba": numba.__version__,
            "cuda": toolkit.resolve().name if toolkit.exists() else None,
            "l4t": first_line("/etc/nv_tegra_release"),
        },
    }
