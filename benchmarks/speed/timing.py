"""What the parts share: the way that rates are measured and shown, and the corpus."""

import os
import statistics
import time
from pathlib import Path

import bittrue
from benchmarks.corpus import MODELS, data_for

CORPUS = Path(os.environ["BITTRUE_CORPUS"])
RESNET = "resnet20_cifar10_torch"


def rates(contenders):
    """Units a second for each `name: (function, units that one call does)`."""
    measured = {name: [] for name in contenders}
    for _ in range(6):
        for name, (function, units) in contenders.items():
            start, calls = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < 0.25:
                function()
                calls += 1
            measured[name].append(calls * units / elapsed)
    return {name: statistics.median(values[1:]) for name, values in measured.items()}  # the first round warms up


def quantized(name, **options):
    test, train = data_for(CORPUS, name)
    program = bittrue.quantize(CORPUS / f"models/{name}.onnx", train or test, **MODELS[name].preprocessing, **options)
    [samples] = bittrue.read_data(test, program, 4096 if train else 64).values()
    return program, samples


def header(*titles):
    row(*titles)
    print("|---|" + "---:|" * (len(titles) - 1))


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:,.0f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
