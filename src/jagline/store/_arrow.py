"""Columns to and from Arrow arrays."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.store._columns import UNKNOWN, Column, ColumnData, null_error, offsets_of, row_holding
from jagline.util._errors import JaglineError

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
    return array.flatten().take(pa.array(np.cumsum(~missing) - 1, mask=missing))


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
    """Whether this is a fixed-size list that is empty or has entries of no fixed size."""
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
