"""What a right-hand side that branches adds to the derivatives of the solution.

If the rates jump where the state passes a threshold, or at a time that is a parameter, then moving that moment moves
the whole solution after it. No derivative of a step sees this, since a comparison has none. So each operation with a
jump or a kink is a *switch*. It has a *level*, which is constant on either side, and a *mark*, which has another smooth
formula on each side, as a maximum has. The difference of those formulas, the *gap*, has a fixed value wherever the
level changes.

Error control makes a step across a switch short. After it, the state gets a *shift*: zero, with the derivatives of
following the old rates up to the moved moment, and the new ones back. The orders that this cannot give are NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pullback.core.program import Atom, Constant, Op, Program
from pullback.core.sequences import partition
from pullback.core.staging import stage_closed
from pullback.core.types import FLOAT64, Value, finfo, type_of
from pullback.primitives import elementwise as ops
from pullback.primitives.complex_numbers import parts
from pullback.primitives.elementwise import absolute, bitwise_and, bitwise_or, cast, less, stop_gradient, where
from pullback.primitives.indexing import gather
from pullback.primitives.reduction import argmax, argmin
from pullback.primitives.shape import broadcast_to, concatenate, full, kept, reduce_sum, reshape_to
from pullback.primitives.sorting import argsort
from pullback.primitives.windows import tap_axes
from pullback.scipy.integrate.values import displacement, finite_or_zero, nan_slope, root_in_time, row, rows_of
from pullback.transforms.autodiff.forward import jvp_flat, or_zeros
from pullback.transforms.batching import batch_flat, with_lanes
from pullback.transforms.control_flow.branch import branch, run_branch
from pullback.transforms.control_flow.loop import Loop, Values, loop, run_loop

_HALVINGS = 40  # of a step, to find a switch
_NUDGED = 4096  # elements of an operand, beyond which it is taken for a table and not for thresholds
_NODES, _WEIGHTS = np.array([0, 1, 1, 2]) / 2, np.array([1, 2, 2, 1]) / 6  # of the classical Runge-Kutta method
_PAST_THE_FLOW = 5  # the lowest order of derivative that this method gets wrong
_JUMP, _KINK, _BEND = 1, 2, 3  # the lowest order of the solution's derivatives that such a switch changes
_NO_ORDER = np.int64(_PAST_THE_FLOW + 1)

Switch = tuple[Value, Value]  # a level and a mark, which is NaN if it is not known
_UNKNOWN = np.float64(math.nan)


def _threshold(level: Value, x: Value) -> Switch:
    """For a level that changes at fixed values of `x`."""
    return level, stop_gradient(cast(level, x.dtype)) * x


def _at_zero(x: Value) -> Switch:
    return _threshold(less(x, 0), x)


def _in_table(found: Value, table: Value, x: Value, side: str) -> Switch:
    last = table.shape[0] - 1
    below, above = (x - gather(table, ops.minimum(ops.maximum(found - k, 0), last)) for k in (1, 0))
    return _threshold(found, where(less(absolute(below), absolute(above)), below, above))


def _extreme(out: Value, x: Value, axes: tuple[int, ...]) -> Switch:
    """Elements that tie share the derivative, so each set of them has its own level. Whole numbers add exactly."""
    labels = np.random.default_rng(0).integers(1, 2**30, x.shape).astype(FLOAT64)
    return reduce_sum(where(ops.equal(x, reshape_to(out, kept(x.shape, axes))), labels, 0), axes=axes), out


# By the name of a primitive on real numbers: from its result, its operands and its parameters to its switch.
_KINDS: dict[str, Callable[..., Switch]] = {
    "less less_equal": lambda out, a, b: _threshold(out, a - b),
    "sign floor ceil trunc rint convert": lambda out, x, **_: _threshold(out, x),
    "floor_divide remainder": lambda out, a, b: _threshold(ops.floor_divide(a, b), a / b),
    "copysign": lambda out, x, sign: _at_zero(sign),
    "atan2": lambda out, y, x: _at_zero(y),
    "search": _in_table,
    "maximum minimum": lambda out, a, b: (ops.sign(a - b), out),
    "absolute relu": lambda out, x: (ops.sign(x), out),
    "max min": _extreme,
    "window_max": lambda out, x, rank: _extreme(out, x, tap_axes(x, rank)),
    "sort": lambda out, x: (argsort(x), out),
    "argmax argmin argsort": lambda out, x, **_: (out, _UNKNOWN),
}
_BRANCH_CUTS: dict[str, Callable[..., Switch]] = {  # the same, on complex numbers
    "sqrt power log log2 log10 log1p asin acos acosh atanh": lambda out, z, *_: _at_zero(parts(z)[1]),
    "atan asinh": lambda out, z: _at_zero(parts(z)[0]),
}
_SWITCHES = {
    (name, kind): find
    for kind, table in (("f", _KINDS), ("c", _BRANCH_CUTS))
    for names, find in table.items()
    for name in names.split()
}


def _switch_of(op: Op) -> Callable[..., Switch] | None:
    if op.primitive.name == "convert" and op.outputs[0].type.dtype.kind not in "iu":
        return None
    if not op.inputs or any(x.type.stacked or not math.prod(x.type.shape) for x in op.inputs):
        return None
    return _SWITCHES.get((op.primitive.name, op.inputs[0].type.dtype.kind))


def _has_switches(op: Op) -> bool:
    return any(map(_switch_of, Program([], [op], []).walk()))


def _has_unknown_mark(op: Op) -> bool:
    return op.primitive in (argmax, argmin, argsort) or (op.primitive is loop and op.params["length"] is None)


def _joined(switches: Sequence[Switch]) -> Values:
    """A vector of all the levels, and one of the marks."""

    def flat(x: Value, like: Value) -> Value:
        return reshape_to(broadcast_to(cast(x, FLOAT64), like.shape), (math.prod(like.shape),))

    if not switches:
        return [np.zeros(0), np.zeros(0)]
    return [concatenate(*(flat(switch[k], switch[0]) for switch in switches), axis=0) for k in range(2)]


def _watched(program: Program) -> Program:
    """The program, with its levels and its marks as two more results. A cause comes before its effects."""

    def run(*args: Value) -> Values:
        values: dict[Atom, Value] = dict(zip(program.inputs, args, strict=True))
        unstopped: dict[Atom, Value] = {}  # `searchsorted` stops the derivatives that its mark needs
        read = lambda x: x.value if isinstance(x, Constant) else values[x]
        switches: list[Switch] = []
        for op in program.ops:
            operands = list(map(read, op.inputs))
            if op.primitive is stop_gradient:
                unstopped[op.outputs[0]] = operands[0]
            outs = _inside(op, operands) if _has_switches(op) else None
            if outs is None:
                outs = Program(op.inputs, [op], op.outputs)(*operands)  # type: ignore[arg-type]
            else:
                switches.append((outs[-2], outs[-1]))
            if find := _switch_of(op):
                given = map(unstopped.get, op.inputs, operands) if op.primitive.name == "search" else operands
                switches.append(find(outs[0], *given, **op.params))
            values.update(zip(op.outputs, outs, strict=False))
        return [*map(read, program.outputs), *_joined(switches)]

    return program.derive("watched", lambda: stage_closed(run, program.input_types))


def _inside(op: Op, operands: Values) -> Values | None:
    """The results of a call, a branch or a loop, followed by the levels and the marks within it."""
    if (called := op.primitive.called(op.params)) is not None:
        return _watched(called)(*operands)
    if op.primitive is loop:
        return _inside_loop(Loop(**op.params), operands)
    if op.primitive is not branch:
        return None
    sides = [_watched(op.params[name]) for name in ("yes", "no")]

    def take(chosen: int) -> Values:
        *outs, levels, marks = sides[chosen](*operands[1:])
        both: list[Switch] = [(np.zeros(side.output_types[-1].shape),) * 2 for side in sides]
        both[chosen] = levels, marks
        return [*outs, *_joined(both)]

    return run_branch(operands[0], lambda: take(0), lambda: take(1))


def _inside_loop(spec: Loop, operands: Values) -> Values:
    """If the number of trips varies, there is only one level for them all."""
    (trips, invariants, carry, xs), body = spec.operands(operands), _watched(spec.body)

    def trip(index: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
        *outs, levels, marks = body(index, *invariants, *carry[1:], *entries)
        again, following, ys = spec.results(outs)
        total = carry[0] + 1 + reduce_sum(finite_or_zero(levels), axes=(0,))
        return again, [total, *following], [*ys, levels, marks]

    count, (total, *final), (*ys, levels, marks) = spec.run(trip, trips, [np.float64(0), *carry], xs)
    return [count, *final, *ys, *((total, _UNKNOWN) if spec.length is None else (levels, marks))]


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
        self.can_move = any(_has_switches(op) and not moving.isdisjoint(op.inputs) for op in rates.ops)
        self._has_unknown_marks = any(map(_has_unknown_mark, rates.walk()))

    def _levels(self, at: _Point) -> Value:
        return finite_or_zero(self._part(-2)(*at.flat())[0])

    def _part(self, position: int) -> Program:
        watched = _watched(self._rates)
        return watched.derive(position, lambda: watched.extract(watched.inputs, [watched.outputs[position]]))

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

        def next_switch(_: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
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
            return _differ(levels, final), [high, levels, shift + more, *orders], []

        most = where(_differ(initial, final), np.int64(16 + 4 * final.shape[0]), 0)
        carry = [np.float64(0), initial, full(y.shape, 0, y.dtype), _NO_ORDER, _NO_ORDER]
        _, levels, shift, first_felt, first_wrong = run_loop(next_switch, most, carry, [], None).carry
        first_wrong = where(_differ(levels, final), first_felt, first_wrong)  # there were too many to follow
        return y_end + shift + cast(_nan_from(first_wrong, [y, *operands]), y.dtype)
