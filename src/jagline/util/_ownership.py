"""The one rule for writing, which `_files.py` applies.

jagline removes or replaces only what it can show that it made, or a file that the user named as the output; and never
an input of the running command.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from urllib.parse import unquote

from jagline.util._errors import JaglineError

_LITTER = (".DS_Store", "Thumbs.db")  # file managers leave these wherever they look
_START_BYTES = 4096


class _Inputs:
    """Local files and the folders around them are known by device and inode, so their spelling does not matter."""

    def __init__(self, outer: "_Inputs | None") -> None:
        self.by_identity: dict[tuple[int, int], Path] = dict(outer.by_identity) if outer else {}
        self.urls: set[str] = set(outer.urls) if outer else set()


_inputs: ContextVar[_Inputs | None] = ContextVar("inputs", default=None)


@contextmanager
def guarding_inputs() -> Iterator[None]:
    """For the length of a command, what `note_input` is given cannot be replaced or removed."""
    token = _inputs.set(_Inputs(_inputs.get()))
    try:
        yield
    finally:
        _inputs.reset(token)


def note_input(place: Path | str) -> None:
    """A local path, or a URL as text."""
    if (inputs := _inputs.get()) is None:
        return
    if isinstance(place := _local_if_possible(place), str):
        inputs.urls.add(place)
        return
    path = place.resolve()
    for around in (path, *path.parents):
        if (identity := _identity(around)) is None or identity in inputs.by_identity:
            break
        inputs.by_identity[identity] = path


def refuse_input(place: Path | str) -> None:
    """Raise if replacing or removing a local path, or a URL given as text, would destroy an input."""
    if (inputs := _inputs.get()) is None:
        return
    found: Path | str | None
    if isinstance(local := _local_if_possible(place), str):
        found = next((url for url in inputs.urls if f"{url}/".startswith(f"{local}/")), None)
    else:
        found = inputs.by_identity.get(identity := _identity(local) or (0, 0))
        if found is not None and identity not in map(_identity, (found, *found.parents)):
            found = None  # it was a temporary file, and its inode is in use again
    if found is not None:
        raise JaglineError(f"writing {place} would destroy {found}, which is an input; choose another output")


def refuse_strangers(folder: Path | str, names: Iterable[str], is_own: Callable[[str], bool], whole: str) -> None:
    """Raise if a folder that is to be replaced holds a file that `is_own` does not know by its relative path."""
    for name in names:
        if not is_own(name) and Path(name).name not in _LITTER:
            raise JaglineError(f"{folder}/{name} is no part of the {whole} there, and would be lost; move it first")


def is_own_file(path: Path, signature: bytes) -> bool:
    """Whether a file is absent, has nothing left to lose, or has jagline's signature near its start."""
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


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116 - pathlib is slow for a hundred thousand input files
        return status.st_dev, status.st_ino
    return None
