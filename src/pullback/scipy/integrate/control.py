"""Chooses the steps. Nothing here is differentiated: `trajectory` differentiates the steps that were accepted.

Those must also suit the derivatives, which may move fast while the state is at rest. So each derivative that is being
taken adds *probes*: tangents of the state along fixed directions of the active operands, whose errors count too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pullback.core.program import Program
from pullback.core.sequences import partition, pick, spread
from pullback.core.types import FLOAT64, INDEX, Value, finfo, real_dtype
from pullback.primitives import sorting
from pullback.primitives.complex_numbers import magnitude
from pullback.primitives.elementary import exp, sqrt
from pullback.primitives.elementwise import (
    absolute,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    cast,
    equal,
    less,
    less_equal,
    log,
    maximum,
    minimum,
    where,
)
from pullback.primitives.reduction import reduce_max, reduce_min
from pullback.primitives.shape import concatenate, full, reduce_sum, reshape_to
from pullback.scipy.integrate.methods import Method, Step
from pullback.scipy.integrate.values import finite_or_zero, row
from pullback.transforms.autodiff.forward import jvp_flat, or_zeros
from pullback.transforms.batching import batch_flat, with_lanes
from pullback.transforms.control_flow.loop import Values, run_loop

FAILED, FINISHED, STOPPED, _RUNNING = -1, 0, 1, 2  # the first three are SciPy's
_SAFETY, _SHRINK, _GROW = 0.9, 0.2, 10.0  # factors for the step size, as SciPy has them
_EPSILON, _TINY = float(np.finfo(float).eps), float(np.finfo(float).tiny)

Probes = tuple[tuple[bool, ...], ...]  # for each derivative, whether it is by the start and by each operand
OnStates = Callable[[Values, Values], Values]  # a function of some states and of the operands


class Inputs(NamedTuple):
    """What a solve takes before the operands of the rates. Only `t0` and `y0` have derivatives."""

    t0: Value
    y0: Value
    end: Value
    rtol: Value
    atol: Value
    first_step: Value  # 0 to have it chosen
    max_step: Value
    breaks: Value = np.zeros(0)  # times at which a step must end
    outputs: Value = np.zeros(0)  # sorted times, between two of which only `most_steps` may be taken
    most_steps: Value = np.int64(1)


class Path(NamedTuple):
    """The accepted steps. Step 0 has no length, and neither has the last one if it failed. The last four are stacks."""

    status: Value
    count: Value
    attempts: Value
    starts: Value
    ends: Value
    crossings: Value  # how often each event has happened by the end of the step
    pieces: Value  # the state at its start, above `Step.piece`. Empty if the problem has `checkpoints`


@dataclass(frozen=True, eq=False)
class Problem:
    method: Method
    events: Program  # `(t, *operands, y)` to a vector
    directions: tuple[int, ...]
    limits: tuple[float, ...]  # how often each event may happen
    keeps_pieces: bool

    def crossed(self, old: Value, new: Value) -> Value:
        directions = np.array(self.directions, INDEX)
        rises = bitwise_and(bitwise_and(less_equal(old, 0), less_equal(0, new)), directions >= 0)
        return bitwise_or(rises, bitwise_and(bitwise_and(less_equal(new, 0), less_equal(0, old)), directions <= 0))


def _directions(values: Sequence[Value], level: int) -> Values:
    """One in proportion to the values, and one of unit size, for a value that is small but whose effect is not.

    Their weights are irregular, so that the effects of different values do not cancel. A single number needs just one.
    """
    weights, found = np.random.default_rng(level), []
    for x in values:
        size = finite_or_zero(magnitude(x))
        if sum(math.prod(x.shape) for x in values) == 1:
            sizes = [maximum(size, 1)]
        else:
            sizes = [where(equal(size, 0), 1, size), full(x.shape, 1, size.dtype)]
        sizes = concatenate(*(reshape_to(size, (1, *x.shape)) for size in sizes), axis=0)
        irregular = weights.uniform(1, 2, sizes.shape) * weights.choice([-1, 1], sizes.shape)
        found.append(cast(sizes * irregular.astype(real_dtype(size.dtype)), x.dtype))
    return found


def _probed(function: OnStates, active: Sequence[bool], directions: Values, lanes: int) -> OnStates:
    """Takes the states and then their tangents, with a lane for each direction. It returns the results likewise."""

    def run(states: Values, operands: Values) -> Values:
        own, tangents = partition(states, len(states) // 2)

        def lane(*given: Value) -> Values:
            flat = lambda *xs: function(*partition(xs, len(own)))
            outs, d_outs = jvp_flat(flat, [*own, *operands], [*given[: len(own)], *spread(given[len(own) :], active)])
            return [*outs, *map(or_zeros, d_outs, outs)]

        values, flags = batch_flat(lane, [*tangents, *directions], [True] * (len(own) + len(directions)))
        half = len(values) // 2
        primal = [row(x, 0) if flag else x for x, flag in zip(values[:half], flags, strict=False)]
        return [*primal, *with_lanes(values[half:], flags[half:], lanes)]

    return run


def _with_probes(probes: Probes, y0: Value, operands: Values) -> tuple[Values, Callable[[OnStates], OnStates]]:
    """The first state followed by its probes, and what makes a function of one state a function of them all."""
    starts, levels = [y0], []
    for level, (by_start, *active) in enumerate(probes):
        directions = _directions(pick([y0, *operands], [by_start, *active]), level)
        lanes = directions[0].shape[0]
        tangents = [full((lanes, *x.shape), 0, x.dtype) for x in starts]
        starts += [directions.pop(0), *tangents[1:]] if by_start else tangents
        levels.append((active, directions, lanes))
    return starts, lambda function: functools.reduce(lambda inner, level: _probed(inner, *level), levels, function)


def _mean_square(x: Value) -> Value:
    return reduce_sum(x * x, axes=(x.ndim - 1,)) * (1 / max(x.shape[-1], 1))


def _error(method: Method, given: Inputs, old: Value, new: Step, is_probe: bool) -> Value:
    """Relative to the tolerance. A probe that is not finite has no say, and neither has one's rounding noise."""
    size, limits = maximum(absolute(old), absolute(new.y)), finfo(old.dtype)
    allowed = given.atol + given.rtol * size + float(limits.tiny)
    if is_probe and old.shape[-1] > 1:
        largest = reshape_to(reduce_max(finite_or_zero(size), axes=(old.ndim - 1,)), (*old.shape[:-1], 1))
        allowed = allowed + largest * (100 * float(limits.eps))
    ratios = new.errors * reshape_to(1 / allowed, (*old.shape[:-1], 1, old.shape[-1]))
    if is_probe:
        return reduce_max(method.norm(_mean_square(finite_or_zero(ratios))), axes=tuple(range(old.ndim - 1)))
    return method.norm(_mean_square(ratios)) + reduce_sum((size - size) + (new.slope - new.slope), axes=(0,))


def _first_size(method: Method, given: Inputs, slope: Value, operands: Values, sense: Value) -> Value:
    """Hairer, Norsett and Wanner, Solving Ordinary Differential Equations I, II.4."""
    allowed = given.atol + given.rtol * absolute(given.y0) + float(finfo(slope.dtype).tiny)

    def norm(x: Value) -> Value:
        return cast(sqrt(_mean_square(x / allowed)), FLOAT64)

    state, rate = norm(given.y0), norm(slope)
    trial = where(less(minimum(state, rate), 1e-5), 1e-6, 0.01 * state / rate)
    trial = minimum(trial, absolute(given.end - given.t0))
    ahead = method.slope(given.t0 + sense * trial, given.y0 + cast(sense * trial, slope.dtype) * slope, operands)
    change = maximum(rate, norm(ahead - slope) / trial)
    size = where(less_equal(change, 1e-15), maximum(trial * 1e-3, 1e-6), exp(log(0.01 / change) / (method.order + 1)))
    size = minimum(100 * trial, size)
    return where(less(0, given.first_step), given.first_step, where(less(0, size), size, 1e-6))


def _steps_left(given: Inputs, sense: Value, left: Value, start: Value, end: Value) -> Value:
    """After a step. One that reaches an output renews the allowance."""
    if not given.outputs.shape[0]:
        return left
    before, after = (sorting.search(sense * given.outputs, sense * t, side="right") for t in (start, end))
    return where(equal(before, after), left - 1, given.most_steps)


def search(problem: Problem, probes: Probes, *args: Value) -> Values:
    """The `Path`, from the `Inputs` and the operands."""
    given, operands = Inputs(*args[: len(Inputs._fields)]), list(args[len(Inputs._fields) :])
    method, sense = problem.method, where(less(given.end, given.t0), np.float64(-1), np.float64(1))
    starts, on_all = _with_probes(probes, given.y0, operands)
    slopes = on_all(lambda y, operands: [method.slope(given.t0, y[0], operands)])(starts, operands)
    states = [x for pair in zip(starts, slopes, strict=True) for x in pair]

    def accepted(t: Value, wanted: Value, least: Value, limit: Value, states: Values) -> tuple[Value, Values]:
        """Tries ever shorter steps. Gives their number; then the error, the next size, the end, a piece and states."""

        def attempt(tries: Value, carry: Values, _: Values) -> tuple[Value, Values, Values]:
            end, states = t + sense * carry[1], carry[4:]  # as invariants, all their multiples would be stored
            end = where(less(0, sense * (end - limit)), limit, end)
            outs = on_all(lambda own, operands: list(method.step(t, end - t, own[0], own[1], operands)))(
                states, operands
            )
            steps = [Step(*outs[k : k + 4]) for k in range(0, len(outs), 4)]
            errors = (_error(method, given, states[2 * k], new, k > 0) for k, new in enumerate(steps))
            error = cast(functools.reduce(maximum, errors), FLOAT64)
            error = where(less(error, math.inf), error, math.inf)
            factor = _SAFETY * exp(log(maximum(error, _TINY)) * (-1 / (method.order + 1)))
            size = absolute(end - t) * minimum(maximum(factor, _SHRINK), where(less(0, tries), np.float64(1), _GROW))
            again = bitwise_and(bitwise_and(less_equal(1, error), less_equal(least, size)), less(size, math.inf))
            reached = [x for new in steps for x in new[:2]]
            return again, [error, size, end, steps[0].piece, *map(where, [again] * len(states), states, reached)], []

        piece = full((method.terms, *given.y0.shape), 0, given.y0.dtype)
        return run_loop(attempt, np.True_, [t, wanted, t, piece, *states], [], None)[:2]

    def step(index: Value, carry: Values, _: Values) -> tuple[Value, Values, Values]:
        _, attempts, left, t, wanted, values, crossings, *states = carry
        is_real, least = less(0, index), maximum(absolute(t) * (10 * _EPSILON), _TINY)
        ahead = where(less(sense * t, sense * given.breaks), sense * given.breaks, math.inf)
        limit = sense * reduce_min(concatenate(reshape_to(sense * given.end, (1,)), ahead, axis=0), axes=(0,))
        size = minimum(maximum(wanted, least), given.max_step)
        tries, (error, following, end, piece, *new) = accepted(t, size, least, where(is_real, limit, t), states)
        moved = bitwise_and(bitwise_and(less(error, 1), less_equal(least, size)), less(absolute(end), math.inf))
        moved = bitwise_and(moved, less(0, left))
        end, piece = where(moved, end, t), where(moved, piece, 0)
        (new_values,) = problem.events(end, *operands, new[0])
        crossings = crossings + cast(
            bitwise_and(problem.crossed(values, new_values), bitwise_and(is_real, moved)), INDEX
        )
        stops = reduce_sum(less_equal(np.array(problem.limits, float), cast(crossings, FLOAT64)), axes=(0,))
        status = where(stops, np.int64(STOPPED), where(equal(end, given.end), np.int64(FINISHED), _RUNNING))
        status = where(is_real, where(moved, status, FAILED), _RUNNING)
        is_cut = bitwise_or(bitwise_not(is_real), equal(end, limit))  # a short step says little about the next
        wanted = where(is_cut, maximum(wanted, finite_or_zero(following)), following)
        piece = concatenate(reshape_to(states[0], (1, *states[0].shape)), piece, axis=0)
        record = [t, end, crossings, piece if problem.keeps_pieces else np.zeros(0, piece.dtype)]
        counts = attempts + tries, _steps_left(given, sense, left, t, end)
        return equal(status, _RUNNING), [status, *counts, end, wanted, new_values, crossings, *new], record

    size = _first_size(method, given, slopes[0], operands, sense)
    (values,) = problem.events(given.t0, *operands, given.y0)
    counts = np.int64(-1), given.most_steps + 1  # step 0 is neither an attempt nor a step
    start = [np.int64(_RUNNING), *counts, given.t0, size, values, np.zeros(values.shape, INDEX), *states]
    count, (status, attempts, *_), stacks = run_loop(step, np.True_, start, [], None)
    return [status, count, attempts, *stacks]
