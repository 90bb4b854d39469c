import numpy as np
import pytest

import pullback as pb

ROWS, SHAPE = np.array([[1.0, 2], [3, 4], [5, 6]]), (10**9, 2)


def test_it_keeps_each_named_row_once_at_the_cost_of_those_rows(transform):
    kept = transform(lambda x, rows: x.retain(rows))(pb.sparse.row_sparse(ROWS, [0, 1, 7], SHAPE), np.array([7, 0, 7]))
    data, indices = pb.sparse.parts(kept)
    assert (kept.shape, data.tolist(), indices.tolist()) == (SHAPE, [[1, 2], [5, 6]], [0, 7])


def test_its_gradient_and_rows_that_are_not_stored():
    total = lambda data, rows: (pb.sparse.retain(pb.sparse.row_sparse(data, [0, 1, 3], (4, 2)), rows) ** 2).sum()
    np.testing.assert_array_equal(pb.grad(total)(ROWS, [2, 3, 3]), 2 * ROWS * [[0], [0], [1]])
    assert total(ROWS, []) == 0


def test_bad_input():
    with pytest.raises(TypeError, match="takes a row-sparse array"):
        pb.ones((2, 2)).retain([0])
    with pytest.raises(ValueError, match=r"must be in range\(0, 3\)"):
        pb.asarray(ROWS).tostype("row_sparse").retain([3])
