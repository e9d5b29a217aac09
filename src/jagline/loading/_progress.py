"""`progress`: where the job is, for a model, loss, data set or transform that changes with the step or the epoch."""

import enum
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import xxhash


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


# --- Seeds derived from a position, so that no generator's state has to be carried or saved.


class Stream(enum.IntEnum):
    """Independent uses of one seed. Stored runs depend on these numbers."""

    ROW_ORDER = 0
    BATCH_ORDER = 1
    MODEL = 2
    TRANSFORM = 3
    DATASET = 4
    SHARD_ORDER = 5
    WEIGHTED_ROWS = 6
    HOOKS = 7


def torch_seed() -> int | None:
    """What the script last gave to `torch.manual_seed`. None if it did not: torch then takes 64 random bits."""
    import torch  # here, so that packing needs no torch

    return seed if (seed := torch.initial_seed()) < 1 << 48 else None


def derive_seed(seed: int, stream: Stream, *position: int) -> int:
    """A 63-bit seed for one place in a job, such as a (step, slice)."""
    return xxhash.xxh3_64_intdigest(struct.pack(f"<Q{1 + len(position)}q", seed % 2**64, stream, *position)) >> 1
