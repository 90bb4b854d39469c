"""The comparison with NumPy that the tables in this folder share."""

import warnings

import numpy as np
import pytest

import pullback as pb
from tables import assert_same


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
