"""The transforms for training and for scoring: from rows that refer to a history to the model's batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

import jagline as jl
from jagline.interactions._catalog import UNKNOWN, Catalog, TableRows
from jagline.interactions._filters import Filters
from jagline.interactions._histories import HistoryRows, in_parts, prefixes, training_ends
from jagline.interactions._lists import Lists, is_first, positions_in
from jagline.recipes.sasrec._cpu_loss import MASKED_LOGIT

Batch = dict[str, Any]

EVERY = 1 << 62  # as `top`: every candidate's score, in the order of the candidates


def windows(targets: HistoryRows, length: int) -> HistoryRows:
    """Cut each history's targets into windows of `length`, counted from its end, and keep each window's last row.

    With 7 targets and a length of 3, the rows are those of the positions 1, 4 and 7. In a continued run, a window also
    reads items that are learnt already, so its row says how many of the last are `targets`.
    """

    def in_a_chain() -> Iterator[pa.RecordBatch]:
        for batch in targets.store.batches():
            starts = is_first(batch["history"].to_numpy(), batch["position"].to_numpy() - np.arange(len(batch)))
            lengths = np.diff(np.flatnonzero(starts), append=len(batch))  # of the stretches of successive targets
            so_far = positions_in(lengths) + 1
            rows = batch.append_column("targets", pa.array(np.minimum(so_far, length)))
            yield rows.filter((np.repeat(lengths, lengths) - so_far) % length == 0)

    def batches() -> Iterator[pa.RecordBatch]:
        ends = training_ends(targets) - 1
        for batch in in_parts(targets.store):
            yield batch.filter((ends[batch["history"].to_numpy()] - batch["position"].to_numpy()) % length == 0)

    is_chain = "stage" in targets.histories.store.schema
    return targets.derived(f"its windows of {length} targets", in_a_chain if is_chain else batches)


class TrainingBatches:
    """Makes a batch with these columns. Each distinct item is looked up once, and referred to by its index.

    items, categories   the table rows of the unknown item, the negatives and the batch's other items, in this order
    history, target     a Ragged of indices into `items`, and for each entry the index of the item that follows it
    biases              the logQ correction, -log(its chance to be drawn), for each negative
    target_biases       the same for each target
    predicting          in a continued run, the entries whose next item is not yet learnt. Only those have a target.
    """

    def __init__(
        self, rows: HistoryRows, vocabulary: Catalog, counts: np.ndarray, *, length: int, negatives: int
    ) -> None:
        self._histories, self._length, self._negatives = rows.histories.store, length, negatives
        self._table_rows = TableRows.of(rows.histories.catalog, vocabulary).items
        self._categories = Lists(vocabulary.category_rows.values, np.append(0, vocabulary.category_rows.lengths))
        # Half the draws go by popularity, where most of the softmax's mass is, and half reach every item.
        counts = counts.clip(min=0)
        chances = (counts / max(1, counts.sum()) + 1 / len(counts)) / 2
        self._cumulative = np.cumsum(chances)
        drawn = -np.expm1(negatives * np.log1p(-chances.clip(max=0.999))) if negatives else np.ones(len(counts))
        self._biases = -np.log(np.append(1, drawn)).astype(np.float32)
        self._biases[1:][vocabulary.is_free] = MASKED_LOGIT  # a forgotten item is no negative

    def __call__(self, batch: Batch, ctx: jl.Context) -> Batch:
        windows = prefixes(self._histories, batch["history"].numpy(), batch["position"].numpy() + 1)
        windows = windows.latest(self._length + 1)
        places = self._table_rows[windows.values]
        if not self._negatives:  # the full softmax
            negatives = items = np.arange(len(self._biases))
        else:
            draws = ctx.rng.random(self._negatives) * self._cumulative[-1]
            negatives = np.unique(np.append(UNKNOWN, 1 + np.searchsorted(self._cumulative, draws)))
            items = np.append(negatives, np.setdiff1d(places, negatives))
            order = np.argsort(items)
            places = order[np.searchsorted(items, places, sorter=order)]
        first = is_first(windows.row_ids)
        biases = np.append(np.float32(MASKED_LOGIT), self._biases[negatives[1:]])  # the unknown item is no negative
        targets, extra = places[~first], {}
        if "targets" in batch:
            predicting = Lists(np.arange(len(targets)), windows.lengths - 1).latest(batch["targets"].numpy()).values
            targets, extra = targets[predicting], {"predicting": torch.from_numpy(predicting)}
        return extra | {
            "items": torch.from_numpy(items),
            "categories": self._categories.take(items).to_ragged(),
            "history": Lists(places[~np.roll(first, -1)], windows.lengths - 1).to_ragged(),
            "target": torch.from_numpy(targets),
            "biases": torch.from_numpy(biases),
            "target_biases": torch.from_numpy(self._biases[items[targets]]),
        }


class Queries:
    """Makes a batch to score: for each history's `top` candidates or, if `top` is None, for its target's rank.

    history, categories   a Ragged of the latest items' table rows, and each entry's categories
    own                   the whole history, as candidates by their numbers, with -1 for other items
    seen                  the candidates that the row rules out
    target                a candidate, or -1 if it could not be recommended
    """

    def __init__(
        self, rows: HistoryRows, vocabulary: Catalog, filters: Filters, length: int, top: int | None = None
    ) -> None:
        self._histories, self._filters, self._length, self._top = rows.histories.store, filters, length, top
        found = TableRows.of(rows.histories.catalog, vocabulary)
        # An empty history is read as one unknown item, which gets the number after the catalog's last.
        self._numbers = np.append(filters.candidates.find(rows.histories.catalog.keys), -1).astype(np.int64)
        self._table_rows = np.append(found.items, UNKNOWN)
        self._categories = Lists(found.categories.values, np.append(found.categories.lengths, 0))

    def __call__(self, batch: dict[str, Any], ctx: Any = None) -> dict[str, Any]:
        positions = batch["position"].numpy().astype(np.int64)
        lengths = positions + 1 if self._top is None else positions  # with the target, if there is one
        stored = prefixes(self._histories, batch["history"].numpy(), lengths)
        empty = Lists(np.full(len(positions), len(self._numbers) - 1), np.ones_like(positions))
        history = stored.take(np.arange(len(stored)), positions).where(positions > 0, empty)
        own, latest = Lists(self._numbers[history.values], history.lengths), history.latest(self._length)
        hidden = self._filters.hidden(batch, own)
        query = {
            "history": Lists(self._table_rows[latest.values], latest.lengths).to_ragged(),
            "categories": self._categories.take(latest.values).to_ragged(),
            "own": own.to_ragged(),
            "seen": hidden.to_ragged(),
        }
        if self._top is not None:
            return query | {"top": self._top}
        targets = self._numbers[stored.values[stored.starts + positions]]
        return query | {"target": torch.from_numpy(self._filters.reachable(targets, hidden))}
