"""Shards and raw files, downloaded into the cache as they are needed, or ahead of that."""

import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import xxhash

from jagline.remote import _objects
from jagline.remote._cache import Cache
from jagline.remote._objects import Object
from jagline.util._errors import JaglineError
from jagline.util._files import checksum, explaining_os_errors, sync

T = TypeVar("T")

_THREADS = 4


@dataclass(frozen=True)
class Wanted:
    """A remote file to download, and the checksum that it must have if that is known."""

    source: Object
    checksum: str | None = None

    @property
    def name(self) -> str:
        """Its name in the cache, which tells its size. Copies of a shard at several URLs share it."""
        identity = self.checksum or f"{self.source.url} {self.source.version}"
        return f"{xxhash.xxh3_128_hexdigest(identity.encode())}-{self.source.size}"


class Downloads:
    def __init__(self) -> None:
        self._cache = Cache()
        self.folder, self.limit = self._cache.downloads, self._cache.limit
        self._queue: deque[Wanted] = deque()
        self._threads: list[threading.Thread] = []

    def open(self, wanted: Wanted, opener: Callable[[Path], T]) -> T:
        """What `opener` makes of the file, which is downloaded if it is absent."""
        path = self.folder / wanted.name
        with explaining_os_errors(f"keep {wanted.source.url} in {self.folder} (set JAGLINE_CACHE to use another)"):
            with suppress(FileNotFoundError):
                if self.touch(wanted):
                    return opener(path)
            with self._cache.locked(wanted.name) as held:  # which also keeps the file until it is open
                if not self.touch(wanted):
                    self._download(wanted, is_locked=held is not None and held.is_enforced)
                return opener(path)

    def touch(self, wanted: Wanted) -> bool:
        """Mark a file as just used. Returns whether it is there."""
        path, now = self.folder / wanted.name, time.time_ns()  # the file system's own clock is coarse
        try:
            with suppress(PermissionError):  # another user downloaded it
                os.utime(path, ns=(now, now))
            return path.stat().st_size == wanted.source.size
        except FileNotFoundError:
            return False

    def has(self, wanted: Wanted) -> bool:
        return (self.folder / wanted.name).exists()

    def discard(self, wanted: Wanted) -> None:
        with explaining_os_errors(f"clean {self.folder}"):
            (self.folder / wanted.name).unlink(missing_ok=True)

    def fetch_ahead(self, files: Iterable[Wanted]) -> None:
        """Download these in the background, in place of those asked for before."""
        self._queue = deque(wanted for wanted in files if not self.touch(wanted))
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for _ in range(min(len(self._queue), _THREADS - len(self._threads))):
            self._threads.append(threading.Thread(target=self._download_queued, name="jagline-download", daemon=True))
            self._threads[-1].start()

    def _download_queued(self) -> None:
        with suppress(IndexError, JaglineError):  # whoever needs the file meets the error again, and reports it
            while True:
                self.open(self._queue.popleft(), Path.exists)

    def _download(self, wanted: Wanted, *, is_locked: bool) -> None:
        # A fixed name reuses what a killed download left, but is safe only where locks work.
        tag = "" if is_locked else f".{secrets.token_hex(8)}"
        source, partial = wanted.source, self.folder / f"{wanted.name}{tag}.partial"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._cache.make_room(source.size, then=partial.touch)
            for _ in range(2):
                _objects.download(source.url, partial)
                if _is_sound(wanted, partial):
                    sync(partial)
                    partial.replace(self.folder / wanted.name)
                    self.touch(wanted)
                    return
        finally:
            partial.unlink(missing_ok=True)
        if wanted.checksum is None:
            raise JaglineError(f"{source.url} changed while it was read; try again when it is whole")
        raise JaglineError(
            f"shard {source.url} was altered or replaced: it fails its checksum; restore it, or write the store again"
        )


def _is_sound(wanted: Wanted, copy: Path) -> bool:
    if wanted.checksum is not None:
        return checksum(copy) == wanted.checksum
    return wanted.source.size in (0, copy.stat().st_size) and _objects.stat(wanted.source.url) == wanted.source
