"""Memory shared with NumPy, half precision and infinities."""

import math

import numpy as np
import pytest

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
