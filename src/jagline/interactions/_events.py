"""A timed log in memory, which can be cut at any moment."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jagline import JaglineError
from jagline.features._spelling import as_lists
from jagline.formats._keys import hash_integers
from jagline.interactions._catalog import Catalog, Spellings
from jagline.interactions._histories import Histories
from jagline.interactions._lists import Lists


def bare_catalog(ids: pa.Array, spellings: Spellings) -> Catalog:
    """A catalog in memory, without categories."""
    categories = as_lists(pa.array([], pa.string()), np.zeros(len(ids), np.int64))
    return Catalog.of(pa.table({"id": ids, "categories": categories}), spellings)


@dataclass(frozen=True)
class Events:
    """The keys of the `users` in ascending order, their `items` in the `catalog` oldest first, and each one's time."""

    users: np.ndarray
    items: Lists
    times: np.ndarray
    catalog: Catalog

    @classmethod
    def of(cls, histories: Histories, name: str = "the log") -> Self:
        """Without the items that a chain of runs has forgotten. `name` is for messages."""
        if "times" not in histories.store.schema:
            raise JaglineError(
                f"{name} has no time for each event, and recommend learns from windows of time. If it has such a "
                "column, name it with --time-column; if it only has the order of the events, use the recipe sasrec"
            )
        batches = list(histories.store.batches(["items", "times"]))
        items = Lists.from_arrow(pa.concat_arrays([batch["items"] for batch in batches]))
        whole = cls(histories.users, items, np.concatenate(list(map(histories.seconds, batches))), histories.catalog)
        if not len(items.values):
            raise JaglineError(f"{name} has no events that count; check its labels, or --min-rating")
        return whole.where(items.values < histories.catalog.drawn)

    @property
    def digest(self) -> str:
        """Equal for the same events, whatever the catalog."""
        arrays = self.users, self.items.lengths, self.catalog.keys[self.items.values], self.times
        return xxhash.xxh3_128_hexdigest("".join(xxhash.xxh3_128_hexdigest(each.tobytes()) for each in arrays))

    def where(self, mask: np.ndarray) -> Self:
        """Users who are left with no event are left out."""
        items = self.items.filter(mask)
        active = items.lengths > 0
        return type(self)(
            self.users[active], Lists(items.values, items.lengths[active]), self.times[mask], self.catalog
        )

    def between(self, start: float, end: float) -> Self:
        """The events after `start`, up to and including `end`."""
        return self.where((self.times > start) & (self.times <= end))

    def until(self, end: float) -> Self:
        return self.where(self.times <= end)

    def find(self, users: np.ndarray) -> np.ndarray:
        """The number of each of these users, or -1."""
        places = np.searchsorted(self.users, users).clip(max=len(self.users) - 1)
        return np.where(self.users[places] == users, places, -1)

    def of_users(self, numbers: np.ndarray) -> tuple[Lists, Lists]:
        """Their items and their times. The number -1 has none."""
        lengths = np.where(numbers >= 0, self.items.lengths[numbers], 0)
        places = self.items.places_of(numbers, lengths)
        return Lists(self.items.values[places], lengths), Lists(self.times[places], lengths)

    def renumbered(self, catalog: Catalog) -> Self:
        """With the numbers of another catalog, which has all the items that occur."""
        numbers = catalog.find(self.catalog.keys)
        return replace(self, items=Lists(numbers[self.items.values], self.items.lengths), catalog=catalog)

    def compacted(self) -> Self:
        """With a catalog of just the items that occur, so that it tells nothing of any other events."""
        used = np.bincount(self.items.values, minlength=len(self.catalog)) > 0
        return self.renumbered(bare_catalog(self.catalog.ids.filter(used).sort(), self.catalog.spellings))

    def joined(self, other: Self) -> Self:
        """The events of both. One that both have comes once."""
        catalog = bare_catalog(
            pc.unique(pa.concat_arrays([self.catalog.ids, other.catalog.ids])), self.catalog.spellings
        )
        both = self.renumbered(catalog), other.renumbered(catalog)
        columns = [(each.users[each.items.row_ids], each.items.values, each.times) for each in both]
        users, items, times = map(np.concatenate, zip(*columns, strict=True))
        firsts = np.unique(hash_integers(items, hash_integers(times.view(np.uint64), users)), return_index=True)[1]
        order = firsts[np.lexsort((firsts, times[firsts], users[firsts]))]
        keys, lengths = np.unique(users[order], return_counts=True)
        return type(self)(keys, Lists(items[order], lengths), times[order], catalog)
