"""The walk over an ONNX graph, which folds constants, calls each operator's function and gathers every refusal."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bittrue.graphs.graph import Graph
from bittrue.graphs.importer.builder import Builder, check_size, numbered
from bittrue.graphs.importer.movement import follow
from bittrue.graphs.importer.runtime import run_node
from bittrue.graphs.importer.table import ONNX_DOMAINS, OPERATORS, Operator, Refusal
from bittrue.graphs.importer.values import FLOATS, INTEGERS, MAX_CONSTANT_SIZE, Activation, Constant, Value
from bittrue.graphs.ops import Array
from bittrue.graphs.ports import Port
from bittrue.graphs.preprocessing import Preprocessing

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


@dataclass(frozen=True)
class Unsupported:
    """A node that cannot be imported, and the attribute or input that is to blame if there is one."""

    name: str
    operator: str
    attribute: str | None
    reason: str

    def __str__(self) -> str:
        return f"{self.operator} {self.name!r}: {self.reason}"


class Converter:
    """`declared` has the types that ONNX infers. They stand in for a refused node's outputs, so the walk goes on."""

    def __init__(self, model: onnx.ModelProto, declared: Mapping[str, onnx.TypeProto], batch: int) -> None:
        self.model, self.declared = model, declared
        self.g = Builder(batch)
        self.g.opset = max(opset.version for opset in model.opset_import if opset.domain in ONNX_DOMAINS)
        self.unsupported: list[Unsupported] = []
        self.values: dict[str, Value] = {}
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.unknown: set[str] = set()
        self.room = MAX_CONSTANT_SIZE

    def convert(self, inputs: Sequence[Port], types: Sequence[int], preprocessing: Preprocessing) -> Graph | None:
        """The Graph, or nothing if `unsupported` has entries."""
        g = self.g
        ports = [replace(port, tensor=g.declare(port.name, port.stored_shape)) for port in inputs]
        for port, dtype in zip(ports, types, strict=True):
            x, g.name = g.view(port, dtype), f"{port.name}:preprocessing"
            if preprocessing.bgr:
                x = replace(x, index=np.flip(x.index, preprocessing.channel_axis(port)))
            scaling = preprocessing.gain_and_offset(port)
            self.values[port.name] = g.scaled(x, *scaling) if preprocessing.changes_values else x
        wanted = [output.name for output in self.model.graph.output]
        nodes = _needed(self.model.graph.node, wanted)
        reads = Counter([*wanted, *(name for node in nodes for name in node.input)])
        for node in nodes:
            g.node, g.name = onnx.NodeProto(), str(node.name or node.output[0] or node.op_type)
            g.node.CopyFrom(node)
            try:
                self._import(reads)
            except (Refusal, ValueError, LookupError, TypeError, ZeroDivisionError) as error:
                # NumPy's and Python's complaints are about the node too: shapes that do not fit, missing inputs.
                reason = str(error) if isinstance(error, Refusal) else f"it is malformed ({error})"
                if g.batch > 1 and (error.__cause__ or not isinstance(error, Refusal)):
                    reason = f"it may mix the {g.batch} samples of the batch, since on one alone it fails: {error}"
                self.unsupported.append(
                    Unsupported(g.name, str(node.op_type), getattr(error, "attribute", None), reason)
                )
                self._stand_in(node)
            for name in node.input:
                reads[name] -= 1
                if not reads[name]:
                    self.values.pop(name, None)
        outputs = [] if self.unsupported else list(self._outputs(wanted))
        return None if self.unsupported else Graph(tuple(ports), tuple(g.nodes), tuple(outputs))

    def _import(self, reads: Mapping[str, int]) -> None:
        node = self.g.node
        entry = OPERATORS.get(node.op_type)
        entry = entry if entry and node.domain in entry.domains else None
        attributes = attributes_of(node)
        known = not self.unknown.intersection(node.input)
        inputs = [self._value(name) if name else None for name in node.input] if known else []
        constant = known and not any(isinstance(value, Activation) for value in inputs)
        if constant and node.domain in ONNX_DOMAINS and node.op_type not in _RANDOM and (not entry or entry.folds):
            results: Sequence[Value] = self._fold(inputs, attributes, entry)
        elif not entry:
            domain = "" if node.domain in ONNX_DOMAINS else f" of the domain {node.domain}"
            raise Refusal(f"this operator{domain} is not supported")
        else:
            entry.check_attributes(attributes)
            if not known:
                return self._stand_in(node)
            if not entry.moves:
                inputs = [self.g.decoded(value) if isinstance(value, Activation) else value for value in inputs]
            result = entry.function(self.g, *inputs, **attributes)
            results = result if isinstance(result, list) else [result]
        for position, name in enumerate(node.output):
            if position < len(results):
                self._check_batch(name, results[position])
                if isinstance(results[position], Activation) and reads[name]:
                    check_size(results[position].shape)
                self.values[name] = results[position]
            elif name and reads[name]:
                raise Refusal(f"its output number {position + 1}, {name!r}, is not supported")
        return None

    def _value(self, name: str) -> Value:
        if name not in self.values:
            if name not in self.stored:
                raise Refusal(f"it reads {name!r}, which nothing before it provides")
            self.values[name] = self._constant(self.stored[name])
        return self.values[name]

    def _constant(self, tensor: onnx.TensorProto) -> Constant:
        self.room -= math.prod(tensor.dims)
        if self.room < 0:
            raise Refusal(f"the model's constants are past the limit of {MAX_CONSTANT_SIZE:,} values")
        return _widened(numpy_helper.to_array(tensor))

    def _fold(
        self, inputs: Sequence[Value | None], attributes: dict[str, Any], entry: Operator | None
    ) -> list[Constant]:
        g = self.g
        if g.node.op_type == "Constant" and "value" in attributes:
            return [self._constant(attributes["value"])]
        if any(isinstance(value, onnx.GraphProto) for value in attributes.values()):
            raise Refusal("control flow is not supported")
        constants = [value if isinstance(value, Constant) else None for value in inputs]
        arrays = [value.value if value else None for value in constants]
        limit = self.room + sum(array.size for array in arrays if array is not None)
        results = [_widened(array) for array in run_node(g.node, arrays, g.opset, limit)]
        self.room = min(self.room, limit - sum(result.value.size for result in results))
        if not constants or not (first := constants[0]):
            return results
        if entry and entry.moves and g.node.op_type != "Cast":
            results = [replace(result, dtype=first.dtype) for result in results]
            if first.codes is not None:
                codes, moved = (
                    first.codes.ravel(),
                    follow(g, np.arange(first.codes.size).reshape(first.shape), arrays[1:], limit),
                )
                return [
                    replace(r, codes=codes[index], format=first.format) for r, index in zip(results, moved, strict=True)
                ]
        elif g.node.op_type in ("Cast", "Div", "Mul", "Neg"):
            for coded in constants[: 2 if g.node.op_type == "Mul" else 1]:
                if coded and coded.codes is not None and coded.shape == results[0].shape:
                    return [replace(results[0], codes=coded.codes, format=coded.format)]
        return results

    def _declared_shape(self, name: str) -> list[int] | None:
        kind = self.declared.get(name, onnx.TypeProto()).tensor_type
        sizes = [dim.dim_value for dim in kind.shape.dim]
        return sizes if kind.HasField("shape") and all(size > 0 for size in sizes) else None

    def _check_batch(self, name: str, value: Value) -> None:
        """With a batch baked in, every tensor of the model must be exactly that many of ours."""
        shape = self._declared_shape(name)
        if self.g.batch == 1 or shape is None or isinstance(value, Constant):
            return
        # ONNX's own inference is wrong about some pooling sizes, so an intact first axis is enough.
        intact = shape[:1] == [self.g.batch] and value.shape[:1] == (1,)
        if not intact and math.prod(shape) != self.g.batch * value.index.size:
            raise Refusal(f"it does not treat the {self.g.batch} samples of the batch alike and apart")

    def _stand_in(self, node: onnx.NodeProto) -> None:
        for name in filter(None, node.output):
            shape, dtype = self._declared_shape(name), self.declared.get(name, onnx.TypeProto()).tensor_type.elem_type
            if shape and shape[0] == self.g.batch and dtype in FLOATS:
                port = Port(name, "", tuple(shape[1:]), channels_first=len(shape) > 2)
                with suppress(Refusal):
                    self.values[name] = self.g.view(
                        replace(port, tensor=self.g.declare(name, port.stored_shape)), dtype
                    )
                    continue
            self.unknown.add(name)

    def _outputs(self, names: Sequence[str]) -> Iterator[Port]:
        for name in dict.fromkeys(names):
            self.g.name = name
            try:
                yield self._output(name)
            except Refusal as refusal:
                self.unsupported.append(Unsupported(name, "output", None, str(refusal)))

    def _output(self, name: str) -> Port:
        g, x = self.g, self._value(name)
        if not isinstance(x, Activation):
            raise Refusal("it does not depend on the model's inputs")
        declared = self._declared_shape(name)
        if g.batch > 1 and (x.shape[:1] != (1,) or (declared is not None and declared[:1] != [g.batch])):
            raise Refusal("its first axis is not the batch")
        if x.shape[:1] != (1,):  # a batch of one that was squeezed away
            x = replace(x, index=x.index[None], groups=None if x.groups is None else x.groups[None])
        softmax = x.softmax
        if softmax and x.groups is not None:
            groups = x.groups[0]
            axes = tuple(a for a in range(groups.ndim) if (groups == groups.take([0], a)).all())
            if math.prod(groups.shape[a] for a in axes) * np.unique(groups).size != groups.size:
                raise Refusal("the Softmax before it no longer runs along whole axes")
            softmax = replace(softmax, axes=axes)
        else:
            x = g.decoded(x)
        port = Port(name, x.tensors[0], x.shape[1:], len(x.shape) > 2, softmax)
        if not np.array_equal(port.store(x.index)[0], numbered(port.stored_shape)):
            port = replace(port, channels_first=False)
        index = port.store(x.index)[0]
        # A port only needs the order, so the tensor may have any shape.
        same_size = math.prod(g.shapes[x.tensors[0]]) == index.size
        return replace(port, tensor=g.stored(x, index.reshape(g.shapes[x.tensors[0]]) if same_size else index))


def _needed(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    wanted, needed = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(filter(None, node.output)):
            needed.append(node)
            wanted.update(node.input)
    return needed[::-1]


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def _widened(array: Array) -> Constant:
    """Narrow types as ones that NumPy and onnxruntime can both compute in."""
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    if dtype in FLOATS and array.itemsize < 4:
        array = array.astype(np.float32)
    elif dtype in INTEGERS and INTEGERS[dtype].bits < 8:
        array = array.astype(np.int8)
    return Constant(array, dtype)
