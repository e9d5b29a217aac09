"""Checks on an even sample of the encoded training rows: labels that leak, and columns whose values have shifted."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.features._encoder import Encoder
from jagline.features._reader import flat
from jagline.features.kinds import Bucketed
from jagline.formats._chunk import column_key
from jagline.formats._keys import hash_integers
from jagline.util._auc import auc_by_group

_MOST_ROWS, _MOST_CELLS = 10_000, 400_000
_NEARLY_PERFECT = 0.98  # AUC
_FEWEST_ROWS = 20
_BY_CHANCE = 1e-6
_OUTCOME = re.compile(r"(is|has)?(conversion|convert(ed)?|purchased?|buy|bought|ordered|install|cvr)")

Profile = dict[str, Any]  # JSON, by field
_BINS = 10
_SHIFTED = 0.15  # the share of a column's values that must have moved, beyond what chance would move
_SHIFTED_DEVIATIONS = 0.5  # how far the entries of a vector must have moved, on average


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
        for number, label in enumerate(schema.target.labels):
            if not self._lowest[number] < self._highest[number]:  # type: ignore[index]
                yield (
                    f"every training row has the same {label.name}, so there is nothing to learn; check --label, "
                    "--positive and the rows"
                )
            elif len(rows) >= _FEWEST_ROWS:
                yield from self._leaks(rows, label.name, _labels(rows["label"])[:, number])

    def _leaks(self, rows: pa.RecordBatch, label: str, labels: np.ndarray) -> Iterator[str]:
        known, named = ~np.isnan(labels), set()
        for field, values in zip(self._encoder.schema.indexed, _rows_by_field(self._encoder, rows), strict=True):
            if field.is_list or field.name in named:
                continue
            if sign := _sign_of_leak(field.name, values[known], labels[known] > 0.5):
                named.add(field.name)
                yield (
                    f"{field.name} {sign.format(label=label)}. If it is known only after {label} is, leave it out "
                    f"with --ignore {field.name}"
                )


def _labels(column: pa.Array) -> np.ndarray:
    """[rows, labels]"""
    return flat(column).to_numpy().reshape(len(column), getattr(column.type, "list_size", 1))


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
    is_outcome = _OUTCOME.fullmatch(column_key(name))
    if always and (is_outcome or always * math.log(rate) < math.log(_BY_CHANCE)):
        return f"looks like a second outcome: all {always:,} rows that have one of its values have a positive {{label}}"
    return None


def profile_of(encoder: Encoder, sample: pa.RecordBatch) -> Profile:
    """For numbers, the shares of ten ranges; for ids, of the ten commonest; for vectors, the mean."""
    profile: Profile = {}
    for name, number, rows in _steady_fields(encoder, sample):
        distinct, counts = np.unique(rows[rows >= encoder.first_id_row], return_counts=True)
        commonest = distinct[np.argsort(-counts, kind="stable")[:_BINS]].tolist()
        profile[name] = {"ids": commonest, "counts": _counts(encoder, number, rows, commonest).tolist()}
    return profile | {
        name: {"mean": mean.round(3).tolist(), "rows": len(sample)} for name, mean in _means(encoder, sample)
    }


def shifted(earlier: Profile, encoder: Encoder, sample: pa.RecordBatch, new_rows: np.ndarray) -> list[str]:
    """The columns whose values differ from the `earlier` profile. `new_rows` stand for other ids than they did."""
    found = []
    for name, number, rows in _steady_fields(encoder, sample):
        if name in earlier and len(rows) and (before := np.array(earlier[name]["counts"])).any():
            now = _counts(encoder, number, np.where(np.isin(rows, new_rows), -1, rows), earlier[name]["ids"])
            by_chance = math.sqrt(len(now) * (1 / before.sum() + 1 / now.sum())) / 2
            if np.abs(before / before.sum() - now / now.sum()).sum() / 2 > _SHIFTED + by_chance:
                found.append(encoder.schema.fields[number].name)
    for name, mean in _means(encoder, sample):
        by_chance = 2 * math.sqrt(1 / earlier[name]["rows"] + 1 / len(sample)) if name in earlier else math.inf
        if np.abs(mean - earlier.get(name, {}).get("mean", 0)).mean() > _SHIFTED_DEVIATIONS + by_chance:
            found.append(name)
    return list(dict.fromkeys(found))


def _counts(encoder: Encoder, number: int, rows: np.ndarray, ids: list[int]) -> np.ndarray:
    """The first bin is of missing values, and for ids the second is of all that are not listed."""
    if isinstance(field := encoder.schema.fields[number], Bucketed):
        bins = 2 + (rows - encoder.field_slots[number].first) * _BINS // field.table_rows
    else:
        bins = 1 + ((rows[:, None] == np.array(ids, int)) * np.arange(1, len(ids) + 1)).sum(1)
    return np.bincount(np.where(rows == 2 * number, 0, bins), minlength=_BINS + 2)


def _rows_by_field(encoder: Encoder, sample: pa.RecordBatch) -> list[np.ndarray]:
    """The table rows of each indexed field."""
    if not (count := encoder.layout.indexed_fields):
        return []
    index = sample["index"].flatten().to_numpy()
    fields = np.arange(len(index)) % count if encoder.layout.one_per_field else sample["field"].flatten().to_numpy()
    return np.split(index[np.argsort(fields, kind="stable")], np.cumsum(np.bincount(fields, minlength=count))[:-1])


def _steady_fields(encoder: Encoder, sample: pa.RecordBatch) -> Iterator[tuple[str, int, np.ndarray]]:
    """The name, number and table rows of each indexed field that is not expected to drift."""
    for number, rows in enumerate(_rows_by_field(encoder, sample)):
        if not getattr(encoder.schema.fields[number], "drifts", False):
            yield encoder.schema.field_names[number], number, rows


def _means(encoder: Encoder, sample: pa.RecordBatch) -> Iterator[tuple[str, np.ndarray]]:
    if (widths := encoder.layout.vector_widths) and len(sample):
        means = sample["vectors"].flatten().to_numpy().reshape(len(sample), -1).mean(0, dtype=float)
        names = (field.name for field in encoder.schema.fields if field.place == "vectors")
        yield from zip(names, np.split(means, np.cumsum(widths)[:-1]), strict=True)
