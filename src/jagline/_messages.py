"""Progress and notices. They go to standard error, so that standard output holds results alone."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import TextIO

from jagline._errors import printable

_logs: list[TextIO] = []
_quiet = ContextVar("quiet", default=False)


def say(message: str) -> None:
    """Tell the user something, and keep it in the worker's log if one is open."""
    if _quiet.get():
        return
    message = printable(message)
    with suppress(OSError):  # a job whose terminal has gone must still save
        print(message, file=sys.stderr, flush=True)
    note(message)


@contextmanager
def quietly() -> Iterator[None]:
    """Drop what this thread says in the block."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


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
