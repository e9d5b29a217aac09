"""Compiled loops for shuffling, cutting by token budget, gathering and padding."""

from functools import partial

import numpy as np

from jagline.store._manifest import BLOCK_SHIFT
from jagline.util._jit import CACHE_LINE, copy_bytes, kernel, mix, pointer, prefetch, zero_bytes

# The columns of the `buffers` table, which has a line for each offsets or values buffer to gather.
SLOT, IS_OUTERMOST, IS_OFFSETS, ENTRY_BITS, IS_PACKED = range(5)
# The planes of the `spans` array: for each buffer and row, the buffer's address and the row's items in it.
ADDRESS, START, STOP = range(3)
_ROWS_AHEAD = 16


@kernel
def permutation_range(start: int, stop: int, count: int, key: int) -> np.ndarray:
    """Positions `start` to `stop` of a permutation of `range(count)`, without building the rest of it.

    A Feistel network permutes the next power of two; a result of `count` or more is fed in again until it fits.
    """
    bits = 6  # fewer bits than this mix poorly
    while (1 << bits) < count:
        bits += 1
    low_bits = np.uint64(bits // 2)
    low_mask, high_mask = np.uint64((1 << (bits // 2)) - 1), np.uint64((1 << (bits - bits // 2)) - 1)
    keys = np.empty(6, np.uint64)
    for turn in range(6):
        keys[turn] = mix(mix(np.uint64(key)) + np.uint64(turn))
    rows = np.arange(start, stop)
    # Walking all unfinished places together keeps the multiplications of different places independent.
    waiting, left = np.arange(stop - start), stop - start
    while left:
        unfinished = 0
        for place in waiting[:left]:
            high, low = np.uint64(rows[place]) >> low_bits, np.uint64(rows[place]) & low_mask
            for turn in range(0, 6, 2):
                high ^= mix(low ^ keys[turn]) & high_mask
                low ^= mix(high ^ keys[turn + 1]) & low_mask
            rows[place] = np.int64((high << low_bits) | low)
            waiting[unfinished] = place
            unfinished += rows[place] >= count
        left = unfinished
    return rows


@kernel
def cut_by_budget(lengths: np.ndarray, budget: int) -> np.ndarray:
    """Where batches begin and end if each takes rows while they fit. A row over the budget is a batch alone."""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    batches, used = 0, 0
    for row in range(len(lengths)):
        if row > bounds[batches] and used + lengths[row] > budget:
            batches += 1
            bounds[batches] = row
            used = 0
        used += lengths[row]
    bounds[batches + 1] = len(lengths)
    return bounds[: batches + 2]


@kernel
def gather(
    rows: np.ndarray, bounds: np.ndarray, buffers: np.ndarray, shards: tuple[np.ndarray, ...]
) -> tuple[list[np.ndarray], np.ndarray, int]:
    """Copy batch after batch, where batch `i` is `rows[bounds[i]:bounds[i + 1]]`, until `locate` finds an obstacle.

    Returns an array for each buffer of each finished batch, then the obstacle as `locate` gives it.
    """
    copies = [np.empty(0, np.uint8)][:0]  # empty, but of a type that numba can tell
    for batch in range(len(bounds) - 1):
        spans, totals, unverified, bad_shard = locate(rows[bounds[batch] : bounds[batch + 1]], buffers, shards)
        if len(unverified) or bad_shard >= 0:
            return copies, unverified, bad_shard
        copies.extend(copy_spans(buffers, spans, totals))
    return copies, np.zeros(0, np.int64), -1


@kernel
def locate(
    rows: np.ndarray, buffers: np.ndarray, shards: tuple[np.ndarray, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Find where the rows lie in each buffer, reading verified blocks only.

    Returns the spans, each buffer's total of items, the blocks to verify before calling again (none when done), and
    the shard whose offsets point outside their buffer (or -1).
    """
    chunks, chunk_starts, chunk_shards, addresses, first_blocks, verified = shards
    spans = np.empty((3, len(buffers), len(rows)), np.int64)
    totals = np.zeros(len(buffers), np.int64)
    unverified = np.zeros(0, np.int64)
    row_chunks = _chunks_holding(rows, chunk_starts)
    blocked = False
    for b in range(len(buffers)):
        starts, stops = spans[START, b], spans[STOP, b]
        if buffers[b, IS_OUTERMOST]:
            for i in range(len(rows)):
                starts[i] = rows[i] - chunk_starts[row_chunks[i]]
                stops[i] = starts[i] + 1
        elif blocked:
            continue
        else:
            for i in range(len(rows)):
                offsets = pointer(spans[ADDRESS, b - 1, i], np.int32)
                starts[i], stops[i] = offsets[spans[START, b - 1, i]], offsets[spans[STOP, b - 1, i]]
        where, bits, extra = np.uint64(1 + 2 * buffers[b, SLOT]), buffers[b, ENTRY_BITS], buffers[b, IS_OFFSETS]
        total, ready, mapped = 0, True, True
        for i in range(len(rows)):
            chunk, start, stop = row_chunks[i], starts[i], stops[i]
            shard, position = np.uint64(chunk_shards[chunk]), chunks[chunk, where]
            if not (start >= 0) & (start <= stop) & (stop <= chunks[chunk, where + np.uint64(1)]):
                return spans, totals, unverified, chunk_shards[chunk]
            base = addresses[shard]  # read once: another thread may be mapping the shard
            spans[ADDRESS, b, i] = base + position
            total += stop - start
            if extra:  # offsets, which the next level reads
                prefetch(base + position + 4 * start)
            first, last = _blocks(position, start, stop + extra, bits)
            ends = np.uint64(first_blocks[shard] + first), np.uint64(first_blocks[shard] + last)
            ready &= verified[ends[0]] & verified[ends[1]] & (last - first < 2)
            mapped &= base != 0
        totals[b], blocked = total, False
        if not (ready and mapped):
            positions, firsts = chunks[:, where][row_chunks], first_blocks[chunk_shards[row_chunks]]
            more = _unverified(spans[ADDRESS, b], positions, starts, stops + extra, bits, firsts, verified)
            unverified, blocked = np.concatenate((unverified, more)), len(more) > 0
    return spans, totals, unverified, -1


@kernel
def _chunks_holding(rows: np.ndarray, chunk_starts: np.ndarray) -> np.ndarray:
    """A binary search for all rows at once, with no branch to mispredict."""
    found, width = np.zeros(len(rows), np.uint64), len(chunk_starts) - 1
    while width > 1:
        half = np.uint64(width // 2)
        for i in range(len(rows)):
            found[i] += half * np.uint64(chunk_starts[found[i] + half] <= rows[i])
        width -= width // 2
    return found


@kernel
def _blocks(position: int, start: int, stop: int, bits: int) -> tuple[int, int]:
    """The first and last block of a shard under some items of a buffer."""
    first, end = position + (start * bits >> 3), position + ((stop * bits + 7) >> 3)
    return first >> BLOCK_SHIFT, max(first, end - 1) >> BLOCK_SHIFT


@kernel
def _unverified(
    addresses: np.ndarray,
    positions: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    bits: int,
    first_blocks: np.ndarray,
    verified: np.ndarray,
) -> np.ndarray:
    """The blocks under these spans that are not verified, or were not mapped when the span's address was taken."""
    found = []
    for i in range(len(positions)):
        first, last = _blocks(positions[i], starts[i], stops[i], bits)
        for block in range(first_blocks[i] + first, first_blocks[i] + last + 1):
            if not verified[block] or addresses[i] == positions[i]:
                found.append(block)
    return np.array(found, np.int64)


@kernel
def copy_spans(buffers: np.ndarray, spans: np.ndarray, totals: np.ndarray) -> list[np.ndarray]:
    """The located rows' bytes, an array per buffer: offsets as int64 from 0, booleans a byte each."""
    copies = []
    for b in range(len(buffers)):
        addresses, starts, stops, bits = spans[ADDRESS, b], spans[START, b], spans[STOP, b], buffers[b, ENTRY_BITS]
        if buffers[b, IS_OFFSETS]:
            copies.append(aligned_bytes(8 * (totals[b] + 1)))
            _copy_offsets(addresses, starts, stops, np.int64(copies[b].ctypes.data))
        elif buffers[b, IS_PACKED]:
            copies.append(aligned_bytes(totals[b] * bits))
            _copy_bits(addresses, starts, stops, bits, np.int64(copies[b].ctypes.data))
        else:
            copies.append(aligned_bytes(totals[b] * bits // 8))
            _copy_entries(addresses, starts, stops, bits // 8, np.int64(copies[b].ctypes.data))
    return copies


@kernel
def aligned_bytes(size: int) -> np.ndarray:
    """Bytes aligned as torch aligns its own: BLAS results can depend on where their input lies."""
    room = np.empty(size + CACHE_LINE, np.uint8)
    skip = -np.int64(room.ctypes.data) % CACHE_LINE
    return room[skip : skip + size]


@kernel
def _copy_offsets(addresses: np.ndarray, starts: np.ndarray, stops: np.ndarray, target: int) -> None:
    out = pointer(target, np.int64)
    out[0], done = 0, 0
    for i in range(len(addresses)):
        offsets = pointer(addresses[i], np.int32)
        for item in range(starts[i], stops[i]):
            out[done + 1] = out[done] + offsets[item + 1] - offsets[item]
            done += 1


@kernel
def _copy_bits(addresses: np.ndarray, starts: np.ndarray, stops: np.ndarray, bits: int, target: int) -> None:
    out, done = pointer(target, np.uint8), 0
    for i in range(len(addresses)):
        packed = pointer(addresses[i], np.uint8)
        for bit in range(starts[i] * bits, stops[i] * bits):
            out[done] = (packed[bit >> 3] >> (bit & 7)) & 1
            done += 1


@kernel
def _copy_entries(addresses: np.ndarray, starts: np.ndarray, stops: np.ndarray, size: int, target: int) -> None:
    for i in range(len(addresses)):
        ahead = i + _ROWS_AHEAD
        if ahead < len(addresses):
            first = addresses[ahead] + starts[ahead] * size
            end = min(addresses[ahead] + stops[ahead] * size, first + 8 * CACHE_LINE)
            for line in range(first & -CACHE_LINE, end, CACHE_LINE):
                prefetch(line)
        length = (stops[i] - starts[i]) * size
        copy_bytes(target, addresses[i] + starts[i] * size, length)
        target += length


@partial(kernel, nogil=False)  # getting the GIL back would take longer than the work
def longest_row(offsets: np.ndarray, entries: int) -> int:
    """The greatest row length, or -1 unless the offsets rise from 0 to `entries`."""
    longest = 0
    for row in range(len(offsets) - 1):
        if offsets[row + 1] < offsets[row]:
            return -1
        longest = max(longest, offsets[row + 1] - offsets[row])
    return longest if offsets[0] == 0 and offsets[-1] == entries else -1


@kernel
def pad_rows(offsets: np.ndarray, source: int, target: int, size: int, width: int) -> None:
    """Copy each row's first `width` entries of `size` bytes, and fill the rest of its line with zeros."""
    for row in range(len(offsets) - 1):
        used = min(offsets[row + 1] - offsets[row], width) * size
        copy_bytes(target, source + offsets[row] * size, used)
        zero_bytes(target + used, width * size - used)
        target += width * size


@kernel
def copy_blocks(blocks: np.ndarray, target: int) -> None:
    """Each line of `blocks` is a place after the address `target`, the address to copy from, and a number of bytes."""
    for block in range(len(blocks)):
        copy_bytes(target + blocks[block, 0], blocks[block, 1], blocks[block, 2])
