"""Counting ids, giving them rows, growing and forgetting, and the file that keeps each id's text and count.

A vocabulary is its ids' keys in the order of their rows. Ids that are added go at the end, so no row ever moves.
"""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jagline.cluster._team import Team
from jagline.formats._keys import KeyCounts, KeyIndex, require_few_keys
from jagline.remote._cache import cache_folder
from jagline.util._errors import JaglineError
from jagline.util._files import explaining_os_errors

IDS_SCHEMA = pa.schema(
    {
        "key": pa.uint64(),
        "field": pa.int16(),
        "id": pa.string(),  # null, like `place`, for an id that is still too rare for a row
        "place": pa.int32(),  # in the vocabulary
        "count": pa.int64(),  # over all the runs of a chain
        "recent": pa.int64(),  # in this run
        "idle": pa.int32(),  # runs since it was last seen
        "new": pa.bool_(),  # it got its row in this run
    }
)
FieldOf = Callable[[np.ndarray], np.ndarray]  # from what `add` was given as `owners` to int16 field numbers
FREE = _MISSING_KEY = 0  # in a vocabulary, the key of a row whose id was forgotten
IDS_MERGED_AT_ONCE = 1_000_000
_ROW_GROUP = 1 << 18


class Spool:
    """Arrow batches that wait between two passes, in a nameless file that goes however the process ends."""

    def __enter__(self) -> Self:
        with explaining_full_cache():
            cache_folder().mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=cache_folder())
        self._writer: Any = None
        self._is_open = True
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._file.close()

    def record(self, batch: pa.RecordBatch) -> None:
        with explaining_full_cache():
            self._writer = self._writer or pa.ipc.new_stream(self._file, batch.schema)
            self._writer.write_batch(batch)

    def replay(self) -> Iterator[pa.RecordBatch]:
        if self._writer is None:
            return
        with explaining_full_cache():
            if self._is_open:
                self._writer.close()
            self._is_open = False
            self._file.seek(0)
            yield from pa.ipc.open_stream(self._file)


@contextmanager
def explaining_full_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JaglineError(
            f"cannot keep parsed rows in {cache_folder()}: {error.strerror or error}; "
            "set JAGLINE_CACHE to a writable folder with more room"
        ) from error


class IdCounter:
    """Counts the ids of a segment of the rows by their keys, and keeps each one's text."""

    def __init__(self) -> None:
        self._counts, self._owners, self._texts = KeyCounts(), list[np.ndarray](), list[pa.Array]()
        self.text_bytes = 0
        self.add(np.array([_MISSING_KEY]), 0, pa.array([""]))  # reserves position 0 for the missing id

    def __len__(self) -> int:
        return len(self._counts)

    def add(self, keys: np.ndarray, owners: int | np.ndarray, text: pa.Array) -> np.ndarray:
        """Returns each key's position among the distinct ones, which is smaller than it and quicker to look up."""
        known = len(self._counts)
        positions = self._counts.add(keys)
        if len(self._counts) > known:
            new = np.flatnonzero(positions >= known)
            # Positions are handed out in rising order, so a key's first use is where their maximum grows.
            first = new[np.diff(np.maximum.accumulate(positions[new]), prepend=-1) > 0]
            self._owners.append(np.broadcast_to(owners, len(keys))[first].astype(np.uint64))
            self._texts.append(text.take(first).cast(pa.large_string()))
            self.text_bytes += self._texts[-1].nbytes
        return positions

    def in_order(self) -> pa.RecordBatch:
        """`key`, `owner`, `id` and `count` in the order of the keys, and `place`: where each position's row is."""
        keys = self._counts.distinct()
        order, places = np.argsort(keys), np.empty(len(keys), np.int32)
        places[order] = np.arange(len(keys), dtype=np.int32)
        ids = {"key": keys, "owner": np.concatenate(self._owners), "id": pa.concat_arrays(self._texts)}
        return (
            pa.record_batch(ids | {"count": self._counts.counts()}).take(order).append_column("place", pa.array(places))
        )


class IdTotals:
    """The counts of all the workers' segments, added up. Worker 0 has them on disk, in the order of their keys.

    Keys are hashes, so equal ranges of them hold about as many ids. They are added up a range at a time.

    Args:
        segments: This worker's `key`, `owner`, `id` and `count`, each in the order of the keys.
    """

    def __init__(self, spool: Spool, segments: Sequence[pa.RecordBatch], team: Team) -> None:
        self._spool, self._size = spool, 0
        ranges = sum(team.gathered(sum(map(len, segments)))) // IDS_MERGED_AT_ONCE + 1
        starts = np.array([max(_MISSING_KEY + 1, (number << 64) // ranges) for number in range(ranges)], np.uint64)
        cuts = [np.append(np.searchsorted(ids["key"].to_numpy(), starts), len(ids)) for ids in segments]
        for number in range(ranges):
            own = _added_up([ids[at[number] : at[number + 1]] for ids, at in zip(segments, cuts, strict=True)])
            for total in _added_up(list(chain(*team.collected(own)))):
                self._size += len(total)
                require_few_keys(self._size)
                for start in range(0, len(total), _ROW_GROUP):
                    spool.record(total.slice(start, _ROW_GROUP))

    def keys(self) -> np.ndarray:
        return self._column("key", np.uint64)

    def counts(self) -> np.ndarray:
        return self._column("count", np.int64)

    def fields(self, field_of: FieldOf) -> np.ndarray:
        """The field of each of `keys()`, with -1 for one that belongs to no field."""
        return field_of(self._column("owner", np.uint64))

    def vocabulary(self, min_count: int) -> np.ndarray:
        """In ascending order, so that it does not depend on the pieces in which the rows arrived."""
        kept = (ids["key"].to_numpy()[ids["count"].to_numpy() >= min_count] for ids in self._spool.replay())
        return np.concatenate([np.empty(0, np.uint64), *kept])

    def batches(
        self, vocabulary: np.ndarray, field_of: FieldOf, totals: np.ndarray | None = None, new: np.ndarray | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The rows of the file of ids. In a continued run, `totals` and `new` have a value for each of `keys()`."""
        index, start = KeyIndex(vocabulary), 0
        for ids in self._spool.replay():
            own, places = slice(start, start := start + len(ids)), index.find(ids["key"].to_numpy())
            columns = {
                "key": ids["key"],
                "field": field_of(ids["owner"].to_numpy()),
                "id": pc.if_else(places >= 0, ids["id"], None).cast(pa.string()),
                "place": pa.array(places, mask=places < 0),
                "count": ids["count"] if totals is None else totals[own],
                "recent": ids["count"],
                "idle": np.zeros(len(ids), np.int32),
                "new": np.zeros(len(ids), bool) if new is None else new[own],
            }
            yield pa.record_batch(columns, IDS_SCHEMA)

    def _column(self, name: str, kind: type) -> np.ndarray:
        return np.concatenate([np.empty(0, kind), *(ids[name].to_numpy() for ids in self._spool.replay())])


def _added_up(lists: Sequence[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Lists of ids as one list, or none if no id is counted. An id has the text and the owner of its first row."""
    if len(lists) > 1:
        ids = pa.concat_batches(lists)
        order = np.argsort(keys := ids["key"].to_numpy(), kind="stable")  # which merges the sorted runs
        starts = np.flatnonzero(np.diff(keys[order], prepend=np.uint64(_MISSING_KEY)))
        counts = np.add.reduceat(ids["count"].to_numpy()[order], starts)
        lists = [ids.drop_columns("count").take(order[starts]).append_column("count", pa.array(counts))]
    counted = (ids if (kept := ids["count"].to_numpy() > 0).all() else ids.filter(kept) for ids in lists)
    return list(filter(len, counted))


class Growth:
    """The next run's vocabulary, from the earlier one, its file of ids if it has one, and the counts of this run.

    Attributes:
        vocabulary: The new one, in which a row that is free has the key `FREE`.
    """

    def __init__(
        self,
        earlier: np.ndarray,
        ids: Path | None,
        counter: IdTotals,
        field_of: FieldOf,
        *,
        min_count: int,
        forget_after: int,
    ) -> None:
        self._earlier, self._ids, self._counter, self._field_of = earlier, ids, counter, field_of
        self._forget_after = forget_after
        keys, self._counts = counter.keys(), counter.counts()
        self._seen, vocabulary = KeyIndex(keys), earlier.copy()
        for batch in self._earlier_ids(["key", "place", "count", "idle"]):
            positions = self._seen.find(batch["key"].to_numpy())
            self._counts[positions[positions >= 0]] += batch["count"].to_numpy()[positions >= 0]
            vocabulary[batch["place"].filter((positions < 0) & self._is_stale(batch)).drop_null().to_numpy()] = FREE
        self.forgotten = int(np.count_nonzero(vocabulary != earlier))
        is_new = (self._counts >= min_count) & (KeyIndex(earlier).find(keys) < 0) & (counter.fields(field_of) >= 0)
        new = np.sort(keys[is_new])  # so that their rows do not depend on the order in which they came
        rows = rows_for_new_ids(len(new), vocabulary == FREE)
        self.vocabulary = np.pad(vocabulary, (0, int((rows >= len(vocabulary)).sum())))
        self.vocabulary[rows] = new
        self.added, self._is_new = len(new), is_new

    def write(self, path: Path) -> None:
        seen = self._counter.batches(self.vocabulary, self._field_of, self._counts, self._is_new)
        write_ids(path, seen, self._carried())

    def _carried(self) -> Iterator[pa.RecordBatch]:
        """The ids that this run did not see, and does not forget."""
        for batch in self._earlier_ids(IDS_SCHEMA.names):
            batch = batch.filter((self._seen.find(batch["key"].to_numpy()) < 0) & ~self._is_stale(batch))
            changed = {
                "idle": batch["idle"].to_numpy() + 1,
                "recent": np.zeros(len(batch), int),
                "new": [False] * len(batch),
            }
            yield pa.record_batch(dict(zip(batch.schema.names, batch.columns, strict=True)) | changed, IDS_SCHEMA)

    def _is_stale(self, batch: pa.RecordBatch) -> np.ndarray:
        """True for the ids that are forgotten unless this run sees them."""
        return is_forgotten(batch["idle"].to_numpy() + 1, self._forget_after)

    def _earlier_ids(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        if self._ids is not None:
            with explaining_os_errors(f"read {self._ids}"):
                yield from pq.ParquetFile(self._ids).iter_batches(columns=columns)
            return
        # Without that file there are keys alone. An id's text and field are learnt when it is next seen.
        size = len(self._earlier)
        known = {"key": self._earlier, "place": np.arange(size)} | dict.fromkeys(("count", "idle"), np.zeros(size, int))
        yield pa.record_batch({name: known.get(name, pa.nulls(size)) for name in IDS_SCHEMA.names}).cast(IDS_SCHEMA)


def is_forgotten(idle: np.ndarray, forget_after: int) -> np.ndarray:
    """The one rule for forgetting: true for ids that `forget_after` runs in a row have not seen. 0 means never."""
    return (idle >= forget_after) & (forget_after > 0)


def rows_for_new_ids(count: int, is_free: np.ndarray) -> np.ndarray:
    """The one rule for growing: new ids take the free rows, lowest first, and then further rows at the end."""
    return np.append(np.flatnonzero(is_free)[:count], len(is_free) + np.arange(count))[:count]


def write_ids(path: Path, *parts: Iterable[pa.RecordBatch], examples: Mapping[str, Any] | None = None) -> None:
    with (
        explaining_os_errors(f"write {path}"),
        pq.ParquetWriter(path, IDS_SCHEMA, compression="zstd", use_dictionary=False) as writer,
    ):
        waiting: list[pa.RecordBatch] = []
        for batch in chain(*parts):
            waiting.append(batch)
            if sum(map(len, waiting)) >= _ROW_GROUP:
                writer.write_table(pa.Table.from_batches(waiting))
                waiting = []
        writer.write_table(pa.Table.from_batches(waiting, IDS_SCHEMA))
        writer.add_key_value_metadata({"examples": json.dumps(examples or {})})


def read_examples(path: Path) -> dict[str, list[str]]:
    return json.loads((pq.read_metadata(path).metadata or {}).get(b"examples", "{}"))
