"""Logs with a row for each session, whose events are a list of objects."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.formats import Chunk, MemoryRows, read_table
from jagline.interactions._columns import Columns
from jagline.interactions._lists import is_list


def with_a_row_for_each_event(columns: Columns) -> Iterator[Chunk]:
    """An event's row has its own keys and its session's other columns. Any other table stays as it is."""
    chunk, history = columns.chunk, columns.find("history")
    candidates = [] if columns.find("item") else [history] if history else list(chunk.columns)
    for name in candidates:
        if (events := _objects_in(chunk.columns[name])) is not None:
            yield from _flattened(chunk, name, events)
            return
    yield chunk


def _objects_in(column: pa.Array) -> MemoryRows | None:
    if not is_list(column) or not len(entries := pc.list_flatten(column)):
        return None
    if pa.types.is_struct(entries.type):
        return MemoryRows(pa.table(entries.flatten(), names=[field.name for field in entries.type]))
    if pa.types.is_string(entries.type) and pc.all(pc.starts_with(entries, '{"'), skip_nulls=False).as_py():
        with suppress(ValueError, RecursionError):  # the JSON reader leaves an object inside a list as its text
            return MemoryRows(map(json.loads, entries.to_pylist()))
    return None


def _flattened(sessions: Chunk, name: str, events: MemoryRows) -> Iterator[Chunk]:
    counts = pc.list_value_length(sessions.columns[name]).fill_null(0).to_numpy()
    owners, start = np.repeat(np.arange(len(sessions)), counts), 0
    for part in read_table(events.file()):
        rows = owners[start : start + len(part)]
        outer = {key: column.take(rows) for key, column in sessions.columns.items() if key != name}
        yield replace(sessions, columns=outer | dict(part.columns), lines=sessions.lines[rows], key_order=())
        start += len(part)
