"""Local copies of remote files and folders, and the room in which what is to be uploaded is prepared."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from jagline.remote import _objects
from jagline.remote._cache import Cache, cache_folder, key_of
from jagline.remote._location import WILDCARD, as_url, naming
from jagline.remote._objects import MissingError, Object
from jagline.util._errors import JaglineError
from jagline.util._files import (
    LOCK_SECONDS,
    PathLike,
    explaining_os_errors,
    note_input,
    output_file,
    refuse_input,
    replacing,
    scratch_folder,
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
