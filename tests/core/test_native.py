"""The C fast paths give what the general ones do."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pullback as pb
from pullback.core.primitive import PRIMITIVES
from pullback.primitives.elementwise import scale

EDGES = [0.0, -0.0, 1.5, -2.0, 1e-40, 3e38, np.inf, -np.inf, np.nan]


def forms(x):
    """Operands that take the short way, and some that cannot."""
    return [x, x[0, 0], np.array(x[0, 1]), np.broadcast_to(x[1, 0], x.shape), x[:, ::-1], x[0], x[:, :1], x.T.copy().T]


@pytest.mark.parametrize("primitive", [p for p in PRIMITIVES.values() if p.ufunc], ids=str)
def test_inner_loops_match_the_ufunc(primitive):
    for dtype in map(np.dtype, ["bool", "int8", "int64", "uint64", "float16", "float32", "float64"]):
        if dtype.kind in primitive.kinds:
            x = np.array([[3, 0, 1], [2, 5, 0]]).astype(dtype)
            for args in itertools.product(forms(x), repeat=primitive.ufunc.nin):
                got, expected = primitive(*args), primitive.eagerly(args, {})
                assert (type(got), got.shape, got.dtype) == (type(expected), expected.shape, expected.dtype)
                assert got.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_guarded_product(dtype):
    with np.errstate(all="ignore"):
        edges = np.array(EDGES).astype(dtype)
        a, b = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
        expected = np.where((a == 0) | (b == 0), 0, a * b).reshape(len(edges), -1)
    for got in (scale(a, b), scale(edges[:, None], edges), [scale(x, edges) for x in edges]):
        assert_array_equal(np.reshape(got, expected.shape), expected, strict=True)
    assert_array_equal([scale(edges, x) for x in edges], expected)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3), (200, 3)])
def test_steps_recorded_in_c_sum_over_broadcasts(shape):
    x, y = np.full(shape, 2.0), np.full((1, *shape[-1:]), 5.0)
    dx, dy = pb.grad(lambda x, y: (pb.where(x > 0, x * y, x) + y - x).sum(), (0, 1))(x, y)
    assert_array_equal(dx.numpy(), np.full(shape, 4.0), strict=True)
    assert_array_equal(dy.numpy(), np.full(y.shape, 3.0 * np.prod(shape[:-1])), strict=True)
