"""`write`: any supported data to a store, streaming, all or nothing."""

import json
import math
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import xxhash

from jagline.store._columns import UNKNOWN, Column, ColumnData, concatenate, from_arrow, no_rows, to_arrow
from jagline.store._from_python import as_lists, columns_of_rows, convert, different_columns, widen
from jagline.store._manifest import BLOCK_BYTES, Manifest, Shard, chunk_width, list_contents
from jagline.store._mapping import map_file
from jagline.store._store import Store, staged_store
from jagline.util._errors import JaglineError, choices, require_count
from jagline.util._files import PathLike, explaining_os_errors, start_syncing, sync

# --- Writing rows of one schema as shards, a bounded chunk at a time.

CHUNK_BYTES = 8 << 20
SHARD_BYTES = 512 << 20
_MOST_PIECES = 1024  # tiny pieces are joined early, since their Python objects outweigh their data

RowChunk = Sequence[ColumnData]


class ContentHash:
    """A store's fingerprint: a hash of its columns and rows, however they are cut into chunks."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._digests = {column: [xxhash.xxh3_128() for _ in range(column.levels + 1)] for column in columns}

    def add(self, rows: RowChunk) -> None:
        for data, digests in zip(rows, self._digests.values(), strict=True):
            for digest, array in zip(digests, [*map(np.diff, data.offsets), data.values], strict=True):
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def hexdigest(self) -> str:
        described = [
            (column.name, column.type_name, [digest.hexdigest() for digest in digests])
            for column, digests in self._digests.items()
        ]
        return xxhash.xxh3_64_hexdigest(repr(sorted(described)).encode())


class ShardWriter:
    """Writes rows as shards. Where chunks and shards end depends on the rows alone, not on how they arrive."""

    def __init__(self, folder: Path, columns: tuple[Column, ...], shard_rows: int | None, first_shard: int = 0) -> None:
        self.folder, self._first_shard = folder, first_shard
        self.columns = columns
        self._shard_rows = shard_rows
        self._pending: list[RowChunk] = []
        self._pending_bytes = 0
        self._shards: list[Shard] = []
        self._chunks: list[list[int]] = []
        self._block_checksums: list[np.ndarray] = []
        self._entries = {column.name: 0 for column in columns if column.depth}
        self._content = ContentHash(columns)
        self._file: IO[bytes] | None = None
        self._writer: Any = None
        self._rows_in_file = 0

    def append(self, rows: RowChunk) -> None:
        self._pending.append(rows)
        self._pending_bytes += sum(int(data.bytes_before()[-1]) for data in rows)
        if self._pending_bytes > CHUNK_BYTES or len(self._pending) > _MOST_PIECES:
            self._write_pending(everything=False)
        # The rows that still wait may be a view of a buffer that the caller fills again.
        self._pending[-1] = [replace(data, values=data.values.copy()) for data in self._pending[-1]]

    def finish(self) -> Manifest:
        self._write_pending(everything=True)
        self._close_shard()
        return Manifest(
            columns=self.columns,
            shards=tuple(self._shards),
            entries=self._entries,
            fingerprint=self._content.hexdigest(),
            metadata={},
            chunks=np.array(self._chunks, np.int64).reshape(-1, chunk_width(self.columns)),
            block_checksums=np.concatenate([np.zeros(0, np.uint64), *self._block_checksums]),
        )

    def move_to(self, folder: Path) -> None:
        """End the open shard and move all shards away, which frees their names for another writer."""
        self._close_shard()
        for shard in self._shards:
            (self.folder / shard.file).rename(folder / shard.file)
        self.folder = folder

    def drain(self) -> Iterator[RowChunk]:
        """Give back every row so far and delete its shard, so that the rows can be written under a wider schema."""
        self._close_shard()
        for shard in self._shards:
            with pa.memory_map(str(self.folder / shard.file)) as file:
                reader = pa.ipc.open_file(file)
                for batch in map(reader.get_batch, range(reader.num_record_batches)):
                    yield [from_arrow(column.name, batch[column.name]) for column in self.columns]
            (self.folder / shard.file).unlink()
        yield from self._pending

    def abandon(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # the error that led here is the one to report
                self._file.close()

    def _write_pending(self, *, everything: bool) -> None:
        if not self._pending:
            return
        rows = [concatenate(parts) for parts in zip(*self._pending, strict=True)]
        before = np.sum([data.bytes_before() for data in rows], axis=0)
        start, count = 0, len(rows[0])
        while start < count:
            stop = max(start + 1, int(np.searchsorted(before, before[start] + CHUNK_BYTES, side="right")) - 1)
            if self._shard_rows is not None:
                stop = min(stop, start + self._shard_rows - self._rows_in_file)
            if stop == count and not everything:  # later rows may still fit in this chunk
                break
            self._write_chunk([data.rows(start, stop) for data in rows])
            start = stop
        self._pending = [[data.rows(start, count) for data in rows]]
        self._pending_bytes = int(before[count] - before[start])

    def _write_chunk(self, rows: RowChunk) -> None:
        batch = pa.record_batch([to_arrow(data) for data in rows], names=[column.name for column in self.columns])
        if self._file is None:
            self._file = self._open_path.open("wb")  # pyarrow's own files have no `fileno` before version 25
            self._writer = pa.ipc.new_file(self._file, batch.schema)
        self._writer.write_batch(batch)
        if self._file.tell() > CHUNK_BYTES:
            start_syncing(self._file.fileno())
        self._rows_in_file += len(batch)
        self._content.add(rows)
        for data in rows:
            if data.column.depth:
                self._entries[data.column.name] += int(data.offsets[0][-1])
        full = self._rows_in_file == self._shard_rows if self._shard_rows else self._file.tell() >= SHARD_BYTES
        if full:
            self._close_shard()

    @property
    def _open_path(self) -> Path:
        return self.folder / f"shard-{self._first_shard + len(self._shards):05d}.arrow"

    def _close_shard(self) -> None:
        """Finish the open shard, and note where its buffers lie and what its blocks hash to."""
        if self._file is None:
            return
        self._writer.close()
        self._file.close()
        self._file, path = None, self._open_path
        content = map_file(path)
        reader = pa.ipc.open_file(content)
        for batch in map(reader.get_batch, range(reader.num_record_batches)):
            self._chunks.append([len(batch)])
            for column, array in zip(self.columns, batch.columns, strict=True):
                for buffer, items in _buffers(column, array):
                    self._chunks[-1] += [buffer.address - content.address if buffer else 0, items]
        view = memoryview(content)
        blocks = (view[start : start + BLOCK_BYTES] for start in range(0, len(view), BLOCK_BYTES))
        self._block_checksums.append(np.fromiter(map(xxhash.xxh3_64_intdigest, blocks), np.uint64))
        checksum = xxhash.xxh3_128_hexdigest(view)
        self._shards.append(Shard(path.name, self._rows_in_file, len(view), reader.num_record_batches, checksum))
        self._rows_in_file = 0
        sync(path)


def _buffers(column: Column, array: pa.Array) -> Iterator[tuple[pa.Buffer | None, int]]:
    """Each offsets buffer with the number of lists it describes, then the values buffer with its number of entries."""
    for _ in range(column.depth):
        yield array.buffers()[1], len(array)
        array = array.values
    if column.is_text:
        _, offsets, text = array.buffers()
        yield offsets, len(array)
        yield text, int(np.frombuffer(offsets, np.int32, len(array) + 1)[-1]) if len(array) else 0
        return
    for _ in column.shape:
        array = array.values
    yield None if column.dtype == UNKNOWN else array.buffers()[1], len(array) // math.prod(column.shape)


# --- Reading any supported input as columns, a bounded number of rows at a time.

_TABLES = (pa.RecordBatch, pa.Table)
_PANDAS_ROWS = 1 << 15
_PYTHON_ROWS = 8192
_PYTHON_BYTES = 1 << 20  # as columns; the Python objects take many times more


def pieces_of(data: Any, lists: Collection[str]) -> Iterator[RowChunk]:
    """The data as columns, about a chunk at a time. `lists` names the columns known so far to be lists."""
    items = iter(_rows_or_tables(data))
    for first in items:
        again = chain([first], items)
        yield from _arrow_pieces(again) if isinstance(first, _TABLES) else _python_pieces(again, lists)


def _rows_or_tables(data: Any) -> Iterable[Any]:
    """The data as dicts or Arrow tables. Data with a schema starts with an empty table, in case it has no rows."""
    if isinstance(data, (str, bytes, Path, Mapping)):
        raise JaglineError(
            f"cannot write a {type(data).__name__}: pass an iterable of dicts or a table. "
            "For a dict of columns use pyarrow.table(columns); for a file, jagline pack"
        )
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        return _from_pandas(data)
    if (polars := sys.modules.get("polars")) and isinstance(data, polars.LazyFrame):
        return (frame.to_arrow() for frame in chain([data.clear().collect()], data.collect_batches()))
    if isinstance(data, Store):
        empty = pa.table({column.name: to_arrow(no_rows(column)) for column in data._manifest.columns})
        return chain([empty], data.batches())
    if hasattr(data, "__arrow_c_stream__"):
        return _from_stream(data)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not hasattr(data, "__iter__"):
        return map(data.__getitem__, range(len(data)))
    if not isinstance(data, Iterable):
        raise JaglineError(f"cannot write a {type(data).__name__}: pass an iterable of dicts or a table")
    return data


def _from_stream(data: Any) -> Iterable[pa.RecordBatch]:
    try:
        # A reader is used as it is: Arrow's C interface would turn its exceptions into text.
        reader = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
    except pa.ArrowException as error:
        raise JaglineError(f"cannot write this {type(data).__name__} as a table: {error}") from error
    empty = pa.record_batch([pa.nulls(0, kind) for kind in reader.schema.types], names=reader.schema.names)
    return chain([empty], reader)


def _from_pandas(frame: Any) -> Iterator[pa.Table]:
    for start in range(0, max(len(frame), 1), _PANDAS_ROWS):
        try:
            yield pa.Table.from_pandas(frame.iloc[start : start + _PANDAS_ROWS], preserve_index=False)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise JaglineError(f"cannot convert the frame: {'; '.join(map(str, error.args))}") from error


def _arrow_pieces(tables: Iterable[Any]) -> Iterator[RowChunk]:
    done = 0
    for table in tables:
        if not isinstance(table, _TABLES):
            raise JaglineError(f"row {done} is a {type(table).__name__}, but Arrow tables came before it")
        step = max(1, len(table) * CHUNK_BYTES // max(_bytes_of(table), 1))
        for start in range(0, max(len(table), 1), step):
            piece = table.slice(start, step)
            arrays = (part.combine_chunks() if isinstance(part, pa.ChunkedArray) else part for part in piece.columns)
            yield [from_arrow(name, array, done) for name, array in zip(piece.schema.names, arrays, strict=True)]
            done += len(piece)


def _bytes_of(table: pa.Table | pa.RecordBatch) -> int:
    try:
        return int(table.nbytes)
    except pa.ArrowTypeError:  # pyarrow 21 cannot measure a slice of a view type, only its whole buffers
        return int(table.get_total_buffer_size())


def _python_pieces(rows: Iterator[Any], lists: Collection[str]) -> Iterator[RowChunk]:
    done, step = 0, 16
    while piece := [_snapshot(row) for row in islice(rows, step)]:
        columns = columns_of_rows(piece, done, lists)
        yield columns
        done += len(piece)
        size = sum(int(data.bytes_before()[-1]) for data in columns)
        # It grows by steps, since the first rows may be far shorter than the rest.
        step = max(1, min(4 * step, _PYTHON_ROWS, len(piece) * _PYTHON_BYTES // max(size, 1)))


def _snapshot(row: Any) -> Any:
    """A copy of a row, since a generator may yield the same dict, list or array again with new content."""
    if not isinstance(row, Mapping):
        return row
    return {name: value.copy() if isinstance(value, (list, np.ndarray)) else value for name, value in row.items()}


# --- The call.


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
        path: A folder, or a URL. A store that is replaced at a URL is absent while the new one is uploaded.
        data: An iterable of dicts or of Arrow record batches, a pyarrow Table or reader, a pandas or Polars frame,
            or a Store. Python ints become int64, and Python floats float32, or float64 in a column where float32 would
            change a value above 2^24, such as a timestamp. Typed arrays keep their type.
        shard_rows: Rows in each shard. By default a shard ends at about 512 MiB.
        overwrite: Replace a store that is already there. A folder that holds any other file is refused.
        ragged: Columns of arrays to store as lists even if all their rows happen to have one length.
        metadata: JSON values to keep as `Store.metadata`, read once `data` has been consumed.
    """
    require_count("shard_rows", shard_rows)
    with staged_store(path, overwrite=overwrite) as folder:
        manifest = Builder(folder, path, shard_rows, [ragged] if isinstance(ragged, str) else ragged).written(data)
        with explaining_os_errors(f"write {path}"):
            replace(manifest, metadata=as_json(metadata or {})).save(folder)
    return Store(path)


@contextmanager
def store_target(path: PathLike, *, overwrite: bool) -> Iterator[Path]:
    """`staged_store`, for a store that has a recipe's files beside it."""
    with staged_store(path, overwrite=overwrite) as folder:
        yield folder
        list_contents(folder)


def as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(metadata)))
    except (TypeError, ValueError) as error:
        raise JaglineError(f"metadata must hold JSON values only: {error}") from error


class Builder:
    """Writes rows whose types may widen as more of them are seen, rewriting the earlier shards when they do."""

    def __init__(
        self, staging: Path, target: PathLike, shard_rows: int | None, ragged: Collection[str], first_shard: int = 0
    ) -> None:
        self._staging, self._first_shard = staging, first_shard
        self._action = f"write {target}"
        self._shard_rows = shard_rows
        self._ragged = ragged
        self.lists = set(ragged)  # grows as columns turn out to be lists
        self._with_entries: set[str] = set()
        self._writer: ShardWriter | None = None
        self._rows = 0

    def append(self, rows: RowChunk) -> None:
        by_name = {data.column.name: data for data in rows}
        if len(by_name) != len(rows) or not rows:
            raise JaglineError(f"a store needs columns with distinct names, not {[data.column.name for data in rows]}")
        if self._writer is None:
            for name in set(self._ragged) - set(by_name):
                raise JaglineError(f"ragged names {name!r}, which is not a column; {choices(name, by_name)}")
            self._writer = ShardWriter(
                self._staging, tuple(data.column for data in rows), self._shard_rows, self._first_shard
            )
        columns = self._writer.columns
        if by_name.keys() != {column.name for column in columns}:
            raise different_columns(self._rows, list(by_name), [column.name for column in columns])
        try:
            columns = tuple(self._widen(column, by_name[column.name]) for column in columns)
        except JaglineError as error:
            raise JaglineError(f"row {self._rows}: {error}") from None
        with explaining_os_errors(self._action):
            self._writer_for(columns).append([convert(by_name[column.name], column, self._rows) for column in columns])
        self._rows += len(rows[0])
        self._with_entries.update(name for name, data in by_name.items() if data.has_entries)
        self.lists.update(column.name for column in columns if column.depth)

    def written(self, data: Any) -> Manifest:
        """Write the shards. The manifest has no metadata, and is not saved."""
        try:
            for rows in pieces_of(data, self.lists):
                self.append(rows)
            if self._writer is None:
                raise JaglineError("there are no rows to write; for an empty store, pass an empty Arrow table")
            with explaining_os_errors(self._action):
                return self._writer_for(tuple(column.with_default_type() for column in self._writer.columns)).finish()
        finally:
            if self._writer is not None:
                self._writer.abandon()

    def _widen(self, column: Column, data: ColumnData) -> Column:
        column = widen(column, data.column, (column.name in self._with_entries, data.has_entries))
        return as_lists(column) if column.name in self._ragged and column.shape and not column.depth else column

    def _writer_for(self, columns: tuple[Column, ...]) -> ShardWriter:
        narrow = self._writer
        assert narrow is not None
        if narrow.columns == columns:
            return narrow
        aside = self._staging / "narrow"
        aside.mkdir()
        narrow.move_to(aside)
        self._writer = ShardWriter(self._staging, columns, self._shard_rows, self._first_shard)
        done = 0
        for rows in narrow.drain():
            self._writer.append([convert(data, column, done) for data, column in zip(rows, columns, strict=True)])
            done += len(rows[0])
        aside.rmdir()
        return self._writer
