"""Stores that are made from other stores, and kept in the cache."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from jagline.formats._cache import cached
from jagline.loading._memory_store import MemoryStore
from jagline.store._manifest import MANIFEST
from jagline.store._store import Store, copy_store
from jagline.store._write import write

AnyStore = TypeVar("AnyStore", Store, MemoryStore)


def joined_stores(stores: Sequence[Store]) -> Store:
    """The stores' rows as one store, with the first one's metadata."""
    if len(stores) == 1:
        return stores[0]

    def build(folder: Path) -> None:
        write(folder / "rows", (batch for store in stores for batch in store.batches()), metadata=stores[0].metadata)

    paths = [store.path for store in stores]
    return Store(cached(paths, {"joined": True}, build, what=f"{len(stores)} stores, joined") / "rows")


def derived(
    store: AnyStore,
    what: str,
    batches: Callable[[], Iterable[pa.RecordBatch]],
    settings: Any = None,
    *,
    metadata: Mapping[str, Any] | None = None,
    beside: Sequence[str] = (),
) -> AnyStore:
    """A store that is made from another, with its metadata, and kept in the cache. Rows in memory stay in memory.

    Args:
        what: Describes the new rows, as in "its training rows". It is part of the cache's key.
        settings: JSON values for the rest of that key: all else that decides the new rows.
        batches: Gives the new rows, unless they are in the cache already.
        metadata: Values to add to the metadata.
        beside: The names of stores inside the store's folder that its rows refer to. The new store gets them too.
    """
    if isinstance(store, MemoryStore):
        return MemoryStore(batches())

    def build(folder: Path) -> None:
        write(folder / "rows", batches(), metadata={**store.metadata, **(metadata or {})})
        for name in beside:
            copy_store(store.path / name, folder / "rows" / name)

    inner = [Store(file.parent).fingerprint for name in beside for file in sorted((store.path / name).rglob(MANIFEST))]
    return Store(cached_for(store, {what: [settings, metadata, inner]}, build, what=what) / "rows")


def cached_for(store: Store, settings: Mapping[str, Any], build: Callable[[Path], object], *, what: str) -> Path:
    """As `cached`, for work on a store. Its manifest has the checksums of its rows, so they need not be read."""
    return cached([store.path / MANIFEST], settings, build, what=f"{store.url or store.path}: {what}")
