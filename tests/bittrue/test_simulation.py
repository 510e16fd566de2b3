import subprocess
import sys

import numpy as np
import onnx
import pytest

import bittrue
from benchmarks import corpus as models
from bittrue.sim.metrics import Accuracy
from tests.networks import Net, run_onnx


@pytest.fixture(scope="module")
def classifier():
    """A model, samples, and labels on which it is mostly right."""
    net = Net()
    model = net.model(y := net.Softmax(net.Gemm(net.input(12), net.random(8, 12), transB=1)))
    x = net.samples(1000)["x"]
    return model, x, run_onnx(model, {"x": x + 0.3 * net.samples(1000, seed=2)["x"]})[y].argmax(axis=1)


def test_scores_are_those_of_the_outputs(classifier, tmp_path):
    model, x, y = classifier
    result = bittrue.simulate(model, (x, y), x + 1e-3, bits=3, outputs=tmp_path / "o.npz")
    [ours], [theirs] = np.load(tmp_path / "o.npz").values(), run_onnx(model, {"x": x}).values()
    assert result.quantized == pytest.approx(100 * np.mean(ours.argmax(axis=1) == y))
    assert result.float == pytest.approx(100 * np.mean(theirs.argmax(axis=1) == y))
    assert result.top5["float"] == pytest.approx(
        100 * np.mean((theirs.argsort(axis=1)[:, -5:] == y[:, None]).any(axis=1))
    )
    assert result.drop == pytest.approx(result.float - result.quantized)
    assert (result.samples, result.overlap) == (1000, 0)
    assert any("Softmax" in note for note in result.notes)
    assert bittrue.simulate(model, (x, np.eye(8)[y]), x + 1e-3, bits=3, backend="golden") == result


def test_the_paired_interval_covers_the_true_drop():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        kind = rng.choice(3, 500, p=[0.95, 0.04, 0.01])  # both right, lost, gained
        accuracy = Accuracy(0)
        accuracy.add(np.zeros(500), np.eye(2)[(kind == 1) * 1], np.eye(2)[(kind == 2) * 1])
        low, high = accuracy.score().drop_interval
        covered += low <= 3 <= high
    assert 930 <= covered <= 975


def test_samples_that_calibrate_are_not_scored(classifier, tmp_path):
    model, x, y = classifier
    result = bittrue.simulate(model, (x, y), outputs=tmp_path / "o.npz")
    assert (result.samples, result.calibration_samples, result.overlap) == (900, 100, 0)
    assert [len(rows) for rows in np.load(tmp_path / "o.npz").values()] == [1000]
    assert bittrue.simulate(model, (x, y), limit=50).samples == 50
    with pytest.raises(bittrue.InputError, match="too few samples"):
        bittrue.simulate(model, x[:1])


def test_an_overlap_is_reported_even_for_a_saved_program(classifier):
    model, x, y = classifier
    for result in (
        bittrue.simulate(model, (x, y), x[:30]),
        bittrue.simulate(bittrue.quantize(model, x[:30]), (x.astype(float), y)),
    ):
        assert (result.samples, result.overlap) == (1000, 30)
        assert "overlaps" in result.notes[0]


def test_a_score_near_chance_blames_preprocessing(classifier):
    model, x, y = classifier
    assert "preprocessing" in bittrue.simulate(model, (x, y), mean=50).notes[0]
    assert "preprocessing" not in str(bittrue.simulate(model, (x, y)).notes)


def test_a_program_refuses_options_but_its_own_preprocessing(classifier):
    model, x, y = classifier
    program = bittrue.quantize(model, x + 1, scale=0.5)
    assert (
        bittrue.simulate(program, (x, y), scale="1/2").quantized
        == bittrue.simulate(model, (x, y), x + 1, scale=0.5).quantized
    )
    for option in ({"bits": 4}, {"scale": 1}, {"calib": x}):
        with pytest.raises(bittrue.InputError, match=f"--{next(iter(option))} cannot change a Program"):
            bittrue.simulate(program, x, **option)


@pytest.mark.parametrize("raw_targets", [False, True])
def test_psnr(raw_targets):
    net = Net()
    model = net.model(net.Add(net.input(1, 4, 4), 0.01))
    x = np.random.default_rng(0).integers(0, 256, (50, 1, 4, 4), dtype=np.uint8)
    result = bittrue.simulate(model, (x, x if raw_targets else x / 255), scale="1/255", bits=16)
    assert (result.metric, result.float, result.quantized) == (
        "psnr",
        pytest.approx(40, abs=0.01),
        pytest.approx(40, abs=0.05),
    )


@pytest.mark.parametrize("last", ["Identity", "Sigmoid"])
def test_one_output_for_two_classes(last):
    net = Net()
    model = net.model(getattr(net, last)(net.MatMul(net.input(2), [[1.0], [-1.0]])))
    x = net.samples(200)["x"]
    assert bittrue.simulate(model, (x, x[:, 0] > x[:, 1])).float == 100


def test_the_layer_table_counts_saturation_but_not_relu():
    net = Net()
    model = net.model(net.MatMul(net.Relu(net.MatMul(net.input(1), [[1.0]], name="first")), [[1.0]]))
    x = np.arange(-100, 100, dtype=np.int8)[:, None]
    first, _ = bittrue.simulate(model, x, x[:8], layers={"first": {"activations": "u4.0"}}).layers
    meant = x.clip(min=0).astype(float)
    assert (first.activations, first.saturated) == ("u4.0", pytest.approx(np.mean(x > 15)))
    assert first.sqnr_db == pytest.approx(10 * np.log10((meant**2).sum() / ((meant - meant.clip(max=15)) ** 2).sum()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x, y[:-1]), "1000 samples but 999 labels"),
        (lambda x, y: (x, y + 1), "A label is 8"),
        (lambda x, y: (x, y + 0.5), "A label is"),
        (lambda x, y: (x, np.eye(9)[y]), "one-hot over the model's 8"),
        (lambda x, y: (x, y.astype(str)), "not all finite numbers"),
        (lambda x, y: (x, x * 9), "neither a label nor shaped like"),
        (lambda x, y: (x[:, :5], y), r"shape \(12,\), but the data is \(1000, 5\)"),
        (lambda x, y: (np.where(np.arange(1000)[:, None] == 999, np.inf, x), y), "NaN or infinity"),
        (lambda x, y: x[:0], "no samples"),
    ],
)
def test_bad_data_leaves_no_output(classifier, tmp_path, change, message):
    model, x, y = classifier
    with pytest.raises(bittrue.InputError, match=message):
        bittrue.simulate(model, change(x, y), x, outputs=tmp_path / "o.npz")
    assert not list(tmp_path.iterdir())


def test_outputs_never_replace_the_users_data(classifier, tmp_path):
    model, x, _ = classifier
    np.savez(data := tmp_path / "data.npz", x=x)
    with pytest.raises(bittrue.InputError, match="did not write"):
        bittrue.simulate(model, data, outputs=data)
    for _ in range(2):
        bittrue.simulate(model, data, outputs=tmp_path / "o.npz")
    np.testing.assert_array_equal(np.load(data)["x"], x)


def test_check_finds_a_planted_fault(classifier, monkeypatch):
    model, x, _ = classifier
    assert (clean := bittrue.check(model, x, limit=10)).mismatches == 0
    assert clean.values == 10 * (12 + 8)
    trace = bittrue.Simulator.trace

    def faulty(self, samples, frames):
        codes = trace(self, samples, frames)
        codes[self.program.steps[0].name][3, 0, 0, 5] += 1
        return codes

    monkeypatch.setattr(bittrue.Simulator, "trace", faulty)
    result = bittrue.check(model, x, limit=10)
    assert (result.mismatches, result.first.sample, result.first.index) == (1, 3, (0, 0, 5))


def test_memory_does_not_grow_with_the_data(tmp_path):
    net = Net()
    onnx.save(net.model(net.GlobalAveragePool(net.input(3, 32, 32))), tmp_path / "m.onnx")
    script = (
        "import bittrue, sys; bittrue.simulate(*sys.argv[1:]); "
        "print(next(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"
    )
    peaks = []
    for count in (10_000, 10_000, 100_000):  # the first run may have to compile
        np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (count, 3, 32, 32))
        peaks.append(
            int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.onnx", tmp_path / "x.npy"]))
        )
    assert peaks[2] < 1.2 * peaks[1]


def test_simulating_imports_neither_torch_nor_hdl():
    script = (
        "import sys, bittrue.cli; assert 'numpy' not in sys.modules; "
        "from tests.networks import random_network; n = random_network(0); bittrue.simulate(n.model, n.samples); "
        "assert not {'torch', 'amaranth', 'cocotb'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_lenet_at_8_bits(corpus):
    result = models.simulate(corpus, "lenet_caffe", bits=8)
    assert (result.samples, result.float, result.overlap) == (10_000, 99.16, 0)
    assert result.drop <= 0.1
    found = bittrue.inspect(corpus / "models/lenet_caffe.onnx")
    assert (found.parameters, found.macs) == (431_080, 2_293_000)


@pytest.mark.parametrize("name", models.MODELS)
def test_third_party_models(corpus, name):
    """A few samples of each. benchmarks/corpus.py runs them all."""
    large = models.MODELS[name].data in ("imagenet", "grey", "noisy mri")
    result = models.simulate(corpus, name, bits=16, limit=10 if large else 200, calib_samples=8 if large else 64)
    if result.metric == "top1":
        assert result.float >= 40
        assert abs(result.drop) <= (1 if "qdq" in name else 0.5)
    else:
        assert result.quantized >= models.LEAST_DB


def test_labels_cannot_score_an_image():
    net = Net()
    result = bittrue.simulate(net.model(net.Relu(net.input(1, 4, 4))), (net.samples()["x"], np.arange(24)))
    assert (result.metric, result.notes[0][:23]) == ("sqnr_db", "The labels are not used")
