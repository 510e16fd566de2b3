"""The Chebyshev iteration and the function unit as circuits."""

import re

import numpy as np
import pytest
from amaranth import signed
from amaranth.back import rtlil
from amaranth.sim import Simulator

from bittrue.graphs.chebyshev import Iteration, Series, choose_lanes
from bittrue.hdl.chebyshev import STEP_CYCLES, FunctionUnit, IterationPipeline


def run(circuit, values, offered=lambda: True):
    """The results, and the cycles in which values were taken and in which results came."""
    results, taken, came, waiting = [], [], [], list(map(int, values))

    async def bench(context):
        for cycle in range(10**6):
            offer = bool(waiting) and offered()
            context.set(circuit.i.valid, offer)
            context.set(circuit.i.payload, waiting[0] if offer else 0)
            _, _, ready, valid, *y = await context.tick().sample(circuit.i.ready, circuit.valid, *circuit.y)
            if offer and ready:
                waiting.pop(0), taken.append(cycle)
            if valid:
                results.append(y), came.append(cycle)
            if len(results) == len(values):
                return

    simulator = Simulator(circuit)
    simulator.add_clock(1e-8)
    simulator.add_testbench(bench)
    simulator.run()
    return np.array(results), np.array(taken), np.array(came)


def multipliers_in(circuit):
    return len(re.findall(r"cell \$mul\b", rtlil.convert(circuit)))


@pytest.mark.parametrize(
    ("lanes", "expected"), [(1, [77, -210, -203, 88, 256, 66, -216]), (3, [77, -210, -203, 87, 255, 67, -215])]
)
def test_the_worked_example(lanes, expected):
    assert run(IterationPipeline(Iteration(7, lanes, 8)), [77])[0].tolist() == [expected]


@pytest.mark.parametrize("lanes", [1, 2, 3, 8])
def test_the_pipeline_takes_every_x_at_one_a_cycle(lanes):
    iteration, x = Iteration(19, lanes, 6), np.arange(-64, 65)
    results, taken, came = run(circuit := IterationPipeline(iteration), x)
    assert (results == iteration(x)[1:].T).all()
    assert (np.diff(taken) == 1).all() and (came - taken == STEP_CYCLES * iteration.steps).all()
    assert multipliers_in(circuit) == iteration.products


@pytest.mark.parametrize(
    ("degree", "lanes", "fraction", "multipliers"), [(1, 1, 4, 1), (9, 3, 27, 2), (12, 16, 17, 1), (30, 7, 2, 5)]
)
def test_shared_multipliers_under_any_gaps(degree, lanes, fraction, multipliers):
    iteration, rng, one = Iteration(degree, lanes, fraction), np.random.default_rng(0), 1 << fraction
    x = np.append(rng.integers(-one, one + 1, 20), [-one, 1 - one, one - 1, one])
    circuit = IterationPipeline(iteration, multipliers)
    assert (run(circuit, x, lambda: rng.random() < 0.4)[0] == iteration(x)[1:].T).all()
    assert multipliers_in(circuit) == len(circuit.schedule.turns) <= multipliers


@pytest.mark.parametrize(("degree", "budget", "lanes"), [(4, 64, 1), (10, 2, 1), (10, 4, 2), (10, 64, 3), (17, 9, 4)])
def test_the_rule_picks_the_lanes_that_measure_quickest(degree, budget, lanes):
    measured = {}
    for m in range(1, min((budget + 1) // 2, 6) + 1):
        _, taken, came = run(IterationPipeline(iteration := Iteration(degree, m, 8), budget), [77])
        measured[m] = came[0] - taken[0]
        assert measured[m] == STEP_CYCLES * iteration.steps
    assert choose_lanes(degree, budget) == lanes == min(measured, key=measured.get)


@pytest.mark.parametrize("seed", range(12))
def test_random_function_units(seed):
    rng = np.random.default_rng(seed)
    degree, lanes, bits, segments = (int(rng.integers(*span)) for span in ((1, 7), (1, 4), (0, 5), (1, 6)))
    iteration = Iteration(degree, lanes, max(bits + int(rng.integers(3)), 1))
    coefficients = (
        rng.choice([-128, 127, 5], (segments, degree + 1)) if seed % 2 else np.ones((segments, degree + 1), int)
    )
    coefficients[:, rng.random(degree + 1) < 0.3 + (seed == 4)] = 0
    series = Series(iteration, coefficients, int(rng.integers(-40, 9)), bits, int(rng.integers(8)), -900, 700)
    x = np.arange(-32, 32)
    circuit = FunctionUnit(series, signed(6), int(rng.integers(1, 4)))
    results, taken, came = run(circuit, x)
    assert results[:, 0].tolist() == series(x).tolist()
    assert (np.diff(taken) == circuit.schedule.interval).all() and (came - taken == circuit.schedule.latency).all()
