"""Higher derivatives of a smooth function that is pieced together with `abs`, such as `cosh(abs(x))`, at the join.

The slope of `abs` at 0 is the mean of its two slopes, which is 0. But a second derivative needs the mean of their
squares, which is 1. So while one is being taken, an elementwise function of `abs(x)` is also computed from `x` and from
`-x`, and at 0 is the mean of those two. Its value and its slope are the same, and all its higher derivatives are right.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from pullback.core.trace import thread
from pullback.core.types import Value, is_complex, is_float
from pullback.numpy import squares
from pullback.primitives import contraction
from pullback.primitives import elementwise as ops
from pullback.primitives.corners import may_have_zeros, may_vary
from pullback.primitives.kinds import Rule
from pullback.primitives.shape import broadcast_to, full
from pullback.transforms.autodiff.forward import jvp_flat

_MAX_STEPS = 10  # each costs about four times its plain work


class _Sides(NamedTuple):
    """What a value would be if, at the join, `abs(operand)` were `operand`, and if it were `-operand`."""

    operand: Value
    at_join: Value
    right: Value
    left: Value
    steps: int = 0


SIDES: dict[int, tuple[_Sides, object]] = {}  # by the id of a tracer, for as long as that lives


def _remember(value: Value, sides: _Sides) -> None:
    SIDES[id(value)] = sides, weakref.ref(value, functools.partial(SIDES.pop, id(value)))


def _is_real_variable(x: Value) -> bool:
    return may_vary(x) and is_float(x.dtype) and not is_complex(x.dtype)


def absolute(x: Value) -> Value:
    length = squares.absolute(x)
    if thread.scope and thread.scope.order > 1 and _is_real_variable(x) and may_have_zeros(x):
        at_join = ops.equal(x, 0)
        right, left = (ops.where(at_join, side, length) for side in (ops.add(x, 0), ops.subtract(0, x)))  # not -0.0
        _remember(length, _Sides(x, at_join, right, left))
    return length


def rearranged(result: Value, x: Value, move: Rule) -> Value:
    """Gives back `result`, which is `move(x)`, for a rule that only picks or reorders elements."""
    if id(x) in SIDES and result is not x and may_vary(result):
        sides = SIDES[id(x)][0]
        parts = (sides.operand, sides.at_join, sides.right, sides.left)
        operand, at_join, right, left = (move(broadcast_to(part, x.shape)) for part in parts)
        _remember(result, _Sides(operand, at_join, right, left, sides.steps))
    return result


def contract(x: Value, y: Value, labels: contraction.Labels) -> Value:
    """A sum of products. It is linear in each factor, so the sides matter only if both have them."""
    if id(x) not in SIDES or id(y) not in SIDES or SIDES[id(x)][0].operand is not SIDES[id(y)][0].operand:
        return contraction.contract(x, y, labels=labels)
    factors = [(SIDES[id(factor)][0], factor) for factor in (x, y)]
    right = contraction.contract(*(ops.where(s.at_join, s.right, plain) for s, plain in factors), labels=labels)
    left = contraction.contract(*(ops.where(s.at_join, s.left, plain) for s, plain in factors), labels=labels)
    return ops.add(ops.multiply(right, 0.5), ops.multiply(left, 0.5))


def _has_finite_slope(rule: Rule, args: Sequence[Value], moving: Sequence[bool]) -> Value:
    """Where it has not, as for `sqrt(abs(x))`, the two sides would give NaN in place of the zero rule's 0.

    None if the rule has no derivative at all.
    """
    ones = [full(x.shape, 1, x.dtype) if moves else None for x, moves in zip(args, moving, strict=True)]
    _, (slope,) = jvp_flat(lambda *values: [rule(*values)], list(map(ops.stop_gradient, args)), ones)
    return None if slope is None else ops.less(ops.absolute(slope), math.inf)


def apply(rule: Rule, *args: Value) -> Value:
    """`rule(*args)`, for an elementwise rule. Of several different `abs` among the operands, it follows the first."""
    plain = rule(*args)
    if not SIDES:
        return plain
    known = [SIDES[id(x)][0] if id(x) in SIDES else None for x in args]
    first = next(filter(None, known), None)
    if first is None or first.steps >= _MAX_STEPS or not _is_real_variable(plain):
        return plain
    known = [sides if sides and sides.operand is first.operand else None for sides in known]
    if (finite := _has_finite_slope(rule, args, list(map(bool, known)))) is None:
        return plain
    right = rule(*(sides.right if sides else x for sides, x in zip(known, args, strict=True)))
    left = rule(*(sides.left if sides else x for sides, x in zip(known, args, strict=True)))
    at_join = functools.reduce(ops.bitwise_and, [sides.at_join for sides in known if sides], finite)
    joined = ops.where(at_join, ops.add(ops.multiply(right, 0.5), ops.multiply(left, 0.5)), plain)
    _remember(joined, _Sides(first.operand, at_join, right, left, 1 + max(sides.steps for sides in known if sides)))
    return squares.like(joined, plain)
