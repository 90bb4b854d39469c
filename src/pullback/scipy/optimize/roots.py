"""`root`, `fsolve`, `leastsq` and `fixed_point`: systems of equations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.functional.control import while_loop
from pullback.functional.derivatives import Function, stop_gradient
from pullback.numpy.arguments import check_option
from pullback.scipy.arguments import refuse_given
from pullback.scipy.optimize.fits import MINPACK_MESSAGES, MINPACK_TOL, minpack_options, minpack_status
from pullback.scipy.optimize.problems import (
    Staged,
    count,
    epsilon,
    first_of,
    floats,
    insist,
    known,
    real,
    settings,
    shaped,
    staged,
    staged_from,
    tolerance,
    warn_unless,
    with_args,
)
from pullback.scipy.optimize.results import Solved, message_of
from pullback.scipy.optimize.solutions import densely, iteratively, not_differentiable, solution
from pullback.scipy.optimize.squares import Squares, covariance
from pullback.scipy.optimize.trust_region import EXHAUSTED

MESSAGES = {
    1: "The solution converged.",
    2: "The function was called as often as allowed.",
    5: "The iteration is not making progress, and this is no root.",
}


def _system(who: str, fun: Function, jac: Any, x0: ArrayLike, by_columns: bool) -> tuple[Squares, Array]:
    """`jac` is a function, or whether `fun` returns the Jacobian too."""
    both = not callable(jac) and bool(jac)

    def values(x: Array) -> Array:
        return real(who, "the function's result", fun(x)[0] if both else fun(x)).reshape(-1)

    def jacobian(x: Array) -> Array:
        given = fun(x)[1] if both else jac(x)
        matrix = shaped(who, "the Jacobian", given, (x.size, *f.shape) if by_columns else (*f.shape, x.size))
        return matrix.T if by_columns else matrix

    if not (start := real(who, "x0", x0).reshape(-1)).size:
        raise error(ValueError, f"{who}: x0 is empty")
    f, start = staged_from(who, values, start)
    return Squares(f, staged(who, jacobian, start) if jac else None), start


def _find_root(who: str, system: Squares, start: Array, xtol: float, **options: Any) -> Solved:
    if system.fun.shape != start.shape:
        cause = f"{who}: the function returns {system.fun.shape[0]} values for {start.size} unknowns"
        raise error(TypeError, cause, "Return one for each, or use least_squares.")
    last = system.search(start, minpack_options(who, start, ftol=16 * epsilon(start), xtol=xtol, **options))
    # The search also ends at a least sum of squares. At a root, an error in `x` within the tolerance explains the rest.
    f, columns = stop_gradient(system).with_columns(found := last.point.x)
    sizes = abs(found) + 1e-4 * xp.where(start == 0, 1, abs(stop_gradient(start)))
    reach = xp.sum(abs(columns.T) * sizes, 1)
    success = xp.all((f == 0) | ((abs(f) <= 16 * max(xtol, epsilon(f)) * reach) & xp.isfinite(reach)))
    status = first_of((success, 1), (last.status == EXHAUSTED, 2), otherwise=5)
    x = solution(Staged.__call__, system.fun, found, success, densely)
    return Solved(frozenset(MESSAGES.items()), success, status, x, system.fun(x), last.nfev, last.moves, method="hybr")


def _find_least(who: str, system: Squares, start: Array, **options: Any) -> Solved:
    if system.fun.shape < start.shape:
        cause = f"{who}: the function returns only {system.fun.shape[0]} values for {start.size} unknowns"
        raise error(TypeError, cause, "Use least_squares.")
    last = system.search(start, minpack_options(who, start, **options))
    x = system.minimum(last.point.x, success := last.status > 0, None)
    f, columns = system.with_columns(x)
    spread, estimable = covariance(columns)
    spread = xp.where(estimable, spread, np.inf) + not_differentiable(system, x, ~(estimable & success))
    return Solved(
        frozenset(MINPACK_MESSAGES.items()), success, minpack_status(last.status), x, f, last.nfev, last.moves,
        cov_x=spread, method="lm",
    )  # fmt: skip


def root(
    fun: Function, x0: ArrayLike, args: Any = (), method: str = "hybr", jac: Any = None, tol: float | None = None,
    callback: Any = None, options: Mapping[str, Any] | None = None,
) -> Solved:  # fmt: skip
    """The vector `x` with `fun(x, *args) == 0`. As in SciPy, the method "lm" is content with a least sum of squares.

    Both methods are the trust region of `least_squares`, with the exact Jacobian unless `jac` gives one. `x` is
    differentiable by `args` and what `fun` closes over; without `success` the derivatives are NaN. The result lacks
    MINPACK's factors `fjac`, `r` and `qtf`.

    >>> cube_root = lambda a: pb.scipy.optimize.root(lambda x: x**3 - a, 1.0).x[0]
    >>> print(f"{cube_root(8.0):.6f} {1 / pb.grad(cube_root)(8.0):.6f}")
    2.000000 12.000000
    """
    who, method = "root", method.lower()
    refuse_given(who, "Print from the function with pb.debug_print.", callback=callback)
    refuse_given(who, f'Use "hybr" or "lm" in place of "{method}".', method=method not in ("hybr", "lm"))
    own = {"maxfev": 0} if method == "hybr" else {"maxiter": 0, "ftol": MINPACK_TOL, "gtol": 0.0}
    shared = {"col_deriv": False, "xtol": MINPACK_TOL if tol is None else tol, "factor": 100, "diag": None}
    chosen = settings(who, options, own | shared, "eps", "band")
    jac = with_args(who, jac, args) if callable(jac) else jac
    system, start = _system(who, with_args(who, fun, args), jac, x0, chosen.pop("col_deriv"))
    if method == "hybr":
        return _find_root(who, system, start, **chosen)
    return _find_least(who, system, start, maxfev=chosen.pop("maxiter"), **chosen)


def _bare(found: Solved) -> Array:
    """Its point, after a warning if it failed. Traced code cannot warn, so there a failure is NaN."""
    if known(found.success) is None:
        return found.x + xp.where(found.success, 0, np.nan).astype(found.x.dtype)
    warn_unless(found.success, found.message, RuntimeWarning)
    return found.x


def fsolve(
    func: Function, x0: ArrayLike, args: Any = (), fprime: Function | None = None, full_output: int = 0,
    col_deriv: int = 0, xtol: float = MINPACK_TOL, maxfev: int = 0, band: Any = None, epsfcn: float | None = None,
    factor: float = 100, diag: ArrayLike | None = None,
) -> Any:  # fmt: skip
    """The vector `x` with `func(x, *args) == 0`, as `root` finds it. `full_output` adds `info`, `ier` and a message.

    If it fails, it warns and returns the last point, whose derivatives are NaN. Code that is traced cannot warn, so
    there the point itself is NaN, unless `full_output` is there to tell.

    >>> print(pb.scipy.optimize.fsolve(lambda x: [x[0] + x[1] - 3, x[0] * x[1] - 2], [0.0, 3.0]).round(6))
    [1. 2.]
    """
    who = "fsolve"
    jac = fprime and with_args(who, fprime, args)
    system, start = _system(who, with_args(who, func, args), jac, x0, bool(col_deriv))
    found = _find_root(who, system, start, xtol, maxfev=maxfev, factor=factor, diag=diag)
    if full_output:
        info = {"nfev": found.nfev, "njev": found.njev, "fvec": found.fun}
        return found.x, info, found.status, message_of(MESSAGES, found.status)
    return _bare(found)


def leastsq(
    func: Function, x0: ArrayLike, args: Any = (), Dfun: Function | None = None, full_output: bool = False,
    col_deriv: bool = False, ftol: float = MINPACK_TOL, xtol: float = MINPACK_TOL, gtol: float = 0.0, maxfev: int = 0,
    epsfcn: float | None = None, factor: float = 100, diag: ArrayLike | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    """The `x` with the least sum of the squares of `func(x, *args)`, and a status that is 1 to 4 if it was found.

    It fails as `fsolve` does. `full_output` puts between them the inverse of `J.T @ J`, which is infinite where SciPy's
    is None, then `info` and a message.

    >>> print(pb.scipy.optimize.leastsq(lambda x: x - np.array([1.0, 2.0, 6.0]), 0.0)[0].round(6))
    [3.]
    """
    who = "leastsq"
    jac = Dfun and with_args(who, Dfun, args)
    system, start = _system(who, with_args(who, func, args), jac, x0, bool(col_deriv))
    found = _find_least(who, system, start, ftol=ftol, xtol=xtol, gtol=gtol, maxfev=maxfev, factor=factor, diag=diag)
    if full_output:
        info = {"nfev": found.nfev, "njev": found.njev, "fvec": found.fun}
        return found.x, found.cov_x, info, found.message, found.status
    return _bare(found), found.status


def fixed_point(
    func: Function, x0: ArrayLike, args: Any = (), xtol: float = 1e-8, maxiter: int = 500, method: str = "del2"
) -> Array:
    """The `x` with `func(x, *args) == x`, by iteration, which "del2" speeds up in each element as Aitken did.

    It is differentiable by `args` and what `func` closes over. Raises `RuntimeError` if it does not converge.

    >>> print(f"{pb.scipy.optimize.fixed_point(pb.cos, 1.0):.6f}")
    0.739085
    """
    who = "fixed_point"
    check_option("method", method, "del2", "iteration")
    given, maxiter, start = with_args(who, func, tuple(args)), count(who, "maxiter", maxiter), floats(x0)
    f, start = staged_from(who, lambda x: floats(given(x)), start)
    if f.shape != start.shape:  # as for one start and an array of parameters
        start = xp.broadcast_to(start, np.broadcast_shapes(f.shape, start.shape))
        f = staged(who, lambda x: xp.broadcast_to(floats(given(x)), x.shape), start)
    step, xtol = stop_gradient(f), max(tolerance(who, "xtol", xtol), 4 * epsilon(start))

    def trip(state: tuple[Any, ...]) -> tuple[Any, ...]:
        trips, _, x = state
        new = once = step(x)
        if method == "del2":
            twice = step(once)
            bend = twice - 2 * once + x
            new = xp.where(bend != 0, x - (once - x) ** 2 / bend, twice)
        return trips + 1, xp.max(abs(new - x) / xp.where(x != 0, abs(x), 1)), new

    state = (0, xp.full((), np.inf, abs(start).dtype), stop_gradient(start))
    _, change, found = while_loop(lambda state: (state[0] < maxiter) & (state[1] >= xtol), trip, state)
    cause = f"{who}: Failed to converge after {maxiter} iterations"
    found = insist(change < xtol, found, RuntimeError, cause, "Start nearer, or use root.")
    return solution(lambda f, x: x - f(x), f, found, change < xtol, iteratively if start.dtype.kind == "c" else None)
