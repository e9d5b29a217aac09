"""`Model.rank` for a click model: the context is encoded once, and its lists and histories go through the model once.

The context and the candidates are each encoded to the usual columns, in which the other's fields are zero or empty. So
adding the two gives the joined rows. What the model pools is not added here, but given as one row under `CONTEXT`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.features._encoder import CONTEXT, Layout
from jagline.features._spelling import as_lists
from jagline.features._splits import content_of
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._task import Encoded, as_arrays
from jagline.recipes.ctr._options import Options

_ENTRIES = ["index", "field", "value"]


def pooled_columns(layout: Layout, options: Options) -> list[str]:
    """The columns of the context that the model takes as one row. Other pooling than by field mixes the two sides."""
    histories = [f"history_{number}" for number in range(len(layout.history_items))]
    return histories + _ENTRIES * (not layout.one_per_field and options.pooling == "field")


def rank_scores(scorer: Scorer, context: Encoded, candidates: Encoded) -> tuple[np.ndarray, Callable[[], Mapping]]:
    task: Any = scorer.task
    layout, onnx = task.features._encoder.layout, scorer._ranking_model
    pooled = [] if scorer.is_export and onnx is None else pooled_columns(layout, task.options)
    one, many = context._all_rows(), candidates._all_rows()
    names = [name for name in many.schema.names if name in (*_ENTRIES, "vectors") or name.startswith("history_")]
    columns = {name: many[name] if name in pooled else _added(many[name], one[name], name, layout) for name in names}
    # A matrix product may round a row by its place. Equal candidates are scored once, so that they tie.
    _, firsts, copies = np.unique(
        content_of([many[name] for name in names if name != "value"]), return_index=True, return_inverse=True
    )
    cost, distinct = task.entries(one.select(pooled)) if pooled else 0, pa.record_batch(columns).take(firsts)
    encoded = Encoded(MemoryStore(distinct), entries=lambda rows: task.entries(rows) + cost, arrays=as_arrays)
    if pooled:
        outputs = scorer._stream_with(encoded, CONTEXT, one.select(pooled))
    else:
        outputs = (logits for _, logits in scorer.stream(encoded))
    scores = np.concatenate([task.decode(logits)[task._ranked_by] for logits in outputs])[copies]
    return scores, lambda: {name: max(share, candidates.unknown()[name]) for name, share in context.unknown().items()}


def _added(many: pa.Array, one: pa.Array, name: str, layout: Layout) -> pa.Array:
    """A column of the joined rows, from that of the candidates and that of the context."""
    values, more = many.flatten().to_numpy(), one.flatten().to_numpy()
    if name == "vectors":
        return pa.FixedSizeListArray.from_arrays((values.reshape(len(many), -1) + more).ravel(), len(more))
    lengths = many.value_lengths().to_numpy()
    if name == "index" and layout.one_per_field:
        return as_lists((values.reshape(len(many), -1) + more).ravel(), lengths)
    return as_lists(
        np.insert(values, lengths.cumsum().repeat(len(more)), np.tile(more, len(many))), lengths + len(more)
    )
