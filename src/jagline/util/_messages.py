"""Progress and notices. They go to standard error, so that standard output holds results alone."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from jagline.util._errors import printable

_logs: list[TextIO] = []
_quiet = ContextVar("quiet", default=False)
_MOST_OF_A_TOPIC = 10


class Notice(NamedTuple):
    """A message to the user. One with a topic came from `say_once`."""

    message: str
    topic: str | None = None


_recordings: ContextVar[tuple[list[Notice], ...]] = ContextVar("recordings", default=())
_said_once: ContextVar[list[Notice] | None] = ContextVar("said_once", default=None)


def say(message: str) -> None:
    """Tell the user something, and keep it in the worker's log if one is open.

    What is said while `cached` builds an entry is said again whenever that entry is used.
    """
    for notices in _recordings.get():
        notices.append(Notice(message))
    say_progress(message)


def say_once(message: str, *, topic: str) -> None:
    """As `say`, for a notice about a file that a command may read several times. A topic gets ten notices at most."""
    notice = Notice(message, topic)
    for notices in _recordings.get():
        _add_if_new(notices, notice)
    said = [] if (earlier := _said_once.get()) is None else earlier
    if not _quiet.get() and (count := _add_if_new(said, notice)):
        say_progress(message if count < _MOST_OF_A_TOPIC else f"{message}\n(further such files are not listed)")


def _add_if_new(notices: list[Notice], notice: Notice) -> int:
    """Add the notice unless it is a repeat. Returns how many of its topic there now are, or 0 if it was not added."""
    count = sum(other.topic == notice.topic for other in notices)
    if notice in notices or count == _MOST_OF_A_TOPIC:
        return 0
    notices.append(notice)
    return count + 1


def say_again(notices: Iterable[Notice]) -> None:
    for message, topic in notices:
        if topic is None:
            say(message)
        else:
            say_once(message, topic=topic)


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give a context variable this value in the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def recording_notices() -> Iterator[list[Notice]]:
    """Collect what this thread says in the block, except progress, even if it is quiet."""
    notices: list[Notice] = []
    with setting(_recordings, (*_recordings.get(), notices)):
        yield notices


def one_command() -> AbstractContextManager[None]:
    """The span within which `say_once` does not repeat itself. An inner block is part of the outer one."""
    return setting(_said_once, [] if (said := _said_once.get()) is None else said)


def say_progress(message: str) -> None:
    """As `say`, for work under way, such as "packing train.csv". It is not repeated when the cache spares that work."""
    if _quiet.get():
        return
    message = printable(message)
    with suppress(OSError):  # a job whose terminal has gone must still save
        print(message, file=sys.stderr, flush=True)
    note(message)


def quietly() -> AbstractContextManager[None]:
    """Drop what this thread says in the block."""
    return setting(_quiet, True)


def note(message: str) -> None:
    """Write to the worker's log alone."""
    for log in _logs[-1:]:
        with suppress(OSError):  # a full disk is reported by the save that meets it
            log.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {printable(message)}\n")


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    path.parent.mkdir(exist_ok=True)
    _logs.append(path.open("a", encoding="utf-8", errors="backslashreplace", buffering=1))
    try:
        yield
    finally:
        with suppress(OSError):
            _logs.pop().close()


def shown_score(value: float) -> str:
    """With four decimals, unless that would hide a tiny score, such as an error in metres, or stretch a huge one."""
    return f"{value:.4f}" if not value or 1e-3 <= abs(value) < 1e4 else f"{value:.4g}"
