"""Interaction logs and sequences, from chunks to events to one history for each user."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.features._timestamps import TimeFormat
from jagline.formats._keys import hash_integers, hash_text
from jagline.formats._roles import CATEGORY, HISTORY, ITEM, USER
from jagline.interactions._catalog import Catalog, Collector
from jagline.interactions._categories import pairs_in
from jagline.interactions._histories import Histories, in_own_unit, in_parts
from jagline.interactions._layouts import LogChunk
from jagline.interactions._lists import Lists, is_first, is_list, lengths_of, positions_in
from jagline.interactions._options import LogOptions
from jagline.interactions._reading import CellReader

# `follows` is true for each item of a row's history but the first.
EVENT = np.dtype([("user", np.uint64), ("item", np.uint64), ("time", np.float64), ("wanted", bool), ("follows", bool)])
_BUCKET_BITS = 12


class EventReader:
    """Turns input into events. Where there are no times, the order of reading takes their place."""

    def __init__(self, collector: Collector, cells: CellReader) -> None:
        self._collector, self._cells = collector, cells
        self._read = 0
        self.timed: bool | None = None
        self._has_lists, self._file = False, ""
        self.file_starts: list[int] = []  # how many events came before each file
        self.anonymous = False  # whether some histories name no user

    @property
    def times_each_event(self) -> bool:
        """Whether each event has a time of its own, and not just that of its row, or none."""
        return bool(self.timed) and not self._has_lists

    def from_chunk(self, columns: LogChunk) -> np.ndarray:
        readers = {"log": self._from_log, "sequences": self._from_sequences, "rows": self._from_rows}
        return readers[columns.kind](columns)

    def from_store(self, histories: Histories, *, with_times: bool) -> Iterator[np.ndarray]:
        keys, timed = self._collector.add_all(histories.catalog), with_times and "times" in histories.store.schema
        self._note_timing(str(histories.store.path.parent), timed=timed)
        self.anonymous |= histories.store.metadata.get("anonymous", False)
        for batch in in_parts(histories.store):
            for column, wanted in (("items", True), ("passed", False)):
                lists = Lists.from_arrow(batch[column])
                seconds = histories.seconds(batch) if timed and wanted else None
                yield self._events(batch["user"].to_numpy()[lists.row_ids], keys[lists.values], wanted, seconds)

    def _from_log(self, columns: LogChunk) -> np.ndarray:
        chunk, inputs = columns.chunk, columns.inputs
        users, items, seconds = self._cells.users(columns), self._items(columns), self._cells.times(chunk)
        self._note_timing(chunk.file, timed=seconds is not None)
        wanted = np.ones(len(chunk), bool) if (labels := columns.labels()) is None else labels
        if category := columns.find(CATEGORY):
            self._collector.add_categories(pairs_in(chunk, items, category, inputs))
        good = chunk.usable
        keys = self._collector.add_items(items.filter(good))
        return self._events(hash_text(users)[good], keys, wanted[good], None if seconds is None else seconds[good])

    def _items(self, columns: LogChunk) -> pa.Array:
        chunk = columns.chunk
        name = columns.require(ITEM, "Name it with --item-column, or a column of lists with --history-column")
        cells = chunk.columns[name]
        if is_list(cells) and (pc.max(pc.list_value_length(cells)).as_py() or 0) > 1:
            raise jl.JaglineError(
                f"{chunk.file}: {name} holds lists, and a row of a log has one item; name it with --history-column "
                "and leave out --item-column"
            )
        return self._cells.items(chunk, name)

    def _from_sequences(self, columns: LogChunk) -> np.ndarray:
        chunk, seconds, self._has_lists = columns.chunk, self._cells.times(columns.chunk), True
        self._note_timing(chunk.file, timed=seconds is not None)
        users = hash_text(self._cells.users(columns)) if columns.find(USER) else self._own_users(chunk.lines)
        lists = self._cells.histories(chunk, columns.require(HISTORY)).filter(chunk.usable)
        rows = np.repeat(np.flatnonzero(chunk.usable), lengths_of(lists))
        keys = self._collector.add_items(lists.flatten())
        events = self._events(users[rows], keys, True, None if seconds is None else seconds[rows])
        events["follows"] = positions_in(lengths_of(lists)) > 0
        return events

    def _from_rows(self, columns: LogChunk) -> np.ndarray:
        """Each row is a history of its own that ends in its item. Rows with the label 0 are left out."""
        chunk = columns.chunk
        self._note_timing(chunk.file, timed=False)
        lists = self._cells.histories(chunk, columns.require(HISTORY))
        items = self._cells.items(chunk, columns.require(ITEM))
        kept = (True if (labels := columns.labels()) is None else labels) & chunk.usable
        lists = lists.filter(kept)
        users = self._own_users(chunk.lines[kept])
        keys = self._collector.add_items(pa.concat_arrays([lists.flatten(), items.filter(kept)]))
        return self._events(np.append(np.repeat(users, lengths_of(lists)), users), keys, True)

    def _own_users(self, lines: np.ndarray) -> np.ndarray:
        """A made-up user for each of a chunk's lines. The count of events so far keeps those of other files apart."""
        self.anonymous = True
        return hash_integers(lines + (self._read << 20))

    def _note_timing(self, file: str, *, timed: bool) -> None:
        if self.timed not in (None, timed):
            raise jl.JaglineError(
                f"{file} has {'' if timed else 'no '}times, unlike the rows before it; give times for all or for none"
            )
        self.file_starts += [self._read] * (file != self._file)
        self.timed, self._file = timed, file

    def _events(
        self, users: np.ndarray, items: np.ndarray, wanted: Any, seconds: np.ndarray | None = None
    ) -> np.ndarray:
        """`wanted` is false for an interaction with the label 0, or below --min-rating."""
        events = np.zeros(len(users), EVENT)
        events["user"], events["item"], events["wanted"] = users, items, wanted
        events["time"] = self._read + np.arange(len(users)) if seconds is None else seconds
        self._read += len(users)
        return events


@dataclass
class HistoryMaker:
    """Sorts each user's events into a history, and counts the events that are `tied` in time with another.

    Args:
        timed: Each event has its own time. Otherwise events with equal times are one row's, and keep their order.
        kept_as: The format in which the histories keep their times, if they do.
        file_starts: Of events without times, for a column `file` with the number of each one's file.
        forgives: An item that the user took later is not `passed`.
    """

    catalog: Catalog
    inputs: LogOptions
    _: KW_ONLY
    timed: bool
    kept_as: TimeFormat | None = None
    file_starts: list[int] | None = None
    forgives: bool = False

    def __post_init__(self) -> None:
        self.tied = self._further_rows = self._overlapping_rows = 0

    def histories(self, events: np.ndarray) -> pa.RecordBatch:
        """One history for each user. `events` has every event of these users, in the order of reading."""
        events = self._in_order(events)
        if self.inputs.user_rows == "longest":
            events = _longest_rows(events)
        elif self.inputs.user_rows is None:
            self._count_overlap(events)
        first, items, wanted = is_first(events["user"]), self.catalog.find(events["item"]), events["wanted"]
        new_time = is_first(events["user"][wanted], events["time"][wanted])
        self.tied += int((~new_time | ~np.roll(new_time, -1)).sum()) if self.timed else 0
        owners = np.cumsum(first) - 1
        whole = Lists(items, np.bincount(owners))
        passed = ~wanted & ~_is_taken_last(events) if self.forgives else ~wanted
        lists = {"items": whole.filter(wanted), "passed": whole.filter(passed)}
        if self.file_starts is not None:
            files = np.searchsorted(self.file_starts, events["time"][wanted], "right").astype(np.int32)
            lists["file"] = Lists(files, lists["items"].lengths)
        if self.kept_as is not None:
            lists["times"] = Lists(in_own_unit(events["time"][wanted], self.kept_as), lists["items"].lengths)
        columns = {name: each.to_arrow() for name, each in lists.items()}
        return pa.record_batch({"user": events["user"][first]} | columns)

    def refuse_overlap(self, name: str) -> None:
        """Joined end to end, rows that repeat a history would put each held-out item among the training items."""
        if 2 * self._overlapping_rows > self._further_rows:
            raise jl.JaglineError(
                f"users repeat in {name}, and their rows overlap, as when each request lists the history again. Pass "
                "--user-rows longest to keep each user's longest row, or --user-rows join if each row is new"
            )

    def _count_overlap(self, events: np.ndarray) -> None:
        """A row overlaps if its first two items also follow each other in another row of its user."""
        seconds = np.flatnonzero(events["follows"])  # the second event of each pair
        opens = ~events["follows"][seconds - 1]
        if len(seconds) and (further := int((~is_first(events["user"][seconds[opens]])).sum())):
            firsts = hash_integers(events["item"][seconds - 1], events["user"][seconds])
            pairs = hash_integers(events["item"][seconds], firsts)
            order = np.argsort(pairs, kind="stable")
            once_a_row = pairs[order][is_first(pairs[order], np.cumsum(opens)[order])]
            self._overlapping_rows += int(np.isin(pairs[opens], once_a_row[~is_first(once_a_row)]).sum())
            self._further_rows += further

    def _in_order(self, events: np.ndarray) -> np.ndarray:
        if not self.timed:
            return events.take(np.lexsort((events["time"], events["user"])))
        # By default a hash breaks ties. File order changes with a shuffle, and a model could learn an order by id.
        hashes = hash_integers(events["item"], np.ascontiguousarray(events["user"]))
        order = np.lexsort((~events["wanted"], hashes, events["time"], events["user"]))
        events = events.take(order)
        # A row that was logged twice would find its own target in its history.
        once = is_first(events["user"], events["time"], events["item"])
        events = events[once]
        if self.inputs.ties == "hash":
            return events
        return events.take(np.lexsort((order[once], events["time"], events["user"])))


def _is_taken_last(events: np.ndarray) -> np.ndarray:
    """For each event, whether the last one of its user and item is wanted."""
    pairs = hash_integers(events["item"], np.ascontiguousarray(events["user"]))
    _, last, places = np.unique(pairs[::-1], return_index=True, return_inverse=True)
    return events["wanted"][::-1][last][places][::-1]


def _longest_rows(events: np.ndarray) -> np.ndarray:
    """The events of each user's longest row, which is the last one among equals. A log's events all stay."""
    rows = np.cumsum(~events["follows"]) - 1
    users, lengths = events["user"][~events["follows"]], np.bincount(rows)
    order = np.lexsort((lengths, users))[::-1]
    kept = np.zeros(len(users), bool)
    kept[order[is_first(users[order])]] = True
    return events[kept[rows]]


class EventsByUser:
    """Writes runs of events, each ordered by bucket, and reads a few buckets of all runs at a time.

    A user's bucket is the first bits of their key, which is a hash. So buckets are about equally full, and the order of
    the buckets is that of the keys.
    """

    def __init__(self, scratch: IO[bytes], run_events: int = 1 << 18) -> None:
        self._scratch, self._run_events = scratch, run_events
        self._pending: list[np.ndarray] = []
        self._bounds: list[np.ndarray] = []  # for each run, the event at which each bucket starts in the file
        self._written = 0

    def add(self, events: np.ndarray) -> None:
        self._pending.append(events)
        if sum(map(len, self._pending)) >= self._run_events:
            self._write_run()

    def groups(self) -> Iterator[np.ndarray]:
        """All events, in arrays that each hold every event of their users. Later arrays have larger keys."""
        self._write_run()
        totals = sum(bounds - bounds[0] for bounds in self._bounds)
        assert isinstance(totals, np.ndarray)
        start = 0
        while totals[start] < totals[-1]:
            stop = max(start + 1, int(np.searchsorted(totals, totals[start] + self._run_events, side="right")) - 1)
            if totals[stop] > totals[start]:
                yield np.frombuffer(b"".join(self._read(run[start], run[stop]) for run in self._bounds), EVENT)
            start = stop

    def _write_run(self) -> None:
        events = np.concatenate([np.empty(0, EVENT), *self._pending])
        buckets = (events["user"] >> np.uint64(64 - _BUCKET_BITS)).astype(np.uint16)
        self._scratch.write(events.take(np.argsort(buckets, kind="stable")).tobytes())
        sizes = np.bincount(buckets, minlength=1 << _BUCKET_BITS)
        self._bounds.append(self._written + np.concatenate([[0], np.cumsum(sizes)]))
        self._written += len(events)
        self._pending = []

    def _read(self, start: int, stop: int) -> bytes:
        self._scratch.seek(start * EVENT.itemsize)
        return self._scratch.read((stop - start) * EVENT.itemsize)
