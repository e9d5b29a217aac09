"""The pass over the training rows that settles the buckets, the vectors' scales and the vocabulary."""

import warnings
from dataclasses import replace

import numpy as np
import pyarrow as pa

from jagline.features._buckets import NumberSample, bucket_edges
from jagline.features._cells import as_lists
from jagline.features._encoder import Encoder
from jagline.features._feature_index import MAX_FIELDS, FieldLookup
from jagline.features._options import FeatureOptions
from jagline.features._rows import text_column
from jagline.features._schema import BUCKETED_KINDS, ID_KINDS, SPARSE_FORMATS, Field, Schema
from jagline.features._times import EDGES
from jagline.features._vocabulary import IdCounter
from jagline.formats._keys import KeyCounts
from jagline.util._errors import JaglineError

_FEWEST_BUCKETS, _MOST_BUCKETS = 12, 255
_ROWS_PER_BUCKET = 3000


class Tally:
    """What the pass gathers: samples of the numbers and vectors, and counts of the ids and of libffm's fields."""

    def __init__(self, schema: Schema, lookup: FieldLookup, options: FeatureOptions, ids: IdCounter | None) -> None:
        """`ids` is None where ids are hashed into buckets: then they are not counted, and keep their keys."""
        self._schema, self._lookup, self._options, self._ids = schema, lookup, options, ids
        self._bucketed = [number for number, each in enumerate(schema.fields) if each.kind in BUCKETED_KINDS]
        self._vectors = [number for number, each in enumerate(schema.fields) if each.kind == "vector"]
        self._number_sample = NumberSample(len(self._bucketed))
        self._vector_sample = NumberSample(sum(each.width for each in schema.fields))
        self._field_numbers = KeyCounts()
        self.rows = 0

    def add(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Returns the rows without their ids' text, and with the counter's positions in place of keys."""
        self.rows += len(rows)
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        if self._schema.format in SPARSE_FORMATS:
            return pa.record_batch(columns | self._sparse(rows))
        self._number_sample.add([rows[str(number)].to_numpy() for number in self._bucketed])
        matrices = (rows[str(number)].flatten().to_numpy().reshape(len(rows), -1) for number in self._vectors)
        self._vector_sample.add([entry for matrix in matrices for entry in matrix.T])
        for number, field in enumerate(self._schema.fields):
            if field.kind in ID_KINDS and self._ids is not None:
                owner = self._schema.item_of(field) if field.kind == "history" else number
                columns[str(number)] = self._counted(rows[str(number)], owner, columns.pop(text_column(number)))
        return pa.record_batch(columns)

    def encoder(self) -> Encoder:
        schema, lookup, options = self._schema, self._lookup, self._options
        if len(self._field_numbers):
            numbers = self._field_numbers.frequent()[0]
            schema = replace(schema, fields=tuple(Field(f"field {number}") for number in numbers))
            lookup = FieldLookup(numbers, np.arange(len(numbers), dtype=np.int16))
        buckets = options.buckets or min(max(_FEWEST_BUCKETS, self.rows // _ROWS_PER_BUCKET), _MOST_BUCKETS)
        pairs = zip(self._bucketed, self._number_sample.values(), strict=True)
        return Encoder(
            schema=schema,
            edges=[EDGES.get(schema.fields[number].kind) or bucket_edges(values, buckets) for number, values in pairs],
            vocabulary=np.empty(0, np.uint64) if self._ids is None else self._ids.vocabulary(options.min_count),
            hash_buckets=options.hash_buckets,
            lookup=lookup,
            scales=_scales(self._vector_sample.values()) if self._vectors else [],
        )

    def _sparse(self, rows: pa.RecordBatch) -> dict[str, pa.Array]:
        owners = rows["ids" if self._schema.format == "feed" else "owners"].flatten().to_numpy()
        if self._schema.format == "libffm":
            self._field_numbers.add(owners)
            if len(self._field_numbers) > MAX_FIELDS:
                raise JaglineError(f"the libffm rows have over {MAX_FIELDS:,} fields; entries are field:index:value")
        return {} if self._ids is None else {"keys": self._counted(rows["keys"], owners, rows["ids"])}

    def _counted(self, keys: pa.Array, fields: int | np.ndarray, text: pa.Array) -> pa.Array | np.ndarray:
        assert self._ids is not None
        if not pa.types.is_list(keys.type):
            return self._ids.add(keys.to_numpy(), fields, text)
        return as_lists(
            self._ids.add(keys.flatten().to_numpy(), fields, text.flatten()), keys.value_lengths().to_numpy()
        )


def _scales(entries: np.ndarray) -> list[list[float]]:
    with warnings.catch_warnings(action="ignore"):  # numpy warns of an entry that is always missing
        mean, deviation = np.nan_to_num(np.nanmean(entries, 1)), np.nan_to_num(np.nanstd(entries, 1))
    return [mean.tolist(), np.where(deviation > 0, deviation, 1).tolist()]
