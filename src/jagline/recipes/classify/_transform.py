"""A stored batch to the model's input: class numbers, table rows for words, and standardised, augmented images."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import jagline as jl
from jagline.recipes.classify._encoding import Encoding

SMALL_SIDE = 64
_SHIFT = 1 / 8  # of a side: 4 of CIFAR's 32 pixels, and the 32 of 256 that a crop of 224 leaves
_WARP_SHIFT, _WARP_TURN, _WARP_SCALE = 0.07, math.radians(10), 0.1


class Transform:
    def __init__(self, encoding: Encoding, augment: str = "none") -> None:
        self._augment = augment
        self._numbers = {label: number for number, label in enumerate(encoding.classes)}
        self._words = np.array(encoding.words, np.int64)
        self._mean, self._deviation = (torch.tensor(x).view(-1, 1, 1) for x in (encoding.mean, encoding.deviation))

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
    """Small images keep their size, and repeat their edges where they move. Large ones are cut to 7/8 of each side."""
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
    """The size that `augmented` gives."""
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
