"""How fast each column's ids are replaced by new ones.

If all rows come from one population, the ids that a model will not know are like the rare ones of its training rows,
and about as many (Good and Turing's rule). Any further unknown ids were born since, and are like ordinary ids. A
field's turnover is the share of its known ids that training must hide, for the unknown ones to be that same mixture.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.features._encoder import Encoder
from jagline.store._store import Store

_LEAST, _MOST = 0.03, 0.5  # with more hidden, the known ids would hardly be learnt
_DEVIATIONS = 4
_LATEST_SHARE, _MOST_TIMES = 1 / 8, 1 << 20


class Shares(NamedTuple):
    """For each indexed field: how many of its entries are unknown, or can be expected to be, and how many it has."""

    unknown: np.ndarray
    entries: np.ndarray
    rare: np.ndarray | int = 0
    """Those of the unknown entries whose ids stayed rare, if that is known."""

    @property
    def share(self) -> np.ndarray:
        return self.unknown / np.maximum(self.entries, 1)


class IdCounts(NamedTuple):
    """Of every id that was met: its field, its count, and its table row or -1."""

    fields: np.ndarray
    counts: np.ndarray
    rows: np.ndarray

    @classmethod
    def read(cls, ids: Path, encoder: Encoder) -> "IdCounts":
        table = pq.ParquetFile(ids).read(["field", "count", "place"])
        fields, counts, places = (column.fill_null(-1).to_numpy() for column in table.columns)
        rows = np.where(places < 0, -1, places + encoder.first_id_row)
        return cls(*(each[fields >= 0] for each in (fields, counts, rows)))

    def expected(self, encoder: Encoder, min_count: int) -> Shares:
        """Leave any one entry out, and its id is unknown if it was counted at most `min_count` times."""
        parts = (self.counts * (self.counts <= min_count), self.counts)
        unknown, entries = (np.bincount(self.fields, part, encoder.layout.indexed_fields) for part in parts)
        return Shares(unknown, entries)


def observed(encoder: Encoder, batches: Iterable[pa.RecordBatch], also_unknown: np.ndarray | None = None) -> Shares:
    """The unknown ids of encoded rows. `also_unknown` are table rows that count as such. Missing ids are no entries."""
    count = encoder.layout.indexed_fields
    unknown, entries, rare = np.zeros((3, count))
    for batch in batches if count else ():
        rows, fields = encoder.entries_of(batch)
        is_unknown = rows == 2 * fields + 1
        if also_unknown is not None:
            rare += np.bincount(fields, is_unknown, count)
            is_unknown |= np.isin(rows, also_unknown, kind="table")
        unknown += np.bincount(fields, is_unknown, count)
        entries += np.bincount(fields, rows != 2 * fields, count)
    return Shares(unknown, entries, rare)


def turnover(expected: Shares, later: Shares) -> list[float]:
    """For each indexed field. It is 0 where later rows have no more unknown ids than chance explains."""
    usual = np.maximum(expected.share, later.rare / later.entries.clip(1))  # more passers-by are no turnover
    excess = later.share - usual
    noise = np.sqrt(usual * (1 - usual) * (2 / expected.entries.clip(1) + 1 / later.entries.clip(1)))
    is_clear = (excess > np.maximum(_LEAST, _DEVIATIONS * noise)) & (expected.entries > 0)
    return np.where(is_clear, np.minimum(excess / (1 - usual).clip(_LEAST), _MOST), 0).round(2).tolist()


def turnover_within(store: Store, encoder: Encoder, ids: IdCounts, min_count: int) -> list[float]:
    """That of the latest of a store's rows, against the rows before them. `ids` are counted over all of them."""
    every = max(1, len(store) // _MOST_TIMES)
    times = np.concatenate([batch["time"].to_numpy()[::every] for batch in store.batches(["time"])])
    if not len(times := times[~np.isnan(times)]):
        return []
    start = np.quantile(times, 1 - _LATEST_SHARE, method="higher")
    if start == times.max() and (times == start).mean() > 0.5:  # as in one day's rows with only a date
        return []

    count = encoder.layout.indexed_fields
    # Of the late rows: each table row's entries in `index` and in histories. The last is for ids without a row.
    indexed, in_histories = np.zeros((2, encoder.layout.table_rows + 1), np.int64)
    of_fields = np.zeros(count, np.int64)
    for batch in store.batches():
        if (is_late := batch["time"].to_numpy() >= start).any():
            rows, fields = encoder.entries_of(batch := batch.filter(is_late))
            np.add.at(indexed, rows, 1)
            of_fields += np.bincount(fields, minlength=count)
            for name in encoder._histories:
                np.add.at(in_histories, batch[name].flatten().to_numpy(), 1)
    earlier = ids._replace(counts=ids.counts - indexed[ids.rows] - in_histories[ids.rows])
    missing, rare = indexed[: 2 * count].reshape(count, 2).T
    new = np.bincount(ids.fields, indexed[ids.rows] * (earlier.counts < min_count), count)
    later = Shares(rare + new, of_fields - missing, rare)
    unknown, entries, _ = earlier.expected(encoder, min_count)
    return turnover(Shares(unknown - later.rare, entries - later.rare), later)
