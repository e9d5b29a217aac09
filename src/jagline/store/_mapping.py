"""A store's shards in memory: mapped on first use, and checked block by block before use."""

import math
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from jagline.remote._copies import Downloads, Wanted
from jagline.remote._objects import Object
from jagline.store._columns import Column, ColumnData, offsets_of
from jagline.store._manifest import BLOCK_BYTES, Manifest
from jagline.util._errors import JaglineError
from jagline.util._files import explaining_os_errors, lock, replacing

BAD_OFFSETS = "was altered: its offsets point outside their column"
_ALWAYS_WATCHED = 16  # up to this many shards are looked at before every gather
_WATCH_SHARE = 50  # with more shards, the looks are spaced to take at most 1/50 of the time


class MappedShards:
    """A local store's mapped shards, as arrays for the gather kernels. A `verified` block is always mapped."""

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
        self._held: list[int] = []  # the shards' inodes, after `hold`
        self._stamps = [self._stamp(shard) for shard in range(len(shards))]
        self._next_watch = 0.0
        self._check_index(folder)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The `shards` argument of the gather kernels."""
        chunks = self.manifest.chunks
        return chunks, self.chunk_starts, self.chunk_shards, self.addresses, self.first_blocks, self.verified

    def damage_error(self, shard: int, problem: str) -> JaglineError:
        return JaglineError(f"shard {self._paths[shard]} {problem}; restore it, or write the store again")

    def watch(self, shards: Iterable[int] | None = None) -> None:
        """Notice shards that were cut or changed since they were mapped: reading past a cut would end the process."""
        for shard in list(self._contents) if shards is None else shards:
            stamp = self._stamp(shard)
            if stamp != self._stamps[shard]:
                self.verified[self.first_blocks[shard] : self.first_blocks[shard + 1]] = False
                self._stamps[shard] = stamp

    def hold(self) -> None:
        """Map every shard now, and go on reading those mappings even if the files are removed or replaced."""
        for shard in range(len(self._paths)):
            self._content(shard)
        self._held = [Path(path).stat().st_ino for path in self._paths]

    def watch_periodically(self) -> None:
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
                raise self.damage_error(shard, f"was altered: the block at byte {start} fails its checksum")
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
                raise self.damage_error(shard, BAD_OFFSETS)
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
                buffer = map_file(self._paths[shard])
            except OSError as error:
                raise JaglineError(f"cannot map shard {self._paths[shard]}: {error}") from error
            self._contents.setdefault(shard, (buffer.address, memoryview(buffer)))
        self.addresses[shard], content = self._contents[shard]
        return content

    def _stamp(self, shard: int) -> int:
        try:
            status = os.stat(self._paths[shard])  # noqa: PTH116 - pathlib would triple the cost of a call per batch
        except OSError as error:
            if self._held:
                return self._stamps[shard]
            raise self.damage_error(shard, f"is missing ({error.strerror})") from error
        if self._held and status.st_ino != self._held[shard]:
            return self._stamps[shard]
        expected = self.manifest.shards[shard].bytes
        if status.st_size != expected:
            raise self.damage_error(shard, f"was cut or altered: it has {status.st_size} bytes, not {expected}")
        return status.st_mtime_ns

    def _check_index(self, folder: Path) -> None:
        """Check that the index stays inside the shards, since any program may have written it and kernels trust it."""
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


# --- The order in which a reader visits a store's shards.


@dataclass(frozen=True)
class ShardGroups:
    """An epoch's shards, in groups that are read together: group `i` is `order[bounds[i]:bounds[i + 1]]`."""

    order: np.ndarray
    bounds: np.ndarray
    following: np.ndarray  # the next epoch's first group

    @classmethod
    def one_by_one(cls, shards: int) -> "ShardGroups":
        return cls(np.arange(shards), np.arange(shards + 1), np.arange(0))

    @classmethod
    def all_at_once(cls, shards: int) -> "ShardGroups":
        return cls(np.arange(shards), np.array([0, shards]), np.arange(0))

    @cached_property
    def of_shard(self) -> np.ndarray:
        """For each shard, the number of its group."""
        groups = np.empty_like(self.order)
        groups[self.order] = np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))
        return groups

    def shards(self, group: int) -> np.ndarray:
        if group == len(self.bounds) - 1:
            return self.following
        return self.order[self.bounds[group] : self.bounds[group + 1]]


# --- A remote store's shards in memory: downloaded, mapped, and let go again once the cache has dropped them.

_TOUCH_SECONDS = 5.0  # shards in long use are marked this often, so that other jobs remove older files first


def wanted_shards(url: str, manifest: Manifest, files: Mapping[str, Object]) -> list[Wanted]:
    for shard in manifest.shards:
        if (found := files.get(shard.file)) is None or found.size != shard.bytes:
            problem = f"was cut or altered: it has {found.size} bytes, not {shard.bytes}" if found else "is missing"
            raise JaglineError(f"shard {url}/{shard.file} {problem}; restore it, or write the store again")
    return [Wanted(files[shard.file], shard.checksum) for shard in manifest.shards]


class RemoteShards(MappedShards):
    """A remote store's shards. Kernels hold raw addresses, so they run inside `holding`, where none is unmapped."""

    def __init__(self, url: str, folder: Path, manifest: Manifest, files: Mapping[str, Object]) -> None:
        self._wanted = wanted_shards(url, manifest, files)
        super().__init__(folder, manifest)
        self.url = url
        self.downloads = Downloads()
        self.sizes = np.array([shard.bytes for shard in manifest.shards], np.int64)
        self.row_starts = offsets_of([shard.rows for shard in manifest.shards])
        self._paths = [wanted.source.url for wanted in self._wanted]
        self._folder = folder
        self._lock = threading.RLock()
        self._kept: set[int] = set()
        self._ahead: list[int] = []
        self._next_touch = 0.0
        self._lengths: dict[str, np.ndarray] = {}
        self._in_order = ShardGroups.one_by_one(len(self.sizes))
        _open[id(self)] = self

    def parts(self, needed: np.ndarray, groups: ShardGroups | None) -> list[np.ndarray]:
        """The shards in sets that fit in the cache: a group at a time, or one by one if a group is too large."""
        if self._fit(self._in_use(needed, groups)):
            return [needed]
        numbers = np.zeros_like(needed) if groups is None else groups.of_shard[needed]
        parts = []
        for part in (needed[numbers == number] for number in np.unique(numbers)):
            if self._fit(self._in_use(part, groups)):
                parts.append(part)
            else:
                present_first = sorted(part.tolist(), key=lambda shard: not self.downloads.has(self._wanted[shard]))
                parts += [np.array([shard]) for shard in present_first]
        return parts

    @contextmanager
    def holding(self, needed: np.ndarray, groups: ShardGroups | None) -> Iterator[None]:
        """Keep these shards and the rest of their groups, and download the next group as far as there is room."""
        kept, following = self._in_use(needed, groups), needed[:0]
        if not self._fit(kept):
            kept = needed
        elif groups is not None and len(needed):
            following = groups.shards(int(groups.of_shard[needed].max()) + 1)
            following = following[~np.isin(following, kept)]
            following = following[self.sizes[kept].sum() + np.cumsum(self.sizes[following]) <= self.downloads.limit]
        ahead = [*kept.tolist(), *following.tolist()]
        with self._lock:
            self._kept = set(kept.tolist())
            if ahead != self._ahead or time.monotonic() > self._next_touch:
                self._ahead, self._next_touch = ahead, time.monotonic() + _TOUCH_SECONDS
                # A mapped shard is not downloaded again, even if another process has removed its file.
                unmapped = [shard for shard in ahead if shard not in self._contents]
                for shard in self._kept.intersection(self._contents):
                    self.downloads.touch(self._wanted[shard])
                self.downloads.fetch_ahead(self._wanted[shard] for shard in unmapped)
            yield
            for shards in _open_stores():
                shards.watch_periodically()

    def watch(self, shards: Iterable[int] | None = None) -> None:
        """Unmap what the cache has removed, which takes room on the disk until then."""
        if shards is None and self._lock.acquire(blocking=False):
            try:
                for shard in self._contents.keys() - self._kept:
                    if not self.downloads.has(self._wanted[shard]):
                        self._unmap(shard)
            finally:
                self._lock.release()

    def verify_blocks(self, blocks: np.ndarray) -> None:
        shards = np.searchsorted(self.first_blocks, blocks, side="right") - 1
        for shard in np.unique(shards).tolist():
            self._content(shard)
            try:
                super().verify_blocks(blocks[shards == shard])
            except JaglineError:  # it was sound when it was downloaded, so the cache's copy is at fault
                self._download_again(shard)
                super().verify_blocks(blocks[shards == shard])

    def verify_shard(self, shard: int) -> None:
        """Download the shard again and check it, since the cached copy may be old."""
        with self._lock:
            self._download_again(shard)
            with self.holding(np.array([shard]), None):
                super().verify_shard(shard)

    def read(self, column: Column, chunk: int, start: int, stop: int) -> ColumnData:
        in_a_pass = stop - start == self.manifest.chunks[chunk, 0]
        with self.holding(self.chunk_shards[chunk : chunk + 1], self._in_order if in_a_pass else None):
            return super().read(column, chunk, start, stop)

    def lengths(self, column: Column) -> np.ndarray:
        """Every row's length, kept in the cache: planning by length would otherwise download each shard each epoch."""
        if column.name not in self._lengths:
            path = self._folder.with_name(f"lengths-{self.manifest.columns.index(column)}.bin")
            with explaining_os_errors(f"write {path}"), lock(path.with_suffix(".lock")):
                if not path.exists():
                    with replacing(path) as partial, partial.open("wb") as file:
                        for chunk, rows in enumerate(self.manifest.chunks[:, 0].tolist()):
                            file.write(np.diff(self.read(column, chunk, 0, rows).offsets[0]).astype("<i4").tobytes())
                self._lengths[column.name] = np.memmap(path, "<i4", "r")
        return self._lengths[column.name]

    def _in_use(self, needed: np.ndarray, groups: ShardGroups | None) -> np.ndarray:
        if groups is None:
            return needed
        return np.concatenate([needed[:0], *map(groups.shards, np.unique(groups.of_shard[needed]).tolist())])

    def _fit(self, shards: np.ndarray) -> bool:
        return bool(self.sizes[shards].sum() <= self.downloads.limit)

    def _content(self, shard: int) -> memoryview:
        if shard not in self._contents:
            buffer = self.downloads.open(self._wanted[shard], map_file)
            self._contents[shard] = buffer.address, memoryview(buffer)
        return super()._content(shard)

    def _download_again(self, shard: int) -> None:
        self._unmap(shard)
        self.downloads.discard(self._wanted[shard])

    def _unmap(self, shard: int) -> None:
        self.verified[self.first_blocks[shard] : self.first_blocks[shard + 1]] = False
        self.addresses[shard] = 0
        self._contents.pop(shard, None)

    def _stamp(self, shard: int) -> int:
        return 0  # a file in the cache is never changed in place


def map_file(path: Path | str) -> pa.Buffer:
    with pa.memory_map(str(path)) as file:  # the mapping outlives the file handle
        return file.read_buffer()


def _open_stores() -> list[RemoteShards]:
    """The open remote stores, taken from a copied list, since another thread may open one meanwhile."""
    return [shards for reference in _open.valuerefs() if (shards := reference()) is not None]


def _renew_locks() -> None:
    for shards in _open_stores():
        shards._lock = threading.RLock()


_open: weakref.WeakValueDictionary[int, RemoteShards] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_renew_locks)  # a thread that held one does not exist in the child
