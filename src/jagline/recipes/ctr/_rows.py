"""Raw files to rows of numbers and hashed ids: the part that fitting and packing share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import (
    ID_COLUMNS,
    BadRows,
    Chunk,
    InputFile,
    column_key,
    hash_integers,
    hash_text,
    input_files,
    read_sparse,
    read_table,
    sparse_format,
)
from jagline.recipes import say
from jagline.recipes.ctr._columns import by_position
from jagline.recipes.ctr._holdout import Keep, RowPicker
from jagline.recipes.ctr._schema import SPARSE_FORMATS, Field, Schema

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]

MISSING_KEY = 0
BLOCK_BYTES = 8 << 20

_TIME_SPELLINGS = (
    (r"^(.{10})T([0-9])", r"\1 \2"),
    (r"( [0-9:.]+[-+][0-9]{2}):([0-9]{2})$", r"\1\2"),
    (r"( [0-9:.]+)(Z|\+0000)$", r"\1"),
    (r"(:[0-9]{2}(\.[0-9]*[1-9])?)\.?0*([-+][0-9]{4})?$", r"\1\3"),
    (r"( [0-9]{2}:[0-9]{2}):00([-+]|$)", r"\1\2"),
    (r" 00:00$", ""),
)


class Cells(NamedTuple):
    """One field of a table: float64 numbers, or uint64 keys. Only a multi-valued field has `lengths`, all above 0."""

    values: np.ndarray
    lengths: np.ndarray | None = None

    def select(self, rows: np.ndarray) -> "Cells":
        if self.lengths is None:
            return Cells(self.values[rows])
        return Cells(self.values[np.repeat(rows, self.lengths)], self.lengths[rows])


class Entries(NamedTuple):
    """The entries of libsvm, libffm or feed rows. `owners` are the numbers that decide their fields."""

    lengths: np.ndarray
    keys: np.ndarray
    owners: np.ndarray
    values: np.ndarray

    def select(self, rows: np.ndarray) -> "Entries":
        entries = np.repeat(rows, self.lengths)
        return Entries(self.lengths[rows], self.keys[entries], self.owners[entries], self.values[entries])


@dataclass
class Rows:
    count: int
    passed_on: dict[str, pa.Array]
    """`label`, `group` and `id`, as far as they are wanted."""
    cells: list[Cells] = field(default_factory=list)
    entries: Entries | None = None

    def select(self, rows: np.ndarray) -> "Rows":
        if rows.all():
            return self
        passed_on = {name: column.filter(rows) for name, column in self.passed_on.items()}
        entries = self.entries.select(rows) if self.entries else None
        return Rows(int(rows.sum()), passed_on, [cells.select(rows) for cells in self.cells], entries)


class RowReader:
    """Reads files by a schema, in order. No `Rows` is empty, and finding none at all is an error."""

    def __init__(self, schema: Schema, bad_rows: BadRows, *, need_label: bool, block_bytes: int = BLOCK_BYTES) -> None:
        self._schema = schema
        self._bad_rows = bad_rows
        self._need_label = need_label
        self._block_bytes = block_bytes
        self._has_id: bool | None = None
        keys = pa.array([column_key(each.name) for each in schema.fields], pa.string())
        self._seeds = hash_text(keys).tolist()

    def read(self, paths: Paths, keep: Keep) -> Iterator[Rows]:
        picker, found, kept = RowPicker(keep), 0, 0
        for file in input_files(paths):
            sparse = self._schema.format in SPARSE_FORMATS
            for chunk, rows in self._read_sparse(file) if sparse else self._read_table(file):
                found += int(chunk.usable.sum())
                if (rows := rows.select(picker.pick(len(chunk)) & chunk.usable)).count:
                    kept += rows.count
                    yield rows
        if not found:
            raise no_rows(paths, self._bad_rows)
        if not kept:
            raise JaglineError(f"{found} rows are too few to hold some out for validation; give more, or pass --valid")

    def _read_sparse(self, file: InputFile) -> Iterator[tuple[Chunk, Rows]]:
        format = self._schema.format
        for chunk in read_sparse(file, cast(Any, format), bad_rows=self._bad_rows, block_bytes=self._block_bytes):
            ids, fields, values = (chunk.columns[name].flatten().to_numpy() for name in ("index", "field", "value"))
            lengths = chunk.columns["index"].value_lengths().to_numpy()
            entries = Entries(lengths, hash_integers(ids, fields), ids if format == "feed" else fields, values)
            passed_on = {"label": pa.array(chunk.labels("label"))} if self._need_label else {}
            if self._schema.group:
                passed_on["group"] = _group(chunk.text("group"))
            yield chunk, Rows(len(chunk), passed_on, entries=entries)

    def _read_table(self, file: InputFile) -> Iterator[tuple[Chunk, Rows]]:
        schema, criteo = self._schema, self._schema.format == "criteo"
        absent: set[str] | None = None
        header = False if schema.positions and not criteo else None
        names = [] if schema.positions else [schema.label, *(each.name for each in schema.fields)]
        for chunk in read_table(
            file, header=header, expected=names, bad_rows=self._bad_rows, block_bytes=self._block_bytes
        ):
            if absent is None and len(chunk.columns) == 1 and (other := sparse_format(file)):
                raise JaglineError(
                    f"{file.name} holds {other} rows, but the training files are in {schema.format} form"
                )
            chunk = by_position(chunk, schema.positions, schema.label, criteo, need_label=self._need_label)
            lacking = {each.name for each in schema.fields if not chunk.find(each.name)}
            absent = lacking if absent is None else absent & lacking
            passed_on = self._passed_on(chunk)
            cells = [_cells(chunk, each, seed) for each, seed in zip(schema.fields, self._seeds, strict=True)]
            yield chunk, Rows(len(chunk), passed_on, cells)
        if absent and len(absent) == len(schema.fields):
            raise JaglineError(f"{file.name} has none of the training columns, such as {schema.fields[0].name!r}")
        if absent:
            say(f"no row of {file.name} has {', '.join(sorted(absent))}; taken as empty")

    def _passed_on(self, chunk: Chunk) -> dict[str, pa.Array]:
        passed_on = {}
        if self._need_label:
            remedy = "Training and evaluation need the label"
            passed_on["label"] = pa.array(chunk.labels(_column(chunk, self._schema.label, remedy)))
        if group := self._schema.group:
            wanted = self._need_label or chunk.find(group)
            text = chunk.text(_column(chunk, group, "It was named by --group")) if wanted else _blank(chunk)
            passed_on["group"] = _group(_without_zero_fraction(text))
        if self._has_id is None:
            self._has_id = not self._need_label and chunk.find(*ID_COLUMNS) is not None
        if self._has_id:
            passed_on["id"] = chunk.text(name) if (name := chunk.find(*ID_COLUMNS)) else _blank(chunk)
        return passed_on


def no_rows(paths: Paths, bad_rows: BadRows) -> JaglineError:
    named = str(paths) if isinstance(paths, (str, PathLike)) else ", ".join(map(str, paths))
    skipped = f"; all {bad_rows.count:,} are bad, such as {bad_rows.examples[0]}" if bad_rows.count else ""
    return JaglineError(f"there are no rows in {named}{skipped}")


def _blank(chunk: Chunk) -> pa.Array:
    return pa.repeat("", len(chunk))


def _column(chunk: Chunk, name: str, remedy: str) -> str:
    """The file's name for a column. JSON rows may all leave a key out, which makes its cells empty."""
    if chunk.format == "jsonl" and not chunk.find(name):
        chunk.columns = {**chunk.columns, name: _blank(chunk)}
    return chunk.require(name, remedy=remedy)


def _cells(chunk: Chunk, field: Field, seed: int) -> Cells:
    name = _column(chunk, field.name, "Add it, empty if need be, or train with --ignore")
    if field.kind == "numeric":
        return Cells(chunk.numbers(name, remedy=f"if it holds categories, train with --categorical {field.name}"))
    if field.kind == "categorical":
        text = pc.ascii_lower(chunk.text(name)) if field.booleans else chunk.text(name)
        text = _one_time_spelling(text) if field.times else text
        return Cells(_keys(_without_zero_fraction(text) if field.integer_codes else text, seed))
    lists = chunk.lists(name, field.separator)
    lengths = lists.value_lengths().to_numpy()
    keys = _keys(pc.utf8_trim(lists.flatten(), "[]'\" "), seed)  # pandas writes a list as ['a', 'b']
    return Cells(np.insert(keys, np.cumsum(lengths)[lengths == 0], MISSING_KEY), np.maximum(lengths, 1))


def _keys(text: pa.Array, seed: int) -> np.ndarray:
    return hash_text(_one_spelling(text), seed, empty=MISSING_KEY)


def _one_spelling(text: pa.Array) -> pa.Array:
    """Programs differ in how they store an accent or a space, which must not make another category."""
    if np.frombuffer(text.buffers()[2] or b"", np.uint8).max(initial=0) < 128:
        return text
    return pc.replace_substring(pc.utf8_normalize(text, "NFD"), "\u00a0", " ")


def _one_time_spelling(text: pa.Array) -> pa.Array:
    for pattern, replacement in _TIME_SPELLINGS:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def _without_zero_fraction(text: pa.Array) -> pa.Array:
    if not pc.any(pc.match_substring(text, ".")).as_py():
        return text
    return pc.replace_substring_regex(text, r"^(-?[0-9]+)\.0+$", r"\1")


def _group(text: pa.Array) -> pa.Array:
    return pa.array(hash_text(_one_spelling(text)).view(np.int64))
