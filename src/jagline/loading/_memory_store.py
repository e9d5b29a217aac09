"""Encoded rows that never go to disk."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from jagline.store._columns import from_arrow, safe_to_take

WHOLE_GROUPS = "whole_groups"  # in metadata: rows with the same `group` must be in one batch


class MemoryStore:
    """Arrow data with a store's `schema`, `metadata` and `batches`. To `jl.take` and `jl.predict` it is a Dataset."""

    _row_keys: Sequence[Any] = ()  # a sample of the raw rows' keys, which a store keeps in a file

    def __init__(self, data: pa.Table | pa.RecordBatch | Iterable[pa.RecordBatch]) -> None:
        if not isinstance(data, pa.RecordBatch):
            table = data if isinstance(data, pa.Table) else pa.Table.from_batches(list(data))
            data = pa.record_batch([column.combine_chunks() for column in table.columns], schema=table.schema)
        self._rows = data

    @cached_property
    def schema(self) -> dict[str, str]:
        """As `Store.schema`."""
        return {field.name: str(field.type) for field in self._rows.schema}

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """As `Store.metadata`."""
        return {}

    @cached_property
    def _columns(self) -> dict[str, pa.Array]:
        return {name: safe_to_take(self._rows[name]) for name in self.schema}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> int:
        return index

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """As `Store.batches`."""
        yield self._rows.select(columns) if columns else self._rows

    def collate(self, rows: Any) -> dict[str, Any]:
        """The batch that a store would give for these rows."""
        import torch  # here, so that packing needs no torch

        from jagline.loading._batches import assemble

        places = pa.array(rows, pa.int64())
        columns = (from_arrow(name, column.take(places)) for name, column in self._columns.items())
        return {
            data.column.name: assemble(data.column, [torch.from_numpy(x.copy()) for x in (*data.offsets, data.values)])
            for data in columns
        }
