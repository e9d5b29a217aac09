"""Where a run is kept. A job always works in a local folder; for a run in object storage, that is a mirror."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from jagline.remote import _objects
from jagline.remote._cache import Cache
from jagline.remote._copies import snapshot, sole_writer
from jagline.remote._location import as_url, locate, naming
from jagline.runs._layout import CONFIG
from jagline.runs._mirror import Mirror, files_for_readers
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike, explaining_os_errors, sweep
from jagline.util._locks import LOCK_SECONDS, try_lock


class RunStorage(Protocol):
    """A run's local folder, and how to make it durable. It is pickled to the workers."""

    @property
    def folder(self) -> Path: ...

    def push(self) -> None:
        """Once this returns, what is in the folder outlasts the job."""


@dataclass(frozen=True)
class LocalStorage:
    folder: Path

    def push(self) -> None:
        pass


@dataclass(frozen=True)
class RemoteStorage:
    folder: Path
    url: str

    def push(self) -> None:
        with explaining_os_errors(f"upload {self.folder}"):
            Mirror(self.url, self.folder).push()


@contextmanager
def claimed_run(out: PathLike) -> Iterator[RunStorage]:
    """Hold a run against other jobs. The system drops the lock when its process dies."""
    place = locate(out)
    with _mirrored(place) if isinstance(place, str) else _locked(place) as storage:
        yield storage


@contextmanager
def _locked(folder: Path) -> Iterator[RunStorage]:
    with explaining_os_errors(f"use {folder} as a run folder"):
        folder.mkdir(parents=True, exist_ok=True)
        if (held := try_lock(folder / ".lock", seconds=LOCK_SECONDS)) is None:
            raise JaglineError(f"another job is running in {folder}; wait for it, or choose another folder")
    with held:
        sweep(folder)
        yield LocalStorage(folder)


@contextmanager
def _mirrored(url: str) -> Iterator[RunStorage]:
    """Pulled at the start, and pushed once more at the end."""
    with sole_writer(url):
        cache = Cache()
        folder, _ = cache.entry(["mirror", url], f"the mirror of {url}", lambda _: {"url": url}, checked=False)
        storage = RemoteStorage(folder, url)
        Mirror(url, folder).pull()
        try:
            with naming(url, folder):
                yield storage
        except BaseException:
            if Mirror(url, folder).is_claimed:  # for the logs; a job that was refused changes nothing
                with suppress(JaglineError):
                    storage.push()
            raise
        else:
            storage.push()
        finally:
            with suppress(OSError):
                cache.count(folder.parent)


def readable_run(path: PathLike) -> Path:
    """A local run folder as it is, or a copy of what it takes to read and score a remote one."""
    url = as_url(path)
    return Path(path) if url is None else snapshot(url, lambda: files_for_readers(url))


def is_run(path: PathLike) -> bool:
    url = as_url(path)
    return _objects.stat(f"{url}/{CONFIG}") is not None if url else (Path(path) / CONFIG).is_file()
