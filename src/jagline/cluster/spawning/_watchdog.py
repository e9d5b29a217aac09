"""Telling a frozen worker from a slow job."""

import time
from collections.abc import Sequence

from jagline.cluster._status import Activity, Status
from jagline.util._errors import WorkerError

_START_SECONDS = 120.0  # importing torch and loading the job can hold the interpreter, and so the heartbeat, for long


class Watchdog:
    """A worker is frozen if it works without progress, or its process does not run, for `timeout` seconds."""

    def __init__(self, statuses: Sequence[Status], names: Sequence[str], timeout: float) -> None:
        self._statuses, self._names = statuses, names
        self._timeout = timeout
        self._checked = time.monotonic()
        self._clock = 0.0
        self._changes: dict[tuple[str, int], tuple[int, float]] = {}

    def check(self) -> None:
        now = time.monotonic()
        self._clock += min(now - self._checked, 1.0)  # time in which this process was suspended does not count
        self._checked = now
        idle = [self._unchanged_for("ticks", rank) for rank in range(len(self._statuses))]
        for rank, status in enumerate(self._statuses):
            step = status.step or self._statuses[0].step  # a server counts none
            limit = self._timeout if step or status.activity != Activity.NO_TIMEOUT else self._start_limit
            stopped = min(self._unchanged_for("heartbeats", rank), idle[rank]) > limit
            if stopped or (status.activity == Activity.WORKING and idle[rank] > limit):
                raise self._frozen(f"{self._names[rank]} is frozen at step {step}: it")
        if min(idle) > self._timeout + 1 and all(status.activity == Activity.WAITING for status in self._statuses):
            raise self._frozen(f"the workers wait for one another at step {self._statuses[0].step}: the job")

    @property
    def _start_limit(self) -> float:
        return max(self._timeout, _START_SECONDS)

    def _unchanged_for(self, field: str, rank: int) -> float:
        value = getattr(self._statuses[rank], field)
        if self._changes.get((field, rank), (None,))[0] != value:
            self._changes[field, rank] = value, self._clock
        return self._clock - self._changes[field, rank][1]

    def _frozen(self, who: str) -> WorkerError:
        return WorkerError(
            f"{who} made no progress for {self._timeout:g} s. If one slice can take that long, raise the timeout"
        )
