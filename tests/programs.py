"""Hypothesis strategies for random Programs, with constants that no quantiser would be kind enough to choose."""

import math

import numpy as np
from hypothesis import strategies as st

from bittrue.graphs.formats import Fixed, Rounding
from bittrue.graphs.ops import Conv, Lookup, Move, Pool, Product, Sum, Window
from bittrue.graphs.ports import Port
from bittrue.graphs.program import Input, Program, Requantizer, Step, Tensor

KINDS = ("conv", "grouped", "depthwise", "dense", "max", "average", "sum", "product", "lookup", "move")


def source(shape, format="u8", name="x"):
    """An input that takes every code of its format."""
    format = Fixed.parse(format) if isinstance(format, str) else format
    return Input(Port(name, name, shape), Tensor(name, shape, format, 1.0, format.low, format.high), whole=True)


def program_of(inputs, *steps):
    """A Program whose outputs are the tensors that no step reads."""
    read = {tensor.name for step in steps for tensor in step.inputs}
    return Program(tuple(inputs), steps, tuple(Port(s.name, s.name, s.shape) for s in steps if s.name not in read))


def random_samples(program, count, seed=0):
    """Raw samples by input name. A third of the values are the lowest or the highest code."""
    rng = np.random.default_rng(seed)
    return {i.port.name: _codes(rng, i.tensor.low, i.tensor.high, (count, *i.port.shape)) for i in program.inputs}


def programs(kinds=KINDS, max_steps=4, max_size=7, max_channels=20, max_bits=16, forks=True):
    """Programs of the given kinds of step. Without `forks`, each step reads only the one before it."""
    arguments = (kinds, max_steps, max_size, max_channels, max_bits, forks)
    return st.integers(0, 2**32).map(lambda seed: random_program(seed, *arguments))


def random_program(seed, kinds=KINDS, max_steps=4, max_size=7, max_channels=20, max_bits=16, forks=True):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, [max_size + 1, max_size + 1, max_channels + 1]).tolist())
    first = source(shape, _format(rng, max_bits))
    tensors, steps = [first.tensor], []
    for number in range(rng.integers(1, max_steps + 1)):
        x = tensors[rng.integers(len(tensors))] if forks and rng.random() < 0.2 else tensors[-1]
        others = tensors if forks else [x]
        steps.append(_step(rng, f"step{number}", str(rng.choice(kinds)), x, others, max_channels, max_bits))
        tensors.append(steps[-1].output)
    return program_of([first], *steps)


def _format(rng, max_bits):
    return Fixed(int(rng.integers(2, (min(8, max_bits) if rng.random() < 0.6 else max_bits) + 1)), rng.random() < 0.5)


def _codes(rng, low, high, shape):
    return np.where(rng.random(shape) < 1 / 3, rng.choice([low, high], shape), rng.integers(low, high + 1, shape))


def _window(rng, shape, pooling):
    while True:
        kernel, stride, dilation = (tuple(rng.choice(o, 2).tolist()) for o in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2]))
        window = Window(kernel, stride, dilation, tuple(rng.choice([0, 0, 1, 2], 4).tolist()))
        try:
            Pool("max" if pooling else "sum", window).output_shape([shape])
        except ValueError:
            continue
        return window


def _op(rng, kind, x, others, max_channels, weight_format):
    height, width, channels = x.shape
    twins = [tensor for tensor in others if tensor.shape == x.shape]
    twin = twins[rng.integers(len(twins))]
    if kind in ("conv", "grouped", "depthwise", "dense"):
        divisors = [n for n in range(1, channels + 1) if channels % n == 0]
        groups = {"grouped": int(rng.choice(divisors)), "depthwise": channels}.get(kind, 1)
        outputs = channels if kind == "depthwise" else groups * int(rng.integers(1, max(max_channels // groups, 2) + 1))
        window = Window((height, width)) if kind == "dense" else _window(rng, x.shape, False)
        weights = _codes(rng, weight_format.low, weight_format.high, (outputs, *window.kernel, channels // groups))
        return Conv(weights, window, groups), (x,)
    if kind in ("max", "average"):
        return Pool("max" if kind == "max" else "sum", _window(rng, x.shape, kind == "max")), (x,)
    if kind == "sum":
        inputs = (x,) if twin is x else (x, twin)
        return Sum(_codes(rng, weight_format.low, weight_format.high, (len(inputs), rng.choice([1, channels])))), inputs
    if kind == "product":
        return Product(), (x, twin)
    if kind == "lookup":
        return Lookup(_codes(rng, weight_format.low, weight_format.high, x.high - x.low + 1), x.low), (x,)
    index = np.arange(1, x.size + 1).reshape(x.shape)
    choices = [
        index.reshape(1, width * height, channels),
        index.transpose(rng.permutation(3)),
        index[:: rng.integers(1, 3), :: rng.integers(1, 3), rng.integers(channels) :],
        np.pad(index, rng.integers(0, 3, (3, 2))),
        index.repeat(2, axis=rng.integers(3)),
        np.concatenate([index, index + x.size], axis=rng.integers(3)),
    ]
    index = choices[rng.integers(len(choices))]
    inputs = (x, twin) if index.max() > x.size else (x,)
    return Move.picking(index, [tensor.size for tensor in inputs]), inputs


def _step(rng, name, kind, x, others, max_channels, max_bits):
    weight_format = Fixed(_format(rng, max_bits).bits, rng.random() < 0.9)
    op, inputs = _op(rng, kind, x, others, max_channels, weight_format)
    described = {"weight_format": weight_format} if isinstance(op, Conv) else {}
    plain = Step(name, op, inputs, Requantizer(x.format.low, x.format.high), x.format, **described)
    if kind in ("max", "move") and rng.random() < 0.6:
        return plain

    def constant(low, high, likelihood, otherwise, varies=(0.15, 0.15, 0.8)):
        if rng.random() > likelihood:
            return np.full((1, 1, 1), otherwise)
        return rng.integers(
            low, high + 1, [n if rng.random() < p else 1 for n, p in zip(plain.shape, varies, strict=True)]
        )

    # Aim a typical sum, far below the worst, at the output range: most codes then neither saturate nor vanish.
    terms = op.weights[0].size if isinstance(op, Conv) else 1
    typical = int(2 ** (plain.accumulator.bits - 1) / math.sqrt(terms)) + 1
    format = _format(rng, max_bits)
    multiplier = constant(-(2**11), 2**13, 0.3, 1)
    scaled = typical * int(np.abs(multiplier).max())
    shift = max(scaled.bit_length() + 1 - format.bits, 0)
    requantizer = Requantizer(
        low=int(rng.choice([format.low, format.low, 0, format.low // 2])),
        high=int(rng.choice([format.high, format.high, format.high // 2 + 1])),
        shift=constant(max(shift - 1, 0), shift + 1, 0.7, shift, varies=(0, 0, 0.8)),
        multiplier=multiplier,
        offset=constant(-scaled // 4, scaled // 4, 0.2, 0),
        rounding=Rounding(rng.choice(list(Rounding))) if rng.random() < 0.5 else Rounding.EVEN,
        precision=int(rng.integers(1, 5)) if rng.random() < 0.1 else None,
    )
    return Step(name, op, inputs, requantizer, format, bias=constant(-typical // 2, typical // 2, 0.7, 0), **described)
