"""The area under the ROC curve, in numpy."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jagline.util._blocks import Index, Places, blocks, parts, sums_by_key
from jagline.util._estimates import Estimate
from jagline.util._scored import Block, Scored


def auc_by_group(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None) -> float:
    """`auc`, or with groups `group_auc`, of plain arrays."""
    rows = Scored(scores, labels, None, groups, range(len(scores)))
    return float(auc(rows) if groups is None else group_auc(rows))


def auc(rows: Scored) -> Estimate:
    """Ties count a half. A row with the label 0.3 counts as 0.3 of a positive and 0.7 of a negative."""

    def sides(block: Block) -> np.ndarray:
        return np.stack([block.labels, 1 - block.labels]) * block.weights

    def by_score() -> Iterator[tuple[Places, np.ndarray, np.ndarray, np.ndarray]]:
        """For each part: its distinct scores, their [positives, negatives], and those with lower scores."""
        before = np.zeros((2, 1))
        for part in parts(rows.outputs, rows.places):
            scores, own = sums_by_key(rows.outputs, part, lambda index: list(sides(rows.take(index))))
            up_to = before + own.cumsum(1)
            yield part, scores, own, up_to - own / 2
            before = up_to[:, -1:]

    def influences() -> Iterator[tuple[Index, Any]]:
        """As in DeLong's test: a row counts by the share of the other class that it is ranked rightly against."""
        if rows.total(lambda block: np.count_nonzero(sides(block), axis=1)).min() < 2:  # one row has no spread
            yield slice(None), math.nan
            return
        for part, scores, _, below in by_score():
            if_positive = (below[1] / negatives - value) / positives
            if_negative = (1 - below[0] / positives - value) / negatives
            for index in blocks(part):
                own, ties = sides(rows.take(index)), np.searchsorted(scores, rows.outputs[index])
                yield index, own[0] * if_positive[ties] + own[1] * if_negative[ties]

    positives, negatives = np.zeros(2) + rows.total(lambda block: sides(block).sum(1))
    if not positives * negatives > 0:
        return Estimate.unknown()
    value = sum((own[0] * below[1]).sum() for _, _, own, below in by_score()) / (positives * negatives)
    return rows.estimate(value, influences())


def group_auc(rows: Scored) -> Estimate:
    """The mean of each group's AUC, weighted by its rows. Groups of one class are left out."""
    return rows.mean_in_groups(_of_own_group)


def _of_own_group(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """For each row, its group's AUC and its own weight. Both are 0 in a group of one class."""
    order = np.lexsort((block.outputs, block.groups))
    scores, labels, weights, groups = (column[order] for column in block)
    new_group = np.append(True, groups[1:] != groups[:-1])
    ties = np.flatnonzero(new_group | np.append(True, scores[1:] != scores[:-1]))
    positives, negatives = (np.add.reduceat(side * weights, ties) for side in (labels, 1 - labels))
    group, firsts = np.cumsum(new_group[ties]) - 1, np.flatnonzero(new_group[ties])
    below = np.cumsum(negatives) - negatives
    wins = np.bincount(group, positives * (below - below[firsts][group] + negatives / 2))
    pairs, numbers = np.bincount(group, positives) * np.bincount(group, negatives), np.empty_like(order)
    numbers[order] = np.cumsum(new_group) - 1
    return (wins / np.where(pairs > 0, pairs, np.inf))[numbers], block.weights * (pairs > 0)[numbers]
