"""The Graph: the float network as a DAG of primitives that keep the model's own names."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import networkx as nx
import numpy as np

from bittrue.graphs.formats import Format, Grid
from bittrue.graphs.ops import (
    Array,
    Conv,
    Move,
    Pool,
    Product,
    Shape,
    Shrink,
    Sum,
    Transform,
    count_macs,
    is_fixed,
    selects,
)
from bittrue.graphs.ports import Port


@dataclass(frozen=True, eq=False)
class Function:
    """A real function of one value. It becomes a Lookup in a Program."""

    name: str
    apply: Callable[[Array], Array]

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        [shape] = inputs
        return shape


FloatOp = Conv | Pool | Sum | Product | Function | Transform | Shrink | Move


@dataclass(frozen=True, eq=False)
class Node:
    """output = clip(op(inputs) * gain + offset, low, high): the real-valued mirror of a Step and its requantiser.

    `gain` and `offset` broadcast to `shape`. A model that is already quantised rounds the output to its own `grid`,
    and has a `weight_format`: the weights are then its codes, and their scales are part of the gain.
    """

    name: str
    op: FloatOp
    inputs: tuple[str, ...]
    shape: Shape
    gain: Array = field(default_factory=lambda: np.ones((1, 1, 1)))
    offset: Array = field(default_factory=lambda: np.zeros((1, 1, 1)))
    low: float = -math.inf
    high: float = math.inf
    grid: Grid | None = None
    weight_format: Format | None = None
    input_gain: float = 1.0
    """The power of two in the gain that came from scaling the input, and so is no part of the model's own weights."""

    @property
    def is_clipped(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    @property
    def is_scaled(self) -> bool:
        return bool((self.gain != 1).any() or self.offset.any())

    @property
    def only_scales(self) -> bool:
        """Whether the primitive only copies its input."""
        return isinstance(self.op, Sum) and self.op.gains.tolist() == [[1]]

    @property
    def selects(self) -> bool:
        return selects(self.op)

    @property
    def scaled_weights(self) -> Array:
        """A convolution's weights, with each channel's gain folded in."""
        assert isinstance(self.op, Conv)
        return self.op.weights * self.gain.reshape(-1, 1, 1, 1)

    @property
    def macs(self) -> int:
        return count_macs(self.op, self.shape)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. A tensor has the name of the node or input that makes it."""

    inputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Port, ...]

    @cached_property
    def dag(self) -> "nx.DiGraph[str]":
        """Tensor names, with an edge from each to those computed from it."""
        dag: nx.DiGraph[str] = nx.DiGraph()
        dag.add_nodes_from(self.shapes)
        dag.add_edges_from((name, node.name) for node in self.nodes for name in node.inputs)
        return dag

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {port.tensor: port.stored_shape for port in self.inputs} | {n.name: n.shape for n in self.nodes}

    @cached_property
    def named(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def output_tensors(self) -> frozenset[str]:
        return frozenset(port.tensor for port in self.outputs)

    @cached_property
    def is_quantized(self) -> bool:
        """Whether the model brought quantisation of its own."""
        return any(node.grid or (node.weight_format and not is_fixed(node.op)) for node in self.nodes)

    @property
    def macs(self) -> int:
        return sum(node.macs for node in self.nodes)

    def readers(self, tensor: str) -> list[Node]:
        return [self.named[name] for name in self.dag.successors(tensor)]

    def only_reader(self, tensor: str) -> Node | None:
        """The one node that reads a tensor, if nothing else needs it."""
        return (
            self.readers(tensor)[0] if self.dag.out_degree(tensor) == 1 and tensor not in self.output_tensors else None
        )

    @cached_property
    def last_reads(self) -> dict[str, list[str]]:
        """For each node, the tensors that no later node reads."""
        last = {name: node.name for node in self.nodes for name in node.inputs}
        return {node.name: [name for name in set(node.inputs) if last[name] == node.name] for node in self.nodes}
