"""Co-simulation must fail on a faulty circuit, and say where."""

import contextlib
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cocotb_tools.check_results import get_results

from bittrue.golden.model import Golden
from bittrue.graphs.errors import InputError
from bittrue.graphs.rounding import Rounding
from bittrue.hardware import cosimulate, write_verilog
from bittrue.hdl.cosim import DesignFolder
from bittrue.hdl.planner import Design
from bittrue.hdl.tools import provide_tool
from tests.hdl.circuits import conv, residual, small_cnn
from tests.programs import program_of, random_samples, source

DENSE_WEIGHTS = "rtl/network_l2_dense_weights.hex"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("design")
    write_verilog(small_cnn(), folder, multipliers=4)
    return folder


@pytest.fixture
def design(written, tmp_path):
    return Path(shutil.copytree(written, tmp_path / "my désign"))


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), count=1, flags=re.MULTILINE)
    assert count
    path.write_text(text)


def tamper(design, **outputs):
    """Put logic between the design's own signals, `real_*`, and those that the test sees."""
    harness = design / "test/harness.v"
    for name, expression in outputs.items():
        wire = f"wire real_{name};"
        driven = f"real_{name}" if name == "m_axis_tready" else name
        edit(harness, rf"\.{name}\({name}\)", f".{name}(real_{name})")
        edit(harness, r"^  network_top dut", f"  {wire} assign {driven} = {expression};\n  network_top dut")


def failure_of(design, **options):
    result = cosimulate(design, **{"simulator": "icarus", **options})
    assert result.mismatches > 0
    assert Path(result.failure.waveform).stat().st_size > 1000
    return result.failure


def test_a_damaged_weight_is_found_with_its_layer_sample_index_and_values(design):
    program, samples = small_cnn(), random_samples(small_cnn(), 3)
    expected = Golden(program).trace(samples)["dense"]
    weights = program.steps[2].op.weights
    weights[1, 0, 0, 0] ^= -128
    actual = Golden(program).trace(samples)["dense"]
    lines = (design / DENSE_WEIGHTS).read_text().split()
    lines[weights[0].size] = f"{weights[1, 0, 0, 0] & 255:02x}"
    (design / DENSE_WEIGHTS).write_text("\n".join(lines))

    failure = failure_of(design, samples=samples)
    sample, *index = np.argwhere(expected != actual)[0]
    assert (failure.kind, failure.layer, failure.sample, failure.index) == ("mismatch", "dense", sample, tuple(index))
    assert (failure.expected, failure.actual) == (expected[sample, *index], actual[sample, *index])


def test_a_wrong_rounding_mode_is_found_in_the_first_layer_that_has_it(design, tmp_path):
    write_verilog(small_cnn(rounding=Rounding.FLOOR), tmp_path / "floor", multipliers=4)
    shutil.copy(tmp_path / "floor/rtl/network_top.v", design / "rtl")
    failure = failure_of(design)
    assert (failure.kind, failure.layer, failure.sample) == ("mismatch", "conv", 0)
    assert failure.actual == failure.expected - 1


def test_unknown_values_fail(design):
    (design / DENSE_WEIGHTS).unlink()
    failure = failure_of(design)
    assert failure.layer == "dense" and "unknown" in failure.message


def test_a_hang_names_the_stream_that_stopped(design):
    top = design / "rtl/network_top.v"
    before, after = top.read_text().split("module network_l1_pool(")
    top.write_text(before + "module network_l1_pool(" + re.sub(r"room <= \w+;", "room <= 0;", after, count=1))
    failure = failure_of(design)
    assert (failure.kind, failure.stream, failure.sample, failure.index) == ("hang", "l1_pool", 0, (0, 0, 0))


def test_a_skip_path_with_half_its_fifo_hangs(tmp_path, monkeypatch):
    depths = Design.fifo_depths.func
    halved = property(lambda design: {stage: [n // 2 for n in ns] for stage, ns in depths(design).items()})
    monkeypatch.setattr(Design, "fifo_depths", halved)
    write_verilog(residual((8, 12, 3)), tmp_path, multipliers=6)
    assert failure_of(tmp_path).kind == "hang"


@pytest.mark.parametrize(
    ("outputs", "problem", "stalls"),
    [
        ({"m_axis_tlast": "0"}, "wrong tlast", False),
        ({"m_axis_tvalid": "real_m_axis_tvalid || &done"}, "left over", False),
        ({"m_axis_tready": "1"}, "withdrawn or changed", True),
    ],
)
def test_a_breach_of_the_protocol_fails(design, outputs, problem, stalls):
    tamper(design, **outputs)
    failure = failure_of(design)
    assert (failure.stream, failure.stalls) == ("m_axis", stalls)
    assert problem in failure.message


@pytest.mark.parametrize(
    ("pattern", "replacement", "problem"),
    [
        (r"\.tlast_error\(tlast_error\)(.*)", r".tlast_error()\1 assign tlast_error = 0;", "tlast_error did not rise"),
        (r"^    m_axis_tdata,", "    ~m_axis_tdata,", "cocotbext-axi received otherwise"),
    ],
)
def test_the_axi_models_misplace_tlast_and_receive_the_frames(design, pattern, replacement, problem):
    edit(design / "test/harness.v", pattern, replacement)
    assert problem in failure_of(design).message


def test_a_circuit_that_cannot_wait_for_a_slow_source_fails(design):
    impatient = "(s_axis_tvalid || idle == 40 && !done[0])"
    edit(design / "test/harness.v", r"(?<=\.s_axis_tvalid)\(s_axis_tvalid\)", impatient)
    assert failure_of(design).stalls


def test_pad_bits_carry_noise(tmp_path):
    x = source((2, 2, 1), "u6")
    write_verilog(program_of([x], conv("c", x.tensor, 1)), tmp_path)
    edit(
        tmp_path / "test/harness.v",
        r"\.s_axis_tdata\(s_axis_tdata\)",
        ".s_axis_tdata(s_axis_tdata ^ s_axis_tdata[7] << 5)",
    )
    assert failure_of(tmp_path).kind == "mismatch"


def test_samples_are_counted_across_batches(design, monkeypatch):
    monkeypatch.setattr("bittrue.hardware._BATCH_VALUES", 1)
    samples = random_samples(small_cnn(), 9)["x"]
    assert cosimulate(design, samples, frames=100, simulator="icarus").frames == 9
    samples[:6] = 0
    edit(design / "rtl/network_l0_conv_weights.hex", r"\A.*", "7f7f7f")
    assert failure_of(design, samples=samples, frames=9).sample == 6


def test_the_fast_mode_scores_the_circuits_own_outputs(design, tmp_path, monkeypatch):
    monkeypatch.setattr("bittrue.hardware._FAST_FRAMES", 4)
    samples = random_samples(small_cnn(), 10)["x"]
    labels = Golden(small_cnn()).run(samples)["dense"].reshape(10, 4).argmax(axis=1)
    labels[[1, 5, 9]] ^= 1
    options = {"samples": (samples, labels), "mode": "fast", "simulator": "icarus", "junit": tmp_path / "results.xml"}
    run = cosimulate(design, **options)
    assert (run.frames, run.values, run.mismatches, run.score) == (10, 40, 0, 70)
    assert get_results(tmp_path / "results.xml") == (3, 0)
    edit(design / DENSE_WEIGHTS, r"\A.*", "7f")
    assert (run := cosimulate(design, **options)).failure.stream == "m_axis" and run.score is None
    assert get_results(tmp_path / "results.xml") == (1, 1)


def test_verilator_agrees_with_icarus(design):
    good = cosimulate(design, simulator="verilator")
    assert good == replace(cosimulate(design, simulator="icarus"), simulator="verilator") and not good.mismatches
    assert DesignFolder(design).quicker_simulator(100) == "verilator"
    edit(design / DENSE_WEIGHTS, r"\A.*", "7f")
    in_verilator, in_icarus = (failure_of(design, simulator=name) for name in ("verilator", "icarus"))
    assert in_verilator.message == in_icarus.message
    assert "l2_dense__payload" in Path(in_verilator.waveform).read_text()


def test_the_written_test_runs_without_bittrue(design, tmp_path):
    (tmp_path / "bittrue.py").write_text("raise ImportError('not installed')")
    environment = provide_tool("icarus").environment() | {"PYTHONPATH": str(tmp_path), "PYTEST_CURRENT_TEST": ""}

    def run():
        return subprocess.run([sys.executable, design / "test/run.py"], env=environment, capture_output=True, text=True)

    assert "TESTS=2 PASS=2" in (passed := run()).stdout and passed.returncode == 0
    edit(design / DENSE_WEIGHTS, r"\A.*", "7f")
    assert "In layer 'dense'" in (failed := run()).stdout and failed.returncode == 1


def test_a_folder_that_cannot_be_simulated_is_bad_input(design):
    with pytest.raises(InputError, match="no simulator 'xsim'"):
        cosimulate(design, simulator="xsim")
    with pytest.raises(InputError, match="at least 1"):
        cosimulate(design, frames=0)
    edit(design / "rtl/network_top.v", "endmodule", "")
    with pytest.raises(InputError, match=r"(?s)could not build.*network_top\.v"):
        cosimulate(design, simulator="icarus")
    residual().save(design / "program.bt")
    with pytest.raises(InputError, match="not the Program"):
        cosimulate(design)
    with pytest.raises(InputError, match="There is no"):
        cosimulate(design / "rtl")


def test_an_earlier_bench_is_refused_before_it_runs(design):
    harness = design / "test/harness.v"
    harness.write_text(harness.read_text().replace("harness_axi_source", "feeder"))
    with pytest.raises(InputError, match=r"earlier release. Run `bittrue verilog '.*program.bt'"):
        cosimulate(design)


def test_an_interrupt_stops_the_simulator(design):
    psutil = pytest.importorskip("psutil")

    def is_vvp(child):
        with contextlib.suppress(psutil.Error):
            return child.name() == "vvp" and "sim.vvp" in " ".join(child.cmdline())

    script = "import sys, bittrue; bittrue.cosimulate(sys.argv[1], frames=1000, simulator='icarus')"
    with psutil.Popen([sys.executable, "-c", script, design], stderr=subprocess.DEVNULL) as process:
        while not any(is_vvp(child) for child in process.children(recursive=True)):
            assert process.poll() is None
            time.sleep(0.1)
        children = process.children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) != 0
    assert not psutil.wait_procs(children, 2)[1]
