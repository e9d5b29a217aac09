"""`predict --top`: each history against every item that it may be recommended. For an export, this needs no torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.features._targets import sigmoid
from jagline.interactions._catalog import UNKNOWN, TableRows
from jagline.interactions._filters import Filters
from jagline.interactions._histories import Histories
from jagline.interactions._lists import Lists, positions_in
from jagline.pipeline._task import as_arrays
from jagline.recipes.din._batches import Batch
from jagline.recipes.din._options import Options
from jagline.recipes.din._shortlists import CatalogModel, suits_kernel

_PAIRS_IN_A_BLOCK, _SMALLEST_BLOCK = 1 << 16, 128  # each block works the history over again, which it must repay
_LEAST_FOR_KERNEL = 256  # candidates
_ITEMS_AT_ONCE = 4096


@dataclass(frozen=True)
class TopItems:
    """Picks a row's best items, whatever scores them.

    Args:
        items: The table rows of all candidates.
    """

    items: TableRows
    filters: Filters
    new_user_logits: np.ndarray | None
    top: int
    options: Options

    def hidden(self, batch: Batch, histories: Histories) -> Lists:
        """What each stored row rules out. The whole history counts as seen, whatever --max-history leaves of it."""
        numbers, owners = np.unique(np.asarray(batch["history"]), return_inverse=True)
        seen = histories.items_of(numbers).take(owners, np.asarray(batch["position"]).astype(np.int64))
        keys = histories.catalog.keys[seen.values]
        return self.filters.hidden(batch, Lists(self.filters.candidates.find(keys).astype(np.int64), seen.lengths))

    def is_new_user(self, table_rows: Any, category_counts: Any) -> bool:
        """For one history's entries: whether it gets the popular items, since the model knows nothing of it."""
        return self.new_user_logits is not None and not (table_rows.any() or category_counts.any())

    @property
    def uses_kernel(self) -> bool:
        return suits_kernel(self.options) and self.filters.is_allowed.sum() >= max(_LEAST_FOR_KERNEL, 4 * self.top)

    def contenders(self, batch: Batch, hidden: Lists, model: CatalogModel | None, vectors: Any) -> Iterator[np.ndarray]:
        """For each row, the candidates that may be among its best, in order. Without a `model`, all that are left.

        `batch` holds arrays, and `vectors` has a row for each of its items.
        """
        histories, best = batch["history"], {}
        is_known = (batch["items"] != UNKNOWN) | (batch["categories"].lengths > 0)
        rows = np.flatnonzero(histories.filter(is_known[histories.values]).lengths)
        if model is not None and len(rows):
            allowed = np.flatnonzero(self.filters.is_allowed)
            found = model.best(vectors, histories.take(rows), allowed, hidden.take(rows), self.top)
            best = dict(zip(rows.tolist(), np.split(found.values, found.starts[1:]), strict=True))
        for row in range(len(histories)):
            left = self.filters.left(hidden.take([row]).values)
            if row in best and len(left):
                # A user's own items may rise above these. An item's table row is its number plus 1.
                wanted = np.union1d(best[row], batch["items"][histories.take([row]).values] - 1)
                left = wanted[left[np.searchsorted(left, wanted).clip(max=len(left) - 1)] == wanted]
            yield left

    def best(
        self, left: np.ndarray, logits_of: Callable[[np.ndarray], np.ndarray] | None, entries: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best of `left` and their logits. `logits_of` scores some for a history, and is None for a new user."""
        if logits_of is None or not len(left):
            logits = np.zeros(0, np.float32) if self.new_user_logits is None else self.new_user_logits[left]
        else:
            logits = np.concatenate(list(map(logits_of, in_blocks(left, entries))))
        order = np.argsort(-logits, kind="stable")[: self.top]
        return left[order], logits[order]

    def columns(self, rows: pa.RecordBatch, copied: Any, start: int, best: Lists, logits: Any) -> dict[str, Any]:
        """The predictions for a batch whose first row has the number `start`."""
        return {
            "row": start + best.row_ids,
            **{name: rows[name].take(best.row_ids) for name in copied},
            "rank": positions_in(best.lengths) + 1,
            "item": self.filters.candidates.ids.take(best.values),
            "score": sigmoid(logits),
        }


class ExportRanker:
    """The predictions of an export's ranking graph, which gives no attention weights."""

    def __init__(self, graph: Any, top: TopItems) -> None:
        self._graph, self._top = graph, top
        is_able = top.uses_kernel and graph.has_extra_outputs  # which an older export lacks
        self._model = (
            CatalogModel(top.options, *self._arrays(top.items.items, top.items.categories)) if is_able else None
        )

    def predictions(self, encoded: Any) -> Iterator[dict[str, Any]]:
        top, start = self._top, 1
        for rows in encoded.batches(rows_at_once(top.top)):
            batch, hidden = encoded.arrays(rows), top.hidden(as_arrays(rows), encoded.rows.histories)
            vectors = self._model and len(batch["items"]) and self._arrays(batch["items"], batch["categories"])[0]
            contenders = top.contenders(batch, hidden, self._model, vectors)
            items, logits = zip(*(self._for_row(batch, row, left) for row, left in enumerate(contenders)), strict=True)
            best = Lists(np.concatenate(items), np.array(list(map(len, items))))
            yield top.columns(rows, encoded.copied, start, best, np.concatenate(logits))
            start += len(rows)

    def _arrays(self, table_rows: np.ndarray, categories: Lists) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """These items' vectors and biases, and the model's dense weights."""
        parts = np.array_split(np.arange(len(table_rows)), 1 + len(table_rows) // _ITEMS_AT_ONCE)
        found = (self._graph.extra_outputs(_request(table_rows[part], categories.take(part), 0)) for part in parts)
        vectors, biases, weights = zip(*found, strict=True)
        return np.concatenate(vectors), np.concatenate(biases), weights[0]

    def _for_row(self, batch: Batch, row: int, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        top, places = self._top, batch["history"].take([row]).values
        table_rows, categories, count = batch["items"][places], batch["categories"].take(places), len(places)

        def logits_of(numbers: np.ndarray) -> np.ndarray:
            own = top.items.categories.take(numbers)
            both = Lists(np.append(categories.values, own.values), np.append(categories.lengths, own.lengths))
            return self._graph.on_arrays(_request(np.append(table_rows, top.items.items[numbers]), both, count))[0]

        return top.best(left, None if top.is_new_user(table_rows, categories.lengths) else logits_of, count)


def _request(table_rows: np.ndarray, categories: Lists, entries: int) -> Batch:
    """A batch in which the first `entries` items are one history, and the others its candidates."""
    history, candidates = Lists(np.arange(entries), np.array([entries])), np.arange(entries, len(table_rows))[None]
    return {"items": table_rows, "categories": categories, "history": history, "candidates": candidates}


def rows_at_once(top: int) -> int:
    """The more histories a batch has, the more attention scores they share. But their lists are held in memory."""
    return min(1 << 14, max(64, (1 << 18) // top))


def in_blocks(candidates: Any, entries: int) -> list[Any]:
    """An array or a tensor of candidates, in as few parts as suit a history of this many entries."""
    size = max(_SMALLEST_BLOCK, _PAIRS_IN_A_BLOCK // max(1, entries))
    return [candidates[start : start + size] for start in range(0, len(candidates), size)]
