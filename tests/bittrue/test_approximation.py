import json
import subprocess
import sys
from importlib import resources

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.polynomial import chebyshev
from onnx import numpy_helper

import bittrue
from bittrue.graphs.convolutions import read_convolutions
from bittrue.graphs.filter_banks import gram_vectors
from bittrue.graphs.ops import FIXED_FILTER, is_fixed
from bittrue.graphs.preprocessing import Preprocessing
from tests.networks import Net, assert_follows_onnxruntime, networks, run_onnx, snr

DEMO = resources.files("bittrue.demo")


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return tmp_path_factory.mktemp("approximated") / "new.onnx"


def rewritten(model, output, method="basis", order=2, layers="all", **options):
    result = bittrue.approximate(model, output, method=method, order=order, layers=layers, threads=1, **options)
    return result, onnx.load(output)


def one_layer(inputs=8, outputs=8, kernel=(5, 5), size=(9, 8), operator="Conv", **attributes):
    net = Net()
    y = getattr(net, operator)(
        net.input(inputs, *size), net.random(outputs, inputs, *kernel), net.random(outputs), name="layer", **attributes
    )
    return net.model(y), net.samples(40)


def agreement(new, old, samples):
    return min(snr(y, run_onnx(old, samples)[name]) for name, y in run_onnx(new, samples).items())


def fixed_filters(model):
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return {node.name: stored[node.input[1]] for node in model.graph.node if node.doc_string == FIXED_FILTER}


@st.composite
def layers(draw, odd=False):
    """One convolution with any attributes, as a function of the `kernels` of the given shape."""
    rank, transposed, groups = draw(st.sampled_from([2, 2, 1])), draw(st.booleans()), draw(st.integers(1, 3))
    inputs, outputs = draw(st.sampled_from([(1, 1), (2, 3), (7, 1)]))

    def each(values, count=1):
        return [draw(st.sampled_from(values)) for _ in range(rank * count)]

    kernel, dilations = each([1, 3, 5] if odd else [1, 2, 3, 4, 5]), each([1, 1, 2])
    assume(max(kernel) > 1)
    attributes = {"group": groups, "strides": each([1] if transposed else [1, 1, 2, 3])}
    if auto_pad := draw(st.sampled_from([None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID"])):
        attributes["auto_pad"] = auto_pad
    else:
        pads = np.array(each([0, 1, 2, 4], 2))
        pads = np.minimum(pads, np.tile(np.subtract(kernel, 1) * dilations, 2)) if transposed else pads
        attributes |= {"pads": pads.tolist(), "dilations": dilations}
    net = Net(opset=draw(st.sampled_from([9, 13, 22])), batch=draw(st.sampled_from(["N", 1, 2])))
    x, bias = net.input(groups * inputs, *[12, 11][:rank]), [net.random(groups * outputs)] * draw(st.booleans())

    def build(kernels):
        operator = net.ConvTranspose if transposed else net.Conv
        return net.model(operator(x, kernels, *bias, **attributes)), net.samples(4)

    return build, (groups * inputs, outputs, *kernel) if transposed else (groups * outputs, inputs, *kernel)


def test_the_filters_are_the_discrete_chebyshev_polynomials():
    rows = [[1, 1, 1, 1, 1], [-2, -1, 0, 1, 2], [2, -1, -2, -1, 2], [-1, 2, 0, -2, 1], [1, -4, 6, -4, 1]]
    assert np.array(gram_vectors(5, 9)).tolist() == rows
    for taps in range(1, 12):  # they span what the continuous ones do on even taps, degree by degree
        ours = np.array(gram_vectors(taps, taps)).T
        theirs = np.linalg.qr(chebyshev.chebvander(np.linspace(-1, 1, taps), taps - 1))[0]
        np.testing.assert_allclose(np.abs(theirs.T @ ours / np.linalg.norm(ours, axis=0)), np.eye(taps), atol=1e-9)


def test_order_9_is_exact_for_5x5_and_order_8_is_not(output):
    model, samples = one_layer(pads=[2] * 4)
    result, new = rewritten(model, output, order=9, calib=samples)
    assert (result.layers[0].filters, result.layers[0].energy_kept) == (25, 1)
    assert agreement(new, model, samples) > 110
    result, new = rewritten(model, output, order=8)
    assert result.layers[0].filters == 24
    assert 10 < agreement(new, model, samples) < 20  # white noise, with one part in 25 missing


@settings(max_examples=60)
@given(layers())
def test_the_full_basis_is_exact_with_any_attributes(output, layer):
    build, shape = layer
    model, samples = build(np.random.default_rng(0).standard_normal(shape))
    result, new = rewritten(model, output, order=9)
    assert agreement(new, model, samples) > 100
    assert result.macs_after == bittrue.inspect(output).macs == result.layers[0].macs_after


@settings(max_examples=60)
@given(layers(odd=True), st.booleans())
def test_chebnet_is_exact_for_a_centre_and_its_neighbours_with_any_attributes(output, layer, fitted):
    build, shape = layer
    distance = sum(np.abs(axis - taps // 2) for axis, taps in zip(np.indices(shape[2:]), shape[2:], strict=True))
    centre, near = np.random.default_rng(0).standard_normal((2, *shape[:2], *[1] * distance.ndim))
    model, samples = build(centre * (distance == 0) + near * (distance == 1))
    new = rewritten(model, output, "chebnet", 2, calib=samples if fitted else None)[1]
    assert agreement(new, model, samples) > 100


@pytest.mark.parametrize("outputs", [6, 1], ids=["recurrence", "clenshaw"])
def test_chebnet_is_a_chebyshev_series_in_the_laplacian(outputs, output):
    model, samples = one_layer(6, outputs, (7, 7), (6, 5), pads=[3] * 4)
    new = rewritten(model, output, "chebnet", 4)[1]
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in new.graph.initializer}
    if outputs == 1:
        mix, bias = (
            np.stack([stored[f"layer.mix{k}.weight"][..., 0, 0] for k in range(4)], 1),
            stored["layer.mix0.bias"],
        )
    else:
        mix, bias = stored["layer.mix.weight"].reshape(outputs, 4, 6), stored["layer.mix.bias"]
    rows, columns = (np.eye(n, k=1) + np.eye(n, k=-1) for n in (6, 5))
    values, vectors = np.linalg.eigh(-(np.kron(rows, np.eye(5)) + np.kron(np.eye(6), columns)) / 4)
    terms = np.einsum("pe,ek,qe->kpq", vectors, chebyshev.chebvander(values, 3), vectors)
    right = np.einsum("okc,kpq,ncq->nop", mix, terms, samples["x"].reshape(-1, 6, 30)) + bias[:, None]
    [y] = run_onnx(new, samples).values()
    assert snr(y.reshape(right.shape), right) > 100


@pytest.mark.parametrize("method", ["basis", "chebnet"])
@pytest.mark.parametrize("outputs", [8, 1])
def test_the_filters_stay_fixed_and_exact_in_a_program(method, outputs, output):
    model, samples = one_layer(outputs=outputs, pads=[2] * 4)
    result, new = rewritten(model, output, method, 3)
    program = assert_follows_onnxruntime(new, samples, 55)
    assert sum(is_fixed(step.op) for step in program.steps) == len(fixed_filters(new)) > 0
    assert program.macs == result.macs_after == 9 * 8 * 8 * outputs * {"basis": 6, "chebnet": 3}[method]


def test_additions_are_counted(output):
    model, _ = one_layer(pads=[2] * 4)
    # Two stencils of four taps and a subtraction. Then (1, 1, 1, 1, 1) thrice, and (-2, -1, 0, 1, 2) twice.
    assert rewritten(model, output, "chebnet", 3)[0].additions == 9 * 8 * 8 * (3 + 3 + 1)
    assert rewritten(model, output, "basis", 2)[0].additions == 9 * 8 * 8 * (3 * 4 + 2 * 3)


@pytest.mark.parametrize("method", ["basis", "chebnet"])
@pytest.mark.parametrize("attributes", [{}, {"strides": [2, 1], "group": 2, "pads": [0, 1, 3, 2]}])
def test_the_fit_to_activations_is_least_squares(method, attributes, output):
    net = Net()
    weights = net.random(4, 4 // attributes.get("group", 1), 5, 5)
    model = net.model(net.Conv(net.input(4, 12, 12), weights, net.random(4), **attributes))
    smooth = net.samples(200)["x"].cumsum(axis=2).cumsum(axis=3) + 3
    seen, fresh = {"x": smooth[:100]}, {"x": smooth[100:]}
    by_weights = agreement(rewritten(model, output, method)[1], model, fresh)
    new = rewritten(model, output, method, calib=seen)[1]
    assert agreement(new, model, fresh) > by_weights
    [y], [right] = (run_onnx(each, seen).values() for each in (new, model))
    # What is left has no mean, and no part along the fit.
    assert np.abs((y - right).mean(axis=(0, 2, 3))).max() < 1e-3
    assert abs(np.sum((y - right) * y)) < 0.02 * np.linalg.norm(y - right) * np.linalg.norm(y)


def mixed_network():
    net = Net()
    x = net.Conv(net.input(3, 12, 12), net.random(16, 3, 3, 3), name="first")
    x = net.Conv(x, net.random(16, 1, 3, 3), group=16, name="depthwise")
    x = net.Conv(x, net.random(16, 16, 1, 1), name="pointwise")
    x = net.Conv(x, net.random(16, 16, 4, 4), name="even")
    return net.model(net.ConvTranspose(x, net.random(16, 2, 3, 3), strides=[2, 2], name="up"))


def test_by_default_only_layers_that_get_cheaper_are_rewritten(output):
    result = rewritten(mixed_network(), output, "chebnet", 3, None)[0]
    reasons = {layer.name: layer.reason for layer in result.layers}
    assert reasons.pop("first") is None
    for name, reason in {"depthwise": "would take", "pointwise": "1x1", "even": "centre", "up": "strides"}.items():
        assert reason in reasons[name]
    assert result.macs_before - result.macs_after == 100 * 16 * 3 * (9 - 3)
    result = rewritten(mixed_network(), output, "chebnet", 3, "depthwise, first")[0]
    assert [layer.name for layer in result.layers if not layer.reason] == ["first", "depthwise"]
    assert rewritten(mixed_network(), output, "basis", 9, None)[0].notes == ["No layer was rewritten."]


def test_a_model_can_be_approximated_again_and_keeps_its_free_sizes(output, tmp_path):
    net = Net()
    x = net.Conv(net.input(2, "H", "W"), net.random(4, 2, 3, 3), name="a", auto_pad="SAME_UPPER")
    model = net.model(net.Conv(net.Relu(x), net.random(4, 4, 3, 3), name="b"))
    assert "Free sizes" in rewritten(model, tmp_path / "once.onnx", order=5, layers=["a"])[0].notes[0]
    result, new = rewritten(tmp_path / "once.onnx", output, order=5, shape="2,6,6")
    assert [(layer.name, layer.filters) for layer in result.layers] == [("a.mix", None), ("b", 9)]
    assert agreement(new, model, {"x": net.random(2, 2, 13, 7)}) > 100


def test_layers_may_share_a_name_and_their_weights(output):
    net = Net()
    weights = net.Identity(net.random(2, 2, 3, 3))
    model = net.model(net.Conv(net.Conv(net.input(2, 7, 7), weights, name="same"), weights, name="same"))
    new = rewritten(model, output, order=5)[1]
    model.graph.node[-1].name = "other"  # for onnxruntime
    assert agreement(new, model, net.samples()) > 100


def test_half_precision_and_computed_weights(output):
    net = Net()
    weights = net.Transpose(net.Cast(net.random(3, 3, 4, 4), to=onnx.TensorProto.FLOAT16), perm=[3, 2, 0, 1])
    model = net.model(net.Conv(net.input(4, 6, 6, dtype=np.float16), weights))
    new = rewritten(model, output, order=5)[1]
    assert {node.op_type for node in new.graph.node} == {"Conv", "Concat"}
    assert agreement(new, model, {"x": net.random(3, 4, 6, 6).astype(np.float16)}) > 50


@settings(max_examples=60)
@given(networks())
def test_the_trained_module_follows_onnxruntime_and_its_weights_are_the_files(network):
    import torch

    from bittrue.training.floating import Network

    model = bittrue.load(network.model)
    graph, found = read_convolutions(model, model.graph().inputs, Preprocessing())
    assume(found)
    module = Network(graph, found)
    values, right = module(module.front(network.samples)), run_onnx(network.model, network.samples)
    for port in graph.outputs:
        assert snr(port.finish(values[port.tensor].detach().numpy()), right[port.name]) > 80
    # The gradient, against a difference of onnxruntime's outputs for weights that are moved along it.
    port, (weights, _) = graph.outputs[0], module.parameters[found[0].node.name]
    assume(values[port.tensor].requires_grad)
    [slope] = torch.autograd.grad(values[port.tensor].square().sum(), weights, materialize_grads=True)
    assume(slope.norm() > 1)
    [stored] = (tensor for tensor in network.model.graph.initializer if tensor.name == found[0].proto.input[1])
    ends = []
    for side in (1, -1):
        stored.raw_data = (weights + side * 1e-3 * slope / slope.norm()).detach().numpy().tobytes()
        ends.append(np.square(run_onnx(network.model, network.samples)[port.name], dtype=np.float64).sum())
    assert (ends[0] - ends[1]) / 2e-3 == pytest.approx(slope.norm().item(), rel=0.05)


def test_fine_tuning_wins_back_accuracy_and_leaves_the_filters(output):
    common = {"data": DEMO / "test.npz", "limit": 500, "scale": "1/255", "method": "chebnet"}
    fitted, before = rewritten(DEMO / "fashion.onnx", output, calib=DEMO / "train.npz", **common)
    tuned, after = rewritten(DEMO / "fashion.onnx", output, train=DEMO / "train.npz", epochs=3, **common)
    assert fitted.before == tuned.before > tuned.after > fitted.after + 5
    assert (
        tuned.after == bittrue.simulate(output, DEMO / "test.npz", DEMO / "train.npz", limit=500, scale="1/255").float
    )
    np.testing.assert_equal(fixed_filters(after), fixed_filters(before))
    assert not tuned.notes


def test_samples_that_were_fitted_to_are_not_scored_unnoticed(output):
    model, samples = one_layer()
    result = rewritten(model, output, data=samples)[0]
    assert (result.fitted_samples, result.samples, result.metric) == (20, 20, "sqnr_db")
    assert "40 scored samples" in rewritten(model, output, data=samples, calib=samples)[0].notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "cheb"}, "chebnet"),
        ({"order": 0}, "--order is 0"),
        ({"order": 10**9}, "1 to 32"),
        ({"layers": "frist"}, "no convolution named 'frist'.*first"),
        ({"layers": "all"}, r"'up' cannot be rewritten.*strides \[2, 2\]"),
        ({"layers": ["even"], "method": "chebnet"}, "'even' cannot be rewritten.*4 x 4"),
        ({"calib": np.zeros((4, 3, 5, 5))}, "takes samples of shape"),
        ({"calib": np.full((4, 3, 12, 12), np.nan)}, "NaN"),
        ({"train": np.ones((2, 3, 12, 12))}, "too little to train"),
        ({"train": np.ones((8, 3, 12, 12)), "epochs": 0}, "0 epochs"),
        ({"epochs": 3}, "--train"),
        ({"limit": 3}, "--data"),
        ({"bits": 8}, "bits"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(options, message, tmp_path):
    with pytest.raises(bittrue.InputError, match=message):
        rewritten(mixed_network(), tmp_path / "new.onnx", **{"layers": None} | options)
    assert not list(tmp_path.iterdir())


def test_unsuitable_models_and_destinations_are_refused(tmp_path, output):
    model, samples = one_layer()
    onnx.save(model, theirs := tmp_path / "theirs.onnx")
    program = bittrue.quantize(model, samples)
    bittrue.export(program, "qdq", tmp_path / "qdq.onnx")
    rewritten(model, output)
    for source, destination, message in [
        (model, theirs, "did not write it"),
        (output, output, "the model itself"),
        (model, tmp_path / "new.bt", r"\.onnx"),
        (program, output, "already quantised"),
        (tmp_path / "qdq.onnx", output, "already quantised"),
    ]:
        with pytest.raises(bittrue.InputError, match=message):
            rewritten(source, destination)
    assert onnx.load(theirs) == model


def test_the_command(tmp_path):
    line = ["approximate", DEMO / "fashion.onnx", "--method", "basis", "--order", "2", "-o", tmp_path / "new.onnx"]
    done = subprocess.run([sys.executable, "-m", "bittrue", *line, "--json"], capture_output=True, check=True)
    result = json.loads(done.stdout)
    assert result["macs_before"] > result["macs_after"] == bittrue.inspect(tmp_path / "new.onnx").macs
    onnx.checker.check_model(tmp_path / "new.onnx", full_check=True)
