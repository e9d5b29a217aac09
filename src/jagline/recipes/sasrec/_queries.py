"""The transform for scoring: from rows that refer to a history to the batch that the model ranks items for."""

from typing import Any

import numpy as np
import torch

from jagline.interactions._catalog import UNKNOWN, Catalog, TableRows
from jagline.interactions._filters import Filters
from jagline.interactions._histories import HistoryRows, prefixes
from jagline.interactions._lists import Lists

EVERY = 1 << 62  # as `top`: every candidate's score, in the order of the candidates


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
