"""`SideTable`: a table with one row for each key, such as a user's or an item's attributes."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._samples import ColumnSample
from jagline.features._spelling import NULLS, NULLS_OR_IDS
from jagline.features.kinds import Category
from jagline.features.kinds._field import from_json
from jagline.formats._cells import Mark, shown
from jagline.formats._chunk import BadRows, Chunk, column_key, is_list
from jagline.formats._input_file import read_options, reading_as
from jagline.formats._keys import KeyCounts, KeyIndex, hash_text
from jagline.formats._memory import MemoryRows
from jagline.formats._paths import input_files
from jagline.formats._raw_input import paths_or_rows
from jagline.formats._tables import read_table
from jagline.util._errors import JaglineError, without_secrets
from jagline.util._files import explaining_os_errors, replacing, require_version

_VERSION = 2  # of a table that `is_encoded`; others have 1


@dataclass(frozen=True, kw_only=True, eq=False)
class SideTable:
    """Made by `of` or `load`. Its keys match as ids do, so that `7`, `7.0` and `"7"` are one.

    Args:
        key_field: Reads a column of keys, in the table and in the rows that look them up.
        own_key: The name of the table's column of keys.
        keys: Their text, which is null in a table that must not tell it.
        columns: The other columns, as they were read.
        lines: Where each row stood in its file.
        digest: Of what a model reads from it, once that is known.
        is_encoded: In an export: it has no cells, but what `Join.for_export` makes of them.
    """

    name: str
    key_field: Category
    own_key: str
    keys: pa.Array
    hashes: np.ndarray
    lines: np.ndarray
    columns: Mapping[str, pa.Array]
    decimal_marks: Mapping[str, Mark] = field(default_factory=dict)
    unit: Literal["line", "row"] = "line"
    digest: str = ""
    is_encoded: bool = False

    @classmethod
    def of(cls, whole: Chunk, key_field: Category, name: str) -> Self:
        """Rows without a key are left out, since nothing can look them up."""
        keys = key_field.parse(whole, name)
        table = cls(
            name=whole.file,
            key_field=key_field,
            own_key=name,
            unit=whole.unit,
            keys=keys,
            hashes=hash_text(keys),
            lines=whole.lines,
            columns={each: cells for each, cells in whole.columns.items() if each != name},
            decimal_marks=whole.decimal_marks,
        ).where(pc.binary_length(keys).to_numpy() > 0)
        if not len(table):
            raise JaglineError(f"{name} is empty in every row of {whole.file}, so nothing can be looked up by it")
        firsts = KeyCounts().add(table.hashes)  # up to the first repeat, each key's position is its row
        if len(repeats := np.flatnonzero(firsts != np.arange(len(table)))):
            row, others = int(repeats[0]), len(table) - int(firsts.max()) - 2
            raise JaglineError(
                f"{whole.file} has the {name} {shown(table.keys[row].as_py())} in {whole.unit}s "
                f"{table.lines[firsts[row]]} and {table.lines[row]}{f', and {others:,} more repeats' * bool(others)}; "
                "a table that is looked up needs one row for each key, so keep the one that holds"
            )
        return table

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def key(self) -> str:
        return self.key_field.name

    def find(self, keys: pa.Array) -> np.ndarray:
        """The int32 row of each key, or -1. The keys are text in any spelling, as `Chunk.text` gives it."""
        return self.find_ids(self.key_field.normalize(keys))

    def find_ids(self, ids: pa.Array) -> np.ndarray:
        """As `find`, for keys that `key_field` has parsed."""
        return self._index.find(hash_text(ids))

    def take(self, rows: np.ndarray, names: Collection[str] | None = None) -> dict[str, pa.Array]:
        """The cells of these rows, which are null for -1."""
        places = pa.array(rows, mask=rows < 0)
        return {name: self.columns[name].take(places) for name in (self.columns if names is None else names)}

    def chunk(self, rows: np.ndarray | None, names: Collection[str] | None = None) -> Chunk:
        """As `take`, or all the rows for None. A cell that cannot be read is reported by its place in the file."""
        columns, lines = (self.columns, self.lines) if rows is None else (self.take(rows, names), self.lines[rows])
        place: dict[str, Any] = {"file": self.name, "lines": lines, "unit": self.unit}
        return Chunk(**place, format="arrow", columns=columns, bad_rows=BadRows(), decimal_marks=self.decimal_marks)

    def renamed(self, names: Mapping[str, str]) -> Self:
        """With only these columns, given as {new name: old name}."""
        marks = {new: self.decimal_marks[old] for new, old in names.items() if old in self.decimal_marks}
        return replace(self, columns={new: self.columns[old] for new, old in names.items()}, decimal_marks=marks)

    def without_keys(self) -> Self:
        """Their hashes stay, so its rows are still found."""
        return replace(self, keys=pa.nulls(len(self), pa.string()))

    def where(self, kept: np.ndarray) -> Self:
        if kept.all():
            return self
        rows = np.flatnonzero(kept)
        arrays = {"keys": self.keys.take(rows), "hashes": self.hashes[rows], "lines": self.lines[rows]}
        return replace(self, **arrays, columns=self.take(rows))

    def save(self, file: Path) -> None:
        """The file is passed on with a model, so it does not tell the folder that the table came from."""
        described = {name: getattr(self, name) for name in ("own_key", "decimal_marks", "unit", "digest")}
        described |= {"name": Path(self.name).name, "key_field": asdict(self.key_field), "columns": list(self.columns)}
        arrays = [self.keys, self.hashes, self.lines, *self.columns.values()]
        metadata = {"version": str(_VERSION if self.is_encoded else 1), "described": json.dumps(described)}
        batch = pa.record_batch(arrays, list(map(str, range(len(arrays)))), metadata=metadata)
        options = pa.ipc.IpcWriteOptions(compression="zstd")
        with (
            explaining_os_errors(f"write {file}"),
            replacing(file) as partial,
            pa.ipc.new_stream(str(partial), batch.schema, options=options) as writer,
        ):
            writer.write_batch(batch)

    @classmethod
    def load(cls, file: Path) -> Self:
        try:
            with pa.ipc.open_stream(str(file)) as batches:
                metadata = batches.schema.metadata
                require_version(file, "side table", version := int(metadata[b"version"]), _VERSION)
                (batch := batches.read_next_batch()).validate(full=True)
            (keys, hashes, lines, *columns), described = batch.columns, json.loads(metadata[b"described"])
        except (OSError, KeyError, TypeError, ValueError, StopIteration, pa.ArrowException) as error:
            raise JaglineError(f"{file} is missing or damaged; restore it, or train again") from error
        described["key_field"] = from_json(Category, described["key_field"])
        described["columns"] = dict(zip(described["columns"], columns, strict=True))
        return cls(**described, keys=keys, hashes=hashes.to_numpy(), lines=lines.to_numpy(), is_encoded=version > 1)

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.hashes)


def read_whole(data: Any, expected: Collection[str] = (), *, skip_bad_rows: bool = False) -> Chunk:
    """All of a table's rows as one chunk. `--columns` names the columns of the main files, and not this table's."""
    if hasattr(data, "reset_index") and data.index.name is not None and data.index.name not in data:
        data = data.reset_index()  # pandas' users often keep the key there
    bad_rows = BadRows(skip=skip_bad_rows)
    given = data if isinstance(data, MemoryRows) else paths_or_rows(data)
    name = given.name if isinstance(given, MemoryRows) else without_secrets(", ".join(given))
    with reading_as(encoding=read_options().encoding):
        files = input_files(given) if isinstance(given, list) else [given.file()] if len(given) else []
        chunks = [chunk for file in files for chunk in read_table(file, expected=expected, bad_rows=bad_rows)]
    bad_rows.report()
    for chunk in chunks:
        if not chunk.has_header:
            raise JaglineError(f"{chunk.file} seems to have no header line; add one, with the key's name in it")
        if len(set(map(column_key, chunk.columns))) < len(chunk.columns):
            raise JaglineError(f"{chunk.file} has columns whose names differ only in case or spacing; rename one")
    if not chunks:
        raise JaglineError(f"there are no rows in {name}")
    names = {column_key(each): each for chunk in reversed(chunks) for each in chunk.columns}.values()
    return replace(
        chunks[0],
        file=name,
        format="arrow",
        columns={each: _whole_column(chunks, each) for each in names},
        lines=np.concatenate([chunk.lines for chunk in chunks]),
        bad_rows=BadRows(),
        key_order=(),
    )


def _whole_column(chunks: list[Chunk], name: str) -> pa.Array:
    """Where files or JSON rows differ in the column's type, it becomes text."""
    found = [(chunk, chunk.find(name)) for chunk in chunks]
    kinds = {chunk.columns[own].type for chunk, own in found if own}
    kind = kinds.pop() if len(kinds) == 1 else None
    if kind is None and any(map(is_list, kinds)):  # JSON rows that leave a list out give empty text
        found = [
            (chunk, own if own and pc.any(pc.not_equal(chunk.text(own), "")).as_py() else None) for chunk, own in found
        ]
        kinds = {chunk.columns[own].type for chunk, own in found if own}
        kind = kinds.pop() if len(kinds) == 1 else None
    pieces = [
        pa.nulls(len(chunk), kind or pa.string()) if not own else chunk.columns[own] if kind else chunk.text(own)
        for chunk, own in found
    ]
    try:
        return pa.concat_arrays(pieces)
    except pa.ArrowException as error:
        raise JaglineError(f"{name} of {chunks[0].file} cannot be held whole ({error}); leave it out") from error


def key_field_of(whole: Chunk, name: str) -> Category:
    """A word such as `NA` that is one row's key is meant as a key, as Namibia's is."""
    text, sample = whole.text(name), ColumnSample.of(whole, name)
    sample.whole_column = lambda: [text]
    counts = Counter(text.filter(pc.is_in(text, pa.array(NULLS_OR_IDS))).to_pylist())
    nulls = NULLS + tuple(word for word in NULLS_OR_IDS if counts[word] != 1)
    found = Category.named(sample)
    return replace(found, spelling=replace(found.spelling, nulls=nulls), examples=())
