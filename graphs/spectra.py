"""Rewrites that bring a transform-domain layer down to two transforms, a 1x1 mix for each branch, one Shrink, and two
inverse transforms.

A scale for each frequency commutes with the mix, and `shrink(a * z, t) = a * shrink(z, t / |a|)`. So the layer's own
scales and those of its normalisation all end up in the Shrink, and the transforms are left with powers of two.
"""

from dataclasses import replace

import numpy as np

from bittrue.graphs.graph import Function, Graph, Node
from bittrue.graphs.ops import Array, Conv, Move, Product, Shrink, Sum, Transform, Window, compact

_ONE = np.ones((1, 1, 1))
_COPY = Sum(np.ones((1, 1)))


def find_soft_thresholds(graph: Graph) -> Graph:
    """They are spelt `sign(z) * relu(|z| - t)`, `relu(z - t) - relu(-z - t)` or `z - clamp(z, -t, t)`.

    A sum of several becomes one Shrink.
    """
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        makers = [nodes[name] for name in node.inputs if name in nodes]
        if len(makers) == len(node.inputs) == 2 and (found := _spelt_out(node, makers, nodes)):
            z, offset = found
            thresholds = np.broadcast_to(-offset[..., 0], (1, *node.shape[:2])).copy()
            node = replace(node, op=Shrink(np.ones_like(thresholds), thresholds), inputs=(z,))
        elif isinstance(node.op, Sum) and node.op.gains.shape == (len(makers), 1) and len(makers) == len(node.inputs):
            terms = [(m, m.op) for m in makers if isinstance(m.op, Shrink) and _is_linear(m) and m.gain.shape[2] == 1]
            if len(terms) == len(makers) > 1 and all(graph.only_reader(maker.name) for maker in makers):
                gains = [op.gains * m.gain[..., 0] * gain for (m, op), gain in zip(terms, node.op.gains, strict=True)]
                joined = Shrink(np.concatenate(gains), np.concatenate([op.thresholds for _, op in terms]))
                node = replace(node, op=joined, inputs=tuple(name for maker in makers for name in maker.inputs))
        nodes[node.name] = node
    return replace(graph, nodes=tuple(nodes.values()))


def _spelt_out(node: Node, makers: list[Node], nodes: dict[str, Node]) -> tuple[str, Array] | None:
    """z, and minus the thresholds."""
    for first, second in (makers, makers[::-1]):
        offset = second.offset
        if not _is_relu(second) or offset.shape[2] > 1 or offset.max() > 0:
            continue
        if isinstance(node.op, Product) and _is_call(first, "Sign") and _is_plain(first) and (second.gain == 1).all():
            size = nodes.get(second.inputs[0]) if second.only_scales else second
            if size and _is_call(size, "Abs") and (size is second or _is_plain(size)) and size.inputs == first.inputs:
                return first.inputs[0], offset
        if isinstance(node.op, Sum) and first is makers[0] and node.op.gains.tolist() == [[1], [-1]]:
            opposed = (first.gain == 1).all() and (second.gain == -1).all() and np.array_equal(first.offset, offset)
            if (
                opposed
                and first.only_scales
                and second.only_scales
                and _is_relu(first)
                and first.inputs == second.inputs
            ):
                return first.inputs[0], offset
    return _less_its_clamp(node, nodes)


def _less_its_clamp(node: Node, nodes: dict[str, Node]) -> tuple[str, Array] | None:
    """Limits for each frequency make the clamp a chain of offsets and clips."""
    (z, name), chain = node.inputs, []
    while name != z and (link := nodes.get(name)) and link.only_scales and (link.gain == 1).all() and not link.grid:
        chain.append(link)
        [name] = link.inputs
    offset, low, high = 0 * _ONE, -np.inf * _ONE, np.inf * _ONE
    for link in reversed(chain):
        offset = offset + link.offset
        low, high = ((end + link.offset).clip(link.low, link.high) for end in (low, high))
    subtracts = name == z and isinstance(node.op, Sum) and node.op.gains.tolist() == [[1], [-1]] and not offset.any()
    return (z, low) if subtracts and low.shape[2] == 1 and np.isfinite(low).all() and (low == -high).all() else None


def crop_in_transforms(graph: Graph) -> Graph:
    """Let inverse transforms leave out what a Move would crop from their result."""
    nodes = dict(graph.named)
    for move in graph.nodes:
        last = nodes.get(move.inputs[0])
        first = last and nodes.get(last.inputs[0])
        if not (isinstance(move.op, Move) and len(move.inputs) == 1 and first and last):
            continue
        height, width, _ = move.shape
        axes = {n.op.axis for n in (first, last) if _is_inverse(n) and isinstance(n.op, Transform)}
        if len(axes) < 2 or not all(graph.only_reader(node.name) for node in (first, last)):
            continue
        size = int(np.prod(last.shape))
        if np.array_equal(move.op.index([size]), np.arange(1, size + 1).reshape(last.shape)[:height, :width]):
            shape = nodes[first.inputs[0]].shape if first.inputs[0] in nodes else graph.shapes[first.inputs[0]]
            for node in (first, last):
                assert isinstance(node.op, Transform)
                op = replace(node.op, matrix=node.op.matrix[: move.shape[node.op.axis]])
                shape = op.output_shape([shape])
                gain, offset = (constant[: shape[0], : shape[1]] for constant in (node.gain, node.offset))
                nodes[node.name] = replace(node, op=op, shape=shape, gain=gain, offset=offset)
            nodes[move.name] = replace(move, op=_COPY)
    return replace(graph, nodes=tuple(nodes.values()))


def _columns_first(graph: Graph) -> Graph:
    """A transform down the columns keeps a whole frame, so it goes first, while the values are still narrow."""
    nodes = dict(graph.named)
    for first in graph.nodes:
        second = graph.only_reader(first.name)
        if second and _is_forward(first) and _is_forward(second) and _is_linear(first) and first.gain.size == 1:
            rows, columns = nodes[first.name].op, second.op
            if isinstance(rows, Transform) and isinstance(columns, Transform) and (rows.axis, columns.axis) == (1, 0):
                given = nodes[first.inputs[0]].shape if first.inputs[0] in nodes else graph.shapes[first.inputs[0]]
                nodes[first.name] = replace(first, op=columns, shape=columns.output_shape([given]))
                nodes[second.name] = replace(second, op=rows)
    return replace(graph, nodes=tuple(nodes.values()))


def gather_scales(graph: Graph) -> Graph:
    return _columns_first(_scales_backward(_scales_forward(graph)))


def reach_only_shrinks(graph: Graph) -> set[str]:
    """Tensors that reach nothing but Shrinks, by way of forward transforms, mixes and scales for each frequency."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        passes = is_mix(node) or ((node.only_scales or _is_forward(node)) and node.gain.shape[2] == 1)
        is_linear = passes and _is_linear(node) and node.name not in graph.output_tensors
        if is_linear and all(isinstance(r.op, Shrink) or r.name in found for r in graph.readers(node.name)):
            found.add(node.name)
    return found


def is_mix(node: Node) -> bool:
    return isinstance(node.op, Conv) and node.op.window == Window()


def with_inputs_scaled(shrink: Shrink, scales: list[Array]) -> Shrink:
    """The one that takes its inputs before they are multiplied by `scales`, which are (height, width, 1) or less."""
    factors = np.stack([np.broadcast_to(scale[..., 0], shrink.gains.shape[1:]) for scale in scales])
    return Shrink(shrink.gains * factors, shrink.thresholds / np.where(factors == 0, 1, np.abs(factors)))


def _scales_forward(graph: Graph) -> Graph:
    free, nodes = reach_only_shrinks(graph), []
    owed: dict[str, Array] = {}  # what a tensor has yet to be multiplied by
    same: dict[str, str] = {}
    for node in graph.nodes:
        scales = [owed.get(name, _ONE) for name in node.inputs]
        node = replace(node, inputs=tuple(same.get(name, name) for name in node.inputs))
        if isinstance(node.op, Shrink):
            node = replace(node, op=with_inputs_scaled(node.op, scales))
        elif node.name in free:
            own = node.gain if is_mix(node) else _ONE if node.only_scales else _unit_gain(node)
            rest = scales[0] if is_mix(node) else compact(scales[0] * node.gain / own)
            if _crosses_no_transform(graph, node, rest):
                owed[node.name], node = rest, replace(node, gain=own)
                if node.only_scales:
                    same[node.name] = node.inputs[0]
                    continue
            else:
                node = replace(node, gain=compact(own * rest))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _crosses_no_transform(graph: Graph, node: Node, scale: Array) -> bool:
    """Whether a scale is uniform along every axis that is still to be transformed."""
    return all(
        isinstance(reader.op, Shrink)
        or (
            not (isinstance(reader.op, Transform) and scale.shape[reader.op.axis] > 1)
            and _crosses_no_transform(graph, reader, scale)
        )
        for reader in graph.readers(node.name)
    )


def _scales_backward(graph: Graph) -> Graph:
    nodes = dict(graph.named)
    for name in reversed(graph.named):
        node = nodes[name]
        maker = nodes.get(node.inputs[0])
        if isinstance(node.op, Shrink) and node.gain.shape[2] == 1:
            nodes[name] = replace(node, op=replace(node.op, gains=node.op.gains * node.gain[..., 0]), gain=_ONE)
        elif maker and _is_inverse(node) and (_is_inverse(maker) or isinstance(maker.op, Shrink)):
            assert isinstance(node.op, Transform)
            commutes = node.gain.shape[node.op.axis] == node.gain.shape[2] == 1
            if commutes and _is_linear(maker) and graph.only_reader(maker.name):
                nodes[name] = replace(node, gain=_unit_gain(node))
                nodes[maker.name] = replace(maker, gain=compact(maker.gain * node.gain / _unit_gain(node)))
    return replace(graph, nodes=tuple(nodes.values()))


def _unit_gain(node: Node) -> Array:
    """The power of two at which a transform about keeps the size of its values."""
    assert isinstance(node.op, Transform)
    energy = np.square(node.op.matrix, dtype=np.float64).sum(axis=1).mean()
    return np.asarray(_ONE * 2.0 ** -np.floor(np.log2(energy) / 2 + 0.4))


def _is_forward(node: Node) -> bool:
    return isinstance(node.op, Transform) and not node.op.inverse


def _is_inverse(node: Node) -> bool:
    return isinstance(node.op, Transform) and node.op.inverse


def _is_call(node: Node, function: str) -> bool:
    return isinstance(node.op, Function) and node.op.name == function


def _is_linear(node: Node) -> bool:
    return not (node.is_clipped or node.grid or node.offset.any())


def _is_plain(node: Node) -> bool:
    return _is_linear(node) and not node.is_scaled


def _is_relu(node: Node) -> bool:
    return (node.low, node.high) == (0, np.inf) and not node.grid
