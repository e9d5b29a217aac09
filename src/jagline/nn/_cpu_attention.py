"""Self-attention within each row of a `Ragged`, on a CPU, with no padding and with dropout.

torch's fused kernel for the CPU has no dropout, and its plain one keeps several copies of all pairs' weights. As in
FlashAttention (Dao et al., 2022), the weights here exist for a few queries at a time, in the cache, and the backward
pass computes them again. One thread does all of a row's head, so the bits do not depend on the number of threads.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from torch import Tensor
from torch.autograd.function import once_differentiable

from jagline.loading._ragged import Ragged
from jagline.nn._cpu_math import LEAST_ELEMENTS, LOG2_E, exp2, larger
from jagline.nn._dropout import draw_key, is_kept
from jagline.util._jit import copy_bytes, kernel, math_kernel, pointer
from jagline.util._threads import Team, parallel_over_rows, team_for

_TILE_ROWS, _TILE_COLUMNS = 4, 16  # the part of a product that stays in registers
_QUERIES_AT_ONCE = 32

Matrix = tuple[int, int, int]  # of float32: its address, and the bytes to the next row and to the next column
Sizes = tuple[int, int, int]  # the longest row, the heads, and a head's width
Draw = tuple[int, int, float]  # of the dropout: its key, the threshold of `is_kept`, and the factor for what is kept


def attend(rows: Ragged, queries: Tensor, keys: Tensor, values: Tensor, *, causal: bool, dropout: float) -> Tensor:
    """Scaled dot-product attention. The tensors must suit the kernels, and have one shape: [entries, heads, width]."""
    draw = (draw_key(), int(dropout * 2**32), 1 / (1 - dropout)) if dropout else (0, 0, 1.0)
    settings = rows.offsets.contiguous().numpy(), (rows._longest(), *queries.shape[1:]), causal, draw
    return _Attention.apply(settings, queries, keys, values)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, settings: Any, *inputs: Tensor) -> Tensor:
        out, log_totals = inputs[0].new_empty(inputs[0].shape), inputs[0].new_empty(inputs[0].shape[:2])
        _run(forward, settings, log_totals, *inputs, out)
        context.settings = settings
        context.save_for_backward(log_totals, *inputs)
        return out

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        results = gradient.new_empty(3, *gradient.shape).unbind()
        _run(backward, context.settings, *context.saved_tensors, gradient, *results)
        return None, *results


def _run(work: Any, settings: Any, log_totals: Tensor, *tensors: Tensor) -> None:
    tensors = tuple(each if each.stride(2) == 1 else each.contiguous() for each in tensors)
    heads = tuple((each.data_ptr(), 4 * each.stride(0), 4 * each.stride(1)) for each in tensors)  # a cell is a vector
    jobs = (len(settings[0]) - 1) * log_totals.shape[1]  # one for each head of each row
    work(team_for(jobs, 1 + LEAST_ELEMENTS * jobs // (1 + tensors[0].numel())), *settings, log_totals.numpy(), heads)


# --- Small matrix products. A BLAS call for each row of a few entries would cost more than its arithmetic.


@intrinsic
def _tile(typing_context: Any, out: Any, left: Any, right: Any, depth: Any, adds: Any) -> Any:
    """One tile of `left @ right`, stored in `out` or added to it. Each is a `Matrix`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, int32 = ir.VectorType(ir.FloatType(), _TILE_COLUMNS), ir.IntType(32)

        def at(matrix: Any, row: Any, column: Any, kind: Any) -> Any:
            address, *strides = cgutils.unpack_tuple(builder, matrix)
            for index, stride in zip((row, column), strides, strict=True):
                address = builder.add(address, builder.mul(stride.type(index) if type(index) is int else index, stride))
            return builder.inttoptr(address, kind.as_pointer())

        out, left, right, depth, adds = arguments
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(_TILE_ROWS)]
        with cgutils.for_range(builder, depth) as loop:
            of_right = builder.load(at(right, loop.index, 0, vector), align=4)
            for row, total in enumerate(sums):
                of_left = builder.load(at(left, row, loop.index, vector.element))
                first = builder.insert_element(vector(None), of_left, int32(0))
                repeated = builder.shuffle_vector(first, first, ir.VectorType(int32, _TILE_COLUMNS)(None))
                product = builder.fmul(repeated, of_right, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        with builder.if_then(adds):
            for row, total in enumerate(sums):
                builder.store(builder.fadd(builder.load(total), builder.load(at(out, row, 0, vector), align=4)), total)
        for row, total in enumerate(sums):
            builder.store(builder.load(total), at(out, row, 0, vector), align=4)

    matrix = types.UniTuple(types.int64, 3)
    return types.void(matrix, matrix, matrix, types.int64, types.boolean), generate


@kernel
def _multiply(out: Matrix, left: Matrix, right: Matrix, shape: tuple[int, int, int], adds: bool) -> None:
    """`left @ right`, for a shape of (rows, depth, columns). It fills whole tiles, so the matrices need spare room."""
    for column in range(0, shape[2], _TILE_COLUMNS):
        for row in range(0, shape[0], _TILE_ROWS):
            _tile(_from(out, row, column), _from(left, row, 0), _from(right, 0, column), shape[1], adds)


@kernel
def _from(matrix: Matrix, row: int, column: int) -> Matrix:
    return matrix[0] + row * matrix[1] + column * matrix[2], matrix[1], matrix[2]


@kernel
def _transposed(matrix: Matrix) -> Matrix:
    return matrix[0], matrix[2], matrix[1]


@kernel
def _copy(out: Matrix, source: Matrix, rows: int, width: int) -> None:
    """Copy the first `width` numbers that lie at each row's start."""
    for row in range(rows):
        copy_bytes(out[0] + row * out[1], source[0] + row * source[1], 4 * width)


@kernel
def _copy_transposed(out: Matrix, source: Matrix, rows: int, width: int) -> None:
    for row in range(rows):
        for column in range(width):
            pointer(out[0] + column * out[1], np.float32)[row] = pointer(source[0] + row * source[1], np.float32)[column]


@kernel
def _scratch(sizes: Sizes) -> tuple[np.ndarray, np.ndarray]:
    """Tall matrices with a row for each entry, and wide ones with a column for each, in whole tiles."""
    longest, width = (sizes[0] // _TILE_COLUMNS + 1) * _TILE_COLUMNS, -(-sizes[2] // _TILE_COLUMNS) * _TILE_COLUMNS
    stride = longest | _TILE_COLUMNS  # an odd number of cache lines, so that the rows do not evict one another
    return np.zeros((6, longest, width), np.float32), np.zeros((5, max(width, _QUERIES_AT_ONCE), stride), np.float32)


@kernel
def _matrix(scratch: np.ndarray, number: int) -> Matrix:
    return np.int64(scratch.ctypes.data) + number * scratch.strides[0], scratch.strides[1], 4  # type: ignore[return-value]


# --- The two passes. A job is one head of one row. Scores are scaled for exp2, and `log_totals` are in base 2.


@math_kernel
def _forward(
    start: int, stop: int, offsets: Any, sizes: Sizes, causal: bool, draw: Draw, log_totals: Any, tensors: Any
) -> None:
    f32, (longest, heads, width), (tall, wide) = np.float32, sizes, _scratch(sizes)
    scale = f32(LOG2_E / np.sqrt(width))
    for job in range(start, stop):
        head, row = divmod(job, len(offsets) - 1)
        begin, length = offsets[row], offsets[row + 1] - offsets[row]
        queries, values, out = _matrix(tall, 0), _matrix(tall, 1), _matrix(tall, 2)
        wide_keys, weights = _matrix(wide, 0), _matrix(wide, 1)
        _copy(queries, _from(tensors[0], begin, head), length, width)
        _copy_transposed(wide_keys, _from(tensors[1], begin, head), length, width)
        _copy(values, _from(tensors[2], begin, head), length, width)
        for first in range(0, length, _QUERIES_AT_ONCE):
            count = min(_QUERIES_AT_ONCE, length - first)
            reach = first + count if causal else length
            _multiply(weights, _from(queries, first, 0), wide_keys, (count, width, reach), False)
            for query in range(count):
                entry, seen = begin + first + query, first + query + 1 if causal else length
                scores, pairs = pointer(_from(weights, query, 0)[0], f32), (entry * heads + head) * longest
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
            _multiply(_from(out, first, 0), weights, values, (count, reach, width), False)
        _copy(_from(tensors[3], begin, head), out, length, width)


@math_kernel
def _backward(
    start: int, stop: int, offsets: Any, sizes: Sizes, causal: bool, draw: Draw, log_totals: Any, tensors: Any
) -> None:
    f32, (longest, heads, width), (tall, wide) = np.float32, sizes, _scratch(sizes)
    scale = f32(LOG2_E / np.sqrt(width))
    for job in range(start, stop):
        head, row = divmod(job, len(offsets) - 1)
        begin, length = offsets[row], offsets[row + 1] - offsets[row]
        queries, keys, grad_out = _matrix(tall, 0), _matrix(tall, 1), _matrix(tall, 2)
        grad_queries, grad_keys, grad_values = _matrix(tall, 3), _matrix(tall, 4), _matrix(tall, 5)
        wide_keys, wide_values = _matrix(wide, 0), _matrix(wide, 1)
        weights, grad_scores, before_dropout = _matrix(wide, 2), _matrix(wide, 3), pointer(_matrix(wide, 4)[0], f32)
        _copy(queries, _from(tensors[0], begin, head), length, width)
        _copy(keys, _from(tensors[1], begin, head), length, width)
        _copy_transposed(wide_keys, keys, length, width)
        _copy_transposed(wide_values, _from(tensors[2], begin, head), length, width)
        _copy(grad_out, _from(tensors[3], begin, head), length, width)
        # The last queries come first: they see every key, so they overwrite the sums of the job before.
        for first in range((length - 1) // _QUERIES_AT_ONCE * _QUERIES_AT_ONCE, -1, -_QUERIES_AT_ONCE):
            count = min(_QUERIES_AT_ONCE, length - first)
            reach, adds = first + count if causal else length, first + count < length
            _multiply(weights, _from(queries, first, 0), wide_keys, (count, width, reach), False)
            _multiply(grad_scores, _from(grad_out, first, 0), wide_values, (count, width, reach), False)
            for query in range(count):
                entry, seen = begin + first + query, first + query + 1 if causal else length
                scores, grads = pointer(_from(weights, query, 0)[0], f32), pointer(_from(grad_scores, query, 0)[0], f32)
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
            _multiply(_from(grad_queries, first, 0), grad_scores, keys, (count, reach, width), False)
            _multiply(grad_keys, _transposed(grad_scores), _from(queries, first, 0), (reach, count, width), adds)
            _multiply(grad_values, _transposed(weights), _from(grad_out, first, 0), (reach, count, width), adds)
        for number in range(3):
            _copy(_from(tensors[4 + number], begin, head), _matrix(tall, 3 + number), length, width)


_shared_forward, _shared_backward = parallel_over_rows(_forward), parallel_over_rows(_backward)


@kernel
def forward(team: Team, *arguments: Any) -> None:
    _shared_forward(team, arguments)


@kernel
def backward(team: Team, *arguments: Any) -> None:
    _shared_backward(team, arguments)
