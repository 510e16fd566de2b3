"""Against other simulators of reduced precision: whole networks, number formats and datapaths."""

import contextlib
import importlib.util
import io
from functools import partial

import apytypes
import ml_dtypes
import numpy as np
import torch
from brevitas import nn as quant
from brevitas.export.inference import quant_inference_mode
from brevitas.quant import Int8ActPerTensorFixedPoint, Int8WeightPerTensorFixedPoint
from brevitas.quant.float import Fp8e4m3ActPerTensorFloat, Fp8e4m3WeightPerTensorFloat
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.change_batchsize import ChangeBatchSize
from qonnx.transformation.infer_shapes import InferShapes

import bittrue
from benchmarks.speed.timing import RESNET, header, quantized, rates, row
from bittrue.graphs.export import to_onnx
from tests.networks import Net

INT8 = {"weight_quant": Int8WeightPerTensorFixedPoint, "input_quant": Int8ActPerTensorFixedPoint}


def lenet(conv, linear):
    pool = torch.nn.MaxPool2d
    layers = [conv(1, 20, 5), pool(2), conv(20, 50, 5), pool(2), torch.nn.Flatten()]
    return torch.nn.Sequential(*layers, linear(800, 500), torch.nn.ReLU(), linear(500, 10))


def hls4ml_lenet(folder):
    """Its C simulation at 8 bits with 24-bit sums, compiled beforehand. Needs `pip install hls4ml` and g++."""
    import hls4ml

    model = lenet(torch.nn.Conv2d, torch.nn.Linear).eval()
    with contextlib.redirect_stdout(io.StringIO()):
        config = hls4ml.utils.config_from_pytorch_model(
            model, (1, 28, 28), backend="Vitis", default_precision="ap_fixed<8,3>", channels_last_conversion="internal"
        )
        config["Model"]["Precision"] = {"default": "ap_fixed<8,3>", "accum": "ap_fixed<24,13>"}
        built = hls4ml.converters.convert_from_pytorch_model(
            model, hls_config=config, output_dir=str(folder / "hls"), backend="Vitis", io_type="io_stream"
        )
        built.compile()
    return partial(built.predict, np.random.default_rng(0).random((4, 28, 28, 1), np.float32)), 4


def simulators(folder):
    header("8 bits, one thread", "Ours, images/s", "Peer", "Its rate", "Ratio")
    torch.set_num_threads(1)
    copies = {
        "lenet_caffe": lenet(partial(quant.QuantConv2d, **INT8), partial(quant.QuantLinear, **INT8)),
        RESNET: brevitas_resnet20(**INT8),
    }
    for name, copy in copies.items():
        program, raw = quantized(name, calib_samples=32)
        x = raw[:256].astype(np.float32)
        contenders = {("ours", 0): (partial(bittrue.Simulator(program, 1).run, raw), len(raw))}
        for size in (16, 64, 256):
            exported = ModelWrapper(to_onnx(program, "qonnx")).transform(ChangeBatchSize(size)).transform(InferShapes())
            feed = {exported.graph.input[0].name: x[:size]}
            contenders["Brevitas", size] = (partial(copy, torch.from_numpy(x[:size])), size)
            contenders["QONNX executor", size] = (partial(execute_onnx, exported, feed), size)
        if name == "lenet_caffe" and importlib.util.find_spec("hls4ml"):
            contenders["hls4ml C simulation", 0] = hls4ml_lenet(folder)
        with torch.no_grad():
            copy(torch.from_numpy(x))
        with torch.no_grad(), quant_inference_mode(copy.eval()):
            r = rates(contenders)
        best = {peer: max(rate for (other, _), rate in r.items() if other == peer) for peer, _ in r}
        ours = best.pop("ours")
        for peer, rate in best.items():
            row(f"`{name}`", ours, peer, rate, f"{ours / rate:,.1f}x")


def brevitas_resnet20(**quantizers):
    """The corpus model's layers, with BatchNormalization folded. Speed does not depend on the weights."""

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
    torch.set_num_threads(1)
    x = torch.randn(64, 3, 32, 32)
    integer = brevitas_resnet20(**INT8)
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
    header(
        "ResNet-20, one thread", "Ours, images/s", f"Brevitas int8, {peers[0]:,.0f}/s", f"Its E4M3, {peers[1]:,.0f}/s"
    )
    for label in settings:
        row(label, r[label], *(f"{r[label] / peer:.1f}x" for peer in peers))


def datapaths(folder):
    header("One thread", "Ours, million/s", "Peer", "Its rate", "Ratio")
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
        row(label, r["ours"], name, r["peer"], f"{r['ours'] / r['peer']:.0f}x")
