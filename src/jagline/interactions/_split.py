"""Which events train, validate and test. The next run of a chain learns those that this one holds out.

In a continued run, each event of the histories, or each labelled row, has a `stage`. In a first run all are new.
"""

from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.formats._keys import hash_integers
from jagline.interactions._histories import Histories, HistoryRows, in_parts, moment_in
from jagline.interactions._lists import Lists, is_first, lengths_of, positions_in

LEARNT, WAITING, NEW = range(3)  # the stages: an earlier run trained on it, held it out, or did not have it
EARLIER, TRAIN, VALID, TEST, UNUSED = range(5)  # the parts of a split; an earlier run has learnt the first
SPLIT = "split"  # the key in the settings of a run's setup, and in the metadata of a part's rows
_HISTORIES_PER_HELD_OUT = 10


@dataclass(frozen=True, kw_only=True)
class Split:
    """A rule that gives each event its part. A run records it, so the rule is part of the run's format.

    Args:
        tests: Each user's last item tests, if it is new and no time is given.
        validates: The item before the test validates, if it is new. Of labelled rows, a tenth of the histories do.
        valid_from, test_from: The stored times from which all events that are not learnt validate, and test.
    """

    validates: bool = False
    tests: bool = False
    valid_from: float | None = None
    test_from: float | None = None

    @classmethod
    def of_run(cls, run: jl.Run, histories: Histories) -> Self:
        """Runs from before the split was recorded are taken to have held out all that they could."""
        if recorded := run.settings["setup"].get(SPLIT):
            return cls(**recorded)
        options, names = run.settings["options"], ("valid_from", "test_from")
        times = {name: moment_in(histories, name, options.get(name), options.get("time_format")) for name in names}
        return cls(validates=True, tests=True, **times)

    @property
    def first_time(self) -> float | None:
        """Nothing from this time on trains."""
        return self.test_from if self.valid_from is None else self.valid_from

    def parts(self, histories: pa.RecordBatch) -> Lists:
        """The part of each event. A user's first one is never held out by its place, since it has no history."""
        lengths, stages = lengths_of(histories["items"]), stages_of(histories)
        unlearnt, new = (_after_last(stages, stages.values <= stage) for stage in (LEARNT, WAITING))
        new = np.maximum(new, 1)
        test = lengths
        if self.test_from is not None:
            test = np.maximum(_count_before(histories, self.test_from), unlearnt)
        elif self.tests and self.valid_from is None:
            test = lengths - (lengths > new)
            if self.validates and "stage" in histories.column_names:  # on a day, most users may have a single event
                test += (lengths == new + 1) & (histories["user"].to_numpy() % 2 == 1)
        valid = test - ((test > new) & self.validates)
        if self.valid_from is not None:
            valid = np.maximum(_count_before(histories, self.valid_from), unlearnt)
        train = lengths if self.first_time is None else _count_before(histories, self.first_time)

        places, owners = positions_in(lengths), stages.row_ids
        rules = [stages.values == LEARNT, places >= test[owners], places >= valid[owners], places < train[owners]]
        return Lists(np.select(rules, [EARLIER, TEST, VALID, TRAIN], UNUSED), lengths)

    def labelled_parts(self, rows: pa.RecordBatch) -> np.ndarray:
        """Whole histories are held out: a longer row in training would give away a shorter row's target."""
        stages = rows["stage"].to_numpy() if "stage" in rows.column_names else np.full(len(rows), NEW)
        is_held = (rows["history"].to_numpy() % _HISTORIES_PER_HELD_OUT == 1) & (stages == NEW) & self.validates
        return np.select([stages == LEARNT, is_held], [EARLIER, VALID], TRAIN)

    def rows(
        self, whole: HistoryRows, parts: Collection[int], *, are_targets: bool = False, most: float = np.inf
    ) -> HistoryRows:
        """The first `most` rows of these parts. Users are in random order, so those of a log are a fair sample.

        With `are_targets`, a history's first item is left out, since it follows no other.
        """

        def batches() -> Iterator[pa.RecordBatch]:
            left = most
            for rows in of_log() if whole.from_log else labelled():
                yield (rows := rows.slice(0, min(left, len(rows))))
                left -= len(rows)

        def of_log() -> Iterator[pa.RecordBatch]:
            for start, _, users, positions in self._events(whole, parts):
                rows = {"history": (start + users).astype(np.int32), "position": positions.astype(np.int32)}
                yield pa.record_batch(rows).filter(positions >= are_targets)

        def labelled() -> Iterator[pa.RecordBatch]:
            return (rows.filter(np.isin(self.labelled_parts(rows), list(parts))) for rows in whole.store.batches())

        what = f"up to {most} rows of the parts {sorted(parts)}"
        return whole.derived(what, batches, are_targets=are_targets, **{SPLIT: asdict(self)})

    def pairs(self, log: HistoryRows, part: int) -> HistoryRows:
        """Labelled rows from a log: each event of the part, and then a negative that depends on the data alone."""

        def batches() -> Iterator[pa.RecordBatch]:
            for start, batch, users, positions in self._events(log, [part]):
                items, passed = Lists.from_arrow(batch["items"]), Lists.from_arrow(batch["passed"])
                keys = batch["user"].to_numpy()[users]
                draws = (hash_integers(keys, positions.astype(np.uint64)) >> np.uint64(11)) / 2.0**53
                negatives = untouched([items, passed], users, draws[:, None], log.histories.catalog.drawn)[:, 0]
                rows = {
                    "history": np.repeat(start + users, 2).astype(np.int32),
                    "position": np.repeat(positions, 2).astype(np.int32),
                    "label": np.tile(np.array([1, 0], np.float32), len(users)),
                    "item": np.stack([items.at(users, positions), negatives], axis=1).ravel().astype(np.int32),
                    "group": np.repeat(keys, 2).view(np.int64),
                }
                yield pa.record_batch(rows).filter(np.repeat(negatives >= 0, 2))

        return log.derived(f"din's pairs for part {part} of {self}", batches)

    def _events(
        self, log: HistoryRows, parts: Collection[int]
    ) -> Iterator[tuple[int, pa.RecordBatch, np.ndarray, np.ndarray]]:
        """Batches of histories, each after its first one's number, with the row and position of the parts' events."""
        start = 0
        for batch in in_parts(log.histories.store):
            found = self.parts(batch)
            is_wanted = np.isin(found.values, list(parts))
            yield start, batch, found.row_ids[is_wanted], found.positions[is_wanted]
            start += len(batch)


def untouched(touched: list[Lists], users: np.ndarray, draws: np.ndarray, items: int) -> np.ndarray:
    """For each draw in [0, 1), an item that is in none of its user's lists, all being equally likely; -1 if none is.

    `draws` has a row for each of `users`. The r-th free item is r plus the number of touched items that have at most r
    free ones below them: with 1 and 2 touched, the free item 1 (from 0) is 1 + 2 = 3. So nothing is drawn twice.
    """
    keys = np.sort(np.concatenate([(lists.row_ids * items + lists.values)[lists.values < items] for lists in touched]))
    keys = keys[is_first(keys)]
    starts = np.searchsorted(keys, np.arange(len(touched[0]) + 1) * items)
    counts = np.diff(starts)
    free_below = keys - (np.arange(len(keys)) - np.repeat(starts[:-1], counts))
    free = (items - counts[users])[:, None]
    ranks = (draws * free).astype(np.int64)
    skipped = np.searchsorted(free_below, users[:, None] * items + ranks, side="right") - starts[users][:, None]
    return np.where(free > 0, ranks + skipped, -1)


def known_rows(train: HistoryRows) -> HistoryRows:
    """The training rows of a log, and those that the earlier runs of its chain have learnt."""
    if "stage" not in train.histories.store.schema or SPLIT not in (metadata := train.store.metadata):
        return train
    return Split(**metadata[SPLIT]).rows(train, [EARLIER, TRAIN], are_targets=metadata["are_targets"])


def stages_of(histories: pa.RecordBatch) -> Lists:
    if "stage" in histories.column_names:
        return Lists.from_arrow(histories["stage"])
    lengths = lengths_of(histories["items"])
    return Lists(np.full(lengths.sum(), NEW, np.int8), lengths)


def _after_last(lists: Lists, mask: np.ndarray) -> np.ndarray:
    """For each row, the position after its last value for which `mask` is true, or 0."""
    after = np.zeros(len(lists), np.int64)
    np.maximum.at(after, lists.row_ids[mask], lists.positions[mask] + 1)
    return after


def _count_before(histories: pa.RecordBatch, time: float) -> np.ndarray:
    times = Lists.from_arrow(histories["times"])
    return times.filter(times.values < time).lengths
