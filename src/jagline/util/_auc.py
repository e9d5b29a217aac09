"""The area under the ROC curve, in numpy."""

import math

import numpy as np


def auc_by_group(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None, weights: np.ndarray | None = None
) -> float:
    """The mean of each group's AUC, weighted by its rows. Ties count a half; groups of one class are left out.

    A row with the label 0.3 counts as 0.3 of a positive and 0.7 of a negative, each times its weight.
    """
    if not len(scores):
        return math.nan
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
    mixed = pairs > 0
    if not mixed.any():
        return math.nan
    return float(np.average(wins[mixed] / pairs[mixed], weights=(group_positives + group_negatives)[mixed]))
