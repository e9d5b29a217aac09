"""Downloaded shards and raw files: a cache of limited size, shared by the processes of a machine.

A file is there whole or not at all, and the system drops a lock when its holder dies, so a kill harms nothing. The
least recently used files make room. One that is open or mapped stays readable when it is removed.
"""

import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import filelock
import xxhash

from jagline._cache_folder import cache_folder
from jagline._errors import JaglineError
from jagline._files import checksum, explaining_os_errors, sync
from jagline.remote import _objects
from jagline.remote._objects import Object

T = TypeVar("T")

_DEFAULT_LIMIT = "20GB"
_THREADS = 4
_FILE = re.compile(r"[0-9a-f]{32}-([0-9]+)(\.partial)?")


@dataclass(frozen=True)
class Wanted:
    source: Object
    checksum: str | None = None

    @property
    def name(self) -> str:
        """Its name in the cache, which tells its size. Copies of a shard at several URLs share it."""
        identity = self.checksum or f"{self.source.url} {self.source.version}"
        return f"{xxhash.xxh3_128_hexdigest(identity.encode())}-{self.source.size}"


def size_limit() -> int:
    text = os.environ.get("JAGLINE_CACHE_LIMIT") or _DEFAULT_LIMIT
    parts = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if parts is None:
        raise JaglineError(f"JAGLINE_CACHE_LIMIT must be a size such as 500MB or 20GB, not {text!r}")
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** " kmgt".index(parts[2] or " "))


class Downloads:
    def __init__(self) -> None:
        self.folder = cache_folder() / "remote" / "downloads"
        self.limit = size_limit()
        self._wishes: deque[Wanted] = deque()
        self._threads: list[threading.Thread] = []

    def open(self, wanted: Wanted, opener: Callable[[Path], T]) -> T:
        """What `opener` makes of the file, which is downloaded if it is absent."""
        path = self.folder / wanted.name
        with explaining_os_errors(f"keep {wanted.source.url} in {self.folder} (set JAGLINE_CACHE to use another)"):
            with suppress(FileNotFoundError):
                if self.touch(wanted):
                    return opener(path)
            with self._lock(wanted.name):  # which also keeps the file from being removed until it is open
                if not self.touch(wanted):
                    self._download(wanted)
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
        self._wishes = deque(wanted for wanted in files if not self.touch(wanted))
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for _ in range(min(len(self._wishes), _THREADS - len(self._threads))):
            self._threads.append(threading.Thread(target=self._fulfil, name="jagline-download", daemon=True))
            self._threads[-1].start()

    def clear(self) -> int:
        """Remove all but the downloads under way, and return the bytes freed."""
        return sum(size for _, name, size in self._files() if self._remove(name))

    def _fulfil(self) -> None:
        with suppress(IndexError, JaglineError):  # whoever needs the file meets the error again, and reports it
            while True:
                self.open(self._wishes.popleft(), Path.exists)

    def _download(self, wanted: Wanted) -> None:
        source, partial = wanted.source, self.folder / f"{wanted.name}.partial"
        try:
            self._reserve(partial, source.size)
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

    def _reserve(self, partial: Path, size: int) -> None:
        """Make room for a download. The tally is never too low, and saves a look at all files while there is room."""
        tally = self.folder / "tally"
        with filelock.FileLock(self.folder / "locks" / "tally"):
            used = self.limit
            with suppress(FileNotFoundError, ValueError):
                used = int(tally.read_text())
            if used + size > self.limit:
                partial.unlink(missing_ok=True)
                files = self._files()
                used = sum(size for _, _, size in files)
                for _, name, freed in files:
                    if (used + size > self.limit or name.endswith(".partial")) and self._remove(name):
                        used -= freed
            tally.write_text(str(used + size))
            partial.touch()

    def _files(self) -> list[tuple[int, str, int]]:
        """Each file's last use, name and full size, in the order of removal."""
        files = {}
        for name in os.listdir(self.folder) if self.folder.is_dir() else []:  # noqa: PTH208
            if parts := _FILE.fullmatch(name):
                whole = name.removesuffix(".partial")
                for now_named in dict.fromkeys([name, whole]):  # a download may end meanwhile
                    with suppress(FileNotFoundError):
                        last_use = (self.folder / now_named).stat().st_mtime_ns * (now_named == whole)
                        files[now_named] = (last_use, now_named, int(parts[1]))
                        break
        return sorted(files.values())

    def _remove(self, name: str) -> bool:
        with suppress(filelock.Timeout, FileNotFoundError), self._lock(name).acquire(timeout=0):
            (self.folder / name).unlink()
            return True
        return False

    def _lock(self, name: str) -> filelock.BaseFileLock:
        # Lock files cannot be removed safely, so all files share 4,096 of them.
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self.folder / "locks" / name[:3])


def _is_sound(wanted: Wanted, copy: Path) -> bool:
    if wanted.checksum is not None:
        return checksum(copy) == wanted.checksum
    return wanted.source.size in (0, copy.stat().st_size) and _objects.stat(wanted.source.url) == wanted.source
