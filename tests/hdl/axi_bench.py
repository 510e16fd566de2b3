"""Drives a design's own ports with cocotbext-axi, knowing only what its README tells a user."""

import itertools
from pathlib import Path

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles
from cocotbext.axi import AxiStreamBus, AxiStreamSink, AxiStreamSource


@cocotb.test(timeout_time=1, timeout_unit="ms")
async def known_answer(dut):
    frame, answer = ([int(x, 16) for x in Path(f"../test/{p}_axis.hex").read_text().split()] for p in "sm")
    dut.rst.value = 1
    Clock(dut.clk, 10, "ns").start(start_high=False)
    await ClockCycles(dut.clk, 2)
    source = AxiStreamSource(AxiStreamBus.from_prefix(dut, "s_axis"), dut.clk, byte_lanes=1)
    sink = AxiStreamSink(AxiStreamBus.from_prefix(dut, "m_axis"), dut.clk, byte_lanes=1)
    source.set_pause_generator(itertools.cycle([0, 0, 1]))
    sink.set_pause_generator(itertools.cycle([1, 1, 0]))
    dut.rst.value = 0
    for _ in range(2):
        await source.send(frame)
    for _ in range(2):
        assert list((await sink.recv()).tdata) == answer
    assert dut.tlast_error.value == 0
    await source.send(frame[:3])
    await source.wait()
    await ClockCycles(dut.clk, 2)
    assert dut.tlast_error.value == 1
