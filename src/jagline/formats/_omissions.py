"""Notices of what was left out of the input. The cache keeps them, and repeats them whenever an entry is used."""

from collections.abc import Iterator
from contextlib import contextmanager

from jagline._messages import say

_recordings: list[list[str]] = []


def say_left_out(notice: str) -> None:
    say(notice)
    for notices in _recordings:
        notices.append(notice)


@contextmanager
def recording_omissions() -> Iterator[list[str]]:
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
