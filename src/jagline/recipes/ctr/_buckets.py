"""Moving rows from one bucket of a number to another, so that a bucket has enough rows to learn from."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from jagline.features import Layout
from jagline.features._encoder import CONTEXT

_LATEST_SHARE, _MOVED_SHARE = 0.25, 0.3


class MovedBuckets(nn.Module):
    """Replaces a batch's table rows by those in `targets`: all of them, or in training alone a random `share`."""

    targets: Tensor

    def __init__(self, targets: np.ndarray, share: float | None = None) -> None:
        super().__init__()
        self._share = share
        self.register_buffer("targets", torch.tensor(targets), persistent=False)

    @classmethod
    def merged(cls, layout: Layout, most: int) -> Self | None:
        """Neighbouring buckets share their middle one's row, so that a field has at most this many."""
        if not (most and any(count > most for _, _, count in layout.buckets)):
            return None
        targets = _unmoved(layout)
        for _, first, count in layout.buckets:
            for run in np.array_split(targets[first : first + count], min(most, count)):
                run[:] = run[len(run) // 2]
        return cls(targets)

    @classmethod
    def to_latest(cls, layout: Layout, times: Sequence[int]) -> Self | None:
        """Every future row falls in a time's last bucket, which must not learn the chance labels of a few rows."""
        if not times:
            return None
        targets = _unmoved(layout)
        for field, first, count in layout.buckets:
            if field in times:
                targets[first + int(count * (1 - _LATEST_SHARE)) : first + count] = first + count - 1
        return cls(targets, _MOVED_SHARE)

    def forward(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        if "index" not in batch or not (self._share is None or self.training):
            return batch
        ids = batch["index"].values
        is_moved = (ids >= 0) & (ids < len(self.targets))
        if self._share is not None:
            is_moved &= torch.rand(len(ids), device=ids.device) < self._share
        targets = self.targets.index_select(0, ids.clamp(0, len(self.targets) - 1)).to(ids.dtype)
        own = {"index": batch["index"].with_values(torch.where(is_moved, targets, ids))}
        return {**batch, **own} | ({CONTEXT: self(batch[CONTEXT])} if CONTEXT in batch else {})


def _unmoved(layout: Layout) -> np.ndarray:
    return np.arange(max(first + count for _, first, count in layout.buckets))
