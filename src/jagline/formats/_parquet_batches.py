"""A Parquet file as Arrow batches that fit in memory.

A file's stated sizes are those of its encoded pages. A dictionary or a run length can make a few bytes stand for
gigabytes, so batches are sized by the most that they could decode to.
"""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from jagline.formats._arrow import MAX_BATCH_ROWS, decodes_too_far, joined_batches
from jagline.formats._cell_sizes import VALUE_BYTES, cell_sizes

_MAX_BATCH_BYTES = 32 << 20


def parquet_batches(name: str, stream: IO[bytes], block_bytes: int, limit: int) -> Iterator[pa.RecordBatch]:
    """Batches of about `block_bytes`, not counting what dictionaries in them stand for. `limit` is the file's."""
    metadata = pq.read_metadata(stream)
    groups = list(range(metadata.num_row_groups))
    page_bytes = [metadata.row_group(group).total_byte_size for group in groups]
    if sum(page_bytes) > limit:
        raise decodes_too_far(name)
    entries = _list_entries(stream, metadata)
    if VALUE_BYTES * sum(sum(counts) - metadata.num_rows for counts in entries.values()) > limit:
        raise decodes_too_far(name)

    row_bytes, delta_columns = _most_row_bytes(stream, metadata, entries)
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
        yield from joined_batches(reader.iter_batches(rows, together, use_threads=False), block_bytes)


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


def _list_entries(stream: IO[bytes], metadata: Any) -> dict[int, list[int]]:
    """For each column of lists, its number of entries in each row group."""
    lists = [column for column in range(metadata.num_columns) if metadata.schema.column(column).max_repetition_level]
    if lists:
        # pyarrow aborts the process if asked for a damaged column's metadata. A scan raises instead, in fixed memory.
        _open(stream, metadata, []).scan_contents([metadata.schema.column(column).path for column in lists])
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    return {column: [group.column(column).num_values for group in groups] for column in lists}


def _most_row_bytes(stream: IO[bytes], metadata: Any, entries: dict[int, list[int]]) -> tuple[list[int], set[int]]:
    """For each column, what a row of average length takes if all its values are the longest of the dictionary.

    Also the columns of delta-encoded text, whose longest value is not known.
    """
    schema = [metadata.schema.column(column) for column in range(metadata.num_columns)]
    texts = {column for column, described in enumerate(schema) if described.physical_type == "BYTE_ARRAY"}
    reader = _open(stream, metadata, sorted(texts))
    most, delta_columns = [0] * len(schema), set()
    for number in range(metadata.num_row_groups):
        if not (group := metadata.row_group(number)).num_rows:
            continue
        for column, described in enumerate(schema):
            values = entries[column][number] if column in entries else group.num_rows
            width = max(VALUE_BYTES, described.length)
            if column in texts and values * group.total_byte_size > _MAX_BATCH_BYTES:
                if (longest := _longest_value(reader, number, column)) is None:
                    delta_columns.add(column)
                width += longest or 0
            most[column] = max(most[column], -(-width * values // group.num_rows))
    return most, delta_columns


def _longest_value(reader: Any, group: int, column: int) -> int | None:
    """One row brings the whole dictionary with it. None for delta encodings, which pyarrow cannot read that way."""
    path = reader.metadata.schema.column(column).path
    try:
        first = next(reader.iter_batches(1, [group], [path], use_threads=False))
    except (OSError, StopIteration, pa.ArrowException):  # if it is damage instead, reading the rows reports it
        return None
    if "DELTA_BYTE_ARRAY" in reader.metadata.row_group(group).column(column).encodings:  # after a full dictionary
        return None
    values = _innermost(first.column(0))
    return int(cell_sizes(values.dictionary if pa.types.is_dictionary(values.type) else values).max(initial=0))


def _innermost(array: pa.Array) -> pa.Array:
    """The values of a Parquet column that was read alone, from inside its lists and structs."""
    if isinstance(array, pa.ExtensionArray):
        return _innermost(array.storage)
    if pa.types.is_struct(array.type):
        return _innermost(array.field(0))
    return _innermost(array.values) if pa.types.is_nested(array.type) else array
