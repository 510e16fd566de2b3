"""A convolution as a few fixed Chebyshev filters and a 1x1 mix, written as ordinary ONNX.

The filters and the mix are both linear, and act on different axes, so either may come first. `mix` is always
(outputs, inputs of a group, filters).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from bittrue.graphs.convolutions import Patch
from bittrue.graphs.graph import Graph
from bittrue.graphs.importer.table import Refusal
from bittrue.graphs.ops import FIXED_FILTER, MAX_FIXED_WEIGHT, Array, Conv, Sum, Window


def gram_vectors(taps: int, count: int) -> list[Array]:
    """The first discrete Chebyshev polynomials on so many even taps, each in its smallest whole numbers."""
    x = np.arange(1 - taps, taps, 2).astype(object)
    rows = [x * 0, x * 0 + 1]
    for n in range(min(count, taps) - 1):
        rows.append(((2 * n + 1) * x * rows[-1] - n * (taps**2 - n**2) * rows[-2]) // (n + 1))
    rows = [row // math.gcd(*row) for row in rows[1:]]
    if max(abs(row).max() for row in rows) > MAX_FIXED_WEIGHT:
        raise Refusal(f"on {taps} taps, degree {len(rows) - 1} needs filters of more than 16 bits")
    return [row.astype(np.float64) for row in rows]


def count_additions(graph: Graph) -> int:
    """Of one sample, in fixed filters and in sums of tensors. A weight takes one for each signed binary digit."""
    total = 0
    for node in graph.nodes:
        if isinstance(node.op, Conv) and node.op.fixed:
            sizes = np.abs(node.op.weights).astype(np.int64)
            total += (int(np.bitwise_count(sizes ^ 3 * sizes).sum()) - len(sizes)) * math.prod(node.shape[:2])
        elif isinstance(node.op, Sum):
            total += (len(node.inputs) - 1) * math.prod(node.shape)
    return total


class Bank(ABC):
    """The filters that stand in for kernels that slide as `window`. `stencils` is (filters, rows, columns)."""

    stencils: Array

    def __init__(self, window: Window) -> None:
        self.window = window

    @property
    def can_mix_first(self) -> bool:
        return self.window.stride == (1, 1)

    @abstractmethod
    def filter(self, patch: Patch, x: str) -> list[str]:
        """Each filter's response to every channel of `x`, at the positions of the window but for `mix_stride`."""

    @abstractmethod
    def mix_first(self, patch: Patch, x: str, mix: Array, bias: Array) -> None:
        """For a layer with few outputs, which leaves few channels to filter."""

    @property
    def mix_stride(self) -> tuple[int, int]:
        return 1, 1

    def project(self, kernels: Array) -> tuple[Array, float]:
        """The mix that comes closest to the kernels, and the share of their energy that it misses."""
        size = np.maximum(kernels.shape[2:], self.stencils.shape[1:])
        wanted, filters = (_centred(a, size).reshape(-1, size.prod()) for a in (kernels, self.stencils))
        mix = wanted @ np.linalg.pinv(filters)
        missed = np.square(mix @ filters - wanted).sum() / (np.square(wanted).sum() or 1)
        return mix.reshape(*kernels.shape[:2], -1), float(missed)

    def features(self, patch: Patch, x: str) -> str:
        """What the mix reads: group by group, each filter's response to each channel."""
        responses, groups = self.filter(patch, x), patch.layer.groups
        if len(responses) == 1:
            return responses[0]
        joined = patch.add("Concat", "filtered", responses, axis=1)
        if groups == 1:
            return joined
        order = np.arange(len(responses) * patch.layer.x.shape[1]).reshape(len(responses), groups, -1).swapaxes(0, 1)
        return patch.add("Gather", "grouped", [joined, patch.constant("order", order.ravel())], axis=1)

    def filter_first(self, patch: Patch, x: str, mix: Array, bias: Array) -> None:
        weights = mix.swapaxes(1, 2).reshape(len(mix), -1)
        _mix(patch, "mix", self.features(patch, x), weights, bias, self.mix_stride)


class Basis(Bank):
    """Products of a vertical and a horizontal polynomial, of total degree below `order`."""

    def __init__(self, window: Window, order: int) -> None:
        super().__init__(window)
        # A gain near one keeps the responses, which share a format, about as large as the input.
        self.down, self.across = (
            [row / 2 ** round(math.log2(np.abs(row).sum())) for row in gram_vectors(taps, order)]
            for taps in window.kernel
        )
        self.degrees = [(p, q) for p in range(len(self.down)) for q in range(len(self.across)) if p + q < order]
        self.stencils = np.array([np.outer(self.down[p], self.across[q]) for p, q in self.degrees])

    def filter(self, patch: Patch, x: str) -> list[str]:
        w, channels = self.window, patch.layer.x.shape[1]
        if 1 in w.kernel:
            return [_fixed(patch, f"degree{k}", x, s[None], channels, w) for k, s in enumerate(self.stencils)]
        top, left, bottom, right = w.pads
        vertical = Window((w.kernel[0], 1), (w.stride[0], 1), (w.dilation[0], 1), (top, 0, bottom, 0))
        horizontal = Window((1, w.kernel[1]), (1, w.stride[1]), (1, w.dilation[1]), (0, left, 0, right))
        columns = [
            _fixed(patch, f"degree{p}", x, row[None, :, None], channels, vertical) for p, row in enumerate(self.down)
        ]
        return [
            _fixed(patch, f"degree{p}_{q}", columns[p], self.across[q][None, None], channels, horizontal)
            for p, q in self.degrees
        ]

    @property
    def can_mix_first(self) -> bool:
        """All the stencils are then one filter, in the steps of the finest."""
        steps = self.stencils * 2.0 ** np.arange(31).reshape(-1, 1, 1, 1)
        fits = (steps == np.rint(steps)) & (np.abs(steps) <= MAX_FIXED_WEIGHT)
        return super().can_mix_first and bool(fits.all(axis=(1, 2, 3)).any())

    def mix_first(self, patch: Patch, x: str, mix: Array, bias: Array) -> None:
        mixed = _mix(patch, "mix", x, mix.swapaxes(1, 2).reshape(-1, mix.shape[1]))
        _fixed(patch, "filters", mixed, self.stencils, len(mix), self.window, bias)


class ChebNet(Bank):
    """T_0(L) to T_(order - 1)(L). L, the grid's Laplacian scaled to [-1, 1], is minus the mean of the neighbours."""

    def __init__(self, window: Window, order: int) -> None:
        super().__init__(window)
        if not all(taps % 2 for taps in window.kernel):
            raise Refusal(f"chebnet needs a centre tap, and its kernel is {window.kernel[0]} x {window.kernel[1]}")
        reach = [int(taps > 1) for taps in window.kernel]
        near = np.add.outer(*(np.abs(np.arange(-r, r + 1)) for r in reach)) == 1
        self.laplacian = -(near / near.sum())
        pads = np.multiply(reach, window.dilation).tolist()
        self.step = Window(near.shape, dilation=window.dilation, pads=(*pads, *pads))
        # How far the kernel's centre goes past each edge of the input. Below zero, it stays inside.
        self.margins = np.array(window.pads) - [window.span(axis) // 2 for axis in (0, 1, 0, 1)]
        terms = [_centred(np.ones((1, 1)), 2 * (order - 1) * np.array(reach) + 1)]
        for k in range(1, order):
            shifts = np.argwhere(near) - reach
            moved = -np.mean([np.roll(terms[-1], shift, (0, 1)) for shift in shifts], axis=0)
            terms.append(moved if k == 1 else 2 * moved - terms[-2])
        self.stencils = np.array(terms)

    @property
    def mix_stride(self) -> tuple[int, int]:
        return self.window.stride

    def filter(self, patch: Patch, x: str) -> list[str]:
        terms, channels = [self._padded(patch, x)], patch.layer.x.shape[1]
        for k in range(1, len(self.stencils)):
            if k == 1:
                terms.append(self._times_laplacian(patch, "T1", terms[0], 1, channels))
            else:
                doubled = self._times_laplacian(patch, f"2LT{k - 1}", terms[-1], 2, channels)
                terms.append(patch.add("Sub", f"T{k}", [doubled, terms[-2]]))
        return [self._cropped(patch, term) for term in terms]

    def mix_first(self, patch: Patch, x: str, mix: Array, bias: Array) -> None:
        """Clenshaw's form of the recurrence: b[k] = mixed[k] + 2 L b[k + 1] - b[k + 2], with L alone for k = 0."""
        x = self._padded(patch, x)
        later: list[str] = []
        for k in reversed(range(len(self.stencils))):
            b = _mix(patch, f"mix{k}", x, mix[..., k], None if k else bias)
            if later:
                moved = self._times_laplacian(patch, f"Lb{k + 1}", later[-1], 2 if k else 1, len(mix))
                b = patch.add("Add", f"sum{k}", [b, moved])
            later.append(patch.add("Sub", f"b{k}", [b, later[-2]]) if len(later) > 1 else b)
        self._cropped(patch, later[-1])

    def _times_laplacian(self, patch: Patch, role: str, x: str, factor: int, channels: int) -> str:
        return _fixed(patch, role, x, factor * self.laplacian[None], channels, self.step)

    def _padded(self, patch: Patch, x: str) -> str:
        before, after = (_spatial(patch, half) for half in self.margins.clip(min=0).reshape(2, 2).tolist())
        return _moved(patch, "Pad", x, 11, pads=[0, 0, *before, 0, 0, *after]) if any(before + after) else x

    def _cropped(self, patch: Patch, x: str) -> str:
        before, after = (_spatial(patch, half) for half in self.margins.clip(max=0).reshape(2, 2).tolist())
        if not any(before + after):
            return x
        starts, ends, axes = [-cut for cut in before], [cut or 2**31 - 1 for cut in after], [2, 3][: len(before)]
        return _moved(patch, "Slice", x, 10, starts=starts, ends=ends, axes=axes)


BANKS: dict[str, type[Basis | ChebNet]] = {"basis": Basis, "chebnet": ChebNet}


def _centred(kernels: Array, size: Array) -> Array:
    margins = (size - kernels.shape[-2:]) // 2
    return np.pad(kernels, [(0, 0)] * (kernels.ndim - 2) + [(margin, margin) for margin in margins])


def _spatial(patch: Patch, pair: Sequence[int]) -> list[int]:
    """A 1-D layer has no vertical axis."""
    return list(pair[4 - len(patch.layer.x.shape) :])


def _moved(patch: Patch, operator: str, x: str, since: int, **lists: Any) -> str:
    """From the opset `since` on, the operator takes as inputs what were its attributes."""
    if patch.opset < since:
        return patch.add(operator, operator.lower(), [x], **lists)
    return patch.add(operator, operator.lower(), [x, *(patch.constant(*entry) for entry in lists.items())])


def _conv(patch: Patch, role: str, x: str, weights: Array, bias: Array | None, groups: int, window: Window) -> str:
    kernel = _spatial(patch, window.kernel)
    inputs = [x, patch.constant(f"{role}.weight", weights.reshape(*weights.shape[:2], *kernel))]
    return patch.add(
        "Conv",
        role,
        inputs if bias is None else [*inputs, patch.constant(f"{role}.bias", bias.astype(np.float64))],
        group=groups,
        kernel_shape=kernel,
        strides=_spatial(patch, window.stride),
        dilations=_spatial(patch, window.dilation),
        pads=_spatial(patch, window.pads[:2]) + _spatial(patch, window.pads[2:]),
    )


def _mix(
    patch: Patch, role: str, x: str, weights: Array, bias: Array | None = None, stride: tuple[int, int] = (1, 1)
) -> str:
    return _conv(patch, role, x, weights, bias, patch.layer.groups, Window(stride=stride))


def _fixed(
    patch: Patch, role: str, x: str, filters: Array, groups: int, window: Window, bias: Array | None = None
) -> str:
    """Each group of channels is filtered, one channel by each of `filters`, and summed."""
    y = _conv(patch, role, x, filters[None].repeat(groups, axis=0), bias, groups, window)
    patch.nodes[-1].doc_string = FIXED_FILTER
    return y
