"""Raw files or stores to one store of rows, with its histories and items in folders beside it; or rows in memory."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.features._spelling import as_lists
from jagline.formats import BadRows, Chunk, input_files
from jagline.formats._chunk import column_key
from jagline.formats._input_file import MAX_ROW_ENTRIES
from jagline.formats._keys import hash_text
from jagline.formats._raw_input import Source
from jagline.formats._roles import EXCLUDE, HISTORY, ITEM, USER
from jagline.interactions._catalog import Catalog, Collector, Spellings, stamp
from jagline.interactions._categories import read_categories
from jagline.interactions._examples import ExampleReader, as_rows, write_histories
from jagline.interactions._filters import Exclusions, keys_of
from jagline.interactions._histories import HISTORIES, ITEMS, Histories, HistoryRows, RowsInMemory, rows_of_log
from jagline.interactions._layouts import Kind, LogChunk, names_for
from jagline.interactions._lists import Lists, lengths_of
from jagline.interactions._logs import EventReader, EventsByUser, HistoryMaker
from jagline.interactions._options import LogOptions
from jagline.interactions._reading import CellReader, ChunkReader, Reading
from jagline.loading._memory_store import MemoryStore
from jagline.util._files import scratch_folder
from jagline.util._messages import quietly, say

APPLIED_IN_PACKING = ("min_rating", "ties", "padding", "user_rows")  # these cannot be applied to a store afterwards
SAME_IDS = "check that both spell their ids alike, with the same leading zeros"


def write_rows(reading: Reading, out: Path, metadata: Mapping[str, Any]) -> jl.Store:
    """Pack the input. The store's `options` metadata has the options that were applied, with names for positions."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(out.parent, f"pack {reading.source.name} in {out.parent}") as scratch:
            packer = _LogPacker(reading, scratch)
            rows = packer.rows()
            store = jl.write(out, rows, metadata=stamp(**metadata, **packer.metadata), overwrite=True)
            (scratch / ITEMS).rename(scratch / HISTORIES / ITEMS)
            (scratch / HISTORIES).rename(out / HISTORIES)
    except OSError as error:
        raise jl.JaglineError(
            f"cannot pack {reading.source.name} in {out.parent}: {error.strerror or error}; make room there, or if "
            "it is in the cache, set JAGLINE_CACHE to another folder"
        ) from error
    return store


class _LogPacker:
    def __init__(self, reading: Reading, scratch: Path) -> None:
        self._reading, self._source, self._scratch = reading, reading.source, scratch
        self._stores = [HistoryRows.of(store) for store in reading.source.stores]
        if self._stores:  # whose spelling and order are settled
            spellings = self._stores[0].histories.catalog.spellings
            self._reading = replace(reading, spellings=spellings, inputs=replace(reading.inputs, ties="file"))
        self._collector, self._reader = Collector(), ChunkReader(self._reading)
        self._cells = self._reader.cells
        self.metadata: dict[str, Any] = {}

    def rows(self) -> Iterator[pa.RecordBatch]:
        """Read all the input, write its histories and its items in the scratch folder, and fill `metadata`."""
        if self._stores:
            self.metadata["options"] = self._stores[0].store.metadata.get("options", {})
            return self._pack_log(iter(()), None) if self._stores_hold_logs() else self._pack_examples(iter(()))
        kind, chunks = self._reader.chunks()
        if kind is None:
            self._source.bad_rows.report()
            raise jl.JaglineError(f"{self._source.name} holds no interactions, sequences or rows with a history")
        rows = self._pack_log(chunks, kind) if self._reading.is_log(kind) else self._pack_examples(chunks)
        applied = {name: getattr(self._reading.inputs, name) for name in APPLIED_IN_PACKING}
        self.metadata["options"] = applied | {"padding": self._cells.padding} | self._reader.names_at_positions
        if self._source.scoring:
            self.metadata["id_columns"] = self._cells.id_columns
        return rows

    def _stores_hold_logs(self) -> bool:
        logs = [rows.store for rows in self._stores if rows.from_log]
        if logs and len(logs) < len(self._stores):
            raise jl.JaglineError(f"{logs[0].path} holds a log and other stores hold labelled rows; give one kind")
        if logs and not self._source.labelled:
            raise jl.JaglineError(
                f"{self._source.paths[0]} holds a log; predict takes a table with a history or a user in each row"
            )
        return bool(logs)

    def _pack_log(self, chunks: Iterator[LogChunk], kind: Kind | None) -> Iterator[pa.RecordBatch]:
        reader, name = EventReader(self._collector, self._cells), self._source.name
        reading, inputs = self._reading, self._reading.inputs
        # din joins stores in the order given if some lack times, as all those of earlier releases do.
        with_times = reading.next_item or all("times" in rows.histories.store.schema for rows in self._stores)
        stored = (
            events for rows in self._stores for events in reader.from_store(rows.histories, with_times=with_times)
        )
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            by_user = EventsByUser(file)
            for events in chain(stored, map(reader.from_chunk, chunks)):
                by_user.add(events)
            kept_as = None
            if reader.times_each_event and (reading.next_item or not reading.is_older):
                kept_as = self._stores[0].histories.time_format if self._stores else self._cells.time_format
            maker = HistoryMaker(
                self._write_catalog(),
                inputs,
                timed=reader.times_each_event,
                kept_as=kept_as,
                file_starts=reader.file_starts if reading.continues and not reader.timed else None,
                forgives=inputs.min_rating is not None and not reading.is_older,
            )
            batches = map(maker.histories, by_user.groups())
            histories = jl.write(self._scratch / HISTORIES, batches, metadata=stamp(anonymous=reader.anonymous))
        maker.refuse_overlap(name)
        if kind == "log" and not reader.timed:
            say(f"{name} has no column of times (see --time-column), so its rows count as oldest first")
        if maker.tied and inputs.ties == "hash" and not self._source.scoring:
            say(
                f"{maker.tied:,} interactions in {name} have the same time as another of their user's, and are ordered "
                "by a hash. To keep them in the order of the file, pass --ties file"
            )
        return rows_of_log(histories)

    def _pack_examples(self, chunks: Iterator[LogChunk]) -> Iterator[pa.RecordBatch]:
        reader = ExampleReader(self._collector, self._cells, self._reading)
        batches = chain(
            (batch for rows in self._stores for batch in reader.from_store(rows)),
            (batch for columns in chunks for batch in reader.from_chunk(columns)),
        )
        rows = write_histories(self._scratch, batches, self._write_catalog)
        self.metadata["unknown_users"] = reader.unknown_users
        return map(reader.exclusions.add_bad_ratings, rows)

    def _write_catalog(self) -> Catalog:
        collector, like, inputs, name = self._collector, self._reading.like, self._reading.inputs, self._source.name
        if not len(collector) and like is None:
            raise jl.JaglineError(f"{name} holds no items")
        if like is not None and (self._source.labelled or not len(collector)):
            collector.add_items(like.known_ids)
        if self._reading.training_items is not None:
            collector.add_categories_from(self._reading.training_items)
        described = []
        for file in chain(self._reader.item_files, input_files(inputs.items) if inputs.items else ()):
            pairs = read_categories(file, inputs, self._cells.spellings.items, self._source.bad_rows)
            if not sum(map(collector.add_known_categories, pairs)) and like is None:
                raise jl.JaglineError(f"{file.name} describes none of the items in {name}; {SAME_IDS}")
            described.append(file.name)
        table = collector.table()
        catalog = Catalog.of(table, self._cells.spellings_of(table["id"]), self._scratch / ITEMS)
        if described and like is None:
            _say_how_many_are_described(catalog, ", ".join(described))
        if self._reader.counts is not None and like is None:
            _check_counts(self._reader.counts, catalog)
        return catalog


def _say_how_many_are_described(catalog: Catalog, files: str) -> None:
    bare = catalog.ids.filter(lengths_of(catalog.categories) == 0)
    notice = f"{len(catalog) - len(bare):,} of {len(catalog):,} items have categories"
    if len(bare):
        notice += f"; {files} gives none for the others, such as {bare[0].as_py()!r}"
    say(notice if 2 * len(bare) < len(catalog) else f"warning: {notice}; {SAME_IDS}")


def _check_counts(config: Chunk, catalog: Catalog) -> None:
    """Paddle numbers items and categories from 0, so a larger id means that config.txt is another data set's."""
    _, items, categories = map(int, config.text("line").to_pylist())
    for row, what, count, names in (
        (1, "item", items, catalog.ids),
        (2, "category", categories, catalog.category_names),
    ):
        numbers = names.filter(pc.match_substring_regex(names, "^[0-9]{1,18}$")).cast(pa.int64())
        if (largest := pc.max(numbers).as_py() or 0) >= count:
            raise jl.JaglineError(
                f"{config.where(row)}: the count is {count:,}, but the rows have the {what} {largest}; "
                "correct the file, or leave it out"
            )


def rows_in_memory(reading: Reading, listed: Catalog | None) -> RowsInMemory:
    """Encode rows in memory, at a cost that does not grow with the run's catalog. `listed` has the `--items`."""
    given, collector = reading.source.rows, Collector()
    assert given is not None
    if reading.purpose != "rank" and len(given.names) > 1:  # a history alone lacks its item, which is said later
        given.refuse_columns()
    kind, chunks = (reader := ChunkReader(reading)).chunks()
    if kind is not None and reading.is_log(kind):
        return _log_in_memory(reading, reader.cells, chunks, listed)
    examples = ExampleReader(collector, reader.cells, reading)
    if not (batches := [batch for columns in chunks for batch in examples.from_chunk(columns)]):
        raise no_usable_row(reading.source)
    batch, catalog = pa.concat_batches(batches), _catalog(collector, [reading.training_items, listed])
    rows = examples.exclusions.add_bad_ratings(as_rows(batch, np.arange(len(batch)), catalog))
    histories = _histories(Lists.from_arrow(batch["items"]), catalog)
    return RowsInMemory(rows, histories, unknown_users=examples.unknown_users, id_columns=reader.cells.id_columns)


def _log_in_memory(
    reading: Reading, cells: CellReader, chunks: Iterator[LogChunk], listed: Catalog | None
) -> RowsInMemory:
    reader = EventReader(collector := Collector(), cells)
    if not len(events := np.concatenate(list(map(reader.from_chunk, chunks)))):
        raise no_usable_row(reading.source)
    if reading.like is not None:
        collector.add_items(reading.like.known_ids)
    catalog, timed = _catalog(collector, [listed]), reader.times_each_event
    maker = HistoryMaker(catalog, reading.inputs, timed=timed, kept_as=cells.time_format if timed else None)
    histories = Histories(MemoryStore([maker.histories(events)]), catalog)
    maker.refuse_overlap(reading.source.name)
    return RowsInMemory(rows_of_log(histories.store), histories, id_columns=cells.id_columns)


def no_usable_row(source: Source) -> jl.JaglineError:
    causes = source.bad_rows.examples or ["none has an item" if source.labelled else "it is empty"]
    return jl.JaglineError(f"no row of {source.name} is usable; {causes[0]}")


def dict_encoder(reading: Reading, listed: Catalog | None, keys: frozenset[Any]) -> Callable[..., RowsInMemory | None]:
    """A quick `rows_in_memory` for a service's dicts: a history, any candidate, and perhaps a user and `exclude`.

    It gives None for dicts whose ids are not plain.
    """
    roles = {"history": HISTORY, "user": USER}
    roles |= {"item": ITEM} if reading.purpose == "score" else {"exclude": EXCLUDE}
    names = {name: set(map(column_key, names_for(reading.inputs, role))) for name, role in roles.items()}
    pairs = [(name, key) for name in roles for key in keys if column_key(str(key)) in names[name]]
    key_of, cells = dict(pairs), CellReader(reading)
    exclusions, gap = Exclusions(reading, cells), " " if " " in cells.spellings.separators else "\n"
    optional = {"user"} if "user" in key_of and exclusions.lacks_ratings else {"user", "exclude"}
    if not len(pairs) == len(key_of) == len(keys) == len({*key_of.values()}) or roles.keys() - key_of.keys() - optional:
        return lambda rows: None

    def encode(rows: list[dict[Any, Any]]) -> RowsInMemory | None:
        columns: dict[str, list[Any]] = {name: [row.get(key) for row in rows] for name, key in key_of.items()}
        lists: list[Any] = [
            cell.split(gap) if type(cell) is str and "\n" not in cell else cell
            for cell in columns["history"] + columns.get("exclude", [])
        ]
        if any(type(items) is not list or len(items) > MAX_ROW_ENTRIES for items in lists):
            return None
        users, candidates = columns.get("user", []), columns.get("item", [])
        lengths, excluded = np.split(np.array(list(map(len, lists))), [len(rows)])
        read = len(candidates) + lengths.sum()  # the ids that the model reads
        if not read or (ids := cells.plain_ids([*users, *candidates, *chain(*lists)], len(users))) is None:
            return None
        user_ids, ids = ids[: len(users)], ids[len(users) :]
        hashes = (collector := Collector()).add_items(ids[:read])
        catalog, places = _catalog(collector, [reading.training_items, listed]), np.arange(len(rows))
        fields: dict[str, Any] = {"user": user_ids} if users else {}
        fields |= {"item": catalog.find(hashes[: len(candidates)])} if candidates else {}
        fields |= {"history": places, "position": lengths, "group": places}
        has_ratings = bool(users) and exclusions.has_ratings
        if has_ratings:
            fields["group"] = hash_text(cells.spellings.users.normalize(user_ids)).view(np.int64)
        if has_ratings or len(excluded):
            fields["exclude"] = keys_of(as_lists(ids[read:], excluded if len(excluded) else 0 * lengths))
        batch = exclusions.add_bad_ratings(pa.record_batch(fields)) if has_ratings else pa.record_batch(fields)
        return RowsInMemory(batch, _histories(Lists(hashes[len(candidates) :], lengths), catalog), id_columns=key_of)

    return encode


def listed_items(inputs: LogOptions, spellings: Spellings) -> Catalog:
    """The catalog of all the items that `--items` describes."""
    collector = Collector()
    with quietly():  # a service prints nothing of its own
        for file in input_files(inputs.items or ()):
            for pairs in read_categories(file, inputs, spellings.items, BadRows(skip=inputs.skip_bad_rows)):
                collector.add_items(pairs["item"])
                collector.add_categories(pairs)
    return Catalog.of(collector.table(), Spellings())


def _catalog(collector: Collector, descriptions: list[Catalog | None]) -> Catalog:
    for catalog in descriptions:
        if catalog is not None:
            collector.add_categories_from(catalog)
    return Catalog.of(collector.table(), Spellings())


def _histories(keys: Lists, catalog: Catalog) -> Histories:
    items = Lists(catalog.find(keys.values), keys.lengths)
    return Histories(MemoryStore(pa.record_batch({"items": items.to_arrow()})), catalog)
