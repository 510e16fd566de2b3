"""What a model or a Program consists of, and whether it can be imported."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from bittrue.graphs.errors import InputError
from bittrue.graphs.importer import Model, UnsupportedError
from bittrue.graphs.importer.convert import Unsupported
from bittrue.graphs.importer.values import FLOATS
from bittrue.graphs.ops import Conv
from bittrue.graphs.plan import read_sizes
from bittrue.graphs.program import Program
from bittrue.loading import Source, open_source
from bittrue.sim.layers import Layer, describe, input_formats, mean_weight_bits, operation

_NOMINAL_SIDE = 224


@dataclass(frozen=True)
class Inspection:
    """Shapes and `macs` are for one sample. `parameters` counts weights and biases, with BatchNormalization folded."""

    parameters: int
    macs: int | None
    input_shapes: dict[str, tuple[int, ...]]
    output_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    unsupported: list[Unsupported] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    inputs: dict[str, str] = field(default_factory=dict)
    mean_weight_bits: float | None = None
    notes: list[str] = field(default_factory=list)


def inspect(model: Source, shape: Sequence[int] | str | None = None) -> Inspection:
    """`shape` is one sample's, for a model that leaves sizes free."""
    loaded, shape = open_source(model), read_sizes(shape) if shape else None
    if shape and not (isinstance(loaded, Model) and loaded.has_free_sizes):
        raise InputError("This model fixes the shape of its inputs. Leave out --shape.")
    if isinstance(loaded, Program):
        return Inspection(
            sum(s.op.weights.size + s.shape[2] * bool(s.bias.any()) for s in loaded.steps if isinstance(s.op, Conv)),
            loaded.macs,
            {source.port.name: source.port.shape for source in loaded.inputs},
            {port.name: port.shape for port in loaded.outputs},
            layers=describe(loaded),
            inputs=input_formats(loaded),
            mean_weight_bits=mean_weight_bits(loaded),
        )
    shapes = {source.name: _filled(source.shape, shape) for source in loaded.inputs}
    notes = (
        [f"Free sizes are taken as {_NOMINAL_SIDE}; --shape sets them."] if loaded.has_free_sizes and not shape else []
    )
    try:
        graph = loaded.graph(shapes)
    except UnsupportedError as error:
        stored = sum(math.prod(tensor.dims) for tensor in loaded.proto.graph.initializer if tensor.data_type in FLOATS)
        return Inspection(stored, None, shapes, unsupported=error.nodes, notes=notes)
    return Inspection(
        sum(n.op.weights.size + n.shape[2] * bool(n.offset.any()) for n in graph.nodes if isinstance(n.op, Conv)),
        graph.macs,
        shapes,
        {port.name: port.shape for port in graph.outputs},
        layers=[Layer(node.name, operation(node.op, node.shape), node.shape, node.macs) for node in graph.nodes],
        notes=notes,
    )


def _filled(declared: tuple[int, ...], given: Sequence[int] | None) -> tuple[int, ...]:
    if all(declared) or not given:
        return tuple(size or _NOMINAL_SIDE for size in declared)
    if len(given) != len(declared) or any(
        size < 1 or wanted not in (0, size) for wanted, size in zip(declared, given, strict=True)
    ):
        wanted_shape = ",".join(str(size or "any") for size in declared)
        raise InputError(
            f"The shape {tuple(given)} does not fit the input's, {wanted_shape}. Give one sample's whole shape."
        )
    return tuple(given)
