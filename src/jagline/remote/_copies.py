"""Local copies of remote files and folders, and the folders in which uploads are prepared."""

import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from jagline.remote import _objects
from jagline.remote._cache import Cache, cache_folder, key_of
from jagline.remote._objects import WILDCARD, MissingError, Object, as_url, naming
from jagline.util._errors import JaglineError
from jagline.util._files import (
    LOCK_SECONDS,
    PathLike,
    checksum,
    explaining_os_errors,
    note_input,
    output_file,
    refuse_input,
    replacing,
    scratch_folder,
    sync,
)

T = TypeVar("T")

_TRANSFERS = 4


def in_parallel(transfer: Callable[[T], object], items: Iterable[T]) -> None:
    pool = ThreadPoolExecutor(_TRANSFERS, "jagline-transfer")
    try:
        list(pool.map(transfer, items))
    finally:
        pool.shutdown(cancel_futures=True)


def download_all(files: Mapping[str, Object], folder: Path) -> None:
    def download(name: str) -> None:
        with replacing(folder / name) as partial:
            _objects.download(files[name].url, partial)

    in_parallel(download, files)


def snapshot(url: str, listing: Callable[[], Mapping[str, Object]]) -> Path:
    """A folder of the listed files, which never changes: other versions of them make another folder."""
    with suppress(MissingError):  # a job that writes there removed a file after it was listed
        return _snapshot(url, listing())
    return _snapshot(url, listing())


def local_path(path: PathLike) -> Path:
    """A local path as it is, or a copy of a remote file or folder. A glob is left to `input_files`."""
    if (url := as_url(path)) is None or WILDCARD.search(url):
        return Path(path)
    if file := _objects.stat(url):
        return _snapshot(url.rpartition("/")[0], {file.name: file}) / file.name
    if files := _objects.files_under(url):
        return _snapshot(url, files)
    raise JaglineError(f"{url} does not exist")


def with_local_paths(options: Any) -> Any:
    """A dataclass of options, with a local copy for each of its paths that is a URL. The paths are inputs."""
    paths = {name: value for name, value in vars(options).items() if isinstance(value, Path)}
    for path in paths.values():
        note_input(as_url(path) or path)
    copies = {name: local_path(path) for name, path in paths.items() if as_url(path)}
    return replace(options, **copies) if copies else options


@contextmanager
def sole_writer(url: str) -> Iterator[None]:
    """Hold a URL against the other jobs that use this cache."""
    with Cache().locked(key_of(["writing", url]), seconds=LOCK_SECONDS) as held:
        if held is None:
            raise JaglineError(f"another job is writing {url}; wait for it, or choose another URL")
        yield


@contextmanager
def workspace(url: str) -> Iterator[Path]:
    """A path that does not exist yet, at which to prepare what is then uploaded to `url`."""
    refuse_input(url)
    with scratch_folder(cache_folder(), _writing(url)) as scratch, naming(url, scratch / "new"):
        yield scratch / "new"


@contextmanager
def output_at(place: PathLike) -> Iterator[Path]:
    """`output_file`, for a path or a URL."""
    if (url := as_url(place)) is None:
        with output_file(Path(place)) as partial:
            yield partial
        return
    with workspace(url) as partial, explaining_os_errors(_writing(url)):
        yield partial
        refuse_input(url)
        _objects.upload(partial, url)


def _writing(url: str) -> str:
    return f"write {url} through the cache (set JAGLINE_CACHE to use another folder)"


def _snapshot(url: str, files: Mapping[str, Object]) -> Path:
    def build(content: Path) -> dict[str, Any]:
        download_all(files, content)
        return {"url": url}

    versions = sorted((name, file.size, file.version) for name, file in files.items())
    return Cache().entry([url, versions], f"a copy of {url}", build)[0]


# --- Shards and raw files, downloaded into the cache as they are needed, or ahead of that.


@dataclass(frozen=True)
class Wanted:
    """A remote file to download, and the checksum that it must have if that is known."""

    source: Object
    checksum: str | None = None

    @property
    def name(self) -> str:
        """The file's name in the cache, which tells its size. Copies of a shard at several URLs share it."""
        identity = self.checksum or f"{self.source.url} {self.source.version}"
        return f"{xxhash.xxh3_128_hexdigest(identity.encode())}-{self.source.size}"


class Downloads:
    def __init__(self) -> None:
        self._cache = Cache()
        self.folder, self.limit = self._cache.downloads, self._cache.limit
        self._queue: deque[Wanted] = deque()
        self._threads: list[threading.Thread] = []

    def open(self, wanted: Wanted, opener: Callable[[Path], T]) -> T:
        """Call `opener` on the file in the cache, downloading it first if it is absent."""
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
        """Download these files in the background, in place of those asked for before."""
        self._queue = deque(wanted for wanted in files if not self.touch(wanted))
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for _ in range(min(len(self._queue), _TRANSFERS - len(self._threads))):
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
