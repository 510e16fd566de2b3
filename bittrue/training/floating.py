"""Training an ONNX model's convolutions in floating point. It runs the Graph, so any model that imports will do."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import networkx as nx
import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional

from bittrue.graphs import evaluate
from bittrue.graphs.convolutions import Convolution
from bittrue.graphs.graph import Function, Graph, Node
from bittrue.graphs.importer.builder import numbered
from bittrue.graphs.ops import Array, Conv, Move, Pool, Product, Sum, Transform, Window
from bittrue.graphs.progress import notify, progress
from bittrue.training.windows import convolve, pool

Lesson = Callable[[Array], tuple[dict[str, Array], dict[str, Array]]]
"""For some indices, the raw samples and the outputs that are wanted, ahead of any Softmax and in the model's layout."""

_BATCH, _BATCH_OUTPUTS, _BATCH_VALUES = 32, 2**11, 2**25
_CHUNK_VALUES = 2**21
_WARM_UP = 0.1
_BIAS_REACH = 0.1  # of the size of the layer's outputs
_TEMPERATURE = 2.0
_NUDGE = 1e-4


@dataclass(frozen=True)
class Schedule:
    """`learning_rate` is a share of the size of each layer's weights."""

    epochs: int
    learning_rate: float
    seed: int
    threads: int


class Network:
    """A Graph with no rewrites, on (samples, height, width, channels). Its `layers` learn, in ONNX's own layout."""

    def __init__(self, graph: Graph, layers: Sequence[Convolution]) -> None:
        self.graph, self.layers = graph, {layer.node.name: layer for layer in layers}
        self.parameters = {
            name: (_tensor(layer.weights).requires_grad_(), _tensor(layer.bias).requires_grad_())
            for name, layer in self.layers.items()
        }
        after = {name for level in nx.bfs_layers(graph.dag, list(self.layers)) for name in level}
        self._front = replace(graph, nodes=tuple(node for node in graph.nodes if node.name not in after))
        self._rest = [(node, self._primitive(node)) for node in graph.nodes if node.name in after]
        self._handed = ({name for node, _ in self._rest for name in node.inputs} | graph.output_tensors) - after

    def front(self, samples: Mapping[str, Array]) -> dict[str, Tensor]:
        """The tensors that no learning changes. Dense layers there are far quicker on many samples at once."""
        return {name: _tensor(x) for name, x in evaluate.collect(self._front, samples, self._handed).items()}

    def __call__(self, front: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = dict(front)
        for node, primitive in self._rest:
            y = primitive(*(values[name] for name in node.inputs))
            if node.is_scaled and node.name not in self.layers:
                y = torch.addcmul(_tensor(node.offset), y, _tensor(node.gain))
            if node.is_clipped:
                y = y.relu() if (node.low, node.high) == (0, math.inf) else y.clamp(node.low, node.high)
            values[node.name] = y
        return values

    def _primitive(self, node: Node) -> Callable[..., Tensor]:
        match op := node.op:
            case Conv(_, window, groups) if layer := self.layers.get(node.name):
                origins = [torch.from_numpy(np.array(a)) for a in (layer.weight_origin, layer.bias_origin)]

                def learning(x: Tensor) -> Tensor:
                    weights, bias = map(_pick, (p[None] for p in self.parameters[node.name]), origins)
                    return _convolve(x, weights[0], bias[0], window, groups)

                return learning
            case Conv(weights, window, groups):
                return functools.partial(_convolve, weights=_tensor(weights), bias=None, window=window, groups=groups)
            case Pool():
                return lambda x: pool(x.movedim(3, 1), op).movedim(1, 3)
            case Sum(gains):
                return lambda *terms: functools.reduce(
                    torch.add, (x if (g == 1).all() else x * _tensor(g) for x, g in zip(terms, gains, strict=True))
                )
            case Product():
                return torch.mul
            case Function(_, function):
                return functools.partial(_apply, function)
            case Transform(axis=axis, matrix=matrix):
                return lambda x: (x.movedim(axis + 1, 3) @ _tensor(matrix.T)).movedim(3, axis + 1)
            case Move():
                return _mover(op, [self.graph.shapes[name] for name in node.inputs])
        raise AssertionError(f"only a rewrite makes a {type(op).__name__}")


def train(
    graph: Graph,
    layers: Sequence[Convolution],
    lesson: Lesson,
    training: Array,
    validation: Array,
    schedule: Schedule,
    classifies: bool,
) -> tuple[list[tuple[Array, Array]], int]:
    """Each layer's weights and bias after the epoch that did best on `validation`, which is 0 if none helped."""
    threads_before = torch.get_num_threads()
    try:
        with threadpool_limits(1, "blas"):  # idle BLAS threads would spin against PyTorch's
            torch.set_num_threads(schedule.threads)
            return _Trainer(Network(graph, layers), lesson, classifies).run(training, validation, schedule)
    finally:
        torch.set_num_threads(threads_before)


class _Trainer:
    def __init__(self, network: Network, lesson: Lesson, classifies: bool) -> None:
        self.network, self.lesson, self.classifies, graph = network, lesson, classifies, network.graph
        outputs, values = (
            sum(math.prod(graph.shapes[n]) for n in names) for names in (graph.output_tensors, graph.shapes)
        )
        # One image of outputs says as much as a batch of labels.
        self.batch = max(1, min(_BATCH, _BATCH_OUTPUTS // outputs, _BATCH_VALUES // values))
        ports = outputs + sum(math.prod(port.shape) for port in graph.inputs)
        self.chunk = self.batch * max(1, min(_CHUNK_VALUES // ports, 16 * _BATCH_VALUES // values) // self.batch)

    def run(self, training: Array, validation: Array, schedule: Schedule) -> tuple[list[tuple[Array, Array]], int]:
        rng, optimizer = np.random.default_rng([schedule.seed, 3]), self._optimizer(training)
        best, least, best_epoch = self._weights(), self._validate(validation), 0
        steps = schedule.epochs * math.ceil(len(training) / self.batch)
        shares = iter((np.arange(steps) + 0.5) / steps)
        for epoch in range(1, schedule.epochs + 1):
            with progress(f"Training, epoch {epoch} of {schedule.epochs}", len(training)) as advance:
                for losses in self._losses(rng.permutation(training)):
                    share = next(shares)
                    rate = schedule.learning_rate * min(share / _WARM_UP, 1) * (1 + math.cos(math.pi * share)) / 2
                    for group in optimizer.param_groups:
                        group["lr"] = rate * group["reach"]
                    optimizer.zero_grad()
                    if losses.requires_grad and losses.isfinite().all():
                        losses.mean().backward()  # type: ignore[no-untyped-call]
                        optimizer.step()
                    advance(len(losses))
            loss = self._validate(validation)
            notify(f"Epoch {epoch} of {schedule.epochs}: the validation loss is {loss:.4g}. The best was {least:.4g}.")
            if loss < least:
                best, least, best_epoch = self._weights(), loss, epoch
        return best, best_epoch

    @torch.no_grad()
    def _optimizer(self, training: Array) -> torch.optim.Optimizer:
        """Steps in proportion to each layer's own numbers, so that one rate suits layers of any scale."""
        few = training[:: max(len(training) // max(self.batch, 4), 1)]
        values = self.network(self.network.front(self.lesson(few)[0]))
        groups: list[dict[str, Any]] = []
        for name, (weights, bias) in self.network.parameters.items():
            groups += [
                {"params": [weights], "reach": weights.square().mean().sqrt().item()},
                {"params": [bias], "reach": values[name].square().mean().sqrt().item() * _BIAS_REACH},
            ]
        return torch.optim.Adam(groups)

    def _weights(self) -> list[tuple[Array, Array]]:
        return [(w.detach().numpy().copy(), b.detach().numpy().copy()) for w, b in self.network.parameters.values()]

    @torch.no_grad()
    def _validate(self, indices: Array) -> float:
        return torch.cat(list(self._losses(indices))).mean().item()

    def _losses(self, indices: Array) -> Iterator[Tensor]:
        """Each sample's, batch by batch."""
        ports = self.network.graph.outputs
        for start in range(0, len(indices), self.chunk):
            part = indices[start : start + self.chunk]
            samples, outputs = self.lesson(np.sort(part))
            front = self.network.front(samples)
            wanted = [_tensor(port.store(outputs[port.name])).flatten(1) for port in ports]
            for rows in torch.split(torch.from_numpy(part.argsort().argsort()), self.batch):
                values = self.network({name: x[rows] for name, x in front.items()})
                losses = (
                    _loss(values[port.tensor].flatten(1), meant[rows], self.classifies and port is ports[0])
                    for port, meant in zip(ports, wanted, strict=True)
                )
                yield functools.reduce(torch.add, losses)


def _loss(outputs: Tensor, wanted: Tensor, classifies: bool) -> Tensor:
    if classifies:
        ours, theirs = (functional.log_softmax(scores / _TEMPERATURE, dim=1) for scores in (outputs, wanted))
        return functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(dim=1)
    # In dB, as PSNR is. A few outputs can be right by chance, so they are pooled over the batch.
    errors = (outputs - wanted).square().mean(dim=1)
    errors = errors if outputs.shape[1] >= _BATCH_OUTPUTS else errors.mean().expand(len(errors))
    return 10 * torch.log10(errors + 1e-10 * wanted.square().mean() + 1e-30)


def _tensor(array: Array) -> Tensor:
    return torch.from_numpy(np.array(array, np.float32, order="C"))


def _convolve(x: Tensor, weights: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    return convolve(x.movedim(3, 1), weights.movedim(3, 1), bias, window, groups).movedim(1, 3)


def _apply(function: Callable[[Array], Array], x: Tensor) -> Tensor:
    """A NumPy function, with its slope by central differences."""
    at = x.detach().numpy().astype(np.float64)
    with np.errstate(all="ignore"):
        slope = (function(at + _NUDGE) - function(at - _NUDGE)) / (2 * _NUDGE)
        return _tensor(function(at)) + _tensor(np.nan_to_num(slope, posinf=0, neginf=0)) * (x - x.detach())


def _pick(values: Tensor, index: Tensor) -> Tensor:
    """Each sample's values at `index`, counted from 1. Index 0 is a zero."""
    flat = functional.pad(values.flatten(1), (1, 0))
    return flat.index_select(1, index.ravel()).reshape(len(values), *index.shape)


def _mover(move: Move, shapes: Sequence[tuple[int, int, int]]) -> Callable[..., Tensor]:
    sizes = list(map(math.prod, shapes))
    index = move.index(sizes)
    if {shape[:2] for shape in shapes} == {move.shape[:2]}:
        parts = [numbered(shape) + first for shape, first in zip(shapes, np.cumsum([0, *sizes]), strict=False)]
        if np.array_equal(index, np.concatenate(parts, axis=2)):  # the usual case, and far quicker
            return lambda *inputs: torch.cat(inputs, dim=3)
    return lambda *inputs: _pick(torch.cat([x.flatten(1) for x in inputs], dim=1), torch.from_numpy(index))
