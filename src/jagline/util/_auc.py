"""The area under the ROC curve, in numpy."""

import math

import numpy as np

from jagline.util._estimates import Estimate


def auc_by_group(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None, weights: np.ndarray | None = None
) -> float:
    """The mean of each group's AUC, weighted by its rows. Ties count a half; groups of one class are left out.

    A row with the label 0.3 counts as 0.3 of a positive and 0.7 of a negative, each times its weight.
    """
    if not len(scores):
        return math.nan
    each, sizes = _each_group(scores, labels, groups, weights)
    return float(np.average(each, weights=sizes)) if sizes.any() else math.nan


def auc_estimate(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray | None, weights: np.ndarray) -> Estimate:
    """`auc_by_group`, with each row's influence on it."""
    auc = auc_by_group(scores, labels, groups, weights)

    def of_pairs() -> np.ndarray:
        """As in DeLong's test: a row counts by the share of the other class that it is ranked rightly against."""
        if min(np.count_nonzero(side * weights) for side in (labels, 1 - labels)) < 2:  # one row has no spread
            return np.full(len(scores), math.nan)
        ties = np.unique(scores, return_inverse=True)[1]
        positives, negatives = (np.bincount(ties, side * weights) for side in (labels, 1 - labels))
        below, above = ((np.cumsum(side) - side / 2) / side.sum() for side in (negatives, positives[::-1]))
        as_positive, as_negative = (below - auc) / positives.sum(), (above[::-1] - auc) / negatives.sum()
        return weights * (labels * as_positive[ties] + (1 - labels) * as_negative[ties])

    def of_groups(groups: np.ndarray) -> np.ndarray:
        each, sizes = _each_group(scores, labels, groups, weights)
        return weights * ((each - auc) * (sizes > 0) / sizes.sum())[np.unique(groups, return_inverse=True)[1]]

    return Estimate(auc, of_pairs if groups is None else lambda: of_groups(groups))


def _each_group(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray | None, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's AUC and weight, in the groups' order. Both are 0 for a group of one class."""
    order = np.argsort(scores) if groups is None else np.lexsort((scores, groups))
    scores, labels = scores[order], labels[order].astype(np.float64)
    weights = np.ones(len(scores)) if weights is None else weights[order].astype(np.float64)
    new_group = np.zeros(len(scores), bool)
    new_group[0] = True
    if groups is not None:
        new_group[1:] = groups[order][1:] != groups[order][:-1]
    ties = np.flatnonzero(new_group | np.append(True, scores[1:] != scores[:-1]))
    positives, negatives = (np.add.reduceat(side * weights, ties) for side in (labels, 1 - labels))
    group, firsts = np.cumsum(new_group[ties]) - 1, np.flatnonzero(new_group[ties])
    below = np.cumsum(negatives) - negatives
    wins = np.bincount(group, positives * (below - below[firsts][group] + negatives / 2))
    group_positives, group_negatives = np.bincount(group, positives), np.bincount(group, negatives)
    pairs = group_positives * group_negatives
    return wins / np.where(pairs > 0, pairs, np.inf), (group_positives + group_negatives) * (pairs > 0)
