import numpy as np
import pytest

from pullback.core import tree


@pytest.fixture
def run(transform):
    """`run(f, *args)` calls `f` eagerly, or compiled."""
    return lambda f, *args: transform(f)(*args)


@pytest.fixture
def close():
    """`close(got, expected)` compares nestings, shapes and values. In `expected` a list stands for an array."""

    def check(got, expected, tolerance=1e-11):
        leaves, structure = tree.flatten(got)
        for ours, theirs in zip(leaves, structure.flatten_up_to(expected), strict=True):
            assert ours.shape == np.shape(theirs)
            np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), tolerance, tolerance, equal_nan=False)

    return check
