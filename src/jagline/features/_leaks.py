"""Warnings about training rows that would give a model which looks good and is useless."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from jagline.features._encoder import Encoder
from jagline.formats._chunk import column_key
from jagline.formats._keys import hash_integers
from jagline.util._auc import auc_by_group

_MOST_ROWS, _MOST_CELLS = 10_000, 400_000
_NEARLY_PERFECT = 0.98  # AUC
_FEWEST_ROWS = 20
_BY_CHANCE = 1e-6
_OUTCOMES = (
    "conversion",
    "converted",
    "convert",
    "purchase",
    "purchased",
    "buy",
    "bought",
    "ordered",
    "install",
    "cvr",
)


class LabelCheck:
    """Watches encoded rows go by, and keeps an even sample of them."""

    def __init__(self, encoder: Encoder, rows: int) -> None:
        self._encoder, self._seen = encoder, 0
        wanted = min(_MOST_ROWS, _MOST_CELLS // max(1, encoder.layout.indexed_fields))
        self._bound = np.uint64(int(min(1, wanted / rows) * (2**64 - 2048)))
        self._kept: list[pa.RecordBatch] = []
        self._lowest, self._highest = np.inf, -np.inf

    def add(self, batch: pa.RecordBatch) -> None:
        labels = _labels(batch["label"])
        self._lowest = np.fmin(self._lowest, np.fmin.reduce(labels))
        self._highest = np.fmax(self._highest, np.fmax.reduce(labels))
        self._kept.append(batch.filter(hash_integers(np.arange(self._seen, self._seen + len(batch))) <= self._bound))
        self._seen += len(batch)

    @property
    def sample(self) -> pa.RecordBatch:
        return pa.concat_batches(self._kept)

    def warnings(self) -> Iterator[str]:
        schema, rows = self._encoder.schema, self.sample
        for number, label in enumerate(schema.labels):
            if not self._lowest[number] < self._highest[number]:  # type: ignore[index]
                yield (
                    f"every training row has the same {label.name}, so there is nothing to learn; check --label, "
                    "--positive and the rows"
                )
            elif len(rows) >= _FEWEST_ROWS and schema.format in ("table", "criteo") and "index" in rows.schema.names:
                yield from self._leaks(rows, label.name, _labels(rows["label"])[:, number])

    def _leaks(self, rows: pa.RecordBatch, label: str, labels: np.ndarray) -> Iterator[str]:
        known, named = ~np.isnan(labels), set()
        for number, field in enumerate(self._encoder.schema.indexed):
            if field.kind == "multi-valued" or field.name in named:
                continue
            index = rows["index"].flatten().to_numpy()
            if self._encoder.layout.one_per_field:
                values = index[number :: self._encoder.layout.indexed_fields]
            else:
                values = index[rows["field"].flatten().to_numpy() == number]
            if sign := _sign_of_leak(field.name, values[known], labels[known] > 0.5):
                named.add(field.name)
                yield (
                    f"{field.name} {sign.format(label=label)}. If it is known only after {label} is, leave it out "
                    f"with --ignore {field.name}"
                )


def _labels(column: pa.Array) -> np.ndarray:
    """[rows, labels]"""
    flat = column.flatten() if pa.types.is_nested(column.type) else column
    return flat.to_numpy().reshape(len(column), column.type.list_size if pa.types.is_nested(column.type) else 1)


def _sign_of_leak(name: str, values: np.ndarray, positive: np.ndarray) -> str | None:
    if positive.all() or not positive.any():
        return None
    _, values, counts = np.unique(values, return_inverse=True, return_counts=True)
    positives, rate = np.bincount(values, positive), positive.mean()
    # Each row is scored by the other half of the rows, or a column with a value for each row would look perfect.
    half = hash_integers(np.arange(len(values))) & np.uint64(1) == 1
    scores = np.empty(len(values))
    for side in (half, ~half):
        seen, hits = (np.bincount(values[side], each, len(counts)) for each in (None, positive[side]))
        scores[~side] = ((hits + rate) / (seen + 1))[values[~side]]
    if (
        min(positive.sum(), (~positive).sum()) >= _FEWEST_ROWS / 2
        and (auc := auc_by_group(scores, positive)) >= _NEARLY_PERFECT
    ):
        return f"alone nearly gives {{label}}, with an AUC of {auc:.3f}"
    # A later outcome, such as a purchase, is two-valued and happens only after a click.
    always = counts[positives == counts].max(initial=0) if len(counts) <= 3 else 0
    is_outcome = column_key(name).removeprefix("is").removeprefix("has") in _OUTCOMES
    if always and (is_outcome or always * math.log(rate) < math.log(_BY_CHANCE)):
        return f"looks like a second outcome: all {always:,} rows that have one of its values have a positive {{label}}"
    return None
