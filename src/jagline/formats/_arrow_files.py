"""Parquet files, and Arrow IPC files and streams: Feather, and the `.arrow` files of Hugging Face."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from io import SEEK_END
from typing import IO

import pyarrow as pa

from jagline.formats._arrow import arrow_chunks, bounded_batches, decodes_too_far, joined_batches
from jagline.formats._chunk import BadRows, Chunk
from jagline.formats._input_file import InputFile, damaged, head
from jagline.formats._limits import unpacked_limit
from jagline.formats._parquet_batches import parquet_batches
from jagline.formats._sources import member_file

_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"

_BatchReader = Callable[[str, IO[bytes], int, int], Iterator[pa.RecordBatch]]


def is_parquet(file: InputFile) -> bool:
    # The byte after the mark starts a Thrift structure, which tells it from a CSV header such as `PAR1,PAR2`.
    return bool(re.match(rb"PAR1[\x00-\x08\x0e-\x1f]", head(file, 5)))


def is_arrow(file: InputFile) -> bool:
    return head(file, len(_ARROW_FILE)).startswith((_ARROW_FILE, _ARROW_STREAM))


def read_parquet(file: InputFile, bad_rows: BadRows, block_bytes: int) -> Iterator[Chunk]:
    return arrow_chunks(file.name, "parquet", _batches(file, parquet_batches, block_bytes), bad_rows)


def read_arrow(file: InputFile, bad_rows: BadRows, block_bytes: int) -> Iterator[Chunk]:
    return arrow_chunks(file.name, "arrow", _batches(file, _ipc_batches, block_bytes), bad_rows)


def _batches(file: InputFile, read: _BatchReader, block_bytes: int) -> Iterator[pa.RecordBatch]:
    with ExitStack() as stack:
        stream = stack.enter_context(file.open())
        if not stream.seekable():
            stream = stack.enter_context(member_file(file.name, stream).open())
        try:
            limit = unpacked_limit(stream.seek(0, SEEK_END))
            yield from bounded_batches(file.name, read(file.name, stream, block_bytes, limit), block_bytes, limit)
        except (OSError, ValueError, pa.ArrowException) as error:
            raise damaged(file.name, str(error).strip()) from error


def _ipc_batches(name: str, stream: IO[bytes], block_bytes: int, limit: int) -> Iterator[pa.RecordBatch]:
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
    return joined_batches(_within_limit(name, batches, limit), block_bytes)


def _within_limit(name: str, batches: Iterator[pa.RecordBatch], limit: int) -> Iterator[pa.RecordBatch]:
    unpacked = 0
    for batch in batches:
        # Batches share their dictionaries, whose values are counted later, as rows use them.
        stored = (column.indices if pa.types.is_dictionary(column.type) else column for column in batch.columns)
        unpacked += len(batch) + sum(column.get_total_buffer_size() for column in stored)
        if unpacked > limit:
            raise decodes_too_far(name)
        yield batch
