"""The table of continuous distributions, in their standard forms and with SciPy's parameters."""

from __future__ import annotations

import math
from collections.abc import Callable
from math import inf, nan, pi

import numpy as np

from pullback.core.array import Array
from pullback.numpy import absolute, arctan, arctan2, exp, expm1, log, log1p, sqrt, tan, where
from pullback.primitives.elementary import polynomial
from pullback.scipy import special
from pullback.scipy.special.fitting import log_of_inverse_boxcox
from pullback.scipy.special.rules import evaluate
from pullback.scipy.stats.distribution import Continuous
from pullback.scipy.stats.formulas import (
    EXPONENTIAL,
    LOG_2,
    LOG_EXPONENTIAL,
    LOG_ROOT_2PI,
    Power,
    Tails,
    complement,
    from_probabilities,
    log_bell,
    log_of,
    size,
    symmetric,
)
from pullback.scipy.stats.incomplete import BETA, GAMMA, beta_tails

_POSITIVE = (0.0, inf)
_ROOT_2 = math.sqrt(2)


def _log1p_square(z: Array) -> Array:
    """`log(1 + z**2)`, also where the square overflows."""
    far = absolute(z) > 1e100
    return where(far, 2, 1) * log1p(where(far, absolute(z), z * z))


# The normal distribution and its kin

NORMAL = symmetric(special.ndtr, special.log_ndtr, special.ndtri)

norm = Continuous("norm", "", density=log_bell, tails=NORMAL, mean=lambda: 0.0, var=lambda: 1.0)
lognorm = Continuous(
    "lognorm",
    "s",
    support=_POSITIVE,
    open=True,
    density=lambda z, s: -0.5 * ((y := log(z)) / s) ** 2 - y - (log(s) + LOG_ROOT_2PI),
    tails=NORMAL.of(lambda z, s: log(z) / s, lambda y, s: exp(s * y)),
    mean=lambda s: exp(s * s / 2),
    var=lambda s: exp(s * s) * expm1(s * s),
)
halfnorm = Continuous(
    "halfnorm",
    "",
    support=_POSITIVE,
    density=lambda z: LOG_2 + log_bell(z),
    tails=from_probabilities(
        cdf=lambda z: special.erf(z / _ROOT_2),
        sf=lambda z: special.erfc(z / _ROOT_2),
        ppf=lambda q: _ROOT_2 * special.erfinv(q),
        isf=lambda q: _ROOT_2 * special.erfcinv(q),
    )._replace(logsf=lambda z: where(z < 1, log1p(-special.erf(z / _ROOT_2)), LOG_2 + special.log_ndtr(-z))),
    mean=lambda: math.sqrt(2 / pi),
    var=lambda: 1 - 2 / pi,
)

# Symmetric, with heavier tails

_T_BEYOND = beta_tails(lambda z, df: (df / 2, 0.5, df / (df + z * z), 1 / (1 + df / (z * z))))  # cdf: of both tails


def _t_peak(df: Array) -> Array:
    return -special.betaln(df / 2, 0.5) - log(df) / 2


def _t_density(z: Array, df: Array) -> Array:
    finite = _t_peak(df) - (df + 1) / 2 * _log1p_square(z * (1 / sqrt(df)))
    return where(df == inf, log_bell(z), finite)


def _t_cdf(z: Array, df: Array, logarithm: bool = False) -> Array:
    """The tails are a function of `z**2`, which has no derivatives at 0. So near it, the density's series is summed."""
    term = total = z
    for k in range(9):
        term = term * (z * z) * ((df + (2 * k + 1)) / df * (-0.5 / (k + 1)))
        total = total + term / (2 * k + 3)
    middle = 0.5 + exp(_t_peak(df)) * total
    if logarithm:
        power_law = _t_peak(df) - log(df) / 2 - df * log(absolute(z) / sqrt(df))  # where the square overflows
        middle, half = log(middle), where(z < -1e150, power_law, _T_BEYOND.logcdf(z, df) - LOG_2)
        tails, limit = where(z < 0, half, log1p(-exp(half))), special.log_ndtr(z)
    else:
        half = _T_BEYOND.cdf(z, df) / 2
        tails, limit = where(z < 0, half, 1 - half), special.ndtr(z)
    return where(df == inf, limit, where(z * z * (1 + 1 / df) < 0.01, middle, tails))


def _t_ppf(q: Array, df: Array) -> Array:
    both = 2 * where(q < 0.5, q, 1 - q)
    distance = sqrt(df * special.betainccinv(0.5, df / 2, both) / special.betaincinv(df / 2, 0.5, both))
    u = (q - 0.5) * exp(-_t_peak(df))  # near the middle, the inverse of the series in `_t_cdf`
    middle = u * (1 + (df + 1) / df * u * u * (1 / 6 + (7 * df + 1) / (120 * df) * u * u))
    finite = where(u * u * (1 + 1 / df) < 1e-5, middle, where(q < 0.5, -distance, distance))
    return where(df == inf, special.ndtri(q), finite)


t = Continuous(
    "t",
    "df",
    density=_t_density,
    tails=symmetric(_t_cdf, lambda z, df: _t_cdf(z, df, logarithm=True), _t_ppf),
    mean=lambda df: where(df > 1, 0.0, inf),
    var=lambda df: where(df > 2, 1 + 2 / (df - 2), where(df > 1, inf, nan)),
)


def _cauchy_cdf(z: Array) -> Array:
    return arctan2(1, -z) / pi


def _cauchy_ppf(q: Array) -> Array:
    return where(q < 0.25, -1 / tan(pi * q), where(q > 0.75, 1 / tan(pi * (1 - q)), tan(pi * (q - 0.5))))


cauchy = Continuous(
    "cauchy",
    "",
    density=lambda z: -math.log(pi) - _log1p_square(z),
    tails=symmetric(_cauchy_cdf, log_of(_cauchy_cdf, lambda z: _cauchy_cdf(-z)), _cauchy_ppf),
    mean=lambda: nan,
    var=lambda: nan,
)
halfcauchy = Continuous(
    "halfcauchy",
    "",
    support=_POSITIVE,
    density=lambda z: math.log(2 / pi) - _log1p_square(z),
    tails=from_probabilities(
        cdf=lambda z: arctan(z) * (2 / pi),
        sf=lambda z: 2 * _cauchy_cdf(-z),
        ppf=lambda q: where(q < 0.5, tan(pi / 2 * q), 1 / tan(pi / 2 * (1 - q))),
        isf=lambda q: -_cauchy_ppf(q / 2),
    ),
    mean=lambda: inf,
    var=lambda: inf,
)
laplace = Continuous(
    "laplace",
    "",
    density=lambda z: -LOG_2 - absolute(z),
    tails=symmetric(
        cdf=lambda z: where(z < 0, exp(z) / 2, 1 - exp(-z) / 2),
        logcdf=lambda z: where(z < 0, z - LOG_2, log1p(-exp(-z) / 2)),
        ppf=lambda q: where(q <= 0.5, log(2 * q), -log(2 * (1 - q))),
    ),
    mean=lambda: 0.0,
    var=lambda: 2.0,
)
logistic = Continuous(
    "logistic",
    "",
    density=lambda z: (y := -size(z)) - 2 * log1p(exp(y)),
    tails=symmetric(special.expit, special.log_expit, special.logit),
    mean=lambda: 0.0,
    var=lambda: pi**2 / 3,
)

# The gamma and beta families

uniform = Continuous(
    "uniform",
    "",
    support=(0.0, 1.0),
    density=lambda z: 0 * z,
    tails=Tails(lambda z: z, lambda z: 1 - z, log, lambda z: log1p(-z), lambda q: q, lambda q: 1 - q),
    mean=lambda: 0.5,
    var=lambda: 1 / 12,
)
gamma = Continuous(
    "gamma",
    "a",
    support=_POSITIVE,
    density=lambda z, a: (Power(z, a - 1), -z - special.gammaln(a)),
    tails=GAMMA,
    mean=lambda a: a,
    var=lambda a: a,
)
chi2 = Continuous(
    "chi2",
    "df",
    support=_POSITIVE,
    density=lambda z, df: (Power(z, df / 2 - 1), -0.5 * z - (special.gammaln(df / 2) + df / 2 * LOG_2)),
    tails=GAMMA.of(lambda z, df: z / 2, lambda y, df: 2 * y, lambda df: [df / 2]),
    mean=lambda df: df,
    var=lambda df: 2 * df,
)
invgamma = Continuous(
    "invgamma",
    "a",
    support=_POSITIVE,
    open=True,
    density=lambda z, a: -(a + 1) * log(z) - 1 / z - special.gammaln(a),
    tails=GAMMA.of(lambda z, a: 1 / z, lambda y, a: 1 / y, lambda a: [a]).swapped(),
    mean=lambda a: where(a > 1, 1 / (a - 1), inf),
    var=lambda a: where(a > 2, 1 / ((a - 1) ** 2 * (a - 2)), inf),
)
beta = Continuous(
    "beta",
    "a, b",
    support=(0.0, 1.0),
    density=lambda z, a, b: (Power(z, a - 1), complement(z, b - 1), -special.betaln(a, b)),
    tails=BETA,
    mean=lambda a, b: a / (a + b),
    var=lambda a, b: a * b / ((a + b) ** 2 * (a + b + 1)),
)
f = Continuous(
    "f",
    "dfn, dfd",
    support=_POSITIVE,
    density=lambda z, m, n: (
        Power(z, m / 2 - 1),
        m / 2 * log(m / n) - special.betaln(m / 2, n / 2) - (m + n) / 2 * log1p(m / n * z),
    ),
    tails=beta_tails(lambda z, m, n: (m / 2, n / 2, m * z / (n + m * z), n / (n + m * z)))._replace(
        ppf=lambda q, m, n: n / m * special.betaincinv(m / 2, n / 2, q) / special.betainccinv(n / 2, m / 2, q),
        isf=lambda q, m, n: n / m * special.betainccinv(m / 2, n / 2, q) / special.betaincinv(n / 2, m / 2, q),
    ),
    mean=lambda m, n: where(n > 2, n / (n - 2), inf),
    var=lambda m, n: where(n > 4, 2 * n * n * (m + n - 2) / (m * (n - 2) ** 2 * (n - 4)), inf),
)

# Lifetimes and extreme values: each is a function of an exponential variable

expon = Continuous(
    "expon", "", support=_POSITIVE, density=lambda z: -z, tails=EXPONENTIAL, mean=lambda: 1.0, var=lambda: 1.0
)
pareto = Continuous(
    "pareto",
    "b",
    support=(1.0, inf),
    density=lambda z, b: log(b) - (b + 1) * log(z),
    tails=EXPONENTIAL.of(lambda z, b: b * log(z), lambda y, b: exp(y / b)),
    mean=lambda b: where(b > 1, b / (b - 1), inf),
    var=lambda b: where(b > 2, b / ((b - 1) ** 2 * (b - 2)), inf),
)
rayleigh = Continuous(
    "rayleigh",
    "",
    support=_POSITIVE,
    density=lambda z: (Power(z, 1), -0.5 * (z * z)),
    tails=EXPONENTIAL.of(lambda z: z * z / 2, lambda y: sqrt(2 * y))._replace(
        logcdf=lambda z: LOG_EXPONENTIAL.logcdf(2 * log(z) - LOG_2)
    ),
    mean=lambda: math.sqrt(pi / 2),
    var=lambda: 2 - pi / 2,
)
weibull_min = Continuous(
    "weibull_min",
    "c",
    support=_POSITIVE,
    density=lambda z, c: (Power(z, c - 1), log(c) - z**c),
    tails=LOG_EXPONENTIAL.of(lambda z, c: c * log(z), lambda y, c: exp(y / c)),
    mean=lambda c: special.gamma(1 + 1 / c),
    var=lambda c: _gamma_spread(1 / c) / (c * c),
)
gumbel_r = Continuous(
    "gumbel_r",
    "",
    density=lambda z: -z - exp(-z),
    tails=LOG_EXPONENTIAL.of(lambda z: -z, lambda y: -y).swapped(),
    mean=lambda: np.euler_gamma,
    var=lambda: pi**2 / 6,
)


def _bent_log(z: Array, c: Array) -> Array:
    """`log(1 + c * z) / c`, which is smooth at `c == 0`."""
    return evaluate("log1p", log_of_inverse_boxcox, z, c)


def _bent_exp(y: Array, c: Array) -> Array:
    """The inverse of `_bent_log`."""
    return y * special.exprel(c * y)


def _zeta_terms(c: Array, weight: Callable[[int], int]) -> Array:
    """The series of `gammaln(1 + c)` from its term in `c**2` on, over `c**2`, with term `k` times `weight(k)`."""
    from scipy.special import zeta

    return Array(polynomial([weight(k) * float(zeta(k)) / k for k in range(2, 22)], (-c)._read()))


def _gamma_slope(c: Array) -> Array:
    """`(gamma(1 + c) - 1) / c`, which is smooth at 0."""
    near = c * _zeta_terms(c, lambda k: 1) - np.euler_gamma
    return _bent_exp(where(absolute(c) < 0.05, near, special.gammaln(1 + c) / c), c)


def _gamma_spread(c: Array) -> Array:
    """`(gamma(1 + 2 * c) - gamma(1 + c)**2) / c**2`, which is smooth at 0."""
    square = 2 * special.gammaln(1 + c)
    gap = where(absolute(c) < 0.05, _zeta_terms(c, lambda k: 2**k - 2), (special.gammaln(1 + 2 * c) - square) / (c * c))
    return exp(square) * _bent_exp(gap, c * c)


def _genextreme_density(z: Array, c: Array) -> Array:
    y = _bent_log(-z, c)
    return where(c * z == 1, where(c == 1, 0.0, -inf), (1 - c) * y - exp(y))


genextreme = Continuous(
    "genextreme",
    "c",
    valid=lambda c: absolute(c) < inf,
    support=lambda c: (where(c < 0, 1 / c, -inf), where(c > 0, 1 / c, inf)),
    density=_genextreme_density,
    tails=LOG_EXPONENTIAL.of(lambda z, c: _bent_log(-z, c), lambda y, c: -_bent_exp(y, c)).swapped(),
    mean=lambda c: where(c >= -1, -_gamma_slope(c), nan),
    var=lambda c: where(c >= -0.5, _gamma_spread(c), nan),
)
genpareto = Continuous(
    "genpareto",
    "c",
    valid=lambda c: absolute(c) < inf,
    support=lambda c: (0.0, where(c < 0, -1 / c, inf)),
    density=lambda z, c: where((c == -1) & (z == 1), 0, -(1 + c) * _bent_log(z, c)),
    tails=EXPONENTIAL.of(_bent_log, _bent_exp),
    mean=lambda c: where(c < 1, 1 / (1 - c), inf),
    var=lambda c: where(c < 0.5, 1 / ((1 - c) ** 2 * (1 - 2 * c)), nan),
)
