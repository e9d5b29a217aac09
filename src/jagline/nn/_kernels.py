"""Compiled work on the rows of a CPU table. Ids are checked by the lookups; the other kernels trust them."""

import numpy as np
import torch
from torch import Tensor

from jagline._jit import CACHE_LINE, kernel, mix, prefetch

KERNEL_TYPES = (torch.float32, torch.float64)
_AHEAD = 12  # rows are asked for this far ahead, since a large table's rows are never in the cache


def suits_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in KERNEL_TYPES and tensor.is_contiguous()


@kernel
def _prefetch_row(table: np.ndarray, ids: np.ndarray, position: int) -> None:
    if position + _AHEAD < len(ids):
        start = np.int64(table.ctypes.data) + ids[position + _AHEAD] * table.strides[0]
        for offset in range(0, min(table.strides[0], 4 * CACHE_LINE), CACHE_LINE):
            prefetch(start + offset)
        prefetch(start + table.strides[0] - 1)


@kernel
def fill_first_values(table: np.ndarray, seed: int, bound: float, first: int, stride: int) -> None:
    """Uniform in (-bound, bound), from the seed and the row's number alone, and the same on every processor."""
    for row in range(table.shape[0]):
        key = mix(mix(np.uint64(seed)) ^ np.uint64(first + row * stride))
        for column in range(table.shape[1]):
            bits = np.int64(mix(key + np.uint64(column)) >> np.uint64(40))
            table[row, column] = np.float32(((bits + 0.5) / (1 << 23) - 1.0) * bound)


@kernel
def first_outside(ids: np.ndarray, limit: int) -> int:
    """The position of the first id that is not in [0, limit), or -1."""
    for position in range(len(ids)):
        if ids[position] < 0 or ids[position] >= limit:
            return position
    return -1


@kernel
def copy_rows(table: np.ndarray, ids: np.ndarray, out: np.ndarray) -> int:
    """out[i] = table[ids[i]]. Returns `first_outside`."""
    outside = first_outside(ids, len(table))
    if outside < 0:
        for position in range(len(ids)):
            _prefetch_row(table, ids, position)
            source, target = table[ids[position]], out[position]
            for column in range(len(target)):
                target[column] = source[column]
    return outside


@kernel
def sum_rows(
    table: np.ndarray, ids: np.ndarray, groups: np.ndarray, weights: np.ndarray | None, out: np.ndarray
) -> int:
    """out[groups[i]] += weights[i] * table[ids[i]]. Returns `first_outside`."""
    outside = first_outside(ids, len(table))
    if outside < 0:
        for position in range(len(ids)):
            _prefetch_row(table, ids, position)
            source, target = table[ids[position]], out[groups[position]]
            for column in range(len(target)):
                target[column] += source[column] if weights is None else weights[position] * source[column]
    return outside


@kernel
def merge_into(
    slots: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    count: int,
    ids: np.ndarray,
    values: np.ndarray,
    picks: np.ndarray | None,
    weights: np.ndarray | None,
) -> int:
    """Add weights[i] * values[picks[i]] to the sum for ids[i], and return the new number of distinct rows.

    `slots` is an open hash table, a power of two long, of 1 + a row's place in `rows`. Rows keep the order in which
    they first appear, and each sum the order of its terms, so the result depends on the input's order alone.
    """
    mask = len(slots) - 1
    for position in range(len(ids)):
        row = np.int64(ids[position])
        slot = np.int64((np.uint64(row) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)) & mask
        while slots[slot] and rows[slots[slot] - 1] != row:
            slot = (slot + 1) & mask
        if not slots[slot]:
            rows[count] = row
            for column in range(sums.shape[1]):
                sums[count, column] = 0
            count += 1
            slots[slot] = count
        source = values[position] if picks is None else values[picks[position]]
        target = sums[slots[slot] - 1]
        for column in range(len(target)):
            target[column] += source[column] if weights is None else weights[position] * source[column]
    return count


@kernel
def bin_row_squares(values: np.ndarray, bins: np.ndarray) -> bool:
    """Add each row's sum of squares to `bins[exponent]`, as two halves of a mantissa. False if one is not finite."""
    for row in range(values.shape[0]):
        square = 0.0
        for column in range(values.shape[1]):
            square += np.float64(values[row, column]) * np.float64(values[row, column])
        if not np.isfinite(square):
            return False
        bits = np.float64(square).view(np.int64)
        exponent = bits >> 52
        if exponent:
            bins[exponent, 0] += bits & ((1 << 26) - 1)
            bins[exponent, 1] += ((bits >> 26) & ((1 << 26) - 1)) | (1 << 26)
    return True


# In the updates, `settings` has the table's type, so that float32 rows are computed in float32 as torch's are.


@kernel
def sgd(table: np.ndarray, rows: np.ndarray, gradients: np.ndarray, settings: np.ndarray) -> None:
    scale, rate = settings
    for position in range(len(rows)):
        _prefetch_row(table, rows, position)
        weights, gradient = table[rows[position]], gradients[position]
        for column in range(len(weights)):
            weights[column] -= rate * (scale * gradient[column])


@kernel
def adagrad(
    table: np.ndarray, rows: np.ndarray, gradients: np.ndarray, settings: np.ndarray, squares: np.ndarray
) -> None:
    scale, rate, epsilon = settings
    for position in range(len(rows)):
        _prefetch_row(table, rows, position)
        _prefetch_row(squares, rows, position)
        weights, square, gradient = table[rows[position]], squares[rows[position]], gradients[position]
        for column in range(len(weights)):
            slope = scale * gradient[column]
            square[column] += slope * slope
            weights[column] -= rate * slope / (np.sqrt(square[column]) + epsilon)


@kernel
def adam(
    table: np.ndarray,
    rows: np.ndarray,
    gradients: np.ndarray,
    settings: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
) -> None:
    scale, rate, epsilon, decay, shrink, new_mean, beta2, new_square, correction = settings
    for position in range(len(rows)):
        _prefetch_row(table, rows, position)
        _prefetch_row(means, rows, position)
        _prefetch_row(squares, rows, position)
        row = rows[position]
        weights, mean, square, gradient = table[row], means[row], squares[row], gradients[position]
        for column in range(len(weights)):
            slope = scale * gradient[column] + decay * weights[column]
            mean[column] += new_mean * (slope - mean[column])
            square[column] = beta2 * square[column] + new_square * slope * slope
            move = rate * mean[column] / (np.sqrt(square[column]) / correction + epsilon)
            weights[column] = shrink * weights[column] - move


@kernel
def adamax(
    table: np.ndarray,
    rows: np.ndarray,
    gradients: np.ndarray,
    settings: np.ndarray,
    means: np.ndarray,
    peaks: np.ndarray,
) -> None:
    scale, rate, epsilon, decay, new_mean, beta2 = settings
    for position in range(len(rows)):
        _prefetch_row(table, rows, position)
        _prefetch_row(means, rows, position)
        _prefetch_row(peaks, rows, position)
        row = rows[position]
        weights, mean, peak, gradient = table[row], means[row], peaks[row], gradients[position]
        for column in range(len(weights)):
            slope = scale * gradient[column] + decay * weights[column]
            mean[column] += new_mean * (slope - mean[column])
            peak[column] = max(beta2 * peak[column], abs(slope) + epsilon)
            weights[column] -= rate * mean[column] / peak[column]
