"""The table of distributions of integers, with SciPy's parameters."""

from __future__ import annotations

from math import inf
from typing import Any

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.numpy import expm1, log, log1p, where
from pullback.numpy.arguments import extremes, settled
from pullback.scipy.special import betaln, gammaln
from pullback.scipy.special.incomplete import log_binomial, log_poisson
from pullback.scipy.stats.distribution import Discrete
from pullback.scipy.stats.formulas import Formula, Power, Tails, complement, from_logarithms, log_complement, product
from pullback.scipy.stats.incomplete import POISSON, beta_tails

_HUGE = 1e5  # from this count on, the terms of a density's logarithm cancel to fewer than ten digits


def _is_probability(p: Array) -> Array:
    return (p >= 0) & (p <= 1)


def _is_count(n: Array) -> Array:
    return (n >= 0) & (xp.floor(n) == n)


def _log_choose(n: Any, k: Any) -> Array:
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)


def _unless_huge(factors: tuple[Any, ...], count: Array, is_inside: Any, accurate: Formula, *args: Array) -> Any:
    """The factors of a density. At a huge count, `accurate` gives its logarithm instead, from the values of `args`."""
    if (counts := extremes(count._read())) is not None and not (counts >= _HUGE).any():
        return factors
    is_huge = (count >= _HUGE) & is_inside
    others = (
        x._replace(exponent=where(is_huge, 0, x.exponent)) if isinstance(x, Power) else where(is_huge, 0, x)
        for x in factors
    )
    return *others, where(is_huge, Array(accurate(*(x._read() for x in args))), 0)


def _poisson_density(k: Array, mu: Array) -> Any:
    return _unless_huge((Power(mu, k), -mu - gammaln(k + 1)), k, mu > 0, log_poisson, k, mu)


def _binom_density(k: Array, n: Array, p: Array) -> Any:
    factors = _log_choose(n, k), Power(p, k), complement(p, n - k)
    accurate = lambda a, b, x, y, rest: log_binomial(a, b, x, y) + rest
    return _unless_huge(factors, n, (p > 0) & (p < 1) & (k < n), accurate, k, n - k, p, 1 - p, log(n / (n - k)))


def _nbinom_density(k: Array, n: Array, p: Array) -> Any:
    factors = gammaln(n + k) - gammaln(k + 1) + (n * log(p) - gammaln(n)), complement(p, k)
    return _unless_huge(factors, n + k, p < 1, log_binomial, k, n, 1 - p, p)


bernoulli = Discrete(
    "bernoulli",
    "p",
    valid=_is_probability,
    support=(0.0, 1.0),
    density=lambda k, p: (Power(p, k), complement(p, 1 - k)),
    tails=Tails(lambda k, p: 1 - p, lambda k, p: p, lambda k, p: log1p(-p), lambda k, p: log(p)),
    mean=lambda p: p,
    var=lambda p: p * (1 - p),
)
binom = Discrete(
    "binom",
    "n, p",
    valid=lambda n, p: _is_count(n) & _is_probability(p),
    support=lambda n, p: (0.0, n),
    density=_binom_density,
    tails=beta_tails(lambda k, n, p: (n - k, k + 1, 1 - p, p)),
    mean=lambda n, p: n * p,
    var=lambda n, p: n * p * (1 - p),
)
poisson = Discrete(
    "poisson",
    "mu",
    valid=lambda mu: mu >= 0,
    support=(0.0, inf),
    density=_poisson_density,
    tails=POISSON,
    mean=lambda mu: mu,
    var=lambda mu: mu,
)
nbinom = Discrete(
    "nbinom",
    "n, p",
    valid=lambda n, p: (n > 0) & (p > 0) & (p <= 1),
    support=(0.0, inf),
    density=_nbinom_density,
    tails=beta_tails(lambda k, n, p: (n, k + 1, p, 1 - p)),
    mean=lambda n, p: n * (1 - p) / p,
    var=lambda n, p: n * (1 - p) / (p * p),
)
geom = Discrete(
    "geom",
    "p",
    valid=lambda p: (p > 0) & (p <= 1),
    support=(1.0, inf),
    density=lambda k, p: (log(p), complement(p, k - 1)),
    tails=Tails(
        cdf=lambda k, p: where(p < 1, -expm1(k * log1p(-p)), 1 - (1 - p) ** k),
        sf=lambda k, p: product((complement(p, k),)),
        logcdf=lambda k, p: where(p < 1, log_complement(k * log1p(-p)), log1p(-((1 - p) ** k))),
        logsf=lambda k, p: k * log1p(-p),
    ),
    mean=lambda p: 1 / p,
    var=lambda p: (1 - p) / (p * p),
)


def _betabinom_density(k: Array, n: Array, a: Array, b: Array) -> Array:
    return _log_choose(n, k) + betaln(k + a, n - k + b) - betaln(a, b)


def _betabinom_tails(k: Array, n: Array, a: Array, b: Array) -> list[Array]:
    """Sums over all the counts."""
    trials = Array(settled(n._read(), "betabinom: the sum for a tail", "Pass `n` as a constant."))
    counts = xp.arange(int(where(xp.isfinite(trials), trials, 0).max(initial=0)) + 1.0)
    k, n, a, b = (x[..., None] for x in (k, n, a, b))
    terms = where(counts <= n, _betabinom_density(counts, n, a, b), -inf)
    return [xp.logsumexp(where(side, terms, -inf), -1) for side in (counts <= k, counts > k)]


betabinom = Discrete(
    "betabinom",
    "n, a, b",
    valid=lambda n, a, b: _is_count(n) & (a > 0) & (b > 0),
    support=lambda n, a, b: (0.0, n),
    density=_betabinom_density,
    tails=from_logarithms(_betabinom_tails),
    mean=lambda n, a, b: n * a / (a + b),
    var=lambda n, a, b: n * a * b * (a + b + n) / ((a + b) ** 2 * (a + b + 1)),
)
