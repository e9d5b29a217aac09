"""Scores that know their sampling error, and 95% intervals from it.

A row's *influence* on a score is about how far the score would fall if that row were left out. The influences sum to
zero, and their spread over independent units, rows or groups of rows, is the score's standard error. That is the
jackknife, in one pass. The influences on a difference of two scores are the differences of theirs, which pairs them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

# Student's t at 97.5%, as a series in 1 / degrees of freedom. Its last term makes it exact for one degree.
_T_SERIES = (1.95996, 2.37227, 2.82250, 2.55585, 1.58953, 1.40609)
_NUDGE = 1e-6


class Estimate(float):
    """A score on some rows.

    Args:
        influence: Gives each row's. It is called only if an interval is wanted.
        best: The score of a perfect model: 0 for a loss, and otherwise the highest there is.
    """

    influence: Callable[[], np.ndarray]
    best: float

    def __new__(cls, value: float, influence: Callable[[], np.ndarray], best: float = 1) -> Self:
        estimate = super().__new__(cls, value)
        estimate.influence, estimate.best = influence, best
        return estimate

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def mean_of(values: np.ndarray, weights: np.ndarray | None = None, *, best: float = 1) -> Estimate:
    mean = float(np.average(values, weights=weights))
    return Estimate(
        mean, lambda: (values - mean) * (1 / len(values) if weights is None else weights / weights.sum()), best
    )


def average(scores: Sequence[float]) -> float:
    """The mean of those scores on the same rows that are not NaN."""
    known: list[Any] = [score for score in scores if not math.isnan(score)]
    mean = sum(known) / len(known) if known else math.nan
    if not (known and isinstance(known[0], Estimate)):
        return mean
    return Estimate(mean, lambda: sum(score.influence() for score in known) / len(known), known[0].best)  # type: ignore[arg-type, return-value]


def of_totals(score: Callable[[np.ndarray], float], counts: np.ndarray) -> Estimate:
    """A score, such as F1, of the sums of `counts`, which is [rows, kinds of count]."""
    totals = counts.sum(0)
    value = score(totals)

    def influence() -> np.ndarray:
        slopes = np.array([score(totals + nudge) - value for nudge in _NUDGE * np.eye(len(totals))]) / _NUDGE
        return (counts - counts.mean(0)) @ slopes

    return Estimate(value, influence)


def difference(new: Estimate, old: Estimate) -> Estimate:
    """`new` minus `old`, which are scores on the same rows."""
    return Estimate(new - old, lambda: new.influence() - old.influence())


def interval(estimate: Estimate, groups: np.ndarray | None = None) -> tuple[float, float]:
    """The 95% interval, or NaNs for under two rows. Rows with the same value in `groups` may be correlated."""
    if math.isnan(estimate) or len(shifts := estimate.influence()) < 2:
        return math.nan, math.nan
    units = float(len(shifts))
    if groups is not None and (groups != groups[0]).any():
        _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        shares = sizes / len(groups)
        shifts = np.bincount(numbers, shifts) / (1 - shares)  # a large group has pulled the score towards its own
        units = 1 / float(shares @ shares)  # a few large groups count as few
    squares = np.square(shifts, dtype=np.float64)
    if not (variance := squares.sum()):
        return float(estimate), float(estimate)
    # Satterthwaite's rule: where a few units make most of the variance, as rare clicks do, it is less certain.
    freedom = max(1, min(units - 1, 2 * variance**2 / (squares @ squares)))
    margin = math.sqrt(variance) * sum(term / freedom**power for power, term in enumerate(_T_SERIES))
    return float(estimate - margin), float(estimate + margin)
