"""Transform-domain layers as other people's exports spell them."""

from collections import Counter

import numpy as np
import pytest

import bittrue
from bittrue.graphs import evaluate, program_file, transforms
from bittrue.graphs.ops import Shrink, Transform
from tests.networks import Net, assert_follows_onnxruntime, run_both, run_onnx, snr


def layer(kind, height, width, branches=1, spelling="sign", spoil=0.0):
    """With the frequencies in a random order and normalisation, and padded by Pad and Slice."""
    net = Net(opset=17)
    sizes = [n if kind == "dct" else 1 << (n - 1).bit_length() for n in (height, width)]
    matrices = [
        net.rng.permutation(transforms.matrix(kind, n, False) * net.rng.uniform(0.5, 2, (n, 1))) / 8 for n in sizes
    ]
    matrices[0][0, 0] += spoil

    def both_axes(x, rows, columns):
        x = net.Transpose(net.Div(net.MatMul(x, columns.T * 3), 3.0), perm=[0, 1, 3, 2])
        return net.Transpose(net.MatMul(x, rows.T), perm=[0, 1, 3, 2])

    x = net.Pad(net.input(3, height, width), [0, 0, 0, 0, 0, 0, sizes[0] - height, sizes[1] - width])
    spectrum, parts = both_axes(x, *matrices), []
    for _ in range(branches):
        z = net.Conv(net.Mul(net.rng.uniform(-1, 2, sizes), spectrum), net.random(5, 3, 1, 1))
        t = net.rng.uniform(-0.05, 0.05, sizes).clip(min=0)
        if spelling == "sign":
            shrunk = net.Mul(net.Sign(z), net.Relu(net.Sub(net.Abs(z), t)))
        elif spelling == "clamp":
            shrunk = net.Sub(z, net.Min(net.Max(z, -t), t))
        else:
            shrunk = net.Sub(net.Relu(net.Sub(z, t)), net.Relu(net.Sub(net.Neg(z), t)))
        parts.append(net.Unsqueeze(shrunk, [-1]))
    total = net.ReduceSum(net.Concat(*parts, axis=-1), [-1], keepdims=0)
    y = net.Slice(both_axes(total, *map(np.linalg.inv, matrices)), [0, 0], [height, width], [2, 3])
    return net.model(net.Relu(y)), net.samples(32)


def census(graph):
    return Counter(node.op.kind if isinstance(node.op, Transform) else type(node.op).__name__ for node in graph.nodes)


@pytest.mark.parametrize("kind", transforms.KINDS)
@pytest.mark.parametrize(
    ("height", "width", "branches", "spelling"), [(8, 16, 1, "sign"), (7, 14, 3, "relu"), (8, 8, 2, "clamp")]
)
def test_a_layer_comes_down_to_its_bones(kind, height, width, branches, spelling):
    model, samples = layer(kind, height, width, branches, spelling)
    graph = bittrue.load(model).graph()
    assert census(graph) == {kind: 4, "Conv": branches, "Shrink": 1}
    [(name, right)] = run_onnx(model, samples).items()
    assert snr(evaluate.run(graph, samples)[name], right) > 100
    assert_follows_onnxruntime(model, samples)
    program = bittrue.quantize(model, samples)
    assert snr(run_both(program, samples)[name], right) > 27
    for step in program.steps:
        if isinstance(step.op, Transform | Shrink):
            assert (np.bitwise_count(step.requantizer.multiplier) == 1).all()


def test_a_matrix_that_is_only_nearly_known_stays_a_plain_product():
    model, samples = layer("hadamard", 8, 8, spoil=1e-3)
    assert census(bittrue.load(model).graph())["hadamard"] <= 2
    assert_follows_onnxruntime(model, samples, decibels=50)


def test_a_learnt_layer_with_one_output_is_no_cropped_transform():
    net = Net(opset=17)
    y = net.MatMul(net.Relu(net.Conv(net.input(3, 8, 8), net.random(4, 3, 1, 1))), net.random(8, 1), name="last")
    program = bittrue.quantize(net.model(y), net.samples(), weight_bits=3)
    assert [step.weight_format.bits for step in program.steps if step.name == "last"] == [3]


@pytest.mark.parametrize(("low", "high", "shrinks"), [(-0.5, 0.5, 1), (-0.5, 0.25, 0), (0.0, 6.0, 0)])
def test_only_an_even_clamp_is_part_of_a_soft_threshold(low, high, shrinks):
    net = Net(opset=17)
    z = net.Conv(net.input(3, 4, 4), net.random(4, 3, 1, 1))
    model = net.model(net.Sub(z, net.Clip(z, low, high)))
    assert census(bittrue.load(model).graph())["Shrink"] == shrinks
    assert_follows_onnxruntime(model, net.samples())


def test_three_padded_transforms_in_a_row():
    net, four, eight = Net(opset=17), *(transforms.matrix("hadamard", n, False).astype(np.float32) for n in (4, 8))
    model = net.model(net.MatMul(eight[:, :4], net.MatMul(four[:, :3], net.MatMul(net.input(2, 3, 3), four[:3]))))
    assert_follows_onnxruntime(model, net.samples())


def test_each_frequency_gets_its_own_scale():
    model, samples = layer("dct", 16, 16)
    smooth = {"x": samples["x"].cumsum(axis=2).cumsum(axis=3) / 16}
    program = bittrue.quantize(model, smooth)
    spectrum = program.steps[1]
    codes = np.abs(bittrue.Simulator(program).trace(smooth)[spectrum.name])
    assert spectrum.format.bits == 8
    assert spectrum.requantizer.multiplier.max() >= 64 * spectrum.requantizer.multiplier.min()
    assert codes.max(axis=(0, 3)).min() >= 16


def test_the_cosines_width_can_be_set():
    model, samples = layer("dct", 8, 8)
    first = bittrue.quantize(model, samples).steps[0]
    narrow = bittrue.quantize(model, samples, layers={first.name: {"weight_bits": 4}}).steps[0]
    assert [np.abs(step.op.matrix).max().item().bit_length() for step in (first, narrow)] == [9, 3]


def test_the_plan_keeps_the_cosines_width():
    model, samples = layer("dct", 8, 8)
    program = bittrue.quantize(model, samples, bits=12)
    again = bittrue.quantize(model, samples, plan=bittrue.Plan.parse(program.plan))
    assert program_file.to_bytes(again) == program_file.to_bytes(program)


@pytest.mark.parametrize("name", ["ht1", "ht3"])
def test_the_authors_networks(corpus, name):
    counted = census(bittrue.load(corpus / f"models/cifar10_resnet20_{name}.onnx").graph())
    assert (counted["hadamard"], counted["Shrink"]) == (36, 9)
    assert counted.keys() == {"hadamard", "Shrink", "Conv", "Sum", "Pool"}
