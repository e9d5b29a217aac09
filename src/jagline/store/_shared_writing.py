"""A store whose shards are written by several workers, in a folder that they share or in object storage."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jagline.remote import _objects
from jagline.remote._cache import temporary_folder
from jagline.store._columns import Column
from jagline.store._from_python import different_columns
from jagline.store._manifest import Manifest, Shard
from jagline.store._store import Store, require_writer
from jagline.store._write import Builder, ContentHash, as_json
from jagline.util._files import explaining_os_errors


class Upload(NamedTuple):
    """Where workers that share no folder put their shards."""

    url: str
    overwrite: bool


Written = dict[str, Any]  # a `Manifest` of some shards, as plain values that a worker can send


def write_shard(place: Path | str, number: int, batches: Iterable[pa.RecordBatch], writer: Path) -> Written:
    """Write the rows as the shard with this number, in a folder or at a URL. `writer` is that of `start_upload`."""
    if isinstance(place, str):
        with temporary_folder() as folder:
            name = (written := write_shard(folder, number, batches, writer))["shards"][0]["file"]
            require_writer(place, writer)
            _objects.upload(folder / name, f"{place}/{name}")
        return written
    return asdict(Builder(place, place, shard_rows=1 << 62, ragged=(), first_shard=number).written(batches))


def join_shards(folder: Path, url: str | None, written: Sequence[Written], metadata: Mapping[str, Any]) -> Store:
    """Write in `folder` the manifest of all the shards, which lie there or at `url`."""
    columns = tuple(map(Column.from_json, written[0]["columns"]))
    shards, entries = list[Shard](), Counter[str]()
    for each in written:
        if (theirs := tuple(map(Column.from_json, each["columns"]))) != columns:
            names = ([column.name for column in some] for some in (theirs, columns))
            raise different_columns(sum(shard.rows for shard in shards), *names)
        shards += [Shard(**shard) for shard in each["shards"]]
        entries.update(each["entries"])
    chunks, checksums = (np.concatenate([each[name] for each in written]) for name in ("chunks", "block_checksums"))
    fingerprint = written[0]["fingerprint"]
    manifest = Manifest(columns, tuple(shards), dict(entries), fingerprint, as_json(metadata), chunks, checksums)
    if len(written) > 1:  # the fingerprint does not depend on the shards, so it cannot be made from theirs
        content = ContentHash(columns)
        for rows in Store._of(folder, manifest, url)._chunks(columns):
            content.add(rows)
        manifest = replace(manifest, fingerprint=content.hexdigest())
    with explaining_os_errors(f"write {folder}"):
        manifest.save(folder)
    return Store(folder) if url is None else Store._of(folder, manifest, url)
