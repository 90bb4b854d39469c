"""Spherical Bessel functions: those of half-odd order over `sqrt(x)`, and near 0 a series where that would be 0 / 0."""

from __future__ import annotations

import functools
import math

from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.types import Value
from pullback.primitives.elementary import exp, sqrt
from pullback.primitives.elementwise import absolute, equal, less, power, scale, where
from pullback.primitives.kinds import Rule
from pullback.primitives.special import lgamma
from pullback.scipy.special.bessel import _iv, _jv, _kv, _yv
from pullback.scipy.special.rules import alternating, defined, evaluate, slope, whole

_TERMS = 11  # of the series, for abs(x) < 1


def _from_cylinder(function: Rule, n: Value, x: Value) -> Value:
    """At `abs(x)`. Unlike that, it keeps its derivative at 0."""
    size = where(less(x, 0), -x, x + 0.0)  # the sum turns -0.0 into 0.0
    return sqrt(0.5 * math.pi / size) * function(n + 0.5, size)


def _regular(function: Rule, sign: int, n: Value, x: Value) -> Value:
    series: Value = 1.0
    for k in range(_TERMS, 0, -1):
        series = 1 + series * (x * x) * (sign / (4 * k) / (n + (k + 0.5)))
    near = power(0.5 * x, n) * (0.5 * math.sqrt(math.pi) * exp(-lgamma(n + 1.5))) * series
    return where(less(absolute(x), 1), near, where(less(x, 0), alternating(n), 1) * _from_cylinder(function, n, x))


def _first(n: Value, x: Value) -> Value:
    return where(equal(absolute(x), math.inf), 0, _regular(_jv, -1, n, x))


def _second(n: Value, x: Value) -> Value:
    value = where(less(x, 0), -alternating(n), 1) * _from_cylinder(_yv, n, x)
    return where(equal(absolute(x), math.inf), 0, value)


def _modified_first(n: Value, x: Value) -> Value:
    return where(equal(absolute(x), math.inf), power(x, 2 - (1 - alternating(n)) / 2), _regular(_iv, 1, n, x))


def _modified_second(n: Value, x: Value) -> Value:
    value = _from_cylinder(_kv, n, x)
    mirrored = -math.pi * _modified_first(n, -x) - scale(alternating(n), value)
    return where(equal(x, math.inf), 0, where(less(x, 0), mirrored, value))


def _spherical(name: str, rule: Rule, n: ArrayLike, z: ArrayLike, derivative: bool) -> Array:
    chosen = functools.partial(slope, rule, 1) if derivative else rule
    return evaluate(name, lambda n, x: defined(less(-1, n)) * chosen(whole(n), x), n, z)


def spherical_jn(n: ArrayLike, z: ArrayLike, derivative: bool = False) -> Array:
    """The spherical Bessel function of the first kind, or its derivative, for a whole order `n` and a real `z`.

    >>> round(pb.grad(pb.scipy.special.spherical_jn, 1)(1, 0.0).item(), 6)
    0.333333
    """
    return _spherical("spherical_jn", _first, n, z, derivative)


def spherical_yn(n: ArrayLike, z: ArrayLike, derivative: bool = False) -> Array:
    """That of the second kind."""
    return _spherical("spherical_yn", _second, n, z, derivative)


def spherical_in(n: ArrayLike, z: ArrayLike, derivative: bool = False) -> Array:
    """The modified spherical Bessel function of the first kind, or its derivative."""
    return _spherical("spherical_in", _modified_first, n, z, derivative)


def spherical_kn(n: ArrayLike, z: ArrayLike, derivative: bool = False) -> Array:
    """That of the second kind."""
    return _spherical("spherical_kn", _modified_second, n, z, derivative)
