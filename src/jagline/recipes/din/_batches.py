"""The transform, which turns rows that refer to a history into the model's batch, and draws negatives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import jagline as jl
from jagline.interactions._catalog import Catalog, TableRows
from jagline.interactions._histories import Histories, HistoryRows, fetch, training_ends
from jagline.interactions._lists import Lists, distinct_and_places, positions_in
from jagline.interactions._split import known_rows, untouched
from jagline.recipes.din._options import Options

Batch = dict[str, Any]


class Expander:
    """Makes a batch with these columns. Each distinct item is looked up once, and referred to by its index.

    items, categories   the table rows of the batch's distinct items, and a Ragged of their categories' rows
    numbers             those items' numbers in the catalog
    history             a Ragged of indices into `items`, oldest first
    age, share          for each entry, how many items follow it, and how many entries it represents (or None)
    candidates          [rows, candidates] indices into `items`: the target, then any negatives
    label, weight       [rows, candidates]
    """

    def __init__(self, rows: HistoryRows, vocabulary: Catalog, options: Options) -> None:
        self._histories, self._drawn, self._options = rows.histories.store, rows.histories.catalog.drawn, options
        self._from_log = rows.from_log
        self._trained = training_ends(known_rows(rows)) if rows.from_log else np.empty(0, np.int64)
        self.table_rows = TableRows.of(rows.histories.catalog, vocabulary)

    def __call__(self, batch: Batch, ctx: jl.Context) -> Batch:
        import torch  # here, so that an export is scored without it

        expanded = self._expanded(batch, lambda numbers: fetch(self._histories, numbers, "items"), ctx)
        for name, column in expanded.items():
            if isinstance(column, Lists):
                expanded[name] = column.to_ragged()
            elif column is not None:
                expanded[name] = torch.as_tensor(column, device="cpu")
        return expanded

    def arrays(self, batch: Batch, histories: Histories) -> Batch:
        """The batch to score, with arrays in the place of tensors and `Lists` in the place of `Ragged`."""
        return self._expanded(batch, histories.items_of, None)

    def _expanded(self, batch: Batch, items_of: Callable[[np.ndarray], Lists], ctx: Any) -> Batch:
        numbers, owners = np.unique(np.asarray(batch["history"]), return_inverse=True)
        stored, positions = items_of(numbers), np.asarray(batch["position"]).astype(np.int64)
        ends = stored.starts[owners] + positions
        lengths = np.minimum(positions, self._options.max_history or positions)
        ages, shares = pick_ages(lengths, self._options.sample_history if ctx and ctx.training else 0, ctx and ctx.rng)
        history = stored.values[np.repeat(ends - 1, ages.lengths) - ages.values]
        if self._from_log:
            negatives = self._negatives(stored, numbers, owners, ctx)
            candidates, targets = _with_negatives(stored.values[ends], negatives)
        else:
            candidates = np.asarray(batch["item"])[:, None] if "item" in batch else np.empty((len(ends), 0), np.int32)
            targets = {"label": batch["label"][:, None]} if "label" in batch else {}

        distinct, places = distinct_and_places(np.concatenate([history, candidates.ravel()]))
        return targets | {
            "numbers": distinct,
            "items": self.table_rows.items[distinct],
            "categories": self.table_rows.categories.take(distinct),
            "history": Lists(places[: len(history)], ages.lengths),
            "age": ages.values,
            "share": shares,
            "candidates": places[len(history) :].reshape(candidates.shape),
        }

    def _negatives(self, stored: Lists, numbers: np.ndarray, owners: np.ndarray, ctx: jl.Context) -> np.ndarray:
        # Held-out items may be drawn: if they never were, the model could learn which they are. Where seen items are
        # recommended, so may they: the model must tell those that a user takes again from those that they do not.
        seen = stored.take(np.arange(len(stored)), self._trained[numbers] * (not self._options.keep_seen))
        draws = ctx.rng.random((len(owners), self._options.negatives))
        return untouched([seen, fetch(self._histories, numbers, "passed")], owners, draws, self._drawn)


def pick_ages(lengths: np.ndarray, limit: int, rng: Any) -> tuple[Lists, np.ndarray | None]:
    """The ages of the entries to use from each history, oldest first, and how many entries each represents.

    A history longer than `limit` keeps its latest `limit // 2` entries. The rest is cut into equal stretches and one
    entry is drawn from each, so that the weighted sum of any quantity is that of the whole history, on average.
    """
    kept = np.minimum(lengths, limit or lengths)
    ages = np.repeat(kept - 1, kept) - positions_in(kept)
    if (kept == lengths).all():  # with a limit, every batch has shares, so that one CUDA graph serves them all
        return Lists(ages, kept), np.ones(len(ages), np.float32) if limit else None
    latest = limit // 2
    stretches = np.repeat((lengths - latest) / (limit - latest), kept)
    drawn = (ages >= latest) & (stretches > 1)
    ages[drawn] = latest + (ages[drawn] - latest + rng.random(drawn.sum())) * stretches[drawn]
    ages = np.minimum(ages, np.repeat(lengths - 1, kept))  # rounding must not reach into the history before
    return Lists(ages, kept), np.where(drawn, stretches, 1).astype(np.float32)


def _with_negatives(positives: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, Batch]:
    """A user who touched every item has no negative: the positive fills its place, with no weight."""
    candidates = np.column_stack([positives, np.where(negatives < 0, positives[:, None], negatives)])
    weights = np.column_stack([np.ones(len(positives)), (negatives >= 0) / negatives.shape[1]]).astype(np.float32)
    labels = np.zeros_like(weights)
    labels[:, 0] = 1
    return candidates, {"label": labels, "weight": weights}
