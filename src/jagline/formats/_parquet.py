"""Parquet, with its own column types."""

from collections.abc import Iterator
from contextlib import ExitStack
from io import SEEK_END
from itertools import pairwise
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline._errors import JaglineError
from jagline.formats._cell_sizes import TEXT_TYPES, cell_sizes
from jagline.formats._chunk import BadRows, Chunk
from jagline.formats._input_file import InputFile, damaged
from jagline.formats._limits import MAX_COLUMNS, MAX_LINE_BYTES, unpacked_limit
from jagline.formats._parquet_batches import decodes_too_far, read_batches
from jagline.formats._sources import member_file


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
    """The batches, cut by what their rows decode to."""
    limit, decoded, done = unpacked_limit(stream.seek(0, SEEK_END)), 0, 0
    for batch in read_batches(name, stream, block_bytes, limit):
        sizes = _row_sizes(name, batch, done)
        decoded, done = decoded + sizes.sum(), done + len(batch)
        if decoded > limit:
            raise decodes_too_far(name)
        # A piece may take two blocks, so that a batch of about one is not cut.
        starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // (2 * block_bytes), prepend=-1))
        for start, stop in pairwise([*starts, len(batch)]):
            yield pa.Table.from_batches([batch.slice(start, stop - start)])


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


def _plain(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type in TEXT_TYPES:
        return pc.utf8_trim_whitespace(column.cast(pa.string()))
    return column
