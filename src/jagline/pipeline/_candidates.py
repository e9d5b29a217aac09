"""The arguments of `Model.rank`: one dict of context, and the candidates' rows."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from jagline.formats._chunk import Chunk, column_key
from jagline.formats._memory import DECIMAL_MARK, MemoryRows, json_value
from jagline.formats._paths import input_files
from jagline.formats._raw_input import paths_or_rows
from jagline.formats._tables import read_table
from jagline.util._errors import JaglineError

Candidates: TypeAlias = pa.Table | list[dict[Any, Any]]


def as_candidates(given: Any, expected: Collection[str]) -> Candidates:
    """Any rows that `predict` takes, in memory. A file's header is known by the `expected` names."""
    if type(given) is list and set(map(type, given)) <= {dict}:
        return given
    if isinstance(rows := paths_or_rows(given), MemoryRows):
        rows.refuse_columns()
        return rows._rows
    chunks = [
        chunk for file in input_files(rows) for chunk in read_table(file, expected=expected, keep_empty_rows=True)
    ]
    tables = list(map(_as_table, chunks))
    if tables and not any(chunk.has_optional_keys for chunk in chunks):
        with suppress(pa.ArrowException):  # the files' columns differ
            return pa.concat_tables(tables)
    return [row for table in tables for row in table.to_pylist()]


def _as_table(chunk: Chunk) -> pa.Table:
    marks = {name: {DECIMAL_MARK: mark} for name, mark in chunk.decimal_marks.items()}
    fields = [pa.field(name, column.type, metadata=marks.get(name)) for name, column in chunk.columns.items()]
    return pa.table(list(chunk.columns.values()), schema=pa.schema(fields))


def checked_context(context: Any, candidates: Candidates) -> dict[Any, Any]:
    if not isinstance(context, Mapping):
        raise JaglineError(f"the context is one dict of the user's columns, not a {type(context).__name__}")
    taken = _column_keys(candidates)
    if both := [repr(name) for name in context if column_key(str(name)) in taken]:
        raise JaglineError(f"the context and the candidates both have {', '.join(both)}; give each column in one place")
    return dict(context)


def has_any(candidates: Candidates, names: Collection[str]) -> bool:
    return bool(names) and not _column_keys(candidates).isdisjoint(map(column_key, names))


def _column_keys(candidates: Candidates) -> set[str]:
    names: Iterable[Any] = candidates.column_names if isinstance(candidates, pa.Table) else set().union(*candidates)
    return {column_key(str(name)) for name in names}


def joined_rows(context: dict[Any, Any], candidates: Candidates) -> Candidates:
    """Each candidate with the context's columns. A table stays one, so that a column which it lacks is refused."""
    if isinstance(candidates, list):
        return [context | row for row in candidates]
    try:
        for name, cell in context.items():
            candidates = candidates.append_column(
                str(name), pa.array([json_value(cell)]).take(np.zeros(len(candidates), int))
            )
    except (pa.ArrowException, OverflowError, UnicodeError):  # such as a list of both numbers and text
        return joined_rows(context, candidates.to_pylist())
    return candidates
