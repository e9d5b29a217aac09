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
`_chain` has the columns that a continued run adds.
"""

from collections.abc import Callable, Iterable, Iterator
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
from jagline.interactions._lists import Lists, is_list, lengths_of, places_in, positions_in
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
        """The unit of the stored `times`. Unless a chain names it or they are counters, it is judged by their size."""
        if named := self.store.metadata.get("time_format"):
            return TimeFormat(**named)
        if (column := self.catalog.spellings.time) and not column.format.calendar:
            return column.format
        first = next(
            filter(len, (batch["times"].flatten() for batch in self.store.batches(["times"]))), pa.array([0.0])
        )
        return TimeFormat.of(ColumnSample.of(_as_chunk(first[:SAMPLE_ROWS]), "date"), named=True) or TimeFormat()

    def seconds(self, batch: pa.RecordBatch) -> np.ndarray:
        """A batch's `times` in seconds, or as they are if they are plain counters."""
        return in_seconds(batch["times"].flatten().to_numpy(), self.time_format)

    def find_users(self, keys: np.ndarray, spelt: pa.Array | None = None) -> np.ndarray:
        """The number of each user's history, or -1. An earlier release kept ids such as `7.00` as they were `spelt`."""
        places = places_in(self.users, keys)
        return places if spelt is None else np.where(places < 0, places_in(self.users, hash_text(spelt)), places)

    def items_of(self, numbers: np.ndarray, column: str = "items") -> Lists:
        """The items of these histories. Unlike `fetch`, this reads through Arrow, so serving needs no torch."""
        return Lists.from_arrow(self.take(numbers, [column])[column])

    def item_keys(self) -> Iterator[Lists]:
        """All histories, a few at a time, with their items' keys."""
        for batch in in_parts(self.store, ["items"]):
            yield Lists(self.catalog.keys[batch["items"].flatten().to_numpy()], lengths_of(batch["items"]))

    def take(self, numbers: np.ndarray, columns: list[str] | None = None) -> pa.RecordBatch:
        """These histories. The number -1 gives an empty one."""
        starts, batches = self._batches
        owners, parts = np.searchsorted(starts, numbers, "right") - 1, []
        for owner in np.unique(owners) if len(numbers) else [0]:
            batch = batches[owner].select(columns) if columns else batches[owner]
            if owner < 0:
                empty: dict[str, Any] = {name: [] if is_list(batch[name]) else 0 for name in batch.column_names}
                batch = pa.RecordBatch.from_pylist([empty], batch.schema)
            parts.append(batch.take(numbers[owners == owner] - (starts[owner] if owner >= 0 else -1)))
        return pa.concat_batches(parts).take(np.argsort(np.argsort(owners, kind="stable"))) if parts[1:] else parts[0]

    @cached_property
    def _batches(self) -> tuple[np.ndarray, list[pa.RecordBatch]]:
        batches = list(self.store.batches())
        return np.cumsum([0, *map(len, batches)]), batches

    @cached_property
    def users(self) -> np.ndarray:
        """The keys of the users of a log, in ascending order."""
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
            return HistoryRows(RowsInMemory(batches(), self.histories, **metadata), self.histories)
        store = derived(self.store, what, batches, metadata=metadata, beside=[HISTORIES])
        return HistoryRows(store, self.histories)

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([batch[name].to_numpy() for batch in self.store.batches([name])])

    @property
    def from_log(self) -> bool:
        """Whether the targets are in the histories, with no negatives yet."""
        return "group" not in self.store.schema


@dataclass(frozen=True)
class FitTransform:
    """Validation rows and training rows may refer to different histories, so each split has its own transform."""

    train: Callable[..., Any]
    valid: Callable[..., Any] | None

    def __call__(self, batch: dict[str, Any], ctx: "jl.Context") -> dict[str, Any]:
        return (self.train if ctx.training or self.valid is None else self.valid)(batch, ctx)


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


def target_times(store: jl.Store, rows: np.ndarray) -> np.ndarray:
    """When the targets of these rows of a log happened, in seconds. NaN if the log has no dates."""
    histories = HistoryRows.of(store).histories
    if "times" not in histories.store.schema or not histories.time_format.calendar:
        return np.full(len(rows), np.nan)
    batch = jl.take(store, rows, columns=["history", "position"])
    numbers, owners = np.unique(batch["history"].numpy(), return_inverse=True)
    times = fetch(histories.store, numbers, "times").at(owners, batch["position"].numpy())
    return in_seconds(times, histories.time_format)


def training_ends(rows: HistoryRows) -> np.ndarray:
    """For each history of a log, how many of its items lie up to its last target among `rows`, or 0 if it has none."""
    ends = np.zeros(len(rows.histories.store), np.int64)
    for batch in rows.store.batches():
        np.maximum.at(ends, batch["history"].to_numpy(), batch["position"].to_numpy().astype(np.int64) + 1)
    return ends


def rows_of_log(histories: jl.Store) -> Iterator[pa.RecordBatch]:
    """A row for each item of each history."""
    start = 0
    for batch in in_parts(histories, ["items"]):
        counts = lengths_of(batch["items"])
        numbers = np.repeat(np.arange(start, start + len(batch), dtype=np.int32), counts)
        yield pa.record_batch({"history": numbers, "position": positions_in(counts).astype(np.int32)})
        start += len(batch)


def moment_in(histories: Histories, flag: str, text: str | None, time_format: str | None) -> float | None:
    """The first stored time at or after `text`, the value of `flag`. A first run's log must have earlier times too."""
    if text is None:
        return None
    if "times" not in histories.store.schema:
        raise jl.JaglineError(f"{flag} needs a log with times; if it has such a column, pass --time-column")
    stored, column = histories.time_format, histories.catalog.spellings.time
    order = column.format.order if column else None
    moment = replace(stored, pattern=time_format or stored.pattern, order=order).moment(flag, text)
    first, last, cut = np.inf, -np.inf, np.inf
    for batch in histories.store.batches(["times"]):
        seconds, times = histories.seconds(batch), batch["times"].flatten().to_numpy()
        first, last = seconds[seconds > -np.inf].min(initial=first), seconds.max(initial=last)
        cut = times[seconds >= moment].min(initial=cut)
    if moment > last or (moment <= first and "stage" not in histories.store.schema):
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


def in_seconds(times: np.ndarray, format: TimeFormat) -> np.ndarray:
    """The reverse of `in_own_unit`. An event of a chain that has no time keeps its -inf."""
    seconds, is_known = times.copy(), np.isfinite(times)
    if is_known.any():
        seconds[is_known] = format.read(_as_chunk(pa.array(times[is_known])), "date")
    return seconds


def _as_chunk(times: pa.Array) -> Chunk:
    lines = np.arange(len(times))
    return Chunk(file="the store", format="arrow", columns={"date": times}, lines=lines, bad_rows=BadRows())
