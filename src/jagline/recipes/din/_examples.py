"""Rows that spell out their history, such as Paddle's. Histories that are prefixes of one another share a copy."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.formats import ID_COLUMNS, Chunk, KeyCounts, KeyIndex, hash_integers, hash_text
from jagline.recipes.din._catalog import Catalog, Collector, stamp
from jagline.recipes.din._categories import pairs_in
from jagline.recipes.din._columns import HISTORY_MARKS, find, id_lists, ids, marks_outside, plain_ids, require
from jagline.recipes.din._histories import HISTORIES, Histories, Rows, in_parts, prefixes
from jagline.recipes.din._layouts import HISTORY_CATEGORIES
from jagline.recipes.din._lists import Lists, lengths_of, positions_in
from jagline.recipes.din._options import Inputs

Purpose = Literal["labelled", "score", "rank"]

COPIED = ("id", "user")  # columns that predictions repeat
_ROWS_LOOKED_UP = 1024


class ExampleReader:
    """Turns input into batches in which items are their keys. A row with no history takes its user's from `known`."""

    def __init__(
        self, collector: Collector, inputs: Inputs, purpose: Purpose, known: Histories | None, like: Catalog | None
    ) -> None:
        self._collector, self._inputs, self._purpose, self._known = collector, inputs, purpose, known
        self._marks = HISTORY_MARKS if like is None else like.history_marks
        self.unknown_users = 0
        if known is not None:
            collector.keys_of(known.catalog.ids)
            collector.describe(known.catalog.pairs)

    def from_chunk(self, chunk: Chunk) -> Iterator[pa.RecordBatch]:
        inputs = self._inputs
        history, user = find(chunk, "history", inputs), find(chunk, "user", inputs)
        if history is None and (user is None or self._known is None):
            chunk.require("history", remedy="Only a run that was trained on a log or on sequences knows its users")
        if item := find(chunk, "item", inputs):
            self._marks = marks_outside(chunk.text(item), self._marks)
        histories = id_lists(chunk, history, self._marks) if history else None
        columns: dict[str, Any] = {}
        if self._purpose == "labelled":
            columns["label"] = pa.array(chunk.labels(require(chunk, "label", inputs)))
        else:
            for name, found in zip(COPIED, (chunk.find(*ID_COLUMNS), user), strict=True):
                columns[name] = chunk.text(found) if found else pa.repeat("", len(chunk))
        if self._purpose != "rank":
            remedy = "To rank all items, pass --top" * (self._purpose == "score")
            columns["item"] = ids(chunk, item or chunk.require("item", remedy=remedy))
        self._describe(chunk, histories, columns.get("item"))

        good = chunk.usable
        columns = {name: column.filter(good) for name, column in columns.items()}
        if "item" in columns:
            columns["item"] = self._collector.keys_of(columns["item"])
        users = hash_text(plain_ids(chunk.text(user)))[good] if user else None
        if histories is None:
            assert users is not None
            yield from self._of_users(columns, users)
        else:
            histories = histories.filter(good)
            yield _batch(columns, Lists(self._collector.keys_of(histories.flatten()), lengths_of(histories)), users)

    def from_store(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        keys = self._collector.keys_of(rows.histories.catalog.ids)
        self._collector.describe(rows.histories.catalog.pairs)
        for batch in in_parts(rows.store, rows=_ROWS_LOOKED_UP):
            lists = prefixes(rows.histories.store, batch["history"].to_numpy(), batch["position"].to_numpy())
            columns = {"label": batch["label"], "item": keys[batch["item"].to_numpy()]}
            yield _batch(columns, Lists(keys[lists.values], lists.lengths), batch["group"].to_numpy())

    def _of_users(self, columns: dict[str, Any], users: np.ndarray) -> Iterator[pa.RecordBatch]:
        assert self._known is not None
        numbers = self._known.find_users(users)
        self.unknown_users += int((numbers < 0).sum())
        for start in range(0, len(users), _ROWS_LOOKED_UP):
            part = slice(start, start + _ROWS_LOOKED_UP)
            found = numbers[part] >= 0
            lists, lengths = prefixes(self._known.store, numbers[part][found]), np.zeros(len(found), np.int64)
            lengths[found] = lists.lengths
            keys = Lists(self._known.catalog.keys[lists.values], lengths)
            yield _batch({name: column[part] for name, column in columns.items()}, keys, users[part])

    def _describe(self, chunk: Chunk, histories: pa.Array | None, items: pa.Array | None) -> None:
        if histories is not None and (name := chunk.find(HISTORY_CATEGORIES)):
            categories = id_lists(chunk, name, self._marks)
            wanted, given = lengths_of(histories), lengths_of(categories)
            chunk.reject(
                wanted != given, lambda row: f"the history has {wanted[row]} items but {given[row]} categories"
            )
            item, category = (pc.list_flatten(lists.filter(chunk.usable)) for lists in (histories, categories))
            self._collector.describe(pa.table({"item": item, "category": category}))
        if items is not None and (name := find(chunk, "category", self._inputs)):
            self._collector.describe(pairs_in(chunk, items, name, self._inputs))


def _batch(columns: dict[str, Any], history: Lists, users: np.ndarray | None) -> pa.RecordBatch:
    """Where there are no users, the rows with one and the same history are a group."""
    key = _prefix_keys(history)[1]
    group = (key if users is None else users).view(np.int64)
    return pa.record_batch(columns | {"items": history.to_arrow(), "key": key, "group": group})


def _prefix_keys(history: Lists) -> tuple[np.ndarray, np.ndarray]:
    """A hash of every prefix, and of each whole history: the sum of its items' hashes, seeded by their places."""
    terms = hash_integers(history.values, positions_in(history.lengths).astype(np.uint64))
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms)])
    before = sums[history.starts]
    return sums[1:] - np.repeat(before, history.lengths), sums[history.starts + history.lengths] - before


def write_examples(
    folder: Path, batches: Iterable[pa.RecordBatch], write_catalog: Callable[[], Catalog], metadata: dict[str, Any]
) -> None:
    """Write the rows at `folder` in their order, and beside it each history that is not the start of a longer one."""
    counts = KeyCounts()

    def counted() -> Iterator[pa.RecordBatch]:
        for batch in batches:
            counts.add(batch["key"].to_numpy())
            yield batch
        if not len(counts):
            raise jl.JaglineError("the input has no rows")

    spool = jl.write(folder.parent / "spool", counted())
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
            yield pa.record_batch({"items": Lists(catalog.numbers_of(lists.values), lists.lengths).to_arrow()})

    def rows() -> Iterator[pa.RecordBatch]:
        for batch in spool.batches():
            columns = {name: batch[name] for name in batch.column_names if name not in ("items", "key")}
            if "item" in columns:
                columns["item"] = catalog.numbers_of(columns["item"].to_numpy())
            history = numbers[longest[index.find(batch["key"].to_numpy())]]
            yield pa.record_batch(
                {"history": history, "position": lengths_of(batch["items"]).astype(np.int32)} | columns
            )

    jl.write(folder.parent / HISTORIES, histories(), metadata=stamp())
    jl.write(folder, rows(), metadata=stamp(**metadata))
    shutil.rmtree(spool.path)


def _longest_extensions(spool: jl.Store, index: KeyIndex, count: int) -> np.ndarray:
    """For each distinct history, the longest one that starts with it, which may be itself."""
    best = np.arange(count)  # the length in the high bits, then the history
    for batch in spool.batches(["items", "key"]):
        lists = Lists.from_arrow(batch["items"])
        offers = np.repeat(lists.lengths << 32 | index.find(batch["key"].to_numpy()), lists.lengths)
        shorter = index.find(_prefix_keys(lists)[0])
        np.maximum.at(best, shorter[shorter >= 0], offers[shorter >= 0])
    return (best & 0xFFFFFFFF).astype(np.int32)
