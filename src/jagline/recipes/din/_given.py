"""Rows in memory as `Rows`, at a cost that follows their own size and not the run's catalog."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.formats import BadRows, Chunk, InputFile, MemoryRows, column_key, hash_text, input_files, read_table
from jagline.recipes import MemoryStore
from jagline.recipes.din._catalog import Catalog, Collector
from jagline.recipes.din._categories import read_categories
from jagline.recipes.din._columns import find, names_for, plain_ids
from jagline.recipes.din._examples import ExampleReader
from jagline.recipes.din._histories import Histories, Rows, prefixes
from jagline.recipes.din._lists import Lists, arrow_lists, lengths_of
from jagline.recipes.din._options import Inputs
from jagline.recipes.din._packing import Reading

_ABSENT = object()


def given_rows(file: InputFile, reading: Reading, described: Sequence[Catalog]) -> Rows:
    """Items have the categories that the rows give them, and those in each of `described`."""
    collector, bad_rows = Collector(), BadRows(skip=reading.inputs.skip_bad_rows)
    reader = ExampleReader(collector, reading.inputs, reading.purpose, None, reading.like)
    chunks = (_with_histories(chunk, reading) for chunk in read_table(file, bad_rows=bad_rows))
    table = pa.Table.from_batches([batch for chunk in chunks for batch in reader.from_chunk(chunk)])
    if not len(table):
        raise jl.JaglineError(f"no row of {file.name} is usable; {bad_rows.examples[0]}")
    for source in described:
        collector.describe(_pairs_of(collector.table()["id"].combine_chunks(), source))
    catalog, keys = Catalog(MemoryStore(collector.table())), Lists.from_arrow(table["items"].combine_chunks())
    columns = {name: table[name] for name in table.column_names if name not in ("items", "key")}
    if "item" in columns:
        columns["item"] = catalog.numbers_of(table["item"].to_numpy())
    store: Any = MemoryStore(pa.table(columns | {"history": np.arange(len(table)), "position": keys.lengths}))
    return Rows(store, _GivenHistories(Lists(catalog.numbers_of(keys.values), keys.lengths), catalog))


def with_known_histories(rows: MemoryRows, reading: Reading) -> MemoryRows:
    """A dict without a history takes its user's, as it would if it were scored alone."""
    history, user = (_name_for(role, rows, reading.inputs) for role in ("history", "user"))
    if reading.users is None or history is None or user is None:
        return rows
    cells = rows.cells(history, absent=_ABSENT)
    if not any(cell is _ABSENT for cell in cells):
        return rows
    users = MemoryRows({user: cell, "row": row} for row, cell in enumerate(rows.cells(user)))  # so that none is blank
    chunks = (_with_histories(chunk, reading) for chunk in read_table(users.file()))
    known = [items for chunk in chunks for items in chunk.columns["history"].to_pylist()]
    return rows.replaced(
        history, [own if own is not _ABSENT else items for own, items in zip(cells, known, strict=True)]
    )


def _name_for(role: Any, rows: MemoryRows, inputs: Inputs) -> Any:
    given = {column_key(str(name)): name for name in rows.names}
    return next((given[key] for key in map(column_key, names_for(role, inputs)) if key in given), None)


def listed_items(inputs: Inputs) -> Catalog:
    """All that `--items` describes."""
    collector = Collector()
    for file in input_files(inputs.items or ()):
        for pairs in read_categories(file, inputs, BadRows(skip=inputs.skip_bad_rows)):
            collector.keys_of(pairs["item"])
            collector.describe(pairs)
    return Catalog(MemoryStore(collector.table()))


class _GivenHistories(Histories):
    def __init__(self, items: Lists, catalog: Catalog) -> None:
        self.store: Any = MemoryStore(pa.table({"items": items.to_arrow()}))
        self.catalog = catalog


def _with_histories(chunk: Chunk, reading: Reading) -> Chunk:
    """Rows that name a user and no history take the one that the run knows."""
    known, user = reading.users, find(chunk, "user", reading.inputs)
    if known is None or user is None or find(chunk, "history", reading.inputs):
        return chunk
    numbers, lengths = known.find_users(hash_text(plain_ids(chunk.text(user)))), np.zeros(len(chunk), np.int64)
    lists = prefixes(known.store, numbers[numbers >= 0])
    lengths[numbers >= 0] = lists.lengths
    return replace(
        chunk, columns={**chunk.columns, "history": arrow_lists(known.catalog.ids.take(lists.values), lengths)}
    )


def _pairs_of(ids: pa.Array, catalog: Catalog) -> pa.Table:
    numbers = catalog.numbers_of(hash_text(ids))
    categories = catalog.categories.take(numbers[numbers >= 0])
    owners = np.repeat(np.flatnonzero(numbers >= 0), lengths_of(categories))
    return pa.table({"item": ids.take(owners), "category": categories.flatten()})
