"""Arrow batches as chunks with their own column types, whether from Parquet, an Arrow file or a table in memory."""

import math
import uuid
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.formats._cell_sizes import TEXT_TYPES, VALUE_BYTES, cell_sizes
from jagline.formats._chunk import BadRows, Chunk, is_list
from jagline.formats._limits import MAX_COLUMNS, MAX_LINE_BYTES, MAX_UNPACK_RATIO
from jagline.formats._wrapped import ITEM_WRAPPERS, LIST_WRAPPERS, dense_vectors, is_spark_vector, vector_sizes
from jagline.util._errors import JaglineError
from jagline.util._messages import say_once

MAX_BATCH_ROWS = 16_384


def arrow_chunks(
    name: str, format: Literal["parquet", "arrow"], batches: Iterable[pa.RecordBatch], bad_rows: BadRows
) -> Iterator[Chunk]:
    """A chunk for each batch. Structs give columns such as `user.age`."""
    done = 0
    for batch in batches:
        named = [
            (path.strip(), column)
            for key, array in zip(batch.schema.names, batch.columns, strict=True)
            for path, column in _flattened(key, array)
        ]
        columns = dict(named)
        if len(columns) < len(named):
            names = [path for path, _ in named]
            raise JaglineError(f"{name} has two columns named {max(names, key=names.count)!r}; rename one")
        if len(columns) > MAX_COLUMNS:
            raise JaglineError(f"{name} has {len(columns):,} columns, and the limit is {MAX_COLUMNS:,}")
        rows = np.arange(done + 1, done + 1 + len(batch))
        yield Chunk(file=name, format=format, columns=columns, lines=rows, unit="row", bad_rows=bad_rows)
        done += len(batch)


def bounded_batches(
    name: str, batches: Iterable[pa.RecordBatch], block_bytes: int, limit: float = math.inf
) -> Iterator[pa.RecordBatch]:
    """The batches, cut by what their rows decode to. More than `limit` bytes in all is an error."""
    decoded, done = 0, 0
    for whole in batches:
        for first in range(0, len(whole), MAX_BATCH_ROWS):
            batch = whole.slice(first, MAX_BATCH_ROWS)
            sizes = _row_sizes(name, batch, done)
            decoded, done = decoded + sizes.sum(), done + len(batch)
            if decoded > limit:
                raise decodes_too_far(name)
            for column in batch.columns:  # a sparse vector's zeros take memory, but do not count as the file's size
                if is_spark_vector(column.type):
                    sizes += VALUE_BYTES * vector_sizes(column).clip(0, MAX_COLUMNS)
            # A piece may take two blocks, so that a batch of about one is not cut.
            starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // (2 * block_bytes), prepend=-1))
            for start, stop in pairwise([*starts, len(batch)]):
                yield batch.slice(start, stop - start)


def joined_batches(batches: Iterable[pa.RecordBatch], block_bytes: int) -> Iterator[pa.RecordBatch]:
    """The batches of a file, checked for damage, with those far below a block joined."""
    held, rows, size = [], 0, 0
    for batch in filter(len, batches):
        batch.validate(full=True)
        held.append(batch)
        rows, size = rows + len(batch), size + batch.get_total_buffer_size()
        if 2 * rows > MAX_BATCH_ROWS or 2 * size > block_bytes:
            yield pa.concat_batches(held) if len(held) > 1 else batch
            held, rows, size = [], 0, 0
    if held:
        yield pa.concat_batches(held)


def decodes_too_far(name: str) -> JaglineError:
    return JaglineError(
        f"{name} decodes to over {MAX_UNPACK_RATIO} times its size, by compression or repeated values; if that is "
        "right, write it again as Parquet with pyarrow's options compression='none' and use_dictionary=False"
    )


def _row_sizes(name: str, batch: pa.RecordBatch, rows_before: int) -> np.ndarray:
    """What each row's text, bytes and lists decode to. A cell with too much text is an error."""
    total = np.zeros(len(batch), np.int64)
    for column, array in zip(batch.column_names, batch.columns, strict=True):
        total += (sizes := cell_sizes(array))
        if sizes.max(initial=0) > MAX_LINE_BYTES:
            for row in np.flatnonzero(cell_sizes(array, text_only=True) > MAX_LINE_BYTES):
                raise JaglineError(
                    f"{name}, row {rows_before + row + 1}: {column} is longer than the limit of "
                    f"{MAX_LINE_BYTES >> 20} MiB; shorten it, or write the file without that column"
                )
    return total


def _flattened(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    column = _plain(column)
    if not pa.types.is_struct(column.type) or is_spark_vector(column.type):  # the parts of a vector are no columns
        yield name, column
        return
    for field, child in zip(column.type, column.flatten(), strict=True):
        yield from _flattened(f"{name}.{field.name}", child)


def _plain(column: pa.Array) -> pa.Array:
    """Without dictionaries, extension types and wrappers: a UUID is its usual text, and a tensor or a vector a list."""
    kind = column.type
    if kind in TEXT_TYPES:
        return pc.utf8_trim_whitespace(column if pa.types.is_string(kind) else column.cast(pa.string()))
    if pa.types.is_dictionary(kind):
        values = column.dictionary
        # pyarrow cannot look up string views, which Polars uses for its categories.
        return _plain((values.cast(pa.large_string()) if values.type in TEXT_TYPES else values).take(column.indices))
    if isinstance(kind, pa.UuidType):
        cells = column.storage.to_pylist()
        return pa.array([None if cell is None else str(uuid.UUID(bytes=cell)) for cell in cells], pa.string())
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(column.storage)
    if is_spark_vector(kind):
        return column if (vectors := dense_vectors(column)) is None else vectors
    if pa.types.is_struct(kind) and kind.names in LIST_WRAPPERS and is_list(kind[0].type):
        return _plain_items(column.flatten()[0], is_wrapped=True)
    if pa.types.is_timestamp(kind) and kind.tz and not _is_known_zone(kind.tz):
        say_once(f"this system does not know the time zone {kind.tz!r}, so its times are given in UTC", topic="zone")
        return _plain(column.cast(pa.timestamp(kind.unit, "UTC")))  # Arrow holds them in UTC, so no moment changes
    # Parquet has no unit of whole seconds, and the unit shows in a time's text.
    if pa.types.is_timestamp(kind) and kind.unit == "s":
        return column.cast(pa.timestamp("ms", kind.tz))
    if pa.types.is_time32(kind):
        return column.cast(pa.time32("ms"))
    return _plain_items(column) if is_list(kind) else column


def _plain_items(lists: pa.Array, *, is_wrapped: bool = False) -> pa.Array:
    kind = lists.type.value_type
    if pa.types.is_struct(kind) and (kind.names in ITEM_WRAPPERS or (is_wrapped and kind.num_fields == 1)):
        items = lists.flatten().flatten()[0]
    elif isinstance(kind, (pa.BaseExtensionType, pa.DictionaryType)) or getattr(kind, "tz", None):
        items = lists.flatten()
    else:
        return lists
    offsets = np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0))).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, _plain(items))


@cache
def _is_known_zone(zone: str) -> bool:
    try:
        pa.array([0], pa.timestamp("s", zone)).cast(pa.string())
    except pa.ArrowInvalid:
        return False
    return True
