import shutil
from importlib import resources
from pathlib import Path

import pyosys
import pytest

import bittrue
from bittrue.graphs.ops import Window
from bittrue.hdl.devices import FAMILIES
from bittrue.hdl.synthesis import run_nextpnr, run_yosys
from tests.hdl.circuits import add, conv, small_cnn
from tests.programs import program_of, random_samples, source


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


def replace_by_netlist(rtl, passes):
    # Synthesis flattens the design, so the watched streams are kept by name.
    script = "read_verilog -defer network_top.v network_memories.v; hierarchy -top network_top; "
    script += "setattr -set keep 1 network_top/w:l*__payload network_top/w:l*__valid network_top/w:l*__ready; "
    run_yosys(f"{script}{passes}; write_verilog -noattr netlist", rtl)
    for file in [*rtl.glob("*.v"), *rtl.glob("*.hex")]:
        file.unlink()
    shutil.move(rtl / "netlist", rtl / "network_top.v")
    cells = (Path(pyosys.__file__).parent / "share/ice40/cells_sim.v").read_text()
    (rtl / "cells.v").write_text(f"`define NO_ICE40_DEFAULT_ASSIGNMENTS\n{cells}")


def test_the_demos_netlist_passes_the_same_test(demo, tmp_path):
    bittrue.write_verilog(demo, tmp_path, multipliers=8)
    replace_by_netlist(tmp_path / "rtl", FAMILIES["ice40"].command)
    run = bittrue.cosimulate(tmp_path, frames=2, simulator="verilator")
    assert run.failure is None and run.values > 40_000


def test_loaded_weights_go_into_the_up5ks_large_ram(tmp_path):
    x = source((1, 1, 136))
    program = program_of([x], conv("dense", x.tensor, 128, Window(), shift=12))
    assert "--load-weights" in bittrue.write_verilog(program, tmp_path, multipliers=2, device="up5k").missed[-1]
    predicted = bittrue.write_verilog(program, tmp_path, multipliers=2, device="up5k", load_weights=True)
    placed = bittrue.synthesize(tmp_path, device="up5k", place=True)
    assert not predicted.missed and not placed.missed and placed.fmax_mhz
    assert (placed.large_ram, placed.bram) == (predicted.resources.large_ram, predicted.resources.bram)
    assert placed.large_ram == 1
    # Only the memories are mapped, so that the logic stays quick to simulate.
    replace_by_netlist(tmp_path / "rtl", "proc; flatten; opt; memory -nomap; synth_ice40 -spram -run map_ram:map_ffram")
    assert "SB_SPRAM256KA" in (tmp_path / "rtl/network_top.v").read_text()
    run = bittrue.cosimulate(tmp_path, random_samples(program, 1), mode="fast", simulator="icarus")
    assert run.failure is None and run.values == 128


def test_nextpnr_takes_the_clock_from_each_constraint_file(tmp_path):
    x = source((1, 1, 2))
    bittrue.write_verilog(program_of([x], add("sum", x.tensor, x.tensor)), tmp_path, clock_mhz=125)
    script = f"read_verilog -defer rtl/*.v; hierarchy -top network_top; {FAMILIES['ecp5'].command}; write_json top.json"
    run_yosys(script, tmp_path)
    for kind, option in ("lpf", "--lpf-allow-unconstrained --lpf"), ("sdc", "--sdc"), ("xdc", "--sdc"):
        options = f"--25k --json top.json --pack-only {option} constraints/network.{kind}"
        assert "constraining clock net 'clk' to 125.00 MHz" in run_nextpnr("ecp5", options, tmp_path)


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
