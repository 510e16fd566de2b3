"""Element-wise arithmetic, functions of one value, and the final Softmax."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from bittrue.graphs.importer.builder import Builder, numbered
from bittrue.graphs.importer.table import Refusal, operator
from bittrue.graphs.importer.values import Activation, Constant, Value, activation, constant, scalar
from bittrue.graphs.ops import Array
from bittrue.graphs.ports import Softmax


@operator("Add", "Mean", "Neg", "Sub", "Sum")
def add(g: Builder, *terms: Value) -> Activation:
    """With broadcasting."""
    kind = g.node.op_type
    gains = {"Neg": [-1.0], "Sub": [1.0, -1.0]}.get(kind, [1 / len(terms) if kind == "Mean" else 1.0] * len(terms))
    pairs = list(zip(terms, gains, strict=True))
    offset = sum(term.value.astype(np.float64) * gain for term, gain in pairs if isinstance(term, Constant))
    variables = [term for term in terms if isinstance(term, Activation)]
    g.check_arithmetic(variables[0], exact=True)
    return g.sum(variables, [gain for term, gain in pairs if isinstance(term, Activation)], offset)


@operator("Mul")
def mul(g: Builder, a: Value, b: Value) -> Activation:
    """With broadcasting. Both factors may depend on the data."""
    x, other = (a, b) if isinstance(a, Activation) else (activation(b, "B"), a)
    g.check_arithmetic(x, exact=True)
    return g.scaled(x, other.value) if isinstance(other, Constant) else g.product(x, other)


@operator("Div")
def div(g: Builder, a: Value, b: Value) -> Activation:
    """By a constant."""
    divisor, x = constant(b, "B"), activation(a, "A")
    g.check_arithmetic(x)
    if not divisor.all():
        raise Refusal("it divides by zero", "B")
    return g.scaled(x, 1 / divisor.astype(np.float64))


@operator("BatchNormalization")
def batch_normalization(
    g: Builder,
    x: Value,
    *parameters: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Activation:
    """Inference only. Folded into the layer before or after it where that is exact."""
    if training_mode or sum(map(bool, g.node.output)) > 1:
        raise Refusal("it is in training mode; export the model for inference", "training_mode")
    arrays = [constant(value, role) for value, role in zip(parameters, ("scale", "B", "mean", "var"), strict=True)]
    scale, bias, mean, variance = (
        a.astype(np.float64).reshape(*a.shape, *[1] * (len(x.shape) - 1 - a.ndim)) for a in arrays
    )
    with np.errstate(all="ignore"):  # the Builder refuses what is not finite
        gain = scale / np.sqrt(variance + epsilon)
        return g.scaled(activation(x, "X"), gain, bias - mean * gain)


@operator("Relu")
def relu(g: Builder, x: Activation) -> Activation:
    """Part of the requantiser before it, where nothing else reads that layer."""
    return g.scaled(x, low=0.0)


@operator("Clip")
def clip(
    g: Builder,
    x: Value,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float = -math.inf,
    max: float = math.inf,
) -> Activation:
    """Constant bounds. As Relu."""
    top = scalar(high, "max", max)
    return g.scaled(activation(x, "input"), low=float(np.minimum(scalar(low, "min", min), top)), high=top)


@operator("Max", "Min")
def extreme(g: Builder, *terms: Value) -> Activation:
    """With broadcasting. Against one number it is a Clip, and otherwise a difference, a Relu and a sum."""
    x, *others = sorted(terms, key=lambda term: isinstance(term, Constant))
    x, limit = activation(x, "data_0"), "low" if g.node.op_type == "Max" else "high"
    for other in others:
        if isinstance(other, Activation):
            x = g.sum([g.scaled(g.sum([x, other], [1.0, -1.0]), **{limit: 0.0}), other], [1.0, 1.0])
        elif (values := constant(other, "data_1").astype(np.float64)).min() == values.max():
            x = g.scaled(x, offset=np.zeros(values.shape), **{limit: values.max()})
        else:
            x = g.scaled(g.scaled(x, offset=-values, **{limit: 0.0}), offset=values)
    return x


@operator("HardSigmoid")
def hard_sigmoid(g: Builder, x: Activation, *, alpha: float = 0.2, beta: float = 0.5) -> Activation:
    """A scale and a Clip."""
    return g.scaled(x, alpha, beta, low=0.0, high=1.0)


@operator("PRelu")
def prelu(g: Builder, x: Value, slope: Value) -> Activation:
    """Constant slopes."""
    x, slopes = activation(x, "X"), constant(slope, "slope")
    g.check_arithmetic(x)
    if slopes.size == 1 and slopes.ndim <= len(x.shape):
        return leaky_relu(g, x, alpha=slopes.item())
    return g.sum([g.scaled(x, low=0.0), g.scaled(g.scaled(x, high=0.0), slopes)], [1.0, 1.0])


@operator("LeakyRelu")
def leaky_relu(g: Builder, x: Activation, *, alpha: float = 0.01) -> Activation:
    """A function of one value."""
    return g.function(x, partial(_leaky, alpha))


@operator("Elu")
def elu(g: Builder, x: Activation, *, alpha: float = 1.0) -> Activation:
    """A function of one value."""
    return g.function(x, partial(_elu, alpha))


@operator("Gelu")
def gelu(g: Builder, x: Activation, *, approximate: str = "none") -> Activation:
    """Exact, or the tanh approximation. Exports that spell it out with Erf or Tanh load too."""
    if approximate not in ("none", "tanh"):
        raise Refusal(f"approximate is {approximate}", "approximate")
    return g.function(x, _gelu_tanh if approximate == "tanh" else _gelu)


@operator("Swish")
def swish(g: Builder, x: Activation, *, alpha: float = 1.0) -> Activation:
    """SiLU. Exports that spell it out as Sigmoid and Mul load too."""
    return g.function(x, partial(_swish, alpha))


@operator("Pow")
def power(g: Builder, x: Value, exponent: Value) -> Activation:
    """One constant whole exponent, not negative."""
    degree = scalar(exponent, "Y")
    if degree < 0 or not degree.is_integer():
        raise Refusal(f"the exponent is {degree}, and only 0, 1, 2 and so on are supported", "Y")
    x = activation(x, "X")
    g.check_arithmetic(x)
    return g.function(
        replace(x, index=np.broadcast_to(x.index, np.broadcast_shapes(x.shape, exponent.shape))),
        partial(_power, degree),
    )


def _power(degree: float, x: Array) -> Array:
    return x**degree


def _leaky(alpha: float, x: Array) -> Array:
    return np.where(x < 0, alpha * x, x)


def _elu(alpha: float, x: Array) -> Array:
    return np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x)


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


def _swish(alpha: float, x: Array) -> Array:
    return np.asarray(x * _sigmoid(alpha * x))


def _hard_swish(x: Array) -> Array:
    return np.asarray(x * np.clip(x / 6 + 0.5, 0, 1))


def _softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(x, 0))


_ERF_POINTS = np.linspace(-6, 6, 2**16 + 1)


def _erf(x: Array) -> Array:
    """NumPy has no erf. Interpolating the standard library's errs by under 5e-9."""
    return np.interp(x, _ERF_POINTS, _erf_values())


@cache
def _erf_values() -> Array:
    return np.array(list(map(math.erf, _ERF_POINTS)))


def _gelu(x: Array) -> Array:
    return np.asarray(x * (1 + _erf(x / math.sqrt(2))) / 2)


def _gelu_tanh(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2)


_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "Abs": np.abs,
    "Erf": _erf,
    "Exp": np.exp,
    "HardSwish": _hard_swish,
    "Sigmoid": _sigmoid,
    "Sign": np.sign,
    "Softplus": _softplus,
    "Tanh": np.tanh,
}


@operator(*_FUNCTIONS)
def function(g: Builder, x: Activation) -> Activation:
    """A function of one value."""
    return g.function(x, _FUNCTIONS[g.node.op_type])


@operator("LogSoftmax", "Softmax")
def softmax(g: Builder, x: Activation, *, axis: int | None = None) -> Activation:
    """Only at the end of the model, where it runs on the host in float. Reshapes and a quantiser may follow it."""
    rank = len(x.shape)
    first = np.lib.array_utils.normalize_axis_index((1 if g.opset < 13 else -1) if axis is None else axis, rank)
    if first == 0 and (g.batch > 1 or x.shape[0] == 1):
        raise Refusal("it normalises across the samples of a batch", "axis")
    axes = range(first, rank) if g.opset < 13 else [first]  # it used to flatten everything from the axis on
    groups = numbered([1 if a in axes else size for a, size in enumerate(x.shape)])
    return replace(x, softmax=Softmax((), log=g.node.op_type == "LogSoftmax"), groups=np.broadcast_to(groups, x.shape))
