"""Parsed rows to rows of the embedding table."""

import json
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from jagline.features._buckets import bucket_numbers
from jagline.features._cells import as_lists
from jagline.features._feature_index import FieldLookup
from jagline.features._layout import Layout
from jagline.features._rows import MISSING_KEY, PASSED_ON
from jagline.features._schema import BUCKETED_KINDS, SPARSE_FORMATS, Schema
from jagline.formats._chunk import column_key
from jagline.formats._keys import KeyIndex

NEW_FIELDS = "(fields not seen in training)"
LARGEST_DEVIATIONS = 10.0  # of a vector's entry, so that one wild value cannot swamp a model
_Columns = dict[str, Any]


@dataclass(frozen=True, kw_only=True, eq=False)
class Encoder:
    """The table's rows are: for each indexed field one for a missing and one for an unknown id; buckets; then ids."""

    schema: Schema
    edges: list[list[float]]
    """For each bucketed field, where each of its buckets but the first begins."""
    vocabulary: np.ndarray
    hash_buckets: int | None
    lookup: FieldLookup
    scales: list[list[float]] = field(default_factory=list)
    """The mean and the deviation of each entry of the vectors."""
    rows_by_position: np.ndarray | None = None

    @cached_property
    def first_id_row(self) -> int:
        return 2 * len(self.schema.indexed) + sum(len(edges) + 1 for edges in self.edges)

    @cached_property
    def layout(self) -> Layout:
        schema, ordered = self.schema, ("numeric", "time", "hour")
        buckets = [(number, first, len(edges) + 1) for number, (first, edges) in self.buckets.items()]
        return Layout(
            table_rows=max(1, self.first_id_row + (self.hash_buckets or len(self.vocabulary))),
            indexed_fields=len(schema.indexed),
            one_per_field=all(each.kind != "multi-valued" for each in schema.indexed),
            buckets=tuple(each for each in buckets if schema.fields[each[0]].kind in ordered),
            vector_widths=tuple(each.width for each in schema.fields if each.kind == "vector"),
            history_items=tuple(schema.item_of(each) for each in schema.fields if each.kind == "history"),
        )

    @cached_property
    def table_digest(self) -> str:
        """Equal for two encoders whose table rows stand for the same things, whatever their labels."""
        fields = [(column_key(each.name), each.kind) for each in self.schema.indexed]
        digest = xxhash.xxh3_64(json.dumps([fields, self.edges, self.hash_buckets]).encode())
        digest.update(self.vocabulary.data)
        return digest.hexdigest()

    @cached_property
    def buckets(self) -> dict[int, tuple[int, np.ndarray]]:
        """Each bucketed field's first table row and edges."""
        numbers = [number for number, each in enumerate(self.schema.fields) if each.kind in BUCKETED_KINDS]
        firsts = np.cumsum([2 * len(self.schema.indexed), *(len(edges) + 1 for edges in self.edges)])[:-1].tolist()
        edges = [np.array(each, np.float32 if self.schema.version > 1 else np.float64) for each in self.edges]
        return dict(zip(numbers, zip(firsts, edges, strict=True), strict=True))

    def for_positions(self, keys: np.ndarray | None) -> "Encoder":
        """The same encoder, for rows that hold positions in `keys` in place of keys."""
        return self if keys is None else replace(self, rows_by_position=self._id_rows(keys))

    def encode(self, rows: pa.RecordBatch, unknown: Counter[str]) -> pa.RecordBatch:
        """The store's columns for these rows. Unknown ids are added to `unknown`, by field."""
        columns = self._sparse(rows, unknown) if self.schema.format in SPARSE_FORMATS else self._table(rows, unknown)
        return pa.record_batch(columns | {name: rows[name] for name in PASSED_ON if name in rows.schema.names})

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.vocabulary)

    @cached_property
    def _names(self) -> list[str]:
        return self.schema.field_names

    def _id_rows(self, keys: np.ndarray) -> np.ndarray:
        """Table rows, which for unknown ids lie below `first_id_row`."""
        if self.rows_by_position is not None:
            return self.rows_by_position.take(keys, mode="clip")  # which is the quickest mode
        if self.hash_buckets:
            return (keys % np.uint64(self.hash_buckets)).astype(np.int32) + self.first_id_row
        return self._index.find(keys) + self.first_id_row

    def bucket_rows(self, number: int, values: np.ndarray) -> np.ndarray:
        first, edges = self.buckets[number]
        rows = bucket_numbers(edges, values) + np.int32(first)
        rows[np.isnan(values).nonzero()] = 2 * number
        return rows

    def id_rows(self, keys: np.ndarray, missing_rows: Any) -> np.ndarray:
        """`missing_rows` is the field's row for missing ids, for all keys or for each. The next is for unknown ids."""
        rows, present = self._id_rows(keys), keys != MISSING_KEY
        # A field's own two rows lie below all ids'. Masks and `where` would branch on every cell.
        return np.maximum(rows * ((rows >= self.first_id_row) & present), present + missing_rows)

    def joined(
        self, rows: dict[int, np.ndarray], lengths: dict[int, np.ndarray], vectors: np.ndarray | None, count: int
    ) -> _Columns:
        """A table's columns, from each field's table rows, the lengths of those that are lists, and its vectors."""
        layout = self.layout
        columns = self._indexed([rows[number] for number in range(layout.indexed_fields)], lengths, count)
        if vectors is not None:
            columns["vectors"] = self._standardised(vectors)
        for place, number in enumerate(range(layout.fields - len(layout.history_items), layout.fields)):
            columns[f"history_{place}"] = as_lists(rows[number], lengths[number])
        return columns

    def _table(self, parsed: pa.RecordBatch, unknown: Counter[str]) -> _Columns:
        rows, lengths, vectors = {}, {}, []
        for number, each in enumerate(self.schema.fields):
            cells = parsed[str(number)]
            values = (cells.flatten() if pa.types.is_nested(cells.type) else cells).to_numpy()
            if each.kind == "vector":
                vectors.append(values.reshape(len(cells), -1))
            elif number in self.buckets:
                rows[number] = self.bucket_rows(number, values)
            else:
                missing_row = np.int32(2 * (self.schema.item_of(each) if each.kind == "history" else number))
                rows[number] = self.id_rows(values, missing_row)
                unknown[self._names[number]] += int(np.count_nonzero(rows[number] == missing_row + 1))
            if pa.types.is_list(cells.type):
                lengths[number] = cells.value_lengths().to_numpy()
        return self.joined(rows, lengths, np.concatenate(vectors, axis=1) if vectors else None, len(parsed))

    def _indexed(self, columns: list[np.ndarray], lengths: dict[int, np.ndarray], count: int) -> _Columns:
        if not columns:
            return {}
        if self.layout.one_per_field:  # the field is the position, and every value is 1
            return {"index": as_lists(np.array(columns, np.int32).T.ravel(), np.full(count, len(columns)))}
        ones = np.ones(count, np.int32)
        counts = np.array([lengths.get(number, ones) for number in range(len(columns))]).T
        fields = np.repeat(np.tile(np.arange(len(columns), dtype=np.int16), count), counts.ravel())
        index = np.empty(len(fields), np.int32)
        index[np.argsort(fields, kind="stable")] = np.concatenate(columns)
        return _entries(counts.sum(axis=1), index, fields, np.ones(len(index), np.float32))

    def _standardised(self, matrix: np.ndarray) -> pa.Array:
        """With 0, the mean, for what is missing."""
        mean, deviation = np.array(self.scales)
        scaled = np.nan_to_num((matrix - mean) / deviation).clip(-LARGEST_DEVIATIONS, LARGEST_DEVIATIONS)
        return pa.FixedSizeListArray.from_arrays(scaled.astype(np.float32).ravel(), matrix.shape[1])

    def _sparse(self, rows: pa.RecordBatch, unknown: Counter[str]) -> _Columns:
        is_feed = self.schema.format == "feed"
        keys, owners, values = (
            rows[name].flatten().to_numpy() for name in ("keys", "ids" if is_feed else "owners", "values")
        )
        lengths, fields = rows["keys"].value_lengths().to_numpy(), self.fields_of(owners)
        if is_feed:
            kept = (owners != 0) | (self.lookup.find(owners) >= 0)  # id 0 is padding, unless the index lists it
        else:
            kept = fields >= 0
            unknown[NEW_FIELDS] += int(np.count_nonzero(~kept))
        if not kept.all():
            lengths = np.bincount(np.repeat(np.arange(len(lengths)), lengths)[kept], minlength=len(lengths))
            keys, fields, values = keys[kept], fields[kept], values[kept]
        index = self._id_rows(keys)
        new = index < self.first_id_row
        index[new] = 2 * fields[new].astype(np.int32) + 1
        for number, count in enumerate(np.bincount(fields[new]).tolist()):
            unknown[self._names[number]] += count
        return _entries(lengths, index, fields, _squashed(values))

    def fields_of(self, owners: np.ndarray) -> np.ndarray:
        """For sparse rows, from a feed's ids or libffm's field numbers. A table's are given back."""
        if self.schema.format not in SPARSE_FORMATS:
            return owners.astype(np.int16)
        fields = self.lookup.find(owners)
        if self.schema.format == "feed":  # whose last field has the ids that its index does not list
            fields[fields < 0] = len(self.schema.fields) - 1
        return fields


def _entries(lengths: np.ndarray, index: np.ndarray, fields: np.ndarray, values: np.ndarray) -> _Columns:
    return {name: as_lists(flat, lengths) for name, flat in (("index", index), ("field", fields), ("value", values))}


def _squashed(values: np.ndarray) -> np.ndarray:
    """Values up to 1 in size as they are, and 1 + log of larger ones, so that a raw count cannot swamp a model."""
    size = np.abs(values)
    return np.copysign(np.minimum(size, 1) + np.log(np.maximum(size, 1)), values).astype(np.float32)
