"""The pieces from which a distribution's formulas are put together.

A formula takes the standardised variable, or a probability, and then the shape parameters. It need be right only inside
the support and for valid parameters. Where it has several pieces, each is the whole smooth function, and the zero rule
keeps what the others make of an argument out of the derivatives.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from pullback.core.array import Array
from pullback.numpy import exp, expm1, log, log1p, where

Formula: TypeAlias = Callable[..., Any]

LOG_2 = math.log(2)
LOG_ROOT_2PI = math.log(2 * math.pi) / 2


class Power(NamedTuple):
    """A factor of a density whose base may be 0. The density has a slope there, which its logarithm cannot give."""

    base: Array
    exponent: Any
    log_base: Array | None = None  # if that is more accurate than `log(base)`

    def logarithm(self) -> Array:
        product = self.exponent * (log(self.base) if self.log_base is None else self.log_base)
        return where((self.base == 0) & (self.exponent == 0), 0, product)


def complement(p: Array, exponent: Any) -> Power:
    return Power(1 - p, exponent, log1p(-p))


def log_product(factors: Any) -> Any:
    """`factors` is a logarithm, or a tuple of logarithms and `Power`s."""
    if type(factors) is not tuple:
        return factors
    return functools.reduce(operator.add, (x.logarithm() if isinstance(x, Power) else x for x in factors))


def product(factors: Any) -> Array:
    if type(factors) is not tuple:
        return exp(factors)
    result = exp(sum(where(x.base == 0, 0, x.logarithm()) if isinstance(x, Power) else x for x in factors))
    for x in factors:
        if isinstance(x, Power):
            result = result * where(x.base == 0, x.base**x.exponent, 1)
    return result


def log_bell(z: Array) -> Array:
    """The logarithm of the standard normal density."""
    return -0.5 * (z * z) - LOG_ROOT_2PI


def log_complement(x: Array) -> Array:
    """`log(1 - exp(x))`."""
    return where(x < -LOG_2, log1p(-exp(x)), log(-expm1(x)))


def size(x: Array) -> Array:
    """`abs(x)` for a formula that is smooth at 0, which takes its derivatives there from the right."""
    return where(x < 0, -x, x)


class Tails(NamedTuple):
    """The probabilities below and above a point, their logarithms, and their inverses if those have formulas."""

    cdf: Formula
    sf: Formula
    logcdf: Formula
    logsf: Formula
    ppf: Formula | None = None
    isf: Formula | None = None

    def swapped(self) -> Tails:
        return Tails(self.sf, self.cdf, self.logsf, self.logcdf, self.isf, self.ppf)

    def of(self, forward: Formula, back: Formula, shapes: Formula = lambda *_: ()) -> Tails:
        """For a variable that has these tails, with these `shapes`, once `forward` has mapped it. `back` undoes that.

        If `forward` decreases, swap the tails.
        """

        def tail(f: Formula) -> Formula:
            return lambda z, *own: f(forward(z, *own), *shapes(*own))

        def inverse(f: Formula | None) -> Formula | None:
            return f and (lambda q, *own: back(f(q, *shapes(*own)), *own))

        return Tails(*map(tail, self[:4]))._replace(ppf=inverse(self.ppf), isf=inverse(self.isf))


def symmetric(cdf: Formula, logcdf: Formula, ppf: Formula | None) -> Tails:
    def mirrored(f: Formula) -> Formula:
        return lambda z, *shapes: f(-z, *shapes)

    return Tails(cdf, mirrored(cdf), logcdf, mirrored(logcdf), ppf, ppf and (lambda *args: 0 - ppf(*args)))


def log_of(tail: Formula, other: Formula) -> Formula:
    """The logarithm of a tail, which near 1 comes from the other."""
    return lambda *args: where((p := tail(*args)) < 0.5, log(p), log1p(-other(*args)))


def from_probabilities(cdf: Formula, sf: Formula, ppf: Formula | None = None, isf: Formula | None = None) -> Tails:
    """For tails that do not underflow."""
    return Tails(cdf, sf, log_of(cdf, sf), log_of(sf, cdf), ppf, isf)


def from_logarithms(both: Formula) -> Tails:
    """`both` gives the logarithms of the lower and the upper tail. Only the smaller need be accurate."""

    def logcdf(*args: Array) -> Array:
        lower, upper = both(*args)
        return where(lower < upper, lower, log1p(-exp(upper)))

    def logsf(*args: Array) -> Array:
        lower, upper = both(*args)
        return where(upper < lower, upper, log1p(-exp(lower)))

    return Tails(lambda *args: exp(logcdf(*args)), lambda *args: exp(logsf(*args)), logcdf, logsf)


EXPONENTIAL = Tails(
    cdf=lambda z: -expm1(-z),
    sf=lambda z: exp(-z),
    logcdf=lambda z: log_complement(-z),
    logsf=lambda z: -z,
    ppf=lambda q: -log1p(-q),
    isf=lambda q: -log(q),
)
# Of the logarithm of an exponential variable, whose lower tail lasts beyond the point where `exp(z)` underflows.
LOG_EXPONENTIAL = EXPONENTIAL.of(exp, log)._replace(
    logcdf=lambda z: where(z < -20, z - exp(z) / 2 + exp(2 * z) / 24, log_complement(-exp(z)))
)
