"""The CUDA backend on a real GPU: first that it is exact, then its speed beside PyTorch's. See docs/gpu.md.

    python -m benchmarks.gpu [--tiny]

`--tiny` shrinks everything so that it runs under NUMBA_ENABLE_CUDASIM=1, to test this script; its times mean nothing.
The exit status is 1 if a value differs or a target is missed, and 2 without a GPU.
"""

import logging
import statistics
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

import bittrue
from benchmarks.torch_peer import TorchPeer
from bittrue.automap import untrained
from bittrue.golden.model import open_gpu
from bittrue.golden.runner import Batch, Call, Network
from bittrue.training import resnets
from tests.golden.cases import count_mismatches, edge_programs, random_programs

TARGET = 2
"""Times the speed of PyTorch's fake quantisation."""


def exactness(tiny):
    programs = [*random_programs(2 if tiny else 60, size=4 if tiny else 9), *([] if tiny else edge_programs())]
    wrong = sum(count_mismatches(program, 2 if tiny else 37) for program in programs)
    print(f"{wrong} mismatches in {len(programs)} Programs of every primitive and format, plain and tuned.", flush=True)
    return not wrong


def networks(tiny, folder):
    """Each with its name, one sample's shape, and the batch. None is trained: weights do not change the speed."""
    torch.manual_seed(0)
    first, second, hidden, side = (4, 4, 4, 16) if tiny else (20, 50, 500, 28)
    lenet = nn.Sequential(
        *(nn.Conv2d(1, first, 5), nn.MaxPool2d(2), nn.Conv2d(first, second, 5), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(second * (side // 4 - 3) ** 2, hidden), nn.ReLU(), nn.Linear(hidden, 10)),
    )
    yield "LeNet", lenet, (1, side, side), 8192
    if not tiny:
        yield "ResNet-20", resnets.resnet20(), (3, 32, 32), 1024
    stages = [(4, 1), (8, 1)] if tiny else [(64, 2), (128, 2), (256, 2), (512, 2)]
    stem = nn.Conv2d(3, stages[0][0], 7, 2, 3, bias=False)
    resnet18 = resnets._resnet(stem, nn.MaxPool2d(3, 2, 1), stages, 10 if tiny else 1000, bottleneck=False)
    yield "ResNet-18", resnet18, (3, 8, 8) if tiny else (3, 224, 224), 128
    size = 4 if tiny else 64
    automap = untrained(size, 0)
    if not tiny:
        yield "AUTOMAP", automap, (2 * size**2,), 128
    bittrue.approximate(automap, folder / "chebyshev.onnx", method="basis", order=2 if tiny else 3, layers="all")
    yield "AUTOMAP, Chebyshev", onnx.load(folder / "chebyshev.onnx"), (2 * size**2,), 64


def seconds(function, wait, tiny):
    """For one call: the median of five rounds, after one to warm up."""
    rounds = []
    for _ in range(1 if tiny else 6):
        start, calls = time.perf_counter(), 0
        while not calls or (not tiny and time.perf_counter() - start < 0.1):
            function()
            wait()
            calls += 1
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds[-5:])


def race(name, model, shape, count, tiny):
    """Print one row of the table, and return whether all is exact and the target met."""
    rng, count = np.random.default_rng(0), 1 if tiny else count
    x = rng.standard_normal((max(count, 4), *shape), np.float32)
    x = (40 * x + 128).clip(0, 255).astype(np.uint8) if len(shape) > 1 else x
    proto = bittrue.load(model, x[:2].astype(np.float32)).proto
    program = bittrue.quantize(proto, x[:4])
    golden = bittrue.Golden(program, "cuda")
    x, device = x[: min(count, golden.batch_size)], golden.network.device
    fast, ours = bittrue.Simulator(program).trace(x[:3]), golden.trace(x[:3])
    wrong = sum(np.count_nonzero(fast[tensor] != ours[tensor]) for tensor in fast)

    whole = len(x) / seconds(lambda: golden.run(x), device.wait, tiny)
    batch = golden.batch(len(x))  # which still holds the inputs
    rate, layers = len(x) / seconds(batch.compute, device.wait, tiny), Counter()
    for layer, launch in batch.launches:
        start = time.perf_counter()
        launch()
        device.wait()
        layers[layer] += time.perf_counter() - start

    where, wait = ("cpu", lambda: None) if tiny else ("cuda", torch.cuda.synchronize)
    floats, peers = torch.tensor(x, dtype=torch.float32, device=where), []
    for fake in (True, False):
        torch.backends.cudnn.allow_tf32 = fake  # PyTorch's default, in which 8-bit codes are exact; float32 is true
        peer = TorchPeer(proto, where, fake)
        peers.append(len(x) / seconds(lambda peer=peer: peer(floats), wait, tiny))
    slowest = ", ".join(f"{layer} {share / layers.total():.0%}" for layer, share in layers.most_common(2))
    ratios = " | ".join(f"{peer:,.0f} | {rate / peer:.2f}x" for peer in peers)
    print(f"| {name} | {wrong} | {len(x)} | {rate:,.0f} | {ratios} | {whole:,.0f} | {slowest} |", flush=True)
    return not wrong and (tiny or rate >= TARGET * peers[0])


def chebyshev(device, tiny):
    """The rounds alone, by the number of threads for each value. One thread is the serial recurrence."""
    degree, fraction, size, rates = 32, 20, 4 if tiny else 2**18, []
    for lanes in (1, 3, 8):
        constants, shape = (degree, lanes, fraction), (1, size, degree + 1)
        call = Call("chebyshev_rounds", "T", shape, ("U",), constants, types=("int64", "int64"))
        batch = Batch(Network([call], {"U": (1, size, lanes + 1)}, device), 1)
        batch.load({"U": np.zeros((size, lanes + 1), np.int64)}, np.zeros(1, np.int64))
        rates.append(f"m = {lanes}: {1e6 * seconds(batch.compute, device.wait, tiny):,.0f} us")
    print(f"\nChebyshev polynomials up to degree {degree} of {size:,} values. {', '.join(rates)}")


def main(tiny):
    start, device = time.perf_counter(), open_gpu()
    if not tiny and (device.simulated or not torch.cuda.is_available()):
        raise bittrue.InputError("This needs a real GPU, and a PyTorch that was built for CUDA. Or add --tiny.")
    torch.backends.cudnn.benchmark = True
    print(f"{device.name}, compute capability {device.capability}, PyTorch {torch.__version__}", flush=True)
    passed = [exactness(tiny)]
    print("\n| 8 bits | Mismatches | Batch | Ours, /s | Fake quantisation | Ratio | cuDNN float32 | Ratio ", end="")
    print("| Ours, from and to the host | Our slowest layers |\n|---" + "|---:" * 8 + "|---|")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        passed += [race(*network, tiny) for network in networks(tiny, Path(folder))]
    chebyshev(device, tiny)
    verdict = "Exact." if tiny else f"Exact, and at least {TARGET}x fake quantisation."
    print(
        verdict if all(passed) else f"FAILED: a mismatch, or under {TARGET}x.", f"{time.perf_counter() - start:.0f} s"
    )
    return 0 if all(passed) else 1


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        sys.exit(main("--tiny" in sys.argv))
    except bittrue.InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
