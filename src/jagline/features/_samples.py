"""The first cells of each column, from which its kind is judged."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.formats import Chunk
from jagline.formats._chunk import column_key
from jagline.util._errors import JaglineError

SAMPLE_ROWS = 10_000
_SAMPLE_BYTES = 16 << 20  # of one column, so that long cells cannot make the sample huge
_MAX_SPARSE_CELLS = 5_000_000
_SPARSE_RATIO = 100


@dataclass
class Sample:
    name: str
    pieces: list[pa.Array] = field(default_factory=lambda: [pa.array([], pa.string())])
    numbers: int = 0
    fractions: int = 0
    words: int = 0
    size: int = 0
    holds_lists: bool = False

    def add(self, chunk: Chunk, name: str, rows: int) -> None:
        """The chunk's first `rows` cells."""
        if self.size >= _SAMPLE_BYTES:
            return
        text = chunk.text(name)[:rows]
        sizes = pc.binary_length(text).to_numpy()
        rows = int(np.count_nonzero(self.size + np.cumsum(sizes) - sizes < _SAMPLE_BYTES))
        self.size += int(sizes[:rows].sum())
        self.pieces.append(text[:rows])
        self.holds_lists |= pa.types.is_nested(chunk.columns[name].type)
        numbers, words = chunk.is_number(name)
        self.numbers += int(numbers[:rows].sum())
        if numbers[:rows].any():
            self.fractions += int(np.count_nonzero(np.abs(np.modf(chunk._parse_numbers(name).values[:rows])[0]) > 0))
        self.words += int(words[:rows].sum())

    @cached_property
    def cells(self) -> pa.Array:
        """Those that are not empty, as text. A list's items are joined by `|`."""
        cells = pa.concat_arrays(self.pieces)
        return cells.filter(pc.not_equal(cells, ""))

    @cached_property
    def distinct(self) -> pa.Array:
        return pc.unique(self.cells)

    @property
    def mostly_numbers(self) -> bool:
        """A stray word among numbers is a fault to report, not a reason to call them all categories."""
        tolerated = max(1, self.numbers // 50) if self.numbers >= 10 else 0
        return self.numbers > 0 and self.words <= tolerated


def share(cells: pa.Array, pattern: str) -> float:
    """The share of the cells in which the regular expression is found."""
    return float(pc.mean(pc.match_substring_regex(cells, pattern)).as_py() or 0)


def take_samples(chunks: Iterable[Chunk], unread: set[str]) -> dict[str, Sample]:
    """By column key. Columns whose key is in `unread` get an empty sample."""
    samples: dict[str, Sample] = {}
    wanted, first_file, filled = SAMPLE_ROWS, None, 0
    for chunk in chunks:
        first_file = first_file or chunk.file
        rows = min(wanted, len(chunk))
        wanted -= rows
        keys = [column_key(name) for name in chunk.columns]
        if chunk.has_optional_keys:
            read = [name for key, name in zip(keys, chunk.columns, strict=True) if key not in unread]
            filled += sum(int(np.count_nonzero(pc.binary_length(chunk.text(name)[:rows]))) for name in read)
            _check_density(chunk.file, len({*samples, *keys} - unread), SAMPLE_ROWS - wanted, filled)
        counts = Counter(keys)
        for key, name in zip(keys, chunk.columns, strict=True):
            if key not in samples and chunk.file != first_file and not chunk.has_optional_keys:
                continue  # a column that the first file lacks
            sample = samples.setdefault(key, Sample(name))
            if counts[key] > 1:
                raise JaglineError(f"{chunk.file}: {name!r} and another column differ only in case or spacing")
            if key not in unread:
                sample.add(chunk, name, rows)
        if not wanted:
            break
    return samples


def late_samples(chunks: Iterator[Chunk], names: Iterable[str]) -> dict[str, Sample]:
    """Of JSON keys that the user named and the first rows lack. It reads on until it has met them all."""
    missing, samples = set(names), {}
    while missing and (chunk := next(chunks, None)) is not None:
        for name in list(missing):
            if found := chunk.find(name):
                samples[column_key(found)] = Sample(found)
                samples[column_key(found)].add(chunk, found, len(chunk))
                missing.remove(name)
    return samples


def _check_density(file: str, keys: int, rows: int, filled: int) -> None:
    """Every row is packed with every field, so a small file whose keys are really values would grow enormous."""
    if rows * keys > max(_MAX_SPARSE_CELLS, _SPARSE_RATIO * filled):
        raise JaglineError(
            f"{file} has {keys:,} different keys, each of which would be a field of every row, but its first "
            f"{rows:,} rows fill under 1 in {_SPARSE_RATIO} of those cells; put such keys in one list, as in "
            '"tags": ["color=red", "size=9"], or write libsvm rows'
        )
