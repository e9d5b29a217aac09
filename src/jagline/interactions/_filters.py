"""Which items may be recommended: those of `--allow`, less a row's `exclude`, its user's bad ratings and seen items."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import Chunk, InputFile, MemoryRows, input_files, read_lines, read_table
from jagline.formats._keys import hash_text
from jagline.formats._roles import EXCLUDE, ITEM, RATING, USER
from jagline.formats._tables import is_typed_table
from jagline.interactions._catalog import Catalog
from jagline.interactions._layouts import LogChunk, names_for, sample_of, without_positions
from jagline.interactions._lists import Lists, lengths_of, places_in, positions_in
from jagline.interactions._options import LogOptions
from jagline.interactions._reading import CellReader, Reading
from jagline.util._messages import say


class Filters:
    """Gives the items that a recommender must leave out, by their numbers among the `candidates`.

    Args:
        listed: The sorted keys of the only items that may be recommended.

    Attributes:
        is_allowed: For each candidate, whether it may be recommended to anyone. A forgotten item may not.
    """

    def __init__(self, candidates: Catalog, listed: np.ndarray | None = None, *, keep_seen: bool) -> None:
        self.candidates, self._listed, self.keep_seen = candidates, listed, keep_seen
        self.is_allowed = ~candidates.is_free
        if listed is not None:
            self.is_allowed = np.bincount(1 + candidates.find(listed), minlength=len(candidates) + 1)[1:] > 0

    def hidden(self, batch: Mapping[str, Any], seen: Lists) -> Lists:
        """What each row of the batch rules out for itself. `seen` has its history, with -1 for other items."""
        seen = seen.filter((seen.values >= 0) & (not self.keep_seen))
        if (keys := batch.get("exclude")) is None:
            return seen
        keys = keys if isinstance(keys, Lists) else Lists.from_ragged(keys)
        numbers = self.candidates.find(keys.values).astype(np.int64)
        return seen.followed_by(keys.with_values(numbers).filter(numbers >= 0))

    def left(self, hidden: np.ndarray) -> np.ndarray:
        """The candidates that remain for one row."""
        is_left = self.is_allowed.copy()
        is_left[hidden] = False
        return np.flatnonzero(is_left)

    def admits(self, keys: np.ndarray, row: pa.RecordBatch | None) -> np.ndarray:
        """For `rank`: whether each item passes `--allow` and one row's exclusions. It may be seen, or unknown."""
        passes = np.ones(len(keys), bool)
        if self._listed is not None:
            passes &= places_in(self._listed, keys) >= 0
        if row is not None and "exclude" in row.schema.names:
            passes &= ~np.isin(keys.view(np.int64), row["exclude"].flatten().to_numpy())
        return passes

    def reachable(self, targets: np.ndarray, hidden: Lists) -> np.ndarray:
        """Each row's target, or -1 if it could not be recommended."""
        is_hidden = hidden.filter(hidden.values == targets[hidden.row_ids]).lengths > 0
        return np.where(self.is_allowed[targets] & ~is_hidden, targets, -1)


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
        return Lists.empty(len(chunk)).to_arrow()

    def add_bad_ratings(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Add to each row what its user, whose key is its `group`, rated badly. Call it once all input is read."""
        if not self.has_ratings:
            return rows
        lists, users = Lists.from_arrow(rows["exclude"]), rows["group"].to_numpy().view(np.uint64)
        if self._known is not None:
            numbers = self._known.find_users(users, rows["user"] if self._cells.spellings.has_older_ids else None)
            passed = self._known.items_of(numbers, "passed")
            lists = lists.followed_by(passed.with_values(self._known.catalog.keys[passed.values].view(np.int64)))
        if self._rated:
            lists = lists.followed_by(self._rated_in_input(users))
        return rows.set_column(rows.schema.get_field_index("exclude"), "exclude", lists.to_arrow())

    @cached_property
    def _by_user(self) -> np.ndarray:
        return np.unique(np.concatenate(self._rated, axis=1), axis=1)

    def _rated_in_input(self, users: np.ndarray) -> Lists:
        raters, items = self._by_user
        starts, stops = (np.searchsorted(raters, users, side) for side in ("left", "right"))
        counts = stops - starts
        return Lists(items[np.repeat(starts, counts) + positions_in(counts)].view(np.int64), counts)


def read_allowed(allow: Any, candidates: Catalog, inputs: LogOptions) -> np.ndarray:
    """The sorted keys of the items in `allow`, which is a path, or in Python also ids or a frame."""
    is_path = isinstance(allow, os.PathLike)
    name, files = (f"--allow {allow}", input_files(allow)) if is_path else ("allow", as_files(allow))
    ids = pc.unique(item_ids(files, candidates, inputs))
    ids = ids.filter(pc.not_equal(ids, ""))
    numbers = candidates.find(keys := hash_text(ids))
    if not len(ids):
        raise JaglineError(f"{name} lists no items, so nothing could be recommended")
    if (numbers < 0).all():
        raise JaglineError(
            f"{name} lists none of the model's items: it has {ids[0].as_py()!r:.80}, and the model has ids such as "
            f"{candidates.known_ids[0].as_py()!r}. Give one id a line, or a table whose header has a column named item"
        )
    if is_path and len(unknown := ids.filter(numbers < 0)):
        say(
            f"{name}: {len(unknown):,} of its {len(ids):,} ids, such as {unknown[0].as_py()!r:.80}, are unknown to the "
            "model, and are not recommended"
        )
    return np.sort(keys)


def item_ids(files: Iterable[InputFile], catalog: Catalog, inputs: LogOptions) -> pa.Array:
    """The ids in these files' column of items, spelt as the catalog spells them."""
    names = [*names_for(without_positions(inputs), ITEM), "id"]
    columns = (catalog.spellings.items.ids(chunk, name) for file in files for chunk, name in _column(file, names))
    return pa.chunked_array(list(columns), pa.string()).combine_chunks()


def as_files(ids: Any) -> list[InputFile]:
    """Ids, dicts or a frame from Python, for `item_ids`."""
    if not isinstance(ids, Iterable) and not hasattr(ids, "columns"):
        raise JaglineError(f"allow takes a path, ids or a frame, not {ids!r:.80}")
    if isinstance(ids, (pa.Array, pa.ChunkedArray)):
        ids = ids.to_pylist()
    if not hasattr(ids, "columns"):
        ids = [each if isinstance(each, Mapping) else {"item": each} for each in ids]
    return [rows.file()] if len(rows := MemoryRows(ids)) else []


def _column(file: InputFile, names: list[str]) -> Iterator[tuple[Chunk, str]]:
    """Each chunk, with the name of its column of items. Text without such a name in a header has one id a line."""
    file.columns = ()  # --columns is meant for the rows to score
    table = partial(read_table, file, expected=names)
    sample = None if is_typed_table(file) else sample_of(partial(table, header=True))
    if is_typed_table(file) or (sample is not None and (sample.format != "csv" or sample.find(*names))):
        chunks = table(header=True)
    elif sample is not None and len(sample.columns) == 1:  # its cells may be quoted
        chunks = table(header=False)
    else:  # its ids may hold commas
        chunks = read_lines(file)
    for chunk in chunks:
        only = next(iter(chunk.columns)) if len(chunk.columns) == 1 else None
        yield chunk, chunk.find(*names) or only or chunk.require("item", remedy="Give its column of items that name")


def keys_of(ids: pa.Array) -> pa.Array:
    """Lists of ids as lists of their keys, which are signed so that torch takes them."""
    return Lists(hash_text(ids.flatten()).view(np.int64), lengths_of(ids)).to_arrow()
