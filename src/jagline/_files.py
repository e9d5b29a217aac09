"""Writing files and folders so that a kill or a full disk leaves the old version or the new one, never a part."""

import ctypes
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import xxhash

from jagline._errors import JaglineError

PathLike = str | os.PathLike[str]

_SYNC_FILE_RANGE_WRITE = 2


def start_syncing(descriptor: int) -> None:
    """On Linux, let the disk begin on what is written so far, so that `sync` has little left to wait for."""
    if (sync_file_range := getattr(ctypes.CDLL(None), "sync_file_range", None)) is not None:
        sync_file_range(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    """The file's XXH3-128, as `xxhsum -H2` prints it."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


@contextmanager
def explaining_os_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JaglineError(f"cannot {action}: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which takes the place of `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with explaining_os_errors(f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)
            yield partial
            sync(partial)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` if the block succeeds.

    The staging name is fixed, so the next writer clears what a killed one left. A lock keeps two writers apart.
    """
    path = path.resolve()
    if path.exists() and path.samefile("."):
        raise JaglineError(f"{path} is the current folder, which would be replaced under you; name a folder in it")
    staging, retired, lock_file = (path.with_name(f".{path.name}.{end}") for end in ("partial", "old", "writing"))
    lock = filelock.FileLock(lock_file)
    with explaining_os_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise JaglineError(f"another process is writing {path}; wait for it, or choose another path") from None
    try:
        with explaining_os_errors(f"write {path}"):
            if retired.exists() and not path.exists():  # a writer was killed between the two renames below
                retired.rename(path)
            for leftover in (staging, retired):
                shutil.rmtree(leftover, ignore_errors=True)
            staging.mkdir()
        yield staging
        with explaining_os_errors(f"write {path}"):
            sync(staging)
            if path.exists():
                path.rename(retired)
            staging.rename(path)
            sync(path.parent)
        shutil.rmtree(retired, ignore_errors=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        lock_file.unlink(missing_ok=True)
        lock.release()


def link_or_copy(source: PathLike, target: PathLike) -> None:
    """Give a file that is never changed in place a second name, without a copy where the file system allows."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def write_json(path: Path, content: Any) -> None:
    """Write the whole file, or leave it as it was."""
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def read_versioned(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read a JSON file that says `"format": "jagline-KIND"`, refusing a version newer than `version`."""
    with explaining_os_errors(f"read {path}"):
        raw = path.read_bytes()
    try:
        content = json.loads(raw)
    except ValueError as error:
        raise JaglineError(f"{path} is damaged: {error}") from error
    ours = isinstance(content, dict) and content.get("format") == f"jagline-{kind}"
    if not ours or not isinstance(content.get("version"), int):
        raise JaglineError(f"{path} does not describe a jagline {kind}")
    require_version(path, kind, content["version"], version)
    return content


def require_version(path: PathLike, kind: str, found: int, newest: int) -> None:
    """Refuse, by name, a format version that is newer than this release knows."""
    if found > newest:
        raise NewerFormatError(
            f"{path} has {kind} format version {found}, and this jagline reads up to version {newest}; upgrade jagline"
        )


def seal(content: dict[str, Any]) -> dict[str, Any]:
    """`content` with a checksum of itself, so that an edit to the JSON file is noticed."""
    body = {key: value for key, value in content.items() if key != "checksum"}
    canonical = json.dumps(json.loads(json.dumps(body)), sort_keys=True)
    return body | {"checksum": xxhash.xxh3_128_hexdigest(canonical.encode())}


def read_sealed(path: Path, kind: str, version: int) -> dict[str, Any]:
    content = read_versioned(path, kind, version)
    if seal(content)["checksum"] != content.get("checksum"):
        raise JaglineError(f"{path} is damaged: it was changed after it was written")
    return content


class NewerFormatError(JaglineError):
    """Written by a later jagline. Unlike a damaged file, it must never be passed over or replaced."""
