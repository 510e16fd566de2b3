"""Each kind of import fault that comparable tools have had, in the fast engine and the golden model."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper

import bittrue
from bittrue.graphs.ops import Conv
from tests import onnx_cases
from tests.networks import Net, assert_follows_onnxruntime, run_both, run_onnx, snr


def follows(net, *outputs, **options):
    return assert_follows_onnxruntime(net.model(*outputs), net.samples(), **options)


def exactly(net, output, x):
    """The result for one sample of small whole numbers."""
    samples = np.array([x], np.int8)
    return run_both(bittrue.quantize(net.model(output), samples, bits=16), samples)[output][0]


@pytest.mark.parametrize("operator", ["Max", "Min"])
def test_extremes_of_tensors_and_constants(operator):
    net = Net()
    x, y = net.input(3, 4, 5), net.input(3, 1, 5, name="y")
    extreme = getattr(net, operator)
    follows(net, extreme(0.25, x), extreme(x, net.random(4, 5, scale=1)), extreme(x, y, -0.5))


WINDOWS = [
    {"pads": [0, 2, 1, 0]},
    {"auto_pad": "SAME_UPPER", "strides": [2, 3]},
    {"auto_pad": "SAME_LOWER", "strides": [2, 3]},
    {"auto_pad": "VALID", "strides": [3, 5]},
    {"dilations": [3, 2], "pads": [1, 1, 1, 1]},
]


@pytest.mark.parametrize("attributes", WINDOWS, ids=str)
@pytest.mark.parametrize(("groups", "outputs"), [(1, 5), (2, 6), (4, 4), (4, 8)])
def test_conv(attributes, groups, outputs):
    net = Net()
    weights = net.random(outputs, 4 // groups, 2, 4)
    follows(net, net.Conv(net.input(4, 7, 10), weights, net.random(outputs), group=groups, **attributes))


@pytest.mark.parametrize(
    "attributes",
    [*WINDOWS, {"strides": [2, 2], "output_shape": [13, 21]}, {"strides": [3, 2], "output_padding": [2, 1]}],
    ids=str,
)
@pytest.mark.parametrize("groups", [1, 2])
def test_conv_transpose(attributes, groups):
    net = Net()
    weights = net.random(4, 3, 2, 4)
    follows(net, net.ConvTranspose(net.input(4, 7, 10), weights, net.random(3 * groups), group=groups, **attributes))


def test_one_dimension():
    net = Net()
    y = net.Conv(net.input(3, 20), net.random(4, 3, 3), pads=[2, 1], strides=[2], dilations=[2])
    y = net.ConvTranspose(net.MaxPool(y, kernel_shape=[2]), net.random(4, 2, 4), strides=[3], pads=[1, 0])
    follows(net, net.AveragePool(y, kernel_shape=[3], pads=[1, 1]))


@pytest.mark.parametrize(("a", "b", "bias"), list(itertools.product([0, 1], [0, 1], [None, (), (4,), (1, 4)])))
def test_gemm(a, b, bias):
    net = Net()
    x = net.Transpose(net.input(6)) if a else net.input(6)
    weights, c = net.random(*((4, 6) if b else (6, 4))), None if bias is None else net.random(*bias, scale=1)
    follows(net, net.Gemm(x, weights, c, transA=a, transB=b, alpha=-0.7, beta=2.5))


def test_padding_never_wins_a_maximum():
    net = Net()
    y = net.MaxPool(net.input(1, 2, 2), kernel_shape=[2, 2], pads=[1, 1, 1, 1])
    assert exactly(net, y, [[[-8, -3], [-5, -128]]]).tolist() == [[[-8, -3, -3], [-5, -3, -3], [-5, -5, -128]]]


@pytest.mark.parametrize(("include", "expected"), [(0, [9, 18, 27]), (1, [6, 18, 18])])
def test_average_divisors_by_hand(include, expected):
    net = Net()
    y = net.AveragePool(net.input(1, 5), kernel_shape=[3], strides=[2], pads=[1, 1], count_include_pad=include)
    np.testing.assert_allclose(exactly(net, y, [[6, 12, 18, 24, 30]])[0], expected, atol=0.01)


def test_ceil_mode_does_not_count_the_overhang():
    net = Net(opset=13)
    y = net.AveragePool(net.input(1, 4), kernel_shape=[3], strides=[2], ceil_mode=1, count_include_pad=1)
    np.testing.assert_allclose(exactly(net, y, [[3, 6, 9, 13]])[0], [6, 11], atol=0.01)


@pytest.mark.parametrize("batch", ["N", 4])
def test_ceil_mode_makes_no_empty_window(batch):
    net = Net(opset=13, batch=batch)
    y = net.MaxPool(net.input(1, 3), kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)
    assert exactly(net, y, [[-1, -2, -3]]).tolist() == [[-1, -2]]


@pytest.mark.parametrize("perm", list(itertools.permutations([1, 2, 3])))
def test_flatten_order_survives_layout_changes(perm):
    net = Net()
    y = net.Transpose(net.Conv(net.input(2, 4, 5), net.random(3, 2, 1, 1)), perm=[0, *perm])
    follows(net, net.MatMul(net.Flatten(y), net.random(7, 60).T), y)


@pytest.mark.parametrize("opset", [7, 11, 13, 22])
@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax"])
def test_softmax_axis_follows_the_opset(opset, operator):
    net = Net(opset=opset)
    follows(net, net.Transpose(getattr(net, operator)(net.Relu(net.input(3, 4, 5))), perm=[0, 3, 1, 2]))


AFTER_A_PAD = {
    "a pad of another value": lambda net, x: net.Pad(x, [0, 0, 1, 0, 0, 1, 0, 1], 0.75),
    "a reflection, whose value is unused": lambda net, x: net.Pad(x, [0, 0, 1, 0, 0, 0, 0, 1], 0.75, mode="reflect"),
    "a constant joined on": lambda net, x: net.Concat(x, net.random(1, 1, 6, 7, scale=1), axis=1),
    "max pool": lambda net, x: net.MaxPool(x, kernel_shape=[2, 2], pads=[1] * 4),
    "average pool": lambda net, x: net.AveragePool(x, kernel_shape=[2, 2], pads=[1] * 4),
    "convolution": lambda net, x: net.Conv(x, net.random(2, 3, 2, 2), strides=[2, 2], auto_pad="SAME_LOWER"),
    "transposed": lambda net, x: net.ConvTranspose(x, net.random(3, 2, 2, 2), strides=[2, 2]),
    "product": lambda net, x: net.MatMul(x, net.random(7, 3)),
    "bias": lambda net, x: net.Add(x, 0.5),
    "sigmoid": lambda net, x: net.Sigmoid(x),
    "softmax": lambda net, x: net.Softmax(x),
    "maximum": lambda net, x: net.ReduceMax(x, [2]),
    "mean": lambda net, x: net.GlobalAveragePool(x),
    "clip": lambda net, x: net.Clip(x, 0.25, 1.0),
}


@pytest.mark.parametrize("follower", AFTER_A_PAD)
def test_zeros_that_are_never_stored_count_as_zeros(follower):
    net = Net(batch=1)
    follows(net, AFTER_A_PAD[follower](net, net.Pad(net.input(3, 4, 5), [0, 0, 2, 1, 0, 0, 0, 1])))


def test_attributes_that_became_inputs():
    net = Net(opset=9)
    y = net.Pad(net.Clip(net.input(3, 4, 5), min=-0.5, max=1.0), pads=[0, 0, 1, 0, 0, 0, 0, 2], value=0.25)
    y = net.Upsample(net.Slice(y, starts=[1], ends=[3], axes=[1]), [1.0, 1.0, 2.0, 2.0])
    follows(net, net.Unsqueeze(net.Squeeze(net.ReduceSum(y, axes=[2]), axes=[2]), axes=[1]))


def test_the_newest_opset():
    net = Net(opset=onnx.defs.onnx_opset_version())
    y = net.Flatten(net.Relu(net.input(2, 2)))
    assert exactly(net, y, [[1, -2], [3, 4]]).tolist() == [1, 0, 3, 4]


@pytest.mark.parametrize(("batch", "shape"), [(1, [1, -1]), (8, [8, 24]), (8, [8, -1]), (8, [-1, 24]), ("N", [0, -1])])
def test_batch_in_a_reshape(batch, shape):
    net = Net(batch=batch)
    follows(net, net.MatMul(net.Reshape(net.input(2, 3, 4), shape), net.random(5, 24).T))


def test_free_batch_with_one_baked_into_a_reshape():
    net = Net()
    model = net.model(net.MatMul(net.Reshape(net.input(2, 3), [1, 6]), net.random(5, 6).T))
    assert bittrue.simulate(model, net.samples(), net.samples(seed=2), bits=16).quantized > 60


@pytest.mark.parametrize("batch", ["N", 4])
def test_computed_shapes(batch):
    net = Net(batch=batch)
    x = net.Relu(net.input(4, 3, 2))
    sizes = net.Shape(x)
    shape = net.Concat(net.Slice(sizes, [0], [1]), net.Div(net.Gather(sizes, [1]), [2]), [-1], axis=0)
    follows(net, net.ReduceMean(net.Reshape(x, shape), [2]))


def test_several_inputs_and_outputs_keep_their_order():
    net = Net()
    b, a = net.input(3, 4, 5, name="b"), net.input(3, 1, 1, name="a")
    hidden = net.Sub(b, a)
    program = follows(net, net.Conv(net.Relu(hidden), net.random(2, 3, 3, 3)), hidden, net.Mul(a, b))
    assert [source.port.name for source in program.inputs] == ["b", "a"]


def test_empty_and_repeated_names():
    net = Net()
    y = net.input(4, name="same")
    for name in ("", "same", "same", "same#2", "module\n"):
        y = net.MatMul(y, net.random(4, 4), name=name)
    result = bittrue.simulate(net.model(y), net.samples(), net.samples(seed=2), bits=16)
    assert len({layer.name for layer in result.layers}) == 5
    assert result.quantized > 60
    assert not result.notes


def test_rewrites_keep_forks_shared_weights_and_negative_scales():
    net = Net()
    shared = net.Identity(net.random(3, 3, 3, 3))

    def norm(x):
        return net.BatchNormalization(x, [-1.5, 0.0, 2.0], net.random(3), net.random(3), [0.5, 1.0, 2.0])

    forked = net.Conv(net.input(3, 5, 6), shared, pads=[1, 1, 1, 1])
    unfusable = norm(
        net.MaxPool(net.Relu(norm(net.Conv(norm(forked), shared, pads=[1, 1, 1, 1]))), kernel_shape=[1, 1])
    )
    follows(net, net.Add(forked, unfusable), net.Clip(net.Mul(net.Relu(unfusable), -2.0), -1.0, 5.0))


def test_batch_normalization_folds():
    net = Net()
    y = net.BatchNormalization(net.Conv(net.input(2, 4, 4), net.random(3, 2, 3, 3)), *np.abs(net.random(4, 3)) + 0.1)
    [step] = follows(net, net.Relu(y)).steps
    assert isinstance(step.op, Conv)
    assert not step.format.signed


@pytest.mark.parametrize("options", [{}, {"bgr": True}])
@pytest.mark.parametrize("nhwc", [False, True])
def test_normalisation_folds_with_its_padding_right(options, nhwc):
    net = Net()
    x = net.Transpose(net.input(4, 5, 3), perm=[0, 3, 1, 2]) if nhwc else net.input(3, 4, 5)
    model = net.model(y := net.Conv(x, net.random(4, 3, 3, 3), pads=[1, 2, 1, 0]))
    raw = np.random.default_rng(0).integers(0, 256, (8, 4, 5, 3), dtype=np.uint8)
    mean, std = [0.485, 0.5, -3], [0.2, 0.3, -0.4]
    program = bittrue.quantize(model, raw, bits=16, scale="1/255", mean=mean, std=std, **options)
    normal = (((raw[..., ::-1] if options else raw) / 255 - mean) / std).astype(np.float32)
    right = run_onnx(model, {"x": normal if nhwc else normal.transpose(0, 3, 1, 2)})[y]
    assert len(program.steps) == 1
    assert snr(run_both(program, raw)[y], right) > 75


def test_add_and_concat_align_scales():
    net = Net()
    x = net.input(2, 3, 3)
    small, large = (
        net.Conv(x, net.random(2, 2, 1, 1, scale=0.02)),
        net.Relu(net.Conv(x, net.random(2, 2, 1, 1, scale=3))),
    )
    follows(net, net.Add(small, large), net.Concat(small, large, axis=1), small)


def test_constants_among_concatenated_parts():
    net = Net(batch=1)
    follows(net, net.Concat(net.random(1, 2), net.input(3), axis=1))


@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
@pytest.mark.parametrize(
    "operator", ["Tanh", "Sigmoid", "Gelu", "HardSwish", "HardSigmoid", "Abs", "Elu", "Erf", "Softplus", "LeakyRelu"]
)
def test_functions_on_narrow_and_extreme_inputs(operator, size):
    net = Net()
    model = net.model(getattr(net, operator)(net.input(50)))
    assert_follows_onnxruntime(model, {"x": net.samples()["x"] * np.float32(size)}, 35 if size > 1 else 55)


def test_sign_by_hand():
    net = Net()
    assert exactly(net, net.Sign(net.input(4)), [-128, -1, 0, 127]).tolist() == [-1, -1, 0, 1]


def test_lrn_with_an_even_size_by_hand():
    net = Net()
    y = net.LRN(net.input(3, 1, 1), size=2, alpha=2.0, beta=1.0)
    np.testing.assert_allclose(exactly(net, y, [[[1]], [[2]], [[3]]]).ravel(), [1 / 6, 2 / 14, 3 / 10], atol=1e-3)


def test_float16():
    net = Net()
    x = net.input(3, 5, 5, dtype=np.float16)
    y = net.Conv(x, net.Cast(net.random(4, 3, 3, 3), to=onnx.TensorProto.FLOAT16), net.random(4).astype(np.float16))
    samples = {"x": net.samples()["x"].astype(np.float16)}
    assert_follows_onnxruntime(net.model(net.Cast(net.Relu(y), to=onnx.TensorProto.FLOAT)), samples, 55)


def test_free_image_size_comes_from_the_data():
    net = Net()
    model = net.model(net.Conv(net.input(1, "H", "W"), net.random(2, 1, 3, 3)))
    loaded = bittrue.load(model)
    for shape in ((6, 9), (1, 5, 4), (7, 5, 1)):
        program = bittrue.quantize(loaded, np.ones((2, *shape), np.uint8))
        assert program.inputs[0].port.shape == (1, *(size for size in shape if size > 1))


def test_every_unsupported_node_is_listed_at_once():
    net = Net()
    x = net.input(3, 8, 8)
    y = net.Resize(net.Sin(x, name="a"), None, [1.0, 1.0, 2.0, 2.0], mode="linear", name="b")
    y = net.Mystery(net.Relu(net.Softmax(y), name="c"), domain="com.example", name="d")
    y = net.Relu(net.Conv(y, net.random(3, 3, 1, 1), name="e", colour=3), name="fine")
    net.Cos(x, name="unused")
    listed = bittrue.inspect(net.model(y)).unsupported
    assert [(node.name, node.operator, node.attribute) for node in listed] == [
        ("a", "Sin", None),
        ("b", "Resize", "mode"),
        ("c", "Relu", None),
        ("d", "Mystery", None),
        ("e", "Conv", "colour"),
    ]
    with pytest.raises(bittrue.UnsupportedError, match=r"(?s)Sin 'a'.*Conv 'e'"):
        bittrue.load(net.model(y))


@pytest.mark.parametrize(
    "mix",
    [
        lambda net, x: net.Sub(x, net.ReduceMean(x, [0])),
        lambda net, x: net.Softmax(x, axis=0),
        lambda net, x: net.Add(x, net.random(4, 3)),
        lambda net, x: net.Slice(x, [-1], [-9], [0], [-1]),
        lambda net, x: net.Flatten(x, axis=0),
    ],
)
def test_mixing_the_samples_of_a_batch_is_refused(mix):
    net = Net(batch=4)
    model = net.model(mix(net, net.input(3)))
    with pytest.raises(bittrue.InputError, match="batch"):
        bittrue.quantize(model, net.samples())


def test_local_functions_are_expanded():
    net = Net()
    model = net.model(net.Double(net.input(3), domain="local"))
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(
        helper.make_function("local", "Double", ["a"], ["b"], body, [helper.make_opsetid("", net.opset)])
    )
    assert_follows_onnxruntime(model, net.samples())


def test_onnx_own_cases_pass_or_are_refused_by_name():
    outcomes = {case.name: onnx_cases.outcome(case) for case in onnx_cases.cases()}
    passed = {case.model.graph.node[0].op_type for case in onnx_cases.cases() if outcomes[case.name] == "passed"}
    assert passed >= {"Conv", "ConvTranspose", "Gemm", "MaxPool", "AveragePool", "LRN", "Resize", "QLinearConv"}
    assert list(outcomes.values()).count("passed") >= 280
