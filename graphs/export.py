"""A Program as ONNX: QONNX's quantisers, or QuantizeLinear and DequantizeLinear.

The model takes raw samples, as the circuit does. This module says what can be exported, and how exactly.
"""

from typing import Literal

import numpy as np
import onnx

from bittrue.graphs.errors import InputError
from bittrue.graphs.formats import Minifloat
from bittrue.graphs.onnx_writer import FLOAT32_RANGE, ROUNDING_NAMES, OnnxWriter
from bittrue.graphs.ops import Array, Conv, Lookup
from bittrue.graphs.program import Program, Step, Tensor
from bittrue.graphs.rounding import Rounding

PRODUCER = "bittrue"

_FLOAT32_BITS = 24


def to_onnx(program: Program, dialect: Literal["qonnx", "qdq"]) -> onnx.ModelProto:
    """Refuses, layer by layer, what the dialect cannot say."""
    is_qonnx = dialect == "qonnx"
    problems = [f"  {name!r}: {why}" for name, why in _problems(program, is_qonnx)]
    if problems:
        remedy = "Choose other formats, or export vectors, which can hold anything."
        raise InputError("\n".join([f"{dialect} cannot express:", *problems[:20], remedy]))
    return OnnxWriter(program, is_qonnx).model(PRODUCER)


def inexact_steps(program: Program) -> list[str]:
    """Those that a float32 runtime may get a step wrong on: large sums, or scales that are not powers of two."""
    return [step.name for step in program.steps if not isinstance(step.op, Lookup) and not _fits_float32(step)]


def _fits_float32(step: Step) -> bool:
    r, weight_scales = step.requantizer, np.ones(1) if step.weight_scales is None else step.weight_scales
    low, high, bias, multiplier, offset = (
        np.asarray(a, np.float64) for a in (*step.sum_range, step.bias, r.multiplier, r.offset)
    )
    # A power of two alone only changes the exponent.
    multiplier = np.where(_is_power_of_two(multiplier) & (offset == 0), 1, multiplier)
    # A runtime may start from the bias, or add it last.
    values = [sums * multiplier for end in (low, high) for sums in (end, end - bias)]
    values += [sums * multiplier + offset for sums in (low, high)]
    scales = np.array([step.scale, *(x.scale for x in step.inputs), *weight_scales])
    return all(abs(each).max() <= 2**_FLOAT32_BITS for each in values) and bool(_is_power_of_two(scales).all())


def _is_power_of_two(values: Array) -> Array:
    return np.asarray(abs(np.frexp(values)[0]) == 0.5)


def _problems(program: Program, is_qonnx: bool) -> list[tuple[str, str]]:
    found = [(i.port.name, why) for i in program.inputs if (why := _tensor_problem(i.tensor, Rounding.EVEN, is_qonnx))]
    for step in program.steps:
        why = _tensor_problem(step.output, step.requantizer.rounding, is_qonnx)
        if not step.is_exact:
            why = "an accumulator or products that round, saturate or wrap"
        elif isinstance(step.op, Lookup) and step.inputs[0].format.precision:
            why = "a function of a minifloat"
        elif isinstance(step.op, Conv) and np.abs(step.op.weights).max() > 2**_FLOAT32_BITS:
            minifloat = is_qonnx and step.weight_format and step.weight_format.precision
            why = (
                why if minifloat and np.abs(step.op.weights).max() < FLOAT32_RANGE else f"{step.weight_format} weights"
            )
        found += [(step.name, why)] if why else []
    return found


def _tensor_problem(x: Tensor, rounding: Rounding, is_qonnx: bool) -> str | None:
    format = x.format
    if format.wrap or (isinstance(format, Minifloat) and not (is_qonnx and format.subnormals)):
        return f"the format {format}"
    if not format.precision and format.bits > (_FLOAT32_BITS if is_qonnx else 16):
        return f"{format.bits} bits"
    if not x.scale * 2 ** (format.precision or 0) > 1 / FLOAT32_RANGE or format.high > FLOAT32_RANGE:
        return f"the range of {format} in float32"
    possible = (*ROUNDING_NAMES, *[Rounding.UP] * (not format.precision)) if is_qonnx else (Rounding.EVEN,)
    return None if rounding in possible else f"{rounding} rounding"
