"""`--join`: side tables whose columns count as the rows' own, and are looked up by a key.

A table's cells are parsed once, so a row costs one look-up and a copy, and a bad cell is reported by the table's line.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._samples import SAMPLE_ROWS, ColumnSample, share
from jagline.features._side_table import SideTable, key_field_of, read_whole
from jagline.features._spelling import Spelling, flat, shaped_like
from jagline.features._splits import content_of
from jagline.features.kinds import Bucketed, Category, Field, NotPlain, Number, Slot
from jagline.features.kinds._field import in_pieces
from jagline.features.kinds._ids import MISSING_KEY
from jagline.formats._cells import parse_numbers, shown
from jagline.formats._chunk import BadRows, Chunk, column_key
from jagline.formats._keys import hash_integers, hash_text
from jagline.formats._raw_input import Source, paths_or_rows
from jagline.formats._roles import INDEX, ITEM, USER, is_position
from jagline.util._errors import JaglineError
from jagline.util._messages import say, say_once

_NAME_THE_KEY = "name the key, as in --join {0}:COLUMN, or {0}:COLUMN=KEY if the table calls it KEY"


class UnusedTable(JaglineError):
    """A newer table that stands for none of a model's. `given` is its entry in `--join`."""

    given: Any


@dataclass(frozen=True, kw_only=True, eq=False)
class Join:
    """A table, and the rows' `column` that has its keys.

    Args:
        names: The table's own name for each column that the model reads.
        table: Its columns have the names that they have in the rows.
    """

    column: str
    names: Mapping[str, str]
    table: SideTable
    _parsed: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def rows_of(self, chunk: Chunk) -> np.ndarray:
        """Each row's place in the table, or -1."""
        if (name := chunk.find(self.column)) is None:
            return np.full(len(chunk), -1, np.int32)
        return self.table.find_ids(self.table.key_field.parse(chunk, name))

    def rows_of_values(self, cells: list[Any]) -> np.ndarray:
        """As `rows_of`, for a service's few dicts. It may raise `NotPlain`."""
        keys = pa.array(self.table.key_field.parse_values(cells), pa.string())
        if not self.table.key_field.normalize(keys).equals(keys):  # such as 7.31204E+17, which reading refuses
            raise NotPlain
        return self.table.find_ids(keys)

    def values(self, each: Field) -> tuple[Any, Any]:
        """What `Field.values` gives for all the table's rows, and last for an empty one, which -1 then finds.

        Fields are asked for in their order, since a column's first one parses it.
        """
        table, reading = self.table, _reading(each)
        if (each.name, each.kind) in self._parsed:
            return self._parsed[each.name, each.kind]
        if each.name not in self._parsed:
            if table.is_encoded:
                chunk = replace(table.chunk(np.array([-1]), []), columns={each.name: pa.array([""])})
            else:
                chunk = table.chunk(np.append(np.arange(len(table)), -1), [each.name])
            self._parsed[each.name] = each.parse(chunk, each.name)
        values, text = each.values(self._parsed[each.name])
        if table.is_encoded:  # so far there is only the empty row
            whole = pa.concat_arrays([table.columns[reading], _as_arrow(values)])
            values = whole.to_numpy() if isinstance(values, np.ndarray) else whole
            text = None if text is None else shaped_like(whole, pa.repeat("", len(flat(whole))))
        return self._parsed.setdefault((each.name, each.kind), (values, text))

    def for_export(self, fields: Sequence[Field], slots: Sequence[Slot], group: str | None) -> SideTable:
        """The table with no more than the model reads: a column of coarsened values for each field, and no text."""
        columns = {}
        for each, slot in zip(fields, slots, strict=True):
            if each.name in self.names:
                values = _as_arrow(self.values(each)[0])[:-1]
                coarse = pa.array(each.coarsened(flat(values).to_numpy(), slot))
                is_vector = pa.types.is_fixed_size_list(values.type)
                columns[_reading(each)] = values if is_vector else shaped_like(values, coarse)
        if group and group in self.names:  # `eval` needs only to know which rows share a group
            ids = Spelling().normalize(self.table.chunk(None).text(group))
            columns[group] = pc.if_else(pc.equal(ids, ""), "", ids.dictionary_encode().indices.cast(pa.string()))
        return replace(
            self.table.without_keys(), columns=columns, lines=np.zeros_like(self.table.lines), is_encoded=True
        )

    def require_cells(self, purpose: str, remedy: str) -> None:
        if self.table.is_encoded:
            raise JaglineError(f"an export does not keep the cells of {self.table.name}; to {purpose}, {remedy}")

    def looked_up(self, each: Field, rows: np.ndarray, own: Any) -> list[Any]:
        """The `values` of these rows. `own` are those of the rows' own column, whose filled cells come first."""
        found = [values if values is None else taken(values, rows) for values in self.values(each)]
        if own is None:
            return found
        places = np.arange(len(rows)) + len(rows) * _is_empty(own[0])
        pairs = zip(own, found, strict=True)
        return [None if pair[0] is None else pa.concat_arrays(map(_as_arrow, pair)).take(places) for pair in pairs]

    def text(self, chunk: Chunk, name: str) -> pa.Array:
        """A column's text for the chunk's rows. A cell of their own comes before the table's."""
        text = self.table.chunk(self.rows_of(chunk), [name]).text(name)
        if (found := chunk.find(name)) is None:
            return text
        return pc.if_else(pc.equal(own := chunk.text(found), ""), text, own)

    def samples(self, keys: pa.Array, unread: Collection[str]) -> Iterator[ColumnSample]:
        """The columns as rows with these keys have them. One that these leave empty is judged by the table's own."""
        rows = self.table.find(keys)
        for name in self.names:
            sample = ColumnSample(name)
            if column_key(name) not in unread:
                sample = ColumnSample.of(self.table.chunk(rows, [name]), name)
                if not len(sample.cells):
                    sample = self.own_sample(name)
                elif len(sample.words):  # a typo among numbers stays one, however many rows look it up
                    once = ColumnSample.of(self.table.chunk(np.unique(rows), [name]), name)
                    sample = once if once.mostly_numbers else sample
            sample.whole_column = lambda name=name: [self.table.chunk(None, [name]).text(name)]  # type: ignore[misc]
            yield sample

    def own_sample(self, name: str) -> ColumnSample:
        return ColumnSample.of(self.table.chunk(np.arange(min(len(self.table), SAMPLE_ROWS)), [name]), name)

    def checked(self, fields: Sequence[Field], group: str | None, *, skip_bad_rows: bool) -> Self:
        """With only the columns that the model reads. Every row is checked, since any may be asked for later."""
        own, whole = [each for each in fields if each.name in self.names], self.table.chunk(None)
        whole.bad_rows = BadRows(skip=skip_bad_rows)
        firsts = {each.name: each for each in reversed(own)}
        cells = {name: each.parse(whole, name) for name, each in firsts.items()}
        parsed = [each.values(cells[each.name])[0] for each in own]
        parsed += [hash_text(whole.text(name)) for name in self.names if name == group]
        whole.bad_rows.report()
        content = content_of(list(map(_as_arrow, [self.table.hashes, *parsed])))
        digest = hash_integers(content)[whole.usable].sum()  # whatever the format and the order
        used = {group, *(each.name for each in own)}
        if not (names := {name: theirs for name, theirs in self.names.items() if name in used}):
            say(f"not used: --join {self.table.name}, since none of its columns is read")
        return replace(self, names=names, table=replace(self.table.where(whole.usable), digest=f"{digest:016x}"))

    def describe(self) -> str:
        return f"{Path(self.table.name).name} by {self.column} ({', '.join(self.names)})"

    def to_onnx(self, graph: Any, fields: Sequence[Field]) -> str:
        """Add the key's raw input, and nodes that give its row of `values`."""
        op, slot = graph.op, self._key_slot()
        if (number := self._as_number(fields)) is None:
            return op("Min", op("Squeeze", self.table.key_field.to_onnx(graph, slot), [1]), slot.missing)
        if not isinstance(number, Number) or share(self.table.keys, r"^-?[0-9]*\.[0-9]"):
            raise JaglineError(
                f"ONNX cannot look up a key that the model reads as a time or a fraction; leave out --raw, or train "
                f"with --categorical {self.column}"
            )
        values = number.numbers_to_onnx(graph)
        is_whole = op("Equal", op("Floor", values), values)
        digits = graph.cast(graph.cast(op("Where", is_whole, values, 0.0), np.int64), object)
        return op("Where", is_whole, graph.lookup(digits, slot.id_pieces(), slot.missing), slot.missing)

    def raw_sample(self, rng: np.random.Generator, count: int, fields: Sequence[Field]) -> np.ndarray:
        """Made-up keys for the input of `to_onnx`."""
        if self._as_number(fields) is None:
            return self.table.key_field.raw_sample(rng, count, self._key_slot())
        return parse_numbers(self.table.keys.take(rng.integers(len(self.table), size=count)), "point")[0]

    def _as_number(self, fields: Sequence[Field]) -> Bucketed | None:
        """The key's field, if the model reads it as a number or a time, which its raw input then is."""
        return next((each for each in fields if each.name == self.column and isinstance(each, Bucketed)), None)

    def _key_slot(self) -> Slot:
        keys = self.table.keys
        return Slot(len(keys), 0, np.take, lambda: in_pieces(keys, np.arange(len(keys))))


class Matches:
    """Counts the rows that a join finds nothing for."""

    def __init__(self, join: Join) -> None:
        self.join, self._rows, self._unmatched, self._example = join, 0, 0, ""

    def find(self, chunk: Chunk) -> np.ndarray:
        rows = self.join.rows_of(chunk)
        self._rows += len(rows)
        self._unmatched += (count := int(np.count_nonzero(rows < 0)))
        if count and not self._example and (name := chunk.find(self.join.column)):
            self._example = next(filter(None, chunk.text(name).filter(rows < 0)[:100].to_pylist()), "")
        return rows

    @property
    def counts(self) -> list[Any]:
        return [self._rows, self._unmatched, self._example]

    def add(self, rows: int, unmatched: int, example: str) -> None:
        """Add the `counts` of a later part of the input."""
        self._rows, self._unmatched = self._rows + rows, self._unmatched + unmatched
        self._example = self._example or example

    def report(self, source: Source) -> None:
        """Rows to score may all be new, as a request's one row may be. Rows to learn from may not."""
        table, column, rows, unmatched = self.join.table, self.join.column, self._rows, self._unmatched
        is_training, such_as = source.purpose == "train", f", such as {shown(self._example)}" * bool(self._example)
        is_refused = is_training or source.purpose == "pack" or getattr(source.options, "strict", False)
        if not rows or not (is_training or source.rows is None):
            return
        if unmatched == rows and is_refused:
            theirs = f", whose keys are such as {shown(key)}" if (key := table.keys[0].as_py()) else ""
            raise JaglineError(
                f"no {column} of {source.name}{such_as}{',' * bool(such_as)} is in {table.name}{theirs}. Give --join "
                "a table that has these rows' keys, or name the right column, as in FILE:COLUMN"
            )
        share = f"{unmatched:,} of the {rows:,} rows of {source.name} ({unmatched / rows:.1%})"
        found = f"{share} have no match" if unmatched else f"every row of {source.name} has a match"
        text = f"{Path(table.name).name}: {found} by {column}{such_as}"
        say_once("warning: " * (2 * unmatched > rows) + text, topic=text)


def first_joins(given: Sequence[Any], first: Chunk, *, skip_bad_rows: bool) -> list[Join]:
    """The joins that `--join` asks of rows whose `first` chunk this is, with all the tables' columns.

    A name that the rows or an earlier table have is put after the key's: `price` becomes `item.price`.
    """
    joins: list[Join] = []
    for data, column, key in map(_parts, given):
        whole = read_whole(data, [*filter(None, [key, column]), *first.columns], skip_bad_rows=skip_bad_rows)
        advice = _NAME_THE_KEY.format(whole.file)
        earlier = {column_key(name) for each in joins for name in each.names}
        if column and column_key(column) in earlier and not first.find(column):
            raise JaglineError(f"{column} is from another table, and a key must be in the rows; merge the two tables")
        column = first.require(column, remedy="Correct --join") if column else _shared_column(whole, first, advice)
        usual = [name for role in (USER, ITEM) if role.is_usual(column) for name in role.names]
        key = whole.require(key) if key else whole.find(column, "id", *usual) or whole.require(column, remedy=advice)
        table = SideTable.of(whole, _key_field(key_field_of(whole, key), ColumnSample.of(first, column)), key)
        taken = earlier | set(map(column_key, first.columns))
        names = {name: name for name in table.columns if not INDEX.is_usual(name)}
        names = {f"{column}.{name}" if column_key(name) in taken else name: name for name in names}
        if twice := [name for name in names if column_key(name) in taken]:
            raise JaglineError(f"{whole.file} would give the rows a second {twice[0]}; rename it, or join it once")
        joins.append(Join(column=column, names=names, table=table.renamed(names)))
    return joins


def with_newer(joins: Sequence[Join], given: Any, *, skip_bad_rows: bool) -> dict[int, Join]:
    """The joins that one entry of `--join` has a newer table for, by their places. These are yet to be `checked`."""
    data, column, key = _parts(given)
    expected = [name for each in joins for name in (each.table.own_key, *each.names.values())]
    whole, found, lacking = read_whole(data, expected, skip_bad_rows=skip_bad_rows), {}, []
    for place, each in enumerate(joins):
        name = whole.find(key or each.table.own_key, each.column)
        if name is None or column_key(column or each.column) not in map(column_key, (each.column, name)):
            continue
        if absent := [theirs for theirs in each.names.values() if not whole.find(theirs)]:
            lacking.append(absent)
            continue
        table = SideTable.of(whole, each.table.key_field, name)
        names = {own: whole.require(theirs) for own, theirs in each.names.items()}
        others = {theirs: theirs for theirs in table.columns if theirs not in names.values()}  # for --by
        found[place] = replace(each, table=table.renamed(others | names))
    if found:
        return found
    known = "; ".join(f"{each.table.own_key} with {', '.join(each.names.values())}" for each in joins)
    problem = f"lacks {', '.join(lacking[-1])}" if lacking else "has none of its keys"
    error = UnusedTable(
        f"--join replaces a table that the model was trained with ({known}), but {whole.file} {problem}"
        if joins
        else f"this model was trained without --join, so it cannot use {whole.file}; leave it out, or train a new one"
    )
    error.given = given
    raise error


def cache_inputs(given: Sequence[Any]) -> tuple[list[str], list[Any]]:
    """For the cache: the files that `--join` names, and JSON values for all else about it."""
    files, settings = list[str](), list[Any]()
    for data, *names in map(_parts, given):
        if isinstance(paths := paths_or_rows(data), list):
            files += paths
            settings.append([*names, [Path(path).name for path in paths]])
        else:
            whole = read_whole(data)
            content = content_of([pa.array(hash_text(whole.text(name))) for name in whole.columns])
            kinds = {name: str(cells.type) for name, cells in whole.columns.items()}
            settings.append([*names, kinds, int(hash_integers(content, whole.lines.astype(np.uint64)).sum())])
    return files, settings


def _parts(given: Any) -> tuple[Any, str, str]:
    """The table, and if they are named the rows' column and the table's. Python may give (table, "COLUMN")."""
    data, names = given if isinstance(given, tuple) and len(given) == 2 else (given, "")
    if not names and isinstance(data, (str, os.PathLike)) and not Path(data).exists():
        path, _, last = os.fspath(data).rpartition(":")
        is_in_url = "/" in last or ("?" in path and re.search("^[0-9]|&", last))  # after a port, or in a signed time
        data, names = (path, last) if path and not is_in_url else (data, "")
    column, _, key = str(names).partition("=")
    return data, column.strip(), key.strip()


def _shared_column(whole: Chunk, first: Chunk, advice: str) -> str:
    """The key that the user left out. An `id` in both is seldom one thing: the rows' own, and an item's."""
    names = [name for name in whole.columns if not INDEX.is_usual(name)]
    shared = [name for name in names if first.find(name) and column_key(name) != "id" and not is_position(name)]
    usual = [name for name in shared if USER.is_usual(name) or ITEM.is_usual(name)]
    if len(likely := usual or [name for name in shared if len(shared) == 1 or name == names[0]]) == 1:
        return first.require(likely[0])
    found = f"the columns {', '.join(shared)}" if shared else "no column that could be a key"
    raise JaglineError(f"{whole.file} and {first.file} share {found}; {advice}")


def _key_field(in_table: Category, in_rows: ColumnSample) -> Category:
    """If either side has kept its ids' leading zeros, the other gets them back."""
    own = Category.named(in_rows)
    spelling = replace(in_table.spelling, digits=max(in_table.spelling.digits, own.spelling.digits))
    return replace(in_table, name=own.name, spelling=spelling, numeral=own.numeral, no_break=own.no_break)


def taken(values: Any, rows: np.ndarray) -> Any:
    """Rows of what `Join.values` gives."""
    return values[rows] if isinstance(values, np.ndarray) else values.take(rows % len(values))


def _reading(each: Field) -> str:
    """A field's column in a table that `is_encoded`."""
    return f"{each.name} ({each.kind})"


def _as_arrow(values: Any) -> pa.Array:
    return values if isinstance(values, pa.Array) else pa.array(values)


def _is_empty(values: Any) -> np.ndarray:
    """True for each parsed cell that has no id and no number."""
    cells = flat(column := _as_arrow(values)).to_numpy()
    is_filled = cells != MISSING_KEY if cells.dtype == np.uint64 else ~np.isnan(cells)
    if not pa.types.is_nested(column.type):
        return ~is_filled
    return np.bincount(np.repeat(np.arange(len(column)), column.value_lengths()), is_filled, len(column)) == 0


def gathered(graph: Any, each: Field, values: Any, slot: Slot, rows: str) -> str:
    """ONNX nodes that give what a joined field's `to_onnx` would, from its `Join.values` and the key's `rows`."""
    op, is_flat = graph.op, isinstance(values, np.ndarray)
    encoded = each.encode(values if is_flat else values.flatten().to_numpy(), slot)
    if each.place == "vectors":
        return op("Gather", encoded, rows)
    if not each.is_list:
        return graph.cast(op("Gather", encoded[:, None], rows), np.int64)
    offsets, rows = values.offsets.to_numpy().astype(np.int64), op("Unsqueeze", rows, [1])
    starts, ends = op("Gather", offsets, rows), op("Gather", offsets, op("Add", rows, 1))
    longest = op("ReduceMax", op("Sub", ends, starts), keepdims=0)
    places = op("Add", starts, op("Range", 0, op("Add", longest, 1), 1))  # one more, so that no axis is empty
    padded = op("Where", op("Less", places, ends), places, len(encoded))
    return graph.cast(op("Gather", np.append(encoded, np.int32(-1)), padded), np.int64)
