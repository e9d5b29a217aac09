"""Batches from a store: two kernel calls, whatever the number of rows and columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from jagline.loading._batches import Batch, assemble
from jagline.loading._kernels import START, STOP, copy_spans, locate
from jagline.store._columns import Column
from jagline.store._mapping import entry_bits
from jagline.store._store import Store, select_columns


class StoreSource:
    """Gathers any rows of a store."""

    runs_user_code = False

    def __init__(self, store: Store, columns: Sequence[str] | None = None) -> None:
        self.store = store
        self.columns = select_columns(store._manifest.columns, columns)
        self._buffers = np.concatenate([self._buffers_of(column) for column in self.columns])
        self._layouts = [(column, range(column.levels), column.storage, (-1, *column.shape)) for column in self.columns]

    def __len__(self) -> int:
        return len(self.store)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreSource, (self.store, [column.name for column in self.columns])

    def fetch(self, rows: np.ndarray) -> Batch:
        # Nothing here but the kernels lets go of the GIL: each hand-over stalls the thread that trains.
        copies = iter(copy_spans(self._buffers, *self._locate(rows, self._buffers)))
        batch = {}
        for column, levels, dtype, shape in self._layouts:
            parts = [torch.from_numpy(next(copies).view(np.int64)) for _ in levels]
            parts.append(torch.from_numpy(next(copies).view(dtype).reshape(shape)))
            batch[column.name] = assemble(column, parts)
        return batch

    def entries(self) -> dict[str, int]:
        """The total length of each list column."""
        return self.store._manifest.entries

    def lengths(self, name: str, rows: np.ndarray) -> np.ndarray:
        """The rows' lengths in a list column, from its offsets alone."""
        (column,) = select_columns(self.store._manifest.columns, [name])
        buffers = self._buffers_of(column)[:2]
        buffers[1, 2:] = 0  # the next level is neither read nor verified
        spans, _ = self._locate(rows, buffers)
        return spans[STOP, 1] - spans[START, 1]

    def identity(self) -> dict[str, Any]:
        """What a resume compares."""
        return {"rows": len(self), "fingerprint": self.store.fingerprint}

    def _buffers_of(self, column: Column) -> np.ndarray:
        first = self.store._mapped.first_buffer[column.name]
        offsets = [(first + level, level == 0, True, 32, False) for level in range(column.levels)]
        values = (first + column.levels, not offsets, False, entry_bits(column), column.dtype == "bool")
        return np.array([*offsets, values], np.int64)

    def _locate(self, rows: np.ndarray, buffers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mapped = self.store._mapped
        mapped.watch_now_and_then()
        while True:
            spans, totals, unverified, bad_shard = locate(
                rows,
                buffers,
                mapped.manifest.chunks,
                mapped.chunk_starts,
                mapped.chunk_shards,
                mapped.addresses,
                mapped.first_blocks,
                mapped.verified,
            )
            if bad_shard >= 0:
                raise mapped.damaged(bad_shard, "was altered: its offsets point outside their column")
            if not len(unverified):
                return spans, totals
            mapped.verify_blocks(np.unique(unverified))
