"""Random numbers that depend on a place in the job, and never on which worker got there."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch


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
    torch.default_generator.manual_seed(seed)  # torch.manual_seed also visits every back end, which takes far longer
    if (kind := device.type) == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif kind != "cpu":
        torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def keeping_globals(device: torch.device) -> Iterator[None]:
    """Leave the caller's generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
