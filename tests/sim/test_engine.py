"""The fast engine against the golden model and against Python's own integers, on every instruction set."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bittrue
from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import Conv, Pool, Window
from bittrue.graphs.program import Requantizer, Step
from bittrue.sim.engine.machine import compile_machine
from bittrue.sim.engine.vectors import INSTRUCTION_SETS, available_instruction_sets
from tests.programs import program_of, programs, random_program, random_samples, source


@pytest.fixture(params=INSTRUCTION_SETS, scope="module")
def isa(request):
    if request.param not in available_instruction_sets():
        pytest.skip(f"this CPU has no {request.param}")
    return request.param


def dense(weights, format="u8", shift=0):
    weights, wide = np.array(weights), Fixed(32)
    x = source((1, 1, weights.shape[1]), format)
    requantizer = Requantizer(wide.low, wide.high, np.full((1, 1, 1), shift))
    return program_of([x], Step("y", Conv(weights[:, None, None]), (x.tensor,), requantizer, wide, weight_format=wide))


def codes(program, x, isa):
    return bittrue.Simulator(program, instruction_set=isa).trace(np.array(x))["y"].reshape(len(x), -1).tolist()


@settings(max_examples=250)
@given(programs(max_channels=40), st.integers(1, 40), st.integers(1, 3))
def test_equals_golden(isa, program, count, threads):
    samples, simulator = random_samples(program, count), bittrue.Simulator(program, threads, isa)
    np.testing.assert_equal(simulator.trace(samples), bittrue.Golden(program).trace(samples))
    np.testing.assert_equal(simulator.run(samples), bittrue.Golden(program).run(samples))  # with space reused


def test_byte_products_do_not_saturate(isa):
    assert codes(dense([[127, 127], [-128, -128]]), [[255, 255]], isa) == [[64770, -65280]]


def test_sums_past_32_bits(isa):
    count = 70_001
    assert codes(dense(np.full((1, count), -128), shift=1), np.full((1, count), 255), isa) == [[-64 * 255 * count]]


def test_wide_operands_never_pass_through_a_float(isa):
    x, w = [2**31 - 1, -(2**31), 3], [2**24 + 1, 2**24 + 1, 5]
    assert codes(dense([w], "s32"), [x], isa) == [[sum(a * b for a, b in zip(x, w, strict=True))]]
    assert codes(dense([[32767, -32768]], "s16"), [[32767, -32768]], isa) == [[32767**2 + 32768**2]]


def test_a_maximum_of_32_bit_codes(isa):
    x = source((1, 2, 1), "s32")
    step = Step("y", Pool("max", Window((1, 2))), (x.tensor,), Requantizer(-(2**31), 2**31 - 1), Fixed(32))
    assert codes(program_of([x], step), [[-(2**31), 2**31 - 1], [-1, -(2**31)]], isa) == [[2**31 - 1], [-1]]


def test_threads_and_batches_change_nothing():
    program = random_program(3, kinds=("conv",), max_size=30, max_channels=40)
    x = random_samples(program, 3000)["x"]
    whole = bittrue.Simulator(program, threads=1).run(x)
    np.testing.assert_equal(bittrue.Simulator(program, threads=5).run(x), whole)
    for part in (slice(0), slice(1), slice(7, 40)):
        np.testing.assert_equal(bittrue.Simulator(program).run(x[part]), {name: y[part] for name, y in whole.items()})


@pytest.mark.parametrize(("cpu", "features", "expected"), [("haswell", "+avx2", "avx2"), ("generic", "", "portable")])
def test_a_plainer_cpu_gets_its_own_path_and_a_second_process_compiles_nothing(cpu, features, expected, tmp_path):
    if expected not in available_instruction_sets():
        pytest.skip(f"this CPU has no {expected}")
    script = """if True:
        import sys, bittrue
        from bittrue.sim.engine.machine import compile_machine
        from tests.networks import random_network, run_both
        network = random_network(2)
        run_both(program := bittrue.quantize(network.model, network.samples, bits=int(sys.argv[1])), network.samples)
        isa = bittrue.Simulator(program).instruction_set
        print(isa, sum(compile_machine(isa).stats.cache_misses.values()))
    """
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    runs = [
        subprocess.check_output([sys.executable, "-c", script, bits], env=environment, text=True)
        for bits in ("8", "13")
    ]
    assert [run.split() for run in runs] == [[expected, "1"], [expected, "0"]]


def test_one_compilation_serves_all(isa):
    assert len(compile_machine(isa).signatures) == 1


@pytest.mark.parametrize(
    ("x", "message"), [([[256, 0]], "whole numbers from 0 to 255"), ([[0.5, 0]], "holds 0.5"), ([[np.nan, 0]], "NaN")]
)
def test_samples_that_are_not_codes(x, message):
    with pytest.raises(bittrue.InputError, match=message):
        bittrue.Simulator(dense([[1, 1]])).run(np.array(x))
