"""`Target`: the labels side by side. It hands each one its own outputs, and joins their losses, metrics and scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from jagline.features._options import FeatureOptions, split_names
from jagline.features._samples import ColumnSample
from jagline.features._targets._binary import Binary
from jagline.features._targets._label import TASKS, Label
from jagline.features._targets._ranking import Ranking
from jagline.formats._chunk import Chunk
from jagline.formats._keys import hash_text
from jagline.util._blocks import Places
from jagline.util._errors import JaglineError
from jagline.util._estimates import average
from jagline.util._scored import Scored

if TYPE_CHECKING:
    from torch import Tensor

    from jagline.training._losses import Loss

RELATIVE_ERROR = "relative_error"
_DISTINCT_FLOATS = 1 << 24


@dataclass(frozen=True, kw_only=True)
class Target:
    """One label or several. A batch's `label` is [rows], or [rows, labels] with NaN where one is missing.

    A model's outputs are [rows] if `width` is 1, and otherwise [rows, width].

    Args:
        shift: What decoding adds to the first label's logit: the logarithm of a `negative_rate`.
    """

    labels: tuple[Label, ...]
    shift: float = 0.0

    @classmethod
    def settle(cls, file: str, samples: Sequence[ColumnSample], options: FeatureOptions) -> Self:
        """From the label columns' first cells, and the user's `--task` and `--positive`."""
        count, positive = len(samples), options.positive
        tasks = tasks_of(options.task, count)
        positives = [positive] * count if positive is None or count == 1 else positive.split(",")
        if len(positives) != count:
            raise JaglineError(
                f"--positive needs a value for each of the {count} labels, with commas between; leave a value "
                "empty where a label is 0/1 or not binary, as in --positive 'high,'"
            )
        for task, sample, own in zip(tasks, samples, positives, strict=True):
            if own and task != Binary.kind:
                raise JaglineError(
                    f"--positive makes a label yes or no, but {sample.name} has --task {task}; leave out one of them"
                )
        parts = zip(tasks, samples, positives, strict=True)
        target = cls(labels=tuple(TASKS[task].settle(file, sample, own) for task, sample, own in parts))
        target.check_negative_rate(options.negative_rate)
        return target

    def check_negative_rate(self, rate: float | None) -> None:
        if rate is not None and not isinstance(first := self.labels[0], Binary):
            raise JaglineError(
                f"--negative-rate is for a log that was sampled by its first label, which must be binary, but "
                f"{first.name} has --task {first.kind}; leave it out, and give sampled rows their --weight"
            )

    @property
    def names(self) -> list[str]:
        return [label.name for label in self.labels]

    @property
    def width(self) -> int:
        """The number of a model's outputs for a row."""
        return sum(label.width for label in self.labels)

    @property
    def is_binary(self) -> bool:
        return all(isinstance(label, Binary) for label in self.labels)

    @property
    def whole_groups(self) -> bool:
        """Whether the loss compares the rows of a group, so that no batch or split may divide one."""
        return any(isinstance(label, Ranking) for label in self.labels)

    @property
    def criterion(self) -> str:
        """The metric that picks the best checkpoint."""
        return self.labels[0].criterion if self._are_alike else RELATIVE_ERROR

    @property
    def headline(self) -> str:
        """The metric that reports and comparisons lead with."""
        return self.labels[0].headline if self._are_alike else RELATIVE_ERROR

    @property
    def schema(self) -> pa.Schema:
        """The columns of predictions."""
        return pa.schema(self._columns())

    @property
    def score_type(self) -> str:
        """That of `decode_tensor`. An amount may need more digits than float32 has."""
        return "float64" if any(label.has_unit for label in self.labels) else "float32"

    def columns_by_label(self) -> list[list[str]]:
        """The names in `schema` that each label has."""
        return [list(self._columns_of(label)) for label in self.labels]

    def read(self, chunk: Chunk, names: Sequence[str], *, training: bool) -> dict[str, Any]:
        """The parsed columns, from the chunk's of these names. In `label`, text has a hash; the text stands beside."""
        columns, numbers = {}, []
        for place, (name, label) in enumerate(zip(names, self.labels, strict=True)):
            cells = label.parse(chunk, name)
            if training:
                label.reject_unlearnable(chunk, name, cells)
            if isinstance(cells, pa.Array):
                columns[f"label {place}"], keys = cells, hash_text(cells, empty=0)
                cells = np.where(keys == 0, np.nan, keys % _DISTINCT_FLOATS).astype(np.float32)
            numbers.append(cells)
        if len(numbers) == 1:
            chunk.reject(
                np.isnan(numbers[0]), lambda row: f"{chunk.describe_cell(names[0], row)}, but a label is needed"
            )
        else:
            chunk.reject(np.logical_and.reduce(np.isnan(numbers)), lambda row: f"none of {', '.join(names)} is given")
        return columns | {"label": _side_by_side(numbers)}

    def cells(self, rows: pa.RecordBatch) -> list[Any]:
        """Each label's cells in parsed rows, as its `parse` gave them."""
        column, names = rows["label"], rows.schema.names
        matrix = (column.flatten() if len(self.labels) > 1 else column).to_numpy().reshape(-1, len(self.labels))
        return [rows[text] if (text := f"label {place}") in names else own for place, own in enumerate(matrix.T)]

    def fitted(self, tallies: Sequence[Any]) -> Self:
        """With what the labels learn from their `tallies` of all the training rows."""
        fitted = replace(self, labels=tuple(label.fit(own) for label, own in zip(self.labels, tallies, strict=True)))
        if len(fitted._columns()) < sum(len(label.columns("")) for label in fitted.labels):
            raise JaglineError(f"two of the labels {', '.join(self.names)} would name a score alike; rename one")
        return fitted

    def grown(self, tallies: Sequence[Any]) -> Self:
        """As `fitted`, for a continued run."""
        return replace(self, labels=tuple(label.grown(own) for label, own in zip(self.labels, tallies, strict=True)))

    def encode(self, rows: pa.RecordBatch) -> Any:
        """The column `label` of a store, from parsed rows."""
        if self.is_binary:
            return rows["label"]
        return _side_by_side([label.encode(own) for label, own in zip(self.labels, self.cells(rows), strict=True)])

    def loss(self, outputs: Tensor, batch: Mapping[str, Any]) -> Loss:
        """For `fit`: the mean over all the labels that are given, with the rows' weights.

        An ensemble's outputs, [rows, members, width], give the mean of its members' losses.
        """
        from jagline.training._losses import Loss

        labels = batch["label"]
        weights: Any = batch.get("weight")
        rows, members = len(labels), outputs.shape[1] if outputs.ndim == 3 else 1
        if outputs.numel() != rows * members * self.width:
            raise JaglineError(
                f"the model must give {self.width} outputs for each row, as features.target.width says, and gives "
                f"the shape {list(outputs.shape)} for {rows} rows"
            )
        outputs, labels = outputs.float().reshape(rows, members, self.width), labels.reshape(rows, 1, len(self.labels))
        if weights is not None:
            weights = weights.float().reshape(rows, 1, 1 if weights.ndim == 1 else len(self.labels))
        if len(self.labels) > 1:
            given = (~labels.isnan()).float()
            labels, weights = labels.nan_to_num(), given if weights is None else given * weights
        if len(self.labels) == 1 or self.is_binary:  # binary labels share one operation
            total = self.labels[0].loss(outputs, labels, weights, batch)
        else:
            widths = [label.width for label in self.labels]
            parts = zip(self.labels, outputs.split(widths, 2), labels.split(1, 2), weights.split(1, 2), strict=True)
            totals = [label.loss(own, truth, weight, batch) for label, own, truth, weight in parts]
            total = sum(totals[1:], totals[0])
        return Loss(total if members == 1 else total / members, rows if weights is None else weights.sum())

    def start(self, labels: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """The best constant outputs, [width], for a model's bias. A weight of 1 counts as one row."""
        parts = self._by_label(labels, weights)
        return np.concatenate([label.start(own, weight) for label, _, own, weight in parts])

    def signals(self, labels: np.ndarray) -> np.ndarray:
        """[rows, signals]: the numbers whose mean for an id tells most about the labels; NaN where one is missing."""
        columns = np.asarray(labels).reshape(len(labels), len(self.labels)).T
        return np.concatenate([label.signals(own) for label, own in zip(self.labels, columns, strict=True)], axis=1)

    @property
    def signals_are_shares(self) -> np.ndarray:
        """For each of the `signals`, whether it lies from 0 to 1. The others are standardised."""
        counts = [label.signals(np.empty(0)).shape[1] for label in self.labels]
        return np.repeat([label.signals_are_shares for label in self.labels], counts)

    def outcomes(self, labels: np.ndarray) -> Iterator[tuple[Label, np.ndarray, dict[str, np.ndarray]]]:
        """For labels as [rows, labels]: each one, a mask of the rows that have it, and its outcomes in those rows."""
        for label, own in zip(self.labels, labels.T, strict=True):
            yield label, (known := ~np.isnan(own)), label.outcomes(own[known])

    def metrics(self, outputs: Tensor, columns: Mapping[str, Any]) -> dict[str, float]:
        """For `fit`. With several labels: scores of them all, then each one's, as `auc_click`."""
        given, outputs = list(columns), outputs if outputs.itemsize > 2 else outputs.float()
        arrays: Any = {name: np.asarray(columns[name]) for name in ("label", "weight", "group") if name in given}
        scores = self._evaluate(outputs.numpy(), arrays.get, with_references=False)
        return {name: float(score) for name, score in scores.items()}

    def decode(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """The columns of `schema`, from a model's outputs."""
        first, *others = self._split(outputs)
        parts = zip(self.labels, [first + self.shift if self.shift else first, *others], strict=True)
        return dict(zip(self._columns(), (each for label, own in parts for each in label.decode(own)), strict=True))

    def decode_tensor(self, outputs: Tensor) -> Tensor:
        """The scores of `decode` in the shape of the outputs, for an export's graph."""
        import torch

        if self.shift:
            outputs = outputs + self.shift * (torch.arange(self.width, device=outputs.device) == 0)
        if len(self.labels) == 1 or self.is_binary:
            return self.labels[0].decode_tensor(outputs)
        parts = zip(self.labels, outputs.split([label.width for label in self.labels], 1), strict=True)
        return torch.cat([label.decode_tensor(own).to(getattr(torch, self.score_type)) for label, own in parts], 1)

    def _evaluate(
        self, outputs: np.ndarray, column: Callable[[str], Any], *, with_references: bool = True
    ) -> dict[str, float]:
        """`metrics` in numpy, as `Estimate`s. `column` gives `label`, and `weight` and `group` or else None."""
        columns = {name: column(name) for name in ("weight", "group")} | self._condensed(outputs, column("label"))
        return self._scores(columns, range(len(outputs)), with_references=with_references)

    def _condensed(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        """What `_scores` needs of the outputs and the labels. Those of several batches can be joined."""
        matrix = np.asarray(labels).reshape(len(labels), len(self.labels))
        each = enumerate(zip(self.labels, self._split(outputs, widened=False), matrix.T, strict=True))
        return {"label": matrix} | {
            f"outputs {place}": label.condensed(own, truth) for place, (label, own, truth) in each
        }

    def _scores(self, columns: Mapping[str, Any], places: Places, *, with_references: bool = True) -> dict[str, float]:
        """`_evaluate` for the rows at `places` of `_condensed` columns, which may be joined by `weight` and `group`."""
        weights, each, errors = columns.get("weight"), [], []
        for place, label in enumerate(self.labels):
            own = weights if weights is None or weights.ndim == 1 else weights[:, place]
            rows = Scored(columns[f"outputs {place}"], columns["label"][:, place], own, columns.get("group"), places)
            rows = rows.counted()
            scores = label.scores(rows)
            references = label.references(rows) if with_references or not self._are_alike else {}
            if not self._are_alike:
                errors.append(_relative(scores[label.criterion], references[f"baseline_{label.criterion}"]))
            each.append(scores | (references if with_references else {}))
        if len(each) == 1:
            return each[0]
        if self._are_alike:
            joint = {metric: average([scores[metric] for scores in each]) for metric in each[0]}
        else:
            joint = {RELATIVE_ERROR: average(errors)}
        pairs = zip(self.names, each, strict=True)
        return joint | {f"{metric}_{name}": score for name, scores in pairs for metric, score in scores.items()}

    @property
    def _are_alike(self) -> bool:
        """Whether the labels' metrics can be averaged."""
        first, *others = self.labels
        return all(label.kind == first.kind and not label.has_unit for label in others)

    def _columns(self) -> dict[str, pa.DataType]:
        return {name: kind for label in self.labels for name, kind in self._columns_of(label).items()}

    def _columns_of(self, label: Label) -> dict[str, pa.DataType]:
        return label.columns(f"_{label.name}" if len(self.labels) > 1 else "")

    def _split(self, outputs: np.ndarray, *, widened: bool = True) -> Iterator[np.ndarray]:
        """Each label's outputs: as `decode` takes them, or else as they are."""
        matrix, start = np.asarray(outputs).reshape(len(outputs), self.width), 0
        for label in self.labels:
            own, start = matrix[:, start : start + label.width], start + label.width
            yield own[:, 0].astype(np.float64) if label.width == 1 and widened else own

    def _by_label(self, labels: Any, weights: Any) -> Iterator[tuple[Label, Any, np.ndarray, np.ndarray]]:
        """Each label, the index of the rows that have it and weigh something, and their labels and weights."""
        matrix = np.asarray(labels, np.float64).reshape(len(labels), len(self.labels))
        weights = np.ones(len(matrix)) if weights is None else np.asarray(weights, np.float64)
        weights = ~np.isnan(matrix) * (weights[:, None] if weights.ndim == 1 else weights)
        for label, own, weight in zip(self.labels, matrix.T, weights.T, strict=True):
            kept = slice(None) if (weight > 0).all() else weight > 0
            yield label, kept, own[kept], weight[kept]


def tasks_of(task: str | None, labels: int) -> list[str]:
    """The kind of each label, from `--task`."""
    tasks = split_names(task or Binary.kind)
    if len(tasks) not in (1, labels):
        raise JaglineError(
            f"--task {task} names {len(tasks)} tasks, but --label names {labels}; give one task, or one for each label"
        )
    return tasks * (labels // len(tasks))


def _side_by_side(columns: list[np.ndarray]) -> Any:
    if len(columns) == 1:
        return columns[0]
    return pa.FixedSizeListArray.from_arrays(np.stack(columns, axis=1).ravel(), len(columns))


def _relative(score: Any, baseline: float) -> float:
    """How far a score is from the best there is, as a share of how far its baseline is."""
    if not (gap := baseline - score.best):
        return math.nan
    return score.changed((score - score.best) / gap, 1 / gap, best=0)
