"""Weights that are replaced, loaded through a port, or streamed from outside; and wider ports and multipliers."""

import re
from dataclasses import replace

import numpy as np
import pytest

import bittrue
from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import Window
from bittrue.graphs.rounding import Rounding
from tests.hdl.circuits import constant, conv, residual, small_cnn, verify
from tests.programs import program_of, source


def retrained(program, change=lambda weights: weights[..., ::-1], **more):
    """With other weights, and `more` changes, in the last layer."""
    *kept, last = program.steps
    return program_of(
        program.inputs, *kept, replace(last, op=replace(last.op, weights=change(last.op.weights)), **more)
    )


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_new_weights_run_on_the_same_verilog(tmp_path):
    bittrue.write_verilog(small_cnn(), tmp_path)
    before = files(tmp_path / "rtl")
    for change in (lambda weights: weights // 4), (lambda weights: weights[..., ::-1]):
        assert not bittrue.update_weights(retrained(small_cnn(), change), tmp_path).missed
        assert [p.name for p, x in files(tmp_path / "rtl").items() if x != before[p]] == [
            "network_l2_dense_weights.hex"
        ]
        assert bittrue.cosimulate(tmp_path, simulator="icarus").failure is None


def test_new_weights_leave_edited_memories_and_constraints_alone(tmp_path):
    bittrue.write_verilog(small_cnn(), tmp_path)
    edited = [tmp_path / "rtl/network_memories.v", min((tmp_path / "constraints").iterdir())]
    for path in edited:
        path.write_text("mine")
    assert not bittrue.update_weights(retrained(small_cnn(), lambda weights: weights // 4), tmp_path).missed
    assert [path.read_text() for path in edited] == ["mine", "mine"]
    with pytest.raises(bittrue.InputError, match=r"network_memories\.v|constraints"):
        bittrue.write_verilog(small_cnn(), tmp_path)


@pytest.mark.parametrize(
    ("program", "problem"),
    [
        (retrained(small_cnn(), lambda weights: weights * 0 - 128), "'dense'.*need s20.*has s19"),
        (retrained(small_cnn(), bias=constant(5)), "'dense'.*bias"),
        (small_cnn(shift=10), "'conv'.*shift"),
        (small_cnn(rounding=Rounding.FLOOR), "'conv'.*rounding"),
        (residual(), "other inputs, outputs or layers"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(tmp_path, program, problem):
    bittrue.write_verilog(small_cnn(), tmp_path)
    before = files(tmp_path)
    assert re.search(problem, bittrue.update_weights(program, tmp_path).missed[0])
    assert files(tmp_path) == before


def test_a_design_that_loads_its_weights_takes_any_others(tmp_path):
    verify(small_cnn(), tmp_path, 7, load_weights=True)
    assert not list(tmp_path.glob("rtl/*.hex")) and "readmem" not in (tmp_path / "rtl/network_memories.v").read_text()
    other = retrained(small_cnn(shift=[7, 12, 9]), lambda weights: weights * 0 - 128, bias=constant([5, -9999, 0, 7]))
    assert not bittrue.update_weights(other, tmp_path).missed
    assert bittrue.cosimulate(tmp_path, simulator="icarus").failure is None
    image = tmp_path / "rtl/network_load.bin"
    image.write_bytes(image.read_bytes()[::-1])
    assert bittrue.cosimulate(tmp_path, simulator="icarus").failure.kind == "mismatch"


@pytest.mark.parametrize(("multipliers", "memory_bits"), [(9, 128), (24, 64)])
def test_dense_layers_stream_their_weights_as_fast_as_predicted(tmp_path, multipliers, memory_bits):
    x = source((1, 1, 63))
    first = conv("first", x.tensor, 45, Window(), shift=11)
    program = program_of([x], first, conv("second", first.output, 31, Window()))
    design, run = verify(program, tmp_path, multipliers, frames=12, on_chip_bits=0, memory_bits=memory_bits)
    assert design.external_bytes == (tmp_path / "rtl/network_memory.bin").stat().st_size == 8192
    assert design.cycles_per_frame >= program.macs * 8 / memory_bits
    assert run.cycles_per_frame == pytest.approx(design.cycles_per_frame, rel=0.03)


@pytest.mark.parametrize("bits", [16, 64])
def test_wide_streams(tmp_path, bits):
    x = source((3, 3, 3), "s6")
    verify(program_of([x], conv("c", x.tensor, 3, format=Fixed(11))), tmp_path, stream_bits=bits)
    assert len((tmp_path / "test/m_axis.hex").read_text().split()) == -(-27 * 16 // bits)
    with pytest.raises(bittrue.InputError, match="takes 16 bits"):
        bittrue.write_verilog(bittrue.Program.load(tmp_path / "program.bt"), tmp_path, stream_bits=8)


@pytest.mark.parametrize(
    ("format", "device", "blocks"), [("u8", "xc7z020", 2), ("s8", "xck26", 2), ("u8", "lfe5u-45f", 4)]
)
def test_two_products_share_a_dsp_block_that_is_wide_enough(tmp_path, format, device, blocks):
    x = source((4, 4, 1), format)
    layer = conv("c", x.tensor, 4, Window((4, 3)))
    layer.op.weights[:2, :2] = np.array([-128, 127, -128])[:, None]
    design, _ = verify(program_of([x], layer), tmp_path, 4, device=device, pack_dsp=True)
    assert (design.multipliers, design.resources.dsp) == (4, blocks)
    assert bittrue.synthesize(tmp_path, device=device).dsp == blocks
