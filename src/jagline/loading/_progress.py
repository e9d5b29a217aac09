"""A job's position (step, epoch), and the random numbers that are derived from it.

Every seed is a function of the job's seed and a position, never of the worker, so no generator's state is saved.
"""

import enum
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import xxhash


class Position(NamedTuple):
    step: int
    epoch: int
    total_steps: int


class _Current:
    """The current position. It uses attributes, since torch.compile cannot trace a ContextVar."""

    position = Position(0, 0, 1)
    was_read = False  # a CUDA graph would keep the numbers that it was captured with


current = _Current()
after_fit: WeakKeyDictionary[Any, Position] = WeakKeyDictionary()  # by module, the position of its weights


def progress() -> Position:
    """Inside a model, loss, data set or transform: the job's `step`, `epoch` and `total_steps`.

    `step` and `epoch` count from 0, and are the same for any workers and slices, and after a resume. In validation they
    are the numbers done so far. After `fit` or `Run.load_weights`, `predict`, `evaluate` and `export` see the step of
    the model's weights. Anywhere else they are 0, of one step in all.
    """
    current.was_read = True
    return current.position


@contextmanager
def at(step: int, epoch: int, total_steps: int) -> Iterator[None]:
    """In the block, `progress()` returns this position."""
    before, current.position = current.position, Position(step, epoch, total_steps)
    try:
        yield
    finally:
        current.position = before


# --- Seeds and generators.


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
    return seed if (seed := torch.initial_seed()) < 1 << 48 else None


def derive_seed(seed: int, stream: Stream, *position: int) -> int:
    """A 63-bit seed for one place in a job, such as a (step, slice)."""
    return xxhash.xxh3_64_intdigest(struct.pack(f"<Q{1 + len(position)}q", seed % 2**64, stream, *position)) >> 1


class Generator(torch.Generator):
    """A torch generator that also has the methods of a numpy one, such as `integers` and `choice`."""

    @cached_property
    def numpy(self) -> np.random.Generator:
        return np.random.default_rng(self.initial_seed())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.numpy, name)


@dataclass(frozen=True)
class Context:
    """The second argument of a `transform`.

    Args:
        rng: The transform's own generator: pass it to torch as `generator=`, or call numpy's methods on it. In training
            it is seeded by (seed, step, slice); otherwise by the batch's number, so every validation draws the same.
        step: The number of steps before this one.
    """

    rng: Generator
    _: KW_ONLY
    step: int
    epoch: int
    training: bool


def generator_from(seed: int) -> Generator:
    generator = Generator()
    generator.manual_seed(seed)
    return generator


def seed_globals(seed: int, device: torch.device) -> None:
    """Seed the global generators of torch, numpy and Python."""
    torch.default_generator.manual_seed(seed)  # torch.manual_seed also visits every back end, which takes far longer
    if (kind := device.type) == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif kind != "cpu":
        torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def keeping_globals(device: torch.device) -> Iterator[None]:
    """Restore the global generators after the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
