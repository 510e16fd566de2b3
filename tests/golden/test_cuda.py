"""The CUDA backend as far as it can be tested without a GPU: simulated, compiled and assembled."""

import inspect
import os
import re
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest

import bittrue
from bittrue.golden import kernels, model, runner, tuned_kernels, wide_kernels
from tests.golden.cases import edge_programs, random_programs

pytestmark = pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the cuda extra")

ROOT = Path(__file__).parents[2]
KERNELS = {"tiled_conv", "chebyshev_rounds"} | {
    name
    for module in (kernels, wide_kernels, tuned_kernels)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if "stride" in inspect.signature(function).parameters
}


def simulated(*arguments):
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    return done.stdout


def test_under_the_simulator():
    overflows = "error::RuntimeWarning"  # of numpy's narrow scalars, where a real thread might wrap
    assert " passed" in simulated(
        "pytest", "-q", "-W", overflows, "-p", "no:cacheprovider", "tests/golden/simulated.py"
    )


def test_the_check_for_a_real_gpu_runs():
    rows = re.findall(r"^\| ([\w, -]+) \| 0 \|", simulated("benchmarks.gpu", "--tiny"), re.MULTILINE)
    assert rows == ["LeNet", "ResNet-18", "AUTOMAP, Chebyshev"]


@pytest.mark.parametrize("job", ["simulate", "check", "sweep", "search"])
def test_without_a_gpu_it_is_an_error_before_any_work(job):
    from numba import cuda

    if cuda.is_available():
        pytest.skip("there is a GPU")
    with pytest.raises(bittrue.InputError, match=r"finds no NVIDIA GPU.*choose another --backend"):
        getattr(bittrue, job)("absent.onnx", "absent.npz", backend="cuda", **{"max_drop": 1} if job == "search" else {})


@pytest.fixture(scope="module")
def launches():
    """Each CUDA function with its name, the types of one launch, and all the sizes that it was launched at."""
    from bittrue.golden import gpu

    found = {}

    class Recorder(runner.Cpu):
        def bind(self, kernel, arguments):
            assert all(x.flags.c_contiguous and x.size for x in arguments if isinstance(x, np.ndarray)), kernel
            function, arguments, blocks, threads = gpu.configure(kernel, arguments)
            found.setdefault(function, (kernel, tuple(map(numba.typeof, arguments)), []))[2].append((blocks, threads))

    for program in [*random_programs(140), *edge_programs()]:
        for tuned in (False, True):
            runner.Batch(runner.Network(model.list_calls(program, tuned), model.input_shapes(program), Recorder()), 3)
    return found


@pytest.mark.parametrize("capability", [(7, 2), (8, 7), (9, 0)], ids=["Xavier", "Orin", "Hopper"])
def test_every_kernel_assembles(launches, capability, tmp_path, monkeypatch):
    from numba import cuda

    try:
        [ptxas] = (file.locate() for file in metadata.files("nvidia-cuda-nvcc-cu12") if file.stem == "ptxas")
    except metadata.PackageNotFoundError:
        pytest.skip("needs CUDA 12, from the cuda extra: CUDA 13 has dropped the Xavier")
    # Device functions ask which GPU they are compiled for.
    monkeypatch.setattr(cuda.dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=(7, 2)))
    assert {name for name, _, _ in launches.values()} == KERNELS
    for function, (name, types, sizes) in launches.items():
        ptx, _ = cuda.compile_ptx(function.py_func, types, cc=capability)
        (path := tmp_path / f"{name}.ptx").write_text(ptx)
        command = [ptxas, "--verbose", "--gpu-name=sm_{}{}".format(*capability), path, "-o", tmp_path / "cubin"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        registers = int(re.search(r"Used (\d+) registers", done.stderr)[1])
        assert all(0 < blocks < 2**31 and threads * registers <= 2**15 for blocks, threads in sizes), name
        assert ("dp4a.u32.s32" in ptx) == (name == "tiled_conv")
        # Integers that turn into floats on the way, as uint64 beside int64 does, would be exact only when small.
        assert "float" in str(types) or not re.search(r"\.f(32|64)", ptx), name
        assert not re.search(r"\.approx|__internal_accurate_pow", ptx), name
        if name == "tiled_conv":
            assert " 0 bytes stack frame" in done.stderr  # the sums stay in registers
