"""The image networks. Each takes images of any size."""

from typing import Any

import torch
from torch import Tensor, nn


class ImageNetwork(nn.Module):
    def __init__(self, name: str, shape: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        if name == "mnist":
            self.layers = _mnist(shape, classes)
        else:
            self.layers = {"vgg16": _vgg16, "resnet32": _resnet32, "resnet50": _resnet50}[name](shape[0], classes)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        # Convolutions and pooling are faster in this layout. `contiguous` would leave a grey image as it is.
        images = batch["image"]
        return self.layers(torch.empty_like(images, memory_format=torch.channels_last).copy_(images))


class _Norm(nn.BatchNorm2d):
    """Uses its running statistics on a single value, as an epoch's last batch can be, where torch would refuse."""

    def forward(self, values: Tensor) -> Tensor:
        if self.training and values.numel() == values.shape[1]:
            return nn.functional.batch_norm(values, self.running_mean, self.running_var, self.weight, self.bias)
        return super().forward(values)


class _Residual(nn.Module):
    def __init__(self, body: list[nn.Module], inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same else nn.Sequential(*_normed(inputs, outputs, 1, stride))

    def forward(self, values: Tensor) -> Tensor:
        return (self.body(values) + self.shortcut(values)).relu_()


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return [convolution, _Norm(outputs)]


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [*_normed(inputs, outputs, kernel, stride), nn.ReLU(inplace=True)]


def _head(inputs: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)]


def _mnist(shape: tuple[int, int, int], classes: int) -> nn.Sequential:
    inputs, height, width = shape
    padding = 2 if min(height, width) < 20 else 0  # or next to nothing would be left of a tiny image
    layers: list[nn.Module] = []
    for outputs in (20, 50):
        # Pooling before the ReLU gives the same values, for a quarter of its work.
        layers += [nn.Conv2d(inputs, outputs, 5, padding=padding), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        inputs, height, width = outputs, *((side + 2 * padding - 3) // 2 for side in (height, width))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(inputs * height * width, classes))


def _vgg16(inputs: int, classes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for outputs, depth, dropout in ((64, 2, 0.3), (128, 2, 0.4), (256, 3, 0.4), (512, 3, 0.4), (512, 3, 0.4)):
        for number in range(1, depth + 1):
            layers += _unit(inputs, outputs, 3)
            layers.append(nn.Dropout(dropout) if number < depth else nn.MaxPool2d(2, ceil_mode=True))
            inputs = outputs
    first_dense = [nn.AdaptiveAvgPool2d(1), nn.Dropout(0.5), *_unit(512, 512, 1), nn.Flatten(), nn.Dropout(0.5)]
    return nn.Sequential(*layers, *first_dense, nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, classes))


def _resnet32(channels: int, classes: int) -> nn.Sequential:
    layers, inputs = _unit(channels, 16, 3), 16
    for outputs in (16, 32, 64):
        for _ in range(5):
            stride = outputs // inputs
            body = [*_unit(inputs, outputs, 3, stride), *_normed(outputs, outputs, 3)]
            layers.append(_Residual(body, inputs, outputs, stride))
            inputs = outputs
    return nn.Sequential(*layers, *_head(inputs, classes))


def _resnet50(channels: int, classes: int) -> nn.Sequential:
    layers, inputs = [*_unit(channels, 64, 7, 2), nn.AvgPool2d(3, 2, 1)], 64
    for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(depth):
            stride = 2 if block == 0 and width > 64 else 1
            body = [*_unit(inputs, width, 1, stride), *_unit(width, width, 3), *_normed(width, 4 * width, 1)]
            layers.append(_Residual(body, inputs, 4 * width, stride))
            inputs = 4 * width
    return nn.Sequential(*layers, *_head(inputs, classes))
