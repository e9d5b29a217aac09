"""Batches from a store: one kernel call, whatever the number of batches, rows and columns."""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from jagline.loading._batches import Batch, assemble, join
from jagline.loading._dataset import DatasetSource
from jagline.loading._kernels import START, STOP, gather, locate
from jagline.loading._ragged import rows_of
from jagline.store._columns import Column
from jagline.store._mapping import BAD_OFFSETS, RemoteShards, ShardGroups, entry_bits
from jagline.store._store import Store, select_columns
from jagline.util._errors import JaglineError
from jagline.util._machine import usable_cores

_GROUP_BYTES = 8 << 20
_GROUP_BATCHES = 32
_BYTES_IN_THREADS = 256 << 20
_MOST_THREADS = 8


class StoreSource:
    """Gathers any rows of a store."""

    runs_user_code = False
    user_parts: Sequence[Any] = ()
    sampler = None

    def __init__(self, store: Store, columns: Sequence[str] | None = None) -> None:
        self.store = store
        self.columns = select_columns(store._manifest.columns, columns)
        self._buffers = np.concatenate([self._buffers_of(column) for column in self.columns])
        self._layouts = [(column, range(column.levels), column.storage, (-1, *column.shape)) for column in self.columns]
        self.remote = store._mapped if isinstance(store._mapped, RemoteShards) else None

    def __len__(self) -> int:
        return len(self.store)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreSource, (self.store, [column.name for column in self.columns])

    def fetch(self, rows: np.ndarray) -> Batch:
        return next(self.fetch_many([rows]))

    def fetch_many(self, batches: Sequence[np.ndarray], groups: ShardGroups | None = None) -> Iterator[Batch]:
        """A batch for each array of row numbers. The rows are copied now, and become tensors as they are taken.

        `groups` says in which order a remote store's shards will be read.
        """
        if self.remote is None:
            return self._gather(batches)
        rows = np.concatenate(batches, dtype=np.int64)
        shards = np.searchsorted(self.remote.row_starts, rows, side="right") - 1
        parts = self.remote.parts(np.unique(shards), groups)
        if len(parts) == 1:
            with self.remote.holding(parts[0], groups):
                return self._gather(batches)
        # The rows span more shards than the cache holds, so they are gathered in parts, and then put back in order.
        chosen, gathered = [np.flatnonzero(np.isin(shards, part)) for part in parts], list[Batch]()
        for part, places in zip(parts, chosen, strict=True):
            with self.remote.holding(part, groups):
                gathered += self._gather([rows[places]])
        joined, back = join(gathered), torch.from_numpy(np.argsort(np.concatenate(chosen)))
        return (
            {name: rows_of(column, places) for name, column in joined.items()}
            for places in back.split(list(map(len, batches)))
        )

    def _gather(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        mapped = self.store._mapped
        mapped.watch_periodically()
        rows = np.concatenate(batches, dtype=np.int64)
        bounds = np.array([0, *accumulate(map(len, batches))])
        copies: deque[np.ndarray] = deque()
        while True:
            done = len(copies) // len(self._buffers)
            more, unverified, bad_shard = gather(rows, bounds[done:], self._buffers, mapped.arrays)
            copies.extend(more)
            if bad_shard < 0 and not len(unverified):
                return (self._take_batch(copies) for _ in batches)
            self._verify_or_raise(unverified, bad_shard)

    def batches_at_once(self, rows: float) -> int:
        """How many batches of this size to gather together: threads stall whenever the GIL changes hands."""
        return max(1, min(int(_GROUP_BYTES / (self._row_bytes * rows)), _GROUP_BATCHES))

    def threads_for(self, rows: float) -> int:
        """How many threads should gather groups of batches of this size, each holding one, to keep up with a GPU."""
        return max(1, min(int(_BYTES_IN_THREADS / (self._row_bytes * rows)), _MOST_THREADS, usable_cores()))

    @cached_property
    def _row_bytes(self) -> float:
        return sum(shard.bytes for shard in self.store._manifest.shards) / len(self)

    def entries(self) -> dict[str, int]:
        """The total length of each list column."""
        return self.store._manifest.entries

    def lengths(self, name: str, rows: np.ndarray) -> np.ndarray:
        """The rows' lengths in a list column, from its offsets alone."""
        (column,) = select_columns(self.store._manifest.columns, [name])
        if self.remote is not None:
            return np.array(self.remote.lengths(column)[rows], np.int64)
        buffers = self._buffers_of(column)[:2]
        buffers[1, 2:] = 0  # as if the values had no size, so that their blocks are not read to be verified
        self.store._mapped.watch_periodically()
        while True:
            spans, _, unverified, bad_shard = locate(rows, buffers, self.store._mapped.arrays)
            if bad_shard < 0 and not len(unverified):
                return spans[STOP, 1] - spans[START, 1]
            self._verify_or_raise(unverified, bad_shard)

    def identity(self) -> dict[str, Any]:
        """The source's identity, which a resume compares."""
        return {"rows": len(self), "fingerprint": self.store.fingerprint}

    def _buffers_of(self, column: Column) -> np.ndarray:
        """The column's lines of the kernels' `buffers` table: SLOT, IS_OUTERMOST, IS_OFFSETS, ENTRY_BITS, IS_PACKED."""
        first = self.store._mapped.first_buffer[column.name]
        offsets = [(first + level, level == 0, True, 32, False) for level in range(column.levels)]
        values = (first + column.levels, not offsets, False, entry_bits(column), column.dtype == "bool")
        return np.array([*offsets, values], np.int64)

    def _take_batch(self, copies: deque[np.ndarray]) -> Batch:
        # Nothing here lets go of the GIL: each hand-over stalls the thread that trains.
        batch = {}
        for column, levels, dtype, shape in self._layouts:
            parts = [torch.from_numpy(copies.popleft().view(np.int64)) for _ in levels]
            parts.append(torch.from_numpy(copies.popleft().view(dtype).reshape(shape)))
            batch[column.name] = assemble(column, parts)
        return batch

    def _verify_or_raise(self, unverified: np.ndarray, bad_shard: int) -> None:
        """Handle a kernel's early return: verify the unchecked blocks, or raise for offsets that are out of range."""
        if bad_shard >= 0:
            raise self.store._mapped.damage_error(bad_shard, BAD_OFFSETS)
        self.store._mapped.verify_blocks(np.unique(unverified))


# --- Telling stores, paths and datasets apart.

BatchSource = StoreSource | DatasetSource


def open_source(data: Any, columns: Sequence[str] | None = None, target: str = "label") -> BatchSource:
    if isinstance(data, (str, os.PathLike)):
        data = Store(data)
    if isinstance(data, Store):
        return StoreSource(data, columns)
    dataset = data.dataset if isinstance(data, DataLoader) else data
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexed or isinstance(dataset, (IterableDataset, Mapping)) or hasattr(dataset, "__arrow_c_stream__"):
        raise JaglineError(
            f"data must be a Store, a store's path, or a map-style Dataset or its DataLoader, not a "
            f"{type(dataset).__name__}. A table or a stream of rows is written once, and the store is then the data: "
            "store = jl.write(path, rows), where each row is a dict"
        )
    return DatasetSource(data, columns, target)
