"""Generators of random numbers that the user's objects keep for themselves."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from jagline.training.objects._reach import Holder
from jagline.training.objects._watch import GENERATORS, generator_state


class OwnGenerators:
    """One process that runs whole batches can leave them alone. Otherwise each process would draw the same numbers from
    its copy, so they are seeded for each slice as the global ones are, from their own first state.
    """

    def __init__(self, holders: Sequence[Holder] = (), *, from_own_state: bool = True) -> None:
        found = {
            id(each): each for holder in holders for each in holder.items().values() if isinstance(each, GENERATORS)
        }
        self._first = [
            (generator, _digest(generator_state(generator)) * from_own_state) for generator in found.values()
        ]

    def seed(self, seed: int) -> None:
        for generator, first in self._first:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed ^ first).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(seed ^ first)
            elif not isinstance(generator, random.SystemRandom):
                generator.seed((seed ^ first) % 2**32)

    def states(self) -> list[int]:
        return [_digest(generator_state(generator)) for generator, _ in self._first]


def _digest(state: Any) -> int:
    return xxhash.xxh3_64_intdigest(repr(state.tolist() if isinstance(state, torch.Tensor) else state).encode()) >> 1
