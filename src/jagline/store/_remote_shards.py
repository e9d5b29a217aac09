"""A remote store's shards in memory: downloaded, mapped, and let go again once the cache has dropped them."""

import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from jagline.remote._downloads import Downloads, Wanted
from jagline.remote._objects import Object
from jagline.store._columns import Column, ColumnData, offsets_of
from jagline.store._manifest import Manifest
from jagline.store._mapping import MappedShards
from jagline.store._shard_groups import ShardGroups
from jagline.util._errors import JaglineError
from jagline.util._files import explaining_os_errors, replacing
from jagline.util._locks import lock

_TOUCH_SECONDS = 5.0  # shards in long use are marked this often, so that other jobs remove older files first


def wanted_shards(url: str, manifest: Manifest, files: Mapping[str, Object]) -> list[Wanted]:
    for shard in manifest.shards:
        if (found := files.get(shard.file)) is None or found.size != shard.bytes:
            problem = f"was cut or altered: it has {found.size} bytes, not {shard.bytes}" if found else "is missing"
            raise JaglineError(f"shard {url}/{shard.file} {problem}; restore it, or write the store again")
    return [Wanted(files[shard.file], shard.checksum) for shard in manifest.shards]


class RemoteShards(MappedShards):
    """Kernels hold bare addresses, so they may run inside `holding` alone, where no shard is unmapped."""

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
                # One that is mapped is not downloaded again, even if another process has removed it.
                unmapped = [shard for shard in ahead if shard not in self._contents]
                for shard in self._kept.intersection(self._contents):
                    self.downloads.touch(self._wanted[shard])
                self.downloads.fetch_ahead(self._wanted[shard] for shard in unmapped)
            yield
            for shards in _open_stores():
                shards.watch_now_and_then()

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
        """The object itself is checked, not a copy from some time ago."""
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
            buffer = self.downloads.open(self._wanted[shard], _mapped)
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


def _mapped(path: Path) -> pa.Buffer:
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


def _open_stores() -> list[RemoteShards]:
    """Through a list of references, since another thread may open a store meanwhile."""
    return [shards for reference in _open.valuerefs() if (shards := reference()) is not None]


def _renew_locks() -> None:
    for shards in _open_stores():
        shards._lock = threading.RLock()


_open: weakref.WeakValueDictionary[int, RemoteShards] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_renew_locks)  # a thread that held one does not exist in the child
