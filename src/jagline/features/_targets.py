"""`Target`: what a model predicts. It owns the labels' parsing, the loss, the metrics and the decoding of outputs."""

from __future__ import annotations

import math
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._samples import ColumnSample
from jagline.formats._cells import MISSING, as_ids, shown
from jagline.formats._chunk import NO, YES, Chunk
from jagline.util._auc import auc_estimate
from jagline.util._errors import JaglineError
from jagline.util._estimates import Estimate, average, mean_of

# Packing and serving need no torch, so it is imported where it is used.
if TYPE_CHECKING:
    from torch import Tensor

    from jagline.training._losses import Loss

TARGETS: dict[str, type[Target]] = {}

_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
_THRESHOLD = re.compile(r"(>=|>|<=|<)?\s*(-?[0-9]+\.?[0-9]*)")
_VALUES_SHOWN = 6
_CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Label:
    """A column to predict.

    Args:
        test: How a cell is compared with `positive`: `=`, `>=`, `>`, `<=` or `<`. None for 0/1, yes/no and the like.
        negative: With `=`, the other value if training had just two. Any third is then a bad row.
    """

    name: str
    test: str | None = None
    positive: str | None = None
    negative: str | None = None

    def describe(self) -> str:
        return self.name if self.test is None else f"{self.name} (positive if {self.test} {self.positive})"


@dataclass(frozen=True, kw_only=True)
class Target(ABC):
    """One label or several. A batch's `label` is [rows], or [rows, labels] with NaN where one is missing."""

    labels: tuple[Label, ...]

    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        TARGETS[cls.kind] = cls

    @classmethod
    @abstractmethod
    def settle(cls, file: str, samples: Sequence[ColumnSample], positive: str | None) -> Self:
        """From the label columns' first cells, and the user's `--positive`."""

    @abstractmethod
    def parse(self, chunk: Chunk, name: str, label: Label) -> np.ndarray:
        """One label's cells as float32. Only where there are several may one be missing."""

    @staticmethod
    @abstractmethod
    def loss(outputs: Tensor, batch: Mapping[str, Any]) -> Loss:
        """For `fit`: the mean over all the labels that are given, with the rows' weights."""

    @abstractmethod
    def scores(self, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: Any) -> dict[str, float]:
        """One label's metrics, on the rows that have it."""

    @abstractmethod
    def decode(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """The columns of `schema`, from a model's outputs."""

    @property
    def names(self) -> list[str]:
        return [label.name for label in self.labels]

    @cached_property
    def schema(self) -> pa.Schema:
        """The columns of predictions."""
        names = ["score"] if len(self.labels) == 1 else [f"score_{name}" for name in self.names]
        return pa.schema(dict.fromkeys(names, pa.float64()))

    def read(self, chunk: Chunk, names: Sequence[str]) -> Any:
        """The column `label`, from the chunk's columns of these names."""
        columns = [self.parse(chunk, name, label) for name, label in zip(names, self.labels, strict=True)]
        if len(columns) == 1:
            return columns[0]
        matrix = np.stack(columns, axis=1)
        chunk.reject(np.isnan(matrix).all(1), lambda row: f"none of {', '.join(names)} is given")
        return pa.FixedSizeListArray.from_arrays(matrix.ravel(), len(columns))

    def metrics(self, outputs: Tensor, columns: Mapping[str, Any]) -> dict[str, float]:
        """For `fit`. With several labels: the means over those that have a score, then each one's, as `auc_click`."""
        given = list(columns)
        arrays: Any = {name: np.asarray(columns[name]) for name in ("label", "weight", "group") if name in given}
        scores = self._evaluate(outputs.double().numpy(), arrays.get, with_references=False)
        return {name: float(score) for name, score in scores.items()}

    def _references(self, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> dict[str, float]:
        """What `eval` shows beside one label's `scores`, such as a baseline."""
        return {}

    def _evaluate(
        self, outputs: np.ndarray, column: Callable[[str], Any], *, with_references: bool = True
    ) -> dict[str, float]:
        """`metrics` in numpy, as `Estimate`s. `column` gives `label`, and `weight` and `group` or else None."""
        count, groups, weights = len(outputs), column("group"), column("weight")
        labels = column("label").reshape(count, -1)
        weights = ~np.isnan(labels) * (1.0 if weights is None else weights.reshape(count, -1))
        each = []
        for arrays in zip(outputs.reshape(count, -1).T, labels.T, weights.T, strict=True):
            kept = slice(None) if (arrays[2] > 0).all() else arrays[2] > 0
            own, truth, weight = (array[kept].astype(np.float64, copy=False) for array in arrays)
            scores = self.scores(own, truth, weight, None if groups is None else groups[kept])
            scores = {name: _on_all_rows(score, kept, count) for name, score in scores.items()}
            each.append(scores | (self._references(own, truth, weight) if with_references else {}))
        if len(each) == 1:
            return each[0]
        means = {metric: average([scores[metric] for scores in each]) for metric in each[0]}
        pairs = zip(self.names, each, strict=True)
        return means | {f"{metric}_{name}": score for name, scores in pairs for metric, score in scores.items()}


@dataclass(frozen=True, kw_only=True)
class Binary(Target):
    """Yes or no, such as a click. A model's outputs are logits.

    Args:
        shares: Any number from 0 to 1 is a label.
    """

    shares: bool = True

    kind = "binary"

    @classmethod
    def settle(cls, file: str, samples: Sequence[ColumnSample], positive: str | None) -> Self:
        positives = [positive] * len(samples) if positive is None or len(samples) == 1 else positive.split(",")
        if len(positives) != len(samples):
            raise JaglineError(
                f"--positive needs a value for each of the {len(samples)} labels, with commas between; leave a value "
                "empty where a label is 0/1, as in --positive 'high,'"
            )
        return cls(labels=tuple(_settle_label(file, *pair) for pair in zip(samples, positives, strict=True)))

    def parse(self, chunk: Chunk, name: str, label: Label) -> np.ndarray:
        if not self.shares:
            return chunk.labels(name)
        values, unreadable, ambiguous = chunk.parse_numbers(name)
        missing = np.isnan(values) & ~unreadable & ~ambiguous
        if label.test is None:
            labels = np.where(values == -1, 0, np.where((values >= 0) & (values <= 1), values, np.nan))
            if unreadable.any():
                labels[_among(chunk, name, YES)], labels[_among(chunk, name, NO)] = 1, 0
            wanted = "a label is 0/1, -1/1, true/false, yes/no or a share from 0 to 1 (for others, see --positive)"
        elif label.test == "=":
            positive = _among(chunk, name, (label.positive,))
            known = ~missing if label.negative is None else _among(chunk, name, (label.negative,))
            labels = np.where(positive | known, positive, np.nan)
            wanted = f"the training labels are {label.positive!r} and {label.negative or 'others'!r}"
        else:
            labels = np.where(np.isnan(values), np.nan, _COMPARISONS[label.test](values, float(label.positive or 0)))
            wanted = "--positive compares numbers"
        bad = np.isnan(labels) & (~missing | (len(self.labels) == 1))
        are_grades = label.test is None and np.count_nonzero(bad & (values > 1)) > 1
        chunk.reject(bad, lambda row: f"{chunk.describe_cell(name, row)}, but {wanted}", skippable=not are_grades)
        return labels.astype(np.float32)

    @staticmethod
    def loss(outputs: Tensor, batch: Mapping[str, Any]) -> Loss:
        from torch.nn import functional

        from jagline.training._losses import Loss

        labels = batch["label"]
        logits = outputs.float().reshape(labels.shape)
        if labels.ndim == 1 and "weight" not in batch:
            return Loss(functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum"), len(labels))
        weights = _label_weights(labels, batch.get("weight"))
        total = functional.binary_cross_entropy_with_logits(logits, labels.nan_to_num(), weights, reduction="sum")
        return Loss(total, weights.sum())

    def scores(self, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: Any) -> dict[str, float]:
        names = ["auc", "logloss", *([] if groups is None else ["gauc"]), "calibration_error"]
        if not len(outputs) or np.isnan(outputs).any():
            return dict.fromkeys(names, Estimate(math.nan, outputs.copy))
        chances = sigmoid(outputs)
        # Most click scores lie near 0, so the bins hold equal counts.
        bins = np.searchsorted(np.quantile(chances, np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS), chances)
        signs = np.sign(np.bincount(bins, weights * (chances - labels)))  # so that each bin's error counts as positive
        scores = {
            "auc": auc_estimate(outputs, labels, None, weights),
            "logloss": mean_of(np.logaddexp(0, outputs) - labels * outputs, weights, best=0),
            "gauc": math.nan if groups is None else auc_estimate(outputs, labels, groups, weights),
            "calibration_error": mean_of(signs[bins] * (chances - labels), weights, best=0),
        }
        return {name: scores[name] for name in names}

    def _references(self, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> dict[str, float]:
        """The baseline gives every row the mean label."""
        if not len(outputs):
            return dict.fromkeys(["baseline_logloss", "mean_score", "mean_label"], math.nan)
        score, rate = (float(np.average(each, weights=weights)) for each in (sigmoid(outputs), labels))
        entropy = sum((-share * math.log(share) for share in (rate, 1 - rate) if share > 0), 0.0)
        return {"baseline_logloss": entropy, "mean_score": score, "mean_label": rate}

    def decode(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        by_label = np.ascontiguousarray(outputs.reshape(len(outputs), len(self.labels)).T, np.float64)
        return dict(zip(self.schema.names, sigmoid(by_label), strict=True))


def _settle_label(file: str, sample: ColumnSample, positive: str | None) -> Label:
    counts = pc.value_counts(_lower_case(sample.cells)).to_pylist()
    values = {each["values"]: each["counts"] for each in counts if each["values"] not in MISSING}
    if positive and len(values) == 1 and not sample.mostly_numbers:  # as in click and none
        values |= {each["values"]: each["counts"] for each in counts if each["values"] == "none"}
    if not positive:
        _check_usual(file, sample, values)
        return Label(sample.name)
    wanted = _lower_case(pa.array([positive]))[0].as_py()
    threshold = _THRESHOLD.fullmatch(wanted) if sample.mostly_numbers else None
    if threshold and (threshold[1] or len(values) > 2):
        return Label(sample.name, threshold[1] or ">=", threshold[2])
    if threshold and len(values) == 1:
        if _as_number(next(iter(values))) < float(threshold[2]):
            return Label(sample.name, ">=", threshold[2])
        raise JaglineError(
            f"{file}: {sample.name} is {_listed(values)} in all the first rows, so --positive {wanted} could be a "
            f"class or a threshold; pass --positive '={wanted}' or --positive '>={wanted}'"
        )
    wanted = wanted if wanted in values else wanted.removeprefix("=")
    if wanted not in values and len(values) > 1:
        raise JaglineError(f"--positive {positive} is none of the values of {sample.name} in {file}: {_listed(values)}")
    others = [value for value in values if value != wanted]
    return Label(sample.name, "=", wanted, others[0] if len(values) == 2 else None)


def _check_usual(file: str, sample: ColumnSample, values: dict[str, int]) -> None:
    """A stray cell is a bad row, and is reported with its line. Many of them are the column's own way."""
    if {"-1", "0", "1"} <= values.keys():
        raise JaglineError(
            f"{file}: {sample.name} holds -1, 0 and 1, but a label has two; use 0/1 or -1/1, or pass --positive 1"
        )
    unusual = sum(count for value, count in values.items() if not _is_usual(value))
    if (unusual > 1 and unusual > 0.1 * sum(values.values())) or 0 < unusual == sum(values.values()):
        middle = sorted(values, key=_as_number)[len(values) // 2]
        example = middle if sample.mostly_numbers else min(values, key=values.__getitem__)
        remedy = "the least value" if sample.mostly_numbers and len(values) > 2 else "the value"
        raise JaglineError(
            f"{file}: the label {sample.name} holds {_listed(values)}, and not 0/1, true/false, yes/no or shares from "
            f"0 to 1. Name {remedy} that counts as positive with --positive, such as --positive {shown(example)}"
        )


def _among(chunk: Chunk, name: str, words: tuple[str | None, ...]) -> np.ndarray:
    return pc.is_in(_lower_case(chunk.text(name)), pa.array(words, pa.string())).to_numpy(zero_copy_only=False)


def _lower_case(cells: pa.Array) -> pa.Array:
    return pc.utf8_lower(as_ids(cells))


def _is_usual(value: str) -> bool:
    return value in (*YES, *NO) or _as_number(value) == -1 or 0 <= _as_number(value) <= 1


def _as_number(value: str) -> float:
    try:
        return float(value.replace(",", "."))
    except ValueError:
        return -np.inf


def _listed(values: dict[str, int]) -> str:
    more = f" and {len(values) - _VALUES_SHOWN:,} more" if len(values) > _VALUES_SHOWN else ""
    return ", ".join(map(shown, sorted(values)[:_VALUES_SHOWN])) + more


def _on_all_rows(score: float, kept: Any, count: int) -> float:
    """A score of the `kept` rows, on which the others of `count` have no influence."""
    if not isinstance(score, Estimate):
        return score

    def influence() -> np.ndarray:
        (whole := np.zeros(count))[kept] = score.influence()
        return whole

    return Estimate(score, influence, score.best)


def _label_weights(labels: Tensor, weights: Tensor | None) -> Tensor:
    """A weight for each label of each row: 0 where it is missing."""
    given = (~labels.isnan()).to(labels.dtype)
    if weights is None:
        return given
    return given * (weights if weights.ndim == labels.ndim else weights[:, None])


def sigmoid(logits: Any) -> np.ndarray:
    """In float64, of an array or a tensor."""
    return 1 / (1 + np.exp(np.minimum(-np.asarray(logits), 700, dtype=np.float64)))  # which cannot overflow
