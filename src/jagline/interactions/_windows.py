"""Cutting a log into windows of one horizon, and what is relevant in a window.

    | history | train | ... | train | validate | test |

Whatever is recommended for a window may depend only on the events up to its start.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jagline import JaglineError
from jagline.features._timestamps import DAY
from jagline.formats._keys import hash_integers
from jagline.interactions._catalog import Catalog
from jagline.interactions._events import Events
from jagline.interactions._lists import Lists
from jagline.util._durations import seconds_in
from jagline.util._messages import say
from jagline.util._sparse_matrix import SparseMatrix

_HORIZONS = ("1m", "10m", "1h", "6h", "1d", "3d", "7d", "14d", "30d", "90d", "180d", "365d")


class Window(NamedTuple):
    """The events after `start`, up to and including `end`."""

    start: float
    end: float


def chosen_horizon(events: Events) -> str:
    """About the time after which a user comes back, if the log has room for eight such windows."""
    span, gaps = np.ptp(events.times), np.diff(events.times)[np.diff(events.items.row_ids) == 0]
    gaps = gaps[gaps > span / 2000]  # shorter ones lie within a visit
    choices = _HORIZONS if _is_dated(events) else [str(digit * 10**power) for power in range(18) for digit in (1, 2, 5)]
    fitting = [each for each in choices if seconds_in("", each) <= span / 8] or [choices[0]]

    def suffices(horizon: str) -> bool:
        users = events.between(events.times.max() - (seconds := seconds_in("", horizon)), math.inf).users
        return seconds >= (np.median(gaps) if len(gaps) else span) and len(users) >= min(100, len(events.users) / 4)

    chosen = next(filter(suffices, fitting), fitting[-1])
    say(f"chose --horizon {chosen}, from the length of the log and how soon its users come back")
    return chosen


def windows_before(events: Events, end: float, horizon: str, most: int) -> list[Window]:
    """From two to `most` windows, latest first. Each ends with an event, and has some of the log before it."""
    moments, length = np.unique(events.times), seconds_in("--horizon", horizon)
    tick, room = np.diff(moments[:2]).sum(), end - moments[0]  # a log of dates has a whole day at its first moment

    def back_from(end: float, step: float) -> Iterator[Window]:
        while room > 0 and (end := float(moments[moments <= end][-1])) - step >= moments[0] + max(0, step / 2 - tick):
            yield Window(end - step, end)
            end -= step

    if len(windows := list(islice(back_from(end, length), most))) > 1:
        return windows
    if len(windows := list(back_from(end, float(room) / 3))) > 1:
        share = room / 3 / length
        say(f"warning: the log is short for --horizon {horizon}, so the ranker learns from windows {share:.0%} as long")
        return windows
    span = np.ptp(moments)
    shown, advice = f"{span / DAY:.3g} days", ""
    if not _is_dated(events):
        shown, advice = (
            f"{span:g} units",
            ". Its times are no dates, so give the horizon as a plain number of those units",
        )
    raise JaglineError(
        f"the log has {len(moments):,} distinct times and covers {shown}, which is too little to learn, validate and "
        f"test with --horizon {horizon}; give a longer log, or a horizon of at most a fifth of it{advice}"
    )


def _is_dated(events: Events) -> bool:
    return (time := events.catalog.spellings.time) is not None and time.format.calendar


def repeated_share(events: Events, window: Window) -> float:
    """Of the items that known users take in the window, the share that they had taken before."""
    past, later = events.until(window.start), events.between(*window)
    before, after = (hash_integers(each.items.values, each.users[each.items.row_ids]) for each in (past, later))
    after = np.unique(after[past.find(later.users)[later.items.row_ids] >= 0])
    return float(np.isin(after, before).sum() / max(1, len(after)))


def users_of(window: Events) -> pa.RecordBatch:
    """Each user's key as `group`, and the keys of the distinct items that they take, which are `relevant`."""
    taken = SparseMatrix.sum_of([SparseMatrix.of(window.items.row_ids, window.items.values, 1, len(window.users))])
    keys = window.catalog.keys[taken.columns].view(np.int64)
    relevant = Lists(keys[np.lexsort((keys, taken.rows))], np.diff(taken.offsets))
    return pa.record_batch({"group": window.users.view(np.int64), "relevant": relevant.to_arrow()})


def hits_in(pairs: SparseMatrix, users: pa.RecordBatch, catalog: Catalog) -> np.ndarray:
    """For each entry of [users, items of the catalog], whether the item is relevant to the user."""
    relevant = Lists.from_arrow(users["relevant"])
    taken = SparseMatrix.of(relevant.row_ids, catalog.find(relevant.values), 1, len(users))
    return taken.where(taken.columns >= 0).places_of(pairs, len(catalog)) >= 0
