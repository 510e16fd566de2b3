"""The folder that `verilog` writes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner

from bittrue.graphs.errors import InputError
from bittrue.graphs.folder import MANIFEST, write_folder
from bittrue.graphs.formats import Fixed
from bittrue.hardware import update_weights, write_verilog
from bittrue.hdl.memories import Image
from bittrue.hdl.tools import provide_tool
from tests.hdl.circuits import conv, residual, small_cnn, verify
from tests.programs import ALL_KINDS, KINDS, program_of, random_program, source


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_hex_image_has_the_first_field_lowest():
    assert Image(np.array([[-1, 0, 1], [2, -16, 0]]), (3, 5, 1)).to_hex() == b"107\n082\n"


def test_output_depends_on_the_program_alone(tmp_path):
    write_verilog(residual(), tmp_path / "a")
    script = "import sys, bittrue, tests.hdl.circuits as c; bittrue.write_verilog(c.residual(), sys.argv[1])"
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script, tmp_path / "b"], cwd=root, env=os.environ | {"PYTHONHASHSEED": "7"})
    files = contents(tmp_path / "a")
    assert files == contents(tmp_path / "b")
    assert not any(os.fsencode(place) in content for content in files.values() for place in (tmp_path, root))


@pytest.mark.parametrize(
    "names",
    [
        ("module", "Module", ""),
        ("a/../b", '"\n$finish; */ `x` | <b>', "卷积"),
        ("x" * 5000, "\ud800", "l0_conv__valid"),
    ],
)
def test_any_name_stays_harmless_text(tmp_path, names):
    design, _ = verify(small_cnn(names), tmp_path, frames=2)
    assert tuple(layer.name for layer in design.layers) == names
    assert all(name.isascii() and name.count("/") <= 1 for name in contents(tmp_path))
    assert "$finish" not in (tmp_path / "rtl/network_top.v").read_text()
    rows = (tmp_path / "README.md").read_text().split("## Layers")[1].strip().splitlines()
    assert [row.replace(r"\|", "").count("|") for row in rows] == [6] * 5


@pytest.mark.parametrize("seed", range(12))
def test_verilators_lint_is_clean(tmp_path, seed):
    kinds = KINDS if seed < 8 else ALL_KINDS[len(KINDS) :]
    options = {"load_weights": True, "stream_bits": 64, "on_chip_bits": 0} if seed % 2 else {}
    design = write_verilog(
        random_program(seed, kinds, max_steps=10 if seed < 8 else 5, max_channels=8, exotic=seed > 2),
        tmp_path,
        name="wire",
        **options,
    )
    files = sorted(path.name for pattern in ("*.vlt", "*.v") for path in (tmp_path / "rtl").glob(pattern))
    command = ["verilator_bin", "--lint-only", "-Wall", "--top-module", design.top, *files]
    environment = provide_tool("verilator").environment()
    lint = subprocess.run(command, cwd=tmp_path / "rtl", env=environment, capture_output=True, text=True)
    assert (lint.returncode, lint.stderr) == (0, "")


@pytest.mark.parametrize(
    ("options", "constraints"),
    [
        ("--target lint", []),
        ("--setup --target synth --tool vivado", ["network.xdc"]),
        ("--setup --target synth --tool trellis", ["network.lpf"]),
        ("--setup --target synth --tool quartus", ["network.sdc"]),
    ],
)
def test_fusesoc_makes_projects_from_the_core(tmp_path, options, constraints):
    write_verilog(small_cnn(), tmp_path / "design")
    command = [sys.executable, "-m", "fusesoc.main", "--cores-root", "design", "run", "--work-root", "work"]
    environment = provide_tool("verilator").environment() | {f"XDG_{x}_HOME": str(tmp_path) for x in ("CACHE", "DATA")}
    run = subprocess.run(
        [*command, *options.split(), "::network:0"], cwd=tmp_path, env=environment, capture_output=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    project = b"".join(
        path.read_bytes() for path in tmp_path.glob("work/*") if path.suffix != ".yml" and path.is_file()
    )
    assert re.findall(r"network\.(?:xdc|lpf|sdc)", project.decode())[:1] == constraints and b"network_top.v" in project
    assert {path.name for path in tmp_path.glob("work/*.hex")} == {
        path.name for path in tmp_path.glob("design/rtl/*.hex")
    }


def test_the_known_answer_through_a_third_partys_axi_models(tmp_path, monkeypatch):
    x = source((3, 4, 2), "s12")
    write_verilog(program_of([x], conv("c", x.tensor, 3, format=Fixed(11))), tmp_path)
    monkeypatch.setenv("PATH", provide_tool("icarus").environment()["PATH"])
    runner = get_runner("icarus")
    places = {"hdl_toplevel": "network_top", "build_dir": tmp_path / "build"}
    runner.build(sources=sorted(tmp_path.glob("rtl/*.v")), **places)
    assert get_results(runner.test("tests.hdl.axi_bench", test_dir=tmp_path / "rtl", **places)) == (1, 0)


@pytest.mark.parametrize("kind", ALL_KINDS[len(KINDS) :])
def test_stages_without_learnt_weights_are_estimated_updated_and_not_unrolled(tmp_path, kind):
    program = random_program(1, [kind], max_steps=1, max_size=5, max_channels=3, max_bits=8)
    design = write_verilog(program, tmp_path, device="xc7z020")
    assert design.resources.lut > 0 and not design.missed
    assert design.resources.dsp > 0 if kind == "series" else design.resources.dsp <= design.multipliers
    before = contents(tmp_path)
    assert not update_weights(program, tmp_path).missed
    assert all(contents(tmp_path)[name] == before[name] for name in before if name != MANIFEST)
    with pytest.raises(InputError, match="'step0' is not an exact dense layer"):
        write_verilog(program, tmp_path, unroll=True)


def test_regenerating_replaces_and_removes_only_its_own_files(tmp_path):
    write_folder(tmp_path, {"rtl/kept": b"1", "rtl/stale": b"1", "rtl/edited": b"1"})
    (tmp_path / "rtl/edited").write_text("mine")
    (tmp_path / "rtl/extra").write_text("mine")
    write_folder(tmp_path, {"rtl/kept": b"2"})
    assert contents(tmp_path / "rtl") == {"kept": b"2", "edited": b"mine", "extra": b"mine"}


@pytest.mark.parametrize("name", ["README.md", "rtl/network_top.v", "program.bt"])
@pytest.mark.parametrize("regenerating", [False, True])
def test_a_users_file_stops_the_run_before_anything_changes(tmp_path, name, regenerating):
    if regenerating:
        write_verilog(small_cnn(), tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="did not write it"):
        write_verilog(residual(), tmp_path)
    assert contents(tmp_path) == before


def test_a_failed_write_changes_nothing(tmp_path):
    write_folder(tmp_path, {"a": b"1"})
    (tmp_path / "blocked").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="Cannot write"):
        write_folder(tmp_path, {"a": b"2", "blocked/b": b"2"})
    assert contents(tmp_path) == before


def test_a_manifest_cannot_reach_outside_its_folder(tmp_path):
    write_folder(tmp_path, {"outside": b"1"})
    digests = json.loads((tmp_path / MANIFEST).read_text())["outside"]
    (tmp_path / "design").mkdir()
    (tmp_path / "design" / MANIFEST).write_text(json.dumps({"../outside": digests, str(tmp_path / "outside"): digests}))
    write_folder(tmp_path / "design", {"a": b"1"})
    assert (tmp_path / "outside").exists()
