"""What an ONNX value is during import: a constant, or a view of tensors of the Graph."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from bittrue.graphs.formats import Fixed, Format
from bittrue.graphs.importer.table import Refusal
from bittrue.graphs.ops import Array
from bittrue.graphs.ports import Softmax

MAX_CONSTANT_SIZE = 2**28
"""Values in all of a model's constants: twice those of VGG-16."""

FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
INTEGERS = {
    getattr(TensorProto, f"{'' if signed else 'U'}INT{bits}"): Fixed(min(bits, 32), signed)
    for bits in (4, 8, 16, 32, 64)
    for signed in (False, True)
}


@dataclass(frozen=True, eq=False)
class Constant:
    """Known at import. Where the model quantised it, `codes` holds the integers, all within `format`."""

    value: Array
    dtype: int = TensorProto.FLOAT
    codes: Array | None = None
    format: Format | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape


@dataclass(frozen=True, eq=False)
class Activation:
    """Computed from the input, for a batch of one.

    `index` has the ONNX shape, and says where each value is among `tensors`, laid end to end and counted from 1;
    0 stands for a zero. Moving data only rearranges the index, so no layout can be lost track of, and a Move enters
    the Graph only where an operator needs an order that the storage does not have.
    """

    tensors: tuple[str, ...]
    index: Array
    dtype: int = TensorProto.FLOAT
    coding: tuple[float, int] | None = None
    """After QuantizeLinear the tensors keep real values, and the ONNX value is `real / scale + zero point`."""
    softmax: Softmax | None = None
    groups: Array | None = None
    """After a Softmax the tensors keep its input, and this numbers the sets of values that it normalises."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape


Value = Constant | Activation


def constant(value: Value | None, role: str, default: float | None = None) -> Array:
    """The numbers of an input that must not depend on the data."""
    if value is None and default is not None:
        return np.array(default)
    if not isinstance(value, Constant):
        raise Refusal(f"its input {role} must be a constant", role)
    if value.value.dtype.kind == "f" and np.isnan(value.value).any():
        raise Refusal(f"its input {role} holds NaN", role)
    return value.value


def scalar(value: Value | None, role: str, default: float | None = None) -> float:
    numbers = np.unique(constant(value, role, default))
    if numbers.size != 1:
        raise Refusal(f"its input {role} must be one number", role)
    return float(numbers[0])


def activation(value: Value, role: str) -> Activation:
    if not isinstance(value, Activation):
        raise Refusal(f"its input {role} is constant while another depends on the data", role)
    return value


def type_name(dtype: int) -> str:
    return TensorProto.DataType.Name(dtype).lower() if dtype in TensorProto.DataType.values() else str(dtype)
