"""What the special functions share. Their rules take and give float64 values."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.lengths import Varying
from pullback.core.types import Value
from pullback.primitives.borrowed import Borrowed
from pullback.primitives.elementary import sin
from pullback.primitives.elementwise import floor, rint, stop_gradient, trunc, where
from pullback.primitives.kinds import Rule
from pullback.primitives.shape import reduce_sum, reshape_to
from pullback.special import _apply
from pullback.transforms.autodiff.forward import jvp_flat, or_zeros


def evaluate(name: str, rule: Rule, *operands: ArrayLike) -> Array:
    """Runs `rule` in float64, and rounds to the operands' dtype."""

    def named(*values: Value) -> Value:
        return rule(*values)

    named.__name__ = name
    return _apply(named, *operands, wide=True)


def slope(rule: Rule, position: int, *args: Value) -> Value:
    """The derivative of an elementwise `rule` by one of its operands."""
    tangents = [np.ones(x.shape) if i == position else None for i, x in enumerate(args)]
    with np.errstate(all="ignore"):
        (out,), (tangent,) = jvp_flat(lambda *xs: [rule(*xs)], args, tangents)
    return or_zeros(tangent, out)


def defined(holds: Value) -> Value:
    """A factor that makes a value and all its derivatives NaN outside a function's domain."""
    return where(holds, np.float64(1), math.nan)


def refuse_order(*_: Value) -> Value:
    """Stands for the partial derivative by an order that must be whole."""
    cause = "a function of a whole order cannot be differentiated by its order"
    raise error(NotImplementedError, cause, "Keep that fixed, or use jv, yv, iv or kv, which take any real order.")


_rounded_order = Borrowed("round", refuse_order)


def whole(n: Value) -> Value:
    """Truncates an order as SciPy does. A derivative by it raises, where that of `trunc` would be zero."""
    return _rounded_order(n + stop_gradient(trunc(n) - n))


def alternating(n: Value) -> Value:
    """`(-1)**n`."""
    return 1 - 2 * (n - 2 * floor(0.5 * n))


def sin_pi(x: Value) -> Value:
    """`sin(pi * x)`, with exact zeros."""
    return alternating(rint(x)) * sin(math.pi * (x - rint(x)))


def by_node(x: Value) -> Value:
    """Adds a last axis, for the nodes of a quadrature or the terms of a series."""
    return Array(x)[..., None]._read() if isinstance(x, Varying) else reshape_to(x, (*x.shape, 1))


def over_nodes(terms: Value) -> Value:
    return Array(terms).sum(-1)._read() if isinstance(terms, Varying) else reduce_sum(terms, axes=(terms.ndim - 1,))
