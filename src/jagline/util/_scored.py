"""`Scored`: a model's outputs beside their labels, and means over them that know their sampling error."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from jagline.util._blocks import Index, Places, blocks, parts, where
from jagline.util._estimates import Estimate


class Block(NamedTuple):
    """Some of the rows of a `Scored`, in float64."""

    outputs: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    groups: Any


@dataclass(frozen=True)
class Scored:
    """Whole columns, of which the rows at `places` count. They may have narrow types, and are widened by the block.

    A row that does not count has no influence on a score, provided that it lacks its label or weighs nothing.
    """

    outputs: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None
    groups: np.ndarray | None
    places: Places

    def take(self, index: Index) -> Block:
        labels = self.labels[index].astype(np.float64)
        weights = np.ones(len(labels)) if self.weights is None else self.weights[index].astype(np.float64)
        weights[np.isnan(labels)] = 0
        groups = None if self.groups is None else self.groups[index]
        return Block(self.outputs[index].astype(np.float64), labels, weights, groups)

    def counted(self) -> Self:
        """Without the rows that lack their label or weigh nothing."""
        return replace(self, places=where(self.places, lambda index: self.take(index).weights > 0))

    def total(self, of: Callable[[Block], Any]) -> Any:
        """The sum of what `of` gives for each block."""
        return sum(of(self.take(block)) for block in blocks(self.places))

    @cached_property
    def weight(self) -> float:
        return float(self.total(lambda block: block.weights.sum()))

    @cached_property
    def are_numbers(self) -> bool:
        """Whether there are rows, and no output is NaN."""
        return len(self.places) > 0 and not any(np.isnan(self.outputs[block]).any() for block in blocks(self.places))

    def mean(self, of: Callable[[Block], np.ndarray], *, best: float = 1) -> Estimate:
        """The weighted mean of a value that each row has by itself."""
        if not self.weight:
            return Estimate.unknown(best)
        mean = float(self.total(lambda block: (of(block) * block.weights).sum()) / self.weight)

        def influence(index: Index) -> np.ndarray:
            block = self.take(index)
            with np.errstate(invalid="ignore"):
                return np.where(block.weights > 0, (of(block) - mean) * (block.weights / self.weight), 0)

        return Estimate(mean, influence, len(self.labels), best)

    def mean_in_groups(self, of: Callable[[Block], tuple[np.ndarray, np.ndarray]], *, best: float = 1) -> Estimate:
        """The mean of a value that a row has through its group. `of` gives values and weights for whole groups."""

        def found() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
            assert self.groups is not None
            for part in map(np.asarray, parts(self.groups, self.places)):
                yield part, *of(self.take(part))

        total, weight = sum((np.array([(values * own).sum(), own.sum()]) for _, values, own in found()), np.zeros(2))
        mean = total / weight if weight else math.nan
        return self.estimate(mean, ((part, (values - mean) * own / weight) for part, values, own in found()), best)

    def estimate(self, value: float, influences: Iterable[tuple[Index, Any]], best: float = 1) -> Estimate:
        """For a score whose influences come in an order of their own. Once asked for, they take 4 bytes a row."""

        @cache
        def whole() -> np.ndarray:
            kept = np.zeros(len(self.labels), np.float32)
            for index, own in influences:
                kept[index] = own
            return kept

        return Estimate(value, lambda index: whole()[index].astype(np.float64), len(self.labels), best)
