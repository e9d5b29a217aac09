"""Metrics over a whole set. The built-in ones take the model's outputs as logits."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jagline._errors import JaglineError, choices
from jagline.loading._ragged import Ragged

Metric = str | Callable[[Any, Mapping[str, Any]], Any]

_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|(^|_)(err|nll|r?mse|mae|mape|ppl|brier|wer|cer)($|_)", re.IGNORECASE
)


def is_best_when_lowest(name: str) -> bool:
    return _LOWER_IS_BETTER.search(name) is not None


def listed(metrics: Metric | Sequence[Metric] | None) -> list[Metric]:
    """The metrics as a list, once their names are checked."""
    found = [] if metrics is None else [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics)
    for metric in found:
        if not callable(metric) and not (metric in _BUILT_IN or str(metric).partition(":")[0] == "gauc"):
            raise JaglineError(f"unknown metric {metric!r}; {choices(metric, [*_BUILT_IN, 'gauc', 'gauc:COLUMN'])}")
    return found


def group_column(metric: Metric) -> str | None:
    name, _, column = metric.partition(":") if isinstance(metric, str) else ("", "", "")
    return (column or "group") if name == "gauc" else None


def score(
    metrics: Sequence[Metric], outputs: Any, columns: Mapping[str, Any], target: str, loss: Any = None
) -> dict[str, float]:
    scores: dict[str, float] = {}
    for metric in metrics:
        if isinstance(metric, str):
            over_classes = isinstance(loss, (nn.CrossEntropyLoss, nn.NLLLoss))
            logits, labels = _logits_and_labels(outputs, columns[target], over_classes=over_classes)
            if isinstance(loss, nn.BCELoss):
                logits = logits.clamp(1e-15, 1 - 1e-15).logit()
            grouped_by = group_column(metric)
            function = _BUILT_IN[metric] if grouped_by is None else partial(_grouped, groups=columns[grouped_by])
            name, result = metric.partition(":")[0], math.nan if logits.isnan().any() else function(logits, labels)
        else:
            name = getattr(getattr(metric, "func", metric), "__name__", type(metric).__name__).replace(
                "<lambda>", "metric"
            )
            result = metric(outputs, columns)
        for key, value in (result if isinstance(result, Mapping) else {name: result}).items():
            try:
                scores[f"{key}_{len(scores) + 1}" if key in scores else str(key)] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise JaglineError(
                    f"the metric {key!r} must give one number, or a dict of them, not {value!r}"
                ) from None
    return scores


def auc_by_group(scores: np.ndarray, positive: np.ndarray, groups: np.ndarray | None = None) -> float:
    """The mean of each group's AUC, weighted by its rows. Ties count a half; groups of one class are left out."""
    if not len(scores):
        return math.nan
    order = np.argsort(scores) if groups is None else np.lexsort((scores, groups))
    scores, positive = scores[order], positive[order]
    new_group = np.zeros(len(scores), bool)
    new_group[0] = True
    if groups is not None:
        new_group[1:] = groups[order][1:] != groups[order][:-1]
    ties = np.flatnonzero(new_group | np.append(True, scores[1:] != scores[:-1]))
    positives = np.add.reduceat(positive.astype(np.float64), ties)
    negatives = np.diff(ties, append=len(scores)) - positives
    group, firsts = np.cumsum(new_group[ties]) - 1, np.flatnonzero(new_group[ties])
    below = np.cumsum(negatives) - negatives
    wins = np.bincount(group, positives * (below - below[firsts][group] + negatives / 2))
    group_positives, group_negatives = np.bincount(group, positives), np.bincount(group, negatives)
    pairs = group_positives * group_negatives
    mixed = pairs > 0
    if not mixed.any():
        return math.nan
    return float(np.average(wins[mixed] / pairs[mixed], weights=(group_positives + group_negatives)[mixed]))


def _logits_and_labels(outputs: Any, labels: Any, *, over_classes: bool) -> tuple[Tensor, Tensor]:
    """Flat logits and labels for binary and multi-label outputs; [n, classes] logits and n classes otherwise."""
    if isinstance(outputs, Mapping) and "logits" in outputs:
        outputs = outputs["logits"]
    outputs, labels = (item.values if isinstance(item, Ragged) else item for item in (outputs, labels))
    if not isinstance(outputs, Tensor) or not isinstance(labels, Tensor):
        raise JaglineError(
            "built-in metrics need a numeric target, and a model that returns logits or a dict with 'logits'; "
            "for anything else, pass a function metric(outputs, columns)"
        )
    if over_classes and outputs.ndim > 1:  # torch's losses have the classes on axis 1, and take probabilities too
        outputs, labels = outputs.movedim(1, -1), labels.argmax(1) if labels.shape == outputs.shape else labels
    if outputs.numel() == labels.numel():
        return outputs.double().reshape(-1), labels.reshape(-1)
    if outputs.ndim > 1 and outputs.shape[:-1].numel() == labels.numel():
        logits, classes = outputs.double().flatten(0, -2), labels.reshape(-1).long()
        return logits[classes >= 0], classes[classes >= 0]  # torch's losses mark ignored targets with -100
    raise JaglineError(f"outputs of shape {tuple(outputs.shape)} do not fit targets of shape {tuple(labels.shape)}")


def _binary(logits: Tensor, labels: Tensor) -> tuple[np.ndarray, np.ndarray]:
    if logits.ndim == 2 and logits.shape[1] != 2:
        raise JaglineError(f"AUC is for two classes, and the model scores {logits.shape[1]}")
    return (logits if logits.ndim == 1 else logits[:, 1] - logits[:, 0]).numpy(), (labels > 0.5).numpy()


def _auc(logits: Tensor, labels: Tensor) -> float:
    return auc_by_group(*_binary(logits, labels))


def _grouped(logits: Tensor, labels: Tensor, groups: Any) -> float:
    keys = np.unique(np.asarray(groups.values if isinstance(groups, Ragged) else groups), return_inverse=True)[
        1
    ].ravel()
    if len(keys) != len(labels):
        raise JaglineError(f"gauc needs a group for each of the {len(labels)} scores, and has {len(keys)}")
    return auc_by_group(*_binary(logits, labels), keys)


def _logloss(logits: Tensor, labels: Tensor) -> float:
    if logits.ndim == 2:
        return torch.nn.functional.cross_entropy(logits, labels).item()
    return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.double().clamp(min=0)).item()


def _decisions(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return (logits.argmax(1), labels) if logits.ndim == 2 else ((logits > 0).long(), (labels > 0.5).long())


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    chosen, true = _decisions(logits, labels)
    return (chosen == true).double().mean().item()


def _f1(logits: Tensor, labels: Tensor) -> float:
    """Of the positive class, over all labels together; with three or more classes, the mean over those that occur."""
    chosen, true = _decisions(logits, labels)
    classes = logits.shape[1] if logits.ndim == 2 else 2
    hits = torch.bincount(true[chosen == true], minlength=classes).double()
    sizes = torch.bincount(true, minlength=classes) + torch.bincount(chosen, minlength=classes)
    each = 2 * hits / sizes.clamp(min=1)
    return (each[1] if classes == 2 else each[sizes > 0].mean()).item()


_BUILT_IN: dict[str, Callable[[Tensor, Tensor], float]] = {
    "auc": _auc,
    "logloss": _logloss,
    "accuracy": _accuracy,
    "f1": _f1,
}
