"""`--negative-rate`: weights that undo the downsampling of a log's negative rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

import jagline as jl
from jagline.loading._derived import derived


def as_whole_log(store: jl.Store, rate: float) -> jl.Store:
    """Rows that were held out of the training log, with weights by which they score as the whole log would."""

    def batches() -> Iterator[pa.RecordBatch]:
        for batch in store.batches():
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            labels = batch["label"].flatten() if pa.types.is_nested(batch["label"].type) else batch["label"]
            weights = np.where(labels.to_numpy().reshape(len(batch), -1)[:, 0] == 0, 1 / rate, 1)
            given = batch["weight"].to_numpy() if "weight" in columns else 1
            yield pa.record_batch(columns | {"weight": (weights * given).astype(np.float32)})

    return derived(store, "its rows, weighted as in the whole log", batches, rate)


def weigh_other_tasks(batch: dict[str, Any], context: jl.Context, rate: float) -> dict[str, Any]:
    """A transform that weights the kept negatives by 1 / rate for every label but the first.

    The rows were sampled by the first label, so a shift of its logit corrects it. No shift would correct the others.
    """
    if not context.training:
        return batch
    weights = torch.ones_like(batch["label"])
    weights[:, 1:] = torch.where(batch["label"][:, :1] == 0, 1 / rate, 1)
    return batch | {"weight": weights * batch["weight"][:, None] if "weight" in batch else weights}
