import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import pullback as pb
from pullback.scipy import stats

pytestmark = pytest.mark.filterwarnings("ignore:::scipy")

X = np.random.default_rng(0).normal(size=(2, 4, 3))
MEAN, FACTOR, SHARES = X[0, 0], X[1, :3], np.array([0.2, 0.3, 0.5])
COV, THIN = FACTOR @ FACTOR.T + np.eye(3), FACTOR[:, :2]

# Each is a function of the library and of a number near 1, by which it is differentiated.
ROWS = """
s.multivariate_normal.logpdf(X * u, MEAN, COV), s.multivariate_normal.pdf(X[0, 1], MEAN * u, COV + u)
s.multivariate_normal(cov=u * SHARES * np.eye(3)).logpdf(X[0]), s.multivariate_normal.logpdf(MEAN, MEAN / u, u * SHARES)
s.multivariate_normal.pdf(MEAN, u, 2 * u), s.multivariate_normal.logpdf(X[:1], mean=MEAN, cov=u)
s.multivariate_normal.entropy(MEAN, COV + u), s.multivariate_normal(MEAN, u * THIN @ THIN.T, True).entropy()
s.multivariate_normal.logpdf((THIN + u) @ [1, 2], cov=(THIN + u) @ (THIN + u).T, allow_singular=True)
s.multivariate_normal.pdf(MEAN, cov=u * THIN @ THIN.T, allow_singular=True)
s.multivariate_t.logpdf(X * u, MEAN, COV + u, 3 * u), s.multivariate_t(MEAN * u, COV).pdf(X[0, 1])
s.multivariate_t.logpdf(X[0], MEAN * u, COV, np.inf)
s.dirichlet.logpdf(SHARES, SHARES + u), s.dirichlet(SHARES * u).pdf(u * np.array([[0.1, 0.2], [0.3, 0.4]]))
s.dirichlet.mean(SHARES + u), s.dirichlet.var(SHARES + u), s.dirichlet(SHARES + u).cov()
s.dirichlet.pdf([0, 0.4, 0.6], np.array([1, 0, 0]) + u * np.array([0, 2, 3]))
s.multinomial.logpmf([[1, 2, 1], [0, 0, 4]], 4, SHARES**u / (SHARES**u).sum()), s.multinomial.pmf([1, 2, 2], 4, SHARES)
s.multinomial(4, u * np.array([0, 0.25, -0.25]) + [0, 0, 1]).pmf([0, 1, 3]), s.multinomial.cov(4, SHARES)
""".strip().splitlines()


@pytest.mark.parametrize("row", ROWS)
def test_values_and_derivatives(row):
    f, h = eval(f"lambda s, u: [{row}]"), 1e-6
    values, slopes = pb.jvp(lambda u: f(stats, u), 1.0, 1.0)
    expected = (f(scipy.stats, u) for u in (1.0, 1 + h, 1 - h))
    for value, slope, middle, above, below in zip(values, slopes, *expected, strict=True):
        assert value.shape == np.shape(middle)
        assert_allclose(value, middle, rtol=1e-11)
        assert_allclose(slope, (above - below) / (2 * h), rtol=1e-6, atol=1e-8)
    gradient = pb.grad(lambda u: sum(y.sum() for y in f(stats, u)))(1.0)
    assert_allclose(gradient, sum(y.sum() for y in slopes), rtol=1e-9, atol=1e-15)


def test_the_gradient_by_a_covariance_compiles_in_lanes():
    found = pb.jit(pb.vmap(pb.grad(lambda x, c: stats.multivariate_normal.logpdf(x, cov=(c + c.T) / 2), 1), (0, None)))
    white = X[0] @ (precision := np.linalg.inv(COV))
    assert_allclose(found(X[0], COV), (white[:, :, None] * white[:, None] - precision) / 2, rtol=1e-11)


def test_invalid_probabilities_spoil_only_their_own_row():
    p = np.array([SHARES, [-0.5, 1, 0.5]])
    value, gradient = pb.value_and_grad(lambda p: stats.multinomial.logpmf([1, 2, 1], 4, p).sum())(p)
    assert np.isnan(value)
    assert_allclose(gradient, [[1, 2, 1] / SHARES, [np.nan] * 3])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: stats.multivariate_normal.logpdf(X, MEAN, -COV), "positive definite"),
        (lambda: stats.multivariate_normal.logpdf(X, MEAN, -COV, True), "positive semidefinite"),
        (lambda: stats.multivariate_normal.logpdf(X, MEAN[:2], COV), "does not fit"),
        (lambda: stats.multivariate_normal.logpdf(X.T, MEAN, COV), "3 components"),
        (lambda: stats.multivariate_normal.cdf(X, MEAN, COV), "cdf is not supported"),
        (lambda: stats.multivariate_t(MEAN, COV, allow_singular=True), "`allow_singular`"),
        (lambda: stats.multivariate_t(MEAN, COV, 0), "df is not positive"),
        (lambda: stats.dirichlet.pdf(2 * SHARES, SHARES), "outside the support"),
        (lambda: stats.dirichlet(-SHARES), "not all positive"),
        (lambda: stats.multinomial.pmf([1, 2], 3, SHARES), "do not fit"),
    ],
)
def test_errors(call, cause):
    with pytest.raises((ValueError, NotImplementedError), match=cause):
        call()
