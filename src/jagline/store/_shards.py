"""Writing rows of one schema as shards, a bounded chunk at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import xxhash

from jagline.store._arrow import from_arrow, to_arrow
from jagline.store._columns import UNKNOWN, Column, ColumnData, concatenate
from jagline.store._manifest import BLOCK_BYTES, Manifest, Shard, chunk_width
from jagline.util._files import start_syncing, sync

CHUNK_BYTES = 8 << 20
SHARD_BYTES = 512 << 20
_MOST_PIECES = 1024  # tiny pieces are joined early, since their Python objects outweigh their data

Rows = Sequence[ColumnData]


class ShardWriter:
    """Where chunks and shards end depends on the rows alone, not on how they arrive."""

    def __init__(self, folder: Path, columns: tuple[Column, ...], shard_rows: int | None) -> None:
        self.folder = folder
        self.columns = columns
        self._shard_rows = shard_rows
        self._pending: list[Rows] = []
        self._pending_bytes = 0
        self._shards: list[Shard] = []
        self._chunks: list[list[int]] = []
        self._block_checksums: list[np.ndarray] = []
        self._entries = {column.name: 0 for column in columns if column.depth}
        self._content = [[xxhash.xxh3_128() for _ in range(column.levels + 1)] for column in columns]
        self._file: IO[bytes] | None = None
        self._writer: Any = None
        self._rows_in_file = 0

    def append(self, rows: Rows) -> None:
        # The values may be a view of a buffer that the caller fills again.
        self._pending.append([replace(data, values=data.values.copy()) for data in rows])
        self._pending_bytes += sum(int(data.bytes_before()[-1]) for data in rows)
        if self._pending_bytes > CHUNK_BYTES or len(self._pending) > _MOST_PIECES:
            self._write_pending(everything=False)

    def finish(self, metadata: dict[str, Any]) -> Manifest:
        self._write_pending(everything=True)
        self._close_shard()
        described = [
            (column.name, column.type_name, [digest.hexdigest() for digest in digests])
            for column, digests in zip(self.columns, self._content, strict=True)
        ]
        return Manifest(
            columns=self.columns,
            shards=tuple(self._shards),
            entries=self._entries,
            fingerprint=xxhash.xxh3_64_hexdigest(repr(sorted(described)).encode()),
            metadata=metadata,
            chunks=np.array(self._chunks, np.int64).reshape(-1, chunk_width(self.columns)),
            block_checksums=np.concatenate([np.zeros(0, np.uint64), *self._block_checksums]),
        )

    def move_to(self, folder: Path) -> None:
        """End the open shard and move all shards away, which frees their names for another writer."""
        self._close_shard()
        for shard in self._shards:
            (self.folder / shard.file).rename(folder / shard.file)
        self.folder = folder

    def drain(self) -> Iterator[Rows]:
        """Give back every row so far and delete its shard, so that the rows can be written under a wider schema."""
        self._close_shard()
        for shard in self._shards:
            with pa.memory_map(str(self.folder / shard.file)) as file:
                reader = pa.ipc.open_file(file)
                for batch in map(reader.get_batch, range(reader.num_record_batches)):
                    yield [from_arrow(column.name, batch[column.name]) for column in self.columns]
            (self.folder / shard.file).unlink()
        yield from self._pending

    def abandon(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # the error that led here is the one to report
                self._file.close()

    def _write_pending(self, *, everything: bool) -> None:
        if not self._pending:
            return
        rows = [concatenate(parts) for parts in zip(*self._pending, strict=True)]
        before = np.sum([data.bytes_before() for data in rows], axis=0)
        start, count = 0, len(rows[0])
        while start < count:
            stop = max(start + 1, int(np.searchsorted(before, before[start] + CHUNK_BYTES, side="right")) - 1)
            if self._shard_rows is not None:
                stop = min(stop, start + self._shard_rows - self._rows_in_file)
            if stop == count and not everything:  # later rows may still fit in this chunk
                break
            self._write_chunk([data.rows(start, stop) for data in rows])
            start = stop
        self._pending = [[data.rows(start, count) for data in rows]]
        self._pending_bytes = int(before[count] - before[start])

    def _write_chunk(self, rows: Rows) -> None:
        batch = pa.record_batch([to_arrow(data) for data in rows], names=[column.name for column in self.columns])
        if self._file is None:
            self._file = self._open_path.open("wb")  # pyarrow's own files have no `fileno` before version 25
            self._writer = pa.ipc.new_file(self._file, batch.schema)
        self._writer.write_batch(batch)
        start_syncing(self._file.fileno())
        self._rows_in_file += len(batch)
        for data, digests in zip(rows, self._content, strict=True):
            for digest, array in zip(digests, [*map(np.diff, data.offsets), data.values], strict=True):
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            if data.column.depth:
                self._entries[data.column.name] += int(data.offsets[0][-1])
        full = self._rows_in_file == self._shard_rows if self._shard_rows else self._file.tell() >= SHARD_BYTES
        if full:
            self._close_shard()

    @property
    def _open_path(self) -> Path:
        return self.folder / f"shard-{len(self._shards):05d}.arrow"

    def _close_shard(self) -> None:
        """Finish the open shard, and note where its buffers lie and what its blocks hash to."""
        if self._file is None:
            return
        self._writer.close()
        self._file.close()
        self._file, path = None, self._open_path
        sync(path)
        with pa.memory_map(str(path)) as file:
            content = file.read_buffer()
        reader = pa.ipc.open_file(content)
        for batch in map(reader.get_batch, range(reader.num_record_batches)):
            self._chunks.append([len(batch)])
            for column, array in zip(self.columns, batch.columns, strict=True):
                for buffer, items in _buffers(column, array):
                    self._chunks[-1] += [buffer.address - content.address if buffer else 0, items]
        view = memoryview(content)
        blocks = (view[start : start + BLOCK_BYTES] for start in range(0, len(view), BLOCK_BYTES))
        self._block_checksums.append(np.fromiter(map(xxhash.xxh3_64_intdigest, blocks), np.uint64))
        checksum = xxhash.xxh3_128_hexdigest(view)
        self._shards.append(Shard(path.name, self._rows_in_file, len(view), reader.num_record_batches, checksum))
        self._rows_in_file = 0


def _buffers(column: Column, array: pa.Array) -> Iterator[tuple[pa.Buffer | None, int]]:
    """Each offsets buffer with the number of lists it describes, then the values buffer with its number of entries."""
    for _ in range(column.depth):
        yield array.buffers()[1], len(array)
        array = array.values
    if column.is_text:
        _, offsets, text = array.buffers()
        yield offsets, len(array)
        yield text, int(np.frombuffer(offsets, np.int32, len(array) + 1)[-1]) if len(array) else 0
        return
    for _ in column.shape:
        array = array.values
    yield None if column.dtype == UNKNOWN else array.buffers()[1], len(array) // math.prod(column.shape)
