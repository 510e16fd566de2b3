"""Transform-domain perceptron layers for PyTorch, and two ways to put them into a model. See docs/transforms.md."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.graphs import transforms
from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Array

Name = Literal["dct", "hadamard", "sequency", "wavelet"]

_KINDS: dict[Name, transforms.Kind] = {
    "dct": "dct",
    "hadamard": "hadamard",
    "sequency": "hadamard",
    "wavelet": "wavelet",
}
_POOLS = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d, nn.AvgPool2d, nn.MaxPool2d)


def matrices(transform: Name, length: int) -> tuple[Array, Array]:
    """The transform of `length` values, (frequencies, length), and its inverse, (length, frequencies).

    Padding and cropping are the columns and rows that they lack. The constant row has unit length, which makes the
    DCT and Hadamard transforms orthonormal, so that a threshold means the same at every size.
    """
    if transform not in _KINDS:
        raise InputError(f"{transform!r} is not a transform. Choose from {', '.join(_KINDS)}.")
    if not 1 <= length <= transforms.MAX_SIZE:
        raise InputError(f"A side of the map is {length}. It must be from 1 to {transforms.MAX_SIZE}.")
    bits = (length - 1).bit_length()
    size = length if transform == "dct" else 1 << bits
    order = list(range(size))
    if transform in ("sequency", "wavelet"):
        order = [int(f"{place ^ place >> 1:0{bits}b}"[::-1], 2) for place in order]
    forward, inverse = (transforms.matrix(_KINDS[transform], size, inverse) for inverse in (False, True))
    return forward[order, :length] / forward[0, 0] / size**0.5, inverse[:length, order] / inverse[0, 0] / size**0.5


class TransformLayer(nn.Module):
    """Transform the map; in each branch scale, mix and threshold the frequencies; add the branches; transform back.

    `size` is the map's side, or its (height, width). `residual` adds the input to the output. By default a layer has
    it if it has one branch and keeps the number of channels.
    """

    forward_down: Tensor
    forward_across: Tensor
    inverse_down: Tensor
    inverse_across: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: int | tuple[int, int],
        transform: Name = "hadamard",
        *,
        branches: int = 1,
        residual: bool | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__()
        if min(in_channels, out_channels, branches) < 1:
            raise InputError(
                f"A layer needs at least one of each: in_channels={in_channels}, out_channels={out_channels}, "
                f"branches={branches}."
            )
        if residual and in_channels != out_channels:
            raise InputError(f"A residual cannot add {in_channels} channels to {out_channels}. Pass residual=False.")
        height, width = np.broadcast_to(size, 2).tolist()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.size, self.transform = (height, width), transform
        self.residual = branches == 1 and in_channels == out_channels if residual is None else residual
        (down, up), (across, back) = matrices(transform, height), matrices(transform, width)
        constants = {"forward_down": down, "forward_across": across.T, "inverse_down": up, "inverse_across": back.T}
        for name, matrix in constants.items():
            tensor = torch.tensor(np.ascontiguousarray(matrix), dtype=torch.get_default_dtype())
            self.register_buffer(name, tensor, persistent=False)
        self.branches = nn.ModuleList(
            Branch(in_channels, out_channels, (len(down), len(across))) for _ in range(branches)
        )
        self.bias = nn.Parameter(torch.zeros(out_channels, 1, 1)) if bias else None

    def forward(self, input: Tensor) -> Tensor:  # named as Conv2d's is
        # The TorchScript exporter warns of any test of a shape.
        if not torch.jit.is_tracing() and input.shape[-2:] != self.size:  # type: ignore[attr-defined, no-untyped-call]
            raise InputError(
                f"This layer was built for maps of {self.size}, and was given {tuple(input.shape[-2:])}. "
                "Its parameters are per frequency: resize the input, or build the layer for this size."
            )
        spectrum = self._product(self.forward_down, input, self.forward_across)
        first, *others = (branch(spectrum) for branch in self.branches)
        y = self._product(self.inverse_down, sum(others, first), self.inverse_across)
        if self.bias is not None:
            y = y + self.bias
        return y + input if self.residual else y

    def _product(self, down: Tensor, x: Tensor, across: Tensor) -> Tensor:
        """A side of one needs no transform, and a product with [[1]] would still cost a stage."""
        x = x @ across if self.size[1] > 1 else x
        return down @ x if self.size[0] > 1 else x

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {self.size}, {self.transform!r}, residual={self.residual}"


class Branch(nn.Module):
    """`scale` and `threshold` have one entry per frequency, shared by the channels."""

    def __init__(self, in_channels: int, out_channels: int, frequencies: tuple[int, int]) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.rand(frequencies))
        self.mix = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.threshold = nn.Parameter(0.1 * torch.rand(frequencies))

    def forward(self, spectrum: Tensor) -> Tensor:
        z: Tensor = self.mix(self.scale * spectrum)
        # Neither exporter can write copysign, and softshrink has one threshold for all values.
        return z.sign() * (z.abs() - self.threshold.abs()).relu()


def replace_convolutions(
    model: nn.Module,
    example: Tensor | tuple[Tensor, ...],
    names: str | Sequence[str],
    transform: Name = "hadamard",
    *,
    branches: int = 1,
    residual: bool | None = None,
) -> nn.Module:
    """A copy of `model` with an untrained layer in place of each chosen convolution.

    `names` are those of `named_modules`, or patterns such as `"layer*.conv2"`. `example` is a batch of inputs, which
    shows the size of each map.
    """
    model = copy.deepcopy(model)
    found = {name: part for name, part in model.named_modules(remove_duplicate=False) if isinstance(part, nn.Conv2d)}
    chosen: dict[str, nn.Conv2d] = {}
    for pattern in [names] if isinstance(names, str) else names:
        matches = {name: conv for name, conv in found.items() if name == pattern or fnmatchcase(name, pattern)}
        if not matches:
            raise InputError(f"No convolution is called {pattern!r}. The model has: {', '.join(found) or 'none'}.")
        chosen |= matches
    calls = _calls(model, example)
    for conv, name in {conv: name for name, conv in chosen.items()}.items():
        given, made = _only_shapes(calls[conv], name)
        if given[1:] != made[1:] or conv.groups != 1:
            problem = f"has {conv.groups} groups" if conv.groups != 1 else f"turns {given[1:]} into {made[1:]}"
            raise InputError(
                f"{name!r} {problem}, but a transform layer keeps the size of its map and mixes all channels. "
                "Leave it out of the names."
            )
        has_bias = conv.bias is not None
        layer = TransformLayer(
            given[0], made[0], (given[1], given[2]), transform, branches=branches, residual=residual, bias=has_bias
        )
        model = _replace(model, conv, layer.to(conv.weight).train(conv.training))
    return model


def add_before_pooling(
    model: nn.Module, example: Tensor | tuple[Tensor, ...], transform: Name = "hadamard", *, after: str | None = None
) -> nn.Module:
    """A copy of `model` with an untrained one-branch layer and a batch norm before its last global pooling.

    A model that pools with a function, not a module, needs `after`: the name of the module that makes the last map.
    """
    model = copy.deepcopy(model)
    calls, parts = _calls(model, example), dict(model.named_modules(remove_duplicate=False))
    if after is None:
        pools = [part for part, shapes in calls.items() if isinstance(part, _POOLS) and _is_global(*shapes[-1])]
        if not pools:
            raise InputError("The model has no global pooling module. Pass after=, the module that makes the last map.")
        old = pools[-1]
        shape, _ = _only_shapes(calls[old], next(name for name, part in parts.items() if part is old), once=True)
    elif after not in parts:
        raise InputError(f"No module is called {after!r}. Give a name that model.named_modules() lists.")
    else:
        old = parts[after]
        _, shape = _only_shapes(calls[old], after, once=True)
    channels, height, width = shape
    like = next(model.parameters(), torch.zeros(()))
    layer = TransformLayer(channels, channels, (height, width), transform)
    extra = [part.to(like).train(model.training) for part in (layer, nn.BatchNorm2d(channels))]
    new = nn.Sequential(*extra, old) if after is None else nn.Sequential(old, *extra)
    new.training = model.training
    return _replace(model, old, new)


_Shapes = tuple[tuple[int, ...], tuple[int, ...]]


def _calls(model: nn.Module, example: Tensor | tuple[Tensor, ...]) -> dict[nn.Module, list[_Shapes]]:
    """One sample's shape going in and coming out, at each call of each module. The module that ran last is last."""
    calls: dict[nn.Module, list[_Shapes]] = defaultdict(list)

    def shape(value: object) -> tuple[int, ...]:
        return tuple(value.shape[-3:]) if isinstance(value, Tensor) and value.ndim == 4 else ()

    def record(part: nn.Module, inputs: tuple[object, ...], named: dict[str, object], output: object) -> None:
        calls[part] = [*calls.pop(part, []), (shape(next(iter((*inputs, *named.values())), None)), shape(output))]

    modes = {part: part.training for part in model.modules()}
    hooks = [part.register_forward_hook(record, with_kwargs=True) for part in modes]
    try:
        with torch.no_grad():  # and not training, which would move the batch norms' statistics
            model.eval()(*example if isinstance(example, tuple) else (example,))
    except (RuntimeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The model cannot run the example: {cause}. Give a batch, as in training.") from error
    for hook, (part, training) in zip(hooks, modes.items(), strict=True):
        hook.remove()
        part.training = training
    return calls


def _only_shapes(calls: list[_Shapes], name: str, once: bool = False) -> _Shapes:
    if not calls:
        raise InputError(f"{name!r} does not run on the example, so the size of its map is unknown. Choose another.")
    if len(calls if once else set(calls)) > 1:
        raise InputError(f"{name!r} runs {len(calls)} times, on different maps. Give each use a module of its own.")
    if not calls[0][1]:
        raise InputError(f"{name!r} makes no batch of maps, (samples, channels, height, width). Check the example.")
    return calls[0]


def _is_global(given: tuple[int, ...], made: tuple[int, ...]) -> bool:
    return made[1:] == (1, 1) != given[1:]


def _replace(model: nn.Module, old: nn.Module, new: nn.Module) -> nn.Module:
    """Under every name that it has, so that what was shared stays shared."""
    if model is old:
        return new
    for name in [name for name, part in model.named_modules(remove_duplicate=False) if part is old]:
        model.set_submodule(name, new)
    return model
