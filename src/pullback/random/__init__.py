"""Random numbers, under NumPy's names. They are the same eager and compiled, and fresh in each call, trip and lane."""

# ruff: noqa: I001
# fmt: off
import typing as _typing

from pullback.core import spellings as _spellings
from pullback.random.choices import choice, permutation, shuffle
from pullback.random.continuous import (
    beta, chisquare, dirichlet, exponential, gamma, gumbel, laplace, logistic, lognormal, multivariate_normal, normal,
    rand, randn, random, standard_cauchy, standard_exponential, standard_gamma, standard_normal, standard_t, uniform,
)
from pullback.random.counts import binomial, poisson
from pullback.random.discrete import bernoulli, categorical, geometric, integers, randint
from pullback.random.seeding import get_state, seed, set_state

__all__ = [
    "bernoulli", "beta", "binomial", "categorical", "chisquare", "choice", "dirichlet", "exponential", "gamma",
    "geometric", "get_state", "gumbel", "integers", "laplace", "logistic", "lognormal", "multivariate_normal", "normal",
    "permutation", "poisson", "rand", "randint", "randn", "random", "seed", "set_state", "shuffle", "standard_cauchy",
    "standard_exponential", "standard_gamma", "standard_normal", "standard_t", "uniform",
]

if not _typing.TYPE_CHECKING:  # which would then take any name

    def __getattr__(name):
        raise _spellings.no_attribute(__name__, name)
