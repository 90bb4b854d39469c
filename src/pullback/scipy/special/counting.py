"""Factorials and binomial coefficients. The values are SciPy's, so they are whole where they should be."""

from __future__ import annotations

import functools
import math

from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.types import Value
from pullback.primitives.borrowed import Borrowed
from pullback.primitives.elementary import exp
from pullback.primitives.elementwise import bitwise_and, equal, less, minimum, where
from pullback.primitives.special import lgamma, polygamma
from pullback.scipy.arguments import refuse_given
from pullback.scipy.special.rules import evaluate, sin_pi, slope
from pullback.special import _betaln

_EXACT = "For Python's integers, call SciPy's own function."


def _reciprocal_gamma(x: Value) -> tuple[Value, Value]:
    """As a factor and an exponent, both of which are smooth where the gamma function has its poles."""
    mirrored = less(x, 0.5)
    return where(mirrored, sin_pi(x) / math.pi, 1), where(mirrored, lgamma(1 - x), -lgamma(x))


def _rgamma_by_x(out: Value, x: Value) -> Value:
    def smooth(x: Value) -> Value:
        factor, exponent = _reciprocal_gamma(x)
        return factor * exp(exponent)

    return slope(smooth, 0, x)


def _smooth_binom(n: Value, k: Value) -> Value:
    (top, above), (left, first), (right, second) = (_reciprocal_gamma(x + 1) for x in (n, k, n - k))
    anywhere = left * right / top * exp(first + second - above)
    return where(less(-0.25, minimum(k, n - k)), exp(-_betaln(k + 1, n - k + 1)) / (n + 1), anywhere)


def _binom_partial(position: int, out: Value, n: Value, k: Value) -> Value:
    return slope(_smooth_binom, position, n, k)


_gamma = Borrowed("gamma", lambda out, x: out * polygamma(x, order=0))
_rgamma = Borrowed("rgamma", _rgamma_by_x)
_binom = Borrowed("binom", *(functools.partial(_binom_partial, position) for position in range(2)))


def rgamma(x: ArrayLike, /) -> Array:
    """`1 / gamma(x)`, which is smooth through its zeros at 0, -1, -2 and so on."""
    return evaluate("rgamma", _rgamma, x)


def factorial(n: ArrayLike, exact: bool = False, extend: str = "zero") -> Array:
    """`gamma(n + 1)`, and 0 for a negative `n`. It refuses `exact` and `extend`."""
    refuse_given("factorial", _EXACT, exact=bool(exact))
    refuse_given("factorial", "Use gamma(n + 1).", extend=extend != "zero")
    return evaluate("factorial", lambda n: where(less(n, 0), 0, _gamma(n + 1)), n)


def binom(n: ArrayLike, k: ArrayLike, /) -> Array:
    """The binomial coefficient of any two real numbers.

    >>> round(pb.grad(pb.scipy.special.binom)(1.0, 3.0).item(), 6)
    -0.166667
    """
    return evaluate("binom", _binom, n, k)


def _choices(n: Value, k: Value) -> Value:
    return where(less(minimum(k, n - k), 0), 0, _binom(n, k))


def _choices_with_repetition(n: Value, k: Value) -> Value:
    return where(bitwise_and(equal(k, 0), equal(n, 0)), 1, _choices(n + k - 1, k))


def comb(N: ArrayLike, k: ArrayLike, *, exact: bool = False, repetition: bool = False) -> Array:
    """The number of ways to choose `k` of `N` things: `binom`, but 0 unless `0 <= k <= N`. It refuses `exact`."""
    refuse_given("comb", _EXACT, exact=bool(exact))
    return evaluate("comb", _choices_with_repetition if repetition else _choices, N, k)
