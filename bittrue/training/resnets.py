"""ResNet-20 and ResNet-50, plain or with transform layers where their authors put them. See docs/transforms.md."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bittrue.training.transforms import Name, replace_convolutions


class Block(nn.Module):
    """Two 3x3 convolutions, or a `bottleneck` of 1x1, 3x3 and 1x1. The names are torchvision's."""

    def __init__(self, inputs: int, outputs: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        inner = outputs // 4
        convolutions = (
            [_conv(inputs, inner, 1), _conv(inner, inner, 3, stride), _conv(inner, outputs, 1)]
            if bottleneck
            else [_conv(inputs, outputs, 3, stride), _conv(outputs, outputs, 3)]
        )
        self.depth = len(convolutions)
        for number, conv in enumerate(convolutions, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(conv.out_channels))
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or inputs != outputs:
            self.downsample = nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y.relu() if number > 1 else y))
        return torch.relu(y + self.downsample(x))


def resnet20(transform: Name | None = None, *, branches: int = 1, classes: int = 10, size: int = 32) -> nn.Module:
    """For RGB images of side `size`. With a `transform`, it replaces the second convolution of every block."""
    model = _resnet(_conv(3, 16, 3), nn.Identity(), [(16, 3), (32, 3), (64, 3)], classes, bottleneck=False)
    if transform is None:
        return model
    return replace_convolutions(model, torch.zeros(1, 3, size, size), "layer*.conv2", transform, branches=branches)


def resnet50(transform: Name | None = None, *, branches: int = 3, classes: int = 1000, size: int = 224) -> nn.Module:
    """For RGB images of side `size`. With a `transform`, it replaces the 3x3 convolution of every second block."""
    stages = [(256, 3), (512, 4), (1024, 6), (2048, 3)]
    model = _resnet(_conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), stages, classes, bottleneck=True)
    if transform is None:
        return model
    example = torch.zeros(1, 3, size, size)
    return replace_convolutions(model, example, "layer?.[135].conv2", transform, branches=branches)


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def _resnet(
    stem: nn.Conv2d, pool: nn.Module, stages: Sequence[tuple[int, int]], classes: int, bottleneck: bool
) -> nn.Module:
    """Each stage is (channels, blocks), and all but the first halve the map."""
    width = stem.out_channels
    parts = OrderedDict[str, nn.Module](conv1=stem, bn1=nn.BatchNorm2d(width), relu=nn.ReLU(), maxpool=pool)
    for number, (channels, blocks) in enumerate(stages, 1):
        first = Block(width, channels, 2 if number > 1 else 1, bottleneck)
        others = [Block(channels, channels, 1, bottleneck) for _ in range(blocks - 1)]
        parts[f"layer{number}"], width = nn.Sequential(first, *others), channels
    parts.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(width, classes))
    return nn.Sequential(parts)
