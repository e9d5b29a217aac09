"""Counting for the statistics of ids: the sums of each key, and what a training row may see of them.

A term is one field or a pair of fields, and a key is one of its values. A single field is a pair with itself.
"""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from jagline.features._features import Features
from jagline.features._reader import label_matrix
from jagline.features._splits import content_of
from jagline.features._timestamps import DAY
from jagline.features.kinds import IdField
from jagline.formats._chunk import column_key
from jagline.formats._keys import KeyCounts, KeyIndex, hash_integers
from jagline.loading._memory_store import MemoryStore
from jagline.remote._cache import temporary_folder
from jagline.store._store import Store
from jagline.util._files import explaining_os_errors

_FOLDS = 10
LEAST_ROWS = 3  # of a person's key that a model is told of, since the mean label of one row is that row's own
_NAME_OF_PERSON = re.compile(
    r"(^(uid|ip|phone)|user|customer|visitor|member|reviewer|client|account|student|person|player|buyer"
    r"|(?<!in)(?<!out)patient|subscriber|employee|viewer|email|cookie|session|device(?=id|ip))"
    r"(id|ip|idx|key|name|no|nbr|num|number|hash|uuid|address)?$"
)
_MOST_KEYS, _MOST_SUMS, _MOST_INPUTS = 1 << 22, 1 << 24, 1024  # a key has room for 512 terms
_MOST_SINGLES, _MOST_PAIRED = 64, 10
_MOST_DISTINCT = 0.9  # keys for each row: a key that is nearly unique is hardly ever met again
_FEWEST_DAYS, _MOST_DAYS, _BLOCKS = 8, 64, 32
_ALIKE_BY_CHANCE = 4
_SMOOTHING, _COUNT_SCALE = 2, 2

TABLE_ROWS = 1 << 27  # a key packs two table rows and its term's number into an int64
NO_KEY = -1
ONE = 1 << 20  # sums are in fixed point, so they do not depend on the rows' order, and taking rows out again is exact

_LARGEST_IN_MEMORY = 1 << 26  # bytes
_NUMBERS_AT_ONCE = 1 << 16
_TIMES_SAMPLED = 1 << 20
_SEED = 0x666F6C64
_ROWS_COMPARED, _STRETCHES = 1 << 17, 32
_FEWEST_IDS, _DEVIATIONS, _LEAST_GAP = 30, 5, 0.25  # the gap is in the labels' standard deviations

_ROWS_SEARCHED = 1 << 20


def most_keys(sums_per_key: int) -> int:
    """The budget of keys, over all terms."""
    return min(_MOST_KEYS, _MOST_SUMS // sums_per_key)


def countable_fields(features: Features) -> list[int]:
    """The numbers of the fields that a term may have: those with one id in each row."""
    fields = enumerate(features._schema.indexed)
    return [number for number, each in fields if isinstance(each, IdField) and not each.is_list]


def fields_of_people(features: Features) -> np.ndarray:
    """The countable fields that are named for a person. Hiding the rare keys of all fields would cost too much."""
    names = {field: column_key(features.field_columns[field]) for field in countable_fields(features)}
    return np.array([field for field, name in names.items() if _NAME_OF_PERSON.search(name)], np.int64)


def least_rows(terms: np.ndarray, people: np.ndarray) -> np.ndarray:
    """For each term, the sum of rows from which a model is told of a key."""
    return np.where(np.isin(terms, people).any(1), LEAST_ROWS * ONE, 0)


def inputs_from(
    counts: np.ndarray, sums: np.ndarray, weights: np.ndarray, priors: np.ndarray, are_shares: np.ndarray
) -> list[np.ndarray]:
    """What the model gets for keys with these counts: their log, and each signal's smoothed mean less its prior.

    A key without rows must give zeros. `sums` and `weights` have an array for each signal, of the shape of `counts`.
    """
    inputs = [np.log1p(counts) / _COUNT_SCALE]
    for total, weight, prior, is_share in zip(sums, weights, priors, are_shares, strict=True):
        excess = (total - weight * prior) / (weight + _SMOOTHING)
        inputs.append(_logit(prior + excess) - _logit(prior) if is_share else excess)
    return inputs


def priors_from(sums: np.ndarray, weights: np.ndarray, are_shares: np.ndarray) -> np.ndarray:
    """Each signal's mean over all the rows that are seen. That of a share is neither 0 nor 1."""
    return (sums + are_shares / 2) / (weights + 1)


def _logit(shares: np.ndarray) -> np.ndarray:
    return np.log(shares / (1 - shares))


def keys_of(first: Any, second: Any, term: Any) -> Any:
    """From int64 arrays or tensors: the table rows of the terms' two fields, and the terms' numbers."""
    return (term * TABLE_ROWS + first) * TABLE_ROWS + second


class Counts(NamedTuple):
    """Keys in ascending order, and their sums. The first key is `NO_KEY`, which holds the sums of all rows.

    `sums` is int64 [sums, keys]: the rows' count, then each signal's weighted sum and, where that can differ from the
    count, for each signal the weight of the rows that have it.
    """

    keys: np.ndarray
    sums: np.ndarray

    @classmethod
    def empty(cls, keys: np.ndarray, sums_per_key: int) -> Self:
        return cls(keys, np.zeros((sums_per_key, len(keys)), np.int64))

    def plus(self, other: Self) -> Self:
        keys = np.sort(np.append(self.keys, other.keys), kind="stable")  # which merges the two runs in linear time
        whole = self.empty(keys[np.append(True, keys[1:] != keys[:-1])], len(self.sums))
        for part in (self, other):
            whole.sums[:, np.searchsorted(whole.keys, part.keys)] += part.sums
        return whole

    def within_budget(self) -> Self:
        """Beyond the budget, the keys of the least weight are left out."""
        if len(self.keys) <= (most := most_keys(len(self.sums))):
            return self
        return self.where(np.sort(np.argsort(-self.sums[0], kind="stable")[:most]))

    def where(self, kept: np.ndarray) -> Self:
        return type(self)(self.keys[kept], self.sums[:, kept])

    def without(self, table_rows: np.ndarray) -> Self:
        """Without the keys that have one of these table rows."""
        is_gone = np.isin(self.keys % TABLE_ROWS, table_rows) | np.isin(
            self.keys // TABLE_ROWS % TABLE_ROWS, table_rows
        )
        return self.where(~is_gone | (self.keys == NO_KEY))

    def add(self, places: np.ndarray, amounts: np.ndarray) -> None:
        """Add rows, given the [rows, terms] places of their keys, with 0 for none, and their [rows, sums] amounts."""
        of_all_rows = self.sums[:, 0] + amounts.sum(0)
        for sums, own in zip(self.sums, amounts.T, strict=True):
            np.add.at(sums, places.ravel(), own.repeat(places.shape[1]))
        self.sums[:, 0] = of_all_rows

    def inputs(self, places: np.ndarray, are_shares: np.ndarray, least: np.ndarray | int = 0) -> np.ndarray:
        """What the model gets for the keys at these places, on a further axis. Place 0 or too few rows give zeros."""

        def signals(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            totals, weights = np.split(sums[1:], [len(are_shares)])
            return totals, weights if len(weights) else np.broadcast_to(sums[0], totals.shape)

        priors = priors_from(*signals(self.sums[:, 0] / ONE), are_shares)
        sums = self.sums.take(places, axis=1)
        sums = sums * (((places > 0) & (sums[0] >= least)) / ONE)
        return np.stack(inputs_from(sums[0], *signals(sums), priors, are_shares), axis=-1, dtype=np.float32)


def fields_with_hindsight(features: Features, store: Store | MemoryStore) -> dict[int, bool]:
    """The fields whose labels tell whether the id comes again, going by the order of rows that have no times.

    An id's last row then differs from the one before it. Counts that include an id's later rows would give that away.
    True means that ids with one row differ in the same way, so that even being in the vocabulary gives it away.
    """
    fields, first, start, batches = countable_fields(features), len(store) - _ROWS_COMPARED, 0, []
    for batch in store.batches() if fields and features._schema.time is None else ():
        if (start := start + len(batch)) > first:
            batches.append(batch[max(0, first - start + len(batch)) :])
    if not batches:
        return {}
    rows = pa.concat_batches(batches)
    signals = features.target.signals(label_matrix(rows))[:, 0].astype(float)
    signals = np.nan_to_num(signals, nan=np.nansum(signals) / max(1, np.isfinite(signals).sum()))
    # Each is taken relative to its neighbours, so that labels which drift, or a file sorted by label, show nothing.
    signals = np.concatenate([part - part.mean() for part in np.array_split(signals, min(_STRETCHES, len(rows)))])
    found, table_rows, least = {}, features._encoder.rows_by_field(rows), _LEAST_GAP * signals.std()
    for field in fields:
        order = np.argsort(table_rows[field], kind="stable")
        ids, own = table_rows[field][order], signals[order]
        is_first, is_last = np.diff(ids, prepend=-1) != 0, np.diff(ids, append=-1) != 0
        ends = np.flatnonzero(is_last & ~is_first & (ids >= features._encoder.first_id_row))
        if abs(gap := _clear_mean(own[ends] - own[ends - 1])) > least:
            is_alone = (is_first & is_last) | (ids == 2 * field + 1)
            found[field] = bool(_clear_mean(own[is_alone] - own[ends - 1].mean()) / gap > 0.5)
    return found


def _clear_mean(values: np.ndarray) -> float:
    """Their mean, or 0 if chance explains it."""
    is_clear = len(values) >= _FEWEST_IDS and values.sum() ** 2 > _DEVIATIONS**2 * np.square(values).sum()
    return float(values.mean()) if is_clear else 0.0


class Rows(ExitStack):
    """What statistics need of encoded rows. Large arrays lie on disk until this context manager ends.

    Args:
        fields: The numbers of the fields to keep, in ascending order.
        unit: The weight that counts as one row.
        people: As `fields_of_people`. If there are any, a row counts as one whatever its weight.

    Attributes:
        times: NaN where a row has none.
    """

    def __init__(
        self, features: Features, store: Store | MemoryStore, fields: Sequence[int], unit: float, people: np.ndarray
    ) -> None:
        super().__init__()
        self._features, self._store, self._fields, self._unit = features, store, np.array(fields), unit
        self.people, signals = people, len(features.target.signals_are_shares)
        has_weights = len(features.labels) > 1 or (len(people) and features._schema.weight)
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
        room, terms = most_keys(self.sums_per_key), []
        sizes = {field: len(self._distinct(np.array([[field, field]]), room)[1]) for field in self._fields.tolist()}
        largest = sorted((field for field in sizes if sizes[field] > 1), key=lambda field: -sizes[field])
        singles = [(field, field) for field in largest[:_MOST_SINGLES]]
        for term in [*singles, *combinations(largest[:_MOST_PAIRED], 2)]:
            counts = self._distinct(np.array([term]), room)[1]
            if 1 < len(counts) < room and len(counts) <= _MOST_DISTINCT * counts.sum():
                terms.append(term)
                room -= len(counts)
            if len(terms) == max(1, _MOST_INPUTS // (1 + len(self._features.target.signals_are_shares))):
                break
        return np.array(terms, np.int64).reshape(-1, 2)

    def counts(self, terms: np.ndarray, earlier: Counts | None = None) -> Counts:
        """These rows' sums, with the earlier ones, within the budget. A key that is kept has all its rows."""
        keys = np.sort(self._distinct(terms, most_keys(self.sums_per_key))[0])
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
        """Each row's fold, which it shares with its copies and, in ranking, with its group.

        Equal rows are no copies if independent columns would give as many: later rows will see such rows too.
        """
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
                units = np.where(expected < _ALIKE_BY_CHANCE, content, numbers.astype(np.uint64))
            folds[rows] = hash_integers(units, _SEED) % np.uint64(_FOLDS)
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
        if len(self.people):  # one heavy row is still one row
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


def unseen_inputs(
    rows: Rows, terms: np.ndarray, counts: Counts, are_shares: np.ndarray, *, since: float, calendar: bool
) -> np.ndarray:
    """float16 [rows, terms, inputs]: the training rows' statistics, from which each row's own label is absent.

    Rows with times see the earlier blocks of time. Rows without see the other folds of such rows, and since they may be
    of any time, they neither see nor are seen by rows with times.

    Args:
        counts: Of these rows, and of any earlier runs' rows.
        since: Only rows after this time see the earlier runs. If it is minus infinity, only rows without a time do.
    """
    places, inputs = rows.places(terms, counts.keys), rows.array(np.float16, len(terms), 1 + len(are_shares))
    starts = _block_starts(rows, since, calendar)
    folds = range(_FOLDS if not len(starts) or np.isnan(rows.times.min()) else 0)
    blocks = range(len(folds), len(folds) + len(starts))
    parts = rows.folds() if folds else rows.array(np.uint8)  # each row's fold or block
    for some in rows.pieces(1) if blocks else ():
        times = rows.times[some]
        parts[some] = np.where(np.isnan(times), parts[some], blocks.start + np.searchsorted(starts[1:], times, "right"))

    def rows_of(part: int) -> Iterator[np.ndarray]:
        size = next(rows.pieces(len(terms))).stop
        for start in range(0, len(parts), _ROWS_SEARCHED):
            found = start + np.flatnonzero(parts[start : start + _ROWS_SEARCHED] == part)
            yield from (found[first : first + size] for first in range(0, len(found), size))

    def sums_of(wanted: Iterable[int]) -> np.ndarray:
        own = Counts.empty(counts.keys, len(counts.sums))
        for some in (some for part in wanted for some in rows_of(part)):
            rows.add(own, places, some)
        return own.sums

    @np.errstate(invalid="ignore", divide="ignore")  # a resume on other rows has wrong sums, and `fit` then refuses it
    def show(sums: np.ndarray, part: int) -> None:
        for some in rows_of(part):
            inputs[some] = Counts(counts.keys, sums).inputs(places[some], are_shares, least_rows(terms, rows.people))

    seen = counts.sums - sums_of(blocks) if folds and since == -np.inf else sums_of(folds)
    for fold in folds:
        show(seen - sums_of([fold]), fold)

    seen[:] = 0
    first_after = blocks.start + np.searchsorted(starts, since, "right")
    for block in blocks:
        if block == first_after and since > -np.inf:
            seen += counts.sums - sums_of([*folds, *blocks])
        show(seen, block)
        seen += sums_of([block])
    return inputs


def _block_starts(rows: Rows, since: float, calendar: bool) -> np.ndarray:
    """In ascending order. None if the rows are to go by folds: all have one time, and no earlier rows to see."""
    first, last = np.fmin.reduce(rows.times), np.fmax.reduce(rows.times)
    if np.isnan(first) or (first == last and not -np.inf < since < first):
        return np.empty(0)
    days = np.unique((times := np.append(rows.sampled_times(), [first, last])) // DAY)
    if calendar and _FEWEST_DAYS <= len(days) <= _MOST_DAYS:
        chosen = days * DAY
    else:
        chosen = np.quantile(times, np.arange(_BLOCKS + 1) / _BLOCKS, method="lower")
    return np.unique(np.append(chosen, np.nextafter(since, np.inf)).clip(first, None))
