"""Which columns of a table of users or items sum up the log, and so would tell of the future in each of its windows.

That a column follows the log's counts proves nothing, since an item's quality does too. But an honest column cannot
know the counts' chance ups and downs, which a sum over the log repeats.
"""

import re

import numpy as np

from jagline.formats._keys import hash_integers
from jagline.interactions._lists import is_first, places_in

_FEWEST = 30  # users or items; fewer may agree with the log by chance
_TOTAL = "total|lifetime|revenue|turnover|sales|sold|spen[dt]|orders|purchases|buyers|views|clicks|plays|popularity|ltv"
_KNOWN_BEFORE = "prev|prior|before|past|last|initial|start|forecast|plan|expected|price|[0-9]"


class Summaries:
    """Judges the columns of one table by the events of its rows.

    Args:
        keys, others, times: For each event, the key of its user or item, that of the other one, and its time.
        start: Where the first window starts. A sum of the events before it tells nothing of the future.
    """

    def __init__(self, keys: np.ndarray, others: np.ndarray, times: np.ndarray, start: float) -> None:
        order = np.lexsort((times, keys))
        keys, pairs, times = keys[order], hash_integers(others[order], keys[order]), times[order]
        begins = is_first(keys)
        self._keys, self._first, self._last = keys[begins], times[begins], times[np.roll(begins, -1)]
        owners, in_half = np.cumsum(begins) - 1, np.random.default_rng(0).random(len(keys)) < 0.5
        is_new_pair = np.bincount(np.unique(pairs, return_index=True)[1], minlength=len(keys))
        # For all events, and for distinct users or items: the counts in all the log, in a half, and before the windows.
        self._counts = [
            np.stack([np.bincount(owners, weights * part) for part in (1, in_half, times <= start)])
            for weights in (np.ones(len(keys)), is_new_pair)
        ]

    def includes(self, name: str, keys: np.ndarray, values: np.ndarray) -> bool:
        """Whether the column with these `values`, for the rows with these `keys`, is a count, a sum or a last time."""
        rows = places_in(self._keys, keys)
        rows, values = (each[(rows >= 0) & ~np.isnan(values)] for each in (rows, values))
        if len(rows) < _FEWEST:
            return False
        # An amount, such as revenue, has ups and downs of its own, so only its name tells it from an honest column.
        is_named = re.search(_TOTAL, name.lower()) and not re.search(_KNOWN_BEFORE, name.lower())
        for whole, half, earlier in (counts[:, rows] for counts in self._counts):
            follows = _distance(values, whole) < min(0.5, _distance(values, earlier) + 1e-9)
            if follows and (is_named or _is_too_near(values, whole, half)):
                return True
        # Where items are short-lived, an honest launch date follows their last events too, but their first as well.
        from_first, from_last = (_distance(values, times[rows]) for times in (self._first, self._last))
        return from_last < min(0.1, from_first / 3) and from_first > 0.05


def _is_too_near(values: np.ndarray, counts: np.ndarray, half: np.ndarray) -> bool:
    """Whether the values, or their order, are five times nearer to the counts than the true rates would be.

    A count varies by as much as its own size. In order, two halves differ four times as much as counts and rates do.
    """
    by_chance = _distance(half, counts - half) / 4
    has_many_swaps = by_chance * len(counts) ** 3 > 200  # an honest column may get a few right by luck
    is_in_order = has_many_swaps and _distance(values, counts) < by_chance / 5
    return bool(is_in_order or np.mean((values - counts) ** 2 / counts) < 1 / 5)


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    """1 less the size of their rank correlation: 0 if one gives the other's order or its reverse, and 1 for no link."""
    if not np.ptp(one) or not np.ptp(other):
        return 1.0
    return 1 - abs(float(np.corrcoef(_ranks(one), _ranks(other))[0, 1]))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[places]
