"""`_loss.softmax_sums` for a CPU: the products, the mask and the softmax in one go, while the logits are in the cache.

The logits are stored as [blocks of queries, negatives, queries of a block]. The first pass shares the blocks among the
threads, and the second the negatives. Each sum is thus one thread's, and its bits do not depend on their number.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from jagline.nn._cpu_math import larger
from jagline.util._exp2 import LOG2_E, exp2
from jagline.util._jit import inner_kernel, kernel
from jagline.util._threads import Team, parallel_over_rows, team_for
from jagline.util._tiles import (
    TILE_COLUMNS,
    TILE_ROWS,
    Strided,
    multiply,
    starting_at,
    strided,
    transposed,
    whole_tiles,
)

MASKED_LOGIT = -1e4  # a logit that counts for nothing, and is still finite in half precision
_QUERIES, _NEGATIVES = 3 * TILE_COLUMNS, 8 * TILE_ROWS  # in a block
_LOGITS_AT_ONCE, _MOST_LOGITS = 1 << 22, 1 << 27  # more are kept only to give each thread a block


class Masked(NamedTuple):
    """The items that are not query i's negatives: `targets[i]`, and `seen[starts[i]:][:counts[i]]`, up to `most`."""

    targets: Tensor
    seen: Tensor
    starts: Tensor
    counts: Tensor
    most: int


def softmax_sums_on_cpu(
    queries: Tensor, negatives: Tensor, biases: Tensor, positives: Tensor, masked: Masked
) -> tuple[Tensor, Tensor, Tensor]:
    (count, dim), known = queries.shape, len(negatives)
    # A row is wide enough for whole tiles either way, and is an odd number of cache lines, so rows evict no others.
    spare = (whole_tiles(-(-dim // TILE_ROWS) * TILE_ROWS) | 16) - dim
    queries = _padded(queries, _QUERIES, spare).unflatten(0, (-1, _QUERIES))
    negatives = _padded(negatives, _NEGATIVES, spare)[None]
    biases = pad(biases * LOG2_E, (0, -known % _NEGATIVES), value=MASKED_LOGIT)
    log_totals = pad(positives * LOG2_E, (0, -count % _QUERIES)).view(-1, _QUERIES)
    by_query, by_negative = queries.new_empty(len(queries), _QUERIES, dim), torch.zeros_like(negatives)
    threads = min(torch.get_num_threads(), 1 + _MOST_LOGITS // (_QUERIES * len(biases)))
    at_once = max(1, _LOGITS_AT_ONCE // (_QUERIES * len(biases) * threads)) * threads
    powers = queries.new_empty(min(at_once, len(queries)), len(biases), _QUERIES).numpy()
    shared = negatives.numpy(), biases.numpy(), tuple(each.contiguous().numpy() for each in masked[:4]), powers
    for first in range(0, len(queries), at_once):
        own = [each[first : first + at_once].numpy() for each in (queries, log_totals, by_query)]
        by_queries(team_for(len(own[0]), 1), first * _QUERIES, *own, shared)
        by_negatives(team_for(len(biases) // _NEGATIVES, 4), own[0], powers, by_negative.numpy(), dim)
    return log_totals.view(-1)[:count] / LOG2_E, by_query.view(-1, dim)[:count], by_negative[0, :known, :dim]


def _padded(matrix: Tensor, block: int, spare: int) -> Tensor:
    """With zeros up to whole blocks of rows, and `spare` more columns. Unlike `pad`, it writes each number once."""
    rows, columns = matrix.shape
    out = matrix.new_empty(rows + -rows % block, columns + spare)
    out[:rows, :columns], out[:rows, columns:], out[rows:] = matrix, 0, 0
    return out


@inner_kernel
def _by_query(start: int, stop: int, first: int, queries: Any, log_totals: Any, out: Any, shared: Any) -> None:
    """Fill `powers` and `out`, turn the positive logits into `log_totals`, and divide the queries by their totals."""
    (negatives, biases, (targets, seen, starts, counts), powers), dim = shared, out.shape[2]
    columns = np.zeros((2, queries.shape[2], _QUERIES), np.float32)  # a block's queries and their sums, transposed
    largest, totals = np.empty(_QUERIES, np.float32), np.empty(_QUERIES, np.float32)
    for block in range(start, stop):
        vectors, logits = strided(negatives, 0), strided(powers, block)
        for query in range(_QUERIES):
            largest[query] = log_totals[block, query]
            for column in range(dim):
                columns[0, column, query] = queries[block, query, column] * np.float32(LOG2_E)
        for top in range(0, len(biases), _NEGATIVES // 2):
            left, shape = starting_at(vectors, top, 0), (_NEGATIVES // 2, dim, _QUERIES)
            ahead = _rows(vectors, top + _NEGATIVES // 2, _NEGATIVES // 2)
            multiply(starting_at(logits, top, 0), left, strided(columns, 0), shape, False, ahead)
        for query in range(min(_QUERIES, len(targets) - first - block * _QUERIES)):
            number = first + block * _QUERIES + query
            for place in range(-1, counts[number]):
                item = targets[number] if place < 0 else seen[starts[number] + place]
                if item < len(biases):
                    powers[block, item, query] = MASKED_LOGIT
        for row in range(len(biases)):
            bias = biases[row]
            for query in range(_QUERIES):
                largest[query] = larger(largest[query], powers[block, row, query] + bias)
        for query in range(_QUERIES):
            totals[query] = exp2(log_totals[block, query] - largest[query])
        for top in range(0, len(biases), _NEGATIVES):
            for row in range(np.uint64(top), np.uint64(top + _NEGATIVES)):
                bias = biases[row]
                for query in range(_QUERIES):
                    powers[block, row, query] = power = exp2(powers[block, row, query] + bias - largest[query])
                    totals[query] += power
            left, shape = transposed(starting_at(vectors, top, 0)), (dim, _NEGATIVES, _QUERIES)
            ahead = _rows(vectors, top + _NEGATIVES, _NEGATIVES)
            multiply(strided(columns, 1), left, starting_at(logits, top, 0), shape, top > 0, ahead)
        for query in range(_QUERIES):
            log_totals[block, query], share = largest[query] + np.log2(totals[query]), np.float32(1) / totals[query]
            for column in range(dim):
                out[block, query, column] = columns[1, column, query] * share
                queries[block, query, column] *= share


@inner_kernel
def _by_negative(start: int, stop: int, queries: np.ndarray, powers: np.ndarray, out: np.ndarray, dim: int) -> None:
    """Add `powers @ queries` to these blocks of `out`."""
    for top in range(start * _NEGATIVES, stop * _NEGATIVES, _NEGATIVES):
        for block in range(len(queries)):
            sums, left = starting_at(strided(out, 0), top, 0), starting_at(strided(powers, block), top, 0)
            ahead = _rows(strided(powers, block + 1), top, _NEGATIVES)
            multiply(sums, left, strided(queries, block), (_NEGATIVES, _QUERIES, dim), True, ahead)


@inner_kernel
def _rows(matrix: Strided, first: int, count: int) -> tuple[int, int]:
    """The address and size of these rows."""
    return starting_at(matrix, first, 0)[0], count * matrix[1]


_shared_by_query, _shared_by_negative = parallel_over_rows(_by_query), parallel_over_rows(_by_negative)


@kernel
def by_queries(team: Team, *arguments: Any) -> None:
    _shared_by_query(team, arguments)


@kernel
def by_negatives(team: Team, *arguments: Any) -> None:
    _shared_by_negative(team, arguments)
