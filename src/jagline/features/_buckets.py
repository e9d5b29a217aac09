"""Quantile buckets for numeric columns, from a bounded sample of the training rows."""

from bisect import bisect_left

import numpy as np

from jagline.formats._keys import hash_integers
from jagline.util._jit import kernel

_SEED = 0x73616D70
_MOST_ROWS = 1 << 16
_MOST_CELLS = 1 << 22
_FEWEST_IN_BUCKET = 50  # sampled rows, unless the user asks for more buckets
_LARGEST = float(np.finfo(np.float64).max)


class NumberSample:
    """The rows whose number hashes below a bound, which halves while too many do.

    So the sample is spread over the whole input, and does not depend on the pieces in which the rows arrive.
    """

    def __init__(self, columns: int) -> None:
        self._capacity = min(_MOST_ROWS, max(2048, _MOST_CELLS // max(columns, 1)))
        self._bound = np.uint64(2**64 - 1)
        self._seen = 0
        self._hashes = [np.empty(0, np.uint64)]
        self._values = [np.empty((columns, 0))]

    def add(self, columns: list[np.ndarray]) -> None:
        if not columns:
            return
        hashes = hash_integers(np.arange(self._seen, self._seen + len(columns[0])), _SEED)
        self._seen += len(hashes)
        if len(rows := np.flatnonzero(hashes <= self._bound)):
            self._hashes.append(hashes[rows])
            self._values.append(np.stack([column[rows] for column in columns]))
        while sum(map(len, self._hashes)) > self._capacity:
            self._bound >>= np.uint64(1)
            hashes, values = np.concatenate(self._hashes), np.concatenate(self._values, axis=1)
            self._hashes, self._values = [hashes[hashes <= self._bound]], [values[:, hashes <= self._bound]]

    def values(self) -> np.ndarray:
        """[columns, sampled rows]"""
        return np.concatenate(self._values, axis=1)


def bucket_edges(values: np.ndarray, buckets: int) -> list[float]:
    """Where each bucket but the first begins.

    Buckets hold equal shares of the rows. A value that alone exceeds a share gets one bucket, and those that it leaves
    over go to the other values: a column that is 95% zeros has nearly all its buckets in its tail.
    """
    # Adding zero turns -0.0 into 0.0, so that the edges do not depend on which of them came first.
    distinct, counts = np.unique(np.clip(values[~np.isnan(values)], -_LARGEST, _LARGEST) + 0.0, return_counts=True)
    if len(distinct) <= buckets:
        return list(map(float, distinct[1:]))
    total, below = int(counts.sum()), np.cumsum(counts) - counts

    def starts(shares: int) -> np.ndarray:
        return (np.diff(below * shares // total) > 0) | (counts[1:] * shares >= total)

    most = max(buckets, total // _FEWEST_IN_BUCKET)
    shares = bisect_left(range(1, most + 1), buckets, key=lambda shares: starts(shares).sum())
    return list(map(float, distinct[1:][starts(shares)]))


@kernel
def bucket_numbers(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The bucket of each value, from 0. Unlike `searchsorted`, this search has no branch for the processor to guess."""
    buckets, left = np.zeros(len(values), np.int32), len(edges) + 1
    while left > 1:
        half = left // 2
        for row in range(len(values)):
            buckets[row] += half * (values[row] >= edges[np.uint64(buckets[row] + half - 1)])
        left -= half
    return buckets
