"""Simulation speed as ratios to peers in the same run, at equal threads.

    BITTRUE_CORPUS=path/to/data python -m benchmarks.speed [networks] [formats] [datapaths] [commands]

Each figure is the median of five rounds, in which the contenders take turns. Ours takes raw uint8 images and gives
real outputs; the peers are handed floats that are already preprocessed, in whichever batch size suits them best.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import apytypes
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization

import bittrue
from benchmarks.corpus import MODELS, data_for
from bittrue.sim.engine.vectors import available_instruction_sets
from tests.networks import Net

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


def onnxruntime_contenders(model, x, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads would slow the others
    session = onnxruntime.InferenceSession(model, options)
    [source] = session.get_inputs()
    batches = [1] if source.shape[0] == 1 else [size for size in (1, 16, 256) if size <= len(x)]
    contenders = {size: (lambda size=size: session.run(None, {source.name: x[:size]}), size) for size in batches}
    measured = rates(contenders) if len(batches) > 1 else {1: 0}
    return contenders[max(measured, key=measured.get)]


def as_int8(path, x, folder):
    model = onnx.load(path)
    stored = {tensor.name for tensor in model.graph.initializer}
    del (
        model.graph.input[:],
        model.graph.value_info[:],
    )  # old files list their weights as inputs, which hides that they are constant
    model.graph.input.extend(value for value in onnx.load(path).graph.input if value.name not in stored)
    model.ir_version = 10
    model = onnx.version_converter.convert_version(model, 18)
    feeds = iter({model.graph.input[0].name: sample[None]} for sample in x[:16])
    reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
    quantization.quantize_static(
        model, folder / "int8.onnx", reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    return folder / "int8.onnx"


def networks(folder):
    print("| 8 bits | Threads | Ours, images/s | onnxruntime fp32 | Ratio | onnxruntime int8 | Ratio | Our AVX2 path |")
    print("|---|---:|---:|---:|---:|---:|---:|---:|")
    for name in ("lenet_caffe", "cifar10_caffe_cmsis", RESNET, "squeezenet_fp32", "mobilenetv2_timm"):
        (program, raw), path = quantized(name, calib_samples=32), CORPUS / f"models/{name}.onnx"
        x = np.ascontiguousarray(bittrue.Plan.parse(program.plan).preprocessing.apply(raw, program.inputs[0].port))
        int8 = as_int8(path, x, folder)
        for threads in (1, 2):
            contenders = {
                kind: onnxruntime_contenders(file, x, threads) for kind, file in (("fp32", path), ("int8", int8))
            }
            for isa in (paths := available_instruction_sets())[:2]:
                simulator = bittrue.Simulator(program, threads, isa)
                contenders[isa] = (lambda simulator=simulator, raw=raw: simulator.run(raw), len(raw))
            r = rates(contenders)
            ours = r[paths[0]]
            peers = " | ".join(f"{r[kind]:,.0f} | {ours / r[kind]:.1f}x" for kind in ("fp32", "int8"))
            print(f"| `{name}` | {threads} | {ours:,.0f} | {peers} | {r.get('avx2', 0) / ours:.2f}x |", flush=True)


def brevitas_resnet20(**quantizers):
    """The corpus model's layers, with BatchNormalization folded. Speed does not depend on the weights."""
    import brevitas.nn as quant

    def conv(inputs, outputs, stride=1):
        return quant.QuantConv2d(inputs, outputs, 3, stride, 1, **quantizers)

    class Block(torch.nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.first, self.second, self.extra = (
                conv(inputs, outputs, outputs // inputs),
                conv(outputs, outputs),
                outputs - inputs,
            )

        def forward(self, x):
            skip = (
                torch.nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.extra // 2, self.extra // 2))
                if self.extra
                else x
            )
            return (self.second(self.first(x).relu()) + skip).relu()

    widths = [16] * 4 + [32] * 3 + [64] * 3
    head = [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), quant.QuantLinear(64, 10, **quantizers)]
    return torch.nn.Sequential(conv(3, 16), torch.nn.ReLU(), *map(Block, widths, widths[1:]), *head)


def formats(folder):
    from brevitas.export.inference import quant_inference_mode
    from brevitas.quant import Int8ActPerTensorFixedPoint, Int8WeightPerTensorFixedPoint
    from brevitas.quant.float import Fp8e4m3ActPerTensorFloat, Fp8e4m3WeightPerTensorFloat

    print(
        "| ResNet-20, one thread | Ours, images/s | Brevitas, int8 | Ratio | Brevitas, E4M3 | Ratio "
        "|\n|---|---:|---:|---:|---:|---:|"
    )
    torch.set_num_threads(1)
    x = torch.randn(64, 3, 32, 32)
    integer = brevitas_resnet20(weight_quant=Int8WeightPerTensorFixedPoint, input_quant=Int8ActPerTensorFixedPoint)
    floating = brevitas_resnet20(weight_quant=Fp8e4m3WeightPerTensorFloat, input_quant=Fp8e4m3ActPerTensorFloat)
    settings = {f"fixed point, {bits} bits": {"bits": bits} for bits in (4, 8, 12, 16, 32)}
    settings |= {f"`--scheme {scheme}`": {"scheme": scheme} for scheme in ("pow2", "scaled", "minifloat")}
    settings |= {
        name: {"weights": name, "activations": name} for name in ("e2m1", "e3m2", "e4m3", "e5m2", "float16", "bfloat16")
    }
    settings["stochastic rounding"] = {"rounding": "stochastic"}
    with torch.no_grad():
        integer(x), floating(x)
    with torch.no_grad(), quant_inference_mode(integer.eval()), quant_inference_mode(floating.eval()):
        contenders = {
            (kind, size): (lambda m=m, size=size: m(x[:size]), size)
            for kind, m in (("int8", integer), ("e4m3", floating))
            for size in (16, 64)
        }
        for label, options in settings.items():
            program, raw = quantized(RESNET, calib_samples=32, **options)
            contenders[label] = (lambda s=bittrue.Simulator(program, 1), raw=raw: s.run(raw[:64]), 64)  # noqa: B008
        r = rates(contenders)
    peers = [max(r[kind, 16], r[kind, 64]) for kind in ("int8", "e4m3")]
    for label in settings:
        print(
            f"| {label} | {r[label]:,.0f} | "
            + " | ".join(f"{peer:,.0f} | {r[label] / peer:.1f}x" for peer in peers)
            + " |"
        )


def datapaths(folder):
    print("| One thread | Ours, million/s | Peer | Its rate | Ratio |\n|---|---:|---|---:|---:|")
    size, net = 256, Net()
    weights, x = net.random(size, size, scale=1), net.random(size, size, scale=1)
    model = net.model(net.MatMul(net.input(size), weights))
    apytypes.reset_thread_pool(1)

    def product(array, context, *format, **settings):
        a, b = (array.from_float(m, *format) for m in (x, weights))

        def run():
            with context(**settings):
                return a @ b

        return run

    saturating = {"int_bits": 6, "frac_bits": 10, "overflow": apytypes.OverflowMode.SAT}
    cases = {
        "MACs, 8 bits into a saturating `s16`": (
            {"weights": "s8.5", "input": "s8.5", "accumulator": "s16"},
            product(apytypes.APyFixedArray, apytypes.APyFixedAccumulatorContext, 3, 5, **saturating),
        ),
        "MACs, E4M3 into `float16`": (
            {"weights": "fp8_e4m3", "input": "fp8_e4m3", "accumulator": "float16"},
            product(apytypes.APyFloatArray, apytypes.APyFloatAccumulatorContext, 4, 3, exp_bits=5, man_bits=10),
        ),
    }
    rows = []
    for label, (options, peer) in cases.items():
        simulator = bittrue.Simulator(bittrue.quantize(model, x, **options), 1)
        rows.append((label, "APyTypes", lambda simulator=simulator: simulator.run(x), peer, size**3))
    values = net.random(2**20, scale=1)
    rows.append(
        (
            "Values rounded to E4M3",
            "ml_dtypes",
            lambda: bittrue.round_to(values, "e4m3"),
            lambda: values.astype(ml_dtypes.float8_e4m3fn),
            2**20,
        )
    )
    for label, name, ours, peer, units in rows:
        r = rates({"ours": (ours, units / 1e6), "peer": (peer, units / 1e6)})
        print(f"| {label} | {r['ours']:,.0f} | {name} | {r['peer']:,.0f} | {r['ours'] / r['peer']:.0f}x |", flush=True)


def commands(folder):
    print("| Whole process, two threads | Seconds | Peak memory, MB |\n|---|---:|---:|")

    def job(command, name):
        (test, train), options = data_for(CORPUS, name), MODELS[name].preprocessing
        data = ["--data", test] if command == "simulate" else ["-o", folder / "p.bt"]
        return [
            command,
            CORPUS / f"models/{name}.onnx",
            "--calib",
            train,
            *data,
            *(f"--{k}={v}" for k, v in options.items()),
        ]

    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    # The figure that the kernel keeps for a child starts from its parent's, so the child reports its own.
    script = (
        "import atexit, bittrue.cli as c, sys; atexit.register(lambda: "
        "sys.stderr.write(open('/proc/self/status').read())); c.main()"
    )
    runs = {
        "`--help`": ["--help"],
        "First ever `simulate` of LeNet on 10,000 images, compiling included": job("simulate", "lenet_caffe"),
        "The same again": job("simulate", "lenet_caffe"),
        "`simulate` of ResNet-20 on 10,000 images": job("simulate", RESNET),
        "`quantize` of ResNet-20 at 8 bits": job("quantize", RESNET),
        "`quantize` of ResNet-20 at 4 bits": [*job("quantize", RESNET), "--bits=4"],
    }
    for label, arguments in runs.items():
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", script, *arguments], env=environment, capture_output=True, text=True, check=True
        )
        peak = int(done.stderr.partition("VmHWM:")[2].split()[0]) / 1024
        print(f"| {label} | {time.perf_counter() - start:.2f} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(3)
    for part in (networks, formats, datapaths, commands):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
            print()
