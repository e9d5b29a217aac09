"""Samples of the training rows: each column's first cells, to judge its kind, and rows from all over, to fit it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.formats._chunk import Chunk, column_key
from jagline.util._errors import JaglineError

SAMPLE_ROWS = 10_000
_SAMPLE_BYTES = 16 << 20  # of one column, so that long cells cannot make the sample huge
_MAX_SPARSE_CELLS = 5_000_000
_SPARSE_RATIO = 100
_FEWEST_KEPT_ROWS, _MOST_KEPT_ROWS, _MOST_KEPT_NUMBERS = 2048, 1 << 16, 1 << 22


@dataclass(eq=False)
class ColumnSample:
    """A column's first cells as text, with counts of those that are `numbers`, `fractions` and other `words`.

    `whole_column` reads all the column's cells, for the rare question that the first ones leave open.
    """

    name: str
    whole_column: Callable[[], Iterable[pa.Array]] = tuple
    numbers: int = 0
    fractions: int = 0
    holds_lists: bool = False
    point: str = ""  # as `Chunk._meaning_of_point` gives it
    size: int = 0
    split_lists: dict[str, list[list[str]]] = field(default_factory=dict)  # by separator, since several kinds ask
    _pieces: list[pa.Array] = field(default_factory=lambda: [pa.array([], pa.string())])
    _is_word: list[np.ndarray] = field(default_factory=lambda: [np.empty(0, bool)])

    @classmethod
    def of(cls, chunk: Chunk, name: str) -> "ColumnSample":
        sample = cls(name)
        sample.add(chunk, name, SAMPLE_ROWS)
        return sample

    def add(self, chunk: Chunk, name: str, rows: int) -> None:
        """Add the chunk's first `rows` cells."""
        if self.size >= _SAMPLE_BYTES:
            return
        text = chunk.text(name)[:rows]
        sizes = pc.binary_length(text).to_numpy()
        rows = int(np.count_nonzero(self.size + np.cumsum(sizes) - sizes < _SAMPLE_BYTES))
        self.size += int(sizes[:rows].sum())
        self.holds_lists |= pa.types.is_nested(chunk.columns[name].type)
        values, words, ambiguous = chunk.parse_numbers(name)
        self._pieces.append(text[:rows])
        self._is_word.append(words[:rows])
        self.numbers += int(np.count_nonzero(~np.isnan(values[:rows]) | ambiguous[:rows]))
        self.fractions += int(np.count_nonzero(np.abs(np.modf(values[:rows])[0]) > 0))
        self.point = self.point or (chunk._meaning_of_point(name) if self.numbers else "")

    @cached_property
    def rows(self) -> pa.Array:
        """A cell for each sampled row, empty ones too. A list's items are joined by `|`."""
        return pa.concat_arrays(self._pieces)

    @cached_property
    def cells(self) -> pa.Array:
        """The cells that are not empty."""
        return self.rows.filter(pc.not_equal(self.rows, ""))

    @cached_property
    def words(self) -> pa.Array:
        """The cells that are neither numbers nor a usual spelling of a missing number."""
        return self.rows.filter(np.concatenate(self._is_word))

    @cached_property
    def distinct(self) -> pa.Array:
        return pc.unique(self.cells)

    @property
    def mostly_numbers(self) -> bool:
        """A stray word among numbers is a fault to report, not a reason to call them all categories."""
        tolerated = max(1, self.numbers // 50) if self.numbers >= 10 else 0
        return self.numbers > 0 and len(self.words) <= tolerated


class RowSample:
    """The rows whose uint64 key is below a bound, which halves while more than `capacity` are.

    With hashes as keys, the sample is spread over the whole input, and does not depend on the pieces in which the rows
    arrive, nor on how samples of separate files are merged.
    """

    def __init__(self, width: int, capacity: int, dtype: type = np.float64) -> None:
        self._capacity, self.bound, self._count = capacity, np.uint64(2**64 - 1), 0
        self._keys = [np.empty(0, np.uint64)]
        self._values: list[np.ndarray] = [np.empty((width, 0), dtype)]

    @classmethod
    def within_budget(cls, width: int, total_width: int) -> Self:
        """One of several samples that hold `total_width` numbers of each row between them."""
        return cls(width, min(_MOST_KEPT_ROWS, max(_FEWEST_KEPT_ROWS, _MOST_KEPT_NUMBERS // total_width)))

    def add(self, values: np.ndarray, row_keys: np.ndarray) -> None:
        """`values` has the same number of entries for each key."""
        if len(rows := self.wanted(row_keys)):
            self._keys.append(row_keys.take(rows))
            self._values.append(np.ascontiguousarray(values.reshape(len(row_keys), -1).take(rows, axis=0).T))
            self._count += len(rows)
        while self._count > self._capacity:
            self._lower(self.bound >> np.uint64(1))

    def merge(self, other: Self) -> None:
        self._lower(np.uint64(min(self.bound, other.bound)))
        self.add(other.values().T, other.keys())

    def wanted(self, row_keys: np.ndarray) -> np.ndarray:
        """The places of the keys that `add` would keep."""
        return np.flatnonzero(row_keys <= self.bound)

    @property
    def share(self) -> float:
        """The expected share of the rows that are in the sample."""
        return float(self.bound) / 2**64

    def keys(self) -> np.ndarray:
        return np.concatenate(self._keys)

    def values(self) -> np.ndarray:
        """[width, sampled rows]"""
        return np.concatenate(self._values, axis=1)

    def _lower(self, bound: np.uint64) -> None:
        keys, self.bound = self.keys(), bound
        kept = self.wanted(keys)
        self._keys, self._values, self._count = [keys.take(kept)], [self.values().take(kept, axis=1)], len(kept)


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """True for each cell in which the regular expression is found."""
    if not len(cells):  # compiling a pattern may take milliseconds
        return np.zeros(0, bool)
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def share(cells: pa.Array, pattern: str) -> float:
    """The share of the cells in which the regular expression is found."""
    return float(matches(cells, pattern).mean()) if len(cells) else 0.0


def take_samples(read: Callable[[], Iterable[Chunk]], unread: Collection[str] = ()) -> dict[str, ColumnSample]:
    """A sample of each column, by `column_key`. Columns whose key is in `unread` get an empty sample.

    `read` gives the input's chunks from the start, each time it is called.
    """
    samples: dict[str, ColumnSample] = {}
    wanted, first_file, filled = SAMPLE_ROWS, None, 0
    for chunk in read():
        first_file = first_file or chunk.file
        rows = min(wanted, len(chunk))
        wanted -= rows
        keys = [column_key(name) for name in chunk.columns]
        if chunk.has_optional_keys:
            names = [name for key, name in zip(keys, chunk.columns, strict=True) if key not in unread]
            filled += sum(int(np.count_nonzero(pc.binary_length(chunk.text(name)[:rows]))) for name in names)
            _check_density(chunk.file, len({*samples, *keys}.difference(unread)), SAMPLE_ROWS - wanted, filled)
        counts = Counter(keys)
        for key, name in zip(keys, chunk.columns, strict=True):
            if key not in samples and chunk.file != first_file and not chunk.has_optional_keys:
                continue  # a column that the first file lacks
            sample = samples.setdefault(key, ColumnSample(name, partial(_whole_column, read, name)))
            if counts[key] > 1:
                raise JaglineError(f"{chunk.file}: {name!r} and another column differ only in case or spacing")
            if key not in unread:
                sample.add(chunk, name, rows)
        if not wanted:
            break
    return samples


def late_samples(chunks: Iterator[Chunk], names: Iterable[str]) -> dict[str, ColumnSample]:
    """Samples of JSON keys that the user named and the first rows lack. It reads on until it has met them all."""
    missing, samples = set(names), {}
    while missing and (chunk := next(chunks, None)) is not None:
        for name in list(missing):
            if found := chunk.find(name):
                samples[column_key(found)] = ColumnSample(found)
                samples[column_key(found)].add(chunk, found, len(chunk))
                missing.remove(name)
    return samples


def _whole_column(read: Callable[[], Iterable[Chunk]], name: str) -> Iterator[pa.Array]:
    return (chunk.text(found) for chunk in read() if (found := chunk.find(name)))


def _check_density(file: str, keys: int, rows: int, filled: int) -> None:
    """Every row is packed with every field, so a small file whose keys are really values would grow enormous."""
    if rows * keys > max(_MAX_SPARSE_CELLS, _SPARSE_RATIO * filled):
        raise JaglineError(
            f"{file} has {keys:,} different keys, each of which would be a field of every row, but its first "
            f"{rows:,} rows fill under 1 in {_SPARSE_RATIO} of those cells; put such keys in one list, as in "
            '"tags": ["color=red", "size=9"], or write libsvm rows'
        )
