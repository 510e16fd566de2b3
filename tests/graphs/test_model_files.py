"""ONNX files as they come: from PyTorch, with external weights, damaged, or too large."""

import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bittrue
from bittrue.graphs.importer.model import MAX_NODES
from tests.networks import Net, random_network, run_both, snr


@pytest.fixture
def module():
    import torch
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.Dropout())
            self.up = nn.Sequential(
                nn.PixelShuffle(2), nn.ConvTranspose2d(2, 4, 2, 2), nn.GELU(), nn.Upsample(scale_factor=2)
            )
            self.pool = nn.Sequential(
                nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.Hardswish(), nn.ReflectionPad2d(1), nn.AdaptiveAvgPool2d(1)
            )
            self.head = nn.Sequential(nn.PReLU(4), nn.Linear(4, 5), nn.LogSoftmax(1))

        def forward(self, x):
            y = self.pool(self.up(self.stem(x)))
            return self.head(y.view(y.size(0), -1))

    torch.manual_seed(0)
    return Network()


def assert_follows_torch(source, module):
    import torch

    x = np.random.default_rng(0).standard_normal((6, 3, 4, 5)).astype(np.float32)
    [y] = run_both(bittrue.quantize(source, x, bits=16), x).values()
    assert module.training, "the module's mode must be left as it was"
    with torch.no_grad():
        assert snr(y, module.eval()(torch.from_numpy(x)).numpy()) > 70


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_both_pytorch_exporters(module, dynamo, tmp_path):
    import torch

    torch.onnx.export(module.eval(), (torch.zeros(4, 3, 4, 5),), tmp_path / "m.onnx", dynamo=dynamo)
    assert_follows_torch(tmp_path / "m.onnx", module.train())


def test_a_module_in_memory(module):
    assert_follows_torch(bittrue.load(module), module)


@pytest.fixture
def external(tmp_path):
    net = Net()
    model = net.model(net.MatMul(net.input(40), net.random(40, 30)))
    (tmp_path / "models").mkdir()
    onnx.save(model, path := tmp_path / "models" / "m.onnx", save_as_external_data=True, location="weights")
    return path


def test_external_weights_are_found_from_anywhere(external, monkeypatch):
    monkeypatch.chdir(external.parents[1])
    assert bittrue.inspect("models/m.onnx").parameters == 1200


@pytest.mark.parametrize("how", ["parent", "absolute", "link", "missing", "cut"])
def test_external_weights_that_are_elsewhere_or_damaged(external, how):
    inside, outside = external.with_name("weights"), external.parents[1] / "weights"
    model = onnx.load(external, load_external_data=False)
    inside.rename(outside)
    if how == "link":
        inside.symlink_to(outside)
    elif how == "cut":
        inside.write_bytes(outside.read_bytes()[:100])
    elif how != "missing":
        model.graph.initializer[0].external_data[0].value = "../weights" if how == "parent" else str(outside)
    external.write_bytes(model.SerializeToString())
    with pytest.raises(bittrue.InputError, match="external weights"):
        bittrue.load(external)


@settings(max_examples=200)
@given(st.integers(0, 15), st.floats(0, 1), st.one_of(st.none(), st.integers(0, 255)))
def test_a_damaged_file_is_refused_or_still_runs(tmp_path_factory, seed, place, byte):
    network = random_network(seed, max_size=4, max_channels=2)
    content = bytearray(network.model.SerializeToString())
    place = int(place * (len(content) - 1))
    content[place : None if byte is None else place + 1] = b"" if byte is None else [byte]
    (path := tmp_path_factory.getbasetemp() / "damaged.onnx").write_bytes(content)
    try:
        program = bittrue.quantize(path, network.samples["x"])
    except bittrue.InputError:
        return
    run_both(program, network.samples["x"])


def test_weights_that_are_not_finite():
    net = Net()
    with pytest.raises(bittrue.InputError, match=r"'bad'.*NaN"):
        bittrue.load(net.model(net.MatMul(net.input(2), [[1.0], [np.inf]], name="bad")))


def _too_many_nodes(net, x):
    for _ in range(MAX_NODES + 1):
        x = net.Relu(x)
    return x


@pytest.mark.parametrize(
    "grow",
    [
        _too_many_nodes,
        lambda net, x: net.Add(x, net.input(1, 10**5, 10**5, name="huge")),
        lambda net, x: net.Pad(x, [0, 0, 10**5, 10**5, 0, 0, 0, 0]),
        lambda net, x: net.Tile(x, net.Mul([1, 1, 10**5, 10**5], [1])),
        lambda net, x: net.Conv(x, net.random(1, 1, 1, 1), pads=[10**5] * 4, strides=[10**5] * 2),
        lambda net, x: net.ConvTranspose(
            x, net.random(1, 1, 2, 2), strides=[10**5] * 2, pads=[10**5 - 1] * 2 + [0] * 2
        ),
        lambda net, x: net.MaxPool(x, kernel_shape=[10**9, 1], pads=[10**9 - 1, 0, 0, 0]),
        lambda net, x: net.Add(x, net.ReduceSum(net.ConstantOfShape([10**5, 10**5]))),
    ],
)
def test_oversized_models_are_refused_within_four_gigabytes(grow, tmp_path):
    net = Net()
    onnx.save(net.model(grow(net, net.input(1, 2, 2))), tmp_path / "m.onnx")
    done = subprocess.run(
        [sys.executable, "-m", "bittrue", "quantize", tmp_path / "m.onnx", "-o", tmp_path / "p.bt"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32)),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 2
    assert "limit" in done.stderr


@pytest.mark.parametrize("name", ["bvlc_alexnet", "inception_v1", "squeezenet", "resnet50"])
def test_the_classic_graphs_of_the_onnx_package_run(name):
    path = Path(onnx.__file__).parent / "backend/test/data/light" / f"light_{name}.onnx"
    x = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    [y] = bittrue.Simulator(bittrue.quantize(path, x, bits=12)).run(x).values()
    np.testing.assert_allclose(y.ravel(), np.full(1000, 1e-3), rtol=1e-3)  # all their weights are equal
