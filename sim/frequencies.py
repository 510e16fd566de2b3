"""A power of two for each frequency, so that all of them fill the one format in which they reach the 1x1 mix.

Low frequencies are far larger than high ones. The scale is a shift in the transform's requantiser, and the Shrink after
the mix takes it back.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bittrue.graphs import evaluate
from bittrue.graphs.graph import Graph
from bittrue.graphs.ops import Array, Shrink, Transform, compact
from bittrue.graphs.samples import batches
from bittrue.graphs.spectra import is_mix, reach_only_shrinks, with_inputs_scaled

_SAMPLES = 128
_MOST_SHIFT = 12
_OUTLIER = 1.25  # so far may a frequency's largest value pass its power of two


def level_frequencies(graph: Graph, samples: Mapping[str, Array]) -> Graph:
    free = reach_only_shrinks(graph)
    peaks = {
        node.name: np.zeros((*node.shape[:2], 1))
        for node in graph.nodes
        if isinstance(node.op, Transform) and node.name in free
        if all(
            is_mix(mix) and all(isinstance(r.op, Shrink) for r in graph.readers(mix.name))
            for mix in graph.readers(node.name)
        )
    }
    if not peaks:
        return graph
    for part in batches({name: x[:_SAMPLES] for name, x in samples.items()}, evaluate.batch_size(graph)):
        for name, values in evaluate.trace(graph, part, np.float64):
            if name in peaks:
                peaks[name] = np.fmax(peaks[name], np.abs(values).max(axis=0).max(axis=2, keepdims=True))
    nodes = []
    scales: dict[str, Array] = {}
    for node in graph.nodes:
        if node.name in peaks:
            exponents = np.frexp(peaks[node.name].clip(min=peaks[node.name].max() / 2**_MOST_SHIFT) / _OUTLIER)[1]
            scale = np.ldexp(1.0, exponents - int(np.median(exponents)))
            scales |= dict.fromkeys((mix.name for mix in graph.readers(node.name)), scale)
            node = replace(node, gain=compact(node.gain / scale))
        elif isinstance(node.op, Shrink):
            factors = [scales.get(name, np.ones((1, 1, 1))) for name in node.inputs]
            node = replace(node, op=with_inputs_scaled(node.op, factors))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
