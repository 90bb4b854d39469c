"""Squares of `abs`, `sqrt`, `hypot` and norms, which are smooth at zero though their factors are not.

A traced root remembers what it is the root of, and so does a multiple of it. Where a product of two that come from the
same root is zero, it is computed from that square instead. Its value is the same, and all its derivatives are right.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pullback.core.trace import Tracer
from pullback.core.types import DType, Value, is_complex, is_float
from pullback.primitives import elementary
from pullback.primitives import elementwise as ops
from pullback.primitives.complex_numbers import magnitude, squared_magnitude
from pullback.primitives.corners import may_have_zeros, may_vary, stirred, with_corner_at_zero
from pullback.primitives.kinds import Rule

_MAX_FACTORS = 4  # a long chain of products would keep all its factors alive


class Origin(NamedTuple):
    """The call that made a root. Two calls may be the same, as in `norm(x) * norm(x)`."""

    function: str
    operands: Sequence[Value]
    settings: object = None

    def is_same(self, other: Origin) -> bool:
        alike = (self.function, self.settings) == (other.function, other.settings)
        return alike and all(map(operator.is_, self.operands, other.operands))


class _Root(NamedTuple):
    origin: Origin
    square: Callable[[], Value]
    factors: tuple[tuple[Rule, Value], ...] = ()  # what the root has since been multiplied or divided by


ROOTS: dict[int, tuple[_Root, object]] = {}  # by the id of a tracer, for as long as that lives


def _remember(value: Value, root: _Root) -> Value:
    if may_vary(value):
        ROOTS[id(value)] = root, weakref.ref(value, functools.partial(ROOTS.pop, id(value)))
    return value


def _matters(root: Value) -> bool:
    """Whether a derivative may meet a zero in it. Most eager code has none, and pays only for this look."""
    return isinstance(root, Tracer) and may_have_zeros(root) and is_float(root.dtype) and not is_complex(root.dtype)


def _root(value: Value) -> _Root | None:
    return ROOTS[id(value)][0] if id(value) in ROOTS else None


def as_root(value: Value, origin: Origin, square: Callable[[], Value]) -> Value:
    """Gives back `value`, whose square is the smooth function `square()`."""
    return _remember(value, _Root(origin, square)) if _matters(value) else value


def like(value: Value, original: Value) -> Value:
    """Gives back `value`, which stands for `original` and so is a root if that is."""
    root = _root(original)
    return _remember(value, root) if root and value is not original else value


def cast(x: Value, dtype: DType) -> Value:
    return like(ops.cast(x, dtype), x)


def _scaled(result: Value, root: _Root | None, rule: Rule, factor: Value) -> Value:
    if root is None or len(root.factors) == _MAX_FACTORS:
        return result
    return _remember(result, root._replace(factors=(*root.factors, (rule, factor))))


def _smooth(plain: Value, at_zero: Value, square: Value, factors: tuple[tuple[Rule, Value], ...]) -> Value:
    square = ops.cast(square, plain.dtype)
    for rule, factor in factors:
        square = rule(square, ops.cast(factor, plain.dtype))
    return ops.where(at_zero, square, plain)


def multiply(x: Value, y: Value) -> Value:
    product, left, right = ops.multiply(x, y), _root(x), _root(y)
    if not (left and right and left.origin.is_same(right.origin)):
        return _scaled(product, left, ops.scale, y) if left else _scaled(product, right, ops.scale, x)
    at_zero = ops.bitwise_and(ops.equal(x, 0), ops.equal(product, 0))
    return _smooth(product, at_zero, left.square(), left.factors + right.factors)


def divide(x: Value, y: Value) -> Value:
    return _scaled(ops.divide(x, y), _root(x), ops.divide, y)


def power(x: Value, y: Value) -> Value:
    result, root = ops.power(x, y), _root(x)
    if root is None:
        return result
    at_zero = ops.bitwise_and(ops.equal(x, 0), ops.equal(y, 2))
    return _smooth(result, at_zero, root.square(), root.factors * 2)


def squared(x: Value) -> Value:
    """The square of the absolute value."""
    return squared_magnitude(x) if is_complex(x.dtype) else multiply(x, x)


def sqrt(x: Value) -> Value:
    root = elementary.sqrt(x)
    return _remember(root, _Root(Origin("sqrt", [x]), lambda: x)) if _matters(root) else root


def absolute(x: Value) -> Value:
    length = with_corner_at_zero(magnitude(x), lambda: stirred(x)) if is_complex(x.dtype) else ops.absolute(x)
    return _remember(length, _Root(Origin("abs", [x]), lambda: squared(x))) if _matters(length) else length


def hypot(x: Value, y: Value) -> Value:
    length = with_corner_at_zero(elementary.hypot(x, y), lambda: ops.add(stirred(x), stirred(y, seed=0.25)))
    return as_root(length, Origin("hypot", [x, y]), lambda: ops.add(squared(x), squared(y)))
