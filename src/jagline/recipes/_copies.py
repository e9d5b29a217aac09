"""A random hold-out of packed rows that keeps the copies of a row on one side, so that none is validated on itself."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import xxhash

import jagline as jl
from jagline.formats._raw_input import RowShare
from jagline.pipeline._preprocessor import PreprocessorT, announce_held_out
from jagline.recipes import Data, HoldOut, Setup, Splits
from jagline.recipes._stores import rows_where

_SETTING = "copies_together"
_USUAL_VALUE = 0.01  # a value in a larger share of the rows, such as the text "ok", is common and not copied


class CopiesTogether(HoldOut[PreprocessorT]):
    """Rows are copies if they agree in the first of the `content` columns that the store has."""

    content: tuple[str, ...]

    def splits(self, packed: Splits, data: Data, preprocessor: PreprocessorT) -> Splits:
        if not data.hold_out or packed.valid is not None:
            return packed
        store, numbers = packed.train, np.arange(len(packed.train))
        if _keeps_copies_together(data):
            numbers = _first_copies(store, next(name for name in self.content if name in store.schema))
        is_held = self.draw(numbers)
        train, valid = rows_where(store, ~is_held, "the training rows"), rows_where(store, is_held, "the held-out rows")
        announce_held_out(train, valid, self.noun)
        return replace(packed, train=train, valid=valid)

    def draw(self, numbers: np.ndarray) -> np.ndarray:
        """True for the rows to hold out. Rows with the same number go together."""
        return RowShare(self.share_of(len(numbers)), held_out=True).has(numbers)

    def _adjusted(self, setup: Setup, data: Data) -> Setup:
        return replace(setup, settings={**setup.settings, _SETTING: True}) if _keeps_copies_together(data) else setup


def _keeps_copies_together(data: Data) -> bool:
    """A resumed run divides its rows as it began to."""
    return data.resumed is None or _SETTING in data.resumed.settings["setup"]


def _first_copies(store: jl.Store, column: str) -> np.ndarray:
    """For each row, the number of the first row with the same value."""
    hashes = np.fromiter(_row_hashes(store, column), np.uint64, len(store))
    _, firsts, values, counts = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    return np.where(counts[values] > max(2, _USUAL_VALUE * len(store)), np.arange(len(store)), firsts[values])


def _row_hashes(store: jl.Store, column: str) -> Iterator[int]:
    for batch in store.batches([column]):
        values, bounds = batch[column], np.arange(len(batch) + 1)
        values = values.storage if isinstance(values, pa.ExtensionArray) else values
        while pa.types.is_nested(values.type):
            bounds = np.concatenate([[0], np.cumsum(values.value_lengths())])[bounds]
            values = values.flatten()
        yield from (xxhash.xxh3_64_intdigest(row.data) for row in np.split(values.to_numpy(), bounds[1:-1]))
