"""The pass over the training rows that settles the schema, the buckets and the vocabulary."""

from dataclasses import replace
from functools import partial

import numpy as np

from jagline import JaglineError
from jagline.formats import BadRows, KeyCounts, column_key, input_files, read_table, sparse_format
from jagline.recipes.ctr._buckets import NumberSample
from jagline.recipes.ctr._columns import infer_table
from jagline.recipes.ctr._encode import Encoder
from jagline.recipes.ctr._feature_index import MAX_FIELDS, UNLISTED, FieldLookup, read_feature_index
from jagline.recipes.ctr._holdout import Keep
from jagline.recipes.ctr._inputs import Inputs
from jagline.recipes.ctr._rows import MISSING_KEY, Paths, Rows, no_rows
from jagline.recipes.ctr._schema import SPARSE_FORMATS, Field, Schema


def find_schema(paths: Paths, inputs: Inputs, keep: Keep) -> tuple[Schema, FieldLookup]:
    """From the first rows and the options. The fields of libffm rows are known only after a `Tally`."""
    format = _sparse_format(paths) if inputs.format == "auto" else inputs.format
    if inputs.feature_index and format != "feed":
        raise JaglineError("--feature-index is for feed rows; leave it out, or pass --format feed if these are such")
    if format in SPARSE_FORMATS:
        return _sparse_schema(format, inputs)
    bad_rows = BadRows(skip=inputs.skip_bad_rows)
    chunks = (chunk for file in input_files(paths) for chunk in read_table(file, bad_rows=bad_rows))
    if (schema := infer_table(chunks, inputs, keep)) is None:
        raise no_rows(paths, bad_rows)
    return schema, FieldLookup.empty()


def _sparse_format(paths: Paths) -> str:
    """The format of the first file that has any content, or "auto" if it is a table."""
    for file in input_files(paths):
        with file.open() as stream:
            if any(piece.strip() for piece in iter(partial(stream.read, 1 << 16), b"")):
                return sparse_format(file) or "auto"
    return "auto"


def _sparse_schema(format: str, inputs: Inputs) -> tuple[Schema, FieldLookup]:
    for flag, names in (inputs.column_flags() | {"--label": [inputs.label] if inputs.label else []}).items():
        if names:
            raise JaglineError(f"{flag} names a table's column, but the input is {format} rows; leave it out")
    group = "user" if format == "feed" else "qid"
    if inputs.group and column_key(inputs.group) != group:
        raise JaglineError(f"{format} rows can be grouped by {group} alone, not by --group {inputs.group}")
    names, lookup = ["features"], FieldLookup(np.zeros(1, np.uint64), np.zeros(1, np.int16))
    if inputs.feature_index:
        names, lookup = read_feature_index(inputs.feature_index)
        names.append(UNLISTED)
    elif format == "feed":
        lookup = FieldLookup.empty()
    grouped = format == "feed" or inputs.group
    return Schema(format=format, fields=tuple(map(Field, names)), group=group if grouped else None), lookup


class Tally:
    """What the pass gathers: a sample of the numbers, and counts of the ids and of libffm's fields."""

    def __init__(self, schema: Schema, lookup: FieldLookup, inputs: Inputs) -> None:
        self._schema, self._lookup, self._inputs = schema, lookup, inputs
        self._numeric = [field.kind == "numeric" for field in schema.fields]
        self._sample, self._ids, self._field_numbers = NumberSample(sum(self._numeric)), KeyCounts(), KeyCounts()
        self._ids.add(np.array([MISSING_KEY]))  # so that its position, 0, is its key

    def add(self, rows: Rows) -> Rows:
        """Returns the rows with their keys' positions in `keys()`, which are smaller and quicker to look up."""
        if rows.entries:
            if self._schema.format == "libffm":
                self._count_fields(rows.entries.owners)
            return replace(rows, entries=rows.entries._replace(keys=self._counted(rows.entries.keys)))
        by_kind = list(zip(rows.cells, self._numeric, strict=True))
        self._sample.add([cells.values for cells, numeric in by_kind if numeric])
        numbered = [
            cells if numeric else cells._replace(values=self._counted(cells.values)) for cells, numeric in by_kind
        ]
        return replace(rows, cells=numbered)

    def keys(self) -> np.ndarray | None:
        """None where ids are hashed into buckets: then they are not counted, and keep their keys."""
        return None if self._inputs.hash_buckets else self._ids.distinct()

    def encoder(self) -> Encoder:
        schema, lookup = self._schema, self._lookup
        if len(self._field_numbers):
            numbers = self._field_numbers.frequent()[0]
            schema = replace(schema, fields=tuple(Field(f"field {number}") for number in numbers))
            lookup = FieldLookup(numbers, np.arange(len(numbers), dtype=np.int16))
        vocabulary = self._ids.frequent(self._inputs.min_count)[0]
        return Encoder(
            schema=schema,
            edges=self._sample.edges(self._inputs.buckets),
            vocabulary=vocabulary[vocabulary != MISSING_KEY],
            hash_buckets=self._inputs.hash_buckets,
            lookup=lookup,
        )

    def _counted(self, keys: np.ndarray) -> np.ndarray:
        return keys if self._inputs.hash_buckets else self._ids.add(keys)

    def _count_fields(self, numbers: np.ndarray) -> None:
        self._field_numbers.add(numbers)
        if len(self._field_numbers) > MAX_FIELDS:
            raise JaglineError(f"the libffm rows have over {MAX_FIELDS:,} fields; entries are field:index:value")
