"""The comparison with NumPy that the tables in this folder share."""

import warnings

import numpy as np
import pytest

import pullback as pb

TOLERANCES = {"float16": 4e-3, "float32": 2e-6, "float64": 1e-13}


def assert_same(got, expected, label=""):
    if isinstance(expected, tuple | list):
        assert type(got) is type(expected), label
        for ours, theirs in zip(got, expected, strict=True):
            assert_same(ours, theirs, label)
        return
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), label
    if np.array_equal(got, expected, equal_nan=True):
        return
    assert expected.dtype.kind == "f", f"{label}: {got} is not {expected}"
    tolerance = TOLERANCES[expected.dtype.name]
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, err_msg=label)


def by_numpy(function, *args):
    with warnings.catch_warnings(action="ignore"):
        return function(np, *(x.copy() if isinstance(x, np.ndarray) else x for x in args))


def by_pullback(function, *args, transform=lambda f: f):
    arrays = [pb.asarray(x) if isinstance(x, np.ndarray) else x for x in args]
    return transform(lambda *values: function(pb, *values))(*arrays)


@pytest.fixture
def same():
    """`same(got, expected)` compares shapes, dtypes and values."""
    return assert_same


@pytest.fixture
def agrees():
    """`agrees(f, *args)` checks that `f(pb, *args)` gives what `f(np, *args)` does, or raises as it does."""

    def check(function, *args, label="", may_raise=(), **how):
        try:
            expected = by_numpy(function, *args)
        except may_raise as failure:
            with pytest.raises(next(kind for kind in may_raise if isinstance(failure, kind)), match=r"test_\w+\.py"):
                by_pullback(function, *args, **how)
        else:
            assert_same(by_pullback(function, *args, **how), expected, label)

    return check


@pytest.fixture(params=[pytest.param(lambda f: f, id="eager"), pytest.param(pb.jit, id="jit")])
def transform(request):
    """Each way of running a function that must give the same results."""
    return request.param
