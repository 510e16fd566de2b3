"""Networks with random weights: ResNet-18, and shapes that suit no tile."""

import itertools

from tests.networks import Net


def _conv(net, x, inputs, outputs, kernel, stride=1, group=1, relu=True, **more):
    kernel = (kernel, kernel) if isinstance(kernel, int) else kernel
    pads = [size // 2 * more.get("dilations", [1])[0] for size in kernel] * 2
    weights = net.random(outputs, inputs // group, *kernel) * 1.4
    y = net.Conv(
        x, weights, net.random(outputs, scale=0.1), pads=pads, strides=[stride] * len(kernel), group=group, **more
    )
    return net.Relu(y) if relu else y


def _classify(net, x, channels, classes=10):
    return net.model(net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.random(classes, channels), transB=1))


def resnet18():
    net, width = Net(18), 64
    x = net.MaxPool(_conv(net, net.input(3, 224, 224), 3, 64, 7, 2), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // width
        y = _conv(net, _conv(net, x, width, outputs, 3, stride), outputs, outputs, 3, relu=False)
        x = net.Relu(net.Add(y, _conv(net, x, width, outputs, 1, 2, relu=False) if stride > 1 else x))
        width = outputs
    return _classify(net, x, 512, 1000)


def chain(shape, *layers):
    """Each layer is (outputs, kernel), or also a stride, or also its groups."""
    net = Net(18)
    x, width = net.input(*shape), shape[0]
    for outputs, *more in layers:
        x, width = _conv(net, x, width, outputs, *more), outputs
    return _classify(net, x, width)


def dense(*widths):
    net = Net(18)
    x = net.input(widths[0])
    for inputs, outputs in itertools.pairwise(widths):
        x = net.Relu(net.Gemm(x, net.random(outputs, inputs) * 1.4, transB=1))
    return net.model(x)


def leaky_detector():
    net = Net(18)
    x, width = net.input(3, 160, 160), 3
    for outputs in (16, 32, 64, 128):
        x = net.LeakyRelu(_conv(net, x, width, outputs, 3, relu=False), alpha=0.1)
        x, width = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), outputs
    return net.model(_conv(net, x, width, 75, 1, relu=False))


def denoiser():
    net = Net(18)
    x = _conv(net, _conv(net, net.input(3, 360, 640), 3, 24, 3), 24, 24, 3, dilations=[2, 2])
    return net.model(_conv(net, x, 24, 3, 3, relu=False))


SHAPES = {
    "Odd channels: 5, 27, 45, 83": lambda: chain((5, 37, 41), (27, 3), (45, 3, 2), (83, 3), (83, 1)),
    "A 3-channel 7x7 stem alone": lambda: chain((3, 224, 224), (40, 7, 2)),
    "Depthwise 5x5 and 1x1": lambda: chain((3, 96, 96), (72, 3, 2), *[(72, 5, 1, 72), (72, 1)] * 3),
    "Grouped, 8 channels a group": lambda: chain((3, 56, 56), (128, 3, 2), *[(128, 3, 1, 16), (128, 1)] * 2),
    "1-D, 4,000 long": lambda: chain((2, 4000), (24, (9,), 2), (48, (7,), 2), (96, (5,), 2), (96, (3,))),
    "360 x 640 in and out, dilated": denoiser,
    "LeakyRelu and max pools": leaky_detector,
    "Dense, 4,096 wide": lambda: dense(2000, 4096, 4096, 100),
    "Dense, 64 wide": lambda: dense(16, 64, 32, 32, 5),
}
