"""AUTOMAP (Zhu et al., Nature 555, 2018): a network from MRI's k-space to the image, built, trained and exported."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from threadpoolctl import threadpool_limits

from bittrue.data import Data, open_data
from bittrue.float_tuning import FloatModel, check_training, hold_out
from bittrue.graphs.errors import InputError
from bittrue.graphs.export import PRODUCER
from bittrue.graphs.files import PathLike
from bittrue.graphs.folder import check_folder, write_folder
from bittrue.graphs.importer import Model
from bittrue.graphs.importer.values import MAX_CONSTANT_SIZE
from bittrue.graphs.ops import Array
from bittrue.graphs.plan import Plan
from bittrue.graphs.ports import Port
from bittrue.graphs.preprocessing import Preprocessing
from bittrue.graphs.samples import fingerprints
from bittrue.loading import open_for
from bittrue.sim.engine import count_threads
from bittrue.sim.metrics import Number

SIZES = range(4, int((MAX_CONSTANT_SIZE / 3) ** 0.25))
"""The dense layers of a larger network have more weights than bittrue reads."""
MAX_PIXELS = 2**27

_CHANNELS = 64
_SQUEEZE = 0.25  # keeps the image in the part of tanh that is nearly straight
_INPUT, _OUTPUT = "kspace", "image"


@dataclass(frozen=True)
class Automap:
    """PSNRs are for a peak of 1, on the test images or, without any, on the training images that were held out."""

    model: str
    train: str
    test: str | None
    parameters: int
    macs: int
    rows: int
    best_epoch: int
    samples: int
    inverse_dft: Number
    psnr: Number
    notes: list[str]


def train_automap(
    train: Data,
    directory: PathLike,
    data: Data | None = None,
    *,
    size: int = 64,
    noise: float = 0.1,
    keep: float = 0.75,
    epochs: int = 8,
    learning_rate: float = 0.04,
    seed: int = 0,
    threads: int | None = None,
) -> Automap:
    """Write `automap.onnx`, and the k-space of the images `train` and `data` as `train.npz` and `test.npz`.

    Images become `size` square, with a peak of 1. A share `keep` of the rows of their unitary DFT is sampled, with
    Gaussian `noise` of that deviation on the real and on the imaginary parts.
    """
    if size not in SIZES:
        raise InputError(f"--size is {size}. Give {SIZES[0]} to {SIZES[-1]}: the weights grow as its fourth power.")
    if not (0 <= noise <= 10 and 0 < keep <= 1):
        raise InputError(f"--noise is {noise} and --keep {keep}. Give noise from 0 to 10, and keep above 0, up to 1.")
    check_training(epochs, learning_rate)
    threads, seed = count_threads(threads), Plan.of(seed=seed).seed
    folder, rows = Path(directory), sampled_rows(size, keep)
    images = {
        name: _read(given, size, name == "train")
        for name, given in (("train", train), ("test", data))
        if given is not None
    }
    peak = 255 if images["train"].dtype == np.uint8 and images["train"].max() > 1 else np.abs(images["train"]).max()
    if not peak:
        raise InputError("The training images are all black. Give others.")
    rng, pairs = np.random.default_rng([seed, 0]), {}
    for name, pixels in images.items():
        truth = (pixels / peak).astype(np.float32)
        pairs[name] = k_space(truth, rows, noise, rng), truth
    files = {f"{name}.npz": _npz(*pair) for name, pair in pairs.items()}
    check_folder(folder, [*files, "automap.onnx"])  # now, rather than after the training
    with threadpool_limits(threads):
        network = FloatModel(Model(untrained(size, seed), "AUTOMAP"), {}, Preprocessing(), threads)
        lessons = open_for(pairs["train"], network.model, network.preprocessing)
        proto, best_epoch = network.tuned(lessons, None, epochs, learning_rate, seed)
        write_folder(folder, files | {"automap.onnx": proto.SerializeToString()})
        network = replace(network, model=Model(proto, "AUTOMAP"))
        judge = open_for(pairs.get("test", pairs["train"]), network.model, network.preprocessing)
        scored = np.arange(len(judge)) if "test" in pairs else hold_out(len(judge), seed)[1]
        score = network.score(judge, scored, _inverse_dft)
    notes = list(score.notes)
    if "test" not in pairs:
        notes.append("These are the training images that chose the epoch. For a fair score, give others with --data.")
    elif overlap := int(np.isin(fingerprints({"x": images["test"]}), fingerprints({"x": images["train"]})).sum()):
        notes.append(f"{overlap} of the scored images are also among the training images.")
    return Automap(
        model=str(folder / "automap.onnx"),
        train=str(folder / "train.npz"),
        test=str(folder / "test.npz") if "test" in pairs else None,
        parameters=sum(math.prod(tensor.dims) for tensor in proto.graph.initializer if tensor.name != "square"),
        macs=network.graph.macs,
        rows=int(rows.sum()),
        best_epoch=best_epoch,
        samples=len(scored),
        inverse_dft=score.float,
        psnr=score.quantized,
        notes=notes,
    )


def sampled_rows(size: int, keep: float) -> Array:
    """Which rows of the DFT are measured: half of them at the centre, and the rest spread evenly outside it.

    A frequency and its negative go together, since for a real image either one would give the other away.
    """
    highest, pairs = size // 2, round((keep * size - 1) / 2)
    if keep == 1 or pairs >= highest:
        return np.ones(size, bool)
    centre = min(max((pairs + 1) // 2, 2 * pairs - highest + 1), pairs)
    outer = np.linspace(centre, highest - 1 + size % 2, pairs - centre + 1)[1:]
    return np.isin(np.abs(np.fft.fftfreq(size, 1 / size)).round(), [*range(centre + 1), *np.ceil(outer)])


def k_space(images: Array, rows: Array, noise: float, rng: np.random.Generator) -> Array:
    """For (samples, 1, n, n), the n * n real parts and then the imaginary ones. Rows that are not sampled are zeros."""
    spectra = np.fft.fft2(images, norm="ortho")
    parts = np.concatenate([spectra.real, spectra.imag], axis=1, dtype=np.float32)
    parts += noise * rng.standard_normal(parts.shape, np.float32)
    return np.where(rows[:, None], parts, 0).reshape(len(images), -1)


def inverse_dft(samples: Array) -> Array:
    """The plain reconstruction: the real part, with zeros for the missing rows."""
    size = math.isqrt(samples.shape[1] // 2)
    parts = samples.reshape(len(samples), 2, size, size)
    return np.fft.ifft2(parts[:, :1] + 1j * parts[:, 1:], norm="ortho").real


def _inverse_dft(samples: Mapping[str, Array]) -> dict[str, Array]:
    return {_OUTPUT: inverse_dft(samples[_INPUT])}


def untrained(size: int, seed: int) -> onnx.ModelProto:
    """The dense layers are the inverse DFT and the identity. One path through the convolutions passes that on."""
    rng, pixels = np.random.default_rng([seed, 1]), size * size
    y, x = np.divmod(np.arange(pixels, dtype=np.int32), size)
    turns = (np.outer(y, y) + np.outer(x, x)) % size
    wave = np.exp(2j * np.pi * np.arange(size) / size).astype(np.complex64) * (_SQUEEZE / size)

    first, second = (
        rng.uniform(-1, 1, (_CHANNELS, inputs, 5, 5)) / math.sqrt(25 * inputs) for inputs in (1, _CHANNELS)
    )
    last = np.zeros((_CHANNELS, 1, 7, 7))
    for kernels in (first, second, last):
        kernels[0] = 0
        kernels[0, 0, kernels.shape[2] // 2, kernels.shape[3] // 2] = 1
    layers: dict[str, tuple[str, Array, str | None, dict[str, int | list[int]]]] = {
        "dense1": ("Gemm", np.hstack([wave.real[turns], -wave.imag[turns]]), "Tanh", {"transB": 1}),
        "dense2": ("Gemm", np.eye(pixels, dtype=np.float32), "Tanh", {"transB": 1}),
        "conv1": ("Conv", first / _SQUEEZE, "Relu", {"pads": [2] * 4}),
        "conv2": ("Conv", second, "Relu", {"pads": [2] * 4}),
        "deconv": ("ConvTranspose", last, None, {"pads": [3] * 4}),
    }
    nodes, constants, value = [], [numpy_helper.from_array(np.array([-1, 1, size, size]), "square")], _INPUT
    for name, (operator, weights, activation, attributes) in layers.items():
        if name == "conv1":
            nodes.append(helper.make_node("Reshape", [value, "square"], [value := "map"], "reshape"))
        bias = np.zeros(weights.shape[operator == "ConvTranspose"], np.float32)
        stored = [
            numpy_helper.from_array(a.astype(np.float32), f"{name}.{k}") for k, a in (("w", weights), ("b", bias))
        ]
        inputs, value = [value, *(tensor.name for tensor in stored)], f"{name}.sums" if activation else _OUTPUT
        nodes.append(helper.make_node(operator, inputs, [value], name, **attributes))  # type: ignore[arg-type]
        if activation:
            nodes.append(
                helper.make_node(activation, [value], [value := f"{name}.out"], f"{name}.{activation.lower()}")
            )
        constants += stored
    ports = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ("samples", *shape))]
        for name, shape in ((_INPUT, (2 * pixels,)), (_OUTPUT, (1, size, size)))
    ]
    graph = helper.make_graph(nodes, "automap", ports[0], ports[1], constants)
    return helper.make_model(graph, producer_name=PRODUCER, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])


def _read(images: Data, size: int, training: bool) -> Array:
    framing = Preprocessing(resize=(size,), crop=(size,))
    data = open_data(images, [Port("x", "x", (1, size, size), True)], framing, training=training)
    if len(data) * size**2 > MAX_PIXELS:
        raise InputError(
            f"{data.name} has {len(data):,} images, past the limit of {MAX_PIXELS // size**2:,}. Give fewer."
        )
    parts = np.array_split(np.arange(len(data)), math.ceil(len(data) / 64))
    return np.concatenate([data.finite_samples(part)["x"] for part in parts])


def _npz(x: Array, y: Array) -> bytes:
    np.savez(file := io.BytesIO(), x=x, y=y)
    return file.getvalue()
