"""Checks on the labels of the encoded training rows: one class alone, and columns that give the label away."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._encoder import Encoder, entries_by_field
from jagline.features._reader import label_matrix
from jagline.features._sparse import SparseEncoder
from jagline.features._targets import Binary
from jagline.formats._keys import hash_integers
from jagline.util._auc import auc_by_group

_MOST_ROWS, _MOST_CELLS = 10_000, 400_000
_PARTS = 8
_NEARLY_PERFECT, _FAR_FROM_PERFECT = 0.98, 0.8  # AUCs
_FEWEST_ROWS = 20
_BY_CHANCE = 0.01  # that any column of a small table is named wrongly
_NEARLY_ALL, _TIMES_AS_OFTEN = 0.95, 20
_TELLING = 0.1  # the share of the positive rows that one id of a list must account for


class LabelCheck:
    """Watches the first `rows` encoded rows go by, and keeps an even sample of them. It starts after `seen` rows."""

    def __init__(self, encoder: Encoder, rows: int, seen: int = 0) -> None:
        self._encoder, self._rows, self._seen = encoder, rows, seen
        wanted = min(_MOST_ROWS, _MOST_CELLS // max(1, encoder.layout.indexed_fields))
        self._bound = np.uint64(int(min(1, wanted / rows) * (2**64 - 2048)))
        self._kept: list[pa.RecordBatch] = []
        self._lowest, self._highest = np.inf, -np.inf
        self._weight = 0.0
        self._parts: dict[str, np.ndarray] = defaultdict(partial(np.zeros, (2, _PARTS)))

    def add(self, whole: pa.RecordBatch) -> pa.RecordBatch:
        labels = label_matrix(whole)
        self._lowest = np.fmin(self._lowest, np.fmin.reduce(labels))
        self._highest = np.fmax(self._highest, np.fmax.reduce(labels))
        numbers = np.arange(self._seen, min(self._seen + len(whole), self._rows))
        batch, labels = whole.slice(0, len(numbers)), labels[: len(numbers)]
        self._kept.append(batch.filter(hash_integers(numbers) <= self._bound))
        weights = batch["weight"].to_numpy() if "weight" in batch.schema.names else np.ones(len(batch))
        for _, known, outcomes in self._encoder.schema.target.outcomes(labels):
            parts, own = numbers[known] * _PARTS // self._rows, weights[known]
            for name, outcome in outcomes.items():
                self._parts[name] += [np.bincount(parts, term, _PARTS) for term in (own * outcome, own)]
        self._weight += float(weights.sum())
        self._seen += len(numbers)
        return whole

    @property
    def state(self) -> list[Any]:
        return [self.sample, self._lowest, self._highest, self._weight, dict(self._parts)]

    def merge(self, state: list[Any]) -> None:
        """Add the `state` of a check of the next rows."""
        sample, lowest, highest, weight, parts = state
        self._kept.append(sample)
        self._lowest, self._highest = np.fmin(self._lowest, lowest), np.fmax(self._highest, highest)
        self._weight += weight
        for name, sums in parts.items():
            self._parts[name] += sums

    @cached_property
    def sample(self) -> pa.RecordBatch:
        return pa.concat_batches(self._kept)

    @property
    def label_parts(self) -> dict[str, list[list[float]]]:
        """For each outcome, its sum and its count in each eighth of the rows, with weights whose mean is 1."""
        return {name: (own * self._rows / (self._weight or 1)).round(3).tolist() for name, own in self._parts.items()}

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
        if len(self.sample) < _FEWEST_ROWS:
            return found
        for each, known, outcomes in schema.target.outcomes(label_matrix(self.sample)):
            label, positives = each.name, [outcome > 0.5 for outcome in outcomes.values()]
            if not positives:
                continue
            (first := np.zeros(len(known), bool))[known] = positives[0]
            for name, values in self._readings(first):
                places = np.unique(values[known], return_inverse=True)[1]
                sign = _gives_away(places, positives, label)
                if not sign and isinstance(each, Binary):
                    sign = _follows(places, positives[0], label, len(schema.indexed))
                if sign and name not in found:
                    remedy = "of the rows" if isinstance(self._encoder, SparseEncoder) else f"with --ignore {name}"
                    found[name] = f"{name} {sign}. If it is known only after {label} is, leave it out {remedy}"
        return found

    def _readings(self, positive: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Each column with a value for each row. A list has two: whether it is empty, and has its most telling id."""
        encoder, sample = self._encoder, self.sample
        if not encoder.layout.indexed_fields:
            return
        index, fields = encoder.entries_of(sample)
        owners = pc.list_parent_indices(sample["index"]).to_numpy()
        by_field = entries_by_field(fields, encoder.layout.indexed_fields)
        for number, (field, own) in enumerate(zip(encoder.schema.indexed, by_field, strict=True)):
            if not field.is_list:
                yield field.name, index[own]
            elif len(own):
                ids, places = np.unique(index[own], return_inverse=True)
                leads = np.bincount(places, np.where(positive[owners[own]], 1, -_TIMES_AS_OFTEN))
                telling = [index[own] == ids[leads.argmax()]] * bool(leads.max() > _TELLING * positive.sum())
                for has in (index[own] != 2 * number, *telling):
                    yield field.name, np.bincount(owners[own][has], minlength=len(sample)) > 0


def _gives_away(values: np.ndarray, outcomes: list[np.ndarray], label: str) -> str | None:
    """`values` are numbered from 0. The AUC is the mean over the label's outcomes, in which rare ones count less."""
    aucs, weights = [], []
    # Each row is scored by the other half of the rows, or a column with a value for each row would look perfect.
    half = hash_integers(np.arange(len(values))) & np.uint64(1) == 1
    for positive in (each for each in outcomes if min(each.sum(), (~each).sum()) >= _FEWEST_ROWS / 2):
        rate, scores = positive.mean(), np.empty(len(values))
        for side in (half, ~half):
            seen, positives = (np.bincount(values[side], each, values.max() + 1) for each in (None, positive[side]))
            scores[~side] = ((positives + rate) / (seen + 1))[values[~side]]
        aucs.append(auc_by_group(scores, positive))
        weights.append(rate * (1 - rate))
        if aucs[-1] < _FAR_FROM_PERFECT:
            return None
    if aucs and (auc := np.average(aucs, weights=weights)) >= _NEARLY_PERFECT:
        return f"alone nearly gives {label}, with an AUC of {auc:.3f}"
    return None


def _follows(values: np.ndarray, positive: np.ndarray, label: str, columns: int) -> str | None:
    if positive.all() or not positive.any():
        return None
    rate = positive.mean()
    # A later outcome, such as a purchase or a time spent, is 0 or empty unless the label is positive.
    is_set = values != np.bincount(values[~positive]).argmax()
    hits, misses = int((is_set & positive).sum()), int((is_set & ~positive).sum())
    if not hits or (share := hits / (hits + misses)) < _NEARLY_ALL:
        return None
    surprise = hits * math.log(share / rate) + (misses and misses * math.log((1 - share) / (1 - rate)))
    if hits / rate >= _TIMES_AS_OFTEN * misses / (1 - rate) and surprise > math.log(columns / _BY_CHANCE):
        return (
            f"looks like a later outcome of {label}: wherever it leaves its usual value, {label} is positive in "
            f"{share:.1%} of the rows, against {rate:.1%} of all rows"
        )
    return None
