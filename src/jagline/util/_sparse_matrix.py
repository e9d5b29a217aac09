"""A sparse matrix whose products keep only each row's largest values, so that their memory is bounded.

SciPy's product would first hold every value, and it has no selection by row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from jagline.util._jit import inner_kernel, kernel


@dataclass(frozen=True)
class SparseMatrix:
    """Row r has the entries from `offsets[r]` to `offsets[r + 1]`, in any order. The width is not recorded."""

    offsets: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, values: np.ndarray | float, height: int) -> Self:
        """`rows` has each entry's row, in ascending order."""
        filled = np.empty(len(rows), np.float32)
        filled[:] = values
        return cls(np.searchsorted(rows, np.arange(height + 1)), columns.astype(np.int32), filled)

    @classmethod
    def sum_of(cls, parts: Sequence["SparseMatrix"]) -> Self:
        """The sum of equally high matrices, with each row's columns in ascending order."""
        keys, places = np.unique(
            np.concatenate([each.rows << 32 | each.columns for each in parts]), return_inverse=True
        )
        sums = np.bincount(places, np.concatenate([each.values for each in parts]), len(keys))
        return cls.of(keys >> 32, keys & 0xFFFFFFFF, sums, len(parts[0]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def rows(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def with_values(self, values: np.ndarray) -> "SparseMatrix":
        return SparseMatrix(self.offsets, self.columns, values.astype(np.float32))

    def where(self, mask: np.ndarray) -> "SparseMatrix":
        kept = np.flatnonzero(mask)
        return SparseMatrix(np.searchsorted(kept, self.offsets), self.columns[kept], self.values[kept])

    def transposed(self, width: int) -> "SparseMatrix":
        order = np.argsort(self.columns, kind="stable")
        return self.of(self.columns[order], self.rows[order], self.values[order], width)

    def times(self, other: "SparseMatrix", width: int, most: int | None = None) -> "SparseMatrix":
        """The product, which is `width` wide, with the `most` largest values of each row."""
        return SparseMatrix(*_product(*self.arrays, *other.arrays, width, most or width))

    def top(self, most: int) -> "SparseMatrix":
        """The largest values of each row, in falling order. Of equal ones, the earlier entries come first."""
        offsets, places = _top(self.offsets, self.values, most)
        return SparseMatrix(offsets, self.columns[places], self.values[places])

    def places_of(self, wanted: "SparseMatrix", width: int) -> np.ndarray:
        """For each entry of `wanted`, the place of the entry that has its row and column here, or -1."""
        return _places(self.offsets, self.columns, wanted.offsets, wanted.columns, width)

    def at(self, wanted: "SparseMatrix", width: int) -> np.ndarray:
        """The values at the entries of `wanted`, with 0 where there is none."""
        return np.append(self.values, np.float32(0))[self.places_of(wanted, width)]

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.offsets, self.columns, self.values


@inner_kernel
def _largest(values: np.ndarray, most: int) -> np.ndarray:
    """Their places, in falling order. Most values lose to the last one that is kept, and so cost one comparison."""
    best, count = np.empty(min(most, len(values)), np.int64), 0
    for place in range(len(values)):
        if count == most and values[place] <= values[best[count - 1]]:
            continue
        count = min(count + 1, most)
        slot = count - 1
        while slot and values[best[slot - 1]] < values[place]:
            best[slot] = best[slot - 1]
            slot -= 1
        best[slot] = place
    return best


@kernel
def _top(offsets: np.ndarray, values: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    ends, places, done = np.zeros(len(offsets), np.int64), np.empty(len(values), np.int64), 0
    for row in range(len(offsets) - 1):
        for place in _largest(values[offsets[row] : offsets[row + 1]], most):
            places[done] = offsets[row] + place
            done += 1
        ends[row + 1] = done
    return ends, places[:done]


@kernel
def _product(
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    other_offsets: np.ndarray,
    other_columns: np.ndarray,
    other_values: np.ndarray,
    width: int,
    most: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    room = 0
    for row in range(len(offsets) - 1):
        terms = 0
        for inner in columns[offsets[row] : offsets[row + 1]]:
            terms += other_offsets[inner + 1] - other_offsets[inner]
        room += min(terms, most)
    ends, done = np.zeros(len(offsets), np.int64), 0
    found, totals = np.empty(room, np.int32), np.empty(room, np.float32)
    # A column's slot, from 1, is its place among those that the row has touched so far.
    slots, touched, sums = np.zeros(width, np.int32), np.empty(width, np.int32), np.empty(width, np.float32)
    for row in range(len(offsets) - 1):
        count = 0
        for entry in range(offsets[row], offsets[row + 1]):
            for other in range(other_offsets[columns[entry]], other_offsets[columns[entry] + 1]):
                column = other_columns[other]
                if not slots[column]:
                    touched[count], sums[count] = column, 0
                    count += 1
                    slots[column] = count
                sums[slots[column] - 1] += values[entry] * other_values[other]
        for slot in _largest(sums[:count], most) if count > most else np.arange(count):
            found[done], totals[done] = touched[slot], sums[slot]
            done += 1
        for column in touched[:count]:
            slots[column] = 0
        ends[row + 1] = done
    return ends, found[:done], totals[:done]


@kernel
def _places(
    offsets: np.ndarray, columns: np.ndarray, wanted_offsets: np.ndarray, wanted: np.ndarray, width: int
) -> np.ndarray:
    places, latest = np.empty(len(wanted), np.int64), np.zeros(width, np.int64)  # a column's place, from 1
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            latest[columns[entry]] = entry + 1
        for entry in range(wanted_offsets[row], wanted_offsets[row + 1]):
            places[entry] = latest[wanted[entry]] - 1 if latest[wanted[entry]] > offsets[row] else -1
    return places
