"""The order in which a reader visits a store's shards."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Turns:
    """The shards of one turn are read together. `then` is the turn after the last: the next epoch's first."""

    order: np.ndarray
    bounds: np.ndarray
    then: np.ndarray

    @classmethod
    def one_by_one(cls, shards: int) -> "Turns":
        return cls(np.arange(shards), np.arange(shards + 1), np.arange(0))

    @classmethod
    def all_at_once(cls, shards: int) -> "Turns":
        return cls(np.arange(shards), np.array([0, shards]), np.arange(0))

    @cached_property
    def of_shard(self) -> np.ndarray:
        turns = np.empty_like(self.order)
        turns[self.order] = np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))
        return turns

    def shards(self, turn: int) -> np.ndarray:
        return self.then if turn == len(self.bounds) - 1 else self.order[self.bounds[turn] : self.bounds[turn + 1]]
