import json
import os
import subprocess
import sys

import pytest

from bittrue.graphs.errors import InputError
from bittrue.hdl.tools import find_tool, provide_tool
from tests.hdl.circuits import small_cnn, verify


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """An empty cache, and an empty folder as all of PATH."""
    monkeypatch.setenv("BITTRUE_CACHE", str(tmp_path / "my cäche"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    (tmp_path / "bin").mkdir()
    return tmp_path


@pytest.mark.parametrize(("version", "suitable"), [("5.006", False), ("5.036", True), ("UNKNOWN", False)])
def test_only_a_suitable_verilator_on_path_is_used(bare, version, suitable):
    for program in "verilator_bin", "make":
        (bare / "bin" / program).write_text(f"#!/bin/sh\necho Verilator {version}\n")
        (bare / "bin" / program).chmod(0o755)
    tool = find_tool("verilator")
    assert (tool.version, tool.folder) == (version, str(bare / "bin")) if suitable else tool is None


def test_two_installs_at_once_after_an_interrupted_one(bare):
    debris = bare / "my cäche/tools/icarus/bin/iverilog"
    debris.parent.mkdir(parents=True)
    debris.write_text("#!/bin/sh\necho Icarus Verilog version 99.0\n")
    command = [sys.executable, "-m", "bittrue", "tools", "--simulator", "icarus", "--json"]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    outputs, notices = zip(*(run.communicate() for run in runs), strict=True)
    assert outputs[0] == outputs[1]
    assert json.loads(outputs[0])["tools"][0]["folder"] == os.fspath(debris.parent)
    assert "".join(notices).count("Fetching icarus from conda-forge") == 1
    verify(small_cnn(), bare / "design", frames=2)


def test_a_failed_install_says_what_to_do(bare, monkeypatch):
    async def offline(*arguments, **options):
        raise RuntimeError("no route")

    monkeypatch.setattr("rattler.solve", offline)
    with pytest.raises(InputError, match=r"Cannot install icarus.*no route.*on PATH"):
        provide_tool("icarus")
    assert find_tool("icarus") is None


def test_a_finished_install_that_does_not_start_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("BITTRUE_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    (receipt := tmp_path / "tools/icarus/installed").parent.mkdir(parents=True)
    receipt.touch()
    with pytest.raises(InputError, match="does not start"):
        provide_tool("icarus")
    assert receipt.exists()
