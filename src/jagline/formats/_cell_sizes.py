"""How many bytes the cells of an Arrow array stand for, found without decoding its dictionaries."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

VALUE_BYTES = 8
TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
BYTES_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


def cell_sizes(array: pa.Array, *, text_only: bool = False) -> np.ndarray:
    """The bytes that each cell decodes to, where that can vary: a lone number counts as nothing."""
    kind, sizes_of = array.type, partial(cell_sizes, text_only=text_only)
    nothing = np.broadcast_to(np.int64(0), len(array))
    if isinstance(array, pa.ExtensionArray):
        return sizes_of(array.storage)
    if pa.types.is_dictionary(kind):
        return pa.array(sizes_of(array.dictionary)).take(array.indices).fill_null(0).to_numpy()
    if pa.types.is_struct(kind):
        return sum(map(sizes_of, array.flatten()), nothing)
    if pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind):  # never decoded: a chunk refuses them
        return nothing
    if pa.types.is_nested(kind):
        fixed = pa.types.is_fixed_size_list(kind)
        starts = (array.offset + np.arange(len(array) + 1)) * kind.list_size if fixed else array.offsets.to_numpy()
        bounds = starts if len(starts) > len(array) else np.append(starts, len(array.values))  # a view has no end
        sizes = np.diff(bounds).astype(np.int64) * (0 if text_only else VALUE_BYTES)
        inner = sizes_of(array.values)
        return sizes + np.diff(np.append(0, np.cumsum(inner))[bounds]) if inner.any() else sizes
    if kind in TEXT_TYPES or (not text_only and (kind in BYTES_TYPES or pa.types.is_fixed_size_binary(kind))):
        is_view = kind in (pa.string_view(), pa.binary_view())
        return pc.binary_length(array.cast(pa.large_binary()) if is_view else array).fill_null(0).to_numpy()
    return nothing
