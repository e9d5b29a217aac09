"""64-bit keys for ids of any kind, and hash tables to count them and to look them up.

Saved vocabularies hold these hashes, so the functions can never change.
"""

import numpy as np
import pyarrow as pa

from jagline.formats._cells import string_buffers
from jagline.formats._input_file import MAX_DISTINCT_KEYS
from jagline.util._errors import JaglineError
from jagline.util._jit import kernel, mix, pointer, prefetch, reversed_bytes, word_at

_LOOKAHEAD = 16
_FIRST_SLOTS = 1 << 12
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_COUNT_BITS, _MOST_COUNTED = np.uint64(32), np.uint64(2**32 - 1)  # a count's payload has the key's position above it


def hash_text(text: pa.Array, seed: int = 0, *, empty: int | None = None) -> np.ndarray:
    """A uint64 for each string. Each `seed`, from 0 to 2^64-1, gives unrelated keys.

    A null counts as an empty string, whose key may be set with `empty`.
    """
    text = text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
    text = text if text.type == pa.string() else text.cast(pa.string())
    keys = np.empty(len(text), np.uint64)
    buffers = string_buffers(text.fill_null("") if text.null_count else text)
    _hash_strings(*buffers, np.uint64(seed), empty is not None, np.uint64(empty or 0), keys)
    return keys


def hash_parts(text: pa.Array, sizes: np.ndarray, seeds: np.ndarray, *, empty: int) -> np.ndarray:
    """As `hash_text`, for strings without nulls, of which each run of `sizes` has a uint64 seed of its own."""
    return _hash_parts(*string_buffers(text), sizes, seeds, np.uint64(empty))


def hash_integers(numbers: np.ndarray, seed: int | np.ndarray = 0) -> np.ndarray:
    """A uint64 for each integer, with one `seed` for all or one for each. Under one seed no two collide."""
    numbers = _as_keys(numbers)
    return _hash_integers(numbers, np.broadcast_to(np.asarray(seed, np.uint64), numbers.shape))


class KeyCounts:
    """How often each uint64 key was added, up to 2^32-1. Memory grows by 23 to 46 bytes for each distinct key."""

    def __init__(self) -> None:
        self._slots = np.zeros((_FIRST_SLOTS, 2), np.uint64)
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, keys: np.ndarray) -> np.ndarray:
        """Count the keys, and return the int32 position of each in `distinct()`."""
        keys, positions, done = _as_keys(keys), np.empty(len(keys), np.int32), 0
        while done < len(keys):
            if (room := len(self._slots) * 7 // 10 - self._size) < len(self._slots) // 20:
                self._slots = _rehashed(self._slots, 2 * len(self._slots))
                continue
            self._size = _count(self._slots, self._size, keys[done : done + room], positions[done:])
            done += room
            require_few_keys(self._size)
        return positions

    def distinct(self) -> np.ndarray:
        """The keys, in the order in which they first came."""
        used, keys = self._slots[self._slots[:, 1] != 0], np.empty(self._size, np.uint64)
        keys[used[:, 1] >> _COUNT_BITS] = used[:, 0]
        return keys

    def counts(self) -> np.ndarray:
        """How often each of `distinct()` was added."""
        payloads, counts = self._slots[self._slots[:, 1] != 0, 1], np.empty(self._size, np.int64)
        counts[payloads >> _COUNT_BITS] = payloads & _MOST_COUNTED
        return counts

    def frequent(self, min_count: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """The keys seen at least `min_count` times, in ascending order, and their counts."""
        kept = self._slots[self._slots[:, 1] & _MOST_COUNTED >= max(min_count, 1)]
        kept = kept[np.argsort(kept[:, 0])]
        return kept[:, 0].copy(), (kept[:, 1] & _MOST_COUNTED).astype(np.int64)


def require_few_keys(count: int) -> None:
    if count > MAX_DISTINCT_KEYS:
        raise JaglineError(
            f"the input has over {MAX_DISTINCT_KEYS:,} distinct ids, the limit for a vocabulary; "
            "hash them into a fixed number of rows, or ignore the columns that are different in each row"
        )


class KeyIndex:
    """Finds the position of a key among fixed, distinct uint64 `keys`."""

    def __init__(self, keys: np.ndarray) -> None:
        entries = np.stack([_as_keys(keys), np.arange(1, len(keys) + 1, dtype=np.uint64)], axis=1)
        self._slots = _rehashed(entries, max(_FIRST_SLOTS, 1 << (2 * len(keys)).bit_length()))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """int32 positions, with -1 for a key that is not there."""
        return _find(self._slots, _as_keys(keys))


def _as_keys(numbers: np.ndarray) -> np.ndarray:
    if numbers.dtype.kind not in "iu" or numbers.ndim != 1:
        raise JaglineError(f"keys must be a vector of integers, not {numbers.dtype} of shape {numbers.shape}")
    keys = np.ascontiguousarray(numbers, np.uint64).view()
    keys.flags.writeable = False  # one array type, so that each kernel compiles once
    return keys


@kernel
def _hash_strings(
    offsets: np.ndarray, data: np.ndarray, seed: np.uint64, sets_empty: bool, empty: np.uint64, keys: np.ndarray
) -> None:
    """Each whole word is mixed in as little-endian, then the remaining bytes, perhaps none, as a big-endian number."""
    address, salt = np.int64(data.ctypes.data), mix(seed)
    for row in range(len(keys)):
        at, end = np.int64(offsets[row]), np.int64(offsets[row + 1])
        state, is_empty = salt + np.uint64(end - at) * _SPREAD, sets_empty & (at == end)
        while end - at > 8:
            state = mix(state ^ pointer(address + at, np.uint64)[0])
            at += 8
        # Masks choose from here on, since a branch on a cell's size is often guessed wrong.
        word, is_whole = word_at(address, at, len(data)), np.uint64(-np.int64(end - at == 8))
        tail = (reversed_bytes(word) >> np.uint64(1)) >> np.uint64((63 - 8 * (end - at)) & 63)
        key = mix((mix(state ^ word) & is_whole) | ((state ^ tail) & ~is_whole))
        keys[row] = key ^ ((key ^ empty) & np.uint64(-np.int64(is_empty)))


@kernel
def _hash_parts(
    offsets: np.ndarray, data: np.ndarray, sizes: np.ndarray, seeds: np.ndarray, empty: np.uint64
) -> np.ndarray:
    keys, start = np.empty(sizes.sum(), np.uint64), 0
    for part in range(len(sizes)):
        _hash_strings(offsets[start:], data, seeds[part], True, empty, keys[start : start + sizes[part]])
        start += sizes[part]
    return keys


@kernel
def _hash_integers(numbers: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    keys = np.empty(len(numbers), np.uint64)
    for row in range(len(keys)):
        keys[row] = mix(mix(numbers[row]) ^ seeds[row])
    return keys


# A slot is (key, payload), and a payload of 0 marks it free. Tables are a power of two long and never full.


@kernel
def _home(slots: np.ndarray, key: np.uint64) -> np.uint64:
    """A key's first slot. The key is mixed again, since it may be a small integer and not a hash."""
    spread = key * _SPREAD
    return (spread ^ (spread >> np.uint64(32))) & np.uint64(len(slots) - 1)


@kernel
def _slot(slots: np.ndarray, key: np.uint64) -> np.uint64:
    at = _home(slots, key)
    while slots[at, 0] != key and slots[at, 1] != 0:
        at = (at + np.uint64(1)) & np.uint64(len(slots) - 1)
    return at


@kernel
def _count(slots: np.ndarray, size: int, keys: np.ndarray, positions: np.ndarray) -> int:
    address = np.int64(slots.ctypes.data)
    for row in range(len(keys)):
        prefetch(address + 16 * np.int64(_home(slots, keys[min(row + _LOOKAHEAD, len(keys) - 1)])))
        at = _slot(slots, keys[row])
        payload = slots[at, 1]
        if not payload:
            slots[at, 0], payload = keys[row], np.uint64(size) << _COUNT_BITS
            size += 1
        slots[at, 1] = payload + np.uint64(payload & _MOST_COUNTED != _MOST_COUNTED)
        positions[row] = payload >> _COUNT_BITS
    return size


@kernel
def _find(slots: np.ndarray, keys: np.ndarray) -> np.ndarray:
    address, positions = np.int64(slots.ctypes.data), np.empty(len(keys), np.int32)
    for row in range(len(keys)):
        prefetch(address + 16 * np.int64(_home(slots, keys[min(row + _LOOKAHEAD, len(keys) - 1)])))
        positions[row] = np.int64(slots[_slot(slots, keys[row]), 1]) - 1
    return positions


@kernel
def _rehashed(entries: np.ndarray, size: int) -> np.ndarray:
    slots = np.zeros((size, 2), np.uint64)
    for row in range(len(entries)):
        if entries[row, 1] != 0:
            at = _slot(slots, entries[row, 0])
            slots[at, 0], slots[at, 1] = entries[row, 0], entries[row, 1]
    return slots
