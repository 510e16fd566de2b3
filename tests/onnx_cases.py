"""The onnx package's own test cases for our operators, through import and 16-bit simulation.

python -m tests.onnx_cases    prints the counts
"""

import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper

import bittrue
from bittrue.graphs.importer.table import OPERATORS
from tests.networks import run_both


@cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases()
    return [case for case in found if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in OPERATORS]


def outcome(case):
    """ "passed", or "refused: why". A wrong result raises."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, expected = (
        [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in xs] for xs in case.data_sets[0]
    )
    operator = model.graph.node[0].op_type
    # The cases feed weights and shapes as inputs, where a trained model has constants.
    variable = len(inputs) if operator in ("Add", "Concat", "Mean", "Mul", "Sub", "Sum") else 1
    first_axes = {np.shape(x)[:1] for x in inputs[:variable] if isinstance(x, np.ndarray)}
    if len(first_axes) > 1 or len({np.ndim(x) for x in inputs[:variable] if isinstance(x, np.ndarray)}) > 1:
        variable = 1
    samples = {value.name: x for value, x in zip(model.graph.input[:variable], inputs, strict=False)}
    for value, x in zip(model.graph.input[variable:], inputs[variable:], strict=True):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(x), value.name))
    try:
        loaded = bittrue.load(model)
        samples = {name: x if x.dtype.kind in "iuf" else x.astype(np.float32) for name, x in samples.items()}
        outputs = run_both(bittrue.quantize(loaded, samples, bits=16), samples)
    except bittrue.InputError as error:
        named = [*model.graph.node[0].output, *(value.name for value in model.graph.input)]
        assert "no samples" in str(error) or any(repr(name) in str(error) for name in named), (
            f"{case.name}: refused without a name: {error}"
        )
        return f"refused: {error}"
    largest_input = max(np.abs(x.astype(np.float64)).max() for x in samples.values())
    for value, right in zip(model.graph.output, expected, strict=True):
        right = np.asarray(right).astype(np.float64)
        exact = model.graph.output[0].type.tensor_type.elem_type not in (1, 10, 11, 16) and np.abs(right).max() < 2**15
        tolerance = 0 if exact else 1e-3 * max(np.abs(right).max(), 1e-2 * largest_input)
        got = outputs[value.name]
        assert got.shape in (right.shape, (1, *right.shape)), case.name
        np.testing.assert_allclose(got.reshape(right.shape), right, rtol=0, atol=tolerance, err_msg=case.name)
    return "passed"


def counts():
    return Counter(outcome(case).split(":")[0] for case in cases())


if __name__ == "__main__":
    print(dict(counts()))
