"""Whatever `write` is given, as columns of a bounded number of rows."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.store._arrow import from_arrow, to_arrow
from jagline.store._columns import no_rows
from jagline.store._from_python import columns_of_rows
from jagline.store._shards import CHUNK_BYTES, Rows
from jagline.store._store import Store
from jagline.util._errors import JaglineError

_TABLES = (pa.RecordBatch, pa.Table)
_PANDAS_ROWS = 1 << 15
_PYTHON_ROWS = 8192
_PYTHON_BYTES = 1 << 20  # as columns; the Python objects take many times more


def pieces_of(data: Any, lists: Collection[str]) -> Iterator[Rows]:
    """The data as columns, about a chunk at a time. `lists` names the columns known so far to be lists."""
    items = iter(_rows_or_tables(data))
    for first in items:
        again = chain([first], items)
        yield from _arrow_pieces(again) if isinstance(first, _TABLES) else _python_pieces(again, lists)


def _rows_or_tables(data: Any) -> Iterable[Any]:
    """Data with a schema begins with an empty table, so that it makes a store even if it has no rows."""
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


def _arrow_pieces(tables: Iterable[Any]) -> Iterator[Rows]:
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


def _python_pieces(rows: Iterator[Any], lists: Collection[str]) -> Iterator[Rows]:
    done, step = 0, 16
    while piece := [_snapshot(row) for row in islice(rows, step)]:
        columns = columns_of_rows(piece, done, lists)
        yield columns
        done += len(piece)
        size = sum(int(data.bytes_before()[-1]) for data in columns)
        # It grows by steps, since the first rows may be far shorter than the rest.
        step = max(1, min(4 * step, _PYTHON_ROWS, len(piece) * _PYTHON_BYTES // max(size, 1)))


def _snapshot(row: Any) -> Any:
    """A generator may yield the same dict, list or array again with new content, such as a growing history."""
    if not isinstance(row, Mapping):
        return row
    return {name: value.copy() if isinstance(value, (list, np.ndarray)) else value for name, value in row.items()}
