"""The regularised incomplete gamma and beta functions, their inverses and their logarithms.

SciPy gives the values, and a density is the derivative by `x`. For the parameters, the tail on the side of `x` away
from the mode is written as an integral over s > 0 of a log-concave function that falls from 1. One fixed quadrature,
scaled to its width, is accurate for all parameters. It is smooth in them, so its derivatives are those of the tail.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.types import Value
from pullback.primitives.borrowed import Borrowed
from pullback.primitives.elementary import exp, expm1, log1p, sqrt
from pullback.primitives.elementwise import (
    absolute,
    bitwise_and,
    bitwise_or,
    equal,
    less,
    log,
    minimum,
    power,
    scale,
    stop_gradient,
    where,
)
from pullback.primitives.kinds import Rule
from pullback.primitives.special import STIRLING, lgamma
from pullback.scipy.special.rules import by_node, evaluate, over_nodes, slope
from pullback.special import _betaln, _stirling_remainder

# The trapezoidal rule after Takahasi and Mori's substitution s = exp(t - exp(-t)).
_T = np.arange(-40, 48) / 11
_NODES = np.exp(_T - np.exp(-_T))
_WEIGHTS = _NODES * (1 + np.exp(-_T)) / 11


class _Tail(NamedTuple):
    """The integral up to `x` where it is the `lower` one, and else from `x` on, is `exp(exponent) * factor`."""

    lower: Value
    exponent: Value
    factor: Value

    def through_zero(self, x: Value, a: Value, rest: Value) -> _Tail:
        """For the exponent `a * log(x) + rest`. At 0 the power joins the factor, since it has slopes there."""
        at_zero = equal(x, 0)
        factor = where(at_zero, power(x, a) * self.factor, self.factor)
        return _Tail(self.lower, where(at_zero, rest, self.exponent), factor)


def _integral(exponent: Rule, fall: Value, curvature: Value, direction: Value) -> Value:
    """Of `exp(exponent(direction * s))` over s > 0, given the sizes of the exponent's first two derivatives at 0."""
    width = stop_gradient(1 / (absolute(fall) + sqrt(curvature)))
    return width * over_nodes(exp(exponent(by_node(direction * width) * _NODES)) * _WEIGHTS)


def _sign(positive: Value) -> Value:
    return where(positive, np.float64(1), -1)


def _deviance(a: Value, x: Value) -> Value:
    """`a * log(x / a) + a - x`, whose terms cancel near `x == a`."""
    return a * where(less(absolute(x - a), 0.5 * a), log1p((x - a) / a), log(x) - log(a)) - (x - a)


def log_poisson(a: Value, x: Value) -> Value:
    """The logarithm of `x**a * exp(-x) / gamma(a + 1)`."""
    large = _deviance(a, x) - 0.5 * log(2 * math.pi * a) - _stirling_remainder(a)
    return where(equal(x, math.inf), -math.inf, where(less(a, STIRLING), scale(a, log(x)) - x - lgamma(a + 1), large))


def _gamma_density(a: Value, x: Value) -> Value:
    """Near 0 it is a power, since the derivatives of `exp(log(x))` are lost there."""
    return a * where(less(x, 1), power(x, a - 1) * exp(-x - lgamma(a + 1)), exp(log_poisson(a, x) - log(x)))


def _gamma_tail(a: Value, x: Value) -> _Tail:
    """With `t = x * exp(s)`. The lower tail is first integrated by parts, as it would be very long for a small `a`."""
    lower = less(x, a + 1)
    rate, y = where(lower, a + 1, a), where(equal(x, math.inf), a + 1, x)
    integral = _integral(lambda s: by_node(rate) * s - by_node(y) * expm1(s), rate - y, y, -_sign(lower))
    factor = where(lower, 1 + y * integral, a * integral)
    return _Tail(lower, log_poisson(a, x), factor).through_zero(x, a, -x - lgamma(a + 1))


def log_binomial(a: Value, b: Value, x: Value, y: Value) -> Value:
    """The logarithm of `x**a * y**b / (a * beta(a, b))`, where `x + y == 1` and the smaller of them is exact."""
    n, left = a + b, less(x, y)
    powers = a * where(left, log(x), log1p(-y)) + b * where(left, log1p(-x), log(y))
    remainders = _stirling_remainder(n) - _stirling_remainder(a) - _stirling_remainder(b)
    large = _deviance(a, n * x) + _deviance(b, n * y) + 0.5 * log(b / (2 * math.pi * a * n)) + remainders
    return where(less(minimum(a, b), STIRLING), powers - _betaln(a + 1, b) - log(n), large)


def _beta_density(a: Value, b: Value, x: Value) -> Value:
    def from_end(a: Value, b: Value, x: Value) -> Value:
        return scale(power(x, a - 1), exp((b - 1) * log1p(-x) - _betaln(a, b)))

    inside = a * exp(log_binomial(a, b, x, 1 - x) - log(x) - log1p(-x))
    left = less(x, 0.5)
    near, far, distance = where(left, a, b), where(left, b, a), where(left, x, 1 - x)
    at_end = bitwise_or(equal(distance, 0), less(near, STIRLING))
    return where(at_end, from_end(near, far, distance), inside)


def _beta_tail(a: Value, b: Value, x: Value) -> _Tail:
    """As for the gamma function, with `s` a shift of `logit(x)`. An upper tail is the lower one of the mirror image."""
    lower = less(x * (a + b + 2), a + 1)
    a, b, x, y = where(lower, a, b), where(lower, b, a), where(lower, x, 1 - x), where(lower, 1 - x, x)
    n, left = a + b + 1, less(x, y)
    rate, small = where(left, a + 1, b), where(left, x, y)

    def exponent(s: Value) -> Value:
        return by_node(rate) * s - by_node(n) * log1p(by_node(small) * expm1(s))

    integral = _integral(exponent, rate - n * small, n * x * y, -_sign(left))
    tail = _Tail(lower, log_binomial(a, b, x, y), 1 + (a + b) * x * integral)
    return tail.through_zero(x, a, b * log1p(-x) - _betaln(a + 1, b) - log(a + b))


def _by_parameter(tail: Rule, position: int, *args: Value) -> Value:
    """A derivative of the integral up to `x`."""

    def signed(*args: Value) -> Value:
        lower, exponent, factor = tail(*args)
        return _sign(lower) * exp(exponent) * factor

    return slope(signed, position, *args)


def _family(name: str, tail: Rule, density: Rule, parameters: int, sign: int) -> tuple[Borrowed, Borrowed]:
    """The integral up to `x`, or with a `sign` of -1 from `x` on, and its inverse."""

    def direct(position: int, out: Value, *args: Value) -> Value:
        return sign * (_by_parameter(tail, position, *args) if position < parameters else density(*args))

    def inverse(position: int, out: Value, *args: Value) -> Value:
        point = (*args[:-1], out)
        return scale(-_by_parameter(tail, position, *point) if position < parameters else sign, 1 / density(*point))

    def partials(rule: Rule) -> list[Rule]:
        return [functools.partial(rule, position) for position in range(parameters + 1)]

    return Borrowed(name, *partials(direct)), Borrowed(name + "inv", *partials(inverse))


_gammainc, _gammaincinv = _family("gammainc", _gamma_tail, _gamma_density, 1, 1)
_gammaincc, _gammainccinv = _family("gammaincc", _gamma_tail, _gamma_density, 1, -1)
_betainc, _betaincinv = _family("betainc", _beta_tail, _beta_density, 2, 1)
_betaincc, _betainccinv = _family("betaincc", _beta_tail, _beta_density, 2, -1)


def _logarithm(tail: Rule, lower: bool, function: Rule, complement: Rule, *args: Value) -> Value:
    value, rest, far = function(*args), complement(*args), tail(*args)
    in_tail = bitwise_and(equal(far.lower, np.bool_(lower)), less(value, 1e-3))
    return where(in_tail, far.exponent + log(far.factor), where(less(value, 0.5), log(value), log1p(-rest)))


def gammainc(a: ArrayLike, x: ArrayLike, /) -> Array:
    """The regularised lower incomplete gamma function: the distribution function of a gamma variable of shape `a`.

    >>> round(pb.grad(pb.scipy.special.gammainc)(2.0, 3.0).item(), 6)
    -0.197425
    """
    return evaluate("gammainc", _gammainc, a, x)


def gammaincc(a: ArrayLike, x: ArrayLike, /) -> Array:
    """`1 - gammainc(a, x)`, accurate for large `x`."""
    return evaluate("gammaincc", _gammaincc, a, x)


def gammaincinv(a: ArrayLike, y: ArrayLike, /) -> Array:
    """The `x` with `gammainc(a, x) == y`."""
    return evaluate("gammaincinv", _gammaincinv, a, y)


def gammainccinv(a: ArrayLike, y: ArrayLike, /) -> Array:
    """The `x` with `gammaincc(a, x) == y`."""
    return evaluate("gammainccinv", _gammainccinv, a, y)


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike, /) -> Array:
    """The regularised incomplete beta function: the distribution function of a beta variable."""
    return evaluate("betainc", _betainc, a, b, x)


def betaincc(a: ArrayLike, b: ArrayLike, x: ArrayLike, /) -> Array:
    """`1 - betainc(a, b, x)`, accurate where that is small."""
    return evaluate("betaincc", _betaincc, a, b, x)


def betaincinv(a: ArrayLike, b: ArrayLike, y: ArrayLike, /) -> Array:
    """The `x` with `betainc(a, b, x) == y`."""
    return evaluate("betaincinv", _betaincinv, a, b, y)


def betainccinv(a: ArrayLike, b: ArrayLike, y: ArrayLike, /) -> Array:
    """The `x` with `betaincc(a, b, x) == y`."""
    return evaluate("betainccinv", _betainccinv, a, b, y)


def log_gammainc(a: ArrayLike, x: ArrayLike, /) -> Array:
    """`log(gammainc(a, x))`, accurate in both tails, also where the function underflows."""
    return evaluate("gammainc", functools.partial(_logarithm, _gamma_tail, True, _gammainc, _gammaincc), a, x)


def log_gammaincc(a: ArrayLike, x: ArrayLike, /) -> Array:
    """The same for `gammaincc`."""
    return evaluate("gammaincc", functools.partial(_logarithm, _gamma_tail, False, _gammaincc, _gammainc), a, x)


def log_betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike, /) -> Array:
    """The same for `betainc`."""
    return evaluate("betainc", functools.partial(_logarithm, _beta_tail, True, _betainc, _betaincc), a, b, x)


def log_betaincc(a: ArrayLike, b: ArrayLike, x: ArrayLike, /) -> Array:
    """The same for `betaincc`."""
    return evaluate("betaincc", functools.partial(_logarithm, _beta_tail, False, _betaincc, _betainc), a, b, x)
