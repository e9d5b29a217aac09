"""A column's type, and its data as flat arrays: the one form that writing, gathering and batching share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from jagline.util._errors import JaglineError

TEXT_TYPES = ("string", "binary")
UNKNOWN = "null"  # only None or empty lists have been seen so far


@dataclass(frozen=True)
class Column:
    """`depth` list levels around entries of `dtype` (a numpy name, "string" or "binary") and `shape`."""

    name: str
    dtype: str
    shape: tuple[int, ...] = ()
    depth: int = 0

    @property
    def is_text(self) -> bool:
        return self.dtype in TEXT_TYPES

    @property
    def levels(self) -> int:
        """How many offset arrays the column has. Text is one more level, over bytes."""
        return self.depth + self.is_text

    @property
    def storage(self) -> np.dtype:
        return np.dtype("uint8" if self.is_text or self.dtype == UNKNOWN else self.dtype)

    @property
    def entry_bytes(self) -> int:
        return self.storage.itemsize * math.prod(self.shape)

    @property
    def type_name(self) -> str:
        entry = self.dtype + (str(list(self.shape)) if self.shape else "")
        return "list<" * self.depth + entry + ">" * self.depth

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Column":
        return cls(fields["name"], fields["dtype"], tuple(fields["shape"]), fields["depth"])

    def settled(self) -> "Column":
        """The type to use when the data never showed one: lists hold ids, and lone nulls are NaN."""
        if self.dtype != UNKNOWN:
            return self
        return replace(self, dtype="int64" if self.depth else "float32")


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def split_text(data: bytes, offsets: Sequence[int], dtype: str) -> list[Any]:
    pieces = [data[start:stop] for start, stop in pairwise(offsets)]
    return [piece.decode() for piece in pieces] if dtype == "string" else pieces


@dataclass(frozen=True)
class ColumnData:
    """Some rows of one column. Each offset array is int64, starts at 0 and points into the next level."""

    column: Column
    offsets: tuple[np.ndarray, ...]
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets[0]) - 1 if self.offsets else len(self.values)

    @property
    def has_entries(self) -> bool:
        """Whether the rows hold any number or string, rather than nulls and empty lists alone."""
        count = len(self.offsets[-1]) - 1 if self.column.is_text else len(self.values)
        return count > 0 and self.column.dtype != UNKNOWN

    def rows(self, start: int, stop: int) -> "ColumnData":
        kept = []
        for level in self.offsets:
            kept.append(level[start : stop + 1] - level[start])
            start, stop = level[start], level[stop]
        return ColumnData(self.column, tuple(kept), self.values[start:stop])

    def bytes_before(self) -> np.ndarray:
        """For each row, and for the end, the bytes that the rows before it take in a shard."""
        position = np.arange(len(self) + 1)
        total = np.zeros_like(position)
        for level in self.offsets:
            total += 4 * position
            position = level[position]
        return total + position * self.column.entry_bytes

    def to_python(self) -> list[Any]:
        """A Python value per row; fixed-shape entries are numpy arrays."""
        column = self.column
        if column.is_text:
            items = split_text(self.values.tobytes(), self.offsets[-1].tolist(), column.dtype)
        else:
            items = list(self.values.copy()) if column.shape else self.values.tolist()
        for level in reversed(self.offsets[: column.depth]):
            items = [items[start:stop] for start, stop in pairwise(level.tolist())]
        return items


def no_rows(column: Column) -> ColumnData:
    offsets = tuple(np.zeros(1, np.int64) for _ in range(column.levels))
    return ColumnData(column, offsets, np.zeros((0, *column.shape), column.storage))


def concatenate(parts: Sequence[ColumnData]) -> ColumnData:
    if len(parts) == 1:
        return parts[0]
    levels = zip(*(part.offsets for part in parts), strict=True)
    offsets = tuple(offsets_of(np.concatenate([np.diff(piece) for piece in level])) for level in levels)
    return ColumnData(parts[0].column, offsets, np.concatenate([part.values for part in parts]))


def row_holding(offsets: Sequence[np.ndarray], entry: int) -> int:
    """The row that an entry below these offset levels belongs to."""
    for level in reversed(offsets):
        entry = int(np.searchsorted(level, entry, side="right")) - 1
    return entry


def null_error(name: str, dtype: str, row: int) -> JaglineError:
    return JaglineError(
        f"column {name!r} has a null in row {row}, and no {dtype} value can stand for one; "
        "fill it in, or make the column a float (nulls become NaN) or a list (nulls become empty)"
    )
