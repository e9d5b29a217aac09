"""Raw tables to parsed rows, of numbers and of ids' keys: the part that fitting and encoding share.

Parsed rows are an Arrow batch with a column for each field, named by its number, and another with the text of its ids.
The columns `PASSED_ON` go to the store as they are, and `label` as the target encodes it.
"""

from collections import ChainMap
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._joins import Join, Matches
from jagline.features._schema import Schema, by_position, no_rows
from jagline.features._spelling import Spelling, flat, with_column
from jagline.features._splits import Part, Picker
from jagline.features.kinds import Vector
from jagline.features.kinds._numbers import as_float32
from jagline.formats import Chunk, InputFile, read_table
from jagline.formats._chunk import BadRows, column_key
from jagline.formats._keys import hash_text
from jagline.formats._query_files import QUERY_ID, SUFFIX, with_query_ids
from jagline.formats._raw_input import Source
from jagline.formats._roles import INDEX, ROW_ID
from jagline.formats._sparse import sparse_format
from jagline.util._errors import JaglineError

PASSED_ON = ("weight", "group", "time", "id", "by", "user")
BLOCK_BYTES = 8 << 20
_BYTES_IN_A_CELL = 8  # roughly
_LATE_KEY = "for a new model, name a key that the first rows lack with --categorical or --numeric"


def text_column(field: int) -> str:
    return f"text {field}"


class RowReader:
    """Reads a source by a schema, in order. No batch is empty, and finding no row at all is an error."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self._labels = schema, schema.target.names
        self._names = schema.needed_columns
        self._tables = {  # a newer table has columns that the model does not read, too
            column_key(name): (join, name) for join in schema.joins for name in join.table.columns
        }
        times = (schema.time.name, schema.time.clock) if schema.time else ()
        others = [*self._labels, *schema.ignored, schema.group, schema.weight, *times, *schema.joined]
        self._known = {column_key(name) for name in (*self._names, *others, *ROW_ID.names, *INDEX.names) if name}

    def read(self, source: Source) -> Iterator[pa.RecordBatch]:
        """The usable rows, or those of the source's `part`. Copies are not kept together."""
        schema, picker, found, kept = self.schema, None, 0, 0
        if source.part is not None:
            times = lambda: self.times(source._again())  # noqa: E731
            picker = Picker(
                Part(**source.part), schema.time, times, copies=False, whole_groups=schema.target.whole_groups
            )
        for chunk, columns in self.parsed(source):
            usable, rows = chunk.usable, pa.record_batch(columns)
            found += int(usable.sum())
            if picker is not None:
                usable = usable & picker.pick(rows, self.inputs_of(rows))
            if count := int(usable.sum()):
                kept += count
                yield rows if count == len(chunk) else rows.filter(usable)
        if not found and source._matches is None:  # one part may well be empty
            raise no_rows(source, source.bad_rows)
        if picker is not None:
            picker.finish(found, kept)

    def inputs_of(self, rows: pa.RecordBatch) -> list[pa.Array]:
        """The parsed columns that a model's inputs come from, one for each column of the file.

        A key stands for its table's columns, so that a row is still the same row with a newer table.
        """
        firsts = {each.name: number for number, each in reversed(list(enumerate(self.schema.fields)))}
        implied = {name for name, join in self.schema.joined.items() if join.column in firsts}
        return [rows[str(number)] for name, number in firsts.items() if name not in implied]

    def times(self, source: Source) -> Iterator[pa.RecordBatch]:
        """The `time`, and in ranking the `group`, of the files that have times, without parsing the other columns."""
        time = self.schema.time
        for chunk in self.all_chunks(source):
            if time and (chunk.has_optional_keys or chunk.find(time.name)):
                groups = self._groups(chunk, source) if self.schema.target.whole_groups else {}
                yield pa.record_batch({"time": time.read(chunk)} | groups).filter(chunk.usable)

    def has_labels(self, source: Source) -> bool:
        """Whether the first rows do."""
        return next((chunk.find(*self._labels) is not None for chunk in self.all_chunks(source)), False)

    def all_chunks(self, source: Source) -> Iterator[Chunk]:
        return (chunk for file in self.files(source) for chunk in self._chunks(file, source))

    def files(self, source: Source) -> Iterator[InputFile]:
        if (rows := source.rows) is None:
            return source.files()
        fields: Any = [each for each in self.schema.fields if each.is_list or isinstance(each, Vector)]
        if not {each.name for each in fields}.issuperset(self._names):
            rows.refuse_columns()
        return iter([rows.joined({each.name: each.separator for each in fields}).file()])

    def parsed(self, source: Source) -> Iterator[tuple[Chunk, dict[str, Any]]]:
        has_id, matches = None, [Matches(each) for each in self.schema.joins]
        if source._pieces and not source.labelled:  # the first file decides for all the parts
            if "has id" not in source._of_all_parts:
                source._of_all_parts["has id"] = self._first_has_id(source._of(None))
            has_id = source._of_all_parts["has id"]
        for file in self.files(source):
            for chunk in self._checked(self._chunks(file, source), source):
                columns = self._passed_on(chunk, source)
                columns |= self._fields(chunk, {each.join: each.find(chunk) for each in matches})
                if source.labelled and self.schema.user is not None and hasattr(source.options, "by"):  # in `eval`
                    columns["user"] = _user_numbers(np.asarray(columns[str(self.schema.user)]))
                has_id = not source.labelled and ROW_ID.find(chunk) is not None if has_id is None else has_id
                if has_id:
                    columns["id"] = chunk.text(ROW_ID.find(chunk) or _present(chunk, "id"))
                yield chunk, columns
        for each in matches:
            if source._matches is None:
                each.report(source)
            else:
                source._matches.append(each.counts)

    def _first_has_id(self, source: Source) -> bool:
        source.bad_rows.skip = True  # the part that has a bad row reports it
        return next((ROW_ID.find(chunk) is not None for chunk in self.all_chunks(source)), False)

    def _groups(self, chunk: Chunk, source: Source) -> dict[str, np.ndarray]:
        """The parsed column `group`, if the schema has one."""
        if not (group := self.schema.group):
            return {}
        chunk = self._with_joined(chunk, group)
        is_query, remedy = column_key(group) == QUERY_ID, "It was named by --group"
        if is_query:
            remedy = f"Give each row its {QUERY_ID}, or put the groups' sizes in {chunk.file}{SUFFIX}"
        name = _needed(chunk, group, remedy) if source.labelled else _present(chunk, group)
        ids = self.schema.group_spelling.normalize(chunk.text(name))
        if source.labelled and (self.schema.target.whole_groups or (is_query and chunk.format in ("libsvm", "libffm"))):
            problem = f"the row has no {group}" + (f". {remedy}" if is_query else ", which ranking needs")
            is_empty = pc.equal(ids, "").to_numpy(zero_copy_only=False)
            chunk.reject(is_empty, lambda row: problem, skippable=not is_query)
        return {"group": hash_text(ids).view(np.int64)}

    def _chunks(self, file: InputFile, source: Source) -> Iterator[Chunk]:
        """A file's chunks, with the groups of its `.query` file if they are wanted."""
        read, group = partial(self._read, file, source), self.schema.group
        if file._query and source.labelled and group and column_key(group) == QUERY_ID:
            return with_query_ids(file, read, source.bad_rows, group)
        return read(source.bad_rows)

    def _block_bytes(self) -> int:
        """A short row may look up long cells, such as vectors, so fewer rows are read at once."""
        own = _BYTES_IN_A_CELL * len(self._names)
        added = sum(
            cells.nbytes / len(join.table) for join in self.schema.joins for cells in join.table.columns.values()
        )
        return max(BLOCK_BYTES >> 8, int(BLOCK_BYTES * own / (own + added)))

    def _read(self, file: InputFile, source: Source, bad_rows: BadRows) -> Iterator[Chunk]:
        schema, criteo = self.schema, self.schema.format == "criteo"
        chunks = read_table(
            file,
            header=False if schema.positions and not criteo else None,
            expected=[] if schema.positions else [*self._labels, *self._names],
            keep_empty_rows=not source.labelled,
            bad_rows=bad_rows,
            block_bytes=self._block_bytes(),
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
        unknown = {name for name in unknown if column_key(name) != by}
        remedy = "" if source.scoring or not is_json else _LATE_KEY
        source.check_columns(chunk, missing=missing, unknown=unknown, remedy=remedy)

    def _passed_on(self, chunk: Chunk, source: Source) -> dict[str, Any]:
        schema, columns = self.schema, dict[str, Any]()
        if source.labelled:
            names = [_needed(chunk, name, "Training and evaluation need the label") for name in self._labels]
            columns |= schema.target.read(chunk, names, training=source.purpose == "train")
            if schema.weight and (not source.scoring or chunk.find(schema.weight) or chunk.has_optional_keys):
                columns["weight"] = _weights(chunk, _needed(chunk, schema.weight, "It was named by --weight"))
            elif schema.weight:
                source.check_columns(chunk, missing=[schema.weight], consequence="all rows count alike")
        if schema.time and (source.part or (source.labelled and not source.scoring)):
            columns["time"] = schema.time.read(chunk)
        columns |= self._groups(chunk, source)
        if source.labelled and (by := getattr(source.options, "by", None)):
            for name, join in schema.joined.items():
                if column_key(name) == column_key(by) and not chunk.find(by):
                    join.require_cells(f"score by {name}", "give that table to --join")
            holder = self._with_joined(chunk, by)
            columns["by"] = Spelling().normalize(holder.text(_needed(holder, by, "Correct --by")))
        return columns

    def _fields(self, chunk: Chunk, matches: dict[Join, np.ndarray]) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        parsed: dict[str, Any] = {}
        for number, field in enumerate(self.schema.fields):
            join, own = self.schema.joined.get(field.name), None
            if join is None or chunk.find(field.name):
                if field.name not in parsed:
                    parsed[field.name] = field.parse(chunk, _present(chunk, field.name))
                own = field.values(parsed[field.name])
            values, text = own if join is None else join.looked_up(field, matches[join], own)  # type: ignore[misc]
            columns |= ({} if text is None else {text_column(number): text}) | {str(number): values}
        return columns

    def _with_joined(self, chunk: Chunk, name: str) -> Chunk:
        """The chunk or, if a side table has this column, its rows with that column."""
        if (join := self._tables.get(column_key(name))) is None:
            return chunk
        return with_column(chunk, name, join[0].text(chunk, join[1]))


def label_matrix(rows: pa.RecordBatch) -> np.ndarray:
    """[rows, labels]"""
    return flat(rows["label"]).to_numpy().reshape(len(rows), getattr(rows["label"].type, "list_size", 1))


def _user_numbers(keys: np.ndarray) -> np.ndarray:
    """They tell new users apart too, for a score's interval. As in table rows, 0 is missing and ids lie far above."""
    return np.where(keys == 0, 0, keys % (1 << 30) + (1 << 30)).astype(np.int32)


def _weights(chunk: Chunk, name: str) -> np.ndarray:
    """A missing weight is 1."""
    weights = chunk.numbers(name)
    chunk.reject(
        (weights < 0) | np.isinf(weights), lambda row: f"{chunk.describe_cell(name, row)}, but a weight is 0 or more"
    )
    return as_float32(np.where(np.isnan(weights), 1.0, weights))


def _present(chunk: Chunk, name: str) -> str:
    """The file's name for a column. One that it lacks is added, empty."""
    if (found := chunk.find(name)) is not None:
        return found
    chunk.columns = ChainMap({name: pa.repeat("", len(chunk))}, chunk.columns)  # type: ignore[arg-type]
    return name


def _needed(chunk: Chunk, name: str, remedy: str) -> str:
    """The file's name for a column that it must have, unless its rows may leave out keys."""
    return _present(chunk, name) if chunk.has_optional_keys else chunk.require(name, remedy=remedy)
