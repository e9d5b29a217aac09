"""A URL of a file, a folder or a glob to a list of objects."""

from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase

from jagline.formats._partitions import refuse_versioned, table_root
from jagline.remote._location import WILDCARD
from jagline.remote._objects import Object, files_under, stat
from jagline.util._errors import JaglineError


def objects_at(url: str, is_data: Callable[[str], bool]) -> dict[tuple[str, tuple[str, ...]], Object]:
    """The files that a local copy would give, each under its match and its path inside that match."""
    if file := stat(url):
        return {(url, ()): file}
    if files := _listing(url):
        return {(url, tuple(name.split("/"))): file for name, file in files.items() if is_data(name)}
    if not (wildcard := WILDCARD.search(url)):
        raise JaglineError(f"{url} does not exist")
    folder = url[: wildcard.start()].rpartition("/")[0]
    if folder.endswith(":/"):
        raise JaglineError(f"{url} has a wildcard in its bucket's name; name one bucket")
    # fsspec's own glob passes over a folder whose listing fails, which would drop data silently.
    pattern, found = url[len(folder) + 1 :].split("/"), {}
    for name, file in _listing(folder).items():
        parts = name.split("/")
        depth = next((depth for depth in range(len(parts) + 1) if _matches(pattern, parts[:depth])), None)
        if depth is not None and is_data("/".join(parts[depth:])):
            found["/".join(parts[:depth]), tuple(parts[depth:])] = file
    if not found:
        raise JaglineError(f"no file matches {url}")
    return found


def _listing(folder: str) -> dict[str, Object]:
    files = files_under(folder)
    refuse_versioned(folder, files)
    if files and (root := table_root(folder)) != folder:
        log = {}
        with suppress(JaglineError):  # the credentials may reach the partition alone
            log = files_under(f"{root}/_delta_log")
        refuse_versioned(root, (file.url for file in log.values()))
    return files


def _matches(pattern: list[str], parts: list[str]) -> bool:
    """As in a shell: `**` is any number of folders, and no wildcard matches a leading dot."""
    if not pattern or not parts:
        return not parts and set(pattern) <= {"**"}
    visible = not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or (visible and _matches(pattern, parts[1:]))
    return visible and fnmatchcase(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:])
