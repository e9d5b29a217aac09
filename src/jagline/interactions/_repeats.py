"""Whether people come back to items, as with groceries or music, and how much a user's own items should then count.

Where they do, the next item's probability is a mixture: `1 - weight` of the model's, and `weight` of the item's share
of the user's own history. That part needs no training, and follows each user's habits however rare the items are.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.interactions._histories import HistoryRows, in_parts, prefixes
from jagline.interactions._popularity import trained_parts

LEAST_SHARE = 0.05  # fewer repeats than this are taken for accidents
_MOST_WEIGHT = 0.5  # so that a model which is sure of the next item outweighs any habit
_HALF_LIFE = 200  # entries of a history
_DEMAND_POWER = 0.3
_MOST_OF_ONE_USER = 200  # interactions, so that a few robots do not decide
_ENOUGH_ENTRIES = 1 << 21  # histories are in random order, so the first ones are a fair sample


def own_weights(ages: Any) -> Any:
    """How much each entry counts among a user's own items, from how many entries follow it. Takes a tensor too."""
    return 0.5 ** (ages / _HALF_LIFE)


@dataclass(frozen=True)
class OwnItems:
    """How a model adds a history's own items to its prediction.

    Args:
        weight: Their part of it.
        demand: For each table row, how many users took the item lately in training, and a last 0 for new items.
    """

    weight: float = 0.0
    demand: np.ndarray = field(default_factory=lambda: np.zeros(1))

    def entry_weights(self, ages: Any, table_rows: Any) -> Any:
        """A tensor of how much each entry counts. An item that others have stopped taking counts less."""
        import torch  # here, so that an export is scored without it

        demand = torch.from_numpy(self.demand).to(ages.device)[table_rows.clamp(max=len(self.demand) - 1)]
        return own_weights(ages.float()) * (1 + demand.float()) ** _DEMAND_POWER


@dataclass(frozen=True)
class Repeats:
    """What a run records of repeats.

    Args:
        share: The share of the training interactions whose item was already in the history.
        weight: The part of a prediction that goes to the user's own items.
        given: The `keep_seen` that the user gave, to this run or to one that it continues. None leaves it to the data.
    """

    share: float = 0.0
    weight: float = 0.0
    given: bool | None = None

    @classmethod
    def recorded_in(cls, run: Any) -> "Repeats":
        """A run up to jagline 0.2 has no record. It hid seen items unless it was told to keep them."""
        saved = run.settings["setup"].get("repeats")
        return cls(**saved) if saved else cls(given=run.settings["options"].get("keep_seen") or None)

    @classmethod
    def measure(cls, train: HistoryRows, given: bool | None) -> "Repeats":
        """Labelled rows get no weight, since their model learns from the labels what a seen candidate is worth."""
        share, by_chance = _shares_in_log(train) if train.from_log else (_share_in_labelled_rows(train), 1.0)
        beyond_chance = (share - by_chance) / (1 - by_chance) if share > by_chance else 0.0
        weight = min(beyond_chance, _MOST_WEIGHT) if cls(share, given=given).keep_seen else 0.0
        return cls(round(share, 4), round(weight, 2), given)

    @property
    def keep_seen(self) -> bool:
        return round(self.share, 4) >= LEAST_SHARE if self.given is None else self.given


def _shares_in_log(train: HistoryRows) -> tuple[float, float]:
    """The share of repeats, and the share that there would be if everybody drew items by their popularity.

    A user's first basket, or first item, cannot repeat anything and is left out.
    """
    parts, entries = [], 0
    for items, times in trained_parts(train):
        parts.append((items, np.arange(len(items.values)) if times is None else times))
        if (entries := entries + len(items.values)) > _ENOUGH_ENTRIES:
            break
    size, totals = len(train.histories.catalog), np.zeros(3)
    counts = np.bincount(np.concatenate([items.values for items, _ in parts]), minlength=size)
    for items, times in parts:
        owners, is_repeat = items.row_ids, np.ones(len(items.values), bool)
        is_repeat[np.unique(owners * size + items.values, return_index=True)[1]] = False
        added = np.where(is_repeat, 0, counts[items.values] / max(1, entries))
        before, firsts = np.cumsum(added) - added, items.starts[owners]
        # Events of an earlier release's run may have no time, which is stored as minus infinity.
        is_later = (times > times[firsts]) | np.isinf(times)
        weights = is_later * np.minimum(1, _MOST_OF_ONE_USER / items.lengths[owners])
        totals += weights.sum(), weights @ is_repeat, weights @ (before - before[firsts])
    return (float(totals[1] / totals[0]), float(totals[2] / totals[0])) if totals[0] else (0.0, 0.0)


def _share_in_labelled_rows(train: HistoryRows) -> float:
    repeats = positives = entries = 0
    for batch in in_parts(train.store, rows=1024):
        rows = batch.filter(pa.array(batch["label"].to_numpy() > 0))
        seen = prefixes(train.histories.store, rows["history"].to_numpy(), rows["position"].to_numpy())
        repeats += len(np.unique(seen.row_ids[seen.values == rows["item"].to_numpy()[seen.row_ids]]))
        positives += len(rows)
        if (entries := entries + len(seen.values)) > 8 * _ENOUGH_ENTRIES:
            break
    return float(repeats / max(1, positives))
