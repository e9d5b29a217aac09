"""Ranking metrics, two count-based baselines, and the report's panel that compares the model with them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.formats._keys import KeyCounts
from jagline.interactions._catalog import Catalog, TableRows
from jagline.interactions._histories import HistoryRows, fetch, in_parts
from jagline.interactions._lists import Lists
from jagline.loading._derived import derived
from jagline.recipes._histories import VOCABULARY
from jagline.recipes.panels import Curves, Panel, Sample
from jagline.recipes.sasrec._batches import Queries
from jagline.util._estimates import mean_of

COUNTS = "counts"  # the folder in a run
_ROWS = 1024
_TOPS = (1, 2, 5, 10, 20, 50, 100)


def metrics(ranks: Any, top: int = 10) -> dict[str, float]:
    """NDCG, hit rate and MRR, from each target's rank. Ranks count from 1, and 0 is a target that was not ranked."""
    ranks = np.where(np.asarray(ranks) > 0, ranks, np.inf)
    gains = (ranks <= top) / np.log2(ranks + 1)
    return {
        f"ndcg@{top}": mean_of(gains),
        f"hr@{top}": mean_of(ranks <= top),
        "mrr": mean_of(1 / ranks),
    }


def count_items(targets: HistoryRows, vocabulary: Catalog) -> jl.Store:
    """For each item, its `count` in training, the items that came `next`, and how many `times` each did.

    A free row has the count -1, so that it ranks below every item.
    """

    def batches() -> Iterator[pa.RecordBatch]:
        size, pairs = len(vocabulary) + 1, KeyCounts()
        table_rows, counts = TableRows.of(targets.histories.catalog, vocabulary).items, np.zeros(size, np.int64)
        for batch in in_parts(targets.store, rows=1 << 16):
            numbers, owners = np.unique(batch["history"].to_numpy(), return_inverse=True)
            stored, positions = fetch(targets.histories.store, numbers, "items"), batch["position"].to_numpy()
            before, after = (table_rows[stored.values[stored.starts[owners] + positions - back]] for back in (1, 0))
            np.add.at(counts, np.append(before[positions == 1], after), 1)
            pairs.add((before * size + after)[(before > 0) & (after > 0)])
        keys, times = pairs.frequent()
        before, after = np.divmod(keys.astype(np.int64), size)
        lengths = np.bincount(before, minlength=size)[1:]
        lists = {"next": Lists(after - 1, lengths).to_arrow(), "times": Lists(times, lengths).to_arrow()}
        yield pa.record_batch({"count": counts[1:] - vocabulary.is_free} | lists)

    return derived(targets.store, "the counts of its items", batches, vocabulary.store.fingerprint)


class Baselines:
    """Ranks by popularity, and by how often an item followed the history's last one, with popularity for ties."""

    def __init__(self, counts: jl.Store, candidates: int) -> None:
        self._store, self.counts = counts, np.zeros(candidates, np.int64)
        self.counts[: len(counts)] = np.concatenate([batch["count"].to_numpy() for batch in counts.batches(["count"])])
        self._sorted = np.sort(self.counts)

    def ranks(self, batch: dict[str, Any]) -> dict[str, np.ndarray]:
        """Each baseline's rank of each target, for a batch from `Queries`."""
        last = batch["history"].values[batch["history"].offsets[1:] - 1].numpy() - 1
        following, times = (fetch(self._store, last.clip(min=0), name) for name in ("next", "times"))
        # Having followed the last item once outweighs any popularity. An unknown last item gives no bonus.
        bonus = np.where(last[times.row_ids] >= 0, times.values * (self._sorted[-1] + 1), 0)
        return {
            "popularity": self._ranks(batch, following, np.zeros_like(bonus)),
            "last_item": self._ranks(batch, following, bonus),
        }

    def _ranks(self, batch: dict[str, Any], following: Lists, bonus: np.ndarray) -> np.ndarray:
        """An item's score is its count, plus its `bonus` if it is among the row's `following`.

        A target's rank is the number of unseen items that score at least as much. Those are counted, and not listed.
        """
        targets, seen, size = batch["target"].numpy(), Lists.from_ragged(batch["seen"]), len(self.counts)
        rows, keys = np.arange(len(targets)), following.row_ids * size + following.values  # in ascending order

        def score(rows: np.ndarray, items: np.ndarray) -> np.ndarray:
            places = np.searchsorted(keys, rows * size + items)
            follows = np.append(keys, -1)[places] == rows * size + items
            return self.counts[items] + np.where(follows, np.append(bonus, 0)[places], 0)

        own = score(rows, targets)
        seen_rows, seen_items = np.divmod(np.unique(seen.row_ids * size + seen.values), size)
        counts, needed = self.counts[following.values], own[following.row_ids]
        ahead_by_count = size - np.searchsorted(self._sorted, own)
        ahead_by_bonus = np.bincount(following.row_ids, (counts < needed) & (counts + bonus >= needed), len(rows))
        ahead_but_seen = np.bincount(seen_rows, score(seen_rows, seen_items) >= own[seen_rows], len(rows))
        return np.where(targets >= 0, ahead_by_count + ahead_by_bonus - ahead_but_seen, 0)


def panels(sample: Sample) -> Iterator[Panel]:
    vocabulary, rows = Catalog.open(sample.run.path / VOCABULARY), sample.pick(_ROWS)
    queries = Queries(HistoryRows.of(sample.store), vocabulary, vocabulary, sample.model.options)
    ranks = {"model": sample.predict(rows, transform=queries)["rank"].numpy()}
    ranks |= Baselines(jl.Store(sample.run.path / COUNTS), len(vocabulary)).ranks(queries(jl.take(sample.store, rows)))
    yield Curves(
        title="Hit rate by the length of the list",
        note=f"How often the next item is among the best K, for {len(rows):,} rows.",
        x="K",
        y="hit rate",
        lines={name: [(top, metrics(found, top)[f"hr@{top}"]) for top in _TOPS] for name, found in ranks.items()},
    )
