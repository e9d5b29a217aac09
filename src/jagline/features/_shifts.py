"""A coarse profile of each column's values, and the columns whose values have shifted since an earlier one."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.features._encoder import Encoder

Profile = dict[str, Any]  # JSON, by field
_BINS = 10
_SHIFTED = 0.15  # the share of a column's values that must have moved, beyond what chance would move
_SHIFTED_DEVIATIONS = 0.5  # how far the entries of a vector must have moved, on average


def profile_of(encoder: Encoder, sample: pa.RecordBatch) -> Profile:
    """For numbers, the shares of ten ranges; for ids, of the ten commonest; for vectors, the mean."""
    profile: Profile = {}
    for name, number, rows in _table_rows(encoder, sample):
        distinct, counts = np.unique(rows[rows >= encoder.first_id_row], return_counts=True)
        commonest = distinct[np.argsort(-counts, kind="stable")[:_BINS]].tolist()
        profile[name] = {"ids": commonest, "counts": _counts(encoder, number, rows, commonest).tolist()}
    return profile | {
        name: {"mean": mean.round(3).tolist(), "rows": len(sample)} for name, mean in _means(encoder, sample)
    }


def shifted(earlier: Profile, encoder: Encoder, sample: pa.RecordBatch, new_rows: np.ndarray) -> list[str]:
    """The columns' names. `new_rows` stand for other ids than they did. Times always move on, and are left out."""
    found = []
    for name, number, rows in _table_rows(encoder, sample):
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
    if number in encoder.buckets:
        first, edges = encoder.buckets[number]
        bins = 2 + (rows - first) * _BINS // (len(edges) + 1)
    else:
        bins = 1 + ((rows[:, None] == np.array(ids, int)) * np.arange(1, len(ids) + 1)).sum(1)
    return np.bincount(np.where(rows == 2 * number, 0, bins), minlength=_BINS + 2)


def _table_rows(encoder: Encoder, sample: pa.RecordBatch) -> Iterator[tuple[str, int, np.ndarray]]:
    if not (count := encoder.layout.indexed_fields):
        return
    index = sample["index"].flatten().to_numpy()
    fields = np.arange(len(index)) % count if encoder.layout.one_per_field else sample["field"].flatten().to_numpy()
    by_field = np.split(index[np.argsort(fields, kind="stable")], np.cumsum(np.bincount(fields, minlength=count))[:-1])
    for number, (name, field) in enumerate(zip(encoder.schema.field_names, encoder.schema.indexed, strict=False)):
        if field.kind not in ("time", "hour", "weekday"):
            yield name, number, by_field[number]


def _means(encoder: Encoder, sample: pa.RecordBatch) -> Iterator[tuple[str, np.ndarray]]:
    if (widths := encoder.layout.vector_widths) and len(sample):
        means = sample["vectors"].flatten().to_numpy().reshape(len(sample), -1).mean(0, dtype=float)
        names = (field.name for field in encoder.schema.fields if field.kind == "vector")
        yield from zip(names, np.split(means, np.cumsum(widths)[:-1]), strict=True)
