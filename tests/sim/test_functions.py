"""The Chebyshev iteration's arithmetic, minimax fits, and functions as series."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.nn import functional

import bittrue
from bittrue.graphs.chebyshev import Iteration
from bittrue.graphs.formats import Fixed
from bittrue.sim.functions import EXACT_TABLE_BITS, Target, choose_series, fit_series, size_in_bits, table_bits
from bittrue.sim.minimax import minimax

# The function, and the integer bits of its input and of its output. An output has a sign if it has more than 0.
FUNCTIONS = {
    "tanh": (torch.tanh, 4, 1),
    "sigmoid": (torch.sigmoid, 5, 0),
    "gelu": (functional.gelu, 4, 4),
    "silu": (functional.silu, 5, 5),
    "softplus": (functional.softplus, 5, -4),
    "exp": (torch.exp, 5, -2),
    "lrn": (lambda x: (1 + x.abs() / 5) ** -0.75, 7, 0),
    "leaky": (functional.leaky_relu, 4, 4),
    "hardswish": (functional.hardswish, 4, 4),
    "elu": (functional.elu, 3, 3),
    "sign": (torch.sign, 4, 2),
    "clipped at both ends": (lambda x: 3 * torch.atan(x - 0.3), 3, 2),
    "NaN below zero": (torch.log, 4, 4),
    "a pole": (torch.reciprocal, 4, 4),
    "overflow": (lambda x: torch.exp(x**5), 4, -8),
    "constant": (lambda x: 0 * x + 0.3, 4, 1),
}


def in_steps(name, bits):
    function, input_bits, output_bits = FUNCTIONS[name]
    result = Fixed(bits, output_bits > 0)

    def steps(codes):
        x = torch.from_numpy(np.asarray(codes) * 2.0 ** (input_bits - bits))
        return (function(x) * 2.0 ** (bits - abs(output_bits))).numpy()

    return steps, range(-(2 ** (bits - 1)), 2 ** (bits - 1)), result.low, result.high


def worst_error(series, function, codes, low, high):
    return np.nanmax(abs(series(np.array(codes)) - function(codes).clip(low, high)))


@pytest.mark.parametrize(
    ("lanes", "expected"),
    [(1, [256, 77, -210, -203, 88, 256, 66, -216]), (3, [256, 77, -210, -203, 87, 255, 67, -215])],
)
def test_the_worked_example(lanes, expected):
    assert Iteration(7, lanes, 8)(np.array(77)).tolist() == expected


@pytest.mark.parametrize(
    ("fraction", "degree", "expected"),
    [
        (8, 8, "4.2/0.59 5.7/0.66 4.5/0.55 1.6/0.39"),
        (8, 32, "16.2/1.45 27.6/2.02 16.6/2.03 7.7/1.37"),
        (12, 64, "95.6/2.43 70.9/3.94 105.9/3.96 66.6/2.81"),
        (16, 16, "28.2/1.00 41.6/1.32 27.6/1.15 11.5/0.75"),
    ],
)
def test_errors_that_another_implementation_measured(fraction, degree, expected):
    units = bittrue.chebyshev(degree=degree, bits=fraction + 2, lanes=[1, 2, 3, 8]).units
    worst, rms = zip(*(map(float, pair.split("/")) for pair in expected.split()), strict=True)
    assert tuple(round(unit.max_error, 1) for unit in units) == worst
    assert [unit.rms_error for unit in units] == pytest.approx(rms, abs=0.0051)  # 0.38495 was given as 0.39


@pytest.mark.parametrize("lanes", [1, 5, 16])
def test_the_widest_iteration_against_fractions(lanes):
    one = 2**27
    for x in one, -one, one - 1, 12345677:
        u = [one, 2 * x]
        while len(u) <= lanes:
            u.append(round(Fraction(2 * x * u[-1], one) - u[-2]))
        t = [one, x]
        while len(t) <= 64:
            t += [round(Fraction(u[j] * t[-1] - u[j - 1] * t[-2], one)) for j in range(1, lanes + 1)]
        assert Iteration(64, lanes, 27)(np.array(x)).tolist() == t[:65]


@pytest.mark.parametrize("degree", [1, 2, 5, 12])
def test_minimax_errors_are_those_of_linear_programming(degree):
    optimize = pytest.importorskip("scipy.optimize")
    x = np.linspace(-1, 1, 90)
    y = 1000 * np.array([np.exp(3 * x), abs(x - 0.2), np.tanh(5 * x), np.random.default_rng(0).random(90)])
    series, errors = minimax(x, y, degree)
    basis, ones = np.polynomial.chebyshev.chebvander(x, degree), np.ones((90, 1))
    assert abs(series @ basis.T - y).max(axis=1) == pytest.approx(errors, abs=1e-6)
    for row, error in zip(y, errors, strict=True):
        limits = np.block([[basis, -ones], [-basis, -ones]]), np.append(row, -row)
        least = optimize.linprog(np.eye(degree + 2)[-1], *limits, bounds=(None, None)).fun
        assert error == pytest.approx(least, rel=0.01, abs=1e-3)


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_one_step_on_every_code(name, bits):
    problem = in_steps(name, bits)
    assert worst_error(choose_series(*problem, always=True), *problem) < 1


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "gelu", "silu", "softplus", "exp", "lrn", "leaky", "hardswish"])
def test_a_series_replaces_only_a_large_table(name):
    assert choose_series(*in_steps(name, 12)) is None
    function, *rest = in_steps(name, 16)
    assert size_in_bits(choose_series(function, *rest)) < table_bits(*rest) / 30


def test_a_small_table_is_kept_without_a_look_at_the_function():
    assert table_bits(range(4096), -32768, 32767) == EXACT_TABLE_BITS
    assert choose_series(pytest.fail, range(4096), -32768, 32767) is None


def test_what_no_series_suits():
    noise = np.random.default_rng(0).uniform(-9000, 9000, 2**14)
    problem = (lambda codes: noise[np.asarray(codes, int)]), range(2**14), -8192, 8191
    assert choose_series(*problem) is None
    assert worst_error(choose_series(*problem, always=True), *problem) < 1
    assert choose_series(lambda x: x * np.nan, range(256), 0, 255, always=True) is None


def test_only_the_span_that_varies_is_fitted():
    series = choose_series(lambda x: np.tanh(x / 100) * 32767, range(-32768, 32768), -32768, 32767)
    assert -1024 <= series.first < -500 and series.codes <= 2048


@pytest.mark.parametrize(("degree", "lanes", "segments"), [(2, 1, 256), (4, 2, 32), (17, 3, 2), (58, 8, 1)])
def test_degrees_need_no_more_segments_than_another_implementation_found(degree, lanes, segments):
    problem = in_steps("tanh", 16)
    series = fit_series(Target(*problem), degree, lanes)
    assert len(series.coefficients) <= segments and worst_error(series, *problem) < 1


def test_the_last_digits_of_a_function_do_not_change_its_series():
    function, *rest = in_steps("silu", 16)
    wobble = 1 + np.random.default_rng(0).integers(-2, 3, 2**16) * 2.0**-52
    first, second = (fit_series(Target(f, *rest), 3, 1) for f in (function, lambda x: function(x) * wobble))
    assert first.coefficients.tolist() == second.coefficients.tolist() and first.iteration == second.iteration
