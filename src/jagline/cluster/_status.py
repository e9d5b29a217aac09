"""What each worker is doing, in memory that the supervisor shares, and requests to stop."""

import enum
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_PID, _STEP, _ACTIVITY, _TICKS, _HEARTBEATS, _STOP = range(6)
STATUS_BYTES = 64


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
def deferring_stop_signals(status: Status) -> Iterator[None]:
    """Note Ctrl-C and SIGTERM in `status` instead of acting on them. A second one acts at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(number: int, frame: Any) -> None:
        if status.stop_signal:
            raise stop_exception(number)
        status.stop_signal = number

    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) is not None]
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def stop_exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
