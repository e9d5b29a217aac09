"""Products of matrices that are in the cache, for use inside other kernels.

A BLAS library first copies its operands into a layout of its own. For a history of five items, or a block of logits
that is used at once, that costs a good part of the arithmetic. These products read their operands where they lie.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import UniTuple
from numba.extending import intrinsic

from jagline.util._jit import CACHE_LINE, helper, prefetch, processor_features

# The part of a product that stays in registers: twelve vectors of AVX2 or AVX-512, or twenty-four of Arm's.
TILE_ROWS, TILE_COLUMNS = 6, 32 if "avx512f" in processor_features() else 16

Matrix = tuple[int, int, int]  # of float32: its address, and the bytes to the next row and to the next column
NOTHING = (0, 0)  # to prefetch


@intrinsic
def _tile(typing_context: Any, out: Any, left: Any, right: Any, depth: Any, adds: Any) -> Any:
    """One tile of `left @ right`, stored in `out` or added to it. Each is a `Matrix`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, int32 = ir.VectorType(ir.FloatType(), TILE_COLUMNS), ir.IntType(32)

        def at(matrix: Any, row: Any, column: Any, kind: Any) -> Any:
            address, *strides = cgutils.unpack_tuple(builder, matrix)
            for index, stride in zip((row, column), strides, strict=True):
                address = builder.add(address, builder.mul(stride.type(index) if type(index) is int else index, stride))
            return builder.inttoptr(address, kind.as_pointer())

        out, left, right, depth, adds = arguments
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(TILE_ROWS)]
        with cgutils.for_range(builder, depth) as loop:
            of_right = builder.load(at(right, loop.index, 0, vector), align=4)
            for row, total in enumerate(sums):
                of_left = builder.load(at(left, row, loop.index, vector.element))
                first = builder.insert_element(vector(None), of_left, int32(0))
                repeated = builder.shuffle_vector(first, first, ir.VectorType(int32, TILE_COLUMNS)(None))
                product = builder.fmul(repeated, of_right, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        with builder.if_then(adds):
            for row, total in enumerate(sums):
                builder.store(builder.fadd(builder.load(total), builder.load(at(out, row, 0, vector), align=4)), total)
        for row, total in enumerate(sums):
            builder.store(builder.load(total), at(out, row, 0, vector), align=4)

    matrix = UniTuple(types.int64, 3)
    return types.void(matrix, matrix, matrix, types.int64, types.boolean), generate


@helper
def multiply(
    out: Matrix, left: Matrix, right: Matrix, shape: tuple[int, int, int], adds: bool, ahead: tuple[int, int]
) -> None:
    """`left @ right`, for a shape of (rows, depth, columns). It fills whole tiles, so the matrices need spare room.

    Args:
        adds: Add the product to `out`, in place of storing it.
        ahead: The address and size of memory that the caller needs next. It is prefetched, a part with each tile.
    """
    address, end = ahead[0], ahead[0] + ahead[1]
    lines = 1 + ahead[1] * TILE_ROWS * TILE_COLUMNS // (CACHE_LINE * shape[0] * shape[2]) if ahead[1] else 0
    for column in range(0, shape[2], TILE_COLUMNS):
        for row in range(0, shape[0], TILE_ROWS):
            for _ in range(lines if address < end else 0):
                prefetch(address)
                address += CACHE_LINE
            rows, columns = starting_at(left, row, 0), starting_at(right, 0, column)
            _tile(starting_at(out, row, column), rows, columns, shape[1], adds)


@helper
def starting_at(matrix: Matrix, row: int, column: int) -> Matrix:
    return matrix[0] + row * matrix[1] + column * matrix[2], matrix[1], matrix[2]


@helper
def transposed(matrix: Matrix) -> Matrix:
    return matrix[0], matrix[2], matrix[1]


@helper
def matrix_of(stack: np.ndarray, number: int) -> Matrix:
    """`stack[number]`. The caller must keep `stack` alive, which numba does only up to a variable's last use."""
    return np.int64(stack.ctypes.data) + number * stack.strides[0], stack.strides[1], 4  # type: ignore[return-value]


@helper
def whole_tiles(columns: int) -> int:
    return -(-columns // TILE_COLUMNS) * TILE_COLUMNS
