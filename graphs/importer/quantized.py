"""Models that are already quantised keep their quantisation: QDQ, ONNX's integer operators, and QONNX."""

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from bittrue.graphs.formats import MAX_BITS, Fixed, Format, Grid, Minifloat, Scaled, Signs
from bittrue.graphs.importer.builder import Builder
from bittrue.graphs.importer.products import conv, matmul
from bittrue.graphs.importer.table import OPERATORS, QONNX_DOMAINS, Refusal, operator
from bittrue.graphs.importer.values import (
    INTEGERS,
    Activation,
    Constant,
    Value,
    activation,
    constant,
    scalar,
    type_name,
)
from bittrue.graphs.ops import Array
from bittrue.graphs.rounding import QONNX_ROUNDINGS, Rounding
from bittrue.graphs.whole import narrowest

_UNBOUNDED = Fixed(MAX_BITS)


def _scales(value: Value, role: str) -> Array:
    scales = constant(value, role).astype(np.float64)
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise Refusal(f"its {role} must be positive", role)
    return scales


def _codes_of(dtype: int) -> Fixed:
    if dtype not in INTEGERS:
        raise Refusal(f"codes of type {type_name(dtype)} are not supported", "output_dtype")
    return INTEGERS[dtype]


def _along(values: Array, x: Value, axis: int, block_size: int = 0) -> Array:
    """ONNX's scales or zero points, shaped to broadcast over `x`."""
    if values.size == 1:
        return values.reshape(())
    axis = np.lib.array_utils.normalize_axis_index(axis, len(x.shape))
    if block_size:
        return values.take(np.arange(x.shape[axis]) // block_size, axis)
    return values.reshape(-1, *[1] * (len(x.shape) - 1 - axis))


def _coded(codes: Array, scales: Any, low: Any, high: Any, format: Format | None = None) -> Constant:
    """A quantised constant whose codes, less their zero point, can be from `low` to `high`."""
    if (codes != np.rint(codes)).any():
        raise Refusal("its zero point is not a whole number", "zeropt")
    format = format or Fixed.holding(int(np.min(low)), int(np.max(high)))
    return Constant(np.asarray(codes * scales, np.float32), codes=narrowest(np.asarray(codes)), format=format)


@operator("QuantizeLinear", folds=False, moves=True)
def quantize_linear(
    g: Builder,
    x: Value,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    """To integers of 4 to 16 bits: per tensor, per axis or in blocks."""
    if precision not in (0, TensorProto.FLOAT, TensorProto.DOUBLE):
        raise Refusal(f"dividing in {type_name(precision)} is not supported", "precision")
    dtype = y_zero.dtype if y_zero else output_dtype or TensorProto.UINT8
    codes = _codes_of(dtype)
    scale = _along(_scales(y_scale, "y_scale"), x, axis, block_size)
    zero = _along(constant(y_zero, "y_zero_point", 0).astype(np.int64), x, axis, block_size)
    if isinstance(x, Constant):
        rounded = (np.rint(x.value / scale.astype(np.float32)) + zero).clip(codes.low, codes.high)
        return Constant(np.asarray(rounded, np.int32), dtype)
    uniform = scale.size == zero.size == 1
    if x.softmax and not x.softmax.quantize and uniform:
        return replace(
            x, dtype=dtype, softmax=replace(x.softmax, quantize=(float(scale), int(zero), codes.low, codes.high))
        )
    x = g.decoded(x)
    if uniform:
        format = Scaled(codes.bits, codes.signed, zero=int(zero))
        real = g.scaled(x, grid=Grid(float(scale), format.low, format.high, format=format))
        return replace(real, dtype=dtype, coding=(float(scale), int(zero)))
    # The zero point is added after rounding, which matters in ties.
    rounded_codes = g.scaled(x, 1 / scale, grid=Grid(1.0, codes.low - int(zero.max()), codes.high - int(zero.min())))
    return replace(g.scaled(rounded_codes, offset=zero, grid=Grid(1.0, codes.low, codes.high)), dtype=dtype)


@operator("DequantizeLinear", folds=False, moves=True)
def dequantize_linear(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    """From integers. Weights need one scale for each output channel, or one for all."""
    codes = _codes_of(x.dtype)
    scale = _along(constant(x_scale, "x_scale").astype(np.float64), x, axis, block_size)
    zero = _along(constant(x_zero, "x_zero_point", 0).astype(np.int64), x, axis, block_size)
    if isinstance(x, Constant):
        return _coded(x.value.astype(np.int64) - zero, scale, codes.low - zero, codes.high - zero)
    uniform = scale.size == zero.size == 1
    if x.softmax and uniform:
        return replace(x, dtype=TensorProto.FLOAT, softmax=replace(x.softmax, dequantize=(float(scale), int(zero))))
    if uniform and x.coding == (float(scale), int(zero)):
        return replace(x, dtype=TensorProto.FLOAT, coding=None)
    return replace(g.scaled(g.decoded(x), scale, -zero * scale), dtype=TensorProto.FLOAT)


_ONE = Constant(np.ones((), np.float32))


@operator("ConvInteger", moves=True)
def conv_integer(
    g: Builder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Activation:
    """As Conv."""
    OPERATORS["Conv"].check_attributes(attributes)
    x, w = dequantize_linear(g, x, _ONE, x_zero), dequantize_linear(g, w, _ONE, w_zero, axis=0)
    return replace(conv(g, g.decoded(activation(x, "x")), w, **attributes), dtype=TensorProto.INT32)


@operator("QLinearConv", moves=True)
def qlinear_conv(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    b: Value | None = None,
    **attributes: Any,
) -> Value:
    """As Conv."""
    OPERATORS["Conv"].check_attributes(attributes)
    x, w = dequantize_linear(g, x, x_scale, x_zero), dequantize_linear(g, w, w_scale, w_zero, axis=0)
    bias = Constant(constant(b, "B", 0) * _scales(x_scale, "x_scale") * _scales(w_scale, "w_scale"))
    y = conv(g, g.decoded(activation(x, "x")), w, bias, **attributes)
    return quantize_linear(g, y, y_scale, y_zero)


def _matrix(g: Builder, x: Value, scale: Value, zero: Value | None, axis: int) -> Value:
    if max(len(scale.shape), len(zero.shape) if zero else 0) > 1:
        raise Refusal("scales and zero points of more than one axis are not supported")
    real = dequantize_linear(g, x, scale, zero, axis=axis)
    return g.decoded(real) if isinstance(real, Activation) else real


@operator("MatMulInteger", moves=True)
def matmul_integer(g: Builder, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    """As MatMul."""
    return replace(matmul(g, _matrix(g, a, _ONE, a_zero, -2), _matrix(g, b, _ONE, b_zero, -1)), dtype=TensorProto.INT32)


@operator("QLinearMatMul", moves=True)
def qlinear_matmul(
    g: Builder, a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, *y_coding: Value
) -> Value:
    """As MatMul."""
    y = matmul(g, _matrix(g, a, a_scale, a_zero, -2), _matrix(g, b, b_scale, b_zero, -1))
    return quantize_linear(g, y, *y_coding, axis=-2)


def _rounding(mode: str) -> Rounding:
    if mode.upper() not in QONNX_ROUNDINGS:
        raise Refusal(f"rounding_mode is {mode}; the supported ones are {', '.join(QONNX_ROUNDINGS)}", "rounding_mode")
    return QONNX_ROUNDINGS[mode.upper()]


def _whole(value: Value, role: str, low: int, high: int) -> int:
    number = scalar(value, role)
    if not (number.is_integer() and low <= number <= high):
        raise Refusal(f"its {role} is {number:g}, and must be a whole number from {low} to {high}", role)
    return int(number)


def _limits(bits: int, signed: int, narrow: int) -> tuple[int, int]:
    codes = Fixed(bits, bool(signed))
    return codes.low + bool(signed and narrow), codes.high - bool(narrow and not signed)


def _round(g: Builder, x: Value, scale: Array, zero: Array, codes: Grid, out_scale: Array, out_zero: Array) -> Value:
    """QONNX's pattern: `(codes(x / scale + zero) - out_zero) * out_scale`. The zero point goes in before rounding."""
    if isinstance(x, Constant):
        rounded = codes.steps(np.asarray(x.value / scale.astype(np.float32) + zero.astype(np.float32), np.float64))
        return _coded(
            rounded - out_zero, out_scale, float(codes.low) - out_zero, float(codes.high) - out_zero, codes.format
        )
    step = float(out_scale.max())
    y = g.scaled(x, step / scale, zero * step, grid=replace(codes, scale=step))
    return g.scaled(y, out_scale / step, -out_zero * out_scale) if out_zero.any() or (out_scale != step).any() else y


def _bipolar(g: Builder, x: Value, threshold: Any, scale: Array, zero: Any = 0) -> Value:
    """`(±1 - zero) * scale`, with +1 from the threshold upward."""
    if isinstance(x, Constant):
        return _coded(
            np.where(x.value >= threshold, 1, -1) - zero, scale, -1 - zero, 1 - zero, None if np.any(zero) else Signs()
        )
    below = g.scaled(x, offset=-threshold, grid=Grid(1.0, -1, 0, Rounding.FLOOR))
    step = float(scale.max())
    signs = g.scaled(below, 2 * step, step, grid=Grid(step, -1, 1))
    return g.scaled(signs, scale / step, -zero * scale) if np.any(zero) or (scale != step).any() else signs


@operator("IntQuant", "Quant", domains=QONNX_DOMAINS, folds=False)
def int_quant(
    g: Builder,
    x: Value,
    scale: Value,
    zeropt: Value,
    bitwidth: Value,
    *,
    signed: int = 1,
    narrow: int = 0,
    rounding_mode: str = "ROUND",
) -> Value:
    """QONNX. 1 to 32 bits, with every rounding mode."""
    scales, zero = _scales(scale, "scale"), constant(zeropt, "zeropt").astype(np.float64)
    bits = _whole(bitwidth, "bitwidth", 1, MAX_BITS)
    if bits == 1 and signed:
        return _bipolar(g, x, -zero * scales, scales, zero)
    return _round(g, x, scales, zero, Grid(1.0, *_limits(bits, signed, narrow), _rounding(rounding_mode)), scales, zero)


@operator("BipolarQuant", domains=QONNX_DOMAINS, folds=False)
def bipolar_quant(g: Builder, x: Value, scale: Value) -> Value:
    """QONNX. The codes are -1 and +1."""
    return _bipolar(g, x, 0.0, _scales(scale, "scale"))


@operator("Trunc", domains=QONNX_DOMAINS, folds=False)
def trunc(
    g: Builder,
    x: Value,
    scale: Value,
    zeropt: Value,
    in_bitwidth: Value,
    *out: Value,
    rounding_mode: str = "FLOOR",
    signed: int = 1,
    narrow: int = 0,
) -> Value:
    """QONNX. Versions 1 and 2, told apart by the number of inputs."""
    scales, zero, one = _scales(scale, "scale"), constant(zeropt, "zeropt").astype(np.float64), np.ones(())
    codes = Grid(1.0, _UNBOUNDED.low, _UNBOUNDED.high)
    whole = _round(g, x, scales, zero, codes, one, 0 * one)
    codes = replace(codes, rounding=_rounding(rounding_mode))
    bits = _whole(out[-1], "out_bitwidth", 1, MAX_BITS)
    if len(out) == 1:
        return _round(
            g, whole, one * 2.0 ** (_whole(in_bitwidth, "in_bitwidth", 1, 64) - bits), 0 * one, codes, scales, zero
        )
    out_scale = _scales(out[0], "out_scale")
    dropped = 2.0 ** np.rint(np.log2(out_scale / scales))
    low, high = _limits(bits, signed, narrow)
    return _round(g, whole, dropped, 0 * one, replace(codes, low=low, high=high), out_scale, zero / dropped)


@operator("FloatQuant", domains=QONNX_DOMAINS, folds=False)
def float_quant(
    g: Builder,
    x: Value,
    scale: Value,
    exponent_bitwidth: Value,
    mantissa_bitwidth: Value,
    exponent_bias: Value,
    max_val: Value,
    *,
    rounding_mode: str = "ROUND",
    saturation: int = 1,
    has_inf: int = 0,
    has_infinity: int = 0,
    has_nan: int = 0,
    has_subnormal: int = 1,
) -> Value:
    """QONNX. Saturating formats, up to float32's widths."""
    if not saturation:
        raise Refusal("overflow to infinity or NaN is not supported", "saturation")
    exponent, mantissa = (
        _whole(exponent_bitwidth, "exponent_bitwidth", 1, 8),
        _whole(mantissa_bitwidth, "mantissa_bitwidth", 0, 23),
    )
    bias = _whole(exponent_bias, "exponent_bias", -256, 256)
    step, format = 2.0 ** (1 - bias - mantissa), Minifloat(exponent, mantissa)
    largest = min(scalar(max_val, "max_val") / step, float(format.high))
    if largest <= 0 or format.round(np.array(largest)) != largest:
        raise Refusal("its largest value is not one that the format has", "max_val")
    usual = Minifloat.usual(exponent, mantissa)
    codes = Grid(1.0, -int(largest), int(largest), _rounding(rounding_mode), usual if largest <= usual.high else format)
    steps = _scales(scale, "scale") * step
    return _round(g, x, steps, np.zeros(()), codes, steps, np.zeros(()))
