"""Rows in memory where a file is expected. They become chunks directly, with the values that their file would give."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.formats._arrow import MAX_BATCH_ROWS, arrow_chunks, bounded_batches
from jagline.formats._chunk import BadRows, Chunk
from jagline.formats._input_file import InputFile
from jagline.formats._json import TOO_DEEP, flat_row, object_chunks
from jagline.util._errors import JaglineError

_FEW_ROWS = 64


class MemoryFile(InputFile):
    """Dicts stand for a JSON Lines file and a table for a Parquet file, which is written only if it is opened."""

    def __init__(self, name: str, rows: pa.Table | list[Mapping[Any, Any]]) -> None:
        super().__init__(name, self._open_written)
        self._rows = rows

    def chunks(self, bad_rows: BadRows, block_bytes: int) -> Iterator[Chunk]:
        if isinstance(self._rows, pa.Table):
            return arrow_chunks(self.name, "parquet", self._batches(block_bytes), bad_rows)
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

    def _open_written(self) -> pa.NativeFile:
        return pa.BufferReader(self._written)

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
    """A JSON value. A whole float loses its fraction, since pandas makes floats of ids once one is missing."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, (float, np.floating)):
        number = float(str(value))  # through its shortest text, a float32 0.1 is the 0.1 of a file
        if number.is_integer() and abs(number) < 2**63:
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
