"""The search behind `least_squares`, `curve_fit`, `root` and `fsolve`.

It is the Levenberg-Marquardt method as a trust region (Moré, 1978). Bounds rescale the unknowns by their distances
from them (Coleman and Li, 1996), so every point lies strictly inside. The loop carries only the triangle of the
Jacobian, and each trip calls the user's function once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.functional.control import while_loop
from pullback.scipy.optimize.problems import Box, choose, epsilon, first_of
from pullback.scipy.optimize.triangles import FEW, factorise, norm, substitute

# SciPy's statuses for `least_squares`
RUNNING, NOT_FINITE, EXHAUSTED, GTOL, FTOL, XTOL, BOTH = -3, -1, 0, 1, 2, 3, 4
_DAMPINGS = 10  # tried for one step

Linearise = Callable[[Array], tuple[Array, Array, Array]]  # the cost, the residuals and the columns of their Jacobian


class Options(NamedTuple):
    ftol: float
    xtol: float
    gtol: float
    max_nfev: int
    weights: Array | None  # of the unknowns in a step's length. By default, the largest norms of their columns so far
    factor: float  # the first radius, over the length of the start
    minpack: bool  # whether the tests are MINPACK's, which do not depend on the scales of residuals and unknowns


class Point(NamedTuple):
    """Near `x`, the cost changes as `norm(triangle @ step + rotated) ** 2 / 2` does."""

    x: Array
    cost: Array
    triangle: Array
    rotated: Array

    @property
    def gradient(self) -> Array:
        return xp.sum(self.triangle.T * self.rotated, 1)

    def image(self, step: Array) -> Array:
        return xp.sum(self.triangle * step, 1)


class Trial(NamedTuple):
    x: Array
    length: Array  # of the step, as the radius measures it
    promise: Array  # by how much the model expects the cost to fall


class State(NamedTuple):
    point: Point
    trial: Trial
    weights: Array
    radius: Array
    nfev: Any
    moves: Any
    status: Any


def _damped_step(point: Point, units: Array, diagonal: Array | None, radius: Array, needed: Array) -> Array:
    """The step, in these units, that is best for the model within about the radius. `diagonal` adds to its Hessian."""
    columns, n = point.triangle.T * units[:, None], len(units)
    right, eye = xp.pad(-point.rotated, (0, n)), np.eye(n, dtype=units.dtype)
    floor = (epsilon(units) * norm(columns)) ** 2 if n > FEW else 0  # LAPACK does not set dependent columns aside

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        trips, _, _, damping, low, high = state
        added = xp.sqrt(damping + floor + (0 if diagonal is None else diagonal))
        triangle, rotated = factorise(xp.concatenate([columns, eye * added], 1), right)
        step = substitute(triangle, rotated)
        length = norm(step)
        fits = (length <= 1.1 * radius) & ((damping == 0) | (length >= 0.9 * radius))
        low, high = xp.where(length > radius, damping, low), xp.where(length < radius, damping, high)
        turned = substitute(triangle, step, transposed=True)
        newton = damping + (length / radius - 1) * (length * length / xp.sum(turned * turned))  # on 1 / length
        damping = xp.where((low < newton) & (newton < high), newton, xp.maximum(1e-3 * high, xp.sqrt(low * high)))
        return trips + 1, ~fits & (trips < _DAMPINGS), step, damping, low, high

    zero = xp.zeros_like(radius)
    start = (1, needed, xp.zeros_like(units), zero, zero, norm(point.gradient * units) / radius)
    step: Array = while_loop(lambda state: state[1], attempt, start)[2]
    return step * xp.minimum(1, 1.1 * radius / norm(step))


def room(box: Box, x: Array, direction: Array) -> Array:
    """How far each unknown is from the bound that lies that way."""
    return xp.where(direction > 0, box.upper - x, x - box.lower)


def optimality(box: Box | None, x: Array, gradient: Array) -> Array:
    """The largest element of the gradient, each times its distance from a bound that it points to."""
    distance = np.inf if box is None else room(box, x, -gradient)
    return xp.max(abs(gradient if box is None else gradient * xp.where(distance < np.inf, distance, 1)))


def _units(point: Point, box: Box | None, weights: Array) -> tuple[Array, Array | None]:
    """The lengths that count as 1 in the trust region, and the curvature that the bounds add in those units."""
    if box is None:
        return 1 / weights, None
    distance = room(box, point.x, -point.gradient)
    ahead = (distance < np.inf) & (point.gradient != 0)
    return xp.sqrt(xp.where(ahead, distance * weights, 1)) / weights, xp.where(ahead, abs(point.gradient) / weights, 0)


def _propose(point: Point, box: Box | None, weights: Array, radius: Array, needed: Array) -> Trial:
    (units, diagonal), gradient = _units(point, box, weights), point.gradient

    def curvature(step: Array) -> Array:
        return xp.sum(point.image(step * units) ** 2 + (0 if diagonal is None else diagonal * step * step))

    def trial(step: Array) -> Trial:
        return Trial(point.x + step * units, norm(step), -xp.sum(gradient * units * step) - curvature(step) / 2)

    step = _damped_step(point, units, diagonal, radius, needed)
    if box is None:
        return trial(step)

    # A step that would leave the box gives way to the best of itself bent, itself shortened, and one straight downhill.
    nearly = xp.maximum(0.995, 1 - optimality(box, point.x, gradient))

    def shares(step: Array) -> Array:
        limit, wanted = room(box, point.x, step), abs(step * units)
        return xp.where(wanted <= limit, 1, nearly * limit / wanted)

    downhill = -gradient * units
    downhill = downhill * xp.minimum(xp.sum(downhill**2) / curvature(downhill), radius / norm(downhill))
    best = trial(step * shares(step))
    for other in (trial(step * xp.min(shares(step))), trial(downhill * shares(downhill))):
        best = choose(other.promise > best.promise, other, best)
    inside = Box(xp.nextafter(box.lower, box.upper), xp.nextafter(box.upper, box.lower))
    return best._replace(x=inside.clip(best.x))


def _inside(box: Box, x: Array) -> Array:
    margin = xp.minimum(max(1e-10, 4 * epsilon(x)) * xp.maximum(1, abs(x)), (box.upper - box.lower) / 2)
    return first_of((x <= box.lower, x + margin), (x >= box.upper, x - margin), otherwise=x)


def search(linearise: Linearise, start: Array, box: Box | None, options: Options) -> State:
    """The first trip only takes the model at the start."""
    start = start if box is None else _inside(box, start)
    ftol, xtol = (tol and max(tol, epsilon(start)) for tol in (options.ftol, options.xtol))

    def trip(state: State) -> State:
        old, trial, first = state.point, state.trial, state.nfev == 0
        cost, residuals, columns = linearise(trial.x)
        new = Point(trial.x, cost, *factorise(columns, residuals))
        finite = xp.isfinite(cost + xp.sum(new.gradient))
        gain = xp.where(finite, old.cost - cost, -np.inf)
        # A gain that is lost in the rounding of the cost says nothing, so then the model is believed.
        noise = 4 * epsilon(cost) * old.cost
        ratio = xp.where((abs(gain) <= noise) & (abs(trial.promise) <= noise), 0.5, gain / abs(trial.promise))
        moves = first | (ratio > 1e-4)
        point = choose(moves, new, old)

        norms, weights = norm(point.triangle.T), options.weights
        if weights is None:
            weights = xp.where(first & (norms == 0), 1, xp.maximum(state.weights, norms))
        extent = norm(point.x / _units(point, box, weights)[0])
        radius = first_of(
            (first, options.factor * xp.where(extent > 0, extent, 1)),
            (~(ratio >= 0.25), 0.25 * trial.length),
            (ratio > 0.75, xp.maximum(state.radius, 2 * trial.length)),
            otherwise=state.radius,
        )

        if options.minpack:
            flat = xp.all(abs(point.gradient) <= options.gtol * norms * xp.sqrt(2 * point.cost))
            level = (abs(gain) <= ftol * old.cost) & (trial.promise <= ftol * old.cost)
            still = trial.length <= xtol * (extent + xtol * norm(weights * start))
        else:
            flat = (optimality(box, point.x, point.gradient) < options.gtol) | xp.all(point.gradient == 0)
            level = (gain < ftol * old.cost) & (ratio > 0.25)
            still = norm(trial.x - old.x) < xtol * (xtol + norm(old.x))
        level, still = (test & finite & ~first for test in (level, still))
        status = first_of(
            (first & ~finite, NOT_FINITE),
            (flat, GTOL),
            (level & still, BOTH),
            (level, FTOL),
            (still, XTOL),
            ((state.nfev + 1 >= options.max_nfev) | ~(radius > 0), EXHAUSTED),
            otherwise=RUNNING,
        )
        trial = _propose(point, box, weights, radius, status == RUNNING)
        return State(point, trial, weights, radius, state.nfev + 1, state.moves + moves, status)

    zero, zeros = xp.zeros((), start.dtype), xp.zeros_like(start)
    point = Point(start, zero, xp.zeros(start.shape * 2, start.dtype), zeros)
    state = State(point, Trial(start, zero, zero), zeros, zero, 0, 0, RUNNING)
    last: State = while_loop(lambda state: state.status == RUNNING, trip, state)
    return last
