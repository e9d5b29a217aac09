"""The order in which a reader visits a store's shards."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class ShardGroups:
    """An epoch's shards, in groups that are read together: group `i` is `order[bounds[i]:bounds[i + 1]]`."""

    order: np.ndarray
    bounds: np.ndarray
    following: np.ndarray  # the next epoch's first group

    @classmethod
    def one_by_one(cls, shards: int) -> "ShardGroups":
        return cls(np.arange(shards), np.arange(shards + 1), np.arange(0))

    @classmethod
    def all_at_once(cls, shards: int) -> "ShardGroups":
        return cls(np.arange(shards), np.array([0, shards]), np.arange(0))

    @cached_property
    def of_shard(self) -> np.ndarray:
        """For each shard, the number of its group."""
        groups = np.empty_like(self.order)
        groups[self.order] = np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))
        return groups

    def shards(self, group: int) -> np.ndarray:
        if group == len(self.bounds) - 1:
            return self.following
        return self.order[self.bounds[group] : self.bounds[group + 1]]
