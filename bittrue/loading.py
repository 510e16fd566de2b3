"""Models and Programs from wherever a user has them, and samples to suit them."""

import os
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx

from bittrue.data import Data, Dataset, open_data
from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike
from bittrue.graphs.importer import Model
from bittrue.graphs.ops import Array
from bittrue.graphs.plan import Plan
from bittrue.graphs.preprocessing import Preprocessing
from bittrue.graphs.program import Program
from bittrue.graphs.program_file import is_program_file

if TYPE_CHECKING:
    import torch

Source: TypeAlias = "PathLike | onnx.ModelProto | torch.nn.Module | Model | Program"


def load(source: Source, example: Data | None = None) -> Any:
    """A Model from an ONNX file, a ModelProto or a PyTorch module, or a Program from a `.bt` file.

    Exporting a module takes `example` samples. Without them it comes back as it is, to be exported by the first call
    that is given data.
    """
    if _is_module(source) and example is None:
        return source
    loaded = open_source(source, example)
    if isinstance(loaded, Model) and not loaded.has_free_sizes:
        loaded.graph()  # so that what cannot be imported is refused now
    return loaded


def open_source(source: Source, example: Data | None = None) -> Model | Program:
    if isinstance(source, Model | Program):
        return source
    if isinstance(source, onnx.ModelProto):
        return Model(source)
    if isinstance(source, str | os.PathLike):
        is_program = Path(source).suffix.lower() == ".bt" or is_program_file(Path(source))
        return Program.load(source) if is_program else Model.read(source)
    if not _is_module(source):
        raise InputError(f"A {type(source).__name__} is not a model. Give a path, a ModelProto or a torch.nn.Module.")
    return Model(_export(source, example), type(source).__name__)


def read_data(data: Data, program: Program, limit: int | None = None) -> dict[str, Array]:
    """Raw samples by input name, at most `limit`, resized and cropped as the Program's were."""
    dataset = open_for(data, program, Plan.parse(program.plan).preprocessing)
    return dataset.samples(dataset.leading(limit))


def open_for(
    data: Data,
    model: Model | Program,
    preprocessing: Preprocessing,
    labels: PathLike | Array | None = None,
    *,
    training: bool = False,
) -> Dataset:
    ports = [i.port for i in model.inputs] if isinstance(model, Program) else [i.port() for i in model.inputs]
    return open_data(data, ports, preprocessing, labels, training=training)


def _is_module(source: object) -> bool:
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def _export(module: Any, example: Data | None) -> onnx.ModelProto:
    import torch

    example = example[0] if isinstance(example, tuple) else example
    if example is None or isinstance(example, str | os.PathLike):
        raise InputError("A PyTorch module needs arrays to show its input's shape. Use bittrue.load(module, samples).")
    named = example if isinstance(example, Mapping) else {"x": example}
    like = next(module.parameters(), torch.zeros(()))
    # Two samples, since the exporter takes a batch of one to be fixed.
    arguments = tuple(torch.zeros(2, *np.shape(samples)[1:]).to(like) for samples in named.values())
    modes = {part: part.training for part in module.modules()}
    try:
        with warnings.catch_warnings(action="ignore"):
            exported = torch.onnx.export(
                module.eval(),
                arguments,
                input_names=list(named),
                dynamic_shapes=[{0: torch.export.Dim.AUTO}] * len(arguments),
                dynamo=True,
                verbose=False,
            )
    except (RuntimeError, ImportError) as error:
        raise InputError(
            f"PyTorch cannot export {type(module).__name__} for samples of shape "
            f"{[tuple(x.shape[1:]) for x in arguments]}: "
            f"{str(error.__cause__ or error).splitlines()[0]} Check the samples, or export the module yourself."
        ) from error
    finally:
        for part, training in modes.items():
            part.training = training
    assert exported is not None
    return exported.model_proto
