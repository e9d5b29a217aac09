"""Raw input to parsed rows of numbers and hashed ids: the part that fitting and encoding share.

Parsed rows are an Arrow batch. A table's have a column for each field, named by its number, and while fitting also the
ids' text. Sparse rows have the lists `keys`, `ids`, `owners` and `values`. Other columns go to the store unchanged.
"""

from collections import ChainMap
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import pyarrow as pa

from jagline.features import _cells
from jagline.features._labels import read_label
from jagline.features._parts import Picker
from jagline.features._schema import SPARSE_FORMATS, Field, Schema, by_position
from jagline.features._times import read_seconds, reading_of
from jagline.formats import Chunk, InputFile, read_table
from jagline.formats._chunk import ID_COLUMNS, column_key
from jagline.formats._keys import hash_integers, hash_text
from jagline.formats._raw_input import Source
from jagline.formats._sparse import read_sparse, sparse_format
from jagline.util._errors import JaglineError

MISSING_KEY = 0
PASSED_ON = ("label", "weight", "group", "time", "id", "by")
BLOCK_BYTES = 8 << 20
_LATE_KEY = "for a new model, name a key that the first rows lack with --categorical or --numeric"
_Columns = dict[str, Any]


def text_column(field: int) -> str:
    return f"text {field}"


class RowReader:
    """Reads a source by a schema, in order. No batch is empty, and finding no row at all is an error."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._labels = [label.name for label in schema.labels]
        self._names = list(dict.fromkeys(each.name for each in schema.fields))
        others = [*self._labels, *schema.ignored, schema.group, schema.weight, schema.time, *ID_COLUMNS]
        self._known = {column_key(name) for name in (*self._names, *others) if name}

    def read(
        self, source: Source, picker: Picker | None = None, *, with_text: bool = False
    ) -> Iterator[pa.RecordBatch]:
        found = kept = 0
        for chunk, columns in self._parsed(source, with_text=with_text):
            usable = chunk.usable
            found += int(usable.sum())
            if picker is not None:
                usable = usable & picker.pick(len(chunk), columns.get("time"))
            if count := int(usable.sum()):
                kept += count
                rows = pa.record_batch(columns)
                yield rows if count == len(chunk) else rows.filter(usable)
        if not found:
            raise no_rows(source)
        if picker is not None and not kept:
            raise JaglineError(picker.why_none(found))

    def times(self, source: Source) -> Iterator[np.ndarray]:
        """The time of each row that has one, without the cost of parsing the other columns."""
        for file in source.files():
            for chunk in self._chunks(file, source):
                yield self._time(chunk)[chunk.usable]

    def has_labels(self, source: Source) -> bool:
        """Whether the first rows do."""
        for file in self._files(source):
            if self._schema.format in SPARSE_FORMATS:
                for chunk in read_sparse(file, cast(Any, self._schema.format), bad_rows=source.bad_rows):
                    return any(chunk.text("label").to_pylist())
            for chunk in self._chunks(file, source):
                return chunk.find(*self._labels) is not None
        return False

    @cached_property
    def seeds(self) -> list[int]:
        """Each column's ids are hashed apart from all others'. A history's are hashed as its item's."""
        return hash_text(pa.array([column_key(each.item or each.name) for each in self._schema.fields])).tolist()

    def _files(self, source: Source) -> Iterator[InputFile]:
        if (rows := source.rows) is None:
            return source.files()
        lists = {
            each.name: each.separator
            for each in self._schema.fields
            if each.kind in ("multi-valued", "history", "vector")
        }
        if len(lists) < len(self._names):
            rows.refuse_columns()
        if self._schema.format not in SPARSE_FORMATS:
            return iter([rows.joined(lists).file()])
        lines = rows.cells("line") if "line" in rows.names else [""]
        if not all(isinstance(line, str) and len(line.strip().splitlines()) == 1 for line in lines):
            raise JaglineError(
                'this model reads libsvm, libffm or feed rows; give each as a line, as in {"line": "3:1 17:0.5"}'
            )
        text = "\n".join(line.strip("\r\n") for line in lines)
        return iter([InputFile(rows.name, partial(pa.BufferReader, text.encode()))])

    def _parsed(self, source: Source, *, with_text: bool) -> Iterator[tuple[Chunk, _Columns]]:
        has_id = None
        for file in self._files(source):
            if self._schema.format in SPARSE_FORMATS:
                format = cast(Any, self._schema.format)
                for chunk in read_sparse(file, format, bad_rows=source.bad_rows, block_bytes=BLOCK_BYTES):
                    yield chunk, self._sparse(chunk, source)
                continue
            for chunk in self._checked(self._chunks(file, source), source):
                columns = self._passed_on(chunk, source) | self._fields(chunk, with_text=with_text)
                has_id = not source.labelled and chunk.find(*ID_COLUMNS) is not None if has_id is None else has_id
                if has_id:
                    columns["id"] = chunk.text(chunk.find(*ID_COLUMNS) or _present(chunk, "id"))
                yield chunk, columns

    def _sparse(self, chunk: Chunk, source: Source) -> _Columns:
        schema = self._schema
        ids, fields, values = (chunk.columns[name].flatten().to_numpy() for name in ("index", "field", "value"))
        lengths = chunk.columns["index"].value_lengths().to_numpy()
        flat = {"keys": hash_integers(ids, fields), "ids": ids, "owners": fields, "values": values}
        columns = {name: _cells.as_lists(entries, lengths) for name, entries in flat.items()}
        if source.labelled:
            columns["label"] = read_label(chunk, "label", schema.labels[0], soft=schema.version > 1, required=True)
        if schema.group:
            columns["group"] = hash_text(_cells.spelled(chunk.text("group"), schema.version)).view(np.int64)
        if by := getattr(source.options, "by", None):
            raise JaglineError(f"--by {by} names a table's column, but the input is {schema.format} rows")
        return columns

    def _chunks(self, file: InputFile, source: Source) -> Iterator[Chunk]:
        schema, criteo = self._schema, self._schema.format == "criteo"
        chunks = read_table(
            file,
            header=False if schema.positions and not criteo else None,
            expected=[] if schema.positions else [*self._labels, *self._names],
            keep_empty_rows=not source.labelled,
            bad_rows=source.bad_rows,
            block_bytes=BLOCK_BYTES,
        )
        for number, chunk in enumerate(chunks):
            if not number and len(chunk.columns) == 1 and (other := sparse_format(file)):
                raise JaglineError(
                    f"{file.name} holds {other} rows, but the training files are in {schema.format} form"
                )
            yield by_position(chunk, schema.positions, self._labels, criteo=criteo, labelled=source.labelled)

    def _checked(self, chunks: Iterator[Chunk], source: Source) -> Iterator[Chunk]:
        """One file's chunks. A JSON key is missing only if no row has it, so the verdict comes at the end."""
        file, missing, unknown = None, set(self._names), set()
        for chunk in chunks:
            file, is_json = chunk.file, chunk.has_optional_keys
            missing = {name for name in missing if chunk.find(name) is None}
            unknown |= {name for name in chunk.columns if column_key(name) not in self._known}
            if not chunk.has_optional_keys and missing and (not source.scoring or len(missing) == len(self._names)):
                chunk.require(min(missing), remedy="Add it, empty if need be, or start a new model with --ignore")
            yield chunk
        if file is None:
            return
        if len(missing) == len(self._names):
            raise JaglineError(f"{file} has none of the training columns, such as {self._names[0]!r}")
        by = column_key(getattr(source.options, "by", None) or "")
        unknown = {name for name in unknown if column_key(name) != by and not _is_index(name)}
        remedy = "" if source.scoring or not is_json else _LATE_KEY
        source.check_columns(chunk, missing=missing, unknown=unknown, remedy=remedy)

    def _passed_on(self, chunk: Chunk, source: Source) -> _Columns:
        schema, columns = self._schema, {}
        if source.labelled:
            columns["label"] = self._label_column(chunk)
            if schema.weight and (not source.scoring or chunk.find(schema.weight) or chunk.has_optional_keys):
                columns["weight"] = _weights(chunk, _needed(chunk, schema.weight, "It was named by --weight"))
            elif schema.weight:
                source.check_columns(chunk, missing=[schema.weight], consequence="all rows count alike")
        if schema.time and (source.part or (source.labelled and not source.scoring)):
            columns["time"] = self._time(chunk)
        if schema.group:
            remedy = "It was named by --group"
            name = _needed(chunk, schema.group, remedy) if source.labelled else _present(chunk, schema.group)
            ids = _cells.spelled(chunk.text(name), schema.version, whole_numbers=True)
            columns["group"] = hash_text(ids).view(np.int64)
        if source.labelled and (by := getattr(source.options, "by", None)):
            columns["by"] = _cells.spelled(chunk.text(_needed(chunk, by, "Correct --by")), 2)
        return columns

    def _label_column(self, chunk: Chunk) -> Any:
        labels, soft = self._schema.labels, self._schema.version > 1
        names = [_needed(chunk, label.name, "Training and evaluation need the label") for label in labels]
        columns = [
            read_label(chunk, name, label, soft=soft, required=len(labels) == 1)
            for name, label in zip(names, labels, strict=True)
        ]
        if len(labels) == 1:
            return columns[0]
        matrix = np.stack(columns, axis=1)
        chunk.reject(np.isnan(matrix).all(1), lambda row: f"none of {', '.join(names)} is given")
        return pa.FixedSizeListArray.from_arrays(matrix.ravel(), len(labels))

    def _time(self, chunk: Chunk) -> np.ndarray:
        name = _needed(chunk, self._schema.time or "", "It orders the rows; to do without, pass --time-column none")
        return read_seconds(chunk, name, self._schema.time_format, required=False)

    def _fields(self, chunk: Chunk, *, with_text: bool) -> _Columns:
        columns: _Columns = {}
        seconds: dict[str, np.ndarray] = {}
        numbers: dict[str, np.ndarray] = {}
        for number, field in enumerate(self._schema.fields):
            name = _present(chunk, field.name)
            if field.kind == "numeric":
                columns[str(number)] = numbers[name] = self._numbers(chunk, name, field)
            elif field.kind == "vector":
                columns[str(number)] = _cells.vectors(chunk, name, field)
            elif field.kind in ("time", "hour", "weekday"):
                if name not in seconds:
                    seconds[name] = read_seconds(chunk, name, field.time_format, required=False)
                columns[str(number)] = _cells.as_float32(reading_of(field.kind, seconds[name]))
            else:
                columns[str(number)], text = self._ids(chunk, name, field, self.seeds[number], numbers.get(name))
                if with_text:
                    columns[text_column(number)] = text
        return columns

    def _numbers(self, chunk: Chunk, name: str, field: Field) -> np.ndarray:
        numbers = chunk.numbers(name, remedy=f"if it holds categories, train with --categorical {field.name}")
        return _cells.as_float32(numbers) if self._schema.version > 1 else numbers

    def _ids(
        self, chunk: Chunk, name: str, field: Field, seed: int, numbers: np.ndarray | None
    ) -> tuple[Any, pa.Array]:
        """The ids' keys, and their text. `numbers` is the column's first reading, if this is its second."""
        if field.kind == "categorical":
            text = (
                _cells.category_ids(chunk, name, field, self._schema.version)
                if numbers is None
                else _cells.number_ids(numbers)
            )
            return hash_text(text, seed, empty=MISSING_KEY), text
        lists = _cells.list_ids(chunk, name, field, self._schema.version)
        return pa.ListArray.from_arrays(lists.offsets, hash_text(lists.values, seed, empty=MISSING_KEY)), lists


def no_rows(source: Source) -> JaglineError:
    bad_rows = source.bad_rows
    skipped = f"; all {bad_rows.count:,} are bad, such as {bad_rows.examples[0]}" if bad_rows.count else ""
    return JaglineError(f"there are no rows in {source.name}{skipped}")


def _weights(chunk: Chunk, name: str) -> np.ndarray:
    """A missing weight is 1."""
    weights = chunk.numbers(name)
    chunk.reject((weights < 0) | np.isinf(weights), lambda row: f"{chunk._cell(name, row)}, but a weight is 0 or more")
    return _cells.as_float32(np.where(np.isnan(weights), 1.0, weights))


def _is_index(name: str) -> bool:
    """Whether this is the name under which pandas saves its row numbers."""
    return column_key(name) in ("column1", "unnamed:0", "indexlevel0")


def _present(chunk: Chunk, name: str) -> str:
    """The file's name for a column. One that it lacks is added, empty."""
    if (found := chunk.find(name)) is not None:
        return found
    chunk.columns = ChainMap({name: pa.repeat("", len(chunk))}, chunk.columns)  # type: ignore[arg-type]
    return name


def _needed(chunk: Chunk, name: str, remedy: str) -> str:
    """The file's name for a column that it must have, unless its rows may leave out keys."""
    return _present(chunk, name) if chunk.has_optional_keys else chunk.require(name, remedy=remedy)
