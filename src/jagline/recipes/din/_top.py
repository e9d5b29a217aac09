"""One history against many items: all of them for `predict --top`, or given ones for `rank`. Exports need no torch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.features._targets import sigmoid
from jagline.formats import MemoryRows
from jagline.formats._chunk import column_key
from jagline.formats._raw_input import Source
from jagline.formats._roles import EXCLUDE, HISTORY, HISTORY_CATEGORIES, ITEM, USER, Role
from jagline.interactions._catalog import UNKNOWN, TableRows
from jagline.interactions._filters import Filters
from jagline.interactions._histories import Histories, HistoryRows, RowsInMemory
from jagline.interactions._layouts import names_for
from jagline.interactions._lists import Lists, places_in
from jagline.pipeline._candidates import joined_rows
from jagline.pipeline._scorer import Scorer, _call
from jagline.pipeline._task import as_arrays
from jagline.recipes._recommending import top_columns
from jagline.recipes.din._batches import Batch
from jagline.recipes.din._options import Options
from jagline.recipes.din._shortlists import CatalogModel, suits_kernel

_PAIRS_IN_A_BLOCK, _SMALLEST_BLOCK = 1 << 16, 128  # each block works the history over again, which it must repay
_LEAST_FOR_KERNEL = 256  # candidates
_ITEMS_AT_ONCE = 4096


def rank_candidates(
    task: Any, scorer: Scorer, context: dict[Any, Any], candidates: Any
) -> tuple[np.ndarray, Callable[[], Mapping[str, float]]]:
    """What `predict` gives for the joined rows, with -inf for the items that may not be recommended."""

    def keys_for(row: Any, *roles: Role) -> list[Any]:
        names = set(map(column_key, names_for(task.options, *roles)))
        return [key for key in row if column_key(str(key)) in names]

    rows = candidates.to_pylist() if isinstance(candidates, pa.Table) else candidates
    shared = {key: value for key, value in context.items() if key not in keys_for(context, EXCLUDE)}
    is_one_history = not keys_for(set().union(*rows), USER, HISTORY, HISTORY_CATEGORIES) and not keys_for(shared, ITEM)
    if is_one_history and (scorer._ranking_model or not scorer.is_export):
        # Only the first row brings the history. All rows are read together, since any may give an item's categories.
        emptied = keys_for(shared, HISTORY, HISTORY_CATEGORIES) or [task.options.history_column or "history"]
        others: dict[Any, Any] = shared | {key: [] for key in emptied}
        encoded: Any = scorer.encode([shared | rows[0], *(others | row for row in rows[1:])])
        scores, unknown = sigmoid(_logits(scorer, encoded)), lambda: _with_first_history(task, encoded.rows).unknown()
    else:
        encoded = scorer.encode(joined_rows(shared, candidates))
        scores = np.concatenate([sigmoid(logits[:, 0]) for _, logits in scorer.stream(encoded)])
        unknown = encoded.unknown
    excluding = None
    if len(shared) < len(context) or (task.options.min_rating is not None and keys_for(context, USER)):
        source = Source(rows=MemoryRows([context]), options=replace(task.scoring, top=1), purpose="predict")
        excluding = next(task.preprocessor.in_memory(replace(source, _warned=scorer._warned)).batches())
    keys = encoded.rows.histories.catalog.keys[encoded._all_rows()["item"].to_numpy()]
    return np.where(task.filters.admits(keys, excluding), scores, -np.inf), unknown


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
        candidates = self.filters.candidates.find(histories.catalog.keys[seen.values])
        return self.filters.hidden(batch, seen.with_values(candidates.astype(np.int64)))

    @property
    def uses_kernel(self) -> bool:
        return suits_kernel(self.options) and self.filters.is_allowed.sum() >= max(_LEAST_FOR_KERNEL, 4 * self.top)

    def is_new_user(self, batch: Batch) -> np.ndarray:
        """True for each row whose history has no known item or category. `batch` holds arrays."""
        is_known = (batch["items"] != UNKNOWN) | (batch["categories"].lengths > 0)
        return batch["history"].filter(is_known[batch["history"].values]).lengths == 0

    def best(
        self, batch: Batch, logits_of: Callable[..., np.ndarray], model: CatalogModel | None, vectors: Any
    ) -> tuple[Lists, np.ndarray]:
        """Each row's best candidates, and their logits.

        Args:
            batch: Arrays from `Expander`, and what is `hidden`.
            logits_of: Scores some candidates, given a history's places in the batch and their numbers.
            model: Makes shortlists, from the `vectors` of the batch's items. Without it, every candidate is scored.
        """
        histories, is_new, shortlists, found = batch["history"], self.is_new_user(batch), {}, []
        if model is not None and len(rows := np.flatnonzero(~is_new)):
            allowed = np.flatnonzero(self.filters.is_allowed)
            lists = model.best(vectors, histories.take(rows), allowed, batch["hidden"].take(rows), self.top)
            shortlists = dict(zip(rows.tolist(), np.split(lists.values, lists.starts[1:]), strict=True))
        for row in range(len(histories)):
            places, left = histories.take([row]).values, self.filters.left(batch["hidden"].take([row]).values)
            if row in shortlists and len(left):
                # A user's own items may rise above these. An item's table row is its number plus 1.
                wanted = np.union1d(shortlists[row], batch["items"][places] - 1)
                left = wanted[places_in(left, wanted) >= 0]
            if is_new[row] and self.new_user_logits is not None:
                logits = self.new_user_logits[left]
            else:
                blocks = (logits_of(places, block) for block in in_blocks(left, len(places)))
                logits = np.concatenate([np.zeros(0, np.float32), *blocks])
            order = np.argsort(-logits, kind="stable")[: self.top]
            found.append((left[order], logits[order]))
        items, scores = zip(*found, strict=True)
        return Lists.joined(items), np.concatenate(scores)


class ExportRanker:
    """The predictions of an export's ranking graph, which gives no attention weights."""

    def __init__(self, graph: Any, top: TopItems) -> None:
        self._graph, self._top, self._model = graph, top, None
        if top.uses_kernel and graph.has_extra_outputs:  # which an older export lacks
            self._model = CatalogModel(top.options, *self._arrays(top.items.items, top.items.categories))

    def predictions(self, encoded: Any) -> Iterator[dict[str, Any]]:
        top, start = self._top, 1
        for rows in encoded.batches(rows_at_once(top.top)):
            batch = encoded.arrays(rows) | {"hidden": top.hidden(as_arrays(rows), encoded.rows.histories)}
            vectors = self._model and len(batch["items"]) and self._arrays(batch["items"], batch["categories"])[0]
            best, logits = top.best(batch, partial(self._logits, batch), self._model, vectors)
            yield top_columns(rows, encoded.copied, start, best, sigmoid(logits), top.filters.candidates)
            start += len(rows)

    def _arrays(self, table_rows: np.ndarray, categories: Lists) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """These items' vectors and biases, and the model's dense weights."""
        parts = np.array_split(np.arange(len(table_rows)), 1 + len(table_rows) // _ITEMS_AT_ONCE)
        found = (self._graph.extra_outputs(_request(table_rows[part], categories.take(part), 0)) for part in parts)
        vectors, biases, weights = zip(*found, strict=True)
        return np.concatenate(vectors), np.concatenate(biases), weights[0]

    def _logits(self, batch: Batch, places: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        table_rows = np.append(batch["items"][places], self._top.items.items[numbers])
        categories = batch["categories"].take(places).above(self._top.items.categories.take(numbers))
        return self._graph.on_arrays(_request(table_rows, categories, len(places)))[0]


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


def _logits(scorer: Any, encoded: Any) -> np.ndarray:
    """Each row's candidate against the first row's history."""
    batch = (encoded.arrays if scorer.is_export else encoded.batch)(encoded._all_rows())
    if not scorer.is_export:
        one = {"history": batch["history"][:1], "candidates": batch["candidates"].T}
        return _call(scorer.model, scorer.device, batch | one)[0].numpy()
    history, graph = batch["history"].take([0]), scorer._ranking_model
    blocks = in_blocks(batch["candidates"][:, 0], len(history.values))
    return np.concatenate(
        [graph.on_arrays(batch | {"history": history, "candidates": each[None]})[0] for each in blocks]
    )


def _with_first_history(task: Any, rows: HistoryRows) -> Any:
    """The encoded rows as if each had brought the first one's history, for their shares of unknown ids."""
    table, metadata = pa.Table.from_batches(rows.store.batches()), dict(rows.store.metadata)
    for name in ("history", "position"):
        table = table.set_column(table.column_names.index(name), name, table[name].take(np.zeros(len(table), int)))
    metadata["unknown_users"] = metadata.get("unknown_users", 0) * len(table)
    return task.encoded(RowsInMemory(table, rows.histories, **metadata))
