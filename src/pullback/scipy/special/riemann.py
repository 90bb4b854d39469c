"""The zeta functions of Riemann and Hurwitz, as sums that are smooth in both arguments."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.types import Value
from pullback.primitives.elementary import exp
from pullback.primitives.elementwise import equal, floor, less, power, scale, where
from pullback.primitives.special import BERNOULLI, STIRLING, lgamma
from pullback.scipy.arguments import refuse_given
from pullback.scipy.special.rules import evaluate, sin_pi


def _sum(s: Value, q: Value) -> Value:
    """The first terms one by one, and the rest by the formula of Euler and Maclaurin."""
    end, down = q + STIRLING, -s
    rising, rest = s / end, end / (s - 1) + 0.5
    for k, bernoulli in enumerate(BERNOULLI, 1):
        rest = rest + bernoulli / math.factorial(2 * k) * rising
        rising = rising * ((s + (2 * k - 1)) * (s + 2 * k) / (end * end))
    total = scale(power(end, down), rest)
    for k in reversed(range(STIRLING)):
        total = total + power(q + k, down)
    return total


def _riemann(s: Value) -> Value:
    mirrored = less(s, -0.25)
    value = _sum(where(mirrored, 1 - s, s), np.float64(1))
    reflection = scale(2 * sin_pi(0.5 * s), exp(lgamma(1 - s) + (s - 1) * math.log(2 * math.pi)))
    return where(mirrored, reflection, 1) * value


def _hurwitz(s: Value, q: Value) -> Value:
    """The sum has the poles at `s == 1` and `q == 0`. Those at negative `q` are a factor, which their slopes share."""
    negative = less(q, 0)
    factor = where(negative, where(equal(q, floor(q)), math.inf, np.float64(math.nan)), 1)
    return where(less(s, 1), math.nan, factor) * _sum(s, where(negative, exp(q), q))  # any positive stand-in


def zeta(x: ArrayLike, q: ArrayLike | None = None, out: None = None) -> Array:
    """The sum of `(k + q)**-x` from k = 0 on, for `x > 1`. Without `q`, Riemann's function of any real `x`.

    It is NaN between the poles at negative `q`, where SciPy has a value if `x` is whole.
    """
    refuse_given("zeta", "Assign the result.", out=out)
    return evaluate("zeta", _riemann, x) if q is None else evaluate("zeta", _hurwitz, x, q)
