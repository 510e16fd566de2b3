"""The fast engine against the golden model and against Python's own integers, on every instruction set."""

import itertools
import os
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bittrue
from bittrue.graphs.formats import Fixed, parse_format
from bittrue.graphs.ops import Conv, Move, Pool, Sum, Window
from bittrue.graphs.program import Requantizer, Step
from bittrue.graphs.rounding import Rounding
from bittrue.sim.engine.machine import compile_machine
from bittrue.sim.engine.schedule import steps_apart
from bittrue.sim.engine.vectors import INSTRUCTION_SETS, available_instruction_sets
from tests.networks import Net, run_both
from tests.programs import ALL_KINDS, program_of, programs, random_program, random_samples, source


@pytest.fixture(params=INSTRUCTION_SETS, scope="module")
def isa(request):
    """One that this CPU lacks still has its tiles' shapes tested, with portable arithmetic."""
    if request.param in available_instruction_sets():
        yield request.param
        return
    shapes, name = INSTRUCTION_SETS[request.param], f"shaped_as_{request.param}"
    with pytest.MonkeyPatch.context() as patch:
        stand_in = replace(INSTRUCTION_SETS["portable"], lanes=shapes.lanes, pixels=shapes.pixels)
        patch.setitem(INSTRUCTION_SETS, name, stand_in)
        yield name


def dense(weights, format="u8", shift=0):
    weights, wide = np.array(weights), Fixed(32)
    x = source((1, 1, weights.shape[1]), format)
    requantizer = Requantizer(wide.low, wide.high, np.full((1, 1, 1), shift))
    return program_of([x], Step("y", Conv(weights[:, None, None]), (x.tensor,), requantizer, wide, weight_format=wide))


def codes(program, x, isa):
    return bittrue.Simulator(program, instruction_set=isa).trace(np.array(x))["y"].reshape(len(x), -1).tolist()


@settings(max_examples=250)
@given(programs(ALL_KINDS, max_channels=70), st.integers(1, 40), st.integers(1, 3))
def test_equals_golden(isa, program, count, threads):
    samples, simulator = random_samples(program, count), bittrue.Simulator(program, threads, isa)
    np.testing.assert_equal(simulator.trace(samples), bittrue.Golden(program).trace(samples))
    np.testing.assert_equal(simulator.run(samples), bittrue.Golden(program).run(samples))  # with space reused


def test_byte_products_do_not_saturate(isa):
    assert codes(dense([[127, 127], [-128, -128]]), [[255, 255]], isa) == [[64770, -65280]]


@settings(max_examples=400)
@given(
    st.sampled_from(["u8", "s8", "u4", "u7", "s11", "u14", "s16", "u16", "u19", "s24"]),
    st.sampled_from([1, 6, 30, 64, 90, 500, 3000, 9000, 10**6]),
    st.sampled_from([0, 0, 8, 16]),
    st.integers(1, 300),
    st.integers(1, 20),
    st.integers(0, 2**32),
)
def test_the_inputs_that_make_each_sum_extreme(isa, format, spread, zeros, inputs, outputs, seed):
    """They take every partial sum to its limit too, which random ones never do."""
    weights = np.random.default_rng(seed).normal(0, spread, (outputs, inputs)).round().astype(np.int64)
    weights = (weights.clip(-128, 127) if spread < 1000 else weights) << zeros * (spread < 1000)
    largest = int(np.abs(weights).sum(axis=1).max()) << int(format[1:])
    program = dense(weights, format, shift := max(largest.bit_length() - 31, 0))
    tensor = program.inputs[0].tensor
    x = np.where(np.concatenate([weights > 0, weights < 0]), tensor.high, tensor.low)
    assert codes(program, x, isa) == [[round(Fraction(v, 2**shift)) for v in row] for row in (x @ weights.T).tolist()]


def test_weights_whose_low_bytes_are_all_zero(isa):
    assert codes(dense(np.full((40, 3), 512)), [[1, 2, 3]], isa) == [[3072] * 40]


@pytest.mark.parametrize("rounding", [mode for mode in Rounding if mode is not Rounding.STOCHASTIC])
@pytest.mark.parametrize("gain", [2**5 - 1, 2**14 - 1, 2**14, 2**15 - 1, 2**40 + 1])
def test_minifloat_rounding_around_the_limit_of_32_bits(isa, rounding, gain):
    x, format = source((1, 1, 1), "s17"), parse_format("e4m3")
    requantizer = Requantizer(format.low, format.high, np.full((1, 1, 1), gain.bit_length() - 1), rounding=rounding)
    program = program_of([x], Step("y", Sum(np.array([[gain]])), (x.tensor,), requantizer, format))
    samples = np.arange(-(2**16), 2**16)[:, None]
    np.testing.assert_equal(bittrue.Simulator(program, 1, isa).trace(samples), bittrue.Golden(program).trace(samples))


def test_sums_past_32_bits(isa):
    count = 70_001
    assert codes(dense(np.full((1, count), -128), shift=1), np.full((1, count), 255), isa) == [[-64 * 255 * count]]


def test_wide_operands_never_pass_through_a_float(isa):
    x, w = [2**31 - 1, -(2**31), 3], [2**24 + 1, 2**24 + 1, 5]
    assert codes(dense([w], "s32"), [x], isa) == [[sum(a * b for a, b in zip(x, w, strict=True))]]
    assert codes(dense([[32767, -32768]], "s16"), [[32767, -32768]], isa) == [[32767**2 + 32768**2]]


@pytest.mark.parametrize("shift", [12, 15, 16, 17, 18, 19])
def test_ties_in_sums_too_large_for_float32(isa, shift):
    x, half = source((1, 1, 1), "u8"), 1 << shift - 1
    for bias in (201 * half - 128, 203 * half - 128, -201 * half - 128):
        requantizer = Requantizer(-128, 127, np.full((1, 1, 1), shift))
        step = Step("y", Sum(np.array([[1]])), (x.tensor,), requantizer, Fixed(8), bias=np.full((1, 1, 1), bias))
        right = [[round(Fraction(bias + code, 2 * half))] for code in range(256)]
        assert codes(program_of([x], step), np.arange(256)[:, None], isa) == right


def test_a_concatenation_that_rescales_its_parts(isa):
    a, b = source((3, 5, 21), "u8", "a"), source((3, 5, 7), "s12", "b")
    index = np.concatenate([np.arange(315).reshape(3, 5, 21), 315 + np.arange(105).reshape(3, 5, 7)], axis=2)
    requantizer = Requantizer(-128, 127, shift=np.repeat([1, 4], [21, 7])[None, None])
    step = Step("y", Move.picking(index + 1, [315, 105]), (a.tensor, b.tensor), requantizer, Fixed(8))
    samples = random_samples(program := program_of([a, b], step), 9)
    right = np.rint(np.concatenate([samples["a"] / 2, samples["b"] / 16], axis=3)).clip(-128, 127)
    np.testing.assert_array_equal(bittrue.Simulator(program, 1, isa).trace(samples)["y"], right)


def test_layers_that_are_folded_or_summed_in_two_goes(isa):
    net = Net()
    x = net.input(3, 9, 12)
    for inputs, outputs in itertools.pairwise([3, 16, 16, 8, 8, 3, 21]):
        x = net.Relu(net.Conv(x, net.random(outputs, inputs, 3, 3), net.random(outputs), pads=[1] * 4))
    program = bittrue.quantize(net.model(net.GlobalAveragePool(x)), samples := net.samples(11), weights="s8")
    np.testing.assert_equal(bittrue.Simulator(program, 1, isa).trace(samples), bittrue.Golden(program).trace(samples))


def test_large_dense_layers_beside_large_maps():
    net = Net()
    image = net.Reshape(net.Tanh(net.MatMul(net.input(600), net.random(600, 4096))), [-1, 1, 64, 64])
    model = net.model(net.Conv(image, net.random(9, 1, 1, 1)))
    program = bittrue.quantize(model, net.samples(4), weights="s8", method="ristretto")
    assert steps_apart(program)
    run_both(program, net.samples(70))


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
