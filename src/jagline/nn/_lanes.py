"""Vectors of eight floats for kernels, and a matrix product for blocks that stay in the cache.

numba's own vectorising takes many seconds to compile, and on rows as short as 40 its checks cost more than the work.
Its matrix product needs SciPy. After changing this file, delete the `__pycache__` folders.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model
from torch import Tensor

from jagline.util._jit import inner_kernel, zero_bytes

LANES = 8
_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, LANES)


class Matrix(NamedTuple):
    """The memory of a contiguous float32 tensor, which the caller keeps alive. `columns` is a multiple of `LANES`."""

    address: int
    columns: int


def matrix_of(tensor: Tensor) -> Matrix:
    return Matrix(tensor.data_ptr(), tensor.shape[-1])


@inner_kernel
def from_row(matrix: Matrix, row: int) -> Matrix:
    return Matrix(matrix.address + 4 * row * matrix.columns, matrix.columns)


@inner_kernel
def clear(matrix: Matrix, start: int, stop: int) -> None:
    zero_bytes(from_row(matrix, start).address, 4 * (stop - start) * matrix.columns)


# --- The vectors. Two of them add with + and multiply with *.


class _Lanes(types.Type):
    pass


_LANES = _Lanes("Lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))
_Signature = tuple[Any, Callable[..., Any]]


def _built(signature: Any, build: Callable[..., Any]) -> _Signature:
    return signature, lambda context, builder, _, arguments: build(builder, *arguments)


def _place(builder: Any, matrix: Any, row: Any, column: Any, kind: Any = _VECTOR) -> Any:
    address, columns = cgutils.unpack_tuple(builder, matrix, 2)
    element = builder.gep(
        builder.inttoptr(address, _FLOAT.as_pointer()), [builder.add(builder.mul(row, columns), column)]
    )
    return builder.bitcast(element, kind.as_pointer())


def _repeated(builder: Any, number: Any, kind: Any = _VECTOR) -> Any:
    first = builder.insert_element(kind(None), number, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, kind.count)(None))


@intrinsic
def get(typing_context: Any, matrix: Any, row: Any, column: Any) -> _Signature:
    """`matrix[row, column : column + LANES]`."""
    return _built(
        _LANES(matrix, types.int64, types.int64), lambda builder, *at: builder.load(_place(builder, *at), align=4)
    )


@intrinsic
def put(typing_context: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> _Signature:
    def build(builder: Any, *arguments: Any) -> None:
        builder.store(arguments[3], _place(builder, *arguments[:3]), align=4)

    return _built(types.void(matrix, types.int64, types.int64, _LANES), build)


@inner_kernel
def add_to(matrix: Matrix, row: int, column: int, lanes: Any) -> None:
    put(matrix, row, column, get(matrix, row, column) + lanes)


@intrinsic
def repeat(typing_context: Any, number: Any) -> _Signature:
    return _built(_LANES(types.float32), _repeated)


@intrinsic
def if_positive(typing_context: Any, lanes: Any, then: Any, otherwise: Any) -> _Signature:
    def build(builder: Any, lanes: Any, *choices: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", lanes, _VECTOR(None)), *choices)

    return _built(_LANES(_LANES, _LANES, _LANES), build)


@intrinsic
def total(typing_context: Any, lanes: Any) -> _Signature:
    def build(builder: Any, lanes: Any) -> Any:
        for step in (4, 2, 1):
            partners = ir.VectorType(_INT32, LANES)([lane ^ step for lane in range(LANES)])
            lanes = builder.fadd(lanes, builder.shuffle_vector(lanes, lanes, partners))
        return builder.extract_element(lanes, _INT32(0))

    return _built(types.float32(_LANES), build)


def _define(operation: Any, instruction: Any) -> None:
    apply = intrinsic(lambda typing_context, left, right: _built(_LANES(_LANES, _LANES), instruction))
    overload(operation)(lambda left, right: (lambda left, right: apply(left, right)) if left == _LANES else None)


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.mul, ir.IRBuilder.fmul)


# --- The matrix product.


def _tile_of(height: int, width: int) -> Any:
    """`add_product` for one tile of `out`, whose sums stay in registers. Its shape has no effect on their bits."""
    kind = ir.VectorType(_FLOAT, width)

    def build(builder: Any, out: Any, left: Any, right: Any, row: Any, column: Any, depth: Any) -> None:
        address, row_step, depth_step = cgutils.unpack_tuple(builder, left, 3)
        left = cgutils.pack_array(builder, [address, row_step])
        shape = ir.FunctionType(kind, [kind] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, shape, f"llvm.fmuladd.v{width}f32")
        rows = [builder.add(row, _INT64(step)) for step in range(height)]
        places = [_place(builder, out, row, column, kind) for row in rows]
        sums = [cgutils.alloca_once_value(builder, builder.load(place, align=4)) for place in places]
        with cgutils.for_range(builder, depth) as loop:
            factors = builder.load(_place(builder, right, loop.index, column, kind), align=4)
            for row, slot in zip(rows, sums, strict=True):
                number = builder.load(_place(builder, left, row, builder.mul(loop.index, depth_step), _FLOAT))
                terms = [_repeated(builder, number, kind), factors, builder.load(slot)]
                builder.store(builder.call(multiply_add, terms), slot)
        for place, slot in zip(places, sums, strict=True):
            builder.store(builder.load(slot), place, align=4)

    @intrinsic
    def add(typing_context: Any, out: Any, left: Any, right: Any, row: Any, column: Any, depth: Any) -> _Signature:
        return _built(types.void(out, left, right, *[types.int64] * 3), build)

    return add


# Ten registers of sums keep two multipliers busy.
_NARROW_ROWS, _WIDE_ROWS = 10, 5
with suppress(RuntimeError):  # LLVM does not know this processor
    _WIDE_ROWS = 10 if binding.get_host_cpu_features().get("avx512f") else 5
_wide_tile, _narrow_tile, _one_row = _tile_of(_WIDE_ROWS, 2 * LANES), _tile_of(_NARROW_ROWS, LANES), _tile_of(1, LANES)


@inner_kernel
def add_product(out: Matrix, left: Matrix, right: Matrix, rows: int, depth: int, transposed: bool) -> None:
    """`out[:rows] += left[:rows, :depth] @ right[:depth]`, or the same with `left.T`."""
    steps = (left.address, 1, left.columns) if transposed else (left.address, left.columns, 1)
    for column in range(0, out.columns, 2 * LANES):
        end = min(out.columns, column + 2 * LANES)
        height = _WIDE_ROWS if end - column > LANES else _NARROW_ROWS
        for row in range(0, rows - height + 1, height):
            if end - column > LANES:
                _wide_tile(out, steps, right, row, column, depth)
            else:
                _narrow_tile(out, steps, right, row, column, depth)
        for row in range(rows - rows % height, rows):
            for each in range(column, end, LANES):
                _one_row(out, steps, right, row, each, depth)
