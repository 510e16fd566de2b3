"""Which steps of an export are exact in float32."""

import numpy as np
import pytest

from bittrue.graphs.export import inexact_steps
from bittrue.graphs.formats import Fixed
from bittrue.graphs.ops import Conv
from bittrue.graphs.program import Requantizer, Step
from tests.programs import program_of, source


@pytest.mark.parametrize(
    ("terms", "bias", "multipliers", "offsets", "is_exact"),
    [
        (500, 0, [1, 64], [0, 0], True),
        (500, 0, [1, 64], [5, 0], True),
        (500, 0, [1, 3], [0, 0], False),
        (1000, 0, [1, 1], [0, 0], False),
        (1000, -(2**24), [1, 1], [0, 0], False),  # the total fits, but the products alone do not
        (500, 0, [2, 2], [-(2**24), -(2**24)], False),
    ],
)
def test_every_value_on_the_way_must_fit(terms, bias, multipliers, offsets, is_exact):
    x, conv = source((1, 1, terms)), Conv(np.full((2, 1, 1, terms), 127))
    bias, multipliers, offsets, shift = (np.array(a, ndmin=3) for a in (bias, multipliers, offsets, 16))
    requantizer = Requantizer(-128, 127, shift, multipliers, offsets)
    step = Step("y", conv, (x.tensor,), requantizer, Fixed(8), 1.0, bias, Fixed(8), np.ones(2))
    assert inexact_steps(program_of([x], step)) == ([] if is_exact else ["y"])
