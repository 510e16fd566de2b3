import csv
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import numpy as np
import pytest

import bittrue
from bittrue.graphs import evaluate
from bittrue.sim import trials
from bittrue.sim.calibration import Calibration
from bittrue.sim.equalization import equalize
from tests.networks import Net, random_network, snr

DEMO = resources.files("bittrue.demo")
FASHION = (DEMO / "fashion.onnx", DEMO / "test.npz", DEMO / "train.npz")
QUICK = {"scale": "1/255", "calib_samples": 64}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BITTRUE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_sweep_is_simulate_at_each_width(tmp_path):
    files = {"csv": tmp_path / "s.csv", "plot": tmp_path / "s.svg"}
    for _ in range(2):  # its own files may be replaced
        result = bittrue.sweep(*FASHION, bits="3..4,9", scheme="dynamic,pow2", limit=300, **files, **QUICK)
    assert [(p.scheme, p.bits) for p in result.points] == [
        ("dynamic", 3),
        ("dynamic", 4),
        ("dynamic", 9),
        ("pow2", 3),
        ("pow2", 4),
    ]
    for point in result.points[::3]:
        alone = bittrue.simulate(*FASHION, bits=point.bits, scheme=point.scheme, limit=300, **QUICK)
        assert (point.quantized, point.drop_interval, result.float) == (
            alone.quantized,
            alone.drop_interval,
            alone.float,
        )
    with files["csv"].open() as file:
        assert [float(row["drop"]) for row in csv.DictReader(file)] == [point.drop for point in result.points]
    assert "<svg" in files["plot"].read_text()
    files["csv"].write_text("x,label\n1,0\n")
    with pytest.raises(bittrue.InputError, match="did not write"):
        bittrue.sweep(*FASHION, **files)


def test_an_interrupted_sweep_resumes_and_other_data_is_not_confused_with_it(monkeypatch):
    attempt, tried = trials._attempt, []

    def interrupted(task, bench, plan):
        tried.append(plan.bits)
        if len(tried) == 3:
            raise KeyboardInterrupt
        return attempt(task, bench, plan)

    monkeypatch.setattr(trials, "_attempt", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bittrue.sweep(*FASHION, bits="8..11", limit=100, **QUICK)
    assert len(bittrue.sweep(*FASHION, bits="8..11", limit=100, **QUICK).points) == 4
    assert tried == [8, 9, 10, 10, 11]
    for change in ({"limit": 101}, {"seed": 1}, {"rounding": "floor"}, {"labels": np.zeros(2000, int)}):
        bittrue.sweep(*FASHION, bits="8", **{"limit": 100} | QUICK | change)
    assert tried[5:] == [8] * 4


def test_a_cluster_that_loses_a_worker_gives_the_same_results(cache, tmp_path, monkeypatch):
    from distributed import Client, LocalCluster

    options = {"bits": "2..7", "scheme": "dynamic,scaled", "limit": 300, **QUICK}
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None, local_directory=tmp_path) as cluster,
        Client(cluster) as client,
    ):
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            cluster.scheduler_address,
            "--no-nanny",
            "--no-dashboard",
        ]
        command += ["--nthreads", "1", "--host", "127.0.0.1", "--local-directory", tmp_path]
        workers = [subprocess.Popen([*command, "--name", str(n)], stderr=subprocess.DEVNULL) for n in range(2)]
        try:
            client.wait_for_workers(2, timeout=120)
            with ThreadPoolExecutor() as pool:
                running = pool.submit(bittrue.sweep, *FASHION, scheduler=cluster.scheduler_address, **options)
                while not (busy := [w for w in list(cluster.scheduler.workers.values()) if w.processing]) or not list(
                    cache.glob("trials/*.json")
                ):
                    assert not running.done(), running.result()
                    time.sleep(0.02)
                workers[int(busy[0].name)].kill()
                assert not running.done()
                clustered = running.result(timeout=300)
            assert len(cluster.scheduler.workers) == 1
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    monkeypatch.setenv("BITTRUE_CACHE", str(tmp_path / "another"))
    assert clustered == bittrue.sweep(*FASHION, **options)


def test_search_keeps_its_budget_its_pins_and_its_samples_apart(tmp_path):
    pinned = {"conv2": {"weights": "s7"}, "conv1": {"act_bits": 9}}
    result = bittrue.search(*FASHION, max_drop=3, output=tmp_path / "p.bt", layers=pinned, **QUICK)
    layers = {layer.name: layer for layer in result.layers}
    assert result.met
    assert result.drop <= 3
    assert result.chosen_drop + result.margin <= 3
    assert (result.samples, result.chosen_on, result.overlap) == (1000, 1000, 0)
    assert (layers["conv2"].weights, layers["conv1"].activations[:2]) == ("s7", "u9")
    assert result.mean_weight_bits < 5
    again = bittrue.simulate(*FASHION, plan=tmp_path / "p.toml")
    saved = bittrue.simulate(tmp_path / "p.bt", FASHION[1])
    assert (saved.quantized, saved.overlap) == (again.quantized, 1000)
    assert saved.quantized == pytest.approx(again.float - (result.drop + result.chosen_drop) / 2)


def test_minimising_operations_and_ristrettos_groups():
    by_weights, by_operations, groups = (
        bittrue.search(*FASHION, max_drop=4, **options, **QUICK)
        for options in ({}, {"minimize": "operations"}, {"strategy": "groups"})
    )
    assert by_operations.bit_operations < by_weights.bit_operations
    assert by_weights.weight_bits <= groups.weight_bits
    widths = {layer.weights for layer in groups.layers if layer.operation == "conv"}
    assert len(widths) == 1
    assert widths <= {"s2", "s4", "s8"}
    assert groups.chosen_drop + groups.margin <= 4


def test_a_budget_that_cannot_be_met_exits_1_with_the_best_attempt(tmp_path):
    model, data, calib = FASHION
    command = [
        "search",
        model,
        "--data",
        data,
        "--calib",
        calib,
        "--scale",
        "1/255",
        "--calib-samples",
        "32",
        "--act-bits",
        "1",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "bittrue", *command, "--max-drop", "0.5", "-o", tmp_path / "p.bt", "--json"],
        capture_output=True,
    )
    assert (done.returncode, json.loads(done.stdout)["met"]) == (1, False)
    assert bittrue.inspect(tmp_path / "p.bt").mean_weight_bits == 16


@pytest.mark.parametrize(
    ("layer", "setting", "part", "blame"),
    [
        ("conv2", {"activations": "u8.9"}, "activations", "range"),
        ("conv2", {"activations": "u8.-1"}, "activations", "resolution"),
        ("conv3", {"weights": "s8.11"}, "weights", "range"),
        ("conv3", {"weights": "s8.2"}, "weights", "resolution"),
        ("dense1", {"accumulator": "s12"}, "accumulator", "range"),
    ],
)
def test_the_guilty_layer_is_named_and_its_plan_line_mends_it(layer, setting, part, blame):
    spoilt = bittrue.simulate(*FASHION, layers={layer: setting}, limit=500, **QUICK)
    worst = spoilt.causes[0]
    assert (worst.layer, worst.part, worst.blame) == (layer, part, blame)
    mended = bittrue.simulate(*FASHION, plan=bittrue.Plan.parse(worst.remedy), limit=500, **QUICK)
    assert mended.drop <= 0.6
    assert mended.layers[-1].sqnr_db > spoilt.layers[-1].sqnr_db + 6


def test_the_report_is_self_contained_and_keeps_names_as_text(tmp_path):
    net = Net()
    y = net.Conv(x := net.input(1, 8, 8), net.random(1, 1, 3, 3), pads=[1] * 4, name="<script>alert(1)</script>")
    model, samples = net.model(net.Add(y, x)), net.samples(80)["x"]
    for source in (model, bittrue.quantize(model, samples)):
        bittrue.simulate(source, (samples, samples), report=tmp_path / "r.html")
        page = (tmp_path / "r.html").read_text()
        assert "&lt;script&gt;" in page
        assert not any(text in page for text in ("<script", "http:", "https:"))
        assert all(title in page for title in ("Examples", "Accumulator headroom", "Layers and formats"))
        assert ("Where the accuracy goes" in page) == ("Accuracy against width" in page) == (source is model)


@pytest.mark.parametrize("seed", range(20))
def test_equalisation_keeps_the_function(seed):
    network = random_network(seed, kinds=("conv", "conv", "pool", "residual", "activate"))
    graph = bittrue.load(network.model).graph()
    before, after = (evaluate.run(g, network.samples) for g in (graph, equalize(Calibration(graph, network.samples))))
    assert all(snr(after[name], before[name]) > 100 for name in before)


def test_equalisation_is_used_where_it_helps():
    net = Net()
    sizes = np.float32(2.0 ** np.linspace(-4, 4, 16))
    hidden = net.Relu(net.MatMul(net.input(16), net.random(16, 16) * sizes))
    model, x = net.model(net.MatMul(hidden, net.random(16, 8) / sizes[:, None])), net.samples(2000)
    chosen, plain, literal = (
        bittrue.simulate(model, x, bits=5, **o).quantized for o in ({}, {"equalize": False}, {"method": "ristretto"})
    )
    assert chosen > plain + 6 > literal + 6
