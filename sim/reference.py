"""The float reference: the user's own file under onnxruntime, which therefore also checks the importer."""

from collections.abc import Mapping

import numpy as np
import onnx

from bittrue.graphs import evaluate
from bittrue.graphs.errors import InputError
from bittrue.graphs.graph import Graph
from bittrue.graphs.importer import Model
from bittrue.graphs.importer.runtime import RUNTIME_ERRORS, open_session
from bittrue.graphs.importer.values import INTEGERS, type_name
from bittrue.graphs.ops import Array
from bittrue.graphs.preprocessing import Preprocessing
from bittrue.graphs.samples import batches, count_samples

_CHECKED_SAMPLES = 3
_BATCH_FACTOR = 4  # onnxruntime likes somewhat larger batches than NumPy does


class Reference:
    """`samples` are a few on which to compare the Graph with the file. `note` says if the file could not be run."""

    def __init__(
        self, model: Model, graph: Graph, preprocessing: Preprocessing, samples: Mapping[str, Array], threads: int
    ) -> None:
        self.model, self.graph, self.preprocessing = model, graph, preprocessing
        self.note: str | None = None
        self._batch = model.batch or 1
        few = {name: x[:_CHECKED_SAMPLES] for name, x in samples.items()}
        proto = onnx.ModelProto()
        proto.CopyFrom(model.proto)
        del proto.graph.value_info[:]  # stale shapes, and repeated node names, would only make onnxruntime refuse it
        for node in proto.graph.node:
            node.name = ""
        try:
            # Its fused integer kernels saturate on some CPUs, which is not what a quantised model means.
            self._session = open_session(proto, threads, optimize=not graph.is_quantized)
            alone = self.run(few)
        except (*RUNTIME_ERRORS, RuntimeError) as error:  # type: ignore[misc]
            self._session, self._batch = None, evaluate.batch_size(graph)
            why = "" if graph.is_quantized else f" ({str(error).strip().splitlines()[0]})"
            self.note = (
                f"onnxruntime cannot run this model{why}, so the float figures come from bittrue's reading of it."
            )
            return
        if not graph.is_quantized:
            self._check_import(few, alone)
        if not model.batch and count_samples(few) > 1:
            self._try_batches(few, alone)

    def run(self, samples: Mapping[str, Array]) -> dict[str, Array]:
        """The model's outputs by name, from raw samples by input name."""
        parts = list(map(self._run_batch, batches(samples, self._batch)))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _run_batch(self, samples: Mapping[str, Array]) -> dict[str, Array]:
        if self._session is None:
            return evaluate.run(self.graph, samples)
        count, feeds = count_samples(samples), {}
        for source, port in zip(self.model.inputs, self.graph.inputs, strict=True):
            values = self.preprocessing.apply(samples[port.name], port)
            if codes := INTEGERS.get(source.dtype):
                fitted = np.rint(values).clip(codes.low, codes.high)
                if (wrong := np.abs(fitted - values) > 1e-3).any():
                    raise InputError(
                        f"The input {port.name!r} is {type_name(source.dtype)}, but a preprocessed sample holds "
                        f"{values[wrong][0]:g}. Set --scale and --mean so that samples become its codes."
                    )
                values = fitted
            filled = values if count >= self.model.batch else values[np.arange(self.model.batch) % count]
            feeds[port.name] = np.ascontiguousarray(filled, onnx.helper.tensor_dtype_to_np_dtype(source.dtype))
        results = self._session.run([port.name for port in self.graph.outputs], feeds)
        rows = max(count, self.model.batch)
        for port, y in zip(self.graph.outputs, results, strict=True):
            if y.size != rows * np.prod(port.shape):
                raise self._disagreement(f"{port.name!r} has the shape {y.shape} there, and {port.shape} a sample here")
        return {
            port.name: y.reshape(rows, *port.shape)[:count].astype(np.float32)
            for port, y in zip(self.graph.outputs, results, strict=True)
        }

    def _check_import(self, samples: Mapping[str, Array], theirs: Mapping[str, Array]) -> None:
        last = evaluate.collect(self.graph, samples, self.graph.output_tensors)
        types = {tensor.data_type for tensor in self.model.proto.graph.initializer} | {
            i.dtype for i in self.model.inputs
        }
        tolerance = 0.05 if types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16} else 0.01
        for port in self.graph.outputs:
            error = _size(port.finish(last[port.tensor]) - theirs[port.name])
            # A Softmax magnifies the rounding errors of large inputs.
            allowed = tolerance * (_size(theirs[port.name]).max() + 1e-3 * _size(last[port.tensor])) + 1e-6
            if np.mean(error > allowed) > 0.5:
                raise self._disagreement(f"{port.name!r} differs by {error.max():.3g}")

    def _try_batches(self, samples: Mapping[str, Array], alone: Mapping[str, Array]) -> None:
        """A model may declare a free batch and yet work on one sample only."""
        self._batch = _BATCH_FACTOR * evaluate.batch_size(self.graph)
        try:
            together = self._run_batch(samples)
            works = all(_size(together[name] - y).max() <= 0.01 * _size(y).max() for name, y in alone.items())
        except (*RUNTIME_ERRORS, InputError):  # type: ignore[misc]
            works = False
        self._batch = self._batch if works else 1

    def _disagreement(self, how: str) -> InputError:
        return InputError(
            f"bittrue's reading of {self.model.name} does not compute what onnxruntime does: {how}. The model may mix "
            "the samples of a batch, or use a corner of ONNX on which runtimes disagree, such as pooling with "
            "auto_pad. "
            "Export it with a batch of one and explicit pads."
        )


def _size(values: Array) -> Array:
    """Each sample's root mean square."""
    return np.asarray(np.sqrt(np.square(values.reshape(len(values), -1), dtype=np.float64).mean(axis=1)))
