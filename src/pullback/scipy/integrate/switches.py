"""What a right-hand side that branches adds to the derivatives of the solution.

If the rates jump where the state passes a threshold, or at a time that is a parameter, then moving that moment moves
the whole solution after it. No derivative of a step sees this, since a comparison has none. So each operation with a
jump or a kink is a *switch*: it has a *level*, which is constant on either side, and a smooth *gap*, which has a fixed
value wherever the level changes. Error control makes a step across a switch short. After it, the state gets a *shift*:
zero, with the derivatives of following the old rates up to the moved moment, and the new ones back.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pullback.core.program import Atom, Constant, Op, Program
from pullback.core.sequences import partition
from pullback.core.staging import stage_closed
from pullback.core.types import FLOAT64, Value, finfo, type_of
from pullback.primitives import elementwise as ops
from pullback.primitives.elementwise import absolute, bitwise_and, bitwise_or, cast, less, stop_gradient, where
from pullback.primitives.indexing import gather
from pullback.primitives.reduction import argmax
from pullback.primitives.shape import broadcast_to, concatenate, full, reduce_sum, reshape_to
from pullback.scipy.integrate.values import finite_or_zero, nan_slope, root_in_time
from pullback.transforms.autodiff.forward import jvp_flat, or_zeros
from pullback.transforms.control_flow.branch import branch, run_branch
from pullback.transforms.control_flow.loop import Loop, Values, loop, run_loop

_HALVINGS = 40  # of a step, to find a switch
_NUDGED = 4096  # elements of an operand, beyond which it is taken for a table and not for thresholds
_NODES, _WEIGHTS = np.array([0, 1, 1, 2]) / 2, np.array([1, 2, 2, 1]) / 6  # of the classical Runge-Kutta method

Switch = tuple[Value, Value]  # a level and a gap, which is NaN if it is not known
_UNKNOWN = np.float64(math.nan)


def _in_table(found: Value, table: Value, x: Value) -> Switch:
    last = table.shape[0] - 1
    below, above = (x - gather(table, ops.minimum(ops.maximum(found - k, 0), last)) for k in (1, 0))
    return found, where(less(absolute(below), absolute(above)), below, above)


# By the name of a primitive on real numbers: from its result and its operands to its switch.
_KINDS: dict[str, Callable[..., Switch]] = {
    "less less_equal": lambda out, a, b: (out, a - b),
    "maximum minimum": lambda out, a, b: (ops.sign(a - b), a - b),
    "sign floor ceil trunc rint convert": lambda out, x: (out, x),
    "absolute relu": lambda out, x: (ops.sign(x), x),
    "floor_divide remainder": lambda out, a, b: (ops.floor_divide(a, b), a / b),
    "argmax argmin argsort": lambda out, x: (out, _UNKNOWN),
    "copysign": lambda out, x, sign: (less(sign, 0), sign),
    "search": _in_table,
}
_SWITCHES = {name: find for names, find in _KINDS.items() for name in names.split()}


def _is_switch(op: Op) -> bool:
    if op.primitive.name == "convert" and op.outputs[0].type.dtype.kind not in "iu":
        return False
    return op.primitive.name in _SWITCHES and all(
        x.type.dtype.kind == "f" and not x.type.stacked and math.prod(x.type.shape) for x in op.inputs
    )


def _has_switches(op: Op) -> bool:
    return any(map(_is_switch, Program([], [op], []).walk()))


def _joined(switches: Sequence[Switch]) -> Values:
    """A vector of all the levels, and one of the gaps."""

    def flat(x: Value, like: Value) -> Value:
        return reshape_to(broadcast_to(cast(x, FLOAT64), like.shape), (math.prod(like.shape),))

    if not switches:
        return [np.zeros(0), np.zeros(0)]
    return [concatenate(*(flat(switch[k], switch[0]) for switch in switches), axis=0) for k in range(2)]


def _watched(program: Program) -> Program:
    """The program, with its levels and its gaps as two more results. A cause comes before its effects."""

    def run(*args: Value) -> Values:
        values: dict[Atom, Value] = dict(zip(program.inputs, args, strict=True))
        unstopped: dict[Atom, Value] = {}  # `searchsorted` stops the derivatives that its gap needs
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
            if _is_switch(op):
                given = map(unstopped.get, op.inputs, operands) if op.primitive.name == "search" else operands
                switches.append(_SWITCHES[op.primitive.name](outs[0], *given))
            values.update(zip(op.outputs, outs, strict=False))
        return [*map(read, program.outputs), *_joined(switches)]

    return program.derive("watched", lambda: stage_closed(run, program.input_types))


def _inside(op: Op, operands: Values) -> Values | None:
    """The results of a call, a branch or a loop, followed by the levels and the gaps within it."""
    if (called := op.primitive.called(op.params)) is not None:
        return _watched(called)(*operands)
    if op.primitive is loop:
        return _inside_loop(Loop(**op.params), operands)
    if op.primitive is not branch:
        return None
    sides = [_watched(op.params[name]) for name in ("yes", "no")]

    def take(chosen: int) -> Values:
        *outs, levels, gaps = sides[chosen](*operands[1:])
        both: list[Switch] = [(np.zeros(side.output_types[-1].shape),) * 2 for side in sides]
        both[chosen] = levels, gaps
        return [*outs, *_joined(both)]

    return run_branch(operands[0], lambda: take(0), lambda: take(1))


def _inside_loop(spec: Loop, operands: Values) -> Values:
    """If the number of trips varies, there is only one level for them all."""
    (trips, invariants, carry, xs), body = spec.operands(operands), _watched(spec.body)

    def trip(index: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
        *outs, levels, gaps = body(index, *invariants, *carry[1:], *entries)
        again, following, ys = spec.results(outs)
        total = carry[0] + 1 + reduce_sum(finite_or_zero(levels), axes=(0,))
        return again, [total, *following], [*ys, levels, gaps]

    count, (total, *final), (*ys, levels, gaps) = spec.run(trip, trips, [np.float64(0), *carry], xs)
    return [count, *final, *ys, *((total, _UNKNOWN) if spec.length is None else (levels, gaps))]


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
    random, bend = np.random.default_rng(0), fraction * (1 - fraction)

    def wobble(x: Value) -> Value:
        return cast(bend, x.dtype) * random.uniform(-1, 1, x.shape).astype(x.dtype)

    y = start.y + change * (cast(fraction, change.dtype) + wobble(change))
    operands = [
        x + x * wobble(x) * float(finfo(x.dtype).eps) ** 0.75 if _is_real(x) and math.prod(x.shape) <= _NUDGED else x
        for x in start.operands
    ]
    return _Point(start.t + fraction * size, y, operands)


class Switches:
    """Of `rates(t, *operands, y)`, which must have no effects."""

    def __init__(self, rates: Program) -> None:
        self._rates, moving = rates, rates.dependents(rates.inputs[1:])
        self._can_move = any(_has_switches(op) and not moving.isdisjoint(op.inputs) for op in rates.ops)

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

    def _gap(self, which: Value, at: _Point, dt: Value, dy: Value) -> Values:
        """Its value, and its derivative in that direction."""
        gap = lambda t, y: [gather(self._part(-1)(t, *at.operands, y)[0], which)]
        (value,), (change,) = jvp_flat(gap, [at.t, at.y], [dt, dy])
        return [value, or_zeros(change, value)]

    def _delay(self, which: Value, at: _Point) -> Value:
        """Zero, with the derivatives of the time that it takes until the gap has its present value again."""

        def gap(delay: Value, given: Sequence[Value]) -> Value:
            (which, t), operands, (y,) = partition(given, 2, len(at.operands))
            later = _Point(t + delay, y + self._flow(_Point(t, y, operands), delay), operands)
            return gather(self._part(-1)(*later.flat())[0], which)

        return root_in_time(gap, lambda *given: [np.float64(0)], [which, *at.flat()])

    def _across(self, before: _Point, after: _Point, size: Value, change: Value, spread: Value) -> Values:
        """The shift between points on either side of a switch, whether it is undefined, and whether the rates jump.

        The other arguments are the changes of the time, of the state and of the rates over the whole step.
        """
        old, new = (
            _Point(stop_gradient(t), stop_gradient(y), list(map(stop_gradient, p))) for t, y, p in (before, after)
        )
        which = argmax(cast(ops.not_equal(self._levels(old), self._levels(new)), FLOAT64), axis=0)
        (f,), (g,) = self._rates(*old.flat()), self._rates(*new.flat())
        (gap, closing), (_, opening) = (
            self._gap(which, old, size, f * cast(size, f.dtype)),
            self._gap(which, new, size, g * cast(size, f.dtype)),
        )
        noise = math.sqrt(finfo(f.dtype).eps) * absolute(f)
        jumps = _anywhere(less(0.1 * absolute(spread) + noise, absolute(f - g)))
        is_crossed = less(1e-6 * absolute(self._gap(which, old, size, change)[1]), absolute(closing))
        delay = where(bitwise_or(jumps, is_crossed), self._delay(which, before), 0)  # a kink may only be touched
        first = self._flow(before, delay)
        second = self._flow(_Point(after.t + delay, after.y + first, after.operands), -delay)
        slides = less(closing * opening, 0)
        return [first + second, bitwise_and(jumps, bitwise_or(slides, ops.not_equal(gap, gap))), jumps]

    def shifted(self, start: Value, end: Value, y: Value, y_end: Value, operands: Values) -> Value:
        """`y_end`, with the derivatives that it owes to the switches in a step from `y`."""
        if not self._can_move:
            return y_end
        size, change = stop_gradient(end - start), stop_gradient(y_end - y)
        fixed = list(map(stop_gradient, operands))
        first, last = (_Point(stop_gradient(t), stop_gradient(x), fixed) for t, x in ((start, y), (end, y_end)))
        initial, final = self._levels(first), self._levels(last)

        def levels_at(fraction: Value) -> Value:
            return self._levels(_on_the_way(first, size, change, fraction))

        def next_switch(_: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
            passed, levels, shift, is_lost, has_jumped = carry

            def halve(_: Value, bracket: Values, entries: Values) -> tuple[Value, Values, Values]:
                middle = (bracket[0] + bracket[1]) / 2
                is_past = _differ(levels_at(middle), levels)
                return np.True_, [where(is_past, bracket[0], middle), where(is_past, middle, bracket[1])], []

            low, high = run_loop(halve, np.int64(_HALVINGS), [passed, np.float64(1)], [], _HALVINGS).carry
            before, after = (_on_the_way(_Point(start, y + shift, operands), size, change, x) for x in (low, high))
            is_inside = less(high, 1)  # at the very end, rounding must not leave the point on the old side
            rounding = stop_gradient(where(is_inside, 0, last.t - after.t)), where(is_inside, 0, last.y - after.y)
            after = _Point(after.t + rounding[0], after.y + stop_gradient(rounding[1]), after.operands)
            spread = self._rates(*last.flat())[0] - self._rates(*first.flat())[0]
            more, loses, jumps = self._across(before, after, size, change, spread)
            levels = where(is_inside, levels_at(high), final)
            return (
                _differ(levels, final),
                [high, levels, shift + more, bitwise_or(is_lost, loses), bitwise_or(has_jumped, jumps)],
                [],
            )

        most = where(_differ(initial, final), np.int64(16 + 4 * final.shape[0]), 0)
        carry = [np.float64(0), initial, full(y.shape, 0, y.dtype), np.False_, np.False_]
        _, levels, shift, is_lost, has_jumped = run_loop(next_switch, most, carry, [], None).carry
        is_lost = bitwise_or(is_lost, bitwise_and(has_jumped, _differ(levels, final)))  # too many to follow
        for x in filter(_is_real, [y, *operands]):
            shift = shift + cast(reduce_sum(nan_slope(x, is_lost), axes=tuple(range(x.ndim))), y.dtype)
        return y_end + shift
