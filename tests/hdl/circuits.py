"""Small Programs to build circuits from, and the check that most tests of a circuit end with."""

import numpy as np

import bittrue
from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import Conv, Move, Pool, Sum, Window
from bittrue.graphs.program import Requantizer, Step
from bittrue.graphs.rounding import Rounding
from bittrue.hardware import cosimulate, write_verilog
from bittrue.hdl.planner import plan
from tests.networks import random_network
from tests.programs import program_of, source
from tests.sim.test_datapaths import OPERANDS, SUMS

S8 = Fixed(8)
SAME = Window((3, 3), pads=(1, 1, 1, 1))


def constant(value):
    return np.array(value, np.int64, ndmin=3)


def step(name, op, *inputs, shift=0, bias=0, format=S8, **requantizer):
    requantizer = Requantizer(format.low, format.high, constant(shift), **requantizer)
    return Step(name, op, inputs, requantizer, format, bias=constant(bias), weight_format=S8)


def conv(name, x, outputs, window=SAME, groups=1, shift=9, **more):
    shape = (outputs, *window.kernel, x.shape[2] // groups)
    weights = np.random.default_rng([*shape, *name.encode()]).integers(-128, 128, shape)
    return step(name, Conv(weights, window, groups), x, shift=shift, **more)


def add(name, *inputs):
    return step(name, Sum(np.ones((len(inputs), 1), np.int64)), *inputs, shift=1)


def move(name, arrange, *inputs):
    """`arrange` does to arrays what the step is to do to its inputs."""
    firsts = np.cumsum([1, *(x.size for x in inputs)])
    index = arrange(*(np.arange(x.size).reshape(x.shape) + first for x, first in zip(inputs, firsts, strict=False)))
    return step(name, Move.picking(index, [x.size for x in inputs]), *inputs)


def small_cnn(names=("conv", "pool", "dense"), **first):
    x = source((6, 5, 2), "s8")
    a = conv(names[0], x.tensor, 3, **first)
    b = step(names[1], Pool("max", Window((2, 2), (2, 2))), a.output)
    return program_of([x], a, b, conv(names[2], b.output, 4, Window(b.shape[:2])))


def residual(shape=(8, 7, 3), depth=2):
    x = source(shape, "s8")
    steps = [conv("conv0", x.tensor, shape[2])]
    while len(steps) < depth:
        steps.append(conv(f"conv{len(steps)}", steps[-1].output, shape[2]))
    return program_of([x], *steps, add("join", x.tensor, steps[-1].output))


def quantized_network(seed):
    """A random ONNX network in random formats, and a random budget. Formats that the quantiser refuses are redrawn."""
    network, rng = random_network(seed, max_layers=3, max_size=5, max_channels=4), np.random.default_rng(seed)
    for sums in [SUMS] * 3 + [[{}]] * 30 + [None]:  # a network that only picks values takes no option at all
        options = sums and rng.choice(OPERANDS) | rng.choice(sums) | {"rounding": str(rng.choice(list(Rounding)))}
        try:
            program = bittrue.quantize(network.model, network.samples, **options or {}, threads=1)
        except bittrue.InputError:
            continue
        return program, plan(program).minimum + int(rng.integers(12))
    raise AssertionError(f"No format suits {network}.")


def verify(program, folder, multipliers=None, simulator="icarus", frames=6, **options):
    """The circuit equals the golden model, and is as fast as predicted."""
    design = write_verilog(program, folder, multipliers=multipliers, **options)
    run = cosimulate(folder, frames=frames, simulator=simulator)
    assert run.failure is None, run.failure.message
    assert (run.mismatches, run.frames) == (0, frames)
    streams = [step.output for step in program.steps] + [program.tensors[port.tensor] for port in program.outputs]
    assert run.values == 2 * frames * sum(x.size for x in streams)
    if not design.external_bytes:  # else a short run gains by what was fetched ahead
        assert abs(run.cycles_per_frame - design.cycles_per_frame) <= max(0.02 * run.cycles_per_frame, 1)
    assert design.latency_cycles <= run.latency_cycles
    return design, run
