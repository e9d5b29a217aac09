"""Stores as a recipe's input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from jagline._errors import JaglineError
from jagline._messages import say
from jagline.formats import cached, hash_integers
from jagline.runs._run import Run
from jagline.store._manifest import is_store
from jagline.store._store import Store
from jagline.store._write import write

TEST_SPLIT = "test"


@dataclass(frozen=True)
class Splits:
    """A job's stores."""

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


def held_out(store: Store, share: float) -> tuple[Store, Store]:
    """A store's rows as (train, valid), with about `share` of them in the second, picked by their numbers."""

    def side(*, valid: bool) -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in store.batches():
            draws = hash_integers(np.arange(start, start + len(batch), dtype=np.uint64)).view(np.uint64) / 2.0**64
            start += len(batch)
            yield batch.filter((draws < share) == valid)

    def build(folder: Path) -> None:
        for name in ("train", "valid"):
            write(folder / name, side(valid=name == "valid"), metadata=store.metadata)

    folder = cached([store.path], {"held_out": share}, build, what=f"{store.url or store.path}, with rows held out")
    return Store(folder / "train"), Store(folder / "valid")


def announce_held_out(train: Store, valid: Store, noun: str) -> None:
    """Say how many of the user's rows, which `noun` names, were set aside. An empty side is an error."""
    count = len(train) + len(valid)
    if not len(train) or not len(valid):
        raise JaglineError(f"{count} {noun} are too few to hold some out; pass --valid, or --epochs")
    say(f"no --valid: {len(valid):,} of the {count:,} {noun} are held out for validation")


def own_test_split(run: Run) -> Store:
    """What the recipe gave as `Setup.test`."""
    if not is_store(run.path / TEST_SPLIT):
        raise JaglineError(
            f"{run.url or run.path} has no test split, which a run trained with --test has; name the files to evaluate"
        )
    return Store(run.path / TEST_SPLIT)
