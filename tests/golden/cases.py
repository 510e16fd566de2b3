"""Programs on which CUDA is held to the CPU's golden model, under the simulator and on a real GPU."""

from dataclasses import replace

import numpy as np

import bittrue
from bittrue.graphs.chebyshev import Iteration, Series
from bittrue.graphs.formats import Fixed, Scaled
from bittrue.graphs.ops import Conv, Lookup, Window
from bittrue.graphs.program import Requantizer, Step
from tests.programs import ALL_KINDS, program_of, random_program, random_samples, source


def random_programs(count, size=4):
    """Every other one is fixed point, and the kinds of their first steps take turns."""
    for seed in range(count):
        kinds = [ALL_KINDS[seed // 2 % len(ALL_KINDS)]] * len(ALL_KINDS) * 2 + list(ALL_KINDS)
        yield random_program(seed, kinds, max_steps=3, max_size=size, max_channels=size + 2, exotic=seed % 2 == 1)


def convolution(shape, outputs, window, format="u8", fill=None):
    """Its output is the whole sum, so that no error is rounded away."""
    x, size = source(shape, format), (outputs, *window.kernel, shape[2])
    weights = np.random.default_rng(outputs).integers(-128, 128, size) if fill is None else np.full(size, fill)
    codes = Requantizer(-(2**31), 2**31 - 1)
    return program_of([x], Step("y", Conv(weights, window), (x.tensor,), codes, Fixed(32), weight_format=Fixed(8)))


def series(degree, lanes, values=50):
    x, coefficients = source((1, 1, values), "s8"), np.random.default_rng(lanes).integers(-999, 999, (4, degree + 1))
    function = Series(Iteration(degree, lanes, 14), coefficients, -128, 6, 8, -(2**23), 2**23 - 1)
    table = Lookup(function(np.arange(-128, 128)), -128, function)
    return program_of([x], Step("y", table, (x.tensor,), Requantizer(function.low, function.high), Fixed(24)))


def edge_programs():
    """Tiles of each width that are full, ragged and several, and teams of threads that do not fill a block."""
    same = Window((3, 3), pads=(1, 1, 1, 1))
    return [
        convolution((12, 11, 4), 16, same),
        convolution((9, 8, 3), 17, replace(same, dilation=(2, 1), pads=(2, 0, 2, 2)), "s8"),
        convolution((11, 13, 8), 70, Window((1, 2), stride=(2, 2), pads=(0, 1, 1, 0))),
        convolution((3, 3, 5), 33, same, Scaled(8, False, zero=77)),
        convolution((2, 2, 20), 5, Window((2, 2)), fill=-128),
        *(series(degree, lanes) for degree, lanes in ((1, 1), (5, 1), (8, 3), (7, 2), (20, 16), (4, 7))),
    ]


def count_mismatches(program, count):
    """Over every tensor. CUDA runs other samples first, so that whatever a buffer wrongly keeps would show."""
    samples, wrong = random_samples(program, count), 0
    right = bittrue.Golden(program).trace(samples, 5)
    for tuned in (False, True):
        golden = bittrue.Golden(program, "cuda", tuned)
        golden.trace(random_samples(program, count, seed=1))
        values = golden.trace(samples, 5)
        wrong += sum(np.count_nonzero(values[name] != right[name]) for name in right)
    return wrong
