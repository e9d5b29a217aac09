"""Paths to input files: folders, globs, URLs and archives, in an order that does not depend on the file system."""

import glob
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import accumulate, dropwhile, product
from pathlib import Path, PurePath
from stat import S_ISLNK
from typing import NamedTuple, cast
from urllib.parse import unquote

import pyarrow as pa

from jagline.formats._chunk import Chunk, column_key
from jagline.formats._input_file import (
    InputFile,
    Span,
    damaged,
    escaped_name,
    head,
    member_file,
    read_options,
    unpacked_limit,
    unpacks_too_far,
)
from jagline.formats._query_files import SUFFIX, UNREAD_SUFFIXES, QueryFile, names_beside, refuse_in_archive
from jagline.remote._copies import Downloads, Wanted
from jagline.remote._objects import WILDCARD, Object, as_url, files_under, stat
from jagline.util._errors import JaglineError, without_secrets
from jagline.util._files import PathLike, explaining_os_errors, note_input
from jagline.util._messages import say_once

# --- Folders that hold one table, as Spark, Hive, pyarrow and Hugging Face write them.

Parts = tuple[str, ...]
"""A file's folders and its name, beneath the folder that was given or from a glob's first wildcard."""

_WRITER_FILES = re.compile(r"_(SUCCESS|temporary|(common_|spark_)?metadata|(committed|started)_\w+)")
"""What a job leaves beside its rows, in any format."""

_VERSION_LOG = re.compile(
    r"(^|/)((?P<Delta>_delta_log)|(?P<Hudi>\.hoodie\w*)|(?P<Iceberg>metadata/[^/]+\.metadata\.json))(/|$)"
)
_PARTITION = re.compile(r"[^=]+=.*", re.DOTALL)
_ARROW_SUFFIXES = (".parquet", ".parq", ".pq", ".arrow", ".feather", ".ipc")
_HUGGING_FACE_FILES = re.compile(r"(state|dataset_info|dataset_dict)\.json|cache-\w+\.arrow")


def _refuse_versioned(place: object, paths: Iterable[object]) -> None:
    """Refuse a Delta, Hudi or Iceberg table, if one of the `paths` in `place` belongs to the log of its versions."""
    for path in paths:
        if log := _VERSION_LOG.search(str(path)):
            kind = next(kind for kind, found in log.groupdict().items() if found)
            raise JaglineError(
                f"{place} holds a table in {kind} format, whose files also have the rows that were changed or deleted "
                "since. Write its current rows to another folder as plain Parquet, with the tool that made it"
            )


def _log_folders(folder: str) -> list[str]:
    """Where the log would be if the files in `folder` were part of a versioned table."""
    root = re.sub(r"(/[^/=]+=[^/]*)+$", "", folder)  # above any partitions
    iceberg = [f"{root.removesuffix('/data')}/metadata"] if root.endswith("/data") else []
    return [f"{root}/_delta_log", f"{root}/.hoodie", *iceberg]


def _table_files(found: Sequence[Parts]) -> set[Parts]:
    """Which files hold rows. Among Parquet and Arrow files, as in `pyarrow.dataset`, no name starts with `_`.

    Elsewhere such a name may be data: cameras write `_DSC0001.JPG`.
    """
    visible = [parts for parts in found if not any(part.startswith("_") for part in parts)]
    if any(parts[-1] in ("state.json", "dataset_info.json") for parts in visible):
        visible = [parts for parts in visible if not _HUGGING_FACE_FILES.fullmatch(parts[-1])]
    if visible and all(parts[-1].endswith(_ARROW_SUFFIXES) for parts in visible):
        return set(visible)
    return {parts for parts in found if not any(map(_WRITER_FILES.fullmatch, parts))}


def _partition_folders(parts: Sequence[str]) -> Parts:
    """The folders that are named like `shop=north`."""
    return tuple(filter(_PARTITION.fullmatch, parts))


def _partition_values(folders: Parts) -> dict[str, str]:
    """Each partition's text as it is written, so that `007` stays `007`. Hive's name for a null is empty text."""
    values = {}
    for folder in folders:
        try:
            name, value = (unquote(part.encode(), errors="strict") for part in folder.split("=", 1))
        except UnicodeError as error:
            raise JaglineError(f"the folder {folder!r} names a partition, but not in UTF-8; rename it") from error
        values[name] = "" if value == "__HIVE_DEFAULT_PARTITION__" else value.strip()
    return values


def with_partitions(chunks: Iterator[Chunk], folders: Parts) -> Iterator[Chunk]:
    """The chunks with a last column for each partition that the file does not hold itself."""
    values = _partition_values(folders)
    for chunk in chunks:
        if chunk.has_header:  # without one, the number of columns tells what they are
            held = set(map(column_key, chunk.columns))
            added = {
                name: pa.repeat(value, len(chunk)) for name, value in values.items() if column_key(name) not in held
            }
            chunk.columns = ChainMap(added, chunk.columns)  # type: ignore[arg-type]  # it is only read
        yield chunk


# --- Listing the files of folders, globs and URLs.

Paths = PathLike | Iterable[PathLike]

_NOT_DATA = re.compile(r"\.[^.].*|__MACOSX|Thumbs\.db|desktop\.ini")
_NOTES = re.compile(r"(?i)(^|/)(readme|licen[cs]e)(\.\w+)?$")  # of files alone, since a folder may name a class
_ONE_FILE = ("",)  # the parts of a file that was named itself, whose name never keeps it from being read


class Listed(NamedTuple):
    file: Path | Object
    partitions: Parts
    query: Path | Object | None = None  # LightGBM's file of its group sizes


def _is_data(relative_path: str) -> bool:
    """Whether a file found in a folder or an archive is read. Hidden files, markers and READMEs are not."""
    is_hidden = any(_NOT_DATA.fullmatch(part) or _WRITER_FILES.fullmatch(part) for part in relative_path.split("/"))
    return not (is_hidden or _NOTES.search(relative_path))


def expand(paths: Paths) -> list[Path | Object]:
    """As `list_files`, with the data files alone."""
    return [listed.file for listed in list_files(paths)]


def list_files(paths: Paths) -> list[Listed]:
    """Each file with its partitions. Within a folder or a glob they come by name, with `part-2` before `part-10`."""
    given = [os.fspath(path) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)]
    if not given:
        raise JaglineError("no input files were given")
    # A shell turns `clicks/*` into the partitions and the writer's files.
    given = [path for path in given if not _WRITER_FILES.fullmatch(PurePath(path).name)] or given
    by_path = []
    for path in given:
        with explaining_os_errors(f"read {path}"):
            found = _remote_files(url) if (url := as_url(path)) else _local_files(path)
        # A glob such as `_*.parquet` asks for the names that are otherwise passed over.
        is_asked_for = any(part.startswith("_") for part in _from_wildcard(path))
        kept = set(found) if is_asked_for else _table_files(list(found))
        if not kept:
            raise JaglineError(f"{path} holds no data files")
        by_path.append([Listed(file, _partition_folders(parts[:-1])) for parts, file in found.items() if parts in kept])
    files = _with_companions(by_path)
    for file in filter(None, (file for each in files for file in (each.file, each.query))):
        note_input(file.url if isinstance(file, Object) else file)
    _tell_of_unread_partitions(given)
    return files


def _with_companions(by_path: list[list[Listed]]) -> list[Listed]:
    """Pair each data file with its `.query` file. LightGBM's files beside it are no data, even if they are named."""
    named = {_place(each.file): each.file for some in by_path for each in some}
    found: dict[tuple[str, str], Path | Object] = {}  # by data file and suffix
    for some, suffix in product(by_path, (SUFFIX, *UNREAD_SUFFIXES)):
        looks_beside = True  # until a file has none, which spares a request for each further file of a remote glob
        for place in (_place(each.file) for each in some):
            names = names_beside(place, suffix)
            companion = next(filter(None, map(named.get, names)), None)
            if companion is None and looks_beside:
                looks_beside = bool(companion := next(filter(None, map(_file_at, names)), None))
            if companion is not None:
                found[place, suffix] = companion
    for (place, suffix), companion in found.items():
        if suffix != SUFFIX:
            remedy = "; to weight the rows, give a table a column of weights and pass --weight" * (suffix == ".weight")
            say_once(f"warning: {_place(companion)} is not read with {place}, as LightGBM would{remedy}", topic=suffix)
    companions = set(map(_place, found.values()))
    files = (each for some in by_path for each in some if _place(each.file) not in companions)
    return [each._replace(query=found.get((_place(each.file), SUFFIX))) for each in files]


def _place(file: Path | Object) -> str:
    return file.url if isinstance(file, Object) else str(file)


def _file_at(place: str) -> Path | Object | None:
    """A web server is not asked for a name that the user did not give, since it may answer any with a page."""
    with suppress(JaglineError, OSError):  # the credentials may reach the data alone
        if (url := as_url(place)) is None:
            return Path(place) if Path(place).is_file() else None
        return None if url.startswith("http") else stat(url)
    return None


def _tell_of_unread_partitions(given: list[str]) -> None:
    named = {_partition_folders(PurePath(path).parts) for path in given if not WILDCARD.search(path)}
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
    return tuple(dropwhile(lambda part: not WILDCARD.search(part), PurePath(path).parts))


def _remote_files(url: str) -> dict[Parts, Path | Object]:
    found = _objects_at(url)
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
        matches, depth = _glob_matches(pattern), len(Path(pattern).parts) - len(_from_wildcard(pattern))
    if not matches:
        raise JaglineError(f"no file matches {path}" if WILDCARD.search(path) else f"{path} does not exist")
    files = [file for match in matches for file in _files_at(match)]
    # A glob or a partition may name only some files of a versioned table, so its log is looked for above them.
    folders = {str(file.absolute().parent) for file in files if file.suffix == ".parquet"}
    for log in {Path(log) for folder in folders for log in _log_folders(folder)}:
        _refuse_versioned(log.parent, log.glob("*"))
    return {file.parts[depth:] or _ONE_FILE: file for file in files}


def _glob_matches(pattern: str) -> list[Path]:
    matches = sorted(map(Path, glob.glob(pattern, recursive=True)), key=natural_order)  # noqa: PTH207
    # `data/**` matches a folder and its files too, which must not be read twice.
    matched = set(matches)
    return [match for match in matches if matched.isdisjoint(match.parents)]


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        children = sorted(path.iterdir(), key=natural_order)
        _refuse_versioned(path, (child.name for child in children))
        wanted = (child for child in children if _is_data(f"{child.name}/" if child.is_dir() else child.name))
        return [file for child in wanted for file in _files_at(child)]
    if not path.is_file():
        raise JaglineError(f"{path} is a pipe, a device or a broken link; input is read twice, so save it as a file")
    return [path]


def natural_order(path: PathLike) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(24), str(path)), str(path)


def _objects_at(url: str) -> dict[tuple[str, tuple[str, ...]], Object]:
    """The files that a local copy would give, each under its match and its path inside that match."""
    if file := stat(url):
        return {(url, ()): file}
    if files := _listing(url):
        return {(url, tuple(name.split("/"))): file for name, file in files.items() if _is_data(name)}
    if not (wildcard := WILDCARD.search(url)):
        raise JaglineError(f"{url} does not exist")
    folder = url[: wildcard.start()].rpartition("/")[0]
    if folder.endswith(":/"):
        raise JaglineError(f"{url} has a wildcard in its bucket's name; name one bucket")
    # fsspec's own glob passes over a folder whose listing fails, which would drop data silently.
    pattern, found = url[len(folder) + 1 :].split("/"), {}
    for name, file in _listing(folder).items():
        parts = name.split("/")
        depth = next((depth for depth in range(len(parts) + 1) if _fits_glob(pattern, parts[:depth])), None)
        if depth is not None and _is_data("/".join(parts[depth:])):
            found["/".join(parts[:depth]), tuple(parts[depth:])] = file
    if not found:
        raise JaglineError(f"no file matches {url}")
    return found


def _listing(folder: str) -> dict[str, Object]:
    files = files_under(folder)
    _refuse_versioned(folder, files)
    if folder.endswith("/data") or _PARTITION.fullmatch(folder.rpartition("/")[2]):  # the log would lie above it
        for log in _log_folders(folder) if any(name.endswith(".parquet") for name in files) else ():
            found = {}
            with suppress(JaglineError):  # the credentials may reach this folder alone
                found = files_under(log)
            _refuse_versioned(log.rpartition("/")[0], (file.url for file in found.values()))
    return files


def _fits_glob(pattern: list[str], parts: list[str]) -> bool:
    """As in a shell: `**` is any number of folders, and no wildcard matches a leading dot."""
    if not pattern or not parts:
        return not parts and set(pattern) <= {"**"}
    visible = not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _fits_glob(pattern[1:], parts) or (visible and _fits_glob(pattern, parts[1:]))
    return visible and fnmatchcase(parts[0], pattern[0]) and _fits_glob(pattern[1:], parts[1:])


# --- Opening, with each member of an archive as a file.

_FILES_AHEAD = 5


def input_files(paths: Paths | Sequence[InputFile]) -> Iterator[InputFile]:
    """Each file that `paths` name: files, folders, globs, and the members of tar and zip archives.

    The order is that of `paths`, then by name within a folder, a glob or a zip file, and as stored in a tar file.
    Hidden files, READMEs, licences and a writer's `_SUCCESS` or `_temporary` inside a folder or an archive are passed
    over. `read_table` gives a file in a folder such as `shop=north` the column `shop`.
    A list of `InputFile` is given back as it is.
    """
    if isinstance(paths, list) and paths and all(isinstance(path, InputFile) for path in paths):
        yield from paths
        return
    yield from opened_files([(number, each, None) for number, each in enumerate(list_files(cast(Paths, paths)))])


def opened_files(wanted: Sequence[tuple[int, Listed, Span | None]]) -> Iterator[InputFile]:
    """Each is given with its number among the input's files, and the span to read if that is not all of it."""
    options, stored = read_options(), _stored_files([listed.file for _, listed, _ in wanted])
    for (number, (_, partitions, query), span), file in zip(wanted, stored, strict=True):
        file._span = span
        file._query = query and QueryFile(next(_stored_files([query])), number)
        for member in _members(file):
            member.encoding, member.columns = options
            member._partitions = partitions + _partition_folders(member.name.removeprefix(file.name).split("/")[:-1])
            yield member


def _members(file: InputFile) -> Iterator[InputFile]:
    """The data files in an archive. Any other file is its own one member."""
    start, count = head(file, 512), 0
    is_zip = start.startswith((b"PK\x03\x04", b"PK\x05\x06"))
    if not is_zip and start[257:263] not in (b"ustar\0", b"ustar "):
        yield file
        return
    with file._open_stored() as stored:
        limit = unpacked_limit(stored.size())
    links: list[str] = []
    for member in (_zip_members if is_zip else _tar_members)(file, limit, links):
        count += 1
        refuse_in_archive(member)
        yield member
    if links:
        example = escaped_name(links[0])
        say_once(f"links in {file.name} are not followed: {len(links):,}, such as {example}", topic="links")
    if not count:
        raise JaglineError(f"{file.name} holds no data files")


def _stored_files(sources: list[Path | Object]) -> Iterator[InputFile]:
    """Remote files are read through the cache, and the next few are fetched meanwhile."""
    downloads = None
    for number, source in enumerate(sources):
        if isinstance(source, Path):
            yield InputFile(escaped_name(str(source)), partial(_open_on_disk, source))
            continue
        downloads = downloads or Downloads()
        coming = [file for file in sources[number : number + _FILES_AHEAD] if isinstance(file, Object)]
        totals = accumulate(file.size for file in coming)
        downloads.fetch_ahead(
            Wanted(file) for file, total in zip(coming, totals, strict=True) if total <= downloads.limit
        )
        yield InputFile(
            escaped_name(without_secrets(source.url)), partial(downloads.open, Wanted(source), _open_on_disk)
        )


def _open_on_disk(path: Path) -> pa.NativeFile:
    return pa.OSFile(os.fsencode(path))


def _tar_members(archive: InputFile, limit: int, links: list[str]) -> Iterator[InputFile]:
    try:
        with archive.open() as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            while member := tar.next():
                if (limit := limit - member.size) < 0:
                    raise unpacks_too_far(archive.name)
                _refuse_versioned(archive.name, [member.name])
                if (member.issym() or member.islnk()) and _is_data(member.name):
                    links.append(member.name)
                if member.isfile() and _is_data(member.name) and (content := tar.extractfile(member)):
                    yield member_file(f"{archive.name}/{member.name.removeprefix('./')}", content)
            # tarfile stops quietly at a cut or damaged header. A whole archive has two empty blocks there.
            rest = tar.fileobj.read(1 << 20) if tar.fileobj else b""
            if not rest or any(rest):
                raise damaged(archive.name, "its end marker is missing")
    except (tarfile.TarError, ValueError) as error:
        raise damaged(archive.name, error) from error


def _zip_members(archive: InputFile, limit: int, links: list[str]) -> Iterator[InputFile]:
    try:
        with archive.open() as stream, zipfile.ZipFile(stream) as folder:
            if {"[Content_Types].xml", "META-INF/manifest.xml"} & set(folder.namelist()):
                raise JaglineError(f"{archive.name} is a spreadsheet or an office document; save it as CSV")
            _refuse_versioned(archive.name, folder.namelist())
            if sum(member.file_size for member in folder.infolist()) > limit:
                raise unpacks_too_far(archive.name)
            for member in sorted(folder.infolist(), key=lambda member: natural_order(member.filename)):
                if member.flag_bits & 1:
                    raise JaglineError(f"{archive.name} is protected by a password; unpack it first")
                if S_ISLNK(member.external_attr >> 16 & 0xFFFF) and _is_data(member.filename):
                    links.append(member.filename)
                elif not member.filename.endswith("/") and _is_data(member.filename):
                    with folder.open(member) as content:
                        yield member_file(f"{archive.name}/{member.filename}", content)
    except NotImplementedError as error:
        raise JaglineError(f"cannot read {archive.name}: {error}; unpack it first") from error
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError) as error:
        raise damaged(archive.name, error) from error
