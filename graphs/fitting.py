"""Fitting a bank of fixed filters to one convolution by least squares, and what the result costs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from bittrue.graphs.convolutions import Convolution, Patch, values_of
from bittrue.graphs.filter_banks import Bank, count_additions
from bittrue.graphs.importer import Model
from bittrue.graphs.importer.runtime import open_session
from bittrue.graphs.importer.table import Refusal
from bittrue.graphs.ops import MAX_TENSOR_SIZE, Array

_OPSET = 13
_EXACT = 1e-12  # of the kernels' energy
_RIDGE = 1e-3  # of the features' mean variance. It keeps the mix from large weights that cancel, which quantise badly.
_MOST_FEATURES = 2**13  # of one group, whose covariance then takes 512 MB


@dataclass(frozen=True)
class Cost:
    """Of one sample. `additions` are those of the fixed filters, which take no multiplier."""

    macs: int
    additions: int
    mix_first: bool

    @property
    def operations(self) -> int:
        return self.macs + self.additions


class Fit:
    """The mix starts as the closest to the kernels. After `observe`, it is the closest to the layer's outputs."""

    def __init__(self, layer: Convolution, bank: Bank, threads: int) -> None:
        self.layer, self.bank, self.threads = layer, bank, threads
        outputs, inputs = layer.y.shape[1], layer.x.shape[1]
        if len(bank.stencils) * max(layer.x.index.size, layer.y.index.size // outputs * inputs) > MAX_TENSOR_SIZE:
            raise Refusal(f"its {len(bank.stencils)} filters' responses would be past {MAX_TENSOR_SIZE:,} values")
        self.mix, self.missed = bank.project(layer.kernels)
        self.bias = layer.bias.astype(np.float64)
        orders = [False, True] if bank.can_mix_first and outputs < inputs else [False]
        self.cost = min(map(self._cost, orders), key=lambda cost: cost.operations)
        self._moments: Array | float = 0.0
        self._crossed: Array | float = 0.0

    @property
    def needs_samples(self) -> bool:
        return self.missed > _EXACT and self.mix[0].size <= _MOST_FEATURES

    def observe(self, tensors: dict[str, Array]) -> None:
        """Take in a batch of the original Graph's tensors."""
        [responses] = self._features.run(None, {self.layer.proto.input[0]: values_of(self.layer.x, tensors)})
        features, wanted = (
            np.moveaxis(a, 1, 0).reshape(self.layer.groups, a.shape[1] // self.layer.groups, -1)
            for a in (self._strided(responses), values_of(self.layer.y, tensors))
        )
        features = np.concatenate([features, np.ones_like(features[:, :1])], axis=1, dtype=np.float64)
        self._moments += features @ features.mT
        self._crossed += features @ wanted.mT

    def solve(self) -> None:
        """Move from the kernels' fit only as far as the samples ask, so what they do not show stays as it was."""
        groups, (outputs, inputs, filters) = self.layer.groups, self.mix.shape
        moments, crossed = (a / np.asarray(self._moments)[:, -1:, -1:] for a in (self._moments, self._crossed))
        mean, mean_wanted = moments[:, :-1, -1:], crossed[:, -1:]
        covariance, crossed = moments[:, :-1, :-1] - mean @ mean.mT, crossed[:, :-1] - mean @ mean_wanted
        power = np.trace(moments[:, :-1, :-1], axis1=1, axis2=2)
        ridge = (_RIDGE * np.trace(covariance, axis1=1, axis2=2) + 1e-9 * power + 1e-30) / (inputs * filters)
        mix = self.mix.swapaxes(1, 2).reshape(groups, outputs // groups, -1).mT
        damped = covariance + ridge[:, None, None] * np.eye(inputs * filters)
        mix = mix + np.linalg.solve(damped, crossed - covariance @ mix)
        self.mix = mix.mT.reshape(outputs, filters, inputs).swapaxes(1, 2)
        self.bias = (mean_wanted - mean.mT @ mix).ravel()

    def write(self, patch: Patch) -> Patch:
        return self._write(patch, self.cost.mix_first)

    def _write(self, patch: Patch, mix_first: bool) -> Patch:
        build = self.bank.mix_first if mix_first else self.bank.filter_first
        build(patch, self.layer.proto.input[0], self.mix, self.bias)
        patch.close()
        return patch

    def _cost(self, mix_first: bool) -> Cost:
        graph = Model(self._alone(self._write(self._patch(), mix_first), self.layer.proto.output[0])).graph()
        return Cost(graph.macs, count_additions(graph), mix_first)

    @cached_property
    def _features(self) -> onnxruntime.InferenceSession:
        patch = self._patch()
        output = patch.add("Identity", "features", [self.bank.features(patch, self.layer.proto.input[0])])
        return open_session(self._alone(patch, output), self.threads)

    def _strided(self, responses: Array) -> Array:
        down, across = self.bank.mix_stride
        return responses.reshape(*responses.shape[:2], -1, responses.shape[-1])[:, :, ::down, ::across]

    def _patch(self) -> Patch:
        return Patch(self.layer, _OPSET, {*self.layer.proto.input, *self.layer.proto.output}, onnx.TensorProto.FLOAT)

    def _alone(self, patch: Patch, output: str) -> onnx.ModelProto:
        """The patch as a model of its own."""
        shape: list[str | int] = ["samples", *self.layer.x.shape[1:]]
        x = helper.make_tensor_value_info(self.layer.proto.input[0], onnx.TensorProto.FLOAT, shape)
        y = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(patch.nodes, "layer", [x], [y], patch.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)])
