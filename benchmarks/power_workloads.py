"""Powers and lengths of vectors, which cost far more than their arithmetic if each one calls a general routine."""

import numpy as np
from workloads import ALL_PEERS, LOOP_PEERS, normal, workload


def polynomial_fit(e, points, terms, dtype):
    def f(weights, t, y):
        return (((t[:, None] ** e.xp.arange(terms, dtype=e.xp.int16)) @ weights - y) ** 2).mean()

    t = e.array(np.linspace(0.7, 1, points, dtype=dtype))
    weights, y = normal(e, 0, (terms,), (points,), dtype=dtype)
    return e.jit(e.value_and_grad(f)), [weights, t, y]


@workload("powers", ALL_PEERS)
def power_table(e):
    """128 powers of each of 20,000 points."""
    return polynomial_fit(e, 20_000, 128, np.float64)


@workload("powers", ALL_PEERS)
def short_power_table(e):
    """11 powers of each of 300,007 points."""
    return polynomial_fit(e, 300_007, 11, np.float32)


@workload("powers", LOOP_PEERS)
def orbit_with_norms(e):
    """2,000 steps around a star, each with the length of a vector of three."""

    def f(start):
        def step(state, _):
            x, v = state
            v = v - 1e-3 * x / e.xp.linalg.norm(x) ** 3
            return (x + 1e-3 * v, v), None

        return e.scan(step, (start[:3], start[3:]), None, length=2000)[0][0].sum()

    return e.jit(e.value_and_grad(f)), [e.array(np.array([1.0, 0.0, 0.1, 0.0, 1.0, 0.0]))]
