import shutil
from importlib import resources
from pathlib import Path

import pyosys
import pytest

import bittrue
from bittrue.hdl.devices import FAMILIES
from bittrue.hdl.synthesis import run_yosys
from tests.hdl.circuits import conv, small_cnn
from tests.programs import program_of, source


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my design; x")
    bittrue.write_verilog(small_cnn(), folder, multipliers=4)
    return folder


@pytest.fixture(scope="module")
def demo():
    folder = resources.files("bittrue.demo")
    return bittrue.quantize(folder / "fashion.onnx", folder / "train.npz", scale="1/255", calib_samples=32)


def test_the_demo_fits_an_up5k_as_predicted(demo, tmp_path):
    predicted = bittrue.write_verilog(demo, tmp_path, multipliers=8, device="up5k")
    placed = bittrue.synthesize(tmp_path, device="up5k", place=True, clock_mhz=400)
    assert not predicted.missed and placed.missed == (f"It reaches {placed.fmax_mhz} MHz, short of 400 MHz.",)
    assert predicted.resources.dsp == placed.dsp
    assert predicted.resources.bram == pytest.approx(placed.bram, rel=0.1)
    assert predicted.resources.lut == pytest.approx(placed.lut, rel=0.25)


def test_a_design_that_is_too_large_says_what_would_fit(demo, tmp_path):
    *lacks, remedy = bittrue.write_verilog(demo, tmp_path, multipliers=64, device="LFE5U-25F-6BG381C").missed
    assert "dsp, and lfe5u-25f has 28" in lacks[0]
    budget = int(remedy.removeprefix("It should fit with --multipliers ").rstrip("."))
    assert budget > 20 and not bittrue.write_verilog(demo, tmp_path, multipliers=budget, device="lfe5u-25f").missed


def test_the_demos_netlist_passes_the_same_test(demo, tmp_path):
    bittrue.write_verilog(demo, tmp_path, multipliers=8)
    rtl = tmp_path / "rtl"
    # Synthesis flattens the design, so the watched streams are kept by name.
    script = "read_verilog -defer network_top.v network_memories.v; hierarchy -top network_top; "
    script += "setattr -set keep 1 network_top/w:l*__payload network_top/w:l*__valid network_top/w:l*__ready; "
    run_yosys(f"{script}{FAMILIES['ice40'].command} -top network_top; write_verilog -noattr netlist", rtl)
    for file in [*rtl.glob("*.v"), *rtl.glob("*.hex")]:
        file.unlink()
    shutil.move(rtl / "netlist", rtl / "network_top.v")
    cells = (Path(pyosys.__file__).parent / "share/ice40/cells_sim.v").read_text()
    (rtl / "cells.v").write_text(f"`define NO_ICE40_DEFAULT_ASSIGNMENTS\n{cells}")
    run = bittrue.cosimulate(tmp_path, frames=2, simulator="verilator")
    assert run.failure is None and run.values > 40_000


def test_an_asic_lists_its_memories_apart(tmp_path):
    design = bittrue.write_verilog(small_cnn(), tmp_path, multipliers=4, load_weights=True)
    result = bittrue.synthesize(tmp_path, "asic")
    assert sum(m.depth * m.width * m.count for m in result.memories) == design.memory_bits
    assert {m.kind for m in result.memories} == {"ram", "store"} and result.gates > result.ff > 100


def test_area_and_delay_from_a_liberty_file(corpus, small, tmp_path):
    liberty = corpus / "liberty/sg13g2_stdcell_typ_1p20V_25C.lib"
    x = source((2, 2, 1))
    bittrue.write_verilog(program_of([x], conv("c", x.tensor, 1)), tmp_path, multipliers=1)
    large, tiny = (bittrue.synthesize(folder, liberty=liberty) for folder in (small, tmp_path))
    assert all(cell.startswith("sg13g2_") for cell in large.cells)
    assert large.area_um2 > 2 * tiny.area_um2 > 0 and 0.5 < large.delay_ns < 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give --target"),
        ({"device": "z80"}, "not a part"),
        ({"target": "ecp5", "device": "up5k"}, "belongs to ice40"),
        ({"target": "xc7", "place": True}, "cannot place xc7"),
        ({"target": "ecp5", "clock_mhz": 50}, "Add --place"),
        ({"target": "ecp5", "liberty": "x.lib"}, "--target asic"),
        ({"liberty": "missing.lib"}, "Cannot read"),
        ({"liberty": __file__}, "Yosys failed"),
    ],
)
def test_bad_options(small, options, message):
    with pytest.raises(bittrue.InputError, match=message):
        bittrue.synthesize(small, **options)
