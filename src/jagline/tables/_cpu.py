"""`RowKernels` for contiguous float32 and float64 tables on the CPU, compiled by numba."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagline.tables._local import use_huge_pages
from jagline.tables._protocols import (
    SKIP,
    Bags,
    Decay,
    RowGradient,
    Rule,
    UpdateSettings,
    are_same_ids,
    refuse_id,
    square_sum,
)
from jagline.util._errors import JaglineError
from jagline.util._jit import CACHE_LINE, copy_bytes, kernel, lowest_bit, mix, prefetch, zero_bytes
from jagline.util._numbers import Number
from jagline.util._threads import Team, parallel_over_rows, team_for

Array = np.ndarray


def parallel_kernel(work: Any, *, reorders: bool = False) -> Any:
    """Make a kernel `(team, *arguments)` of `work(start, stop, *arguments)`. The team's threads share out the rows."""

    def run(team: Team, *arguments: Any) -> None:
        in_parallel(team, arguments)  # type: ignore[name-defined]  # noqa: F821

    # numba cannot cache a closure, so `run` gets globals of its own. Its cache is named for `work`, and its file.
    name = f"{work.__name__}_in_parallel"
    code = run.__code__.replace(co_filename=work.__code__.co_filename, co_name=name, co_qualname=name)
    names = {"__name__": work.__module__, "in_parallel": parallel_over_rows(work, reorders=reorders)}
    return kernel(FunctionType(code, names))


# --- Compiled work on the rows of a CPU table. The kernels trust their ids: check them with `first_outside`.
#
# The loops index whole arrays, and pass helpers numbers alone: numba counts the references to each view and argument,
# which takes several times as long as a row's arithmetic.

_AHEAD = 32  # rows are prefetched this far ahead, since a large table is never in the cache


@kernel
def _prefetch_row(table: int, row: int, size: int) -> None:
    """Prefetch a row's first cache lines. The processor follows a longer row by itself."""
    start = np.int64(table) + row * size
    prefetch(start)
    if size > CACHE_LINE or size & (size - 1):  # it may span lines
        prefetch(start + min(size - 1, CACHE_LINE))
        prefetch(start + min(size - 1, 2 * CACHE_LINE))
        prefetch(start + min(size - 1, 3 * CACHE_LINE))


@kernel
def fill_first_values(table: Array, seed: int, bound: float, first: int, stride: int) -> None:
    """Fill rows uniformly in (-bound, bound). A value depends on the seed and its position alone, on any processor."""
    for row in range(table.shape[0]):
        key = mix(mix(np.uint64(seed)) ^ np.uint64(first + row * stride))
        for column in range(table.shape[1]):
            bits = np.int64(mix(key + np.uint64(column)) >> np.uint64(40))
            table[row, column] = np.float32(((bits + 0.5) / (1 << 23) - 1.0) * bound)


@kernel
def first_outside(ids: Array, limit: int) -> int:
    """The position of the first id that is not in [0, limit), or -1."""
    outside: bool | np.bool_ = False
    for position in range(len(ids)):  # with no early end, so that it is vectorised
        outside |= np.uint64(ids[position]) >= np.uint64(limit)
    if outside:
        for position in range(len(ids)):
            if ids[position] < 0 or ids[position] >= limit:
                return position
    return -1


@parallel_kernel
def copy_rows(start: int, stop: int, table: Array, ids: Array, out: Array) -> None:
    """out[i] = table[ids[i]]."""
    size, last = table.shape[1] * table.itemsize, len(ids) - 1
    if table.shape[1] == 1:  # as in a click model's wide part; a call to copy the bytes would take longer
        for position in range(start, stop):
            prefetch(np.int64(table.ctypes.data) + ids[min(position + 2 * _AHEAD, last)] * size)
            out[position, 0] = table[np.uint64(ids[position]), 0]
        return
    source, target = np.int64(table.ctypes.data), np.int64(out.ctypes.data)
    for position in range(start, stop):
        _prefetch_row(source, ids[min(position + _AHEAD, last)], size)
        copy_bytes(target + position * size, source + ids[position] * size, size)


@kernel
def sum_rows(table: Array, ids: Array, groups: Array, weights: Array | None, out: Array) -> None:
    """out[groups[i]] += weights[i] * table[ids[i]]."""
    size, last = table.shape[1] * table.itemsize, len(ids) - 1
    for position in range(len(ids)):
        _prefetch_row(table.ctypes.data, ids[min(position + _AHEAD, last)], size)
        row, group = np.uint64(ids[position]), np.uint64(groups[position])
        weight = np.float32(1) if weights is None else weights[position]
        for column in range(table.shape[1]):
            out[group, column] += weight * table[row, column]


@kernel
def number_rows(ids: Array, slots: Array, rows: Array, count: int, places: Array) -> int:
    """Number the distinct ids as they first appear, after `count` earlier ones, and return the new count.

    `places[i]` becomes the number of `ids[i]`, and `rows[1 + number]` that id. `slots` is an open hash table, a
    power of two long, of 1 + a number.
    """
    mask, found = np.uint64(len(slots) - 1), np.uint64(count)
    shift = np.uint64(63 - lowest_bit(np.uint64(len(slots))))  # the product's highest bits spread near ids best
    for position in range(len(ids)):
        row = ids[position]
        slot = (np.uint64(row) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(1) >> shift
        rows[0] = row  # an empty slot matches too, so no branch has to guess whether an id is new
        while rows[slots[slot]] != row:
            slot = (slot + np.uint64(1)) & mask
        held = np.uint64(slots[slot])
        is_new = np.uint64(held == 0)
        rows[found + np.uint64(1)] = row
        found += is_new
        held += is_new * found
        slots[slot], places[position] = held, held - np.uint64(1)
    return int(np.int64(found))


@parallel_kernel
def add_rows(
    start: int,
    stop: int,
    sums: Array,
    is_first: bool,
    places: Array,
    values: Array,
    picks: Array | None,
    weights: Array | None,
) -> None:
    """sums[places[i]] += weights[i] * values[picks[i]], in the order of i. The range is one of the rows of `sums`."""
    if is_first:
        size = sums.shape[1] * sums.itemsize
        zero_bytes(np.int64(sums.ctypes.data) + start * size, (stop - start) * size)
    for position in range(len(places)):
        place = places[position]
        if np.uint64(np.int64(place) - start) >= np.uint64(stop - start):
            continue
        pick = np.uint64(position if picks is None else picks[position])
        weight = np.float32(1) if weights is None else weights[position]
        if sums.shape[1] == 1:  # setting up the vectorised loop would take longer
            sums[place, 0] += weight * values[pick, 0]
            continue
        for column in range(sums.shape[1]):
            sums[place, column] += weight * values[pick, column]


@parallel_kernel
def decay_rows(
    start: int, stop: int, table: Array, rows: Array, gradients: Array, decay: Array, scale: Any, out: Array
) -> None:
    """out[i] = gradients[i] + decay[rows[i]] / scale * table[rows[i]]."""
    size, last = table.shape[1] * table.itemsize, len(rows) - 1
    for position in range(start, stop):
        row, coming = np.uint64(rows[position]), rows[min(position + _AHEAD, last)]
        _prefetch_row(table.ctypes.data, coming, size)
        prefetch(np.int64(decay.ctypes.data) + coming * decay.strides[0])
        factor = table.dtype.type(decay[row]) / scale
        for column in range(table.shape[1]):
            out[position, column] = gradients[position, column] + table[row, column] * factor


# In the updates, `settings` holds the fields of `UpdateSettings` in the table's dtype, so that float32 rows are
# computed in float32 as torch's are.


@parallel_kernel
def sgd(start: int, stop: int, table: Array, rows: Array, gradients: Array, settings: Array) -> None:
    scale, rate = settings[:2]
    size, last = table.shape[1] * table.itemsize, len(rows) - 1
    for position in range(start, stop):
        row = np.uint64(rows[position])
        _prefetch_row(table.ctypes.data, rows[min(position + _AHEAD, last)], size)
        for column in range(table.shape[1]):
            table[row, column] -= rate * (scale * gradients[position, column])


@parallel_kernel
def adagrad(
    start: int, stop: int, table: Array, rows: Array, gradients: Array, settings: Array, squares: Array
) -> None:
    scale, rate, epsilon = settings[:3]
    size, last = table.shape[1] * table.itemsize, len(rows) - 1
    for position in range(start, stop):
        row, coming = np.uint64(rows[position]), rows[min(position + _AHEAD, last)]
        _prefetch_row(table.ctypes.data, coming, size)
        _prefetch_row(squares.ctypes.data, coming, size)
        for column in range(table.shape[1]):
            gradient = scale * gradients[position, column]
            squares[row, column] = square = squares[row, column] + gradient * gradient
            table[row, column] -= rate * gradient / (np.sqrt(square) + epsilon)


@parallel_kernel
def rowwise(
    start: int, stop: int, table: Array, rows: Array, gradients: Array, settings: Array, squares: Array
) -> None:
    scale, rate, epsilon = settings[:3]
    size, last, width = table.shape[1] * table.itemsize, len(rows) - 1, table.dtype.type(table.shape[1])
    for position in range(start, stop):
        row, coming = np.uint64(rows[position]), rows[min(position + _AHEAD, last)]
        _prefetch_row(table.ctypes.data, coming, size)
        _prefetch_row(squares.ctypes.data, coming, table.itemsize)
        total = table.dtype.type(0)
        for column in range(table.shape[1]):
            gradient = scale * gradients[position, column]
            total += gradient * gradient
        squares[row, 0] = square = squares[row, 0] + total / width
        factor = rate * scale / (np.sqrt(square) + epsilon)
        for column in range(table.shape[1]):
            table[row, column] -= factor * gradients[position, column]


@parallel_kernel
def adam(
    start: int, stop: int, table: Array, rows: Array, gradients: Array, settings: Array, means: Array, squares: Array
) -> None:
    scale, rate, epsilon, decay, shrink, new_mean, beta2, new_square, correction = settings[:9]
    size, last = table.shape[1] * table.itemsize, len(rows) - 1
    for position in range(start, stop):
        row, coming = np.uint64(rows[position]), rows[min(position + _AHEAD, last)]
        _prefetch_row(table.ctypes.data, coming, size)
        _prefetch_row(means.ctypes.data, coming, size)
        _prefetch_row(squares.ctypes.data, coming, size)
        for column in range(table.shape[1]):
            weight, mean = table[row, column], means[row, column]
            gradient = scale * gradients[position, column] + decay * weight
            means[row, column] = mean = mean + new_mean * (gradient - mean)
            squares[row, column] = square = beta2 * squares[row, column] + new_square * gradient * gradient
            table[row, column] = shrink * weight - rate * mean / (np.sqrt(square) / correction + epsilon)


@parallel_kernel
def adamax(
    start: int, stop: int, table: Array, rows: Array, gradients: Array, settings: Array, means: Array, peaks: Array
) -> None:
    scale, rate, epsilon, decay, _, new_mean, beta2 = settings[:7]
    size, last = table.shape[1] * table.itemsize, len(rows) - 1
    for position in range(start, stop):
        row, coming = np.uint64(rows[position]), rows[min(position + _AHEAD, last)]
        _prefetch_row(table.ctypes.data, coming, size)
        _prefetch_row(means.ctypes.data, coming, size)
        _prefetch_row(peaks.ctypes.data, coming, size)
        for column in range(table.shape[1]):
            weight, mean = table[row, column], means[row, column]
            gradient = scale * gradients[position, column] + decay * weight
            means[row, column] = mean = mean + new_mean * (gradient - mean)
            peaks[row, column] = peak = max(beta2 * peaks[row, column], abs(gradient) + epsilon)
            table[row, column] = weight - rate * mean / peak


# --- The kernels behind the `RowKernels` interface.

_LEAST_SUMS = 1 << 16  # numbers for each thread, since every thread passes over all the entries
KERNEL_TYPES = (torch.float32, torch.float64)
_UPDATES = {"sgd": sgd, "adagrad": adagrad, "rowwise": rowwise, "adam": adam, "adamax": adamax}


def suits_cpu_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in KERNEL_TYPES and tensor.is_contiguous()


def _number_type(count: int) -> type[np.unsignedinteger]:
    return np.uint32 if count < 2**32 else np.uint64


def first_rows(rows: range, dim: int, seed: int, bound: float) -> Tensor:
    """The first values of some rows of a table. They are made here whatever its device, so that all devices agree."""
    values = use_huge_pages(torch.empty((len(rows), dim), dtype=torch.float32, device="cpu"), filled=False)
    fill_first_values(values.numpy(), seed, bound, rows.start, rows.step)
    return values


class CpuKernels:
    """`RowKernels` on the CPU. A merge keeps rows in order of first appearance, and adds their terms in order."""

    def __init__(self) -> None:
        self.forget_ids()

    def read(self, table: Tensor, ids: Tensor, bags: Bags | None) -> Tensor:
        rows, wanted = table.numpy(), ids.numpy()
        if (outside := first_outside(wanted, len(rows))) >= 0:
            refuse_id(int(wanted[outside]), len(rows))
        if bags is None:
            out = table.new_empty((len(wanted), rows.shape[1]))
            copy_rows(team_for(len(wanted)), rows, wanted, out.numpy())
            return out
        if first_outside(bags.groups.numpy(), bags.size) >= 0:
            raise JaglineError(f"groups must be at least 0 and less than the count, {bags.size}")
        out = table.new_zeros((bags.size, rows.shape[1]))
        weights = None if bags.weights is None else bags.weights.numpy()
        sum_rows(rows, wanted, bags.groups.numpy(), weights, out.numpy())
        return out

    def merge(self, parts: Sequence[RowGradient], rows: int) -> RowGradient:
        ids = [part.rows for part in parts]
        if not are_same_ids(ids, self._ids):
            self._number(ids)
        sums = parts[0].values.new_empty((len(self._rows), parts[0].values.shape[1]))
        team = team_for(len(sums), _LEAST_SUMS // sums.shape[1] + 1)
        for number, (places, (_, *terms)) in enumerate(zip(self._places, parts, strict=True)):
            add_rows(
                team, sums.numpy(), number == 0, places, *(None if term is None else term.numpy() for term in terms)
            )
        return RowGradient(torch.from_numpy(self._rows), sums)

    add = merge

    def decayed(self, table: Tensor, gradient: RowGradient, decay: Decay, scale: Number) -> RowGradient:
        weights, rows, values = table.numpy(), gradient.rows.numpy(), gradient.values.numpy()
        if not isinstance(decay, Tensor):
            out, places = table * (decay / scale), rows.astype(_number_type(len(table)))
            add_rows(team_for(len(out), len(out) + 1), out.numpy(), False, places, values, None, None)
            return RowGradient.of(out)
        out = torch.empty_like(gradient.values)
        factors = (decay if decay.itemsize > 2 else decay.float()).numpy(force=True)  # numba has no half floats
        decay_rows(team_for(len(rows)), weights, rows, values, factors, weights.dtype.type(scale), out.numpy())
        return RowGradient(gradient.rows, out)

    def square_sum(self, gradient: RowGradient) -> float:
        return square_sum([gradient.values])

    def update(
        self, rule: Rule, tensors: list[Tensor], gradient: RowGradient, settings: UpdateSettings | Tensor
    ) -> None:
        if settings[0] == SKIP:
            return
        weights, *state = (tensor.numpy() for tensor in tensors)
        update, typed = _UPDATES[rule.name], np.array(settings, weights.dtype)
        ids, values = gradient.rows.numpy(), gradient.values.numpy()
        update(team_for(len(ids)), weights, ids, values, typed, *state)

    def forget_ids(self) -> None:
        self._ids: list[Tensor] = []
        self._rows = np.empty(0, np.int64)
        self._places: list[Array] = []

    def check_ids(self) -> None:
        """Nothing to check: on the CPU, `read` raises for a wrong id at once."""

    def _number(self, ids: list[Tensor]) -> None:
        entries = sum(map(len, ids))
        number_type = _number_type(entries)
        slots, rows = np.zeros(1 << (2 * entries).bit_length(), number_type), np.empty(entries + 1, np.int64)
        self._ids, self._places, count = ids, [np.empty(len(part), number_type) for part in ids], 0
        for part, places in zip(ids, self._places, strict=True):
            count = number_rows(part.numpy(), slots, rows, count, places)
        self._rows = rows[1 : 1 + count]
