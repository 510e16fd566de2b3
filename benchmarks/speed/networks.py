"""Whole networks at 8 bits against onnxruntime, and large convolutions against the core's peak."""

from functools import partial

import numba
import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

import bittrue
from benchmarks.speed.shapes import SHAPES, chain, resnet18
from benchmarks.speed.timing import CORPUS, RESNET, header, quantized, rates, row
from bittrue.sim.engine.vectors import I16, I32, INSTRUCTION_SETS, Variable, available_instruction_sets, kernel

NAMES = ("lenet_caffe", "cifar10_caffe_cmsis", RESNET, "cifar10_resnet20_ht1", "cifar10_resnet20_ht3")
NAMES += ("squeezenet_fp32", "mobilenetv2_timm")
CHAINS = 12
ISA = available_instruction_sets()[0]
HAS_VNNI = ISA == "vnni"


def onnxruntime_contenders(model, x, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads would slow the others
    session = onnxruntime.InferenceSession(model, options)
    [source] = session.get_inputs()
    batches = [1] if source.shape[0] == 1 else [size for size in (1, 4, 16, 256) if size <= len(x)]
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


def compare(label, path, program, raw, folder):
    """One row: a large batch on one thread and on two, and then one sample at a time."""
    x = np.ascontiguousarray(bittrue.Plan.parse(program.plan).preprocessing.apply(raw, program.inputs[0].port))
    files = {"fp32": path, "int8": as_int8(path, x, folder)}
    contenders = {}
    for name, threads, count in (("one", 1, len(raw)), ("two", 2, len(raw)), ("alone", 1, 1)):
        contenders |= {(name, kind): onnxruntime_contenders(file, x[:count], threads) for kind, file in files.items()}
        contenders[name] = (partial(bittrue.Simulator(program, threads).run, raw[:count]), count)
    if HAS_VNNI:
        contenders["avx2"] = (partial(bittrue.Simulator(program, 1, "avx2").run, raw), len(raw))
    r = rates(contenders)
    ratios = [" / ".join(f"{r[name] / r[name, kind]:.2f}" for kind in files) for name in ("one", "two", "alone")]
    row(label, r["one"], *ratios, f"{r['two'] / r['one']:.2f}", *[f"{r.get('avx2', 0) / r['one']:.2f}"] * HAS_VNNI)


def titles(first):
    header(first, "Samples/s", "One thread", "Two threads", "Batch 1", "Two threads / one", *["AVX2 / VNNI"] * HAS_VNNI)


def with_random_samples(model):
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim[1:]]
    macs = bittrue.load(model).graph().macs
    raw = np.random.default_rng(0).integers(0, 256, (min(max(2**34 // macs // 16 * 16, 16), 2**16), *shape), np.uint8)
    return bittrue.quantize(model, raw[:16], scale=1 / 255), raw


def compare_built(label, model, folder):
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "float.onnx")
    compare(label, folder / "float.onnx", *with_random_samples(model), folder)


def networks(folder):
    titles("Network")
    for name in NAMES:
        compare(f"`{name}`", CORPUS / f"models/{name}.onnx", *quantized(name, calib_samples=32), folder)
    compare_built("ResNet-18", resnet18(), folder)


def shapes(folder):
    titles("Shape")
    for label, build in SHAPES.items():
        compare_built(label, build(), folder)


@kernel
def _only_multiply(isa, memory, count):
    w, *totals = (
        Variable((memory + 64 * k).load(I32, isa.lanes).view(I16 if isa.bundled else I32)) for k in range(1 + CHAINS)
    )
    with count.times():
        for total in totals:
            total.value = isa.dot(total.value, total.value, w.value)
    for k, total in enumerate(totals, 1):
        (memory + 64 * k).store(total.value)


def peak(folder):
    """The peak is that of independent dot products that never leave the registers, and with AVX2 are never widened."""
    memory, count = np.random.default_rng(0).integers(0, 256, 64 * (1 + CHAINS), np.uint8), 10**6
    spin = numba.njit(lambda address, count: _only_multiply(ISA, (address, count)))
    contenders = {"peak": (partial(spin, memory.ctypes.data, count), count * CHAINS * 4 * INSTRUCTION_SETS[ISA].lanes)}
    for channels, size, kernel_size in ((64, 112, 3), (128, 56, 3), (512, 14, 3), (512, 28, 1)):
        program, raw = with_random_samples(chain((3, size, size), (channels, 1), *[(channels, kernel_size)] * 4))
        label = f"Four {kernel_size}x{kernel_size} layers of {channels} channels on {size} x {size}"
        contenders[label] = (partial(bittrue.Simulator(program, 1).run, raw[:8]), 8 * program.macs)
    r = rates(contenders)
    header("One thread", "GMAC/s", "Of the peak")
    for label, rate in r.items():
        row("The core's peak" if label == "peak" else label, rate / 1e9, f"{rate / r['peak']:.0%}")
