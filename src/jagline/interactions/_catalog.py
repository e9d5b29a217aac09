"""The items of a data set, and their rows in a model's tables.

Items are numbered in the order of their ids, until `--continue-from` adds more. An item's key is the hash of its id. A
model's vocabulary is a catalog too, and its item number n has the table row n + 1. A forgotten item leaves a free
row, whose id is empty.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.features._spelling import EARLIER_SPELLING, NULLS, NULLS_OR_IDS, SEPARATORS, Spelling, as_lists
from jagline.features._timestamps import TimeColumn
from jagline.features._vocabulary import is_forgotten, rows_for_new_ids
from jagline.formats._keys import KeyIndex, hash_text
from jagline.interactions._lists import Lists, lengths_of
from jagline.loading._memory_store import MemoryStore
from jagline.util._files import require_version
from jagline.util._messages import say

UNKNOWN = 0  # the row of the item tables that stands for every other item
_VERSION, _GROWN_VERSION = 1, 3  # a grown vocabulary lists the order of its categories (2), and may have free rows (3)
CHAIN_VERSION = 4  # the histories or the labelled rows of a continued run, which have stages
_LEAST_PENDING, _VECTORS_AT_ONCE = 1 << 18, 1 << 16


def stamp(**metadata: Any) -> dict[str, Any]:
    """A store's metadata, with the version of its layout."""
    return {"version": _VERSION} | metadata


def open_store(path: Path) -> jl.Store:
    if not path.is_dir():
        raise jl.JaglineError(f"{path.parent} has no {path.name} folder, so it is not a whole store or run")
    store = jl.Store(path)
    require_version(path, "interactions", store.metadata["version"], CHAIN_VERSION)
    return store


@dataclass(frozen=True, kw_only=True)
class Spellings:
    """How the training files spelt their cells. A catalog keeps this, so that scoring reads cells as training did.

    Args:
        separators: The marks that may stand between the items of a history.
        separator, printing: The mark and the brackets of the first training histories, for a raw export.
        numeral: How ids of digits were written as floats, such as `.1f` for `7.0`, for a raw export too.
        padding: The id that fills histories up to one length.
        time: The column of times, if there was one.
        has_older_ids: An earlier release read some of the ids, so the catalog may have `7.00` or `1e+05`.
    """

    items: Spelling = Spelling()
    users: Spelling = Spelling(nulls=NULLS + NULLS_OR_IDS)  # rows without a user must not make up one history
    separators: str = SEPARATORS
    separator: str = ""
    printing: tuple[str, ...] = ()
    numeral: str = ""
    padding: str | None = None
    time: TimeColumn | None = None
    has_older_ids: bool = False

    @classmethod
    def stored_in(cls, catalog: "Catalog") -> Self:
        if (saved := catalog.store.metadata.get("spellings")) is None:  # up to jagline 0.2
            users = replace(EARLIER_SPELLING, nulls=cls.users.nulls)
            separators = " " + marks_outside(catalog.ids, ",|;")
            return cls(items=EARLIER_SPELLING, users=users, separators=separators, has_older_ids=True)
        fields: dict[str, Any] = saved | {"time": saved["time"] and TimeColumn.from_json(saved["time"])}
        for key in ("items", "users"):
            fields[key] = Spelling(**saved[key] | {name: tuple(saved[key][name]) for name in ("nulls", "flags")})
        fields["printing"] = tuple(saved["printing"])
        return cls(**fields)


def marks_outside(ids: pa.Array, marks: str = SEPARATORS, *, most_spaced: float = 0) -> str:
    """The marks that no id contains, and that can therefore separate ids. A small share of ids may contain spaces."""
    shares = (pc.mean(pc.match_substring(ids, mark)).as_py() or 0 for mark in marks)
    return "".join(mark for mark, share in zip(marks, shares, strict=True) if share <= most_spaced * (mark == " "))


class Catalog:
    """A store of each item's `id` and `categories`. An item's number is its row there."""

    def __init__(self, store: jl.Store | MemoryStore) -> None:
        self.store: Any = store

    @classmethod
    def open(cls, path: Path) -> "Catalog":
        return cls(open_store(path))

    @classmethod
    def of(cls, table: pa.Table, spellings: Spellings, path: Path | None = None, **metadata: Any) -> "Catalog":
        """Make a catalog of `table`, in a new store at `path` or else in memory."""
        if path is not None:
            return cls(jl.write(path, table, metadata=stamp(spellings=asdict(spellings), **metadata)))
        catalog = cls(MemoryStore(table))
        catalog.spellings = spellings
        return catalog

    @classmethod
    def of_ids(cls, ids: pa.Array, spellings: Spellings) -> "Catalog":
        """A catalog in memory, without categories."""
        return cls.of(pa.table({"id": ids, "categories": _no_categories(len(ids))}), spellings)

    @cached_property
    def spellings(self) -> Spellings:
        return Spellings.stored_in(self)

    def __len__(self) -> int:
        return len(self.store)

    @property
    def drawn(self) -> int:
        """Negatives are drawn from the first this many items. A chain's histories list their forgotten items last."""
        return self.store.metadata.get("known", len(self))

    @cached_property
    def ids(self) -> pa.Array:
        return self.column("id", pa.string())

    @cached_property
    def is_free(self) -> np.ndarray:
        """True for the rows of forgotten items."""
        return pc.binary_length(self.ids).to_numpy() == 0

    @property
    def known_ids(self) -> pa.Array:
        return self.ids.filter(~self.is_free)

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
    def spelt_ids(self) -> tuple[pa.Array, np.ndarray]:
        """Each id that stands for an item, and that item's number. An older id also stands under today's spelling."""
        numbers = np.flatnonzero(~self.is_free).astype(np.int32)
        ids = self.known_ids
        if not self.spellings.has_older_ids:
            return ids, numbers
        others = pc.utf8_trim(Spelling(nulls=()).normalize(ids), "[]'\" ")  # as `EARLIER_SPELLING` reads a list's items
        both = pa.concat_arrays([ids, others])
        first = np.sort(np.unique(hash_text(both), return_index=True)[1])
        return both.take(first), np.tile(numbers, 2)[first]

    def with_vectors(self, vectors_of: Callable[[np.ndarray], np.ndarray]) -> Iterator[dict[str, Any]]:
        """For `--vectors`: batches of ids, with what `vectors_of` gives for their numbers."""
        known = np.flatnonzero(~self.is_free)
        for numbers in np.split(known, range(_VECTORS_AT_ONCE, len(known), _VECTORS_AT_ONCE)):
            vectors = vectors_of(numbers)
            column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            yield {"id": self.ids.take(numbers), "vector": column}

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The number of each key's item, as int32, or -1 for an item that the catalog lacks."""
        index, numbers = self._index
        return numbers[index.find(keys)]

    def pairs_for(self, ids: pa.Array) -> pa.Table:
        """The (item, category) pairs of those `ids` that the catalog has."""
        numbers = self.find(hash_text(ids))
        categories = self.categories.take(numbers[numbers >= 0])
        owners = np.repeat(np.flatnonzero(numbers >= 0), lengths_of(categories))
        return pa.table({"item": ids.take(owners), "category": categories.flatten()})

    def column(self, name: str, kind: pa.DataType) -> pa.Array:
        return pa.chunked_array([batch[name].cast(kind) for batch in self.store.batches([name])], kind).combine_chunks()

    @cached_property
    def _index(self) -> tuple[KeyIndex, np.ndarray]:
        ids, numbers = self.spelt_ids
        return KeyIndex(hash_text(ids)), np.append(numbers, np.int32(-1))


@dataclass(frozen=True)
class TableRows:
    """For each item of a catalog, its row and its categories' rows in the tables of a model."""

    items: np.ndarray
    categories: Lists
    is_free: np.ndarray

    @classmethod
    def of(cls, catalog: Catalog, vocabulary: Catalog) -> "TableRows":
        """An item's categories are from `catalog` or, if the model knows none of those, from the vocabulary."""
        known = vocabulary.find(catalog.keys)
        own, usual = _category_rows(catalog, vocabulary), vocabulary.category_rows.take(np.maximum(known, 0))
        return cls(known.astype(np.int64) + 1, usual.where((own.lengths == 0) & (known >= 0), own), catalog.is_free)


def _category_rows(catalog: Catalog, vocabulary: Catalog) -> Lists:
    rows = pc.index_in(catalog.categories.flatten(), vocabulary.category_names).fill_null(-1).to_numpy()
    return Lists(rows, lengths_of(catalog.categories)).filter(rows >= 0)


class Collector:
    """Gathers a catalog while files are read, in memory that grows with the distinct items alone.

    Items are sorted at the end, so catalogs of separate files merge, with `add_all`, into the catalog of them all.
    """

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
        categories = as_lists(pairs["category"].combine_chunks(), lengths)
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


@dataclass(frozen=True)
class Forgetting:
    """What is absent from `after` runs is forgotten, unless that is 0. This run counts as `step` runs."""

    after: int = 0
    step: int = 1


def write_grown(earlier: Catalog, seen: Catalog, forget: Forgetting, out: Path, **changes: Any) -> Catalog:
    """Write the `earlier` vocabulary with the items of `seen` added, and without those that are now forgotten.

    No other item or category moves. Beside `id` and `categories`, the store says for how many runs an item has been
    `unseen`, and whether it `is_new`. Its metadata has these `changes`, and the numbers of ids added and forgotten.
    """
    numbers = earlier.find(seen.keys).astype(np.int64)
    is_new = numbers < 0
    unseen = np.full(len(earlier), forget.step, np.int32)
    if "unseen" in earlier.store.schema:
        unseen += earlier.column("unseen", pa.int32()).to_numpy()
    unseen[numbers[~is_new]] = 0
    is_free = earlier.is_free | is_forgotten(unseen, forget.after)
    numbers[is_new] = rows_for_new_ids(int(is_new.sum()), is_free)
    size = max(len(earlier), numbers.max() + 1)

    def merged(old: pa.Array, given: pa.Array, taken: np.ndarray, blank: Any) -> pa.Array:
        """The earlier column, with `blank` in its free rows and the `taken` rows of `given` at their items' numbers."""
        sources = np.arange(size)
        sources[np.flatnonzero(is_free)] = len(old) + len(given)
        sources[numbers[taken]] = len(old) + np.flatnonzero(taken)
        return pa.concat_arrays([old, given, pa.array([blank], old.type)]).take(sources)

    given = _usable_categories(earlier, seen, is_new)
    categories = merged(earlier.categories, given, is_new | (lengths_of(given) > 0), [])
    columns = {
        "id": merged(earlier.ids, seen.ids, is_new, ""),
        "categories": categories,
        "unseen": merged(pa.array(unseen), pa.array(np.zeros(len(seen), np.int32)), is_new, 0),
        "is_new": np.isin(np.arange(size), numbers[is_new]),
    }
    separators = "".join(mark for mark in seen.spellings.separators if mark in earlier.spellings.separators)
    spellings = replace(seen.spellings, separators=separators, has_older_ids=earlier.spellings.has_older_ids)
    changes |= {"added": int(is_new.sum()), "forgotten": int((is_free & ~earlier.is_free).sum())}
    metadata = {"version": _GROWN_VERSION, "changes": changes} | _category_order(earlier, categories)
    return Catalog.of(pa.table(columns), spellings, out, **metadata)


def new_rows(vocabulary: Catalog, item_tables: list[str]) -> dict[str, tuple[Any, Any]]:
    """For `Setup.new_rows`. A new item starts as the unknown item, and a new category as zeros, so no score jumps.

    The model's table of categories, if it has one, must be named "categories".
    """
    if "is_new" not in vocabulary.store.schema:
        return {}
    items = 1 + np.flatnonzero(vocabulary.column("is_new", pa.bool_()).to_numpy(zero_copy_only=False))
    categories = np.array(vocabulary.store.metadata["new_categories"], np.int64)
    rows = dict.fromkeys(item_tables, (items, np.full_like(items, UNKNOWN)))
    return rows | ({"categories": (categories, np.full_like(categories, -1))} if len(categories) else {})


def _usable_categories(earlier: Catalog, seen: Catalog, is_new: np.ndarray) -> pa.Array:
    if len(earlier.category_names):
        if bare := int((is_new & (lengths_of(seen.categories) == 0)).sum()):
            say(f"{bare:,} new items have no category; --items is not inherited, and must be given again")
        return seen.categories
    if len(seen.category_names):
        say("the categories are not used, since the earlier run's model has none")
    return _no_categories(len(seen))


def _no_categories(items: int) -> pa.Array:
    return as_lists(pa.array([], pa.string()), np.zeros(items, np.int64))


def _category_order(earlier: Catalog, categories: pa.Array) -> dict[str, list[Any]]:
    """New categories first take the rows of categories that no item has any more."""
    names, used = earlier.category_names.to_pylist(), set(pc.unique(categories.flatten()).to_pylist())
    new = sorted(used.difference(names))
    places = rows_for_new_ids(len(new), np.array([name not in used for name in names], bool)).tolist()
    by_place = dict(enumerate(names)) | dict(zip(places, new, strict=True))
    return {"category_names": list(by_place.values()), "new_categories": places}
