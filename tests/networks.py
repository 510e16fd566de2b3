"""Small ONNX networks, by hand and at random, and onnxruntime to say what they compute."""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import bittrue

onnxruntime.set_default_logger_severity(4)


class Net:
    """`y = net.Conv(x, weights, pads=...)` adds a node. Arrays and lists among its inputs become initializers."""

    def __init__(self, opset=22, batch="N", seed=0):
        self.opset, self.batch, self.rng = opset, batch, np.random.default_rng(seed)
        self.inputs, self.nodes, self.initializers, self.domains = [], [], [], set()
        self._numbers = itertools.count()

    def input(self, *shape, name="x", dtype=np.float32):
        self.inputs.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), (self.batch, *shape))
        )
        return name

    def random(self, *shape, scale=None):
        """Weights that keep their input's size."""
        scale = 1 / np.sqrt(np.prod(shape[1:])) if scale is None else scale
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)

        def add(*inputs, name=None, outputs=1, domain="", **attributes):
            number = next(self._numbers)
            results = [f"t{number}_{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
            name = f"{operator.lower()}{number}" if name is None else name
            self.nodes.append(
                helper.make_node(operator, list(map(self._name, inputs)), results, name, domain=domain, **attributes)
            )
            self.domains.add(domain)
            return results[0] if len(results) == 1 else results

        return add

    def _name(self, value):
        if isinstance(value, str | None):
            return value or ""
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.initializers.append(numpy_helper.from_array(array, f"c{next(self._numbers)}"))
        return self.initializers[-1].name

    def model(self, *outputs):
        declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, declared, self.initializers)
        opsets = [helper.make_opsetid(domain, 2 if domain else self.opset) for domain in sorted(self.domains | {""})]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def samples(self, count=24, seed=1):
        rng = np.random.default_rng(seed)
        shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim[1:]] for value in self.inputs}
        return {name: rng.standard_normal((count, *shape)).astype(np.float32) for name, shape in shapes.items()}


def run_onnx(model, samples):
    """onnxruntime's outputs by name, without its optimisations, in batches of the size that the model wants."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = (
        onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
        1,
    )
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    count = len(next(iter(samples.values())))
    batch = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or count
    parts = [session.run(None, {name: x[i : i + batch] for name, x in samples.items()}) for i in range(0, count, batch)]
    return {output.name: np.concatenate([part[i] for part in parts]) for i, output in enumerate(model.graph.output)}


def snr(values, right):
    assert values.shape == right.shape
    noise = np.square(values.astype(np.float64) - right).sum()
    return 10 * np.log10((np.square(right, dtype=np.float64).sum() + 1e-9) / noise) if noise else np.inf


def run_both(program, samples):
    """The outputs, having held the fast engine to the golden model on every tensor."""
    simulator = bittrue.Simulator(program)
    fast, golden = simulator.trace(samples), bittrue.Golden(program).trace(samples)
    for name, tensor in program.tensors.items():
        np.testing.assert_array_equal(fast[name], golden[name], err_msg=name)
        assert tensor.low <= golden[name].min() and golden[name].max() <= tensor.high
    return simulator.run(samples)


def assert_follows_onnxruntime(model, samples, decibels=60, **options):
    """At 16 bits, in both executors. Returns the Program."""
    program = bittrue.quantize(model, samples, **{"bits": 16} | options)
    outputs, right = run_both(program, samples), run_onnx(model, samples)
    assert list(outputs) == list(right)
    for name in right:
        assert snr(outputs[name], right[name]) > decibels, name
    return program


@dataclass
class Network:
    """What `networks()` draws. `bittrue.quantize(model, samples, ...)` makes a Program of it for any executor."""

    seed: int
    model: onnx.ModelProto
    samples: dict

    def __repr__(self):
        return f"random_network({self.seed}): {[node.op_type for node in self.model.graph.node]}"


def networks(**limits):
    return st.integers(0, 2**32).map(lambda seed: random_network(seed, **limits))


def random_network(seed, max_layers=5, max_size=9, max_channels=12, kinds=None):
    """A CNN of any of the `LAYERS`, with forks, on an input whose channels, height and width usually differ."""
    net = Net(seed=seed, batch=["N", "N", 1, 3][seed % 4])
    grower = _Grower(net, max_channels)
    x = net.input(*net.rng.integers([1, 3, 3], [min(max_channels, 6) + 1, max_size + 1, max_size + 1]).tolist())
    earlier = []
    for _ in range(net.rng.integers(1, max_layers + 1)):
        earlier.append(x)
        x = getattr(grower, net.rng.choice(kinds or LAYERS))(x, *grower.shape(x), earlier)
    if net.rng.random() < 0.5:
        x = net.Gemm(net.Flatten(x), net.random(5, int(np.prod(grower.shape(x)))), net.random(5), transB=1)
    outputs = [x, earlier[-1]] if len(earlier) > 1 and net.rng.random() < 0.2 else [x]
    return Network(seed, net.model(*outputs), net.samples())


LAYERS = (
    "conv",
    "conv",
    "conv",
    "transposed",
    "pool",
    "normalize",
    "activate",
    "residual",
    "gate",
    "concat",
    "move",
    "reduce",
)


class _Grower:
    def __init__(self, net, max_channels):
        self.net, self.rng, self.max_channels = net, net.rng, max_channels

    def shape(self, x):
        batch = self.net.batch if isinstance(self.net.batch, int) else 1
        return run_onnx(self.net.model(x), self.net.samples(batch))[x].shape[1:]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def groups(self, channels):
        groups = self.pick(1, 1, channels, self.pick(*(n for n in range(1, channels + 1) if channels % n == 0)))
        return groups, int(self.rng.integers(1, max(self.max_channels // groups, 1) + 1))

    def window(self, height, width, *, pooling=False):
        while True:
            kernel, strides, dilations = (self.rng.choice(o, 2) for o in ([1, 2, 3, 4], [1, 1, 2, 3], [1, 1, 1, 2]))
            pads = self.rng.integers(0, np.tile(kernel if pooling else [3, 3], 2))
            spans, sizes = (kernel - 1) * dilations + 1, np.array([height, width])
            if (spans <= sizes + (0 if pooling else pads[:2] + pads[2:])).all():
                return {
                    "kernel_shape": kernel.tolist(),
                    "strides": strides.tolist(),
                    "dilations": dilations.tolist(),
                    "pads": pads.tolist(),
                }

    def conv(self, x, channels, height, width, earlier):
        (groups, outputs), window = self.groups(channels), self.window(height, width)
        if self.rng.random() < 0.2:
            window |= {
                "pads": None,
                "dilations": None,
                "strides": [1, 2],
                "auto_pad": self.pick("SAME_UPPER", "SAME_LOWER"),
            }
        weights = self.net.random(groups * outputs, channels // groups, *window["kernel_shape"])
        y = self.net.Conv(
            x, weights, self.pick(None, self.net.random(groups * outputs, scale=0.3)), group=groups, **window
        )
        return self.net.Relu(y) if self.rng.random() < 0.4 else y

    def transposed(self, x, channels, height, width, earlier):
        (groups, outputs), window = self.groups(channels), self.window(99, 99)
        strides = [
            min(stride, 2) if size < 8 else 1 for stride, size in zip(window["strides"], (height, width), strict=True)
        ]
        window |= {"strides": strides, "output_padding": self.rng.integers(strides).tolist()}
        window["pads"] = np.minimum(window["pads"], np.tile((np.array(window["kernel_shape"]) - 1) // 2, 2)).tolist()
        weights = self.net.random(channels, outputs, *window["kernel_shape"])
        return self.net.ConvTranspose(x, weights, self.net.random(groups * outputs, scale=0.3), group=groups, **window)

    def pool(self, x, channels, height, width, earlier):
        window = self.window(height, width, pooling=True) | {"ceil_mode": self.pick(0, 1)}
        if self.pick(True, False):
            return self.net.MaxPool(x, **window)
        return self.net.AveragePool(x, count_include_pad=self.pick(0, 1), **window)

    def normalize(self, x, channels, height, width, earlier):
        net = self.net
        if self.rng.random() < 0.2:
            return net.LRN(x, size=self.pick(3, 5), alpha=0.3)
        if self.rng.random() < 0.3:
            shape = self.pick((channels, 1, 1), (height, width), (channels, height, width), (width,))
            return self.pick(net.Add, net.Sub, net.Mul)(net.random(*shape, scale=1), x)
        scale, bias, mean = (net.random(channels, scale=1) for _ in range(3))
        return net.BatchNormalization(x, scale, bias, mean, self.rng.uniform(0.5, 2, channels))

    def activate(self, x, channels, height, width, earlier):
        net = self.net
        plain = self.pick(
            net.Relu, net.Tanh, net.Sigmoid, net.Abs, net.HardSwish, net.HardSigmoid, net.Gelu, net.LeakyRelu
        )
        return self.pick(
            plain, plain, lambda x: net.Clip(x, -0.5, 1.25), lambda x: net.PRelu(x, net.random(channels, 1, 1))
        )(x)

    def residual(self, x, channels, height, width, earlier):
        twins = [other for other in earlier[:-1] if self.shape(other) == (channels, height, width)]
        y = self.net.Conv(x, self.net.random(channels, channels, 3, 3), pads=[1, 1, 1, 1])
        return self.net.Sum(x, y, twins[0]) if twins else self.pick(self.net.Add, self.net.Sub)(x, y)

    def gate(self, x, channels, height, width, earlier):
        return self.net.Mul(x, self.net.Sigmoid(self.pick(self.net.GlobalAveragePool, self.net.Identity)(x)))

    def concat(self, x, channels, height, width, earlier):
        other = self.net.Relu(self.net.Conv(x, self.net.random(channels, channels, 1, 1, scale=self.pick(0.1, 2))))
        return self.net.Concat(other, x, axis=self.pick(1, 1, 2, -1))

    def move(self, x, channels, height, width, earlier):
        net = self.net
        moves = [
            lambda: net.Transpose(x, perm=[0, *(self.rng.permutation(3) + 1).tolist()]),
            lambda: net.Reshape(x, [net.batch if isinstance(net.batch, int) else -1, width, channels, height]),
            lambda: net.Slice(x, [-1], [-99], [self.pick(1, 2, 3)], [self.pick(-1, -2)]),
            lambda: net.Pad(x, [0, 1, 0, 1, 0, 0, 2, 1], self.pick(0.0, 0.75)),
            lambda: net.Pad(x, [0, 0, 1, 0, 0, 0, 0, 2], mode="edge"),
            lambda: net.Resize(x, None, [1.0, 1.0, 1.5, 2.0], mode="nearest"),
            lambda: net.DepthToSpace(
                net.Concat(x, net.Relu(x), x, net.Neg(x), axis=1), blocksize=2, mode=self.pick("DCR", "CRD")
            ),
            lambda: net.Split(x, [1, channels - 1], axis=1, outputs=2)[1] if channels > 1 else net.Dropout(x),
        ]
        return self.pick(*moves)()

    def reduce(self, x, channels, height, width, earlier):
        net = self.net
        if self.rng.random() < 0.4:
            return self.pick(
                lambda: net.MatMul(x, net.random(3, width).T), lambda: net.MatMul(net.random(4, height), x)
            )()
        return self.pick(net.ReduceMean, net.ReduceSum, net.ReduceMax)(x, self.pick([1], [2], [-1], [2, 3], [1, 3]))
