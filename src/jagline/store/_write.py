"""`write`: any supported data to a store, streaming, all or nothing."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jagline.remote._location import locate, naming
from jagline.store._columns import Column, ColumnData
from jagline.store._contents import list_contents, own_names_in
from jagline.store._from_python import different_columns
from jagline.store._inputs import pieces_of
from jagline.store._manifest import is_store
from jagline.store._remote import publishing
from jagline.store._shards import Rows, ShardWriter
from jagline.store._store import Store
from jagline.store._widening import as_lists, convert, widen
from jagline.util._errors import JaglineError, choices, require_count
from jagline.util._files import PathLike, explaining_os_errors, staged_folder
from jagline.util._ownership import files_in, refuse_strangers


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
    if isinstance(url := locate(path), str):
        with publishing(url, overwrite=overwrite) as local:
            write(local, data, shard_rows=shard_rows, ragged=ragged, metadata=metadata)
        return Store(url)
    folder = Path(path)
    check_target(folder, overwrite=overwrite)
    with staged_folder(folder) as staging:
        builder = _Builder(staging, folder, shard_rows, [ragged] if isinstance(ragged, str) else ragged)
        try:
            for rows in pieces_of(data, builder.lists):
                builder.append(rows)
            builder.finish(_as_json(metadata or {}))
        finally:
            builder.abandon()
        check_target(folder, overwrite=overwrite)  # something may have been put there in the meantime
    return Store(folder)


@contextmanager
def store_target(path: PathLike, *, overwrite: bool) -> Iterator[Path]:
    """An empty folder for a store and the files beside it, which takes the place of `path` if the block succeeds."""
    if isinstance(url := locate(path), str):
        with publishing(url, overwrite=overwrite) as local:
            yield local
            list_contents(local)
        return
    check_target(Path(path), overwrite=overwrite)
    with staged_folder(Path(path)) as staging, naming(str(path), staging):
        yield staging
        list_contents(staging)
        check_target(Path(path), overwrite=overwrite)


def check_target(folder: Path, *, overwrite: bool) -> None:
    if is_store(folder):
        if not overwrite:
            raise JaglineError(f"{folder} is already a store; pass overwrite=True (--overwrite) to replace it")
        refuse_strangers(folder, files_in(folder), own_names_in(folder), "store")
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
        self.lists = set(ragged)  # grows as columns turn out to be lists
        self._with_entries: set[str] = set()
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
            columns = tuple(self._widened(column, by_name[column.name]) for column in columns)
        except JaglineError as error:
            raise JaglineError(f"row {self._rows}: {error}") from None
        with explaining_os_errors(self._action):
            self._writer_for(columns).append([convert(by_name[column.name], column, self._rows) for column in columns])
        self._rows += len(rows[0])
        self._with_entries.update(name for name, data in by_name.items() if data.has_entries)
        self.lists.update(column.name for column in columns if column.depth)

    def finish(self, metadata: dict[str, Any]) -> None:
        if self._writer is None:
            raise JaglineError("there are no rows to write; for an empty store, pass an empty Arrow table")
        with explaining_os_errors(self._action):
            writer = self._writer_for(tuple(column.settled() for column in self._writer.columns))
            writer.finish(metadata).save(self._staging)

    def abandon(self) -> None:
        if self._writer is not None:
            self._writer.abandon()

    def _widened(self, column: Column, data: ColumnData) -> Column:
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
        self._writer = ShardWriter(self._staging, columns, self._shard_rows)
        done = 0
        for rows in narrow.drain():
            self._writer.append([convert(data, column, done) for data, column in zip(rows, columns, strict=True)])
            done += len(rows[0])
        aside.rmdir()
        return self._writer
