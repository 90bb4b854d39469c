"""Special functions, under SciPy's names. Floats keep their dtype; integers and booleans become float64."""

from __future__ import annotations

from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.types import Value
from pullback.numpy.promotion import floating, widened
from pullback.numpy.reductions import logsumexp
from pullback.primitives import elementary
from pullback.primitives.elementwise import add, divide, less, negative, where

__all__ = ["erf", "erfc", "expit", "logsumexp"]


def erf(x: ArrayLike, /) -> Array:
    """The error function."""
    value, weak = floating(x)
    return Array(elementary.erf(value), weak)


def erfc(x: ArrayLike, /) -> Array:
    """`1 - erf(x)`, accurate for large `x`."""
    value, weak = floating(x)
    return Array(elementary.erfc(value), weak)


@widened
def _expit(x: Value) -> Value:
    # Each side is the whole smooth function, so unlike `abs` the split leaves derivatives at 0 right.
    below = less(x, 0)
    small = elementary.exp(where(below, x, negative(x)))
    return divide(where(below, small, 1), add(small, 1))


def expit(x: ArrayLike, /) -> Array:
    """The logistic function `1 / (1 + exp(-x))`, without overflow in either tail."""
    value, weak = floating(x)
    return Array(_expit(value), weak)
