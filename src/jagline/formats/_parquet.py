"""Parquet, with its own column types.

A file's stated sizes are those of its encoded pages. A dictionary or a run length can make a few bytes stand for
gigabytes, so batches are sized by what they could decode to, and chunks by what they do decode to.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from io import SEEK_END
from itertools import pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jagline._errors import JaglineError
from jagline.formats._chunk import BadRows, Chunk
from jagline.formats._input_file import InputFile, damaged
from jagline.formats._limits import MAX_COLUMNS, MAX_LINE_BYTES, MAX_UNPACK_RATIO, unpacked_limit
from jagline.formats._sources import member_file

_MAX_CHUNK_ROWS = 16_384
_MAX_BATCH_BYTES = 32 << 20
_VALUE_BYTES = 8
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_BYTES_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


def read_parquet(file: InputFile, bad_rows: BadRows, block_bytes: int) -> Iterator[Chunk]:
    done = 0
    for table in _tables(file, block_bytes):
        while any(pa.types.is_struct(column.type) for column in table.columns):
            table = table.flatten()
        names = [name.strip() for name in table.column_names]
        if len(set(names)) < len(names):
            raise JaglineError(f"{file.name} has two columns named {max(names, key=names.count)!r}; rename one")
        if len(names) > MAX_COLUMNS:
            raise JaglineError(f"{file.name} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}")
        columns = {name: _plain(column.combine_chunks()) for name, column in zip(names, table.columns, strict=True)}
        rows = np.arange(done + 1, done + 1 + len(table))
        yield Chunk(file=file.name, format="parquet", columns=columns, lines=rows, unit="row", bad_rows=bad_rows)
        done += len(table)


def _tables(file: InputFile, block_bytes: int) -> Iterator[pa.Table]:
    with ExitStack() as stack:
        stream = stack.enter_context(file.open())
        if not stream.seekable():
            stream = stack.enter_context(member_file(file.name, stream).open())
        try:
            yield from _bounded_tables(file.name, stream, block_bytes)
        except (OSError, ValueError, pa.ArrowException) as error:
            raise damaged(file.name, str(error).strip()) from error


def _bounded_tables(name: str, stream: IO[bytes], block_bytes: int) -> Iterator[pa.Table]:
    bytes_left = unpacked_limit(stream.seek(0, SEEK_END))
    held, held_rows, held_bytes, done = [], 0, 0, 0
    for batch in _batches(name, stream, block_bytes, bytes_left):
        batch.validate(full=True)
        sizes = _row_sizes(name, batch, done)
        if (bytes_left := bytes_left - sizes.sum()) < 0:
            raise _decodes_too_far(name)
        done += len(batch)
        starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // block_bytes, prepend=-1))
        for start, stop in pairwise([*starts, len(batch)]):
            held.append(piece := batch.slice(start, stop - start))
            held_rows += len(piece)
            held_bytes += max(sizes[start:stop].sum(), piece.get_total_buffer_size())
            # One long value in a dictionary makes every batch short, so those far below a block are joined.
            if held_rows >= _MAX_CHUNK_ROWS or 2 * held_bytes >= block_bytes:
                yield pa.Table.from_batches(held)
                held, held_rows, held_bytes = [], 0, 0
    if held:
        yield pa.Table.from_batches(held)


def _batches(name: str, stream: IO[bytes], block_bytes: int, limit: int) -> Iterator[pa.RecordBatch]:
    metadata = pq.read_metadata(stream)
    groups = range(metadata.num_row_groups)
    if (page_bytes := sum(metadata.row_group(group).total_byte_size for group in groups)) > limit:
        raise _decodes_too_far(name)
    entries = _list_entries(stream, metadata)
    if _VALUE_BYTES * sum(sum(counts) - metadata.num_rows for counts in entries.values()) > limit:
        raise _decodes_too_far(name)
    row_bytes = _most_row_bytes(stream, metadata, entries)
    rows = min(block_bytes * metadata.num_rows // max(page_bytes, 1), _MAX_BATCH_BYTES // max(sum(row_bytes), 1))
    # One row may hold all of a column's entries, so lists that could be too large are counted before they are decoded.
    reader = _open(stream, metadata, [column for column in entries if row_bytes[column] * metadata.num_rows > limit])
    for group in groups:  # one at a time, since pyarrow cannot put lists with two dictionaries in one batch
        yield from reader.iter_batches(min(max(rows, 1), _MAX_CHUNK_ROWS), [group], use_threads=False)


def _open(stream: IO[bytes], metadata: Any, as_dictionaries: list[int]) -> Any:
    return pq.ParquetFile(
        stream,
        metadata=metadata,
        read_dictionary=[metadata.schema.column(column).path for column in as_dictionaries],
        buffer_size=1 << 16,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _list_entries(stream: IO[bytes], metadata: Any) -> dict[int, list[int]]:
    """For each column of lists, its number of entries in each row group."""
    lists = [column for column in range(metadata.num_columns) if metadata.schema.column(column).max_repetition_level]
    if lists:
        # pyarrow aborts the process if asked for a damaged column's metadata. A scan raises instead, in fixed memory.
        _open(stream, metadata, []).scan_contents([metadata.schema.column(column).path for column in lists])
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    return {column: [group.column(column).num_values for group in groups] for column in lists}


def _most_row_bytes(stream: IO[bytes], metadata: Any, entries: dict[int, list[int]]) -> list[int]:
    """For each column, what a row of average length takes if all its values are the longest of the dictionary."""
    schema = [metadata.schema.column(column) for column in range(metadata.num_columns)]
    texts = {column for column, described in enumerate(schema) if described.physical_type == "BYTE_ARRAY"}
    readers = _open(stream, metadata, sorted(texts)), _open(stream, metadata, [])
    most = [0] * len(schema)
    for number in range(metadata.num_row_groups):
        if not (group := metadata.row_group(number)).num_rows:
            continue
        for column, described in enumerate(schema):
            values = entries[column][number] if column in entries else group.num_rows
            width = max(_VALUE_BYTES, described.length)
            if column in texts and values * group.total_byte_size > _MAX_BATCH_BYTES:
                width += _longest_value(readers, number, described.path)
            most[column] = max(most[column], -(-width * values // group.num_rows))
    return most


def _longest_value(readers: tuple[Any, Any], group: int, path: str) -> int:
    """One row brings the whole dictionary with it. Text that is stored without one is judged by that row."""
    as_dictionaries, plain = (reader.iter_batches(1, [group], [path], use_threads=False) for reader in readers)
    try:
        first = next(as_dictionaries, None)
    except (OSError, pa.ArrowException):  # pyarrow cannot read delta encodings that way
        first = next(plain, None)
    if first is None:
        return 0
    values = _innermost(first.column(0))
    return int(_cell_sizes(values.dictionary if pa.types.is_dictionary(values.type) else values).max(initial=0))


def _innermost(array: pa.Array) -> pa.Array:
    """The values of a Parquet column that was read alone, from inside its lists and structs."""
    if isinstance(array, pa.ExtensionArray):
        return _innermost(array.storage)
    if pa.types.is_struct(array.type):
        return _innermost(array.field(0))
    return _innermost(array.values) if pa.types.is_nested(array.type) else array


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
    if pa.types.is_nested(kind):
        fixed = pa.types.is_fixed_size_list(kind)
        starts = (array.offset + np.arange(len(array) + 1)) * kind.list_size if fixed else array.offsets.to_numpy()
        bounds = starts if len(starts) > len(array) else np.append(starts, len(array.values))  # a view has no end
        sizes = np.diff(bounds).astype(np.int64) * (0 if text_only else _VALUE_BYTES)
        inner = sizes_of(array.values)
        return sizes + np.diff(np.append(0, np.cumsum(inner))[bounds]) if inner.any() else sizes
    if kind in _TEXT_TYPES or (not text_only and (kind in _BYTES_TYPES or pa.types.is_fixed_size_binary(kind))):
        is_view = kind in (pa.string_view(), pa.binary_view())
        return pc.binary_length(array.cast(pa.large_binary()) if is_view else array).fill_null(0).to_numpy()
    return nothing


def _decodes_too_far(name: str) -> JaglineError:
    return JaglineError(
        f"{name} decodes to over {MAX_UNPACK_RATIO} times its size, by compression or repeated values; if that is "
        "right, write it again with pyarrow's options compression='none' and use_dictionary=False"
    )


def _plain(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type in _TEXT_TYPES:
        return pc.utf8_trim_whitespace(column.cast(pa.string()))
    return column
