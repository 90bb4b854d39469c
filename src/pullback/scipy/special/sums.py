"""`logsumexp` with SciPy's weights and signs."""

from __future__ import annotations

import math

from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.types import Value
from pullback.numpy import reductions
from pullback.numpy.arguments import Integers
from pullback.primitives.elementary import exp
from pullback.primitives.elementwise import scale, stop_gradient
from pullback.special import _apply


def _weighted(shifted: Value, weights: Value) -> Value:
    return scale(weights, exp(shifted))


def logsumexp(
    a: ArrayLike, axis: Integers | None = None, b: ArrayLike | None = None, keepdims: bool = False,
    return_sign: bool = False,
) -> Array | tuple[Array, Array]:  # fmt: skip
    """`log(sum(b * exp(a)))`, without overflow. A weight of 0 removes its term, even one that is infinite or NaN.

    A negative sum gives NaN, unless `return_sign` asks for the logarithm of its size, and its sign.
    """
    if b is None and not return_sign:
        return reductions.logsumexp(a, axis, keepdims)
    weights = True if b is None else b
    terms = _apply(lambda a, _: a, a, weights)  # as floats of the dtype that both share
    terms = xp.broadcast_arrays(terms, weights)[0]
    largest = xp.sum if 0 in terms.shape else xp.max
    top = largest(xp.where(xp.equal(weights, 0), -math.inf, terms), axis, keepdims=True)
    # Any constant shift gives the same function, so no derivative need pass through the maximum.
    shift = _apply(stop_gradient, xp.where(xp.isfinite(top), top, 0))
    total = xp.sum(_apply(_weighted, terms - shift, weights), axis, keepdims=True)
    results = xp.log(xp.abs(total) if return_sign else total) + shift, xp.sign(total)
    logarithm, sign = (x if keepdims else xp.squeeze(x, axis) for x in results)
    return (logarithm, sign) if return_sign else logarithm
