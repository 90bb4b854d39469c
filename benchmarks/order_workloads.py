"""Sorting, running sums and nearest neighbours: work whose gradient goes only to the elements that were chosen."""

import numpy as np
from workloads import ALL_PEERS, normal, workload

JAX_AND_TORCH = ("jax", "torch")


def proportional_hazards(e, patients, dtype):
    def f(beta, x, times):
        risk = (x @ beta)[e.xp.argsort(-times)]
        return (e.xp.log(e.xp.cumsum(e.xp.exp(risk), 0)) - risk).mean()

    (times,) = normal(e, 1, (patients,), dtype=np.float64)  # no two are equal, so that every peer finds one order
    return e.jit(e.value_and_grad(f)), [*normal(e, 0, (8,), (patients, 8), dtype=dtype, scale=0.3), times]


@workload("sorting", JAX_AND_TORCH)
def cox_regression(e):
    """The partial likelihood of 200,003 survival times."""
    return proportional_hazards(e, 200_003, np.float64)


@workload("sorting", JAX_AND_TORCH)
def small_cox_regression(e):
    return proportional_hazards(e, 3001, np.float32)


@workload("sorting", JAX_AND_TORCH)
def sliced_wasserstein(e):
    """The distance between two clouds of 2,000 points, along 64 directions."""

    def f(shift, x, y, directions):
        return ((e.sort(directions @ (x + shift).T) - e.sort(directions @ y.T)) ** 2).mean()

    return e.jit(e.value_and_grad(f)), normal(e, 0, (3,), (2000, 3), (2000, 3), (64, 3))


@workload("sorting", JAX_AND_TORCH)
def hardest_negatives(e):
    """A loss on the 8 largest of 3,001 scores, for 256 queries."""

    def f(scores):
        return e.logsumexp(e.largest(scores, 8), -1).mean()

    return e.jit(e.value_and_grad(f)), normal(e, 0, (256, 3001), dtype=np.float32)


def k_means(e, points, dimensions, centres, dtype):
    def f(c, x):
        return e.xp.amin(((x[:, None] - c) ** 2).sum(-1), -1).mean()

    return e.jit(e.value_and_grad(f)), normal(e, 0, (centres, dimensions), (points, dimensions), dtype=dtype)


@workload("nearest", ALL_PEERS)
def nearest_centres(e):
    """20,000 points and 100 centres in 16 dimensions."""
    return k_means(e, 20_000, 16, 100, np.float64)


@workload("nearest", ALL_PEERS)
def nearest_codes(e):
    """4,001 points and 513 centres in 40 dimensions."""
    return k_means(e, 4001, 40, 513, np.float32)
