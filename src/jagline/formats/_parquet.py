"""Parquet, with its own column types."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jagline._errors import JaglineError
from jagline.formats._chunk import BadRows, Chunk
from jagline.formats._input_file import InputFile, damaged
from jagline.formats._limits import MAX_COLUMNS
from jagline.formats._sources import member_file

_MAX_BATCH_ROWS = 16_384


def read_parquet(file: InputFile, bad_rows: BadRows, block_bytes: int) -> Iterator[Chunk]:
    done = 0
    for batch in _batches(file, block_bytes):
        table = pa.Table.from_batches([batch])
        while any(pa.types.is_struct(column.type) for column in table.columns):
            table = table.flatten()
        names = [name.strip() for name in table.column_names]
        if len(set(names)) < len(names):
            raise JaglineError(f"{file.name} has two columns named {max(names, key=names.count)!r}; rename one")
        if len(names) > MAX_COLUMNS:
            raise JaglineError(f"{file.name} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}")
        columns = {name: _plain(column.combine_chunks()) for name, column in zip(names, table.columns, strict=True)}
        rows = np.arange(done + 1, done + 1 + len(batch))
        yield Chunk(file=file.name, format="parquet", columns=columns, lines=rows, unit="row", bad_rows=bad_rows)
        done += len(batch)


def _batches(file: InputFile, block_bytes: int) -> Iterator[pa.RecordBatch]:
    with ExitStack() as stack:
        stream = stack.enter_context(file.open())
        if not stream.seekable():
            stream = stack.enter_context(member_file(file.name, stream).open())
        try:
            reader = pq.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True)
            groups = range(reader.num_row_groups)
            size = sum(reader.metadata.row_group(group).total_byte_size for group in groups)
            rows = min(_MAX_BATCH_ROWS, max(1, block_bytes * reader.metadata.num_rows // max(size, 1)))
            for batch in reader.iter_batches(rows, use_threads=False):
                batch.validate(full=True)
                if len(batch):
                    yield batch
        except (OSError, ValueError, pa.ArrowException) as error:
            raise damaged(file.name, str(error).strip()) from error


def _plain(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type in (pa.string(), pa.large_string(), pa.string_view()):
        return pc.utf8_trim_whitespace(column.cast(pa.string()))
    return column
