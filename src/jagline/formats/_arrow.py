"""Parquet files, Arrow files (Feather, and Hugging Face's `.arrow`) and tables in memory, as chunks."""

import math
import re
import uuid
from collections.abc import Iterable, Iterator
from functools import cache, partial
from io import SEEK_END
from itertools import pairwise
from typing import IO, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jagline.formats._cells import BYTES_TYPES, TEXT_TYPES, trimmed
from jagline.formats._chunk import BadRows, Chunk, is_list
from jagline.formats._input_file import (
    MAX_COLUMNS,
    MAX_LINE_BYTES,
    MAX_UNPACK_RATIO,
    InputFile,
    Span,
    damaged,
    head,
    open_seekable,
    unpacked_limit,
)
from jagline.util._errors import JaglineError
from jagline.util._messages import say_once

_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"


def arrow_format(file: InputFile) -> Literal["parquet", "arrow"] | None:
    """Which of the two formats the file's first bytes show, if any."""
    start = head(file, len(_ARROW_FILE))
    if start.startswith((_ARROW_FILE, _ARROW_STREAM)):
        return "arrow"
    # The byte after the mark starts a Thrift structure, which tells it from a CSV header such as `PAR1,PAR2`.
    return "parquet" if re.match(rb"PAR1[\x00-\x08\x0e-\x1f]", start) else None


def read_arrow(
    file: InputFile, format: Literal["parquet", "arrow"], bad_rows: BadRows, block_bytes: int
) -> Iterator[Chunk]:
    with open_seekable(file) as stream:
        try:
            limit = unpacked_limit(stream.seek(0, SEEK_END))
            if format == "parquet":
                batches = _parquet_batches(file.name, stream, block_bytes, limit, file._span)
            else:
                batches = _joined_batches(_ipc_batches(file.name, stream, limit), block_bytes)
            done = file._span.first_line - 1 if file._span else 0
            batches = bounded_batches(file.name, batches, block_bytes, limit, done)
            yield from arrow_chunks(file.name, format, batches, bad_rows, done)
        except (OSError, ValueError, pa.ArrowException) as error:
            raise damaged(file.name, str(error).strip()) from error


def _ipc_batches(name: str, stream: IO[bytes], limit: int) -> Iterator[pa.RecordBatch]:
    """The batches as they were written, since one cannot be read in parts."""
    stream.seek(0)
    is_file = stream.read(len(_ARROW_FILE)) == _ARROW_FILE
    stream.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_file:
        reader = pa.ipc.open_file(stream, options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(stream, options=options)
    unpacked = 0
    for batch in batches:
        # Batches share their dictionaries, whose values are counted later, as rows use them.
        stored = (column.indices if pa.types.is_dictionary(column.type) else column for column in batch.columns)
        unpacked += len(batch) + sum(column.get_total_buffer_size() for column in stored)
        if unpacked > limit:
            raise _decodes_too_far(name)
        yield batch


# --- Batches to chunks, whose columns are text, numbers or lists of them.

MAX_BATCH_ROWS = 16_384
_VALUE_BYTES = 8  # what an entry of a list is counted as


def arrow_chunks(
    name: str, format: Literal["parquet", "arrow"], batches: Iterable[pa.RecordBatch], bad_rows: BadRows, done: int = 0
) -> Iterator[Chunk]:
    """A chunk for each batch, after `done` rows. Structs give columns such as `user.age`."""
    for batch in batches:
        named = [
            (path.strip(), column)
            for key, array in zip(batch.schema.names, batch.columns, strict=True)
            for path, column in _flat_columns(key, array)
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
    name: str, batches: Iterable[pa.RecordBatch], block_bytes: int, limit: float = math.inf, done: int = 0
) -> Iterator[pa.RecordBatch]:
    """The batches, cut by what their rows decode to. More than `limit` bytes in all is an error."""
    decoded = 0
    for whole in batches:
        for first in range(0, len(whole), MAX_BATCH_ROWS):
            batch = whole.slice(first, MAX_BATCH_ROWS)
            sizes = _row_sizes(name, batch, done)
            decoded, done = decoded + sizes.sum(), done + len(batch)
            if decoded > limit:
                raise _decodes_too_far(name)
            for column in batch.columns:  # a sparse vector's zeros take memory, but do not count as the file's size
                if _is_spark_vector(column.type):
                    sizes += _VALUE_BYTES * _vector_sizes(column).clip(0, MAX_COLUMNS)
            # A piece may take two blocks, so that a batch of about one is not cut.
            starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // (2 * block_bytes), prepend=-1))
            for start, stop in pairwise([*starts, len(batch)]):
                yield batch.slice(start, stop - start)


def _joined_batches(batches: Iterable[pa.RecordBatch], block_bytes: int) -> Iterator[pa.RecordBatch]:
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


def _decodes_too_far(name: str) -> JaglineError:
    return JaglineError(
        f"{name} decodes to over {MAX_UNPACK_RATIO} times its size, by compression or repeated values; if that is "
        "right, write it again as Parquet with pyarrow's options compression='none' and use_dictionary=False"
    )


def _row_sizes(name: str, batch: pa.RecordBatch, rows_before: int) -> np.ndarray:
    """What each row's text, bytes and lists decode to. A cell with too much text is an error."""
    total = np.zeros(len(batch), np.int64)
    for column, array in zip(batch.column_names, batch.columns, strict=True):
        total += (sizes := _cell_sizes(array))
        if sizes.max(initial=0) > MAX_LINE_BYTES:
            for row in np.flatnonzero(_cell_sizes(array, text_only=True) > MAX_LINE_BYTES):
                raise JaglineError(
                    f"{name}, row {rows_before + row + 1}: {column} is longer than the limit of "
                    f"{MAX_LINE_BYTES >> 20} MiB; shorten it, or write the file without that column"
                )
    return total


def _flat_columns(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    column = _decode_column(column)
    if not pa.types.is_struct(column.type) or _is_spark_vector(column.type):  # the parts of a vector are no columns
        yield name, column
        return
    for field, child in zip(column.type, column.flatten(), strict=True):
        yield from _flat_columns(f"{name}.{field.name}", child)


def _decode_column(column: pa.Array) -> pa.Array:
    """The column without dictionaries, extension types or wrappers. A UUID becomes text, and a vector a list."""
    kind = column.type
    if kind in TEXT_TYPES:
        return trimmed(column if pa.types.is_string(kind) else column.cast(pa.string()))
    if pa.types.is_dictionary(kind):
        values = column.dictionary
        # pyarrow cannot look up string views, which Polars uses for its categories.
        return _decode_column(
            (values.cast(pa.large_string()) if values.type in TEXT_TYPES else values).take(column.indices)
        )
    if isinstance(kind, pa.UuidType):
        cells = column.storage.to_pylist()
        return pa.array([None if cell is None else str(uuid.UUID(bytes=cell)) for cell in cells], pa.string())
    if isinstance(kind, pa.BaseExtensionType):
        return _decode_column(column.storage)
    if _is_spark_vector(kind):
        return column if (vectors := _dense_vectors(column)) is None else vectors
    if pa.types.is_struct(kind) and kind.names in _LIST_WRAPPERS and is_list(kind[0].type):
        return _unwrap_items(column.flatten()[0], is_wrapped=True)
    if pa.types.is_timestamp(kind) and kind.tz and not _is_known_zone(kind.tz):
        say_once(f"this system does not know the time zone {kind.tz!r}, so its times are given in UTC", topic="zone")
        return _decode_column(column.cast(pa.timestamp(kind.unit, "UTC")))  # Arrow holds UTC, so no moment changes
    # Parquet has no unit of whole seconds, and the unit shows in a time's text.
    if pa.types.is_timestamp(kind) and kind.unit == "s":
        return column.cast(pa.timestamp("ms", kind.tz))
    if pa.types.is_time32(kind):
        return column.cast(pa.time32("ms"))
    return _unwrap_items(column) if is_list(kind) else column


def _unwrap_items(lists: pa.Array, *, is_wrapped: bool = False) -> pa.Array:
    kind = lists.type.value_type
    if pa.types.is_struct(kind) and (kind.names in _ITEM_WRAPPERS or (is_wrapped and kind.num_fields == 1)):
        items = lists.flatten().flatten()[0]
    elif isinstance(kind, (pa.BaseExtensionType, pa.DictionaryType)) or getattr(kind, "tz", None):
        items = lists.flatten()
    else:
        return lists
    offsets = np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0))).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, _decode_column(items))


@cache
def _is_known_zone(zone: str) -> bool:
    try:
        pa.array([0], pa.timestamp("s", zone)).cast(pa.string())
    except pa.ArrowInvalid:
        return False
    return True


# --- Lists in a struct: BigQuery's and Hive's lists, and Spark ML's vectors. The JSON form gives the same list.

_LIST_WRAPPERS = (["list"], ["bag"], ["array"])
_ITEM_WRAPPERS = (["element"], ["array_element"], ["array"])
"""A field named `item` is no wrapper by itself, since a list of events has one too."""
_VECTOR_FIELDS = {"type", "size", "indices", "values"}
_SPARSE = 0  # a Spark vector's `type`; 1 is dense


def _is_spark_vector(kind: pa.DataType) -> bool:
    if not pa.types.is_struct(kind) or set(kind.names) != _VECTOR_FIELDS:
        return False
    return pa.types.is_integer(kind["type"].type) and is_list(kind["values"].type)


def _vector_sizes(column: pa.StructArray) -> np.ndarray:
    """How many numbers each Spark vector has when it is written out."""
    kinds, sizes, values = (pc.struct_field(column, name) for name in ("type", "size", "values"))
    lengths = pc.list_value_length(values).cast(pa.int64())
    return pc.if_else(pc.equal(kinds, _SPARSE), sizes.cast(pa.int64()), lengths).fill_null(0).to_numpy()


def _dense_vectors(column: pa.StructArray) -> pa.Array | None:
    """Spark vectors as lists of floats. None if one is too long to write out, or its indices do not fit it."""
    sizes, values = _vector_sizes(column), pc.struct_field(column, "values")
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
    if list(value) in _LIST_WRAPPERS and isinstance(items := next(iter(value.values())), list):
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


# --- Batches that fit in memory. A Parquet file states the sizes of its encoded pages, but a dictionary or a run length
# can make a few bytes stand for gigabytes. So batches are sized by the most that they could decode to.

_MAX_BATCH_BYTES = 32 << 20


def _parquet_batches(
    name: str, stream: IO[bytes], block_bytes: int, limit: int, span: Span | None
) -> Iterator[pa.RecordBatch]:
    """Batches of about `block_bytes` before dictionaries are decoded. `limit` bounds the whole file's bytes."""
    metadata = pq.read_metadata(stream)
    groups = list(range(metadata.num_row_groups))
    page_bytes = [metadata.row_group(group).total_byte_size for group in groups]
    if sum(page_bytes) > limit:
        raise _decodes_too_far(name)
    if span is None:  # otherwise the file was scanned when it was cut
        scan_lists(stream, metadata)
    groups, entries = groups[span.start : span.stop] if span else groups, _list_entries(metadata)
    if _VALUE_BYTES * sum(sum(counts) - metadata.num_rows for counts in entries.values()) > limit:
        raise _decodes_too_far(name)

    row_bytes, delta_columns = _most_row_bytes(stream, metadata, entries, groups)
    rows = min(block_bytes * metadata.num_rows // max(sum(page_bytes), 1), _MAX_BATCH_BYTES // max(sum(row_bytes), 1))
    if delta_columns:  # a value may repeat the one before it, so any of them could be as long as all the pages
        rows = min(rows, limit // max(*page_bytes, 1))
    rows = min(max(rows, 1), MAX_BATCH_ROWS)
    # One row may hold all of a column's entries, so lists that could be too large are counted before they are decoded.
    too_large = [column for column in entries.keys() - delta_columns if row_bytes[column] * metadata.num_rows > limit]
    reader = _open(stream, metadata, too_large)

    # Each row group has its own dictionaries, which pyarrow cannot always put in one batch.
    has_dictionaries = any("dictionary<" in str(kind) for kind in reader.schema_arrow.types)
    for together in [[group] for group in groups] if has_dictionaries else [groups]:
        yield from _joined_batches(reader.iter_batches(rows, together, use_threads=False), block_bytes)


def _open(stream: IO[bytes], metadata: Any, as_dictionaries: list[int]) -> Any:
    return pq.ParquetFile(
        stream,
        metadata=metadata,
        read_dictionary=[metadata.schema.column(column).path for column in as_dictionaries],
        buffer_size=1 << 16,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit="us",  # in nanoseconds, a date such as 9999-12-31 wraps round to 1816
    )


def _list_columns(metadata: Any) -> list[int]:
    return [column for column in range(metadata.num_columns) if metadata.schema.column(column).max_repetition_level]


def scan_lists(stream: IO[bytes], metadata: Any) -> None:
    """pyarrow aborts the process if asked for a damaged column's metadata. A scan raises instead, in fixed memory."""
    if lists := _list_columns(metadata):
        _open(stream, metadata, []).scan_contents([metadata.schema.column(column).path for column in lists])


def _list_entries(metadata: Any) -> dict[int, list[int]]:
    """For each column of lists, its number of entries in each row group."""
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    return {column: [group.column(column).num_values for group in groups] for column in _list_columns(metadata)}


def _most_row_bytes(
    stream: IO[bytes], metadata: Any, entries: dict[int, list[int]], groups: list[int]
) -> tuple[list[int], set[int]]:
    """For each column, what a row of average length takes if all its values are the longest of the dictionary.

    Also the columns of delta-encoded text, whose longest value is not known.
    """
    schema = [metadata.schema.column(column) for column in range(metadata.num_columns)]
    texts = {column for column, described in enumerate(schema) if described.physical_type == "BYTE_ARRAY"}
    reader = _open(stream, metadata, sorted(texts))
    most, delta_columns = [0] * len(schema), set()
    for number in groups:
        if not (group := metadata.row_group(number)).num_rows:
            continue
        for column, described in enumerate(schema):
            values = entries[column][number] if column in entries else group.num_rows
            width = max(_VALUE_BYTES, described.length)
            if column in texts and values * group.total_byte_size > _MAX_BATCH_BYTES:
                if (longest := _longest_value(reader, number, column)) is None:
                    delta_columns.add(column)
                width += longest or 0
            most[column] = max(most[column], -(-width * values // group.num_rows))
    return most, delta_columns


def _longest_value(reader: Any, group: int, column: int) -> int | None:
    """The size of the longest value in a row group's dictionary, which one row brings along. None if delta-encoded."""
    path = reader.metadata.schema.column(column).path
    try:
        first = next(reader.iter_batches(1, [group], [path], use_threads=False))
    except (OSError, StopIteration, pa.ArrowException):  # if it is damage instead, reading the rows reports it
        return None
    if "DELTA_BYTE_ARRAY" in reader.metadata.row_group(group).column(column).encodings:  # after a full dictionary
        return None
    values = _innermost(first.column(0))
    return int(_cell_sizes(values.dictionary if pa.types.is_dictionary(values.type) else values).max(initial=0))


def _innermost(array: pa.Array) -> pa.Array:
    """The values of a Parquet column that was read alone, from inside its lists and structs."""
    if isinstance(array, pa.ExtensionArray):
        return _innermost(array.storage)
    if pa.types.is_struct(array.type):
        return _innermost(array.field(0))
    return _innermost(array.values) if pa.types.is_nested(array.type) else array


def _cell_sizes(array: pa.Array, *, text_only: bool = False) -> np.ndarray:
    """The bytes that each cell decodes to, where that can vary: a lone number counts as nothing."""
    kind, sizes_of = array.type, partial(_cell_sizes, text_only=text_only)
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
        sizes = np.diff(bounds).astype(np.int64) * (0 if text_only else _VALUE_BYTES)
        inner = sizes_of(array.values)
        return sizes + np.diff(np.append(0, np.cumsum(inner))[bounds]) if inner.any() else sizes
    if kind in TEXT_TYPES or (not text_only and (kind in BYTES_TYPES or pa.types.is_fixed_size_binary(kind))):
        is_view = kind in (pa.string_view(), pa.binary_view())
        return pc.binary_length(array.cast(pa.large_binary()) if is_view else array).fill_null(0).to_numpy()
    return nothing
