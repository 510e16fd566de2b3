"""The QDQ export, recast as TensorRT takes it: signed bytes around zero, and weights that it quantises itself."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bittrue.graphs.export import to_onnx
from bittrue.graphs.ops import Array
from bittrue.graphs.program import Program, Tensor


def input_name(number: int) -> str:
    return f"input{number}"


def output_name(number: int, stamp: str) -> str:
    """With the start of the Program's hash, so that whatever trtexec writes can be tied to it."""
    return f"bittrue_{stamp}_output{number}"


def for_tensorrt(program: Program, stamp: str) -> onnx.ModelProto:
    """With a batch of 1. A byte that is not signed loses its lowest bit, and anything wider stays in float."""
    model = to_onnx(program, "qdq")
    graph, nodes = model.graph, []
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    tensors = program.tensors | {source.port.name: source.tensor for source in program.inputs}
    quantizers = {node.output[0]: node for node in graph.node if node.op_type == "QuantizeLinear"}

    def add(operator: str, output: str, value: str, *more: Array, **attributes: int) -> str:
        names = [f"{output}_{number}" for number in range(len(more))]
        constants.update(zip(names, more, strict=True))
        nodes.append(helper.make_node(operator, [value, *names], [output], output, None, None, None, **attributes))
        return output

    def quantize(output: str, codes: str, value: str, scale: Array, **attributes: int) -> None:
        coding = np.asarray(scale, np.float32), np.zeros(scale.shape, np.int8)
        add(
            "DequantizeLinear",
            output,
            add("QuantizeLinear", codes, value, *coding, **attributes),
            *coding,
            **attributes,
        )

    for node in graph.node:
        output, source = node.output[0], node.input[0]
        if node.op_type == "DequantizeLinear" and source in constants:
            codes, scales, axis = constants[source], constants[node.input[1]], node.attribute[0].i
            real = codes.astype(np.float32) * scales.reshape([-1 if a == axis else 1 for a in range(codes.ndim)])
            constants[source if codes.dtype == np.int8 else output] = real
            if codes.dtype == np.int8:
                quantize(output, f"{source}_codes", source, scales, axis=axis)
        elif node.op_type == "DequantizeLinear":
            x, value = tensors[source.rpartition("/")[0]], quantizers[source].input[0]
            if constants[node.input[2]]:  # the zero point did the clipping
                value = add("Clip", f"{source}_clip", value, *np.array([x.low, x.high], np.float32) * x.scale)
            if steps := _steps_in_one(x):
                quantize(output, source, value, np.array(steps * x.scale))
            else:
                add("Identity", output, value)
        elif node.op_type != "QuantizeLinear":
            nodes.append(node)

    names = {value.name: input_name(number) for number, value in enumerate(graph.input)}
    names |= {value.name: output_name(number, stamp) for number, value in enumerate(graph.output)}
    for port in (*graph.input, *graph.output):
        port.name, port.type.tensor_type.shape.dim[0].dim_value = names[port.name], 1
    for ends in (ends for node in nodes for ends in (node.input, node.output)):
        ends[:] = [names.get(name, name) for name in ends]
    read = {name for node in nodes for name in node.input}
    kept = [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items() if name in read]
    graph = helper.make_graph(nodes, graph.name, graph.input, graph.output, kept)
    opsets = [helper.make_opsetid("", 13)]
    return helper.make_model(graph, producer_name=model.producer_name, opset_imports=opsets, ir_version=7)


def _steps_in_one(x: Tensor) -> int:
    """How many of a tensor's steps make one of a signed byte, or 0 if it is wider than a byte."""
    return 0 if x.high - x.low > 255 else 1 if x.low >= -128 and x.high <= 127 else 2
