"""Each worker's status in shared memory: requests to stop, and the watchdog that finds a frozen worker."""

import enum
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from jagline.util._errors import WorkerError

_PID, _STEP, _ACTIVITY, _TICKS, _HEARTBEATS, _STOP = range(6)
STATUS_BYTES = 64

# Ctrl-C and a closed terminal, and the signals that schedulers send before they end a job.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# More values of `Status.stop_signal`, which no signal has.
TIME_IS_UP = 0x100
FAILED = 0x101  # the data or a callback has raised an error, which is raised again once the job is saved
MAY_EXIT = -1  # from the supervisor, once it has every worker's result or the first failure
REQUEUE_STATUS = os.EX_TEMPFAIL


class Activity(enum.IntEnum):
    NO_TIMEOUT = 0  # starting, saving, or in a user's metric or callback: any length of time is fine
    WORKING = 1
    WAITING = 2  # for the other workers


def _field(index: int) -> Any:
    return property(lambda self: self._fields[index], lambda self, value: self._fields.__setitem__(index, value))


class Status:
    """One worker's state. `ticks` counts its progress, and `heartbeats` shows that its process still runs."""

    pid = _field(_PID)
    step = _field(_STEP)
    activity = _field(_ACTIVITY)
    ticks = _field(_TICKS)
    heartbeats = _field(_HEARTBEATS)
    stop_signal = _field(_STOP)

    def __init__(self, shared_memory: Any = None, rank: int = 0) -> None:
        memory = memoryview(bytearray(STATUS_BYTES) if shared_memory is None else shared_memory)
        self._fields = memory[rank * STATUS_BYTES : (rank + 1) * STATUS_BYTES].cast("q")

    def tick(self, activity: Activity = Activity.WORKING) -> None:
        self._fields[_TICKS] += 1
        self._fields[_ACTIVITY] = activity

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        before = self.activity
        self.tick(activity)
        yield  # after an exception the activity stays, to show where it was raised
        self.tick(before)


@contextmanager
def deferring_stop_signals(status: Status, deadline: float | None = None) -> Iterator[None]:
    """Note stop signals in `status` instead of acting on them, and so too a deadline in `time.time()`.

    A second Ctrl-C acts at once. Other signals are often sent twice, by a scheduler and by a launcher under it.
    """
    seen: set[int] = set()

    def note(number: int, frame: Any = None) -> None:
        if number == signal.SIGINT and number in seen:
            raise KeyboardInterrupt
        seen.add(number)
        status.stop_signal = status.stop_signal or number

    with ExitStack() as restore:
        if deadline is not None:
            timer = threading.Timer(min(deadline - time.time(), threading.TIMEOUT_MAX), note, [TIME_IS_UP])
            timer.daemon = True
            timer.start()
            restore.callback(timer.cancel)
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            handler = signal.getsignal(number)
            # SIGHUP and SIGUSR1/2 are left alone if the program handles or ignores them, as it does under nohup.
            if handler == signal.SIG_DFL or (handler is not None and number in (signal.SIGINT, signal.SIGTERM)):
                restore.callback(signal.signal, number, signal.signal(number, note))
        yield


def stop_exception(number: int) -> BaseException:
    if number == signal.SIGINT:
        return KeyboardInterrupt()
    return SystemExit(REQUEUE_STATUS if number == TIME_IS_UP else 128 + number)


# --- Telling a frozen worker from a slow job.

_START_SECONDS = 120.0  # importing torch and loading the job can hold the interpreter, and so the heartbeat, for long


class Watchdog:
    """Raises for a frozen worker: one that works without progress, or whose process stalls, for `timeout` seconds."""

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
            step = status.step or self._statuses[0].step  # a server counts no steps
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
