"""A user's ONNX model: reading the file, finding out what it takes, and making a Graph for a given size of input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike
from bittrue.graphs.graph import Graph
from bittrue.graphs.importer.convert import Converter, Unsupported
from bittrue.graphs.importer.table import ONNX_DOMAINS
from bittrue.graphs.importer.values import FLOATS, INTEGERS, MAX_CONSTANT_SIZE, type_name
from bittrue.graphs.ops import MAX_TENSOR_SIZE
from bittrue.graphs.ports import Port
from bittrue.graphs.preprocessing import Preprocessing
from bittrue.graphs.rewrites import simplify

MAX_NODES = 20_000
MAX_FILE_BYTES = 2**31
MAX_VALUES = 2**32
"""Values in all the tensors of one sample."""
OLDEST_OPSET = 7

_ONNX_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, ValueError)
_KEEP_AXES = {
    "Add",
    "Cast",
    "Clip",
    "DequantizeLinear",
    "Div",
    "Identity",
    "Mul",
    "Pad",
    "Quant",
    "QuantizeLinear",
    "Sub",
}
_WINDOWED = {
    "AveragePool",
    "BatchNormalization",
    "Conv",
    "ConvInteger",
    "ConvTranspose",
    "LRN",
    "MaxPool",
    "QLinearConv",
}
_SHOWN = 50


class UnsupportedError(InputError):
    """The model has nodes that cannot be imported. `nodes` lists them all."""

    def __init__(self, model: str, nodes: Sequence[Unsupported]) -> None:
        self.nodes = list(nodes)
        lines = [f"  {node}" for node in nodes[:_SHOWN]]
        if len(nodes) > _SHOWN:
            lines.append(f"  and {len(nodes) - _SHOWN} more, which `bittrue inspect` lists")
        remedy = "Replace them, or cut the model before them with onnx.utils.extract_model. See docs/operators.md."
        super().__init__("\n".join([f"{model} has nodes that bittrue cannot import:", *lines, remedy]))


@dataclass(frozen=True)
class ModelInput:
    """`shape` is one sample's, with 0 where the model leaves a size free."""

    name: str
    dtype: int
    shape: tuple[int, ...]
    channels_first: bool

    def port(self, shape: Sequence[int] | None = None) -> Port:
        return Port(self.name, self.name, tuple(self.shape if shape is None else shape), self.channels_first)


class Model:
    """A trained network as ONNX. The first axis of every input is the batch; `batch` is its size, or 0 if free."""

    def __init__(self, proto: onnx.ModelProto, name: str = "The model") -> None:
        self.name = name
        self.proto = proto
        self._check()
        if proto.functions:
            try:
                self.proto = onnx.inliner.inline_local_functions(proto)
            except _ONNX_ERRORS as error:
                raise InputError(f"{name} has functions that cannot be expanded ({error}). Export it again.") from error
            self._check()
        stored = {tensor.name for tensor in self.proto.graph.initializer}
        declared = [value for value in self.proto.graph.input if value.name not in stored]
        self.inputs = tuple(map(self._input, declared))
        batches = {max(value.type.tensor_type.shape.dim[0].dim_value, 0) for value in declared}
        if not declared or len(batches - {0}) > 1:
            raise InputError(
                f"The inputs of {name}, {[value.name for value in declared]}, do not share a first axis as their "
                "batch. Export the model with its weights as constants and the batch first."
            )
        self.batch = max(batches)
        self._graphs: dict[tuple[object, ...], Graph] = {}

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read a file, and any weights that it keeps in other files of its own folder."""
        file = Path(path)
        if not file.is_file():
            raise InputError(f"There is no file {path}. Check the path.")
        if file.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is past the limit of {MAX_FILE_BYTES:,} bytes. Use a smaller model.")
        try:
            proto = onnx.load(file, format="protobuf", load_external_data=False)
        except (DecodeError, OSError) as error:
            raise InputError(f"{path} is cut short, damaged or not ONNX ({error}). Export or copy it again.") from error
        _check_constants(proto, str(path))
        try:
            onnx.load_external_data_for_model(proto, str(file.absolute().parent))
        except (*_ONNX_ERRORS, OSError) as error:
            raise InputError(
                f"The external weights of {path} cannot be read: {error} Keep them whole, in the model's own folder."
            ) from error
        return cls(proto, str(path))

    @property
    def has_free_sizes(self) -> bool:
        return not all(all(source.shape) for source in self.inputs)

    def graph(
        self, shapes: Mapping[str, Sequence[int]] | None = None, preprocessing: Preprocessing | None = None
    ) -> Graph:
        """The Graph from raw samples to outputs. `shapes` gives one sample's shape for inputs with free sizes."""
        ports = tuple(source.port((shapes or {}).get(source.name)) for source in self.inputs)
        key = (ports, preprocessing := preprocessing or Preprocessing())
        if key not in self._graphs:
            converter = Converter(self.proto, self._infer_types(ports), max(self.batch, 1))
            graph = converter.convert(ports, [source.dtype for source in self.inputs], preprocessing)
            if graph is None:
                raise UnsupportedError(self.name, converter.unsupported)
            self._graphs = {key: simplify(graph)}
        return self._graphs[key]

    def _check(self) -> None:
        graph = self.proto.graph
        opset = max((entry.version for entry in self.proto.opset_import if entry.domain in ONNX_DOMAINS), default=0)
        if not graph.output or not opset:
            raise InputError(
                f"{self.name} is cut short or is not an ONNX model: it lacks outputs or an opset. Export it again."
            )
        names = [value.name for value in (*graph.input, *graph.output)] + [tensor.name for tensor in graph.initializer]
        for node in graph.node:
            names += [
                node.name,
                node.op_type,
                node.domain,
                *node.input,
                *node.output,
                *(a.name for a in node.attribute),
            ]
        if not all(isinstance(name, str) for name in [*names, *(entry.domain for entry in self.proto.opset_import)]):
            raise InputError(f"{self.name} is damaged: it has a name that is not text. Export or copy it again.")
        if not OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
            raise InputError(
                f"{self.name} has opset {opset}, and {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()} are supported. "
                + ("Convert it with onnx.version_converter." if opset < OLDEST_OPSET else "Upgrade the onnx package.")
            )
        if len(graph.node) > MAX_NODES:
            raise InputError(f"{self.name} has {len(graph.node):,} nodes, past the limit of {MAX_NODES:,}. Split it.")
        if graph.sparse_initializer:
            raise InputError(f"{self.name} has sparse weights, which are not supported. Export it with dense ones.")
        _check_constants(self.proto, self.name)
        if any(map(onnx.external_data_helper.uses_external_data, _constants(self.proto))):
            raise InputError(f"{self.name} keeps its weights in files that were not loaded. Give the model's path.")

    def _input(self, value: onnx.ValueInfoProto) -> ModelInput:
        kind = value.type.tensor_type
        if kind.elem_type not in (*FLOATS, *INTEGERS) or not kind.shape.dim:
            found = f"is of type {type_name(kind.elem_type)}" if kind.shape.dim else "has no axes, or declares none"
            raise InputError(
                f"The input {value.name!r} of {self.name} {found}. Export it as a tensor of numbers, batch first."
            )
        shape = tuple(max(dim.dim_value, 0) for dim in kind.shape.dim[1:])
        return ModelInput(value.name, kind.elem_type, shape, self._has_channels_first(value.name, shape))

    def _has_channels_first(self, name: str, shape: tuple[int, ...]) -> bool:
        """The first operator that cares tells. Failing that, the end of the shape that could be colours does."""
        if len(shape) < 2:
            return False
        alike = {name}
        for node in self.proto.graph.node:
            if alike.intersection(node.input):
                if node.op_type in _KEEP_AXES:
                    alike.update(node.output)
                elif node.op_type in _WINDOWED:
                    return True
                elif node.op_type == "Transpose" and [a.ints[1:2] for a in node.attribute] == [[len(shape)]]:
                    return False
        if len(shape) == 2:
            return shape[0] == 1
        return shape[0] in (1, 3, 4) or shape[-1] not in (1, 3, 4)

    def _infer_types(self, ports: Sequence[Port]) -> dict[str, onnx.TypeProto]:
        """What ONNX says of every value's type and shape, which shows an oversized model before any work is done."""
        graph = self.proto.graph
        inputs = [
            onnx.helper.make_tensor_value_info(source.name, source.dtype, (max(self.batch, 1), *port.shape))
            for source, port in zip(self.inputs, ports, strict=True)
        ]
        small = [tensor for tensor in graph.initializer if math.prod(tensor.dims) <= 64]
        large = [tensor for tensor in graph.initializer if math.prod(tensor.dims) > 64]
        weights = [onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in large]
        outline = onnx.helper.make_model(
            onnx.helper.make_graph(graph.node, "outline", inputs + weights, [], small),
            opset_imports=self.proto.opset_import,
        )
        try:
            inferred = list(onnx.shape_inference.infer_shapes(outline, data_prop=True).graph.value_info)
        except _ONNX_ERRORS:
            inferred = []  # the walk will name the node that is at fault
        variable = {source.name for source in self.inputs}
        for node in graph.node:
            if variable.intersection(node.input):
                variable.update(node.output)
        sizes = {
            value.name: math.prod(dim.dim_value for dim in value.type.tensor_type.shape.dim) // max(self.batch, 1)
            for value in inputs + inferred
            if value.name in variable
        }
        if free := [port for port in ports if not all(port.shape)]:
            raise InputError(f"The input {free[0].name!r} of {self.name} has a free size. Give its shape, or data.")
        largest = max(sizes, key=sizes.__getitem__)
        if sizes[largest] > MAX_TENSOR_SIZE or sum(sizes.values()) > MAX_VALUES:
            raise InputError(
                f"For one sample, the tensor {largest!r} of {self.name} has {sizes[largest]:,} values and all tensors "
                f"have {sum(sizes.values()):,}. The limits are {MAX_TENSOR_SIZE:,} and {MAX_VALUES:,}. "
                "Use smaller inputs."
            )
        return {value.name: value.type for value in inferred}


def _constants(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    embedded = [attribute.t for node in proto.graph.node for attribute in node.attribute if attribute.HasField("t")]
    return [*proto.graph.initializer, *embedded]


def _check_constants(proto: onnx.ModelProto, name: str) -> None:
    if (count := sum(abs(math.prod(tensor.dims)) for tensor in _constants(proto))) > MAX_CONSTANT_SIZE:
        raise InputError(f"{name} has {count:,} weights, past the limit of {MAX_CONSTANT_SIZE:,}. Use a smaller model.")
