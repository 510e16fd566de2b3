"""The cocotb tests: every code of every layer and port must equal the golden model's.

run.py starts them in a folder that holds design.json and vectors.npz. They leave their findings in NAME.json,
and the outputs' codes in NAME.npz.
"""

import json
import logging
import random
import warnings
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import cocotb
import numpy as np
from cocotb.triggers import Timer
from cocotbext.axi import AxiStreamBus, AxiStreamFrame, AxiStreamSink, AxiStreamSource
from frames import to_bytes  # type: ignore[import-not-found]

warnings.filterwarnings("ignore", category=DeprecationWarning, module="cocotbext")

VERY_SLOW, ALWAYS = 4, 256
"""Rates are about the cycles, of 256, in which a source offers a beat or a sink takes one."""
LEFT_OVER = 3
BREACHES = {
    1: "is unknown (X or Z)",
    2: "was withdrawn or changed before it was taken",
    LEFT_OVER: "is left over after the last frame",
    4: "has the wrong tlast",
    6: "has the wrong tkeep",
}
NOT_TAKEN = 5
"""Ends the log of a stream that still offers a value."""


class Bench:
    def __init__(self, harness: Any) -> None:
        self.harness = harness
        self.design = json.loads(Path("design.json").read_bytes())
        self.fast = "fast" in cocotb.plusargs
        self.streams = [stream for stream in self.design["streams"] if stream["kind"] != "layer" or not self.fast]
        with np.load("vectors.npz") as vectors:
            self.expected = {stream["id"]: vectors[stream["vectors"]] for stream in self.streams}
        self.frames = len(self.expected[self.streams[0]["id"]])
        self.sources, self.sinks = ([s for s in self.streams if s["kind"] == kind] for kind in ("input", "output"))
        self.period = self.design["cycles_per_frame"]
        self.random = random.Random(cocotb.plusargs["stalls"])
        self.noise = np.random.default_rng(self.random.getrandbits(32))
        self.rates = dict.fromkeys((port["id"] for port in self.sources + self.sinks), ALWAYS)
        self.overlooked_tlast = False
        self.models: dict[str, Any] = {}
        for port in [] if self.fast else self.sources + self.sinks:
            pins, kind = harness[f"{port['id']}_model"], AxiStreamSource if port in self.sources else AxiStreamSink
            logging.getLogger(f"cocotb.{pins._name}").setLevel(logging.ERROR)  # or it prints every frame
            self.models[port["id"]] = kind(AxiStreamBus.from_entity(pins), pins.tick, harness.rst)

    async def wait(self, cycles: int) -> None:
        await Timer(10 * cycles, "ns")

    async def reset(self) -> None:
        h = self.harness
        await Timer(1, "ns")  # signals are written and read after the clock's falling edge, and before its rising one
        h.rst.value, h.frames.value, h.seed.value = 1, self.frames, self.random.getrandbits(32)
        h.fast.value = self.fast
        if self.fast:
            for source in self.sources:
                Path(f"{source['id']}.beats").write_bytes(self.padded(source).tobytes())
        await self.wait(1)
        h.rst.value = 0
        for model in self.models.values():
            model.clear()

    def padded(self, source: dict[str, Any]) -> Any:
        """Each frame's bytes in whole beats, with noise in every bit that is not a code's."""
        size, mask = source["size"], (1 << source["code_bits"]) - 1
        slots = self.noise.integers(1 << source["slot"], size=(self.frames, size + -size % source["lanes"]))
        slots[:, :size] = slots[:, :size] & ~mask | self.expected[source["id"]].reshape(-1, size) & mask
        return np.frombuffer(to_bytes(slots, source), np.uint8).reshape(self.frames, -1)

    def send(self, early_tlast: bool = False) -> None:
        """Queue every frame. With `early_tlast`, the very first beat has tlast too."""
        for source in [] if self.fast else self.sources:
            size, frames = source["slot"] // 8, self.padded(source)
            keep = np.arange(frames.shape[1]) < source["size"] * size
            for number, frame in enumerate(frames):
                cut = source["lanes"] * size if early_tlast and not number else 0
                for part in slice(cut), slice(cut, None):
                    if data := frame[part].tobytes():
                        self.models[source["id"]].send_nowait(AxiStreamFrame(data, keep[part].tolist()))

    def set_rates(self, rates: list[int] | None = None, weights: int = ALWAYS) -> None:
        """Of the sources, then the sinks. By default all are at full speed."""
        self.rates = dict(zip(self.rates, rates or [ALWAYS] * len(self.rates), strict=True))
        self.harness.weight_rate.value = weights
        self.harness.rates.value = sum(rate << 9 * k for k, rate in enumerate(self.rates.values()))

    def pauses(self, port: str) -> Iterator[bool]:
        """The harness stretches a pause by the port's rate, so even a slow port takes few of these."""
        while True:
            yield not self.rates[port] or self.random.randrange(ALWAYS) >= max(self.rates[port], ALWAYS // 2)

    async def run_freely(self) -> None:
        self.set_rates()
        self.send()
        while self.running():
            await self.wait(self.period // 4 + 16)

    async def run_astray(self) -> None:
        """Send a tlast out of place, and stop in the middle of a frame once the circuit has reported it."""
        self.set_rates()
        self.send(early_tlast=True)
        await self.wait(self.design["load_bytes"] + self.period // 2 + 8)
        if any(source["size"] > source["lanes"] for source in self.sources):
            while self.running() and self.harness.tlast_error.value != 1:
                await self.wait(self.period // 16 + 16)
            self.overlooked_tlast = self.harness.tlast_error.value != 1

    async def run_with_stalls(self) -> None:
        """Starve the circuit, block its sinks until it has filled up, then let every port change its pace at random."""
        self.set_rates([VERY_SLOW] * len(self.sources) + [ALWAYS] * len(self.sinks), ALWAYS * 3 // 4)
        self.send()
        for port, model in self.models.items():
            model.set_pause_generator(self.pauses(port))
        await self.wait(self.design["load_bytes"] * 4 // 3 + self.period // 4 + ALWAYS)
        self.set_rates([ALWAYS * 3 // 4] * len(self.sources) + [0] * len(self.sinks), ALWAYS * 3 // 4)
        await self.wait(self.design["quiet_cycles"])
        while self.running() and int(self.harness.idle.value) < self.design["quiet_cycles"]:
            await self.wait(self.period // 16 + 16)
        rates, paces = [0] * len(self.rates), (VERY_SLOW, 24, 128, 224, ALWAYS, ALWAYS)
        while True:
            rates = [self.random.choice([*paces, 0 if rate else ALWAYS]) for rate in rates]
            self.set_rates(rates, self.random.choice([64, 224, ALWAYS]))
            await self.wait(self.random.randrange(self.period // 4 + 16) + 1)
            if not self.running():
                return

    def running(self) -> bool:
        h = self.harness
        hung = not h.idle.value.is_resolvable or int(h.idle.value) > 2 * self.period + 4096
        return h.finished.value != 1 and h.breached.value != 1 and not hung

    async def judge(self, name: str) -> None:
        self.set_rates()
        await self.wait(self.design["quiet_cycles"])  # time for a leftover value to show
        self.harness.flush.value = 1
        await self.wait(1)
        self.harness.flush.value = 0
        logs = {s["id"]: np.array(Path(f"{s['id']}.log").read_bytes().split(), np.int64) for s in self.streams}
        logs = {key: log.reshape(-1, 3) for key, log in logs.items()}
        findings = self.compare(logs)
        if not findings["failure"]:
            findings |= self.measure(logs)
        outputs: dict[str, Any] = {s["id"]: logs[s["id"]][logs[s["id"]][:, 2] == 0, 1] for s in self.sinks}
        np.savez(f"{name}.npz", **outputs)
        Path(f"{name}.json").write_text(json.dumps(findings))
        assert not findings["failure"], findings["failure"]["message"]

    def compare(self, logs: dict[str, Any]) -> dict[str, Any]:
        """Streams are in the order of the layers, so the first one that is wrong in a sample is the cause."""
        values, mismatches, wrong = 0, 0, []
        silent: list[dict[str, Any]] = []
        blocked: list[dict[str, Any]] = []
        for stream in self.streams:
            cycles, codes, breaches = logs[stream["id"]].T
            expected, count = self.expected[stream["id"]].ravel(), int((breaches == 0).sum())
            differing = np.flatnonzero(codes[:count] != expected[:count])
            if stream["kind"] != "input":
                values += expected.size
                mismatches += differing.size + expected.size - count + int(LEFT_OVER in breaches[count:])
            if differing.size:
                at = int(differing[0])
                found = {"expected": int(expected[at]), "actual": int(codes[at])}
                problem = f"is {found['actual']} in the circuit and {found['expected']} in the golden model"
                wrong.append(_failure("mismatch", stream, at, cycles[at], problem) | found)
            elif count < len(codes) and breaches[count] != NOT_TAKEN:
                wrong.append(_failure("protocol", stream, count, cycles[count], BREACHES[breaches[count]]))
            elif count < expected.size:
                since = int(self.harness.cycle.value) - int(self.harness.idle.value.resolve("zeros"))
                hung, verb = (blocked, "taken") if count < len(codes) else (silent, "delivered")
                hung.append(_failure("hang", stream, count, since, f"was never {verb}: the circuit hangs"))
        if not mismatches and not wrong:
            cycle = self.harness.cycle.value
            wrong = [_failure("protocol", port, at, cycle, problem) for port, at, problem in self.port_faults()]
        # A stream that is not taken is the effect of a later one that has fallen silent.
        failure = min(wrong or silent or blocked, key=lambda failure: failure["sample"], default=None)
        return {"values": values, "mismatches": max(mismatches, bool(failure)), "failure": failure}

    def port_faults(self) -> Iterator[tuple[dict[str, Any], int, str]]:
        """What the logs do not show: the port, the place in its stream, and the problem."""
        if self.harness.tlast_error.value != 0:
            yield self.sources[0], 0, "raised tlast_error"
        if self.overlooked_tlast:
            yield self.sources[0], 0, "came with tlast, and tlast_error did not rise"
        for sink in [] if self.fast else self.sinks:
            model = self.models[sink["id"]]
            received = [bytes(model.recv_nowait()) for _ in range(model.count())]
            expected = [to_bytes(frame, sink) for frame in self.expected[sink["id"]]]
            for sample, (frame, wanted) in enumerate(zip_longest(received, expected)):
                if frame != wanted:
                    yield sink, sample * sink["size"], "begins a frame that cocotbext-axi received otherwise"

    def measure(self, logs: dict[str, Any]) -> dict[str, int | None]:
        """While buffers still fill, the outputs can come faster than they will later, so the slowest stream counts.

        A full buffer admits values in pairs, which makes tiny frames alternate, so two periods are averaged.
        """
        span = min(self.frames - 1, 2)
        ends = {s["id"]: logs[s["id"]][s["size"] - 1 :: s["size"], 0] for s in self.streams}
        start = min(logs[source["id"]][0, 0] for source in self.sources)
        return {
            "latency_cycles": int(max(ends[sink["id"]][0] for sink in self.sinks) - start + 1),
            "cycles_per_frame": max(-(int(e[-1 - span] - e[-1]) // span) for e in ends.values()) if span else None,
        }


def _failure(kind: str, stream: dict[str, Any], at: int, cycle: Any, problem: str) -> dict[str, Any]:
    sample, place = divmod(at, stream["size"])
    index = [int(i) for i in np.unravel_index(place, stream["shape"])]
    what = f"{stream['kind']} {stream['name']!r} (stream {stream['id']})"
    return {
        "kind": kind,
        "layer": stream["name"],
        "stream": stream["id"],
        "sample": (sample := sample + int(cocotb.plusargs["first_sample"])),
        "index": index,
        "cycle": int(cycle),
        "message": f"In {what}, sample {sample}, the value at row, column, channel {tuple(index)} {problem}.",
    }


@cocotb.test()
async def without_stalls(harness: Any) -> None:
    """Consecutive frames at full speed, from the unknown state of power-up and one cycle of reset."""
    bench = Bench(harness)
    await bench.reset()
    await bench.run_freely()
    await bench.judge("without_stalls")


@cocotb.test()
async def with_stalls(harness: Any) -> None:
    """The same frames with stalls on every port, after a misplaced tlast and a reset in the middle of a frame."""
    bench = Bench(harness)
    await bench.reset()
    await bench.run_astray()
    await bench.reset()
    await bench.run_with_stalls()
    await bench.judge("with_stalls")
