"""Lists of numbers as two numpy arrays, for packing and transforms, which need no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.features._spelling import as_lists


@dataclass(frozen=True)
class Lists:
    values: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_arrow(cls, column: pa.Array) -> Self:
        return cls(pc.list_flatten(column).to_numpy(), lengths_of(column))

    @classmethod
    def from_ragged(cls, ragged: Any) -> Self:
        return cls(ragged.values.numpy(), ragged.lengths.numpy())

    @classmethod
    def empty(cls, rows: int, dtype: type = np.int64) -> Self:
        return cls(np.empty(0, dtype), np.zeros(rows, np.int64))

    @classmethod
    def joined(cls, rows: Sequence[np.ndarray]) -> Self:
        return cls(np.concatenate(rows), np.array(list(map(len, rows))))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def row_ids(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def positions(self) -> np.ndarray:
        """How many values of its row come before each value."""
        return positions_in(self.lengths)

    @property
    def ages(self) -> np.ndarray:
        """How many values of its row come after each value."""
        return np.repeat(self.lengths - 1, self.lengths) - self.positions

    def at(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self.values[self.starts[rows] + positions]

    def with_values(self, values: np.ndarray) -> "Lists":
        return Lists(values, self.lengths)

    def take(self, rows: Any, lengths: np.ndarray | None = None) -> "Lists":
        """Gather these rows, whole or cut to their first `lengths` values."""
        lengths = self.lengths[rows] if lengths is None else lengths
        return Lists(self.values[self.places_of(rows, lengths)], lengths)

    def places_of(self, rows: Any, lengths: np.ndarray) -> np.ndarray:
        """Where the first `lengths` values of these rows lie."""
        return np.repeat(self.starts[rows], lengths) + positions_in(lengths)

    def where(self, mask: np.ndarray, others: "Lists") -> "Lists":
        """Each row from these lists where `mask` is true, and otherwise from `others`."""
        return self.above(others).take(np.where(mask, 0, len(self)) + np.arange(len(self)))

    def above(self, others: "Lists") -> "Lists":
        """These rows, and then those of `others`."""
        return Lists(np.concatenate([self.values, others.values]), np.concatenate([self.lengths, others.lengths]))

    def followed_by(self, others: "Lists") -> "Lists":
        """Each row's values, and then those of the same row of `others`."""
        order = np.argsort(np.concatenate([self.row_ids, others.row_ids]), kind="stable")
        return Lists(np.concatenate([self.values, others.values])[order], self.lengths + others.lengths)

    def padded(self, fill: int) -> np.ndarray:
        """int64 [rows, longest, ...], at least one entry wide."""
        padded = np.full((len(self), max(1, self.lengths.max(initial=0)), *self.values.shape[1:]), fill, np.int64)
        padded[self.row_ids, self.positions] = self.values
        return padded

    def latest(self, most: int | np.ndarray) -> "Lists":
        """The last `most` values of each row."""
        lengths = np.minimum(self.lengths, most)
        starts = self.starts + self.lengths - lengths
        return Lists(self.values[np.repeat(starts, lengths) + positions_in(lengths)], lengths)

    def filter(self, mask: np.ndarray) -> "Lists":
        """Keep the values for which `mask` is true. Every row stays."""
        return Lists(self.values[mask], np.bincount(self.row_ids[mask], minlength=len(self)))

    def to_ragged(self) -> "jl.Ragged":
        import torch  # here, so that packing needs no torch

        return jl.Ragged(torch.from_numpy(self.values), torch.from_numpy(np.append(self.starts, len(self.values))))

    def to_arrow(self) -> pa.Array:
        return as_lists(pa.array(self.values), self.lengths)


def positions_in(lengths: np.ndarray) -> np.ndarray:
    """Each entry's place in its row: [2, 0, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def is_list(column: pa.Array) -> bool:
    return bool(pa.types.is_list(column.type) or pa.types.is_large_list(column.type))


def lengths_of(column: pa.Array) -> np.ndarray:
    return pc.list_value_length(column).to_numpy().astype(np.int64)


def places_in(ordered: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The place of each `wanted` value in an ascending array, which is not empty, or -1."""
    places = np.searchsorted(ordered, wanted).clip(max=len(ordered) - 1)
    return np.where(ordered[places] == wanted, places, -1)


def occurrences_before(keys: np.ndarray) -> np.ndarray:
    """How often each key has come before: [7, 5, 7, 7] gives [0, 0, 1, 2]."""
    order, counts = np.argsort(keys, kind="stable"), np.empty(len(keys), np.int64)
    counts[order] = positions_in(np.diff(np.flatnonzero(is_first(keys[order])), append=len(keys)))
    return counts


def distinct_and_places(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique(numbers, return_inverse=True)` for numbers from 0, with no sorting unless they are far apart."""
    size = int(numbers.max(initial=0)) + 1
    if size > 64 * len(numbers):
        return np.unique(numbers, return_inverse=True)
    is_present, places = np.zeros(size, bool), np.empty(size, np.int64)
    is_present[numbers] = True
    distinct = np.flatnonzero(is_present)
    places[distinct] = np.arange(len(distinct))
    return distinct.astype(numbers.dtype), places[numbers]


def is_first(*columns: np.ndarray) -> np.ndarray:
    """True for each row that differs from the one before it in any column."""
    first = np.ones(len(columns[0]), bool)
    first[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return first
