"""`Store`: an open store, local or in object storage."""

import json
import operator
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.remote import _objects
from jagline.remote._cache import key_of, temporary_folder
from jagline.remote._copies import Downloads, in_parallel, snapshot, sole_writer, workspace
from jagline.remote._objects import Location, Object, locate, naming
from jagline.store._columns import Column, ColumnData, to_arrow
from jagline.store._manifest import CONTENTS, MANIFEST, VERSION, Manifest, check_contents, is_store, own_names
from jagline.store._mapping import MappedShards, RemoteShards, wanted_shards
from jagline.util._errors import JaglineError, choices, without_secrets
from jagline.util._files import (
    PathLike,
    files_in,
    link_or_copy,
    refuse_input,
    refuse_strangers,
    staged_folder,
    write_json,
)

# --- Opening, copying and replacing a store, in a folder or in object storage.

_UNFINISHED = ".jagline-writing"  # lists what a killed writer may have left, which is ours to replace


def open_remote(url: str) -> tuple[Path, dict[str, Object]]:
    """A local copy of all but the shards, and a list of all the store's files."""
    files: dict[str, Object] = {}

    def listing() -> dict[str, Object]:
        nonlocal files
        files = _objects.files_under(url)
        if MANIFEST not in files:
            reason = f"it has no {MANIFEST}" if files else "there is nothing there"
            reason = "its upload is not finished" if _UNFINISHED in files else reason
            raise JaglineError(f"{url} is not a store: {reason}; make one with jl.write or jagline pack")
        return {name: file for name, file in files.items() if "/" in name or not name.endswith(".arrow")}

    return snapshot(url, listing), files


def copy_store(source: Path, target: Path) -> None:
    """Copy a store's folder, by links where possible. A remote store's copy gets the shards too."""
    shutil.copytree(source, target, copy_function=link_or_copy, dirs_exist_ok=True)
    if isinstance(url := locate(source), str):
        manifest, downloads = Manifest.load(source), Downloads()
        for wanted in wanted_shards(url, manifest, _objects.files_under(url)):
            copy = target / wanted.source.name
            downloads.open(wanted, lambda path, copy=copy: shutil.copyfile(path, copy))  # type: ignore[misc]


def check_target(place: Location, *, overwrite: bool) -> Collection[str]:
    """Raise unless a store may be written in this folder or at this URL. Returns the files that it would replace."""
    refuse_input(place)
    if isinstance(place, str):
        names = list(_objects.files_under(place))
        is_complete = MANIFEST in names and is_store(place)
        is_taken = _UNFINISHED not in names and bool(names or _objects.stat(place))
        listing = next((_objects.read(f"{place}/{name}") for name in (_UNFINISHED, CONTENTS) if name in names), None)
        others = [name for name in names if name != _UNFINISHED and not _objects.is_leftover(name)]
    else:
        is_complete, is_taken = is_store(place), place.exists() and (not place.is_dir() or any(place.iterdir()))
        names = others = files_in(place) if is_complete else []
        listing = (place / CONTENTS).read_bytes() if CONTENTS in names else None
    if is_complete and not overwrite:
        raise JaglineError(f"{place} is already a store; pass overwrite=True (--overwrite) to replace it")
    if is_taken and not is_complete:
        raise JaglineError(f"{place} exists and is not a store, so it will not be replaced; choose another path")
    refuse_strangers(place, others, own_names(listing), "store")
    return names


@contextmanager
def staged_store(path: PathLike, *, overwrite: bool) -> Iterator[Path]:
    """An empty folder in which to write a store, which takes the place of `path` if the block succeeds."""
    place = url if isinstance(url := locate(path), str) else Path(path)
    check_target(place, overwrite=overwrite)
    if isinstance(place, str):
        with sole_writer(place), workspace(place) as folder:
            folder.mkdir()
            yield folder
            _publish(folder, place, overwrite=overwrite)
    else:
        with staged_folder(place) as folder, naming(str(path), folder):
            yield folder
            check_target(place, overwrite=overwrite)  # something may have been put there in the meantime


def _publish(folder: Path, url: str, *, overwrite: bool) -> None:
    """Upload the store in `folder`, the manifest last."""
    sent: dict[str, Object | None] = {}

    def upload(name: str) -> None:
        require_writer(url, folder)
        _objects.upload(folder / name, f"{url}/{name}")
        sent[name] = _objects.stat(f"{url}/{name}")

    def delete(name: str) -> None:
        require_writer(url, folder)
        _objects.delete(f"{url}/{name}")

    new, shards = set(files_in(folder)), {shard.file for shard in Manifest.load(folder).shards}
    if shards - new:  # workers have uploaded them, so this job must have been the writer all along
        require_writer(url, folder)
    start_upload(url, new, overwrite=overwrite, writer=folder)
    in_parallel(upload, sorted(new - {MANIFEST}))
    found = _objects.files_under(url)  # an earlier writer's last uploads may have arrived meanwhile
    in_parallel(upload, [name for name, file in sent.items() if found.get(name) != file])
    is_own = own_names(_objects.read(f"{url}/{_UNFINISHED}"))
    in_parallel(delete, filter(is_own, found.keys() - new - shards - {_UNFINISHED}))
    upload(MANIFEST)
    delete(_UNFINISHED)


def start_upload(url: str, new: set[str], *, overwrite: bool, writer: Path) -> None:
    """Mark `url` as an unfinished store, to which shards and the files `new` may go.

    Object storage has no lock that ends with its holder, so the job that starts last takes the URL over. A `writer` is
    known by the folder that `staged_store` gave it.
    """
    old = check_target(url, overwrite=overwrite)  # something may have been put there since the last check
    with temporary_folder() as scratch:
        write_json(scratch / _UNFINISHED, {"files": sorted({*old, *new}), "writer": key_of(writer)})
        _objects.upload(scratch / _UNFINISHED, f"{url}/{_UNFINISHED}")
    if MANIFEST in old:
        _objects.delete(f"{url}/{MANIFEST}")


def require_writer(url: str, writer: Path) -> None:
    """Raise if another job has taken `url` over. Call it before each change there."""
    if json.loads(_objects.read(f"{url}/{_UNFINISHED}") or "{}").get("writer") != key_of(writer):
        raise JaglineError(f"a later job has taken over {url}, so this one stops; give each job a URL of its own")


# --- Reading rows.


class Store:
    """Rows on disk, as written by `jl.write`. It holds no file handles, and can be shared by threads and processes.

    `len(store)` is the number of rows, and `store[i]` a dict of Python values (numpy arrays for fixed-shape entries).

    Attributes:
        path: Its folder. For a store in object storage, a local copy of all that is there but the shards.
        url: Where it lies in object storage, or None.
    """

    def __init__(self, path: PathLike) -> None:
        location = locate(path)
        self.url = location if isinstance(location, str) else None
        if isinstance(location, Path):
            self.path, self._manifest = location, Manifest.load(location)
            self._mapped = MappedShards(self.path, self._manifest)
            return
        self.path, files = open_remote(location)
        with naming(location, self.path):
            self._manifest = Manifest.load(self.path)
            self._mapped = RemoteShards(location, self.path, self._manifest, files)

    @classmethod
    def _of(cls, folder: Path, manifest: Manifest, url: str | None) -> "Store":
        """One whose shards are written, in `folder` or at `url`, but whose manifest may not be."""
        store = cls.__new__(cls)
        store.url, store.path, store._manifest = url, folder, manifest
        store._mapped = (
            MappedShards(folder, manifest)
            if url is None
            else RemoteShards(url, folder, manifest, _objects.files_under(url))
        )
        return store

    @property
    def schema(self) -> dict[str, str]:
        """Each column's type, such as `list<int64>` or `float32[28, 28]`."""
        return {column.name: column.type_name for column in self._manifest.columns}

    @property
    def metadata(self) -> dict[str, Any]:
        """What `write` was given as `metadata`."""
        return self._manifest.metadata

    @property
    def fingerprint(self) -> str:
        """A hash of the columns and rows, the same however they are cut into shards."""
        return self._manifest.fingerprint

    def __len__(self) -> int:
        return int(self._mapped.chunk_starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {row} is outside a store of {len(self)} rows")
        row %= len(self)
        chunk = int(np.searchsorted(self._mapped.chunk_starts, row, side="right")) - 1
        start = row - int(self._mapped.chunk_starts[chunk])
        rows = self._read(self._manifest.columns, chunk, start, start + 1)
        return {data.column.name: data.to_python()[0] for data in rows}

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """All rows in order, as Arrow record batches of a few megabytes."""
        for rows in self._chunks(select_columns(self._manifest.columns, columns)):
            yield pa.record_batch([to_arrow(data) for data in rows], names=[data.column.name for data in rows])

    def verify(self) -> None:
        """Check every byte of every shard now, rather than as it is first read."""
        for shard in range(len(self._manifest.shards)):
            self._mapped.verify_shard(shard)

    def _chunks(self, columns: Sequence[Column]) -> Iterator[list[ColumnData]]:
        for chunk, count in enumerate(self._manifest.chunks[:, 0].tolist()):
            yield self._read(columns, chunk, 0, count)

    def _read(self, columns: Sequence[Column], chunk: int, start: int, stop: int) -> list[ColumnData]:
        self._mapped.watch([int(self._mapped.chunk_shards[chunk])])
        return [self._mapped.read(column, chunk, start, stop) for column in columns]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.url or self.path, self.fingerprint)

    def __repr__(self) -> str:
        columns = ", ".join(f"{name}: {kind}" for name, kind in self.schema.items())
        return f"Store({without_secrets(str(self.url or self.path))!r}, {len(self):,} rows, {columns})"


def _reopen(path: PathLike, fingerprint: str) -> Store:
    store = Store(path)
    if store.fingerprint != fingerprint:
        raise JaglineError(f"the store {path} was replaced by other data while it was in use")
    return store


def select_columns(columns: Sequence[Column], names: Sequence[str] | None) -> tuple[Column, ...]:
    if names is None:
        return tuple(columns)
    by_name = {column.name: column for column in columns}
    wanted = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not wanted:
        raise JaglineError("columns is empty; name at least one, or pass None for all")
    for name in wanted:
        if name not in by_name:
            raise JaglineError(f"the data has no column {name!r}; {choices(name, by_name)}")
    return tuple(by_name[name] for name in wanted)


# --- What `jagline inspect` says about a store.


def summarise_store(store: Store) -> dict[str, Any]:
    """The store's schema, size and length distributions, after checking every checksum."""
    store.verify()
    check_contents(store.path)
    manifest = store._manifest
    return {
        "kind": "store",
        "version": VERSION,
        "rows": len(store),
        "shards": len(manifest.shards),
        "bytes": sum(shard.bytes for shard in manifest.shards),
        "checksums": "verified",
        "columns": {
            column.name: {"type": column.type_name, "lengths": _length_distribution(store, column)}
            for column in manifest.columns
        },
        "metadata": store.metadata,
    }


def _length_distribution(store: Store, column: Column) -> dict[str, float] | None:
    """The distribution of a column's entries per row, or of its bytes for text. None for a plain column."""
    if not column.levels or not len(store):
        return None
    rows_by_length: Counter[int] = Counter()
    for (data,) in store._chunks([column]):
        found, counts = np.unique(np.diff(data.offsets[0]), return_counts=True)
        rows_by_length.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
    lengths, rows = np.array(sorted(rows_by_length.items())).T
    median, p90, p99 = np.quantile(lengths, [0.5, 0.9, 0.99], weights=rows, method="inverted_cdf").tolist()
    mean = round(float(np.average(lengths, weights=rows)), 2)
    spread = {"min": int(lengths[0]), "median": median, "mean": mean, "p90": p90, "p99": p99, "max": int(lengths[-1])}
    return spread | {"empty": rows_by_length[0]}
