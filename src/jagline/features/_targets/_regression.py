"""`--task regression`: a label that is an amount, such as a price or a watch time. Its mean is predicted."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from jagline.features._samples import ColumnSample
from jagline.features._targets._label import Label, listed
from jagline.formats._chunk import Chunk
from jagline.util._blocks import blocks
from jagline.util._errors import JaglineError
from jagline.util._scored import Block, Scored

_DIGITS = 5

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST = 1e100  # whose square can still be summed
_LONG_TAIL = 0.75  # the deviation over the mean, above which labels that are never negative get the log link
_HEADROOM = 2  # with the log link, no prediction is above this many times the largest label
_LOWEST_OUTPUT = -30
_MOST_MEAN_ROOT = 0.99  # the loss is divided by what this leaves to 1
_WIDEST_SIGNAL = 4


class Moments:
    """The labels' weighted mean and variance, which stay exact far from 0, and their range."""

    def __init__(self) -> None:
        self.weight = self.mean = self.squares = self.roots = 0.0
        self.lowest, self.highest = math.inf, -math.inf

    def add(self, cells: np.ndarray, weights: np.ndarray) -> None:
        if (kept := ~np.isnan(cells) & (weights > 0)).any():
            cells, weights, new = cells[kept].astype(float), weights[kept].astype(float), Moments()
            new.weight, new.mean = weights.sum(), cells[0] + np.average(cells - cells[0], weights=weights)
            new.squares, new.roots = (weights * (cells - new.mean) ** 2).sum(), (weights * np.abs(cells) ** 0.5).sum()
            new.lowest, new.highest = cells.min(), cells.max()
            self.merge(new)

    def merge(self, other: Moments) -> None:
        if other.weight:
            share, gap = other.weight / (self.weight + other.weight), other.mean - self.mean
            self.squares += other.squares + gap**2 * self.weight * share
            self.weight += other.weight
            self.mean += gap * share
            self.roots += other.roots
            self.lowest, self.highest = min(self.lowest, other.lowest), max(self.highest, other.highest)

    def standard(self) -> tuple[float, float]:
        """The mean and the deviation to standardise by. A constant gets a deviation that is small beside it."""
        deviation = rounded(math.sqrt(self.squares / (self.weight or 1)) or 1e-3 * (abs(self.mean) or 1))
        return round(float(self.mean), _DIGITS - math.floor(math.log10(deviation))), deviation


def rounded(value: float) -> float:
    """So that a fitted number does not depend on the pieces in which the rows were read."""
    return float(f"{value:.{_DIGITS}g}")


@dataclass(frozen=True, kw_only=True)
class Regression(Label):
    """Labels stay in their own unit, as float64: float32 could not tell 1e9 from 1e9 + 1.

    Args:
        link: With `identity`, an output is the standardised label, and the loss is the squared error. With `log`, it
            is the logarithm of the label over its mean, and the loss is Tweedie's deviance with the power 1.5, which
            takes zeros and lets no few large labels drown the others. Both losses are lowest at the true mean.
        mean, deviation, lowest, highest: Of the first run's training labels. Until then, `deviation` is 0.
        mean_root: With `log`, the mean of sqrt(label / mean).
        ceiling: With `log`, the highest prediction. It rises with the labels of continued runs.
        point: As that of a `Number`.
    """

    link: Literal["identity", "log"] = "identity"
    mean: float = 0.0
    deviation: float = 0.0
    lowest: float = 0.0
    highest: float = 0.0
    mean_root: float = 0.0
    ceiling: float = 0.0
    point: str = field(default="", compare=False)

    kind, criterion, headline = "regression", "rmse", "rmse"
    has_unit = True

    @classmethod
    def settle(cls, file: str, sample: ColumnSample, positive: str | None) -> Self:
        if len(sample.words) > max(1, sample.numbers) or (len(sample.words) and not sample.numbers):
            raise JaglineError(
                f"{file}: --task regression predicts a number, but {sample.name} holds "
                f"{listed(set(sample.words.to_pylist()))}. Write amounts as plain numbers or, if these are classes, "
                "pass --task classes"
            )
        return cls(name=sample.name, point=sample.point)

    def parse(self, chunk: Chunk, name: str) -> np.ndarray:
        chunk._require_meaning_of_point(name, self.point)
        values = chunk.numbers(name, remedy="--task regression needs one")
        chunk.reject(
            np.abs(values) > _LARGEST,
            lambda row: f"{chunk.describe_cell(name, row)}, which is too large for --task regression",
        )
        return values

    def reject_unlearnable(self, chunk: Chunk, name: str, cells: Any) -> None:
        if self.link == "log":
            bad, lacked = cells < 0, "negative labels"
        elif self.deviation and self.lowest == self.highest:
            bad, lacked = np.abs(cells - self.lowest) > 0, f"any label but {self.lowest:.10g}"
        else:
            return
        problem = f"this model was first trained without {lacked}, and cannot predict it. {self.START_ANEW}"
        chunk.reject(bad, lambda row: f"{chunk.describe_cell(name, row)}, but {problem}", skippable=False)

    def tally(self) -> Moments:
        return Moments()

    def fit(self, tally: Moments) -> Self:
        mean, deviation = tally.standard()
        lowest, highest = (float(each) if tally.weight else 0.0 for each in (tally.lowest, tally.highest))
        fitted = replace(self, mean=mean, deviation=deviation, lowest=lowest, highest=highest)
        if lowest < 0 or not 0 < _LONG_TAIL * mean < deviation:
            return fitted
        mean_root = rounded(tally.roots / tally.weight / math.sqrt(tally.mean))
        return replace(fitted, link="log", mean_root=min(mean_root, _MOST_MEAN_ROOT)).grown(tally)

    def grown(self, tally: Moments) -> Self:
        ceiling = max(self.ceiling, _HEADROOM * float(tally.highest))
        return replace(self, ceiling=ceiling) if self.link == "log" else self

    def loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None, batch: Mapping[str, Any]) -> Tensor:
        """Half the deviance over that of the training labels' mean, so that the loss starts at 0.5."""
        if self.link == "identity":
            losses, scale = (outputs - ((labels - self.mean) / self.deviation).float()).square(), 0.5
        else:
            # Beyond its bounds an output keeps the gradient that it has there, which stays finite and leads back.
            bounded = outputs + (outputs.clamp(_LOWEST_OUTPUT, self._highest_output) - outputs).detach()
            roots, wanted = (bounded / 2).exp(), (labels / self.mean).float().clamp(min=0).sqrt()
            losses, scale = (roots - wanted).square() / roots, 0.25 / (1 - self.mean_root)
        return (losses if weights is None else losses * weights).sum() * scale

    def start(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The mean, with one more row at the training labels' mean."""
        gap = (labels - self.mean) @ weights / (weights.sum() + 1)
        return np.array([gap / self.deviation if self.link == "identity" else math.log1p(gap / self.mean)])

    def signals(self, labels: np.ndarray) -> np.ndarray:
        if self.link == "identity":
            standard = (labels - self.mean) / self.deviation
        else:
            standard = (np.sqrt(labels.clip(min=0) / self.mean) - self.mean_root) / math.sqrt(1 - self.mean_root**2)
        return standard.clip(-_WIDEST_SIGNAL, _WIDEST_SIGNAL).astype(np.float32)[:, None]

    def outcomes(self, labels: np.ndarray) -> dict[str, np.ndarray]:
        bounds = (self.mean + step * self.deviation for step in (0, -1, 2))
        digits = 2 - math.floor(math.log10(self.deviation))
        inside = (bound for bound in bounds if self.lowest < bound < self.highest)
        return {f"{self.name} above {round(bound, digits):.15g}": labels > bound for bound in inside}

    def scores(self, rows: Scored) -> dict[str, float]:
        def errors(block: Block) -> np.ndarray:
            return np.abs(self.decode(block.outputs)[0] - block.labels)

        rmse = math.sqrt(squared := rows.mean(lambda block: errors(block) ** 2))
        return {"rmse": squared.changed(rmse, 1 / (2 * rmse or 1), best=0), "mae": rows.mean(errors, best=0)}

    def references(self, rows: Scored) -> dict[str, float]:
        """The baseline gives every row the mean label."""
        if not len(rows.places):
            return dict.fromkeys(["baseline_rmse", "mean_score", "mean_label"], math.nan)
        moments = Moments()
        for block in map(rows.take, blocks(rows.places)):
            moments.add(block.labels, block.weights)
        return {
            "baseline_rmse": math.sqrt(moments.squares / moments.weight),
            "mean_score": float(rows.mean(lambda block: self.decode(block.outputs)[0])),
            "mean_label": float(moments.mean),
        }

    def decode(self, outputs: np.ndarray) -> list[Any]:
        if self.link == "identity":
            return [self.mean + self.deviation * outputs]
        return [self.mean * np.exp(np.minimum(outputs, self._highest_output))]

    def decode_tensor(self, outputs: Tensor) -> Tensor:
        import torch

        mean, deviation = (torch.tensor(each, dtype=torch.float64) for each in (self.mean, self.deviation))
        if self.link == "identity":
            return mean + deviation * outputs.double()
        return mean * outputs.clamp(max=self._highest_output).double().exp()

    def describe(self) -> str:
        tail = ", with a long tail" if self.link == "log" else ""
        return f"{self.name} (a number from {self.lowest:.10g} to {self.highest:.10g}{tail})"

    @property
    def _highest_output(self) -> float:
        return math.log(self.ceiling / self.mean)
