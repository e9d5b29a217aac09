"""Ranking metrics, the baselines that are counted in training, and the report's panel that compares them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.formats._keys import KeyCounts
from jagline.interactions._catalog import Catalog, TableRows
from jagline.interactions._filters import Filters
from jagline.interactions._histories import Histories, HistoryRows, fetch, in_parts, target_times
from jagline.interactions._lists import Lists
from jagline.interactions._popularity import Popularity, own_weights
from jagline.loading._derived import derived
from jagline.recipes._days import scores_by_day
from jagline.recipes._histories import VOCABULARY
from jagline.recipes._stores import whole_column
from jagline.recipes.panels import Curves, Panel, Sample
from jagline.recipes.sasrec._batches import Queries
from jagline.util._estimates import difference, interval, mean_of
from jagline.util._messages import say

COUNTS = "counts"  # the folder in a run
_ROWS = 1024
_NONE = np.empty(0, np.int64)
_TOPS = (1, 2, 5, 10, 20, 50, 100)


def metrics(ranks: Any, top: int = 10) -> dict[str, float]:
    """NDCG, hit rate and MRR, from each target's rank. Ranks count from 1, and 0 is a target that was not ranked."""
    ranks = np.where(np.asarray(ranks) > 0, ranks, np.inf)
    gains = (ranks <= top) / np.log2(ranks + 1)
    return {f"ndcg@{top}": mean_of(gains), f"hr@{top}": mean_of(ranks <= top), "mrr": mean_of(1 / ranks)}


def count_items(targets: HistoryRows, vocabulary: Catalog, earlier: Histories | None) -> jl.Store:
    """For each item, its `count` in training, the items that came `next`, and how many `times` each did.

    It also has the `Popularity` without the held-out items, for which `earlier` has a continued run's histories.
    A free row has the count -1, so that it ranks below every item.
    """

    def batches() -> Iterator[pa.RecordBatch]:
        size, pairs = len(vocabulary) + 1, KeyCounts()
        table_rows, counts = TableRows.of(targets.histories.catalog, vocabulary).items, np.zeros(size, np.int64)
        for batch in in_parts(targets.store, rows=1 << 16):
            numbers, owners = np.unique(batch["history"].to_numpy(), return_inverse=True)
            stored, positions = fetch(targets.histories.store, numbers, "items"), batch["position"].to_numpy()
            before, after = (table_rows[stored.at(owners, positions - back)] for back in (1, 0))
            np.add.at(counts, np.append(before[positions == 1], after), 1)
            pairs.add((before * size + after)[(before > 0) & (after > 0)])
        keys, times = pairs.frequent()
        before, after = np.divmod(keys.astype(np.int64), size)
        lengths = np.bincount(before, minlength=size)[1:]
        lists = {"next": Lists(after - 1, lengths).to_arrow(), "times": Lists(times, lengths).to_arrow()}
        popularity = asdict(Popularity.count(targets, vocabulary, earlier, held_out=False))
        yield pa.record_batch({"count": counts[1:] - vocabulary.is_free} | lists | popularity)

    key = [vocabulary.store.fingerprint, targets.histories.fingerprint, earlier and earlier.fingerprint]
    return derived(targets.store, "the counts of its items", batches, key)


class Baselines:
    """Simple rankings, under the same filters as the model. Each adds a bonus for a few items to a score for all.

    popularity       how often an item occurs
    popular_lately   what a new user gets
    last_item        how often it followed the history's last item, and then popularity
    own_items        the history's own items by how often and how lately, and then popular_lately; with keep_seen
    """

    def __init__(self, counts: jl.Store, filters: Filters) -> None:
        self._store, self._filters, size = counts, filters, len(filters.candidates)
        totals = np.pad(whole_column(counts, "count"), (0, size - len(counts)))
        self._by_count = self._by_lately = _ItemScores(totals, filters.is_allowed)
        if "lately" in counts.schema:  # not up to jagline 0.2
            self._by_lately = _ItemScores(Popularity.stored_in(counts).scores(size), filters.is_allowed)

    def ranks(self, batches: Iterable[dict[str, Any]]) -> dict[str, np.ndarray]:
        """Each baseline's rank of each target, for batches from `Queries`."""
        parts = list(map(self._ranks, batches))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _ranks(self, batch: dict[str, Any]) -> dict[str, np.ndarray]:
        last, size = Lists.from_ragged(batch["history"]).latest(1).values - 1, len(self._filters.candidates)
        following, times = (fetch(self._store, last.clip(min=0), name) for name in ("next", "times"))
        is_known = last[times.row_ids] >= 0  # an unknown last item gives no bonus
        ranks = {"popularity": self._by_count.ranks(batch)}
        if self._by_lately is not self._by_count:
            ranks["popular_lately"] = self._by_lately.ranks(batch)
        keys = following.row_ids * size + following.values
        ranks["last_item"] = self._by_count.ranks(batch, keys[is_known], times.values[is_known])
        if self._filters.keep_seen:
            own = Lists.from_ragged(batch["own"])
            weights = own_weights(own.ages)[own.values >= 0]
            keys, places = np.unique((own.row_ids * size + own.values)[own.values >= 0], return_inverse=True)
            order = np.unique(np.bincount(places, weights), return_inverse=True)[1]
            ranks["own_items"] = self._by_lately.ranks(batch, keys, order + 1)
        return ranks


class _ItemScores:
    """A score for each candidate, the same for all users."""

    def __init__(self, scores: np.ndarray, is_allowed: np.ndarray) -> None:
        order = np.unique(scores, return_inverse=True)[1]  # whole numbers, to which a bonus adds exactly
        self._scores = np.where(is_allowed, order, -1)
        self._sorted = np.sort(self._scores)

    def ranks(self, batch: dict[str, Any], keys: np.ndarray = _NONE, bonus: np.ndarray = _NONE) -> np.ndarray:
        """A target's rank is the number of items left that score at least as much. Those are counted, and not listed.

        Args:
            keys: row * candidates + item, ascending, for the items with a `bonus`. A bonus of 1 outweighs any score.
        """
        targets, seen, size = batch["target"].numpy(), Lists.from_ragged(batch["seen"]), len(self._scores)
        (owners, items), rows = np.divmod(keys, size), np.arange(len(targets))
        bonus = bonus * (self._sorted[-1] + 1) * (self._scores[items] >= 0)

        def score(rows: np.ndarray, items: np.ndarray) -> np.ndarray:
            places = np.searchsorted(keys, rows * size + items)
            has_bonus = np.append(keys, -1)[places] == rows * size + items
            return self._scores[items] + np.where(has_bonus, np.append(bonus, 0)[places], 0)

        own = score(rows, targets)
        seen_rows, seen_items = np.divmod(np.unique(seen.row_ids * size + seen.values), size)
        plain, needed = self._scores[items], own[owners]
        ahead_by_score = size - np.searchsorted(self._sorted, own)
        ahead_by_bonus = np.bincount(owners, (plain < needed) & (plain + bonus >= needed), len(rows))
        ahead_but_seen = np.bincount(seen_rows, score(seen_rows, seen_items) >= own[seen_rows], len(rows))
        return np.where(targets >= 0, ahead_by_score + ahead_by_bonus - ahead_but_seen, 0)


def compared(ranks: Any, of_baselines: Mapping[str, Any], top: int, users: np.ndarray | None) -> dict[str, float]:
    """The metrics of the model and, under their prefixes, of the baselines. It warns unless the model clearly wins."""
    scores: dict[str, Any] = metrics(ranks, top)
    main, rivals = f"ndcg@{top}", []
    for name, found in of_baselines.items():
        scores |= {f"{name}_{metric}": value for metric, value in metrics(found, top).items()}
        rival = scores[f"{name}_{main}"]
        if not interval(difference(scores[main], rival), users)[0] > 0:
            rivals.append(f"{rival:.4f} for {name}" + (" (within the noise)" if rival < scores[main] else ""))
    if rivals:
        found = f"its {main} is {scores[main]:.4f}, against {', '.join(rivals)}"
        say(f"warning: the model is no better than its baselines: {found}")
    return scores


def panels(sample: Sample) -> Iterator[Panel]:
    vocabulary, options = Catalog.open(sample.run.path / VOCABULARY), sample.model.options
    filters, rows = Filters(vocabulary, keep_seen=options.keep_seen), sample.pick(_ROWS)
    queries = Queries(HistoryRows.of(sample.store), vocabulary, filters, options.max_history)
    ranks = {"model": sample.predict(rows, transform=queries)["rank"].numpy()}
    ranks |= Baselines(jl.Store(sample.run.path / COUNTS), filters).ranks([queries(jl.take(sample.store, rows))])
    yield Curves(
        title="Hit rate by the length of the list",
        note=f"How often the next item is among the best K, for {len(rows):,} rows.",
        x="K",
        y="hit rate",
        lines={name: [(top, metrics(found, top)[f"hr@{top}"]) for top in _TOPS] for name, found in ranks.items()},
    )
    times = target_times(sample.store, rows)
    yield from scores_by_day(times, lambda own: metrics(ranks["model"][own]), f"On {len(rows):,} rows.")
