"""`predict --top`: each history against every item that it may be recommended. For an export, this needs no torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.features._targets import sigmoid
from jagline.interactions._catalog import TableRows
from jagline.interactions._filters import Filters
from jagline.interactions._histories import Histories
from jagline.interactions._lists import Lists, positions_in
from jagline.pipeline._task import as_arrays
from jagline.recipes.din._batches import Batch

_PAIRS_IN_A_BLOCK, _SMALLEST_BLOCK = 1 << 16, 128  # each block works the history over again, which it must repay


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

    def hidden(self, batch: Batch, histories: Histories) -> Lists:
        """What each stored row rules out. The whole history counts as seen, whatever --max-history leaves of it."""
        numbers, owners = np.unique(np.asarray(batch["history"]), return_inverse=True)
        seen = histories.items_of(numbers).take(owners, np.asarray(batch["position"]).astype(np.int64))
        keys = histories.catalog.keys[seen.values]
        return self.filters.hidden(batch, Lists(self.filters.candidates.find(keys).astype(np.int64), seen.lengths))

    def is_new_user(self, table_rows: Any, category_counts: Any) -> bool:
        """For one history's entries: whether it gets the popular items, since the model knows nothing of it."""
        return self.new_user_logits is not None and not (table_rows.any() or category_counts.any())

    def best(
        self, hidden: np.ndarray, logits_of: Callable[[np.ndarray], np.ndarray] | None, entries: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best candidates and their logits. `logits_of` scores some for a history, and is None for a new user."""
        left = self.filters.left(hidden)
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

    def of_export(self, graph: Any, encoded: Any) -> Iterator[dict[str, Any]]:
        """The predictions of an export's ranking graph, which gives no attention weights."""
        start = 1
        for rows in encoded.batches(64):
            batch, hidden = encoded.arrays(rows), self.hidden(as_arrays(rows), encoded.rows.histories)
            found = [self._for_row(graph, batch, row, hidden.take([row]).values) for row in range(len(rows))]
            items, logits = zip(*found, strict=True)
            best = Lists(np.concatenate(items), np.array(list(map(len, items))))
            yield self.columns(rows, encoded.copied, start, best, np.concatenate(logits))
            start += len(rows)

    def _for_row(self, graph: Any, batch: Batch, row: int, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = batch["history"].take([row]).values
        table_rows, categories, count = batch["items"][places], batch["categories"].take(places), len(places)

        def logits_of(numbers: np.ndarray) -> np.ndarray:
            own = self.items.categories.take(numbers)
            asked = {
                "items": np.append(table_rows, self.items.items[numbers]),
                "categories": Lists(
                    np.append(categories.values, own.values), np.append(categories.lengths, own.lengths)
                ),
                "history": Lists(np.arange(count), np.array([count])),
                "candidates": count + np.arange(len(numbers))[None],
            }
            return graph.on_arrays(asked)[0]

        return self.best(hidden, None if self.is_new_user(table_rows, categories.lengths) else logits_of, count)


def in_blocks(candidates: Any, entries: int) -> list[Any]:
    """An array or a tensor of candidates, in as few parts as suit a history of this many entries."""
    size = max(_SMALLEST_BLOCK, _PAIRS_IN_A_BLOCK // max(1, entries))
    return [candidates[start : start + size] for start in range(0, len(candidates), size)]
