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

from jagline.util._jit import CACHE_LINE, inner_kernel, prefetch, processor_features, repeated

# The part of a product that stays in registers: twelve vectors of AVX2 or AVX-512, or twenty-four of Arm's.
TILE_ROWS, TILE_COLUMNS = 6, 32 if "avx512f" in processor_features() else 16

Strided = tuple[int, int, int]  # of float32: its address, and the bytes to the next row and to the next column
NOTHING = (0, 0)  # to prefetch


def tile_of(height: int, width: int) -> Any:
    """`multiply` for one tile, whose sums stay in registers. Its shape has no effect on their bits."""
    vector, matrix = ir.VectorType(ir.FloatType(), width), UniTuple(types.int64, 3)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def at(matrix: Any, row: Any, column: Any, kind: Any = vector) -> Any:
            address, *strides = cgutils.unpack_tuple(builder, matrix)
            for index, stride in zip((row, column), strides, strict=True):
                address = builder.add(address, builder.mul(stride.type(index) if type(index) is int else index, stride))
            return builder.inttoptr(address, kind.as_pointer())

        (out, left, right, depth, adds), shape = arguments, ir.FunctionType(vector, [vector] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, shape, f"llvm.fmuladd.v{width}f32")
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(height)]
        with builder.if_then(adds):
            for row, total in enumerate(sums):
                builder.store(builder.load(at(out, row, 0), align=4), total)
        with cgutils.for_range(builder, depth) as loop:
            of_right = builder.load(at(right, loop.index, 0), align=4)
            for row, total in enumerate(sums):
                of_left = repeated(builder, builder.load(at(left, row, loop.index, vector.element)), vector)
                builder.store(builder.call(multiply_add, [of_left, of_right, builder.load(total)]), total)
        for row, total in enumerate(sums):
            builder.store(builder.load(total), at(out, row, 0), align=4)

    @intrinsic
    def tile(typing_context: Any, out: Any, left: Any, right: Any, depth: Any, adds: Any) -> Any:
        return types.void(matrix, matrix, matrix, types.int64, types.boolean), generate

    return tile


_tile = tile_of(TILE_ROWS, TILE_COLUMNS)


@inner_kernel
def multiply(
    out: Strided, left: Strided, right: Strided, shape: tuple[int, int, int], adds: bool, ahead: tuple[int, int]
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


@inner_kernel
def starting_at(matrix: Strided, row: int, column: int) -> Strided:
    return matrix[0] + row * matrix[1] + column * matrix[2], matrix[1], matrix[2]


@inner_kernel
def transposed(matrix: Strided) -> Strided:
    return matrix[0], matrix[2], matrix[1]


@inner_kernel
def strided(stack: np.ndarray, number: int) -> Strided:
    """`stack[number]`. The caller must keep `stack` alive, which numba does only up to a variable's last use."""
    return np.int64(stack.ctypes.data) + number * stack.strides[0], stack.strides[1], 4  # type: ignore[return-value]


@inner_kernel
def whole_tiles(columns: int) -> int:
    return -(-columns // TILE_COLUMNS) * TILE_COLUMNS
