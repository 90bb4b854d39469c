"""Memory shared with NumPy, half precision, infinities, special functions and derivatives at hard points."""

import math

import numpy as np
import pytest
import scipy.special

import pullback as pb

INF = math.inf


def test_numpy_memory_is_shared_only_on_request():
    source = np.zeros(2)
    shared = pb.asarray(source, copy=False)
    copies = [pb.asarray(source), pb.array(source), shared.copy(), pb.reshape(source, 2), pb.full(2, source)]
    source[0] = 1
    assert shared.tolist() == [1, 0]
    assert all(x.tolist() == [0, 0] for x in copies)


def test_asarray_keeps_the_handle():
    x = pb.ones(2)
    assert pb.asarray(x) is pb.asarray(x, pb.float64) is x.astype(float, copy=False) is x
    assert pb.array(x) is not x


def test_foreign_byte_order(same):
    same(pb.asarray(np.arange(3, dtype=">f4")) + np.ones(3, ">i2"), np.array([1, 2, 3], np.float32))


def test_numpy_functions_accept_arrays(same):
    x = np.arange(6.0).reshape(2, 3)
    for function in (np.sin, np.sum, np.mean, np.std, np.max, np.argmax, np.cumsum, np.transpose, np.round, np.squeeze):
        same(function(pb.asarray(x)), function(x))


def test_python_protocols():
    x = pb.array([[1.26, 2.5]])
    assert (2.5 in x, 3 in x, round(x[0, 1]), round(x[0, 0], 1).item()) == (True, False, 2, 1.3)
    with pytest.raises(TypeError, match="unhashable"):
        hash(x)


def test_float16_accumulates_in_float32(transform):
    function = lambda x: [x.sum(), (8 * x).mean(), (300 * x).var(), x @ x, pb.logsumexp(x)]
    results = transform(function)(pb.ones(20_000, pb.float16))
    assert [y.item() for y in results] == [20_000, 8, 0, 20_000, np.float16(1 + math.log(20_000))]
    assert all(y.dtype == np.float16 for y in results)


def test_logsumexp_at_extremes(same, transform):
    x = np.array([[-INF, -INF], [INF, 0], [INF, -INF], [np.nan, 0], [1e3, 1e3], [-1e3, -INF]])
    same(transform(lambda x: pb.logsumexp(x, 1))(x), np.array([-INF, INF, INF, np.nan, 1e3 + math.log(2), -1e3]))
    same(transform(lambda x: pb.logsumexp(x, 0))(np.zeros((0, 2))), np.full(2, -INF))


@pytest.mark.parametrize("name", ["erf", "erfc", "expit"])
def test_special_functions(name, same, transform):
    ours, theirs = getattr(pb.special, name), getattr(scipy.special, name)
    x = np.array([-INF, -800, -20, -1, 0, 0.5, 20, 800, INF, np.nan])
    np.testing.assert_allclose(transform(ours)(x), theirs(x), rtol=1e-13)
    for dtype in (np.float16, np.float32):
        same(ours(x.astype(dtype)), theirs(x).astype(dtype))
    same(ours([1, 2]), theirs([1.0, 2.0]))
    assert pb.grad(ours)(0.3).item() == pytest.approx((theirs(0.3 + 1e-6) - theirs(0.3 - 1e-6)) / 2e-6)


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (pb.logsumexp, [-INF, -INF], [0, 0]),
        (pb.logsumexp, [-INF, 1e3, 1e3], [0, 0.5, 0.5]),
        (lambda x: pb.logaddexp(*x), [3, 3], [0.5, 0.5]),
        (lambda x: pb.logaddexp(*x), [-INF, -INF], [0, 0]),
        (lambda x: pb.logaddexp(*x), [-INF, 1], [0, 1]),
        (pb.std, [2, 2, 2], [0, 0, 0]),
        (pb.std, [0.1, 0.1, 0.1], [0, 0, 0]),
        (pb.max, [1, 1, 1, 1], [0.25] * 4),
        (lambda x: pb.cumprod(x).sum(), [2, 0, 3], [1, 8, 0]),
        (lambda x: pb.where(x > 0, x**0.5, 0).sum(), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: (x**0 + x**1 + x**2).sum(), [0], [1]),
        (lambda x: pb.special.expit(x).sum(), [-800, 0, 800], [0, 0.25, 0]),
        (lambda x: (pb.zeros((3, 0)) + x[:, None]).sum(), [1, 2, 3], [0, 0, 0]),
        (lambda x: x[::-2].sum(), [1, 2], [0, 1]),
    ],
)
def test_gradients_at_hard_points(function, at, expected):
    for derivative in (pb.grad, pb.jacfwd):
        np.testing.assert_allclose(derivative(function)(np.array(at, float)), expected, atol=1e-15)


def test_higher_derivatives_where_a_formula_changes_sides():
    np.testing.assert_allclose(pb.hessian(lambda x: pb.logaddexp(*x))(np.ones(2)), [[0.25, -0.25], [-0.25, 0.25]])
    assert pb.grad(pb.grad(pb.grad(pb.special.expit)))(0.0).item() == pytest.approx(-1 / 8)
