"""Whether a day's ids or labels have plainly broken, judged by what the chain's own data leads one to expect."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.formats._chunk import column_key
from jagline.formats._roles import CLICK, ITEM, RATING, USER, Role
from jagline.interactions._chain import LabelledChain, LogChain
from jagline.interactions._histories import Histories, HistoryRows, in_parts
from jagline.interactions._layouts import names_for
from jagline.interactions._lists import Lists
from jagline.interactions._options import LogOptions

_BROKEN, _SHIFTED = 0.05, 0.6  # of the expected share
_LEAST_EXPECTED = 10  # users or items; to see none of that many is no chance
_LEAST_RETURNING = 0.15  # below this share the users may be sessions, which a new day need not continue
_SIGMAS = 4


@dataclass(frozen=True)
class _Share:
    """A share that is `found` among `count` independent things, such as users, and the `usual` one."""

    found: float
    usual: float
    count: int

    def is_below(self, ratio: float) -> bool:
        error = math.sqrt(self.usual * (1 - self.usual) / self.count)
        is_telling = self.count * self.usual >= _LEAST_EXPECTED and self.found <= ratio * self.usual
        return is_telling and (ratio <= _BROKEN or self.usual - self.found > _SIGMAS * error)


def shifts_of(day: HistoryRows, earlier: LogChain | LabelledChain, inputs: LogOptions) -> dict[str, Any]:
    """The sentences of what is `broken`, the columns that have `shifted`, and the day's `shares` for the next run.

    Where the earlier run's own shares are lower than an estimate, they are the better guide.
    """
    shares, sides = (
        earlier.metadata.get("shares", {}),
        [(day.histories, None if day.from_log else day), (earlier.histories, earlier.rows)],
    )
    (counts, before), rates = (_item_counts(*side) for side in sides), [_positives(*side) for side in sides]
    people, is_known = _count_users(day), earlier.histories.catalog.find(day.histories.catalog.keys) >= 0
    # By Good and Turing, the next event has a new item about as often as an item has occurred just once.
    usual = {"item": 1 - (before == 1).sum() / max(1, before.sum()), "label": shares.get("label", rates[1])}
    found = {"item": counts[is_known].sum() / counts.sum(), "label": rates[0]}
    if day.from_log and not day.histories.store.metadata.get("anonymous"):
        found["user"] = (earlier.histories.find_users(day.histories.users) >= 0).mean()
        usual["user"] = (
            _returning(earlier.histories) if "times" in earlier.histories.store.schema else shares.get("user", 0)
        )

    result: dict[str, Any] = {"broken": [], "shifted": [], "shares": {key: float(each) for key, each in found.items()}}
    ids = {
        "item": (ITEM, min(people, int((counts > 0).sum())), "rows have a known item"),
        "user": (USER, people, "users are known"),
    }
    for key, (role, count, what) in ids.items():
        share = _Share(found.get(key, 1), min(usual.get(key, 0), shares.get(key, 1)), count)
        name = _column(day, role, inputs)
        if share.is_below(_BROKEN) and (role is ITEM or share.usual >= _LEAST_RETURNING):
            result["broken"].append(f"{name}: {share.found:.1%} of the {what}, against about {share.usual:.0%} before")
        elif key in shares and share.is_below(_SHIFTED):
            result["shifted"].append(name)
    name = _column(day, CLICK if inputs.min_rating is None else RATING, inputs)
    classes = _Share(found["label"], usual["label"], people), _Share(1 - found["label"], 1 - usual["label"], people)
    if any(each.is_below(0) for each in classes):
        result["broken"].append(
            f"{name}: {found['label']:.0%} of the rows are positive, against {usual['label']:.1%} before"
        )
    elif any(each.is_below(_SHIFTED) for each in classes):
        result["shifted"].append(name)
    return result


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
    return len(pa.Table.from_batches(rows.store.batches(["group"]))["group"].unique())


def _positives(histories: Histories, labelled: HistoryRows | None) -> float:
    if labelled:
        return sum(int(each["label"].to_numpy().sum()) for each in labelled.store.batches(["label"])) / len(
            labelled.store
        )
    batches = histories.store.batches(["items", "passed"])
    taken, passed = np.sum([[len(batch[name].flatten()) for name in ("items", "passed")] for batch in batches], axis=0)
    return taken / max(1, taken + passed)


def _returning(histories: Histories) -> float:
    """Of the half of the users who were active last, the share that had been active before any of them stopped."""
    spans = []
    for batch in in_parts(histories.store, ["times"]):
        times = Lists(histories.seconds(batch), Lists.from_arrow(batch["times"]).lengths)
        starts, lengths = times.starts[times.lengths > 0], times.lengths[times.lengths > 0]
        spans.append([times.values[starts], times.values[starts + lengths - 1]])
    first, last = np.concatenate(spans, axis=1)
    if not len(last):
        return 0.0
    cut = np.sort(last)[len(last) // 2]
    return float((first[last >= cut] < cut).mean())


def _column(day: HistoryRows, role: Role, inputs: LogOptions) -> str:
    given = {column_key(name): name for name in day.store.metadata.get("training_columns", ())}
    names = names_for(inputs, role)
    return next((given[key] for key in map(column_key, names) if key in given), names[0])
