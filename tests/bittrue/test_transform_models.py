"""Models with transform layers, from PyTorch through each exporter to every job that a user would give them."""

import doctest
import io
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import bittrue
from bittrue.graphs import evaluate
from bittrue.graphs.ops import Conv, Shrink, Sum, Transform
from bittrue.graphs.program_file import to_bytes
from bittrue.graphs.rounding import Rounding
from bittrue.training.network import Network
from bittrue.training.transforms import TransformLayer, matrices
from tests.bittrue.test_export import assert_same, run_qonnx
from tests.networks import assert_follows_onnxruntime, run_both, run_onnx, snr


class Spelt(TransformLayer):
    """As the layer's authors write it, with a pad, transposes, a stack and a crop, in any order and normalisation."""

    def forward(self, x):
        rng, pairs = np.random.default_rng(0), []
        for size in self.branches[0].scale.shape[::-1]:
            forward = (matrices(self.transform, int(size))[0] * rng.uniform(1, 9, (size, 1)))[
                rng.permutation(int(size))
            ]
            pairs.append([torch.tensor(matrix.T, dtype=x.dtype) for matrix in (forward, np.linalg.inv(forward) * 3)])
        (height, width), ((across, _), (down, _)) = self.size, pairs
        y = functional.pad(x, (0, across.shape[0] - width, 0, down.shape[0] - height))
        for forward, _ in pairs:
            y = (y @ forward).transpose(2, 3)
        y = torch.stack([branch(y) for branch in self.branches], dim=-1).sum(dim=-1)
        for _, inverse in pairs:
            y = (y @ inverse / 3).transpose(2, 3)
        return y[..., :height, :width] + x if self.residual else y[..., :height, :width]


def network(kind, transform, size, outputs=4, head=False, **options):
    torch.manual_seed(0)
    layer, norm = kind(4, outputs, size, transform, **options), nn.BatchNorm2d(outputs)
    for parameter in (layer.bias, norm.bias, *(branch.scale for branch in layer.branches)):
        if parameter is not None:
            nn.init.normal_(parameter, 0.3, 0.5)
    nn.init.uniform_(norm.weight, 0.5, 2)
    classifier = [nn.Flatten(), nn.Linear(outputs * np.prod(layer.size), 3)] if head else []
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), layer, norm, nn.ReLU(), *classifier).eval()


def samples_for(model, count=32, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 3, *model[2].size)).astype(np.float32)


def exported(model, dynamo=False):
    example, file = (torch.tensor(samples_for(model, 2)),), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(model, example, input_names=["x"], dynamo=True, verbose=False).model_proto
        torch.onnx.export(model, example, file, input_names=["x"], dynamic_axes={"x": {0: "N"}}, dynamo=False)
    return onnx.load_from_string(file.getvalue())


VARIANTS = [
    (TransformLayer, "hadamard", 8, {}),
    (TransformLayer, "hadamard", (3, 20), {"branches": 5, "residual": True}),
    (TransformLayer, "sequency", 7, {"outputs": 2}),
    (TransformLayer, "sequency", (1, 16), {}),
    (TransformLayer, "wavelet", 14, {"branches": 3}),
    (TransformLayer, "wavelet", (32, 5), {"outputs": 6, "bias": True}),
    (TransformLayer, "dct", 7, {"residual": False}),
    (TransformLayer, "dct", (6, 10), {"outputs": 6, "branches": 2, "bias": True}),
    (TransformLayer, "dct", (9, 1), {"branches": 2}),
    (Spelt, "hadamard", 7, {}),
    (Spelt, "wavelet", (8, 14), {"branches": 3}),
    (Spelt, "dct", (7, 12), {"outputs": 6, "branches": 2}),
]


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize(("kind", "transform", "size", "options"), VARIANTS)
def test_every_export_is_recognised_and_simulated(kind, transform, size, options, dynamo):
    model = network(kind, transform, size, **options)
    layer, proto, samples = model[2], exported(model, dynamo), {"x": samples_for(model)}
    graph = bittrue.load(proto).graph()
    steps = {Conv: 1 + len(layer.branches), Transform: 2 * sum(side > 1 for side in layer.size), Shrink: 1}
    assert Counter(type(node.op) for node in graph.nodes) == Counter({**steps, Sum: layer.residual})
    [right], [imported] = run_onnx(proto, samples).values(), evaluate.run(graph, samples).values()
    assert snr(model(torch.tensor(samples["x"])).detach().numpy(), right) > 100
    assert snr(imported, right) > 100
    assert_follows_onnxruntime(proto, samples)
    [narrow] = run_both(bittrue.quantize(proto, samples), samples).values()
    assert snr(narrow, right) > 28


@pytest.fixture(scope="module", params=["sequency", "wavelet", "dct"])
def classifier(request):
    """A model, and samples to train on and to score, labelled with its own answers."""
    model = network(TransformLayer, request.param, (7, 6), branches=2, residual=True, head=True)
    x = torch.tensor(samples_for(model, 1200))
    with torch.no_grad():
        model[-1].bias -= model(x).mean(dim=0)  # so that every class occurs
        x, y = x.numpy(), model(x).argmax(dim=1).numpy()
    return exported(model), (x[:600], y[:600]), (x[600:], y[600:])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BITTRUE_CACHE", str(tmp_path / "cache"))


def test_sweep(classifier):
    model, train, test = classifier
    narrow, wide = bittrue.sweep(model, test, train, bits=[3, 12], threads=1).points
    assert narrow.quantized < 95 and wide.quantized > 99


def test_search(classifier, tmp_path):
    model, train, test = classifier
    found = bittrue.search(model, test, train, max_drop=10, output=tmp_path / "found.bt", threads=1)
    assert found.met and found.mean_weight_bits < 8
    run_both(bittrue.Program.load(tmp_path / "found.bt"), test[0][:8])


def test_finetune(classifier, tmp_path):
    model, train, test = classifier
    options = {"weight_bits": 3, "method": "ristretto", "threads": 1}
    tuned = bittrue.finetune(model, train, test, epochs=10, learning_rate=0.05, output=tmp_path / "tuned.bt", **options)
    assert tuned.quantized > bittrue.simulate(model, test, train, **options).quantized + 5
    run_both(bittrue.Program.load(tmp_path / "tuned.bt"), test[0][:8])


def test_the_plan_makes_the_same_program_again(classifier):
    model, (x, _), _ = classifier
    program = bittrue.quantize(model, x, bits=12)
    assert to_bytes(bittrue.quantize(model, x, plan=bittrue.Plan.parse(program.plan))) == to_bytes(program)


def test_what_is_trained_is_what_is_simulated(classifier):
    model, (x, _), _ = classifier
    program = bittrue.quantize(model, x)
    [trained] = Network(program, {}, Rounding.EVEN).eval().outputs(program.encode(x[:32])).values()
    [simulated] = bittrue.Simulator(program).run(x[:32]).values()
    assert snr(trained.detach().numpy().reshape(simulated.shape), simulated) > 50


@pytest.mark.parametrize("to", ["qdq", "qonnx"])
def test_export(classifier, to, tmp_path):
    model, (x, _), _ = classifier
    program, path = bittrue.quantize(model, x), tmp_path / "exported.onnx"
    bittrue.export(program, to, path)
    theirs = run_onnx(onnx.load(path), {"x": x[:4]}) if to == "qdq" else run_qonnx(str(path), x[:4])
    assert_same(program, theirs, x[:4])


def test_the_examples_in_the_manual():
    results = doctest.testfile(str(Path(__file__).parents[2] / "docs/transforms.md"), module_relative=False)
    assert results.attempted
    assert not results.failed
