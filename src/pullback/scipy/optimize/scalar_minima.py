"""`minimize_scalar`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.functional.control import while_loop
from pullback.functional.derivatives import Function, stop_gradient
from pullback.numpy.arguments import check_option
from pullback.scipy.optimize.minima import Objective
from pullback.scipy.optimize.problems import (
    Box,
    Map,
    Staged,
    choose,
    count,
    epsilon,
    first_of,
    insist,
    scalar,
    settings,
    staged_from,
    tolerance,
    with_args,
)
from pullback.scipy.optimize.results import Solved
from pullback.scipy.optimize.scalar_roots import Sample
from pullback.scipy.optimize.searches import traced_once
from pullback.scipy.optimize.solutions import least_value

MESSAGES = {
    0: "The search has converged.",
    1: "The search took as many steps as allowed.",
    2: "The function is not finite at the result.",
    3: "No three points were found that bracket a minimum.",
}
_GOLDEN = (1 + 5**0.5) / 2
_SECTION = 2 - _GOLDEN
_WIDENINGS = 1000


def _sample(f: Map, x: Array) -> Sample:
    """NaN counts as higher than any number, so a search turns away from it."""
    value = f(x)
    return Sample(x, xp.where(xp.isnan(value), np.inf, value))


@traced_once
def _widen(f: Staged, a: Sample, b: Sample) -> tuple[Any, ...]:
    """Walks downhill in growing steps until the function rises. Gives the last three samples, and the count of all."""

    def trip(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, b, c, calls = state
        return b, c, _sample(f, c.x + _GOLDEN * (c.x - b.x)), calls + 1

    def falls(state: tuple[Any, ...]) -> Any:
        _, b, c, calls = state
        return ((calls == 2) | (c.f < b.f)) & (calls < _WIDENINGS)

    a, b = choose(a.f < b.f, (b, a), (a, b))
    last: tuple[Any, ...] = while_loop(falls, trip, (a, a, b, 2))
    return last


class _Interval(NamedTuple):
    low: Array
    high: Array
    best: Sample
    second: Sample
    third: Sample
    step: Array
    step_before: Array
    trips: Any


def _least_step(state: _Interval, rtol: float, atol: float) -> Array:
    return rtol * abs(state.best.x) + atol


def _is_narrow(state: _Interval, rtol: float, atol: float) -> Array:
    return xp.maximum(state.best.x - state.low, state.high - state.best.x) <= 2 * _least_step(state, rtol, atol)


@traced_once
def _narrow(f: Staged, state: _Interval, rtol: float, atol: float, maxiter: int, interpolates: bool) -> _Interval:
    """Brent's method (1973, chapter 5), or without its parabolas, golden sections."""

    def trip(state: _Interval) -> _Interval:
        low, high, best, second, third = state[:5]
        least, inward = _least_step(state, rtol, atol), (low + high) / 2 - best.x
        before = xp.where(inward > 0, high, low) - best.x
        step = _SECTION * before
        if interpolates:
            r, q = (best.x - second.x) * (best.f - third.f), (best.x - third.x) * (best.f - second.f)
            guess = ((best.x - second.x) * r - (best.x - third.x) * q) / (2 * (q - r))
            margin = xp.minimum(best.x + guess - low, high - best.x - guess)
            trusted = (abs(state.step_before) > least) & (2 * abs(guess) < abs(state.step_before)) & (margin > 0)
            guess = xp.where(margin < 2 * least, xp.copysign(least, inward), guess)
            step, before = choose(trusted, (guess, state.step), (step, before))
        new = _sample(f, best.x + xp.copysign(xp.maximum(abs(step), least), step))
        better = (new.f <= best.f) & (new.f < np.inf)
        kept, lost = choose(better, (new, best), (best, new))
        low, high = choose(lost.x < kept.x, (lost.x, high), (low, lost.x))
        is_second = better | (new.f <= second.f) | (second.x == best.x)
        is_third = (new.f <= third.f) | (third.x == best.x) | (third.x == second.x)
        second, third = choose(is_second, (lost, second), (second, choose(is_third, new, third)))
        return _Interval(low, high, kept, second, third, step, before, state.trips + 1)

    last: _Interval = while_loop(lambda s: ~_is_narrow(s, rtol, atol) & (s.trips < maxiter), trip, state)
    return last


def _bracket(f: Staged, points: Array) -> tuple[Array, Array, Sample, Any, Array]:
    """Two ends, a lower sample between them, the number of calls, and whether there is such a bracket."""
    a, b, *rest = (_sample(f, x) for x in points)
    a, b, c, calls = (a, b, rest[0], 3) if rest else _widen(f, a, b)
    valid = (b.f <= a.f) & (b.f <= c.f) & ((b.f < a.f) | (b.f < c.f)) & ((a.x - b.x) * (b.x - c.x) > 0)
    if rest:
        cause = "minimize_scalar: the middle point of the bracket must lie between the others, and be lower"
        b = Sample(*(insist(valid, part, ValueError, cause, "Give two points to start from.") for part in b))
    valid &= xp.isfinite(c.x)
    low, high = choose(valid, (xp.minimum(a.x, c.x), xp.maximum(a.x, c.x)), (b.x, b.x))
    return low, high, b, calls, valid


def minimize_scalar(
    fun: Function, bracket: Any = None, bounds: Any = None, args: Any = (), method: str | None = None,
    tol: float | None = None, options: Mapping[str, Any] | None = None,
) -> Solved:  # fmt: skip
    """A minimum of `fun(x, *args)` for a scalar `x`: by "brent" or "golden", or with `bounds` by "bounded".

    `x` and `fun` are differentiable by `args`, what `fun` closes over and the bounds; without `success` the
    derivatives are NaN. Where a bound holds the minimum, `x` is that bound exactly.

    >>> least = lambda a: pb.scipy.optimize.minimize_scalar(lambda x: (x - a) ** 2, bounds=(0, 1)).x
    >>> print(pb.grad(least)(0.25), pb.grad(least)(2.0))
    1.0 0.0
    """
    who, method = "minimize_scalar", str(method or ("brent" if bounds is None else "bounded")).lower()
    check_option("method", method, "brent", "golden", "bounded")
    if (bounded := method == "bounded") == (bounds is None):
        raise error(ValueError, f'{who}: the method "bounded" needs bounds, and the others take none')
    given = bounds if bounded else (0.0, 1.0) if bracket is None else bracket
    if len(given) not in ((2,) if bounded else (2, 3)):
        raise error(ValueError, f"{who}: bounds must be two numbers, and a bracket two or three, not {len(given)}")
    name, default = ("xatol", 1e-5) if bounded else ("xtol", 1.48e-8)
    chosen = settings(
        who, options, {name: default if tol is None else tol, "maxiter": 5000 if method == "golden" else 500}
    )
    tol, maxiter = tolerance(who, name, chosen[name]), count(who, "maxiter", chosen["maxiter"], 0)

    points, f = xp.stack([scalar(who, "an end", x) for x in given]), with_args(who, fun, args)
    function, start = staged_from(who, lambda x: scalar(who, "the result of fun", f(x)), points[0])
    points, eps = points.astype(start.dtype), epsilon(start)
    objective = Objective(function, Box(*points) if bounded else None)
    frozen, points = stop_gradient((function, points))
    if bounded:
        valid = xp.isfinite(points).all() & (points[0] <= points[1])
        low, high = insist(valid, points, ValueError, f"{who}: the bounds must be finite, and the lower one first")
        best, calls, rtol, atol = _sample(frozen, low + _SECTION * (high - low)), 2, eps**0.5, tol / 3
    else:
        (low, high, best, calls, valid), rtol, atol = _bracket(frozen, points), max(tol, 4 * eps), 1e-11
    zero = xp.zeros_like(low)
    last = _narrow(
        frozen, _Interval(low, high, best, best, best, zero, zero, 0), rtol, atol, maxiter, method != "golden"
    )

    best, sides = last.best, None
    if bounded:  # the search only nears an end, so the one that it has not left is tried too
        end = _sample(frozen, xp.where(last.low == low, low, high))
        held = ((last.low == low) | (last.high == high)) & (end.f <= best.f) & xp.isfinite(end.f)
        best, sides = choose(held, end, best), first_of((~held, 0), (last.low == low, -1), otherwise=1)
    status = first_of((~xp.isfinite(best.f), 2), (~valid, 3), (_is_narrow(last, rtol, atol), 0), otherwise=1)
    x = objective.minimum(best.x, success := status == 0, sides)
    least = least_value(Objective.value, Objective.gradient, objective, x, success, sides)
    return Solved(frozenset(MESSAGES.items()), success, status, x, least, calls + last.trips, nit=last.trips)
