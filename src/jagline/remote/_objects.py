"""URLs, and requests to object storage through fsspec, with retries. Every failure becomes a `JaglineError`."""

import os
import re
import secrets
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from jagline.remote._cache import description_of
from jagline.util._errors import JaglineError, import_extra, without_secrets
from jagline.util._files import PathLike
from jagline.util._messages import note, say

Location = Path | str  # a URL is text, and a local path never is

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
_SQUEEZED_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+):/(.+)")
WILDCARD = re.compile(r"[*?\[]")


def as_url(path: PathLike) -> str | None:
    """The URL that `path` spells, or None if it is local. pathlib makes `s3:/a` of `s3://a`, which is undone."""
    text = os.fspath(path)
    if _URL.match(text):
        return text.rstrip("/")
    if (squeezed := _SQUEEZED_URL.fullmatch(text)) and not os.path.isdir(f"{squeezed[1]}:"):  # noqa: PTH112
        scheme, rest = squeezed.groups()
        return (f"file:///{rest}" if scheme == "file" else f"{scheme}://{rest}").rstrip("/")
    return None


def locate(place: PathLike) -> Location:
    """Where a store or a run is, from what a user gave.

    That may be the `.path` of a remote one, which is a copy in the cache. Its entry's description has the URL.
    """
    path = Path(place).absolute()
    return as_url(place) or description_of(path).get("url") or path


@contextmanager
def naming(url: str, copy: Path) -> Iterator[None]:
    """Errors in the block speak of a URL, and not of its local copy."""
    try:
        yield
    except JaglineError as error:
        error.args = (str(error).replace(str(copy), url),)
        raise


# --- Requests.

T = TypeVar("T")

_RETRY_SECONDS = 120.0
_QUIET_ATTEMPTS = 4
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")
# botocore's and aiohttp's errors of a broken connection, by name, since neither need be installed.
_BROKEN_CONNECTION = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "FlexibleChecksumError",
    "HTTPClientError",
    "IncompleteReadError",
    "ResponseParserError",
    "TimeoutError",
}
_LEFTOVER = re.compile(r"(^|/)\.[^/]*\.(partial|old|writing)(/|$)")
_S3_PARTS_AT_ONCE = 2  # of one file. Each is held in memory, and several files move at a time.
_UNKNOWN_VERSION = uuid.uuid4().hex  # so that no other process trusts a copy of a file that tells no version


class MissingError(JaglineError):
    """There is no such object or bucket."""


@dataclass(frozen=True)
class Object:
    url: str
    size: int
    version: str
    """Changes with the content: an ETag, or else a time."""

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def stat(url: str) -> Object | None:
    """The file at `url`, or None if there is a folder or nothing."""
    with suppress(MissingError):
        info = _request("read", url, lambda system, path: system.info(path))
        if info["type"] == "file":
            return _described(url, info)
    return None


def files_under(url: str) -> dict[str, Object]:
    """The files below a folder at any depth, by their path in it."""

    def find(system: Any, path: str) -> dict[str, Object]:
        prefix = path.rstrip("/") + "/"
        found = {
            name.removeprefix(prefix): info
            for name, info in system.find(path, detail=True).items()
            if name.startswith(prefix) and info["type"] == "file" and not name.endswith("/")
        }
        return {name: _described(f"{url}/{name}", info) for name, info in found.items()}

    try:
        files = _request("list", url, find)
    except MissingError:
        return {}
    for name in files:
        if {"", ".", ".."} & set(name.split("/")):
            raise JaglineError(f"{url} holds an object named {name!r}, which no file can be named; rename or remove it")
    return files


def read(url: str) -> bytes | None:
    """The content of a small file, or None if there is none."""
    return _request("read", url, lambda system, path: system.cat_file(path)) if stat(url) else None


def download(url: str, target: Path) -> None:
    _request("download", url, lambda system, path: system.get_file(path, str(target)))


def upload(source: Path, url: str) -> None:
    """The object appears whole or not at all."""
    _create(url, lambda system, path: system.put_file(str(source), path))


def copy(source: str, url: str, local_copy: Path) -> None:
    """`upload`, of a file that is also at the URL `source`, without sending it if the storage can copy."""

    def write(system: Any, path: str) -> None:
        try:
            system.cp_file(_file_system(source)[1], path)
        except (NotImplementedError, FileNotFoundError):
            system.put_file(str(local_copy), path)

    _create(url, write)


def move(source: str, url: str) -> None:
    """Within one storage. It is a copy and then a deletion, so that either can be tried again."""

    def write(system: Any, path: str) -> None:
        try:
            system.cp_file(_file_system(source)[1], path)
        except NotImplementedError:  # as over SFTP and FTP, which can rename
            system.mv(_file_system(source)[1], path)

    _create(url, write)
    delete(source)


def _create(url: str, write: Callable[[Any, str], object]) -> None:
    def create(system: Any, path: str) -> None:
        if system.async_impl:  # object stores, which have no folders, and show an object once it is whole
            write(system, path)
            return
        folder = path.rpartition("/")[0]
        system.makedirs(folder, exist_ok=True)
        write(system, partial := f"{folder}/.jagline-{secrets.token_hex(8)}.partial")
        system.mv(partial, path)

    _request("write", url, create)


def is_leftover(name: str) -> bool:
    """Whether a file's path is that of a write that is under way, or was cut short."""
    return bool(_LEFTOVER.search(name))


def delete(url: str) -> None:
    with suppress(MissingError):
        _request("delete", url, lambda system, path: system.rm_file(path))


def _described(url: str, info: dict[str, Any]) -> Object:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), _UNKNOWN_VERSION)
    return Object(url, info["size"] or 0, str(version.timestamp() if isinstance(version, datetime) else version))


def _request(verb: str, url: str, call: Callable[[Any, str], T]) -> T:
    system, path = _file_system(url)
    tenacity = import_extra("tenacity", "s3")

    def report(state: Any) -> None:
        tell = say if state.attempt_number == _QUIET_ATTEMPTS else note
        tell(f"could not {verb} {url} ({_reason(state.outcome.exception())}); trying again")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=tenacity.wait_random_exponential(multiplier=0.1, max=15),
        # One long transfer may use up the time by itself.
        stop=tenacity.stop_after_delay(_retry_seconds()) & tenacity.stop_after_attempt(3),
        before_sleep=report,
        reraise=True,
    )
    try:
        return retrying(call, system, path)
    except Exception as error:  # each file system has errors of its own
        message = f"cannot {verb} {url}: {_reason(error)}"
        cause = error if without_secrets(url) == url else None  # a traceback would show its text
        if _is_transient(error):
            attempts = retrying.statistics["attempt_number"]
            message += f" ({attempts} attempts). Check the connection, or raise JAGLINE_RETRY_SECONDS"
        elif isinstance(error, (FileNotFoundError, NotADirectoryError)):
            raise MissingError(f"{message}; check the URL, and that its bucket exists") from cause
        elif isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            message += "; check your credentials, and what they allow"
        raise JaglineError(message) from cause


def _file_system(url: str) -> tuple[Any, str]:
    fsspec = import_extra("fsspec", "s3")
    options: dict[str, Any] = {}
    if url.startswith(("s3://", "s3a://")):
        import_extra("s3fs", "s3")
        options["max_concurrency"] = _S3_PARTS_AT_ONCE
    try:
        # Other machines change what is there, so no listing is kept. Some file systems pass this option on, and fail.
        if fsspec.get_filesystem_class(url.partition(":")[0]).async_impl:
            return fsspec.url_to_fs(url, use_listings_cache=False, **options)
        system, path = fsspec.url_to_fs(url)
        system.invalidate_cache()
        return system, path
    except (ImportError, ValueError, OSError) as error:
        raise JaglineError(f"cannot use {url}: {error}") from error


def _is_transient(error: BaseException | None) -> bool:
    while error is not None:
        status = getattr(error, "status", None) or getattr(error, "code", None)
        if isinstance(response := getattr(error, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if status in (408, 429, 500, 502, 503, 504):
            return True
        if any(kind.__name__ in _BROKEN_CONNECTION for kind in type(error).__mro__):
            return True
        error = error.__cause__
    return False


def _reason(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _retry_seconds() -> float:
    text = os.environ.get("JAGLINE_RETRY_SECONDS")
    try:
        return float(text or _RETRY_SECONDS)
    except ValueError:
        raise JaglineError(f"JAGLINE_RETRY_SECONDS must be a number of seconds, not {text!r}") from None
