"""The image networks and the LSTM, and the transform that turns a stored batch into their input."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

import jagline as jl
from jagline.nn._dropout import Dropout
from jagline.recipes.classify._preprocessor import ExamplePreprocessor

# On the CPU, the backward pass of a packed LSTM fills a tensor the size of its whole input at every time step. Running
# a few steps at a time keeps that from growing with the square of the length.
_CPU_STEPS_AT_ONCE = 16

SMALL_SIDE = 64
_SHIFT = 1 / 8  # of a side: 4 of CIFAR's 32 pixels, and the 32 of 256 that a crop of 224 leaves
_WARP_SHIFT, _WARP_TURN, _WARP_SCALE = 0.07, math.radians(10), 0.1


class ImageNetwork(nn.Module):
    """One of the image networks, by name. Each takes images of any size."""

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
    """BatchNorm that uses its running statistics on a single value, which torch refuses and a last batch can be."""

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
            layers.append(Dropout(dropout) if number < depth else nn.MaxPool2d(2, ceil_mode=True))
            inputs = outputs
    first_dense = [nn.AdaptiveAvgPool2d(1), Dropout(0.5), *_unit(512, 512, 1), nn.Flatten(), Dropout(0.5)]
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


class TextNetwork(nn.Module):
    """An LSTM over ragged text, with no padding."""

    def __init__(self, words: int, dim: int, classes: int, pooling: str) -> None:
        super().__init__()
        self.pooling = pooling
        self.words = jl.Embedding(words, dim)
        self.projection = nn.Linear(dim, dim)
        self.lstm = nn.LSTM(dim, dim)
        self.output = nn.Linear(dim, classes)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        return self.logits(self.states(batch["words"]))

    def word_vectors(self, rows: Tensor) -> Tensor:
        return self.projection(self.words(rows)).tanh()

    def logits(self, states: jl.Ragged) -> Tensor:
        if self.pooling == "max":
            return self.output(jl.nn.pool(states, "max"))
        return self.output(states.values[states.offsets[1:] - 1])

    def states(self, words: jl.Ragged) -> jl.Ragged:
        """The LSTM's output after each word. Packed order has each text's first word, longest text first, and so on."""
        rank = words.lengths.argsort(descending=True, stable=True).argsort()
        texts_at_step = words.positions.bincount()
        packed_place = (texts_at_step.cumsum(0) - texts_at_step)[words.positions] + rank[words.row_ids]
        packed_ids = torch.empty_like(words.values).index_copy_(0, packed_place, words.values)
        inputs = self.word_vectors(packed_ids)
        spans = texts_at_step.cpu().split(_CPU_STEPS_AT_ONCE if inputs.is_cpu else len(texts_at_step))
        outputs = []
        state: tuple[Tensor, ...] | None = None
        for sizes, part in zip(spans, inputs.split([int(sizes.sum()) for sizes in spans]), strict=True):
            unfinished = state and tuple(half[:, : int(sizes[0])] for half in state)
            output, state = self.lstm(PackedSequence(part, sizes), unfinished)
            outputs.append(output.data)
        return words.with_values(torch.cat(outputs).index_select(0, packed_place))


class Transform:
    """Maps a stored batch to the model's input: class numbers, table rows for words, or standardised images."""

    def __init__(self, learnt: ExamplePreprocessor, augment: str = "none") -> None:
        self._augment = augment
        self._numbers = {label: number for number, label in enumerate(learnt.classes or [])}
        self._words = np.array(learnt.words, np.int64)
        self._mean, self._deviation = (torch.tensor(x).view(-1, 1, 1) for x in (learnt.mean, learnt.deviation))

    def __call__(self, batch: dict[str, Any], context: jl.Context) -> dict[str, Any]:
        ready: dict[str, Any] = {}
        if "words" in batch:
            ready["words"] = batch["words"].with_values(self._table_rows(batch["words"].values.numpy()))
        else:
            images = augmented(batch["image"], self._augment if context.training else "none", context.rng)
            ready["image"] = (images - self._mean).div_(self._deviation)
        if "label" in batch:  # a store that is only predicted may hold labels of its own
            ready["label"] = torch.tensor([self._numbers.get(label, -100) for label in batch["label"]])
        return ready

    def _table_rows(self, keys: np.ndarray) -> Tensor:
        """A known word's place in the sorted vocabulary, counted from 1, and 0 for any other."""
        rows = np.searchsorted(self._words, keys, "right")
        if len(self._words):
            rows[self._words[rows - 1] != keys] = 0
        return torch.from_numpy(rows)


def augmented(images: Tensor, how: str, generator: torch.Generator) -> Tensor:
    """The images, varied at random as `how` says.

    Small images keep their size, and repeat their edges where they move. Large ones are cut to 7/8 of each side.
    """
    count, channels, height, width = images.shape
    large = max(height, width) > SMALL_SIDE
    if how == "warp":
        images = _warped(images.float(), generator)
    moves = how in ("shift", "mirror")
    if not (moves or large):
        return images
    rows, columns = (_window(side, count, generator if moves else None, cut=large) for side in (height, width))
    if how == "mirror":
        columns = torch.where(torch.rand(count, 1, generator=generator) < 0.5, columns.flip(1), columns)
    images = images.gather(2, rows[:, None, :, None].expand(-1, channels, -1, width))
    return images.gather(3, columns[:, None, None, :].expand(-1, channels, rows.shape[1], -1))


def input_size(height: int, width: int) -> tuple[int, int]:
    """The height and width of the images that `augmented` gives."""
    if max(height, width) <= SMALL_SIDE:
        return height, width
    return height - int(height * _SHIFT), width - int(width * _SHIFT)


def _window(side: int, count: int, generator: torch.Generator | None, *, cut: bool) -> Tensor:
    """For each image, the places along one side to read from: around the centre, or moved at random."""
    margin = int(side * _SHIFT)
    if generator is None:
        starts = torch.full((count, 1), margin // 2)
    else:
        starts = torch.randint(0 if cut else -margin, margin + 1, (count, 1), generator=generator)
    return (starts + torch.arange(side - margin if cut else side)).clamp_(0, side - 1)


def _warped(images: Tensor, generator: torch.Generator) -> Tensor:
    turn, scale, right, down = torch.rand(4, len(images), generator=generator) * 2 - 1
    cos, sin = (wave(turn * _WARP_TURN) * (1 + scale * _WARP_SCALE) for wave in (torch.cos, torch.sin))
    aspect = images.shape[2] / images.shape[3]  # the grid runs from -1 to 1 along either side
    matrices = torch.stack([cos, -sin * aspect, 2 * _WARP_SHIFT * right, sin / aspect, cos, 2 * _WARP_SHIFT * down], 1)
    grid = functional.affine_grid(matrices.view(-1, 2, 3), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
