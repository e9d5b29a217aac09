"""Dividing one log into training, validation and test rows: by time if it has times, and otherwise at random.

In ranking a group goes whole to one side: by its latest row's time, so that training sees no later row, or by its id.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np
import pyarrow as pa

from jagline.cluster._team import Team, with_state
from jagline.features._samples import RowSample
from jagline.features._timestamps import TimeColumn, shown_moment
from jagline.formats._keys import hash_integers
from jagline.util._errors import JaglineError
from jagline.util._messages import say

_SEED, _SAMPLE_SEED = 0x686F6C64, 0x73616D70
_MOST_HELD_OUT = 0.5  # of the rows, when many share the latest time
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_ROWS_COMPARED, _COLUMNS_COMPARED = 8192, 64
_LEAST_COPIED = 0.05  # the share of the rows that must have a copy, for it to matter


class CopiesFound(Exception):
    """The rows were drawn one by one, but many are copies. They must be drawn again, with `copies`."""


@dataclass(frozen=True, kw_only=True)
class Part:
    """One side of a division, as JSON values. With `share`, that much of the rows before `test_from` validate."""

    side: Literal["train", "valid", "test"]
    share: float | None = None
    valid_from: str | None = None
    test_from: str | None = None


class Picker:
    """Says of each row, in the order of reading, whether it is in a part. A row without a time counts as oldest.

    Args:
        times: Gives the `time` of all the rows, and with `whole_groups` their `group`. It is called only if needed.
        copies: Whether rows that are drawn at random go by their content, so that copies stay on one side. With None
            they go by their number, and `finish` raises `CopiesFound` if they should not have.
        team: Its workers have consecutive shares of the rows, and `times` gives this one's. Each calls `follow` first.
    """

    def __init__(
        self,
        part: Part,
        time: TimeColumn | None,
        times: Callable[[], Iterable[pa.RecordBatch]],
        *,
        copies: bool | None,
        whole_groups: bool = False,
        team: Team | None = None,
    ) -> None:
        self._team = team = team or Team()
        self._whole_groups, self._first_groups = whole_groups, list[int]()
        self._group_ends = _GroupEnds(times(), team) if whole_groups and time else None
        self._part, self._seen, self._copies = part, 0, copies
        self._contents: RowSample | None = None
        self._test_from, self._moved = np.inf, 0
        self.valid_from: float | None = None
        if time is None:
            if part.valid_from or part.test_from:
                raise JaglineError("--valid-from and --test-from need a column of times; name it with --time-column")
            return
        if part.test_from:
            self._test_from = time.format.moment("--test-from", part.test_from)
        if part.valid_from:
            self.valid_from = time.format.moment("--valid-from", part.valid_from)
            if self.valid_from >= self._test_from:
                raise JaglineError(f"--valid-from {part.valid_from} must be before --test-from {part.test_from}")
        elif part.share and part.side != "test":
            if self._group_ends:  # which has all the workers' rows
                self.valid_from = _start_of_latest(self._group_ends.of_all_rows, part.share, self._test_from, Team())
            else:
                own = lambda: (rows["time"].to_numpy() for rows in times())  # noqa: E731
                self.valid_from = _start_of_latest(own, part.share, self._test_from, team)

    def follow(self, batches: Iterable[pa.RecordBatch]) -> None:
        """Go on from the earlier workers' rows. `batches` are all of this worker's."""
        count = 0
        for rows in batches:
            count += len(rows)
            if self._whole_groups:
                self._note_first(rows["group"].to_numpy())
        self._seen = self._team.before(count)
        self._first_groups = list(dict.fromkeys(chain(*self._team.gathered(self._first_groups))))[:2]

    def pick(self, rows: pa.RecordBatch, inputs: Sequence[pa.Array]) -> np.ndarray:
        """A mask over the next rows, of which a model sees the columns `inputs`."""
        return self.sides(rows, inputs)[self.side]

    @property
    def side(self) -> str:
        return self._part.side

    def sides(self, rows: pa.RecordBatch, inputs: Sequence[pa.Array]) -> dict[str, np.ndarray]:
        """As `pick`, with a mask for each side."""
        times = rows["time"].to_numpy() if "time" in rows.schema.names else np.zeros(len(rows))
        if self._group_ends is not None:
            own, times = times, np.fmax(times, self._group_ends.of(rows["group"].to_numpy()))
            start = (self.valid_from or 0) if self._part.valid_from else self._test_from
            self._moved += int(((times >= start) & ~(own >= start)).sum())
        test = times >= self._test_from
        if self.valid_from is not None:
            valid = times >= self.valid_from
        elif self._part.share:
            valid = self._draws(rows, inputs) < np.uint64(int(self._part.share * 2**64))
        else:
            valid = np.zeros(len(rows), bool)
        return {"train": ~valid & ~test, "valid": valid & ~test, "test": test}

    @property
    def found_copies(self) -> bool:
        return self._contents is not None and _are_copied(self._contents)

    def finish(self, rows: int, kept: int) -> None:
        """Call after the last row, with the numbers of this worker's usable rows and of those that were picked."""
        part, team = self._part, self._team
        rows, kept, self._moved = np.sum(team.gathered([rows, kept, self._moved]), axis=0).tolist()
        for state in filter(None, team.collected(vars(self._contents) if self._contents else None)[1:]):
            other = with_state(RowSample(0, 0), state)
            if self._contents is None:
                self._contents = other
            else:
                self._contents.merge(other)
        if team.broadcast(not team.rank and self.found_copies):
            raise CopiesFound
        if self._moved and part.side == "train":
            first = part.valid_from or part.test_from
            moved = f"{self._moved:,} rows from before {first} are in groups that go on later"
            if self._moved > kept:
                raise JaglineError(
                    f"{moved}, and ranking holds a group out whole, which leaves only {kept:,} rows to train on. Give "
                    "--group a column of shorter groups, such as sessions, or give --valid and --test their own files"
                )
            say(f"{moved}, and are held out with them")
        if kept:
            return
        if part.side == "test":
            raise JaglineError(
                f"no row is as late as --test-from, {shown_moment(self._test_from)}; give an earlier time"
            )
        if part.side == "valid" and part.valid_from:
            start, end = shown_moment(self.valid_from or 0), ", and before --test-from" if part.test_from else ""
            raise JaglineError(f"no row is as late as --valid-from, {start}{end}; give an earlier time")
        if part.side == "train" and (first := part.valid_from or part.test_from):
            raise JaglineError(f"no row is before {first}, so there is nothing to train on; give a later time")
        if self._whole_groups:
            raise JaglineError(
                "ranking holds out whole groups, and the rows have only one; check --group, or pass --valid"
            )
        raise JaglineError(f"{rows} rows are too few to hold some out for validation; give more, or pass --valid")

    def _draws(self, rows: pa.RecordBatch, inputs: Sequence[pa.Array]) -> np.ndarray:
        """A random uint64 for each row."""
        if self._whole_groups:
            return self._draws_of_groups(rows["group"].to_numpy())
        self._seen += len(rows)
        by_number = hash_integers(np.arange(self._seen - len(rows), self._seen), _SEED)
        if self._copies is False or "label" not in rows.schema.names:
            return by_number
        content = content_of(inputs)
        if self._copies:
            return hash_integers(content, _SEED)
        compared = list(map(_as_words, [rows["label"], *inputs[:_COLUMNS_COMPARED]]))
        self._contents = self._contents or RowSample(len(compared), _ROWS_COMPARED, np.uint64)
        wanted = self._contents.wanted(keys := hash_integers(content, _SAMPLE_SEED))
        self._contents.add(np.stack([column[wanted] for column in compared], axis=1), keys[wanted])
        return by_number

    def _draws_of_groups(self, groups: np.ndarray) -> np.ndarray:
        """The first group trains and the second validates, so that few groups leave neither side empty."""
        draws = hash_integers(groups, _SEED)
        for group, draw in zip(self._note_first(groups), (2**64 - 1, 0), strict=False):
            draws[groups == group] = draw
        return draws

    def _note_first(self, groups: np.ndarray) -> list[int]:
        first = self._first_groups
        while len(first) < 2 and len(others := groups[~np.isin(groups, first)]):
            first.append(int(others[0]))
        return first


class _GroupEnds:
    """The time of each group's latest row."""

    def __init__(self, batches: Iterable[pa.RecordBatch], team: Team) -> None:
        parts = [(np.zeros(1, np.int64), np.full(1, np.nan), np.zeros(1, np.int64))]  # so that a search finds something
        parts += [
            _by_group(rows["group"].to_numpy(), rows["time"].to_numpy(), np.ones(len(rows), int))
            for rows in batches
            if len(rows)
        ]
        if team.size > 1:
            parts = team.gathered(_by_group(*map(np.concatenate, zip(*parts, strict=True))))
        self._groups, self._ends, self._sizes = _by_group(*map(np.concatenate, zip(*parts, strict=True)))

    def of(self, groups: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self._groups, groups).clip(max=len(self._groups) - 1)
        return np.where(self._groups[places] == groups, self._ends[places], np.nan)

    def of_all_rows(self) -> Iterable[np.ndarray]:
        some = 1 << 14
        return (
            self._ends[at : at + some].repeat(self._sizes[at : at + some]) for at in range(0, len(self._ends), some)
        )


def _by_group(groups: np.ndarray, times: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    order = np.argsort(groups)
    distinct, starts = np.unique(groups[order], return_index=True)
    return distinct, np.fmax.reduceat(times[order], starts), np.add.reduceat(sizes[order], starts)


def sample_keys(start: int, count: int) -> np.ndarray:
    """The keys by which a `RowSample` draws from `count` rows, the first of which has the number `start`."""
    return hash_integers(np.arange(start, start + count), _SAMPLE_SEED)


def content_of(columns: Sequence[pa.Array]) -> np.ndarray:
    """A uint64 for each row, which is equal for equal rows."""
    content = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        content *= _SPREAD
        content += _as_words(column)
    return content


def _as_words(column: pa.Array) -> np.ndarray:
    """A uint64 for each cell of numbers, or of lists of them, that is equal for equal cells."""
    if not pa.types.is_nested(column.type):
        values = column.to_numpy()
        return values.view(f"u{values.itemsize}").astype(np.uint64, copy=False)
    lengths = column.value_lengths().to_numpy()
    ends = np.cumsum(lengths)
    places = (np.arange(lengths.sum()) - np.repeat(ends - lengths, lengths)).astype(np.uint64)
    sums = np.cumsum(np.append(np.uint64(0), hash_integers(_as_words(column.flatten()), places)))
    return sums[ends] - sums[ends - lengths]


def _are_copied(sample: RowSample) -> bool:
    """Whether many rows are copies of others, and not just alike because their columns have few values.

    Copies are rows with equal inputs that are far more than independent columns would give, and whose labels agree far
    more often than chance would have it.
    """
    labels, *columns = sample.values()
    _, first, group, sizes = np.unique(sample.keys(), return_index=True, return_inverse=True, return_counts=True)
    expected = np.full(len(first), len(labels) / sample.share)
    for column in columns if (sizes > 1).any() else ():
        _, value, counts = np.unique(column, return_inverse=True, return_counts=True)
        expected *= counts[value[first]] / len(labels)
    repeated = (sizes > 1) & (expected < sizes / 2)
    if not sizes[repeated].sum() > _LEAST_COPIED * len(labels):
        return False
    disagreeing = (np.bincount(group, labels != labels[first][group]) > 0)[repeated].sum()
    label_shares = np.sort(np.unique(labels, return_counts=True)[1])[-10:] / len(labels)
    by_chance = (1 - (label_shares ** sizes[repeated, None]).sum(1)).sum()
    return bool(by_chance >= 4 and disagreeing < by_chance / 4)


def _start_of_latest(times: Callable[[], Iterable[np.ndarray]], share: float, end: float, team: Team) -> float | None:
    """The time from which on about `share` of the rows before `end` lie. None if too many share one time for that."""
    sample, seen = RowSample.within_budget(1, 1), 0
    if team.size > 1:
        seen = team.before(sum(int(np.count_nonzero(~(some >= end))) for some in times()))
    for some in times():
        early = np.nan_to_num(some[~(some >= end)], nan=-np.inf, neginf=-np.inf)
        sample.add(early, sample_keys(seen, len(early)))
        seen += len(early)
    distinct, counts = np.unique(team.merged(sample).values()[0], return_counts=True)
    later = np.cumsum(counts[::-1])[::-1] / max(1, counts.sum())  # the share of the rows from each time on
    usable = np.flatnonzero((later <= _MOST_HELD_OUT) & (later >= share / 5))
    return float(distinct[usable[np.abs(later[usable] - share).argmin()]]) if len(usable) else None
