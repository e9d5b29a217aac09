"""The statistics of the training rows, from which each row's own label is absent.

Rows with times see the earlier blocks of time. Rows without see the other folds of such rows, and since they may be of
any time, they neither see nor are seen by rows with times.
"""

from collections.abc import Iterator

import numpy as np

from jagline.features._statistics import _rules as rules
from jagline.features._statistics._counts import Counts
from jagline.features._statistics._rows import Rows

_ROWS_SEARCHED = 1 << 20


def unseen_inputs(
    rows: Rows, terms: np.ndarray, counts: Counts, are_shares: np.ndarray, *, since: float, calendar: bool
) -> np.ndarray:
    """float16 [rows, terms, inputs].

    Args:
        counts: Of these rows, and of any earlier runs' rows.
        since: Only rows after this time see the earlier runs. Rows without a time do if it is minus infinity.
    """
    places, inputs = rows.places(terms, counts.keys), rows.array(np.float16, len(terms), 1 + len(are_shares))
    starts = _block_starts(rows, since, calendar)
    parts = rows.folds() if not len(starts) or np.isnan(rows.times.min()) else rows.array(np.uint8)
    for some in rows.pieces(1) if len(starts) else ():
        times = rows.times[some]
        parts[some] = np.where(np.isnan(times), parts[some], rules.FOLDS + np.searchsorted(starts[1:], times, "right"))

    def rows_of(part: int) -> Iterator[np.ndarray]:
        size = next(rows.pieces(len(terms))).stop
        for start in range(0, len(parts), _ROWS_SEARCHED):
            found = start + np.flatnonzero(parts[start : start + _ROWS_SEARCHED] == part)
            yield from (found[first : first + size] for first in range(0, len(found), size))

    def add(seen: Counts, part: int, sign: int = 1) -> None:
        for some in rows_of(part):
            rows.add(seen, places, some, sign)

    def read(seen: Counts, part: int) -> None:
        for some in rows_of(part):
            inputs[some] = seen.inputs(places[some], are_shares)

    earlier = Counts(counts.keys, counts.sums.copy())
    for some in rows.pieces(len(terms)):
        rows.add(earlier, places, some, -1)

    seen = Counts(counts.keys, earlier.sums * (since == -np.inf))
    for fold in range(rules.FOLDS):
        add(seen, fold)
    for fold in range(rules.FOLDS):
        add(seen, fold, -1)
        read(seen, fold)
        add(seen, fold)

    seen.sums[:] = 0
    first_after = np.searchsorted(starts, since, "right")
    for block in range(len(starts)):
        if block == first_after:
            seen.sums[:] += earlier.sums
        read(seen, rules.FOLDS + block)
        add(seen, rules.FOLDS + block)
    return inputs


def _block_starts(rows: Rows, since: float, calendar: bool) -> np.ndarray:
    """In ascending order. None if the rows are to go by folds: all have one time, and no earlier rows to see."""
    first, last = np.fmin.reduce(rows.times), np.fmax.reduce(rows.times)
    if np.isnan(first) or (first == last and not -np.inf < since < first):
        return np.empty(0)
    chosen = rules.block_starts(np.append(rows.sampled_times(), [first, last]), calendar=calendar)
    return np.unique(np.append(chosen, np.nextafter(since, np.inf)).clip(first, None))
