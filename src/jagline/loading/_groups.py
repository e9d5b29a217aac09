"""Rows that must be in one batch and one slice, such as the documents of a query under a ranking loss."""

from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import ConcatDataset, Subset

from jagline.loading._gather import BatchSource, StoreSource
from jagline.loading._memory_store import WHOLE_GROUPS, MemoryStore
from jagline.store._columns import offsets_of
from jagline.store._store import Store
from jagline.util._messages import say_once

LARGEST_GROUP = 1 << 14  # rows; LightGBM refuses a query of over 10,000


def has_whole_groups(source: BatchSource, loss: Any = None) -> bool:
    """Whether the rows were encoded for ranking, or the loss is a method of a `Target` that ranks."""
    rows: Any = source.store if isinstance(source, StoreSource) else source.dataset
    while isinstance(rows, (Subset, ConcatDataset)):
        rows = rows.dataset if isinstance(rows, Subset) else rows.datasets[0]
    is_marked = isinstance(rows, (Store, MemoryStore)) and rows.metadata.get(WHOLE_GROUPS)
    return bool(is_marked) or getattr(getattr(loss, "__self__", None), WHOLE_GROUPS, False) is True


class Groups:
    """Which rows belong together, given each row's group id. It takes 8 bytes for each row.

    A group of over `largest` rows would not fit in memory as a batch. Its rows are dealt out in turn into even parts,
    each of which counts as a group.
    """

    def __init__(self, ids: np.ndarray, largest: int) -> None:
        self._numbers = pa.array(ids).dictionary_encode().indices.to_numpy(zero_copy_only=False, writable=True)
        self._index()
        if not len(huge := np.flatnonzero(self._sizes > largest)):
            return
        say_once(
            f"a group has {self._sizes.max():,} rows; the loss compares its rows within parts of at most {largest:,}",
            topic="huge groups",
        )
        count = len(self._sizes)
        for start, size in zip(self._starts[huge].tolist(), self._sizes[huge].tolist(), strict=True):
            parts = -(-size // largest)
            self._numbers[self._order[start : start + size]] = count + np.arange(size) % parts
            count += parts
        self._index()

    def led_by(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The groups whose first row is among `rows`, in that order: their rows, and where each starts and ends."""
        numbers = self._numbers[rows]
        numbers = numbers[self._order[self._starts[numbers]] == rows]
        bounds = offsets_of(sizes := self._sizes[numbers])
        places = np.repeat(self._starts[numbers] - bounds[:-1], sizes) + np.arange(bounds[-1])
        return self._order[places].astype(np.int64), bounds

    def cuts_near(self, rows: np.ndarray, wanted: list[int]) -> list[int]:
        """Where to cut a batch: at the border of a group that is nearest to each wanted cut. Some may coincide."""
        borders = np.flatnonzero(np.diff(self._numbers[rows], prepend=-1, append=-1))
        nearest = np.searchsorted((borders[1:] + borders[:-1]) / 2, wanted)
        return without_single_rows(np.unique(borders[nearest])).tolist()

    def few_rows(self) -> np.ndarray:
        """Up to four rows from each of the first groups, for a check that must be small and yet span some groups."""
        numbers = np.flatnonzero(self._sizes > (self._sizes.max() > 1))[:64]
        ends = self._starts[numbers] + self._sizes[numbers].clip(max=4)
        return np.concatenate([self._order[start:end] for start, end in zip(self._starts[numbers], ends, strict=True)])

    def _index(self) -> None:
        self._sizes = np.bincount(self._numbers)
        self._starts = offsets_of(self._sizes)
        self._order = np.argsort(self._numbers, kind="stable").astype(np.uint32 if self._starts[-1] < 2**32 else int)


def without_single_rows(cuts: np.ndarray) -> np.ndarray:
    """Join each part of one row to a neighbour, since BatchNorm refuses it: [0, 1, 5, 8, 9] becomes [0, 5, 9]."""
    inner = cuts[1:-1]
    return np.concatenate([cuts[:1], inner[(inner - cuts[:-2] > 1) & (cuts[-1] - inner > 1)], cuts[1:][-1:]])
