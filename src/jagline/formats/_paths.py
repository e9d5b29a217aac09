"""Files, folders and globs to a list of files, in an order that does not depend on the file system."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from jagline._errors import JaglineError
from jagline._files import PathLike, explaining_os_errors
from jagline._ownership import note_input
from jagline.formats._remote_paths import objects_at
from jagline.remote._location import as_url
from jagline.remote._objects import Object

Paths = PathLike | Iterable[PathLike]

_NOT_DATA = re.compile(r"\.[^.].*|_SUCCESS|__MACOSX|Thumbs\.db|desktop\.ini|(?i:(readme|licen[cs]e)(\.\w+)?)")


def is_data(relative_path: str) -> bool:
    """Whether a file found in a folder or an archive is read. Hidden files, markers and READMEs are not."""
    return not any(_NOT_DATA.fullmatch(part) for part in relative_path.split("/"))


def expand(paths: Paths) -> list[Path | Object]:
    """The paths in the order given; within a folder or a glob by name, with `part-2` before `part-10`."""
    given = [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
    if not given:
        raise JaglineError("no input files were given")
    files: list[Path | Object] = []
    for path in (os.fspath(path) for path in given):
        with explaining_os_errors(f"read {path}"):
            url = as_url(path)
            found = _remote_files(url) if url else [file for match in _matches(path) for file in _files_at(match)]
        if not found:
            raise JaglineError(f"{path} holds no data files")
        files += found
    for file in files:
        note_input(file.url if isinstance(file, Object) else file)
    return files


def _remote_files(url: str) -> list[Object]:
    found = objects_at(url, is_data)
    return [found[place] for place in sorted(found, key=lambda place: list(map(natural_order, (place[0], *place[1]))))]


def _matches(path: str) -> list[Path]:
    if not path:
        raise JaglineError("an input path is empty; name a file, a folder or a glob")
    if Path(path).exists():
        return [Path(path)]
    pattern = os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises on an unknown user
    matches = sorted(map(Path, glob.glob(pattern, recursive=True)), key=natural_order)  # noqa: PTH207
    if not matches:
        raise JaglineError(f"no file matches {path}" if re.search(r"[*?\[]", path) else f"{path} does not exist")
    # `data/**` matches a folder and its files too, which must not be read twice.
    matched = set(matches)
    return [match for match in matches if matched.isdisjoint(match.parents)]


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        children = sorted((child for child in path.iterdir() if is_data(child.name)), key=natural_order)
        return [file for child in children for file in _files_at(child)]
    if not path.is_file():
        raise JaglineError(f"{path} is a pipe, a device or a broken link; input is read twice, so save it as a file")
    return [path]


def natural_order(path: PathLike) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(24), str(path)), str(path)
