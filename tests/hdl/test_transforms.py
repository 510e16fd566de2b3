"""The stages of fixed filters, transforms and soft thresholds, against the golden model."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bittrue
from bittrue.graphs import transforms
from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import MAX_FIXED_WEIGHT, Conv, Shrink, Transform, Window
from bittrue.hdl.planner import plan
from bittrue.hdl.shift_add import signed_digits
from tests.hdl.circuits import add, conv, move, step, verify
from tests.programs import program_of, source

S16 = Fixed(16)
GRAM = np.array([[1, 1, 1, 1, 1], [-2, -1, 0, 1, 2], [2, -1, -2, -1, 2], [-1, 2, 0, -2, 1]])
NEIGHBOURS = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])[None, ..., None]


def basis(order):
    return np.array([np.outer(GRAM[p], GRAM[q]) for p in range(order) for q in range(order - p)])[..., None]


def fixed(x, filters, name="filter"):
    groups, size = x.shape[2] // filters.shape[3], filters.shape[1]
    window = Window((size, size), pads=(size // 2,) * 4)
    return step(name, Conv(np.tile(filters, (groups, 1, 1, 1)), window, groups, fixed=True), x, format=S16)


def transform(name, kind, x, axis, size, cropped=None, **more):
    """Forward, or if it is `cropped` to some length, inverse."""
    matrix = transforms.matrix(kind, size, bool(cropped))[:cropped, : x.shape[axis]]
    matrix = np.rint(matrix * 511).astype(np.int64) if kind == "dct" else matrix
    shift = max(int(np.abs(matrix).sum(axis=1).max() - 1).bit_length() - 2, 0)
    return step(name, Transform(kind, axis, bool(cropped), matrix), x, **{"shift": shift, "format": S16} | more)


def layer(kind, length, channels=2, branches=1, seed=0, gain=500):
    """A whole transform layer with its residual. `seed` draws what is learnt."""
    size, rng = length if kind == "dct" else 1 << (length - 1).bit_length(), np.random.default_rng(seed)
    x = source((length, length, channels), "s8")
    columns = transform("columns", kind, x.tensor, 0, size)
    rows = transform("rows", kind, columns.output, 1, size, multiplier=2 ** rng.integers(3, size=(size, size, 1)))
    mixes = [conv(f"mix{k}", rows.output, channels, Window(), format=Fixed(12)) for k in range(branches)]
    gains, thresholds = rng.integers(-gain, gain, (branches, size, size)), rng.integers(60, size=(branches, size, size))
    shrink = step("shrink", Shrink(gains, thresholds), *(mix.output for mix in mixes), shift=6, format=S16)
    back = transform("back", kind, shrink.output, 1, size, length)
    up = transform("up", kind, back.output, 0, size, length)
    total = step("sum", add("sum", x.tensor, up.output).op, x.tensor, up.output, format=S16)
    return program_of([x], columns, rows, *mixes, shrink, back, up, total)


@given(st.lists(st.integers(-MAX_FIXED_WEIGHT, MAX_FIXED_WEIGHT), min_size=1, max_size=5))
def test_signed_digits_are_as_few_as_in_the_non_adjacent_form(weights):
    planes = np.array(signed_digits(np.array(weights)))
    assert planes.sum(axis=0).tolist() == weights and not (abs(planes) & (abs(planes) - 1)).any()
    assert np.count_nonzero(planes, axis=0).tolist() == [(3 * abs(w) ^ abs(w)).bit_count() for w in weights]


@pytest.mark.parametrize(
    ("filters", "channels"), [(basis(4), 3), (np.concatenate([-3 * NEIGHBOURS, basis(2)[2:, 1:4, 1:4]], axis=3), 14)]
)
def test_a_fixed_filter_has_no_multiplier_and_no_rom(tmp_path, filters, channels):
    x = source((4, 3, channels), "s8")
    design, run = verify(program_of([x], fixed(x.tensor, filters)), tmp_path, 0, frames=3)
    assert (run.cycles_per_frame, run.latency_cycles) == (design.cycles_per_frame, design.latency_cycles)
    assert design.resources.dsp == 0 and not list(tmp_path.glob("rtl/*.hex"))
    assert " * " not in (tmp_path / "rtl/network_top.v").read_text()


@pytest.mark.parametrize("filters", [NEIGHBOURS, basis(1), basis(2), basis(3), basis(4)])
def test_a_fixed_filter_gives_a_value_in_every_cycle(filters):
    x = source((64, 64, 64))
    assert plan(program_of([x], fixed(x.tensor, filters))).period == 64**3 * len(filters)


def test_a_chebyshev_series_of_maps_keeps_the_multipliers_busy_and_only_rows_in_memory():
    x = source((64, 64, 64))
    first = fixed(x.tensor, NEIGHBOURS, "first")
    second = fixed(first.output, NEIGHBOURS, "second")
    terms = move("terms", lambda *maps: np.concatenate(maps, axis=2), x.tensor, first.output, second.output)
    program = program_of([x], first, second, terms, conv("mix", terms.output, 64, Window()))
    design = plan(program, multipliers=48)
    assert program.macs / (48 * design.period) > 0.99
    assert design.memory_bits < 8 * x.tensor.size / 3


@pytest.mark.parametrize(
    ("kind", "length", "branches", "multipliers"),
    [("hadamard", 8, 1, 5), ("hadamard", 7, 3, 8), ("dct", 7, 2, 16), ("dct", 14, 1, 24), ("wavelet", 7, 1, 2),
     ("wavelet", 14, 1, 2)],
)  # fmt: skip
def test_transform_layers(tmp_path, kind, length, branches, multipliers):
    design, _ = verify(layer(kind, length, branches=branches), tmp_path, multipliers, frames=3)
    taken = sum(cost.multipliers for cost in design.layers if cost.name in ("columns", "rows", "back", "up"))
    assert taken >= 4 if kind == "dct" else taken == 0


def test_butterflies_keep_one_frame_and_a_product_two():
    x = source((32, 32, 16), "s8")
    for kind, bits in ("hadamard", 10), ("wavelet", 16), ("dct", 16):
        design = plan(program_of([x], transform("t", kind, x.tensor, 0, 32)), cycles=8 * x.tensor.size)
        assert sum(d * w for d, w in design.stages[0].rams) == pytest.approx(bits * x.tensor.size, rel=0.05)


def test_a_transform_layer_takes_new_gains_thresholds_and_levels(tmp_path):
    bittrue.write_verilog(layer("hadamard", 4, branches=2), tmp_path, load_weights=True)
    other = layer("hadamard", 4, branches=2, seed=1)
    assert not bittrue.update_weights(other, tmp_path).missed
    assert bittrue.cosimulate(tmp_path, frames=2, simulator="icarus").failure is None
    assert "'shrink'" in bittrue.update_weights(layer("hadamard", 4, branches=2, gain=600), tmp_path).missed[0]


def test_another_fixed_filter_needs_another_design(tmp_path):
    x = source((3, 3, 2))
    bittrue.write_verilog(program_of([x], fixed(x.tensor, NEIGHBOURS)), tmp_path, load_weights=True)
    [problem] = bittrue.update_weights(program_of([x], fixed(x.tensor, 1 - NEIGHBOURS)), tmp_path).missed
    assert "another fixed filter" in problem
