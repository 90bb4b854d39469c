"""`brentq`, `bisect`, `newton` and `root_scalar`: one equation in one unknown, or with `newton` an array of such."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.functional.control import while_loop
from pullback.functional.derivatives import Function, jvp, stop_gradient
from pullback.scipy.arguments import refuse_given
from pullback.scipy.optimize.problems import (
    Map,
    Staged,
    choose,
    count,
    epsilon,
    floats,
    insist,
    known,
    scalar,
    settings,
    staged,
    staged_from,
    tolerance,
    warn_unless,
    with_args,
)
from pullback.scipy.optimize.results import Root
from pullback.scipy.optimize.searches import traced_once
from pullback.scipy.optimize.solutions import by_element, not_differentiable, solution

_RTOL = 4 * float(np.finfo(float).eps)
_SLACK = 1e-6  # a root that is further than this from holding, and than its tolerance explains, is a jump or a pole


class Sample(NamedTuple):
    x: Array
    f: Array


class Roots(NamedTuple):
    root: Array
    converged: Array
    zero_der: Array


class _Bracket(NamedTuple):
    """`best` and `far` have opposite signs, and `last` was the best before."""

    best: Sample
    far: Sample
    last: Sample
    step: Array
    step_before: Array
    trips: Any


def _interpolated(state: _Bracket) -> Array:
    """The step to the zero of the line through two of the samples, or of the inverse parabola through three."""
    best, far, last = state[:3]
    to_last, to_far = ((other.f - best.f) / (other.x - best.x) for other in (last, far))
    parabola = -best.f * (far.f * to_far - last.f * to_last) / (to_far * to_last * (far.f - last.f))
    return xp.where(last.x == far.x, -best.f / to_last, parabola)


@traced_once
def _narrow(f: Staged, a: Sample, b: Sample, xtol: float, rtol: float, maxiter: int, interpolates: bool) -> Root:
    """Brent's method (1973, chapter 4), or without its interpolation, bisection."""

    def ordered(state: _Bracket) -> _Bracket:
        swapped = state._replace(best=state.far, far=state.best, last=state.best)
        return choose(abs(state.far.f) < abs(state.best.f), swapped, state)

    def least_step(state: _Bracket) -> Array:
        return (xtol + rtol * abs(state.best.x)) / 2

    def is_wide(state: _Bracket) -> Array:
        return (state.best.f != 0) & (abs(state.far.x / 2 - state.best.x / 2) >= least_step(state))

    def trip(state: _Bracket) -> _Bracket:
        best, far, least = state.best, state.far, least_step(state)
        step = before = half = far.x / 2 - best.x / 2
        if interpolates:
            guess, limit = _interpolated(state), xp.minimum(abs(state.step_before), 3 * abs(half) - least)
            trusted = (abs(state.step_before) > least) & (abs(best.f) < abs(state.last.f)) & (2 * abs(guess) < limit)
            step, before = choose(trusted, (guess, state.step), (half, half))
        x = best.x + xp.where(abs(step) > least, step, xp.copysign(least, half))
        new = Sample(x, f(x))
        kept = _Bracket(new, far, best, step, before, state.trips + 1)
        crossed = kept._replace(far=best, step=x - best.x, step_before=x - best.x)
        return ordered(choose((new.f < 0) != (best.f < 0), crossed, kept))

    def goes_on(state: _Bracket) -> Any:
        return is_wide(state) & (state.trips < maxiter) & ~xp.isnan(state.best.f)

    last = while_loop(goes_on, trip, ordered(_Bracket(b, a, a, b.x - a.x, b.x - a.x, 0)))
    found = xp.where(xp.isnan(last.best.f), np.nan, last.best.x)
    converged = ~is_wide(last) & ~xp.isnan(found)
    iterations = last.trips + (converged & (last.trips > 0) if interpolates else 0)  # SciPy counts the last test too
    return Root(found, iterations, last.trips + 2, converged, "brentq" if interpolates else "bisect")


def _at_crossing(slack: float, f: Staged, x: Array) -> Array:
    """`f(x)`. Where its sign changes by a jump, that may move with anything, though no derivative of `f` shows it."""
    value, slope = jvp(stop_gradient(f), stop_gradient(x), xp.ones_like(x))
    jumps = ~(abs(value) <= slack * abs(slope) * (1 + abs(x)))
    return f(x) + not_differentiable(f, x, jumps)


def _bracketed(who: str, f: Function, a: Any, b: Any, xtol: float, rtol: float, maxiter: int, disp: bool) -> Root:
    if not tolerance(who, "xtol", xtol) > 0 or tolerance(who, "rtol", rtol) < _RTOL:
        raise error(
            ValueError, f"{who}: xtol or rtol is too small", f"xtol must be above 0, and rtol at least {_RTOL}."
        )
    ends = xp.stack([scalar(who, "a", a), scalar(who, "b", b)])
    function, start = staged_from(who, lambda x: scalar(who, "the result of f", f(x)), ends[0])
    frozen, rtol = stop_gradient(function), max(rtol, 4 * epsilon(start))
    first, second = (Sample(x, frozen(x)) for x in stop_gradient(ends.astype(start.dtype)))
    opposite = ~(xp.sign(first.f) * xp.sign(second.f) > 0)
    cause = f"{who}: f(a) and f(b) must have different signs"
    valid = opposite & ~xp.isnan(first.f) & ~xp.isnan(second.f)
    second = Sample(*(xp.where(valid, part, np.nan) for part in second))
    result = _narrow(frozen, first, second, xtol, rtol, count(who, "maxiter", maxiter, 0), who == "brentq")
    found = insist(opposite, result.root, ValueError, cause, "Widen the bracket.")
    found = insist(~xp.isnan(found), found, ValueError, f"{who}: a value of f is NaN", "Narrow the bracket.")
    result.converged &= ~xp.isnan(found)
    if disp:
        found = insist(result.converged, found, RuntimeError, f"{who}: Failed to converge after {maxiter} iterations")
    slack = max(_SLACK, 16 * xtol, 16 * rtol, epsilon(start) ** 0.5)
    result.root = solution(functools.partial(_at_crossing, slack), function, found, result.converged, by_element, slack)
    return result


def brentq(
    f: Function, a: ArrayLike, b: ArrayLike, args: Any = (), xtol: float = 2e-12, rtol: float = _RTOL,
    maxiter: int = 100, full_output: bool = False, disp: bool = True,
) -> Any:  # fmt: skip
    """A root of `f(x, *args)` between `a` and `b`, by Brent's method. `full_output` adds a record of the search.

    It is differentiable by `args` and what `f` closes over. Raises `ValueError` if `f` has one sign at both ends, and
    with `disp` a `RuntimeError` if it does not converge; under `pb.errstate(linalg="nan")` that root alone is NaN.

    >>> print(f"{pb.grad(lambda a: pb.scipy.optimize.brentq(lambda x: x * x - a, 0, 10))(4.0):.6f}")
    0.250000
    """
    result = _bracketed("brentq", with_args("brentq", f, args), a, b, xtol, rtol, maxiter, disp)
    return (result.root, result) if full_output else result.root


def bisect(
    f: Function, a: ArrayLike, b: ArrayLike, args: Any = (), xtol: float = 2e-12, rtol: float = _RTOL,
    maxiter: int = 100, full_output: bool = False, disp: bool = True,
) -> Any:  # fmt: skip
    """As `brentq`, by halving the bracket. It returns the better end of the last one.

    >>> from pullback.scipy.optimize import bisect
    >>> print(f"{bisect(lambda x: x * x - 2, 0, 2):.6f}")
    1.414214
    """
    result = _bracketed("bisect", with_args("bisect", f, args), a, b, xtol, rtol, maxiter, disp)
    return (result.root, result) if full_output else result.root


class _Iterate(NamedTuple):
    x: Array
    last: Sample  # for a secant
    converged: Array
    flat: Array
    trips: Any

    @property
    def running(self) -> Array:
        return ~self.converged & ~self.flat & xp.isfinite(self.x)


@traced_once
def _iterate(
    f: Staged, given: list[Staged | None], x: Array, other: Array, tol: float, rtol: float, maxiter: int
) -> _Iterate:
    """Secants from `other` if no derivative is `given`; Newton's method with one, and Halley's with two."""
    exact: Map = lambda x: jvp(f, x, xp.ones_like(x))[1]
    derivatives = [exact if d is None else d for d in given]

    def trip(state: _Iterate) -> _Iterate:
        x, value = state.x, f(state.x)
        slope = derivatives[0](x) if derivatives else (value - state.last.f) / (x - state.last.x)
        step = value / slope
        if len(derivatives) == 2:
            correction = step * derivatives[1](x) / slope / 2
            step = xp.where(abs(correction) < 1, step / (1 - correction), step)
        flat = (value != 0) & ((slope == 0) | xp.isinf(slope))
        converged = (value == 0) | (~flat & (abs(step) <= tol + rtol * abs(x)))
        new = xp.where((value == 0) | flat, x, x - step), Sample(x, value), converged, flat
        return _Iterate(*choose(state.running, new, state[:4]), state.trips + 1)

    here, there = Sample(x, x), Sample(x, x)
    if not derivatives:
        here, there = Sample(other, f(other)), Sample(x, f(x))
        here, there = choose(abs(here.f) < abs(there.f), (there, here), (here, there))
    state = _Iterate(here.x, there, xp.zeros(x.shape, bool), xp.zeros(x.shape, bool), 0)
    last: _Iterate = while_loop(lambda state: state.running.any() & (state.trips < maxiter), trip, state)
    return last


def _from_start(
    who: str, functions: list[Function | None], x0: Any, x1: Any, tol: float, rtol: float, maxiter: int
) -> tuple[Staged, _Iterate]:
    """`functions` are f and its given derivatives. None stands for the exact first one."""
    if not tolerance(who, "tol", tol) > 0:
        raise error(ValueError, f"{who}: tol is too small", "Give more than 0.")

    def like_start(f: Function) -> Map:
        def call(x: Array) -> Array:
            if (y := floats(f(x))).size not in (1, x.size):
                cause = f"{who}: a function returns the shape {y.shape} for a start of shape {x.shape}"
                raise error(ValueError, cause, "Give a start for each equation.")
            return y.reshape(x.shape) if y.size == x.size else xp.broadcast_to(y.reshape(()), x.shape)

        return call

    given, *derivatives = (f and like_start(f) for f in functions)
    assert given is not None
    f, start = staged_from(who, given, floats(x0))
    frozen, start = stop_gradient(f), stop_gradient(start)
    slopes = [None if d is None else stop_gradient(staged(who, d, start)) for d in derivatives]
    nudge = max(1e-4, epsilon(start) ** 0.5)
    other = start * (1 + nudge) + xp.where(xp.real(start) >= 0, nudge, -nudge).astype(start.dtype)
    if x1 is not None and not derivatives:
        other = xp.broadcast_to(stop_gradient(floats(x1)).astype(start.dtype), start.shape)
        other = insist(other != start, other, ValueError, f"{who}: x1 and x0 must be different")
    rtol = max(tolerance(who, "rtol", rtol), 4 * epsilon(start))
    return f, _iterate(frozen, slopes, start, other, tol, rtol, count(who, "maxiter", maxiter))


def _report(f: Staged, last: _Iterate, found: Array, derivatives: int, tol: float) -> Root:
    x = solution(Staged.__call__, f, found, last.converged, by_element, max(1e-3, 16 * tol))
    calls = last.trips * (1 + derivatives) + (derivatives == 0)
    return Root(x, last.trips, calls, last.converged, ("secant", "newton", "halley")[derivatives])


def newton(
    func: Function, x0: ArrayLike, fprime: Function | None = None, args: Any = (), tol: float = 1.48e-8,
    maxiter: int = 50, fprime2: Function | None = None, x1: ArrayLike | None = None, rtol: float = 0.0,
    full_output: bool = False, disp: bool = True,
) -> Any:  # fmt: skip
    """A root of `func(x, *args)` near `x0`: by secants, by Newton's method with `fprime`, or Halley's with `fprime2`.

    For an array of starts, `func` must treat each element alone. Roots are differentiable by `args` and what `func`
    closes over. With `disp`, it raises `RuntimeError` if no start converges. A start that fails beside others gives a
    warning and derivatives of NaN; in traced code, which cannot warn, it is NaN itself unless `full_output` tells.

    >>> print(pb.scipy.optimize.newton(lambda x, a: x * x - a, np.ones(3), args=(np.array([1, 4, 9]),)).round(6))
    [1. 2. 3.]
    """
    who = "newton"
    given = [func] if fprime is None else [func, fprime] if fprime2 is None else [func, fprime, fprime2]
    f, last = _from_start(who, [with_args(who, g, tuple(args)) for g in given], x0, x1, tol, rtol, maxiter)
    found, many = last.x, last.x.size > 1
    cause = f"{who}: Failed to converge after {maxiter} iterations"
    if many:
        found = insist((last.converged | last.flat).any(), found, RuntimeError, cause, "Start nearer to the roots.")
    elif disp:
        found = insist(~last.flat, found, RuntimeError, f"{who}: Derivative was zero", "Start from another point.")
        found = insist(last.converged, found, RuntimeError, cause, "Start nearer, or use brentq.")
    warn_unless(~last.flat.any(), f"{who}: Derivative was zero.", RuntimeWarning)
    if many:
        warn_unless((last.converged | last.flat).all(), f"{who}: some failed to converge.", RuntimeWarning)
        if not full_output and known(last.converged) is None:
            found = xp.where(last.converged, found, np.nan)
    result = _report(f, last, found, len(given) - 1, max(tol, rtol))
    if not full_output:
        return result.root
    return Roots(result.root, last.converged, last.flat) if many else (result.root, result)


def root_scalar(
    f: Function, args: Any = (), method: str | None = None, bracket: Any = None, fprime: Any = None,
    fprime2: Any = None, x0: ArrayLike | None = None, x1: ArrayLike | None = None, xtol: float | None = None,
    rtol: float | None = None, maxiter: int | None = None, options: Mapping[str, Any] | None = None,
) -> Root:  # fmt: skip
    """A root of `f(x, *args)` by "brentq", "bisect", "newton", "secant" or "halley", chosen as SciPy chooses.

    Without `fprime`, "newton" has the exact derivative. Unless the result has `converged`, its derivatives are NaN.

    >>> print(f"{pb.scipy.optimize.root_scalar(lambda x: x**3 - 8, bracket=(0, 5)).root:.6f}")
    2.000000
    """
    who, whole = "root_scalar", with_args("root_scalar", f, args)
    together = any(d and not callable(d) for d in (fprime, fprime2))  # f returns its derivatives too
    fprime = fprime or (together or None)

    def part(n: int, given: Any) -> Function | None:
        if n and callable(given):
            return with_args(who, given, args)
        return (lambda x: whole(x)[n]) if together and given else None

    value, slope, bend = part(0, True) or whole, part(1, fprime), part(2, fprime2)
    from_start = "halley" if slope and bend else "newton" if slope or x1 is None else "secant"
    method = (method or ("brentq" if bracket is not None else from_start)).lower()
    refuse_given(who, f'Use "brentq" in place of "{method}".', method=method in ("brenth", "ridder", "toms748"))
    derivatives = {"secant": [], "newton": [slope], "halley": [slope, bend]}
    options = {"xtol": xtol, "rtol": rtol, "maxiter": maxiter} | dict(options or {})
    if method in ("brentq", "bisect"):
        if bracket is None or len(bracket) < 2:
            raise error(ValueError, f"{who}: {method} needs a bracket", "Give bracket=(a, b).")
        chosen = settings(who, options, {"xtol": 2e-12, "rtol": _RTOL, "maxiter": 100})
        return _bracketed(method, value, bracket[0], bracket[1], disp=False, **chosen)
    if method not in derivatives:
        raise error(ValueError, f"{who}: there is no method {method!r}")
    if x0 is None or (method == "halley" and not (slope and bend)):
        cause = f"{who}: {method} needs x0" + ", fprime and fprime2" * (method == "halley")
        raise error(ValueError, cause, "Give a start as x0, or a bracket.")
    tol, rtol, maxiter = settings(who, options, {"xtol": 1.48e-8, "rtol": 0.0, "maxiter": 50}).values()
    function, last = _from_start(who, [value, *derivatives[method]], x0, x1, tol, rtol, maxiter)
    return _report(function, last, last.x, len(derivatives[method]), max(tol, rtol))
