"""The chebyshev command, the units that it writes, and networks whose functions are series."""

import doctest
import json
import math
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import bittrue
from bittrue.cli import app
from bittrue.graphs.chebyshev import Iteration, Series
from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import Lookup
from bittrue.hdl.planner import plan
from bittrue.iteration import FRAME
from tests.bittrue.test_docs import blocks
from tests.hdl.circuits import step, verify
from tests.networks import Net, run_both, run_onnx
from tests.programs import program_of, source

ORACLES = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": torch.nn.functional.gelu,
    "silu": torch.nn.functional.silu,
    "softplus": torch.nn.functional.softplus,
    "exp": torch.exp,
    "decay": lambda x: torch.exp(-x),
    "lrn": lambda x: torch.nn.functional.local_response_norm(x.sqrt()[:, None, None], 1, 1.0).ravel() / x.sqrt(),
}


def every_input(folder):
    program = bittrue.Program.load(folder / "program.bt")
    x = program.inputs[0].tensor
    return program, np.arange(x.low, x.high + 1).reshape(-1, FRAME) * x.scale


def worst_error(folder, oracle):
    program, x = every_input(folder)
    y = program.steps[0].output
    wanted = (oracle(torch.from_numpy(x.ravel())).numpy() / y.scale).clip(y.format.low, y.format.high)
    return np.nanmax(abs(bittrue.Golden(program).trace(x)["y"].ravel() - wanted))


@pytest.mark.parametrize("name", ORACLES)
def test_named_functions(tmp_path, name):
    written = bittrue.chebyshev(name, bits=12, degree=2, directory=tmp_path).written
    assert worst_error(tmp_path, ORACLES[name]) == pytest.approx(written.max_error, abs=0.001)
    assert 0.4 < written.max_error < 1


def test_the_16_bit_tanh_on_all_its_codes(tmp_path):
    written = bittrue.chebyshev("tanh", directory=tmp_path).written
    assert (written.input, written.result, written.degree) == ("s16.12", "s16.15", 2)
    assert worst_error(tmp_path, torch.tanh) < 1
    run = bittrue.cosimulate(tmp_path, every_input(tmp_path)[1], mode="fast", simulator="icarus")
    assert (run.mismatches, run.frames * FRAME, run.cycles_per_frame) == (0, 65536, FRAME)


@pytest.mark.parametrize(("lanes", "multipliers"), [(1, None), (2, 5), (3, None), (8, 2)])
def test_verilog_equals_the_golden_model(tmp_path, lanes, multipliers):
    options = {"degree": 12, "lanes": lanes, "multipliers": multipliers}
    written = bittrue.chebyshev(np.sin, input="s8.4", result="s12.10", **options, directory=tmp_path).written
    program, x = every_input(tmp_path)
    assert program.steps[0].op.series.iteration.lanes == lanes and program.steps[0].op.series.coefficients[:, 11].any()
    run = bittrue.cosimulate(tmp_path, np.tile(x, (2, 1)), frames=2, simulator="icarus")
    assert (run.mismatches, run.cycles_per_frame) == (0, FRAME * written.interval)
    assert run.latency_cycles == (FRAME - 1) * written.interval + written.latency_cycles + 4
    assert (tmp_path / "rtl/chebyshev_top.v").read_text().count(" * ") == written.multipliers <= (multipliers or 99)


def test_the_iteration_alone_is_written_as_its_last_polynomial(tmp_path):
    bittrue.chebyshev(degree=7, lanes=3, bits=10, directory=tmp_path)
    program, x = every_input(tmp_path)
    assert bittrue.Golden(program).trace(x)["y"].ravel()[128 + 77 // 2] == -215
    assert bittrue.cosimulate(tmp_path, x, frames=1, simulator="icarus").mismatches == 0


def test_a_function_of_one_number_with_a_domain(tmp_path):
    assert bittrue.chebyshev(math.log, input="s10.4", result="s12.8", directory=tmp_path).function == "log"
    assert worst_error(tmp_path, lambda x: torch.where(x > 0, x.log(), math.nan)) < 1


@pytest.mark.parametrize(
    ("function", "options", "problem"),
    [
        ("tanhh", {}, "Did you mean 'tanh'"),
        (None, {"degree": 65}, "--degree is 65"),
        (None, {"lanes": [1, 2.5]}, "--lanes is 2.5"),
        (None, {"multipliers": 0}, "--multipliers is 0"),
        (None, {"input": "s8.4"}, "Name one"),
        (None, {"degree": range(1, 65), "lanes": range(1, 17)}, "more than 256"),
        (None, {"directory": "unit"}, "one value for --bits and --degree"),
        (None, {"directory": "unit", "degree": 2, "bits": 29}, "up to 20"),
        ("tanh", {"input": "e4m3"}, "--input is e4m3"),
        ("tanh", {"result": "s16"}, "with its fraction"),
        ("tanh", {"input": "s8.4", "result": "s8.7", "bits": 8}, "Leave out --bits"),
        (lambda x: x * np.nan, {}, "not a number for any input"),
        (lambda x: x * 1j, {}, "one real number"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, function, options, problem):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(bittrue.InputError, match=problem):
        bittrue.chebyshev(function, **options)
    assert not list(tmp_path.iterdir())


def test_the_manual_shows_what_the_command_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = Path(__file__).parents[2] / "docs/chebyshev.md"
    sessions, examples = blocks(page, "console"), doctest.testfile(str(page), module_relative=False)
    assert sessions and examples.attempted and not examples.failed
    for session in sessions:
        line, shown = session.split("\n", 1)
        assert CliRunner().invoke(app, shlex.split(line)[2:]).output.startswith(shown)
    printed = CliRunner().invoke(app, ["chebyshev", "--degree", "4, 9", "--lanes", "2", "--json"]).output
    assert [unit["latency_cycles"] for unit in json.loads(printed)["units"]] == [12, 20]


def functions_at_16_bits(gain=1, **options):
    net = Net()
    x = net.Tanh(net.Conv(net.input(2, 4, 4), net.random(4, 2, 3, 3) * gain))
    x = net.Gelu(net.Conv(net.LRN(x, size=3, alpha=2.0), net.random(3, 4, 1, 1)))
    y = net.Sigmoid(net.Gemm(net.Flatten(x), net.random(5, 12, scale=2), transB=1))
    samples = np.random.default_rng(0).standard_normal((32, 2, 4, 4)).astype(np.float32)
    return bittrue.quantize(model := net.model(y), samples, **options or {"bits": 16}, threads=1), model, samples


def series_in(program):
    return [step.op.series for step in program.steps if isinstance(step.op, Lookup)]


def test_a_network_uses_series_in_all_three_executors(tmp_path):
    program, model, samples = functions_at_16_bits()
    assert len(series_in(program)) == 4 and all(series_in(program))
    [outputs], [real] = run_both(program, samples).values(), run_onnx(model, {"x": samples}).values()
    assert abs(outputs - real).max() < 0.002
    tables = functions_at_16_bits(bits=16, functions="table")[0]
    for multipliers in plan(program).minimum, 200:
        design, _ = verify(program, tmp_path / str(multipliers), multipliers)
        assert design.memory_bits < plan(tables).memory_bits / 20
    assert plan(program).minimum == plan(tables).minimum + 4


def test_8_bit_networks_keep_exact_tables_unless_asked():
    assert not any(series_in(functions_at_16_bits(bits=8)[0]))
    assert all(series_in(functions_at_16_bits(bits=8, functions="series")[0]))


def test_retrained_weights_fit_under_the_first_plan(tmp_path):
    program = functions_at_16_bits()[0]
    bittrue.write_verilog(program, tmp_path, load_weights=True)
    [missed] = bittrue.update_weights(functions_at_16_bits(gain=0.4)[0], tmp_path).missed
    assert "Layer 'tanh" in missed and "--plan" in missed
    retrained = functions_at_16_bits(gain=0.4, plan=bittrue.Plan.parse(program.plan))[0]
    assert not bittrue.update_weights(retrained, tmp_path).missed


def unit(coefficients=((90, 30, -7), (-60, 25, 5)), **changes):
    x = source((1, 1, 40), "s6")
    series = replace(Series(Iteration(2, 1, 6), np.array(coefficients), -30, 5, 6, -70, 90), **changes)
    lookup = Lookup(series(np.arange(-32, 32)), -32, series)
    return program_of([x], step("f", lookup, x.tensor, format=Fixed(8)))


@pytest.mark.parametrize("load_weights", [False, True])
def test_new_coefficients_run_on_the_same_verilog(tmp_path, load_weights):
    verify(unit(), tmp_path, 2, load_weights=load_weights)
    verilog = (tmp_path / "rtl/network_top.v").read_bytes()
    assert not bittrue.update_weights(unit([[-128, -32, -8], [127, 31, 7]]), tmp_path).missed
    assert (tmp_path / "rtl/network_top.v").read_bytes() == verilog
    assert bittrue.cosimulate(tmp_path, simulator="icarus").failure is None
    for other, problem in (
        (unit([[90, 30, -9], [-60, 25, 5]]), "coefficients need s5"),
        (unit(first=-29), "another series"),
    ):
        [missed] = bittrue.update_weights(other, tmp_path).missed
        assert "Layer 'f'" in missed and problem in missed
