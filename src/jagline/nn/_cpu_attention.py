"""Self-attention within each row of a `Ragged`, on a CPU, with no padding and with dropout.

torch's fused kernel for the CPU has no dropout, and its plain one keeps several copies of all pairs' weights. As in
FlashAttention (Dao et al., 2022), the weights here exist for a few queries at a time, in the cache, and the backward
pass computes them again. One thread does all of a row's head, so the bits do not depend on the number of threads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagline.loading._ragged import Ragged
from jagline.nn._cpu_math import LEAST_ELEMENTS, larger, suits_kernels
from jagline.nn._dropout import _Dropped, draw_key, is_kept
from jagline.tables._cpu import parallel_kernel
from jagline.util._exp2 import LOG2_E, exp2
from jagline.util._jit import copy_bytes, inner_kernel, pointer
from jagline.util._threads import team_for
from jagline.util._tiles import NOTHING, TILE_ROWS, Strided, multiply, starting_at, strided, transposed, whole_tiles

_QUERIES_AT_ONCE = 4 * TILE_ROWS

Sizes = tuple[int, int, int]  # the longest row, the heads, and a head's width
Draw = tuple[int, int, float]  # of the dropout: its key, the threshold of `is_kept`, and the factor for what is kept


def attend(rows: Ragged, queries: Tensor, keys: Tensor, values: Tensor, *, causal: bool, dropout: float) -> Tensor:
    """Scaled dot-product attention. The tensors must suit the kernels, and have one shape: [entries, heads, width]."""
    key = draw_key() if dropout else 0
    draw = (key, int(dropout * 2**32), 1 / (1 - dropout)) if key else (0, 0, 1.0)
    settings = rows.offsets.contiguous().numpy(), (rows._longest(), *queries.shape[1:]), causal, draw
    return _Attention.apply(settings, queries, keys, values)


def _plain(settings: Any, like: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """What the kernels compute, with the same dropout, for derivatives that they cannot give."""
    offsets, (longest, heads, width), causal, (key, threshold, _) = settings
    rows = Ragged(like, torch.from_numpy(offsets))
    seen = rows.positions + 1 if causal else rows.lengths[rows.row_ids]
    is_unseen = torch.arange(longest, device="cpu") >= seen[:, None, None]
    factors = _Dropped.apply(like.new_ones(len(like), heads, longest), threshold / 2**32, key)

    def attended(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries, keys, values = (rows.with_values(each).padded() for each in (queries, keys, values))
        scores = torch.einsum("rqhw,rkhw->rqhk", queries, keys)[rows.mask] / width**0.5
        weights = rows.with_values(scores.masked_fill(is_unseen, -np.inf).softmax(2) * factors).padded()
        return torch.einsum("rqhk,rkhw->rqhw", weights, values)[rows.mask]

    return attended


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, settings: Any, *inputs: Tensor) -> Tensor:
        out, log_totals = inputs[0].new_empty(inputs[0].shape), inputs[0].new_empty(inputs[0].shape[:2])
        _run(forward, settings, log_totals, *inputs, out)
        context.settings = settings
        context.save_for_backward(log_totals, *inputs)
        return out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = gradients
        if torch.is_grad_enabled() or not suits_kernels(gradient):
            inputs = context.saved_tensors[1:]
            return None, *torch.func.vjp(_plain(context.settings, inputs[0]), *inputs)[1](gradient)
        results = gradient.new_empty(3, *gradient.shape).unbind()
        _run(backward, context.settings, *context.saved_tensors, gradient, *results)
        return None, *results


def _run(work: Any, settings: Any, log_totals: Tensor, *tensors: Tensor) -> None:
    tensors = tuple(each if each.stride(2) == 1 else each.contiguous() for each in tensors)
    heads = tuple((each.data_ptr(), 4 * each.stride(0), 4 * each.stride(1)) for each in tensors)  # a cell is a vector
    jobs = (len(settings[0]) - 1) * log_totals.shape[1]  # one for each head of each row
    work(team_for(jobs, 1 + LEAST_ELEMENTS * jobs // (1 + tensors[0].numel())), *settings, log_totals.numpy(), heads)


# --- Each job copies its operands to scratch matrices, which have room for whole tiles.


@inner_kernel
def _row(matrix: Strided, row: int) -> Any:
    return pointer(matrix[0] + row * matrix[1], np.float32)


@inner_kernel
def _copy(out: Strided, source: Strided, rows: int, width: int) -> None:
    """Copy the first `width` numbers that lie at each row's start."""
    for row in range(rows):
        copy_bytes(out[0] + row * out[1], source[0] + row * source[1], 4 * width)


@inner_kernel
def _copy_transposed(out: Strided, source: Strided, rows: int, width: int) -> None:
    for row in range(rows):
        numbers = _row(source, row)
        for column in range(width):
            _row(out, column)[row] = numbers[column]


@inner_kernel
def _scratch(sizes: Sizes) -> tuple[np.ndarray, np.ndarray]:
    """Tall matrices with a row for each entry, and wide ones with a column for each, in whole tiles."""
    longest, width = whole_tiles(sizes[0] + TILE_ROWS), whole_tiles(sizes[2])
    stride = longest | 16  # an odd number of cache lines, so that the rows do not evict one another
    return np.zeros((6, longest, width), np.float32), np.zeros((5, max(width, _QUERIES_AT_ONCE), stride), np.float32)


# --- The two passes. A job is one head of one row. Scores are scaled for exp2, and `log_totals` are in base 2.
#
# `tensors` are the queries, keys and values, and then the output, or its gradient and the three inputs' gradients.


@partial(parallel_kernel, reorders=True)
def forward(
    start: int, stop: int, offsets: Any, sizes: Sizes, causal: bool, draw: Draw, log_totals: Any, tensors: Any
) -> None:
    f32, (longest, heads, width), (tall, wide) = np.float32, sizes, _scratch(sizes)
    scale = f32(LOG2_E / np.sqrt(width))
    for job in range(start, stop):
        head, row = divmod(job, len(offsets) - 1)
        begin, length = offsets[row], offsets[row + 1] - offsets[row]
        queries, values, out = strided(tall, 0), strided(tall, 1), strided(tall, 2)
        wide_keys, weights = strided(wide, 0), strided(wide, 1)
        _copy(queries, starting_at(tensors[0], begin, head), length, width)
        _copy_transposed(wide_keys, starting_at(tensors[1], begin, head), length, width)
        _copy(values, starting_at(tensors[2], begin, head), length, width)
        for first in range(0, length, _QUERIES_AT_ONCE):
            count = min(_QUERIES_AT_ONCE, length - first)
            reach = first + count if causal else length
            multiply(weights, starting_at(queries, first, 0), wide_keys, (count, width, reach), False, NOTHING)
            for query in range(count):
                entry, seen = begin + first + query, first + query + 1 if causal else length
                scores, pairs = _row(weights, query), (entry * heads + head) * longest
                largest, total = scores[0], f32(0)
                for key in range(seen):
                    largest = larger(largest, scores[key])
                for key in range(seen):
                    power = exp2((scores[key] - largest) * scale)
                    total += power
                    scores[key] = power if is_kept(pairs + key, draw[0], draw[1]) else f32(0)
                factor = f32(draw[2]) / total
                for key in range(reach):
                    scores[key] = scores[key] * factor if key < seen else f32(0)
                log_totals[entry, head] = largest * scale + np.log2(total)
            multiply(starting_at(out, first, 0), weights, values, (count, reach, width), False, NOTHING)
        _copy(starting_at(tensors[3], begin, head), out, length, width)


@partial(parallel_kernel, reorders=True)
def backward(
    start: int, stop: int, offsets: Any, sizes: Sizes, causal: bool, draw: Draw, log_totals: Any, tensors: Any
) -> None:
    f32, (longest, heads, width), (tall, wide) = np.float32, sizes, _scratch(sizes)
    scale = f32(LOG2_E / np.sqrt(width))
    for job in range(start, stop):
        head, row = divmod(job, len(offsets) - 1)
        begin, length = offsets[row], offsets[row + 1] - offsets[row]
        queries, keys, grad_out = strided(tall, 0), strided(tall, 1), strided(tall, 2)
        grad_queries, grad_keys, grad_values = strided(tall, 3), strided(tall, 4), strided(tall, 5)
        wide_keys, wide_values = strided(wide, 0), strided(wide, 1)
        weights, grad_scores, before_dropout = strided(wide, 2), strided(wide, 3), _row(strided(wide, 4), 0)
        _copy(queries, starting_at(tensors[0], begin, head), length, width)
        _copy(keys, starting_at(tensors[1], begin, head), length, width)
        _copy_transposed(wide_keys, keys, length, width)
        _copy_transposed(wide_values, starting_at(tensors[2], begin, head), length, width)
        _copy(grad_out, starting_at(tensors[3], begin, head), length, width)
        # The last queries come first: they see every key, so they overwrite the sums of the job before.
        for first in range((length - 1) // _QUERIES_AT_ONCE * _QUERIES_AT_ONCE, -1, -_QUERIES_AT_ONCE):
            count = min(_QUERIES_AT_ONCE, length - first)
            reach, adds = first + count if causal else length, first + count < length
            own_queries, own_grads = starting_at(queries, first, 0), starting_at(grad_out, first, 0)
            multiply(weights, own_queries, wide_keys, (count, width, reach), False, NOTHING)
            multiply(grad_scores, own_grads, wide_values, (count, width, reach), False, NOTHING)
            for query in range(count):
                entry, seen = begin + first + query, first + query + 1 if causal else length
                scores, grads = _row(weights, query), _row(grad_scores, query)
                log_total, pairs, mean = log_totals[entry, head], (entry * heads + head) * longest, f32(0)
                for key in range(seen):
                    before_dropout[key] = weight = exp2(scores[key] * scale - log_total)
                    scores[key] = weight = weight * f32(draw[2]) if is_kept(pairs + key, draw[0], draw[1]) else f32(0)
                    grads[key] = grad = grads[key] * weight
                    mean += grad
                for key in range(seen):
                    grads[key] = (grads[key] - before_dropout[key] * mean) * (scale / f32(LOG2_E))
                for key in range(seen, reach):
                    scores[key] = grads[key] = 0
            multiply(starting_at(grad_queries, first, 0), grad_scores, keys, (count, reach, width), False, NOTHING)
            multiply(grad_keys, transposed(grad_scores), own_queries, (reach, count, width), adds, NOTHING)
            multiply(grad_values, transposed(weights), own_grads, (reach, count, width), adds, NOTHING)
        for number in range(3):
            _copy(starting_at(tensors[4 + number], begin, head), strided(tall, 3 + number), length, width)
