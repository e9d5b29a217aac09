"""Rows that one run holds out for validation, and the next run of its chain learns.

They are kept as parsed rows, with their ids' text, since the vocabulary has not counted them yet.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.cluster._team import Team
from jagline.features._learnt import KeySampler
from jagline.features._reader import RowReader
from jagline.features._splits import content_of
from jagline.formats._keys import KeyIndex
from jagline.util._files import explaining_os_errors, require_version

HELD_OUT_ROWS = "held-out.arrow"  # in a run, and in the stores of its training and validation rows
CARRIED_ROWS = "carried.arrow"  # in a continued run: the earlier run's held-out rows, which a resume needs again
_VERSION = 1


@contextmanager
def keeping(path: Path) -> Iterator[Callable[[pa.RecordBatch], None]]:
    """A function that writes batches to a file, which is made only if they have rows."""
    writer = None

    def keep(batch: pa.RecordBatch) -> None:
        nonlocal writer
        if not len(batch):
            return
        with explaining_os_errors(f"write {path}"):
            if writer is None:
                schema = batch.schema.with_metadata({"version": str(_VERSION)})
                options = pa.ipc.IpcWriteOptions(compression="zstd")
                writer = stack.enter_context(pa.ipc.new_stream(str(path), schema, options=options))
            writer.write_batch(batch)

    with ExitStack() as stack:
        yield keep


def kept_in(path: Path, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Pass the batches on, and write them to a file if there are any."""
    with keeping(path) as keep:
        for batch in filter(len, batches):
            keep(batch)
            yield batch


def read_kept(path: Path | None) -> Iterator[pa.RecordBatch]:
    if path is not None and path.exists():
        with explaining_os_errors(f"read {path}"), pa.ipc.open_stream(str(path)) as batches:
            require_version(path, "held-out rows", int(batches.schema.metadata[b"version"]), _VERSION)
            yield from (batch.replace_schema_metadata() for batch in batches)


class Carrying:
    """Puts an earlier run's held-out rows after today's own, except for those that today's files have too.

    If today's rows lie among the held-out ones in time, the held-out rows after them wait for a later run.

    Attributes:
        own, added: Samples of today's rows, and of those that were added.
        rows: How many were added.
    """

    def __init__(self, reader: RowReader, path: Path | None) -> None:
        self._reader, self._path = reader, path
        self.own, self.added, self.rows = KeySampler(reader), KeySampler(reader), 0
        self._waiting_after: float | None = None
        self._held, self._latest = KeySampler(reader), -np.inf
        self._keys = [_whole_row_keys(reader, self._held.add(rows)) for rows in read_kept(path)]
        distinct = np.unique(np.concatenate([np.empty(0, np.uint64), *self._keys]))
        self._index, self._is_given = KeyIndex(distinct), np.zeros(len(distinct) + 1, bool)

    @property
    def metadata(self) -> dict[str, Any]:
        """For the store of the rows."""
        return {"carried": self.rows, "waiting_after": self._waiting_after} if self._path else {}

    def watch(self, rows: pa.RecordBatch) -> None:
        """Is given today's rows."""
        self.own.add(rows)
        if self._keys:
            self._is_given[self._index.find(_whole_row_keys(self._reader, rows))] = True  # the last place is for -1
            self._latest = np.fmax.reduce(_times(rows), initial=self._latest)

    def rest(self, team: Team) -> Iterator[pa.RecordBatch]:
        """The rows to add, once each worker has watched its share of today's."""
        team.merged(self.own.sample)
        if not self._keys:
            return
        held, keys, index = self._held, self._keys, self._index
        given, latest = zip(*team.gathered((np.packbits(self._is_given), self._latest)), strict=True)
        is_given = np.unpackbits(np.bitwise_or.reduce(given), count=len(self._is_given)).view(bool)
        theirs, own = held.keys(), self.own.keys()
        # Rows that are equal by chance are not the same rows, unless their times are precise.
        is_given &= len(np.unique(theirs.times)) > max(1, len(theirs.times) / 2) or theirs.share_in(own) > 0
        if theirs.times.any() and own.times.any() and np.median(own.times) >= theirs.times.min():
            self._waiting_after = float(max(latest))
        for rows, own_keys in zip(read_kept(self._path), keys, strict=True):
            if len(rows := rows.filter(~is_given[index.find(own_keys)] & ~_is_after(rows, self._waiting_after))):
                self.rows += len(rows)
                if self._reader.schema.target.whole_groups:  # each day's queries may be numbered from 1
                    others = pa.array(~rows["group"].to_numpy())
                    rows = rows.set_column(rows.schema.get_field_index("group"), "group", others)
                yield self.added.add(rows)


def still_held_out(
    reader: RowReader, own: Path | None, carried: Path | None, waiting_after: float | None
) -> Iterator[pa.RecordBatch]:
    """A run's `own` held-out rows, and then those of the `carried` ones that `Carrying` left waiting."""
    keys = [np.empty(0, np.uint64)]
    for rows in read_kept(own):
        keys.append(_whole_row_keys(reader, rows))
        yield rows
    for rows in read_kept(carried):
        if len(rows := rows.filter(_is_after(rows, waiting_after))):
            yield rows.filter(~np.isin(_whole_row_keys(reader, rows), np.concatenate(keys)))


def _whole_row_keys(reader: RowReader, rows: pa.RecordBatch) -> np.ndarray:
    return content_of([*reader.inputs_of(rows), pa.array(_times(rows))])


def _times(rows: pa.RecordBatch) -> np.ndarray:
    return rows["time"].to_numpy() if "time" in rows.schema.names else np.zeros(len(rows))


def _is_after(rows: pa.RecordBatch, time: float | None) -> np.ndarray:
    return _times(rows) > (np.inf if time is None else time)
