"""The choices behind the statistics, each in one function. Only `inputs_from` may depend on a label.

A term is one field or a pair of fields, and a key is one of its values. A single field is a pair with itself.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from jagline.features.kinds import Field, IdField

FOLDS = 10
LEAST_ROWS = 3  # of a key that a model is told of: the mean label of one row is that row's own
_MOST_KEYS, _MOST_SUMS, _MOST_INPUTS = 1 << 22, 1 << 24, 1024
_MOST_SINGLES, _MOST_PAIRED = 64, 10
_MOST_DISTINCT = 0.9  # keys for each row
_MOST_ROWS = 2_000_000
_DAY, _FEWEST_DAYS, _MOST_DAYS, _BLOCKS = 86_400, 8, 64, 32
_ALIKE_BY_CHANCE = 4
_MOST_TURNOVER = 0.2
_SMOOTHING, _COUNT_SCALE = 2, 2


def pays(rows: int) -> bool:
    """Whether the defaults use statistics. In a large log, the ids' own vectors have enough rows to learn from."""
    return rows <= _MOST_ROWS


def most_keys(sums_per_key: int) -> int:
    """The budget of keys, over all terms."""
    return min(_MOST_KEYS, _MOST_SUMS // sums_per_key)


def most_terms(signals: int) -> int:
    """So that the model gets a bounded number of inputs. A key has room for 512 terms."""
    return max(1, _MOST_INPUTS // (1 + signals))


def may_count(field: Field) -> bool:
    """Of a field with one entry in each row."""
    return isinstance(field, IdField)


def fleeting_fields(turnover: Sequence[float]) -> list[int]:
    """The fields to leave out if rows have no times, because later rows often bring new ids.

    Without times, a training row sees its id's later rows too. That a patient came again then gives the label away.
    """
    return [field for field, rate in enumerate(turnover) if rate >= _MOST_TURNOVER]


def candidate_terms(sizes: Mapping[int, int]) -> list[tuple[int, int]]:
    """The terms in the order in which they claim the budget, given each field's number of distinct values."""
    largest = sorted((field for field in sizes if sizes[field] > 1), key=lambda field: -sizes[field])
    return [*((field, field) for field in largest[:_MOST_SINGLES]), *combinations(largest[:_MOST_PAIRED], 2)]


def is_worth_keeping(counts: np.ndarray) -> bool:
    """Of a term whose keys have these counts. A key that is nearly unique is hardly ever met again."""
    return len(counts) > 1 and len(counts) <= _MOST_DISTINCT * counts.sum()


def are_copies(expected: np.ndarray) -> np.ndarray:
    """Whether a row's equals count as its copies, given how many such rows independent columns would give.

    Rows that are alike by chance, as in a table of few values, must see each other, since later rows will see them.
    """
    return expected < _ALIKE_BY_CHANCE


def block_starts(times: np.ndarray, *, calendar: bool) -> np.ndarray:
    """The times at which blocks begin, given a sample of the rows' times: days, or else blocks of equal size."""
    days = np.unique(times // _DAY)
    if calendar and _FEWEST_DAYS <= len(days) <= _MOST_DAYS:
        return days * _DAY
    return np.quantile(times, np.arange(_BLOCKS + 1) / _BLOCKS, method="lower")


def inputs_from(
    counts: np.ndarray, sums: np.ndarray, weights: np.ndarray, priors: np.ndarray, are_shares: np.ndarray
) -> list[np.ndarray]:
    """What the model gets for keys with these counts: their log, and each signal's smoothed mean less its prior.

    A key without rows must give zeros. `sums` and `weights` have an array for each signal, of the shape of `counts`.
    """
    inputs = [np.log1p(counts) / _COUNT_SCALE]
    for total, weight, prior, is_share in zip(sums, weights, priors, are_shares, strict=True):
        excess = (total - weight * prior) / (weight + _SMOOTHING)
        inputs.append(_logit(prior + excess) - _logit(prior) if is_share else excess)
    return inputs


def priors_from(sums: np.ndarray, weights: np.ndarray, are_shares: np.ndarray) -> np.ndarray:
    """Each signal's mean over all the rows that are seen. That of a share is neither 0 nor 1."""
    return (sums + are_shares / 2) / (weights + 1)


def _logit(shares: np.ndarray) -> np.ndarray:
    return np.log(shares / (1 - shares))
