import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import bittrue
from bittrue.hdl.adder_graph import AdderGraph
from tests.hdl.circuits import small_cnn, verify
from tests.programs import random_program


@given(arrays(int, array_shapes(min_dims=2, max_dims=2, max_side=6), elements=st.integers(-200, 200)))
def test_the_adders_make_the_matrix(matrix):
    graph = AdderGraph(matrix)
    rows = [graph.nodes[t[0]].weights * (t[2] << t[1]) if t else 0 * matrix[0] for t in graph.outputs]
    assert np.array(rows).tolist() == matrix.tolist()


def test_equal_rows_share_all_their_adders():
    assert len(AdderGraph(np.array([[1, 2, -4], [-2, -4, 8], [1, 2, -4]])).nodes) == 3 + 2


@pytest.mark.parametrize("seed", range(6))
def test_a_frame_in_every_cycle(tmp_path, seed):
    program = random_program(seed, ("dense", "dense", "sum"), 3, 2, 4, 8, forks=False)
    design, run = verify(program, tmp_path, frames=20, unroll=True)
    assert (run.cycles_per_frame, run.latency_cycles) == (1, design.latency_cycles)


def test_what_cannot_be_unrolled_is_named(tmp_path):
    with pytest.raises(bittrue.InputError, match="'conv' is not an exact dense layer"):
        bittrue.write_verilog(small_cnn(), tmp_path, unroll=True)
    with pytest.raises(bittrue.InputError, match="Leave out the options"):
        bittrue.write_verilog(small_cnn(), tmp_path, unroll=True, multipliers=8)
