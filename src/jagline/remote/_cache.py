"""The cache: what jagline can make or fetch again, under one size limit, shared by the processes of a machine.

An entry is a folder `KEY/content` beside a description, such as packed input or the copy of a remote run. A download is
a single file. Each is there whole or not at all, and the least recently used make room. A process holds a shared lock
on the description of each entry that it uses, and such an entry is neither removed nor counted against the
limit.
"""

import atexit
import json
import math
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from jagline.util._errors import JaglineError, without_secrets
from jagline.util._files import (
    Lock,
    checksum,
    explaining_os_errors,
    files_in,
    lock,
    read_versioned,
    remove_folder,
    scratch_folder,
    staged_folder,
    sweep,
    try_lock,
    write_json,
)
from jagline.util._messages import say_progress

CONTENT, DESCRIPTION = "content", "entry.json"
_TALLY = "tally"
_VERSION = 1
_DEFAULT_LIMIT = "20GB"
_KEY = "[0-9a-f]{32}"
_DOWNLOAD = re.compile(rf"{_KEY}-([0-9]+)(\.[0-9a-f]+\.partial|\.partial)?")
_ALWAYS_CHECKED = 1 << 30  # bytes; a larger entry's files are read again only if their size or time has changed
_MOST_HELD = 64  # entries that one process keeps in use: far more than a job has, and few enough for a service

_held: OrderedDict[Path, Lock] = OrderedDict()
_held_guard = threading.Lock()


@atexit.register
def _release_all() -> None:
    with _held_guard:
        while _held:
            _held.popitem()[1].release()


def cache_folder() -> Path:
    """`$JAGLINE_CACHE`, else `$XDG_CACHE_HOME/jagline`, else `~/.cache/jagline`."""
    if chosen := os.environ.get("JAGLINE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "jagline"


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """An empty, private folder for the user's data. Use it in place of the system's, where nobody cleans up a kill.

    It lies in the cache, whose next writer removes it if its process has died.
    """
    action = f"write to the cache {cache_folder()} (set JAGLINE_CACHE to use another folder)"
    with scratch_folder(cache_folder(), action) as scratch:
        with explaining_os_errors(action):
            (folder := scratch / CONTENT).mkdir(mode=0o700)
        yield folder


def size_limit() -> int:
    text = os.environ.get("JAGLINE_CACHE_LIMIT") or _DEFAULT_LIMIT
    parts = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if parts is None:
        raise JaglineError(f"JAGLINE_CACHE_LIMIT must be a size such as 500MB or 20GB, not {text!r}")
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** " kmgt".index(parts[2] or " "))


@dataclass(frozen=True)
class Item:
    """An entry or a download."""

    path: Path
    what: str
    size: int  # in bytes
    used: int  # when it was last asked for, in nanoseconds


class Cache:
    def __init__(self) -> None:
        self.folder = cache_folder()
        self.downloads = self.folder / "remote" / "downloads"
        self.limit = size_limit()

    def entry(
        self, identity: object, what: str, build: Callable[[Path], dict[str, Any]], *, checked: bool = True
    ) -> tuple[Path, dict[str, Any]]:
        """The content and the description of the entry for these JSON values. From now on this process has it in use.

        Args:
            build: Fills an empty folder if the entry is absent or damaged, and returns more for its description. Of
                several jobs that want one entry, one builds it and the others wait.
            checked: False for content that is changed in place, and so has no checksums.
        """
        entry = self.folder / key_of(identity)
        if (description := _hold_if_whole(entry)) is None:
            with ExitStack() as stack:
                if stack.enter_context(self.locked(entry.name, seconds=0)) is None:
                    say_progress(f"waiting for another job that is preparing {what}")
                    stack.enter_context(self.locked(entry.name))
                if (description := _hold_if_whole(entry)) is None:
                    description = self._build(entry, what, build, checked)
        return entry / CONTENT, description

    def discard(self, content: Path) -> None:
        """Stop using the entry with this content, if it is one, and remove it unless another process uses it."""
        if description_of(content):
            _hold(content.parent, None)
            self._remove(Item(content.parent, "", 0, 0))

    @contextmanager
    def locked(self, key: str, *, seconds: float = math.inf) -> Iterator[Lock | None]:
        """Hold the lock of an entry, a download or a URL. None if another process has it for all of `seconds`."""
        with explaining_os_errors(f"write to the cache {self.folder} (set JAGLINE_CACHE to use another folder)"):
            held = try_lock(path := self._lock_file(key), seconds=seconds)
        try:
            yield held
        finally:
            if held is not None:
                with held, suppress(OSError):  # whoever waits for this file sees that it has gone, and makes another
                    path.unlink()

    def make_room(self, size: int, then: Callable[[], object] = lambda: None) -> None:
        """Evict idle items until `size` more bytes fit, and call `then` before any other process can do the same.

        The file "tally" holds an upper bound on the cache's size, so items are listed only once it passes the limit.
        """
        with lock(tally := self._lock_file(_TALLY)):
            total = self.limit + 1
            with suppress(ValueError):
                total = int(tally.read_text())
            if total + size > self.limit:
                items = self.items()
                total, idle = sum(item.size for item in items), [item for item in items if not _is_in_use(item)]
                counted = sum(item.size for item in idle)
                for item in idle:
                    if (counted + size > self.limit or item.path.suffix == ".partial") and self._remove(item):
                        total, counted = total - item.size, counted - item.size
            with tally.open("r+") as file:
                file.write(f"{total + size:020d}")
            then()

    def items(self) -> list[Item]:
        """The least recently used first."""
        return sorted([*self._entries(), *self._downloads()], key=lambda item: item.used)

    def clear(self) -> int:
        """Remove all that no other process uses, and what killed jobs left. Returns the bytes freed."""
        _release_all()
        with explaining_os_errors(f"clear {self.folder}"):
            sweep(self.folder)
            freed = sum(item.size for item in self.items() if self._remove(item))
            self._remove_idle_locks()
        return freed

    def _lock_file(self, name: str) -> Path:
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        return self.folder / "locks" / name

    def _remove_idle_locks(self) -> None:
        """Remove the lock files that killed jobs left."""
        for path in self.folder.glob("locks/*"):
            if path.name != _TALLY:
                with suppress(JaglineError), self.locked(path.name, seconds=0):
                    pass

    def _build(self, entry: Path, what: str, build: Callable[[Path], dict[str, Any]], checked: bool) -> dict[str, Any]:
        with staged_folder(entry) as staging:
            (content := staging / CONTENT).mkdir()
            description = {"format": "jagline-cache", "version": _VERSION, "what": without_secrets(what)} | build(
                content
            )
            with explaining_os_errors(f"write {entry}"):
                names = files_in(content) if checked else []
                description["files"] = {name: [*_stamp(content / name), checksum(content / name)] for name in names}
            write_json(staging / DESCRIPTION, description)
            if without_secrets(url := str(description.get("url"))) != url:  # others may share the cache
                (staging / DESCRIPTION).chmod(0o600)
            _hold(entry, try_lock(staging / DESCRIPTION, shared=True))  # before anyone else can see it
        with explaining_os_errors(f"clean {self.folder}"):
            self.make_room(0)
            self.count(entry)
            self._remove_idle_locks()
        return description

    def count(self, entry: Path) -> None:
        """Add an entry to the tally, when it is new or has grown."""
        size = _size(entry)
        with lock(tally := self._lock_file(_TALLY)), tally.open("r+") as file:
            total = int(file.read() or self.limit)
            file.seek(0)
            file.write(f"{total + size:020d}")

    def _entries(self) -> Iterator[Item]:
        for description in self.folder.glob(f"{'[0-9a-f]' * 32}/{DESCRIPTION}"):
            with suppress(OSError, JaglineError):  # another job is removing it, or it is not ours
                what = str(read_versioned(description, "cache", _VERSION).get("what"))
                yield Item(description.parent, what, _size(description.parent), description.stat().st_mtime_ns)

    def _downloads(self) -> list[Item]:
        found = {}
        for name in os.listdir(self.downloads) if self.downloads.is_dir() else []:  # noqa: PTH208
            if parts := _DOWNLOAD.fullmatch(name):
                for path in (self.downloads / name, self.downloads / name.removesuffix(parts[2] or "")):
                    with suppress(FileNotFoundError):  # a download may end meanwhile
                        used = path.stat().st_mtime_ns
                        found[path] = Item(path, "", int(parts[1]), 0 if path.suffix == ".partial" else used)
                        break
        return list(found.values())

    def _remove(self, item: Item) -> bool:
        """Remove an item unless it is in use. A download that is open or mapped stays readable after that."""
        with suppress(OSError, JaglineError):
            if item.path.parent == self.downloads:
                with self.locked(item.path.name.partition(".")[0], seconds=0) as held:
                    # Where locks do not work, a partial download may be under way.
                    if held is None or (item.path.suffix == ".partial" and not held.is_enforced):
                        return False
                    item.path.unlink()
                return True
            if (held := try_lock(item.path / DESCRIPTION, create=False)) is not None:
                with held:
                    remove_folder(item.path)
                return True
        return False


def key_of(identity: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(identity, sort_keys=True, default=str).encode())


def description_of(folder: Path) -> dict[str, Any]:
    """If `folder` is the content of a cache entry, that entry's description. Otherwise an empty dict."""
    if folder.name == CONTENT and re.fullmatch(_KEY, folder.parent.name):
        with suppress(JaglineError):
            return read_versioned(folder.parent / DESCRIPTION, "cache", _VERSION)
    return {}


def _hold_if_whole(entry: Path) -> dict[str, Any] | None:
    """Hold an entry and return its description, unless it is absent or damaged."""
    try:
        held = try_lock(entry / DESCRIPTION, seconds=60, shared=True, create=False)
    except OSError:
        return None
    description = description_of(entry / CONTENT)
    if held is None or not _is_whole(entry / CONTENT, description):
        if held is not None:
            held.release()
        return None
    _hold(entry, held)
    with suppress(OSError):  # a read-only cache still serves
        os.utime(entry / DESCRIPTION)
    return description


def _is_whole(content: Path, description: dict[str, Any]) -> bool:
    with suppress(OSError, KeyError, ValueError, TypeError, AttributeError):
        files = description["files"]
        is_small = sum(size for size, _, _ in files.values()) <= _ALWAYS_CHECKED
        return content.is_dir() and all(
            (not is_small and _stamp(content / name) == stamp) or checksum(content / name) == digest
            for name, (*stamp, digest) in files.items()
        )
    return False


def _hold(entry: Path, held: Lock | None) -> None:
    with _held_guard:
        released = [_held.pop(entry, None)]
        if held is not None:
            _held[entry] = held
        if len(_held) > _MOST_HELD:
            released.append(_held.popitem(last=False)[1])
    for earlier in filter(None, released):
        earlier.release()


def _is_in_use(item: Item) -> bool:
    with suppress(OSError):  # as for a download, which has no description
        if (held := try_lock(item.path / DESCRIPTION, create=False)) is None:
            return True
        held.release()
        return not held.is_enforced
    return False


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
