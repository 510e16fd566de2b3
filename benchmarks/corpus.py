"""Simulate every third-party model on its whole test set, against the score that is published for it.

BITTRUE_CORPUS=path/to/data python -m benchmarks.corpus [NAME ...]
"""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import bittrue

IMAGENET = {"scale": "1/255", "mean": "0.485,0.456,0.406", "std": "0.229,0.224,0.225"}
CAFFE = {"crop": 224, "bgr": True, "mean": "104,117,123"}
LEAST_DB = 50


@dataclass(frozen=True)
class Entry:
    """Without a `listed` score, the comparison is with the float model on the same samples."""

    data: str
    listed: float | None = None
    tolerance: float = 0.1
    preprocessing: dict = field(default_factory=dict)


MODELS = {
    "mnist8_cntk": Entry("mnist", 98.90, preprocessing={"scale": "1/255"}),
    "lenet_caffe": Entry("mnist", 99.16, preprocessing={"scale": "1/256"}),
    "cifar10_caffe_cmsis": Entry("cifar10", 80.45),
    "resnet20_cifar10_torch": Entry("cifar10", 91.73, preprocessing=IMAGENET),
    "cifar10_resnet20_ht1": Entry("cifar10", 91.25),
    "cifar10_resnet20_ht3": Entry("cifar10", 91.27),
    "resnet8_cifar10_tf2onnx_nhwc": Entry("cifar10", 87.19),
    "resnet8_cifar10_ort_qdq_int8": Entry("cifar10", 86.89, 0.3),
    "resnet8_cifar10_tflite_qdq_int8": Entry("cifar10", 87.07, 0.3, {"mean": 128}),
    "squeezenet_fp16": Entry("imagenet", None, 0.3, CAFFE),
    "squeezenet_fp32": Entry("imagenet", None, 0.3, CAFFE),
    "mobilenetv2_timm": Entry("imagenet", None, 0.3, IMAGENET | {"crop": 224}),
    "kws_dscnn_tf2onnx": Entry("noise"),
    "anomaly_autoencoder_tf2onnx": Entry("noise"),
    "super_resolution_espcn": Entry("grey", preprocessing={"scale": "1/255"}),
    "dncnn_sigma25_tf2onnx": Entry("noisy mri"),
    "qonnx_tfc_2w2a": Entry("mnist", 96.60, preprocessing={"scale": "1/255"}),
    "qonnx_tfc_1w1a": Entry("mnist", 92.96, preprocessing={"scale": "1/255"}),
    "qonnx_resnet8_cifar10": Entry("cifar10", 89.06, preprocessing={"scale": "1/255"}),
    "qonnx_jet_tagging": Entry("noise"),
}


def data_for(corpus, name):
    """The data to score, and the data to calibrate on if that is apart."""
    kind, sets, rng = MODELS[name].data, corpus / "datasets", np.random.default_rng(0)
    if kind in ("mnist", "cifar10"):
        return sets / f"{kind}_test.npz", sets / f"{kind}_train.npz"
    if kind == "imagenet":
        return sets / "imagenet_sample", None
    if kind == "noisy mri":
        images = [np.load(sets / f"mri64_{split}.npz")["x"][::5] / 255 for split in ("test", "train")]
        return [(x + rng.normal(0, 25 / 255, x.shape)).astype(np.float32) for x in images]
    if kind == "grey":
        from PIL import Image

        files = sorted((sets / "imagenet_sample").glob("*/*.jpg"))[::20]
        return np.stack([np.asarray(Image.open(file).convert("L"))[:224, :224] for file in files]), None
    [source] = bittrue.load(corpus / "models" / f"{name}.onnx").inputs
    return rng.standard_normal((2000, *source.shape)).astype(np.float32), None


def simulate(corpus, name, **options):
    model = corpus / "models" / f"{name}.onnx"
    return bittrue.simulate(model, *data_for(corpus, name), **MODELS[name].preprocessing, **options)


def main(names):
    corpus, missed = Path(os.environ["BITTRUE_CORPUS"]), 0
    print("| Model | Samples | Listed | Float | Bit-true, 16 bits | Within target |\n|---|---:|---:|---:|---:|---|")
    for name in names or MODELS:
        entry, result = MODELS[name], simulate(corpus, name, bits=16)
        if result.metric == "top1":
            met = abs(result.quantized - (entry.listed or result.float)) <= entry.tolerance + 1e-9
            figures = f"{entry.listed or ''} | {result.float:.2f} | {result.quantized:.2f}"
        else:
            met, figures = result.quantized >= LEAST_DB, f" | | {result.quantized:.1f} dB"
        missed += not met
        print(f"| `{name}` | {result.samples:,} | {figures} | {'yes' if met else 'NO'} |", flush=True)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
