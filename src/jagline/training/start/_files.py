"""Identifying the files that a job's own code reads. They may move between two calls, but must not change."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import FunctionType
from typing import Any

import xxhash

from jagline.training.objects._reach import MOST_ITEMS, Reach, codes_in, items_of
from jagline.util._files import checksum

_WRITES = re.compile(r"write\w*|save\w*|dump|touch|mkdir|makedirs|to_(csv|json|parquet|pickle)")
_WRITE_MODES = re.compile(r"[wax][bt+]?")
_LARGEST_READ = 1 << 30  # bytes; a larger file is known by its size and its first MiB
_MOST_LISTED = 1_000_000  # files of one Dataset


def is_path(value: Any) -> bool:
    is_text = isinstance(value, str) and (value.startswith(("/", "./", "../", "~/")) or "://" in value)
    return is_text or isinstance(value, os.PathLike)


def describe_files(reach: Reach) -> dict[str, dict[str, str | None]]:
    """For each value or function that names files: a digest of their names, and one of their content if they exist.

    What a function that writes files uses is left out, since a log may change and move as it likes.
    """
    words = {name: _words_in(function) for name, function in reach.functions.items()}
    writers = {name for name, (names, strings) in words.items() if _writes(names, strings)}
    outputs = {word for name in writers for part in words[name] for word in part}
    named = {name: [each for each in words[name][1] if "." in each] for name in words.keys() - writers}
    literals = sorted({each.lstrip("/") for strings in named.values() for each in strings})
    for holder in reach.with_role("step", "between"):
        read = {key: value for key, value in holder.items().items() if holder.is_read(key) and key not in outputs}
        named |= {holder.name_of(key): _strings_in(value, MOST_ITEMS) for key, value in read.items()}
    found = {}
    for name, values in sorted(named.items()):
        paths = [os.fspath(each) for each in values if is_path(each)]
        files = [file for each in values for file in _files_at(each, literals)]
        if paths or files:
            content = _digest(map(_content_of, files)) if files else None
            found[name] = {"names": _digest(map(_lasting_part, paths)), "content": content}
    return found


def changed_files(before: dict[str, Any], now: dict[str, Any], trained: Collection[str]) -> Iterator[str]:
    """Compare two results of `describe_files`: by content where both have one, and otherwise by name."""
    for name in sorted(before.keys() & now.keys() - set(trained)):
        kind = "content" if before[name]["content"] and now[name]["content"] else "names"
        if (was := before[name][kind]) != now[name][kind]:
            yield f"the files of {name}: their {kind} had the digest {was}, now {now[name][kind]}"


def describe_data_files(reach: Reach) -> dict[str, str]:
    """Digests of the files that a Dataset names, or that lie in its folders. This reads none of them.

    Only those with the commonest suffix count, since logs and results may lie beside them.
    """
    held = [value for holder in reach.holders for value in holder.items().values()]
    names = sorted({os.fspath(each) for each in _strings_in(held, _MOST_LISTED)})
    files = [Path(name) for name in names if os.path.isfile(name)]  # noqa: PTH113, since any text may be given
    for folder in (Path(name) for name in names if name.strip("./") and os.path.isdir(name)):  # noqa: PTH112
        files += filter(Path.is_file, islice(folder.rglob("*"), _MOST_LISTED))
    suffixes = [suffix for suffix, _ in Counter(file.suffix for file in files).most_common(1)]
    stats = {file.absolute(): file.stat() for file in sorted(files) if file.suffix in suffixes}
    return {
        "places": _digest(stats),
        "sizes": _digest(sorted(each.st_size for each in stats.values())),
        "times": _digest(each.st_mtime_ns for each in stats.values()),
    }


def have_data_files_changed(before: dict[str, str], now: dict[str, str]) -> bool:
    """A copy has other times, so they count only in the same place."""
    return before["sizes"] != now["sizes"] or (before["places"] == now["places"] and before["times"] != now["times"])


def _words_in(function: FunctionType) -> tuple[set[str], list[str]]:
    """The names that the function uses, and its strings."""
    codes = list(codes_in(function.__code__))
    names = {name for code in codes for name in (*code.co_names, *code.co_freevars, *code.co_varnames)}
    return names, [each for code in codes for each in code.co_consts if isinstance(each, str)]


def _writes(names: set[str], strings: list[str]) -> bool:
    return any(map(_WRITES.fullmatch, names)) or ("open" in names and any(map(_WRITE_MODES.fullmatch, strings)))


def _strings_in(value: Any, most: int, depth: int = 0) -> list[Any]:
    """The strings and paths in a value, or in its lists and tuples of up to `most` items."""
    if isinstance(value, (list, tuple)) and len(value) <= most and depth < 3:
        return [each for item in items_of(value) for each in _strings_in(item, most, depth + 1)]
    return [value] if isinstance(value, (str, os.PathLike)) else []


def _files_at(place: Any, literals: list[str]) -> list[Path]:
    """The file itself, or a folder's files that the code names. An empty one may be a log that was just opened."""
    with suppress(OSError, ValueError, RuntimeError):  # any text may be given
        path = Path(place).expanduser()
        files = [path / name for name in literals] if os.fspath(place).strip("./") and path.is_dir() else [path]
        return [file for file in files if os.path.isfile(file) and file.stat().st_size]  # noqa: PTH113
    return []


def _content_of(file: Path) -> Any:
    with suppress(OSError), file.open("rb") as stream:
        return checksum(file) if (size := file.stat().st_size) <= _LARGEST_READ else (size, stream.read(1 << 20))
    return None


def _lasting_part(path: str) -> str:
    """What a move leaves of a path. Of a URL, all but its password and its signature."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", path) if "://" in path else Path(path).name


def _digest(values: Iterable[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(list(values)).encode())[:12]
