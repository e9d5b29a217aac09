"""Rows of numbers and hashed ids to rows of the embedding table."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from jagline.formats import KeyIndex
from jagline.recipes.ctr._buckets import bucket_numbers
from jagline.recipes.ctr._feature_index import FieldLookup
from jagline.recipes.ctr._rows import MISSING_KEY, Cells, Entries, Rows
from jagline.recipes.ctr._schema import Schema

NEW_FIELDS = "(fields not seen in training)"

_Lists = tuple[np.ndarray, ...]  # the rows' lengths, then index, field and value


@dataclass(frozen=True, kw_only=True, eq=False)
class Encoder:
    """The table's rows are: for each field one for a missing and one for an unknown id; buckets; then ids."""

    schema: Schema
    edges: list[list[float]]
    """For each numeric field, where each of its buckets but the first begins."""
    vocabulary: np.ndarray
    hash_buckets: int | None
    lookup: FieldLookup
    rows_by_position: np.ndarray | None = None

    @property
    def table_rows(self) -> int:
        return self._first_id_row + (self.hash_buckets or len(self.vocabulary))

    def for_positions(self, keys: np.ndarray | None) -> "Encoder":
        """The same encoder, for rows that hold positions in `keys` in place of keys."""
        return self if keys is None else replace(self, rows_by_position=self._id_rows(keys))

    def encode(self, rows: Rows, unknown: Counter[str]) -> pa.RecordBatch:
        """The store's columns for these rows. Unknown ids are added to `unknown`, by field."""
        lengths, *flat = self._sparse(rows.entries, unknown) if rows.entries else self._table(rows, unknown)
        offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32))
        lists = [pa.ListArray.from_arrays(offsets, values) for values in flat]
        return pa.record_batch(dict(zip(("index", "field", "value"), lists, strict=False)) | rows.passed_on)

    @cached_property
    def _buckets(self) -> dict[int, tuple[int, np.ndarray]]:
        """Each numeric field's first table row and edges."""
        numeric = [number for number, field in enumerate(self.schema.fields) if field.kind == "numeric"]
        firsts = np.cumsum([2 * len(self.schema.fields), *(len(edges) + 1 for edges in self.edges)])[:-1].tolist()
        return dict(zip(numeric, zip(firsts, map(np.array, self.edges), strict=True), strict=True))

    @cached_property
    def _first_id_row(self) -> int:
        return 2 * len(self.schema.fields) + sum(len(edges) + 1 for edges in self.edges)

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.vocabulary)

    def _id_rows(self, keys: np.ndarray) -> np.ndarray:
        """Table rows, which for unknown ids lie below `_first_id_row`."""
        if self.rows_by_position is not None:
            return self.rows_by_position.take(keys, mode="clip")  # which is the quickest mode
        if self.hash_buckets:
            return (keys % np.uint64(self.hash_buckets)).astype(np.int32) + self._first_id_row
        return self._index.find(keys) + self._first_id_row

    def _cell_rows(self, field: int, cells: Cells, unknown: Counter[str]) -> np.ndarray:
        if field in self._buckets:
            first, edges = self._buckets[field]
            rows = bucket_numbers(edges, cells.values) + np.int32(first)
            rows[np.flatnonzero(np.isnan(cells.values))] = 2 * field
            return rows
        rows, present = self._id_rows(cells.values), cells.values != MISSING_KEY
        known = (rows >= self._first_id_row) & present
        unknown[self.schema.fields[field].name] += int(np.count_nonzero(present) - np.count_nonzero(known))
        # A field's own two rows lie below all ids'. Masks and `where` would branch on every cell.
        return np.maximum(rows * known, present + np.int32(2 * field))

    def _table(self, rows: Rows, unknown: Counter[str]) -> _Lists:
        columns = [self._cell_rows(field, cells, unknown) for field, cells in enumerate(rows.cells)]
        if all(cells.lengths is None for cells in rows.cells):  # the field is the position, and every value is 1
            return np.full(rows.count, len(columns)), np.stack(columns, dtype=np.int32).T.ravel()
        fields = np.tile(np.arange(len(columns), dtype=np.int16), rows.count)
        ones = np.ones(rows.count, np.int32)
        lengths = np.stack([ones if cells.lengths is None else cells.lengths for cells in rows.cells], axis=1)
        fields = np.repeat(fields, lengths.ravel())
        index = np.empty(len(fields), np.int32)
        index[np.argsort(fields, kind="stable")] = np.concatenate(columns)
        return lengths.sum(axis=1), index, fields, np.ones(len(index), np.float32)

    def _sparse(self, entries: Entries, unknown: Counter[str]) -> _Lists:
        lengths, keys, owners, values = entries
        fields = self.lookup.find(owners)
        if self.schema.format == "feed":
            kept = (fields >= 0) | (owners != 0)  # id 0 is padding
            fields[fields < 0] = len(self.schema.fields) - 1
        else:
            kept = fields >= 0
            unknown[NEW_FIELDS] += int(np.count_nonzero(~kept))
        if not kept.all():
            lengths = np.bincount(np.repeat(np.arange(len(lengths)), lengths)[kept], minlength=len(lengths))
            keys, fields, values = keys[kept], fields[kept], values[kept]
        index = self._id_rows(keys)
        new = index < self._first_id_row
        index[new] = 2 * fields[new].astype(np.int32) + 1
        for field, count in enumerate(np.bincount(fields[new]).tolist()):
            unknown[self.schema.fields[field].name] += count
        return lengths, index, fields, _squashed(values)


def _squashed(values: np.ndarray) -> np.ndarray:
    """Values up to 1 in size as they are, and 1 + log of larger ones, so that a raw count cannot swamp a model."""
    size = np.abs(values)
    return np.copysign(np.minimum(size, 1) + np.log(np.maximum(size, 1)), values).astype(np.float32)
