"""A vocabulary on the next day: ids are added at free rows or at the end, and those long unseen are forgotten."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.features._vocabulary import FREE, IDS_SCHEMA, FieldOf, IdCounter, write_ids
from jagline.formats._keys import KeyIndex
from jagline.util._files import explaining_os_errors


class Growth:
    """From the earlier vocabulary, its file of ids if it has one, and the counts of this run.

    Attributes:
        vocabulary: The new one, in which a row that is free has the key `FREE`.
    """

    def __init__(
        self,
        earlier: np.ndarray,
        ids: Path | None,
        counter: IdCounter,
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
        free = np.flatnonzero(vocabulary == FREE)[: len(new)]
        vocabulary[free] = new[: len(free)]
        self.vocabulary, self.added, self._is_new = np.append(vocabulary, new[len(free) :]), len(new), is_new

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
        """Of ids that this run does not see either."""
        return (batch["idle"].to_numpy() + 1 >= self._forget_after) & (self._forget_after > 0)

    def _earlier_ids(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        if self._ids is not None:
            with explaining_os_errors(f"read {self._ids}"):
                yield from pq.ParquetFile(self._ids).iter_batches(columns=columns)
            return
        # Version 1 kept the keys alone. An id's text and field are learnt when it is next seen.
        size = len(self._earlier)
        known = {"key": self._earlier, "place": np.arange(size)} | dict.fromkeys(("count", "idle"), np.zeros(size, int))
        yield pa.record_batch({name: known.get(name, pa.nulls(size)) for name in IDS_SCHEMA.names}).cast(IDS_SCHEMA)
