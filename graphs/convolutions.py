"""The convolutions of an ONNX model, as the importer reads them, and edits to the model that replace them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bittrue.graphs.graph import Graph, Node
from bittrue.graphs.importer import Model
from bittrue.graphs.importer.convert import Converter, attributes_of
from bittrue.graphs.importer.table import OPERATORS, Refusal
from bittrue.graphs.importer.values import Activation, Constant
from bittrue.graphs.importer.windows import as_image, pair, sliding
from bittrue.graphs.ops import FIXED_FILTER, Array, Conv, Window
from bittrue.graphs.ports import Port
from bittrue.graphs.preprocessing import Preprocessing

_EXACT_FLOAT32 = 2**24


@dataclass(frozen=True, eq=False)
class Convolution:
    """A Conv or ConvTranspose that is no fixed filter. `place` is its number among the model's nodes.

    `weights` and `bias` are ONNX's own. The Graph's node has them in another order: `weight_origin` and `bias_origin`
    say where each of its own comes from, counted from 1, with 0 for a zero.
    """

    name: str
    place: int
    proto: onnx.NodeProto
    x: Activation
    y: Activation
    weights: Array
    bias: Array
    dtype: int
    node: Node
    weight_origin: Array
    bias_origin: Array

    @property
    def attributes(self) -> dict[str, Any]:
        return attributes_of(self.proto)

    @property
    def groups(self) -> int:
        return int(self.attributes.get("group", 1))

    @property
    def kernels(self) -> Array:
        """The weights of the plain convolution that it is: (outputs, inputs of a group, rows, columns)."""
        w = self.weights.reshape(*self.weights.shape[:2], -1, self.weights.shape[-1]).astype(np.float64)
        if self.proto.op_type == "Conv":
            return w
        turned = w.reshape(self.groups, -1, *w.shape[1:]).swapaxes(1, 2)[..., ::-1, ::-1]
        return turned.reshape(-1, *turned.shape[2:])

    def window(self, free_sizes: bool) -> Window:
        """That plain convolution's. Raises `Refusal` if there is none, or none for inputs of every size."""
        given, transposed = self.attributes, self.proto.op_type == "ConvTranspose"
        auto_pad = given.get("auto_pad", "NOTSET")
        spatial = given.get("dilations"), given.get("pads"), given.get("strides")
        window = sliding(self.x, self.weights.shape[2:], "NOTSET" if transposed else auto_pad, *spatial)
        same, strided = auto_pad.startswith("SAME"), window.stride != (1, 1)
        if transposed and strided:
            raise Refusal(f"it is a transposed convolution with strides {given['strides']}")
        if free_sizes and ((same and strided) or "output_shape" in given):
            raise Refusal("its padding depends on the size of the input, which the model leaves free")
        if not transposed:
            return window
        border = np.array([window.span(0), window.span(1)]) - 1
        growth = np.subtract(as_image(self.y).shape[:2], as_image(self.x).shape[:2])
        start = np.array(window.pads[:2])
        if same or "output_shape" in given:
            cut = (border + pair(given.get("output_padding"), 0) - growth).clip(min=0)
            start = cut // 2 if auto_pad == "SAME_UPPER" else cut - cut // 2
        pads = (*(border - start).tolist(), *(growth + start).tolist())
        if min(pads) < 0:
            raise Refusal("it is a transposed convolution whose pads are wider than its kernel")
        return replace(window, pads=pads)


def values_of(view: Activation, tensors: Mapping[str, Array]) -> Array:
    """An ONNX value for a batch, from the Graph's tensors."""
    flat = [tensors[name].reshape(len(tensors[name]), -1) for name in view.tensors]
    return np.asarray(np.concatenate([np.zeros_like(flat[0][:, :1]), *flat], axis=1).take(view.index[0], axis=1))


class _Recorder(Converter):
    """Notes what each convolution reads and makes, as the walk passes it."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.proto, {}, max(model.batch, 1))
        self.places = {node.output[0]: place for place, node in enumerate(model.proto.graph.node) if node.output}
        self.found: list[Convolution] = []

    def _import(self, reads: Mapping[str, int]) -> None:
        super()._import(reads)
        g, proto = self.g, self.g.node
        if proto.op_type not in ("Conv", "ConvTranspose") or proto.doc_string == FIXED_FILTER:
            return
        x, weights, bias, y = (self.values.get(name) for name in (*[*proto.input, ""][:3], proto.output[0]))
        if not (isinstance(x, Activation) and isinstance(y, Activation) and isinstance(weights, Constant)):
            return
        node, outputs = g.nodes[-1], y.shape[1]
        biases = bias.value if isinstance(bias, Constant) else np.zeros(outputs)
        place = self.places[proto.output[0]]
        layer = Convolution(g.name, place, proto, x, y, weights.value, biases, weights.dtype, node, *[np.zeros(0)] * 2)
        # Import it again with numbers for weights, to see where each goes. Float32 holds only half of a large number.
        origin = np.zeros((), np.int64)
        numbers = np.arange(1, weights.value.size + 1).reshape(weights.shape)
        for half in np.divmod(numbers, _EXACT_FLOAT32):
            OPERATORS[proto.op_type].function(
                g, x, Constant(half), Constant(np.arange(1, outputs + 1)), **layer.attributes
            )
            traced = g.nodes.pop()
            assert isinstance(traced.op, Conv)
            origin = origin * _EXACT_FLOAT32 + traced.op.weights.astype(np.int64)
        bias_origin = np.broadcast_to(traced.offset.ravel(), node.shape[2]).astype(np.int64)
        self.found.append(replace(layer, weight_origin=origin, bias_origin=bias_origin))


def read_convolutions(
    model: Model, ports: Sequence[Port], preprocessing: Preprocessing
) -> tuple[Graph, list[Convolution]]:
    """The model's Graph before any rewrite, in which each convolution is still one node with its own constants."""
    recorder = _Recorder(model)
    graph = recorder.convert(ports, [source.dtype for source in model.inputs], preprocessing)
    assert graph, f"the caller has imported the model, and yet: {recorder.unsupported}"
    return graph, recorder.found


class Patch:
    """ONNX nodes and constants to stand in one convolution's place. New names are added to those `taken`."""

    def __init__(self, layer: Convolution, opset: int, taken: set[str], dtype: int | None = None) -> None:
        self.layer, self.opset, self.taken, self.dtype = layer, opset, taken, dtype or layer.dtype
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, role: str, values: Any) -> str:
        array = np.asarray(values)
        dtype = np.int64 if array.dtype.kind == "i" else helper.tensor_dtype_to_np_dtype(self.dtype)
        self.constants.append(numpy_helper.from_array(array.astype(dtype), self._fresh(role)))
        return self.constants[-1].name

    def add(self, operator: str, role: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = self._fresh(role)
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def _fresh(self, role: str) -> str:
        name = f"{self.layer.name}.{role}"
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def close(self) -> None:
        """Let the last node's result be the convolution's."""
        self.nodes[-1].output[0] = self.layer.proto.output[0]


def names_in(model: onnx.ModelProto) -> set[str]:
    graph = model.graph
    given = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return given | {name for node in graph.node for name in (node.name, *node.output)}


def with_weights(layer: Convolution, weights: Array, bias: Array, taken: set[str]) -> Patch:
    patch = Patch(layer, 0, taken)
    patch.nodes.append(node := onnx.NodeProto())
    node.CopyFrom(layer.proto)
    node.input[1:] = [patch.constant("weight", weights), patch.constant("bias", bias)]
    return patch


def patched(model: onnx.ModelProto, patches: Sequence[Patch]) -> onnx.ModelProto:
    """A copy of the model, without what only the replaced convolutions needed."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph, places = result.graph, {patch.layer.place: patch.nodes for patch in patches}
    wanted, needed = {output.name for output in graph.output}, []
    for node in reversed([new for place, old in enumerate(model.graph.node) for new in places.get(place, [old])]):
        if wanted.intersection(filter(None, node.output)):
            needed.append(node)
            wanted.update(node.input)
    del graph.node[:]
    graph.node.extend(needed[::-1])
    unused = {tensor.name for tensor in graph.initializer} - wanted
    entries: Any
    for entries in (graph.initializer, graph.input):
        for position in reversed([k for k, entry in enumerate(entries) if entry.name in unused]):
            del entries[position]
    graph.initializer.extend(tensor for patch in patches for tensor in patch.constants)
    del graph.value_info[:]
    result.ir_version = max(result.ir_version, 4)  # before that, every constant had to be an input too
    return result
