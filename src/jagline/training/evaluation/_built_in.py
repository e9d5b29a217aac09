"""The metrics that have names. Each takes a small summary of every batch, so the outputs need not be kept."""

import math
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jagline._auc import auc_by_group
from jagline._errors import JaglineError, choices
from jagline.loading._ragged import Ragged
from jagline.training.step._losses import logits_of

_SHOWN = ("auc", "gauc", "gauc:COLUMN", "logloss", "accuracy", "f1", "mse", "mae", "hr@10", "ndcg@10", "mrr")


class BuiltIn:
    """All but "mse" and "mae" take the model's outputs as logits."""

    def __init__(self, given: str) -> None:
        self.name, self._group = given.partition(":")[0], group_column(given)
        if top := re.fullmatch("(hr|ndcg)@([1-9][0-9]*)", given):
            self._summary: Callable[[Tensor, Tensor], Tensor] = partial(_RANKED[top[1]], top=int(top[2]))
        elif self._group is not None or given in _SUMMARIES:
            self._summary = _SUMMARIES[self.name]
        else:
            raise JaglineError(f"unknown metric {given!r}; {choices(given, _SHOWN)}")

    def summarise(self, output: Any, target: Any, loss: Any) -> Tensor | None:
        """What `result` needs of one batch, or None if an output is NaN."""
        over_classes = isinstance(loss, (nn.CrossEntropyLoss, nn.NLLLoss))
        logits, labels = _logits_and_labels(output, target, over_classes=over_classes)
        if isinstance(loss, nn.BCELoss) and self.name not in ("mse", "mae"):
            logits = logits.clamp(1e-15, 1 - 1e-15).logit()
        elif self.name in ("logloss", "accuracy", "f1") and _look_like_probabilities(logits):
            warnings.warn(
                f"the outputs look like probabilities, but {self.name} reads them as logits. Return logits, or give "
                "nn.BCELoss() as the loss, to jl.evaluate too",
                stacklevel=1,
            )
        return None if logits.isnan().any() else self._summary(logits, labels)

    def result(self, summaries: list[Any], columns: Mapping[str, Any]) -> float:
        if any(summary is None for summary in summaries):
            return math.nan
        if self._summary is _binary:
            scores, positive = torch.cat(summaries, 1).numpy()
            groups = None if self._group is None else _group_numbers(columns[self._group], len(scores))
            return auc_by_group(scores, positive > 0, groups)
        totals = torch.stack(summaries).sum(0)
        return _f1(*totals) if self.name == "f1" else (totals[0] / totals[1]).item()


def group_column(given: str) -> str | None:
    name, _, column = given.partition(":")
    return (column or "group") if name == "gauc" else None


def _logits_and_labels(outputs: Any, labels: Any, *, over_classes: bool) -> tuple[Tensor, Tensor]:
    """Flat logits and labels for binary and multi-label outputs; [n, classes] logits and n classes otherwise."""
    outputs, labels = (item.values if isinstance(item, Ragged) else item for item in (logits_of(outputs), labels))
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


def _look_like_probabilities(outputs: Tensor) -> bool:
    """Many logits would hardly spread over most of 0 to 1 and never leave it."""
    return outputs.ndim == 1 and len(outputs) >= 64 and bool(0 <= outputs.min() < 0.2 and 0.8 < outputs.max() <= 1)


def _binary(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.ndim == 2 and logits.shape[1] != 2:
        raise JaglineError(f"AUC is for two classes, and the model scores {logits.shape[1]}")
    return torch.stack([logits if logits.ndim == 1 else logits[:, 1] - logits[:, 0], (labels > 0.5).double()])


def _group_numbers(groups: Any, scores: int) -> np.ndarray:
    _, numbers = np.unique(np.asarray(groups.values if isinstance(groups, Ragged) else groups), return_inverse=True)
    if numbers.size != scores:
        raise JaglineError(f"gauc needs a group for each of the {scores} scores, and has {numbers.size}")
    return numbers.ravel()


def _sum_and_count(values: Tensor) -> Tensor:
    return torch.tensor([values.double().sum(), len(values)], dtype=torch.float64)


def _logloss(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.ndim == 2:
        return _sum_and_count(nn.functional.cross_entropy(logits, labels, reduction="none"))
    truth = labels.double().clamp(min=0)
    return _sum_and_count(nn.functional.binary_cross_entropy_with_logits(logits, truth, reduction="none"))


def _decisions(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return (logits.argmax(1), labels) if logits.ndim == 2 else ((logits > 0).long(), (labels > 0.5).long())


def _class_counts(logits: Tensor, labels: Tensor) -> Tensor:
    """For each class, its hits, and how often it is true plus how often it is chosen."""
    chosen, true = _decisions(logits, labels)
    count = partial(torch.bincount, minlength=logits.shape[1] if logits.ndim == 2 else 2)
    return torch.stack([count(true[chosen == true]), count(true) + count(chosen)])


def _f1(hits: Tensor, sizes: Tensor) -> float:
    """Of the positive class, over all labels together; with three or more classes, the mean over those that occur."""
    each = 2 * hits.double() / sizes.clamp(min=1)
    return (each[1] if len(each) == 2 else each[sizes > 0].mean()).item()


def _errors(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.ndim == 2:
        raise JaglineError(f"mse and mae need one output for each target, and the model gives {outputs.shape[1]}")
    return outputs - targets.double()


def _ranks(scores: Tensor, true: Tensor) -> Tensor:
    """The true candidate's rank, from 1. Ties count against it, or a model that scores all alike would seem perfect."""
    if scores.ndim != 2:
        raise JaglineError(
            "hr, ndcg and mrr need scores of shape [rows, candidates], and the true one's place as target"
        )
    return (scores >= scores.gather(1, true[:, None])).sum(1).double()


def _hit_rate(scores: Tensor, true: Tensor, top: int) -> Tensor:
    return _sum_and_count(_ranks(scores, true) <= top)


def _ndcg(scores: Tensor, true: Tensor, top: int) -> Tensor:
    ranks = _ranks(scores, true)
    return _sum_and_count((ranks <= top) / (ranks + 1).log2())


_RANKED = {"hr": _hit_rate, "ndcg": _ndcg}
_SUMMARIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "auc": _binary,
    "gauc": _binary,
    "logloss": _logloss,
    "accuracy": lambda logits, labels: _sum_and_count(torch.eq(*_decisions(logits, labels))),
    "f1": _class_counts,
    "mse": lambda outputs, targets: _sum_and_count(_errors(outputs, targets).square()),
    "mae": lambda outputs, targets: _sum_and_count(_errors(outputs, targets).abs()),
    "mrr": lambda scores, true: _sum_and_count(1 / _ranks(scores, true)),
}
