"""The `accumulate` of `maximum`, `minimum` and `logaddexp`."""

import numpy as np
import pytest

import pullback as pb

UFUNCS = [np.maximum, np.minimum, np.logaddexp]


@pytest.mark.parametrize("ufunc", UFUNCS)
@pytest.mark.parametrize("length", [0, 1, 2, 7, 12])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_values_are_numpys(ufunc, length, dtype):
    x = (9 * np.random.default_rng(length).standard_normal((length, 3))).astype(dtype)
    for options in ({}, {"axis": -1}):
        result, expected = ufunc.accumulate(pb.asarray(x), **options), ufunc.accumulate(x, **options)
        np.testing.assert_allclose(result, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("ufunc", UFUNCS)
def test_compiled_values_beside_infinities_and_nan(ufunc):
    x = np.array([[-np.inf, -np.inf, -900, -901, 900, np.inf, 3], [1, 2, 0, np.nan, 5, -1, 0]])
    with np.errstate(invalid="ignore"):
        expected = ufunc.accumulate(x, axis=1)
    np.testing.assert_allclose(pb.jit(lambda x: ufunc.accumulate(x, axis=1))(x), expected, rtol=1e-14)


def test_the_latest_of_a_tie_gets_the_gradient():
    gradient = pb.grad(lambda x: np.maximum.accumulate(x).sum())(np.array([1.0, 0, 3, 2, 3, 1, 1]))
    np.testing.assert_array_equal(gradient, [2, 0, 2, 0, 3, 0, 0])


def test_jacobian_of_a_running_logsumexp_is_a_softmax_of_each_prefix():
    x = np.array([0.3, -1, 2, 0.5, 1, -np.inf, 0])
    weights = np.tril(np.exp(x) * np.ones((7, 1)))
    expected = weights / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(pb.jacrev(lambda x: np.logaddexp.accumulate(x))(x), expected, atol=1e-15)


@pytest.mark.parametrize("length", [257, 2500])
def test_derivatives_of_a_long_running_product_with_zeros(length):
    rng = np.random.default_rng(0)
    x, (direction, weights) = rng.uniform(0.9, 1.1, (2, length, 3)), rng.standard_normal((2, 2, length, 3))
    x[0, 100, 1] = x[1, [7, 200], 2] = 0
    expected = np.cumprod(x + 1e-30j * direction, 1).imag * 1e30
    np.testing.assert_allclose(pb.jvp(lambda x: x.cumprod(1), (x,), (direction,))[1], expected, atol=1e-11)
    gradient = pb.jit(pb.grad(lambda x: (weights * x.cumprod(1)).sum()))(x)
    np.testing.assert_allclose((gradient * direction).sum(1), (weights * expected).sum(1), rtol=1e-9)
