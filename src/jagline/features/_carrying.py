"""Rows that one run holds out for validation, and the next run of its chain learns.

They are kept as parsed rows, with their ids' text, since the vocabulary has not counted them yet.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.features._learnt import row_keys
from jagline.features._reader import RowReader
from jagline.formats._keys import KeyIndex
from jagline.util._files import explaining_os_errors, require_version

HELD_OUT_ROWS = "held-out.arrow"  # in a run, and in the store of its validation rows
CARRIED_ROWS = "carried.arrow"  # in a continued run: the earlier run's held-out rows, which a resume needs again
_VERSION = 1


def kept_in(path: Path, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Pass the batches on, and write them to a file if there are any."""
    with ExitStack() as stack:
        writer = None
        for batch in batches:
            with explaining_os_errors(f"write {path}"):
                if writer is None:
                    schema = batch.schema.with_metadata({"version": str(_VERSION)})
                    options = pa.ipc.IpcWriteOptions(compression="zstd")
                    writer = stack.enter_context(pa.ipc.new_stream(str(path), schema, options=options))
                writer.write_batch(batch)
            yield batch


def read_kept(path: Path | None) -> Iterator[pa.RecordBatch]:
    if path is not None and path.exists():
        with explaining_os_errors(f"read {path}"), pa.ipc.open_stream(str(path)) as batches:
            require_version(path, "held-out rows", int(batches.schema.metadata[b"version"]), _VERSION)
            yield from (batch.replace_schema_metadata() for batch in batches)


class Carrying:
    """Puts an earlier run's held-out rows after today's own.

    Rows with times are left out if today's files have them too, and wait for a later run if they come after all of
    today's: they may be validating it.

    Attributes:
        rows: How many were added.
        latest: The time of the latest of today's rows, or infinity if they have none.
    """

    def __init__(self, reader: RowReader, path: Path | None) -> None:
        self._reader, self._path = reader, path
        self.rows, self.latest = 0, np.inf

    @property
    def metadata(self) -> dict[str, Any]:
        """For the store of the rows."""
        return {"carried": self.rows, "latest": self.latest if self.latest < np.inf else None} if self._path else {}

    def after(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        is_timed = self._reader.schema.time is not None
        keys = [row_keys(self._reader, rows) for rows in read_kept(self._path)] if is_timed else []
        distinct = np.unique(np.concatenate(keys)) if keys else np.empty(0, np.uint64)
        index, is_given, latest = KeyIndex(distinct), np.zeros(len(distinct) + 1, bool), np.nan
        for rows in batches:
            if keys:
                is_given[index.find(row_keys(self._reader, rows))] = True  # -1 for other rows, hence the extra place
                latest = np.fmax.reduce(rows["time"].to_numpy(), initial=latest)
            yield rows
        self.latest = np.inf if np.isnan(latest) else float(latest)
        for number, rows in enumerate(read_kept(self._path)):
            if keys:
                rows = rows.filter(~is_given[index.find(keys[number])] & ~(rows["time"].to_numpy() > self.latest))
            self.rows += len(rows)
            if len(rows):
                yield rows


def still_held_out(
    reader: RowReader, own: Path | None, carried: Path | None, latest: float | None
) -> Iterator[pa.RecordBatch]:
    """A run's `own` held-out rows, and then those of the `carried` ones that came after the `latest` that it learnt."""
    keys = [np.empty(0, np.uint64)]
    for rows in read_kept(own):
        keys.append(row_keys(reader, rows))
        yield rows
    for rows in read_kept(carried) if latest is not None else ():
        waiting = (rows["time"].to_numpy() > latest) & ~np.isin(row_keys(reader, rows), np.concatenate(keys))
        if waiting.any():
            yield rows.filter(waiting)
