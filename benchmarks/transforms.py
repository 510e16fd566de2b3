"""Train ResNet-20 with and without transform layers on one short budget, and compare what each scores and costs.

    BITTRUE_CORPUS=path/to/data python -m benchmarks.transforms FOLDER [--steps N] [NAME ...]

FOLDER keeps the trained models, and one that is there is not trained again. Only training images train and calibrate.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

import bittrue
from bittrue.graphs.files import replacing
from bittrue.hdl.estimate import estimate
from bittrue.hdl.planner import plan
from bittrue.quantization import prepare
from bittrue.simulation import evaluate
from bittrue.training.resnets import resnet20
from bittrue.training.transforms import add_before_pooling

BATCH, SHIFT, MULTIPLIERS = 64, 2, 256
MEAN, STD = 120, 64
BUILDERS = {
    "plain": resnet20,
    "dct": lambda: resnet20("dct"),
    "hadamard": lambda: resnet20("hadamard"),
    "wavelet": lambda: resnet20("wavelet"),
    "extra": lambda: add_before_pooling(resnet20(), torch.zeros(1, 3, 32, 32), "dct"),
}
AUTHORS = {"ht1": lambda: resnet20("sequency"), "ht3": lambda: resnet20("hadamard", branches=3)}


def batches(images, labels, steps):
    """The same for every model: shuffled, shifted and mirrored."""
    rng = np.random.default_rng(0)
    padded = np.pad(images, [(0, 0), (0, 0), (SHIFT, SHIFT), (SHIFT, SHIFT)], "reflect")
    order = np.concatenate([rng.permutation(len(images)) for _ in range(-(-steps * BATCH // len(images)))])
    for chosen in order[: steps * BATCH].reshape(steps, BATCH):
        corners, mirrors = rng.integers(0, 2 * SHIFT + 1, (BATCH, 2)), rng.choice([-1, 1], BATCH)
        crops = [
            image[:, top : top + 32, left : left + 32][..., ::mirror]
            for image, (top, left), mirror in zip(padded[chosen], corners, mirrors, strict=True)
        ]
        yield (torch.from_numpy(np.stack(crops)).float() - MEAN) / STD, torch.from_numpy(labels[chosen])


def train(name, data, steps):
    torch.manual_seed(0)
    network, start = BUILDERS[name](), time.process_time()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps, anneal_strategy="linear")
    for x, y in batches(data["x"], data["y"], steps):
        with torch.autocast("cpu", torch.bfloat16):
            loss = nn.functional.cross_entropy(network(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    print(f"Trained {name}: {steps} steps in {time.process_time() - start:.0f} CPU seconds", file=sys.stderr)
    return network


def trained(name, data, steps, folder):
    path = folder / f"resnet20_{name}_{steps}.onnx"
    if not path.exists():
        model = bittrue.load(train(name, np.load(data), steps), np.zeros((1, 3, 32, 32), np.float32))
        with replacing(path) as scratch:
            onnx.save(model.proto, scratch, format="protobuf")
    return path


def row(name, model, test, calibration, **options):
    job = prepare(model, calibration, {"bits": 8, "threads": 1, **options}, test)
    program, result = job.program, evaluate(job, job.program, job.scored)
    design = plan(program, multipliers=MULTIPLIERS)
    parameters = sum(parameter.numel() for parameter in (BUILDERS | AUTHORS)[name]().parameters())
    drop = "{:z.2f} ({:z.2f} to {:z.2f})".format(result.drop, *result.drop_interval)
    dsps, kilobits = estimate(design, "xc7").dsp, round(design.memory_bits / 1000)
    counts = [parameters, program.macs, design.period, design.latency, dsps, kilobits]
    cells = [name, f"{result.float:.2f}", f"{result.quantized:.2f}", drop, *(f"{count:,}" for count in counts)]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BUILDERS | AUTHORS)}")
    parser.add_argument("--steps", type=int, default=1200)
    arguments, corpus = parser.parse_intermixed_args(), Path(os.environ["BITTRUE_CORPUS"])
    torch.set_num_threads(1)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    test, training = (corpus / f"datasets/cifar10_{split}.npz" for split in ("test", "train"))
    print("| ResNet-20 | Float | 8 bits | Drop | Parameters | MACs | Cycles | Latency | DSPs | Memory, kbit |")
    print("|---" + "|---:" * 9 + "|")
    for name in arguments.names or BUILDERS | AUTHORS:
        if name in AUTHORS:
            model, options = corpus / f"models/cifar10_resnet20_{name}.onnx", {}
        else:
            model, options = trained(name, training, arguments.steps, arguments.folder), {"mean": MEAN, "std": STD}
        print(row(name, model, test, training, **options), flush=True)


if __name__ == "__main__":
    main()
