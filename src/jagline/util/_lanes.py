"""Vectors of eight floats for kernels, and a matrix product for blocks that stay in the cache.

numba's own vectorising takes many seconds to compile, and on rows as short as 40 its checks cost more than the work.
Its matrix product needs SciPy. After changing this file, delete the `__pycache__` folders.
"""

import operator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

from jagline.util._jit import Intrinsic, built, inner_kernel, processor_features, repeated, zero_bytes
from jagline.util._tiles import starting_at, tile_of

LANES = 8
_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)


class Matrix(NamedTuple):
    """The memory of a contiguous float32 tensor or array, which the caller keeps alive. No index is checked."""

    address: int
    columns: int


def matrix_of(values: Any) -> Matrix:
    return Matrix(values.ctypes.data if isinstance(values, np.ndarray) else values.data_ptr(), values.shape[-1])


@inner_kernel
def from_row(matrix: Matrix, row: int) -> Matrix:
    return Matrix(matrix.address + 4 * row * matrix.columns, matrix.columns)


@inner_kernel
def clear(matrix: Matrix, start: int, stop: int) -> None:
    zero_bytes(from_row(matrix, start).address, 4 * (stop - start) * matrix.columns)


# --- The vectors. They take +, -, * and /.


class _Lanes(types.Type):
    pass


_LANES = _Lanes("Lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _place(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    address, columns = cgutils.unpack_tuple(builder, matrix, 2)
    element = builder.gep(
        builder.inttoptr(address, _FLOAT.as_pointer()), [builder.add(builder.mul(row, columns), column)]
    )
    return builder.bitcast(element, _VECTOR.as_pointer())


@intrinsic
def get(typing_context: Any, matrix: Any, row: Any, column: Any) -> Intrinsic:
    """`matrix[row, column : column + LANES]`."""
    return built(
        _LANES(matrix, types.int64, types.int64), lambda builder, *at: builder.load(_place(builder, *at), align=4)
    )


@intrinsic
def put(typing_context: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Intrinsic:
    def build(builder: Any, *arguments: Any) -> None:
        builder.store(arguments[3], _place(builder, *arguments[:3]), align=4)

    return built(types.void(matrix, types.int64, types.int64, _LANES), build)


@inner_kernel
def add_to(matrix: Matrix, row: int, column: int, lanes: Any) -> None:
    put(matrix, row, column, get(matrix, row, column) + lanes)


@intrinsic
def repeat(typing_context: Any, number: Any) -> Intrinsic:
    return built(_LANES(types.float32), lambda builder, number: repeated(builder, number, _VECTOR))


@intrinsic
def spread(typing_context: Any, matrix: Any, row: Any, column: Any) -> Intrinsic:
    """`matrix[row, column]` in every lane."""

    def build(builder: Any, *at: Any) -> Any:
        return repeated(builder, builder.load(builder.bitcast(_place(builder, *at), _FLOAT.as_pointer())), _VECTOR)

    return built(_LANES(matrix, types.int64, types.int64), build)


@intrinsic
def if_positive(typing_context: Any, lanes: Any, then: Any, otherwise: Any) -> Intrinsic:
    def build(builder: Any, lanes: Any, *choices: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", lanes, _VECTOR(None)), *choices)

    return built(_LANES(_LANES, _LANES, _LANES), build)


@inner_kernel
def larger(first: Any, second: Any) -> Any:
    return if_positive(second - first, second, first)


@inner_kernel
def prelu(value: Any, slope: Any) -> Any:
    return if_positive(value, value, value * slope)


@intrinsic
def total(typing_context: Any, lanes: Any) -> Intrinsic:
    def build(builder: Any, lanes: Any) -> Any:
        for step in (4, 2, 1):
            partners = ir.VectorType(_INT32, LANES)([lane ^ step for lane in range(LANES)])
            lanes = builder.fadd(lanes, builder.shuffle_vector(lanes, lanes, partners))
        return builder.extract_element(lanes, _INT32(0))

    return built(types.float32(_LANES), build)


def _define(operation: Any, instruction: Any) -> None:
    apply = intrinsic(lambda typing_context, left, right: built(_LANES(_LANES, _LANES), instruction))
    overload(operation)(lambda left, right: (lambda left, right: apply(left, right)) if left == _LANES else None)


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)


# --- The matrix product.


# Ten registers of sums keep two multipliers busy.
_NARROW_ROWS, _WIDE_ROWS = 10, 10 if "avx512f" in processor_features() else 5
_wide_tile, _narrow_tile, _one_row = tile_of(_WIDE_ROWS, 2 * LANES), tile_of(_NARROW_ROWS, LANES), tile_of(1, LANES)


@inner_kernel
def add_product(out: Matrix, left: Matrix, right: Matrix, rows: int, depth: int, transposed: bool) -> None:
    """`out[:rows] += left[:rows, :depth] @ right[:depth]`, or the same with `left.T`. Columns come by `LANES`."""
    sums, factors = (out.address, 4 * out.columns, 4), (right.address, 4 * right.columns, 4)
    steps = (left.address, 4, 4 * left.columns) if transposed else (left.address, 4 * left.columns, 4)
    for column in range(0, out.columns, 2 * LANES):
        end, columns = min(out.columns, column + 2 * LANES), starting_at(factors, 0, column)
        height = _WIDE_ROWS if end - column > LANES else _NARROW_ROWS
        for row in range(0, rows - height + 1, height):
            if end - column > LANES:
                _wide_tile(starting_at(sums, row, column), starting_at(steps, row, 0), columns, depth, True)
            else:
                _narrow_tile(starting_at(sums, row, column), starting_at(steps, row, 0), columns, depth, True)
        for row in range(rows - rows % height, rows):
            for each in range(column, end, LANES):
                tile = starting_at(sums, row, each)
                _one_row(tile, starting_at(steps, row, 0), starting_at(factors, 0, each), depth, True)
