"""A committed Plan, and weights that have been retrained since."""

import numpy as np
import pytest

import bittrue
from tests.networks import Net, random_network

CONVERTER = np.random.default_rng(0).integers(0, 4096, (64, 2, 16), dtype=np.uint16)
PREPROCESSING = {"mean": 2048, "std": 512}


def network(gain=1.0):
    net = Net()
    x = net.Tanh(net.Conv(net.input(2, 16), net.random(4, 2, 3), name="first"))
    x = net.Relu(net.Conv(x, net.random(4, 4, 3) * gain, name="second"))
    return net.model(net.Gemm(net.Flatten(x), net.random(3, 48) / gain, transB=1, name="last"))


@pytest.mark.parametrize(("gain", "warned"), [(1, []), (1.2, []), (12, ["activations of 'second'"])])
def test_a_plan_says_which_formats_new_weights_have_outgrown(gain, warned, caplog):
    plan = bittrue.Plan.parse(bittrue.quantize(network(), CONVERTER, **PREPROCESSING).plan)
    bittrue.quantize(network(gain), CONVERTER, plan=plan)
    assert len(caplog.messages) == len(warned)
    assert all(part in message for part, message in zip(warned, caplog.messages, strict=True))


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"input": "s12.0"}, "of the input 'x': it holds -2048 to 2047"),
        ({"input": "u11.0:wrap"}, "of the input 'x': it holds 0 to 2047"),
        ({"layers": {"second": {"weights": "s8.10"}}}, "of the weights of 'second': it holds -0.125 to 0.124"),
    ],
)
def test_a_pinned_format_that_clips_is_named(options, warning, caplog):
    bittrue.quantize(network(), CONVERTER, input="u12.0", weights="s8.6", **PREPROCESSING)
    assert not caplog.messages
    bittrue.quantize(network(), CONVERTER, **options, **PREPROCESSING)
    [message] = caplog.messages
    assert warning in message


@pytest.mark.parametrize("seed", range(12))
def test_a_models_own_plan_is_not_outgrown(seed, caplog):
    net = random_network(seed)
    options = {"bits": (2, 4, 8)[seed % 3], "scheme": ("dynamic", "scaled", "minifloat", "dynamic")[seed % 4]}
    plan = bittrue.Plan.parse(bittrue.quantize(net.model, net.samples, **options).plan)
    bittrue.quantize(net.model, net.samples, plan=plan)
    assert not caplog.messages
