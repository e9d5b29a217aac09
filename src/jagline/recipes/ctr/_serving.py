"""An exported click model's inputs and scores, without torch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.pipeline._serving import Serving

_PADDED_BATCH = 512


def score_names(labels: list[str]) -> list[str]:
    return ["score"] if len(labels) == 1 else [f"score_{label}" for label in labels]


class ClickServing(Serving):
    def __init__(self, preprocessor: Any, options: Any, scoring: Any) -> None:
        super().__init__(preprocessor, options, scoring)
        self._layout, self._names = preprocessor.features.layout, score_names(preprocessor.features.labels)
        self.schema = pa.schema(dict.fromkeys(self._names, pa.float64()))
        self.batch_size = 4096 if self._layout.one_per_field and not self._layout.history_items else _PADDED_BATCH

    def feeds(self, store: Any, size: int) -> Iterator[dict[str, np.ndarray]]:
        batches = store.batches()
        if len(store) <= size:
            first, *others = batches
            return iter([self._feed(pa.concat_batches([first, *others]) if others else first)])
        return (self._feed(batch.slice(start, size)) for batch in batches for start in range(0, len(batch), size))

    def decode(self, store: Any, outputs: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        scores = np.exp(-np.logaddexp(0, -outputs["logit"].astype(np.float64))).reshape(len(store), -1).T
        ids = {"id": pa.chunked_array(batch["id"] for batch in store.batches(["id"]))} if "id" in store.schema else {}
        return ids | dict(zip(self._names, scores, strict=True))

    def _feed(self, batch: pa.RecordBatch) -> dict[str, np.ndarray]:
        layout = self._layout
        feed = {}
        for name in (f"history_{number}" for number in range(len(layout.history_items))):
            feed[name] = _padded(batch[name], _mask(batch[name]), -1)
        if layout.vector_widths:
            feed["vectors"] = batch["vectors"].flatten().to_numpy().reshape(len(batch), -1)
        if not layout.one_per_field:
            feed["mask"] = _mask(batch["index"])
            feed |= {name: _padded(batch[name], feed["mask"], 0) for name in ("index", "field", "value")}
        elif layout.indexed_fields:
            feed["index"] = _values(batch["index"]).reshape(len(batch), -1).astype(np.int64)
        return feed


def _values(lists: pa.Array) -> np.ndarray:
    """As `flatten` gives, in a fraction of its time for a row or two."""
    offsets = lists.offsets.to_numpy()
    return lists.values.to_numpy()[offsets[0] : offsets[-1]]


def _mask(lists: pa.Array) -> np.ndarray:
    """True on the real entries of the padded lists. It is at least one entry wide."""
    offsets = lists.offsets.to_numpy()
    lengths = offsets[1:] - offsets[:-1]
    return np.arange(max(1, lengths.max())) < lengths[:, None]


def _padded(lists: pa.Array, mask: np.ndarray, fill: int) -> np.ndarray:
    values = _values(lists)
    padded = np.full(mask.shape, fill, np.float32 if values.dtype.kind == "f" else np.int64)
    padded[mask] = values
    return padded
