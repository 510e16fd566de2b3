import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bittrue
from bittrue.graphs.formats import Fixed
from bittrue.graphs.program_file import to_bytes
from tests.networks import Net, assert_follows_onnxruntime, networks, random_network, run_both, run_onnx, snr


@settings(max_examples=150)
@given(networks(), st.integers(2, 15))
def test_random_networks(network, bits):
    assert_follows_onnxruntime(network.model, network.samples, 55)
    run_both(bittrue.quantize(network.model, network.samples, bits=bits), network.samples)


@pytest.fixture
def chain():
    net = Net()
    y = net.MaxPool(
        net.Conv(net.input(3, 8, 8), net.random(6, 3, 3, 3), name="signed"), kernel_shape=[2, 2], name="pool"
    )
    y = net.Relu(net.Conv(y, net.random(6, 6, 3, 3), name="rectified"))
    return net.model(net.Gemm(net.Flatten(y), net.random(4, 54), transB=1, name="last")), net.samples(200)["x"]


@pytest.mark.parametrize("bits", range(2, 17))
def test_bits_sets_all_that_enters_a_multiplier(chain, bits):
    program = bittrue.quantize(*chain, bits=bits)
    assert [step.weight_format for step in program.steps] == [Fixed(bits), None, Fixed(bits), Fixed(bits)]
    assert [step.format for step in program.steps] == [Fixed(bits), Fixed(bits), Fixed(bits, signed=False), Fixed(16)]
    assert program.inputs[0].tensor.format == Fixed(max(bits, 8))
    assert all((np.bitwise_count(step.requantizer.multiplier) == 1).all() for step in program.steps)


@pytest.mark.parametrize(
    ("dtype", "option", "expected"),
    [
        ("u1", None, "u8.0"),
        ("i1", None, "s8.0"),
        ("u2", None, "u16.0"),
        ("i8", None, "u8.0"),
        ("f4", None, "u8.1"),
        ("u2", "u12", "u12.0"),
        ("u1", "u4", "u4.-3"),
    ],
)
def test_input_formats(chain, dtype, option, expected):
    samples = np.random.default_rng(0).integers(0, 120, chain[1].shape).astype(dtype)
    assert bittrue.inspect(bittrue.quantize(chain[0], samples, input=option)).inputs == {"x": expected}


def test_the_accumulator_is_the_narrowest_that_holds_the_worst_case():
    net = Net()
    model = net.model(net.Gemm(net.input(300), net.random(7, 300), net.random(7), transB=1))
    [step] = bittrue.quantize(model, np.ones((20, 300), np.uint8)).steps
    weights = step.op.weights.reshape(7, 300).astype(np.int64)
    worst = np.concatenate([weights > 0, weights < 0]) * 255 @ weights.T + step.bias.ravel()
    assert step.accumulator == Fixed.holding(int(worst.min()), int(worst.max()))


@pytest.mark.parametrize("size", [0, 1e-30, 1e-9])
@pytest.mark.parametrize("bits", [4, 16])
def test_tiny_weights_with_a_large_bias(size, bits):
    net = Net()
    y = net.Gemm(net.input(5), net.random(3, 5, scale=size), [1000.0, -2000.0, 0.0], transB=1)
    program = assert_follows_onnxruntime(net.model(y), net.samples(), bits=bits)
    assert program.steps[0].accumulator.bits <= 2 * max(bits, 8) + 13


def test_a_layer_that_calibration_never_wakes():
    net = Net()
    dead = net.Relu(net.Gemm(net.input(5), net.random(3, 5), [-1e3] * 3, transB=1))
    assert_follows_onnxruntime(net.model(net.Gemm(dead, net.random(3, 2), [1.0, 2.0])), net.samples(), bits=8)


def test_compensated_rounding_beats_the_nearest_code():
    net, rng = Net(), np.random.default_rng(0)
    weights = net.random(40, 64)
    model = net.model(y := net.Gemm(net.input(64), weights, transB=1))
    calibration, unseen = (rng.standard_normal((2, 500, 8)) @ rng.standard_normal((8, 64))).astype(np.float32)
    program = bittrue.quantize(model, calibration, weight_bits=3)
    scales, right = program.steps[0].weight_scales[:, None], run_onnx(model, {"x": unseen})[y]
    nearest = unseen @ (np.rint(weights / scales).clip(-4, 3) * scales).T
    assert snr(bittrue.Simulator(program).run(unseen)[y], right) > snr(nearest, right) + 6


def test_the_program_does_not_depend_on_threads():
    network = random_network(11, kinds=("conv", "residual"), max_size=20, max_channels=30)
    assert len({to_bytes(bittrue.quantize(network.model, network.samples, bits=4, threads=n)) for n in (1, 3)}) == 1
