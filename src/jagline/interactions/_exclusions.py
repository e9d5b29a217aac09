"""The items that must not be recommended for a row: those of its `exclude`, and those that its user rated badly."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.formats._keys import hash_text
from jagline.formats._roles import EXCLUDE, ITEM, RATING, USER
from jagline.interactions._layouts import LogChunk
from jagline.interactions._lists import Lists, lengths_of, positions_in
from jagline.interactions._reading import CellReader, Reading


class Exclusions:
    """Makes the column `exclude`. It has items' keys and not their numbers, so that it adds nothing to a catalog."""

    def __init__(self, reading: Reading, cells: CellReader) -> None:
        self._cells, self._known = cells, reading.users
        self._min_rating = reading.inputs.min_rating if reading.purpose == "rank" else None
        self.has_ratings = self._min_rating is not None
        self.lacks_ratings = self.has_ratings and reading.lacks_users  # so a user's rows must bring their own
        self._rated: list[np.ndarray] = []  # [2, ratings]: the keys of the user and the item of the input's bad ratings

    def read(self, columns: LogChunk) -> pa.Array:
        """Each row's own list. If the rows are a log, its bad ratings are noted for `add_bad_ratings`."""
        chunk, spellings = columns.chunk, self._cells.spellings
        user, item, rating = map(columns.find, (USER, ITEM, RATING))
        if self._min_rating is not None and user and item and rating:
            users, items = spellings.users.ids(chunk, user), spellings.items.ids(chunk, item)
            is_bad = (chunk.numbers(rating) < self._min_rating) & (pc.binary_length(users).to_numpy() > 0)
            self._rated.append(np.stack([hash_text(users), hash_text(items)])[:, is_bad & chunk.usable])
        elif self.lacks_ratings:
            problem = "does not know what they rated below --min-rating. List those items, or none, in exclude"
            columns.require_beside_user(EXCLUDE.find(chunk), "exclude", problem)
        if name := EXCLUDE.find(chunk):
            return keys_of(self._cells.histories(chunk, name))
        return Lists(np.empty(0, np.int64), np.zeros(len(chunk), np.int64)).to_arrow()

    def add_bad_ratings(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Add to each row what its user, whose key is its `group`, rated badly. Call it once all input is read."""
        if not self.has_ratings:
            return rows
        lists, users = Lists.from_arrow(rows["exclude"]), rows["group"].to_numpy().view(np.uint64)
        if self._known is not None:
            numbers = self._known.find_users(users, rows["user"] if self._cells.spellings.has_older_ids else None)
            passed = self._known.items_of(numbers, "passed")
            keys = Lists(self._known.catalog.keys[passed.values].view(np.int64), passed.lengths)
            lists = lists.followed_by(keys)
        if self._rated:
            lists = lists.followed_by(self._rated_in_input(users))
        return rows.set_column(rows.schema.get_field_index("exclude"), "exclude", lists.to_arrow())

    @cached_property
    def _by_user(self) -> np.ndarray:
        return np.unique(np.concatenate(self._rated, axis=1), axis=1)

    def _rated_in_input(self, users: np.ndarray) -> Lists:
        raters, items = self._by_user
        starts, stops = (np.searchsorted(raters, users, side) for side in ("left", "right"))
        return Lists(
            items[np.repeat(starts, stops - starts) + positions_in(stops - starts)].view(np.int64), stops - starts
        )


def keys_of(ids: pa.Array) -> pa.Array:
    """Lists of ids as lists of their keys, which are signed so that torch takes them."""
    return Lists(hash_text(ids.flatten()).view(np.int64), lengths_of(ids)).to_arrow()
