from importlib import resources

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bittrue
from bittrue.graphs.program_file import to_bytes
from bittrue.graphs.rounding import Rounding
from tests.networks import networks, run_both, snr

DEMO = resources.files("bittrue.demo")
MODEL, SPOILT = DEMO / "fashion.onnx", {"scale": "1/255", "weight_bits": 3, "method": "ristretto", "threads": 1}
SCHEMES = [
    {},
    {"scheme": "minifloat"},
    {"scheme": "pow2"},
    {"scheme": "scaled"},
    {"scheme": "fixed", "bits": 12},
    {"weights": "binary"},
]
SCHEMES += [
    {"weights": "bfloat16", "activations": "bfloat16"},
    {"rounding": "floor", "accumulator": "s40.30"},
    {"bits": 6},
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BITTRUE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def data():
    """Samples to train on, and others to score."""
    with np.load(DEMO / "test.npz") as test, np.load(DEMO / "train.npz") as train:
        return (test["x"], test["y"]), (train["x"], train["y"])


@settings(max_examples=120)
@given(networks(), st.sampled_from(SCHEMES))
def test_the_module_follows_the_program_and_every_weight_has_a_gradient(network, options):
    from bittrue.training.network import Network

    try:
        program = bittrue.quantize(network.model, network.samples, **options)
    except bittrue.InputError as error:
        assert "would have no effect" in str(error)
        return
    module = Network(program, {}, Rounding.EVEN).eval()
    outputs, right = module.outputs(program.encode(network.samples)), bittrue.Simulator(program).trace(network.samples)
    for name, values in outputs.items():
        assert snr(values.detach().numpy(), right[name] * program.tensors[name].scale) > 30
    assert to_bytes(module.learnt()) == to_bytes(program)
    if list(module.parameters()):
        sum(values.square().sum() for values in outputs.values()).backward()
        assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_training_wins_back_accuracy(data, rounding, tmp_path):
    before = bittrue.simulate(MODEL, data[1], data[0], **SPOILT)
    result = bittrue.finetune(
        MODEL, *data, output=tmp_path / "p.bt", epochs=4, learning_rate=0.05, weight_rounding=rounding, **SPOILT
    )
    assert result.quantized > before.quantized + 10
    assert (result.overlap, result.mean_weight_bits) == (0, 3)
    saved = bittrue.load(tmp_path / "p.bt")
    run_both(saved, data[1][0][:5])
    assert bittrue.simulate(saved, data[1]).quantized == result.quantized
    assert bittrue.simulate(saved, data[0]).overlap == 2000


def test_nothing_worse_comes_back(data, tmp_path):
    program = bittrue.quantize(MODEL, data[0], scale="1/255")
    result = bittrue.finetune(program, *data, output=tmp_path / "p.bt", epochs=1, learning_rate=10)
    assert (result.best_epoch, result.validation_after) == (0, result.validation_before)
    np.testing.assert_equal(*(bittrue.Simulator(p).run(data[1][0]) for p in (program, bittrue.load(tmp_path / "p.bt"))))


def test_an_interrupted_run_resumes_to_the_same_program(data, tmp_path, monkeypatch):
    from bittrue.training.trainer import Trainer

    options, epoch, ran = {"epochs": 3, "limit": 50, **SPOILT}, Trainer._epoch, []
    bittrue.finetune(MODEL, *data[::-1], output=tmp_path / "whole.bt", **options)

    def interrupted(self, number):
        ran.append(number)
        if ran == [1, 2]:
            raise KeyboardInterrupt
        return epoch(self, number)

    monkeypatch.setattr(Trainer, "_epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bittrue.finetune(MODEL, *data[::-1], output=tmp_path / "resumed.bt", **options)
    bittrue.finetune(MODEL, *data[::-1], output=tmp_path / "resumed.bt", **options)
    assert ran == [1, 2, 2, 3]
    assert (tmp_path / "resumed.bt").read_bytes() == (tmp_path / "whole.bt").read_bytes()
