"""The loss and the metrics of logits, for labels that may be soft, weighted, several, or partly missing."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from jagline.training._losses import Loss
from jagline.util._auc import auc_by_group

_CALIBRATION_BINS = 10


def binary_loss(logits: Tensor, batch: Mapping[str, Any]) -> Loss:
    """The weighted mean over all the labels that are given."""
    labels = batch["label"]
    logits = logits.float().reshape(labels.shape)
    if labels.ndim == 1 and "weight" not in batch:
        return Loss(functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum"), len(labels))
    weights = _weights(labels, batch.get("weight"))
    total = functional.binary_cross_entropy_with_logits(logits, labels.nan_to_num(), weights, reduction="sum")
    return Loss(total, weights.sum())


def binary_scores(logits: Tensor, columns: Mapping[str, Any], names: Sequence[str]) -> dict[str, float]:
    """With several labels, the means over those that have a score come first; then each one's, as in `auc_click`."""
    labels = columns["label"]
    weights = _weights(labels, columns["weight"] if "weight" in list(columns) else None)
    groups = np.asarray(columns["group"]) if "group" in list(columns) else None
    by_label = (each.double().reshape(len(labels), -1).T.numpy() for each in (logits, labels, weights))
    each = [_of_one_label(groups, *arrays) for arrays in zip(*by_label, strict=True)]
    if len(each) == 1:
        return each[0]
    means = {metric: _mean([scores[metric] for scores in each]) for metric in each[0]}
    own = {f"{metric}_{name}": scores[metric] for name, scores in zip(names, each, strict=True) for metric in scores}
    return means | own


def _mean(scores: list[float]) -> float:
    known = [score for score in scores if not math.isnan(score)]
    return sum(known) / len(known) if known else math.nan


def _weights(labels: Tensor, weights: Tensor | None) -> Tensor:
    """One for each label of each row: 0 where it is missing."""
    given = (~labels.isnan()).to(labels.dtype)
    if weights is None:
        return given
    return given * (weights if weights.ndim == labels.ndim else weights[:, None])


def _of_one_label(groups: np.ndarray | None, logits: Any, labels: Any, weights: Any) -> dict[str, float]:
    counted = weights > 0
    logits, labels, weights = logits[counted], labels[counted], weights[counted]
    names = ["auc", "logloss", *([] if groups is None else ["gauc"]), "calibration_error"]
    if not len(logits) or np.isnan(logits).any():
        return dict.fromkeys(names, math.nan)
    scores = {
        "auc": auc_by_group(logits, labels, weights=weights),
        "logloss": float(np.average(np.logaddexp(0, logits) - labels * logits, weights=weights)),
        "calibration_error": _calibration_error(torch.from_numpy(logits).sigmoid().numpy(), labels, weights),
    }
    if groups is not None:
        scores["gauc"] = auc_by_group(logits, labels, groups[counted], weights)
    return {name: scores[name] for name in names}


def _calibration_error(chances: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """The mean gap between score and label over bins of equal counts, since most click scores lie near 0."""
    bins = np.searchsorted(np.quantile(chances, np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS), chances)
    return float(np.abs(np.bincount(bins, weights * (chances - labels))).sum() / weights.sum())
