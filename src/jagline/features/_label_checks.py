"""Checks on the labels of the encoded training rows: one class alone, and columns that give the label away."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from jagline.features._encoder import Encoder
from jagline.features._reader import label_matrix
from jagline.formats._keys import hash_integers
from jagline.util._auc import auc_by_group

_MOST_ROWS, _MOST_CELLS = 10_000, 400_000
_PARTS = 8
_NEARLY_PERFECT = 0.98  # AUC
_FEWEST_ROWS = 20
_BY_CHANCE = 1e-6
_NEARLY_ALL, _TIMES_AS_OFTEN = 0.95, 20


class LabelCheck:
    """Watches the first `rows` encoded rows go by, and keeps an even sample of them."""

    def __init__(self, encoder: Encoder, rows: int) -> None:
        self._encoder, self._rows, self._seen = encoder, rows, 0
        wanted = min(_MOST_ROWS, _MOST_CELLS // max(1, encoder.layout.indexed_fields))
        self._bound = np.uint64(int(min(1, wanted / rows) * (2**64 - 2048)))
        self._kept: list[pa.RecordBatch] = []
        self._lowest, self._highest = np.inf, -np.inf
        self._parts = np.zeros((len(encoder.schema.target.labels), 2, _PARTS))

    def add(self, batch: pa.RecordBatch) -> None:
        labels = label_matrix(batch)
        self._lowest = np.fmin(self._lowest, np.fmin.reduce(labels))
        self._highest = np.fmax(self._highest, np.fmax.reduce(labels))
        numbers = np.arange(self._seen, min(self._seen + len(batch), self._rows))
        batch, labels = batch.slice(0, len(numbers)), labels[: len(numbers)]
        self._kept.append(batch.filter(hash_integers(numbers) <= self._bound))
        for parts, own in zip(self._parts, labels.T, strict=True):
            parts += [np.bincount(numbers * _PARTS // self._rows, x, _PARTS) for x in (np.nan_to_num(own), own == own)]
        self._seen += len(numbers)

    @cached_property
    def sample(self) -> pa.RecordBatch:
        return pa.concat_batches(self._kept)

    @property
    def label_parts(self) -> dict[str, list[list[float]]]:
        """For each label, its sum and its count in each eighth of the rows."""
        return dict(zip(self._encoder.schema.target.names, self._parts.round(3).tolist(), strict=True))

    def warnings(self) -> Iterator[str]:
        for number, label in enumerate(self._encoder.schema.target.names):
            if not self._lowest[number] < self._highest[number]:  # type: ignore[index]
                yield (
                    f"every training row has the same {label}, so there is nothing to learn; check --label, "
                    "--positive and the rows"
                )
        yield from self.leaks.values()

    @cached_property
    def leaks(self) -> dict[str, str]:
        """A sentence for each column that looks like a later outcome of a label."""
        schema, found = self._encoder.schema, dict[str, str]()
        by_field = self._encoder.rows_by_field(self.sample) if len(self.sample) >= _FEWEST_ROWS else []
        for label, labels in zip(schema.target.names, label_matrix(self.sample).T, strict=True):
            known = ~np.isnan(labels)
            for field, values in zip(schema.indexed, by_field, strict=False):
                if field.is_list or field.name in found:
                    continue
                if sign := _sign_of_leak(values[known], labels[known] > 0.5, label):
                    advice = f"If it is known only after {label} is, leave it out with --ignore {field.name}"
                    found[field.name] = f"{field.name} {sign}. {advice}"
        return found


def _sign_of_leak(values: np.ndarray, positive: np.ndarray, label: str) -> str | None:
    if positive.all() or not positive.any():
        return None
    _, values, counts = np.unique(values, return_inverse=True, return_counts=True)
    rate = positive.mean()
    # Each row is scored by the other half of the rows, or a column with a value for each row would look perfect.
    half = hash_integers(np.arange(len(values))) & np.uint64(1) == 1
    scores = np.empty(len(values))
    for side in (half, ~half):
        seen, positives = (np.bincount(values[side], each, len(counts)) for each in (None, positive[side]))
        scores[~side] = ((positives + rate) / (seen + 1))[values[~side]]
    if (
        min(positive.sum(), (~positive).sum()) >= _FEWEST_ROWS / 2
        and (auc := auc_by_group(scores, positive)) >= _NEARLY_PERFECT
    ):
        return f"alone nearly gives {label}, with an AUC of {auc:.3f}"
    # A later outcome, such as a purchase or a time spent, is 0 or empty unless the label is positive.
    is_set = values != np.bincount(values[~positive]).argmax()
    hits, misses = int((is_set & positive).sum()), int((is_set & ~positive).sum())
    if not hits or (share := hits / (hits + misses)) < _NEARLY_ALL:
        return None
    surprise = hits * math.log(share / rate) + (misses and misses * math.log((1 - share) / (1 - rate)))
    if hits / rate >= _TIMES_AS_OFTEN * misses / (1 - rate) and surprise > -math.log(_BY_CHANCE):
        return (
            f"looks like a later outcome of {label}: wherever it leaves its usual value, {label} is positive in "
            f"{share:.1%} of the rows, against {rate:.1%} of all rows"
        )
    return None
