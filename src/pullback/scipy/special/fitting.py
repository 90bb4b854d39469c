"""Box and Cox's transformations, and the losses of robust fits."""

from __future__ import annotations

import math

from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.types import Value
from pullback.primitives.elementary import exp, expm1, hypot, log1p, polynomial
from pullback.primitives.elementwise import absolute, equal, less, log, minimum, power, scale, where
from pullback.scipy.special.rules import defined, evaluate
from pullback.special import _exprel, _rel_entr


def _boxcox(x: Value, logarithm: Value, lmbda: Value) -> Value:
    exponent = scale(lmbda, logarithm)
    value = where(less(absolute(exponent), 1), logarithm * _exprel(exponent), (power(x, lmbda) - 1) / lmbda)
    return defined(equal(logarithm, logarithm)) * value


def log_of_inverse_boxcox(y: Value, lmbda: Value) -> Value:
    """`log(1 + lmbda * y) / lmbda`, which is smooth at `lmbda == 0`."""
    product = scale(lmbda, y)
    series = polynomial([1 / k for k in range(1, 25)], -product)
    return where(less(absolute(product), 0.125), y * series, log1p(product) / lmbda)


def boxcox(x: ArrayLike, lmbda: ArrayLike, /) -> Array:
    """`(x**lmbda - 1) / lmbda`, which passes smoothly through `log(x)` at `lmbda == 0`."""
    return evaluate("boxcox", lambda x, lmbda: _boxcox(x, log(x), lmbda), x, lmbda)


def boxcox1p(x: ArrayLike, lmbda: ArrayLike, /) -> Array:
    """`boxcox(1 + x, lmbda)`, accurate for small `x`."""
    return evaluate("boxcox1p", lambda x, lmbda: _boxcox(1 + x, log1p(x), lmbda), x, lmbda)


def inv_boxcox(y: ArrayLike, lmbda: ArrayLike, /) -> Array:
    """The `x` with `boxcox(x, lmbda) == y`."""
    return evaluate("inv_boxcox", lambda y, lmbda: exp(log_of_inverse_boxcox(y, lmbda)), y, lmbda)


def inv_boxcox1p(y: ArrayLike, lmbda: ArrayLike, /) -> Array:
    """The `x` with `boxcox1p(x, lmbda) == y`."""
    return evaluate("inv_boxcox1p", lambda y, lmbda: expm1(log_of_inverse_boxcox(y, lmbda)), y, lmbda)


def kl_div(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`rel_entr(x, y) - x + y`, which is never negative."""
    return evaluate("kl_div", lambda x, y: _rel_entr(x, y) + where(less(minimum(x, y), 0), 0, y - x), x, y)


def _huber(delta: Value, r: Value) -> Value:
    value = where(less(delta, absolute(r)), delta * (absolute(r) - 0.5 * delta), 0.5 * r * r)
    return where(less(delta, 0), math.inf, value)


def huber(delta: ArrayLike, r: ArrayLike, /) -> Array:
    """`r**2 / 2` while `abs(r) <= delta`, and from there on its tangent."""
    return evaluate("huber", _huber, delta, r)


def _pseudo_huber(delta: Value, r: Value) -> Value:
    near, far = scale(r * r, 1 / (hypot(1, r / delta) + 1)), absolute(r) * hypot(1, delta / r) - delta
    value = where(less(delta, 0.5 * absolute(r)), scale(delta, far), near)
    return where(less(delta, 0), math.inf, value)


def pseudo_huber(delta: ArrayLike, r: ArrayLike, /) -> Array:
    """`delta**2 * (sqrt(1 + (r / delta)**2) - 1)`, a smooth relative of `huber`."""
    return evaluate("pseudo_huber", _pseudo_huber, delta, r)
