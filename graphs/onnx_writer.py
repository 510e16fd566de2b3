"""The nodes of an export. Its tensors hold real values, in NCHW, or flat after a dense layer."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bittrue.graphs.errors import InputError
from bittrue.graphs.formats import Fixed, Format, Minifloat, Scaled, Signs
from bittrue.graphs.ops import Array, Conv, Lookup, Move, Pool, Product, Shrink, Sum, Transform, Window, compact
from bittrue.graphs.ports import Port
from bittrue.graphs.program import Input, Program, Step, Tensor
from bittrue.graphs.rounding import QONNX_ROUNDINGS, Rounding

ROUNDING_NAMES = {mode: name for name, mode in reversed(QONNX_ROUNDINGS.items())}
FLOAT32_RANGE = 2.0**120
_QONNX = "qonnx.custom_op.general"


class OnnxWriter:
    """For a Program that the dialect can express. Each writer makes one `model`."""

    def __init__(self, program: Program, is_qonnx: bool) -> None:
        self.program, self.is_qonnx = program, is_qonnx
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.values: dict[str, str] = {}
        self.flat: set[str] = set()
        self.layer, self.opset = "", 13
        self._taken = {port.name for port in (*(source.port for source in program.inputs), *program.outputs)}
        self._numbers = itertools.count()

    def model(self, producer: str) -> onnx.ModelProto:
        program = self.program
        for source in program.inputs:
            self._read(source)
        for step in program.steps:
            self.layer = step.name
            self.values[step.name] = self._step(step)
        for port in program.outputs:
            self._write(port)

        def declared(ports: Sequence[Port]) -> list[onnx.ValueInfoProto]:
            batch = 1 if self.is_qonnx else "batch"  # QONNX's tools need every shape, and can change the batch
            return [helper.make_tensor_value_info(port.name, TensorProto.FLOAT, (batch, *port.shape)) for port in ports]

        inputs, outputs = declared([source.port for source in program.inputs]), declared(program.outputs)
        graph = helper.make_graph(self.nodes, "bittrue", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", self.opset), *[helper.make_opsetid(_QONNX, 2)] * self.is_qonnx]
        model = helper.make_model(
            graph, producer_name=producer, opset_imports=opsets, ir_version=7 if self.opset < 21 else 10
        )
        # A quantiser keeps its input's shape, which ONNX can work out if it is told that it is an Identity.
        outline = onnx.ModelProto.FromString(model.SerializeToString())
        for node in outline.graph.node:
            if node.domain:
                node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
        model.graph.value_info.extend(onnx.shape_inference.infer_shapes(outline).graph.value_info)
        return model

    def _name(self, kind: str) -> str:
        while (name := f"{self.layer}/{kind}_{next(self._numbers)}") in self._taken:
            pass
        return name

    def add(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> str:
        """Inputs that are not names become constants: float32, unless they are lists or have a type of integers."""
        names = []
        for value in inputs:
            if not isinstance(value, str):
                array = np.asarray(value)
                keep = array.dtype.kind in "iu" and not isinstance(value, int)
                self.constants.append(
                    numpy_helper.from_array(array if keep else array.astype(np.float32), self._name("constant"))
                )
            names.append(value if isinstance(value, str) else self.constants[-1].name)
        name = self._name(operator)
        self.nodes.append(helper.make_node(operator, names, [name], name, domain=domain, **attributes))
        return name

    def _image(self, x: Tensor) -> str:
        return (
            self.add("Reshape", self.values[x.name], [0, x.size, 1, 1]) if x.name in self.flat else self.values[x.name]
        )

    def _in_storage_order(self, x: Tensor) -> str:
        value = self.values[x.name]
        if x.name in self.flat:
            return value
        return self.add("Flatten", self.add("Transpose", value, perm=[0, 2, 3, 1]) if _is_mixed(x.shape) else value)

    def _from_storage_order(self, value: str, shape: Sequence[int]) -> str:
        if not _is_mixed(shape):
            return self.add("Reshape", value, [0, shape[2], *shape[:2]])
        return self.add("Transpose", self.add("Reshape", value, [0, *shape]), perm=[0, 3, 1, 2])

    def _read(self, source: Input) -> None:
        port, x = source.port, source.tensor
        self.layer, value = port.name, port.name
        if len(port.shape) == 1:
            self.flat.add(x.name)
        elif not port.channels_first:
            value = self._from_storage_order(value, x.shape)
        elif len(port.shape) != 3:
            value = self.add("Reshape", value, [0, x.shape[2], *x.shape[:2]])
        self.values[x.name] = self._quantized(value, x, x.low, x.high, Rounding.EVEN)

    def _write(self, port: Port) -> None:
        x = self.program.tensors[port.tensor]
        self.layer, value = port.name, self.values[x.name]
        if (x.shape[2], *([] if x.name in self.flat else x.shape[:2])) != port.shape or (
            len(port.shape) > 1 and not port.channels_first
        ):
            order = port.shape[1:] + port.shape[:1] if port.channels_first else port.shape
            value = self.add("Reshape", self._in_storage_order(x), [0, *order])
            if port.channels_first:
                value = self.add("Transpose", value, perm=[0, len(order), *range(1, len(order))])
        if softmax := port.softmax:
            operator, axes = "LogSoftmax" if softmax.log else "Softmax", [axis + 1 for axis in softmax.axes]
            long = [axis for axis in axes if port.shape[axis - 1] > 1] or axes[:1]
            if len(long) != 1:
                raise InputError(
                    f"The Softmax of {port.name!r} runs over several axes, which opset 13 cannot say. Cut it off."
                )
            value = self.add(operator, value, axis=long[0])
            if softmax.quantize:
                scale, zero, low, high = softmax.quantize
                value = self.add(
                    "Clip", self.add("Add", self.add("Round", self.add("Div", value, scale)), zero), low, high
                )
            if softmax.dequantize:
                value = self.add("Mul", self.add("Sub", value, softmax.dequantize[1]), softmax.dequantize[0])
        is_shared = value == self.values[x.name] and len(self.program.outputs) > 1
        if is_shared or self.nodes[-1].output[0] != value:
            self.add("Identity", value)
        self.nodes[-1].output[0] = port.name

    def _step(self, step: Step) -> str:
        r, x = step.requantizer, step.inputs[0]
        # What one unit of the sum is worth at the output, and what is added to it there.
        worth = np.ldexp(r.multiplier.astype(np.float64), -r.shift) * step.scale
        offset = step.bias * worth + np.ldexp(r.offset.astype(np.float64), -r.shift) * step.scale
        elementwise = isinstance(step.op, Sum | Product | Lookup)
        if _is_dense(step) or (elementwise and self.flat.issuperset(i.name for i in step.inputs)):
            self.flat.add(step.name)
        read = () if isinstance(step.op, Move | Conv) else step.inputs
        operands = [self.values[i.name] if step.name in self.flat else self._image(i) for i in read]
        unit: Any = x.scale
        match step.op:
            case Conv():
                assert step.weight_scales is not None
                unit = x.scale * np.where(step.weight_scales == 0, 1, np.abs(step.weight_scales))
                is_bias = offset.shape[:2] == (1, 1) and np.allclose(worth, unit, rtol=2.0**-20, atol=0)
                value = self._conv(step, step.op, np.broadcast_to(offset.ravel(), step.shape[2]) if is_bias else None)
                worth, offset = (unit, np.zeros(1)) if is_bias else (worth, offset)
            case Pool("max", window):
                value = self._max_pool(operands[0], window)
            case Pool(_, window):
                ones = np.ones((step.shape[2], 1, *window.kernel))
                value = self.add("Conv", operands[0], ones, group=step.shape[2], **_attributes(window))
            case Sum(gains):
                inner = worth if worth.shape[:2] == (1, 1) else np.full((1, 1, 1), step.scale)
                terms = [
                    self._times(step, v, gain * inner / i.scale)
                    for v, gain, i in zip(operands, gains, step.inputs, strict=True)
                ]
                value, unit = self._total(terms), inner
            case Product():
                value, unit = self.add("Mul", *operands), x.scale * step.inputs[1].scale
            case Lookup(table, first):
                index = self.add("Round", self.add("Sub", self.add("Div", operands[0], x.scale), first))
                value, unit = (
                    self.add("Gather", table * step.scale, self.add("Cast", index, to=TensorProto.INT64)),
                    step.scale,
                )
            case Transform(axis=axis, matrix=matrix):
                value = operands[0] if axis else self.add("Transpose", operands[0], perm=[0, 1, 3, 2])
                value = self.add("MatMul", value, matrix.T.astype(np.float32))
                value = value if axis else self.add("Transpose", value, perm=[0, 1, 3, 2])
            case Shrink(gains, thresholds):
                terms = []
                for v, gain, threshold, i in zip(operands, gains, thresholds, step.inputs, strict=True):
                    size = self.add("Sub", self.add("Abs", v), threshold[None, None] * i.scale)
                    shrunk = self.add("Mul", self.add("Sign", v), self.add("Relu", size))
                    terms.append(self.add("Mul", shrunk, gain[None, None] / i.scale))
                value, unit = self._total(terms), 1.0
            case Move():
                value = self._move(step, step.op)
                unit = np.array([i.scale for i in step.inputs])[step.op.sources()]
        value = self._times(step, value, worth / unit)
        if offset.any():
            value = self.add("Add", value, self._laid_out(step, offset))
        # QDQ runtimes look for a pair of quantisers around every operator.
        return (
            value
            if step.only_picks and self.is_qonnx
            else self._quantized(value, step.output, r.low, r.high, r.rounding)
        )

    def _total(self, terms: Sequence[str]) -> str:
        return functools.reduce(functools.partial(self.add, "Add"), terms)

    def _laid_out(self, step: Step, constant: Array) -> Array:
        laid = compact(constant).transpose(2, 0, 1)[None]
        return laid.reshape(1, -1) if step.name in self.flat else laid

    def _times(self, step: Step, value: str, factor: Array) -> str:
        return value if (factor.astype(np.float32) == 1).all() else self.add("Mul", value, self._laid_out(step, factor))

    def _conv(self, step: Step, conv: Conv, bias: Array | None) -> str:
        x, weights = step.inputs[0], conv.weights.transpose(0, 3, 1, 2)
        biases = [] if bias is None or not bias.any() else [bias]
        if step.name not in self.flat:
            operands = (self._image(x), self._weights(step, weights, 0), *biases)
            return self.add("Conv", *operands, group=conv.groups, **_attributes(conv.window))
        flat = self.values[x.name] if x.name in self.flat else self.add("Flatten", self.values[x.name])
        value = self.add("MatMul", flat, self._weights(step, weights.reshape(len(weights), -1).T, 1))
        return self.add("Add", value, biases[0]) if biases else value

    def _max_pool(self, value: str, window: Window) -> str:
        if any(pad >= window.kernel[side % 2] for side, pad in enumerate(window.pads)):  # runtimes refuse such pads
            top, left, bottom, right = window.pads
            value = self.add("Pad", value, [0, 0, top, left, 0, 0, bottom, right], -FLOAT32_RANGE)
            window = Window(window.kernel, window.stride, window.dilation)
        return self.add("MaxPool", value, **_attributes(window))

    def _move(self, step: Step, move: Move) -> str:
        parts = [self._in_storage_order(x) for x in step.inputs]
        value = self.add("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
        index = move.index([x.size for x in step.inputs]).ravel()
        if not np.array_equal(index, np.arange(sum(x.size for x in step.inputs)) + 1):
            value = self.add("Gather", self.add("Pad", value, [0, 1, 0, 0]), index.astype(np.int32), axis=1)
        return self._from_storage_order(value, step.shape)

    def _weights(self, step: Step, values: Array, axis: int) -> str:
        assert step.weight_scales is not None and step.weight_format
        format, scales = step.weight_format, np.where(step.weight_scales == 0, 1, np.abs(step.weight_scales))
        if not self.is_qonnx:
            dtype = np.promote_types(np.min_scalar_type(min(values.min(), -1 - int(values.max()))), np.int8)
            self.opset = 21 if dtype == np.int16 else self.opset
            return self.add("DequantizeLinear", values.astype(dtype), scales, np.zeros(len(scales), dtype), axis=axis)
        scales = scales.reshape([-1 if a == axis else 1 for a in range(values.ndim)]) if np.ptp(scales) else scales[0]
        if isinstance(format, Signs) and not format.ternary:
            return self.add("BipolarQuant", values * scales, scales, domain=_QONNX)
        return self._qonnx(values * scales, format, scales, Rounding.EVEN)

    def _qonnx(self, value: Any, format: Format, scale: Any, rounding: Rounding) -> str:
        mode = {"rounding_mode": ROUNDING_NAMES[rounding], "domain": _QONNX}
        if isinstance(format, Minifloat):
            flags: dict[str, Any] = {"has_inf": 0, "has_nan": 0, "has_subnormal": 1, "saturation": 1}
            bias = 2 ** (format.exponent - 1) - 1 or 1
            step = 2.0 ** (1 - bias - format.mantissa)
            parameters = (scale / step, format.exponent, format.mantissa, bias, format.high * step)
            return self.add("FloatQuant", value, *parameters, **flags, **mode)
        codes = Fixed.holding(format.low, format.high)  # a zero point added before rounding would move the ties
        bits = max(codes.bits, 1 + codes.signed)  # one signed bit would mean -1 and +1
        return self.add(
            "Quant", value, scale, 0, bits, signed=int(codes.signed), narrow=int(isinstance(format, Signs)), **mode
        )

    def _quantized(self, value: str, x: Tensor, low: int, high: int, rounding: Rounding) -> str:
        format = x.format
        limits: Format
        if self.is_qonnx:
            held = Fixed.holding(format.low, format.high)
            limits = format if format.precision else Fixed(max(held.bits, 1 + held.signed), held.signed)
        else:
            zero, bits = format.zero if isinstance(format, Scaled) else 0, 8 if format.bits <= 8 else 16
            limits = Scaled(bits, format.signed, zero=zero)
            self.opset = 21 if bits == 16 else self.opset
        if low == 0 and high >= limits.high:
            value = self.add("Relu", value)
        elif low > limits.low or high < limits.high:
            value = self.add("Clip", value, low * x.scale, high * x.scale)
        if not self.is_qonnx:
            coding = (x.scale, np.array(zero, f"{'i' if format.signed else 'u'}{bits // 8}"))
            return self.add("DequantizeLinear", self.add("QuantizeLinear", value, *coding), *coding)
        if rounding is Rounding.UP:
            value, rounding = self.add("Add", value, x.scale / 2), Rounding.FLOOR
        return self._qonnx(value, format, x.scale, rounding)


def _is_mixed(shape: Sequence[int]) -> bool:
    """Whether NCHW and storage order differ."""
    return shape[2] > 1 and math.prod(shape[:2]) > 1


def _is_dense(step: Step) -> bool:
    return isinstance(step.op, Conv) and step.op.groups == 1 and step.op.window == Window(step.inputs[0].shape[:2])


def _attributes(window: Window) -> dict[str, Any]:
    return {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilation, "pads": window.pads}
