"""Scores that know their sampling error, and 95% intervals from it.

A row's *influence* on a score is about how far the score would fall if that row were left out. The influences sum to
zero, and their spread over independent units, rows or groups of rows, is the score's standard error. That is the
jackknife, in one pass. The influences on a difference of two scores are the differences of theirs, which pairs them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from jagline.util._blocks import Index, blocks, parts, sums_by_key

# Student's t at 97.5%, as a series in 1 / degrees of freedom. Its last term makes it exact for one degree.
_T_SERIES = (1.95996, 2.37227, 2.82250, 2.55585, 1.58953, 1.40609)
_NUDGE = 1e-6


class Estimate(float):
    """A score on some rows.

    Args:
        influence: Gives that of the rows at an index. It is called only if an interval is wanted.
        rows: Their number.
        best: The score of a perfect model: 0 for a loss, and otherwise the highest there is.
    """

    influence: Callable[[Index], np.ndarray]
    rows: int
    best: float

    def __new__(cls, value: float, influence: Callable[[Index], np.ndarray], rows: int, best: float = 1) -> Self:
        estimate = super().__new__(cls, value)
        estimate.influence, estimate.rows, estimate.best = influence, rows, best
        return estimate

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)

    @classmethod
    def unknown(cls, best: float = 1) -> Self:
        return cls(math.nan, np.empty(0).__getitem__, 0, best)

    def changed(self, value: float, slope: float, best: float) -> Self:
        """A function of this score, which has this value and slope here."""
        return type(self)(value, lambda index: self.influence(index) * slope, self.rows, best)


def mean_of(values: np.ndarray, *, best: float = 1) -> Estimate:
    mean = float(np.mean(values))
    return Estimate(mean, lambda index: (values[index] - mean) / len(values), len(values), best)


def average(scores: Sequence[float]) -> float:
    """The mean of those scores on the same rows that are not NaN."""
    known: list[Any] = [score for score in scores if not math.isnan(score)]
    mean = sum(known) / len(known) if known else math.nan
    if not (known and isinstance(known[0], Estimate)):
        return mean

    def influence(index: Index) -> Any:
        return sum(score.influence(index) for score in known) / len(known)

    return Estimate(mean, influence, known[0].rows, known[0].best)


def of_totals(score: Callable[[np.ndarray], float], counts: np.ndarray) -> Estimate:
    """A score, such as F1, of the sums of `counts`, which is [rows, kinds of count]."""
    totals = counts.sum(0)
    value = score(totals)

    def influence(index: Index) -> np.ndarray:
        slopes = np.array([score(totals + nudge) - value for nudge in _NUDGE * np.eye(len(totals))]) / _NUDGE
        return (counts[index] - totals / len(counts)) @ slopes

    return Estimate(value, influence, len(counts))


def difference(new: Estimate, old: Estimate) -> Estimate:
    """`new` minus `old`, which are scores on the same rows."""
    return Estimate(new - old, lambda index: new.influence(index) - old.influence(index), new.rows)


def interval(estimate: Estimate, groups: np.ndarray | None = None) -> tuple[float, float]:
    """The 95% interval, or NaNs for under two rows. Rows with the same value in `groups` may be correlated."""
    if math.isnan(estimate) or estimate.rows < 2:
        return math.nan, math.nan
    variance = fourth_powers = squared_sizes = 0.0
    for shifts, sizes in _units(estimate, groups):
        squares = np.square(shifts, dtype=np.float64)
        variance, fourth_powers = variance + squares.sum(), fourth_powers + squares @ squares
        squared_sizes += sizes @ sizes
    if not variance:
        return float(estimate), float(estimate)
    units = estimate.rows**2 / squared_sizes  # a few large groups count as few
    # Satterthwaite's rule: where a few units make most of the variance, as rare clicks do, it is less certain.
    freedom = max(1, min(units - 1, 2 * variance**2 / fourth_powers))
    margin = math.sqrt(variance) * sum(term / freedom**power for power, term in enumerate(_T_SERIES))
    return float(estimate - margin), float(estimate + margin)


def _units(estimate: Estimate, groups: np.ndarray | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The influences and the sizes of the groups, or else of single rows, some at a time."""

    def of_rows(index: Index) -> tuple[np.ndarray, np.ndarray]:
        return (shifts := estimate.influence(index)), np.ones(len(shifts))

    if groups is None or groups.min() == groups.max():
        yield from map(of_rows, blocks(range(estimate.rows)))
        return
    for part in parts(groups, range(estimate.rows)):
        shifts, sizes = sums_by_key(groups, part, of_rows)[1]
        yield shifts / (1 - sizes / estimate.rows), sizes  # a large group has pulled the score towards its own
