"""For `--continue-from`: a vocabulary with a new log's items added, in which no earlier item or category has moved."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.interactions._catalog import GROWN_VERSION, UNKNOWN, Catalog
from jagline.interactions._lists import arrow_lists, lengths_of
from jagline.util._messages import say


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
