"""`--task binary`: a label that is yes or no, such as a click."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._samples import ColumnSample
from jagline.features._targets._label import Label, as_number, listed
from jagline.formats._cells import MISSING, as_ids, shown
from jagline.formats._chunk import NO, YES, Chunk
from jagline.util._auc import auc, group_auc
from jagline.util._blocks import GrowingArray, blocks
from jagline.util._errors import JaglineError
from jagline.util._estimates import Estimate
from jagline.util._messages import say
from jagline.util._scored import Block, Scored

if TYPE_CHECKING:
    from torch import Tensor

_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
_THRESHOLD = re.compile(r"(>=|>|<=|<)?\s*(-?[0-9]+\.?[0-9]*)")
_CALIBRATION_BINS = 10
_MOST_CLASSES_ADVISED = 50
_MILD_SAMPLING = 0.125  # above this rate
_CLEARLY_LIKELIER = 5  # the logarithm of a ratio of likelihoods


@dataclass(frozen=True, kw_only=True)
class Binary(Label):
    """A model's output is a logit.

    Args:
        test: How a cell is compared with `positive`: `=`, `>=`, `>`, `<=` or `<`. None for 0/1, yes/no and the like.
        negative: With `=`, the other value if training had just two. Any third is then a bad row.
        shares: Any number from 0 to 1 is a label.
    """

    test: str | None = None
    positive: str | None = None
    negative: str | None = None
    shares: bool = True

    kind, criterion, headline = "binary", "logloss", "auc"
    signals_are_shares = True

    @classmethod
    def settle(cls, file: str, sample: ColumnSample, positive: str | None) -> Self:
        test, positive, negative = _rule(file, sample, positive)
        return cls(name=sample.name, test=test, positive=positive, negative=negative)

    def parse(self, chunk: Chunk, name: str) -> np.ndarray:
        if not self.shares:
            return chunk.labels(name)
        values, unreadable, ambiguous = chunk.parse_numbers(name)
        missing = np.isnan(values) & ~unreadable & ~ambiguous
        if self.test is None:
            labels = np.where(values == -1, 0, np.where((values >= 0) & (values <= 1), values, np.nan))
            if unreadable.any():
                labels = np.where(unreadable, yes_or_no(chunk, name), labels)
            wanted = "a label is 0/1, -1/1, true/false, yes/no or a share from 0 to 1"
            wanted += " (for others, pass --task regression or classes, or --positive)"
        elif self.test == "=":
            positive = _among(chunk, name, (self.positive,))
            known = ~missing if self.negative is None else _among(chunk, name, (self.negative,))
            labels = np.where(positive | known, positive, np.nan)
            wanted = f"the training labels are {self.positive!r} and {self.negative or 'others'!r}"
        else:
            labels = np.where(np.isnan(values), np.nan, _COMPARISONS[self.test](values, float(self.positive or 0)))
            wanted = "--positive compares numbers"
        bad = np.isnan(labels) & ~missing
        are_grades = self.test is None and np.count_nonzero(bad & (values > 1)) > 1
        chunk.reject(bad, lambda row: f"{chunk.describe_cell(name, row)}, but {wanted}", skippable=not are_grades)
        return labels.astype(np.float32)

    def loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None, batch: Mapping[str, Any]) -> Tensor:
        """It also takes several binary labels side by side."""
        from torch.nn import functional

        labels = labels.float().expand_as(outputs)
        return functional.binary_cross_entropy_with_logits(outputs, labels, weights, reduction="sum")

    def start(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        rate = (labels @ weights + 1) / (weights.sum() + 2)  # smoothed, so that it is neither 0 nor 1
        return np.log([rate / (1 - rate)])

    def signals(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, None].astype(np.float32)

    def outcomes(self, labels: np.ndarray) -> dict[str, np.ndarray]:
        return {self.name: labels}

    def scores(self, rows: Scored) -> dict[str, float]:
        if not rows.are_numbers:
            names = ["auc", "logloss", *([] if rows.groups is None else ["gauc"]), "calibration_error"]
            return dict.fromkeys(names, Estimate.unknown())
        logloss = rows.mean(lambda block: np.logaddexp(0, block.outputs) - block.labels * block.outputs, best=0)
        by_group = {} if rows.groups is None else {"gauc": group_auc(rows)}
        return {"auc": auc(rows), "logloss": logloss, **by_group, "calibration_error": _calibration_error(rows)}

    def references(self, rows: Scored) -> dict[str, float]:
        """The baseline gives every row the mean label."""
        if not len(rows.places):
            return dict.fromkeys(["baseline_logloss", "mean_score", "mean_label"], math.nan)
        score, rate = rows.mean(lambda block: sigmoid(block.outputs)), rows.mean(lambda block: block.labels)
        entropy = sum((-share * math.log(share) for share in (rate, 1 - rate) if share > 0), 0.0)
        return {"baseline_logloss": entropy, "mean_score": float(score), "mean_label": float(rate)}

    def validation_warning(self, labels: np.ndarray) -> str | None:
        if (labels > 0).any() and (labels < 1).any():
            return None
        cause = (
            f"every validation row has the same {self.name}" if len(labels) else f"no validation row has {self.name}"
        )
        return f"{cause}, so it has no AUC; give rows of both classes"

    def decode(self, outputs: np.ndarray) -> list[Any]:
        return [sigmoid(outputs)]

    def decode_tensor(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def describe(self) -> str:
        return self.name if self.test is None else f"{self.name} (positive if {self.test} {self.positive})"


def look_sampled(rows: Scored, rate: float) -> bool:
    """Whether the labels are clearly likelier if only `rate` of the negatives were kept. The logits are for all.

    Mild sampling looks like a day with more positives, so such rows keep the meaning that the manual gives them.
    """

    def gain(block: Block) -> float:
        whole, sampled = block.outputs, block.outputs - math.log(rate)
        return block.weights @ (block.labels * (sampled - whole) - np.logaddexp(0, sampled) + np.logaddexp(0, whole))

    rows = rows.counted()
    is_likelier = bool(rows.total(gain) * len(rows.places) > _CLEARLY_LIKELIER * rows.weight)
    if is_likelier and rate > _MILD_SAMPLING:
        say(
            "warning: these rows have as many positives as the sampled log, and are scored as unsampled. If they were "
            "sampled too, give them to --train: the rows that it holds out are weighted"
        )
    return is_likelier and rate <= _MILD_SAMPLING


def _calibration_error(rows: Scored) -> Estimate:
    """Most click scores lie near 0, so the bins hold equal counts."""
    ordered = GrowingArray()
    for block in blocks(rows.places):
        ordered.add(rows.outputs[block])
    (logits := ordered.array()).sort()
    ranks = (len(logits) - 1) * (np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS)
    lower, upper = (sigmoid(logits[rounded(ranks).astype(int)]) for rounded in (np.floor, np.ceil))
    edges = lower + (upper - lower) * (ranks % 1)

    def binned(block: Block) -> tuple[np.ndarray, np.ndarray]:
        return np.searchsorted(edges, chances := sigmoid(block.outputs)), chances - block.labels

    def sums(block: Block) -> np.ndarray:
        bins, errors = binned(block)
        return np.bincount(bins, block.weights * errors, _CALIBRATION_BINS)

    def signed(block: Block) -> np.ndarray:
        bins, errors = binned(block)
        return signs[bins] * errors

    signs = np.sign(rows.total(sums))  # so that each bin's error counts as positive
    return rows.mean(signed, best=0)


def _rule(file: str, sample: ColumnSample, positive: str | None) -> tuple[str | None, str | None, str | None]:
    """`Binary`'s test, positive and negative."""
    counts = pc.value_counts(_lower_case(sample.cells)).to_pylist()
    values = {each["values"]: each["counts"] for each in counts if each["values"] not in MISSING}
    if positive and len(values) == 1 and not sample.mostly_numbers:  # as in click and none
        values |= {each["values"]: each["counts"] for each in counts if each["values"] == "none"}
    if not positive:
        _check_usual(file, sample, values)
        return None, None, None
    wanted = _lower_case(pa.array([positive]))[0].as_py()
    threshold = _THRESHOLD.fullmatch(wanted) if sample.mostly_numbers else None
    if threshold and (threshold[1] or len(values) > 2):
        return threshold[1] or ">=", threshold[2], None
    if threshold and len(values) == 1:
        if as_number(next(iter(values))) < float(threshold[2]):
            return ">=", threshold[2], None
        raise JaglineError(
            f"{file}: {sample.name} is {listed(values)} in all the first rows, so --positive {wanted} could be a "
            f"class or a threshold; pass --positive '={wanted}' or --positive '>={wanted}'"
        )
    wanted = wanted if wanted in values else wanted.removeprefix("=")
    if wanted not in values and len(values) > 1:
        raise JaglineError(f"--positive {positive} is none of the values of {sample.name} in {file}: {listed(values)}")
    others = [value for value in values if value != wanted]
    return "=", wanted, others[0] if len(values) == 2 else None


def _check_usual(file: str, sample: ColumnSample, values: dict[str, int]) -> None:
    """A stray cell is a bad row, and is reported with its line. Many of them are the column's own way."""
    if {"-1", "0", "1"} <= values.keys():
        raise JaglineError(
            f"{file}: {sample.name} holds -1, 0 and 1, but a binary label has two; use 0/1 or -1/1, or pass "
            "--positive 1 or --task classes"
        )
    unusual = sum(count for value, count in values.items() if not _is_usual(value))
    if (unusual > 1 and unusual > 0.1 * sum(values.values())) or 0 < unusual == sum(values.values()):
        middle = sorted(values, key=as_number)[len(values) // 2]
        example = middle if sample.mostly_numbers else min(values, key=values.__getitem__)
        remedy = "the least value" if sample.mostly_numbers and len(values) > 2 else "the value"
        tasks = ["--task regression to predict its number"] * sample.mostly_numbers
        tasks += ["--task classes to predict its class"] * (len(values) <= _MOST_CLASSES_ADVISED or not tasks)
        raise JaglineError(
            f"{file}: the label {sample.name} holds {listed(values)}, and not 0/1, true/false, yes/no or shares from "
            f"0 to 1. Pass {', or '.join(tasks)}. For yes or no, name {remedy} that counts as positive with "
            f"--positive, such as --positive {shown(example)}"
        )


def yes_or_no(chunk: Chunk, name: str) -> np.ndarray:
    """1 for a word such as true or yes, 0 for its opposite, and NaN for any other cell."""
    return np.where(_among(chunk, name, YES), 1, np.where(_among(chunk, name, NO), 0, np.nan))


def _among(chunk: Chunk, name: str, words: tuple[str | None, ...]) -> np.ndarray:
    return pc.is_in(_lower_case(chunk.text(name)), pa.array(words, pa.string())).to_numpy(zero_copy_only=False)


def _lower_case(cells: pa.Array) -> pa.Array:
    return pc.utf8_lower(as_ids(cells))


def _is_usual(value: str) -> bool:
    return value in (*YES, *NO) or as_number(value) == -1 or 0 <= as_number(value) <= 1


def sigmoid(logits: Any) -> np.ndarray:
    """In float64, of an array or a tensor."""
    return 1 / (1 + np.exp(np.minimum(-np.asarray(logits), 700, dtype=np.float64)))  # which cannot overflow
