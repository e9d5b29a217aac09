"""`Rows`: what statistics need of encoded rows, as arrays that lie on disk if they are large. They count the keys."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.features._features import Features
from jagline.features._reader import label_matrix
from jagline.features._splits import content_of
from jagline.features._statistics import _rules as rules
from jagline.features._statistics._counts import NO_KEY, ONE, Counts, keys_of
from jagline.formats._keys import KeyCounts, KeyIndex, hash_integers
from jagline.loading._memory_store import MemoryStore
from jagline.remote._cache import temporary_folder
from jagline.store._store import Store
from jagline.util._files import explaining_os_errors

_LARGEST_IN_MEMORY = 1 << 26  # bytes
_NUMBERS_AT_ONCE = 1 << 16
_TIMES_SAMPLED = 1 << 20
_SEED = 0x666F6C64
_ROWS_COMPARED, _STRETCHES = 1 << 17, 32
_FEWEST_IDS, _DEVIATIONS, _LEAST_GAP = 30, 5, 0.25  # the gap is in the labels' standard deviations


def countable_fields(features: Features) -> list[int]:
    """The numbers of the fields that a term may have."""
    return [
        number for number, each in enumerate(features._schema.indexed) if not each.is_list and rules.may_count(each)
    ]


def fields_with_hindsight(features: Features, store: Store | MemoryStore) -> list[int]:
    """The fields whose labels tell whether the id comes again, going by the order of rows that have no times.

    An id's last row then differs from the one before it. Counts that include an id's later rows would give that away.
    """
    fields, first, start, batches = countable_fields(features), len(store) - _ROWS_COMPARED, 0, []
    for batch in store.batches() if fields and features._schema.time is None else ():
        if (start := start + len(batch)) > first:
            batches.append(batch[max(0, first - start + len(batch)) :])
    if not batches:
        return []
    rows = pa.concat_batches(batches)
    signals = features.target.signals(label_matrix(rows))[:, 0].astype(float)
    signals = np.nan_to_num(signals, nan=np.nansum(signals) / max(1, np.isfinite(signals).sum()))
    # Each is taken relative to its neighbours, so that labels which drift, or a file sorted by label, show nothing.
    signals = np.concatenate([part - part.mean() for part in np.array_split(signals, min(_STRETCHES, len(rows)))])
    found, table_rows = [], features._encoder.rows_by_field(rows)
    for field in fields:
        order = np.argsort(table_rows[field], kind="stable")
        ids = table_rows[field][order]
        is_last = np.diff(ids, append=-1) != 0
        ends = np.flatnonzero(is_last & (np.diff(ids, prepend=-1) == 0) & (ids >= features._encoder.first_id_row))
        if len(gaps := signals[order[ends]] - signals[order[ends - 1]]) >= _FEWEST_IDS:
            by_chance = _DEVIATIONS * math.sqrt(np.square(gaps).mean() / len(gaps))
            if abs(gaps.mean()) > max(by_chance, _LEAST_GAP * signals.std()):
                found.append(field)
    return found


class Rows(ExitStack):
    """A context manager, which removes its files at the end.

    Args:
        fields: The numbers of the fields to keep, in ascending order.
        unit: The weight that counts as one row.
        least_rows: Of a key that a model is told of. With 0, as in version 1, a row counts by its weight.

    Attributes:
        times: NaN where a row has none.
    """

    def __init__(
        self, features: Features, store: Store | MemoryStore, fields: Sequence[int], unit: float, least_rows: int
    ) -> None:
        super().__init__()
        self._features, self._store, self._fields, self._unit = features, store, np.array(fields), unit
        self.least_rows, signals = least_rows, len(features.target.signals_are_shares)
        has_weights = len(features.labels) > 1 or (least_rows and features._schema.weight)
        self.sums_per_key = 1 + signals * (2 if has_weights else 1)
        self._cells = self.array(np.int32, len(fields))
        self._amounts, self.times = self.array(np.int64, self.sums_per_key), self.array(np.float64)
        for rows, batch in self._batches():
            self._cells[rows], self._amounts[rows] = self._cells_of(batch), self._amounts_of(batch)
            self.times[rows] = batch["time"].to_numpy() if "time" in store.schema else np.nan

    def array(self, dtype: Any, *shape: int) -> np.ndarray:
        """An array with an entry for each row."""
        shape = (len(self._store), *shape)
        if (size := math.prod(shape) * np.dtype(dtype).itemsize) <= _LARGEST_IN_MEMORY:
            return np.empty(shape, dtype)
        path: Path = self.enter_context(temporary_folder()) / "rows"
        with explaining_os_errors(f"write {path}"), path.open("w+b") as file:
            if hasattr(os, "posix_fallocate"):  # or a full disk would end the process with a signal
                os.posix_fallocate(file.fileno(), 0, size)
            return np.memmap(file, dtype, "r+", shape=shape).view(np.ndarray)

    def pieces(self, width: int) -> Iterator[slice]:
        """All the rows, so many at a time that `width` numbers for each stay in the processor's cache."""
        size = max(1, _NUMBERS_AT_ONCE // width)
        return (slice(start, start + size) for start in range(0, len(self._store), size))

    def sampled_times(self) -> np.ndarray:
        sample = self.times[:: 1 + len(self.times) // _TIMES_SAMPLED]
        return sample[~np.isnan(sample)]

    def choose_terms(self) -> np.ndarray:
        """[terms, 2]: the fields of the terms that are worth keeping, as far as their keys fit in the budget."""
        room, terms = rules.most_keys(self.sums_per_key), []
        sizes = {field: len(self._distinct(np.array([[field, field]]), room)[1]) for field in self._fields.tolist()}
        for term in rules.candidate_terms(sizes):
            counts = self._distinct(np.array([term]), room)[1]
            if len(counts) < room and rules.is_worth_keeping(counts):
                terms.append(term)
                room -= len(counts)
            if len(terms) == rules.most_terms(len(self._features.target.signals_are_shares)):
                break
        return np.array(terms, np.int64).reshape(-1, 2)

    def counts(self, terms: np.ndarray, earlier: Counts | None = None) -> Counts:
        """These rows' sums, with the earlier ones, within the budget. A key that is kept has all its rows."""
        keys = np.sort(self._distinct(terms, rules.most_keys(self.sums_per_key))[0])
        counts = Counts.empty(np.append(NO_KEY, keys), self.sums_per_key)
        counts = counts if earlier is None else counts.plus(earlier)
        places = self.places(terms, counts.keys)
        for rows in self.pieces(len(terms)):
            self.add(counts, places, rows)
        return counts.within_budget()

    def places(self, terms: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """[rows, terms]: the place of each key among `keys`, or 0."""
        index, places = KeyIndex(keys), self.array(np.int32, len(terms))
        for rows in self.pieces(len(terms)):
            places[rows] = index.find(self._keys(terms, rows).ravel()).clip(min=0).reshape(-1, len(terms))
        return places

    def add(self, counts: Counts, places: np.ndarray, rows: Any) -> None:
        counts.add(places[rows], self._amounts[rows])

    def folds(self) -> np.ndarray:
        """Each row's fold, which it shares with its copies and, in ranking, with its group."""
        features, folds = self._features, self.array(np.uint8)
        frequencies = np.zeros(features.layout.table_rows, np.int64)
        for rows in self.pieces(len(self._fields)):
            np.add.at(frequencies, self._cells[rows].ravel(), 1)
        for rows, batch in self._batches():
            if features.target.whole_groups:
                units = batch["group"].to_numpy().view(np.uint64)
            else:
                expected = len(folds) * (frequencies[self._cells[rows]] / len(folds)).prod(1)
                content, numbers = content_of(features._encoder.columns_of(batch)), np.arange(rows.start, rows.stop)
                units = np.where(rules.are_copies(expected), content, numbers.astype(np.uint64))
            folds[rows] = hash_integers(units, _SEED) % np.uint64(rules.FOLDS)
        return folds

    def _batches(self) -> Iterator[tuple[slice, pa.RecordBatch]]:
        start = 0
        for batch in self._store.batches():
            yield slice(start, start := start + len(batch)), batch

    def _cells_of(self, batch: pa.RecordBatch) -> np.ndarray:
        """[rows, fields] table rows."""
        index, layout = batch["index"].flatten().to_numpy(), self._features.layout
        if layout.one_per_field:
            return index.reshape(len(batch), layout.indexed_fields)[:, self._fields]
        return index[np.isin(batch["field"].flatten().to_numpy(), self._fields)].reshape(-1, len(self._fields))

    def _amounts_of(self, batch: pa.RecordBatch) -> np.ndarray:
        """What each row adds to the sums of its keys."""
        signals = self._features.target.signals(label_matrix(batch)).astype(np.float64)
        amounts = np.hstack([np.ones((len(batch), 1)), np.nan_to_num(signals), ~np.isnan(signals)])
        weights = batch["weight"].to_numpy()[:, None] if "weight" in batch.schema.names else 1
        amounts = np.rint(amounts[:, : self.sums_per_key] * weights * (ONE / self._unit))
        if self.least_rows:  # one heavy row is still one row
            amounts[:, 0] = ONE * (amounts[:, 0] > 0)
        return amounts

    def _keys(self, terms: np.ndarray, rows: slice) -> np.ndarray:
        """[rows, terms]. An unknown id stands for many, so it has no key."""
        first, second = (self._cells[rows][:, np.searchsorted(self._fields, side)] for side in terms.T)
        is_known = (first != 2 * terms[:, 0] + 1) & (second != 2 * terms[:, 1] + 1)
        return np.where(is_known, keys_of(first, second, np.arange(len(terms))), NO_KEY)

    def _distinct(self, terms: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
        """The terms' keys and how often each came. It stops soon after `most` keys."""
        counter = KeyCounts()
        for rows in self.pieces(len(terms)):
            keys = self._keys(terms, rows)
            counter.add(keys[keys != NO_KEY])
            if len(counter) >= most:
                break
        return counter.distinct().view(np.int64), counter.counts()
