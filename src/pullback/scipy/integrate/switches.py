"""What a right-hand side that branches adds to the derivatives of the solution.

If the rates jump where the state passes a threshold, or at a time that is a parameter, then moving that moment moves
the whole solution after it. No derivative of a step sees this, since a comparison has none. So `levels` finds each
*switch*, with its level and its gap.

Error control makes a step across a switch short. After it, the state gets a *shift*: zero, with the derivatives of
following the old rates up to the moved moment, and the new ones back. The orders that this cannot give are NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pullback.core.program import Program
from pullback.core.sequences import partition
from pullback.core.types import FLOAT64, Value, finfo, type_of
from pullback.primitives import elementwise as ops
from pullback.primitives.elementwise import absolute, bitwise_and, bitwise_or, cast, less, stop_gradient, where
from pullback.primitives.indexing import gather
from pullback.primitives.reduction import argmax
from pullback.primitives.shape import full, reduce_sum
from pullback.scipy.integrate.levels import has_switches, has_unknown_mark, watched
from pullback.scipy.integrate.values import displacement, finite_or_zero, nan_slope, root_in_time, row, rows_of
from pullback.transforms.autodiff.forward import jvp_flat, or_zeros
from pullback.transforms.batching import batch_flat, with_lanes
from pullback.transforms.control_flow.loop import Values, run_loop

_HALVINGS = 40  # of a step, to find a switch
_NUDGED = 4096  # elements of an operand, beyond which it is taken for a table and not for thresholds
_NODES, _WEIGHTS = np.array([0, 1, 1, 2]) / 2, np.array([1, 2, 2, 1]) / 6  # of the classical Runge-Kutta method
_PAST_THE_FLOW = 5  # the lowest order of derivative that this method gets wrong
_JUMP, _KINK, _BEND = 1, 2, 3  # the lowest order of the solution's derivatives that such a switch changes
_NO_ORDER = np.int64(_PAST_THE_FLOW + 1)


class _Point(NamedTuple):
    t: Value
    y: Value
    operands: Values

    def flat(self) -> Values:
        return [self.t, *self.operands, self.y]


def _anywhere(flags: Value) -> Value:
    return reduce_sum(flags, axes=(0,))


def _differ(a: Value, b: Value) -> Value:
    return _anywhere(ops.not_equal(a, b))


def _is_real(x: Value) -> bool:
    return x.dtype.kind == "f" and not type_of(x).stacked


def _on_the_way(start: _Point, size: Value, change: Value, fraction: Value) -> _Point:
    """A way through a step. It bends irregularly, so that thresholds which coincide are met one at a time."""
    random, bend = np.random.default_rng(0), ops.maximum(fraction * (1 - fraction), 0)

    def wobble(x: Value) -> Value:
        return cast(bend, x.dtype) * random.uniform(-1, 1, x.shape).astype(x.dtype)

    y = start.y + change * (cast(fraction, change.dtype) + wobble(change))

    def nudged(x: Value) -> Value:
        share = ops.minimum(absolute(size) / (absolute(start.t) + absolute(size)), math.sqrt(finfo(x.dtype).eps))
        return x + x * wobble(x) * cast(finite_or_zero(share), x.dtype)

    operands = [nudged(x) if _is_real(x) and math.prod(x.shape) <= _NUDGED else x for x in start.operands]
    return _Point(start.t + fraction * size, y, operands)


def _margins(start: _Point, size: Value) -> tuple[Value, Value]:
    """As fractions of a step: about the rounding of a point in it, and the furthest that one can move with no harm."""
    eps, age = float(finfo(start.y.dtype).eps), finite_or_zero(absolute(start.t / size))
    return ops.maximum(16 * eps * age, 2.0**-_HALVINGS), ops.maximum(eps**0.7 * age, eps**0.5 / 4)


def _along(function: Callable[[_Point], Value], at: _Point, dt: Value, dy: Value) -> Value:
    """Its derivative in that direction."""
    (value,), (change,) = jvp_flat(lambda t, y: [function(_Point(t, y, at.operands))], [at.t, at.y], [dt, dy])
    return or_zeros(change, value)


def _nan_from(order: Value, values: Values) -> Value:
    """Zero, whose derivatives by the values are NaN from that order on. Irregular weights keep them from cancelling."""
    random, total = np.random.default_rng(0), np.float64(0)
    for x in filter(_is_real, values):
        weighted = displacement(cast(x, FLOAT64)) * random.uniform(1, 2, x.shape)
        total = total + reduce_sum(weighted, axes=tuple(range(x.ndim)))
    return sum(nan_slope(total, ops.equal(order, k), k) for k in (_JUMP, _KINK, _BEND, _PAST_THE_FLOW))


class Switches:
    """Of `rates(t, *operands, y)`, which must have no effects."""

    def __init__(self, rates: Program) -> None:
        self._rates, moving = rates, rates.dependents(rates.inputs[1:])
        self.can_move = any(has_switches(op) and not moving.isdisjoint(op.inputs) for op in rates.ops)
        self._has_unknown_marks = any(map(has_unknown_mark, rates.walk()))

    def _levels(self, at: _Point) -> Value:
        return finite_or_zero(self._part(-2)(*at.flat())[0])

    def _part(self, position: int) -> Program:
        whole = watched(self._rates)
        return whole.derive(position, lambda: whole.extract(whole.inputs, [whole.outputs[position]]))

    def _flow(self, at: _Point, delay: Value) -> Value:
        """The change of the state over a `delay` whose value is 0. Four orders of its derivatives are exact."""

        def stage(_: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
            (slope, total), (node, weight) = carry, entries
            (slope,) = self._rates(at.t + node * delay, *at.operands, at.y + cast(node * delay, slope.dtype) * slope)
            return np.True_, [slope, total + cast(weight * delay, slope.dtype) * slope], []

        start = [full(at.y.shape, 0, at.y.dtype)] * 2
        return run_loop(stage, np.int64(len(_NODES)), start, [_NODES, _WEIGHTS], len(_NODES)).carry[1]

    def _mark(self, which: Value, at: _Point) -> Value:
        return gather(self._part(-1)(*at.flat())[0], which)

    def _delay(self, which: Value, before: _Point, after: _Point) -> Value:
        """Zero, with the derivatives of the time that it takes until the gap has its present value again."""

        def gap(delay: Value, given: Sequence[Value]) -> Value:
            (which,), *both = partition(given, 1, len(before.flat()))
            sides = [_Point(t, y, operands) for t, *operands, y in both]
            moved = self._flow(sides[0], delay)
            old, new = (self._mark(which, _Point(t + delay, y + moved, operands)) for t, y, operands in sides)
            return old - new

        return root_in_time(gap, lambda *given: [np.float64(0)], [which, *before.flat(), *after.flat()])

    def _kinks(self, old: _Point, new: _Point, size: Value, change: Value) -> Value:
        """Whether the slope of the rates along the step differs on the two sides."""
        a, b = (_along(lambda at: self._rates(*at.flat())[0], side, size, change) for side in (old, new))
        return _anywhere(less(float(finfo(a.dtype).eps) ** 0.4 * (absolute(a) + absolute(b)), absolute(a - b)))

    def _across(self, before: _Point, after: _Point, size: Value, change: Value, spread: Value) -> Values:
        """The shift between points on either side of a switch, the order that feels it, and the first that is wrong.

        The other arguments are the changes of the time, of the state and of the rates over the whole step.
        """
        old, new = (
            _Point(stop_gradient(t), stop_gradient(y), list(map(stop_gradient, p))) for t, y, p in (before, after)
        )
        which = argmax(cast(ops.not_equal(self._levels(old), self._levels(new)), FLOAT64), axis=0)
        (f,), (g,) = self._rates(*old.flat()), self._rates(*new.flat())
        noise = math.sqrt(finfo(f.dtype).eps) * absolute(f)
        jumps = _anywhere(less(0.1 * absolute(spread) + noise, absolute(f - g)))

        # How the mark of each side changes over the step: with the old rates, with the new ones, and in fact.
        mark, ways = functools.partial(self._mark, which), rows_of([x * cast(size, f.dtype) for x in (f, g)] + [change])
        changes = lambda way: [_along(mark, side, size, way) for side in (old, new)]
        of_old, of_new = with_lanes(*batch_flat(changes, [ways], [True]), 3)
        closing, opening, in_fact = (row(of_old - of_new, k) for k in range(3))
        is_crossed = less(1e-6 * absolute(in_fact) + 1e-9 * absolute(row(of_old, 0)), absolute(closing))

        delay = where(bitwise_or(jumps, is_crossed), self._delay(which, before, after), 0)  # a kink may be only touched
        first = self._flow(before, delay)
        second = self._flow(_Point(after.t + delay, after.y + first, after.operands), -delay)
        kinks = self._kinks(old, new, size, change) if self._has_unknown_marks else np.True_
        felt = where(jumps, np.int64(_JUMP), where(kinks, np.int64(_KINK), _BEND))
        slides, is_unknown = bitwise_and(jumps, less(closing * opening, 0)), ops.not_equal(mark(old), mark(old))
        return [first + second, felt, where(bitwise_or(slides, is_unknown), felt, _PAST_THE_FLOW)]

    def approached(self, curve: Callable[[Value], Value], start: Value, t: Value, operands: Values) -> Value:
        """`curve(t)`, on a step from `start`. At a switch, its derivatives by `t` are those of the rates before it.

        An event often lies there, and the polynomial of a step across a switch has the slope of neither side.
        """
        y, fixed, elapsed = curve(t), stop_gradient(t), stop_gradient(t - start)
        margin = float(finfo(y.dtype).eps) ** 0.75 * ops.maximum(absolute(fixed), absolute(elapsed))
        margin = ops.sign(elapsed) * ops.minimum(margin, absolute(elapsed))
        before, after = (_Point(time, curve(time), operands) for time in (fixed - margin, fixed + margin))
        arriving = stop_gradient(y) + displacement(before.y) + self._flow(before, t - fixed)
        return where(_differ(self._levels(before), self._levels(after)), arriving, y)

    def _bracket(self, start: _Point, size: Value, change: Value, passed: Value, levels: Value, final: Value) -> Values:
        """Fractions of the way through a step, around a switch after `passed` at which the `levels` end.

        They are as far from it as they may be without meeting another, and so may lie outside the step. Close to it
        the side is in doubt, since each compiled copy of the rates rounds in its own manner.
        """

        def levels_at(fraction: Value) -> Value:
            return self._levels(_on_the_way(start, size, change, fraction))

        def halve(_: Value, bracket: Values, entries: Values) -> tuple[Value, Values, Values]:
            low, high, beyond = bracket
            found = levels_at(middle := (low + high) / 2)
            is_past = _differ(found, levels)
            return np.True_, list(map(where, [is_past] * 3, [low, middle, found], [middle, high, beyond])), []

        low, high, beyond = run_loop(halve, np.int64(_HALVINGS), [passed, np.float64(1), final], [], _HALVINGS).carry
        least, most = _margins(start, size)

        def narrow(_: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
            margin = carry[0] / 4
            below, above = low - margin, high + margin
            found = levels_at(above)
            expected = where(ops.equal(beyond, levels), levels, found)
            meets = bitwise_or(_differ(levels_at(below), levels), _differ(found, expected))
            meets = bitwise_or(meets, bitwise_and(ops.less_equal(1, above), _differ(found, final)))
            inside = ops.maximum(below, passed), ops.minimum(above, 1)
            ends = map(where, [meets] * 2, inside, (below, above))
            return bitwise_and(meets, less(least, margin)), [margin, *ends], []

        return run_loop(narrow, np.True_, [4 * most, low, high], [], None).carry[1:]

    def shifted(self, start: Value, end: Value, y: Value, y_end: Value, operands: Values) -> Value:
        """`y_end`, with the derivatives that it owes to the switches in a step from `y`."""
        if not self.can_move:
            return y_end
        size, change = stop_gradient(end - start), stop_gradient(y_end - y)
        fixed = list(map(stop_gradient, operands))
        first, last = (_Point(stop_gradient(t), stop_gradient(x), fixed) for t, x in ((start, y), (end, y_end)))
        initial, final = self._levels(first), self._levels(last)

        def next_switch(index: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
            passed, levels, shift, first_felt, first_wrong = carry
            low, high = self._bracket(first, size, change, passed, levels, final)
            before, after = (_on_the_way(_Point(start, y + shift, operands), size, change, x) for x in (low, high))
            is_end = ops.equal(high, 1)  # there, rounding must not leave the point on the old side
            rounding = stop_gradient(where(is_end, last.t - after.t, 0)), where(is_end, last.y - after.y, 0)
            after = _Point(after.t + rounding[0], after.y + stop_gradient(rounding[1]), after.operands)
            spread = self._rates(*last.flat())[0] - self._rates(*first.flat())[0]
            more, felt, wrong = self._across(before, after, size, change, spread)
            levels = where(less(high, 1), self._levels(_on_the_way(first, size, change, high)), final)
            orders = ops.minimum(first_felt, felt), ops.minimum(first_wrong, wrong)
            return bitwise_and(_differ(levels, final), less(index, most)), [high, levels, shift + more, *orders], []

        most = 16 + 4 * final.shape[0]
        carry = [np.float64(0), initial, full(y.shape, 0, y.dtype), _NO_ORDER, _NO_ORDER]
        _, levels, shift, first_felt, first_wrong = run_loop(
            next_switch, _differ(initial, final), carry, [], None
        ).carry
        first_wrong = where(_differ(levels, final), first_felt, first_wrong)  # there were too many to follow
        return y_end + shift + cast(_nan_from(first_wrong, [y, *operands]), y.dtype)
