"""A checksum of the code that a class can reach through imports, for the key of what that code has made."""

import ast
import sys
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

import xxhash


def code_checksum(kind: type) -> str:
    """Changes when the module of `kind` does, or one that it imports, directly or through others.

    Python's own modules and jagline's are left out. Another installed package counts by when it was installed.
    The code as it was first seen is part of the checksum too, since a process goes on running that after an edit.
    """
    if kind.__module__.startswith("jagline."):  # the key of every entry has the version
        return ""
    return xxhash.xxh3_64_hexdigest(repr([_as_first_seen(kind), _as_it_is(kind)]).encode())


def _as_it_is(kind: type) -> list[tuple[str, object]]:
    own_package, versions = kind.__module__.partition(".")[0], {}
    waiting = [kind.__module__]
    while waiting:
        if (name := waiting.pop()) in versions:
            continue
        spec, package, version = _spec(name), name.partition(".")[0], None
        if spec is not None and spec.origin is not None and (file := Path(spec.origin)).is_file():
            if file.suffix != ".py" or (package != own_package and _is_installed(package)):
                version = str(file.stat().st_mtime_ns)
            else:
                version = xxhash.xxh3_64_hexdigest(code := file.read_bytes())
                waiting += _imported_by(code, spec.parent)
        versions[name] = version
    return sorted((name, version) for name, version in versions.items() if version)


_as_first_seen = cache(_as_it_is)


def _spec(name: str) -> ModuleSpec | None:
    """Finds a module without importing it or its packages."""
    if (spec := getattr(sys.modules.get(name), "__spec__", None)) is not None or name in sys.modules:
        return spec
    if not (parent := name.rpartition(".")[0]):
        return find_spec(name)
    folders = getattr(_spec(parent), "submodule_search_locations", None)
    return PathFinder.find_spec(name, list(folders)) if folders else None


def _is_installed(package: str) -> bool:
    """Whether it is a folder that an installer has put there. Modules of a single file are cheap enough to follow."""
    folders = getattr(_spec(package), "submodule_search_locations", None) or ()
    return any(any(Path(folder).parent.glob("*.dist-info")) for folder in folders)


@lru_cache(maxsize=256)
def _imported_by(code: bytes, package: str) -> list[str]:
    """The modules that the code may import anywhere, with the packages that hold them."""
    names = [name.split(".") for name in _import_names(code, package)]
    followed = (parts for parts in names if parts[0] not in ("jagline", *sys.stdlib_module_names))
    return [".".join(parts[:end]) for parts in followed for end in range(1, len(parts) + 1)]


def _import_names(code: bytes, package: str) -> Iterator[str]:
    try:
        nodes = ast.walk(ast.parse(code))
    except SyntaxError:  # the import itself will report it
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= (package.count(".") + 1 if package else 0):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
