"""Files, folders and globs to a list of files, in an order that does not depend on the file system."""

import glob
import os
import re
from collections.abc import Iterable
from itertools import chain, dropwhile
from pathlib import Path, PurePath
from typing import NamedTuple

from jagline.formats._partitions import (
    WRITER_FILES,
    Parts,
    partition_folders,
    refuse_versioned,
    table_files,
    table_root,
)
from jagline.formats._remote_paths import objects_at
from jagline.remote._location import as_url
from jagline.remote._objects import Object
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike, explaining_os_errors, note_input
from jagline.util._messages import say_once

Paths = PathLike | Iterable[PathLike]

_NOT_DATA = re.compile(r"\.[^.].*|__MACOSX|Thumbs\.db|desktop\.ini|(?i:(readme|licen[cs]e)(\.\w+)?)")
_VERSIONED_SUFFIXES = (".parquet", ".orc", ".avro")
_ONE_FILE = ("",)  # the parts of a file that was named itself, whose name never keeps it from being read
_WILDCARD = re.compile(r"[*?\[]")


class Listed(NamedTuple):
    file: Path | Object
    partitions: Parts
    """Its folders such as `shop=north`, beneath the folder that was given or from a glob's first wildcard."""


def is_data(relative_path: str) -> bool:
    """Whether a file found in a folder or an archive is read. Hidden files, markers and READMEs are not."""
    return not any(_NOT_DATA.fullmatch(part) or WRITER_FILES.fullmatch(part) for part in relative_path.split("/"))


def expand(paths: Paths) -> list[Path | Object]:
    """As `list_files`, without the partitions."""
    return [file for file, _ in list_files(paths)]


def list_files(paths: Paths) -> list[Listed]:
    """The paths in the order given; within a folder or a glob by name, with `part-2` before `part-10`."""
    given = [os.fspath(path) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)]
    if not given:
        raise JaglineError("no input files were given")
    # A shell turns `clicks/*` into the partitions and the writer's files.
    given = [path for path in given if not WRITER_FILES.fullmatch(PurePath(path).name)] or given
    files: list[Listed] = []
    for path in given:
        with explaining_os_errors(f"read {path}"):
            found = _remote_files(url) if (url := as_url(path)) else _local_files(path)
        # A glob such as `_*.parquet` asks for the names that are otherwise passed over.
        is_asked_for = any(part.startswith("_") for part in _from_wildcard(path))
        kept = set(found) if is_asked_for else table_files(list(found))
        if not kept:
            raise JaglineError(f"{path} holds no data files")
        files += [Listed(file, partition_folders(parts[:-1])) for parts, file in found.items() if parts in kept]
    for file, _ in files:
        note_input(file.url if isinstance(file, Object) else file)
    _tell_of_unread_partitions(given)
    return files


def _tell_of_unread_partitions(given: list[str]) -> None:
    named = {partition_folders(PurePath(path).parts) for path in given if not _WILDCARD.search(path)}
    if len(named) > 1 and all(named):
        differing = next(
            (one for one, other in zip(min(named), max(named), strict=False) if one != other), max(named)[-1]
        )
        say_once(
            f"folders such as {differing} in the paths give no column; for that, name the folder above them, "
            "or put a glob in quotes",
            topic="partitions",
        )


def _from_wildcard(path: str) -> Parts:
    return tuple(dropwhile(lambda part: not _WILDCARD.search(part), PurePath(path).parts))


def _remote_files(url: str) -> dict[Parts, Path | Object]:
    found = objects_at(url, is_data)
    files: dict[Parts, Path | Object] = {}
    for match, inside in sorted(found, key=lambda place: list(map(natural_order, (place[0], *place[1])))):
        parts = inside if match == url else (*filter(None, match.split("/")), *inside)
        files[parts or _ONE_FILE] = found[match, inside]
    return files


def _local_files(path: str) -> dict[Parts, Path | Object]:
    if not path:
        raise JaglineError("an input path is empty; name a file, a folder or a glob")
    if Path(path).exists():
        matches, depth = [Path(path)], len(Path(path).parts)
    else:
        pattern = os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises on an unknown user
        matches, depth = _matches(pattern), len(Path(pattern).parts) - len(_from_wildcard(pattern))
    if not matches:
        raise JaglineError(f"no file matches {path}" if _WILDCARD.search(path) else f"{path} does not exist")
    files = [file for match in matches for file in _files_at(match)]
    # A glob or a partition may name only some files of a versioned table, so its log is looked for above them.
    for folder in {table_root(str(file.absolute().parent)) for file in files if file.suffix in _VERSIONED_SUFFIXES}:
        root = Path(folder).parent if Path(folder).name == "data" else Path(folder)  # Iceberg's files lie in `data`
        refuse_versioned(root, chain(Path(folder).glob("_delta_log"), root.glob("metadata/*.metadata.json")))
        refuse_versioned(folder, Path(folder).glob(".hoodie*"))
    return {file.parts[depth:] or _ONE_FILE: file for file in files}


def _matches(pattern: str) -> list[Path]:
    matches = sorted(map(Path, glob.glob(pattern, recursive=True)), key=natural_order)  # noqa: PTH207
    # `data/**` matches a folder and its files too, which must not be read twice.
    matched = set(matches)
    return [match for match in matches if matched.isdisjoint(match.parents)]


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        children = sorted(path.iterdir(), key=natural_order)
        refuse_versioned(path, (child.name for child in children))
        return [file for child in children if is_data(child.name) for file in _files_at(child)]
    if not path.is_file():
        raise JaglineError(f"{path} is a pipe, a device or a broken link; input is read twice, so save it as a file")
    return [path]


def natural_order(path: PathLike) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(24), str(path)), str(path)
