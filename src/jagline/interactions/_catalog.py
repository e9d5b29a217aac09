"""The items of a data set, and their rows in a model's tables.

Items are numbered in the order of their ids, until `--continue-from` adds more. An item's key is the hash of its id. A
model's vocabulary is a catalog too, and its item number n has the table row n + 1.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.formats._cells import as_ids
from jagline.formats._keys import KeyIndex, hash_text
from jagline.interactions._columns import marks_outside
from jagline.interactions._lists import Lists, arrow_lists, lengths_of
from jagline.loading._memory_store import MemoryStore
from jagline.util._files import require_version
from jagline.util._messages import say

UNKNOWN = 0  # the row of the item tables that stands for every other item
_VERSION, GROWN_VERSION = 1, 2  # a vocabulary that has grown lists the order of its categories
_LEAST_PENDING, _VECTORS_AT_ONCE = 1 << 18, 1 << 16


def stamp(**metadata: Any) -> dict[str, Any]:
    """A store's metadata, with the version of its layout."""
    return {"version": _VERSION} | metadata


def open_store(path: Path) -> jl.Store:
    if not path.is_dir():
        raise jl.JaglineError(f"{path.parent} has no {path.name} folder, so it is not a whole store or run")
    store = jl.Store(path)
    require_version(path, "interactions", store.metadata["version"], GROWN_VERSION)
    return store


class Catalog:
    """A store of each item's `id` and `categories`. An item's number is its row there."""

    def __init__(self, store: jl.Store | MemoryStore) -> None:
        self.store: Any = store

    @classmethod
    def open(cls, path: Path) -> "Catalog":
        return cls(open_store(path))

    def __len__(self) -> int:
        return len(self.store)

    @cached_property
    def ids(self) -> pa.Array:
        return self.column("id", pa.string())

    @cached_property
    def categories(self) -> pa.Array:
        return self.column("categories", pa.list_(pa.string()))

    @property
    def table(self) -> pa.Table:
        return pa.table({"id": self.ids, "categories": self.categories})

    @cached_property
    def keys(self) -> np.ndarray:
        return hash_text(self.ids)

    @cached_property
    def category_names(self) -> pa.Array:
        """All categories, in the order of their rows in a model's table."""
        listed = self.store.metadata.get("category_names")
        return pc.unique(self.categories.flatten()).sort() if listed is None else pa.array(listed, pa.string())

    @cached_property
    def category_rows(self) -> Lists:
        """Each item's categories, by their places in `category_names`."""
        return _category_rows(self, self)

    @cached_property
    def history_marks(self) -> str:
        """The characters that can separate ids in a history's cell, since no id contains them."""
        return marks_outside(self.ids)

    def with_vectors(self, vectors_of: Callable[[np.ndarray], np.ndarray]) -> Iterator[dict[str, Any]]:
        """For `--vectors`: batches of ids, with what `vectors_of` gives for their numbers."""
        for start in range(0, len(self), _VECTORS_AT_ONCE):
            vectors = vectors_of(np.arange(start, min(start + _VECTORS_AT_ONCE, len(self))))
            column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            yield {"id": self.ids.slice(start, len(vectors)), "vector": column}

    def numbers_of(self, keys: np.ndarray) -> np.ndarray:
        """The number of each key's item, as int32, or -1 for an item that is not here."""
        return self._index.find(keys)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """As `numbers_of`, but `7` also finds the `7.00` or ` 7` that an earlier release kept as it was spelt."""
        numbers, (others, index) = self.numbers_of(keys), self._other_spellings
        if len(others):
            found = index.find(keys)
            numbers = np.where((numbers < 0) & (found >= 0), others[found], numbers)
        return numbers

    def pairs_for(self, ids: pa.Array) -> pa.Table:
        """The (item, category) pairs of those ids that are here."""
        numbers = self.numbers_of(hash_text(ids))
        categories = self.categories.take(numbers[numbers >= 0])
        owners = np.repeat(np.flatnonzero(numbers >= 0), lengths_of(categories))
        return pa.table({"item": ids.take(owners), "category": categories.flatten()})

    def column(self, name: str, kind: pa.DataType) -> pa.Array:
        return pa.chunked_array([batch[name].cast(kind) for batch in self.store.batches([name])], kind).combine_chunks()

    @cached_property
    def _other_spellings(self) -> tuple[np.ndarray, KeyIndex]:
        keys = hash_text(as_ids(self.ids))
        others = np.flatnonzero(keys != self.keys)
        distinct, first = np.unique(keys[others], return_index=True)
        return others[first], KeyIndex(distinct)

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
        known = vocabulary.find(catalog.keys)
        own, usual = _category_rows(catalog, vocabulary), vocabulary.category_rows.take(np.maximum(known, 0))
        return cls(known.astype(np.int64) + 1, usual.where((own.lengths == 0) & (known >= 0), own))


def _category_rows(catalog: Catalog, vocabulary: Catalog) -> Lists:
    rows = pc.index_in(catalog.categories.flatten(), vocabulary.category_names).fill_null(-1).to_numpy()
    owners = Lists(rows, lengths_of(catalog.categories)).row_ids
    return Lists(rows[rows >= 0], np.bincount(owners[rows >= 0], minlength=len(catalog)))


class Collector:
    """Gathers a catalog while files are read, in memory that grows with the distinct items alone."""

    def __init__(self) -> None:
        self._ids, self._pairs = _Distinct("item"), _Distinct("item", "category")

    def add_items(self, ids: pa.Array) -> np.ndarray:
        """Add these items, and return their keys."""
        self._ids.add(pa.table({"item": pc.unique(ids)}))
        return hash_text(ids)

    def add_categories(self, pairs: pa.Table) -> None:
        """Add a table of (item, category) pairs."""
        self._pairs.add(pairs)

    def add_categories_from(self, catalog: Catalog) -> None:
        """Give the items seen so far the categories that they have in `catalog`."""
        self.add_categories(catalog.pairs_for(self._ids.table()["item"].combine_chunks()))

    def add_all(self, catalog: Catalog) -> np.ndarray:
        """Add a catalog's items with their categories, and return their keys."""
        self.add_categories(catalog.pairs_for(catalog.ids))
        return self.add_items(catalog.ids)

    def add_known_categories(self, pairs: pa.Table) -> int:
        """Keep the pairs of the items seen so far, and return their number. No item can be added after this."""
        kept = self._known.find(hash_text(pairs["item"])) >= 0
        self.add_categories(pairs.filter(kept))
        return int(kept.sum())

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


def write_grown(earlier: Catalog, seen: Catalog, forget_after: int, out: Path) -> Catalog:
    """Write the `earlier` vocabulary with the items of `seen` added.

    New items first take the places of those that `forget_after` runs have not seen, the longest unseen first, so the
    vocabulary has no gaps. Beside `id` and `categories`, it says for how many runs an item has been `unseen`, and
    whether it `is_new`.
    """
    numbers = earlier.find(seen.keys).astype(np.int64)
    is_new = numbers < 0
    unseen = np.ones(len(earlier), np.int32)
    if "unseen" in earlier.store.schema:
        unseen += earlier.column("unseen", pa.int32()).to_numpy()
    unseen[numbers[~is_new]] = 0
    free = np.argsort(-unseen, kind="stable")[: (unseen >= (forget_after or np.inf)).sum()]
    numbers[is_new] = _places(int(is_new.sum()), free, len(earlier))
    size = max(len(earlier), numbers.max() + 1)

    def merged(old: pa.Array, given: pa.Array, taken: np.ndarray) -> pa.Array:
        """The earlier column, with the `taken` rows of `given` written at their items' numbers."""
        sources = np.arange(size)
        sources[numbers[taken]] = len(earlier) + np.flatnonzero(taken)
        return pa.concat_arrays([old, given]).take(sources)

    given = _usable_categories(earlier, seen, is_new)
    categories = merged(earlier.categories, given, is_new | (lengths_of(given) > 0))
    columns = {
        "id": merged(earlier.ids, seen.ids, is_new),
        "categories": categories,
        "unseen": merged(pa.array(unseen), pa.array(np.zeros(len(seen), np.int32)), is_new),
        "is_new": np.isin(np.arange(size), numbers[is_new]),
    }
    changes = {"added": int(is_new.sum()), "forgotten": int((numbers[is_new] < len(earlier)).sum())}
    metadata = {"version": GROWN_VERSION, "changes": changes} | _category_order(earlier, categories)
    return Catalog(jl.write(out, pa.table(columns), metadata=metadata))


def new_rows(vocabulary: Catalog, item_tables: list[str]) -> dict[str, tuple[Any, Any]]:
    """For `Setup.new_rows`. A new item starts as the unknown one, and a new category as zeros, so no score jumps.

    The model's table of categories, if it has one, must be named "categories".
    """
    if "is_new" not in vocabulary.store.schema:
        return {}
    items = 1 + np.flatnonzero(vocabulary.column("is_new", pa.bool_()).to_numpy(zero_copy_only=False))
    categories = np.array(vocabulary.store.metadata["new_categories"], np.int64)
    rows = dict.fromkeys(item_tables, (items, np.full_like(items, UNKNOWN)))
    return rows | ({"categories": (categories, np.full_like(categories, -1))} if len(categories) else {})


def _places(count: int, free: np.ndarray, size: int) -> np.ndarray:
    """The free places, and then further ones at the end."""
    return np.append(free, size + np.arange(count))[:count]


def _usable_categories(earlier: Catalog, seen: Catalog, is_new: np.ndarray) -> pa.Array:
    if len(earlier.category_names):
        if bare := int((is_new & (lengths_of(seen.categories) == 0)).sum()):
            say(f"{bare:,} new items have no category; --items is not inherited, and must be given again")
        return seen.categories
    if len(seen.category_names):
        say("the categories are not used, since the earlier run's model has none")
    return arrow_lists(pa.array([], pa.string()), np.zeros(len(seen), np.int64))


def _category_order(earlier: Catalog, categories: pa.Array) -> dict[str, list[Any]]:
    """New categories first take the places of those that no item has any more."""
    names, used = earlier.category_names.to_pylist(), set(pc.unique(categories.flatten()).to_pylist())
    new = sorted(used.difference(names))
    places = _places(len(new), np.flatnonzero([name not in used for name in names]), len(names)).tolist()
    by_place = dict(enumerate(names)) | dict(zip(places, new, strict=True))
    return {"category_names": list(by_place.values()), "new_categories": places}
