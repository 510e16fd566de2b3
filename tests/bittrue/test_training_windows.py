"""PyTorch's convolution and pooling, as the training uses them."""

import numpy as np
import pytest

from bittrue.graphs import evaluate
from bittrue.graphs.ops import Conv, Window

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("pads", [(0, 0, 0, 0), (1, 0, 1, 0), (1, 1, 0, 0)])
@pytest.mark.parametrize("outputs", [1, 5])
def test_one_strided_column_of_outputs(pads, outputs):
    from bittrue.training.windows import convolve

    rng, window = np.random.default_rng(0), Window((2, 2), (1, 3), pads=pads)
    x, weights = (rng.standard_normal(shape, np.float32) for shape in ((24, 6, 3, 1), (outputs, 2, 2, 1)))
    y = convolve(*(torch.from_numpy(a).permute(0, 3, 1, 2) for a in (x, weights)), None, window, 1)
    np.testing.assert_allclose(y.permute(0, 2, 3, 1), evaluate.apply(Conv(weights, window), [x]), atol=1e-5)
