"""Interaction logs and sequences, from chunks to events to one history for each user."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.formats import Chunk, hash_integers, hash_text
from jagline.recipes.din._catalog import Catalog, Collector, stamp
from jagline.recipes.din._categories import pairs_in
from jagline.recipes.din._columns import find, find_time, id_lists, ids, require, times
from jagline.recipes.din._histories import HISTORIES, Histories, in_parts, training_lengths
from jagline.recipes.din._lists import Lists, is_first, lengths_of, positions_in
from jagline.recipes.din._options import Inputs
from jagline.recipes.din._sorting import EVENT, EventsByUser


class EventReader:
    """Turns input into events. Where there are no times, the order of reading stands for them."""

    def __init__(self, collector: Collector, inputs: Inputs) -> None:
        self._collector, self._inputs = collector, inputs
        self._read = 0
        self.timed: bool | None = None

    def from_log(self, chunk: Chunk) -> np.ndarray:
        inputs = self._inputs
        users, items = (ids(chunk, require(chunk, role, inputs)) for role in ("user", "item"))
        time = find_time(chunk, inputs)
        self._note_timing(chunk.file, timed=time is not None)
        seconds = times(chunk, time, inputs.time_format) if time else None
        wanted = np.ones(len(chunk), bool)
        if label := find(chunk, "label", inputs):
            wanted &= chunk.labels(label) > 0
        if inputs.min_rating is not None and (rating := find(chunk, "rating", inputs)):
            ratings = chunk.numbers(rating)
            chunk.reject(np.isnan(ratings), lambda row: f"{rating} is missing, and --min-rating needs it")
            wanted &= ratings >= inputs.min_rating
        if category := find(chunk, "category", inputs):
            self._collector.describe(pairs_in(chunk, items, category, inputs))
        good = chunk.usable
        keys = self._collector.keys_of(items.filter(good))
        return self._events(hash_text(users)[good], keys, wanted[good], None if seconds is None else seconds[good])

    def from_sequences(self, chunk: Chunk) -> np.ndarray:
        self._note_timing(chunk.file, timed=False)
        user = find(chunk, "user", self._inputs)
        # Without a user, each row is one of its own.
        users = hash_text(ids(chunk, user)) if user else hash_integers(chunk.lines + (self._read << 20))
        lists = id_lists(chunk, require(chunk, "history", self._inputs)).filter(chunk.usable)
        users = np.repeat(users[chunk.usable], lengths_of(lists))
        return self._events(users, self._collector.keys_of(lists.flatten()), True)

    def from_store(self, histories: Histories) -> Iterator[np.ndarray]:
        keys = self._collector.keys_of(histories.catalog.ids)
        self._collector.describe(histories.catalog.pairs)
        for batch in in_parts(histories.store):
            for column in ("items", "passed"):
                lists = Lists.from_arrow(batch[column])
                yield self._events(batch["user"].to_numpy()[lists.row_ids], keys[lists.values], column == "items")

    def _note_timing(self, file: str, *, timed: bool) -> None:
        if self.timed not in (None, timed):
            raise jl.JaglineError(
                f"{file} has {'' if timed else 'no '}times, unlike the rows before it; give times for all or for none"
            )
        self.timed = timed

    def _events(
        self, users: np.ndarray, items: np.ndarray, wanted: Any, seconds: np.ndarray | None = None
    ) -> np.ndarray:
        events = np.empty(len(users), EVENT)
        events["user"], events["item"], events["wanted"] = users, items, wanted
        events["time"] = self._read + np.arange(len(users)) if seconds is None else seconds
        self._read += len(users)
        return events


def write_log(folder: Path, events: Iterable[np.ndarray], write_catalog: Callable[[], Catalog]) -> None:
    """Write the rows of every interaction at `folder`, with their histories."""
    with tempfile.TemporaryFile(dir=folder.parent) as scratch:
        by_user = EventsByUser(scratch)
        for some in events:
            by_user.add(some)
        catalog = write_catalog()
        batches = (_histories(group, catalog) for group in by_user.groups())
        histories = jl.write(folder.parent / HISTORIES, batches, metadata=stamp())
    write_training_rows(folder, histories, held=0)


def write_training_rows(path: Path, histories: jl.Store, *, held: int) -> jl.Store:
    def batches() -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in in_parts(histories, ["items"]):
            counts = training_lengths(lengths_of(batch["items"]), held)
            numbers = np.repeat(np.arange(start, start + len(batch), dtype=np.int32), counts)
            yield pa.record_batch({"history": numbers, "position": positions_in(counts).astype(np.int32)})
            start += len(batch)

    return jl.write(path, batches(), metadata=stamp(held=held))


def _histories(events: np.ndarray, catalog: Catalog) -> pa.RecordBatch:
    # Ties go by a hash of user and item: a file's order changes with a shuffle, and that of ids could be learnt.
    ties = hash_integers(events["item"], np.ascontiguousarray(events["user"]))
    events = events.take(np.lexsort((~events["wanted"], ties, events["time"], events["user"])))
    # A row that was logged twice would find its own target in its history.
    events = events[is_first(events["user"], events["time"], events["item"])]
    first, items, wanted = is_first(events["user"]), catalog.numbers_of(events["item"]), events["wanted"]
    owners = np.cumsum(first) - 1
    lists = {
        name: Lists(items[mask], np.bincount(owners[mask], minlength=owners[-1] + 1)).to_arrow()
        for name, mask in (("items", wanted), ("passed", ~wanted))
    }
    return pa.record_batch({"user": events["user"][first]} | lists)
