"""The golden model against oracles that owe nothing to bittrue: the decimal module and PyTorch."""

import decimal

import numpy as np
import pytest
from hypothesis import given, settings

import bittrue
from bittrue.golden import runner
from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import Sum
from bittrue.graphs.program import Requantizer, Step
from bittrue.graphs.rounding import Rounding
from tests.networks import Net
from tests.programs import program_of, programs, random_samples, source

DECIMAL = {
    Rounding.EVEN: decimal.ROUND_HALF_EVEN,
    Rounding.AWAY: decimal.ROUND_HALF_UP,
    Rounding.INWARD: decimal.ROUND_HALF_DOWN,
    Rounding.FLOOR: decimal.ROUND_FLOOR,
    Rounding.CEIL: decimal.ROUND_CEILING,
    Rounding.ZERO: decimal.ROUND_DOWN,
    Rounding.OUTWARD: decimal.ROUND_UP,
}


def requantized(values, requantizer, executor):
    x = source((1, 1, len(values)), "s32")
    step = Step("y", Sum(np.ones((1, 1), np.int64)), (x.tensor,), requantizer, Fixed(32))
    return executor(program_of([x], step)).trace(np.array([values]))["y"].ravel().tolist()


@pytest.mark.parametrize("executor", [bittrue.Golden, bittrue.Simulator])
@pytest.mark.parametrize("shift", [0, 1, 3])
@pytest.mark.parametrize("rounding", [*DECIMAL, Rounding.UP])
def test_rounding_and_saturation(rounding, shift, executor):
    """Ties of both signs, the most negative code, and rounding up into overflow."""
    values = [-(2**31), *range(-70, 71), 2**31 - 1]
    exact = [decimal.Decimal(value) / 2**shift for value in values]
    if rounding is Rounding.UP:
        right = [int((value + decimal.Decimal("0.5")).to_integral(decimal.ROUND_FLOOR)) for value in exact]
    else:
        right = [int(value.to_integral(DECIMAL[rounding])) for value in exact]
    requantizer = Requantizer(-8, 7, np.full((1, 1, 1), shift), rounding=rounding)
    assert requantized(values, requantizer, executor) == np.clip(right, -8, 7).tolist()
    assert rounding.apply(np.array(values) / 2**shift).tolist() == right


@settings(max_examples=60)
@given(programs(kinds=("conv", "grouped", "depthwise", "dense"), max_steps=1, max_bits=12))
def test_convolution_sums(program):
    import torch

    [step], [x] = program.steps, random_samples(program, 2).values()
    window, wide = step.op.window, Fixed(32)
    bare = Step("y", step.op, step.inputs, Requantizer(wide.low, wide.high), wide, weight_format=step.weight_format)
    top, left, bottom, right = window.pads
    padded = torch.nn.functional.pad(torch.tensor(x).double().permute(0, 3, 1, 2), (left, right, top, bottom))
    weights = torch.tensor(step.op.weights).double().permute(0, 3, 1, 2)
    sums = torch.nn.functional.conv2d(padded, weights, None, window.stride, 0, window.dilation, step.op.groups)
    got = bittrue.Golden(program_of(program.inputs, bare)).trace(x)["y"]
    np.testing.assert_array_equal(got, sums.permute(0, 2, 3, 1).clip(wide.low, wide.high))


def test_kernels_that_cannot_be_kept_on_disk_still_run(monkeypatch):
    def full(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr("numba.core.caching.Cache.load_overload", full)
    out = np.ones(3, np.int16)
    runner.Cpu().bind("clear", (out,))()
    assert not out.any()


def test_overflows_are_counted_on_all_samples_whatever_the_backend():
    net = Net()
    model, x = net.model(net.MatMul(net.input(8), net.random(8, 2))), net.samples(3000)
    fast, golden = (bittrue.simulate(model, x, x, accumulator="s12", backend=name) for name in ("fast", "golden"))
    assert fast.layer_samples < fast.samples and fast.layers[0].overflows and golden == fast
