"""The cache of work derived from input files, keyed by their content and the settings."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jagline import __version__
from jagline.formats._input_file import read_options
from jagline.formats._paths import Paths, list_files
from jagline.remote._cache import Cache
from jagline.remote._cache import cache_folder as cache_folder  # public, in `jagline.formats`
from jagline.remote._objects import Object
from jagline.util._errors import JaglineError
from jagline.util._files import checksum, explaining_os_errors
from jagline.util._messages import Notice, one_command, recording_notices, say_again

_READERS_VERSION = 3  # raised when the same files come to give other rows or other notices


def cached(paths: Paths, settings: Mapping[str, Any], build: Callable[[Path], object], *, what: str) -> Path:
    """The folder for the content of `paths` and these `settings`, made by `build` if it is absent or damaged.

    What `build` tells the user through `say` is said again whenever the folder is used, so that a warning comes on
    every run. Lines such as "packing train.csv" go through `say_progress`, and are not.

    Args:
        settings: JSON values that, with the files' content, decide the result.
        build: Fills the empty folder that it is given. The folder is moved once it is complete, so keep no path
            into it. Of several jobs that want one entry, one builds it and the others wait.
        what: A description for `jagline cache list`.
    """
    listed, built = list_files(paths), False
    files = [file for each in listed for file in (each.file, each.query) if file]
    with explaining_os_errors("read the input"):
        stamps = _stamps(files)
        contents = [(content_id(file), parts, *([content_id(query)] if query else [])) for file, parts, query in listed]
    identity = [__version__, _READERS_VERSION, contents, settings, read_options()]

    def fill(content: Path) -> dict[str, Any]:
        nonlocal built
        with one_command(), recording_notices() as notices:
            build(content)
        if _stamps(files) != stamps:
            raise JaglineError(f"the input of {what} changed while it was read; try again when it is whole")
        built = True
        return {"notices": notices}

    content, description = Cache().entry(identity, what, fill)
    if not built:
        say_again(Notice(*notice) for notice in description["notices"])
    return content


def content_id(file: Path | Object) -> str:
    if isinstance(file, Object):  # known by its version, so that input that was packed before is not downloaded
        return f"{file.url} {file.size} {file.version}"
    with explaining_os_errors(f"read {file}"):
        return checksum(file)


def _stamps(files: list[Path | Object]) -> list[tuple[int, int]]:
    return [
        (status.st_size, status.st_mtime_ns) for status in (file.stat() for file in files if isinstance(file, Path))
    ]
