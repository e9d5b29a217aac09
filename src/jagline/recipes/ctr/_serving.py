"""An exported click model's inputs and scores, without torch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.recipes import Serving

_PADDED_BATCH = 256


def score_names(labels: list[str]) -> list[str]:
    return ["score"] if len(labels) == 1 else [f"score_{label}" for label in labels]


class ClickServing(Serving):
    def __init__(self, preprocessor: Any, options: Any, scoring: Any) -> None:
        super().__init__(preprocessor, options, scoring)
        self._layout, self._names = preprocessor.features.layout, score_names(preprocessor.features.labels)
        self.schema = pa.schema(dict.fromkeys(self._names, pa.float64()))
        self.batch_size = 4096 if self._layout.one_per_field and not self._layout.history_items else _PADDED_BATCH

    def feeds(self, store: Any, size: int) -> Iterator[dict[str, np.ndarray]]:
        batches = [pa.concat_batches(list(store.batches()))] if len(store) <= size else store.batches()
        return (self._feed(batch.slice(start, size)) for batch in batches for start in range(0, len(batch), size))

    def decode(self, store: Any, outputs: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        scores = np.exp(-np.logaddexp(0, -outputs["logit"].astype(np.float64))).reshape(len(store), -1).T
        ids = {"id": pa.chunked_array(batch["id"] for batch in store.batches(["id"]))} if "id" in store.schema else {}
        return ids | dict(zip(self._names, scores, strict=True))

    def _feed(self, batch: pa.RecordBatch) -> dict[str, np.ndarray]:
        layout = self._layout
        feed = {f"history_{n}": _padded(batch[f"history_{n}"], -1)[0] for n in range(len(layout.history_items))}
        if layout.vector_widths:
            feed["vectors"] = batch["vectors"].flatten().to_numpy().reshape(len(batch), -1)
        if not layout.one_per_field:
            for name in ("index", "field", "value"):
                feed[name], feed["mask"] = _padded(batch[name], 0)
        elif layout.indexed_fields:
            feed["index"] = batch["index"].flatten().to_numpy().reshape(len(batch), -1).astype(np.int64)
        return feed


def _padded(lists: pa.Array, fill: int) -> tuple[np.ndarray, np.ndarray]:
    """At least one entry wide, and the mask of the real entries."""
    values, lengths = lists.flatten().to_numpy(), np.diff(lists.offsets.to_numpy())
    mask = np.arange(max(1, lengths.max())) < lengths[:, None]
    padded = np.full(mask.shape, fill, np.float32 if values.dtype.kind == "f" else np.int64)
    padded[mask] = values
    return padded, mask
