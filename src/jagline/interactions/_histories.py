"""Histories, each stored once, and the rows that refer to their prefixes.

A store of rows has the columns `history` (a row of the histories) and `position` (the length of the
prefix). Labelled rows also have `item`, `label` and `group`; otherwise the target is the item at that position.
Rows that ask for the best items have `exclude`: the keys of the items that must not be among them.

    rows/                  rows/histories/                  rows/histories/items/
    history, position      items, and for a log also        id, categories
                           user (a hash), passed and
                           perhaps times

`passed` has the items that the user met and did not take: those with the label 0, or below `--min-rating`. They are in
no history, and are never drawn as that user's negatives. `times` are in the log's own unit, or in seconds for dates.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.features._samples import SAMPLE_ROWS, ColumnSample
from jagline.features._timestamps import DAY, SERIAL_OF_1970, TimeFormat, shown_moment
from jagline.formats import BadRows
from jagline.formats._chunk import Chunk
from jagline.formats._keys import hash_text
from jagline.interactions._catalog import Catalog, open_store
from jagline.interactions._lists import Lists, lengths_of, positions_in
from jagline.loading._derived import derived
from jagline.loading._memory_store import MemoryStore

HISTORIES, ITEMS = "histories", "items"


class Histories:
    """A store of histories, and the catalog that their items' numbers refer to."""

    def __init__(self, store: jl.Store | MemoryStore, catalog: Catalog) -> None:
        self.store: Any = store
        self.catalog = catalog

    @classmethod
    def open(cls, path: Path) -> "Histories":
        return cls(open_store(path), Catalog.open(path / ITEMS))

    @property
    def fingerprint(self) -> str:
        return f"{self.store.fingerprint}-{self.catalog.store.fingerprint}"

    @cached_property
    def time_format(self) -> TimeFormat:
        """The unit of the stored `times`, judged by their size, since the stores of earlier releases do not name it."""
        first = next(
            (times for batch in self.store.batches(["times"]) if len(times := batch["times"].flatten())),
            pa.array([0.0]),
        )
        return TimeFormat.of(ColumnSample.of(_as_chunk(first[:SAMPLE_ROWS]), "date"), named=True) or TimeFormat()

    def seconds(self, batch: pa.RecordBatch) -> np.ndarray:
        """A batch's `times` in seconds, or as they are if they are plain counters."""
        return self.time_format.read(_as_chunk(batch["times"].flatten()), "date")

    def find_users(self, keys: np.ndarray, spelt: pa.Array | None = None) -> np.ndarray:
        """The number of each user's history, or -1. An earlier release kept ids such as `7.00` as they were `spelt`."""
        places = np.minimum(np.searchsorted(self._users, keys), len(self._users) - 1)
        return np.where(self._users[places] == keys, places, -1 if spelt is None else self.find_users(hash_text(spelt)))

    def items_of(self, numbers: np.ndarray, column: str = "items") -> Lists:
        """The items of these histories. Unlike `fetch`, this reads through Arrow, so serving needs no torch."""
        starts, batches = self._batches
        chunks = [batch[column] for batch in batches]
        owners = np.searchsorted(starts, numbers, "right") - 1
        parts = [chunks[chunk].take(numbers[owners == chunk] - starts[chunk]) for chunk in np.unique(owners)]
        by_chunk = Lists.from_arrow(pa.concat_arrays(parts or [chunks[0][:0]]))
        return by_chunk.take(np.argsort(np.argsort(owners, kind="stable")))

    @cached_property
    def _batches(self) -> tuple[np.ndarray, list[pa.RecordBatch]]:
        batches = list(self.store.batches([name for name in ("items", "passed") if name in self.store.schema]))
        return np.cumsum([0, *map(len, batches)]), batches

    @cached_property
    def _users(self) -> np.ndarray:
        return np.concatenate([batch["user"].to_numpy() for batch in self.store.batches(["user"])])


class RowsInMemory(MemoryStore):
    """Rows in memory with their histories, which a store on disk would have in a folder."""

    def __init__(self, rows: pa.Table | Iterable[pa.RecordBatch], histories: Histories, **metadata: Any) -> None:
        super().__init__(rows)
        self.histories, self.metadata = histories, metadata


@dataclass(frozen=True)
class HistoryRows:
    """A store of rows, with the histories that they refer to."""

    store: Any
    histories: Histories

    @classmethod
    def of(cls, store: jl.Store | MemoryStore) -> "HistoryRows":
        if isinstance(store, RowsInMemory):
            return cls(store, store.histories)
        assert isinstance(store, jl.Store)
        return cls(open_store(store.path), Histories.open(store.path / HISTORIES))

    def derived(self, what: str, batches: Callable[[], Iterable[pa.RecordBatch]], **metadata: Any) -> "HistoryRows":
        """Cache other rows over the same histories. `what` and `metadata` are their key in the cache."""
        if isinstance(self.store, RowsInMemory):
            return HistoryRows(RowsInMemory(batches(), self.histories), self.histories)
        store = derived(self.store, what, batches, metadata={"held": 0} | metadata, beside=[HISTORIES])
        return HistoryRows(store, self.histories)

    def without_last(self, held: int) -> "HistoryRows":
        """A log's rows for training, which leave each user's last `held` items for validation and testing."""
        return self.derived("the training rows", lambda: rows_of_log(self.histories.store, held), held=held)

    @property
    def from_log(self) -> bool:
        """Whether the targets are in the histories, with no negatives yet."""
        return "group" not in self.store.schema

    @property
    def held(self) -> int:
        """How many of each user's last items these rows leave for validation and testing."""
        return self.store.metadata.get("held", 0)


@dataclass(frozen=True)
class FitTransform:
    """Validation rows and training rows may refer to different histories, so each split has its own transform."""

    train: Callable[..., Any]
    valid: Callable[..., Any] | None

    def __call__(self, batch: dict[str, Any], ctx: "jl.Context") -> dict[str, Any]:
        return (self.train if ctx.training or self.valid is None else self.valid)(batch, ctx)


def excluded(batch: Mapping[str, Any], candidates: Catalog) -> Lists:
    """For each row of a batch, the numbers of the `candidates` that must not be recommended."""
    if (keys := batch.get("exclude")) is None:
        return Lists(np.empty(0, np.int64), np.zeros(len(batch["position"]), np.int64))
    keys = keys if isinstance(keys, Lists) else Lists.from_ragged(keys)
    numbers = candidates.find(keys.values).astype(np.int64)
    return Lists(numbers, keys.lengths).filter(numbers >= 0)


def known_rows(train: HistoryRows) -> HistoryRows:
    """The training rows of a log, and those that the earlier runs of its chain have learnt."""
    return train


def in_parts(store: jl.Store, columns: list[str] | None = None, rows: int = 4096) -> Iterator[pa.RecordBatch]:
    """Read a store in small batches, which bounds the memory of work that expands each history."""
    for batch in store.batches(columns):
        yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def fetch(store: jl.Store, numbers: np.ndarray, column: str) -> Lists:
    """Gather the rows with these `numbers` from a column of lists."""
    return Lists.from_ragged(jl.take(store, numbers, columns=[column])[column])


def prefixes(store: jl.Store, numbers: np.ndarray, lengths: np.ndarray | None = None) -> Lists:
    """These histories, whole or cut to their first `lengths` items."""
    distinct, places = np.unique(numbers, return_inverse=True)
    return fetch(store, distinct, "items").take(places, None if lengths is None else lengths.astype(np.int64))


def training_lengths(lengths: np.ndarray, held: int) -> np.ndarray:
    """How many of each history's items train, when its last `held` are held out. The first item always trains."""
    return np.maximum(lengths - held, np.minimum(lengths, 1))


def training_ends(rows: HistoryRows) -> np.ndarray:
    """For each history of a log, how many of its items lie up to its last target among `rows`, or 0 if it has none."""
    ends = np.zeros(len(rows.histories.store), np.int64)
    for batch in rows.store.batches():
        np.maximum.at(ends, batch["history"].to_numpy(), batch["position"].to_numpy().astype(np.int64) + 1)
    return ends


def rows_of_log(histories: jl.Store, held: int) -> Iterator[pa.RecordBatch]:
    """A row for each item of each history, except for its last `held` items."""
    start = 0
    for batch in in_parts(histories, ["items"]):
        counts = training_lengths(lengths_of(batch["items"]), held)
        numbers = np.repeat(np.arange(start, start + len(batch), dtype=np.int32), counts)
        yield pa.record_batch({"history": numbers, "position": positions_in(counts).astype(np.int32)})
        start += len(batch)


def moment_in(histories: Histories, flag: str, text: str | None, time_format: str | None) -> float | None:
    """The first stored time at or after `text`, the value of `flag`. The log must have earlier times too."""
    if text is None:
        return None
    if "times" not in histories.store.schema:
        raise jl.JaglineError(f"{flag} needs a log with times; if it has such a column, pass --time-column")
    stored, column = histories.time_format, histories.catalog.spellings.time
    moment = replace(
        stored, pattern=time_format or stored.pattern, order=column.format.order if column else None
    ).moment(flag, text)
    first, last, cut = np.inf, -np.inf, np.inf
    for batch in histories.store.batches(["times"]):
        seconds, times = histories.seconds(batch), batch["times"].flatten().to_numpy()
        first, last = seconds.min(initial=first), seconds.max(initial=last)
        cut = times[seconds >= moment].min(initial=cut)
    if not first < moment <= last:
        raise jl.JaglineError(
            f"{flag} {text} is the time {shown_moment(moment)}, and the log's are from {shown_moment(first)} to "
            f"{shown_moment(last)}; give a time between those"
        )
    return float(cut)


def in_own_unit(seconds: np.ndarray, format: TimeFormat) -> np.ndarray:
    """Times as the numbers that the log had, such as milliseconds or 20240520, which is how a store keeps them."""
    if format.pattern:
        return pc.strftime(pa.array(seconds.astype("datetime64[s]")), format.pattern).cast(pa.float64()).to_numpy()
    if format.serial:
        return seconds / DAY + SERIAL_OF_1970
    return np.round(seconds * 1e6) / (1e6 / format.unit) if format.unit and format.unit > 1 else seconds


def count_before(histories: pa.RecordBatch, time: float) -> np.ndarray:
    """How many of each history's items are earlier than `time`."""
    times = Lists.from_arrow(histories["times"])
    return times.filter(times.values < time).lengths


def _as_chunk(times: pa.Array) -> Chunk:
    return Chunk(
        file="the store", format="arrow", columns={"date": times}, lines=np.arange(len(times)), bad_rows=BadRows()
    )
