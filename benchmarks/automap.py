"""AUTOMAP at n = 64 against its Chebyshev approximations: every figure and picture of docs/approximation.md.

    BITTRUE_CORPUS=path/to/data python -m benchmarks.automap FOLDER [train measure compare cosim pictures speed]

Without a step it does all but `speed`, which wants a quiet machine. FOLDER keeps the models and the figures, about
2 GB, and what it already holds is not made again.
"""

import json
import os
import resource
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from matplotlib.figure import Figure

import bittrue
from bittrue.automap import inverse_dft
from bittrue.float_tuning import hold_out
from bittrue.graphs.importer.runtime import open_session
from bittrue.hdl.planner import Options, plan
from bittrue.quantization import prepare
from bittrue.simulation import evaluate

DOCS = Path(__file__).parents[1] / "docs"
TUNING = {"epochs": 5, "learning_rate": 0.02, "calib_samples": 64}
MULTIPLIERS, MEMORY_BITS = 128, 512
PORTS = (64, 128, 256, 512, 1024)
WIDTHS = (5, 6, 8, 10)
CALIBRATION = {"input": "s16", "calib_samples": 64, "threads": 1}
CHOSEN = "chebnet-2"  # the lowest order within 0.5 dB of the original, on the held-out training slices
SWEPT = ("original", CHOSEN, "control")
SHOWN = (100, 380, 503)
# Method, order and layers. The original is only trained further, exactly as the others are.
NETWORKS = {
    "chebnet-3": ("chebnet", 3, ["conv2"]),
    "original": ("basis", 1, []),
    "chebnet-2": ("chebnet", 2, ["conv2"]),
    "control": ("chebnet", 1, ["conv2"]),
    "basis-2": ("basis", 2, ["conv2"]),
    "basis-3": ("basis", 3, ["conv2"]),
    "chebnet-3-all": ("chebnet", 3, "all"),
}


def kept(path, make):
    """What `make` gives, as JSON, unless an earlier run left it."""
    if not path.exists():
        path.write_text(json.dumps(make(), default=vars))
    return json.loads(path.read_text())


def samples(folder, name):
    with np.load(folder / f"{name}.npz") as data:
        return data["x"], data["y"]


def psnr(images, truth):
    return -10 * np.log10(np.square(images - truth, dtype=np.float64).mean(axis=(1, 2, 3)))


def cycles(program, memory_bits=MEMORY_BITS):
    return plan(program, multipliers=MULTIPLIERS, options=Options(memory_bits=memory_bits)).period


def train(folder):
    images = Path(os.environ["BITTRUE_CORPUS"]) / "datasets"
    if not (folder / "automap.onnx").exists():
        bittrue.train_automap(images / "mri64_train.npz", folder, images / "mri64_test.npz", threads=1)
    x, y = samples(folder, "train")
    training, held = hold_out(len(x), 0)
    for name, (method, order, layers) in NETWORKS.items():
        options = {"method": method, "order": order, "layers": layers} | TUNING
        options |= {"calib": x[training], "train": (x, y), "data": (x[held], y[held]), "threads": 1}
        result = kept(
            folder / f"{name}.json",
            lambda name=name, options=options: bittrue.approximate(
                folder / "automap.onnx", folder / f"{name}.onnx", **options
            ),
        )
        print(f"{name}: {result['after']:.2f} dB on the held-out training slices, from {result['before']:.2f}")
        sys.stdout.flush()


def program_of(folder, name):
    """The whole network at 8 bits, as `bittrue simulate` makes and scores it."""
    if not (path := folder / f"{name}.bt").exists():
        x, _ = samples(folder, "train")
        job = prepare(folder / f"{name}.onnx", x[hold_out(len(x), 0)[0]], CALIBRATION, folder / "test.npz")
        result = evaluate(job, job.program, job.scored)
        job.program.save(path)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{name}: {result.float:.2f} dB in float and {result.quantized:.2f} quantised. Peak so far {peak:.1f} GB")
    return bittrue.Program.load(path)


def halves(path):
    """The dense layers and the convolutions, as models of their own."""
    model = onnx.load(path)
    graph, cut = model.graph, [node.name for node in model.graph.node].index("reshape") + 1
    middle = onnx.helper.make_tensor_value_info("map", onnx.TensorProto.FLOAT, ("samples", 1, 64, 64))
    for nodes, *ports in (graph.node[:cut], graph.input, [middle]), (graph.node[cut:], [middle], graph.output):
        constants = [tensor for tensor in graph.initializer if any(tensor.name in node.input for node in nodes)]
        half = onnx.helper.make_graph(nodes, "half", *ports, constants)
        yield onnx.helper.make_model(half, opset_imports=model.opset_import)


def joined(front, tail):
    """One Program: the steps `front` of another, and then all of `tail`'s."""
    tensors, steps = {"map": front.steps[-1].output}, list(front.steps)
    assert tail.inputs[0].tensor.scale == tensors["map"].scale
    for step in tail.steps:
        steps.append(replace(step, inputs=tuple(tensors[x.name] for x in step.inputs)))
        tensors[step.name] = steps[-1].output
    return replace(front, steps=tuple(steps), outputs=tail.outputs)


def measure(folder):
    """The frontier. Its networks have the same dense layers, so those are quantised once, at 8 bits."""
    (x, y), (train_x, _) = samples(folder, "test"), samples(folder, "train")
    original = program_of(folder, "original")
    front = replace(original, steps=original.steps[: [s.name for s in original.steps].index("conv1")], outputs=())
    middle, dense = front.steps[-1].output, open_session(next(halves(folder / "original.onnx")))
    [maps], [calib] = (dense.run(None, {"kspace": k}) for k in (x, train_x[hold_out(len(train_x), 0)[0]]))
    options = CALIBRATION | {"input": f"{middle.format}.{-round(np.log2(middle.scale))}", "calib_samples": 32}

    def point(name):
        tail, row = list(halves(folder / f"{name}.onnx"))[1], json.loads((folder / f"{name}.json").read_text())
        session = open_session(tail)
        images = np.concatenate([session.run(None, {"map": part})[0] for part in np.array_split(maps, 128)])
        job, widths = prepare(tail, calib, options), {}
        for bits in WIDTHS if name in SWEPT else (8,):
            program = joined(front, job.quantizer.program(replace(job.plan, bits=bits)))
            outputs = bittrue.Simulator(program, threads=1).run(x)["image"]
            widths[bits] = psnr(outputs, y).mean()
            if bits == 8:
                eight = {"cycles": cycles(program), "each": psnr(outputs, y).tolist()}
                np.save(folder / f"{name}.npy", outputs[list(SHOWN)])
        counts = {"macs": row["macs_after"], "additions": row["additions"], "held_out": row["after"]}
        return counts | eight | {"float": psnr(images, y).mean(), "widths": widths}

    plain = inverse_dft(x)
    print(f"Inverse DFT: {psnr(plain, y).mean():.2f} dB, or {psnr(plain.clip(0, 1), y).mean():.2f} clipped to 0..1")
    points = {}
    for name in NETWORKS:
        p = points[name] = kept(folder / f"{name}.point.json", lambda name=name: point(name))
        widths = ", ".join(f"{bits} bits {value:.2f}" for bits, value in p["widths"].items())
        print(
            f"{name}: {p['macs']:,} MACs, {p['additions']:,} additions, {p['cycles']:,} cycles predicted; held out "
            f"{p['held_out']:.2f}; float {p['float']:.2f}, {widths}; the T2 volume {np.mean(p['each'][492:]):.2f}",
            flush=True,
        )
    return points


def compare(folder):
    """The two whole networks, and how the memory port limits them."""
    x, y = samples(folder, "test")
    programs = {name: program_of(folder, name) for name in ("original", CHOSEN)}
    for name, program in programs.items():
        score = psnr(bittrue.Simulator(program, threads=1).run(x)["image"], y).mean()
        print(f"{name}, quantised whole: {score:.2f} dB")
    for bits in PORTS:
        slow, fast = (cycles(program, bits) for program in programs.values())
        print(f"--memory-bits {bits}: {slow:,} and {fast:,} cycles predicted, {slow / fast:.2f}x")


def cosim(folder):
    """Two frames, since a period is the time between them."""

    def run(name):
        with tempfile.TemporaryDirectory() as design:
            bittrue.write_verilog(program_of(folder, name), design, multipliers=MULTIPLIERS, memory_bits=MEMORY_BITS)
            return bittrue.cosimulate(design, folder / "test.npz", frames=2, mode="fast", simulator="verilator")

    for name in (CHOSEN, "original"):
        result = kept(folder / f"{name}.cosim.json", lambda name=name: run(name))
        print(
            f"{name}: {result['mismatches']} mismatches in {result['values']:,} values, {result['cycles_per_frame']:,} "
            f"cycles a frame and {result['latency_cycles']:,} of latency, measured",
            flush=True,
        )


def pictures(folder):
    points, (x, y) = measure(folder), samples(folder, "test")
    colours = {"original": "#111827", "control": "#c2410c", "chebnet": "#2563a8", "basis": "#15803d"}
    figure = Figure((10, 3.2), layout="constrained")
    by_macs, by_cycles, by_width = figure.subplots(1, 3)
    for name, p in points.items():
        colour = colours[name.split("-")[0]]
        for axes, key in (by_macs, "macs"), (by_cycles, "cycles"):
            axes.plot(*(place := (p[key] / 1e6, p["widths"]["8"])), "o", color=colour)
            left = name == "original"
            offset = -6 if left else 6, 3 if name == "control" else -3
            axes.annotate(name, place, offset, textcoords="offset points", ha="right" if left else "left")
        if name in SWEPT:
            by_width.plot(list(map(int, p["widths"])), list(p["widths"].values()), "o-", color=colour, label=name)
    by_macs.set(xlabel="MACs, millions", ylabel="PSNR, dB", xlim=0)
    by_cycles.set(xlabel="cycles a frame, millions (predicted)", xlim=0)
    by_width.set(xlabel="bits in the convolutions", xticks=WIDTHS)
    by_width.legend(frameon=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "automap-frontier.png", dpi=90)

    shown = list(SHOWN)
    columns = {"truth": y[shown], "inverse DFT": inverse_dft(x[shown])}
    columns |= {name: np.load(folder / f"{name}.npy") for name in SWEPT}
    figure = Figure((7.5, 5.3), layout="constrained")
    for column, (name, images) in zip(figure.subplots(len(shown), len(columns)).T, columns.items(), strict=True):
        column[0].set_title(name)
        for axes, image, truth in zip(column, images, y[shown], strict=True):
            axes.imshow(image[0], cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            score = "" if name == "truth" else f"{psnr(image[None], truth[None])[0]:.1f} dB"
            axes.set(xticks=[], yticks=[], xlabel=score)
    figure.savefig(DOCS / "automap-images.png", dpi=90)


def speed(folder):
    """Median of five rounds, in which the two take turns, from k-space to images."""
    x, _ = samples(folder, "test")
    for threads in sorted({1, len(os.sched_getaffinity(0))}):
        simulators = {name: bittrue.Simulator(program_of(folder, name), threads) for name in ("original", CHOSEN)}
        times = {name: [] for name in simulators}
        for _ in range(6):
            for name, simulator in simulators.items():
                start = time.perf_counter()
                simulator.run(x)
                times[name].append((time.perf_counter() - start) / len(x) * 1e3)
        slow, fast = (statistics.median(rounds[1:]) for rounds in times.values())  # the first round warms up
        print(f"{threads} threads: original {slow:.3f} ms a frame, {CHOSEN} {fast:.3f} ms, {slow / fast:.2f}x")


if __name__ == "__main__":
    steps = {step.__name__: step for step in (train, measure, compare, cosim, pictures, speed)}
    for step in sys.argv[2:] or ("train", "compare", "cosim", "pictures"):
        steps[step](Path(sys.argv[1]))
