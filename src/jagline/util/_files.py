"""Safe writing: locks, the rule for what may be replaced, and atomic replacement of files and folders."""

import ctypes
import errno
import fcntl
import json
import math
import os
import secrets
import shutil
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import xxhash

from jagline.util._errors import JaglineError
from jagline.util._messages import say, setting

# --- Locks on files. The system drops one when its holder dies, so a killed job never blocks the next.

LOCK_SECONDS = 2.0  # how long to wait for a job that was just killed to let go

_POLL_SECONDS = 0.02
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Lock:
    """A held lock, until `release`, the end of a `with` block, or the end of its process.

    Attributes:
        is_enforced: False on a file system that has no locks, where it keeps nobody out.
    """

    def __init__(self, descriptor: int, *, is_enforced: bool) -> None:
        self._file, self.is_enforced = os.fdopen(descriptor, "rb", buffering=0), is_enforced
        _held.add(self)

    def release(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def try_lock(path: Path, *, seconds: float = 0.0, shared: bool = False, create: bool = True) -> Lock | None:
    """Take the lock, or return None if another holds it for `seconds`. Without `create`, the file must exist."""
    flags, deadline = (os.O_RDONLY if shared else os.O_RDWR) | (os.O_CREAT if create else 0), time.monotonic() + seconds
    while True:
        descriptor = os.open(path, flags, 0o666)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), path.stat()):  # its last holder may have removed it
                return Lock(descriptor, is_enforced=True)
        except (BlockingIOError, FileNotFoundError):
            pass
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                _warn_of_no_locks(os.fstat(descriptor).st_dev)
                return Lock(descriptor, is_enforced=False)
            os.close(descriptor)
            raise
        os.close(descriptor)
        if time.monotonic() >= deadline:
            return None
        time.sleep(_POLL_SECONDS)


def lock(path: Path) -> Lock:
    """Take the lock, waiting as long as needed."""
    held = try_lock(path, seconds=math.inf)
    assert held is not None
    return held


@cache
def _warn_of_no_locks(file_system: int) -> None:
    say("warning: a file system in use has no locks (flock), so nothing keeps two jobs there from using one folder")


def _leave_locks_to_the_parent() -> None:
    """Release the locks in a forked child, which would otherwise keep them after its parent was killed."""
    for held in list(_held):
        held.release()


_held: weakref.WeakSet[Lock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_locks_to_the_parent)


# --- The rule for writing.
#
# jagline removes or replaces only what it can show that it made, or a file that the user named as the output; and never
# an input of the running command.

_LITTER = (".DS_Store", "Thumbs.db")  # file managers leave these wherever they look
_START_BYTES = 4096

# The running command's inputs, by their own identities and those of the folders around them.
_inputs: ContextVar[dict[object, Path | str] | None] = ContextVar("inputs", default=None)


def guarding_inputs() -> AbstractContextManager[None]:
    """In the block, files that were passed to `note_input` cannot be replaced or removed."""
    return setting(_inputs, dict(_inputs.get() or {}))


def note_input(place: Path | str) -> None:
    """Protect an input, given as a local path or as a URL string."""
    # A folder is listed many times, and resolving each of its files again would double the cost.
    if (inputs := _inputs.get()) is not None and next(_identities(place := _local_if_possible(place))) not in inputs:
        place = place.resolve() if isinstance(place, Path) else place
        for identity in takewhile(lambda each: each and each not in inputs, _identities(place)):
            inputs[identity] = place


def refuse_input(place: Path | str) -> None:
    """Raise if replacing or removing a local path, or a URL given as text, would destroy an input."""
    found = (_inputs.get() or {}).get(identity := next(_identities(_local_if_possible(place))))
    if found is not None and identity in _identities(found):  # unless it was temporary, and its inode is used again
        raise JaglineError(f"writing {place} would destroy {found}, which is an input; choose another output")


def _identities(place: Path | str) -> Iterator[object]:
    """What identifies a place, and then each folder around it: its URL, or its device and inode if it exists."""
    if isinstance(place, str):
        yield from (place.rsplit("/", level)[0] for level in range(place.count("/") + 1))
        return
    for path in chain([place], place.parents):
        try:
            status = os.stat(path)  # noqa: PTH116 - pathlib is slow for a hundred thousand input files
            yield status.st_dev, status.st_ino
        except OSError:
            yield None


def refuse_strangers(folder: Path | str, names: Iterable[str], is_own: Callable[[str], bool], whole: str) -> None:
    """Raise if a folder that is to be replaced holds a file that `is_own` does not know by its relative path."""
    for name in names:
        if not is_own(name) and Path(name).name not in _LITTER:
            raise JaglineError(f"{folder}/{name} is no part of the {whole} there, and would be lost; move it first")


def is_own_file(path: Path, signature: bytes) -> bool:
    """Whether a file is safe to replace: it is absent, blank, or has jagline's signature near its start."""
    try:
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
    except FileNotFoundError:
        return not path.is_symlink()
    except OSError:
        return False
    return signature in start or (not start.strip(b"\0") and path.stat().st_size == len(start))


def refuse_foreign_file(path: Path, signature: bytes) -> None:
    if not is_own_file(path, signature):
        raise JaglineError(f"{path} is not one that jagline wrote, and would be lost; move or remove it first")


def files_in(folder: Path) -> list[str]:
    """All files and links below a folder, by their relative path."""
    found = []
    for parent, folders, files in os.walk(folder):  # which, unlike rglob, passes over a folder that goes meanwhile
        links = [name for name in folders if Path(parent, name).is_symlink()]
        found += [Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links)]
    return sorted(found)


def _local_if_possible(place: Path | str) -> Path | str:
    is_file_url = isinstance(place, str) and place.startswith("file://")
    return Path(unquote(str(place).removeprefix("file://"))) if is_file_url else place


# --- Atomic writing: a kill or a full disk leaves the old version or the new one, never a part.

PathLike = str | os.PathLike[str]

JSON_SIGNATURE = b'"jagline-'

_SYNC_FILE_RANGE_WRITE, _AT_FDCWD, _RENAME_EXCHANGE = 2, -100, 2  # Linux's constants
_SCRATCH = ".jagline-{}.partial"
_IN_USE, _RETIRED = ".lock", ".retired"  # in a scratch folder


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


def check_files(folder: Path, checksums: Mapping[str, str | None], remedy: str) -> None:
    """Raise if a file is missing or changed. Files whose checksum is None are skipped."""
    for name, digest in checksums.items():
        if digest is not None and not (folder / name).is_file():
            raise JaglineError(f"{folder / name} is missing; {remedy}")
        with explaining_os_errors(f"read {folder / name}"):
            if digest is not None and checksum(folder / name) != digest:
                raise JaglineError(f"{folder / name} is damaged: it does not match its checksum; {remedy}")


@contextmanager
def explaining_os_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JaglineError(f"cannot {action}: {error.strerror or error}") from error


@contextmanager
def scratch_folder(parent: Path, action: str) -> Iterator[Path]:
    """A hidden folder that no other writer shares. It is locked while in use, so `sweep` can tell an abandoned one."""
    with explaining_os_errors(action):
        parent.mkdir(parents=True, exist_ok=True)
        sweep(parent)
        held = None
        while held is None:  # another's sweep may take the folder before it is locked
            (folder := parent / _SCRATCH.format(secrets.token_hex(8))).mkdir()
            with suppress(FileNotFoundError):
                held = try_lock(folder / _IN_USE)
    owner = os.getpid()
    try:
        yield folder
    finally:
        if os.getpid() == owner:  # a forked child, such as a server's worker, leaves the folder to its parent
            _discard(folder)
            held.release()
            shutil.rmtree(folder, ignore_errors=True)  # NFS keeps a removed file for as long as it is open


def is_scratch(path: Path) -> bool:
    """Whether a path lies in a `scratch_folder`, and so goes with it."""
    return any(folder.match(_SCRATCH.format("*")) for folder in path.parents)


def sweep(parent: Path) -> None:
    """Remove the scratch folders that killed writers left."""
    for folder in parent.glob(_SCRATCH.format("[0-9a-f]" * 16)):
        with suppress(OSError):
            if held := try_lock(folder / _IN_USE):
                with held:
                    if held.is_enforced:
                        _discard(folder)


def _discard(scratch: Path) -> None:
    with suppress(OSError):  # if the old version cannot be put back, it stays here
        for old in scratch.glob(f"{_RETIRED}/*"):
            if not (scratch.parent / old.name).exists():  # its writer stopped between the two renames
                old.rename(scratch.parent / old.name)
        shutil.rmtree(scratch)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which takes the place of one of jagline's own files if the block succeeds."""
    refuse_input(path)
    with scratch_folder(path.parent, f"write {path}") as scratch, explaining_os_errors(f"write {path}"):
        yield (partial := scratch / f"new{path.suffix}")
        sync(partial)
        refuse_input(path)  # the block may have opened more inputs
        partial.replace(path)


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """`replacing`, for a file that the user named. As with a shell's `>`, a link is followed and the mode is kept."""
    check_output_file(path)
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    with replacing(target) as partial:
        yield partial
        with suppress(FileNotFoundError, PermissionError):  # only root may give a file away
            old = target.stat()
            partial.chmod(old.st_mode & 0o777)
            os.chown(partial, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)


def check_output_file(path: Path) -> None:
    """Raise now what `output_file` would raise after the work."""
    refuse_input(path)
    with explaining_os_errors(f"write {path}"), suppress(FileNotFoundError):
        path.stat()
        if not path.is_file():
            raise JaglineError(f"cannot write {path}: it is a folder, a pipe or a device; name a file")
        if not os.access(path, os.W_OK):
            raise JaglineError(f"cannot write {path}: it is read-only; make it writable, or choose another name")


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` if the block succeeds.

    The caller checks that what is at `path` is jagline's, before the block and at its end.
    """
    path, action = Path(os.path.realpath(path)), f"write {path}"
    if path.exists() and path.samefile("."):
        raise JaglineError(f"{path} is the current folder, which would be replaced under you; name a folder in it")
    refuse_input(path)
    with _sole_writer(path), scratch_folder(path.parent, action) as scratch:
        with explaining_os_errors(action):
            (staging := scratch / "new").mkdir()
        yield staging
        refuse_input(path)
        with explaining_os_errors(action):
            sync(staging)
            if path.exists():
                shutil.copymode(path, staging)
                _swap_in(staging, path)
            else:
                staging.rename(path)
            sync(path.parent)


def _swap_in(staging: Path, path: Path) -> None:
    """Replace a folder. Linux does it in one step on most file systems; elsewhere it is absent for a moment."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None or renameat2(_AT_FDCWD, bytes(staging), _AT_FDCWD, bytes(path), _RENAME_EXCHANGE):
        (staging.parent / _RETIRED).mkdir()
        path.rename(staging.parent / _RETIRED / path.name)
        staging.rename(path)


@contextmanager
def _sole_writer(path: Path) -> Iterator[None]:
    marker = path.with_name(f".{path.name}.writing")
    with explaining_os_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        if (held := try_lock(marker)) is None:
            raise JaglineError(f"another process is writing {path}; wait for it, or choose another path")
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                if not marker.stat().st_size:
                    marker.unlink()


def remove_folder(path: Path) -> None:
    """Remove one of jagline's own folders. It is renamed first, so that a kill cannot leave half of it in place."""
    refuse_input(path)
    with scratch_folder(path.parent, f"remove {path}") as scratch:
        path.rename(scratch / "removed")


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Remove jagline's own files below a folder, in this order, and the folders that this empties."""
    for name in (names := list(names)):
        refuse_input(folder / name)
    for name in names:
        (folder / name).unlink(missing_ok=True)
    remove_empty_folders(folder, names)


def remove_empty_folders(folder: Path, names: Iterable[str]) -> None:
    """Remove the folders below `folder` that held these files and are now empty."""
    for parent in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (folder / parent).rmdir()


def link_or_copy(source: PathLike, target: PathLike) -> None:
    """Give a file that is never changed in place a second name, without a copy where the file system allows."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def write_json(path: Path, content: Any) -> None:
    """Write JSON atomically. A file in one of jagline's formats never replaces a file of the user's."""
    if isinstance(content, Mapping) and str(content.get("format")).startswith("jagline-"):
        refuse_foreign_file(path, JSON_SIGNATURE)
    with replacing(path) as partial:
        dump_json(partial, content)


def json_safe(value: Any) -> Any:
    """The value as JSON: numpy's and torch's numbers become Python's, and non-finite numbers become null."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, list):
        return list(map(json_safe, value))
    if isinstance(value, (dict, Mapping)):  # asking for dict first is faster
        return {str(key): json_safe(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return json_safe(value.tolist())
    return json_safe(list(value)) if isinstance(value, Iterable) and not isinstance(value, bytes) else str(value)


def dump_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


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
    """A file was written by a later jagline. Unlike a damaged file, it must never be skipped or replaced."""
