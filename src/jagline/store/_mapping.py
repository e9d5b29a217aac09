"""A store's shards in memory: mapped on first use, and checked block by block before any byte is believed."""

import math
import os
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from jagline.store._columns import Column, ColumnData, offsets_of
from jagline.store._manifest import BLOCK_BYTES, Manifest
from jagline.util._errors import JaglineError

BAD_OFFSETS = "was altered: its offsets point outside their column"
_ALWAYS_WATCHED = 16  # up to this many shards are looked at before every gather
_WATCH_SHARE = 50  # with more shards, the looks are spaced to take at most 1/50 of the time


class MappedShards:
    """The arrays here are what the gather kernels read. A block marked in `verified` is always mapped."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.manifest = manifest
        shards = manifest.shards
        self.chunk_starts = offsets_of(manifest.chunks[:, 0])
        self.chunk_shards = np.repeat(np.arange(len(shards)), [shard.chunks for shard in shards])
        self.first_blocks = offsets_of([shard.blocks for shard in shards])
        self.verified = np.zeros(self.first_blocks[-1], np.bool_)
        self.addresses = np.zeros(len(shards), np.int64)
        first_buffers = offsets_of([column.levels + 1 for column in manifest.columns]).tolist()
        self.first_buffer = {column.name: first_buffers[i] for i, column in enumerate(manifest.columns)}
        self._paths = [str(folder / shard.file) for shard in shards]
        self._contents: dict[int, tuple[int, memoryview]] = {}
        self._stamps = [self._stamp(shard) for shard in range(len(shards))]
        self._next_watch = 0.0
        self._check_index(folder)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """What the kernels take as `shards`."""
        chunks = self.manifest.chunks
        return chunks, self.chunk_starts, self.chunk_shards, self.addresses, self.first_blocks, self.verified

    def damaged(self, shard: int, problem: str) -> JaglineError:
        return JaglineError(f"shard {self._paths[shard]} {problem}; restore it, or write the store again")

    def watch(self, shards: Iterable[int] | None = None) -> None:
        """Notice shards that were cut or changed since they were mapped: reading past a cut would end the process."""
        for shard in list(self._contents) if shards is None else shards:
            stamp = self._stamp(shard)
            if stamp != self._stamps[shard]:
                self.verified[self.first_blocks[shard] : self.first_blocks[shard + 1]] = False
                self._stamps[shard] = stamp

    def watch_now_and_then(self) -> None:
        if len(self._contents) <= _ALWAYS_WATCHED or time.monotonic() >= self._next_watch:
            started = time.thread_time()
            self.watch()
            self._next_watch = time.monotonic() + _WATCH_SHARE * (time.thread_time() - started)

    def verify_blocks(self, blocks: np.ndarray) -> None:
        shards = np.searchsorted(self.first_blocks, blocks, side="right") - 1
        starts = (blocks - self.first_blocks[shards]) * BLOCK_BYTES
        checksums = self.manifest.block_checksums[blocks].tolist()
        for shard, start, expected in zip(shards.tolist(), starts.tolist(), checksums, strict=True):
            if xxhash.xxh3_64_intdigest(self._content(shard)[start : start + BLOCK_BYTES]) != expected:
                raise self.damaged(shard, f"was altered: the block at byte {start} fails its checksum")
        self.verified[blocks] = True

    def verify_shard(self, shard: int) -> None:
        self.watch([shard])
        self.verify_blocks(np.arange(self.first_blocks[shard], self.first_blocks[shard + 1]))

    def read(self, column: Column, chunk: int, start: int, stop: int) -> ColumnData:
        """Rows `start` to `stop` of a chunk: in plain numpy, what the gather kernels do."""
        shard = int(self.chunk_shards[chunk])
        places = self.manifest.chunks[chunk, 1 + 2 * self.first_buffer[column.name] :].tolist()
        positions, counts = places[::2], places[1::2]
        offsets = []
        for position, below in zip(positions[: column.levels], counts[1:], strict=False):
            level = self._bytes(shard, position + 4 * start, position + 4 * (stop + 1)).view("<i4").astype(np.int64)
            if level[0] < 0 or level[-1] > below or (level[1:] < level[:-1]).any():
                raise self.damaged(shard, BAD_OFFSETS)
            offsets.append(level - level[0])
            start, stop = int(level[0]), int(level[-1])
        position, size = positions[column.levels], column.entry_bytes
        if column.dtype == "bool":  # Arrow packs booleans eight to a byte
            packed = self._bytes(shard, position + start * size // 8, position + -(-stop * size // 8))
            raw = np.unpackbits(packed, bitorder="little")[start * size % 8 :][: (stop - start) * size]
        else:
            raw = self._bytes(shard, position + start * size, position + stop * size)
        return ColumnData(column, tuple(offsets), raw.view(column.storage).reshape(stop - start, *column.shape))

    def _bytes(self, shard: int, start: int, stop: int) -> np.ndarray:
        first, last = self.first_blocks[shard] + np.array([start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)])
        if not self.verified[first:last].all():
            self.verify_blocks(first + np.flatnonzero(~self.verified[first:last]))
        return np.frombuffer(self._content(shard)[start:stop], np.uint8)

    def _content(self, shard: int) -> memoryview:
        # No lock, which a fork could inherit while it is held: if two threads map a shard, both use the first mapping.
        if shard not in self._contents:
            self._stamps[shard] = self._stamp(shard)
            try:
                with pa.memory_map(self._paths[shard]) as file:  # the mapping outlives the file handle
                    buffer = file.read_buffer()
            except OSError as error:
                raise JaglineError(f"cannot map shard {self._paths[shard]}: {error}") from error
            self._contents.setdefault(shard, (buffer.address, memoryview(buffer)))
        self.addresses[shard], content = self._contents[shard]
        return content

    def _stamp(self, shard: int) -> int:
        try:
            status = os.stat(self._paths[shard])  # noqa: PTH116 - pathlib would triple the cost of a call per batch
        except OSError as error:
            raise self.damaged(shard, f"is missing ({error.strerror})") from error
        expected = self.manifest.shards[shard].bytes
        if status.st_size != expected:
            raise self.damaged(shard, f"was cut or altered: it has {status.st_size} bytes, not {expected}")
        return status.st_mtime_ns

    def _check_index(self, folder: Path) -> None:
        """The kernels trust the index to keep them inside the shards, whichever program wrote it."""
        manifest, chunks = self.manifest, self.manifest.chunks
        sizes = np.array([shard.bytes for shard in manifest.shards], np.int64)[self.chunk_shards]
        sound = (chunks >= 0).all() and self.chunk_starts[-1] == manifest.rows
        sound &= len(manifest.block_checksums) == len(self.verified)
        for column in manifest.columns:
            first = 1 + 2 * self.first_buffer[column.name]
            sound &= (chunks[:, first + 1] == chunks[:, 0]).all()
            for level in range(column.levels + 1):
                position, items = chunks[:, first + 2 * level], chunks[:, first + 2 * level + 1].astype(float)
                size = 4 * (items + 1) if level < column.levels else items * entry_bits(column) / 8
                sound &= (position + np.ceil(size) < sizes).all()  # so even an empty span at the end has a block
        if not sound:
            raise JaglineError(f"the index of {folder} does not fit its shards")


def entry_bits(column: Column) -> int:
    """The size of one entry in a shard."""
    return math.prod(column.shape) if column.dtype == "bool" else 8 * column.entry_bytes
