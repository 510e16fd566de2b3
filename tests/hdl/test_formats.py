"""Every number format and datapath as a circuit, against the golden model."""

import tempfile

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import bittrue
from bittrue.graphs.formats import parse_format
from bittrue.graphs.ports import Port
from bittrue.graphs.program import Program
from bittrue.hdl.bench import frames
from tests.hdl.circuits import quantized_network, verify
from tests.networks import random_network
from tests.programs import KINDS, programs, source


@pytest.mark.parametrize("kinds", [KINDS, ("conv", "grouped", "depthwise", "dense")])
@settings(max_examples=15, phases=[Phase.generate])
@given(data=st.data())
def test_random_programs(kinds, data):
    program = data.draw(programs(kinds, 3, max_size=4, max_channels=5, max_bits=10, exotic=True))
    with tempfile.TemporaryDirectory() as folder:
        verify(program, folder, data.draw(st.integers(12, 30)), frames=4)


@pytest.mark.parametrize("seed", range(24))
def test_random_networks_in_random_formats_and_budgets(tmp_path, seed):
    program, budget = quantized_network(seed)
    bittrue.write_verilog(program, tmp_path, multipliers=budget)
    assert bittrue.cosimulate(tmp_path, frames=2, simulator="icarus", seed=seed).failure is None


@pytest.mark.parametrize("weights", ["pow2.4", "binary", "ternary"])
def test_signs_and_powers_of_two_take_no_multiplier(tmp_path, weights):
    network = random_network(1, max_layers=2, max_size=5, max_channels=4, kinds=["conv"])
    program = bittrue.quantize(network.model, network.samples, weights=weights)
    verify(program, tmp_path, frames=3)
    assert program.macs and " * " not in (tmp_path / "rtl/network_top.v").read_text()


@pytest.mark.parametrize("format", ["s8", "u12", "s20", "u8*1@100", "s1*1@-1", "e4m3", "e3m2:nosub", "bfloat16"])
def test_the_packing_code_agrees_with_the_formats(tmp_path, format):
    x = source((3, 5, 2), format)
    verify(Program((x,), (), (Port("y", "x", x.tensor.shape),)), tmp_path, frames=2)
    ports, format = frames.read_ports(tmp_path / "test/design.json"), parse_format(format)
    raw = np.random.default_rng(0).normal(size=x.tensor.shape) * np.geomspace(0.5, 2.0 * format.high, 30).reshape(
        3, 5, 2
    )
    data, values = frames.pack(raw, ports["s_axis"]), format.round(raw)
    np.testing.assert_equal(frames.unpack(data, ports["m_axis"]) * (abs(values) > 0), values)
