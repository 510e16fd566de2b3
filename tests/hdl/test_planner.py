import re

import numpy as np
import pytest
from amaranth.back import rtlil
from hypothesis import given, settings
from hypothesis import strategies as st

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Window
from bittrue.hardware import write_verilog
from bittrue.hdl.memories import VerilogPlatform
from bittrue.hdl.network import Network
from bittrue.hdl.planner import plan
from tests.hdl.circuits import conv, move, residual, small_cnn
from tests.programs import ALL_KINDS, program_of, programs, source


@settings(max_examples=40)
@given(programs(ALL_KINDS), st.integers(12, 100))
def test_the_circuit_has_the_multipliers_and_memory_that_were_predicted(program, budget):
    design, platform = plan(program, multipliers=budget), VerilogPlatform("test")
    netlist = rtlil.convert(Network(design), platform=platform, emit_src=False)
    assert len(re.findall(r"cell \$mul ", netlist)) == design.multipliers <= budget
    roms, rams = sum(image.bits for image in platform.images.values()), sum(d * w for d, w in platform.rams)
    assert roms + rams == design.memory_bits


@settings(max_examples=40)
@given(programs(ALL_KINDS), st.integers(12, 100))
def test_a_budget_buys_the_fewest_cycles(program, budget):
    period = plan(program, multipliers=budget).period
    try:
        faster = plan(program, cycles=period - 1)
    except InputError as error:
        assert f"at least {period:,}" in str(error)
    else:
        assert faster.multipliers > budget


def test_a_small_budget_is_refused_naming_the_minimum():
    with pytest.raises(InputError, match="at least 2 multipliers, not 1"):
        plan(small_cnn(), multipliers=1)


def test_a_frame_rate_is_met_with_the_fewest_multipliers(tmp_path):
    result = write_verilog(small_cnn(), tmp_path, fps=250_000, clock_mhz=100)
    assert result.fps >= 250_000
    assert plan(small_cnn(), multipliers=result.multipliers - 1).period > 400


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": 10}, "Add --clock"),
        ({"fps": 10, "clock_mhz": 1, "multipliers": 9}, "only one"),
        ({"fps": 0, "clock_mhz": 1}, "positive"),
        ({"fps": 1, "clock_mhz": float("nan")}, "positive"),
        ({"fps": 1e7, "clock_mhz": 100}, "leaves 10 cycles for a frame, and this network takes at least 96"),
        ({"multipliers": 10**9}, "at most 16384"),
        ({"name": "a b"}, "cannot name a design"),
    ],
)
def test_bad_options_write_nothing(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        write_verilog(small_cnn(), tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


def test_weights_that_no_chip_holds_are_refused(monkeypatch):
    monkeypatch.setattr("bittrue.hdl.planner.MAX_WEIGHT_BITS", 1000)
    with pytest.raises(InputError, match="take 1,008 bits"):
        plan(small_cnn())


def test_streaming_keeps_rows_rather_than_frames():
    x = source((128, 128, 8), "s8")
    shortcut = move("shortcut", lambda a: np.pad(a[::2, ::2], ((0, 0), (0, 0), (4, 4))), x.tensor)
    concat = move("concat", lambda *parts: np.concatenate(parts, axis=2), x.tensor, x.tensor)
    row_bits = 128 * 8 * 8
    assert plan(program_of([x], concat)).memory_bits < row_bits
    assert plan(program_of([x], shortcut)).memory_bits < 3 * row_bits
    assert plan(residual((128, 128, 8))).memory_bits < 16 * row_bits


def test_a_long_signal_is_not_buffered_whole():
    x = source((1, 16000, 2))
    assert plan(program_of([x], conv("c", x.tensor, 4, Window((1, 9))))).memory_bits < 3000
