"""`--task ranking`: a grade of relevance, by which the rows of each group are to be put in order."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jagline.features._targets._binary import yes_or_no
from jagline.features._targets._label import Label
from jagline.features._targets._regression import Moments
from jagline.formats._chunk import Chunk
from jagline.util._blocks import blocks
from jagline.util._errors import JaglineError
from jagline.util._estimates import Estimate
from jagline.util._scored import Block, Scored

if TYPE_CHECKING:
    from torch import Tensor

_HIGHEST_GRADE = 30  # as in LightGBM
_DEPTH = 10
# The share of a group's mean error that the loss forgives, since it changes no order. The rest is kept: how relevant
# whole groups are still teaches what matters, and a fully centred loss overfits sooner.
_FORGIVEN = 0.5


@dataclass(frozen=True, kw_only=True)
class Ranking(Label):
    """A model's output is a standardised grade. The loss is its squared error, partly centred within each group."""

    mean: float = 0.0
    deviation: float = 1.0

    kind, criterion, headline = "ranking", "ranking_loss", f"ndcg@{_DEPTH}"

    def parse(self, chunk: Chunk, name: str) -> np.ndarray:
        grades, is_word, ambiguous = chunk.parse_numbers(name)
        missing = np.isnan(grades) & ~is_word & ~ambiguous
        if is_word.any():
            grades = np.where(is_word, yes_or_no(chunk, name), grades)
        bad = ~missing & ~((grades >= 0) & (grades <= _HIGHEST_GRADE))
        wanted = f"--task ranking takes grades from 0 to {_HIGHEST_GRADE}; for amounts, pass --task regression"
        chunk.reject(bad, lambda row: f"{chunk.describe_cell(name, row)}, but {wanted}", skippable=bool(bad.sum() < 2))
        return np.where(bad, np.nan, grades).astype(np.float32)

    def tally(self) -> Moments:
        return Moments()

    def fit(self, tally: Moments) -> Self:
        mean, deviation = tally.standard()
        return replace(self, mean=mean, deviation=deviation if tally.squares else 1.0)

    def loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None, batch: Mapping[str, Any]) -> Tensor:
        import torch

        if "group" not in batch:
            raise JaglineError("the ranking loss needs the batch's column 'group'; load it, and keep it in a transform")
        # A group's number is its first place among the sorted ids. Unlike `unique`, this needs no wait for a GPU.
        numbers = torch.searchsorted(batch["group"].sort().values, batch["group"])
        errors = (outputs - self._standardised(labels.float()))[:, :, 0]
        weights = torch.ones_like(errors[:, :1]) if weights is None else weights[:, 0].float()
        terms = torch.cat([weights, weights * errors], 1)
        sums = torch.zeros_like(terms).index_add(0, numbers, terms).index_select(0, numbers)
        means = sums[:, 1:] / sums[:, :1].detach().clamp(min=1e-30)
        return (weights * (errors - _FORGIVEN * means).square()).sum()

    def start(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.array([self._standardised(labels) @ weights / (weights.sum() or 1)])

    def signals(self, labels: np.ndarray) -> np.ndarray:
        return self._standardised(labels)[:, None].astype(np.float32)

    def scores(self, rows: Scored) -> dict[str, float]:
        def losses(block: Block) -> tuple[np.ndarray, np.ndarray]:
            errors = block.outputs - self._standardised(block.labels)
            numbers = np.unique(block.groups, return_inverse=True)[1]
            means = np.bincount(numbers, block.weights * errors) / np.bincount(numbers, block.weights)
            return np.square(errors - _FORGIVEN * means[numbers]), block.weights

        if rows.groups is None:
            raise JaglineError(f"{self.headline} needs the column 'group' beside the label")
        if not rows.are_numbers:
            return {self.headline: Estimate.unknown(), self.criterion: Estimate.unknown(0)}
        return {self.headline: ndcg(rows, _DEPTH), self.criterion: rows.mean_in_groups(losses, best=0)}

    def references(self, rows: Scored) -> dict[str, float]:
        """The baseline gives every row the same score, which is as good as a random order."""
        constant = np.broadcast_to(float(rows.mean(lambda block: self._standardised(block.labels))), len(rows.labels))
        return {f"baseline_{name}": float(each) for name, each in self.scores(replace(rows, outputs=constant)).items()}

    def decode(self, outputs: np.ndarray) -> list[Any]:
        return [self.mean + self.deviation * outputs]

    def decode_tensor(self, outputs: Tensor) -> Tensor:
        return self.mean + self.deviation * outputs

    def _standardised(self, grades: Any) -> Any:
        return (grades - self.mean) / self.deviation


def ndcg(rows: Scored, depth: int) -> Estimate:
    """The mean over the groups, with gains of 2^grade - 1. A group with nothing relevant scores 1.

    As in LightGBM, a group weighs the mean of its rows' weights. Rows that tie share their places' discounts, as in
    scikit-learn; LightGBM leaves them in the file's order, which flatters a model if the file is sorted by grade.
    """
    mean, groups = rows.mean_in_groups(partial(_ndcg_of_own_group, depth=depth)), np.asarray(rows.groups)
    is_one_group = all((groups[block] == groups[rows.places[0]]).all() for block in blocks(rows.places))
    return mean.changed(mean, math.nan, 1) if is_one_group else mean  # one group has no spread


def _ndcg_of_own_group(block: Block, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row, its group's NDCG, and its share of the group's weight."""
    scores, grades, weights, groups = block
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    owners, gains = np.repeat(np.arange(len(sizes)), sizes), np.exp2(grades) - 1
    places = np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[owners]
    discounts = (places < depth) / np.log2(places + 2)
    order = np.lexsort((-scores, numbers))
    ties = np.cumsum((places == 0) | (scores[order] != np.roll(scores[order], 1))) - 1
    found = np.bincount(owners, gains[order] * (np.bincount(ties, discounts) / np.bincount(ties))[ties])
    best = np.bincount(owners, gains[np.lexsort((-gains, numbers))] * discounts)
    each = np.divide(found, best, out=np.ones(len(best)), where=best > 0)
    return each[numbers], (np.bincount(numbers, weights) / sizes**2)[numbers]
