"""The files that describe a store: `manifest.json`, `index.bin` and `.contents.json` (see docs/store-format.md)."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from jagline.remote import _objects
from jagline.remote._objects import as_url
from jagline.store._columns import Column
from jagline.util._errors import JaglineError
from jagline.util._files import (
    PathLike,
    check_files,
    checksum,
    explaining_os_errors,
    files_in,
    read_sealed,
    read_versioned,
    replacing,
    seal,
    write_json,
)

VERSION = 1
MANIFEST = "manifest.json"
INDEX = "index.bin"
BLOCK_SHIFT = 16
BLOCK_BYTES = 1 << BLOCK_SHIFT  # shards are checked in blocks of this size, each before its first use


@dataclass(frozen=True)
class Shard:
    file: str
    rows: int
    bytes: int
    chunks: int
    checksum: str

    @property
    def blocks(self) -> int:
        return -(-self.bytes // BLOCK_BYTES)


@dataclass(frozen=True)
class Manifest:
    columns: tuple[Column, ...]
    shards: tuple[Shard, ...]
    entries: dict[str, int]  # per list column, the sum of its rows' lengths
    fingerprint: str  # of the content, however it is cut into shards
    metadata: dict[str, Any]
    chunks: np.ndarray  # per Arrow record batch: its rows, then each buffer's position in the shard and item count
    block_checksums: np.ndarray

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    def save(self, folder: Path) -> None:
        index = self.chunks.astype("<i8").tobytes() + self.block_checksums.astype("<u8").tobytes()
        with replacing(folder / INDEX) as partial:
            partial.write_bytes(index)
        content = {
            "format": "jagline-store",
            "version": VERSION,
            "rows": self.rows,
            "columns": [asdict(column) for column in self.columns],
            "entries": self.entries,
            "fingerprint": self.fingerprint,
            "metadata": self.metadata,
            "index_checksum": xxhash.xxh3_128_hexdigest(index),
            "shards": [asdict(shard) for shard in self.shards],
        }
        write_json(folder / MANIFEST, seal(content))

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        if not (folder / MANIFEST).is_file():
            reason = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            raise JaglineError(f"{folder} is not a store: {reason}; make one with jl.write or jagline pack")
        content = read_sealed(folder / MANIFEST, "store", VERSION)
        columns = tuple(Column.from_json(fields) for fields in content["columns"])
        shards = tuple(Shard(**fields) for fields in content["shards"])
        for shard in shards:
            if Path(shard.file).name != shard.file:
                raise JaglineError(f"{folder / MANIFEST} names a shard outside its folder: {shard.file}")
        with explaining_os_errors(f"read {folder / INDEX}"):
            index = (folder / INDEX).read_bytes()
        if xxhash.xxh3_128_hexdigest(index) != content["index_checksum"]:
            raise JaglineError(f"{folder / INDEX} is damaged: its checksum differs from the manifest's")
        count, width = sum(shard.chunks for shard in shards), chunk_width(columns)
        chunks = np.frombuffer(index, "<i8", count * width).reshape(count, width)
        checksums = np.frombuffer(index, "<u8", offset=chunks.nbytes)
        return cls(columns, shards, content["entries"], content["fingerprint"], content["metadata"], chunks, checksums)


def chunk_width(columns: tuple[Column, ...]) -> int:
    return 1 + 2 * sum(column.levels + 1 for column in columns)


def is_store(path: PathLike) -> bool:
    """Whether `path` is a store, even a damaged one."""
    if url := as_url(path):
        return b'"jagline-store"' in (_objects.read(f"{url}/{MANIFEST}") or b"")[:200]
    try:
        with Path(path, MANIFEST).open("rb") as file:
            return b'"jagline-store"' in file.read(200)
    except OSError:
        return False


# --- Which files in a store's folder are jagline's: the store's own, and those that `pack` put beside them.

CONTENTS = ".contents.json"  # hidden, so that it is not read as data
_CONTENTS_VERSION = 1
_STORE_FILE = r"manifest\.json|index\.bin|shard-[0-9]{5,}\.arrow"
# What the recipes put beside a store before `pack` kept a list of it.
_UNLISTED = re.compile(
    rf"(histories/(items/)?)?({_STORE_FILE})|features/features\.(json|safetensors)|classify\.json"
    r"|encoder/((config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt)"
)


def checksums_of(folder: Path) -> dict[str, str | None]:
    """The checksum of each file in a folder. A store's files have checksums of their own, and get None."""
    return {
        name: None if re.fullmatch(_STORE_FILE, Path(name).name) else checksum(folder / name)
        for name in files_in(folder)
    }


def list_contents(folder: Path) -> None:
    shards = [shard.file for shard in Manifest.load(folder).shards]  # workers may have uploaded them already
    files = dict(sorted((checksums_of(folder) | dict.fromkeys(shards)).items()))
    write_json(folder / CONTENTS, {"format": "jagline-contents", "version": _CONTENTS_VERSION, "files": files})


def check_contents(folder: Path) -> None:
    if (folder / CONTENTS).exists():
        listed = read_versioned(folder / CONTENTS, "contents", _CONTENTS_VERSION).get("files", {})
        check_files(folder, listed, "restore it, or pack the store again")


def own_names(contents: bytes | None) -> Callable[[str], bool]:
    """A function that says whether a relative path is jagline's, given the bytes of the store's `CONTENTS`, if any."""
    try:
        listed = {CONTENTS, *json.loads(contents or b"")["files"]}
    except (ValueError, KeyError, TypeError):
        return lambda name: name == CONTENTS or bool(_UNLISTED.fullmatch(name))
    return lambda name: name in listed or bool(re.fullmatch(_STORE_FILE, name))
