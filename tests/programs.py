"""Hypothesis strategies for random Programs, with constants that no quantiser would be kind enough to choose."""

import math
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from bittrue.graphs import transforms
from bittrue.graphs.chebyshev import Iteration, Series
from bittrue.graphs.datapath import Datapath, Register, spare_bits
from bittrue.graphs.formats import Fixed, Minifloat, Scaled, Signs, parse_format
from bittrue.graphs.ops import Conv, Lookup, Move, Pool, Product, Shrink, Sum, Transform, Window
from bittrue.graphs.ports import Port
from bittrue.graphs.program import Input, Program, Requantizer, Step, Tensor
from bittrue.graphs.rounding import Rounding
from bittrue.graphs.whole import narrowest, whole

KINDS = ("conv", "grouped", "depthwise", "dense", "max", "average", "sum", "product", "lookup", "move")
ALL_KINDS = (*KINDS, "filter", "series", "transform", "shrink")


def source(shape, format="u8", name="x"):
    """An input that takes every code of its format."""
    format = parse_format(format) if isinstance(format, str) else format
    return Input(Port(name, name, shape), Tensor(name, shape, format, 1.0, format.low, format.high), whole=True)


def program_of(inputs, *steps):
    """A Program whose outputs are the tensors that no step reads."""
    read = {tensor.name for step in steps for tensor in step.inputs}
    return Program(tuple(inputs), steps, tuple(Port(s.name, s.name, s.shape) for s in steps if s.name not in read))


def random_samples(program, count, seed=0):
    """Raw samples by input name. A third of the values are the lowest or the highest code."""
    rng = np.random.default_rng(seed)
    return {i.port.name: _values(rng, i.tensor.format, (count, *i.port.shape)) for i in program.inputs}


def programs(kinds=KINDS, max_steps=4, max_size=7, max_channels=20, max_bits=16, forks=True, exotic=False):
    """Programs of the given kinds of step. Without `forks`, each step reads only the one before it.

    `exotic` adds all that is not plain fixed point: other formats, wrapping, stochastic rounding and datapaths.
    """
    arguments = (kinds, max_steps, max_size, max_channels, max_bits, forks, exotic)
    return st.integers(0, 2**32).map(lambda seed: random_program(seed, *arguments))


def random_program(seed, kinds=KINDS, max_steps=4, max_size=7, max_channels=20, max_bits=16, forks=True, exotic=False):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, [max_size + 1, max_size + 1, max_channels + 1]).tolist())
    first = source(shape, _format(rng, max_bits, exotic, wraps=False))
    tensors, steps = [first.tensor], []
    for number in range(rng.integers(1, max_steps + 1)):
        x = tensors[rng.integers(len(tensors))] if forks and rng.random() < 0.2 else tensors[-1]
        others = tensors if forks else [x]
        steps.append(_step(rng, f"step{number}", str(rng.choice(kinds)), x, others, max_channels, max_bits, exotic))
        tensors.append(steps[-1].output)
    return program_of([first], *steps)


def _format(rng, max_bits, exotic, wraps=True):
    bits = int(rng.integers(1 if exotic else 2, (min(8, max_bits) if rng.random() < 0.6 else max_bits) + 1))
    kind = rng.choice(["fixed", "fixed", "scaled", "float", "float"]) if exotic else "fixed"
    codes = Fixed(
        bits, bool(rng.random() < 0.5), wrap=bool(exotic and wraps and kind == "fixed" and rng.random() < 0.3)
    )
    if kind == "float":
        return _minifloat(rng, max(bits, 2))
    return Scaled(bits, codes.signed, zero=int(rng.integers(codes.low, codes.high + 1))) if kind == "scaled" else codes


def _minifloat(rng, bits):
    exponent = int(rng.integers(max(1, bits - 24), min(bits - 1, 8) + 1))
    return replace(Minifloat.usual(exponent, bits - 1 - exponent), subnormals=bool(rng.random() < 0.8))


def _codes(rng, low, high, shape):
    return np.where(rng.random(shape) < 1 / 3, rng.choice([low, high], shape), rng.integers(low, high + 1, shape))


def _values(rng, format, shape):
    if isinstance(format, Minifloat):
        top = int(format.ordinal(float(format.high)))
        return narrowest(format.round(format.from_ordinal(_codes(rng, -top, top, shape))))
    return format.round(_codes(rng, format.low, format.high, shape).astype(float)).astype(np.int64)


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
        weights = _values(rng, weight_format, (outputs, *window.kernel, channels // groups))
        return Conv(weights, window, groups), (x,)
    if kind in ("max", "average"):
        return Pool("max" if kind == "max" else "sum", _window(rng, x.shape, kind == "max")), (x,)
    if kind == "sum":
        inputs = (x,) if twin is x else (x, twin)
        return Sum(_values(rng, weight_format, (len(inputs), rng.choice([1, channels])))), inputs
    if kind == "product":
        return Product(), (x, twin)
    if kind == "filter":
        depth = int(rng.choice([n for n in (1, 1, 1, 2, 3) if channels % n == 0]))
        window = _window(rng, x.shape, False)
        filters = rng.choice([-36, -6, -2, -1, 0, 0, 0, 1, 1, 4], (rng.choice([1, 1, 3]), *window.kernel, depth))
        return Conv(np.tile(filters, (channels // depth, 1, 1, 1)), window, channels // depth, fixed=True), (x,)
    if kind == "transform":
        return _transform(rng, x.shape), (x,)
    if kind == "shrink":
        inputs = (x,) if twin is x else (x, twin)
        sizes = np.abs([_values(rng, tensor.format, (height, width)).astype(float) for tensor in inputs])
        thresholds = whole(np.floor(sizes / 4) * (rng.random(sizes.shape) < 0.7))
        return Shrink(_codes(rng, -(2**9), 2**11, sizes.shape), thresholds), inputs
    if kind == "series" and len(x.ordinals) <= 2**16 and not x.format.precision:
        series = _series(rng, x)
        return Lookup(series(np.array(x.ordinals)), x.ordinals.start, series), (x,)
    if kind == "lookup" and len(x.ordinals) <= 2**16:
        return Lookup(_values(rng, weight_format, len(x.ordinals)), x.ordinals.start), (x,)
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


def _transform(rng, shape):
    kind, axis = str(rng.choice(transforms.KINDS)), int(rng.integers(2))
    length = shape[axis]
    size = max(length, 2) if kind == "dct" else max(1 << (length - 1).bit_length() + (rng.random() < 0.3), 2)
    inverse = bool(size == length and rng.random() < 0.7)
    matrix = transforms.matrix(kind, size, inverse)[: size - int(rng.integers(2)) * inverse, :length]
    return Transform(kind, axis, inverse, whole(np.rint(matrix * 127.0)) if kind == "dct" else matrix)


def _series(rng, x):
    segments, segment_bits = int(rng.integers(1, 7)), max(len(x.ordinals).bit_length() - int(rng.integers(3, 6)), 0)
    iteration = Iteration(int(rng.integers(1, 7)), int(rng.integers(1, 4)), max(segment_bits, 4) + int(rng.integers(5)))
    coefficients = _codes(rng, -2000, 2000, (segments, iteration.degree + 1))
    first = int(rng.integers(x.low - 2, x.low + len(x.ordinals) // 2 + 1))
    return Series(iteration, coefficients, first, segment_bits, iteration.fraction + int(rng.integers(4)), -900, 1023)


def _datapath(rng, plain, max_bits):
    """Registers about as wide as a typical sum, so that some sums overflow and most do not."""
    channels, terms = plain.shape[2], plain.op.weights[0].size

    def register(size):
        bits = int(rng.integers(2, 2 * max_bits + 1))
        format = (
            _minifloat(rng, min(bits, 32)) if rng.random() < 0.5 else Fixed(bits, True, wrap=bool(rng.random() < 0.4))
        )
        if not format.precision and rng.random() < 0.5:
            return Register(
                replace(format, bits=min(max(size, 2), 128), signed=bool(rng.random() < 0.9)), np.zeros(channels, int)
            )
        shift = size - format.high.bit_length() + rng.integers(-2, 2, channels)
        return Register(format, shift.clip(min=-spare_bits(format)))

    size = plain.accumulator.bits - terms.bit_length() // 2
    return Datapath(
        accumulator=register(size) if rng.random() < 0.85 else None,
        products=register(size - 1) if rng.random() < 0.3 else None,
        lift=rng.integers(0, 3, channels) * (rng.random() < 0.2),
        group=int(rng.choice([1, 1, 1, 2, 5])),
        rounding=_rounding(rng, stochastic=False),
    )


def _rounding(rng, stochastic):
    modes = [mode for mode in Rounding if stochastic or mode is not Rounding.STOCHASTIC]
    return Rounding(rng.choice(modes)) if rng.random() < 0.5 else Rounding.EVEN


def _step(rng, name, kind, x, others, max_channels, max_bits, exotic):
    weight_format = _format(rng, max_bits, exotic, wraps=False)
    if exotic and rng.random() < 0.1:
        weight_format = Signs(ternary=bool(rng.random() < 0.5))
    weight_format = Fixed(8) if kind == "filter" else weight_format
    op, inputs = _op(rng, kind, x, others, max_channels, weight_format)
    described = {"weight_format": weight_format} if isinstance(op, Conv) else {}
    plain = Step(name, op, inputs, Requantizer(x.format.low, x.format.high), x.format, **described)
    if kind in ("max", "move") and rng.random() < 0.6:
        return plain
    if isinstance(op, Lookup) and rng.random() < 0.5:  # as the quantiser makes them
        format = _format(rng, max_bits, exotic)
        return replace(plain, requantizer=Requantizer(format.low, format.high), format=format)
    if exotic and isinstance(op, Conv) and not op.fixed and rng.random() < 0.5:
        described["datapath"] = _datapath(rng, plain, max_bits)

    def constant(low, high, likelihood, otherwise, varies=(0.15, 0.15, 0.8)):
        shape = [n if rng.random() < p else 1 for n, p in zip(plain.shape, varies, strict=True)]
        drawn = np.rint(rng.uniform(float(low), float(high), shape))
        return whole(drawn if rng.random() < likelihood else np.full((1, 1, 1), otherwise))

    # Aim a typical sum, far below the worst, at the output range: most codes then neither saturate nor vanish.
    terms = op.weights[0].size if isinstance(op, Conv) else 1
    typical = int(2 ** (plain.accumulator.bits - 1) / math.sqrt(terms)) + 1
    format = _format(rng, max_bits, exotic)
    multiplier = constant(-(2**11), 2**13, 0.3, 1)
    scaled = typical * int(np.abs(multiplier).max())
    shift = max(scaled.bit_length() - max(format.high, -format.low).bit_length(), 0)
    lowest, highest = (int(end) for end in format.round(np.array([format.low / 2, format.high / 2 + 1], float)))
    reach = 4 if format.wrap else 1
    requantizer = Requantizer(
        low=[format.low * reach, format.low * reach, 0, min(lowest, 0)][rng.integers(4)],
        high=[format.high * reach, format.high * reach, max(highest, 0)][rng.integers(3)],
        shift=constant(max(shift - 1, 0), shift + 1, 0.7, shift, varies=(0, 0, 0.8)),
        multiplier=multiplier,
        offset=constant(-scaled // 4, scaled // 4, 0.2, 0),
        rounding=_rounding(rng, stochastic=exotic),
        key=tuple(rng.integers(2**32, size=2).tolist()),
    )
    return Step(name, op, inputs, requantizer, format, bias=constant(-typical // 2, typical // 2, 0.7, 0), **described)
