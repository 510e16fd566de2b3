"""onnxruntime as the authority on constants and on where an operator moves each value."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from bittrue.graphs.importer.table import ONNX_DOMAINS, Refusal
from bittrue.graphs.ops import Array

RUNTIME_ERRORS = tuple(
    error
    for error in vars(onnxruntime.capi.onnxruntime_pybind11_state).values()
    if isinstance(error, type) and issubclass(error, Exception)
)
"""onnxruntime's exceptions have no common base of their own."""

_IR_VERSION = 10  # the first with 4-bit types; later ones add only types that are refused anyway
_SHAPE_LIKE = 64  # inputs up to this size may decide an output's shape


def open_session(model: onnx.ModelProto, threads: int = 1, *, optimize: bool = True) -> onnxruntime.InferenceSession:
    """A quiet CPU session. Brings `model`'s version numbers down to those that onnxruntime knows."""
    model.ir_version = max(4, min(model.ir_version, _IR_VERSION))
    for opset in model.opset_import:
        if opset.domain in ONNX_DOMAINS:
            opset.version = min(opset.version, _newest_opset())
    return _session(model, threads, optimize)


def _session(model: onnx.ModelProto, threads: int, optimize: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle threads must not slow our own
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


@cache
def _newest_opset() -> int:
    for version in range(onnx.defs.onnx_opset_version(), 0, -1):
        try:
            _session(_model_of(helper.make_node("Relu", ["0"], ["y"]), [np.zeros(1, np.float32)], version), 1, False)
        except RUNTIME_ERRORS:
            continue
        break
    return version


def run_node(node: onnx.NodeProto, inputs: Sequence[Array | None], opset: int, limit: int) -> list[Array]:
    """One node's outputs. It is refused, before any memory is taken, if one would have more than `limit` values."""
    alone = helper.make_node(
        node.op_type,
        [str(i) if x is not None else "" for i, x in enumerate(inputs)],
        [f"y{i}" for i in range(len(node.output))],
    )
    alone.attribute.extend(node.attribute)
    model = _model_of(alone, inputs, opset)
    feeds = {str(i): x for i, x in enumerate(inputs) if x is not None}
    try:
        types = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset),
            alone,
            {value.name: value.type for value in model.graph.input},
            {name: numpy_helper.from_array(x) for name, x in feeds.items() if x.size <= _SHAPE_LIKE},
            opset_imports=list(model.opset_import),
        )
        for kind in types.values():
            if (size := math.prod(dim.dim_value for dim in kind.tensor_type.shape.dim)) > limit:
                raise Refusal(f"its output has {size:,} values, past the limit of {limit:,}")
        results: list[Array] = open_session(model, optimize=False).run(None, feeds)
    except (
        *RUNTIME_ERRORS,
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        onnx.defs.SchemaError,
    ) as error:  # type: ignore[misc]
        raise Refusal(str(error).strip().splitlines()[0]) from error
    if not all(isinstance(result, np.ndarray) for result in results):
        raise Refusal("its output is not a tensor")
    return results


def _model_of(node: onnx.NodeProto, inputs: Sequence[Array | None], opset: int) -> onnx.ModelProto:
    declared = [
        helper.make_tensor_value_info(str(i), helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for i, x in enumerate(inputs)
        if x is not None
    ]
    graph = helper.make_graph([node], "node", declared, [helper.make_empty_tensor_value_info(y) for y in node.output])
    return helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=[helper.make_opsetid("", opset)])
