"""Each distribution against SciPy's. The seeds are fixed, so a test that passes always does."""

import itertools

import numpy as np
import pytest
from scipy import stats

import pullback as pb
from pullback import random

COUNT = 20_000
UNLIKELY = 1e-4


@pytest.fixture(autouse=True)
def _seed():
    random.seed(0)


CONTINUOUS = [
    (random.random, (), stats.uniform()),
    (random.uniform, (-1, 3), stats.uniform(-1, 4)),
    (random.standard_normal, (), stats.norm()),
    (random.normal, (1, 2), stats.norm(1, 2)),
    (random.lognormal, (1, 0.5), stats.lognorm(0.5, scale=np.e)),
    (random.exponential, (3,), stats.expon(scale=3)),
    (random.standard_exponential, (), stats.expon()),
    (random.laplace, (1, 2), stats.laplace(1, 2)),
    (random.gumbel, (1, 2), stats.gumbel_r(1, 2)),
    (random.logistic, (1, 2), stats.logistic(1, 2)),
    (random.standard_cauchy, (), stats.cauchy()),
    (random.gamma, (0.2, 3), stats.gamma(0.2, scale=3)),
    (random.standard_gamma, (1,), stats.gamma(1)),
    (random.standard_gamma, (1e6,), stats.gamma(1e6)),
    (random.chisquare, (5,), stats.chi2(5)),
    (random.standard_t, (3,), stats.t(3)),
    (random.beta, (0.5, 4), stats.beta(0.5, 4)),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("draw", "parameters", "law"), CONTINUOUS)
def test_continuous(draw, parameters, law, dtype):
    x = draw(*parameters, size=COUNT, dtype=dtype)
    assert (x.shape, x.dtype) == ((COUNT,), dtype)
    assert stats.kstest(x.numpy(), law.cdf).pvalue > UNLIKELY
    assert abs(stats.spearmanr(x[1:].numpy(), x[:-1].numpy()).statistic) < 4 / np.sqrt(COUNT)


WEIGHTS = np.array([0.1, 0, 0.6, 0.3])
WEIGHTED = stats.rv_discrete(values=(range(4), WEIGHTS))
DISCRETE = [
    (random.integers, (7,), stats.randint(0, 7)),
    (random.randint, (-(2**62), 2**62 - 2**60), stats.randint(-(2**62), 2**62 - 2**60)),
    (random.bernoulli, (0.3,), stats.bernoulli(0.3)),
    (random.geometric, (0.2,), stats.geom(0.2)),
    *((random.poisson, (lam,), stats.poisson(lam)) for lam in (0.5, 9.9, 10, 1e9)),
    *((random.binomial, pair, stats.binom(*pair)) for pair in ((4, 0.3), (20, 0.5), (1000, 0.995), (10**8, 0.7))),
    (lambda size: random.choice(4, size, p=WEIGHTS), (), WEIGHTED),
    (random.choice, (5,), stats.randint(0, 5)),
    (lambda size: random.categorical([np.log(0.1), -np.inf, np.log(0.6), np.log(0.3)], size=size), (), WEIGHTED),
]


@pytest.mark.parametrize(("draw", "parameters", "law"), DISCRETE)
def test_discrete(draw, parameters, law):
    x = draw(*parameters, size=COUNT).numpy()
    assert x.dtype == (bool if draw is random.bernoulli else np.int64)
    x = x.astype(np.int64)
    assert (law.pmf(x) > 0).all()
    smoothed = law.cdf(x) - np.random.default_rng(0).random(COUNT) * law.pmf(x)  # uniform, if x follows the law
    assert stats.kstest(smoothed, "uniform").pvalue > UNLIKELY


def test_orders_and_choices_without_replacement():
    def draws(_):
        return random.permutation(3), random.choice(3, 3, replace=False), random.choice(4, 3, False, WEIGHTS)

    *uniform, weighted = (np.unique(x.numpy(), axis=0, return_counts=True) for x in pb.vmap(draws)(pb.zeros(COUNT)))
    for orders, counts in uniform:
        assert orders.tolist() == [list(order) for order in itertools.permutations(range(3))]
        assert stats.chisquare(counts).pvalue > UNLIKELY
    first, second, _ = WEIGHTS[weighted[0].T]
    assert stats.chisquare(weighted[1], COUNT * first * second / (1 - first)).pvalue > UNLIKELY


def test_arrays_are_reordered_along_an_axis_eager_and_compiled():
    def run(x, p):
        random.shuffle(x, axis=1)
        return random.choice(x, (2, 3), p=p, axis=1)

    rows, p = np.arange(40).reshape(2, 20), np.full(20, 0.05)
    x, y = pb.asarray(rows), pb.asarray(rows)
    chosen = run(x, p)
    assert x.tolist() != np.sort(x.numpy()).tolist() == rows.tolist()
    assert (chosen[1] - chosen[0]).tolist() == [[20] * 3] * 2
    random.seed(0)
    assert (pb.jit(run)(y, p).tolist(), y.tolist()) == (chosen.tolist(), x.tolist())
    with pytest.raises(IndexError, match="out of range"):
        pb.jit(run)(y, -p)


def test_vectors():
    cov = np.array([[2, -1], [-1, 3.0]])
    x = random.multivariate_normal([1, 5], cov, COUNT).numpy()
    np.testing.assert_allclose(x.mean(axis=0), [1, 5], atol=0.05)
    np.testing.assert_allclose(np.cov(x.T), cov, atol=0.12)
    shares = random.dirichlet([1e-3, 2, 3], COUNT).numpy()
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    assert stats.kstest(shares[:, 1], stats.beta(2, 3.001).cdf).pvalue > UNLIKELY


def test_the_ends_of_the_ranges():
    assert random.random(50_000, np.float16).max() == 1 - 2.0**-11
    assert set(random.integers(-128, 128, 5000, np.int8).tolist()) == set(range(-128, 128))
    assert set(random.integers(3, 4, 50, endpoint=True).tolist()) == {3, 4}
    assert random.integers(0, 2**64, 50, np.uint64).max() > 2**63
    assert random.binomial([0, 5, 50], [0.5, 1, 0]).tolist() == [0, 5, 0]
    assert random.bernoulli([0, 1]).tolist() == [False, True]
    assert (random.poisson(0), random.geometric(1), random.gamma(0)) == (0, 1, 0)
    assert np.isfinite(random.beta(1e-4, 1e-4, 100).numpy()).all()


def test_parameters_give_the_shape_and_dtype():
    x = random.normal(np.zeros((3, 1), np.float32), np.ones(2, np.float32))
    assert (x.shape, x.dtype, len(np.unique(x.numpy()))) == ((3, 2), np.float32, 6)
    assert (random.rand(2, 3).shape, random.randn().dtype) == ((2, 3), np.float64)
    assert random.gamma(2, size=(0, 2)).shape == random.poisson(20, (0, 2)).shape == (0, 2)


def test_compiled_lanes_draw_the_same_from_traced_parameters():
    def draws(a, n):
        return random.laplace(0, a), random.gamma(a), random.poisson(a), random.integers(n)

    parameters = np.array([0.5, 30.0]), np.array([5, 2**40])
    eager = pb.vmap(draws)(*parameters)
    random.seed(0)
    for compiled, expected in zip(pb.jit(pb.vmap(draws))(*parameters), eager, strict=True):
        np.testing.assert_allclose(compiled, expected, rtol=1e-12)


@pytest.mark.parametrize("bad", [-1.0, np.nan])
def test_traced_parameters_out_of_range_end_and_mark_the_sample(bad):
    x, k, n = pb.vmap(lambda a: (random.gamma(a), random.poisson(a), random.binomial(99, a)))(np.array([bad, 0.5]))
    assert np.isnan(x.numpy()).tolist() == (k == -1).tolist() == (n == -1).tolist() == [True, False]


@pytest.mark.parametrize(
    "draw", [random.normal, random.uniform, random.lognormal, random.laplace, lambda a, b: random.gamma(2.0, a * b)]
)
def test_derivatives_hold_the_noise_fixed(draw):
    def f(a, b):
        random.seed(3)
        return draw(a, b)

    h = 1e-6
    expected = [(f(0.5 + h, 2) - f(0.5 - h, 2)) / (2 * h), (f(0.5, 2 + h) - f(0.5, 2 - h)) / (2 * h)]
    np.testing.assert_allclose(pb.stack(pb.grad(f, (0, 1))(0.5, 2.0)), pb.stack(expected), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: random.normal(0, -1), ValueError, "must not be negative"),
        (lambda: random.normal(np.zeros(3), size=1), ValueError, "do not broadcast"),
        (lambda: random.random(dtype=int), TypeError, "must be a real float"),
        (lambda: random.random((2**30, 2**30)), ValueError, "past the limit"),
        (lambda: random.beta(0, 1), ValueError, "a must be positive"),
        (lambda: random.integers(3, 3), ValueError, "below high"),
        (lambda: random.integers(257, dtype=np.uint8), ValueError, "does not fit"),
        (lambda: random.integers(2.5), TypeError, "must be integers"),
        (lambda: random.binomial(2.5, 0.5), ValueError, "whole number"),
        (lambda: random.choice(2, 3, replace=False), ValueError, "cannot take 3 of 2"),
        (lambda: random.choice(2, p=[0.5, 0.6]), ValueError, "sum to 1"),
        (lambda: random.choice(4, 4, False, WEIGHTS), ValueError, "fewer nonzero"),
        (lambda: random.shuffle(np.arange(3)), TypeError, "an array of ours"),
        (lambda: random.bernoulli(1.5), ValueError, "between 0 and 1"),
        (lambda: pb.grad(random.gamma)(2.0), TypeError, "no derivative by its shape"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message + r".*test_distributions\.py"):
        call()
