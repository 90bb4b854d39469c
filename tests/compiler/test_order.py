"""Compiled sorting, and reductions whose derivative goes to the winners alone."""

import numpy as np
import pytest

import pullback as pb

compiled_argsort = pb.jit(pb.argsort)


def awkward_lines(length):
    rng = np.random.default_rng(length)
    yield rng.standard_normal(length)
    yield rng.integers(0, 5, length)
    yield np.zeros(length)
    yield rng.choice([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 5e-324, -5e-324, 1.0], length)
    yield 1 + np.finfo(float).eps * rng.integers(0, 50, length)
    yield np.exp(200 * rng.standard_normal(length).clip(-3, 3))
    # Clusters within clusters, which the leading bits do not tell apart.
    yield rng.choice([-1e300, 1, 1 + 1e-5], length) * (1 + rng.choice([1e-8, 1e-13], length) * rng.random(length))


@pytest.mark.parametrize("length", [2, 48, 49, 700, 20_011])
def test_argsort_is_stable_whatever_the_floats(length):
    x = np.stack(list(awkward_lines(length)))
    np.testing.assert_array_equal(compiled_argsort(x), np.argsort(x, stable=True))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.uint64, np.float16])
def test_argsort_of_other_dtypes(dtype):
    bits = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 300))
    x = (bits >> 56).astype(dtype) if np.dtype(dtype).kind == "f" else bits > 0 if dtype is bool else bits.astype(dtype)
    np.testing.assert_array_equal(compiled_argsort(x), np.argsort(x, stable=True))


def test_sorting_leaves_its_operand_alone():
    def f(x):
        y = 2 * x
        return pb.argsort(y), y

    x = np.random.default_rng(0).standard_normal(100)
    np.testing.assert_array_equal(pb.jit(f)(x)[1], 2 * x)


def nearest(c, x):
    return ((x[:, None] - c) ** 2).sum(-1).min(-1).sum()


def test_nearest_centres_share_their_ties():
    rng = np.random.default_rng(0)
    c, x = rng.standard_normal((37, 11)), rng.standard_normal((300, 11))
    c[5], c[9] = c[0], np.inf
    apart = x[:, None] - c
    squares = (apart**2).sum(-1)
    wins = squares == squares.min(-1, keepdims=True)
    terms = 2 * (wins / wins.sum(-1, keepdims=True))[..., None] * np.where(wins[..., None], apart, 0)

    value, (by_c, by_x) = pb.jit(pb.value_and_grad(nearest, (0, 1)))(c, x)
    np.testing.assert_allclose(value, squares.min(-1).sum(), rtol=1e-13)
    np.testing.assert_allclose(by_c, -terms.sum(0), atol=1e-12)
    np.testing.assert_allclose(by_x, terms.sum(1), atol=1e-12)


def test_another_use_of_the_distances_reaches_every_centre():
    def f(c, x):
        squares = ((x[:, None] - c) ** 2).sum(-1)
        return squares.min(-1).sum() + pb.exp(-squares / 20).sum()

    rng = np.random.default_rng(1)
    c, x = rng.standard_normal((20, 16)), rng.standard_normal((100, 16))
    apart = x[:, None] - c
    squares = (apart**2).sum(-1)
    weights = (squares == squares.min(-1, keepdims=True)) - np.exp(-squares / 20) / 20
    np.testing.assert_allclose(pb.jit(pb.grad(f))(c, x), -2 * np.einsum("ik,ikd->kd", weights, apart), atol=1e-12)
