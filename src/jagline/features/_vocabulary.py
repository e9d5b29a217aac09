"""Counting ids, giving them rows, and the file that keeps each one's text and count.

A vocabulary is its ids' keys in the order of their rows. Ids that are added go at the end, so no row ever moves.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jagline.features._spool import Spool
from jagline.formats._keys import KeyCounts, KeyIndex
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
FieldOf = Callable[[np.ndarray], np.ndarray]  # from what `add` was given as `fields` to int16 field numbers
FREE = _MISSING_KEY = 0  # in a vocabulary, the key of a row whose id was forgotten
_ROW_GROUP = 1 << 18


class IdCounter:
    """Counts ids in memory by their keys. Each one's text goes to disk when it is first met."""

    def __init__(self, spool: Spool) -> None:
        self._counts, self._spool = KeyCounts(), spool
        self._counts.add(np.array([_MISSING_KEY]))  # so that its position, 0, is its key

    def add(self, keys: np.ndarray, fields: int | np.ndarray, text: pa.Array) -> np.ndarray:
        """Returns each key's position in `keys()`, which is smaller than the key and quicker to look up."""
        known = len(self._counts)
        positions = self._counts.add(keys)
        if len(self._counts) > known:
            new = np.flatnonzero(positions >= known)
            # Positions are handed out in rising order, so a key's first use is where their maximum grows.
            first = new[np.diff(np.maximum.accumulate(positions[new]), prepend=-1) > 0]
            owners = np.broadcast_to(fields, len(keys))[first].astype(np.uint64)
            self._spool.record(pa.record_batch({"field": owners, "id": text.take(first).cast(pa.string())}))
        return positions

    def keys(self) -> np.ndarray:
        return self._counts.distinct()

    def vocabulary(self, min_count: int) -> np.ndarray:
        """In ascending order, so that it does not depend on the pieces in which the rows arrived."""
        keys = self._counts.frequent(min_count)[0]
        return keys[keys != _MISSING_KEY]

    def counts(self) -> np.ndarray:
        return self._counts.counts()

    def fields(self, field_of: FieldOf) -> np.ndarray:
        """Of each of `keys()`, with -1 for one that belongs to no field."""
        return np.concatenate([[-1], *(field_of(batch["field"].to_numpy()) for batch in self._spool.replay())])

    def write(self, path: Path, vocabulary: np.ndarray, field_of: FieldOf) -> None:
        """Write every id that was met, with the text of those in the vocabulary."""
        write_ids(path, self.batches(vocabulary, field_of, self.counts(), np.zeros(len(self._counts), bool)))

    def batches(
        self, vocabulary: np.ndarray, field_of: FieldOf, totals: np.ndarray, new: np.ndarray
    ) -> Iterator[pa.RecordBatch]:
        """The rows of the file of ids. `totals` and `new` have a value for each of `keys()`."""
        keys, counts, index, start = self.keys(), self.counts(), KeyIndex(vocabulary), 1
        for batch in self._spool.replay():
            own = slice(start, start + len(batch))
            places = index.find(keys[own])
            columns = {
                "key": keys[own],
                "field": field_of(batch["field"].to_numpy()),
                "id": pc.if_else(places >= 0, batch["id"], None),
                "place": pa.array(places, mask=places < 0),
                "count": totals[own],
                "recent": counts[own],
                "idle": np.zeros(len(batch), np.int32),
                "new": new[own],
            }
            yield pa.record_batch(columns, IDS_SCHEMA)
            start = own.stop


def is_forgotten(idle: np.ndarray, forget_after: int) -> np.ndarray:
    """The one rule for forgetting: true for ids that `forget_after` runs in a row have not seen. 0 means never."""
    return (idle >= forget_after) & (forget_after > 0)


def rows_for_new_ids(count: int, is_free: np.ndarray) -> np.ndarray:
    """The one rule for growing: new ids take the free rows, lowest first, and then further rows at the end."""
    return np.append(np.flatnonzero(is_free)[:count], len(is_free) + np.arange(count))[:count]


def write_ids(path: Path, *parts: Iterable[pa.RecordBatch]) -> None:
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
