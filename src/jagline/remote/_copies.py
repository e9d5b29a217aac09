"""Local folders that stand for remote ones. Each is `remote/KEY/content` in the cache, beside a file with its URL."""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import filelock
import xxhash

from jagline._cache_folder import cache_folder
from jagline._errors import JaglineError
from jagline._files import PathLike, explaining_os_errors, replacing, staged_folder
from jagline.remote import _objects
from jagline.remote._objects import MissingError, Object
from jagline.remote._urls import CONTENT, KEY, ORIGIN, WILDCARD, as_url, naming_urls, origin_of

T = TypeVar("T")

_TRANSFERS = 4
_LOCK_SECONDS = 2.0  # a job that was just killed may take a moment to let go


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


@contextmanager
def workspace(url: str, *, keep: bool) -> Iterator[Path]:
    """The folder in which this machine prepares what it writes to `url`, held against its other jobs."""
    home = _home("writing", url)
    with explaining_os_errors(f"write {url} through {home.parent} (set JAGLINE_CACHE to use another folder)"):
        lock = _lock(home)
        try:
            lock.acquire(timeout=_LOCK_SECONDS)
        except filelock.Timeout:
            raise JaglineError(f"another job is writing {url}; wait for it, or choose another URL") from None
        if not keep:
            shutil.rmtree(home, ignore_errors=True)
        (home / CONTENT).mkdir(parents=True, exist_ok=True)
        (home / ORIGIN).write_text(url, encoding="utf-8")
    try:
        with naming_urls():
            yield home / CONTENT if keep else home / CONTENT / "new"
    finally:
        if not keep:
            shutil.rmtree(home, ignore_errors=True)
        lock.release()


def local_copies() -> dict[Path, str]:
    """Each folder of the cache that stands for a URL."""
    found = {folder.parent: origin_of(folder) for folder in cache_folder().glob(f"remote/*/{CONTENT}")}
    return {home: url for home, url in found.items() if url}


def with_local_paths(options: Any) -> Any:
    """A dataclass of options, with a local copy for each of its paths that is a URL."""
    paths = {name: value for name, value in vars(options).items() if isinstance(value, Path) and as_url(value)}
    return replace(options, **{name: local_path(path) for name, path in paths.items()}) if paths else options


def clear_copies() -> int:
    """Remove the folders that no job is writing, and return the bytes freed."""
    freed = 0
    for home in sorted(cache_folder().glob("remote/*")):
        if name := re.fullmatch(rf"\.?({KEY})(\.partial|\.old)?", home.name):
            with suppress(filelock.Timeout), _lock(home.with_name(name[1])).acquire(timeout=0):
                freed += sum(path.stat().st_size for path in home.rglob("*") if path.is_file())
                # Renamed first, so that a kill halfway cannot leave what looks like a whole copy.
                shutil.rmtree(home if name[2] else home.rename(home.with_name(f".{home.name}.old")))
    return freed


def _snapshot(url: str, files: Mapping[str, Object]) -> Path:
    home = _home(url, sorted((name, file.size, file.version) for name, file in files.items()))
    with explaining_os_errors(f"copy {url} to {home.parent} (set JAGLINE_CACHE to use another folder)"), _lock(home):
        if not (home / ORIGIN).exists():
            with staged_folder(home) as staging:
                (staging / ORIGIN).write_text(url, encoding="utf-8")
                download_all(files, staging / CONTENT)
    return home / CONTENT


def _home(*identity: object) -> Path:
    return cache_folder() / "remote" / xxhash.xxh3_128_hexdigest(json.dumps(identity).encode())


def _lock(home: Path) -> filelock.BaseFileLock:
    (home.parent / "locks").mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(home.parent / "locks" / home.name)
