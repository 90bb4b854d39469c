"""The distributions of one variable, against SciPy, and against mpmath where SciPy's tails run out."""

import pickle

import mpmath as mp
import numpy as np
import pytest
import scipy.stats
from numpy import inf, nan
from numpy.testing import assert_allclose

import pullback as pb
from pullback.scipy import stats

pytestmark = pytest.mark.filterwarnings("ignore:::scipy")

SHAPES = {
    "beta": [(2.3, 0.7), (1, 1), (2, 2)], "cauchy": [()], "chi2": [(3.5,), (2,), (1,)], "expon": [()],
    "f": [(4.5, 7), (2, 3)], "gamma": [(2.5,), (1,), (0.5,)], "genextreme": [(0.25,), (0,), (-0.25,), (1,)],
    "genpareto": [(0.3,), (0,), (-0.25,), (-1,)], "gumbel_r": [()], "halfcauchy": [()], "halfnorm": [()],
    "invgamma": [(3.2,), (0.5,)], "invgauss": [(0.7,)], "laplace": [()], "logistic": [()], "lognorm": [(0.8,)],
    "norm": [()], "pareto": [(2.6,), (1,)], "rayleigh": [()], "skewnorm": [(1.5,), (0,), (-2,)],
    "t": [(3.4,), (1,), (inf,)], "truncnorm": [(-0.5, 2), (1, inf), (-inf, -0.25)], "uniform": [()],
    "vonmises": [(1.7,)], "weibull_min": [(1.8,), (1,), (0.5,)],
    "bernoulli": [(0.3,), (0,), (1,)], "betabinom": [(7, 1.5, 2.5)], "binom": [(7, 0.3), (3, 0), (3, 1), (0, 0.5)],
    "geom": [(0.3,), (1,)], "nbinom": [(3.5, 0.4), (2, 1)], "poisson": [(2.5,), (0,)],
}  # fmt: skip
POINTS = np.array([-inf, -4, -2.5, -1, -0.5, -0.03, 0, 0.25, 0.5, 1, 2, 2.5, 3, 4, 7, inf, nan])
LEVELS = np.array([-0.1, 0, 1e-6, 0.2, 0.4995, 0.5, 0.9, 1, 1.1, nan])
TAILS = ["cdf", "sf", "logcdf", "logsf"]


def is_discrete(name):
    return isinstance(getattr(scipy.stats, name), scipy.stats.rv_discrete)


def methods(name):
    return (["pmf", "logpmf"] if is_discrete(name) else ["pdf", "logpdf"]) + TAILS


def test_every_distribution_has_a_row():
    assert set(stats.__all__) - set(SHAPES) == {"dirichlet", "multinomial", "multivariate_normal", "multivariate_t"}


@pytest.mark.parametrize("name", SHAPES)
def test_values_edges_and_invalid_parameters_are_scipys(name):
    ours, theirs, usual = getattr(stats, name), getattr(scipy.stats, name), SHAPES[name][0]
    assert ours.shapes == theirs.shapes
    placed = [(*usual, 1)] if is_discrete(name) else [(*usual, 0.5, 2), (*usual, 0, -1), (*usual, 0, 0)]
    spoilt = [(*usual[:n], bad, *usual[n + 1 :]) for n in range(len(usual)) for bad in (-1.5, nan)]
    for args in SHAPES[name] + placed + spoilt:
        calls = [(method, POINTS) for method in methods(name)] + [("support",), ("mean",)]
        calls += [("var",), ("std",)] * (name != "vonmises")
        calls += [("ppf", LEVELS), ("isf", LEVELS), ("median",), ("interval", 0.9)]
        for method, *x in calls:
            found, expected = getattr(ours(*args), method)(*x), getattr(theirs, method)(*x, *args)
            if x and x[0] is POINTS and np.isnan(theirs.support(*args)[0]):
                expected = nan  # SciPy's logcdf of a discrete distribution overlooks that above the support
            elif method in methods(name)[:2]:  # some of SciPy's densities are NaN at infinity
                expected = np.where(np.isinf(POINTS), -inf if "log" in method else 0, expected)
            assert_allclose(found, expected, rtol=1e-9, atol=1e-13, err_msg=f"{method}{args}")


def differences(f, point, h=1e-4):
    """Of fourth order, with the direction as the last axis."""
    step = lambda d: (8 * (f(point + d) - f(point - d)) - f(point + 2 * d) + f(point - 2 * d)) / (12 * h)
    return np.stack([step(h * unit) for unit in np.eye(len(point))], -1)


def by_everything(library, name, shapes):
    """All the methods as one function of a vector, and a value for that: the shapes that are no counts, and shifts."""
    family, counts = getattr(library, name), shapes[: name in ("binom", "betabinom")]
    x = getattr(scipy.stats, name).ppf([0.02, 0.5, 0.95], *shapes)
    if is_discrete(name):
        x = x[x < getattr(scipy.stats, name).support(*shapes)[1]]  # where logsf is finite
        return lambda p: np.stack([getattr(family, m)(x, *counts, *p) for m in methods(name)]), shapes[len(counts) :]

    def f(p):
        calls = [(m, 0.5 + 2 * x + p[0] + 0.01 * (name == "laplace")) for m in methods(name)]
        calls += [(m, np.array([0.1, 0.4995, 0.8]) + p[0]) for m in ("ppf", "isf")]
        return np.stack([getattr(family, m)(at, *p[1:]) for m, at in calls])

    return f, (0, *shapes, 0.5, 2)


SMOOTH = [(name, rows[0]) for name, rows in SHAPES.items()] + [
    (n, (0,)) for n in ("genextreme", "genpareto", "skewnorm")
]


@pytest.mark.parametrize(("name", "shapes"), SMOOTH, ids=str)
def test_derivatives_by_points_and_parameters(name, shapes):
    (ours, point), (theirs, _) = (by_everything(library, name, shapes) for library in (stats, scipy.stats))
    point = np.array(point, float)
    expected, weights = differences(theirs, point), np.random.default_rng(0).normal(size=theirs(point).shape)
    assert_allclose(pb.jacfwd(ours)(point), expected, rtol=1e-6, atol=1e-7)
    found = pb.grad(lambda p: (ours(p) * weights).sum())(point)
    assert_allclose(found, np.tensordot(weights, expected), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in SHAPES if not is_discrete(name)])
def test_the_curvature_of_the_cdf_is_the_slope_of_the_density(name):
    frozen = getattr(stats, name)(*SHAPES[name][0])
    x = np.array([0.0, 0.3, 1.5])[frozen.support()[0].item() >= 0 :]
    slope = lambda f: lambda x: pb.jvp(f, x, np.ones(x.shape))[1]
    curvature = pb.grad(lambda x: slope(frozen.cdf)(x).sum())(x)
    smooth = (x != 0) | (name != "laplace")
    assert_allclose(curvature[smooth], slope(frozen.pdf)(x)[smooth], rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("name", SHAPES)
def test_bad_entries_spoil_no_other_gradient(name):
    family, usual = getattr(stats, name), SHAPES[name][0] + (() if is_discrete(name) else (0, 1.5))
    x = np.array([getattr(scipy.stats, name).ppf(0.4, *usual), -inf, -9, inf, nan, 1])
    for method in methods(name)[:2] + ["logcdf", "sf"]:
        f = lambda last, x: getattr(family, method)(x, *usual[:-1], last)  # noqa: B023
        shared = pb.grad(lambda last: f(last * np.array([1, 1, 1, 1, 1, -1]), x)[0])(float(usual[-1]))  # noqa: B023
        each = pb.grad(lambda last: f(last, x).sum())(usual[-1] * np.array([1.0, 1, 1, 1, 1, -1]))  # noqa: B023
        assert np.isfinite(shared)
        assert_allclose([each[0], each[1], each[3], each[5]], [shared, 0, 0, nan], rtol=1e-12, err_msg=method)


def beta_below(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True)


def invgauss_above(x, mu):
    return mp.ncdf((1 - x / mu) / x**0.5) - mp.exp(2 / mu) * mp.ncdf(-(1 + x / mu) / x**0.5)


FAR = [
    ("norm", "logsf", 50, (), lambda x: mp.ncdf(-x)),
    ("norm", "logcdf", 9, (), mp.ncdf),
    ("lognorm", "logcdf", 1e-30, (0.5,), lambda x, s: mp.ncdf(mp.log(x) / s)),
    ("halfnorm", "logsf", 45, (), lambda x: 2 * mp.ncdf(-x)),
    ("t", "logsf", 1e40, (30,), lambda x, n: beta_below(n / 2, 0.5, n / (n + x * x)) / 2),
    ("t", "logcdf", -1e200, (3,), lambda x, n: beta_below(n / 2, 0.5, n / (n + x * x)) / 2),
    ("cauchy", "logsf", 1e30, (), lambda x: mp.acot(x) / mp.pi),
    ("laplace", "logsf", 900, (), lambda x: mp.exp(-x) / 2),
    ("logistic", "logcdf", -900, (), lambda x: 1 / (1 + mp.exp(-x))),
    ("gamma", "logsf", 2000, (2.5,), lambda x, a: mp.gammainc(a, x, regularized=True)),
    ("gamma", "logcdf", 1e-3, (200,), lambda x, a: mp.gammainc(a, 0, x, regularized=True)),
    ("chi2", "logsf", 3000, (3,), lambda x, n: mp.gammainc(n / 2, x / 2, regularized=True)),
    ("invgamma", "logcdf", 1e-3, (3.5,), lambda x, a: mp.gammainc(a, 1 / x, regularized=True)),
    ("beta", "logcdf", 1e-8, (60, 2.5), lambda x, a, b: beta_below(a, b, x)),
    ("f", "logsf", 1e30, (3, 40), lambda x, m, n: beta_below(n / 2, m / 2, n / (n + m * x))),
    ("weibull_min", "logcdf", 1e-200, (3,), lambda x, c: -mp.expm1(-(x**c))),
    ("rayleigh", "logcdf", 1e-200, (), lambda x: -mp.expm1(-x * x / 2)),
    ("gumbel_r", "logsf", 900, (), lambda x: -mp.expm1(-mp.exp(-x))),
    ("genpareto", "logsf", 1e4, (1e-7,), lambda x, c: (1 + c * x) ** (-1 / c)),
    ("truncnorm", "logsf", 41, (40, 43), lambda x, a, b: (mp.ncdf(-x) - mp.ncdf(-b)) / (mp.ncdf(-a) - mp.ncdf(-b))),
    ("skewnorm", "logcdf", -40, (1,), lambda x, a: mp.ncdf(x) ** 2 - (a - 1) * mp.exp(-x * x) / (2 * mp.pi)),
    ("invgauss", "logsf", 900, (0.5,), invgauss_above),
    ("poisson", "logsf", 400, (2.5,), lambda k, mu: mp.gammainc(k + 1, 0, mu, regularized=True)),
    ("nbinom", "logsf", 3000, (2.5, 0.4), lambda k, n, p: beta_below(k + 1, n, 1 - p)),
    ("binom", "logcdf", 3, (2000, 0.5), lambda k, n, p: beta_below(n - k, k + 1, 1 - p)),
]  # fmt: skip


@pytest.mark.parametrize(("name", "method", "x", "shapes", "exact"), FAR, ids=[f"{r[0]}.{r[1]}" for r in FAR])
def test_far_tails(name, method, x, shapes, exact):
    """With the derivative by the last argument."""
    *first, last = map(float, (x, *shapes))
    value, slope = pb.value_and_grad(lambda last: getattr(getattr(stats, name), method)(*first, last))(last)
    with mp.workdps(60):
        f = lambda stretch: mp.log(exact(*map(mp.mpf, first), last * stretch))
        assert_allclose(value, float(f(mp.mpf(1))), rtol=1e-12)
        assert_allclose(slope, float(mp.diff(f, 1, h=mp.mpf(10) ** -20) / last), rtol=1e-8)


def test_a_density_has_its_slope_where_it_reaches_zero():
    assert_allclose(pb.grad(stats.gamma.pdf)(0.0, 2), 1)
    assert_allclose(pb.grad(lambda p: stats.binom.pmf(1, 5, p))(0.0), 5)
    assert_allclose(pb.grad(lambda mu: stats.poisson.logpmf(0, mu))(0.0), -1)


@pytest.mark.on_cpu
def test_a_censored_likelihood_compiles_in_lanes():
    def likelihood(p, library=stats):
        x = np.array([0.5, 2, 3])
        return (library.gamma.logsf(x, p[0]) + library.t(p[0], p[1]).logpdf(x) + library.poisson.logpmf(2, p[1])).sum()

    points = np.array([[2.5, 0.5], [0.7, 3]])
    expected = [differences(lambda p: likelihood(p, scipy.stats), point) for point in points]
    assert_allclose(pb.jit(pb.vmap(pb.grad(likelihood)))(points), expected, rtol=1e-8)


def test_quantiles_that_scipy_searches_for_have_second_derivatives():
    slope = pb.grad(lambda p: stats.skewnorm.ppf(p[0], p[1]))
    point = np.array([0.3, 1.5])
    assert_allclose(pb.jacfwd(slope)(point), differences(lambda p: slope(p).numpy(), point), rtol=1e-6)
    assert_allclose(
        pb.grad(lambda q: stats.invgauss.isf(q * np.array([1, 9]), 1)[0])(0.3),
        -1 / scipy.stats.invgauss.pdf(scipy.stats.invgauss.isf(0.3, 1), 1),
    )
    assert_allclose(
        pb.value_and_grad(lambda mu: stats.poisson.median(mu) + stats.poisson.sf(k=0, mu=mu))(3.0),
        [4 - np.exp(-3), np.exp(-3)],
    )


@pytest.mark.on_cpu
def test_a_mask_of_censored_times_may_be_traced():
    f = lambda p, x, library=stats: library.gamma.logsf(x[x > 1], p[0]).sum()
    point, x = np.array([2.5]), np.array([0.5, 2, 30])
    assert_allclose(pb.jit(pb.grad(f))(point, x), differences(lambda p: f(p, x, scipy.stats), point), rtol=1e-8)


PRIOR = scipy.stats.lognorm(0.5, scale=2)
CLOUD = scipy.stats.multivariate_normal([1, 0], [[2, 0.5], [0.5, 1]])
LINE = scipy.stats.multivariate_normal(cov=np.ones((2, 2)), allow_singular=True)


def test_scipys_own_distributions_in_a_script():
    def f(p):
        frozen, constant, total = scipy.stats.norm(p[0], scale=p[1]), scipy.stats.laplace(1, 2), 0.0
        for x in np.array([0.5, 1.5]):
            total += frozen.logpdf(x) + constant.cdf(x * p[0]) + scipy.stats.poisson.logpmf(3, mu=p[1])
        total += scipy.stats.multivariate_normal(p, 2).logpdf([0, 1]) + scipy.stats.dirichlet.logpdf([0.4, 0.6], p)
        total += LINE.logpdf(p[0] * np.ones(2))
        return total + PRIOR.logpdf(p[1]) + CLOUD.logpdf(p) + frozen.std() + constant.entropy() * PRIOR.mean()

    point = np.array([0.3, 1.2])
    value, gradient = pb.value_and_grad(pb.script(f))(point)
    assert_allclose(value, f(point), rtol=1e-13)
    assert_allclose(gradient, differences(f, point), rtol=1e-8)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: scipy.stats.norm.logpdf(x), "pb.scipy.stats.norm"),
        (lambda x: PRIOR.cdf(x), "pb.scipy.stats.lognorm"),
        (lambda x: CLOUD.pdf(x), "pb.scipy.stats.multivariate_normal"),
        (lambda x: stats.gamma.pdf(x), "`a`, `loc`, `scale`"),
        (lambda x: stats.poisson.pmf(1, x, scale=2), "scale"),
        (lambda x: stats.norm(x).pdf(0, 1), "takes one argument"),
        (lambda x: stats.norm(x).rvs(), "pb.random"),
        (lambda x: stats.vonmises.var(x), "vonmises.var is not supported"),
        (lambda x: stats.norm.pdf([x, x], [1, 2, 3]), "broadcast"),
        (lambda x: stats.norm.interval(x + 1)[0], "between 0 and 1"),
        (lambda x: pb.script(lambda x: scipy.stats.rice.pdf(x, 1))(x), "no version of it"),
    ],
)
def test_errors(call, cause):
    with pytest.raises(Exception, match=cause) as failure:
        pb.grad(call)(0.5)
    assert "test_stats.py" in str(failure.value)


def test_a_frozen_distribution_is_a_tree_that_pickles():
    frozen = pickle.loads(pickle.dumps(stats.norm(1.0, scale=2.0)))
    assert frozen.dist is stats.norm
    gradient = pb.grad(lambda d: d.logpdf(3.0))(frozen)
    assert_allclose([gradient.args[0], gradient.kwds["scale"]], [0.5, 0], atol=1e-15)
    assert_allclose(pb.jit(lambda d: d.mean())(frozen), 1)


def _log_choose(n, k):
    return mp.loggamma(n + 1) - mp.loggamma(k + 1) - mp.loggamma(n - k + 1)


@pytest.mark.parametrize(
    ("name", "args", "exact"),
    [
        ("poisson", (1e14, 1e14 + 3e7), lambda k, mu: k * mp.log(mu) - mu - mp.loggamma(k + 1)),
        ("binom", (25e10, 1e12, 0.250001), lambda k, n, p: _log_choose(n, k) + k * mp.log(p) + (n - k) * mp.log1p(-p)),
        ("binom", (3, 1e13, 2e-13), lambda k, n, p: _log_choose(n, k) + k * mp.log(p) + (n - k) * mp.log1p(-p)),
        ("nbinom", (1e13, 2.5, 3e-13), lambda k, n, p: _log_choose(n + k - 1, k) + n * mp.log(p) + k * mp.log1p(-p)),
    ],
)
def test_huge_counts_keep_their_digits(name, args, exact):
    logpmf = getattr(pb.scipy.stats, name).logpmf
    with mp.workdps(50):
        *rest, last = map(mp.mpf, args)
        expected = float(exact(*rest, last)), float(mp.diff(lambda x: exact(*rest, x), last))
    value, slope = pb.value_and_grad(logpmf, len(args) - 1)(*map(float, args))
    assert (float(value), float(slope)) == pytest.approx(expected, rel=1e-8)
    mixed = pb.jit(logpmf)(np.array([args[0], 0.0]), *args[1:])
    np.testing.assert_allclose(mixed, [expected[0], getattr(scipy.stats, name).logpmf(0, *args[1:])], rtol=1e-8)


def test_vonmises_by_its_concentration_at_zero():
    """There the density is `(1 + kappa * cos(x)) / (2 * pi)` to first order."""
    assert_allclose(pb.grad(lambda kappa: stats.vonmises.logpdf(1.0, kappa))(0.0), np.cos(1), 1e-14)
    assert_allclose(pb.grad(lambda kappa: stats.vonmises.cdf(1.0, kappa))(0.0), np.sin(1) / (2 * np.pi), 1e-13)


def test_a_distribution_that_only_shares_a_class_is_not_taken_for_ours():
    assert_allclose(pb.script(lambda x: scipy.stats.vonmises.pdf(x, 1.0))(4.0), scipy.stats.vonmises.pdf(4.0, 1.0))
    with pytest.raises(TypeError, match="has no version of it"):
        pb.grad(pb.script(lambda x: scipy.stats.vonmises_line.pdf(x, 1.0)))(4.0)
