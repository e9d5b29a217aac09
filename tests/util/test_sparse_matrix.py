"""The sparse matrix, against dense arrays."""

import numpy as np
import pytest

from jagline.util._sparse_matrix import SparseMatrix


def sparse(dense):
    rows, columns = dense.nonzero()
    return SparseMatrix.of(rows, columns, dense[rows, columns], len(dense))


def dense(matrix, width):
    found = np.zeros((len(matrix), width))
    np.add.at(found, (matrix.rows, matrix.columns), matrix.values)
    return found


@pytest.mark.parametrize("seed", range(20))
def test_every_operation_gives_what_dense_arrays_do(seed):
    rng = np.random.default_rng(seed)
    height, inner, width, most = map(int, rng.integers(1, 9, 4))
    shapes = (height, inner), (inner, width), (height, inner)
    first, second, other = (rng.integers(1, 4, shape) * (rng.random(shape) < rng.random()) for shape in shapes)
    np.testing.assert_array_equal(dense(sparse(first).times(sparse(second), width), width), first @ second)
    np.testing.assert_array_equal(dense(sparse(first).transposed(inner), height), first.T)
    np.testing.assert_array_equal(dense(SparseMatrix.sum_of([sparse(first), sparse(other)]), inner), first + other)
    np.testing.assert_array_equal(sparse(first).at(sparse(other), inner), first[other > 0])
    np.testing.assert_array_equal(dense(sparse(first).where(sparse(first).values > 1), inner), first * (first > 1))

    top, order = sparse(first).top(most), np.argsort(-first, 1, kind="stable")[:, :most]
    assert top.columns.tolist() == order[np.take_along_axis(first, order, 1) > 0].tolist()
    cut = dense(sparse(first).times(sparse(second), width, most), width)
    np.testing.assert_array_equal(np.sort(cut)[:, -most:], np.sort(first @ second)[:, -most:])
    assert ((cut == 0) | (cut == first @ second)).all() and ((cut > 0).sum(1) <= most).all()
