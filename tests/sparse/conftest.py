import numpy as np
import pytest


@pytest.fixture
def holes():
    """Makes seeded arrays in which about half the rows, and half the entries of the others, are zero."""

    def make(shape, seed=0, dtype="float64"):
        random = np.random.default_rng(seed)
        rows = random.random(shape[:1] + (1,) * (len(shape) - 1)) < 0.6
        values = random.uniform(1, 3, shape) * random.choice([-1, 1], shape)
        return np.where(rows & (random.random(shape) < 0.6), values, 0).astype(dtype)

    return make
