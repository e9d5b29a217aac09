"""The report's table of scores by day, for rows that have times."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jagline.recipes.panels import Table

_PERIODS = {"day": "D", "month": "M", "year": "Y"}
_MOST_PERIODS = 100


def scores_by_day(
    seconds: np.ndarray, score: Callable[[np.ndarray], Mapping[str, float]], note: str
) -> Iterator[Table]:
    """`score` is given the places in `seconds` of one day's rows. Over 100 days are joined into months or years."""
    timed = np.flatnonzero(np.isfinite(seconds))
    moments = seconds[timed].astype("datetime64[s]")
    for noun, unit in _PERIODS.items():
        periods, places = np.unique(moments.astype(f"datetime64[{unit}]"), return_inverse=True)
        if 0 < len(periods) <= _MOST_PERIODS:
            scores = [{"rows": len(rows), **score(rows)} for rows in (timed[places == n] for n in range(len(periods)))]
            rows: list[Any] = [[str(period), *own.values()] for period, own in zip(periods, scores, strict=True)]
            yield Table(
                title=f"Scores by {noun}", note=f"{note} Times are in UTC.", columns=[noun, *scores[0]], rows=rows
            )
            return
