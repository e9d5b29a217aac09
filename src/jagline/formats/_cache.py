"""The cache of work derived from input files, keyed by their content and the settings."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock
import xxhash

from jagline import __version__
from jagline._cache_folder import cache_folder
from jagline._errors import JaglineError
from jagline._files import checksum, explaining_os_errors, read_versioned, staged_folder, write_json
from jagline._messages import say
from jagline.formats._omissions import recording_omissions, say_left_out
from jagline.formats._paths import Paths, expand
from jagline.remote._copies import clear_copies, local_copies
from jagline.remote._downloads import Downloads
from jagline.remote._objects import Object
from jagline.remote._urls import with_urls

_VERSION = 1
_DESCRIPTION = "entry.json"
_ENTRY_OR_LEFTOVER = re.compile(r"\.?([0-9a-f]{32})(\.partial|\.old)?")
_scratch: ContextVar[Path | None] = ContextVar("scratch", default=None)


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    what: str
    size: int
    """In bytes."""
    used: datetime
    """When it was built or last asked for."""


def cached(
    paths: Paths, settings: Mapping[str, Any], build: Callable[[Path], object], *, what: str, by_name: bool = False
) -> Path:
    """The folder for the content of `paths` and these `settings`, made by `build` if it is absent.

    Args:
        settings: JSON values that, with the files' content, decide the result.
        build: Fills the empty folder that it is given. The folder is moved once it is complete, so keep no path
            into it. Of several jobs that want one entry, one builds it and the others wait.
        what: A description for `jagline cache list`.
        by_name: The files' names, without their folders, also decide the result.
    """
    files, what = expand(paths), with_urls(what)
    with explaining_os_errors("read the input"):
        stamps = _stamps(files)
        identity = [__version__, [_checksum(file) for file in files], settings]
    if by_name:
        identity.append([file.name for file in files])
    key = xxhash.xxh3_128_hexdigest(json.dumps(identity, sort_keys=True, default=str).encode())
    entry, left_out = (_scratch.get() or cache_folder()) / key, None
    if not _is_complete(entry):
        with _acquire(entry, what):
            if not _is_complete(entry):
                with staged_folder(entry) as staging, recording_omissions() as left_out:
                    (staging / "content").mkdir()
                    build(staging / "content")
                    if _stamps(files) != stamps:
                        raise JaglineError(f"the input of {what} changed while it was read; try again when it is whole")
                    description = {"format": "jagline-cache", "version": _VERSION, "what": what, "left_out": left_out}
                    write_json(staging / _DESCRIPTION, description)
    if left_out is None:
        for notice in read_versioned(entry / _DESCRIPTION, "cache", _VERSION).get("left_out", []):
            say_left_out(notice)
    with suppress(OSError):  # a read-only cache still serves
        os.utime(entry / _DESCRIPTION)
    return entry / "content"


@contextmanager
def caching_in(folder: Path) -> Iterator[None]:
    """Keep this thread's entries in another folder, for input that will not come again."""
    token = _scratch.set(folder)
    try:
        yield
    finally:
        _scratch.reset(token)


def cache_entries() -> list[CacheEntry]:
    """The complete entries, the most recently used first."""
    entries = []
    for description in cache_folder().glob(f"[0-9a-f]*/{_DESCRIPTION}"):
        with suppress(OSError, JaglineError):  # another job is clearing it, or it is not ours
            what = str(read_versioned(description, "cache", _VERSION).get("what"))
            used = datetime.fromtimestamp(description.stat().st_mtime)
            entries.append(CacheEntry(description.parent, what, _size(description.parent), used))
    remote = {home: f"a copy of {url}" for home, url in local_copies().items()}
    for folder, what in (remote | {Downloads().folder: "downloaded shards and files"}).items():
        with suppress(OSError):
            entries.append(CacheEntry(folder, what, _size(folder), datetime.fromtimestamp(folder.stat().st_mtime)))
    return sorted(entries, key=lambda entry: entry.used, reverse=True)


def clear_cache() -> int:
    """Remove every entry, and what killed jobs left, except those being built. Returns the bytes freed."""
    with explaining_os_errors(f"clear {cache_folder()}"):
        freed = Downloads().clear() + clear_copies()
        for folder in sorted(cache_folder().glob("*")):
            if not (name := _ENTRY_OR_LEFTOVER.fullmatch(folder.name)) or not folder.is_dir():
                continue
            if not name[2] and not _is_complete(folder):  # the cache may share a folder with the user's own files
                continue
            with suppress(filelock.Timeout), _lock(cache_folder() / name[1]).acquire(timeout=0):
                freed += _size(folder)
                # Renamed first, so that a kill halfway cannot leave what looks like a whole entry.
                shutil.rmtree(folder if name[2] else folder.rename(folder.with_name(f".{folder.name}.old")))
    return freed


def _checksum(file: Path | Object) -> str:
    if isinstance(file, Object):  # known by its version, so that input that was packed before is not downloaded
        return f"{file.url} {file.size} {file.version}"
    with explaining_os_errors(f"read {file}"):
        return checksum(file)


def _stamps(files: list[Path | Object]) -> list[tuple[int, int]]:
    return [
        (status.st_size, status.st_mtime_ns) for status in (file.stat() for file in files if isinstance(file, Path))
    ]


def _is_complete(entry: Path) -> bool:
    return os.path.isfile(entry / _DESCRIPTION)  # noqa: PTH113 - Path.is_file raises on an unreadable folder


def _lock(entry: Path) -> filelock.BaseFileLock:
    # The system releases it when its holder dies, so a killed job never blocks the next.
    return filelock.FileLock(entry.parent / "locks" / entry.name)


def _acquire(entry: Path, what: str) -> filelock.AcquireReturnProxy:
    lock = _lock(entry)
    with explaining_os_errors(f"write to the cache {entry.parent} (set JAGLINE_CACHE to use another folder)"):
        Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
        try:
            return lock.acquire(timeout=0)
        except filelock.Timeout:
            say(f"waiting for another job that is preparing {what}")
            return lock.acquire()


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
