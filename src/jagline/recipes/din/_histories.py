"""Histories, each stored once, and the rows that refer to their prefixes.

A folder of rows is a store with the columns `history` (a row of the histories) and `position` (the length of the
prefix). Labelled rows also have `item`, `label` and `group`; otherwise the target is the item at that position.

    rows/                  rows/histories/                  rows/histories/items/
    history, position      items, and for a log also        id, categories
                           user (a hash) and passed
"""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.recipes.din._catalog import Catalog, open_store
from jagline.recipes.din._lists import Lists, is_first

HISTORIES, ITEMS = "histories", "items"


class Histories:
    def __init__(self, path: Path) -> None:
        self.store = open_store(path)
        self.catalog = Catalog(path / ITEMS)

    @property
    def fingerprint(self) -> str:
        return f"{self.store.fingerprint}-{self.catalog.store.fingerprint}"

    def find_users(self, keys: np.ndarray) -> np.ndarray:
        """The number of each user's history, or -1."""
        places = np.minimum(np.searchsorted(self._users, keys), len(self._users) - 1)
        return np.where(self._users[places] == keys, places, -1)

    @cached_property
    def _users(self) -> np.ndarray:
        return np.concatenate([batch["user"].to_numpy() for batch in self.store.batches(["user"])])


@dataclass(frozen=True)
class Rows:
    store: jl.Store
    histories: Histories

    @classmethod
    def open(cls, path: Path) -> "Rows":
        return cls(open_store(path), Histories(path / HISTORIES))

    @property
    def from_log(self) -> bool:
        """Whether the targets are in the histories, with no negatives yet."""
        return "group" not in self.store.schema

    @property
    def held(self) -> int:
        """How many of each user's last items these rows leave for validation and testing."""
        return self.store.metadata.get("held", 0)


def in_parts(store: jl.Store, columns: list[str] | None = None, rows: int = 4096) -> Iterator[pa.RecordBatch]:
    """A store's own batches are too large for work that takes several numbers for each entry of a history."""
    for batch in store.batches(columns):
        yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def fetch(store: jl.Store, numbers: np.ndarray, column: str) -> Lists:
    return Lists.from_ragged(jl.take(store, numbers, columns=[column])[column])


def prefixes(store: jl.Store, numbers: np.ndarray, lengths: np.ndarray | None = None) -> Lists:
    distinct, places = np.unique(numbers, return_inverse=True)
    return fetch(store, distinct, "items").take(places, None if lengths is None else lengths.astype(np.int64))


def training_lengths(lengths: np.ndarray, held: int) -> np.ndarray:
    """A user's first item always trains."""
    return np.maximum(lengths - held, np.minimum(lengths, 1))


def untouched(touched: list[Lists], users: np.ndarray, draws: np.ndarray, items: int) -> np.ndarray:
    """For each draw in [0, 1), an item that is in none of its user's lists, all being equally likely; -1 if none is.

    `draws` has a row for each of `users`. The r-th free item is r plus the number of touched items that have at most r
    free ones below them: with 1 and 2 touched, the free item 1 (from 0) is 1 + 2 = 3. So nothing is drawn twice.
    """
    keys = np.sort(np.concatenate([lists.row_ids * items + lists.values for lists in touched]))
    keys = keys[is_first(keys)]
    starts = np.searchsorted(keys, np.arange(len(touched[0]) + 1) * items)
    counts = np.diff(starts)
    free_below = keys - (np.arange(len(keys)) - np.repeat(starts[:-1], counts))
    free = (items - counts[users])[:, None]
    ranks = (draws * free).astype(np.int64)
    skipped = np.searchsorted(free_below, users[:, None] * items + ranks, side="right") - starts[users][:, None]
    return np.where(free > 0, ranks + skipped, -1)


def share_folder(source: Path, target: Path) -> None:
    """Copy a folder of files that never change, by links where the file system allows."""

    def link(file: str, name: str) -> None:
        try:
            os.link(file, name)
        except OSError:
            shutil.copyfile(file, name)

    try:
        shutil.copytree(source, target, copy_function=link)
    except OSError as error:
        raise jl.JaglineError(f"cannot write {target}: {error}") from error
