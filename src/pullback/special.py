"""Special functions, under SciPy's names. Floats keep their dtype; integers and booleans become float64.

Where a formula has several pieces, each is the whole smooth function, so derivatives of any order are right at the
joins. The zero rule keeps whatever the other pieces make of an argument out of the derivative.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.lengths import Varying, any_length
from pullback.core.trace import thread
from pullback.core.types import FLOAT64, Value, accumulator, is_float
from pullback.numpy import kinks
from pullback.numpy.arguments import Integers, broadcast_shapes, integer, to_axes
from pullback.numpy.promotion import floating, promoted
from pullback.numpy.reductions import logsumexp
from pullback.primitives import activations, elementary, special
from pullback.primitives import elementwise as ops
from pullback.primitives.bessel import bessel
from pullback.primitives.complex_numbers import require_real
from pullback.primitives.elementary import exp, expm1, log1p, polynomial
from pullback.primitives.elementwise import absolute, bitwise_and, cast, equal, less, log, scale, where
from pullback.primitives.kinds import Rule
from pullback.primitives.shape import reduce_sum, reshape_to
from pullback.primitives.special import BERNOULLI, FAR, STIRLING, far_erfcx, lgamma, log_erfc
from pullback.transforms.fusion import fuse

# fmt: off
__all__ = [
    "beta", "betaln", "digamma", "entr", "erf", "erfc", "erfcinv", "erfcx", "erfinv", "expit", "exprel", "gamma",
    "gammaln", "gammasgn", "j0", "j1", "log_expit", "log_ndtr", "log_softmax", "logit", "logsumexp", "multigammaln",
    "ndtr", "ndtri", "polygamma", "psi", "rel_entr", "softmax", "softplus", "xlog1py", "xlogy",
]
# fmt: on

_MAX_ORDER = 100  # a little higher, the coefficients of polygamma overflow


def _apply(rule: Rule, *operands: ArrayLike, wide: bool = False) -> Array:
    """Rounds to float16 only at the end. A `wide` rule magnifies its own rounding errors, so it runs in float64."""
    values, weak = promoted(*operands)
    require_real(values[0])
    if len(values) > 1 and not any(isinstance(x, Varying) for x in values):
        broadcast_shapes(rule.__name__.strip("_"), *(x.shape for x in values))
    dtype = values[0].dtype if is_float(values[0].dtype) else FLOAT64
    rule = thread.watch.seeing(rule) if thread.watch else rule
    with np.errstate(all="ignore"):
        result = rule(*(cast(x, FLOAT64 if wide else accumulator(dtype)) for x in values))
    return Array(cast(result, dtype), weak)


def _direct(primitive: Rule, x: ArrayLike, **params: Any) -> Array:
    value, weak = floating(x)
    return Array(kinks.apply(lambda x: primitive(x, **params), value), weak)


def erf(x: ArrayLike, /) -> Array:
    """The error function."""
    return _direct(elementary.erf, x)


def erfc(x: ArrayLike, /) -> Array:
    """`1 - erf(x)`, accurate for large `x`."""
    return _direct(elementary.erfc, x)


def erfcx(x: ArrayLike, /) -> Array:
    """`exp(x**2) * erfc(x)`, without overflow on the way."""
    return _apply(lambda x: where(less(x, FAR), exp(x * x) * elementary.erfc(x), far_erfcx(x)), x, wide=True)


def erfinv(y: ArrayLike, /) -> Array:
    """The inverse of `erf`."""
    return _direct(special.erfinv, y)


def erfcinv(y: ArrayLike, /) -> Array:
    """The inverse of `erfc`."""
    return _direct(special.erfcinv, y)


def ndtr(x: ArrayLike, /) -> Array:
    """The distribution function of the standard normal distribution."""
    return _apply(lambda x: 0.5 * elementary.erfc(x * -math.sqrt(0.5)), x, wide=True)


def _log_ndtr(x: Value) -> Value:
    z = x * math.sqrt(0.5)
    return where(less(x, 0), log_erfc(-z) - math.log(2), log1p(-0.5 * elementary.erfc(z)))


def log_ndtr(x: ArrayLike, /) -> Array:
    """`log(ndtr(x))`, accurate in both tails."""
    return _apply(_log_ndtr, x, wide=True)


def ndtri(p: ArrayLike, /) -> Array:
    """The inverse of `ndtr`: the quantiles of the standard normal distribution."""
    return _apply(lambda p: 0 - math.sqrt(2) * special.erfcinv(2 * p), p)


def gammaln(x: ArrayLike, /) -> Array:
    """The logarithm of the absolute value of the gamma function."""
    return _direct(lgamma, x)


def _gammasgn(x: Value) -> Value:
    whole = ops.floor(x)
    below = where(equal(x, whole), math.nan, 1 - 2 * (whole - 2 * ops.floor(0.5 * whole)))
    return ops.stop_gradient(where(less(x, 0), below, ops.sign(where(equal(x, 0), 1 / x, x))))


def gammasgn(x: ArrayLike, /) -> Array:
    """The sign of the gamma function, or NaN at a negative integer."""
    return _apply(_gammasgn, x)


def gamma(x: ArrayLike, /) -> Array:
    """The gamma function, by way of `gammaln`: so `gamma(n + 1)` is `n!` only up to rounding."""
    return _apply(lambda x: _gammasgn(x) * exp(lgamma(x)), x, wide=True)


def digamma(x: ArrayLike, /) -> Array:
    """The derivative of `gammaln`."""
    return _direct(special.polygamma, x, order=0)


psi = digamma


def polygamma(n: int, x: ArrayLike) -> Array:
    """Derivative `n` of `digamma`, for one Python integer `n`."""
    order = integer(n, "the order of polygamma")
    if not 0 <= order <= _MAX_ORDER:
        raise error(ValueError, f"polygamma has no order {order}", f"Orders run from 0 to {_MAX_ORDER}.")
    return _direct(special.polygamma, x, order=order)


def multigammaln(a: ArrayLike, d: int) -> Array:
    """The logarithm of the gamma function of `d` dimensions, or NaN unless `a > (d - 1) / 2`."""
    d = integer(d, "d")

    def rule(a: Value) -> Value:
        terms = lgamma(reshape_to(a, (*a.shape, 1)) - np.arange(d) / 2)
        total = reduce_sum(terms, axes=(a.ndim,)) + d * (d - 1) / 4 * math.log(math.pi)
        return where(less((d - 1) / 2, a), total, math.nan)

    return _apply(rule, a, wide=True)


def _stirling_remainder(x: Value) -> Value:
    r = 1 / x
    return r * polynomial([b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)], r * r)


def _betaln(x: Value, y: Value) -> Value:
    """When one is large, the leading terms of Stirling's series for it and for the sum are cancelled by hand."""
    a, b = where(less(x, y), x, y), where(less(x, y), y, x)
    gap = a - (b - 0.5) * log1p(a / b) - a * log(a + b) + (_stirling_remainder(b) - _stirling_remainder(a + b))
    gap = where(equal(b, math.inf), -b, gap)
    return lgamma(a) + where(bitwise_and(less(0, a), less(STIRLING, b)), gap, lgamma(b) - lgamma(a + b))


def betaln(a: ArrayLike, b: ArrayLike, /) -> Array:
    """`gammaln(a) + gammaln(b) - gammaln(a + b)`, accurate also when one is far larger than the other."""
    return _apply(_betaln, a, b, wide=True)


def _beta(a: Value, b: Value) -> Value:
    return scale(_gammasgn(a) * _gammasgn(b) * _gammasgn(a + b), exp(_betaln(a, b)))


def beta(a: ArrayLike, b: ArrayLike, /) -> Array:
    """`gamma(a) * gamma(b) / gamma(a + b)`."""
    return _apply(_beta, a, b, wide=True)


@fuse
def _expit(x: Value) -> Value:
    below = less(x, 0)
    small = exp(where(below, x, -x))
    return where(below, small, 1) / (small + 1)


def expit(x: ArrayLike, /) -> Array:
    """The logistic function `1 / (1 + exp(-x))`, without overflow in either tail."""
    return _apply(_expit, x)


@fuse
def _softplus(x: Value) -> Value:
    below = less(x, 0)
    return where(below, 0, x) + log1p(exp(where(below, x, -x)))


def softplus(x: ArrayLike, /) -> Array:
    """`log(1 + exp(x))`, accurate in both tails."""
    return _apply(_softplus, x)


def log_expit(x: ArrayLike, /) -> Array:
    """`log(expit(x))`, accurate in both tails."""
    return _apply(lambda x: -_softplus(-x), x)


def logit(p: ArrayLike, /) -> Array:
    """`log(p / (1 - p))`, the inverse of `expit`."""
    return _apply(lambda p: where(less(absolute(p - 0.5), 0.25), log1p((2 * p - 1) / (1 - p)), log(p) - log1p(-p)), p)


def _exprel(x: Value) -> Value:
    series = polynomial([1 / math.factorial(k) for k in range(1, 21)], x)
    half = exp(0.5 * x)  # `exp(x)` overflows a little before the quotient does
    far = where(less(x, 40), expm1(x) / x, where(equal(x, math.inf), x, half * (half / x)))
    return where(less(absolute(x), 1), series, far)


def exprel(x: ArrayLike, /) -> Array:
    """`(exp(x) - 1) / x`, which is 1 at 0."""
    return _apply(_exprel, x)


def _weighted(x: Value, logarithm: Value, y: Value) -> Value:
    return where(bitwise_and(equal(x, 0), equal(y, y)), scale(x, logarithm), x * logarithm)


def _xlogy(x: Value, y: Value) -> Value:
    return _weighted(x, log(y), y)


def xlogy(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x * log(y)`, but 0 where `x` is, unless `y` is NaN."""
    return _apply(_xlogy, x, y)


def _xlog1py(x: Value, y: Value) -> Value:
    return _weighted(x, log1p(y), y)


def xlog1py(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x * log1p(y)`, but 0 where `x` is, unless `y` is NaN."""
    return _apply(_xlog1py, x, y)


def entr(x: ArrayLike, /) -> Array:
    """`-x * log(x)`: 0 at 0, and -inf below."""
    return _apply(lambda x: where(less(x, 0), -math.inf, 0 - _xlogy(x, x)), x)


def _rel_entr(x: Value, y: Value) -> Value:
    logarithm = where(less(absolute(x - y), 0.5 * y), log1p((x - y) / y), log(x) - log(y))
    outside = bitwise_and(less(ops.minimum(x, y), 0), equal(x + y, x + y))
    return where(outside, math.inf, _weighted(x, logarithm, y))


def rel_entr(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x * log(x / y)`, whose sum is the Kullback-Leibler divergence: 0 where `x` is, and inf below 0."""
    return _apply(_rel_entr, x, y, wide=True)


def _normalised(rule: Rule, x: ArrayLike, axis: Integers | None) -> Array:
    """Applies `rule(x, axis=...)` over any number of axes."""
    a = Array(floating(x)[0])
    axes = to_axes(axis, a.ndim)
    if len(axes) == 1:
        return _apply(lambda x: rule(x, axis=axes[0]), a) if all(a._read().shape) else a
    moved = xp.moveaxis(a, axes, range(len(axes)))
    lines = _normalised(rule, moved.reshape(xp.size(a, axes), *moved.shape[len(axes) :]), 0)
    return xp.moveaxis(lines.reshape(moved.shape), range(len(axes)), axes).copy()


@any_length
def softmax(x: ArrayLike, axis: Integers | None = None) -> Array:
    """`exp(x)`, scaled to sum to 1 over the axes, by default all. An entry of -inf gives 0, and a row of them NaN."""
    return _normalised(fuse(activations.softmax), x, axis)


@any_length
def log_softmax(x: ArrayLike, axis: Integers | None = None) -> Array:
    """`log(softmax(x, axis))`, without overflow or underflow on the way."""
    return _normalised(fuse(activations.log_softmax), x, axis)


def j0(x: ArrayLike, /) -> Array:
    """The Bessel function of the first kind and order 0."""
    return _direct(bessel, x, order=0)


def j1(x: ArrayLike, /) -> Array:
    """The Bessel function of the first kind and order 1."""
    return -_direct(bessel, x, order=1)
