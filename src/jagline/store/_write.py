"""`write`: any supported data to a store, streaming, all or nothing."""

import json
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from jagline._errors import JaglineError, choices, require_count
from jagline._files import PathLike, explaining_os_errors, staged_folder
from jagline.store._arrow import from_arrow
from jagline.store._columns import Column
from jagline.store._from_python import columns_of_rows, different_columns
from jagline.store._manifest import is_store
from jagline.store._shards import CHUNK_BYTES, Rows, ShardWriter
from jagline.store._store import Store
from jagline.store._widening import as_lists, convert, widen


def write(
    path: PathLike,
    data: Any,
    *,
    shard_rows: int | None = None,
    overwrite: bool = False,
    ragged: Collection[str] = (),
    metadata: Mapping[str, Any] | None = None,
) -> Store:
    """Write `data` as a store at `path`, in bounded memory. If anything fails, `path` is left as it was.

    Args:
        data: An iterable of dicts or of Arrow record batches, a pyarrow Table or reader, a pandas or Polars frame,
            or a Store. Python floats become float32 and Python ints int64; typed arrays keep their type.
        shard_rows: Rows in each shard. By default a shard ends at about 512 MiB.
        overwrite: Replace a store that is already there. Nothing other than a store is ever replaced.
        ragged: Columns of arrays to store as lists even if all their rows happen to have one length.
        metadata: JSON values to keep as `Store.metadata`, read once `data` has been consumed.
    """
    folder = Path(path)
    require_count("shard_rows", shard_rows)
    check_target(folder, overwrite=overwrite)
    with staged_folder(folder) as staging:
        builder = _Builder(staging, folder, shard_rows, [ragged] if isinstance(ragged, str) else ragged)
        try:
            for rows in _pieces(data):
                builder.append(rows)
            builder.finish(_as_json(metadata or {}))
        finally:
            builder.abandon()
    return Store(folder)


def check_target(folder: Path, *, overwrite: bool) -> None:
    if is_store(folder):
        if not overwrite:
            raise JaglineError(f"{folder} is already a store; pass overwrite=True (--overwrite) to replace it")
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise JaglineError(f"{folder} exists and is not a store, so it will not be replaced; choose another path")


def _as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(metadata)))
    except (TypeError, ValueError) as error:
        raise JaglineError(f"metadata must hold JSON values only: {error}") from error


class _Builder:
    """Writes rows whose types may widen as more of them are seen, rewriting the earlier shards when they do."""

    def __init__(self, staging: Path, target: Path, shard_rows: int | None, ragged: Collection[str]) -> None:
        self._staging = staging
        self._action = f"write {target}"
        self._shard_rows = shard_rows
        self._ragged = ragged
        self._writer: ShardWriter | None = None
        self._rows = 0

    def append(self, rows: Rows) -> None:
        by_name = {data.column.name: data for data in rows}
        if len(by_name) != len(rows) or not rows:
            raise JaglineError(f"a store needs columns with distinct names, not {[data.column.name for data in rows]}")
        if self._writer is None:
            for name in set(self._ragged) - set(by_name):
                raise JaglineError(f"ragged names {name!r}, which is not a column; {choices(name, by_name)}")
            self._writer = ShardWriter(self._staging, tuple(data.column for data in rows), self._shard_rows)
        columns = self._writer.columns
        if by_name.keys() != {column.name for column in columns}:
            raise different_columns(self._rows, list(by_name), [column.name for column in columns])
        try:
            columns = tuple(self._listed(widen(column, by_name[column.name].column)) for column in columns)
        except JaglineError as error:
            raise JaglineError(f"row {self._rows}: {error}") from None
        with explaining_os_errors(self._action):
            self._writer_for(columns).append([convert(by_name[column.name], column, self._rows) for column in columns])
        self._rows += len(rows[0])

    def finish(self, metadata: dict[str, Any]) -> None:
        if self._writer is None:
            raise JaglineError("there are no rows to write; for an empty store, pass an empty Arrow table")
        with explaining_os_errors(self._action):
            writer = self._writer_for(tuple(column.settled() for column in self._writer.columns))
            writer.finish(metadata).save(self._staging)

    def abandon(self) -> None:
        if self._writer is not None:
            self._writer.abandon()

    def _listed(self, column: Column) -> Column:
        return as_lists(column) if column.name in self._ragged and column.shape and not column.depth else column

    def _writer_for(self, columns: tuple[Column, ...]) -> ShardWriter:
        narrow = self._writer
        assert narrow is not None
        if narrow.columns == columns:
            return narrow
        aside = self._staging / "narrow"
        aside.mkdir()
        for shard in self._staging.glob("*.arrow"):
            shard.rename(aside / shard.name)
        narrow.folder = aside
        self._writer = ShardWriter(self._staging, columns, self._shard_rows)
        done = 0
        for rows in narrow.drain():
            self._writer.append([convert(data, column, done) for data, column in zip(rows, columns, strict=True)])
            done += len(rows[0])
        shutil.rmtree(aside)
        return self._writer


def _pieces(data: Any) -> Iterator[Rows]:
    """The data as columns, about a chunk at a time."""
    if isinstance(data, (str, bytes, Path, Mapping)):
        raise JaglineError(
            f"cannot write a {type(data).__name__}: pass an iterable of dicts or a table. "
            "For a dict of columns use pyarrow.table(columns); for a file, jagline pack"
        )
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        data = _from_pandas(data)
    elif hasattr(data, "collect_batches"):  # a lazy Polars frame
        data = (frame.to_arrow() for frame in data.collect_batches())
    elif isinstance(data, Store):
        data = data.batches()
    elif hasattr(data, "__arrow_c_stream__"):
        reader = pa.RecordBatchReader.from_stream(data)
        data = chain([pa.RecordBatch.from_pylist([], reader.schema)], reader)
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__") and not hasattr(data, "__iter__"):
        data = map(data.__getitem__, range(len(data)))
    if not isinstance(data, Iterable):
        raise JaglineError(f"cannot write a {type(data).__name__}: pass an iterable of dicts or a table")
    items = iter(data)
    for first in items:
        arrow = isinstance(first, (pa.RecordBatch, pa.Table))
        yield from (_arrow_pieces if arrow else _python_pieces)(chain([first], items))


def _from_pandas(frame: Any) -> Iterator[pa.RecordBatch]:
    step = 1 << 15
    for start in range(0, max(len(frame), 1), step):
        try:
            yield pa.RecordBatch.from_pandas(frame.iloc[start : start + step], preserve_index=False)
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise JaglineError(f"cannot convert the frame: {'; '.join(map(str, error.args))}") from error


def _arrow_pieces(tables: Iterable[Any]) -> Iterator[Rows]:
    done = 0
    for table in tables:
        step = max(1, len(table) * CHUNK_BYTES // max(table.nbytes, 1))
        for start in range(0, max(len(table), 1), step):
            piece = table.slice(start, step)
            arrays = (array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array for array in piece.columns)
            yield [from_arrow(name, array, done) for name, array in zip(piece.schema.names, arrays, strict=True)]
            done += len(piece)


def _python_pieces(rows: Iterator[Any]) -> Iterator[Rows]:
    done, step = 0, 16
    # Each dict is copied, since a generator may yield the same one again with new values.
    while piece := [dict(row) if isinstance(row, Mapping) else row for row in islice(rows, step)]:
        columns = columns_of_rows(piece, done)
        yield columns
        done += len(piece)
        size = sum(int(data.bytes_before()[-1]) for data in columns)
        step = max(1, min(8192, len(piece) * (1 << 20) // max(size, 1)))
