"""The distributions of `scipy.stats` that likelihoods use, with derivatives by the variable and every parameter.

As in SciPy, results are float64, a density is 0 outside the support, and invalid parameters give NaN. So is the
gradient of such an entry. Read `distribution` first: `continuous` and `discrete` are tables for it.
"""

# ruff: noqa: I001
# fmt: off
from pullback.scipy.stats.continuous import (
    beta, cauchy, chi2, expon, f, gamma, genextreme, genpareto, gumbel_r, halfcauchy, halfnorm, invgamma, laplace,
    logistic, lognorm, norm, pareto, rayleigh, t, uniform, weibull_min,
)
from pullback.scipy.stats.discrete import bernoulli, betabinom, binom, geom, nbinom, poisson
from pullback.scipy.stats.intricate import invgauss, skewnorm, truncnorm, vonmises
from pullback.scipy.stats.multivariate import dirichlet, multinomial, multivariate_normal, multivariate_t

__all__ = [
    "bernoulli", "beta", "betabinom", "binom", "cauchy", "chi2", "dirichlet", "expon", "f", "gamma", "genextreme",
    "genpareto", "geom", "gumbel_r", "halfcauchy", "halfnorm", "invgamma", "invgauss", "laplace", "logistic", "lognorm",
    "multinomial", "multivariate_normal", "multivariate_t", "nbinom", "norm", "pareto", "poisson", "rayleigh",
    "skewnorm", "t", "truncnorm", "uniform", "vonmises", "weibull_min",
]
