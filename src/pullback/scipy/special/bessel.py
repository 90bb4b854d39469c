"""Bessel and Airy functions of real arguments.

A derivative by `x` is a sum of the neighbouring orders. No such rule divides by `x`, so all are right at 0.
One by the order has no closed form. It is a quadrature for `kv`, and a central difference of high order for the rest.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.types import Value
from pullback.primitives.borrowed import Borrowed
from pullback.primitives.elementary import acosh, asinh, atanh, exp, exp2, expm1, hypot, log2, sinh, sqrt, tanh
from pullback.primitives.elementwise import absolute, equal, floor, less, maximum, scale, sign, stop_gradient, where
from pullback.primitives.kinds import Rule
from pullback.scipy.special.rules import by_node, evaluate, over_nodes, whole

_MIDPOINTS = (np.arange(96) + 0.5) / 96
_DEPTH = 48  # an integrand is negligible once its logarithm has fallen by this much
_TERMS = 14  # of Hankel's series

# The central difference of order 14: its points, in steps, and their weights.
_POINTS = np.array([k for k in range(-7, 8) if k], float)
_WEIGHTS = np.array([-((-1) ** k) * math.comb(14, 7 + k) / math.comb(14, 7) / k for k in map(int, _POINTS)])


def _by_order(function: Rule, v: Value, x: Value, is_modified: bool = False) -> Value:
    """These functions are entire in `v`, and change at a known `rate`. A step to suit that leaves about 12 digits.

    The rate includes that of a factor `sin(pi * v)`, which in `iv` is negligible far out.
    """
    order, size = absolute(v), maximum(absolute(x), 1e-300)
    waves = where(less(order + 20, size), 3 / sqrt(size), math.pi) if is_modified else math.pi
    rate = asinh((order + 1) / size) + waves
    step = stop_gradient(exp2(floor(log2(0.3 / rate))))  # a power of 2, which adds to `v` with the least rounding
    return over_nodes(function(by_node(v) + by_node(step) * _POINTS, by_node(x)) * _WEIGHTS) / step


def _k_by_order(out: Value, v: Value, x: Value) -> Value:
    """`kv` is the integral of `cosh(v * t) * exp(-x * cosh(t))` over t > 0, which the midpoint rule gives.

    For a small `x` the integrand is smooth up to a far cliff, so `tanh` crowds the nodes toward the end.
    """
    flip = where(less(v, 0), np.float64(-1), 1)
    v = flip * v
    peak, reach = stop_gradient(asinh(v / x)), stop_gradient(_DEPTH / hypot(x, v))
    start = maximum(peak - 0.5 * reach - sqrt(reach) * sqrt(0.25 * reach + 2), 0)
    length = peak + where(less(reach, 1), sqrt(2 * reach), acosh(1 + reach)) - start
    crowded = tanh(by_node(atanh(length / (length + 3))) * _MIDPOINTS)
    t = by_node(start) + by_node(length + 3) * crowded
    v, x, peak = by_node(v), by_node(x), by_node(peak)
    weights = (1 - crowded * crowded) * exp(v * (t - peak) - 2 * x * sinh(0.5 * (t + peak)) * sinh(0.5 * (t - peak)))
    odd = -expm1(-2 * v * t)
    return scale(out, flip * over_nodes(weights * t * odd) / over_nodes(weights * (2 - odd)))


def _scaled_by_x(kind: int, out: Value, v: Value, x: Value, near: Value) -> Value:
    """For `ive`, of `kind` -1, and `kve`. Far out the terms of `near` cancel, so Hankel's series takes over."""
    r = 1 / absolute(x)
    term: Value = 1.0
    series, derivative = term, 0.5 * term
    for k in range(1, _TERMS):
        term = term * r * ((v * v - (k - 0.5) ** 2) * (kind / (2 * k)))
        series, derivative = series + term, derivative + (k + 0.5) * term
    return where(less(40 + v * v, absolute(x)), -out / x * derivative / series, near)


def _ive_by_x(out: Value, v: Value, x: Value, neighbours: Value) -> Value:
    return _scaled_by_x(-1, out, v, x, 0.5 * neighbours - scale(sign(x), out))


def _at_pole(out: Value, elsewhere: Value) -> Value:
    """Where a function that is singular at 0 is infinite, so is its derivative, with the other sign."""
    return where(equal(absolute(out), math.inf), -out, elsewhere)


def _kve_by_x(out: Value, v: Value, x: Value, neighbours: Value) -> Value:
    return _at_pole(out, _scaled_by_x(1, out, v, x, out - 0.5 * neighbours))


_TWO = np.float64(2)

_jv: Borrowed = Borrowed(
    "jv", lambda out, v, x: _by_order(_jv, v, x), lambda out, v, x: 0.5 * (_jv(v - 1, x) - _jv(v + 1, x))
)
_yv: Borrowed = Borrowed(
    "yv", lambda out, v, x: _by_order(_yv, v, x), lambda out, v, x: _at_pole(out, 0.5 * (_yv(v - 1, x) - _yv(v + 1, x)))
)
_iv: Borrowed = Borrowed(
    "iv",
    lambda out, v, x: _by_order(_iv, v, x, is_modified=True),
    lambda out, v, x: 0.5 * (_iv(v - 1, x) + _iv(v + 1, x)),
)
_kv: Borrowed = Borrowed("kv", _k_by_order, lambda out, v, x: -0.5 * (_kv(v - 1, x) + _kv(v + 1, x)))
_ive: Borrowed = Borrowed(
    "ive",
    lambda out, v, x: _by_order(_ive, v, x, is_modified=True),
    lambda out, v, x: _ive_by_x(out, v, x, _ive(v - 1, x) + _ive(v + 1, x)),
)
_kve: Borrowed = Borrowed("kve", _k_by_order, lambda out, v, x: _kve_by_x(out, v, x, _kve(v - 1, x) + _kve(v + 1, x)))

# Orders 0 and 1 have quicker routines.
_y0 = Borrowed("y0", lambda out, x: -_y1(x))
_y1: Borrowed = Borrowed("y1", lambda out, x: _at_pole(out, _y0(x) - out / x))
_i0 = Borrowed("i0", lambda out, x: _i1(x))
_i1: Borrowed = Borrowed("i1", lambda out, x: 0.5 * (_i0(x) + _iv(_TWO, x)))
_k0 = Borrowed("k0", lambda out, x: -_k1(x))
_k1: Borrowed = Borrowed("k1", lambda out, x: -_k0(x) - out / x)
_i0e = Borrowed("i0e", lambda out, x: _ive_by_x(out, 0.0, x, 2 * _i1e(x)))
_i1e: Borrowed = Borrowed("i1e", lambda out, x: _ive_by_x(out, 1.0, x, _i0e(x) + _ive(_TWO, x)))
_k0e = Borrowed("k0e", lambda out, x: _kve_by_x(out, 0.0, x, 2 * _k1e(x)))
_k1e: Borrowed = Borrowed("k1e", lambda out, x: _kve_by_x(out, 1.0, x, 2 * (_k0e(x) + out / x)))

_AIRY: list[Borrowed] = [
    Borrowed("airy", lambda out, x: _AIRY[1](x), takes="doooo", result=0),
    Borrowed("airy", lambda out, x: x * _AIRY[0](x), takes="doooo", result=1),
    Borrowed("airy", lambda out, x: _AIRY[3](x), takes="doooo", result=2),
    Borrowed("airy", lambda out, x: x * _AIRY[2](x), takes="doooo", result=3),
]


def jv(v: ArrayLike, x: ArrayLike, /) -> Array:
    """The Bessel function of the first kind, of the order `v`."""
    return evaluate("jv", _jv, v, x)


jn = jv


def yv(v: ArrayLike, x: ArrayLike, /) -> Array:
    """The Bessel function of the second kind."""
    return evaluate("yv", _yv, v, x)


def yn(n: ArrayLike, x: ArrayLike, /) -> Array:
    """`yv` for a whole order."""
    return evaluate("yn", lambda n, x: _yv(whole(n), x), n, x)


def iv(v: ArrayLike, x: ArrayLike, /) -> Array:
    """The modified Bessel function of the first kind."""
    return evaluate("iv", _iv, v, x)


def ive(v: ArrayLike, x: ArrayLike, /) -> Array:
    """`iv(v, x) * exp(-abs(x))`, without overflow on the way."""
    return evaluate("ive", _ive, v, x)


def kv(v: ArrayLike, x: ArrayLike, /) -> Array:
    """The modified Bessel function of the second kind, as in a Matérn kernel.

    >>> round(pb.grad(pb.scipy.special.kv)(0.5, 1.0).item(), 6)
    0.166597
    """
    return evaluate("kv", _kv, v, x)


def kve(v: ArrayLike, x: ArrayLike, /) -> Array:
    """`kv(v, x) * exp(x)`, without underflow on the way."""
    return evaluate("kve", _kve, v, x)


def kn(n: ArrayLike, x: ArrayLike, /) -> Array:
    """`kv` for a whole order."""
    return evaluate("kn", lambda n, x: _kv(whole(n), x), n, x)


def airy(x: ArrayLike, /) -> tuple[Array, ...]:
    """The Airy function Ai, its derivative, Bi and its derivative."""
    return tuple(evaluate("airy", part, x) for part in _AIRY)


def y0(x: ArrayLike, /) -> Array:
    """`yv(0, x)`."""
    return evaluate("y0", _y0, x)


def y1(x: ArrayLike, /) -> Array:
    """`yv(1, x)`."""
    return evaluate("y1", _y1, x)


def i0(x: ArrayLike, /) -> Array:
    """`iv(0, x)`."""
    return evaluate("i0", _i0, x)


def i1(x: ArrayLike, /) -> Array:
    """`iv(1, x)`."""
    return evaluate("i1", _i1, x)


def k0(x: ArrayLike, /) -> Array:
    """`kv(0, x)`."""
    return evaluate("k0", _k0, x)


def k1(x: ArrayLike, /) -> Array:
    """`kv(1, x)`."""
    return evaluate("k1", _k1, x)


def i0e(x: ArrayLike, /) -> Array:
    """`ive(0, x)`."""
    return evaluate("i0e", _i0e, x)


def i1e(x: ArrayLike, /) -> Array:
    """`ive(1, x)`."""
    return evaluate("i1e", _i1e, x)


def k0e(x: ArrayLike, /) -> Array:
    """`kve(0, x)`."""
    return evaluate("k0e", _k0e, x)


def k1e(x: ArrayLike, /) -> Array:
    """`kve(1, x)`."""
    return evaluate("k1e", _k1e, x)
