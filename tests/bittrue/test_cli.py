"""The command line, and the package as it is installed."""

import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from importlib import metadata, resources
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.networks import Net

DEMO = resources.files("bittrue.demo")
MODEL, DATA = DEMO / "fashion.onnx", ["--data", DEMO / "test.npz", "--limit", "50"]
CALIB = ["--calib", DEMO / "train.npz", "--calib-samples", "16", "--scale", "1/255"]


def bittrue(*arguments, status=0, **options):
    done = subprocess.run([sys.executable, "-m", "bittrue", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def as_json(*arguments, **options):
    return json.loads(bittrue(*arguments, "--json", **options).stdout, parse_constant=pytest.fail)


def test_json_has_the_documented_keys_and_a_program_scores_as_its_model(tmp_path):
    direct = as_json("simulate", MODEL, *DATA, *CALIB, "--bits", "5")
    assert direct.keys() >= {"samples", "metric", "float", "quantized", "drop", "drop_interval", "mean_weight_bits"}
    assert direct["layers"][0].keys() >= {"name", "weights", "activations", "accumulator", "sqnr_db", "saturated"}
    bittrue("quantize", MODEL, *CALIB, "--bits", "5", "-o", program := tmp_path / "dé jà" / "p.bt")
    assert as_json("simulate", program, *DATA)["quantized"] == direct["quantized"]
    assert as_json("simulate", MODEL, *DATA, *CALIB[:2], "--plan", program.with_suffix(".toml")) == direct
    assert as_json("check", program, *DATA)["mismatches"] == 0
    for source in (MODEL, program):
        found = as_json("inspect", source)
        assert (found["parameters"], found["macs"], found["unsupported"]) == (7578, 343_840, [])


def test_unsupported_nodes_and_names_that_would_steer_a_terminal(tmp_path):
    net = Net()
    onnx.save(net.model(net.Cos(net.Sin(net.input(3), name="\x1b[2J[red]"))), tmp_path / "m.onnx")
    assert [node["operator"] for node in as_json("inspect", tmp_path / "m.onnx", status=1)["unsupported"]] == [
        "Sin",
        "Cos",
    ]
    assert "\\x1b[2J[red]" in bittrue("inspect", tmp_path / "m.onnx", status=1).stdout
    assert "Cos" in bittrue("simulate", tmp_path / "m.onnx", *DATA, status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "none.onnx"], "no file"),
        (["inspect", "cut.onnx"], "cut short"),
        (["inspect", "notes.bt"], "damaged or is not a bittrue Program"),
        (["simulate", MODEL, "--data", "none.npz"], "Cannot read none.npz"),
        (["simulate", MODEL, "--data", "nan.npy"], "NaN or infinity"),
        (["simulate", MODEL, "--data", "notes.bt"], "not a kind of data"),
        (["simulate", MODEL, *DATA, "--bits", "99"], "from 1 to 32"),
        (["simulate", MODEL, *DATA, "--backend", "tpu"], "no backend 'tpu'"),
        (["simulate", MODEL, *DATA, "--report", "notes.bt"], "did not write"),
        (["quantize", MODEL, "-o", "p.bt"], "--calib"),
        (["quantize", MODEL, *CALIB, "-o", "notes.bt"], "did not write"),
        (["quantize", MODEL, *CALIB, "-o", "notes.bt/p.bt"], "Cannot write"),
        (["sweep", MODEL, *DATA, "--bits", "9..2"], "not a width"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(arguments, message, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(MODEL.read_bytes()[:9000])
    (tmp_path / "notes.bt").write_text("mine")
    np.save(tmp_path / "nan.npy", np.full((9, 28, 28), np.nan))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = bittrue(*arguments, status=2, cwd=tmp_path)
    assert message in done.stderr
    assert not done.stdout
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_progress_goes_to_a_terminal_and_not_into_the_json():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "bittrue", "simulate", MODEL, *DATA, *CALIB, "--json"]
    shown = b""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env={**os.environ, "TERM": "xterm"}
    ) as process:
        os.close(theirs)
        with pytest.raises(OSError, match="Input/output"):  # how a terminal says that the other end has closed
            while True:
                shown += os.read(ours, 4096)
        assert json.load(process.stdout)["samples"] == 50
    os.close(ours)
    assert b"Simulating" in shown


def test_help_cuts_no_summary_short_and_the_release_is_shown():
    listed = bittrue("--help").stdout.partition("Commands:")[2]
    assert listed.split()[0] == "demo"
    assert "..." not in listed
    assert bittrue("--version").stdout == f"bittrue {metadata.version('bittrue')}\n"


def test_blas_is_told_not_to_spin_before_it_is_loaded():
    report = "print('numpy' in sys.modules, os.environ['OPENBLAS_THREAD_TIMEOUT'])"
    script = f"import os, sys; from bittrue import cli; cli.app = lambda prog_name: {report}; cli.main()"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS")}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "False 4\n"


def test_an_interrupted_sweep_says_that_it_resumes(tmp_path):
    command = [sys.executable, "-m", "bittrue", "sweep", MODEL, *DATA, *CALIB, "--scheme", "all", "--csv", "table.csv"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env={**os.environ, "BITTRUE_CACHE": str(tmp_path / "cache")},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        while process.poll() is None and not any(tmp_path.glob("cache/trials/*.json")):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "Interrupted. Run the same command again to resume.\n"
    assert process.returncode == 130
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_new_weights_and_a_full_temporary_folder(tmp_path):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    net = Net()
    onnx.save(net.model(net.Gemm(net.input(4), net.random(3, 4), transB=1)), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", net.random(16, 4))
    write = ["verilog", "m.onnx", "--calib", "x.npy", "-o", "design"]
    bittrue(*write, "--load-weights", cwd=tmp_path)
    assert bittrue(*write, "--weights-only", cwd=tmp_path).stdout.startswith("The new weights fit.")
    full = bittrue("synth", "design", "--target", "xc7", status=2, cwd=tmp_path, preexec_fn=fill_the_disk)
    assert "TMPDIR" in full.stderr
    (tmp_path / "design/rtl/network_top.v").write_text("// another release's")
    assert "leave out --weights-only" in bittrue(*write, "--weights-only", status=2, cwd=tmp_path).stderr


def test_the_demo_runs_from_a_wheel(tmp_path):
    root, source = Path(__file__).parents[2], tmp_path / "source"
    shutil.copytree(
        root, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "bittrue-demo")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source], check=True, capture_output=True
    )
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        packed = {Path(name) for name in archive.namelist()}
    for folder in ("bittrue", "golden", "graphs", "hdl", "sim"):
        files = (path.relative_to(source) for path in (source / folder).rglob("*") if path.is_file())
        assert {path if folder == "bittrue" else "bittrue" / path for path in files} <= packed
    assert wheel.stat().st_size < 2_000_000
    result = as_json("demo", cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
    assert list((tmp_path / "site/bittrue/sim/engine").rglob("*.nbi")), "the wheel's own code must be what ran"
    assert result["accuracy"]["8"]["quantized"] >= 88
    assert (result["accuracy"]["8"]["samples"], result["cosim"]["mismatches"]) == (2000, 0)
