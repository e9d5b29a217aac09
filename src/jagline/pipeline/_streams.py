"""Scoring part by part: each worker reads its own parts once, and worker 0 gets what they give in input order.

The parts, and so the model's batches, depend on the input alone. No result depends on the number of workers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.cluster._team import Team
from jagline.features._vocabulary import Spool
from jagline.formats._pieces import divided, share_of
from jagline.formats._raw_input import Source
from jagline.loading._prefetch import prefetched
from jagline.store._columns import to_arrow
from jagline.store._store import Store
from jagline.util._errors import JaglineError

_GROUP_BYTES = 1 << 20
_BATCHES_IN_A_PART, _MOST_STORED_PARTS = 64, 1024


class Parts:
    """Encoded rows in `count` parts, of which this worker of the `team` reads its `own`.

    Attributes:
        serve: For split tables: answers the others' lookups until all workers have done their parts.
    """

    team: Team
    count: int
    own: Sequence[int]
    serve: Callable[[], None] = staticmethod(lambda: None)

    def read(self, number: int) -> Iterator[pa.RecordBatch]:
        raise NotImplementedError

    def finish(self) -> None:
        """All workers call this when they have read their parts."""

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around the work on this worker's parts. All workers leave together, or raise the earliest part's error."""
        with self.team.agreeing():
            try:
                yield
            except JaglineError:
                self.serve()
                raise
            self.serve()
        self.finish()

    def in_order(self, own: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """For worker 0, all the workers' tables. The others get none, and keep theirs on disk until their turn."""
        if self.team.rank == 0:
            with self.working():
                yield from own
            for _ in range(sum(self.team.gathered(0))):
                yield from (pa.table(batch) for batch in self.team.collected(None) if batch is not None)
            return
        with Spool() as waiting:
            count = 0
            with self.working():
                for table in in_groups(own):
                    for batch in table.combine_chunks().to_batches():
                        waiting.record(batch)
                        count += 1
            batches = waiting.replay()
            for rank, size in enumerate(self.team.gathered(count)):
                for _ in range(size):
                    self.team.collected(next(batches) if rank == self.team.rank else None)


class RawRows(Parts):
    """Raw files, encoded as they are read. Once finished, it has the length and the `metadata` of a store of them."""

    def __init__(
        self, source: Source, encoder: Any, team: Team, reading: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        """`encoder` is a preprocessor's `_stream_encoder`, and `reading` says how to read text."""
        self._source, self._encoder, self._reading, self.team = source, encoder, reading, team
        with reading():
            self._parts = divided(source.paths, team.gathered, team.rank, team.size)
        self.count, self.own = len(self._parts), share_of(self._parts, team.rank, team.size)
        self.metadata: dict[str, Any] = {}
        self.when_finished: Callable[[Any], None] = lambda rows: None

    def __len__(self) -> int:
        return self.metadata["counts"]["rows"]

    def read(self, number: int) -> Iterator[pa.RecordBatch]:
        def batches() -> Iterator[pa.RecordBatch]:
            with self._reading():
                yield from self._encoder.batches(self._source._of(self._parts[number]))

        with closing(prefetched(batches(), 1)) as ahead:
            yield from ahead

    def finish(self) -> None:
        self.metadata, self._row_keys = self._encoder.finished(self._source, self.team)
        self._source.bad_rows.report()
        self.when_finished(self)


class StoredRows(Parts):
    """A store, cut between batches of `batch_size` rows."""

    def __init__(self, store: Store, batch_size: int, team: Team) -> None:
        self._store, self.team = store, team
        self._size = batch_size * max(_BATCHES_IN_A_PART, len(store) // (batch_size * _MOST_STORED_PARTS))
        self.count = -(-len(store) // self._size)
        self.own = np.array_split(range(self.count), team.size)[team.rank].tolist()

    def read(self, number: int) -> Iterator[pa.RecordBatch]:
        store, start, stop = self._store, number * self._size, (number + 1) * self._size
        firsts = store._mapped.chunk_starts
        for chunk in np.flatnonzero((firsts[:-1] < stop) & (firsts[1:] > start)).tolist():
            first, last = (int(each - firsts[chunk]) for each in np.clip([start, stop], *firsts[chunk : chunk + 2]))
            columns = store._read(store._manifest.columns, chunk, first, last)
            yield pa.record_batch({data.column.name: to_arrow(data) for data in columns})


def in_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows with small tables joined, since each becomes a message or a row group of a Parquet file."""
    group, size = [], 0
    for table in tables:
        group.append(table)
        if (size := size + table.nbytes) >= _GROUP_BYTES:
            yield pa.concat_tables(group)
            group, size = [], 0
    if group:
        yield pa.concat_tables(group)
