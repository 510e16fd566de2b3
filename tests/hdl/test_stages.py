"""Circuits against the golden model, in Icarus, with and without stalls."""

import tempfile

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import Lookup, Pool, Product, Sum, Window
from bittrue.graphs.ports import Port
from bittrue.graphs.program import Program
from bittrue.hdl.planner import plan
from tests.hdl.circuits import SAME, add, constant, conv, move, residual, small_cnn, step, verify
from tests.programs import ALL_KINDS, KINDS, program_of, programs, source


@pytest.mark.parametrize("kinds", [KINDS, ("conv", "grouped", "depthwise", "dense"), ("move", "sum", "max", "conv")])
@settings(max_examples=16, phases=[Phase.generate])
@given(data=st.data())
def test_random_programs(kinds, data):
    program = data.draw(programs(kinds, max_size=6, max_channels=10))
    with tempfile.TemporaryDirectory() as folder:
        verify(program, folder, data.draw(st.integers(12, 60)))


@settings(max_examples=12, phases=[Phase.generate])
@given(programs(ALL_KINDS[len(KINDS) :], max_steps=3, max_size=8, max_channels=4, exotic=True), st.integers(0, 12))
def test_random_filters_series_and_transforms_in_every_format(program, spare):
    with tempfile.TemporaryDirectory() as folder:
        verify(program, folder, plan(program).minimum + spare)


def test_latency_allows_for_a_branch_that_holds_up_another(tmp_path):
    x = source((8, 6, 2), "s8")
    slow = conv("slow", x.tensor, 4, Window())
    turned = move("turned", lambda a: a[::-1], x.tensor)
    design, run = verify(program_of([x], slow, turned, conv("late", turned.output, 4, Window())), tmp_path, 2)
    assert design.latency_cycles == pytest.approx(run.latency_cycles, rel=0.01)


@pytest.mark.parametrize(("groups", "outputs"), [(5, 10), (3, 3)])
def test_groups_are_taken_abreast(tmp_path, groups, outputs):
    x = source((4, 3, 15), "s8")
    program = program_of([x], conv("c", x.tensor, outputs, groups=groups))
    assert plan(program, multipliers=30).foldings[0].sweep.abreast == groups
    verify(program, tmp_path, 30, frames=3)


@pytest.mark.parametrize("multipliers", [2, 5, 7, 13, 40])
def test_a_chain_takes_exactly_the_predicted_cycles_whether_or_not_lanes_divide(tmp_path, multipliers):
    design, run = verify(small_cnn(), tmp_path, multipliers)
    assert (run.cycles_per_frame, run.latency_cycles) == (design.cycles_per_frame, design.latency_cycles)
    assert design.multipliers <= multipliers


def test_reads_that_cross_kernel_rows(tmp_path):
    x = source((5, 6, 2))
    program = program_of([x], conv("c", x.tensor, 1, Window((3, 4), pads=(1, 2, 1, 1))))
    assert plan(program, multipliers=5).foldings[0].sweep.crosses
    verify(program, tmp_path, 5)


@pytest.mark.parametrize(
    "window",
    [
        Window((1, 1), (3, 3), pads=(2, 2, 0, 0)),  # every window lies in the padding
        Window((1, 1), pads=(2, 3, 2, 3)),
        Window((1, 1), (4, 4)),  # most of the frame is never read
        Window((3, 3), dilation=(2, 3), pads=(2, 3, 2, 3)),
    ],
)
def test_odd_windows(tmp_path, window):
    x = source((1, 1, 2) if window.stride == (3, 3) else (4, 3, 2))
    verify(program_of([x], conv("c", x.tensor, 2, window, bias=700)), tmp_path)


def test_padding_never_wins_a_maximum(tmp_path):
    x = source((4, 4, 3))
    negative = step("negative", Sum(np.array([[-1]])), x.tensor, bias=-1, format=Fixed(10))
    verify(program_of([x], negative, step("max", Pool("max", SAME), negative.output, format=Fixed(10))), tmp_path)


def test_maps_of_one_channel(tmp_path):
    x = source((5, 6, 1), "s8")
    c = conv("c", x.tensor, 1)
    verify(program_of([x], c, step("max", Pool("max", SAME), c.output)), tmp_path, 3, frames=3)


def test_a_long_skip_path_neither_deadlocks_nor_slows(tmp_path):
    design, _ = verify(residual(depth=4), tmp_path, 36)
    assert design.multipliers == 36


def test_a_skip_path_around_a_layer_that_needs_the_whole_frame(tmp_path):
    x = source((4, 3, 5), "s8")
    mean = step("mean", Pool("sum", Window((4, 3))), x.tensor, shift=3)
    gate = step("gate", Lookup(np.arange(256) // 2, -128), mean.output)
    spread = move("spread", lambda a: np.broadcast_to(a, x.tensor.shape), gate.output)
    verify(program_of([x], mean, gate, spread, step("scale", Product(), x.tensor, spread.output, shift=7)), tmp_path)


def test_several_inputs_and_outputs(tmp_path):
    x, y, unread = source((4, 4, 2), "s8"), source((4, 4, 3), "u3", "y"), source((1, 1, 2), "s12", "unread")
    a = conv("a", x.tensor, 3)
    b = add("b", a.output, y.tensor, y.tensor)
    c = move("c", lambda *parts: np.concatenate(parts, axis=2), b.output, x.tensor)
    outputs = [Port(f"out{k}", t.name, t.shape) for k, t in enumerate([c.output, a.output, a.output, y.tensor])]
    verify(Program((x, y, unread), (a, b, c), tuple(outputs)), tmp_path)


def test_frames_of_one_value_are_timed_rightly(tmp_path):
    x = source((1, 1, 1), "s8")
    pool = step("pool", Pool("max", Window((2, 2), pads=(0, 1, 1, 0))), x.tensor)
    assert verify(program_of([x], pool), tmp_path, frames=40)[1].cycles_per_frame == 5


def test_a_program_without_steps(tmp_path):
    x = source((1, 1, 1), "s32")
    verify(Program((x,), (), (Port("y", "x", (1,)),)), tmp_path)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda a: a.reshape(1, 1, -1),
        lambda a: a.transpose(2, 1, 0),
        lambda a: a[::-1, :, ::-1],
        lambda a: np.pad(a[::2, ::2], ((1, 0), (0, 0), (2, 2))),
        lambda a: np.concatenate([a, a]),
        lambda a: a * 0,
    ],
)
def test_moves(tmp_path, arrange):
    x = source((5, 4, 3), "s8")
    verify(program_of([x], move("move", arrange, x.tensor)), tmp_path)


def test_signed_powers_of_two_take_no_multiplier(tmp_path):
    x = source((3, 3, 4), "s8")
    gains = Sum(np.array([[1, -2, 0, 8], [4, 4, 4, 4]]))
    scaled = step("s", gains, x.tensor, x.tensor, shift=[3, 0, 5, 6], multiplier=constant([2, -1, 16, 0]))
    design, _ = verify(program_of([x], scaled), tmp_path, 0)
    assert design.multipliers == 0
    assert " * " not in (tmp_path / "rtl/network_top.v").read_text()


def test_a_bias_that_differs_at_the_border_is_stored_once_for_each_kind_of_pixel(tmp_path):
    x = source((12, 11, 1))
    bias = np.random.default_rng(0).integers(-9999, 9999, (3, 3, 2))
    bias = bias.repeat([1, 10, 1], axis=0).repeat([1, 9, 1], axis=1)
    verify(program_of([x], conv("c", x.tensor, 2, bias=bias)), tmp_path, frames=3)
    assert len((tmp_path / "rtl/network_l0_c_requantizer_table.hex").read_text().split()) == 3 * 3 * 2
