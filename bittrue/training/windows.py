"""Convolution and pooling in PyTorch, over any Window. Tensors and weights are NCHW."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from bittrue.graphs.ops import Pool, Window


def convolve(x: Tensor, weights: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    is_even = window.pads[:2] == window.pads[2:]
    x, pads = (x, window.pads[:2]) if is_even else (_padded(x, window, 0.0), (0, 0))
    if x.shape[3] + 2 * pads[1] < window.span(1) + window.stride[1]:
        # With channels last and one strided column of outputs, PyTorch 2.13 can return memory that it never wrote.
        x, weights = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (x, weights))
    return functional.conv2d(x, weights, bias, window.stride, pads, window.dilation, groups)


def pool(x: Tensor, op: Pool) -> Tensor:
    window, channels = op.window, x.shape[1]
    if op.kind == "sum":
        return convolve(x, x.new_ones(channels, 1, *window.kernel), None, window, channels)
    return functional.max_pool2d(_padded(x, window, -math.inf), window.kernel, window.stride, 0, window.dilation)


def _padded(x: Tensor, window: Window, value: float) -> Tensor:
    top, left, bottom, right = window.pads
    return functional.pad(x, (left, right, top, bottom), value=value) if any(window.pads) else x
