"""Points of top-1 lost on each whole test set: by Ristretto's literal method, by the default one, and fine-tuned.

    BITTRUE_CORPUS=path/to/data python -m benchmarks.accuracy [--no-tuning] [--no-search] [NAME ...]

Only training images calibrate and train. The ImageNet sample has none, so a slice of it calibrates and is not scored.
"""

import argparse
import os
import resource
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import bittrue
from benchmarks.corpus import MODELS, data_for, simulate


@dataclass(frozen=True)
class Row:
    """`published` is Ristretto's own drop, after fine-tuning, on a close relative of the model."""

    model: str
    setting: str
    options: dict
    published: float | None
    target: float
    tuned_target: float | None = None


LENET, CIFAR, RESNET = "lenet_caffe", "cifar10_caffe_cmsis", "resnet20_cifar10_torch"
ROWS = [
    Row(LENET, "fixed, 8 bits", {"scheme": "fixed"}, 0.27, 0.27, 0.13),
    Row(LENET, "dynamic, 2-bit weights, 4-bit activations", {"weight_bits": 2, "act_bits": 4}, 0.34, 1.5, 0.17),
    Row(LENET, "minifloat, 8 bits", {"scheme": "minifloat"}, -0.05, 0.1, 0),
    Row(LENET, "power of two", {"scheme": "pow2"}, -0.01, 0.15, 0),
    Row(CIFAR, "fixed, 16 bits", {"scheme": "fixed", "bits": 16}, 0.31, 0.31),
    Row(CIFAR, "dynamic, 8 bits", {}, 0.25, 0.25, 0.12),
    Row(CIFAR, "minifloat, 8 bits", {"scheme": "minifloat"}, 0.84, 0.42),
    Row(CIFAR, "power of two", {"scheme": "pow2"}, 4.21, 1.0, 0.5),
    Row("squeezenet_fp32", "dynamic, 8 bits", {}, 0.59, 0.6),
    Row("mobilenetv2_timm", "dynamic, 8 bits", {}, None, 1.0),
    Row(RESNET, "4-bit weights, 8-bit activations", {"weight_bits": 4}, None, 0.4),
    Row(RESNET, "4 bits", {"bits": 4}, None, 1.5, 0.75),
]
SEARCHES = {LENET: 2.5, RESNET: 3.5}


def cell(result, target=None):
    text = "{:.2f} ({:.2f} to {:.2f})".format(result.drop, *result.drop_interval)
    return text if target is None else f"{text} | {target}" + (" **missed**" if result.drop > target + 1e-9 else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--no-tuning", action="store_true")
    parser.add_argument("--no-search", action="store_true")
    parser.add_argument("--threads", type=int)
    arguments, corpus = parser.parse_args(), Path(os.environ["BITTRUE_CORPUS"])
    common = {"threads": arguments.threads}

    for name, target in SEARCHES.items():
        if not arguments.no_search and name in (arguments.names or SEARCHES):
            start, model = time.perf_counter(), corpus / f"models/{name}.onnx"
            found = bittrue.search(model, *data_for(corpus, name), max_drop=1, **MODELS[name].preprocessing, **common)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            print(
                f"Search of {name}: {found.mean_weight_bits:.2f} bits a weight (target {target}), drop {cell(found)}, "
                f"{time.perf_counter() - start:.0f} s, {peak:.1f} GB",
                flush=True,
            )

    print(
        "| Model | Setting | Ristretto, published | Its method, not tuned | Ours | Target | Ours, fine-tuned | Target |"
    )
    print("|---|---|---:|---:|---:|---:|---:|---:|")
    for row in (row for row in ROWS if not arguments.names or row.model in arguments.names):
        literal, ours = (simulate(corpus, row.model, **row.options, **common, method=m) for m in ("ristretto", None))
        tuned = " | "
        if row.tuned_target is not None and not arguments.no_tuning:
            (test, train), options = data_for(corpus, row.model), row.options | MODELS[row.model].preprocessing
            tuned = cell(
                bittrue.finetune(corpus / f"models/{row.model}.onnx", train, test, **options, **common),
                row.tuned_target,
            )
        published = "" if row.published is None else row.published
        print(
            f"| `{row.model}` | {row.setting} | {published} | {cell(literal)} | {cell(ours, row.target)} | {tuned} |",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["BITTRUE_CACHE"]:  # so that nothing is resumed
        main()
