"""Train the demo's network on Fashion-MNIST, and write it and its samples into the package.

    apt-get install dataset-fashion-mnist
    python benchmarks/train_demo.py

The network is small so that its circuit fits a small FPGA and simulates in seconds. It sees no test image here.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from bittrue.data.arrays import read_idx

EPOCHS, BATCH = 20, 128


def block(inputs, outputs, padding):
    return [nn.Conv2d(inputs, outputs, 3, padding=padding, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def train(images, labels):
    torch.manual_seed(0)
    layers = [*block(1, 8, 1), nn.MaxPool2d(2), *block(8, 16, 1), nn.MaxPool2d(2), *block(16, 16, 0)]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(400, 10)).to(memory_format=torch.channels_last)
    x, y = torch.from_numpy(images / np.float32(255)), torch.from_numpy(labels.astype(np.int64))
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=EPOCHS * -(-len(x) // BATCH))
    for epoch in range(EPOCHS):
        for batch in torch.randperm(len(x)).split(BATCH):
            loss = nn.functional.cross_entropy(network(x[batch]), y[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}", flush=True)
    return network.eval().to(memory_format=torch.contiguous_format)


def export(network):
    model = torch.onnx.export(
        network,
        (torch.zeros(2, 1, 28, 28),),
        input_names=["image"],
        output_names=["scores"],
        dynamic_shapes=[{0: "batch"}],
        dynamo=True,
    ).model_proto
    graph, counts = model.graph, {}
    for node in graph.node:
        kind = {"MaxPool": "pool", "Gemm": "dense"}.get(node.op_type, node.op_type.lower())
        counts[kind] = counts.get(kind, 0) + 1
        node.name = f"{kind}{counts[kind]}"
    # The exporter records stack traces, with the paths of the machine that ran it.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "bittrue" / "demo")
    arguments = parser.parse_args()
    data = {
        split: (
            read_idx(arguments.source / f"{split}-images-idx3-ubyte.gz")[:, None],
            read_idx(arguments.source / f"{split}-labels-idx1-ubyte.gz"),
        )
        for split in ("train", "t10k")
    }
    onnx.save(export(train(*data["train"])), arguments.output / "fashion.onnx")
    for name, (x, y), count in (("train", data["train"], 500), ("test", data["t10k"], 2000)):
        np.savez_compressed(arguments.output / f"{name}.npz", x=x[:count], y=y[:count])
