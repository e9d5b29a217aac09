"""Rows in memory as `Rows`. Nothing is written, and a prediction's cost does not grow with the run's catalog."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.formats import BadRows, MemoryRows, column_key, input_files
from jagline.interactions._catalog import Catalog, Collector
from jagline.interactions._categories import read_categories
from jagline.interactions._columns import names_for
from jagline.interactions._examples import ExampleReader
from jagline.interactions._histories import Histories, RowsInMemory, rows_of_log
from jagline.interactions._lists import Lists
from jagline.interactions._logs import EventReader, HistoryMaker
from jagline.interactions._options import Inputs
from jagline.interactions._reading import Part, PartReader, Reading
from jagline.loading._memory_store import MemoryStore

_ABSENT = object()


def rows_in_memory(reading: Reading, listed: Catalog | None) -> RowsInMemory:
    """`listed` is what `--items` describes."""
    given, inputs = reading.source.rows, reading.inputs
    assert given is not None
    if reading.purpose != "rank" and len(given.names) > 1:  # a history alone lacks its item, which is said later
        given.refuse_columns()
    separators = dict.fromkeys(names_for("history", inputs), " ") | dict.fromkeys(names_for("category", inputs), "|")
    reading = replace(reading, source=replace(reading.source, rows=given.joined(separators)))
    kind, parts = PartReader(reading).parts()
    if kind is not None and reading.is_log(kind):
        return _log(reading, parts, listed)
    return _examples(reading, parts, listed, _lacks_history(given, inputs))


def listed_items(inputs: Inputs) -> Catalog:
    """All that `--items` describes."""
    collector = Collector()
    for file in input_files(inputs.items or ()):
        for pairs in read_categories(file, inputs, BadRows(skip=inputs.skip_bad_rows)):
            collector.add_items(pairs["item"])
            collector.add_categories(pairs)
    return Catalog(MemoryStore(collector.table()))


def _log(reading: Reading, parts: Iterator[Part], listed: Catalog | None) -> RowsInMemory:
    collector = Collector()
    events = np.concatenate(list(map(EventReader(collector, reading.source).from_part, parts)))
    if not len(events):
        raise _no_rows(reading)
    if reading.like is not None:
        collector.add_items(reading.like.ids)
    catalog = _catalog(collector, [listed])
    histories = Histories(MemoryStore([HistoryMaker(catalog, reading.inputs.ties).histories(events)]), catalog)
    return RowsInMemory(rows_of_log(histories.store, held=0), histories)


def _examples(
    reading: Reading, parts: Iterator[Part], listed: Catalog | None, lacks_history: np.ndarray | None
) -> RowsInMemory:
    collector = Collector()
    reader = ExampleReader(collector, reading)
    batches: list[pa.RecordBatch] = []
    for _, columns in parts:
        batches += reader.from_chunk(columns, None if lacks_history is None else lacks_history[columns.chunk.lines - 1])
    if not batches:
        raise _no_rows(reading)
    catalog = _catalog(collector, [reading.training_items, listed])
    table = pa.Table.from_batches(batches)
    keys = Lists.from_arrow(table["items"].combine_chunks())
    fields: dict[str, Any] = {name: table[name] for name in table.column_names if name not in ("items", "key")}
    if "item" in fields:
        fields["item"] = catalog.numbers_of(table["item"].to_numpy())
    items = Lists(catalog.numbers_of(keys.values), keys.lengths).to_arrow()
    rows = pa.table(fields | {"history": np.arange(len(table)), "position": keys.lengths})
    return RowsInMemory(rows, Histories(MemoryStore(pa.table({"items": items})), catalog))


def _catalog(collector: Collector, descriptions: list[Catalog | None]) -> Catalog:
    for catalog in descriptions:
        if catalog is not None:
            collector.add_categories_from(catalog)
    return Catalog(MemoryStore(collector.table()))


def _lacks_history(rows: MemoryRows, inputs: Inputs) -> np.ndarray | None:
    """The dicts that have no key for a history. Each takes its user's, as it would if it were scored alone."""
    keys = set(map(column_key, names_for("history", inputs)))
    names = [name for name in rows.names if column_key(str(name)) in keys]
    absent = [[cell is _ABSENT for cell in rows.cells(name, absent=_ABSENT)] for name in names]
    return lacking if absent and (lacking := np.all(absent, axis=0)).any() else None


def _no_rows(reading: Reading) -> jl.JaglineError:
    causes = reading.source.bad_rows.examples or ["none has an item"]
    return jl.JaglineError(f"no row of {reading.source.name} is usable; {causes[0]}")
