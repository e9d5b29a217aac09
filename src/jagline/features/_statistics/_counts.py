"""`Counts`: the sums that are kept for each key."""

from typing import Any, NamedTuple, Self

import numpy as np

from jagline.features._statistics._rules import inputs_from, most_keys, priors_from

TABLE_ROWS = 1 << 27  # a key packs two table rows and its term's number into an int64
NO_KEY = -1
ONE = 1 << 20  # sums are in fixed point, so they do not depend on the rows' order, and taking rows out again is exact


def keys_of(first: Any, second: Any, term: Any) -> Any:
    """From int64 arrays or tensors: the table rows of the terms' two fields, and the terms' numbers."""
    return (term * TABLE_ROWS + first) * TABLE_ROWS + second


class Counts(NamedTuple):
    """Keys in ascending order, and their sums. The first key is `NO_KEY`, which holds the sums of all rows.

    `sums` is int64 [sums, keys]: the number of rows, then each signal's weighted sum and, if rows have weights or
    may lack a label, for each signal the weight of the rows that have it.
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

    def inputs(self, places: np.ndarray, are_shares: np.ndarray, least_rows: int) -> np.ndarray:
        """What the model gets for the keys at these places, on a further axis. Place 0 and rare keys give zeros."""

        def signals(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            totals, weights = np.split(sums[1:], [len(are_shares)])
            return totals, weights if len(weights) else np.broadcast_to(sums[0], totals.shape)

        priors = priors_from(*signals(self.sums[:, 0] / ONE), are_shares)
        sums = self.sums.take(places, axis=1)
        sums = sums * (((places > 0) & (sums[0] >= least_rows * ONE)) / ONE)
        return np.stack(inputs_from(sums[0], *signals(sums), priors, are_shares), axis=-1, dtype=np.float32)
