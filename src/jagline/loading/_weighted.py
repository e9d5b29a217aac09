"""Drawing rows by weight, with replacement."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from jagline.loading._batches import columns_of
from jagline.loading._gather import StoreSource
from jagline.loading._source import Source
from jagline.util._errors import JaglineError, choices

Weights = str | Sequence[float] | np.ndarray | Any  # a column's name, or a number for each row

_ROWS_AT_ONCE = 1 << 16


class WeightedRows:
    """Draws row numbers in proportion to their weights, from a cumulative sum that takes 8 bytes for each row.

    Attributes:
        identity: What a resume compares: the column's name, or a digest of the numbers.
    """

    def __init__(self, source: Source, weights: Weights) -> None:
        try:
            numbers = np.asarray(_column(source, weights) if isinstance(weights, str) else weights, np.float64)
        except (TypeError, ValueError) as error:
            raise JaglineError(f"weights must be a column of numbers, or a number for each row: {error}") from error
        if numbers.shape != (len(source),):
            raise JaglineError(f"weights needs one number for each of {len(source)} rows, not {numbers.shape}")
        for row in np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))[:1]:
            raise JaglineError(f"the weight of row {row} is {numbers[row]}; each must be finite and not negative")
        if len(numbers) and not numbers.any():
            raise JaglineError("all weights are 0, so no row can be drawn")
        self._ends = np.cumsum(numbers / numbers.max(initial=0))
        self.identity = weights if isinstance(weights, str) else {"digest": xxhash.xxh3_64_hexdigest(numbers.tobytes())}

    def draw(self, count: int, seed: int) -> np.ndarray:
        # The raw bits are the same in every version of numpy; what `Generator.random` makes of them need not be.
        shares = (np.random.PCG64(seed).random_raw(count) >> np.uint64(11)) * 2.0**-53
        return np.searchsorted(self._ends, shares * self._ends[-1], side="right")


def _column(source: Source, name: str) -> np.ndarray:
    whole = StoreSource(source.store, [name]) if isinstance(source, StoreSource) else source.with_all_columns()
    size, parts = _ROWS_AT_ONCE if isinstance(source, StoreSource) else 256, [np.empty(0)]
    for start in range(0, len(source), size):
        columns = columns_of(whole.fetch(np.arange(start, min(start + size, len(source)))), "label")
        if name not in columns:
            raise JaglineError(f"the data has no column {name!r} of weights; {choices(name, columns)}")
        parts.append(np.asarray(columns[name], np.float64))
    return np.concatenate(parts)
