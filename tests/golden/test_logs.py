"""Third-party logs, against figures that can be seen in them, and layouts that they lack, written out here."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bittrue


@pytest.fixture
def logs(corpus):
    return corpus / "jetson"


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "log").write_bytes(text.encode() if isinstance(text, str) else text)
        return bittrue.read_jetson(tmp_path / "log")

    return read_text


def test_every_log_reads_whole_however_it_was_saved(logs, read):
    paths = sorted(logs.glob("*/*"))
    assert len(paths) >= 23
    for path in paths:
        reading, text = bittrue.read_jetson(path), path.read_text()
        assert reading.runs and not reading.cut and not reading.notes, path
        assert read("\ufeff\n" + text.rstrip().replace("\n", "\r\n")) == reading, path
        assert read("\x1b[32m" + text.replace(" ", "\xa0").replace("\n", "\x1b[0m\n") + "\0\0") == reading, path
        if path.suffix != ".json":
            assert read(f"Run of Tuesday\n\n{text}\n\n") == reading, path


@pytest.mark.parametrize(
    ("name", "device", "batch", "latency", "throughput", "fps"),
    [
        ("trtexec/nano_resnet50.log", "NVIDIA Tegra X1", 32, 2032.39, 0.492028, 32 * 0.492028),
        ("trtexec/orin_nano_bert_fp16.log", "Orin", 1, 3.22812, 317.335, 317.335),
        ("trtexec/orin_nano_bert_int8.log", "Orin", 1, 2.95964, 343.111, 343.111),
        ("mlperf/v0.5_agx_xavier_resnet50_singlestream.txt", None, 1, 2.025366, 488.89, 488.89),
        ("mlperf/v3.0_agx_orin_resnet50_singlestream.txt", None, 1, 0.63041, 1573.48, 1573.48),
        ("mlperf/v0.5_agx_xavier_resnet50_offline.txt", None, None, None, 2158.93, 2158.93),
        ("mlperf/v3.0_agx_orin_resnet50_offline.txt", None, None, None, 6438.1, 6438.1),
    ],
)
def test_figures(logs, name, device, batch, latency, throughput, fps):
    [run] = bittrue.read_jetson(logs / name).runs
    assert (run.device, run.batch, run.latency_ms, run.throughput, run.fps) == (device, batch, latency, throughput, fps)
    assert run.power_w is None


def test_mlperf_percentiles_are_the_published_ones(logs):
    published = (logs / "published_latencies.csv").read_text()
    for path in logs.glob("mlperf/*singlestream.txt"):
        assert f",{bittrue.read_jetson(path).runs[0].p90_ms},p90," in published


def test_seven_runs_agree_across_their_log_and_its_exports(logs):
    console, times, profile = (
        bittrue.read_jetson(logs / f"trtexec/resnet50_int8_batch_sweep.{kind}").runs
        for kind in ("log", "times.json", "profile.json")
    )
    assert [run.batch for run in console] == [1, 4, 8, 16, 32, 64, 128]
    assert [run.fps for run in console] == [318.785, 595.253, 700.443, 717.65, 775.89, 848.189, 508.664]
    assert console[0].latency_ms == 3.1141
    for printed, exported, layers in zip(console, times, profile, strict=True):
        assert exported.latency_ms == pytest.approx(printed.latency_ms, rel=1e-5)
        assert exported.throughput * printed.batch == pytest.approx(printed.throughput, rel=1e-3)
        assert len(layers.layers_ms) == 58 and 0.95 < layers.latency_ms / printed.latency_ms < 1
    assert profile[0].layers_ms["conv1 + conv1_relu + pool1"] == 0.0652426


@pytest.mark.parametrize(
    ("name", "device", "rails", "first"),
    [
        ("nano", "Nano", ["POM_5V_IN"], 0.92),
        ("tx2", "TX2", ["VDD_IN"], 1.84),
        ("xavier_nx", "Xavier NX, Orin NX or Orin Nano", ["VDD_IN"], 5.542),
        ("agx_xavier_15w", "AGX Xavier", ["GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"], 13.196),
        ("agx_xavier_maxn", "AGX Xavier", ["GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"], 32.668),
        ("agx_xavier_timestamped", "AGX Xavier", ["GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"], 7.893),
        ("agx_orin", "AGX Orin", ["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"], 6.912),
    ],
)
def test_power_is_the_mean_that_tegrastats_itself_keeps(logs, read, name, device, rails, first):
    lines = [line for line in (logs / f"tegrastats/{name}.log").read_text().splitlines() if "RAM" in line]
    [run] = bittrue.read_jetson(logs / f"tegrastats/{name}.log").runs
    kept = sum(int(re.search(rf" {rail} \d+(?:mW)?/(\d+)", lines[-1])[1]) for rail in rails) / 1000
    assert (run.device, run.latency_ms, run.throughput) == (device, None, None)
    assert run.power_w == pytest.approx(kept, abs=0.006)
    assert read(lines[0]).runs[0].power_w == pytest.approx(first)


@pytest.mark.parametrize(
    ("rails", "power", "note"),
    [
        (
            "VDD_GPU_SOC 3000mW/9mW VDD_CPU_CV 1000mW/9mW VIN_SYS_5V0 500mW/9mW NC 0mW/0mW VDDQ_VDD2_1V8AO 250mW/9mW",
            4.5,
            "",
        ),
        ("VDD_IN 5000mW/4000mW/9000mW VDD_CPU_GPU_CV 600mW/1mW/2mW VDD_SOC 1400mW/1mW/2mW", 5, ""),
        ("VDD_NEW 5000mW/5000mW VDD_OTHER 1000mW/1000mW", None, "not added up"),
        ("", None, "sudo"),
    ],
)
def test_no_rail_counts_twice_and_unknown_ones_are_not_added(read, rails, power, note):
    reading = read(f"RAM 900/7620MB (lfb 9x4MB) SWAP 0/3810MB CPU [7%@1728] gpu@40C {rails}\n")
    assert reading.runs[0].power_w == power and note in "".join(reading.notes)


@pytest.mark.parametrize(
    ("name", "mark", "kept"),
    [
        ("trtexec/resnet50_int8_batch_sweep.log", "throughput: 717.6", 3),
        ("trtexec/resnet50_int8_batch_sweep.log", "Batch: 8", 2),
        ("trtexec/resnet50_int8_batch_sweep.profile.json", '"count" : 146', 3),
        ("trtexec/resnet50_int8_batch_sweep.times.json", '"startEnqMs" : 0.417408', 1),
        ("trtexec/orin_nano_bert_int8.log", "H2D Latency: min", 1),
    ],
)
def test_a_cut_log_gives_its_complete_runs(logs, read, name, mark, kept):
    text, whole = (logs / name).read_text(), bittrue.read_jetson(logs / name)
    reading = read(head := text[: text.index(mark) + len(mark)])
    assert reading.cut and "was cut" in reading.notes[-1] and reading.runs == whole.runs[:kept]
    resumed = read(f"{head}\n{text}")
    assert resumed.cut and resumed.runs == whole.runs[:kept] + whole.runs


def test_a_cut_sample_is_left_out(logs, read):
    text = (logs / "tegrastats/agx_xavier_maxn.log").read_text()
    reading = read(text[: text.rindex("SYS5V 46") + 8])
    assert reading.cut and reading.runs == read(text[: text.rindex("RAM ")]).runs


@settings(max_examples=150)
@given(data=st.data())
def test_a_log_cut_anywhere_gives_no_wrong_figure(corpus, tmp_path_factory, data):
    paths = [path for path in sorted(corpus.glob("jetson/[mt][lr]*/*")) if "times" not in path.name]
    path, cut = data.draw(st.sampled_from(paths)), tmp_path_factory.getbasetemp() / "cut.log"
    cut.write_bytes(path.read_bytes()[: -data.draw(st.integers(1, path.stat().st_size))])
    try:
        runs = bittrue.read_jetson(cut).runs
    except bittrue.InputError:
        return
    figures = [[(r.latency_ms, r.fps, r.batch) for r in each] for each in (runs, bittrue.read_jetson(path).runs)]
    assert figures[0] == figures[1][: len(runs)]


@pytest.mark.parametrize(
    "table",
    [
        [
            "Layer   Time (ms)   Avg. Time (ms)   Time %",
            "a + b 1   25.00   0.03   25.0",
            "c   75.00   0.07   75.0",
            "Total   100.00   0.10   100.0",
        ],
        [
            "Layer   Time (ms)   Avg. Time (ms)   Median Time (ms)   Time %",
            "a + b 1   25.00   0.0250   0.0249   25.0",
            "c   75.00   0.0750   0.0749   75.0",
            "Total   100.00   0.1000   0.0998   100.0",
        ],
        [
            "Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer",
            "25.00   0.0250   0.0249   25.0   a + b 1",
            "75.00   0.0750   0.0749   75.0   c",
            "100.00   0.1000   0.0998   100.0   Total",
        ],
    ],
    ids=["7", "8.5", "10"],
)
def test_printed_profiles(read, table):
    lines = "".join(
        f"[01/20/2024-20:25:39] [I] {line}\n"
        for line in ["=== Profile (1000 iterations ) ===", *(f"   {row}" for row in table)]
    )
    [run] = read(f"&&&& RUNNING TensorRT.trtexec # trtexec\n{lines}&&&& PASSED TensorRT.trtexec # trtexec\n").runs
    assert (run.layers_ms, run.latency_ms, run.throughput) == ({"a + b 1": 0.025, "c": 0.075}, 0.1, None)


def test_an_explicit_batch_counts_its_frames(logs, read):
    [run] = read((logs / "trtexec/orin_nano_bert_int8.log").read_text().replace("1x7", "8x7")).runs
    assert (run.batch, run.throughput, run.fps) == (8, 343.111, 8 * 343.111)


def test_an_invalid_mlperf_result_is_said_to_be(logs, read):
    text = (logs / "mlperf/v3.0_agx_orin_resnet50_offline.txt").read_text()
    assert "invalid" in read(text.replace(": VALID", ": INVALID")).notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a log"),
        (b"\x89PNG\r\n\x1a\n\0\0\xff", "not a log"),
        ("model,board,latency_ms\nresnet50,Xavier,2.0\n", "not a log"),
        (json.dumps({"runs": [1]}), "not a log"),
        (json.dumps([{"name": "Ada", "age": 3}]), "damaged"),
        (json.dumps([{"count": 5}, {"name": "a", "averageMs": -1}]), "damaged"),
        ('{"bittrue_run": 1, "program": "ab', "damaged or cut"),
        ('{"bittrue_run": 99}', "later bittrue"),
        ("MLPerf Results Summary\nScenario : Offline\nSamples per second: 21", "was cut"),
        (
            "&&&& RUNNING TensorRT.trtexec\n[E] Error: no such file\n&&&& FAILED TensorRT.trtexec\n",
            "failed: Error: no such",
        ),
        ("RAM 1/2MB VDD_IN 5/5\nRAM 1/2MB POM_5V_IN 5/5\n", "different boards"),
    ],
)
def test_what_is_not_a_run_is_refused(read, content, message):
    with pytest.raises(bittrue.InputError, match=message):
        read(content)
