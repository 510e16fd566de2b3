"""The per-layer table."""

import numpy as np
import pytest

import bittrue
from tests.networks import Net


@pytest.mark.parametrize(("format", "reach"), [("s8.7", 1.0), ("s8.8", 0.5)])
def test_a_function_saturates_only_where_it_passes_the_range_by_a_step(format, reach):
    net = Net()
    model, x = net.model(net.Tanh(net.input(64), name="tanh")), 4 * net.samples()["x"]
    [layer] = bittrue.simulate(model, x, x, input="s12.6", layers={"tanh": {"activations": format}}).layers
    assert layer.saturated == pytest.approx(np.mean(abs(np.tanh(x)) > reach), abs=0.01)
