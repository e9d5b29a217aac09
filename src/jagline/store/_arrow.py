"""Columns to and from Arrow arrays."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline._errors import JaglineError
from jagline.store._columns import UNKNOWN, Column, ColumnData, null_error, offsets_of, row_holding

_LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())


def from_arrow(name: str, array: pa.Array, first_row: int = 0) -> ColumnData:
    """An Arrow array as flat arrays, with null lists and strings made empty and null floats made NaN."""
    offsets: list[np.ndarray] = []
    array = _plain(array)
    while isinstance(array.type, _LISTS) or _holds_lists_or_text(array.type):
        offsets.append(offsets_of(pc.list_value_length(array).fill_null(0).to_numpy()))
        array = _plain(array.flatten())
    depth = len(offsets)
    if array.type in _STRINGS or array.type in _BINARIES:
        dtype = "string" if array.type in _STRINGS else "binary"
        ends, text = text_buffers(array)
        return ColumnData(Column(name, dtype, (), depth), (*offsets, ends), text)
    if pa.types.is_null(array.type):
        return ColumnData(Column(name, UNKNOWN, (), depth), tuple(offsets), np.zeros(len(array), np.uint8))

    count, shape = len(array), []
    while pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        shape.append(size)
        if array.null_count:
            array = array.fill_null(pa.scalar([None] * size, array.type))
        array = _plain(array.flatten())
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_boolean(array.type)):
        raise JaglineError(
            f"column {name!r} has the type {array.type}; cast it to numbers, strings or lists of these, or leave it out"
        )
    if array.null_count and not pa.types.is_floating(array.type):
        entry = pc.index(array.is_null(), True).as_py() // math.prod(shape)
        raise null_error(name, str(array.type), first_row + row_holding(offsets, entry))
    values = array.to_numpy(zero_copy_only=False).reshape(count, *shape)
    return ColumnData(Column(name, values.dtype.name, tuple(shape), depth), tuple(offsets), values)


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
    if isinstance(array.type, pa.FixedShapeTensorType) and len(array) and not array.null_count:
        return _entries(array.to_numpy_ndarray())
    if isinstance(array.type, pa.BaseExtensionType):
        return _plain(array.storage)
    return _plain(array.dictionary_decode()) if pa.types.is_dictionary(array.type) else array


def _holds_lists_or_text(kind: pa.DataType) -> bool:
    """Whether a fixed-size list has entries of no fixed size, and so is no tensor."""
    if not pa.types.is_fixed_size_list(kind):
        return False
    entry = kind.value_type
    return isinstance(entry, _LISTS) or entry in _STRINGS or entry in _BINARIES or _holds_lists_or_text(entry)


def _entries(values: np.ndarray) -> pa.Array:
    array = pa.array(values.reshape(-1))
    for size in reversed(values.shape[1:]):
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
    else:
        array = pa.nulls(len(data.values)) if column.dtype == UNKNOWN else _entries(data.values)
    for level in reversed(offsets):
        array = pa.ListArray.from_arrays(level, array)
    return array
