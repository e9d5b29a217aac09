"""`write_table`: results as CSV, JSON Lines or Parquet."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from jagline.remote._copies import output_at
from jagline.remote._objects import as_url
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike, json_safe
from jagline.util._messages import one_command, say_once

_SIGNED_ID = r"^[-+@]([\pL\pN_.-]*|[0-9.]+[eE]\+[0-9]+)$"  # with no call, link or other sheet in it
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def write_table(path: PathLike, batches: Iterable[pa.RecordBatch | pa.Table | Mapping[str, Any]]) -> int:
    """Write batches (Arrow, or dicts of columns) in the format that the suffix names, and return the row count.

    The suffix is checked before a batch is asked for, and if anything fails `path` is left as it was. In CSV, text
    that a spreadsheet would run as a formula gets an apostrophe in front, and a list is written as JSON. Ids such as
    `-505` and `@ann` can run nothing, and stay as they are.
    """
    target = as_url(path) or Path(path)
    suffix = Path(target).suffix.lower()
    writers = {".csv": _write_csv, ".jsonl": _write_json_lines, ".parquet": _write_parquet}
    if suffix not in writers:
        raise JaglineError(f"cannot tell which format to write from {target}; end it in .csv, .jsonl or .parquet")
    rows = 0

    def tables() -> Iterator[pa.Table]:
        nonlocal rows
        schema = None
        for batch in batches:
            try:
                table = pa.table(dict(batch) if isinstance(batch, Mapping) else batch)
                table = table.cast(schema := schema or table.schema)
            except (ValueError, TypeError, pa.ArrowException) as error:
                raise JaglineError(f"cannot write {target} from row {rows + 1}: {error}") from error
            rows += len(table)
            yield table
        if schema is None:
            raise JaglineError(f"there are no rows to write to {target}")

    with one_command(), output_at(target) as partial:
        writers[suffix](partial, tables())
    return rows


def _write_parquet(path: Path, tables: Iterator[pa.Table]) -> None:
    first = next(tables)
    with path.open("wb") as file, pq.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_csv(path: Path, tables: Iterator[pa.Table]) -> None:
    with path.open("wb") as file:
        for table in tables:
            names = _escape_formulas(pa.array(table.column_names, pa.string())).to_pylist()
            cells = pa.table([_csv_column(column) for column in table.columns], names)
            pyarrow.csv.write_csv(cells, file, pyarrow.csv.WriteOptions(include_header=not file.tell()))


def _csv_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_nested(column.type):
        return pa.array([_json(cell) for cell in column.to_pylist()], pa.string())
    if pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
        return column
    return _escape_formulas(column.cast(pa.string()))


def _escape_formulas(text: pa.Array) -> pa.Array:
    is_formula = pc.and_not(pc.match_substring_regex(text, r"^[=+\-@\t\r]"), pc.match_substring_regex(text, _SIGNED_ID))
    if not pc.any(is_formula).as_py():
        return text
    say_once(
        "in CSV, text that a spreadsheet would run as a formula gets an apostrophe in front; "
        "to keep it as it is, write .parquet or .jsonl",
        topic="formulas",
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)


def _write_json_lines(path: Path, tables: Iterator[pa.Table]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for table in tables:
            # Through text, a float32 0.1 is written as 0.1 and not as 0.10000000149011612.
            columns = [c.cast(pa.string()).cast(pa.float64()) if c.type == pa.float32() else c for c in table.columns]
            file.writelines(_json(row) + "\n" for row in pa.table(columns, table.column_names).to_pylist())


def _json(value: Any) -> str:
    return _ENCODER.encode(json_safe(value))
