"""The commands, and other people's networks."""

import json
import subprocess
import sys

import numpy as np
import pytest

import bittrue
from bittrue.hdl.planner import plan
from tests.hdl.circuits import small_cnn
from tests.programs import random_samples


def run(*arguments):
    return subprocess.run([sys.executable, "-m", "bittrue", *map(str, arguments)], capture_output=True, text=True)


def test_exit_statuses_and_json(tmp_path):
    model, design, data = tmp_path / "model.bt", tmp_path / "design", tmp_path / "data.npz"
    small_cnn().save(model)
    np.savez(data, **random_samples(small_cnn(), 5))
    refused = run("verilog", model, "-o", design, "--multipliers", 1)
    assert refused.returncode == 2 and "at least 2 multipliers" in refused.stderr and not design.exists()

    written = json.loads(run("verilog", model, "-o", design, "--multipliers", 4, "--json").stdout)
    assert written.keys() >= {"top", "macs", "multipliers", "cycles_per_frame", "latency_cycles", "memory_bits"}
    passed = run("cosim", design, "--data", data, "--frames", 3, "--json")
    measured = json.loads(passed.stdout)
    assert (passed.returncode, measured["frames"], measured["mismatches"]) == (0, 3, 0)
    assert all(measured[key] == written[key] for key in ("cycles_per_frame", "latency_cycles"))

    weights = design / "rtl/network_l2_dense_weights.hex"
    weights.write_text("7f\n" * len(weights.read_text().split()))
    failed = run("cosim", design, "--simulator", "icarus")
    assert failed.returncode == 1 and "In layer 'dense'" in failed.stdout and "Waveform:" in failed.stdout


def test_lenet(corpus, tmp_path):
    model, data = corpus / "models/lenet_caffe.onnx", corpus / "datasets"
    options = ("--scale", "1/256", "--calib", data / "mnist_train.npz", "--multipliers", 64, "--json")
    predicted = json.loads(run("verilog", model, "-o", tmp_path, *options).stdout)
    measured = json.loads(run("cosim", tmp_path, "--data", data / "mnist_test.npz", "--frames", 20, "--json").stdout)
    assert (measured["frames"], measured["mismatches"]) == (20, 0)
    assert measured["cycles_per_frame"] == predicted["cycles_per_frame"]


@pytest.mark.parametrize(
    ("model", "data", "budget"),
    [
        ("mnist8_cntk", "mnist", 32),
        ("resnet8_cifar10_tf2onnx_nhwc", "cifar10", 100),
        ("resnet20_cifar10_torch", "cifar10", 256),
    ],
)
def test_the_plan_keeps_multipliers_busy(corpus, model, data, budget):
    calib = corpus / f"datasets/{data}_test.npz"
    program = bittrue.quantize(corpus / f"models/{model}.onnx", calib, calib_samples=16, scale="1/255")
    assert program.macs / (budget * plan(program, multipliers=budget).period) >= 0.85
