"""The items of a data set, numbered in the order of their ids, and their rows in a model's tables."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.formats import KeyIndex, hash_text
from jagline.recipes import MemoryStore, require_version
from jagline.recipes.din._columns import marks_outside
from jagline.recipes.din._lists import Lists, arrow_lists, lengths_of

UNKNOWN = 0  # the row of the item tables that stands for every other item
_VERSION = 1
_LEAST_PENDING = 1 << 18


def stamp(**metadata: Any) -> dict[str, Any]:
    """The metadata of a store of this recipe."""
    return {"recipe": "din", "version": _VERSION} | metadata


def open_store(path: Path) -> jl.Store:
    if not path.is_dir():
        raise jl.JaglineError(f"{path.parent} has no {path.name} folder, so it is not a whole din store or run")
    store = jl.Store(path)
    require_version(path, "din", store.metadata["version"], _VERSION)
    return store


class Catalog:
    def __init__(self, source: Path | MemoryStore) -> None:
        self.store: Any = source if isinstance(source, MemoryStore) else open_store(source)
        table = pa.Table.from_batches(self.store.batches())
        self.ids = table["id"].combine_chunks().cast(pa.string())
        self.categories = table["categories"].combine_chunks().cast(pa.list_(pa.string()))

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def keys(self) -> np.ndarray:
        return hash_text(self.ids)

    @cached_property
    def category_names(self) -> pa.Array:
        return pc.unique(self.categories.flatten()).sort()

    @cached_property
    def category_rows(self) -> Lists:
        """Each item's categories, by their places in `category_names`."""
        return _category_rows(self, self)

    @cached_property
    def history_marks(self) -> str:
        return marks_outside(self.ids)

    def numbers_of(self, keys: np.ndarray) -> np.ndarray:
        """int32, with -1 for an item that is not here."""
        return self._index.find(keys)

    @property
    def pairs(self) -> pa.Table:
        owners = np.repeat(np.arange(len(self)), lengths_of(self.categories))
        return pa.table({"item": self.ids.take(owners), "category": self.categories.flatten()})

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.keys)


@dataclass(frozen=True)
class TableRows:
    """For each item of a catalog, its row and its categories' rows in the tables of a model."""

    items: np.ndarray
    categories: Lists

    @classmethod
    def of(cls, catalog: Catalog, vocabulary: Catalog) -> "TableRows":
        """An item has the categories that `catalog` gives it or, if the model knows none of them, the vocabulary's."""
        known = vocabulary.numbers_of(catalog.keys)
        own, usual = _category_rows(catalog, vocabulary), vocabulary.category_rows.take(np.maximum(known, 0))
        both = Lists(np.concatenate([own.values, usual.values]), np.concatenate([own.lengths, usual.lengths]))
        picks = np.where((own.lengths == 0) & (known >= 0), len(catalog), 0) + np.arange(len(catalog))
        return cls(known.astype(np.int64) + 1, both.take(picks))


def _category_rows(catalog: Catalog, vocabulary: Catalog) -> Lists:
    rows = pc.index_in(catalog.categories.flatten(), vocabulary.category_names).fill_null(-1).to_numpy()
    owners = Lists(rows, lengths_of(catalog.categories)).row_ids
    return Lists(rows[rows >= 0], np.bincount(owners[rows >= 0], minlength=len(catalog)))


class Collector:
    """Gathers a catalog while files are read, in memory that grows with the distinct items alone."""

    def __init__(self) -> None:
        self._ids, self._pairs = _Distinct("item"), _Distinct("item", "category")

    def keys_of(self, ids: pa.Array) -> np.ndarray:
        self._ids.add(pa.table({"item": pc.unique(ids)}))
        return hash_text(ids)

    def describe(self, pairs: pa.Table) -> None:
        self._pairs.add(pairs)

    def describe_known(self, pairs: pa.Table) -> int:
        """Keep the pairs of the items seen so far, and return their number. No item can be added after this."""
        kept = self._known.find(hash_text(pairs["item"])) >= 0
        self.describe(pairs.filter(kept))
        return int(kept.sum())

    def write(self, path: Path) -> Catalog:
        return Catalog(jl.write(path, self.table(), metadata=stamp()).path)

    def table(self) -> pa.Table:
        ids = self._ids.table()["item"].combine_chunks().sort()
        pairs = self._pairs.table().sort_by([("item", "ascending"), ("category", "ascending")])
        lengths = np.bincount(pc.index_in(pairs["item"], ids).to_numpy(), minlength=len(ids))
        categories = arrow_lists(pairs["category"].combine_chunks(), lengths)
        return pa.table({"id": ids, "categories": categories})

    def __len__(self) -> int:
        return len(self._ids.table())

    @cached_property
    def _known(self) -> KeyIndex:
        return KeyIndex(hash_text(self._ids.table()["item"]))


class _Distinct:
    """The distinct rows of tables of strings. Repeats are dropped whenever they may have doubled the size."""

    def __init__(self, *names: str) -> None:
        self._tables = [pa.table({name: pa.array([], pa.string()) for name in names})]
        self._pending = 0

    def add(self, table: pa.Table) -> None:
        self._tables.append(table)
        self._pending += len(table)
        if self._pending > max(_LEAST_PENDING, len(self._tables[0])):
            self.table()

    def table(self) -> pa.Table:
        if len(self._tables) > 1:
            joined = pa.concat_tables(self._tables)
            self._tables, self._pending = [joined.group_by(joined.column_names, use_threads=False).aggregate([])], 0
        return self._tables[0]
