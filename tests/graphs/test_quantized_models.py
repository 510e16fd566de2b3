"""Models that are already quantised give exactly what their own runtimes do."""

import numpy as np
import onnx
import pytest
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.infer_shapes import InferShapes

import bittrue
from tests.networks import Net, run_both, run_onnx

QONNX = {"domain": "qonnx.custom_op.general"}
ROUNDINGS = ["ROUND", "HALF_UP", "HALF_DOWN", "FLOOR", "CEIL", "DOWN", "UP"]
EVERY_CODE = np.arange(-128, 128, dtype=np.int8).reshape(4, 64)


def run_qonnx(model, x):
    model = ModelWrapper(onnx.ModelProto.FromString(model.SerializeToString()))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = len(x)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    [y] = execute_onnx(model.transform(InferShapes()), {model.graph.input[0].name: x.astype(np.float32)}).values()
    return y


def assert_equals_qonnx(net, y, x=EVERY_CODE, **options):
    program = bittrue.quantize(net.model(y), x, **options)
    np.testing.assert_array_equal(run_both(program, x)[y], run_qonnx(net.model(y), x))
    return program


@pytest.mark.parametrize("mode", ROUNDINGS)
@pytest.mark.parametrize(("signed", "narrow", "zero"), [(1, 0, 0.0), (1, 1, -3.0), (0, 0, 1.0), (0, 1, 0.0)])
def test_int_quant(mode, signed, narrow, zero):
    net = Net()
    assert_equals_qonnx(
        net, net.IntQuant(net.input(64), 4.0, zero, 5.0, signed=signed, narrow=narrow, rounding_mode=mode, **QONNX)
    )


def test_a_scale_for_each_channel_of_an_activation():
    net = Net()
    scales = 2.0 ** net.rng.integers(0, 4, 64)
    assert_equals_qonnx(
        net, net.Quant(net.input(64), scales, 0.0, 4.0, signed=1, narrow=0, rounding_mode="ROUND", **QONNX)
    )


def test_bipolar_counts_zero_as_positive():
    net = Net()
    x, weights = net.BipolarQuant(net.input(64), 0.5, **QONNX), net.BipolarQuant(net.random(64, 5), 2.0, **QONNX)
    assert_equals_qonnx(
        net, net.Quant(net.MatMul(x, weights), 1.0, 0.0, 1.0, signed=1, narrow=0, rounding_mode="ROUND", **QONNX)
    )


@pytest.mark.parametrize("mode", ["FLOOR", "ROUND", "CEIL"])
def test_trunc(mode):
    net = Net()
    assert_equals_qonnx(
        net, net.Trunc(net.input(64), 2.0, 0.0, 7.0, 8.0, 4.0, rounding_mode=mode, signed=1, narrow=0, **QONNX)
    )


def test_trunc_version_1_keeps_the_scale():
    net = Net()
    y = net.Trunc(net.input(3), 1.0, 0.0, 6.0, 4.0, rounding_mode="FLOOR", **QONNX)
    x = np.array([[13, -13, 100]], np.int8)
    assert run_both(bittrue.quantize(net.model(y), x), x)[y].tolist() == [[3, -4, 25]]


@pytest.mark.parametrize("mode", ROUNDINGS)
@pytest.mark.parametrize("format", [(4.0, 3.0, 7.0, 448.0), (2.0, 1.0, 1.0, 6.0), (3.0, 2.0, 3.0, 28.0)])
def test_float_quant(mode, format):
    net = Net()
    flags = {"has_inf": 0, "has_nan": 0, "has_subnormal": 1, "saturation": 1, "rounding_mode": mode, **QONNX}
    y = net.FloatQuant(net.Mul(net.input(64), 2.0 ** net.rng.integers(-11, 4, 64)), 2.0, *format, **flags)
    assert_equals_qonnx(net, y)


def test_float_input_is_rounded_once_by_the_models_own_quantiser():
    net = Net()
    flags = {"signed": 1, "narrow": 1, "rounding_mode": "ROUND", **QONNX}
    weights = net.Transpose(net.Quant(net.random(5, 64), 2.0 ** -np.arange(3, 8)[:, None], 0.0, 3.0, **flags))
    y = net.MatMul(net.Quant(net.input(64), 0.125, 0.0, 5.0, **flags), weights)
    program = assert_equals_qonnx(net, y, net.samples(200)["x"], bits=2)
    assert (program.inputs[0].tensor.format.bits, program.steps[-1].weight_format.bits) == (5, 3)


def test_the_plan_cannot_override_the_model():
    net = Net()
    y = net.Quant(net.input(64), 4.0, 0.0, 5.0, name="q", **QONNX)
    with pytest.raises(bittrue.InputError, match="of 'q' would have no effect: the model itself quantises"):
        bittrue.quantize(net.model(y), EVERY_CODE, layers={"q": {"activations": "s3"}})


def test_weights_with_a_scale_for_each_input_are_refused():
    net = Net()
    weights = net.Quant(net.random(4, 3), [[0.1], [0.2], [0.3], [0.4]], 0.0, 4.0, **QONNX)
    with pytest.raises(bittrue.InputError, match="several scales for one output"):
        bittrue.load(net.model(net.MatMul(net.input(4), weights)))


def codes(net, *shape, dtype=np.int8):
    return net.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def assert_equals_onnxruntime(net, y, x):
    np.testing.assert_array_equal(
        run_both(bittrue.quantize(net.model(y), x), x)[y], run_onnx(net.model(y), {"x": x})[y]
    )


def test_qdq_with_zero_points_and_padding():
    net = Net()

    def rounded(x, scale, zero):
        return net.DequantizeLinear(net.Transpose(net.QuantizeLinear(x, scale, zero), perm=[0, 1, 3, 2]), scale, zero)

    weights = net.DequantizeLinear(
        codes(net, 4, 3, 3, 3), 2.0 ** -np.arange(5, 9), np.array([0, 3, -5, 1], np.int8), axis=0
    )
    y = net.Conv(rounded(net.input(3, 5, 6), 2.0**-5, np.uint8(101)), weights, pads=[1, 1, 1, 1])
    assert_equals_onnxruntime(
        net, net.QuantizeLinear(rounded(y, 0.25, np.int8(-7)), 0.5, np.uint8(9)), net.samples()["x"]
    )


def test_integer_operators():
    net = Net()
    x, zero = net.input(3, 6, 5, dtype=np.uint8), np.uint8(120)
    scaling = (0.5, zero, codes(net, 4, 3, 2, 2, dtype=np.uint8), 2.0 ** -np.arange(6, 10), np.uint8(128), 1.0, zero)
    y = net.QLinearConv(x, *scaling, codes(net, 4).astype(np.int32), pads=[1, 0, 0, 1])
    y = net.Flatten(net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]))
    y = net.QLinearMatMul(y, 1.0, zero, codes(net, 24, 7, dtype=np.uint8), 2.0**-7, np.uint8(130), 4.0, zero)
    y = net.MatMulInteger(y, codes(net, 7, 5, dtype=np.uint8), zero, np.uint8(3))
    assert_equals_onnxruntime(net, y, codes(net, 20, 3, 6, 5, dtype=np.uint8))


def test_conv_integer_is_exact():
    net = Net()
    y = net.ConvInteger(
        net.input(8, 5, 5, dtype=np.uint8), codes(net, 3, 8, 3, 3, dtype=np.uint8), np.uint8(7), pads=[1] * 4
    )
    assert_equals_onnxruntime(net, y, codes(net, 5, 8, 5, 5, dtype=np.uint8))


def test_a_quantised_softmax_runs_on_the_host():
    net = Net()
    y = net.QuantizeLinear(net.Softmax(net.Mul(net.input(64), 0.0625)), 1 / 256, np.int8(-128))
    assert_equals_onnxruntime(net, y, EVERY_CODE.astype(np.float32))
