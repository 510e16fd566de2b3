"""Steps of plain fixed point as calls of the tuned kernels."""

import math

import numpy as np

from bittrue.golden import kernels, runner
from bittrue.graphs.chebyshev import Series
from bittrue.graphs.ops import Array, Conv, Lookup, Move, Pool, Sum, Window
from bittrue.graphs.program import Step, Tensor

_TYPES = ("uint8", "int16", "int32")  # few, since each mix of them is compiled apart
_DEPTH, _WIDTHS = 8, (16, 32, 64)
"""Of a tile: the words of a window that one step takes, and the choices of output channels."""
_MAX_BYTE_TERMS = 2**31 // (255 * 128)


def tuned_calls(step: Step) -> list[runner.Call]:
    """For a step that 64-bit integers can do. There are none if no tuned kernel suits it."""
    types = tuple(_type(x.low, x.high) for x in (step.output, *step.inputs))
    if not all(types):
        return []
    x, names, channels, finish = step.inputs[0], tuple(x.name for x in step.inputs), step.shape[2], _finish(step)

    def call(kernel: str, *constants: object, reads: tuple[int, ...] = (0,)) -> runner.Call:
        inputs, kinds = tuple(names[k] for k in reads), (types[0], *(types[k + 1] for k in reads))
        return runner.Call(kernel, step.name, step.shape, inputs, (*constants, *finish), types=kinds)

    sizes = (*x.shape, *step.shape)
    match step.op:
        case Conv(weights, _, 1) if _suits_dp4a(x, weights):
            return _tiled(step, step.op, types)
        case Conv(weights, window, groups) if _type(int(weights.min()), int(weights.max())):
            flat = np.moveaxis(weights, 0, -1).astype(np.int32).ravel()
            return [call("direct_conv", flat, _numbers(*sizes), _window(window), int(groups))]
        case Pool("sum", window):
            ones = np.ones(math.prod(window.kernel) * channels, np.int32)
            return [call("direct_conv", ones, _numbers(*sizes), _window(window), int(channels))]
        case Pool(_, window):
            return [call("direct_max", _numbers(*sizes), _window(window))]
        case Sum(gains) if len(gains) <= 2:
            both = np.zeros((2, channels), np.int64)
            both[: len(gains)] = gains
            return [call("direct_sum", both, reads=(0, len(gains) - 1))]
        case Lookup(series=Series() as series):
            return _series(step, series, types)
        case Lookup(table, first):
            return [call("direct_lookup", table.astype(np.int64), *_numbers(first, channels))]
        case Move():
            sources, places = step.op.sources().ravel(), step.op.index([x.size for x in step.inputs]).ravel() - 1
            calls = []
            for k, source in enumerate(step.inputs):
                own = np.flatnonzero(sources.clip(min=0) == k)  # the first input also writes the zeros
                picks, spans = np.array([own, places[own]], np.int32), _numbers(source.size, sources.size, channels)
                calls += [call("direct_move", picks, spans, reads=(k,))] if own.size else []
                places = places - source.size
            return calls
    return []


def series_settings(series: Series) -> Array:
    """As kernels.series lists them."""
    iteration = series.iteration
    settings = [iteration.lanes, iteration.fraction, series.first, series.segment_bits, series.shift]
    return np.array([*settings, series.low, series.high], np.int64)


def _type(low: int, high: int) -> str:
    return next((name for name in _TYPES if np.iinfo(name).min <= low and high <= np.iinfo(name).max), "")


def _numbers(*values: int) -> tuple[int, ...]:
    """Python's own, which numba takes as int64 whatever they came from."""
    return tuple(map(int, values))


def _window(window: Window) -> tuple[int, ...]:
    return _numbers(*window.kernel, *window.stride, *window.dilation, *window.pads[:2])


def _finish(step: Step, more: Array | int = 0) -> tuple[Array, tuple[int, ...]]:
    """The last two arguments of tuned_kernels.store. The bias, and `more` for the sum, go into the offset."""
    r = step.requantizer
    parts = [r.multiplier, (step.bias + more) * r.multiplier + r.offset, r.shift]
    by_channel = all(part.shape[:2] == (1, 1) for part in parts)
    shape = (1, 1, step.shape[2]) if by_channel else step.shape
    scaling = np.stack([np.broadcast_to(part, shape).ravel() for part in parts], axis=1, dtype=np.int64)
    return scaling, _numbers(by_channel, kernels.ROUNDINGS.index(r.rounding), r.low, r.high)


def _suits_dp4a(x: Tensor, weights: Array) -> bool:
    """Bytes times bytes, whose sum fits 32 bits whatever they are, and enough of them not to leave a tile empty."""
    are_bytes = x.high - x.low < 256 and weights.min() >= -128 and weights.max() < 128
    return bool(are_bytes and weights[0].size <= _MAX_BYTE_TERMS and len(weights) * x.shape[2] >= 4)


def _tiled(step: Step, conv: Conv, types: tuple[str, ...]) -> list[runner.Call]:
    [x], (outputs, rows, columns, channels), window = step.inputs, conv.weights.shape, conv.window
    words, name, calls = -(-channels // 4), step.inputs[0].name, []
    if x.low or channels % 4:
        name, shape = f"{step.name}\0bytes", (*x.shape[:2], 4 * words)
        constants = _numbers(channels, 4 * words, x.low)
        calls.append(runner.Call("pack", name, shape, (x.name,), constants, types=("uint8", types[1])))

    width = next((width for width in _WIDTHS if outputs <= width), _WIDTHS[-1])
    weights = np.zeros((-(-outputs // width) * width, rows, columns, 4 * words), np.int8)
    weights[:outputs, ..., :channels] = conv.weights
    spare = [(0, 0), (0, -(rows * columns * words) % _DEPTH)]
    packed = np.pad(weights.reshape(len(weights), -1).view(np.int32), spare)
    tiles = packed.reshape(len(packed) // width, width, -1, _DEPTH).transpose(0, 2, 3, 1)

    row, column, word = np.indices((rows, columns, words)).reshape(3, -1)
    row, column = row * window.dilation[0], column * window.dilation[1]
    taps = np.pad(np.array([row, column, (row * x.shape[1] + column) * words + word], np.int32), spare)
    padding = np.full(4, -x.low, np.uint8).view(np.int32).item()
    finish = _finish(step, x.low * conv.weights.sum(axis=(1, 2, 3), dtype=np.int64))
    arguments = (tiles.copy(), taps, _numbers(*x.shape[:2], words, *step.shape), _window(window), padding, *finish)
    return [
        *calls,
        runner.Call("tiled_conv", step.name, step.shape, (name,), arguments, types=(types[0], runner.WORDS)),
    ]


def _series(step: Step, series: Series, types: tuple[str, ...]) -> list[runner.Call]:
    [x], settings, coefficients = step.inputs, series_settings(series), series.coefficients.copy()
    degree, lanes, fraction = _numbers(series.iteration.degree, series.iteration.lanes, series.iteration.fraction)
    u, t = f"{step.name}\0U", f"{step.name}\0T"
    stages: list[tuple[str, str, tuple[int, int, int], tuple[str, ...], tuple[object, ...]]] = [
        ("chebyshev_coefficients", u, (1, x.size, lanes + 1), (x.name,), (len(coefficients), settings)),
        ("chebyshev_rounds", t, (1, x.size, degree + 1), (u,), (degree, lanes, fraction)),
        (
            "chebyshev_sum",
            step.name,
            step.shape,
            (x.name, t),
            (coefficients, settings, int(x.shape[2]), *_finish(step)),
        ),
    ]
    kinds = [("int64", types[1]), ("int64", "int64"), (*types, "int64")]
    return [runner.Call(*stage, types=kind) for stage, kind in zip(stages, kinds, strict=True)]
