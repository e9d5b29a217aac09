"""Stores as a recipe's input."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from jagline.formats import cached, hash_integers
from jagline.loading._memory_store import MemoryStore
from jagline.runs._run import Run
from jagline.store._manifest import MANIFEST, is_store
from jagline.store._store import Store, copy_store
from jagline.store._write import write
from jagline.util._errors import JaglineError
from jagline.util._files import read_versioned
from jagline.util._messages import say

TEST_SPLIT = "test"
COLUMNS = "columns.json"  # the names of the training tables' columns, in a run
EXAMPLE = "example"  # a few training rows in a run, for an export to trace its model on

AnyStore = TypeVar("AnyStore", Store, MemoryStore)


@dataclass(frozen=True)
class Splits:
    """The stores to train, validate and test on."""

    train: Store
    valid: Store | None
    test: Store | None


def open_stores(paths: Sequence[str], recipe: str) -> list[Store]:
    """The stores that `paths` name, or an empty list if they are raw files. A store's metadata names its recipe."""
    stores = [Store(path) for path in paths if is_store(path)]
    if stores and len(stores) < len(paths):
        raise JaglineError(
            f"{stores[0].url or stores[0].path} is a store and other paths beside it are not; give stores or raw files"
        )
    for store in stores:
        if store.metadata.get("recipe") != recipe:
            raise JaglineError(f"the store {store.url or store.path} was not made by `jagline pack {recipe}`")
    return stores


def joined(stores: Sequence[Store]) -> Store:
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


def held_out(store: Store, share: float) -> tuple[Store, Store]:
    """A store's rows as (train, valid), with about `share` of them in the second, picked by their numbers."""

    def side(*, valid: bool) -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in store.batches():
            draws = hash_integers(np.arange(start, start + len(batch), dtype=np.uint64)).view(np.uint64) / 2.0**64
            start += len(batch)
            yield batch.filter((draws < share) == valid)

    return (
        derived(store, "the rows that are not held out", partial(side, valid=False), share),
        derived(store, "the held-out rows", partial(side, valid=True), share),
    )


def announce_held_out(train: Store, valid: Store, noun: str) -> None:
    """Say how many of the user's rows, which `noun` names, were set aside. An empty side is an error."""
    count = len(train) + len(valid)
    if not len(train) or not len(valid):
        raise JaglineError(f"{count} {noun} are too few to hold some out; pass --valid, or --epochs")
    say(f"no --valid: {len(valid):,} of the {count:,} {noun} are held out for validation")


def training_columns(run: Run) -> list[str]:
    path = run.path / COLUMNS
    return read_versioned(path, "columns", 1)["columns"] if path.exists() else []


def own_test_split(run: Run) -> Store:
    """What the recipe gave as `Setup.test`."""
    if not is_store(run.path / TEST_SPLIT):
        raise JaglineError(
            f"{run.url or run.path} has no test split, which a run trained with --test has; name the files to evaluate"
        )
    return Store(run.path / TEST_SPLIT)
