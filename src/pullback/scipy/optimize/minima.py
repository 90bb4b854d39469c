"""`minimize`, and the function that it is usually tried on."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.functional.derivatives import Function, grad, stop_gradient, value_and_grad
from pullback.scipy.arguments import refuse_given
from pullback.scipy.optimize import quasi_newton
from pullback.scipy.optimize.problems import (
    Box,
    Staged,
    box_of,
    count,
    floats,
    insist,
    scalar,
    settings,
    shaped,
    staged_from,
    tolerance,
    vector,
    with_args,
)
from pullback.scipy.optimize.quasi_newton import CONVERGED, EXHAUSTED, NOT_FINITE, STALLED, Dense, Limited, Options
from pullback.scipy.optimize.results import Solved
from pullback.scipy.optimize.searches import traced_once
from pullback.scipy.optimize.solutions import least_value, not_differentiable, solution

MESSAGES = {
    CONVERGED: "The search has converged.",
    EXHAUSTED: "The search took as many steps, or calls of the function, as allowed.",
    STALLED: "No step lowers the function, though its gradient is not within the tolerance.",
    NOT_FINITE: "The function or its gradient is not finite at the start.",
}
_OUTSIDE = "pb.minimize has all of SciPy's methods, constraints and callbacks, but is not itself differentiable."


@dataclasses.dataclass(eq=False)
class Objective:
    function: Staged  # whose second result, if it has one, is the gradient
    box: Box | None

    def value(self, x: Array) -> Array:
        return self.function(x)

    def with_gradient(self, x: Array) -> tuple[Array, Array]:
        given = len(self.function.program.outputs) > 1
        value, gradient = self.function.results(x) if given else value_and_grad(self.function)(x)
        return value, gradient

    def gradient(self, x: Array) -> Array:
        return self.with_gradient(x)[1]

    def minimum(self, found: Array, succeeded: Array, sides: Array | None) -> Array:
        return solution(_stationary, (self, sides), found, succeeded)


@traced_once
def _search(objective: Objective, start: Array, inverse: Dense | Limited, options: Options) -> quasi_newton.State:
    return quasi_newton.search(objective.with_gradient, start, inverse, objective.box, options)


def _stationary(problem: tuple[Objective, Any], x: Array) -> Array:
    objective, sides = problem
    gradient = objective.gradient(x)
    return gradient if objective.box is None else objective.box.held(sides, x, gradient)


def _box(bounds: Any, start: Array) -> Box | None:
    if bounds is None:
        return None
    if hasattr(bounds, "lb"):
        return box_of("minimize", bounds.lb, bounds.ub, start)
    pairs = [tuple(pair) for pair in bounds]
    if any(len(pair) != 2 for pair in pairs):
        raise error(
            ValueError, "minimize: a bound is no pair", "Give (lower, upper) for each unknown, with None for none."
        )
    lower, upper = (
        [none if pair[n] is None else pair[n] for pair in pairs] for n, none in enumerate([-np.inf, np.inf])
    )
    return box_of("minimize", lower, upper, start)


def _method(method: str, tol: float | None, given: Any, start: Array) -> tuple[Dense | Limited, Options]:
    who, n, gtol = "minimize", start.size, 1e-5 if tol is None else tol
    unused = "eps", "finite_diff_rel_step", "workers"
    inverse: Dense | Limited
    if method == "bfgs":
        own = {"maxiter": 200 * n, "xrtol": 0, "norm": np.inf, "c1": 1e-4, "c2": 0.9, "hess_inv0": np.eye(n)}
        chosen = settings(who, given, {"gtol": gtol, **own}, *unused)
        inverse = Dense(stop_gradient(shaped(who, "hess_inv0", chosen.pop("hess_inv0"), (n, n)).astype(start.dtype)))
    else:
        own = {"ftol": 2.220446049250313e-09 if tol is None else tol, "maxiter": 15000, "maxfun": 15000, "maxls": 20}
        chosen = settings(who, given, {"gtol": gtol, "maxcor": 10, **own}, *unused)
        inverse = Limited(*xp.zeros((2, count(who, "maxcor", chosen.pop("maxcor")), n), start.dtype))
    checked: dict[str, Any] = {
        name: count(who, name, value, 0) if name.startswith("max") else tolerance(who, name, value)
        for name, value in chosen.items()
    }
    options = Options(**checked)
    if not 0 < options.c1 < options.c2 < 1:
        raise error(ValueError, f"{who}: c1 and c2 must satisfy 0 < c1 < c2 < 1")
    return inverse, options


def minimize(
    fun: Function, x0: ArrayLike, args: Any = (), method: str | None = None, jac: Any = None, hess: Any = None,
    hessp: Any = None, bounds: Any = None, constraints: Any = (), tol: float | None = None, callback: Any = None,
    options: Mapping[str, Any] | None = None,
) -> Solved:  # fmt: skip
    """A minimum of `fun(x, *args)` near `x0`, by "BFGS" or, as is the default with `bounds`, by "L-BFGS-B".

    The gradient is exact, unless `jac` is a function, or True for a `fun` that returns it too. `x` and `fun` are
    differentiable by `args`, what `fun` closes over and the bounds; without `success` the derivatives are NaN.
    `hess_inv` is the search's estimate, and has no derivative. `pb.minimize` has SciPy's other methods.

    >>> least = lambda a: pb.scipy.optimize.minimize(lambda x: pb.sum(pb.exp(x) - a * x), [0.0]).x[0]
    >>> print(f"{least(2.0):.4f} {pb.grad(least)(2.0):.4f}")  # log(a), and its derivative
    0.6931 0.5000
    """
    who = "minimize"
    refuse_given(who, _OUTSIDE, constraints=bool(constraints), callback=callback, hess=hess, hessp=hessp)
    name = str(method or ("BFGS" if bounds is None else "L-BFGS-B")).lower()
    refuse_given(who, f'Use "BFGS" or "L-BFGS-B", not {method!r}. {_OUTSIDE}', method=name not in ("bfgs", "l-bfgs-b"))
    if name == "bfgs":
        refuse_given(who, 'BFGS takes none: use method="L-BFGS-B".', bounds=bounds)
    f = with_args(who, fun, args)

    def results(x: Array) -> list[Array]:
        value, *gradient = f(x) if jac is True else [f(x), with_args(who, jac, args)(x)] if callable(jac) else [f(x)]
        return [scalar(who, "the result of fun", value), *(shaped(who, "the gradient", g, x.shape) for g in gradient)]

    function, start = staged_from(who, results, vector(who, "x0", x0))
    objective = Objective(function, _box(bounds, start))
    frozen, start = stop_gradient((objective, start))
    if box := frozen.box:
        start = insist(
            box.lower <= box.upper, box.clip(start), ValueError, f"{who}: a lower bound is above its upper one"
        )
    inverse, chosen = _method(name, tol, options, start)
    last = _search(frozen, start, inverse, chosen)

    success, sides = last.status == CONVERGED, box and quasi_newton.sides(box, last.point)
    x = objective.minimum(last.point.x, success, sides)
    estimates, layout = tree.flatten(last.inverse)
    inverse = layout.unflatten(part + not_differentiable(objective, x) for part in estimates)  # type: ignore[assignment]
    least = least_value(Objective.value, Objective.gradient, objective, x, success, sides)
    return Solved(
        frozenset(MESSAGES.items()), success, last.status, x, least, last.nfev, last.nfev, last.nit,
        objective.gradient(x), inverse.matrix if isinstance(inverse, Dense) else inverse,
    )  # fmt: skip


def rosen(x: ArrayLike) -> Array:
    """Rosenbrock's function along the first axis: a curved valley, whose lowest point is all ones."""
    point = floats(x)
    return xp.sum(100 * (point[1:] - point[:-1] ** 2) ** 2 + (1 - point[:-1]) ** 2, 0)


def rosen_der(x: ArrayLike) -> Array:
    """The gradient of `rosen`."""
    gradient: Array = grad(lambda x: rosen(x).sum())(floats(x))
    return gradient
