"""An ONNX network run by PyTorch's own operators: in float, or with fake quantisation to 8 bits."""

from itertools import chain

import onnx
import torch
from torch.nn import functional


class TorchPeer:
    """As fast as fake quantisation gets: weights are rounded once, and only what enters a product is rounded after."""

    def __init__(self, model, device, fake):
        self.graph, self.fake = model.graph, fake
        arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.constants = {
            name: torch.tensor(array, device=device) if array.dtype.kind == "f" else array.tolist()
            for name, array in arrays.items()
        }
        self.nodes = [
            (node, {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute})
            for node in model.graph.node
        ]
        self.last_readers = {name: node.output[0] for node in model.graph.node for name in node.input}
        for node in model.graph.node:
            if fake and node.op_type in _PRODUCTS:
                weights = self.constants[node.input[1]]
                self.constants[node.input[1]] = _rounded(weights, weights.abs().max().item() / 127 or 1)

    def __call__(self, x):
        values = {self.graph.input[0].name: x, **self.constants}
        for node, attributes in self.nodes:
            first, *others = (values[name] for name in node.input)
            if self.fake and node.op_type in _PRODUCTS:
                first = _rounded(first, 1 / 16)
            values[node.output[0]] = _OPERATORS[node.op_type](attributes, first, *others)
            for name in {name for name in node.input if self.last_readers[name] == node.output[0]}:
                del values[name]
        return values[self.graph.output[0].name]


def _rounded(x, scale):
    return torch.fake_quantize_per_tensor_affine(x, scale, 0, -128, 127)


def _window(attributes):
    return {"stride": attributes.get("strides", 1), "padding": attributes.get("pads", [0, 0])[:2]}


_PRODUCTS = ("Conv", "ConvTranspose", "Gemm")
_OPERATORS = {
    "Add": lambda _, x, y: x + y,
    "Concat": lambda a, *parts: torch.cat(parts, a["axis"]) if torch.is_tensor(parts[0]) else [*chain(*parts)],
    "Conv": lambda a, *operands: functional.conv2d(*operands, **_window(a), groups=a.get("group", 1)),
    "ConvTranspose": lambda a, *operands: functional.conv_transpose2d(*operands, **_window(a)),
    "Gemm": lambda a, x, weights, *bias: functional.linear(x, weights if a.get("transB") else weights.T, *bias),
    "MaxPool": lambda a, x: functional.max_pool2d(x, a["kernel_shape"], **_window(a)),
    "ReduceMean": lambda a, x, axes: x.mean(axes, keepdim=bool(a.get("keepdims", 1))),
    "Relu": lambda _, x: x.relu(),
    "Reshape": lambda _, x, shape: x.reshape(shape),
    "Shape": lambda a, x: list(x.shape)[a.get("start", 0) : a.get("end")],
    "Tanh": lambda _, x: x.tanh(),
}
