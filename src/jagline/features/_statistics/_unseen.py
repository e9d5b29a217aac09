"""The statistics of the training rows, from which each row's own label is absent.

Rows with times see the earlier blocks of time. Rows without see the other folds of such rows, and since they may be of
any time, they neither see nor are seen by rows with times.
"""

from collections.abc import Iterable, Iterator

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
        since: Only rows after this time see the earlier runs. If it is minus infinity, only rows without a time do.
    """
    places, inputs = rows.places(terms, counts.keys), rows.array(np.float16, len(terms), 1 + len(are_shares))
    starts = _block_starts(rows, since, calendar)
    folds = range(rules.FOLDS if not len(starts) or np.isnan(rows.times.min()) else 0)
    blocks = range(len(folds), len(folds) + len(starts))
    parts = rows.folds() if folds else rows.array(np.uint8)  # each row's fold or block
    for some in rows.pieces(1) if blocks else ():
        times = rows.times[some]
        parts[some] = np.where(np.isnan(times), parts[some], blocks.start + np.searchsorted(starts[1:], times, "right"))

    def rows_of(part: int) -> Iterator[np.ndarray]:
        size = next(rows.pieces(len(terms))).stop
        for start in range(0, len(parts), _ROWS_SEARCHED):
            found = start + np.flatnonzero(parts[start : start + _ROWS_SEARCHED] == part)
            yield from (found[first : first + size] for first in range(0, len(found), size))

    def sums_of(wanted: Iterable[int]) -> np.ndarray:
        own = Counts.empty(counts.keys, len(counts.sums))
        for some in (some for part in wanted for some in rows_of(part)):
            rows.add(own, places, some)
        return own.sums

    @np.errstate(invalid="ignore", divide="ignore")  # a resume on other rows has wrong sums, and `fit` then refuses it
    def show(sums: np.ndarray, part: int) -> None:
        for some in rows_of(part):
            inputs[some] = Counts(counts.keys, sums).inputs(places[some], are_shares, rows.least_rows)

    seen = counts.sums - sums_of(blocks) if folds and since == -np.inf else sums_of(folds)
    for fold in folds:
        show(seen - sums_of([fold]), fold)

    seen[:] = 0
    first_after = blocks.start + np.searchsorted(starts, since, "right")
    for block in blocks:
        if block == first_after and since > -np.inf:
            seen += counts.sums - sums_of([*folds, *blocks])
        show(seen, block)
        seen += sums_of([block])
    return inputs


def _block_starts(rows: Rows, since: float, calendar: bool) -> np.ndarray:
    """In ascending order. None if the rows are to go by folds: all have one time, and no earlier rows to see."""
    first, last = np.fmin.reduce(rows.times), np.fmax.reduce(rows.times)
    if np.isnan(first) or (first == last and not -np.inf < since < first):
        return np.empty(0)
    chosen = rules.block_starts(np.append(rows.sampled_times(), [first, last]), calendar=calendar)
    return np.unique(np.append(chosen, np.nextafter(since, np.inf)).clip(first, None))
