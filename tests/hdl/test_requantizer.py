"""The requantiser alone, in Amaranth's simulator, on every sum, against Python's decimal module."""

import decimal
from decimal import Decimal

import numpy as np
import pytest
from amaranth.sim import Simulator

from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import Sum
from bittrue.graphs.rounding import Rounding
from bittrue.hdl.requantizer import Requantization, Requantizer
from tests.hdl.circuits import constant, step
from tests.programs import source

SHIFTS = [0, 1, 3, 9]


def rounded(value, bits, rounding):
    mode = {
        "even": decimal.ROUND_HALF_EVEN,
        "away": decimal.ROUND_HALF_UP,
        "up": decimal.ROUND_HALF_UP if value > 0 else decimal.ROUND_HALF_DOWN,
        "inward": decimal.ROUND_HALF_DOWN,
        "floor": decimal.ROUND_FLOOR,
        "ceil": decimal.ROUND_CEILING,
        "zero": decimal.ROUND_DOWN,
        "outward": decimal.ROUND_UP,
    }[rounding]
    return int((Decimal(value) / 2**bits).to_integral_value(mode))


def requantize(step, sums):
    circuit, codes = Requantizer(Requantization(step), "test"), []

    async def bench(context):
        await context.tick().until(circuit.ready)
        for value in [*sums, *[None] * circuit.plan.latency]:
            context.set(circuit.sum_valid, value is not None)
            context.set(circuit.sum, value or 0)
            *_, valid, code = await context.tick().sample(circuit.code_valid, circuit.code)
            codes.extend([code] * valid)

    simulator = Simulator(circuit)
    simulator.add_clock(1e-8)
    simulator.add_testbench(bench)
    simulator.run()
    return codes


@pytest.mark.parametrize("rounding", list(Rounding)[:-1])
def test_every_sum(rounding):
    x, format = source((1, 1, len(SHIFTS)), "s7").tensor, Fixed(8)
    constants = {"multiplier": constant(3), "offset": constant(-4), "rounding": rounding}
    scaling = step("r", Sum(np.array([[1]])), x, shift=SHIFTS, bias=2, format=format, **constants)
    expected = []
    for total in range(-64, 64):
        value = (total + 2) * 3 - 4
        expected += [min(max(rounded(value, shift, rounding), format.low), format.high) for shift in SHIFTS]
    assert requantize(scaling, np.arange(-64, 64).repeat(len(SHIFTS)).tolist()) == expected
