"""Packing, running the folder as a board would, and comparing."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from importlib import resources

import numpy as np
import onnx
import pytest
from filelock import FileLock

import bittrue
from bittrue.graphs.files import cache_folder
from tests.networks import run_onnx
from tests.programs import random_program, random_samples

DEMO = resources.files("bittrue.demo")
PACKING = {"scale": "1/255", "calib_samples": 32}

# Stand-ins for the board's programs. This trtexec runs the export in onnxruntime, and prints what release 10 does.
TEGRASTATS = """
import time
while True:
    print("RAM 900/7620MB CPU [7%@1728] VDD_IN 8000mW/8000mW VDD_SOC 1400mW/1400mW", flush=True)
    time.sleep(0.02)
"""
NVPMODEL = "print('NV Power Mode: 15W\\n0')"
TRTEXEC = """
import json, sys, time, numpy, onnx, onnxruntime
given = dict(argument[2:].partition("=")[::2] for argument in sys.argv[1:])
print("&&&& RUNNING TensorRT.trtexec [TensorRT v100700] # trtexec", *sys.argv[1:])
session = onnxruntime.InferenceSession(given["onnx"])
files = dict(pair.split(":") for pair in given["loadInputs"].split(","))
outputs = session.run(None, {x.name: numpy.fromfile(files[x.name], "f").reshape(x.shape) for x in session.get_inputs()})
rows = [{"name": y.name, "values": values.ravel().tolist()} for y, values in zip(session.get_outputs(), outputs)]
json.dump(rows, open(given["exportOutput"], "w"))
print("[I] Starting inference", flush=True)
time.sleep(1.5)
print("[I] Warmup completed 9 queries over 200 ms\\n[I] Throughput: 2000 qps")
print("[I] Latency: min = 0.4 ms, max = 0.6 ms, mean = 0.5 ms, median = 0.5 ms")
print("[I] === Profile (100 iterations ) ===\\n[I] Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer")
nodes = [node.name for node in onnx.load(given["onnx"]).graph.node]
print("[I] 30.00 0.3 0.3 100.0", " + ".join(name for name in nodes if "conv2" in name or "pool1/Quant" in name))
print("[I] 30.00 0.3 0.3 100.0 Total\\n&&&& PASSED TensorRT.trtexec")
"""


@pytest.fixture(scope="module")
def xavier_python():
    """Python 3.8 with numba 0.58, as on a stock Xavier, and nothing of bittrue. It is kept in the cache."""
    rattler, prefix = pytest.importorskip("rattler"), cache_folder() / "tools" / "python3.8"

    async def install():
        gateway, found = rattler.Gateway(cache_dir=prefix / "downloads"), rattler.VirtualPackage.detect()
        records = await rattler.solve(
            ["conda-forge"], ["python 3.8.*", "numba 0.58.*"], gateway, virtual_packages=found
        )
        await rattler.install(records, prefix, cache_dir=prefix / "downloads", show_progress=False)

    prefix.mkdir(parents=True, exist_ok=True)
    with FileLock(prefix / "lock"):
        if not (prefix / "installed").exists():
            asyncio.run(install())
            shutil.rmtree(prefix / "downloads")
            (prefix / "installed").touch()
    return prefix / "bin" / "python"


def run_board(python, folder, *arguments, **environment):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | environment
    command = [python, "-s", folder / "run.py", *arguments]
    return subprocess.run(command, cwd=folder.parent, env=clean, capture_output=True, text=True)


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "bittrue", "jetson", *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, xavier_python):
    """The demo, packed and run on the CPU of a board that has tegrastats and nvpmodel."""
    root = tmp_path_factory.mktemp("board")
    for name, source in {"tegrastats": TEGRASTATS, "nvpmodel": NVPMODEL, "trtexec": TRTEXEC}.items():
        (root / name).write_text(f"#!{sys.executable}\n{source}")
        (root / name).chmod(0o755)
    bittrue.pack_jetson(DEMO / "fashion.onnx", DEMO / "test.npz", root / "a folder", limit=5, **PACKING)
    done = run_board(xavier_python, root / "a folder", "--cpu", "--seconds=1.5", "--batch=2", PATH=str(root))
    assert done.returncode == 0, done.stderr
    return root / "a folder"


@pytest.fixture(scope="module")
def design(folder):
    return bittrue.write_verilog(bittrue.load(folder / "program.bt"), folder.parent / "design", clock_mhz=50)


def edited(folder, path, change):
    change(record := json.loads((folder / "run.json").read_text()))
    path.write_text(json.dumps(record))
    return path


def test_the_record_says_what_ran_and_how(folder):
    [run] = json.loads(command("read", folder / "run.json", "--json").stdout)["runs"]
    assert (run["kind"], run["batch"], run["power_w"]) == ("golden on CPU", 2, 8)
    assert run["throughput"] == pytest.approx(2000 / run["latency_ms"])
    assert run["details"]["python"].startswith("3.8.") and run["details"]["numba"].startswith("0.58.")
    assert (run["details"]["mode"], run["details"]["power mode"]) == ("cpu", "15W")
    assert list(run["layers_ms"]) == [step.name for step in bittrue.load(folder / "program.bt").steps]


def test_compare_accepts_it_and_fails_when_one_code_is_changed(folder, tmp_path):
    def change(record):
        next(iter(record["outputs"].values()))[4][7] += 1

    done = command("compare", folder / "program.bt", folder / "run.json")
    assert done.returncode == 0 and "0 mismatches in 50 output codes" in done.stdout
    done = command("compare", folder / "program.bt", edited(folder, tmp_path / "changed.json", change))
    assert done.returncode == 1 and "1 mismatches in 50 output codes" in done.stdout


@pytest.mark.parametrize("key", ["inputs", "outputs"])
@pytest.mark.parametrize("change", [list.clear, list.pop, lambda rows: rows[0].pop()])
def test_a_record_with_values_missing_is_refused(folder, tmp_path, key, change):
    path = edited(folder, tmp_path / "short.json", lambda record: change(next(iter(record[key].values()))))
    with pytest.raises(bittrue.InputError, match="from the board again"):
        bittrue.compare_jetson(folder / "program.bt", path)


def test_the_onnx_file_stands_for_its_program_only_with_the_same_options(folder):
    arguments = {"model": DEMO / "fashion.onnx", "runs": folder / "run.json", "data": DEMO / "test.npz", **PACKING}
    assert bittrue.compare_jetson(**arguments).values == 50
    with pytest.raises(bittrue.InputError, match="run of another Program"):
        bittrue.compare_jetson(**arguments, bits=7)


def test_the_wide_kernels_also_run_on_python_3_8(xavier_python, tmp_path):
    program = next(
        p
        for p in (random_program(seed, max_size=3, max_channels=3, exotic=True) for seed in range(99))
        if any(step.datapath for step in p.steps) and any(s.requantizer.rounding == "stochastic" for s in p.steps)
    )
    packing = bittrue.pack_jetson(program, random_samples(program, 3), tmp_path / "f")
    assert packing.export_error is None and "TensorRT is left out" in packing.notes[0]
    assert run_board(xavier_python, tmp_path / "f", "--cpu", "--seconds=0").returncode == 0
    result = bittrue.compare_jetson(program, tmp_path / "f" / "run.json")
    assert result.values and not result.mismatches


def test_the_script_never_falls_back_or_overwrites(folder, xavier_python):
    done = run_board(xavier_python, folder, NUMBA_DISABLE_CUDA="1")
    assert done.returncode == 2 and "no CUDA device" in done.stderr and "--cpu" in done.stderr
    done = run_board(xavier_python, folder, "--cpu", "-o", folder / "run.json")
    assert done.returncode == 2 and "exists" in done.stderr and not (folder / "run2.json").exists()


def test_numba_0_58_runs_the_tuned_kernels_in_its_simulator(xavier_python, tmp_path):
    from tests.golden.cases import edge_programs

    program = edge_programs()[3]
    bittrue.pack_jetson(program, random_samples(program, 1), tmp_path / "f")
    done = run_board(xavier_python, tmp_path / "f", "--seconds=0", "--no-tensorrt", NUMBA_ENABLE_CUDASIM="1")
    assert done.returncode == 0, done.stderr
    [side] = bittrue.compare_jetson(program, tmp_path / "f" / "run.json").runs
    assert (side.kind, side.values, side.mismatches) == ("golden on simulated CUDA", 9 * 33, 0)


def test_costs_beside_a_circuit(folder, design):
    result = bittrue.compare_jetson(folder / "program.bt", folder / "run.json", design=design.directory)
    [run], circuit = result.runs, result.accelerator
    assert (circuit.fps.value, circuit.latency_ms.value) == pytest.approx((design.fps, design.latency_cycles / 50e3))
    assert (circuit.fps.basis, circuit.energy_mj, run.energy_mj.basis) == ("estimated", None, "measured")
    assert run.energy_mj.value == pytest.approx(8000 / run.fps.value)
    assert [row.accelerator_ms.value for row in run.layers] == pytest.approx([x.cycles / 50e3 for x in design.layers])
    even = {"design": design.directory, "design_power": run.break_even_w.value}
    energy = bittrue.compare_jetson(folder / "program.bt", folder / "run.json", **even).accelerator.energy_mj
    assert (energy.value, energy.basis) == (pytest.approx(run.energy_mj.value), "estimated")


def test_simulated_cycles_and_the_circuit_of_another_program(folder, tmp_path):
    program = random_program(3, max_steps=1, max_size=2, max_channels=2)
    predicted = bittrue.write_verilog(program, tmp_path, clock_mhz=1)
    circuit = bittrue.compare_jetson(program, [], design=tmp_path, cosim=True).accelerator
    assert (circuit.fps.value, circuit.fps.basis) == (pytest.approx(predicted.fps), "simulated")
    with pytest.raises(bittrue.InputError, match="circuit of another Program"):
        bittrue.compare_jetson(folder / "program.bt", folder / "run.json", design=tmp_path)
    with pytest.raises(bittrue.InputError, match="Name its folder with --design"):
        bittrue.compare_jetson(program, [], design_power=1)


def test_logs_of_unknown_models_are_marked(folder, corpus):
    logs = [corpus / "jetson/trtexec/nano_resnet50.log", corpus / "jetson/tegrastats/nano.log"]
    timed, _ = bittrue.compare_jetson(folder / "program.bt", logs).runs
    assert (timed.tied, timed.values, timed.energy_mj.basis) == (False, 0, "estimated")
    assert timed.energy_mj.value == pytest.approx(4436.7 / (32 * 0.492028), rel=1e-4)
    assert "Nothing ties it to this model" in command("compare", folder / "program.bt", *logs).stdout


def test_tensorrt_in_a_record_and_in_files_of_its_own(folder, design, tmp_path, monkeypatch):
    from bittrue.golden import board

    monkeypatch.setattr(board, "_PROGRAMS", str(folder.parent))
    arguments = json.loads((folder / "network.json").read_text())["trtexec"]
    engine = board._run_tensorrt([str(folder.parent / "trtexec"), *arguments], folder, 1)
    record = edited(folder, tmp_path / "run.json", lambda record: record.update(tensorrt=engine))
    _, run = bittrue.compare_jetson(folder / "program.bt", record, design=design.directory).runs
    assert (run.tied, run.values, run.mismatches, run.latency_ms.value, run.energy_mj.value) == (True, 10, 0, 0.5, 4)
    assert [(row.layers, row.ms.value) for row in run.layers] == [(["conv2"], 0.3)] and run.layers[0].accelerator_ms
    assert run.allowed == pytest.approx(run.error + 0.1, abs=0.01)

    (folder / "trtexec.log").write_text(engine["log"])
    (folder / "outputs.json").write_text(engine["outputs"])
    log, outputs = bittrue.compare_jetson(folder / "program.bt", [folder / "trtexec.log", folder / "outputs.json"]).runs
    assert log.tied and outputs.error == run.error
    with pytest.raises(bittrue.InputError, match="run of another Program"):
        bittrue.compare_jetson(random_program(0), folder / "trtexec.log")
    with pytest.raises(bittrue.InputError, match="Put it in the packed folder"):
        bittrue.compare_jetson(folder / "program.bt", shutil.copy(folder / "outputs.json", tmp_path))
    [row] = json.loads(engine["outputs"])
    moved = row["values"][0] + max(map(abs, row["values"])) / 2
    for value, tolerance, wrong in ((moved, 0.1, 1), (moved, 0.7, 0), ("-nan", 0.7, 1)):
        (folder / "outputs.json").write_text(engine["outputs"].replace(str(row["values"][0]), str(value), 1))
        result = bittrue.compare_jetson(folder / "program.bt", folder / "outputs.json", tolerance=tolerance)
        assert result.mismatches == wrong


@pytest.mark.parametrize("options", [{}, {"bits": 12}, {"scheme": "scaled"}, {"act_bits": 6, "input": "u7"}])
def test_the_export_keeps_to_what_tensorrt_takes(tmp_path, options):
    data = DEMO / "test.npz"
    packing = bittrue.pack_jetson(DEMO / "fashion.onnx", data, tmp_path, **PACKING, **options)
    onnx.checker.check_model(model := onnx.load(next(tmp_path.glob("*.onnx"))), full_check=True)
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type.endswith("uantizeLinear"):
            assert constants[node.input[2]].dtype == np.int8 and not constants[node.input[2]].any()
            assert node.input[0] not in constants or constants[node.input[0]].dtype == np.float32
    assert sum(node.op_type == "QuantizeLinear" for node in model.graph.node) >= (1 if "bits" in options else 8)
    program = bittrue.load(tmp_path / "program.bt")
    [x] = bittrue.read_data(data, program, 50).values()
    [right], [got] = bittrue.Simulator(program).run(x).values(), run_onnx(model, {"input0": x.astype("f")}).values()
    errors = np.abs(got - right).max(axis=1) / np.abs(right).max(axis=1)
    assert errors[0] == pytest.approx(packing.export_error, abs=1e-4)
    assert errors.max() < 0.15
    if "act_bits" in options:  # seven bits lose nothing, and only the wide output is not rounded
        assert np.abs(got - right).max() <= program.steps[-1].scale / 2
