"""Going through long columns a block at a time, so that no step needs more than a few bytes for each row.

*Places* are row numbers in rising order: a `range`, or an array of them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

BLOCK_ROWS = 1 << 16
_MOST_PARTS, _SAMPLED_FOR_A_PART = 128, 256
_NARROW_TYPES = (np.int8, np.float16, np.float32)

Places = range | np.ndarray
Index = slice | np.ndarray


def blocks(places: Places) -> Iterator[Index]:
    for start in range(0, len(places), BLOCK_ROWS):
        some = places[start : start + BLOCK_ROWS]
        yield slice(some.start, some.stop) if isinstance(some, range) else some


def where(places: Places, test: Callable[[Index], np.ndarray]) -> Places:
    """The places for which `test` is true."""
    if all(test(block).all() for block in blocks(places)):
        return places
    found, kind = GrowingArray(), np.min_scalar_type(places[-1])
    for block in blocks(places):
        mask = test(block)
        found.add((np.flatnonzero(mask) + block.start if isinstance(block, slice) else block[mask]).astype(kind))
    return found.array()


def parts(keys: np.ndarray, places: Places) -> Iterator[Places]:
    """The places in up to 128 parts of about equal size, in the order of their keys. Equal keys share a part."""
    if (count := min(_MOST_PARTS, -(-len(places) // BLOCK_ROWS))) < 2:
        yield from [places] * count
        return
    drawn = np.random.default_rng(0).integers(len(places), size=count * _SAMPLED_FOR_A_PART)
    sample = np.sort(keys[drawn + places.start if isinstance(places, range) else places[drawn]])
    edges, numbers = np.unique(sample[_SAMPLED_FOR_A_PART::_SAMPLED_FOR_A_PART]), np.empty(len(keys), np.uint8)
    for block in blocks(places):
        numbers[block] = np.searchsorted(edges, keys[block])
    found = (where(places, lambda block: numbers[block] == number) for number in range(len(edges) + 1))  # noqa: B023
    yield from filter(len, found)


def sums_by_key(
    keys: np.ndarray, places: Places, values: Callable[[Index], Sequence[np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys in order, and [kinds of value, keys]: the sums of `values` over each key's rows."""

    def summed(keys: np.ndarray, columns: Any) -> tuple[np.ndarray, np.ndarray]:
        distinct, numbers = np.unique(keys, return_inverse=True)
        return distinct, np.stack([np.bincount(numbers, column) for column in columns])

    found = [summed(keys[block], values(block)) for block in blocks(places)]
    return found[0] if len(found) == 1 else summed(*map(np.hstack, zip(*found, strict=True)))


class GrowingArray:
    """An array that is added to, without the second copy that joining a list of arrays would need."""

    def __init__(self) -> None:
        self._bytes, self._like = bytearray(), np.empty(0, np.bool_)

    def add(self, rows: np.ndarray) -> None:
        if (kind := np.result_type(self._like, rows)) != self._like.dtype:
            self._bytes = bytearray(self.array().astype(kind).tobytes())
        self._like = np.empty((0, *rows.shape[1:]), kind)
        self._bytes += np.ascontiguousarray(rows, kind).data

    def array(self) -> np.ndarray:
        """A view of the rows. No more can be added while it lives."""
        return np.frombuffer(self._bytes, self._like.dtype).reshape(-1, *self._like.shape[1:])


def narrowed(values: np.ndarray) -> np.ndarray:
    """The same numbers in the smallest type that holds them exactly. A label of 0 or 1 takes one byte."""
    with np.errstate(all="ignore"):
        copies = (values.astype(kind) for kind in _NARROW_TYPES)
        return next((copy for copy in copies if np.array_equal(copy, values, equal_nan=True)), values)
