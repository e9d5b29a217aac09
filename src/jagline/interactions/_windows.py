"""A timed log in memory, how it is cut into windows of one horizon, and what is relevant in a window.

    | history | train | ... | train | validate | test |

Whatever is recommended for a window may depend only on the events up to its start.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jagline import JaglineError
from jagline.features._timestamps import DAY, shown_moment
from jagline.formats._keys import hash_integers
from jagline.interactions._catalog import Catalog
from jagline.interactions._histories import Histories
from jagline.interactions._lists import Lists, places_in
from jagline.util._durations import seconds_in
from jagline.util._messages import say
from jagline.util._sparse_matrix import SparseMatrix

_MOST_STRAYS = 0.02  # of a log's events
_HORIZONS = ("1m", "10m", "1h", "6h", "1d", "3d", "7d", "14d", "30d", "90d", "180d", "365d")


@dataclass(frozen=True)
class Events:
    """The keys of the `users` in ascending order, their `items` in the `catalog` oldest first, and each one's time."""

    users: np.ndarray
    items: Lists
    times: np.ndarray
    catalog: Catalog

    @classmethod
    def of(cls, histories: Histories, name: str = "the log") -> Self:
        """Without the items that a chain of runs has forgotten. `name` is for messages."""
        if "times" not in histories.store.schema:
            raise JaglineError(
                f"{name} has no time for each event, and recommend learns from windows of time. If it has such a "
                "column, name it with --time-column; if it only has the order of the events, use the recipe sasrec"
            )
        batches = list(histories.store.batches(["items", "times"]))
        items = Lists.from_arrow(pa.concat_arrays([batch["items"] for batch in batches]))
        whole = cls(histories.users, items, np.concatenate(list(map(histories.seconds, batches))), histories.catalog)
        if not len(items.values):
            raise JaglineError(f"{name} has no events that count; check its labels, or --min-rating")
        return whole.where(items.values < histories.catalog.drawn)

    @property
    def digest(self) -> str:
        """Equal for the same events, whatever the catalog."""
        arrays = self.users, self.items.lengths, self.catalog.keys[self.items.values], self.times
        return xxhash.xxh3_128_hexdigest(b"".join(xxhash.xxh3_128_digest(each.tobytes()) for each in arrays))

    def where(self, mask: np.ndarray) -> Self:
        """Users who are left with no event are left out."""
        items = self.items.filter(mask)
        active = items.lengths > 0
        items = Lists(items.values, items.lengths[active])
        return replace(self, users=self.users[active], items=items, times=self.times[mask])

    def between(self, start: float, end: float) -> Self:
        """The events after `start`, up to and including `end`."""
        return self.where((self.times > start) & (self.times <= end))

    def until(self, end: float) -> Self:
        return self.where(self.times <= end)

    def find(self, users: np.ndarray) -> np.ndarray:
        """The number of each of these users, or -1."""
        return places_in(self.users, users)

    def of_users(self, numbers: np.ndarray) -> tuple[Lists, Lists]:
        """Their items and their times. The number -1 has none."""
        lengths = np.where(numbers >= 0, self.items.lengths[numbers], 0)
        places = self.items.places_of(numbers, lengths)
        return Lists(self.items.values[places], lengths), Lists(self.times[places], lengths)

    def renumbered(self, catalog: Catalog) -> Self:
        """With the numbers of another catalog, which has all the items that occur."""
        numbers = catalog.find(self.catalog.keys)
        return replace(self, items=Lists(numbers[self.items.values], self.items.lengths), catalog=catalog)

    def compacted(self) -> Self:
        """With a catalog of just the items that occur, so that it tells nothing of any other events."""
        used = np.bincount(self.items.values, minlength=len(self.catalog)) > 0
        return self.renumbered(Catalog.of_ids(self.catalog.ids.filter(used).sort(), self.catalog.spellings))

    def joined(self, other: Self) -> Self:
        """The events of both. One that both have comes once."""
        ids = pc.unique(pa.concat_arrays([self.catalog.ids, other.catalog.ids]))
        catalog = Catalog.of_ids(ids, self.catalog.spellings)
        both = self.renumbered(catalog), other.renumbered(catalog)
        columns = [(each.users[each.items.row_ids], each.items.values, each.times) for each in both]
        users, items, times = map(np.concatenate, zip(*columns, strict=True))
        firsts = np.unique(hash_integers(items, hash_integers(times.view(np.uint64), users)), return_index=True)[1]
        order = firsts[np.lexsort((firsts, times[firsts], users[firsts]))]
        keys, lengths = np.unique(users[order], return_counts=True)
        return type(self)(keys, Lists(items[order], lengths), times[order], catalog)


class Window(NamedTuple):
    """The events after `start`, up to and including `end`."""

    start: float
    end: float


def without_strays(events: Events, horizon: float) -> Events:
    """Without a few events that lie far after the others, as when a device's clock is wrong.

    All ages count from the last event, so one such time would make everything else look old. The log ends with the
    last horizon that has a twentieth of the usual number of users.
    """
    sure = np.quantile(events.times, 1 - _MOST_STRAYS, method="lower")
    tail = events.between(sure - horizon, math.inf)
    order = np.argsort(tail.times)
    times, users = tail.times[order], tail.items.row_ids[order]

    def users_until(end: float) -> int:
        return len(np.unique(users[slice(*np.searchsorted(times, [end - horizon, end], "right"))]))

    end, usual = times[-1], users_until(sure)
    while 20 * users_until(end) < usual:
        end = times[np.searchsorted(times, max(sure, end - horizon), "right") - 1]
    if end == times[-1]:
        return events
    say(
        f"warning: {(times > end).sum():,} events are left out, since their times, up to {shown_moment(times[-1])}, "
        f"lie far after those of all others, which end at {shown_moment(end)}"
    )
    return events.until(end)


def chosen_horizon(events: Events) -> str:
    """About the time after which a user comes back, if the log has room for eight such windows."""
    early, late = np.quantile(events.times, [_MOST_STRAYS, 1 - _MOST_STRAYS], method="nearest")
    if reach := late - early:  # a wrong time, such as one in 1970, must not count towards the log's length
        events = events.between(early - reach, late + reach)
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
        shown = f"{span:g} units"
        advice = ". Its times are no dates, so give the horizon as a plain number of those units"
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
