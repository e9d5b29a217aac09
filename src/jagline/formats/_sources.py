"""`input_files`: the files that paths name, with archives opened."""

import lzma
import mmap
import os
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import IO, cast

import pyarrow as pa

from jagline.formats._cache import cache_folder
from jagline.formats._input_file import InputFile, damaged, head, unpacks_too_far
from jagline.formats._limits import unpacked_limit
from jagline.formats._partitions import partition_folders, refuse_versioned
from jagline.formats._paths import Paths, is_data, list_files, natural_order
from jagline.formats._reading import read_options
from jagline.remote._downloads import Downloads, Wanted
from jagline.remote._objects import Object
from jagline.util._errors import JaglineError
from jagline.util._files import explaining_os_errors
from jagline.util._messages import say_once

_IN_MEMORY_BYTES = 8 << 20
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
    options = read_options()
    for file in _unpacked_files(cast(Paths, paths)):
        file.encoding, file.columns = options
        yield file


def _unpacked_files(paths: Paths) -> Iterator[InputFile]:
    listed = list_files(paths)
    for (file, size), (_, partitions) in zip(_stored_files([file for file, _ in listed]), listed, strict=True):
        file._partitions = partitions
        start = head(file, 512)
        links: list[str] = []
        if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            members = _zip_members(file, size, links)
        elif start[257:263] in (b"ustar\0", b"ustar "):
            members = _tar_members(file, size, links)
        else:
            yield file
            continue
        empty = True
        for member in members:
            empty = False
            member._partitions = partitions + partition_folders(member.name.removeprefix(file.name).split("/")[:-1])
            yield member
        if links:
            say_once(
                f"links in {file.name} are not followed: {len(links):,}, such as {_printable(links[0])}", topic="links"
            )
        if empty:
            raise JaglineError(f"{file.name} holds no data files")


def _stored_files(sources: list[Path | Object]) -> Iterator[tuple[InputFile, int]]:
    """Each file with its size. Remote ones are read through the cache, and the next few are fetched meanwhile."""
    downloads = None
    for number, source in enumerate(sources):
        if isinstance(source, Path):
            with explaining_os_errors(f"read {source}"):
                size = source.stat().st_size
            yield InputFile(_printable(str(source)), partial(_open_on_disk, source)), size
            continue
        downloads = downloads or Downloads()
        coming = [file for file in sources[number : number + _FILES_AHEAD] if isinstance(file, Object)]
        totals = accumulate(file.size for file in coming)
        downloads.fetch_ahead(
            Wanted(file) for file, total in zip(coming, totals, strict=True) if total <= downloads.limit
        )
        yield InputFile(_printable(source.url), partial(downloads.open, Wanted(source), _open_on_disk)), source.size


def _open_on_disk(path: Path) -> pa.NativeFile:
    return pa.OSFile(os.fsencode(path))


def _printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _tar_members(archive: InputFile, packed_bytes: int, links: list[str]) -> Iterator[InputFile]:
    try:
        with archive.open() as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            left = unpacked_limit(packed_bytes)
            while member := tar.next():
                if (left := left - member.size) < 0:
                    raise unpacks_too_far(archive.name)
                refuse_versioned(archive.name, [member.name])
                if (member.issym() or member.islnk()) and is_data(member.name):
                    links.append(member.name)
                if member.isfile() and is_data(member.name) and (content := tar.extractfile(member)):
                    yield member_file(f"{archive.name}/{member.name.removeprefix('./')}", content)
            # tarfile stops quietly at a cut or damaged header. A whole archive has two empty blocks there.
            rest = tar.fileobj.read(1 << 20) if tar.fileobj else b""
            if not rest or any(rest):
                raise damaged(archive.name, "its end marker is missing")
    except (tarfile.TarError, ValueError) as error:
        raise damaged(archive.name, error) from error


def _zip_members(archive: InputFile, packed_bytes: int, links: list[str]) -> Iterator[InputFile]:
    try:
        with archive.open() as stream, zipfile.ZipFile(stream) as folder:
            if {"[Content_Types].xml", "META-INF/manifest.xml"} & set(folder.namelist()):
                raise JaglineError(f"{archive.name} is a spreadsheet or an office document; save it as CSV")
            refuse_versioned(archive.name, folder.namelist())
            if sum(member.file_size for member in folder.infolist()) > unpacked_limit(packed_bytes):
                raise unpacks_too_far(archive.name)
            for member in sorted(folder.infolist(), key=lambda member: natural_order(member.filename)):
                if member.flag_bits & 1:
                    raise JaglineError(f"{archive.name} is protected by a password; unpack it first")
                if stat.S_ISLNK(member.external_attr >> 16 & 0xFFFF) and is_data(member.filename):
                    links.append(member.filename)
                elif not member.filename.endswith("/") and is_data(member.filename):
                    with folder.open(member) as content:
                        yield member_file(f"{archive.name}/{member.filename}", content)
    except NotImplementedError as error:
        raise JaglineError(f"cannot read {archive.name}: {error}; unpack it first") from error
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError) as error:
        raise damaged(archive.name, error) from error


def member_file(name: str, content: IO[bytes]) -> InputFile:
    """What is left of a stream, as a file that can be read again and can seek.

    A large one is copied to a nameless file in the cache, which the system removes however the process ends.
    """
    data: bytes | mmap.mmap = content.read(_IN_MEMORY_BYTES)
    if len(data) == _IN_MEMORY_BYTES:
        with explaining_os_errors(f"unpack {name} in {cache_folder()}"):
            cache_folder().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=cache_folder()) as copy:
                copy.write(data)
                shutil.copyfileobj(content, copy)
                copy.flush()
                data = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    return InputFile(_printable(name), partial(pa.BufferReader, pa.py_buffer(data)))
