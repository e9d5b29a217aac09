"""What counts in a recommendation besides the model: what has been popular lately, and the user's own items.

Popularity is the list for a new user, and a baseline for the others. It is two whole numbers for each item, so an
export can hold it: finer weights would tell which items shared a basket.

Where people come back to items, as with groceries or music, the next item's probability is a mixture: `1 - weight` of
the model's, and `weight` of the item's share of the user's own history. That part needs no training.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.interactions._catalog import Catalog
from jagline.interactions._histories import Histories, HistoryRows, in_parts, prefixes, training_ends
from jagline.interactions._lists import Lists

POPULARITY = "popularity"  # the folder in a run
_HALF_LIFE_SHARE = 0.05  # of the log's interactions
_SHORTEST_HALF_LIFE, _LONGEST_FOR_EACH_ITEM = 20, 10  # interactions; ten for each item are enough to rank by
_SAMPLED_TIMES = 1 << 20
_TIE_BREAK = 4e-6  # enough to tell two logits apart in float32

Part = tuple[Lists, np.ndarray | None]  # some histories, and each entry's time if the log has times

LEAST_SHARE = 0.05  # fewer repeats than this are taken for accidents
_MOST_WEIGHT = 0.5  # so that a model which is sure of the next item outweighs any habit
_HALF_LIFE = 200  # entries of a history
_DEMAND_POWER = 0.3
_MOST_OF_ONE_USER = 200  # interactions, so that a few robots do not decide
_ENOUGH_ENTRIES = 1 << 21  # histories are in random order, so the first ones are a fair sample


def whole_parts(histories: Histories, lengths: np.ndarray | None = None) -> Iterator[Part]:
    """All histories, a few at a time, whole or cut to their first `lengths` items."""
    start, names = 0, [name for name in ("items", "times") if name in histories.store.schema]
    for batch in in_parts(histories.store, names):
        cut = None if lengths is None else lengths[start : start + len(batch)]
        items, *times = (Lists.from_arrow(batch[name]).take(np.arange(len(batch)), cut) for name in names)
        yield items, times[0].values if times else None
        start += len(batch)


def trained_parts(train: HistoryRows) -> Iterator[Part]:
    """A log's histories without the items that are held out."""
    return whole_parts(train.histories, training_ends(train))


@dataclass(frozen=True)
class Popularity:
    """For each item of a vocabulary, how many users took it `lately`, and how many ever did."""

    lately: np.ndarray
    ever: np.ndarray

    @classmethod
    def count(
        cls, rows: HistoryRows, vocabulary: Catalog, earlier: Histories | None = None, *, held_out: bool = True
    ) -> "Popularity":
        """Count the log of `rows`, with or without its `held_out` items. Of labelled rows, count the positives.

        With times, an interaction counts half for each twentieth of the log that followed it. Without, the
        interactions that are not in the `earlier` run's histories are the late ones.
        """
        histories = rows.histories
        if not rows.from_log:
            positives = (batch["item"].to_numpy()[batch["label"].to_numpy() > 0] for batch in rows.store.batches())
            counts = _totals(((items, None) for items in positives), histories.catalog, vocabulary)
            return cls(counts, counts)

        def parts() -> Iterator[Part]:
            return whole_parts(histories) if held_out else trained_parts(rows)

        ever = lately = _users_of_items(parts(), histories.catalog, vocabulary)
        if "times" in histories.store.schema:
            weigh = _by_lateness(parts(), int(ever.sum()), len(vocabulary))
            lately = _users_of_items(parts(), histories.catalog, vocabulary, weigh)
        elif earlier is not None:
            lately = (ever - _users_of_items(whole_parts(earlier), earlier.catalog, vocabulary)).clip(min=0)
        return cls(lately, ever)

    @classmethod
    def stored_in(cls, store: Any) -> "Popularity":
        table = pa.Table.from_batches(store.batches(["lately", "ever"]))
        return cls(table["lately"].to_numpy(), table["ever"].to_numpy())

    def scores(self, size: int) -> np.ndarray:
        """A number for each of `size` candidates, of which any beyond the vocabulary are new. `ever` breaks ties."""
        scores = self.lately + (self.ever + 1) / (self.ever.max() + 2)
        return np.pad(scores, (0, size - len(scores)), constant_values=1 / (self.ever.max() + 2))

    def logits(self, size: int) -> np.ndarray:
        """The log of how much more popular each candidate is than the average. No two are equal, so any sort agrees."""
        scores = self.scores(size)
        places = np.argsort(np.argsort(-scores, kind="stable"))
        return (np.log(scores / scores.mean()) - _TIE_BREAK * places).astype(np.float32)


def _by_lateness(parts: Iterable[Part], about: int, items: int) -> Callable[[np.ndarray], np.ndarray]:
    """From times to weights. Age is counted in interactions, so neither the unit of time nor a stray date matters."""
    step = about // _SAMPLED_TIMES + 1
    sample = np.sort(np.concatenate([times[::step].copy() for _, times in parts if times is not None]))
    half_life = max(_SHORTEST_HALF_LIFE, min(_HALF_LIFE_SHARE * step * len(sample), _LONGEST_FOR_EACH_ITEM * items))
    return lambda times: 0.5 ** (step * (len(sample) - np.searchsorted(sample, times, "right")) / half_life)


def _users_of_items(
    parts: Iterable[Part], catalog: Catalog, vocabulary: Catalog, weigh: Callable[[Any], np.ndarray] | None = None
) -> np.ndarray:
    """A user counts once for an item, with the weight of the last time that they took it."""

    def latest() -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        for items, times in parts:
            keys = items.row_ids * len(catalog) + items.values
            last = len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
            yield items.values[last], weigh(times[last]) if weigh and times is not None else None

    return _totals(latest(), catalog, vocabulary)


def _totals(parts: Iterable[tuple[np.ndarray, np.ndarray | None]], catalog: Catalog, vocabulary: Catalog) -> np.ndarray:
    """The rounded sum of weights for each item of the vocabulary, from numbers in `catalog`."""
    table_rows, totals = vocabulary.find(catalog.keys) + 1, np.zeros(len(vocabulary) + 1)
    for items, weights in parts:
        np.add.at(totals, table_rows[items], 1.0 if weights is None else weights)
    return totals[1:].round().astype(np.int64)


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
