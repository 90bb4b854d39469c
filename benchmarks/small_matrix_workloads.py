"""Gradients through thousands of small solves and factorisations, and through one in a loop's body."""

import functools

import numpy as np
from workloads import LOOP_PEERS, WORKLOADS, normal

PEERS = ("jax", "torch")


def well_conditioned(e, count, n, dtype, symmetric=False):
    """Rows in a random order, so that a factorisation has to pivot."""
    rng = np.random.default_rng(0)
    a = rng.standard_normal((count, n, n)) / np.sqrt(n)
    a = a @ a.mT + np.eye(n)
    if not symmetric:
        a = np.take_along_axis(a, rng.random((count, n, 1)).argsort(1), 1)
    return e.array(a.astype(dtype))


def solves(e, count, n, dtype):
    def f(params):
        return (e.xp.linalg.solve(*params) ** 2).sum()

    return e.jit(e.value_and_grad(f)), [
        [well_conditioned(e, count, n, dtype), *normal(e, 1, (count, n, 1), dtype=dtype)]
    ]


def inverses(e, count, n, dtype):
    return e.jit(e.value_and_grad(lambda a: (e.xp.linalg.inv(a) ** 2).sum())), [well_conditioned(e, count, n, dtype)]


def determinants(e, count, n, dtype):
    return e.jit(e.value_and_grad(lambda a: (e.xp.linalg.det(a) ** 2).mean())), [well_conditioned(e, count, n, dtype)]


def gaussians(e, count, n, dtype):
    """The likelihood of points that each have their own covariance, under `vmap`."""
    (points,), identity = normal(e, 1, (count, n), dtype=dtype), e.array(np.eye(n, dtype=dtype))

    def one(root, x):
        covariance = root @ root.T + identity
        return e.xp.linalg.slogdet(covariance)[1] + x @ e.xp.linalg.solve(covariance, x)

    return e.jit(e.value_and_grad(lambda roots: e.vmap(one)(roots, points).sum())), normal(
        e, 0, (count, n, n), dtype=dtype
    )


def choleskys(e, count, n, dtype):
    """Correlated samples."""

    def f(a, noise):
        return ((e.xp.linalg.cholesky(a + a.mT) @ noise - 1.0) ** 2).sum()

    return e.jit(e.value_and_grad(f)), [
        well_conditioned(e, count, n, dtype, True),
        *normal(e, 1, (count, n, 1), dtype=dtype),
    ]


def eigenvalues(e, count, n, dtype):
    def f(a):
        return e.xp.log(e.xp.linalg.eigvalsh(a + a.mT))[:, -1].sum()

    return e.jit(e.value_and_grad(f)), [well_conditioned(e, count, n, dtype, True)]


def singular_values(e, count, n, dtype):
    """An elastic energy in the principal stretches."""

    def f(a):
        return (e.xp.linalg.svdvals(a) ** 1.5).sum()

    return e.jit(e.value_and_grad(f)), [well_conditioned(e, count, n, dtype)]


def implicit_steps(e, count, n, dtype):
    """A linearly implicit integrator, whose matrix changes with the state."""
    identity = e.array(np.eye(n, dtype=dtype))

    def f(rates, start):
        def step(y, _):
            return e.xp.linalg.solve(identity + 0.01 * (rates - rates.T) * (1.0 + y * y), y), None

        return (e.scan(step, start, None, length=count)[0] ** 2).sum()

    return e.jit(e.value_and_grad(f)), normal(e, 0, (n, n), (n,), dtype=dtype, scale=0.1)


for build, count, n, dtype in [
    (solves, 10_000, 3, np.float64),
    (solves, 5_000, 8, np.float32),
    (solves, 1_000, 20, np.float64),
    (inverses, 10_000, 4, np.float32),
    (determinants, 5_000, 5, np.float64),
    (gaussians, 10_000, 2, np.float32),
    (gaussians, 4_096, 6, np.float64),
    (choleskys, 10_000, 4, np.float64),
    (choleskys, 2_000, 12, np.float32),
    (eigenvalues, 4_000, 6, np.float64),
    (singular_values, 10_000, 3, np.float32),
    (implicit_steps, 1_000, 3, np.float64),
    (implicit_steps, 1_000, 8, np.float64),
]:
    row = functools.partial(build, count=count, n=n, dtype=dtype)
    WORKLOADS[f"{build.__name__}_{n}"] = row, "small_matrices", LOOP_PEERS if build is implicit_steps else PEERS
