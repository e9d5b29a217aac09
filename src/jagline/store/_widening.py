"""Finding one type for a column whose rows disagree, and converting rows to it without loss."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jagline.store._columns import TEXT_TYPES, UNKNOWN, Column, ColumnData, null_error, row_holding
from jagline.util._errors import JaglineError


def widen(earlier: Column, later: Column, has_entries: tuple[bool, bool] = (True, True)) -> Column:
    """The narrowest type that holds both: ints widen to floats, and arrays of different lengths to lists.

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
