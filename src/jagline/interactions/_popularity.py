"""What has been popular lately: the list for a new user, and a baseline for the others.

It is two whole numbers for each item, so an export can hold it: finer weights would tell which items shared a basket.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.interactions._catalog import Catalog
from jagline.interactions._histories import Histories, HistoryRows, in_parts, training_ends
from jagline.interactions._lists import Lists

POPULARITY = "popularity"  # the folder in a run
_HALF_LIFE_SHARE = 0.05  # of the log's interactions
_SHORTEST_HALF_LIFE, _LONGEST_FOR_EACH_ITEM = 20, 10  # interactions; ten for each item are enough to rank by
_SAMPLED_TIMES = 1 << 20
_TIE_BREAK = 4e-6  # enough to tell two logits apart in float32

Part = tuple[Lists, np.ndarray | None]  # some histories, and each entry's time if the log has times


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
