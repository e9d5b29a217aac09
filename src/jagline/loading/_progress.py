"""`progress`: where the job is, for a model, loss, data set or transform that changes with the step or the epoch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary


class Position(NamedTuple):
    step: int
    epoch: int
    total_steps: int


class _Current:
    """Attributes, since torch.compile can trace those and not a ContextVar."""

    position = Position(0, 0, 1)
    was_read = False  # a CUDA graph would keep the numbers that it was captured with


current = _Current()
after_fit: WeakKeyDictionary[Any, Position] = WeakKeyDictionary()  # by model, for `predict` and `evaluate`


def progress() -> Position:
    """Inside a model, loss, data set or transform: the job's `step`, `epoch` and `total_steps`.

    `step` and `epoch` count from 0, and are the same for any workers and slices, and after a resume. In validation they
    are the numbers done so far, and so too when `predict` or `evaluate` is given a model that `fit` has just trained.
    Anywhere else they are 0, of one step in all.
    """
    current.was_read = True
    return current.position


@contextmanager
def at(step: int, epoch: int, total_steps: int) -> Iterator[None]:
    """In the block, `progress` gives these."""
    before, current.position = current.position, Position(step, epoch, total_steps)
    try:
        yield
    finally:
        current.position = before
