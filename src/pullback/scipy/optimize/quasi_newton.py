"""The search behind `minimize`: BFGS or its limited-memory form, with a line search (Nocedal and Wright, 2006).

With bounds, a step moves only the unknowns that no bound holds, and bends along any that it meets (Bertsekas, 1982).
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.functional.control import scan, while_loop
from pullback.functional.vmap import vmap
from pullback.scipy.optimize.problems import Box, choose, epsilon, first_of
from pullback.scipy.optimize.triangles import norm

# SciPy's statuses for BFGS
RUNNING, CONVERGED, EXHAUSTED, STALLED, NOT_FINITE = -1, 0, 1, 2, 3


class Options(NamedTuple):
    gtol: float
    maxiter: int
    maxfun: int = 2**62
    maxls: int = 60
    ftol: float = 0.0
    xrtol: float = 0.0
    norm: float = np.inf
    c1: float = 1e-4
    c2: float = 0.9


class Point(NamedTuple):
    x: Array
    f: Array
    gradient: Array


@dataclasses.dataclass(eq=False)
class Dense:
    """An estimate of the inverse Hessian."""

    matrix: Array

    def times(self, v: Array, free: Array | None = None) -> Array:
        return xp.sum(self.matrix * v, 1)

    def updated(self, s: Array, y: Array) -> Dense:
        image, inverse = self.times(y), 1 / xp.sum(s * y)
        half = xp.outer(s * inverse, s * (1 + xp.sum(y * image) * inverse) / 2 - image)
        return Dense(self.matrix + (half + half.T))

    def forgotten(self) -> Dense:
        return Dense(xp.eye(len(self.matrix), dtype=self.matrix.dtype))


@dataclasses.dataclass(eq=False)
class Limited:
    """An estimate of the inverse Hessian from the latest steps `sk` and changes `yk` of the gradient, newest last."""

    sk: Array
    yk: Array

    def times(self, v: Array, free: Array | None = None) -> Array:
        """For the unknowns that are `free`. A pair that shows no curvature in those, or is still zero, is left out."""
        s, y = (pairs if free is None else xp.where(free, pairs, 0) for pairs in (self.sk, self.yk))
        products, squares = xp.sum(s * y, 1), xp.sum(y * y, 1)
        useful = products > epsilon(v) * xp.sqrt(squares) * norm(s)
        inverses = xp.where(useful, 1 / products, 0)

        def back(carry: tuple[Array, Array], pair: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
            (v, size), (s, y, inverse, square) = carry, pair
            share = inverse * xp.sum(s * v)
            return (v - share * y, xp.where((size == 0) & (inverse > 0), 1 / (inverse * square), size)), share

        def forth(v: Array, pair: tuple[Array, ...]) -> tuple[Array, None]:
            s, y, inverse, share = pair
            return v + (share - inverse * xp.sum(y * v)) * s, None

        (v, size), shares = scan(back, (v, xp.zeros((), v.dtype)), (s, y, inverses, squares), reverse=True)
        image: Array = scan(forth, v * xp.where(size > 0, size, 1), (s, y, inverses, shares))[0]
        return image

    def updated(self, s: Array, y: Array) -> Limited:
        return Limited(xp.concatenate([self.sk[1:], s[None]]), xp.concatenate([self.yk[1:], y[None]]))

    def forgotten(self) -> Limited:
        return Limited(xp.zeros_like(self.sk), xp.zeros_like(self.yk))

    def matvec(self, v: ArrayLike) -> Array:
        return self.times(xp.asarray(v, self.sk.dtype))

    dot = __matmul__ = matvec

    def todense(self) -> Array:
        matrix: Array = vmap(self.times)(xp.eye(self.sk.shape[1], dtype=self.sk.dtype))
        return matrix


Evaluate = Callable[[Array], tuple[Array, Array]]  # the value and the gradient


class _End(NamedTuple):
    """Of an interval of step lengths."""

    length: Array
    f: Array
    slope: Array


class _Line(NamedTuple):
    best: Point  # at `low`
    low: _End  # the best length so far, which lowers the function enough
    high: _End  # on the side to which the function falls from there
    length: Array  # to try next
    trips: Any
    done: Any


def _next_length(low: _End, high: _End) -> Array:
    """The minimum of the cubic through both ends, kept away from them."""
    width = high.length - low.length
    a, b = low.slope * width, high.slope * width
    theta = 3 * (low.f - high.f) + a + b
    gamma = xp.sqrt(theta * theta - a * b)
    share = (gamma - a + theta) / (2 * gamma - a + b)
    share = xp.where(xp.isfinite(share), xp.clip(share, 0.05, 0.9), 0.2)
    return xp.where(high.length < np.inf, low.length + share * width, 4 * low.length)


def _line_search(
    evaluate: Evaluate, start: Point, direction: Array, length: Array, box: Box | None, options: Options
) -> _Line:
    """For the strong Wolfe conditions. Where rounding hides the fall, the slope alone decides."""
    slope, noise = xp.sum(start.gradient * direction), 8 * epsilon(start.f) * abs(start.f)

    def trip(line: _Line) -> _Line:
        straight = start.x + line.length * direction
        x = straight if box is None else box.clip(straight)
        point, bent = Point(x, *evaluate(x)), x != straight
        here = _End(line.length, point.f, xp.sum(xp.where(bent, 0, point.gradient * direction)))
        promised = xp.minimum(xp.sum(start.gradient * (x - start.x)), 0)
        falls = (here.f <= xp.minimum(start.f + options.c1 * promised, line.low.f) + noise) & xp.isfinite(
            here.f + here.slope
        )
        level = (here.slope >= options.c2 * slope) & ((here.slope <= -options.c2 * slope) | bent.any())
        passed = (here.slope >= 0) == (line.high.length > line.low.length)
        high = choose(falls, choose(passed, line.low, line.high), here)
        best, low = choose(falls, (point, here), (line.best, line.low))
        return _Line(best, low, high, _next_length(low, high), line.trips + 1, falls & level)

    def goes_on(line: _Line) -> Any:
        distinct = xp.any(abs((line.length - line.low.length) * direction) > epsilon(slope) / 2 * abs(start.x))
        return ~line.done & (line.trips < options.maxls) & distinct & (slope < 0)

    zero = xp.zeros_like(slope)
    line = _Line(start, _End(zero, start.f, slope), _End(zero + np.inf, zero, zero), length, 0, np.False_)
    last: _Line = while_loop(goes_on, trip, line)
    return last


def sides(box: Box, point: Point) -> Array:
    """-1 or 1 for an unknown that its lower or upper bound holds, and otherwise 0."""
    below, above = point.x <= box.lower, point.x >= box.upper
    return first_of(
        (below & (point.gradient > 0), -1), (above & (point.gradient < 0), 1), (below & above, 1), otherwise=0
    )


class State(NamedTuple):
    point: Point
    inverse: Dense | Limited
    fresh: Any  # whether `inverse` has learnt nothing yet
    fall: Array  # in the last step
    nit: Any
    nfev: Any
    status: Any


def search(evaluate: Evaluate, start: Array, inverse: Dense | Limited, box: Box | None, options: Options) -> State:
    eps = epsilon(start)

    def is_flat(point: Point) -> Array:
        slopes = abs(
            point.gradient if box is None else xp.clip(point.gradient, point.x - box.upper, point.x - box.lower)
        )
        size = xp.max(slopes) if options.norm == np.inf else xp.sum(slopes**options.norm) ** (1 / options.norm)
        return size <= options.gtol

    def trip(state: State) -> State:
        old, free = state.point, None if box is None else sides(box, state.point) == 0
        direction = -state.inverse.times(old.gradient if free is None else xp.where(free, old.gradient, 0), free)
        if box is not None:
            blocked = xp.where(direction < 0, old.x <= box.lower, old.x >= box.upper)
            direction = xp.where(blocked, 0, direction)
        slope = xp.sum(old.gradient * direction)
        # `Dense` learns the function's scale slowly, so its step aims at no more than the last one's fall.
        modest = xp.where(state.fall > 0, 2.02 * state.fall / -slope, 1) if isinstance(inverse, Dense) else 1
        length = xp.minimum(1, xp.where(state.fresh, 1 / norm(direction), modest))
        length = xp.maximum(length, xp.where(state.fresh, eps**0.5 * norm(old.x) / norm(direction), 0))
        line = _line_search(evaluate, old, direction, length, box, options)
        new = line.best
        s, y, fall = new.x - old.x, new.gradient - old.gradient, old.f - new.f
        moved = xp.any(s != 0) & (line.done | (fall > 0))
        curved = moved & (xp.sum(s * y) > eps * -xp.sum(old.gradient * s))
        learnt = choose(curved, state.inverse.updated(s, y), state.inverse)
        # If the whole step is within rounding, there is no better point. Otherwise a failure tries straight downhill.
        exact = ~moved & ~state.fresh & xp.all(abs(direction) <= 16 * eps * abs(old.x))
        level = fall <= options.ftol * xp.maximum(xp.maximum(abs(old.f), abs(new.f)), 1) if options.ftol else False
        still = norm(s) <= options.xrtol * (options.xrtol + norm(new.x))
        nit, nfev = state.nit + 1, state.nfev + line.trips
        status = first_of(
            (is_flat(new) | exact | (line.done & moved & (level | still)), CONVERGED),
            (~moved & state.fresh, STALLED),
            ((nit >= options.maxiter) | (nfev >= options.maxfun), EXHAUSTED),
            otherwise=RUNNING,
        )
        learnt = choose(moved | (status != RUNNING), learnt, learnt.forgotten())
        return State(new, learnt, ~moved | (state.fresh & ~curved), fall, nit, nfev, status)

    point = Point(start, *evaluate(start))
    finite = xp.isfinite(point.f + xp.sum(point.gradient))
    status = first_of(
        (~finite, NOT_FINITE), (is_flat(point), CONVERGED), otherwise=RUNNING if options.maxiter else EXHAUSTED
    )
    state = State(point, inverse, np.True_, xp.zeros_like(point.f), 0, 1, status)
    last: State = while_loop(lambda state: state.status == RUNNING, trip, state)
    return last
