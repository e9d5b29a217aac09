"""`Store`: an open store."""

import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.remote._location import locate, naming
from jagline.store._arrow import to_arrow
from jagline.store._columns import Column, ColumnData
from jagline.store._manifest import Manifest
from jagline.store._mapping import MappedShards
from jagline.store._remote import open_remote
from jagline.store._remote_shards import RemoteShards
from jagline.util._errors import JaglineError, choices
from jagline.util._files import PathLike


class Store:
    """Rows on disk, as written by `jl.write`. It holds no file handles, and can be shared by threads and processes.

    `len(store)` is the number of rows, and `store[i]` a dict of Python values (numpy arrays for fixed-shape entries).

    Attributes:
        path: Its folder. For a store in object storage, a local copy of all that is there but the shards.
        url: Where it lies in object storage, or None.
    """

    def __init__(self, path: PathLike) -> None:
        location = locate(path)
        self.url = location if isinstance(location, str) else None
        if isinstance(location, Path):
            self.path, self._manifest = location, Manifest.load(location)
            self._mapped = MappedShards(self.path, self._manifest)
            return
        self.path, files = open_remote(location)
        with naming(location, self.path):
            self._manifest = Manifest.load(self.path)
            self._mapped = RemoteShards(location, self.path, self._manifest, files)

    @property
    def schema(self) -> dict[str, str]:
        """Each column's type, such as `list<int64>` or `float32[28, 28]`."""
        return {column.name: column.type_name for column in self._manifest.columns}

    @property
    def metadata(self) -> dict[str, Any]:
        """What `write` was given as `metadata`."""
        return self._manifest.metadata

    @property
    def fingerprint(self) -> str:
        """A hash of the columns and rows, the same however they are cut into shards."""
        return self._manifest.fingerprint

    def __len__(self) -> int:
        return int(self._mapped.chunk_starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {row} is outside a store of {len(self)} rows")
        row %= len(self)
        chunk = int(np.searchsorted(self._mapped.chunk_starts, row, side="right")) - 1
        start = row - int(self._mapped.chunk_starts[chunk])
        rows = self._read(self._manifest.columns, chunk, start, start + 1)
        return {data.column.name: data.to_python()[0] for data in rows}

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """All rows in order, as Arrow record batches of a few megabytes."""
        for rows in self._chunks(select_columns(self._manifest.columns, columns)):
            yield pa.record_batch([to_arrow(data) for data in rows], names=[data.column.name for data in rows])

    def verify(self) -> None:
        """Check every byte of every shard now, rather than as it is first read."""
        for shard in range(len(self._manifest.shards)):
            self._mapped.verify_shard(shard)

    def _chunks(self, columns: Sequence[Column]) -> Iterator[list[ColumnData]]:
        for chunk, count in enumerate(self._manifest.chunks[:, 0].tolist()):
            yield self._read(columns, chunk, 0, count)

    def _read(self, columns: Sequence[Column], chunk: int, start: int, stop: int) -> list[ColumnData]:
        self._mapped.watch([int(self._mapped.chunk_shards[chunk])])
        return [self._mapped.read(column, chunk, start, stop) for column in columns]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.url or self.path, self.fingerprint)

    def __repr__(self) -> str:
        columns = ", ".join(f"{name}: {kind}" for name, kind in self.schema.items())
        return f"Store({str(self.url or self.path)!r}, {len(self):,} rows, {columns})"


def _reopen(path: PathLike, fingerprint: str) -> Store:
    store = Store(path)
    if store.fingerprint != fingerprint:
        raise JaglineError(f"the store {path} was replaced by other data while it was in use")
    return store


def select_columns(columns: Sequence[Column], names: Sequence[str] | None) -> tuple[Column, ...]:
    if names is None:
        return tuple(columns)
    by_name = {column.name: column for column in columns}
    wanted = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not wanted:
        raise JaglineError("columns is empty; name at least one, or pass None for all")
    for name in wanted:
        if name not in by_name:
            raise JaglineError(f"the data has no column {name!r}; {choices(name, by_name)}")
    return tuple(by_name[name] for name in wanted)
