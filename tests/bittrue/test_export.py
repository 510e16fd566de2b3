import json
import shutil
import subprocess
from fractions import Fraction

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.change_batchsize import ChangeBatchSize
from qonnx.transformation.infer_shapes import InferShapes

import bittrue
from benchmarks.corpus import MODELS, data_for
from bittrue.graphs.export import inexact_steps, to_onnx
from tests.networks import Net, networks, random_network, run_onnx, snr


def run_qonnx(model, x):
    model = ModelWrapper(model)
    runs = [execute_onnx(model, {model.graph.input[0].name: sample[None].astype(np.float32)}) for sample in x]
    return {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}


def assert_same(program, theirs, x):
    for name, ours in bittrue.Simulator(program).run(x).items():
        if inexact_steps(program):
            assert snr(theirs[name], ours) > 20
        else:
            np.testing.assert_array_equal(theirs[name], ours)


@settings(max_examples=40)
@given(
    networks(),
    st.sampled_from(
        [
            {"bits": 4},
            {"rounding": "up"},
            {"rounding": "floor", "scheme": "pow2"},
            {"scheme": "minifloat", "bits": 5},
            {"weights": "binary"},
            {"scheme": "scaled"},
        ]
    ),
)
def test_qonnx_on_random_networks(network, options):
    try:
        program, x = bittrue.quantize(network.model, network.samples, **options), network.samples["x"][:3]
        model = to_onnx(program, "qonnx")
    except bittrue.InputError as error:
        assert "would have no effect" in str(error) or "a function of a minifloat" in str(error)
        return
    assert_same(program, run_qonnx(model, x), x)


@settings(max_examples=80)
@given(networks(), st.sampled_from([{"bits": 4}, {}, {"bits": 10}, {"scheme": "pow2"}, {"scheme": "scaled"}]))
def test_qdq_on_random_networks(network, options):
    program = bittrue.quantize(network.model, network.samples, **options)
    onnx.checker.check_model(model := to_onnx(program, "qdq"), full_check=True)
    assert_same(program, run_onnx(model, network.samples), network.samples)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", ["lenet_caffe", "resnet20_cifar10_torch"])
def test_the_qonnx_executor_gives_exactly_our_outputs(corpus, name, bits, tmp_path):
    test, train = data_for(corpus, name)
    program = bittrue.quantize(
        corpus / f"models/{name}.onnx", train, bits=bits, calib_samples=64, **MODELS[name].preprocessing
    )
    bittrue.export(program, "qonnx", tmp_path / "m.onnx")
    model = ModelWrapper(str(tmp_path / "m.onnx")).transform(ChangeBatchSize(50)).transform(InferShapes())
    x, [port] = np.load(test)["x"][:50], program.outputs
    everything = execute_onnx(model, {model.graph.input[0].name: x.astype(np.float32)}, return_full_exec_context=True)
    last = model.graph.node[-1].input[0] if port.softmax else port.name
    ours = bittrue.Simulator(program).trace(x)[port.tensor].reshape(50, 10) * program.tensors[port.tensor].scale
    np.testing.assert_array_equal(everything[last], ours)
    again = bittrue.Simulator(bittrue.quantize(tmp_path / "m.onnx", x)).run(x)
    np.testing.assert_equal(again, bittrue.Simulator(program).run(x))


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        ("qonnx", {"accumulator": "s10"}, "accumulator"),
        ("qonnx", {"rounding": "stochastic"}, "stochastic rounding"),
        ("qonnx", {"input": "s8:wrap"}, "s8:wrap"),
        ("qdq", {"rounding": "floor"}, "floor rounding"),
        ("qdq", {"input": "e4m3"}, "e4m3"),
        ("qdq", {"bits": 20}, "20 bits"),
    ],
)
def test_what_cannot_be_expressed_is_refused(to, options, message, tmp_path):
    net = Net()
    with pytest.raises(bittrue.InputError, match=f"(?s){to} cannot express.*{message}"):
        bittrue.export(
            net.model(net.MatMul(net.input(4), net.random(4, 4))), to, tmp_path / "m.onnx", net.samples(), **options
        )
    assert not list(tmp_path.iterdir())


def test_the_model_itself_is_not_overwritten(tmp_path):
    network = random_network(0)
    onnx.save(network.model, path := tmp_path / "m.onnx")
    with pytest.raises(bittrue.InputError, match="did not write"):
        bittrue.export(path, "qdq", path, network.samples)


def reproduce(folder):
    """Each layer of exported vectors, from the manifest and its files alone."""
    manifest = json.loads((folder / "manifest.json").read_text())

    def load(entry):
        return np.vectorize(int, [object])(np.load(folder / entry["npy"]))

    def fit(v, d, format, rounding):
        def one(v, d):
            excess = max(abs(v).bit_length() - format.get("precision", 999) - d, 0)
            exact = Fraction(v) / Fraction(2) ** (d + excess)
            code = {"even": round, "floor": lambda x: x // 1}[rounding](exact) << excess
            return code * (abs(code) >= format.get("least", 0))

        return np.vectorize(one, [object])(v, d)

    def check(layer):
        xs, y = [load(manifest["tensors"][name]) for name in layer["inputs"]], manifest["tensors"][layer["output"]]
        c, (height, width, channels) = {name: load(entry) for name, entry in layer["constants"].items()}, y["shape"]
        total = c["bias"]
        if "kernel" in layer:
            (top, left, bottom, right), (down, across) = layer["pads"], layer["stride"]
            fill = -(2**300) if layer["kind"] == "max_pool" else 0
            x = np.full(
                (len(xs[0]), top + xs[0].shape[1] + bottom, left + xs[0].shape[2] + right, xs[0].shape[3]), fill, object
            )
            x[:, top : x.shape[1] - bottom, left : x.shape[2] - right] = xs[0]
            starts = [(i * layer["dilation"][0], j * layer["dilation"][1]) for i, j in np.ndindex(*layer["kernel"])]
            taps = [x[:, r::down, q::across][:, :height, :width] for r, q in starts]
        if layer["kind"] == "conv":
            weights, depth = c["weights"].reshape(channels, len(taps), -1), c["weights"].shape[3]
            first = np.arange(channels) // (channels // layer["groups"]) * depth
            products = [tap[..., first + d] * weights[:, t, d] for t, tap in enumerate(taps) for d in range(depth)]
            if path := layer.get("datapath"):
                held, shift = path["accumulator"], c["accumulator_shift"]
                for added in [0, *(p * 2 ** c["lift"] for p in products)]:
                    total = fit(total + added, shift, held, path["rounding"]).clip(held["low"], held["high"])
                    total = total << np.maximum(shift, 0) >> np.maximum(-shift, 0)
            else:
                total = total + sum(products)
        else:
            total = (
                total
                + {
                    "max_pool": lambda: np.max(taps, axis=0),
                    "sum_pool": lambda: sum(taps),
                    "sum": lambda: sum(x * gain for x, gain in zip(xs, c["gains"], strict=True)),
                    "product": lambda: xs[0] * xs[1],
                    "lookup": lambda: c["table"][(xs[0] - layer["first"]).astype(int)],
                    "move": lambda: np.hstack([0 * xs[0][:, 0, 0, :1], *(x.reshape(len(x), -1) for x in xs)])[
                        :, c["index"].astype(int)
                    ],
                }[layer["kind"]]()
            )
        got = fit(total * c["multiplier"] + c["offset"], c["shift"], y["format"], layer["rounding"]).clip(
            layer["low"], layer["high"]
        )
        assert (got == load(y)).all(), layer["name"]

    for layer in manifest["layers"]:
        check(layer)
    return manifest


@pytest.mark.parametrize("seed", range(24))
def test_the_manifest_alone_reproduces_the_vectors(seed, tmp_path):
    network = random_network(seed, max_size=5, max_channels=4)
    has_weights = any(node.op_type in ("Conv", "Gemm") for node in network.model.graph.node)
    options = [
        {},
        {"scheme": "scaled"},
        {"accumulator": "s13"},
        {"weights": "e4m3", "accumulator": "e5m4", "rounding": "floor"},
    ]
    bittrue.export(
        network.model, "vectors", tmp_path, network.samples, limit=2, **options[seed % 4 if has_weights else 0]
    )
    assert reproduce(tmp_path)["samples"] == 2


def test_hex_and_header_hold_the_same_numbers(tmp_path):
    net = Net()
    model = net.model(net.MatMul(net.input(5), net.random(5, 3), name="*/ int x; /*\n#"))
    bittrue.export(model, "vectors", tmp_path, net.samples(), bits=5)
    entry = reproduce(tmp_path)["layers"][0]["constants"]["weights"]
    weights = np.load(tmp_path / entry["npy"]).ravel()
    assert [int(line, 16) for line in (tmp_path / entry["hex"]).read_text().split()] == (weights % 32).tolist()
    if not shutil.which("cc"):
        pytest.skip("the header needs a C compiler")
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "vectors.h"\nint main(void) '
        f'{{ for (int i = 0; i < 15; i++) printf("%d ", {entry["c"]}[i]); }}'
    )
    subprocess.run(["cc", "-Werror", "main.c"], cwd=tmp_path, check=True)
    assert list(map(int, subprocess.check_output([tmp_path / "a.out"]).split())) == weights.tolist()
