"""Whole commands: from the command line and from Python, small and large, and how their time grows."""

import os
import shlex
import subprocess
import sys
import time
import uuid
from importlib import resources

import numpy as np
import onnx

from benchmarks.corpus import MODELS
from benchmarks.speed.shapes import chain
from benchmarks.speed.timing import CORPUS, RESNET, header, row

# A command's one Python call is timed from within. Memory is reported from there too, since the figure that the kernel
# keeps for a child starts from its parent's.
SCRIPT = """
import atexit, contextlib, sys, time, bittrue, bittrue.cli
shown, seconds = bittrue.show_progress if sys.argv[1] != "--help" else None, [0.0]
@contextlib.contextmanager
def timed():
    start = time.perf_counter()
    with shown():
        yield
    seconds[0] = time.perf_counter() - start
bittrue.show_progress = timed
atexit.register(lambda: sys.stderr.write(f"Call: {seconds[0]} " + open("/proc/self/status").read()))
bittrue.cli.main()
"""
COMMANDS = {
    "inspect": "inspect {model}",
    "quantize": "quantize {model} {calib} -o p.bt",
    "simulate": "simulate {model} {calib} --data {data}",
    "simulate, from a Program": "simulate p.bt --data {data}",
    "simulate --report": "simulate {model} {calib} --data {data} --report r.html",
    "sweep --bits 2..16": "sweep {model} {calib} --data {data} --bits 2..16",
    "search": "search {model} {calib} --data {data} --max-drop 1 -o s.bt",
    "finetune": "finetune p.bt --train {train} --data {data} --epochs 1 -o f.bt",
    "approximate": "approximate {model} --method chebnet --order 2 -o a.onnx",
    "check": "check p.bt --data {data} --limit {few}",
    "export": "export p.bt --to qonnx -o q.onnx",
    "verilog": "verilog p.bt -o design",
}


def run(line, folder, **environment):
    """Seconds for the whole process and for its Python call, and the peak in MB. No earlier result is reused."""
    environment = os.environ | {"BITTRUE_CACHE": str(folder / uuid.uuid4().hex)} | environment
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, *shlex.split(line)], env=environment, cwd=folder, capture_output=True, text=True
    )
    if done.returncode > 1 or "Traceback" in done.stderr:
        sys.exit(f"{line}\n{done.stderr}")
    call, peak = (float(done.stderr.partition(key)[2].split()[0]) for key in ("Call:", "VmHWM:"))
    return time.perf_counter() - start, call, peak / 1024


def job(model, data, train, few, **options):
    model, data, train = (shlex.quote(str(path)) for path in (model, data, train))
    calib = " ".join([f"--calib {train}", *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())])
    return {"model": model, "data": data, "train": train, "calib": calib, "few": few}


def commands(folder):
    demo, sets = resources.files("bittrue.demo"), CORPUS / "datasets"
    small = job(demo / "fashion.onnx", demo / "test.npz", demo / "train.npz", 100, scale="1/255")
    files = (CORPUS / f"models/{RESNET}.onnx", sets / "cifar10_test.npz", sets / "cifar10_train.npz")
    large = job(*files, 100, **MODELS[RESNET].preprocessing)
    header("Two threads", "Demo, s", "Its call, s", "ResNet-20, s", "Its call, s", "Its peak, MB")
    row("`--help`", f"{run('--help', folder)[0]:.2f}", *[""] * 4)
    first = run(COMMANDS["simulate"].format(**small), folder, NUMBA_CACHE_DIR=str(folder / "kernels"))
    row("First ever `simulate`, compiling included", f"{first[0]:.1f}", f"{first[1]:.1f}", *[""] * 3)
    for place in ("small", "large"):
        (folder / place).mkdir()
    for name, line in COMMANDS.items():
        little, big = run(line.format(**small), folder / "small"), run(line.format(**large), folder / "large")
        row(f"`{name}`", *(f"{seconds:.1f}" for seconds in (*little[:2], *big[:2])), big[2])


def growth(folder):
    """Each command's Python call, on a plain chain of convolutions."""
    rng, jobs = np.random.default_rng(0), []
    for layers, samples in ((8, 2000), (80, 2000), (8, 20000)):
        (place := folder / f"{layers}-{samples}").mkdir()
        onnx.save(chain((3, 12, 12), *[(16, 3)] * layers), place / "m.onnx")
        for name in ("test", "train"):
            np.savez(
                place / name, x=rng.integers(0, 256, (samples, 3, 12, 12), np.uint8), y=rng.integers(0, 10, samples)
            )
        jobs.append((place, job("m.onnx", "test.npz", "train.npz", samples // 20, scale="1/255")))
    header("Two threads", "8 layers and 2,000 samples, s", "Ten times the layers", "Ten times the data")
    for name, line in COMMANDS.items():
        _, base, *others = (run(line.format(**fields), place)[1] for place, fields in [jobs[0], *jobs])  # warmed up
        row(f"`{name}`", f"{base:.2f}", *(f"{seconds / base:.1f}x" for seconds in others))
