"""What test_cuda.py runs in a process of its own, since numba chooses the CUDA simulator as it is imported."""

import sys

import numpy as np
import pytest

import bittrue
from bittrue.golden import gpu
from bittrue.golden.model import list_calls
from bittrue.graphs.rounding import Rounding
from tests.golden.cases import count_mismatches, edge_programs, random_programs
from tests.golden.test_cuda import KERNELS
from tests.networks import Net
from tests.programs import random_program, random_samples

RANDOM = list(random_programs(140))


@pytest.mark.parametrize("number", range(len(RANDOM)))
def test_every_primitive_and_format(number):
    assert count_mismatches(RANDOM[number], 2) == 0


def test_those_reach_every_kernel_and_format():
    steps = [step for program in RANDOM for step in program.steps]
    called = {call.kernel for program in RANDOM for tuned in (False, True) for call in list_calls(program, tuned)}
    assert called == KERNELS - {"clear", "convert"}
    assert {step.requantizer.rounding for step in steps} == set(Rounding)
    assert {type(step.weight_format).__name__ for step in steps} >= {"Fixed", "Minifloat", "Scaled", "Signs"}
    assert {type(step.format).__name__ for step in steps} == {"Fixed", "Minifloat", "Scaled"}
    assert any(step.format.wrap for step in steps)
    registers = [r for step in steps if step.datapath for r in (step.datapath.accumulator, step.datapath.products) if r]
    assert {(bool(r.format.precision), r.format.wrap) for r in registers} == {(0, 0), (0, 1), (1, 0)}


@pytest.mark.parametrize("program", edge_programs())
def test_the_kernels_whose_threads_work_together(program):
    assert {"tiled_conv", "chebyshev_rounds"} & {call.kernel for call in list_calls(program, tuned=True)}
    assert count_mismatches(program, 2) == 0


def test_batches_of_any_size_give_the_same_and_only_outputs_leave_the_device(monkeypatch):
    program = next(p for p in RANDOM if len(p.steps) == 3 and len(p.outputs) == 1)
    golden, samples, fetched, get = bittrue.Golden(program, "cuda"), random_samples(program, 5), [], gpu.Gpu.get
    golden.batch_size = 2
    monkeypatch.setattr(gpu.Gpu, "get", lambda self, buffer: fetched.append(buffer) or get(self, buffer))
    np.testing.assert_equal(golden.run(samples), bittrue.Golden(program).run(samples))
    assert len(fetched) == 3
    [empty] = golden.run({name: x[:0] for name, x in samples.items()}).values()
    assert len(empty) == 0


def test_a_gpu_without_dp4a_takes_the_plain_kernels(monkeypatch):
    monkeypatch.setattr(gpu.Gpu, "has_dp4a", False)
    assert not any(call.types for call in bittrue.Golden(edge_programs()[0], "cuda").network.calls)


def test_a_gpu_out_of_memory_is_a_clear_error(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY")

    program = random_program(0)
    monkeypatch.setattr(gpu.Gpu, "empty", refuse)
    with pytest.raises(bittrue.InputError, match="GPU is out of memory"):
        bittrue.Golden(program, "cuda").run(random_samples(program, 1))


@pytest.mark.parametrize("job", ["simulate", "check", "sweep", "search"])
def test_each_command_really_runs_on_it(job, monkeypatch, tmp_path):
    monkeypatch.setenv("BITTRUE_CACHE", str(tmp_path))
    net = Net()
    model, x = net.model(net.MatMul(net.input(3), net.random(3, 1))), net.samples(8)["x"]
    data = x if job == "check" else (x, (x[:, 0] > 0).astype(int))
    options = {"sweep": {"bits": "4,12"}, "search": {"max_drop": 100, "strategy": "groups"}}.get(job, {})
    launched, bind = [], gpu.Gpu.bind
    monkeypatch.setattr(gpu.Gpu, "bind", lambda self, *call: launched.append(call[0]) or bind(self, *call))
    right = getattr(bittrue, job)(model, data, x, threads=2, **options)  # which also fills the cache of trials
    assert not launched
    result = getattr(bittrue, job)(model, data, x, threads=2, backend="cuda", **options)
    assert "direct_conv" in launched
    if job == "check":
        assert (result.values, result.mismatches, result.device) == (right.values, 0, "numba's CUDA simulator")
    else:
        assert result == right


def test_a_packed_folder_runs_the_tuned_kernels(tmp_path, monkeypatch):
    from bittrue.golden import board

    program = edge_programs()[3]
    bittrue.pack_jetson(program, random_samples(program, 3), tmp_path)
    monkeypatch.setattr(sys, "argv", ["run.py", "--seconds=0", "--batch=2"])
    monkeypatch.setattr(board, "_PROGRAMS", str(tmp_path))
    board.main(tmp_path)
    [run] = bittrue.read_jetson(tmp_path / "run.json").runs
    assert (run.kind, run.batch, run.details["kernels"]) == ("golden on simulated CUDA", 2, "tuned")
    [side] = bittrue.compare_jetson(program, tmp_path / "run.json").runs
    assert (side.values, side.mismatches, side.latency_ms.basis) == (3 * 9 * 33, 0, "simulated")
