"""What a chain of runs holds, and how a day's packed rows are added to it, so that each event is learnt once.

A run on a log keeps `histories/`. Those of a continued run are the whole chain's, with each event's `stage` and each
user's `idle` runs. A run on labelled rows keeps them as `rows/`, and inside it `earlier/` has a hash of each row of the
runs before. The metadata `day` is the fingerprint of the run's own files, as they are packed alone.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.features._timestamps import TimeFormat
from jagline.features._vocabulary import is_forgotten
from jagline.formats._keys import hash_integers
from jagline.interactions._catalog import CHAIN_VERSION, Catalog, Collector, Forgetting, open_store, stamp
from jagline.interactions._examples import prefix_keys, stored_rows, write_histories
from jagline.interactions._histories import (
    HISTORIES,
    ITEMS,
    Histories,
    HistoryRows,
    in_own_unit,
    in_parts,
    in_seconds,
    rows_of_log,
)
from jagline.interactions._lists import Lists, occurrences_before, places_in
from jagline.interactions._overlap import Overlaps, are_inside, is_beyond_chance, users_by_start
from jagline.interactions._split import EARLIER, LEARNT, NEW, TRAIN, VALID, WAITING, Split, stages_of
from jagline.store._store import copy_store
from jagline.util._messages import say

ROWS, _EARLIER_ROWS = "rows", "earlier"
_USERS_AT_ONCE, _TELLING_ITEMS = 4096, 10
_NO_TIME = -np.inf  # of an event from files, or from an earlier release, that gave it none


def fingerprint_of(rows: HistoryRows) -> str:
    return f"{rows.store.fingerprint}-{rows.histories.fingerprint}"


class LogChain:
    """The histories of a run on a log, and which of their events it has learnt."""

    def __init__(self, histories: Histories, split: Split, *, has_ratings: bool = False) -> None:
        self.histories, self.split, self.has_ratings, self.rows = histories, split, has_ratings, None
        self.metadata, self.fingerprint = histories.store.metadata, histories.fingerprint

    def holds(self, day: HistoryRows) -> bool:
        """Whether none of the day's events is new."""
        merger = _Merger(self, day.histories, day.histories.catalog, Forgetting())
        return not any(is_new.any() for *_, is_new in merger.compared())

    def write_with(self, day: HistoryRows, vocabulary: Catalog, forget: Forgetting, out: Path, **metadata: Any) -> None:
        """Write these histories, followed by the `day`'s new events, as a store of rows."""
        merger = _Merger(self, day.histories, vocabulary, forget)
        metadata |= {"version": CHAIN_VERSION, "day": fingerprint_of(day)}
        if merger.is_timed:
            metadata["time_format"] = asdict(merger.time_format)
        batches = starmap(merger.merged, merger.compared())
        merged = jl.write(day.store.path.with_name(HISTORIES), batches, metadata=metadata)
        Catalog.of(merger.items, vocabulary.spellings, merged.path / ITEMS, known=len(vocabulary.known_ids))
        jl.write(out, rows_of_log(merged), metadata=day.store.metadata)
        merged.path.rename(out / HISTORIES)
        _say_counts("interactions", **merger.counts)

    def write_again(self, day: HistoryRows, out: Path) -> None:
        """For a resume: write what `write_with` did when this run began."""
        jl.write(out, rows_of_log(self.histories.store), metadata=day.store.metadata)
        copy_store(self.histories.store.path, out / HISTORIES)

    def learnt_events(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """As `events_of`, for the events that the chain has learnt."""
        for batch in in_parts(self.histories.store):
            is_learnt, (keys, times) = self.split.parts(batch).values <= TRAIN, _events_in(self.histories, batch)
            yield keys[is_learnt], times[is_learnt]

    def learnt_share(self, rows: HistoryRows) -> float:
        """Of the positive rows. A share that chance explains, since people take items again, counts as none."""
        counts = sum((self._count_learnt(rows, batch) for batch in in_parts(rows.store, rows=256)), np.zeros(3))
        share, chance = counts[:2] / max(1, counts[2])
        return float(share) if is_beyond_chance(share, chance) else 0.0

    def _count_learnt(self, rows: HistoryRows, batch: pa.RecordBatch) -> np.ndarray:
        """How many positive rows are learnt, how many may seem so by chance, and how many there are.

        An event is told by its user, item and time, or else by the items before it.
        """
        batch = batch if rows.from_log else batch.filter(batch["label"].to_numpy() > 0)
        given, positions = rows.histories.take(batch["history"].to_numpy()), batch["position"].to_numpy()
        users = (given["user"] if "user" in given.column_names else batch["group"]).to_numpy().view(np.uint64)
        held = self.histories.take(self.histories.find_users(users))
        is_learnt, keys = self.split.parts(held).values <= TRAIN, rows.histories.catalog.keys
        items, known = Lists.from_arrow(given["items"]), Lists.from_arrow(held["items"])
        known = Lists(self.histories.catalog.keys[known.values], known.lengths).filter(is_learnt)
        numbers, places = np.arange(len(batch)), items.starts + positions
        targets = keys[items.values[places] if rows.from_log else batch["item"].to_numpy()]
        if "times" in given.column_names and "times" in held.column_names:
            times = rows.histories.seconds(given)[places], self.histories.seconds(held)[is_learnt]
            same = (known.values == targets[known.row_ids]) & (times[1] == times[0][known.row_ids])
            return np.array([np.count_nonzero(known.filter(same).lengths), 0, len(batch)])
        before = Lists(keys[items.values], items.lengths).take(numbers, positions.astype(np.int64))
        ending = before.latest(_TELLING_ITEMS).followed_by(Lists(targets, np.ones_like(numbers)))
        is_found = are_inside(known, ending) & ~are_inside(before, known)  # what follows all that is learnt is new
        repeats = known.filter(occurrences_before(_pair_keys(known)) > 0).lengths
        return np.array([is_found.sum(), (repeats / known.lengths.clip(min=1)).sum(), len(batch)])


def events_of(rows: HistoryRows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """In parts: a hash of each row's event, and its time or else 0."""
    if "user" not in rows.histories.store.schema:  # labelled rows, other than din's pairs from a log
        yield _row_keys(rows), np.zeros(len(rows.store))
        return
    for batch in in_parts(rows.store):
        batch = batch if rows.from_log else batch.filter(batch["label"].to_numpy() > 0)
        numbers, owners = np.unique(batch["history"].to_numpy(), return_inverse=True)
        keys, times = _events_in(rows.histories, given := rows.histories.take(numbers))
        places = Lists.from_arrow(given["items"]).starts[owners] + batch["position"].to_numpy()
        yield keys[places], times[places]


def _events_in(histories: Histories, batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
    """Without times, an event is told by the item before it as well."""
    items = Lists.from_arrow(batch["items"])
    users, keys = batch["user"].to_numpy()[items.row_ids], histories.catalog.keys[items.values]
    if "times" in batch.column_names:
        return _hash_of(users, keys), histories.seconds(batch)
    return _hash_of(users, keys, np.where(items.positions == 0, keys, np.roll(keys, 1))), np.zeros(len(keys))


def _hash_of(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    for column in others:
        first = hash_integers(column, hash_integers(first))
    return first


def _pair_keys(lists: Lists) -> np.ndarray:
    """A hash of each item with its user."""
    return _hash_of(lists.values, lists.row_ids)


class _Merger:
    """Joins the old and the new histories of a few users at a time.

    Attributes:
        items: The catalog of the result: the vocabulary's items, and then the forgotten ones that histories still have.
    """

    def __init__(self, chain: LogChain, new: Histories, vocabulary: Catalog, forget: Forgetting) -> None:
        self._chain, self._old, self._new, self._forget = chain, (old := chain.histories), new, forget
        self._new_users = users_by_start(old, new) if new.store.metadata.get("anonymous") else new.users
        self.is_timed, was_timed = ("times" in each.store.schema for each in (new, old))
        self.time_format = (old if was_timed else new).time_format if self.is_timed else TimeFormat()
        self.counts = Counter(dict.fromkeys(("new", "held", "waiting"), 0))

        is_used = np.zeros(len(old.catalog), bool)
        for batch in old.store.batches(["items", "passed"]):
            for column in batch.columns:
                is_used[column.flatten().to_numpy()] = True
        numbers, self._known = np.append(np.cumsum(~vocabulary.is_free) - 1, -1), len(vocabulary.known_ids)
        self._old_items, self._new_items = (numbers[vocabulary.find(each.catalog.keys)] for each in (old, new))
        forgotten = np.flatnonzero(is_used & (self._old_items < 0))
        self._old_items[forgotten] = self._known + np.arange(len(forgotten))
        bare = Catalog.of_ids(old.catalog.ids.take(forgotten), vocabulary.spellings)
        self.items = pa.concat_tables([vocabulary.table.filter(~vocabulary.is_free), bare.table])

    def compared(self) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch, np.ndarray, np.ndarray]]:
        """The arguments of `merged`, for all users."""
        overlaps = Overlaps()
        for old, new, _ in self._pairs(np.sort(self._new_users)):
            overlaps.count(*self._without_times(old, new)[1:])
        for old, new, is_active in self._pairs(np.union1d(self._old.users, self._new_users)):
            yield old, new, is_active, ~self._held(old, new, overlaps)

    def _pairs(self, users: np.ndarray) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch, np.ndarray]]:
        """Some users' old and new histories, with the result's item numbers and times, and who is in the new files."""
        order = np.argsort(self._new_users)
        in_order = self._new_users[order]
        for some in np.split(users, range(_USERS_AT_ONCE, len(users), _USERS_AT_ONCE)):
            is_active = (places := places_in(in_order, some)) >= 0
            old = self._old.take(self._old.find_users(some)).drop_columns("user").append_column("user", pa.array(some))
            new = self._new.take(np.where(is_active, order[places], -1))
            # Counters stay as they are, although those of some days happen to look like dates.
            if self.is_timed and self.time_format.calendar and self._new.time_format != self.time_format:
                new = _with_values(new, "times", in_own_unit(self._new.seconds(new), self.time_format))
            yield _renumbered(old, self._old_items), _renumbered(new, self._new_items), is_active

    def _times(self, histories: pa.RecordBatch) -> Lists:
        if self.is_timed and "times" in histories.column_names:
            return Lists.from_arrow(histories["times"])
        items = Lists.from_arrow(histories["items"])
        return Lists(np.full(len(items.values), _NO_TIME), items.lengths)

    def _without_times(self, old: pa.RecordBatch, new: pa.RecordBatch) -> tuple[np.ndarray, Lists, Lists, np.ndarray]:
        """Which new events may repeat old ones that have no time, and the arguments of `Overlaps` for those."""
        before, after = self._times(old), self._times(new)
        first_timed, has_none = np.full(len(old), np.inf), before.values == _NO_TIME
        np.minimum.at(first_timed, before.row_ids[~has_none], before.values[~has_none])
        early = after.values < first_timed[after.row_ids]
        files = new["file"].flatten().to_numpy() if "file" in new.column_names else np.zeros(len(early), np.int32)
        old_items, new_items = (Lists.from_arrow(each["items"]) for each in (old, new))
        return early, old_items.filter(has_none), new_items.filter(early), files[early]

    def _held(self, old: pa.RecordBatch, new: pa.RecordBatch, overlaps: Overlaps) -> np.ndarray:
        """True for each new event that the old histories have."""
        early, before, after, files = self._without_times(old, new)
        held = np.zeros(len(early), bool)
        if self.is_timed:
            (items, times), (old_items, old_times) = (
                (Lists.from_arrow(each["items"]), self._times(each).values) for each in (new, old)
            )
            near = old_times >= times.min(initial=np.inf)  # as a rule few, which saves most of the work
            known = _hash_of(old_items.values[near], old_times[near].view(np.uint64), old_items.row_ids[near])
            held = np.isin(_hash_of(items.values, times.view(np.uint64), items.row_ids), known)
        held[early] = overlaps.held(before, after, files)
        return held

    def merged(
        self, old: pa.RecordBatch, new: pa.RecordBatch, is_active: np.ndarray, is_new: np.ndarray
    ) -> pa.RecordBatch:
        before, after = Lists.from_arrow(old["items"]), Lists.from_arrow(new["items"]).filter(is_new)
        # A forgotten item has no row that could learn.
        waits = (self._chain.split.parts(old).values > TRAIN) & (before.values < self._known)
        stages = Lists(np.where(waits, WAITING, LEARNT).astype(np.int8), before.lengths)
        lists = {"items": before.followed_by(after), "stage": stages.followed_by(stages_of(new).filter(is_new))}
        if self.is_timed:
            times = lists["times"] = self._times(old).followed_by(self._times(new).filter(is_new))
            seconds, owners = in_seconds(times.values, self.time_format), times.row_ids
            if ((seconds[1:] < seconds[:-1]) & (owners[1:] == owners[:-1])).any():  # a late event goes where it belongs
                order = np.lexsort((seconds, owners))
                lists = {name: Lists(each.values[order], each.lengths) for name, each in lists.items()}
        passed = Lists.from_arrow(old["passed"])
        if self._chain.has_ratings:  # the latest rating counts
            passed = passed.filter(~np.isin(_pair_keys(passed), _pair_keys(after)))
        passed = passed.followed_by(Lists.from_arrow(new["passed"]))
        lists["passed"] = passed.filter(occurrences_before(_pair_keys(passed)) == 0)

        idle = np.where(is_active, 0, self._forget.step + (old["idle"].to_numpy() if "idle" in old.column_names else 0))
        self.counts.update(new=int(is_new.sum()), held=int((~is_new).sum()), waiting=int(waits.sum()))
        columns = {name: each.to_arrow() for name, each in lists.items()}
        merged = pa.record_batch({"user": old["user"], "idle": idle.astype(np.int32)} | columns)
        return merged.filter(~is_forgotten(idle, self._forget.after) | (stages.filter(waits).lengths > 0))


def _with_values(batch: pa.RecordBatch, name: str, values: np.ndarray) -> pa.RecordBatch:
    column = Lists(values, Lists.from_arrow(batch[name]).lengths).to_arrow()
    return batch.set_column(batch.column_names.index(name), name, column)


def _renumbered(histories: pa.RecordBatch, numbers: np.ndarray) -> pa.RecordBatch:
    for name in ("items", "passed"):
        histories = _with_values(histories, name, numbers[histories[name].flatten().to_numpy()].astype(np.int32))
    return histories


class LabelledChain:
    """The labelled rows of a run, and a hash of each row of the runs before it."""

    def __init__(self, rows: HistoryRows, split: Split) -> None:
        self.rows, self.split, self.histories, self.metadata = rows, split, rows.histories, rows.store.metadata
        self._earlier = open_store(path) if (path := rows.store.path / _EARLIER_ROWS).is_dir() else None
        self.fingerprint = f"{fingerprint_of(rows)}-{self._earlier and self._earlier.fingerprint}"

    def holds(self, day: HistoryRows) -> bool:
        return bool(np.isin(_row_keys(day), self._all_rows()[0]).all())

    def write_with(self, day: HistoryRows, vocabulary: Catalog, forget: Forgetting, out: Path, **metadata: Any) -> None:
        """Write the rows that this run held out, and the `day`'s new rows."""
        keys, (known, idle, parts) = _row_keys(day), self._all_rows()
        in_order, copies = np.sort(known), occurrences_before(keys)
        is_new = copies >= np.searchsorted(in_order, keys, "right") - np.searchsorted(in_order, keys)
        if (~is_new).sum() <= (copies > 0).sum() and is_new.any():  # as many are alike by chance within the day
            is_new[:] = True
        own = parts[len(parts) - len(self.rows.store) :]
        is_known = vocabulary.find(self.histories.catalog.keys) >= 0
        waits = (own == VALID) & is_known[self.rows.column("item")]
        stages = np.where(is_new, NEW, -1)
        if not is_new.any() and not waits.any():
            stages[0] = LEARNT  # a store needs a row

        collector = Collector()
        collector.add_all(day.histories.catalog)
        collector.add_items(self.histories.catalog.ids.take(_items_in(self.rows, waits)))
        collector.add_categories_from(self.histories.catalog)

        def batches() -> Iterator[pa.RecordBatch]:
            for rows, each in ((self.rows, np.where(waits, WAITING, -1)), (day, stages)):
                start = 0
                for batch in stored_rows(rows):
                    stage = each[start : (start := start + len(batch))].astype(np.int8)
                    yield batch.append_column("stage", pa.array(stage)).filter(stage >= 0)

        scratch, spellings = day.store.path.with_name("merged"), day.histories.catalog.spellings
        merged = write_histories(scratch, batches(), lambda: Catalog.of(collector.table(), spellings, scratch / ITEMS))
        metadata |= {"version": CHAIN_VERSION, "day": fingerprint_of(day)}
        jl.write(out, merged, metadata=day.store.metadata | metadata)
        (scratch / ITEMS).rename(scratch / HISTORIES / ITEMS)
        (scratch / HISTORIES).rename(out / HISTORIES)
        idle = np.where(np.isin(known, keys), 0, idle + forget.step).astype(np.int32)
        kept = ~is_forgotten(idle, forget.after) & (parts != VALID)
        if kept.any():
            jl.write(out / _EARLIER_ROWS, pa.table({"key": known[kept], "idle": idle[kept]}), metadata=stamp())
        _say_counts("rows", new=int(is_new.sum()), held=int((~is_new).sum()), waiting=int(waits.sum()))

    def write_again(self, day: HistoryRows, out: Path) -> None:
        """For a resume: write what `write_with` did when this run began."""
        copy_store(self.rows.store.path, out)

    def learnt_events(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        keys, _, parts = self._all_rows()
        yield keys[parts != VALID], np.zeros((parts != VALID).sum())

    def learnt_share(self, rows: HistoryRows) -> float:
        """Rows can be alike by chance, so this leaves out as many as are alike among themselves."""
        keys, (known, _, parts) = _row_keys(rows), self._all_rows()
        learnt, alike = np.isin(keys, known[parts != VALID]).mean(), (occurrences_before(keys) > 0).mean()
        return float(learnt) if learnt > 2 * alike or learnt == 1 else 0.0

    def _all_rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The key, the idle runs and the part of each row of the chain. This run's own come last."""
        parts = np.concatenate(list(map(self.split.labelled_parts, self.rows.store.batches())))
        columns = [(_row_keys(self.rows), np.zeros(len(parts), np.int32), parts)]
        for batch in self._earlier.batches() if self._earlier else ():
            columns.insert(0, (batch["key"].to_numpy(), batch["idle"].to_numpy(), np.full(len(batch), EARLIER)))
        keys, idle, parts = map(np.concatenate, zip(*columns, strict=True))
        return keys, idle, parts


def _row_keys(rows: HistoryRows) -> np.ndarray:
    """A hash of each labelled row's user, history, item and label."""
    parts = list(rows.histories.item_keys())
    prefixes = np.concatenate([np.zeros(1, np.uint64), *(prefix_keys(part)[0] for part in parts)])  # after that of none
    starts = np.cumsum(np.concatenate([[0], *(part.lengths for part in parts)]))
    numbers, positions, items, groups, labels = map(rows.column, ("history", "position", "item", "group", "label"))
    histories = prefixes[(starts[numbers] + positions) * (positions > 0)]
    return _hash_of(histories, groups, rows.histories.catalog.keys[items], labels.astype(int))


def _items_in(rows: HistoryRows, mask: np.ndarray) -> np.ndarray:
    """The numbers of the candidates of the rows where `mask` is true, and of all items of their histories."""
    items, histories = (rows.column(name)[mask] for name in ("item", "history"))
    return np.union1d(items, rows.histories.items_of(np.unique(histories)).values)


def _say_counts(noun: str, *, new: int, held: int, waiting: int) -> None:
    say(f"{new:,} {noun} are new, and {held:,} were in the chain already; the earlier run left {waiting:,} to learn")
