import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import bittrue
from bittrue.automap import inverse_dft, k_space, sampled_rows, untrained
from bittrue.graphs.folder import write_folder
from tests.networks import run_onnx, snr


def blobs(count, size, seed):
    """A few bright ellipses on black."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:size, :size] / size
    cy, cx, ry, rx, level = rng.uniform([0.3, 0.3, 0.1, 0.1, 80], [0.7, 0.7, 0.3, 0.3, 255], (count, 3, 1, 1, 5)).T
    inside = ((y[..., None, None] - cy) / ry) ** 2 + ((x[..., None, None] - cx) / rx) ** 2 < 1
    return (inside * level).max(axis=2).transpose(2, 0, 1).astype(np.uint8)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("automap")
    return bittrue.train_automap(blobs(300, 32, 0), folder, blobs(32, 32, 1), size=16, epochs=2, threads=1)


@pytest.mark.parametrize("size", [4, 7, 16])
def test_before_training_it_is_the_inverse_dft(size):
    images = np.random.default_rng(0).random((3, 1, size, size)) / 8  # dim, so that tanh is straight
    samples = k_space(images, sampled_rows(size, 1), 0, np.random.default_rng(0))
    assert snr(inverse_dft(samples), images) > 120
    assert snr(run_onnx(untrained(size, 0), {"kspace": samples})["image"], images) > 60


@pytest.mark.parametrize("size", [4, 9, 16, 64])
@pytest.mark.parametrize("keep", [0.01, 0.25, 0.5, 0.75, 0.9, 1])
def test_the_sampled_rows_are_symmetric_and_about_as_many_as_asked(size, keep):
    rows = sampled_rows(size, keep)
    assert rows[0] and (rows[1:] == rows[:0:-1]).all()
    assert abs(rows.sum() - keep * size) <= 1


def test_noise_is_as_asked_on_the_sampled_rows_only():
    rows = sampled_rows(16, 0.5)
    parts = k_space(np.zeros((200, 1, 16, 16)), rows, 0.05, np.random.default_rng(0)).reshape(200, 2, 16, 16)
    assert not parts[:, :, ~rows].any()
    assert parts[:, :, rows].std(axis=(0, 2, 3)) == pytest.approx(0.05, rel=0.02)


def test_it_is_the_papers_network_and_beats_the_inverse_dft(trained):
    model = onnx.load(trained.model)
    onnx.checker.check_model(model, full_check=True)
    operators = "Gemm Tanh Gemm Tanh Reshape Conv Relu Conv Relu ConvTranspose"
    assert [node.op_type for node in model.graph.node] == operators.split()
    assert trained.parameters == 3 * 16**4 + 2 * 16**2 + 1664 + 102_464 + 3137
    assert trained.macs == 3 * 16**4 + 16**2 * 64 * (25 + 25 * 64 + 49)
    with np.load(trained.test) as test:
        errors = np.square(run_onnx(model, {"kspace": test["x"]})["image"] - test["y"]).mean(axis=(1, 2, 3))
    assert trained.psnr == pytest.approx(-10 * np.log10(errors).mean(), abs=1e-3)
    assert trained.psnr > trained.inverse_dft + 4


@pytest.mark.parametrize("method", [None, "chebnet"])
def test_it_co_simulates(method, trained, tmp_path):
    model = trained.model
    if method:
        options = {"method": method, "order": 3, "layers": "all", "calib": trained.train, "calib_samples": 32}
        model = bittrue.approximate(model, tmp_path / "new.onnx", **options, threads=1).path
    program = bittrue.quantize(model, trained.train, input="s16", calib_samples=32, threads=1)
    design = bittrue.write_verilog(program, tmp_path / "design", multipliers=128, memory_bits=512, on_chip_bits=2**18)
    assert design.external_bytes >= 3 * 16**4
    run = bittrue.cosimulate(tmp_path / "design", trained.test, frames=2, mode="fast", simulator="verilator")
    assert (run.frames, run.mismatches) == (2, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 3}, "--size is 3"),
        ({"size": 128}, "fourth power"),
        ({"noise": float("nan")}, "--noise is nan"),
        ({"keep": 0}, "--keep 0"),
        ({"epochs": 0}, "0 epochs"),
        ({"seed": -1}, "seed"),
        ({"train": np.zeros((8, 8, 8))}, "all black"),
        ({"train": np.ones((2, 8, 8))}, "too little to train"),
        ({"train": np.full((8, 8, 8), np.inf)}, "NaN or infinity"),
        ({"train": np.ones((8, 3, 8, 8))}, "1 channels"),
        ({"train": "nowhere.npz"}, "nowhere.npz"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(options, message, tmp_path):
    with pytest.raises(bittrue.InputError, match=message):
        bittrue.train_automap(**{"train": blobs(8, 8, 0), "directory": tmp_path / "out", "size": 8} | options)
    assert not list(tmp_path.iterdir())


def test_the_users_images_are_not_overwritten(tmp_path):
    np.savez(tmp_path / "train.npz", x=blobs(8, 8, 0))
    with pytest.raises(bittrue.InputError, match="did not write it"):
        bittrue.train_automap(tmp_path / "train.npz", tmp_path, size=8)


def test_a_model_that_the_user_replaced_is_refused_before_the_training(tmp_path, monkeypatch):
    write_folder(tmp_path, {"automap.onnx": b"ours"})
    (tmp_path / "automap.onnx").write_text("mine")
    monkeypatch.setattr("bittrue.automap.FloatModel.tuned", lambda *arguments: pytest.fail("it trained"))
    with pytest.raises(bittrue.InputError, match="did not write it"):
        bittrue.train_automap(blobs(8, 8, 0), tmp_path, size=8)


def test_the_command_on_a_folder_of_images(tmp_path):
    (tmp_path / "images").mkdir()
    for number, image in enumerate(blobs(12, 20, 0)):
        Image.fromarray(image[:, :17]).save(tmp_path / f"images/{number}.png")
    line = ["automap", "--train", tmp_path / "images", "-o", tmp_path / "out", "--size", "6", "--epochs", "1", "--json"]
    result = json.loads(
        subprocess.run([sys.executable, "-m", "bittrue", *line], capture_output=True, check=True).stdout
    )
    assert bittrue.inspect(result["model"]).input_shapes == {"kspace": (72,)}
    assert "give others with --data" in result["notes"][-1]
