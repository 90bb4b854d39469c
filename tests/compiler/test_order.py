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


@pytest.mark.parametrize(("length", "k", "dtype"), [(49, 1, "f2"), (700, 7, "f4"), (700, 40, "f8"), (5000, 512, "f8")])
def test_either_end_of_the_order_is_selected_stably(length, k, dtype):
    def ends(x):
        return pb.argsort(x)[:, :k], pb.argsort(x.T, 0)[-k:].T[:, ::-1], pb.topk(x, k).indices

    with np.errstate(over="ignore"):
        x = np.stack([*awkward_lines(length), np.arange(length), -np.arange(length)]).astype(dtype)
    order, falling = np.argsort(x, stable=True), length - 1 - np.argsort(x[:, ::-1], stable=True)[:, ::-1]
    np.testing.assert_array_equal(pb.jit(lambda x: ends(x)[0])(x), order[:, :k])
    np.testing.assert_array_equal(pb.jit(lambda x: ends(x)[1:])(x), [order[:, ::-1][:, :k], falling[:, :k]])


@pytest.mark.parametrize("parts", [[np.s_[-9:-2:3]], [np.s_[1:3], np.s_[6:7]], [np.s_[:2], np.s_[-2:]]])
def test_gradient_through_parts_of_a_sorted_line(parts):
    def f(x):
        return sum((pb.sort(x)[:, part] ** 2).sum() for part in parts)

    x = np.random.default_rng(0).integers(-50, 50, (3, 200)).astype(float)
    expected = np.zeros_like(x)
    for part in parts:
        chosen = np.argsort(x, stable=True)[:, part]
        np.put_along_axis(expected, chosen, 2 * np.take_along_axis(x, chosen, 1), 1)
    value, gradient = pb.jit(pb.value_and_grad(f))(x)
    assert value == (expected**2).sum() / 4
    np.testing.assert_array_equal(gradient, expected)
    assert ("pb_argsort" in pb.inspect(pb.grad(f), x).kernels) == (parts[-1] == np.s_[-2:])


def test_a_deviation_along_an_axis_computes_no_probe():
    assert "sin(" not in pb.inspect(pb.grad(lambda x: x.std(0).sum()), np.ones((300, 40))).program


def test_zero_times_an_infinity_is_not_skipped_with_the_losers():
    def f(c, x):
        return pb.grad(nearest, 1)(c, x) + (0 * (x[:, None] - c)).sum(1), pb.grad(nearest)(c, x)

    rng = np.random.default_rng(2)
    c, x = rng.standard_normal((20, 16)), rng.standard_normal((64, 16))
    c[3, 2] = np.inf
    np.testing.assert_array_equal(np.isnan(pb.jit(f)(c, x)[0]), np.tile(np.arange(16) == 2, (64, 1)))
