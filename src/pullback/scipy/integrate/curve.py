"""Reads the solution between the ends of steps, and finds the events on it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pullback.core.sequences import partition
from pullback.core.trace import Tracer
from pullback.core.types import INDEX, Value
from pullback.primitives.elementwise import (
    cast,
    equal,
    less,
    less_equal,
    maximum,
    right_shift,
    stop_gradient,
    where,
)
from pullback.primitives.shape import full, move_axis, reshape_to
from pullback.scipy.integrate.control import FAILED, Path, Problem
from pullback.scipy.integrate.tableaux import polynomial
from pullback.scipy.integrate.trajectory import advance
from pullback.scipy.integrate.values import nan_slope, root_in_time, row
from pullback.transforms.batching import batch_flat, with_lanes
from pullback.transforms.control_flow.checkpoints import Checkpoints
from pullback.transforms.control_flow.loop import Values, run_loop, run_while
from pullback.transforms.control_flow.stacks import entries_at

_HALVINGS = 64  # of a step, to find an event


def on_piece(step: Sequence[Value], t: Value) -> Value:
    """The state at `t`, along a last axis. A step is a piece, its start and its end. `t` may be an array of times."""
    piece, start, end = step
    y, *coefficients = (row(move_axis(piece, piece.ndim - 2, 0), k) for k in range(piece.shape[-2]))
    elapsed, size = t - start, end - start
    fraction = where(equal(size, 0), 0, elapsed / where(equal(size, 0), 1, size))
    elapsed, fraction = (reshape_to(cast(x, y.dtype), (*x.shape, 1)) for x in (elapsed, fraction))
    return y + elapsed * polynomial(coefficients, fraction)


class Curve(NamedTuple):
    path: Path
    t0: Value
    sense: Value  # -1 if time runs backwards, else 1
    problem: Problem
    operands: Values

    @property
    def failed(self) -> Value:
        return equal(self.path.status, FAILED)

    def distrust(self, x: Value) -> Value:
        """Zeros, whose derivative by `x` is NaN if the solve failed."""
        return nan_slope(x, self.failed)

    def first_step(self, reaches: Callable[[Value], Value], shape: tuple[int, ...]) -> Value:
        """By bisection, the first real step for which that holds, or else the last."""

        def halve(state: Values) -> Values:
            low, width = state
            half = right_shift(width, 1)
            return [where(reaches(low + half - 1), low, low + half), width - half]

        return run_while(lambda state: less(1, state[1]), halve, [full(shape, 1, INDEX), self.path.count - 1])[0]

    def step_of(self, t: Value) -> Value:
        ahead = self.sense * stop_gradient(t)
        return self.first_step(lambda k: less_equal(ahead, self.sense * entries_at(self.path.ends, k)), t.shape)

    def step(self, number: Value) -> Values:
        """Its piece, start and end."""
        return [entries_at(stack, number) for stack in (self.path.pieces, self.path.starts, self.path.ends)]

    def on_step(self, step: Sequence[Value], t: Value) -> Value:
        """As `on_piece`, with the right derivatives by a time that lies on a switch."""
        switches = self.problem.method.switches
        if not (isinstance(t, Tracer) and switches.can_move):
            return on_piece(step, t)
        if not t.shape:
            return switches.approached(functools.partial(on_piece, step), step[1], t, self.operands)
        each = batch_flat(lambda t, *step: [self.on_step(step, t)], [t, *step], [True] * 4)
        return with_lanes(*each, t.shape[0])[0]

    def at(self, t: Value) -> Value:
        return self.on_step(self.step(self.step_of(t)), t)

    def replayed(self, y0: Value, times: Value, checkpoints: int) -> Value:
        """As `at`, for sorted times, but it takes the steps again. Reverse mode keeps a state for each time."""

        def taken(number: Value, y: Value) -> tuple[Values, Value, Value]:
            start, end = (entries_at(stack, number) for stack in (self.path.starts, self.path.ends))
            moving_start = where(equal(number, 0), self.t0, start)
            return advance(self.problem.method, moving_start, end, y, self.operands), start, end

        def to_time(_: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
            (done, y), (t, number) = carry, entries

            def one(k: Value, state: Values, _: Values) -> tuple[Value, Values, Values]:
                return np.True_, taken(done + k, state[0])[0][:1], []

            (y,) = run_loop(one, maximum(number - done, 0), [y], [], None, reversal=Checkpoints(checkpoints)).carry
            (_, piece), start, end = taken(number, y)
            return np.True_, [number, y], [self.on_step([piece, start, end], t)]

        count = times.shape[0]
        return run_loop(to_time, np.int64(count), [np.int64(0), y0], [times, self.step_of(times)], count).ys[0]

    def event(self, which: int, occurrence: Value) -> Values:
        """The time and the state at which an event happens, counted from 0. The time has the derivative of a root."""
        step = self.step(
            self.first_step(lambda k: less(occurrence, row(entries_at(self.path.crossings, k), which)), ())
        )

        def value(t: Value, given: Sequence[Value], is_differentiated: bool = True) -> Value:
            step, operands = partition(given, 3)
            y = self._replace(operands=operands).on_step(step, t) if is_differentiated else on_piece(step, t)
            return row(self.problem.events(t, *operands, y)[0], which)

        def bisect(*given: Value) -> Values:
            first = value(given[1], given, False)

            def halve(_: Value, bracket: Values, entries: Values) -> tuple[Value, Values, Values]:
                before, after = bracket
                middle = before + (after - before) * 0.5
                found = value(middle, given, False)
                is_before = where(less(first, 0), less(found, 0), less(0, found))
                return np.True_, [where(is_before, middle, before), where(is_before, after, middle)], []

            after = run_loop(halve, np.int64(_HALVINGS), given[1:3], [], _HALVINGS).carry[1]
            return [where(equal(first, 0), given[1], after)]

        t = root_in_time(value, bisect, [*step, *self.operands])
        return [t, self.on_step(step, t)]
