"""Triton kernels for the rows of float32 tables, and for the optimisers' update of any tensor.

A program works on a tile of ENTRIES by COLUMNS. Positions are int64, since a table may hold more than 2^31 numbers.
Lengths are not specialised on, so that ragged batches do not compile a kernel again.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from jagline.tables import _protocols

UNCLAIMED = tl.constexpr(2**31 - 1)
_UNUSED, _SKIP = tl.constexpr(_protocols.UNUSED), tl.constexpr(_protocols.SKIP)
_SETTINGS = tl.constexpr(len(_protocols.UpdateSettings._fields))
_SCALE, _RATE, _EPSILON, _DECAY, _SHRINK, _NEW_MEAN, _BETA2, _NEW_SQUARE, _CORRECTION, _MOMENTUM, _NESTEROV = map(
    tl.constexpr, range(11)
)  # the places of the fields of `UpdateSettings`
_INFINITY = tl.constexpr(0x7F800000)  # as the bits of a float32; those of NaN are higher

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor


@triton.jit
def _entries(ENTRIES: tl.constexpr) -> Tile:
    return tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)


@triton.jit
def _columns(COLUMNS: tl.constexpr) -> Tile:
    return tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _load_rows(
    table: Pointer, row: Tile, wanted: Tile, column: Tile, wrong_id: Pointer, rows: Scalar, WIDTH: tl.constexpr
) -> Tile:
    """Load table rows. An id outside the table is recorded in `wrong_id`, and its row reads as NaN."""
    outside = wanted & ((row < 0) | (row >= rows))
    tl.store(wrong_id + row * 0, row, outside)
    tl.store(wrong_id + row * 0 + 1, row * 0 + rows, outside)
    vectors = tl.load(table + row * WIDTH + column, wanted & ~outside & (column < WIDTH), 0.0)
    return tl.where(outside, float("nan"), vectors)


@triton.jit(do_not_specialize=["count", "rows"])
def read_rows(
    table: Pointer,
    ids: Pointer,
    out: Pointer,
    wrong_id: Pointer,
    rows: Scalar,
    count: Scalar,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[i] = table[ids[i]]."""
    entry, column = _entries(ENTRIES)[:, None], _columns(COLUMNS)
    row = tl.load(ids + entry, entry < count, 0).to(tl.int64)
    vectors = _load_rows(table, row, entry < count, column, wrong_id, rows, WIDTH)
    tl.store(out + entry * WIDTH + column, vectors, (entry < count) & (column < WIDTH))


@triton.jit(do_not_specialize=["count", "rows"])
def read_bags(
    table: Pointer,
    ids: Pointer,
    weights: Pointer,
    order: Pointer,
    offsets: Pointer,
    out: Pointer,
    wrong_id: Pointer,
    rows: Scalar,
    count: Scalar,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[b] = the sum of weights[i] * table[ids[i]], for i in order[offsets[b]:offsets[b + 1]], one after another."""
    bag, column = _entries(ENTRIES)[:, None], _columns(COLUMNS)
    position, stop = tl.load(offsets + bag, bag < count, 0), tl.load(offsets + bag + 1, bag < count, 0)
    total = tl.zeros((ENTRIES, COLUMNS), tl.float32)
    left = tl.max(stop - position)
    while left > 0:
        wanted = position < stop
        entry = position if order is None else tl.load(order + position, wanted, 0)
        row = tl.load(ids + entry, wanted, 0).to(tl.int64)
        vectors = _load_rows(table, row, wanted, column, wrong_id, rows, WIDTH)
        if weights is not None:
            vectors *= tl.load(weights + entry, wanted, 0.0)
        total += vectors
        position += 1
        left -= 1
    tl.store(out + bag * WIDTH + column, total, (bag < count) & (column < WIDTH))


# Finding repeats takes three passes over the ids, and no sort. `claims` has a place for each row of the table.


@triton.jit
def _load_ids(ids: Pointer, entry: Tile, rows: Scalar, count: Scalar) -> tuple[Tile, Tile]:
    row = tl.load(ids + entry, entry < count, -1).to(tl.int64)
    return row, (row >= 0) & (row < rows)


@triton.jit(do_not_specialize=["count", "rows"])
def claim_rows(ids: Pointer, claims: Pointer, rows: Scalar, count: Scalar, ENTRIES: tl.constexpr) -> None:
    """claims[id] = the first entry with that id."""
    entry = _entries(ENTRIES)
    row, inside = _load_ids(ids, entry, rows, count)
    is_earlier = entry < tl.load(claims + row, inside, 0)  # most entries of a common id can skip the atomic
    tl.atomic_min(claims + row, entry.to(tl.int32), inside & is_earlier, sem="relaxed")


@triton.jit(do_not_specialize=["count", "rows"])
def find_firsts(
    ids: Pointer, claims: Pointer, firsts: Pointer, rows: Scalar, count: Scalar, ENTRIES: tl.constexpr
) -> None:
    entry = _entries(ENTRIES)
    row, inside = _load_ids(ids, entry, rows, count)
    tl.store(firsts + entry, tl.where(inside, tl.load(claims + row, inside, 0), entry.to(tl.int32)), entry < count)


@triton.jit(do_not_specialize=["count", "rows"])
def release_rows(
    ids: Pointer,
    claims: Pointer,
    firsts: Pointer,
    distinct: Pointer,
    rows: Scalar,
    count: Scalar,
    ENTRIES: tl.constexpr,
) -> None:
    """Leave `claims` as it was, and put each id in `distinct` at its first entry."""
    entry = _entries(ENTRIES)
    row, inside = _load_ids(ids, entry, rows, count)
    is_first = inside & (tl.load(firsts + entry, inside, -1) == entry)
    tl.store(claims + row, UNCLAIMED, is_first)
    tl.store(distinct + entry, tl.where(is_first, row, _UNUSED), entry < count)


# Repeats are added with atomics, whose order is arbitrary. So they are added as 64-bit integers, for which order does
# not matter, in a unit so small that the largest term has `bits` bits.


@triton.jit
def _load_terms(
    values: Pointer, picks: Pointer, weights: Pointer, entry: Tile, column: Tile, wanted: Tile, WIDTH: tl.constexpr
) -> Tile:
    pick = entry if picks is None else tl.load(picks + entry, wanted, 0).to(tl.int64)
    terms = tl.load(values + pick * WIDTH + column, wanted & (column < WIDTH), 0.0)
    if weights is not None:
        terms *= tl.load(weights + entry, wanted, 0.0)
    return terms


@triton.jit
def _power_of_two(exponent: Scalar) -> Scalar:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def _unit_exponent(largest: Pointer, bits: Scalar) -> Scalar:
    return (tl.load(largest) >> 23) - 126 - bits


@triton.jit(do_not_specialize=["count"])
def find_largest(
    values: Pointer,
    picks: Pointer,
    weights: Pointer,
    largest: Pointer,
    count: Scalar,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Raise `largest` to the bits of the largest magnitude among the terms."""
    entry = _entries(ENTRIES)[:, None]
    terms = _load_terms(values, picks, weights, entry, _columns(COLUMNS), entry < count, WIDTH)
    found = tl.max(terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    tl.atomic_max(largest, found, found > tl.load(largest), sem="relaxed")


@triton.jit(do_not_specialize=["count", "start", "bits"])
def add_fixed_point(
    values: Pointer,
    picks: Pointer,
    weights: Pointer,
    firsts: Pointer,
    sums: Pointer,
    largest: Pointer,
    bits: Scalar,
    start: Scalar,
    count: Scalar,
    REPEATS: tl.constexpr,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """For entries from `start` on: store the terms of the first ones, or with REPEATS add the others to theirs."""
    entry, column = _entries(ENTRIES)[:, None], _columns(COLUMNS)
    first = tl.load(firsts + start + entry, entry < count, 0).to(tl.int64)
    wanted = (entry < count) & ((first != start + entry) if REPEATS else (first == start + entry))
    terms = _load_terms(values, picks, weights, entry, column, wanted, WIDTH)
    units = (terms.to(tl.float64) * _power_of_two(-_unit_exponent(largest, bits))).to(tl.int64)
    if REPEATS:
        tl.atomic_add(sums + first * WIDTH + column, units, wanted & (column < WIDTH), sem="relaxed")
    else:
        tl.store(sums + first * WIDTH + column, units, wanted & (column < WIDTH))


@triton.jit(do_not_specialize=["count", "bits"])
def from_fixed_point(
    distinct: Pointer,
    sums: Pointer,
    out: Pointer,
    largest: Pointer,
    bits: Scalar,
    count: Scalar,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Convert the integer sums back to floats. If any term was not finite, all sums are NaN."""
    entry, column = _entries(ENTRIES)[:, None], _columns(COLUMNS)
    used = (tl.load(distinct + entry, entry < count, _UNUSED) != _UNUSED) & (column < WIDTH)
    unit = tl.where(tl.load(largest) < _INFINITY, _power_of_two(_unit_exponent(largest, bits)), float("nan"))
    total = tl.load(sums + entry * WIDTH + column, used, 0).to(tl.float64) * unit
    tl.store(out + entry * WIDTH + column, total.to(tl.float32), used)


@triton.jit(do_not_specialize=["count", "start"])
def add_merged(
    distinct: Pointer,
    values: Pointer,
    firsts: Pointer,
    sums: Pointer,
    start: Scalar,
    count: Scalar,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add one merged gradient, whose entries are those from `start` on. It has no row twice, so it needs no atomics."""
    entry, column = _entries(ENTRIES)[:, None], _columns(COLUMNS)
    used = (tl.load(distinct + entry, entry < count, _UNUSED) != _UNUSED) & (column < WIDTH)
    first = tl.load(firsts + start + entry, entry < count, 0).to(tl.int64)
    so_far = tl.load(sums + first * WIDTH + column, used & (first != start + entry), 0.0)
    tl.store(sums + first * WIDTH + column, so_far + tl.load(values + entry * WIDTH + column, used, 0.0), used)


@triton.jit(do_not_specialize=["count"])
def add_squares(
    distinct: Pointer,
    values: Pointer,
    by_program: Pointer,
    count: Scalar,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entry, column = _entries(ENTRIES)[:, None], _columns(COLUMNS)
    used = (tl.load(distinct + entry, entry < count, _UNUSED) != _UNUSED) & (column < WIDTH)
    gradient = tl.load(values + entry * WIDTH + column, used, 0.0).to(tl.float64)
    tl.store(by_program + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.sum(gradient * gradient))


@triton.jit
def _update(
    weights: Pointer, first: Pointer, second: Pointer, gradient: Tile, used: Tile, settings: Pointer, RULE: tl.constexpr
) -> None:
    """The formulas of `_protocols.py`. `first` and `second` are the rule's state tensors, if it has any."""
    if tl.load(settings + _SCALE) != _SKIP:
        kind: tl.constexpr = gradient.dtype
        rate, epsilon = tl.load(settings + _RATE).to(kind), tl.load(settings + _EPSILON).to(kind)
        weight = tl.load(weights, used, 0.0).to(kind)
        gradient = tl.load(settings + _SCALE).to(kind) * gradient + tl.load(settings + _DECAY).to(kind) * weight
        if RULE == "sgd":
            direction = gradient
        elif RULE == "momentum":
            momentum = tl.load(settings + _MOMENTUM).to(kind)
            velocity = momentum * tl.load(first, used, 0.0).to(kind) + gradient
            tl.store(first, velocity, used)
            direction = gradient + momentum * velocity if tl.load(settings + _NESTEROV) != 0 else velocity
        elif RULE == "adagrad":
            squares = tl.load(first, used, 1.0).to(kind) + gradient * gradient
            tl.store(first, squares, used)
            direction = gradient / (tl.sqrt(squares) + epsilon)
        else:
            mean = tl.load(first, used, 0.0).to(kind)
            mean += tl.load(settings + _NEW_MEAN).to(kind) * (gradient - mean)
            tl.store(first, mean, used)
            spread = tl.load(settings + _BETA2).to(kind) * tl.load(second, used, 1.0).to(kind)
            if RULE == "adam":
                spread += tl.load(settings + _NEW_SQUARE).to(kind) * gradient * gradient
                direction = mean / (tl.sqrt(spread) / tl.load(settings + _CORRECTION).to(kind) + epsilon)
            else:
                spread = tl.maximum(spread, tl.abs(gradient) + epsilon)
                direction = mean / spread
            tl.store(second, spread, used)
        tl.store(weights, tl.load(settings + _SHRINK).to(kind) * weight - rate * direction, used)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["settings"])
def update_rows(
    table: Pointer,
    first: Pointer,
    second: Pointer,
    distinct: Pointer,
    values: Pointer,
    settings: Pointer,
    count: Scalar,
    RULE: tl.constexpr,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entry, column = _entries(ENTRIES)[:, None], _columns(COLUMNS)
    row = tl.load(distinct + entry, entry < count, _UNUSED).to(tl.int64)
    used, cell = (row != _UNUSED) & (column < WIDTH), row * WIDTH + column
    gradient = tl.load(values + entry * WIDTH + column, used, 0.0)
    _update(table + cell, first + cell, second + cell, gradient, used, settings, RULE)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["settings"])
def update_rowwise(
    table: Pointer,
    sums: Pointer,
    distinct: Pointer,
    values: Pointer,
    settings: Pointer,
    count: Scalar,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Row-wise Adagrad. The tile holds whole rows, so that each row's one number has one writer."""
    if tl.load(settings + _SCALE) != _SKIP:
        entry, column = _entries(ENTRIES), tl.arange(0, COLUMNS)[None, :]
        row = tl.load(distinct + entry, entry < count, _UNUSED).to(tl.int64)
        used, cell = (row != _UNUSED)[:, None] & (column < WIDTH), row[:, None] * WIDTH + column
        gradient = tl.load(values + entry[:, None] * WIDTH + column, used, 0.0)
        gradient *= tl.load(settings + _SCALE).to(tl.float32)
        squares = tl.load(sums + row, row != _UNUSED, 1.0) + tl.sum(gradient * gradient, 1) / WIDTH
        tl.debug_barrier()  # several threads read a row's number, and all must have done so before it is replaced
        tl.store(sums + row, squares, row != _UNUSED)
        rate, epsilon = tl.load(settings + _RATE).to(tl.float32), tl.load(settings + _EPSILON).to(tl.float32)
        change = rate * gradient / (tl.sqrt(squares) + epsilon)[:, None]
        tl.store(table + cell, tl.load(table + cell, used, 0.0) - change, used)


@triton.jit
def update_tensors(
    blocks: Pointer, gradients: Pointer, settings: Pointer, RULE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Each program updates a block of one dense tensor, so that one launch serves a whole model.

    Its line of `blocks` has the addresses of the weights and the two states, its start in `gradients`, its length, and
    the number of its line of `settings`.
    """
    line, place = blocks + 6 * tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pointer: tl.constexpr = tl.pointer_type(gradients.dtype.element_ty)
    used = place < tl.load(line + 4)
    gradient = tl.load(gradients + tl.load(line + 3) + place, used, 0.0)
    if gradient.dtype != tl.float64:
        gradient = gradient.to(tl.float32)
    weights, first, second = tl.load(line).to(pointer), tl.load(line + 1).to(pointer), tl.load(line + 2).to(pointer)
    own_settings = settings + _SETTINGS * tl.load(line + 5)
    _update(weights + place, first + place, second + place, gradient, used, own_settings, RULE)
