"""Programs long enough to be cut into several functions and modules."""

import numpy as np
import pytest

import pullback as pb


def chain(x, steps):
    y = x
    for i in range(steps):
        y = pb.sin(y) * x + (0.5 + 1e-3 * i)
    return y


def in_a_loop(x):
    return pb.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, chain(s[1], 250)), (0, x))[1]


def around_loops(x):
    for limit in 2, 3:
        x = chain(x, 120)
        x = pb.while_loop(lambda s, limit=limit: s[0] < limit, lambda s: (s[0] + 1, pb.cos(s[1])), (0, x))[1]
    return x


@pytest.mark.parametrize(
    ("f", "shape"),
    [(lambda x: chain(x, 400), (2,)), (lambda x: chain(x, 300), (70,)), (in_a_loop, (2,)), (around_loops, (3,))],
)
def test_matches_eager(f, shape):
    gradient, x = pb.value_and_grad(lambda x: f(x).sum()), np.linspace(0.3, 0.6, *shape)
    for got, expected in zip(pb.jit(gradient)(x), gradient(x), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-10)
