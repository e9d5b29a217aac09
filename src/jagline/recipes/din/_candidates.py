"""`Model.rank`: given candidates for one history, which is read, looked up and sent to the model once."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.features._targets import sigmoid
from jagline.formats import MemoryRows
from jagline.formats._chunk import column_key
from jagline.formats._raw_input import Source
from jagline.formats._roles import EXCLUDE, HISTORY, HISTORY_CATEGORIES, ITEM, USER, Role
from jagline.interactions._histories import HistoryRows, RowsInMemory
from jagline.interactions._layouts import names_for
from jagline.pipeline._candidates import joined_rows
from jagline.pipeline._scorer import Scorer, _call
from jagline.recipes.din._top import in_blocks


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
