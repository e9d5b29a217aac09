"""`--task classes`: a label that is one of several classes, as text or numbers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._samples import ColumnSample
from jagline.features._spelling import Spelling, are_short_codes
from jagline.features._targets._label import Label, as_number, listed
from jagline.formats._cells import shown
from jagline.formats._chunk import Chunk
from jagline.util._errors import JaglineError
from jagline.util._estimates import Estimate
from jagline.util._scored import Scored

if TYPE_CHECKING:
    from torch import Tensor

MOST_CLASSES = 1000
UNKNOWN_CLASS = -1
_COMMONEST = 10
_BLOCK_ROWS = 4096
_FEW_CLASSES = 50  # so many are taken even if most of them have a single row
_LARGEST_LOSS = -math.log(np.finfo(np.float64).eps)  # of one row, as in scikit-learn


class _ClassCounts:
    """Each class's weight in the training rows. Too many classes are refused as soon as they show."""

    def __init__(self, name: str) -> None:
        self._name, self.weights = name, Counter[str]()

    def add(self, cells: pa.Array, weights: np.ndarray) -> None:
        coded = cells.dictionary_encode()
        sums = np.bincount(coded.indices.to_numpy(), weights, len(coded.dictionary))
        self._add(dict(zip(coded.dictionary.to_pylist(), sums.tolist(), strict=True)))

    def merge(self, other: _ClassCounts) -> None:
        self._add(other.weights)

    def _add(self, weights: Mapping[str, float]) -> None:
        self.weights.update({name: weight for name, weight in weights.items() if name})
        if len(self.weights) > MOST_CLASSES:
            raise _too_many(self._name, list(self.weights), f"over {MOST_CLASSES:,} values, which is the limit")


@dataclass(frozen=True, kw_only=True)
class Classes(Label):
    """A model gives a logit for each class. An encoded label is its class's place, or -1 for one that training lacked.

    Args:
        classes: Numbers in their order, and then text in its own.
        commonest: The places of at most ten classes, the commonest first.
    """

    classes: tuple[str, ...] = ()
    commonest: tuple[int, ...] = ()
    spelling: Spelling = Spelling()

    kind, criterion, headline = "classes", "logloss", "accuracy"
    signals_are_shares = True

    @classmethod
    def settle(cls, file: str, sample: ColumnSample, positive: str | None) -> Self:
        values = sample.distinct.to_pylist()
        if len(values) > max(_FEW_CLASSES, len(sample.cells) / 2):
            found = f"{len(values):,} values in its first {len(sample.cells):,} rows, too many to learn"
            raise _too_many(sample.name, values, found)
        spelling = Spelling.of(sample.rows, sample.whole_column)
        if spelling.flags:  # in a sorted file, F may be followed by M and N
            later = [pc.unique(cells) for cells in sample.whole_column()]
            spelling = Spelling.of(pa.concat_arrays([sample.distinct, *later]))
        if len(sample.words):  # None is a class beside Mild and Severe, and so is NA beside EU
            meant = ("None", "NA") if are_short_codes(set(values)) else ("None",)
            spelling = replace(spelling, nulls=tuple(word for word in spelling.nulls if word not in meant))
        return cls(name=sample.name, spelling=spelling)

    def parse(self, chunk: Chunk, name: str) -> pa.Array:
        return self.spelling.ids(chunk, name)

    def reject_unlearnable(self, chunk: Chunk, name: str, cells: Any) -> None:
        if self.classes:
            chunk.reject(
                self.encode(cells) == UNKNOWN_CLASS,
                lambda row: (
                    f"{chunk.describe_cell(name, row)}, but this model's classes were settled when it was first "
                    f"trained: {listed(self.classes)}. {self.START_ANEW}"
                ),
                skippable=False,
            )

    def tally(self) -> _ClassCounts:
        return _ClassCounts(self.name)

    def fit(self, tally: _ClassCounts) -> Self:
        classes = sorted(tally.weights, key=lambda name: (as_number(name, otherwise=math.inf), name))
        if len(classes) < 2:
            raise JaglineError(
                f"--task classes needs two classes or more, but the training rows' {self.name} holds "
                f"{listed(classes) or 'none'}; check --label and the rows"
            )
        weights = np.array([tally.weights[name] for name in classes], np.float32)
        commonest = np.argsort(-weights, kind="stable")[: min(_COMMONEST, np.count_nonzero(weights))]
        return replace(self, classes=tuple(classes), commonest=tuple(commonest.tolist()))

    def encode(self, cells: Any) -> np.ndarray:
        places = pc.index_in(cells, pa.array([*self.classes, ""])).fill_null(UNKNOWN_CLASS).to_numpy()
        return np.where(places == len(self.classes), np.nan, places).astype(np.float32)

    @property
    def width(self) -> int:
        return len(self.classes)

    def loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None, batch: Mapping[str, Any]) -> Tensor:
        places = labels.long().clamp(min=0).expand(-1, outputs.shape[1], 1)
        counted = labels != UNKNOWN_CLASS
        return -(outputs.log_softmax(2).gather(2, places) * (counted if weights is None else counted * weights)).sum()

    def start(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        logits = np.log(self._weights_by_class(labels, weights)[1:] + 1)  # smoothed, so that no class is ruled out
        return logits - logits.mean()

    def signals(self, labels: np.ndarray) -> np.ndarray:
        column = labels[:, None]
        return np.where(np.isnan(column), np.nan, column == np.array(self.commonest)).astype(np.float32)

    def outcomes(self, labels: np.ndarray) -> dict[str, np.ndarray]:
        return {f"{self.name} {shown(self.classes[place])}": labels == place for place in self.commonest}

    def condensed(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """[rows, 2]: the confidence, which is negative where the chosen class is wrong, and the loss.

        A class that training lacked has the probability 0, so its rows count as wrong.
        """
        sums = _log_sums(outputs)
        own = outputs[np.arange(len(labels)), np.nan_to_num(labels).astype(np.int64)] - sums
        losses = np.where(labels == UNKNOWN_CLASS, _LARGEST_LOSS, np.minimum(-own, _LARGEST_LOSS))
        return np.stack([np.where(outputs.argmax(1) == labels, 1, -1) * np.exp(outputs.max(1) - sums), losses], 1)

    def scores(self, rows: Scored) -> dict[str, float]:
        if not rows.are_numbers:
            return {"accuracy": Estimate.unknown(), "logloss": Estimate.unknown(0)}
        return {
            "accuracy": rows.mean(lambda block: block.outputs[:, 0] > 0),
            "logloss": rows.mean(lambda block: block.outputs[:, 1], best=0),
        }

    def references(self, rows: Scored) -> dict[str, float]:
        """The baseline gives every row the classes' shares. `mean_score` is the mean confidence."""
        if not len(rows.places):
            return dict.fromkeys(["baseline_accuracy", "baseline_logloss", "mean_score", "unknown_class"], math.nan)
        shares = rows.total(lambda block: self._weights_by_class(block.labels, block.weights)) / rows.weight
        return {
            "baseline_accuracy": float(shares.max()),
            "baseline_logloss": sum((-share * math.log(share) for share in shares.tolist() if share), 0.0),
            "mean_score": float(rows.mean(lambda block: np.abs(block.outputs[:, 0]))),
            "unknown_class": float(shares[0]),
        }

    def validation_warning(self, labels: np.ndarray) -> str | None:
        if not (count := np.count_nonzero(labels == UNKNOWN_CLASS)):
            return None
        return (
            f"{count:,} of {len(labels):,} validation rows have a {self.name} that training lacks, so they count as "
            f"wrong; its classes are {listed(self.classes)}"
        )

    def columns(self, suffix: str) -> dict[str, pa.DataType]:
        return {f"class{suffix}": pa.string()} | {f"score{suffix}_{name}": pa.float64() for name in self.classes}

    def decode(self, outputs: np.ndarray) -> list[Any]:
        chances = np.exp(outputs.T - _log_sums(outputs), order="C")
        return [np.array(self.classes, object)[outputs.argmax(1)], *chances]

    def decode_tensor(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def describe(self) -> str:
        return f"{self.name} ({len(self.classes):,} classes: {listed(self.classes)})"

    def _weights_by_class(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Those of unknown classes come first."""
        return np.bincount(labels.astype(np.int64) - UNKNOWN_CLASS, weights, self.width + 1)


def _log_sums(logits: np.ndarray) -> np.ndarray:
    """Each row's log(sum(exp(logits))) in float64. It goes by blocks, since all the logits may take gigabytes."""
    sums = logits.max(1).astype(np.float64)
    for start in range(0, len(logits), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        sums[rows] += np.log(np.exp(logits[rows] - sums[rows, None]).sum(1))
    return sums


def _too_many(name: str, values: list[str], found: str) -> JaglineError:
    are_numbers = 2 * sum(math.isfinite(as_number(value)) for value in values) > len(values)
    remedy = "If they are amounts, pass --task regression; otherwise join" if are_numbers else "Check --label, or join"
    return JaglineError(f"with --task classes, {name} has {found}. {remedy} the rare ones into one class")
