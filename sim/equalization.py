"""Cross-layer equalisation: a channel that one layer makes small, and the next weighs heavily, is rescaled in both.

A ReLU, a maximum and an average all commute with a positive scale for each channel, so the network computes the same.
Channels then share one activation format better, and the weights of one output share their scale better.
"""

from dataclasses import replace

import numpy as np

from bittrue.graphs.graph import Graph, Node
from bittrue.graphs.ops import Conv, Pool, compact
from bittrue.sim.calibration import Calibration

_MOST = 16.0


def pairs(graph: Graph) -> list[tuple[Node, Node]]:
    """Float convolutions with nothing between them but what commutes."""
    found = []
    for first in graph.nodes:
        node: Node | None = first
        while node and (node is first or (isinstance(node.op, Pool) and not node.offset.any())) and _commutes(node):
            node = graph.only_reader(node.name)
        if node and node is not first and all(isinstance(n.op, Conv) and not n.weight_format for n in (first, node)):
            found.append((first, node))
    return found


def equalize(calibration: Calibration) -> Graph:
    nodes = dict(calibration.graph.named)
    for first, second in ((nodes[a.name], nodes[b.name]) for a, b in pairs(calibration.graph)):
        conv = second.op
        assert isinstance(conv, Conv)
        weights = second.scaled_weights.reshape(conv.groups, -1, *conv.weights.shape[1:])
        rows = weights / (np.sqrt(np.square(weights).mean(axis=(2, 3, 4), keepdims=True)) + 1e-30)
        weight, size = np.sqrt(np.square(rows).mean(axis=(1, 2, 3))).ravel(), calibration.spreads[second.inputs[0]].rms
        alive = (weight > 1e-6) & (size > 1e-6 * size.max())
        if alive.any():
            # Each channel ends with values and weights of the same relative size. The largest values stay as they are.
            scales = np.sqrt(np.divide(weight, size, out=np.ones_like(size), where=alive))
            scales = np.where(alive, scales * size[alive].max() / (scales * size)[alive].max(), 1).clip(
                1 / _MOST, _MOST
            )
            inverse = (1 / scales).reshape(conv.groups, 1, 1, -1).repeat(len(conv.weights) // conv.groups, axis=0)
            nodes[first.name] = replace(first, gain=compact(first.gain * scales), offset=compact(first.offset * scales))
            nodes[second.name] = replace(second, op=replace(conv, weights=(conv.weights * inverse).astype(np.float32)))
    return _levelled(replace(calibration.graph, nodes=tuple(nodes.values())))


def _levelled(graph: Graph) -> Graph:
    """Bring the weights of whole layers in a chain to one size, for the sake of formats that they share.

    The factors are powers of two, so they change nothing for formats with a scale of their own.
    """
    nodes, following = dict(graph.named), {first.name: second.name for first, second in pairs(graph)}
    for head in following.keys() - following.values():
        chain = [head]
        while chain[-1] in following:
            chain.append(following[chain[-1]])
        sizes = np.log2([_weight_size(nodes[name]) for name in chain])
        outputs = 2.0 ** np.rint(np.cumsum(sizes.mean() - sizes).clip(-20, 20))
        outputs[-1] = 1
        for name, before, after in zip(chain, [1, *outputs], outputs, strict=False):
            nodes[name] = replace(
                nodes[name], gain=nodes[name].gain * after / before, offset=nodes[name].offset * after
            )
    return replace(graph, nodes=tuple(nodes.values()))


def _weight_size(node: Node) -> float:
    return float(np.abs(node.scaled_weights).mean() / node.input_gain) or 1.0


def _commutes(node: Node) -> bool:
    return not node.grid and node.low in (0, -np.inf) and node.high in (0, np.inf)
