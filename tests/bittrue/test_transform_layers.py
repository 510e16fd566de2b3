"""The PyTorch layers against SciPy, PyWavelets, their definition, and the networks that their authors trained."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
import pywt
import scipy.fft
import scipy.linalg
import scipy.ndimage
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from torch import nn

from bittrue import InputError
from bittrue.training.resnets import resnet20, resnet50
from bittrue.training.transforms import TransformLayer, add_before_pooling, matrices, replace_convolutions

NAMES = ["dct", "hadamard", "sequency", "wavelet"]


def oracle(transform, size):
    if size == 1:
        return np.ones((1, 1))
    if transform == "dct":
        return scipy.fft.dct(np.eye(size), axis=0, norm="ortho")
    if transform == "wavelet":
        depth = size.bit_length() - 1
        tree = pywt.WaveletPacket(np.eye(size), "bior1.3", "periodization", maxlevel=depth, axis=0)
        return np.concatenate([band.data for band in tree.get_level(depth, "freq")])
    rows = scipy.linalg.hadamard(size)
    sign_changes = (np.diff(rows) != 0).sum(axis=1)
    return (rows[np.argsort(sign_changes)] if transform == "sequency" else rows) / size**0.5


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def run(layer, x):
    with torch.no_grad():
        return layer(torch.tensor(x, dtype=torch.float32)).numpy()


def set_branch(branch, scale, mix, threshold):
    state = {"scale": scale, "mix.weight": mix, "threshold": threshold}
    for name, parameter in branch.named_parameters():
        parameter.data = torch.tensor(np.array(state[name]), dtype=torch.float32).reshape(parameter.shape)


@pytest.mark.parametrize("transform", NAMES)
@pytest.mark.parametrize("size", [1, 2, 4, 8, 16, 32, 64, 256])
def test_matrices(transform, size):
    forward, inverse = matrices(transform, size)
    np.testing.assert_allclose(forward, oracle(transform, size), atol=1e-12)
    np.testing.assert_allclose(inverse @ forward, np.eye(size), atol=1e-12)


def test_a_row_of_the_authors_wavelet():
    np.testing.assert_allclose(matrices("wavelet", 8)[0][1] * 8**0.5 * 4, [3, 5, 5, 3, -3, -5, -5, -3])


@settings(max_examples=60)
@given(
    transform=st.sampled_from(NAMES),
    size=st.tuples(st.integers(1, 18), st.integers(1, 18)),
    channels=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    branches=st.integers(1, 3),
    residual=st.booleans(),
    bias=st.booleans(),
)
def test_the_layer_is_its_definition(transform, size, channels, branches, residual, bias):
    torch.manual_seed(0)
    residual &= channels[0] == channels[1]
    layer = TransformLayer(*channels, size, transform, branches=branches, residual=residual, bias=bias)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)  # thresholds of both signs
    x = np.random.default_rng(0).standard_normal((2, channels[0], *size))
    padded = size if transform == "dct" else [2 ** int(np.ceil(np.log2(side))) for side in size]
    down, across = (oracle(transform, side) for side in padded)
    spectrum = down @ np.pad(x, [(0, 0), (0, 0), (0, padded[0] - size[0]), (0, padded[1] - size[1])]) @ across.T
    total = 0
    for branch in layer.branches:
        scale, mix, threshold = (p.detach().numpy() for p in (branch.scale, branch.mix.weight, branch.threshold))
        z = np.einsum("oc,nchw->nohw", mix[..., 0, 0], scale * spectrum)
        total += pywt.threshold(z, np.abs(threshold), "soft")
    right = (np.linalg.inv(down) @ total @ np.linalg.inv(across).T)[..., : size[0], : size[1]]
    right += (x if residual else 0) + (layer.bias.detach().numpy() if bias else 0)
    np.testing.assert_allclose(run(layer, x), right, atol=1e-5)
    assert count(layer) == branches * (np.prod(channels) + 2 * np.prod(padded)) + bias * channels[1]


@pytest.mark.parametrize("transform", ["hadamard", "sequency"])
def test_a_product_of_hadamard_spectra_is_a_dyadic_convolution(transform):
    height, width = 4, 8
    kernel, x = np.random.default_rng(0).standard_normal((2, height, width))
    layer = TransformLayer(1, 1, (height, width), transform, residual=False)
    spectrum = matrices(transform, height)[0] @ kernel @ matrices(transform, width)[0].T
    set_branch(layer.branches[0], spectrum * (height * width) ** 0.5, 1, np.zeros_like(kernel))
    rows, columns = np.ogrid[:height, :width]
    right = sum(kernel[i, j] * x[rows ^ i, columns ^ j] for i, j in np.ndindex(height, width))
    np.testing.assert_allclose(run(layer, x[None, None])[0, 0], right, atol=1e-5)


def test_a_product_of_dct_spectra_is_a_symmetric_convolution():
    height, width = 7, 10
    quarter, x = np.random.default_rng(0).standard_normal((2, height, width))
    # The kernel mirrors about its centre tap, so its spectrum is a DCT-I. The map mirrors about its edges.
    kernel = np.pad(quarter, [(height - 1, 0), (width - 1, 0)], "reflect")
    spectrum = scipy.fft.dctn(np.pad(quarter, (0, 1)), type=1)[:height, :width]
    layer = TransformLayer(1, 1, (height, width), "dct", residual=False)
    set_branch(layer.branches[0], spectrum, 1, np.zeros_like(x))
    right = scipy.ndimage.convolve(x, kernel, mode="reflect")
    np.testing.assert_allclose(run(layer, x[None, None])[0, 0], right, atol=1e-4)


@pytest.mark.parametrize(("name", "transform", "branches"), [("ht1", "sequency", 1), ("ht3", "hadamard", 3)])
def test_our_resnet20_with_the_authors_weights_is_their_network(corpus, name, transform, branches):
    path = corpus / f"models/cifar10_resnet20_{name}.onnx"
    graph = onnx.load(path).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    constants |= {n.output[0]: numpy_helper.to_array(n.attribute[0].t) for n in graph.node if n.op_type == "Constant"}

    def constants_of(operator):
        found = (
            [constants[name] for name in n.input if name in constants] for n in graph.node if n.op_type == operator
        )
        return filter(None, found)

    convs, scales, thresholds, norms = map(constants_of, ["Conv", "Mul", "Sub", "BatchNormalization"])
    [mean], [deviation] = next(thresholds), next(itertools.islice(constants_of("Div"), 1, None))
    model, folded = resnet20(transform, branches=branches).eval(), None
    for part_name, part in model.named_modules():
        if isinstance(part, TransformLayer):
            for branch in part.branches:  # their matrices are not normalised
                set_branch(branch, next(scales), next(convs), np.array(next(thresholds)) / part.size[0])
        elif isinstance(part, nn.Conv2d) and not part_name.endswith("mix"):
            weights, folded = next(convs)
            part.weight.data = torch.tensor(weights)
        elif isinstance(part, nn.BatchNorm2d):
            values, folded = next(norms) if folded is None else (1, folded, 0, 1 - part.eps), None
            for tensor, value in zip(
                (part.weight, part.bias, part.running_mean, part.running_var), values, strict=True
            ):
                tensor.data[:] = torch.tensor(value)
    model.fc.weight.data, model.fc.bias.data = map(torch.tensor, next(constants_of("Gemm")))
    images = np.load(corpus / "datasets/cifar10_test.npz")["x"][:16].astype(np.float32)
    [right] = onnxruntime.InferenceSession(path).run(None, {"image": images})
    np.testing.assert_allclose(run(model, (images / 255 - mean) / deviation), right, atol=1e-3)


@pytest.mark.parametrize("transform", NAMES)
@pytest.mark.parametrize(("branches", "parameters"), [(1, 151_514), (3, 199_898), (5, 248_282)])
def test_resnet20_has_the_published_parameters(transform, branches, parameters):
    assert count(resnet20(transform, branches=branches)) == parameters


@pytest.mark.parametrize(
    ("transform", "parameters"),
    [(None, 25_557_032), ("dct", 22_615_382), ("hadamard", 22_625_192), ("wavelet", 22_625_192)],
)
def test_resnet50_has_the_published_parameters(transform, parameters):
    with torch.device("meta"):
        assert count(resnet50(transform)) == parameters


def test_the_extra_layers_parameters():
    assert count(resnet20()) == 272_474
    assert count(add_before_pooling(resnet20(), torch.zeros(1, 3, 32, 32))) == 272_474 + 4_352
    with torch.device("meta"):
        assert count(add_before_pooling(resnet50(), torch.zeros(1, 3, 224, 224), "dct")) == 25_557_032 + 4_198_498


class Users(nn.Module):
    """With a gate that pools too, a convolution under two names, one that never runs, and pooling by a function."""

    def __init__(self, pool=None):
        super().__init__()
        self.pool = pool
        self.stem = nn.Conv2d(3, 4, 3, padding="same")
        self.norm = nn.BatchNorm2d(4)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Sigmoid()) if pool else nn.Sigmoid()
        self.tied = self.twin = nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.grouped = nn.Conv2d(4, 4, 3, padding=1, groups=2)
        self.strided = nn.Conv2d(4, 4, 3, 2, 1)
        self.twice = nn.Conv2d(4, 4, 3, padding=1)
        self.unused = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        x = self.norm(self.stem(input=x))
        x = self.grouped(self.twin(self.tied(x * self.gate(x))))
        x = self.twice(self.strided(self.twice(x)))
        return self.pool(x).flatten(1) if self.pool else x.mean((2, 3))


EXAMPLE = torch.ones(2, 3, 6, 10)


def test_replacing_changes_only_the_chosen_and_only_in_a_copy():
    model = Users().double()
    model.grouped.eval()
    new = replace_convolutions(model, EXAMPLE.double(), ["stem", "ti*"], "wavelet", branches=2)
    assert isinstance(model.stem, nn.Conv2d)
    assert (new.stem.in_channels, new.stem.out_channels, new.stem.size, len(new.stem.branches)) == (3, 4, (6, 10), 2)
    assert new.stem.bias is not None and new.tied.bias is None and new.tied is new.twin
    assert new.training and new.stem.training and not new.grouped.training
    kept = {name: value for name, value in model.state_dict().items() if not name.startswith(("stem", "tied", "twin"))}
    assert all(torch.equal(value, new.state_dict()[name]) for name, value in kept.items())
    new(EXAMPLE.double() * torch.rand(6, 10)).square().sum().backward()
    assert all(parameter.grad.any() for parameter in new.tied.parameters())


def test_the_extra_layer_goes_before_the_last_pooling():
    new = add_before_pooling(Users(nn.AvgPool2d((3, 5))).eval(), EXAMPLE, "dct")
    assert [type(part) for part in new.pool] == [TransformLayer, nn.BatchNorm2d, nn.AvgPool2d]
    assert new.pool[0].size == (3, 5) and new.pool[0].residual and len(new.gate) == 2
    assert not any(part.training for part in new.modules())
    assert new(EXAMPLE).shape == (2, 4)
    new = add_before_pooling(Users(), EXAMPLE, after="strided")
    assert [type(part) for part in new.strided] == [nn.Conv2d, TransformLayer, nn.BatchNorm2d]
    assert new(EXAMPLE).shape == (2, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TransformLayer(2, 2, 8, "fft"), "Choose from dct, hadamard, sequency, wavelet"),
        (lambda: TransformLayer(2, 2, (8, 0)), "from 1 to 1024"),
        (lambda: TransformLayer(2, 2, 10**6), "from 1 to 1024"),
        (lambda: TransformLayer(2, 2, 8, branches=0), "branches=0"),
        (lambda: TransformLayer(2, 3, 8, residual=True), "cannot add 2 channels to 3"),
        (lambda: TransformLayer(3, 3, 8)(EXAMPLE), r"built for maps of \(8, 8\), and was given \(6, 10\)"),
        (lambda: replace_convolutions(Users(), EXAMPLE, "norm"), "No convolution is called 'norm'.*stem, tied"),
        (lambda: replace_convolutions(Users(), EXAMPLE, "grouped"), "'grouped' has 2 groups"),
        (lambda: replace_convolutions(Users(), EXAMPLE, "strided"), r"'strided' turns \(6, 10\) into \(3, 5\)"),
        (lambda: replace_convolutions(Users(), EXAMPLE, "twice"), "'twice' runs 2 times"),
        (lambda: replace_convolutions(Users(), EXAMPLE, "unused"), "'unused' does not run"),
        (lambda: replace_convolutions(Users(), EXAMPLE[:, :2], "stem"), "cannot run the example"),
        (lambda: add_before_pooling(Users(), EXAMPLE), "no global pooling module. Pass after="),
        (lambda: add_before_pooling(Users(), EXAMPLE, after="head"), "No module is called 'head'"),
        (lambda: add_before_pooling(Users(), EXAMPLE, after="tied"), "'tied' runs 2 times"),
        (lambda: add_before_pooling(resnet20(), EXAMPLE, after="fc"), "'fc' makes no batch of maps"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()
