"""Rows that a program holds: dicts, frames and Arrow tables. They give the chunks that their file would give."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.formats._arrow import MAX_BATCH_ROWS, arrow_chunks, bounded_batches
from jagline.formats._chunk import BadRows, Chunk, column_key
from jagline.formats._input_file import InputFile
from jagline.formats._json import TOO_DEEP, flat_row, object_chunks
from jagline.util._errors import JaglineError

DECIMAL_MARK = b"jagline.decimal_mark"  # in the metadata of a column that was read from a text file
_ACCEPTED_ROWS = "give a dict, dicts, a pandas or Polars frame, a pyarrow Table, or paths"


class MemoryRows:
    """One dict, an iterable of dicts, a pandas or Polars frame, or an Arrow table."""

    name = "<rows>"
    """What messages call the rows."""

    def __init__(self, rows: Any) -> None:
        self._rows, self._is_one_dict = _table_or_dicts(rows), isinstance(rows, Mapping)
        self.is_frame = isinstance(self._rows, pa.Table) or hasattr(rows, "columns")
        """False for dicts, which may leave out keys. A pandas frame of mixed columns is held as dicts too."""

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def names(self) -> list[Any]:
        """The columns' names."""
        rows = self._rows
        return rows.column_names if isinstance(rows, pa.Table) else list(dict.fromkeys(chain.from_iterable(rows)))

    def refuse_columns(self) -> None:
        """Refuse one dict of lists, which was meant as columns. For recipes whose rows have a cell that is no list."""
        row = self._rows[0] if self._is_one_dict else {}
        if row and all(isinstance(json_value(cell), list) for cell in row.values()):
            raise JaglineError(
                "a dict is one row, but each of this one's values is a list. For columns, pass a frame or "
                "pyarrow.table(columns); if it is one row, pass it in a list"
            )

    def cells(self, name: Any, *, absent: Any = None) -> list[Any]:
        """A column's values as they were given, with `absent` where a dict lacks it."""
        if not isinstance(self._rows, pa.Table):
            return [row.get(name, absent) for row in self._rows]
        column = self._rows[name].combine_chunks()
        is_tensor = isinstance(column.type, pa.FixedShapeTensorType)
        return list(column.to_numpy_ndarray()) if is_tensor else column.to_pylist()

    def replaced(self, name: Any, cells: Sequence[Any]) -> "MemoryRows":
        """The rows with other values in one column."""
        if isinstance(self._rows, pa.Table):
            return MemoryRows(self._rows.set_column(self.names.index(name), name, pa.array(cells)))
        return MemoryRows([{**row, name: cell} for row, cell in zip(self._rows, cells, strict=True)])

    def joined(self, separators: Mapping[str, str]) -> "MemoryRows":
        """Where one of these columns has text in some rows and lists in others, the lists are joined into text."""
        rows, by_key = self, {column_key(name): separator for name, separator in separators.items()}
        for name in self.names if by_key and not isinstance(self._rows, pa.Table) else ():
            if (separator := by_key.get(column_key(str(name)))) is None:
                continue
            cells = list(map(json_value, self.cells(name)))
            if {str, list} <= set(map(type, cells)):
                rows = rows.replaced(name, [_joined(cell, separator) for cell in cells])
        return rows

    def file(self) -> InputFile:
        """The rows as input for `read_table`, which takes them as they are. Each chunk has every column.

        Opened, it is JSON Lines for dicts and Parquet for a table, and its chunks give that as their format.
        """
        if not self.names:
            raise JaglineError("the rows have no columns; give each the columns that the model was trained on")
        return MemoryFile(self.name, self._rows)


def _table_or_dicts(rows: Any) -> pa.Table | list[Mapping[Any, Any]]:
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if pandas and isinstance(rows, pandas.DataFrame):
        with suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
            return pa.Table.from_pandas(rows, preserve_index=False, nthreads=1)
        # A column mixes numbers and text, or holds images. `to_dict` would widen float32, and so change its digits.
        names, columns = list(rows.columns), [column.array for _, column in rows.items()]
        rows = (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))
    elif pandas and isinstance(rows, pandas.Series):
        rows = list(rows) if all(isinstance(cell, Mapping) for cell in rows) else rows.to_dict()
    elif polars and isinstance(rows, (polars.DataFrame, polars.LazyFrame)):
        wide = [getattr(polars, name) for name in ("Int128", "UInt128") if hasattr(polars, name)]  # Arrow has neither
        return rows.lazy().cast(dict.fromkeys(wide, polars.String)).collect().to_arrow()
    elif hasattr(rows, "__arrow_c_stream__"):
        try:
            return pa.table(rows)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise JaglineError(f"this {type(rows).__name__} is not a table ({error}); {_ACCEPTED_ROWS}") from error
    if isinstance(rows, Mapping):
        return [rows]
    if isinstance(rows, (str, bytes)) or not isinstance(rows, Iterable):
        raise JaglineError(f"cannot read rows from a {type(rows).__name__}; {_ACCEPTED_ROWS}")
    return [_as_dict(row, number) for number, row in enumerate(rows, 1)]


def _as_dict(row: Any, number: int) -> dict[Any, Any]:
    """A copy of the row, since a generator may yield one dict or one growing list again and again."""
    row = row._asdict() if hasattr(row, "_asdict") else row
    if not hasattr(row, "items"):
        raise JaglineError(f"row {number} is a {type(row).__name__}, and not a dict of columns; {_ACCEPTED_ROWS}")
    return {name: cell.copy() if isinstance(cell, (list, np.ndarray)) else cell for name, cell in row.items()}


def _joined(cell: Any, separator: str) -> Any:
    return separator.join(str(item) for item in cell if item is not None) if isinstance(cell, list) else cell


_FEW_ROWS = 64


class MemoryFile(InputFile):
    """Dicts stand for a JSON Lines file and a table for a Parquet file, which is written only if it is opened."""

    def __init__(self, name: str, rows: pa.Table | list[Mapping[Any, Any]]) -> None:
        super().__init__(name, lambda: pa.BufferReader(self._written))
        self._rows = rows

    def chunks(self, bad_rows: BadRows, block_bytes: int) -> Iterator[Chunk]:
        if isinstance(self._rows, pa.Table):
            chunks = arrow_chunks(self.name, "parquet", self._batches(block_bytes), bad_rows)
            marked = (each for each in self._rows.schema if DECIMAL_MARK in (each.metadata or ()))
            marks = {each.name: each.metadata[DECIMAL_MARK].decode() for each in marked}
            return (replace(chunk, decimal_marks=marks) for chunk in chunks) if marks else chunks
        return object_chunks(self.name, self._objects, range(1, len(self._rows) + 1), "line", bad_rows, {})

    def _batches(self, block_bytes: int) -> Iterator[pa.RecordBatch]:
        table: pa.Table = self._rows
        parts = (table.slice(start, MAX_BATCH_ROWS) for start in range(0, len(table), MAX_BATCH_ROWS))
        batches = (batch for part in parts for batch in part.combine_chunks().to_batches() if len(batch))
        if len(table) <= _FEW_ROWS and table.get_total_buffer_size() <= block_bytes:
            return batches  # measuring a few short rows would take longer than scoring them
        return bounded_batches(self.name, batches, block_bytes)

    @cached_property
    def _objects(self) -> list[dict[str, Any]]:
        """The dicts as the JSON reader would give them."""
        objects = []
        for number, row in enumerate(self._rows, 1):
            try:
                cells = {
                    str(key): cell if type(cell) is str else _as_parsed(json_value(cell)) for key, cell in row.items()
                }
                objects.append(flat_row(cells, may_nest=not {dict, list}.isdisjoint(map(type, cells.values()))))
            except (ValueError, RecursionError) as error:
                problem = TOO_DEEP if isinstance(error, RecursionError) else error
                raise JaglineError(f"{self.name}, line {number}: {problem}") from None
        return objects

    @cached_property
    def _written(self) -> pa.Buffer | bytes:
        if not isinstance(self._rows, pa.Table):
            return "".join(json.dumps(json_value(row)) + "\n" for row in self._rows).encode()
        sink = pa.BufferOutputStream()
        try:
            pq.write_table(self._rows, sink, compression="none", use_dictionary=False, write_statistics=False)
        except pa.ArrowException as error:
            raise JaglineError(
                f"cannot read this table ({error}); cast its columns to text, numbers or lists"
            ) from error
        return sink.getvalue()


def _as_parsed(value: Any) -> Any:
    """A JSON value with its numbers as their text."""
    if value is None or isinstance(value, (str, bool)):
        return value
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, list):
        return [_as_parsed(item) for item in value]
    return {key: _as_parsed(item) for key, item in value.items()}


def json_value(value: Any) -> Any:
    """A Python value as a JSON value. A whole float becomes an int, since pandas makes floats of ids with gaps."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, (float, np.floating)):
        number = float(str(value))  # through its shortest text, a float32 0.1 is the 0.1 of a file
        if number.is_integer() and abs(number) <= 2**53:
            return int(number)
        return None if math.isnan(number) else number
    if isinstance(value, Decimal) and value.is_finite():
        return int(value) if value == int(value) else f"{value:f}"
    if isinstance(value, Mapping):
        return {str(key): json_value(item) for key, item in value.items()}
    if isinstance(value, np.datetime64):  # whose `tolist` may be a count of nanoseconds
        return None if np.isnat(value) else str(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, (list, tuple, set, frozenset, range)):
        return [json_value(item) for item in value]
    if hasattr(value, "tolist"):  # numpy, torch, pandas and Arrow
        return json_value(value.tolist())
    if isinstance(value, Sequence):
        return json_value(list(value))
    return None if type(value).__name__ in ("NAType", "NaTType") else str(value)
