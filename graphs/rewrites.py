"""Rewrites: plain functions from a Graph to one that computes the same with fewer roundings to come."""

from dataclasses import replace

import networkx as nx
import numpy as np

from bittrue.graphs.graph import Function, Graph, Node
from bittrue.graphs.ops import Array, Conv, Pool, Sum, compact
from bittrue.graphs.spectra import crop_in_transforms, find_soft_thresholds, gather_scales


def simplify(graph: Graph) -> Graph:
    tidy = (drop_unused, fuse_into_producers)
    spectra = (find_soft_thresholds, crop_in_transforms, *tidy, gather_scales)
    for rewrite in (*tidy, *spectra, fuse_into_readers, drop_unused, clip_before_max_pools):
        graph = rewrite(graph)
    return graph


def drop_unused(graph: Graph) -> Graph:
    used = {
        name for layer in nx.bfs_layers(graph.dag.reverse(copy=False), list(graph.output_tensors)) for name in layer
    }
    return replace(graph, nodes=tuple(node for node in graph.nodes if node.name in used))


def fuse_into_producers(graph: Graph) -> Graph:
    """Make a bias, BatchNormalization, ReLU or quantiser part of the node before it."""
    nodes: dict[str, Node] = {}
    renamed: dict[str, str] = {}
    for original in graph.nodes:
        node = replace(original, inputs=tuple(renamed.get(name, name) for name in original.inputs))
        producer = nodes.get(node.inputs[0])
        if node.only_scales and producer and graph.only_reader(original.inputs[0]) and (fused := _then(producer, node)):
            renamed[node.name] = producer.name
            node = fused
        nodes[node.name] = node
    outputs = tuple(replace(port, tensor=renamed.get(port.tensor, port.tensor)) for port in graph.outputs)
    return Graph(graph.inputs, tuple(nodes.values()), outputs)


def fuse_into_readers(graph: Graph) -> Graph:
    """Let convolutions and sums read past a scale and offset per channel, such as the input's normalisation."""
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        for position, name in enumerate(node.inputs):
            before = nodes.get(name)
            linear = before and before.only_scales and not before.is_clipped and not before.grid
            if before and linear and before.gain.shape[:2] == before.offset.shape[:2] == (1, 1):
                node = _after(before, node, position) or node
        nodes[node.name] = node
    return replace(graph, nodes=tuple(nodes.values()))


def clip_before_max_pools(graph: Graph) -> Graph:
    """A ReLU commutes with a maximum. Ahead of it, it saves the producer a sign bit and a second rounding."""
    nodes = dict(graph.named)
    for name in reversed(graph.named):
        pool = nodes[name]
        producer = nodes.get(pool.inputs[0])
        movable = isinstance(pool.op, Pool) and pool.selects and pool.is_clipped and not pool.is_scaled
        if movable and producer and not producer.grid and graph.only_reader(producer.name):
            low, high = np.clip([producer.low, producer.high], pool.low, pool.high).tolist()
            nodes[producer.name] = replace(producer, low=low, high=high)
            nodes[name] = replace(pool, low=-np.inf, high=np.inf)
    return replace(graph, nodes=tuple(nodes.values()))


def _then(producer: Node, scaling: Node) -> Node | None:
    """One node for both, if there is one."""
    uniform = scaling.gain.size == scaling.offset.size == 1
    if (
        producer.grid
        or (isinstance(producer.op, Conv) and scaling.gain.shape[:2] != (1, 1))
        or (isinstance(producer.op, Function) and not uniform)
        or (producer.is_clipped and not (uniform and scaling.gain.item()))
    ):
        return None
    ends = np.array([producer.low, producer.high])
    if producer.is_clipped:
        ends = np.sort(ends * scaling.gain.item() + scaling.offset.item())
    low, high = ends.clip(scaling.low, scaling.high).tolist()
    gain, offset = compact(producer.gain * scaling.gain), compact(producer.offset * scaling.gain + scaling.offset)
    return replace(producer, gain=gain, offset=offset, low=low, high=high, grid=scaling.grid)


def _after(scaling: Node, reader: Node, position: int) -> Node | None:
    """`reader` with the scaling of one input taken into its constants, if it can be."""
    op, gain, input_gain = reader.op, reader.gain, reader.input_gain
    if isinstance(op, Sum):
        added = op.gains[position] * scaling.offset
        factors = np.ones((len(op.gains), scaling.gain.size))
        factors[position] = scaling.gain.ravel()
        op = Sum(op.gains * factors)
    elif isinstance(op, Conv) and (scaling.gain.size == 1 or not reader.weight_format):
        # Padding is zero after the scaling, so the offset's effect is smaller near the borders.
        added = _response(op, scaling) if scaling.offset.any() else np.zeros(1)
        input_gain *= 2.0 ** np.rint(np.log2(np.abs(scaling.gain).max() or 1)).item()
        if scaling.gain.size == 1:
            gain = gain * scaling.gain
        else:
            factors = scaling.gain.reshape(op.groups, 1, 1, -1).repeat(len(op.weights) // op.groups, axis=0)
            op = replace(op, weights=(op.weights * factors).astype(np.float32))
    else:
        return None
    inputs = (*reader.inputs[:position], scaling.inputs[0], *reader.inputs[position + 1 :])
    return replace(
        reader,
        op=op,
        inputs=inputs,
        gain=gain,
        offset=compact(reader.offset + added * reader.gain),
        input_gain=input_gain,
    )


def _response(conv: Conv, scaling: Node) -> Array:
    """The convolution of a plane of offsets. Equal borders must give equal bits, so each kind is computed once."""
    offsets = np.broadcast_to(scaling.offset.ravel(), scaling.shape[2]).reshape(conv.groups, -1)
    taps = np.einsum("oijc,oc->ijo", conv.weights, offsets.repeat(len(conv.weights) // conv.groups, axis=0))
    cells = [conv.window.cells(scaling.shape, axis) for axis in (0, 1)]
    (rows, row_kinds), (columns, column_kinds) = (
        np.unique((cells[axis] >= 0) & (cells[axis] < scaling.shape[axis]), axis=0, return_inverse=True)
        for axis in (0, 1)
    )
    return compact(np.einsum("ri,sj,ijo->rso", rows, columns, taps)[np.ix_(row_kinds, column_kinds)])
