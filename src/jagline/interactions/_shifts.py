"""Whether a day's ids or labels have plainly broken, judged by what the chain's own data leads one to expect."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jagline.features._shifts import RUNS_COMPARED, Vitals, moved_labels
from jagline.features._targets import Binary
from jagline.features._timestamps import shown_moment
from jagline.formats._chunk import column_key
from jagline.formats._roles import CLICK, HISTORY, ITEM, RATING, USER, Role
from jagline.interactions._chain import LabelledChain, LogChain
from jagline.interactions._histories import Histories, HistoryRows, in_parts
from jagline.interactions._layouts import names_for
from jagline.interactions._lists import Lists, lengths_of
from jagline.interactions._options import LogOptions
from jagline.interactions._split import NEW, stages_of

_BROKEN, _SHIFTED = 0.05, 0.6  # of the usual share
_LEAST_EXPECTED = 10  # independent things; to see none of that many is no chance
_FOR_EACH_USER = 5  # items or labels that count as independent, since one user's are much alike
_LEAST_KNOWN = 0.15  # below this share, ids are short-lived, as sessions and news are, and a new day need have none
_SIGMAS = 4
_PARTS = 32  # of a day's users. Their labels' spread measures chance, so a day of fewer users is not judged by it.
_MANY = 20  # users or items; one item for so many users, or one user in the place of so many, is no chance
_MANY_ROWS = 100
_YEAR = 365 * 86_400


@dataclass(frozen=True)
class _Share:
    """A share that is `found` among `count` independent things, such as users, and the `usual` one."""

    found: float
    usual: float
    count: int

    def is_below(self, ratio: float) -> bool:
        return self.count * self.usual >= _LEAST_EXPECTED and self.found <= ratio * self.usual

    @property
    def has_shifted(self) -> bool:
        error = math.sqrt(self.usual * (1 - self.usual) / self.count)
        return self.is_below(_SHIFTED) and self.usual - self.found > _SIGMAS * error


def shifts_of(day: HistoryRows, earlier: LogChain | LabelledChain, inputs: LogOptions) -> dict[str, Any]:
    """The sentences of what is `broken`, the columns that have `shifted`, and the day's `shares` for the next run.

    Where the earlier run's own shares are lower than an estimate, they are the better guide.
    """
    old, new, labelled = earlier.histories, day.histories, None if day.from_log else day
    before, counts, users = earlier.metadata.get("shares", {}), _item_counts(new, labelled), _count_users(day)
    known = counts[old.catalog.find(new.catalog.keys) >= 0].sum() / counts.sum()
    ids = {
        "item": (ITEM, known, _usually_known(earlier, new), min(_FOR_EACH_USER * users, int(np.count_nonzero(counts))))
    }
    if day.from_log and not new.store.metadata.get("anonymous"):
        usual = _returning(old) if "times" in old.store.schema else _returned_last_time(old)
        ids["user"] = USER, (old.find_users(new.users) >= 0).mean(), usual, users
    if labelled and earlier.rows:
        usual = _known_last_items(earlier.rows, _item_counts(old, earlier.rows) > 1) * ids["item"][2]
        count = max(users, len(day.store) // _MANY_ROWS)  # if rows name no user, empty histories count as one
        ids["history"] = HISTORY, _known_last_items(day, old.catalog.find(new.catalog.keys) >= 0), usual, count

    broken, shifted = list(_lost_times(old, new)), []
    for key, (role, found, usual, count) in ids.items():
        share, name = _Share(found, min(usual, before.get(key, 1)), count), _column(day, role, inputs)
        if share.is_below(_BROKEN) and share.usual >= _LEAST_KNOWN:
            broken.append(f"{name}: {found:.1%} of its ids are known, against about {share.usual:.0%} before")
        elif _is_one_id(role, old, counts, users) and share.usual >= _LEAST_KNOWN:
            broken.append(f"{name}: all {counts.sum():,} rows have the same id")
        elif key in before and share.has_shifted:
            shifted.append(name)

    name, labels = _column(day, CLICK if inputs.min_rating is None else RATING, inputs), _labels(new, labelled)
    if "vitals" not in before:
        first = _labels(old, earlier.rows)
        before = {"label": _rate(first), "vitals": _vitals(first)} | before
    rate, usual, count = _rate(labels), before["label"], min(_FOR_EACH_USER * users, int(counts.sum()))
    vitals, today = before["vitals"], _vitals(labels)
    moved = dict(moved_labels(vitals, today[0], Binary(name="label"))) if vitals and today else {}
    if any(moved.values()) or _Share(rate, usual, count).is_below(0) or _Share(1 - rate, 1 - usual, count).is_below(0):
        broken.append(f"{name}: {100 * rate:.3g}% of the rows are positive, against {usual:.1%} before")
        today = [each | {"broken": ["label"]} for each in today]
    elif moved:
        shifted.append(name)
    shares: dict[str, Any] = {key: float(found) for key, (_, found, _, _) in ids.items()}
    shares |= {"label": rate, "vitals": [*vitals, *today][-RUNS_COMPARED:]}
    return {"broken": broken, "shifted": shifted, "shares": shares}


def _lost_times(old: Histories, new: Histories) -> Iterator[str]:
    """Without their times, the new events could not be put in order, nor be told from those of the chain."""
    if "times" not in old.store.schema:
        return
    if "times" not in new.store.schema:
        yield "they have no times, so the chain's histories would lose theirs"
        return
    known, last = _spans(old), _spans(new)[1]
    known = known[np.isfinite(known)]
    if old.time_format.calendar and last.size and known.size and last.max() < known.min() - max(np.ptp(known), _YEAR):
        yield f"their times end at {shown_moment(last.max())}, and the chain's start at {shown_moment(known.min())}"


def _is_one_id(role: Role, old: Histories, counts: np.ndarray, users: int) -> bool:
    """Whether a default, such as 0, has filled a column. `counts` are the day's, for each item."""
    if counts.sum() < max(_MANY_ROWS, 2 * users):  # everybody may take one hit, but not over and over
        return False
    if role is ITEM:
        return np.count_nonzero(counts) == 1 and min(users, len(old.catalog)) >= _MANY
    return role is USER and users == 1 and len(old.store) >= _MANY and counts.sum() > 2 * _labels(old, None)[1].max()


def _usually_known(earlier: LogChain | LabelledChain, day: Histories) -> float:
    """The share of a day's events whose item should be known.

    By Good and Turing, an event has a new item about as often as an item has occurred just once. Where items are
    short-lived that is too hopeful, so the chain's last stretch of the day's length is tried too.
    """
    old, counts = earlier.histories, _item_counts(earlier.histories, earlier.rows)
    usual = 1 - (counts == 1).sum() / max(1, counts.sum())
    if not all("times" in each.store.schema for each in (old, day)):
        return usual
    (_, end), (first, last) = _spans(old), _spans(day)
    cut = end.max(initial=-np.inf) - (last.max() - first.min() if len(last) else 0)
    early, late = np.zeros((2, len(old.catalog)))
    for batch in in_parts(old.store, ["items", "times"]):
        items, is_late = batch["items"].flatten().to_numpy(), old.seconds(batch) >= cut
        np.add.at(early, items[~is_late], 1)
        np.add.at(late, items[is_late], 1)
    return min(usual, late[early > 0].sum() / late.sum()) if early.sum() >= late.sum() >= _LEAST_EXPECTED else usual


def _known_last_items(rows: HistoryRows, is_known: np.ndarray) -> float:
    """The share of labelled rows whose history ends in a known item."""
    found = 0
    for batch in in_parts(rows.store, ["history", "position"], rows=1024):
        stored, positions = rows.histories.items_of(batch["history"].to_numpy()), batch["position"].to_numpy()
        found += is_known[stored.values[(stored.starts + positions - 1)[positions > 0]]].sum()
    return found / len(rows.store)


def _item_counts(histories: Histories, labelled: HistoryRows | None) -> np.ndarray:
    """How often each item is in an event of a log, or is a labelled row's candidate."""
    counts = np.zeros(len(histories.catalog), np.int64)
    for batch in labelled.store.batches(["item"]) if labelled else histories.store.batches(["items", "passed"]):
        for column in batch.columns:
            np.add.at(counts, (column if labelled else column.flatten()).to_numpy(), 1)
    return counts


def _count_users(rows: HistoryRows) -> int:
    if rows.from_log:
        return len(rows.histories.store)
    return len(np.unique(rows.column("group")))


def _labels(histories: Histories, labelled: HistoryRows | None) -> np.ndarray:
    """[2, users]: how many positive rows each user has, and how many rows."""
    if labelled:
        users = np.unique(labelled.column("group"), return_inverse=True)[1]
        return np.stack([np.bincount(users, labelled.column("label")), np.bincount(users)])
    batches = histories.store.batches(["items", "passed"])
    return np.hstack([[lengths_of(batch[name]) for name in ("items", "passed")] for batch in batches]).cumsum(0)


def _rate(labels: np.ndarray) -> float:
    return float(labels[0].sum() / max(1, labels[1].sum()))


def _vitals(labels: np.ndarray) -> list[Vitals]:
    """One entry for `moved_labels`, or none for few users or one class. The busiest users count as less busy ones."""
    if labels.shape[1] < _PARTS or not 0 < _rate(labels) < 1:
        return []
    weights = np.minimum(1, np.percentile(labels[1], 90) / labels[1].clip(min=1))
    parts = [np.bincount(np.arange(len(each)) % _PARTS, each * weights).round(3).tolist() for each in labels]
    return [{"labels": {"label": parts}, "broken": []}]


def _returning(histories: Histories) -> float:
    """Of the half of the users who were active last, the share that had been active before any of them stopped."""
    first, last = _spans(histories)
    if not len(last):
        return 0.0
    cut = np.sort(last)[len(last) // 2]
    return float((first[last >= cut] < cut).mean())


def _returned_last_time(histories: Histories) -> float:
    """Of the users with new events in a continued run, the share that had others. A day given again tells nothing."""
    active = returning = 0
    for stages in map(stages_of, in_parts(histories.store)):
        new = stages.filter(stages.values == NEW).lengths
        active, returning = active + (new > 0).sum(), returning + ((new > 0) & (new < stages.lengths)).sum()
    return returning / max(1, active)


def _spans(histories: Histories) -> np.ndarray:
    """[2, users]: the first and the last time of each history that is not empty."""
    spans = []
    for batch in in_parts(histories.store, ["times"]):
        times = Lists(histories.seconds(batch), lengths_of(batch["times"]))
        starts, lengths = times.starts[times.lengths > 0], times.lengths[times.lengths > 0]
        spans.append([times.values[starts], times.values[starts + lengths - 1]])
    return np.concatenate(spans, axis=1)


def _column(day: HistoryRows, role: Role, inputs: LogOptions) -> str:
    given = {column_key(name): name for name in day.store.metadata.get("training_columns", ())}
    names = names_for(inputs, role)
    return next((given[key] for key in map(column_key, names) if key in given), names[0])
