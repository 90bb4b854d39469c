"""Continuous distributions whose tails are no one special function, but a difference that cancels, or an integral."""

from __future__ import annotations

import functools
import math
from math import inf, pi
from typing import Any

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.numpy import exp, log, log1p, logaddexp, sqrt, where
from pullback.scipy import special
from pullback.scipy.special import erf, erfcx, log_ndtr
from pullback.scipy.stats.distribution import Continuous
from pullback.scipy.stats.formulas import (
    LOG_2,
    LOG_ROOT_2PI,
    Formula,
    from_logarithms,
    log_bell,
    log_complement,
    size,
    symmetric,
)

_ROOT_HALF = math.sqrt(0.5)
_DEPTH = 45  # an integral ends where the logarithm of the density has fallen by this


def _log_between(a: Array, b: Array) -> Array:
    """Of the normal probability from `a` to `b`. A range in the upper tail is mirrored into the lower."""
    a, b = where(a + b > 0, -b, a), where(a + b > 0, -a, b)
    central = log((erf(b * _ROOT_HALF) - erf(a * _ROOT_HALF)) / 2)
    return where(b > -1, central, log_ndtr(b) + log_complement(log_ndtr(a) - log_ndtr(b)))


def _inverse_log_ndtr(y: Array) -> Array:
    """For the lower half. Where `exp(y)` underflows, Newton's steps start from the asymptote."""
    z = -sqrt(-2 * y - log(-4 * pi * y))
    for _ in range(2):
        z = z - (log_ndtr(z) - y) * erfcx(-z * _ROOT_HALF) * math.sqrt(pi / 2)
    return where(y < -700, z, special.ndtri(exp(y)))


def _truncnorm_quantile(log_below: Array, log_above: Array, a: Array, b: Array) -> Array:
    mass = _log_between(a, b)
    lower, upper = logaddexp(log_ndtr(a), log_below + mass), logaddexp(log_ndtr(-b), log_above + mass)
    return where(lower < upper, 1, -1) * _inverse_log_ndtr(where(lower < upper, lower, upper))


def _truncnorm_moments(a: Array, b: Array) -> tuple[Array, Array]:
    at_a, at_b = (exp(log_bell(end) - _log_between(a, b)) for end in (a, b))
    mean = at_a - at_b
    return mean, 1 + where(a == -inf, 0, (a - mean) * at_a) - where(b == inf, 0, (b - mean) * at_b)


truncnorm = Continuous(
    "truncnorm",
    "a, b",
    valid=lambda a, b: a < b,
    support=lambda a, b: (a, b),
    density=lambda z, a, b: log_bell(z) - _log_between(a, b),
    tails=from_logarithms(
        lambda z, a, b: [_log_between(*part) - _log_between(a, b) for part in ((a, z), (z, b))]
    )._replace(
        ppf=lambda q, a, b: _truncnorm_quantile(log(q), log1p(-q), a, b),
        isf=lambda q, a, b: _truncnorm_quantile(log1p(-q), log(q), a, b),
    ),
    mean=lambda a, b: _truncnorm_moments(a, b)[0],
    var=lambda a, b: _truncnorm_moments(a, b)[1],
)


def _invgauss_tails(z: Array, mu: Array) -> tuple[Array, ...]:
    """`ndtr(u) + exp(2 / mu) * ndtr(-v)` and its complement. As `v**2 - u**2 == 4 / mu`, the exponentials cancel."""
    u, v = (z / mu - 1) / sqrt(z), (z / mu + 1) / sqrt(z)
    second = erfcx(v * _ROOT_HALF)
    return tuple(log_ndtr(side * u) + log1p(side * second / erfcx(-side * u * _ROOT_HALF)) for side in (1, -1))


invgauss = Continuous(
    "invgauss",
    "mu",
    support=(0.0, inf),
    open=True,
    density=lambda z, mu: -1.5 * log(z) - 0.5 * (z / mu - 1) ** 2 / z - LOG_ROOT_2PI,
    tails=from_logarithms(_invgauss_tails),
    mean=lambda mu: mu,
    var=lambda mu: mu**3,
)


@functools.cache
def _gauss_rule() -> Any:
    from scipy.special import roots_sh_legendre

    return roots_sh_legendre(40)


def _log_mean(log_density: Formula, end: Array, width: Array, shape: Array) -> Array:
    """Of a density over the `width` before the `end`, to which it rises smoothly. By Gauss's rule."""
    nodes, weights = _gauss_rule()
    peak: Array = log_density(end, shape).detach()
    heights = exp(log_density(end[..., None] - width[..., None] * nodes, shape[..., None]) - peak[..., None])
    return peak + log((heights * weights).sum(-1))


def _skewnorm_density(z: Array, a: Array) -> Array:
    return LOG_2 + log_bell(z) + log_ndtr(a * z)


def _skewnorm_tails(z: Array, a: Array) -> tuple[Array, Array]:
    """Both follow from the thin tail beyond `abs(z)`, since the densities for `a` and `-a` sum to twice the normal."""
    x, skew = size(z), size(a)
    curvature = 1 + 2 / pi * skew * skew  # the logarithm has at least this, and this slope
    slope = x * curvature + skew * math.sqrt(2 / pi)
    width = (2 * _DEPTH / (slope + sqrt(slope * slope + 2 * _DEPTH * curvature))).detach()
    thin = log(width) + _log_mean(_skewnorm_density, -x, width, skew)
    thick = (both := LOG_2 + log_ndtr(-x)) + log1p(-exp(thin - both))
    is_thin = (z < 0) != (a < 0)
    beyond, rest = where(is_thin, thin, thick), where(is_thin, log1p(-exp(thin)), log(erf(x * _ROOT_HALF) + exp(thin)))
    return where(z < 0, beyond, rest), where(z < 0, rest, beyond)


skewnorm = Continuous(
    "skewnorm",
    "a",
    valid=xp.isfinite,
    density=_skewnorm_density,
    tails=from_logarithms(_skewnorm_tails),
    mean=lambda a: math.sqrt(2 / pi) * a / sqrt(1 + a * a),
    var=lambda a: 1 - 2 / pi * a * a / (1 + a * a),
)


def _vonmises_density(z: Array, kappa: Array) -> Array:
    scaled = where(kappa < 1, special.i0(kappa) * exp(-kappa), special.i0e(kappa))  # `i0e` has a kink at 0
    return -2 * kappa * xp.sin(z / 2) ** 2 - log(2 * pi * scaled)


def _vonmises_cdf(z: Array, kappa: Array, logarithm: bool = False) -> Array:
    """As in SciPy it is 0 at `-pi`, and gains 1 with each turn."""
    turns = xp.rint(z / (2 * pi))
    angle = z - 2 * pi * turns
    end = -size(angle)
    start = -2 * xp.arcsin(sqrt(xp.minimum(xp.sin(end / 2) ** 2 + _DEPTH / 2 / kappa, 1))).detach()
    if not logarithm:  # the width may be 0, where its logarithm has no slope to give
        tail = (end - start) * exp(_log_mean(_vonmises_density, end, end - start, kappa))
        return turns + where(angle < 0, tail, 1 - tail)
    log_tail = log(end - start) + _log_mean(_vonmises_density, end, end - start, kappa)
    return where(turns == 0, where(angle < 0, log_tail, log1p(-exp(log_tail))), log(_vonmises_cdf(z, kappa)))


vonmises = Continuous(
    "vonmises",
    "kappa",
    valid=lambda kappa: kappa >= 0,
    density=_vonmises_density,
    tails=symmetric(_vonmises_cdf, functools.partial(_vonmises_cdf, logarithm=True), None),
    mean=lambda kappa: 0.0,
    var=None,
)
