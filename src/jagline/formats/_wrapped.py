"""Lists that their writer wrapped in a struct: BigQuery's and Hive's lists, and Spark ML's vectors.

Each has an Arrow form and a form for JSON objects and dicts, which give the same list.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.formats._chunk import is_list
from jagline.formats._limits import MAX_COLUMNS

LIST_WRAPPERS = (["list"], ["bag"], ["array"])
ITEM_WRAPPERS = (["element"], ["array_element"], ["array"])
"""Not `item`, which is also what a list of events calls its ids; that is unwrapped only inside a list wrapper."""
_VECTOR_FIELDS = {"type", "size", "indices", "values"}
_SPARSE = 0  # a Spark vector's `type`; 1 is dense


def is_spark_vector(kind: pa.DataType) -> bool:
    if not pa.types.is_struct(kind) or set(kind.names) != _VECTOR_FIELDS:
        return False
    return pa.types.is_integer(kind["type"].type) and is_list(kind["values"].type)


def vector_sizes(column: pa.StructArray) -> np.ndarray:
    """How many numbers each Spark vector has when it is written out."""
    kinds, sizes, values = (pc.struct_field(column, name) for name in ("type", "size", "values"))
    lengths = pc.list_value_length(values).cast(pa.int64())
    return pc.if_else(pc.equal(kinds, _SPARSE), sizes.cast(pa.int64()), lengths).fill_null(0).to_numpy()


def dense_vectors(column: pa.StructArray) -> pa.Array | None:
    """Spark vectors as lists of floats. None if one is too long to write out, or its indices do not fit it."""
    sizes, values = vector_sizes(column), pc.struct_field(column, "values")
    if ((sizes < 0) | (sizes > MAX_COLUMNS)).any():
        return None
    counts = pc.list_value_length(values).fill_null(0).to_numpy()
    rows = np.repeat(np.arange(len(column)), counts)
    places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    is_sparse = pc.equal(pc.struct_field(column, "type"), _SPARSE).fill_null(False).to_numpy(zero_copy_only=False)
    indices = pc.struct_field(column, "indices").cast(pa.list_(pa.int64())).filter(is_sparse)
    if (pc.list_value_length(indices).fill_null(0).to_numpy() != counts[is_sparse]).any():
        return None
    places[is_sparse[rows]] = indices.flatten().fill_null(-1).to_numpy()
    if ((places < 0) | (places >= sizes[rows])).any():
        return None
    offsets = np.append(0, np.cumsum(sizes)).astype(np.int32)
    numbers = np.zeros(offsets[-1])
    numbers[offsets[rows] + places] = values.flatten().cast(pa.float64()).to_numpy(zero_copy_only=False)
    return pa.ListArray.from_arrays(offsets, numbers, mask=column.is_null())


def unwrapped_list(value: dict[str, Any]) -> list[Any] | None:
    """The list that a JSON object stands for, if it does. Numbers are text, as the JSON reader gives them."""
    if list(value) in LIST_WRAPPERS and isinstance(items := next(iter(value.values())), list):
        return [next(iter(item.values())) if isinstance(item, dict) and len(item) == 1 else item for item in items]
    if not value.keys() <= _VECTOR_FIELDS or not isinstance(value.get("values"), list):
        return None
    if value.get("type") != str(_SPARSE) or not isinstance(value.get("indices"), list):
        return value["values"] if value.get("type") == "1" else None
    size, indices = str(value.get("size")), list(map(str, value["indices"]))
    if not size.isdecimal() or int(size) > MAX_COLUMNS:
        raise ValueError(f"a sparse vector has the size {size}, and the limit is {MAX_COLUMNS:,}")
    if len(indices) != len(value["values"]) or not all(at.isdecimal() and int(at) < int(size) for at in indices):
        raise ValueError("a sparse vector's indices do not fit its size and values")
    numbers = dict(zip(map(int, indices), value["values"], strict=True))
    return [numbers.get(at, "0") for at in range(int(size))]
