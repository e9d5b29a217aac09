"""Rows of Python values, numpy arrays and tensors, turned into columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

import numpy as np

from jagline.store._columns import (
    TEXT_TYPES,
    UNKNOWN,
    Column,
    ColumnData,
    concatenate,
    null_error,
    offsets_of,
    row_holding,
)
from jagline.util._errors import JaglineError

# --- Finding one type for a column whose rows disagree, and converting rows to it without loss.


def widen(earlier: Column, later: Column, has_entries: tuple[bool, bool] = (True, True)) -> Column:
    """The narrowest type that holds both columns: ints widen to floats, and arrays of different lengths to lists.

    Empty lists give way to real entries, since `np.array([])` and `torch.tensor([])` are floats by accident.
    """
    if earlier == later:
        return earlier
    if has_entries == (False, True):
        earlier = _untyped(earlier)
    elif has_entries == (True, False):
        later = _untyped(later)
    for blank, other in ((earlier, later), (later, earlier)):
        if blank.dtype == UNKNOWN and blank.depth <= other.depth + len(other.shape):
            while other.depth < blank.depth:
                other = as_lists(other)
            return other
    first, second = earlier, later
    while (first.depth, first.shape) != (second.depth, second.shape):
        if first.shape and first.depth <= second.depth:
            first = as_lists(first)
        elif second.shape:
            second = as_lists(second)
        else:
            break
    dtype = _wider_dtype(first.dtype, second.dtype)
    if dtype is None or (first.depth, first.shape) != (second.depth, second.shape):
        raise JaglineError(
            f"column {earlier.name!r} holds both {earlier.type_name} and {later.type_name}; a column has one type"
        )
    return replace(first, dtype=dtype)


def as_lists(column: Column) -> Column:
    """The column with the first axis of its arrays turned into a list level."""
    return replace(column, shape=column.shape[1:], depth=column.depth + 1)


def _untyped(column: Column) -> Column:
    return replace(column, dtype=UNKNOWN) if column.depth and not (column.shape or column.is_text) else column


def _wider_dtype(first: str, second: str) -> str | None:
    if first == second or UNKNOWN in (first, second):
        return second if first == UNKNOWN else first
    if first in TEXT_TYPES or second in TEXT_TYPES:
        return None
    floats = [name for name in (first, second) if np.dtype(name).kind == "f"]
    if floats:
        return np.result_type(*floats).name
    # numpy would pass int64 with uint64 through float64, which merges large ids.
    return "uint64" if "uint64" in (first, second) else np.result_type(first, second).name


def convert(data: ColumnData, column: Column, first_row: int = 0, above: Sequence[np.ndarray] = ()) -> ColumnData:
    """`data` as `column`, a type that `widen` gave. Errors count rows from `first_row`, through the offsets `above`."""
    if data.column == column:
        return data
    offsets, values = list(data.offsets), data.values
    if not data.has_entries:
        return _fill_nulls(data, column, first_row, above)
    while len(offsets) < column.levels:
        count, length, *entry = values.shape
        offsets.append(np.arange(count + 1) * length)
        values = values.reshape(count * length, *entry)
    with np.errstate(all="ignore"):
        converted = values.astype(column.storage)
        changed = (converted.astype(values.dtype) != values) | ((values < 0) != (converted < 0))
    if values.dtype.kind in "iu" and changed.any():
        place = tuple(np.argwhere(changed)[0])
        raise JaglineError(
            f"column {column.name!r} needs {column.dtype} for some rows, which cannot hold the {values[place]} of "
            f"row {first_row + row_holding([*above, *offsets], place[0])}; give the column one type"
        )
    return ColumnData(column, tuple(offsets), converted)


def _fill_nulls(data: ColumnData, column: Column, first_row: int, above: Sequence[np.ndarray]) -> ColumnData:
    offsets, nulls = list(data.offsets), len(data.values)
    while len(offsets) < column.levels:
        offsets.append(np.zeros(nulls + 1, np.int64))
        nulls = 0
    if nulls and column.storage.kind != "f":
        raise null_error(column.name, column.dtype, first_row + row_holding([*above, *offsets], 0))
    return ColumnData(column, tuple(offsets), np.full((nulls, *column.shape), np.nan if nulls else 0, column.storage))


# --- Converting rows.

_SEQUENCES = (list, tuple, range)
_WHOLE_IN_FLOAT32 = 2**24  # float32 holds every whole number up to this one


def columns_of_rows(rows: Sequence[Any], first_row: int = 0, lists: Collection[str] = ()) -> list[ColumnData]:
    """Dicts with the same keys, as columns. `first_row` is the number that errors give the first of them.

    In the columns named in `lists`, arrays are lists even if they have one length, so that a None among them is empty.
    """
    for number, row in enumerate(rows, first_row):
        if not isinstance(row, Mapping):
            raise JaglineError(f"row {number} is a {type(row).__name__}; each row must be a dict of columns")
        if row.keys() != rows[0].keys():
            raise different_columns(number, list(row), list(rows[0]))
    for name in rows[0]:
        if not isinstance(name, str):
            raise JaglineError(f"column names must be strings, not {name!r}")
    return [_Converter(name, first_row, name in lists).convert([row[name] for row in rows], ()) for name in rows[0]]


def different_columns(row: int, found: Sequence[str], expected: Sequence[str]) -> JaglineError:
    return JaglineError(
        f"row {row} has the columns {list(found)}, but the rows before it have {list(expected)}; "
        "every row needs the same ones (None stands for a missing value)"
    )


class _Converter:
    """Converts one column, a list level at a time. `above` holds the offsets of the levels already taken apart."""

    def __init__(self, name: str, first_row: int, is_list: bool) -> None:
        self.name = name
        self.first_row = first_row
        self.is_list = is_list

    def convert(self, items: list[Any], above: tuple[np.ndarray, ...]) -> ColumnData:
        kinds = set(map(type, items))
        if any(map(_is_array, kinds)):
            items = [_as_numpy(item) if _is_array(type(item)) else item for item in items]
            kinds = set(map(type, items))
        if kinds <= {type(None)}:
            return ColumnData(Column(self.name, UNKNOWN), (), np.zeros(len(items), np.uint8))
        if all(issubclass(kind, (*_SEQUENCES, type(None))) for kind in kinds):
            return self._lists([item or () for item in items], above)
        if kinds == {np.ndarray}:
            return self._arrays(items, above)
        if all(issubclass(kind, (str, type(None))) for kind in kinds):
            return self._text("string", [self._encode(item or "") for item in items])
        if all(issubclass(kind, (bytes, type(None))) for kind in kinds):
            return self._text("binary", [item or b"" for item in items])
        if kinds == {int, float} or kinds == {float, type(None)} or len(kinds) == 1:
            return self._numbers(items, kinds, above)
        return self._convert_mixed(items, above, type)

    def _lists(self, lists: list[Any], above: tuple[np.ndarray, ...]) -> ColumnData:
        offsets = offsets_of([len(item) for item in lists])
        return _nest(self.convert(list(chain.from_iterable(lists)), (*above, offsets)), offsets)

    def _arrays(self, arrays: list[np.ndarray], above: tuple[np.ndarray, ...]) -> ColumnData:
        def entry_type(array: np.ndarray) -> tuple[Any, ...]:
            return array.dtype, array.shape[1:]

        if len(set(map(entry_type, arrays))) > 1:
            return self._convert_mixed(arrays, above, entry_type)
        first = arrays[0]
        if first.dtype.kind in "OUST":  # objects and text
            return self._lists([array.tolist() for array in arrays], above)
        lengths = [len(array) for array in arrays]
        if min(lengths) == max(lengths) > 0 and (above or not self.is_list):
            return self._fixed_shape(np.stack(arrays))
        return _nest(self._fixed_shape(np.concatenate(arrays)), offsets_of(lengths))

    def _fixed_shape(self, values: np.ndarray) -> ColumnData:
        if values.dtype.kind not in "biuf" or values.dtype.itemsize > 8:
            raise JaglineError(f"column {self.name!r} holds {values.dtype}; cast it to numbers of at most 64 bits")
        if 0 in values.shape[1:]:
            raise JaglineError(f"column {self.name!r} holds entries of shape {values.shape[1:]}, which are empty")
        values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
        return ColumnData(Column(self.name, values.dtype.name, values.shape[1:]), (), values)

    def _encode(self, text: str) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError as error:
            raise JaglineError(f"column {self.name!r} holds text that is not valid Unicode: {text!r}") from error

    def _text(self, dtype: str, pieces: list[bytes]) -> ColumnData:
        values = np.frombuffer(bytearray().join(pieces), np.uint8)
        return ColumnData(Column(self.name, dtype), (offsets_of([len(piece) for piece in pieces]),), values)

    def _numbers(self, items: list[Any], kinds: set[type], above: tuple[np.ndarray, ...]) -> ColumnData:
        kind = float if float in kinds else next(iter(kinds))
        if issubclass(kind, (np.bool_, np.integer, np.floating, bool)):
            return self._fixed_shape(np.array(items, kind))
        if issubclass(kind, int):
            low, high = min(items), max(items)
            dtype = np.int64 if high < 2**63 else np.uint64
            if low < np.iinfo(dtype).min or high > np.iinfo(dtype).max:
                problem = f"whole numbers from {low} to {high}, which no 64-bit type holds; store them as strings"
                raise self._error(above, items.index(high if high >= 2**63 else low), problem)
            return self._fixed_shape(np.array(items, dtype))
        if not issubclass(kind, float):
            problem = f"a {kind.__name__}; columns hold numbers, strings, arrays and lists of these"
            raise self._error(above, 0, problem)
        if int in kinds and any(type(item) is int and abs(item) > _WHOLE_IN_FLOAT32 for item in items):
            return self._convert_mixed(items, above, type)  # which checks that each int survives as a float
        wide = np.array(items, np.float64)
        with np.errstate(over="ignore"):
            values = wide.astype(np.float32)
        # Most models want float32, but it must not merge large values such as timestamps and ids.
        return self._fixed_shape(wide if ((values != wide) & (np.abs(wide) > _WHOLE_IN_FLOAT32)).any() else values)

    def _convert_mixed(self, items: list[Any], above: tuple[np.ndarray, ...], key: Any) -> ColumnData:
        """Convert each run of like items apart, then bring the runs to one type."""
        runs = []
        column, start, has_entries = Column(self.name, UNKNOWN), 0, False
        for _, group in groupby(items, key):
            run = list(group)
            first_row = self.first_row if above else self.first_row + start
            above_run = (*above[:-1], above[-1] - start) if above else ()
            data = _Converter(self.name, first_row, self.is_list).convert(run, above_run)
            try:
                column = widen(column, data.column, (has_entries, data.has_entries))
            except JaglineError as error:
                raise JaglineError(f"row {self.first_row + row_holding(above, start)}: {error}") from None
            runs.append((data, first_row, above_run))
            start += len(run)
            has_entries |= data.has_entries
        return concatenate([convert(data, column, first_row, above_run) for data, first_row, above_run in runs])

    def _error(self, above: tuple[np.ndarray, ...], entry: int, problem: str) -> JaglineError:
        return JaglineError(f"row {self.first_row + row_holding(above, entry)}: column {self.name!r} holds {problem}")


def _nest(inner: ColumnData, offsets: np.ndarray) -> ColumnData:
    column = inner.column
    outer = Column(column.name, column.dtype, column.shape, column.depth + 1)
    return ColumnData(outer, (offsets, *inner.offsets), inner.values)


def _is_array(kind: type) -> bool:
    return hasattr(kind, "__array__") and not issubclass(kind, np.generic)


def _as_numpy(array: Any) -> Any:
    """A numpy array, or a numpy scalar for an array with no axes. Tensors are recognised without importing torch."""
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        if str(array.dtype) == "torch.bfloat16":  # numpy and Arrow have no such type; float32 holds it exactly
            array = array.float()
        array = array.numpy()
    array = np.asarray(array)
    return array if array.ndim else array[()]
