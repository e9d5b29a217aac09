"""Rows that spell out their history, such as Paddle's. Histories that are prefixes of one another share a copy."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.formats._keys import KeyCounts, KeyIndex, hash_integers, hash_text
from jagline.formats._roles import CATEGORY, CLICK, HISTORY, HISTORY_CATEGORIES, ITEM, ROW_ID, USER
from jagline.interactions._catalog import Catalog, Collector, stamp
from jagline.interactions._categories import pairs_in
from jagline.interactions._filters import Exclusions
from jagline.interactions._histories import HISTORIES, Histories, HistoryRows, in_parts
from jagline.interactions._layouts import LogChunk
from jagline.interactions._lists import Lists, lengths_of
from jagline.interactions._reading import CellReader, Reading

_COPIED = ("id", "user")  # columns that predictions repeat
_ROWS_LOOKED_UP = 1024


class ExampleReader:
    """Turns input into batches in which each item is its id's hash. A row with no history uses the stored one."""

    def __init__(self, collector: Collector, cells: CellReader, reading: Reading) -> None:
        self._collector, self._cells, self._reading = collector, cells, reading
        self.unknown_users, self.exclusions = 0, Exclusions(reading, cells)

    def from_chunk(self, columns: LogChunk) -> Iterator[pa.RecordBatch]:
        chunk, known = columns.chunk, self._reading.users
        history, user = columns.find(HISTORY), columns.find(USER)
        if self._reading.lacks_users:
            columns.require_history()
        if history is None and (user is None or known is None):
            chunk.require("history", remedy="Only a run that was trained on a log or on sequences knows its users")
        fields, add_categories = self._fields(columns), self._collector.add_categories
        users = self._cells.spellings.users.ids(chunk, user) if user else None
        if history and (categories := columns.find(HISTORY_CATEGORIES)):
            add_categories(self._cells.history_categories(chunk, history, categories))
        histories = self._cells.histories(chunk, history) if history else None
        if "item" in fields and (category := columns.find(CATEGORY)):
            add_categories(pairs_in(chunk, fields["item"], category, columns.inputs))

        good = chunk.usable
        if not good.any():
            return
        fields = {name: column.filter(good) for name, column in fields.items()}
        if "item" in fields:
            fields["item"] = self._collector.add_items(fields["item"])
        keys = None if users is None else hash_text(users)[good]
        if histories is None:
            lists = Lists.empty(int(good.sum()), np.uint64)
        else:
            histories = histories.filter(good)
            lists = Lists(self._collector.add_items(histories.flatten()), lengths_of(histories))
        if keys is None or known is None or not (lacking := columns.lacks(history)[good]).any():
            yield _batch(fields, lists, keys)
        else:
            yield from self._with_known_histories(known, fields, lists, keys, lacking)

    def from_store(self, rows: HistoryRows) -> Iterator[pa.RecordBatch]:
        self._collector.add_all(rows.histories.catalog)
        return stored_rows(rows)

    def _fields(self, columns: LogChunk) -> dict[str, Any]:
        """A row's columns besides its history: its label and candidate, or the id and user that predictions repeat."""
        chunk, purpose = columns.chunk, self._reading.purpose
        if purpose == "labelled":
            if (labels := columns.labels()) is None:
                columns.require(CLICK)
            items = self._cells.items(chunk, columns.require(ITEM))
            return {"label": pa.array(np.asarray(labels, np.float32)), "item": items}
        found = zip(_COPIED, (ROW_ID.find(chunk), columns.find(USER)), strict=True)
        fields = {name: chunk.text(column) if column else pa.repeat("", len(chunk)) for name, column in found}
        if purpose == "score":
            fields["item"] = self._cells.items(chunk, columns.require(ITEM, "To rank all items, pass --top"))
        else:
            fields["exclude"] = self.exclusions.read(columns)
        return fields

    def _with_known_histories(
        self, known: Histories, fields: dict[str, Any], given: Lists, keys: np.ndarray, lacking: np.ndarray
    ) -> Iterator[pa.RecordBatch]:
        """Each `lacking` row gets the history that the run has for its user, or an empty one."""
        numbers = known.find_users(keys, fields["user"] if self._cells.spellings.has_older_ids else None)
        self.unknown_users += int((lacking & (numbers < 0)).sum())
        for start in range(0, len(keys), _ROWS_LOOKED_UP):
            rows = np.arange(start, min(start + _ROWS_LOOKED_UP, len(keys)))
            found = lacking[rows] & (numbers[rows] >= 0)
            stored = known.items_of(np.where(found, numbers[rows], -1))
            self._collector.add_items(known.catalog.ids.take(np.unique(stored.values)))
            histories = Lists(known.catalog.keys[stored.values], stored.lengths).where(found, given.take(rows))
            yield _batch({name: column.take(rows) for name, column in fields.items()}, histories, keys[rows])


def stored_rows(rows: HistoryRows) -> Iterator[pa.RecordBatch]:
    """Labelled rows as `ExampleReader` first gave them."""
    keys = rows.histories.catalog.keys
    for batch in in_parts(rows.store, rows=_ROWS_LOOKED_UP):
        lists = rows.histories.items_of(batch["history"].to_numpy())
        lists = lists.take(np.arange(len(batch)), batch["position"].to_numpy().astype(np.int64))
        fields = {"label": batch["label"], "item": keys[batch["item"].to_numpy()]}
        yield _batch(fields, Lists(keys[lists.values], lists.lengths), batch["group"].to_numpy())


def copied_columns(rows: HistoryRows) -> list[str]:
    """The columns for predictions to repeat: the input's ids and users, if it has any."""
    return [name for name in _COPIED if name in rows.store.schema and has_text(rows.store, name)]


def has_text(store: Any, name: str) -> bool:
    return any(pc.max(pc.binary_length(batch[name])).as_py() for batch in store.batches([name]))


def unknown_shares(rows: HistoryRows, is_unknown: np.ndarray, metadata: Mapping[str, Any]) -> dict[str, float]:
    """For each column of ids, under its own name, the share of rows with an unknown one.

    Args:
        is_unknown: For each item of the rows' catalog.
        metadata: That of the store as it was packed. A log's history is under `history`, though it is no column.
    """
    store, names = rows.store, metadata.get("id_columns", {})
    counts = {"history": 0} if "history" in names or "user" not in names or "user" not in store.schema else {}
    counts |= {"item": 0} if "item" in store.schema or rows.from_log else {}
    if is_unknown.any():
        batches = rows.histories.store.batches(["items"])
        known_starts = np.concatenate([_known_start(Lists.from_arrow(each["items"]), is_unknown) for each in batches])
        for batch in in_parts(store, rows=_ROWS_LOOKED_UP):
            numbers, positions = batch["history"].to_numpy(), batch["position"].to_numpy()
            if "history" in counts:
                counts["history"] += (known_starts[numbers] < positions).sum()
            if "item" in store.schema:
                counts["item"] += is_unknown[batch["item"].to_numpy()].sum()
            elif rows.from_log:
                distinct, owners = np.unique(numbers, return_inverse=True)
                counts["item"] += is_unknown[rows.histories.items_of(distinct).at(owners, positions)].sum()
    if "user" in names and "user" in store.schema:
        counts["user"] = metadata.get("unknown_users", 0)
    return {names.get(role, role): float(count / max(1, len(store))) for role, count in counts.items()}


def _known_start(histories: Lists, is_unknown: np.ndarray) -> np.ndarray:
    """How many of each history's items come before its first unknown one."""
    known, unknown = histories.lengths.copy(), is_unknown[histories.values]
    np.minimum.at(known, histories.row_ids[unknown], histories.positions[unknown])
    return known


def _batch(columns: dict[str, Any], history: Lists, users: np.ndarray | None) -> pa.RecordBatch:
    """Add each row's history, its hash, and its `group` for GAUC: the user or, without users, the history's hash."""
    key = prefix_keys(history)[1]
    group = (key if users is None else users).view(np.int64)
    return pa.record_batch(columns | {"items": history.to_arrow(), "key": key, "group": group})


def prefix_keys(history: Lists) -> tuple[np.ndarray, np.ndarray]:
    """A hash of every prefix, and of each whole history: the sum of its items' hashes, seeded by their places."""
    terms = hash_integers(history.values, history.positions.astype(np.uint64))
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms)])
    before = sums[history.starts]
    return sums[1:] - np.repeat(before, history.lengths), sums[history.starts + history.lengths] - before


def write_histories(
    scratch: Path, batches: Iterable[pa.RecordBatch], write_catalog: Callable[[], Catalog]
) -> Iterator[pa.RecordBatch]:
    """Write each history that is not the start of a longer one in `scratch`, and return the rows, in their order."""
    counts = KeyCounts()

    def counted() -> Iterator[pa.RecordBatch]:
        for batch in batches:
            counts.add(batch["key"].to_numpy())
            yield batch
        if not len(counts):
            raise jl.JaglineError("the input has no rows")

    spool = jl.write(scratch / "spool", counted())
    catalog, index = write_catalog(), KeyIndex(counts.frequent()[0])
    longest = _longest_extensions(spool, index, len(counts))
    numbers = np.full(len(counts), -1, np.int32)

    def histories() -> Iterator[pa.RecordBatch]:
        stored = 0
        for batch in spool.batches(["items", "key"]):
            own = index.find(batch["key"].to_numpy())
            rows = np.sort(np.unique(own, return_index=True)[1])
            rows = rows[(longest[own[rows]] == own[rows]) & (numbers[own[rows]] < 0)]
            numbers[own[rows]] = stored + np.arange(len(rows))
            stored += len(rows)
            lists = Lists.from_arrow(batch["items"].take(rows))
            yield pa.record_batch({"items": Lists(catalog.find(lists.values), lists.lengths).to_arrow()})

    jl.write(scratch / HISTORIES, histories(), metadata=stamp())
    return (as_rows(each, numbers[longest[index.find(each["key"].to_numpy())]], catalog) for each in spool.batches())


def as_rows(batch: pa.RecordBatch, histories: np.ndarray, catalog: Catalog) -> pa.RecordBatch:
    """The rows to store for a batch from `ExampleReader`, given the numbers of the histories that they refer to."""
    columns = {name: batch[name] for name in batch.column_names if name not in ("items", "key")}
    if "item" in columns:
        columns["item"] = catalog.find(columns["item"].to_numpy())
    return pa.record_batch({"history": histories, "position": lengths_of(batch["items"]).astype(np.int32)} | columns)


def _longest_extensions(spool: jl.Store, index: KeyIndex, count: int) -> np.ndarray:
    """For each distinct history, the longest one that starts with it, which may be itself."""
    best = np.arange(count)  # length << 32 | the history's number, so that the maximum is the longest
    for batch in spool.batches(["items", "key"]):
        lists = Lists.from_arrow(batch["items"])
        offers = np.repeat(lists.lengths << 32 | index.find(batch["key"].to_numpy()), lists.lengths)
        shorter = index.find(prefix_keys(lists)[0])
        np.maximum.at(best, shorter[shorter >= 0], offers[shorter >= 0])
    return (best & 0xFFFFFFFF).astype(np.int32)
