"""A column's type, and its data as flat arrays: the form that writing, gathering and batching share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.util._errors import JaglineError

TEXT_TYPES = ("string", "binary")
UNKNOWN = "null"  # only None or empty lists have been seen so far


@dataclass(frozen=True)
class Column:
    """`depth` list levels around entries of `dtype` (a numpy name, "string" or "binary") and `shape`."""

    name: str
    dtype: str
    shape: tuple[int, ...] = ()
    depth: int = 0

    @property
    def is_text(self) -> bool:
        return self.dtype in TEXT_TYPES

    @property
    def levels(self) -> int:
        """How many offset arrays the column has. Text is one more level, over bytes."""
        return self.depth + self.is_text

    @property
    def storage(self) -> np.dtype:
        return np.dtype("uint8" if self.is_text or self.dtype == UNKNOWN else self.dtype)

    @property
    def entry_bytes(self) -> int:
        return self.storage.itemsize * math.prod(self.shape)

    @property
    def type_name(self) -> str:
        entry = self.dtype + (str(list(self.shape)) if self.shape else "")
        return "list<" * self.depth + entry + ">" * self.depth

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Column":
        return cls(fields["name"], fields["dtype"], tuple(fields["shape"]), fields["depth"])

    def with_default_type(self) -> "Column":
        """The type to use when the data never showed one: lists hold ids, and lone nulls are NaN."""
        if self.dtype != UNKNOWN:
            return self
        return replace(self, dtype="int64" if self.depth else "float32")


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def split_text(data: bytes, offsets: Sequence[int], dtype: str) -> list[Any]:
    pieces = [data[start:stop] for start, stop in pairwise(offsets)]
    return [piece.decode() for piece in pieces] if dtype == "string" else pieces


@dataclass(frozen=True)
class ColumnData:
    """Some rows of one column. Each offset array is int64, starts at 0 and points into the next level."""

    column: Column
    offsets: tuple[np.ndarray, ...]
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets[0]) - 1 if self.offsets else len(self.values)

    @property
    def has_entries(self) -> bool:
        """Whether the rows hold any number or string, rather than nulls and empty lists alone."""
        count = len(self.offsets[-1]) - 1 if self.column.is_text else len(self.values)
        return count > 0 and self.column.dtype != UNKNOWN

    def rows(self, start: int, stop: int) -> "ColumnData":
        kept = []
        for level in self.offsets:
            kept.append(level[start : stop + 1] - level[start])
            start, stop = level[start], level[stop]
        return ColumnData(self.column, tuple(kept), self.values[start:stop])

    def bytes_before(self) -> np.ndarray:
        """For each row, and for the end, the bytes that the rows before it take in a shard."""
        position = np.arange(len(self) + 1)
        total = np.zeros_like(position)
        for level in self.offsets:
            total += 4 * position
            position = level[position]
        return total + position * self.column.entry_bytes

    def to_python(self) -> list[Any]:
        """A Python value per row; fixed-shape entries are numpy arrays."""
        column = self.column
        if column.is_text:
            items = split_text(self.values.tobytes(), self.offsets[-1].tolist(), column.dtype)
        else:
            items = list(self.values.copy()) if column.shape else self.values.tolist()
        for level in reversed(self.offsets[: column.depth]):
            items = [items[start:stop] for start, stop in pairwise(level.tolist())]
        return items


def no_rows(column: Column) -> ColumnData:
    offsets = tuple(np.zeros(1, np.int64) for _ in range(column.levels))
    return ColumnData(column, offsets, np.zeros((0, *column.shape), column.storage))


def concatenate(parts: Sequence[ColumnData]) -> ColumnData:
    if len(parts) == 1:
        return parts[0]
    levels = zip(*(part.offsets for part in parts), strict=True)
    offsets = tuple(offsets_of(np.concatenate([np.diff(piece) for piece in level])) for level in levels)
    return ColumnData(parts[0].column, offsets, np.concatenate([part.values for part in parts]))


def row_holding(offsets: Sequence[np.ndarray], entry: int) -> int:
    """The row that an entry below these offset levels belongs to."""
    for level in reversed(offsets):
        entry = int(np.searchsorted(level, entry, side="right")) - 1
    return entry


def null_error(name: str, dtype: str, row: int) -> JaglineError:
    return JaglineError(
        f"column {name!r} has a null in row {row}, and no {dtype} value can stand for one; "
        "fill it in, or make the column a float (nulls become NaN) or a list (nulls become empty)"
    )


# --- Columns to and from Arrow arrays.

_LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())


def from_arrow(name: str, array: pa.Array, first_row: int = 0) -> ColumnData:
    """An Arrow array as flat arrays, with null lists and strings made empty and null floats made NaN."""
    offsets: list[np.ndarray] = []
    array = _plain(array)
    while isinstance(array.type, _LISTS) or _is_no_tensor(array.type):
        offsets.append(offsets_of(pc.list_value_length(array).fill_null(0).to_numpy()))
        array = _plain(array.flatten())
    depth = len(offsets)
    if _is_text(array.type):
        dtype = "string" if array.type in _STRINGS else "binary"
        ends, text = text_buffers(array)
        return ColumnData(Column(name, dtype, (), depth), (*offsets, ends), text)
    if pa.types.is_null(array.type):
        return ColumnData(Column(name, UNKNOWN, (), depth), tuple(offsets), np.zeros(len(array), np.uint8))

    count, shape = len(array), []
    while pa.types.is_fixed_size_list(array.type):
        shape.append(array.type.list_size)
        array = _plain(_elements(array))
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_boolean(array.type)):
        raise JaglineError(
            f"column {name!r} has the type {array.type}; cast it to numbers, strings or lists of these, or leave it out"
        )
    if array.null_count and not pa.types.is_floating(array.type):
        entry = pc.index(array.is_null(), True).as_py() // math.prod(shape)
        raise null_error(name, str(array.type), first_row + row_holding(offsets, entry))
    values = array.to_numpy(zero_copy_only=False).reshape(count, *shape)
    return ColumnData(Column(name, values.dtype.name, tuple(shape), depth), tuple(offsets), values)


def safe_to_take(array: pa.Array) -> pa.Array:
    """A copy of nested fixed-size lists, since pyarrow 27's `take` and `filter` give wrong rows from a slice."""
    return pa.concat_arrays([array]) if str(array.type).count("fixed_size_list") > 1 else array


def text_buffers(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """A string array's int64 offsets, from 0, and its bytes. A null is empty."""
    array = array.cast(pa.large_binary())
    if array.null_count:
        array = array.fill_null(b"")
    if not len(array):
        return np.zeros(1, np.int64), np.zeros(0, np.uint8)
    _, offsets, data = array.buffers()
    ends = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return ends - ends[0], np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]]


def _plain(array: pa.Array) -> pa.Array:
    """The array without dictionary coding or an extension type."""
    if isinstance(array.type, pa.FixedShapeTensorType):
        return _nested_tensors(array)
    if isinstance(array.type, pa.BaseExtensionType):
        return _plain(array.storage)
    if pa.types.is_dictionary(array.type):
        words = array.dictionary
        if words.type == pa.string_view():  # as Polars gives categories; Arrow's take has no kernel for views
            words = words.cast(pa.large_string())
        return _plain(words.take(array.indices))
    return array


def _elements(array: pa.Array) -> pa.Array:
    """The items of a fixed-size list array, with null items in place of a null list, which `flatten` would drop."""
    if not array.null_count:
        return array.flatten()
    missing = np.repeat(array.is_null().to_numpy(zero_copy_only=False), array.type.list_size)
    return safe_to_take(array.flatten()).take(pa.array(np.cumsum(~missing) - 1, mask=missing))


def _nested_tensors(array: pa.Array) -> pa.Array:
    """Arrow's tensors, which are stored flat and perhaps transposed, as a fixed-size list per axis."""
    elements, shape = _elements(array.storage), array.type.shape
    if permutation := array.type.permutation:
        places = np.arange(len(elements)).reshape(len(array), *shape).transpose(0, *(axis + 1 for axis in permutation))
        elements, shape = elements.take(places.reshape(-1)), places.shape[1:]
    return _in_fixed_lists(elements, shape)


def _is_text(kind: pa.DataType) -> bool:
    return kind in _STRINGS or kind in _BINARIES or pa.types.is_fixed_size_binary(kind)


def _is_no_tensor(kind: pa.DataType) -> bool:
    """Whether a fixed-size list must be stored as a list, because it is empty or its entries vary in size."""
    if not pa.types.is_fixed_size_list(kind):
        return False
    entry = kind.value_type
    varies = isinstance(entry, _LISTS) or _is_text(entry) or pa.types.is_dictionary(entry)
    return varies or not kind.list_size or _is_no_tensor(entry)


def _in_fixed_lists(array: pa.Array, shape: Sequence[int]) -> pa.Array:
    for size in reversed(shape):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def to_arrow(data: ColumnData) -> pa.Array:
    """The array that a shard holds: no nulls, and 32-bit offsets."""
    column = data.column
    if any(level[-1] >= 2**31 for level in data.offsets):
        raise JaglineError(f"a row of column {column.name!r} has more than 2^31 entries; split it")
    offsets = [level.astype(np.int32) for level in data.offsets]
    if column.is_text:
        ends = offsets.pop()
        kind = pa.string() if column.dtype == "string" else pa.binary()
        array = pa.Array.from_buffers(kind, len(ends) - 1, [None, pa.py_buffer(ends), pa.py_buffer(data.values)])
    elif column.dtype == UNKNOWN:
        array = pa.nulls(len(data.values))
    else:
        array = _in_fixed_lists(pa.array(data.values.reshape(-1)), column.shape)
    for level in reversed(offsets):
        array = pa.ListArray.from_arrays(level, array)
    return array
