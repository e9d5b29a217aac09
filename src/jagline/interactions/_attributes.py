"""The table of users or of items: its cells for the ranker, and its traits for the sources.

A trait is a value that several rows share, such as one genre, or one eighth of the range of prices.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.features._samples import ColumnSample
from jagline.features._side_table import SideTable, read_whole
from jagline.features._spelling import as_lists
from jagline.features.kinds import KINDS, Bucketed, Category, Field, IdField, NumberId, Time, Vector
from jagline.features.kinds._field import from_json
from jagline.formats import BadRows, Chunk, input_files
from jagline.formats._keys import KeyIndex, hash_integers, hash_text
from jagline.formats._roles import ITEM, Role, is_position
from jagline.interactions._catalog import Spellings
from jagline.interactions._layouts import item_notation, names_for, without_positions
from jagline.interactions._lists import Lists, is_list, lengths_of
from jagline.interactions._options import LogOptions
from jagline.interactions._packing import SAME_IDS, listed_items
from jagline.interactions._summaries import Summaries
from jagline.util._files import read_versioned, write_json
from jagline.util._messages import say
from jagline.util._sparse_matrix import SparseMatrix

_VERSION = 2  # of a table that `hashes_ids`; others have 1
_RANGES = 8  # of a column of numbers
_LEAST_SHARED = 0.3  # of a column's ids; below this it holds names, which tell nothing of another row


@dataclass(frozen=True, eq=False)
class Attributes:
    """`table` has a parsed column for each of the `fields`, named by its number.

    Args:
        columns: All the names in the file.
        hashes_ids: Each id in a cell stands as its hash, so that a table of users can go into an export.
    """

    table: SideTable | None = None
    fields: tuple[Field, ...] = ()
    columns: tuple[str, ...] = ()
    trait_keys: tuple[int, ...] = ()
    hashes_ids: bool = False

    @classmethod
    def fit(cls, path: Path, role: Role, inputs: LogOptions, spellings: Spellings, summaries: Summaries) -> Self:
        whole, key = _read(path, role, inputs, spellings)
        keys, fields = hash_text(key.parse(whole, key.name)), list[Field]()
        for name in sorted(whole.columns.keys() - {key.name}):
            readings = _readings(whole, name)
            if summaries.includes(name, keys, _as_numbers(readings[0][1])):
                say(f"{name} of {whole.file} is not used: it sums up the log, and would tell the ranker of the future")
            else:
                fields += filter(None, starmap(_if_useful, readings))
        empty = cls(None, tuple(fields), tuple(sorted(whole.columns)), hashes_ids=role is not ITEM)
        return empty._with_rows(whole, key, role).with_own_traits()

    def with_own_traits(self) -> Self:
        assert self.table is not None
        keys, counts = np.unique(self._keys_of(self.table.columns, len(self.table)).values, return_counts=True)
        return replace(self, trait_keys=tuple(keys[counts > 1].tolist()))

    def renewed(self, path: Any, role: Role, inputs: LogOptions, spellings: Spellings) -> Self:
        """With the rows of a newer table, which is read as the first one was. `path` may be a frame."""
        if self.table is None and role is not ITEM:
            raise JaglineError(
                "the run was trained without --users, so it cannot use that table; train a new run with it"
            )
        return self._with_rows(*_read(path, role, inputs, spellings), role)

    def _with_rows(self, whole: Chunk, key: Category, role: Role) -> Self:
        names = [
            whole.require(each.name, remedy="The run's table had it; add it, empty if need be") for each in self.fields
        ]
        parsed = {str(number): self._cells_in(each, whole, names[number]) for number, each in enumerate(self.fields)}
        table = SideTable.of(replace(whole, columns={key.name: whole.columns[key.name]} | parsed), key, key.name)
        return replace(self, table=table if role is ITEM else table.without_keys())

    def given_in(self, chunk: Chunk | None) -> dict[str, pa.Array]:
        """The attributes that requests bring themselves. A store has no nulls, so the others are NaN, "" or [].

        None stands for one request that brings none.
        """
        given = self.cells(np.full(1 if chunk is None else len(chunk), -1))
        for each, (number, column) in zip(self.fields, given.items(), strict=True):
            if chunk is not None and (name := chunk.find(each.name)):
                column = self._cells_in(each, chunk, name)
            given[number] = column.fill_null([] if is_list(column) else np.nan if isinstance(each, Bucketed) else "")
        return given

    def coarsened(self, rows_of: Callable[[str, pa.Array], np.ndarray]) -> Self:
        """For an export: values that the model cannot tell apart, such as the ages in one range, become one of them.

        `rows_of` gives the ranker's table rows for some values of the column with this name.
        """
        assert self.table is not None
        columns = dict(self.table.columns)
        for number, each in enumerate(self.fields):
            if isinstance(each, Vector):
                continue
            values = pc.list_flatten(column) if is_list(column := columns[str(number)]) else column
            distinct = values.drop_null().unique().sort()
            traits = self._traits.find(_trait_keys(number, each, distinct))
            classes = np.stack([traits, rows_of(str(number), distinct)])
            _, firsts, places = np.unique(classes, axis=1, return_index=True, return_inverse=True)
            values = distinct.take(firsts[places]).take(pc.index_in(values, distinct))
            if is_list(column):
                values = as_lists(values, lengths_of(column))
            columns[str(number)] = values
        return replace(self, table=replace(self.table, columns=columns, lines=np.zeros_like(self.table.lines)))

    def _cells_in(self, field: Field, chunk: Chunk, name: str) -> pa.Array:
        column = _parsed(field, chunk, name)
        if not (self.hashes_ids and isinstance(field, IdField)):
            return column
        ids = pc.list_flatten(column) if is_list(column) else column
        hashes = pa.array(hash_text(ids.fill_null("")), mask=ids.is_null().to_numpy(zero_copy_only=False))
        ids = pc.binary_join_element_wise("h", hashes.cast(pa.string()), "")
        return as_lists(ids, lengths_of(column)) if is_list(column) else ids

    def report(self, noun: str, keys: np.ndarray, *, must_match: bool = False) -> float:
        """Say what is used of the table, and return the share of the log's users or items (`keys`) that it lacks."""
        if self.table is None:
            return 0.0
        if (lacking := float((self.find(keys) < 0).mean())) == 1 and must_match:
            raise JaglineError(f"--{noun} has none of the log's {noun}; {SAME_IDS}")
        used = {each.name: each.kind for each in reversed(self.fields)}
        kinds = [f"{name} ({used.get(name, 'not used')})" for name in self.columns if name != self.table.key]
        found = f"--{noun} has {len(self.table):,} rows, and lacks {lacking:.1%} of the log's {noun}"
        say(f"{'warning: ' * bool(lacking > 0.5)}{found}. Its columns: {', '.join(kinds) or 'none'}")
        return lacking

    def save(self, file: Path) -> None:
        if self.table is not None:
            fields = [asdict(each) | {"kind": each.kind, "examples": ()} for each in self.fields]
            content: dict[str, Any] = {"format": "jagline-attributes", "version": _VERSION if self.hashes_ids else 1}
            content |= {"fields": fields, "columns": self.columns, "traits": self.trait_keys}
            write_json(file.with_suffix(".json"), content)
            self.table.save(file.with_suffix(".arrow"))

    @classmethod
    def load(cls, file: Path) -> Self:
        if not file.with_suffix(".json").exists():
            return cls()
        content = read_versioned(file.with_suffix(".json"), "attributes", _VERSION)
        fields = tuple(from_json(KINDS[each["kind"]], each) for each in content["fields"])
        table = SideTable.load(file.with_suffix(".arrow"))
        return cls(table, fields, tuple(content["columns"]), tuple(content["traits"]), content["version"] > 1)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The row for each key of a user or an item, or -1."""
        return self._rows.find(keys) if self.table else np.full(len(keys), -1)

    def cells(self, rows: np.ndarray, requests: pa.RecordBatch | None = None) -> dict[str, pa.Array]:
        """The cells of these rows, which are null for -1. A cell that a request gives wins over the table's."""
        cells = {} if self.table is None else self.table.take(rows)
        for name in cells.keys() & (requests.schema.names if requests else ()):
            given = requests[name].cast(cells[name].type)  # type: ignore[index]
            length_of = pc.list_value_length if is_list(given) else pc.binary_length
            is_blank = pc.is_nan(given) if pa.types.is_floating(given.type) else pc.equal(length_of(given), 0)
            cells[name] = pc.if_else(is_blank, cells[name], given)
        return cells

    def traits(self, cells: Mapping[str, pa.Array], count: int) -> SparseMatrix:
        """[count, traits], with the number of its field as each entry's value."""
        keys = self._keys_of(cells, count)
        numbers = self._traits.find(keys.values)
        return SparseMatrix.of(keys.row_ids, numbers, keys.values >> np.uint64(48), count).where(numbers >= 0)

    def _keys_of(self, cells: Mapping[str, pa.Array], count: int) -> Lists:
        rows, keys = [np.empty(0, np.int64)], [np.empty(0, np.uint64)]
        for number, each in enumerate(self.fields):
            if isinstance(each, Vector):
                continue
            column = cells[str(number)]
            values = pc.list_flatten(column) if is_list(column) else column.drop_null()
            owners = pc.list_parent_indices(column) if is_list(column) else pc.indices_nonzero(column.is_valid())
            rows.append(owners.to_numpy().astype(np.int64))
            keys.append(_trait_keys(number, each, values))
        order = np.argsort(owner := np.concatenate(rows), kind="stable")
        return Lists(np.concatenate(keys)[order], np.bincount(owner, minlength=count))

    def for_ranker(self, prefix: str, cells: Mapping[str, pa.Array], now: float, horizon: float) -> dict[str, pa.Array]:
        """A date, such as that of an item's launch, becomes an age, which means the same in every window."""
        inputs = {}
        for name, column in cells.items():
            is_date = isinstance(self.fields[int(name)], Time)
            inputs[f"{prefix}_{name}"] = pc.divide(pc.subtract(now, column), horizon) if is_date else column
        return inputs

    @cached_property
    def _rows(self) -> KeyIndex:
        assert self.table is not None
        return KeyIndex(self.table.hashes)

    @cached_property
    def _traits(self) -> KeyIndex:
        return KeyIndex(np.array(self.trait_keys, np.uint64))


def _trait_keys(number: int, field: Field, values: pa.Array) -> np.ndarray:
    """A trait's key is the `number` of its field, followed by 48 bits of a hash of its value."""
    if isinstance(field, Bucketed):
        hashes = hash_integers(np.searchsorted(field.edges, values.to_numpy(), "right"))
    else:
        hashes = hash_text(values)
    return hashes >> np.uint64(16) | np.uint64(number << 48)


def _read(path: Any, role: Role, inputs: LogOptions, spellings: Spellings) -> tuple[Chunk, Category]:
    """The table, and its key, which is spelt as in the log. Items may also come as `din` takes their categories."""
    names, spelling = (
        [*names_for(without_positions(inputs), role), "id"],
        spellings.items if role is ITEM else spellings.users,
    )
    if role is ITEM and isinstance(path, Path):
        are_categories = (item_notation(file, inputs) or file.name.endswith(".dat") for file in input_files(path))
        if is_position(inputs.category_column) or any(are_categories):
            whole = read_whole(listed_items(replace(inputs, items=path), spellings).table)
            return replace(whole, file=str(path)), Category(name="id", spelling=spelling)
    whole = read_whole(path, names, skip_bad_rows=inputs.skip_bad_rows)
    whole = replace(whole, bad_rows=BadRows(skip=inputs.skip_bad_rows))  # a cell that is skipped is missing
    key = whole.find(*names) or whole.require(names[0], remedy="Give its column of ids the name that it has in the log")
    return whole, Category(name=key, spelling=spelling)


def _readings(whole: Chunk, name: str) -> list[tuple[Field, pa.Array]]:
    """The column as `ctr` would read it. Whole numbers among which there are words may be codes, such as sizes."""
    sample = ColumnSample.of(whole, name)
    guesses = (kind.guess(sample) for kind in sorted(KINDS.values(), key=lambda kind: kind.precedence))
    fields = next(filter(None, guesses)) if len(sample.cells) else [Category.named(sample)]
    try:
        return [(each, _parsed(each, whole, name)) for each in (fields[:1] if isinstance(fields[0], Time) else fields)]
    except JaglineError as error:
        if sample.fractions:
            raise
        say(f"warning: {name} is read as ids, and not as numbers or dates. {error}")
        return [(ids := Category.named(sample), _parsed(ids, whole, name))]


def _if_useful(field: Field, column: pa.Array) -> Field | None:
    """The field, with the ranges of its numbers. None if its column is empty, or has names."""
    values = pc.list_flatten(column) if is_list(column) else column.drop_null()
    counts = pc.value_counts(values).field("counts").to_numpy()
    if not len(counts) or (isinstance(field, IdField) and counts[counts > 1].sum() < _LEAST_SHARED * len(values)):
        return None
    if not isinstance(field, Bucketed):
        return field
    numbers = values.to_numpy()
    if len(counts) > 2 * _RANGES:
        numbers = np.quantile(numbers, np.arange(1, _RANGES) / _RANGES, method="lower")
    return replace(field, edges=tuple(np.unique(numbers).tolist()))


def _as_numbers(column: pa.Array) -> np.ndarray:
    """A parsed column's numbers, also if it is read as ids, with NaN for other cells."""
    if is_list(column):
        return np.full(len(column), np.nan)
    if pa.types.is_string(column.type):
        column = pc.if_else(pc.match_substring_regex(column, "^[0-9]{1,15}$"), column, None)
    return column.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _parsed(field: Field, chunk: Chunk, name: str) -> pa.Array:
    """Numbers, ids, or lists of either."""
    reader = KINDS["numeric"](name=name) if isinstance(field, NumberId) else field
    try:
        values: Any = field.derive(reader.parse(chunk, name))
    except JaglineError as error:  # which may advise an option of ctr
        raise JaglineError(
            re.sub(r"( \(if it holds categories,|;) train with --categorical [^)\n.]*\)?", "", str(error))
        ) from None
    if isinstance(field, Bucketed):
        return pa.array(values.astype(np.float64), mask=~np.isfinite(values))
    if isinstance(field, Vector):
        is_missing = np.isnan(values).all(1)
        return as_lists(pa.array(values[~is_missing].ravel()), ~is_missing * field.width)
    if not field.is_list:
        return pc.if_else(pc.equal(values, ""), None, values)
    is_given = pc.not_equal(items := values.flatten(), "").to_numpy(zero_copy_only=False)
    lengths = np.bincount(pc.list_parent_indices(values).to_numpy()[is_given], minlength=len(values))
    return as_lists(items.filter(is_given), lengths)
