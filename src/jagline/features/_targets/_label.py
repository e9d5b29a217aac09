"""`Label`: one column to predict. Each `--task` is a subclass, which owns its parsing, loss, metrics and decoding."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from jagline.features._samples import ColumnSample
from jagline.formats._cells import shown
from jagline.formats._chunk import Chunk
from jagline.util._scored import Scored

# Packing and serving need no torch, so it is imported where it is used.
if TYPE_CHECKING:
    from torch import Tensor

TASKS: dict[str, type[Label]] = {}
_VALUES_SHOWN = 6


@dataclass(frozen=True, kw_only=True)
class Label(ABC):
    """Its fields are JSON values, which are saved with the features.

    The numpy methods are given float64 arrays of the rows that have this label: `labels` and `weights` as [rows], and
    `outputs` as [rows] if `width` is 1. Wider outputs are [rows, width], in the model's own type of float.

    Attributes:
        kind: Its name in `--task`.
        criterion: The metric that picks the best checkpoint. `references` gives a `baseline_` for it.
        headline: The metric that reports and comparisons lead with.
        has_unit: Its metrics are in the label's unit, so those of several labels cannot be averaged.
        signals_are_shares: Its `signals` lie from 0 to 1.
    """

    name: str

    kind: ClassVar[str]
    criterion: ClassVar[str]
    headline: ClassVar[str]
    has_unit: ClassVar[bool] = False
    signals_are_shares: ClassVar[bool] = False

    START_ANEW: ClassVar[str] = "Train a new model on rows that include these, or leave them out with --skip-bad-rows"

    def __init_subclass__(cls) -> None:
        TASKS[cls.kind] = cls

    @classmethod
    def settle(cls, file: str, sample: ColumnSample, positive: str | None) -> Self:
        """From the column's first cells. Only a binary label is given the user's `--positive`."""
        return cls(name=sample.name)

    @abstractmethod
    def parse(self, chunk: Chunk, name: str) -> Any:
        """The cells as floats with NaN where one is missing, or as Arrow text. Those that do not fit are rejected."""

    def reject_unlearnable(self, chunk: Chunk, name: str, cells: Any) -> None:  # noqa: B027
        """Reject the training rows whose parsed `cells` lie outside what an earlier run's `fit` has settled."""

    def tally(self) -> Any:
        """What `fit` needs from all the training rows, if anything: it has `add(cells, weights)` and `merge(other)`."""
        return None

    def fit(self, tally: Any) -> Self:
        return self

    def grown(self, tally: Any) -> Self:
        """For a continued run with this `tally`. The model's outputs must keep their meaning."""
        return self

    def encode(self, cells: Any) -> np.ndarray:
        """The labels of a store, from parsed cells."""
        return cells

    @property
    def width(self) -> int:
        """The number of a model's outputs that are for this label."""
        return 1

    @abstractmethod
    def loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None, batch: Mapping[str, Any]) -> Tensor:
        """The sum over the rows and the members of `outputs`, [rows, members, width], in float32.

        `labels` and `weights` are [rows, 1, 1]. A missing label is 0, and weighs 0.
        """

    @abstractmethod
    def start(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The best constant outputs, [width]. There may be no rows."""

    @abstractmethod
    def signals(self, labels: np.ndarray) -> np.ndarray:
        """[rows, signals]: the numbers whose mean for an id tells most about the label. NaN stays NaN."""

    def outcomes(self, labels: np.ndarray) -> dict[str, np.ndarray]:
        """Yes-or-no views of the labels by name, the most telling first, by which leaks and broken days are found."""
        return {f"{self.name} above 0": labels > 0}

    @abstractmethod
    def scores(self, rows: Scored) -> dict[str, float]:
        """The metrics as `Estimate`s, which are NaN without rows. The outputs are `condensed` ones."""

    @abstractmethod
    def references(self, rows: Scored) -> dict[str, float]:
        """What `eval` shows beside the `scores`, such as a baseline."""

    def condensed(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """As much of the outputs, [rows, width], as the metrics need. It is kept for every row until they are known."""
        return outputs[:, 0]

    def validation_warning(self, labels: np.ndarray) -> str | None:
        """What is amiss with the validation rows' labels, if anything."""
        return None

    def columns(self, suffix: str) -> dict[str, pa.DataType]:
        """The columns of its predictions. Among several labels, `suffix` is `_` and its name."""
        return {f"score{suffix}": pa.float64()}

    def decode(self, outputs: np.ndarray) -> list[Any]:
        """The values of `columns`."""
        return [outputs]

    def decode_tensor(self, outputs: Tensor) -> Tensor:
        """The scores of `decode` for an export's graph, [rows, width] in and out."""
        return outputs

    def describe(self) -> str:
        return f"{self.name} ({self.kind})"


def as_number(value: str, otherwise: float = -math.inf) -> float:
    try:
        number = float(value.replace(",", "."))
    except ValueError:
        return otherwise
    return otherwise if math.isnan(number) else number


def listed(values: Collection[str]) -> str:
    """A label's values, for a message."""
    more = f" and {len(values) - _VALUES_SHOWN:,} more" if len(values) > _VALUES_SHOWN else ""
    return ", ".join(map(shown, sorted(values)[:_VALUES_SHOWN])) + more
