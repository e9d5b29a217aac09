"""An external sort of events by user, so that a log need not fit in memory. A user's events keep their order."""

from collections.abc import Iterator
from typing import IO

import numpy as np

EVENT = np.dtype([("user", np.uint64), ("item", np.uint64), ("time", np.float64), ("wanted", bool)])
_BUCKET_BITS = 12


class EventsByUser:
    """Writes runs of events, each ordered by bucket, and reads a few buckets of all runs at a time.

    A user's bucket is the first bits of their key, which is a hash. So buckets are about equally full, and the order of
    the buckets is that of the keys.
    """

    def __init__(self, scratch: IO[bytes], run_events: int = 1 << 18) -> None:
        self._scratch, self._run_events = scratch, run_events
        self._pending: list[np.ndarray] = []
        self._bounds: list[np.ndarray] = []  # for each run, the event at which each bucket starts in the file
        self._written = 0

    def add(self, events: np.ndarray) -> None:
        self._pending.append(events)
        if sum(map(len, self._pending)) >= self._run_events:
            self._write_run()

    def groups(self) -> Iterator[np.ndarray]:
        """All events, in arrays that each hold every event of their users. Later arrays have larger keys."""
        self._write_run()
        totals = sum(bounds - bounds[0] for bounds in self._bounds)
        assert isinstance(totals, np.ndarray)
        start = 0
        while totals[start] < totals[-1]:
            stop = max(start + 1, int(np.searchsorted(totals, totals[start] + self._run_events, side="right")) - 1)
            if totals[stop] > totals[start]:
                yield np.frombuffer(b"".join(self._read(run[start], run[stop]) for run in self._bounds), EVENT)
            start = stop

    def _write_run(self) -> None:
        events = np.concatenate([np.empty(0, EVENT), *self._pending])
        buckets = (events["user"] >> np.uint64(64 - _BUCKET_BITS)).astype(np.uint16)
        self._scratch.write(events.take(np.argsort(buckets, kind="stable")).tobytes())
        sizes = np.bincount(buckets, minlength=1 << _BUCKET_BITS)
        self._bounds.append(self._written + np.concatenate([[0], np.cumsum(sizes)]))
        self._written += len(events)
        self._pending = []

    def _read(self, start: int, stop: int) -> bytes:
        self._scratch.seek(start * EVENT.itemsize)
        return self._scratch.read((stop - start) * EVENT.itemsize)
