"""`least_squares` and `curve_fit`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback import linalg
from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.functional.control import require_functions
from pullback.functional.derivatives import Function
from pullback.functional.failures import with_leniency
from pullback.numpy.arguments import check_option
from pullback.scipy.arguments import refuse_given
from pullback.scipy.optimize import trust_region
from pullback.scipy.optimize.problems import (
    Box,
    Staged,
    box_of,
    count,
    first_of,
    insist,
    real,
    scalar,
    shaped,
    staged,
    staged_from,
    tolerance,
    vector,
    warn_unless,
    with_args,
)
from pullback.scipy.optimize.results import Solved, message_of
from pullback.scipy.optimize.solutions import least_value, not_differentiable
from pullback.scipy.optimize.squares import LOSSES, Squares, covariance
from pullback.scipy.optimize.trust_region import BOTH, EXHAUSTED, FTOL, GTOL, NOT_FINITE, XTOL, Options, State

MESSAGES = {
    NOT_FINITE: "The residuals or their Jacobian are not finite at the start.",
    EXHAUSTED: "The function was called as often as allowed.",
    GTOL: "The gradient is within `gtol`.",
    FTOL: "The cost changes by less than `ftol`.",
    XTOL: "The step is within `xtol`.",
    BOTH: "The cost changes by less than `ftol`, and the step is within `xtol`.",
}
AS_MINPACK = {NOT_FINITE: 0, EXHAUSTED: 5, GTOL: 4, FTOL: 1, XTOL: 2, BOTH: 3}
MINPACK_MESSAGES = {code: MESSAGES[status] for status, code in AS_MINPACK.items()}
MINPACK_TOL = 1.49012e-08


def minpack_status(status: Array) -> Array:
    return first_of(*((status == ours, code) for ours, code in AS_MINPACK.items()), otherwise=0)


def minpack_options(
    who: str, start: Array, ftol: float = MINPACK_TOL, xtol: float = MINPACK_TOL, gtol: float = 0.0, maxfev: int = 0,
    epsfcn: Any = None, factor: float = 100, diag: Any = None,
) -> Options:  # fmt: skip
    """From the arguments of SciPy's `leastsq`. `epsfcn` is a step for finite differences, of which there are none."""
    ftol, xtol, gtol = tolerance(who, "ftol", ftol), tolerance(who, "xtol", xtol), tolerance(who, "gtol", gtol)
    calls = count(who, "maxfev", maxfev, 0) or 200 * (start.size + 1)
    weights = None if diag is None else _positive(who, "diag", diag, start)
    return Options(ftol, xtol, gtol, calls, weights, tolerance(who, "factor", factor), True)


def _positive(who: str, name: str, given: Any, like: Array) -> Array:
    if isinstance(given, str) or (array := real(who, name, given)).shape not in ((), (1,), like.shape):
        raise error(ValueError, f"{who}: {name} must be one positive number, or one for each of {like.size} unknowns")
    array = xp.broadcast_to(array.astype(like.dtype), like.shape)
    return insist((array > 0) & (array < np.inf), array, ValueError, f"{who}: {name} must be positive and finite")


def _box(who: str, bounds: Any, like: Array) -> Box | None:
    if hasattr(bounds, "lb"):
        return box_of(who, bounds.lb, bounds.ub, like)
    if len(bounds) != 2:
        raise error(ValueError, f"{who}: bounds has {len(bounds)} elements", "Give (lower, upper).")
    if like.size > 1 and any(real(who, "a bound", end).shape == (1,) for end in bounds):
        cause = f"{who}: a list of one bound does not fit {like.size} unknowns"
        raise error(ValueError, cause, "Give a number for all, or a list with one for each.")
    return box_of(who, bounds[0], bounds[1], like)


def _feasible(who: str, start: Array, box: Box | None) -> Array:
    if box is None:
        return start
    start = insist(box.lower < box.upper, start, ValueError, f"{who}: each lower bound must be less than its upper one")
    return insist(~((start < box.lower) | (start > box.upper)), start, ValueError, f"{who}: x0 is outside the bounds")


def _loss(who: str, loss: Any, f_scale: Any, like: Array) -> Staged | None:
    if not callable(loss):
        check_option("loss", loss, *LOSSES)
    if (rho := loss if callable(loss) else LOSSES[loss]) is None:
        return None
    square = scalar(who, "f_scale", f_scale).astype(like.dtype) ** 2

    def scaled(f: Array) -> list[Array]:
        rows = rho(f * f / square)
        value, slope, bend = shaped(who, "the result of loss", rows, (3, f.size)) if callable(loss) else rows
        return [value * square, slope, bend / square]

    return staged(who, scaled, like)


def _problem(
    who: str, fun: Function, start: Array, jac: Any, bounds: Any, method: str, ftol: float | None = 1e-8,
    xtol: float | None = 1e-8, gtol: float | None = 1e-8, x_scale: Any = None, loss: Any = "linear",
    f_scale: ArrayLike = 1.0, diff_step: Any = None, tr_solver: str | None = None, tr_options: Any = None,
    jac_sparsity: Any = None, max_nfev: int | None = None, verbose: int = 0, callback: Any = None, workers: Any = None,
) -> tuple[Squares, Array, Options]:  # fmt: skip
    """Checks the arguments of `least_squares`. Those for finite differences and inner solvers change nothing."""
    refuse_given(who, "Print from the function with pb.debug_print.", verbose=verbose != 0, callback=callback)
    refuse_given(who, "The Jacobian is dense here. SciPy's solver takes pb.sparse_jacobian.", jac_sparsity=jac_sparsity)
    check_option("method", method, "trf", "dogbox", "lm")
    check_option("tr_solver", tr_solver, None, "exact", "lsmr")
    residuals, start = staged_from(who, lambda x: vector(who, "the result of fun", fun(x)), start)
    squares, shape = Squares(residuals), (*residuals.shape, start.size)
    if callable(jac):
        squares.jac = staged(who, lambda x: shaped(who, "the result of jac", jac(x), shape), start)
    else:
        check_option("jac", jac, "2-point", "3-point", "cs")
    squares.box = _box(who, bounds, start)
    squares.loss = _loss(who, loss, f_scale, xp.zeros(shape[0], start.dtype))
    if method == "lm" and (squares.box or squares.loss or shape[0] < shape[1]):
        cause = f'{who}: the method "lm" takes no bounds, no loss, and no fewer residuals than unknowns'
        raise error(ValueError, cause, 'Use method="trf".')

    ftol, xtol, gtol = (
        tolerance(who, name, tol or 0) for name, tol in [("ftol", ftol), ("xtol", xtol), ("gtol", gtol)]
    )
    if max(ftol, xtol, gtol) < np.finfo(float).eps:
        raise error(ValueError, f"{who}: ftol, xtol and gtol are all below the rounding error", "Raise one of them.")
    if method == "lm" and min(ftol, xtol, gtol) < np.finfo(float).eps:
        raise error(ValueError, f'{who}: the method "lm" needs ftol, xtol and gtol all above the rounding error')
    x_scale = ("jac" if method == "lm" else 1.0) if x_scale is None else x_scale
    weights = None if isinstance(x_scale, str) and x_scale == "jac" else 1 / _positive(who, "x_scale", x_scale, start)
    calls = 100 * start.size if max_nfev is None else count(who, "max_nfev", max_nfev)
    options = Options(ftol, xtol, gtol, calls, weights, 100 if method == "lm" else 1, method == "lm")
    return squares, _feasible(who, start, squares.box), options


def _started(who: str, last: State, kind: type[Exception]) -> Array:
    cause = f"{who}: the residuals or their Jacobian are not finite at the start"
    return insist(last.status != NOT_FINITE, last.point.x, kind, cause, "Start from another point.")


def least_squares(
    fun: Function, x0: ArrayLike, jac: Any = "2-point", bounds: Any = (-np.inf, np.inf), method: str = "trf",
    ftol: float | None = 1e-8, xtol: float | None = 1e-8, gtol: float | None = 1e-8, x_scale: Any = None,
    loss: Any = "linear", f_scale: ArrayLike = 1.0, diff_step: Any = None, tr_solver: str | None = None,
    tr_options: Any = None, jac_sparsity: Any = None, max_nfev: int | None = None, verbose: int = 0, args: Any = (),
    kwargs: Mapping[str, Any] | None = None, callback: Any = None, workers: Any = None,
) -> Solved:  # fmt: skip
    """Minimises half the sum of the squares of `fun(x, *args)`, or of their `loss`, within `bounds`.

    One trust-region method serves for all three of SciPy's, with the scaling and the stopping tests of the one named.
    The Jacobian is dense, and exact unless `jac` is a function. `x`, `fun`, `cost` and `jac` are differentiable by
    `args`, by what `fun` closes over, by `f_scale` and by the bounds; without `success` the derivatives are NaN.

    >>> fit = lambda y: pb.scipy.optimize.least_squares(lambda x: x - y, 0.0, loss="huber").x[0]
    >>> print(pb.grad(fit)(np.array([1.0, 1.2, 9.0])).round(6))  # the outlier has no say
    [0.5 0.5 0. ]
    """
    who, args = "least_squares", tuple(args)
    squares, start, options = _problem(
        who, with_args(who, fun, args, kwargs), vector(who, "x0", x0),
        with_args(who, jac, args, kwargs) if callable(jac) else jac, bounds, method, ftol, xtol, gtol, x_scale, loss,
        f_scale, diff_step, tr_solver, tr_options, jac_sparsity, max_nfev, verbose, callback, workers,
    )  # fmt: skip
    last = squares.search(start, options)
    found, sides = _started(who, last, ValueError), squares.sides(last.point)
    status = xp.where(xp.isnan(found).any(), NOT_FINITE, last.status)  # so that no field is read without the check
    x = squares.minimum(found, success := status > 0, sides)
    _, weighted, columns = squares.linearise(x)
    gradient = xp.sum(columns * weighted, 1)
    cost = least_value(Squares.cost, Squares.gradient, squares, x, success, sides)
    return Solved(
        frozenset(MESSAGES.items()), success, status, x, weighted if squares.loss is None else squares.fun(x),
        last.nfev, last.moves, jac=columns.T, cost=cost, grad=gradient,
        optimality=trust_region.optimality(squares.box, x, gradient),
        active_mask=xp.zeros(x.shape, np.int64) if sides is None else sides,
    )  # fmt: skip


def _default_start(f: Function, bounds: Any) -> Array:
    """Ones, or the middle between two bounds, or 1 away from a single bound."""
    try:
        parameters = inspect.signature(f).parameters.values()
        n = sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters) - 1
    except ValueError:
        n = 0
    if n < 1:
        raise error(ValueError, "curve_fit: the signature of f does not tell the number of parameters", "Give p0.")
    if (box := _box("curve_fit", bounds, xp.ones(n))) is None:
        return xp.ones(n)
    below, above = box.lower > -np.inf, box.upper < np.inf
    middle = (box.lower + box.upper) / 2
    return first_of((below & above, middle), (below, box.lower + 1), (above, box.upper - 1), otherwise=1.0)


def _whitening(sigma: Any, size: int, kept: Array | None) -> Function:
    """What makes residuals, or the rows of their Jacobian, independent and of variance 1, and omitted ones zero."""

    def masked(rows: Array) -> Array:
        return rows if kept is None else xp.where(kept, rows.T, 0).T

    if sigma is None:
        return masked
    sigma = real("curve_fit", "sigma", sigma).astype(np.float64)
    if sigma.size == 1 or sigma.shape == (size,):
        weights = 1 / sigma.reshape(-1)
        return lambda rows: masked((rows.T * weights).T)
    if sigma.shape != (size, size):
        cause = f"curve_fit: sigma has the shape {sigma.shape}, for {size} points"
        raise error(ValueError, cause, "Give a standard deviation for each point, or their covariance matrix.")
    with with_leniency(True):
        factor = linalg.cholesky(sigma if kept is None else xp.where(kept & kept[:, None], sigma, xp.eye(size)))
    factor = insist(xp.isfinite(factor).all(), factor, ValueError, "curve_fit: sigma must be positive definite")
    return lambda rows: linalg.solve_triangular(factor, masked(rows), lower=True)


def _coordinates(xdata: Any) -> Any:
    """Lists, tuples and arrays become float64, and stay NumPy's if they hold nothing else. Other objects pass."""
    if not isinstance(xdata, list | tuple | np.ndarray | Array):
        return xdata
    ours = any(isinstance(leaf, Array) for leaf in tree.flatten(xdata)[0])
    return xp.asarray(xdata, np.float64) if ours else np.asarray(xdata, np.float64)


def curve_fit(
    f: Function, xdata: Any, ydata: ArrayLike, p0: ArrayLike | None = None, sigma: ArrayLike | None = None,
    absolute_sigma: bool = False, check_finite: bool | None = None, bounds: Any = (-np.inf, np.inf),
    method: str | None = None, jac: Any = None, *, full_output: bool = False, nan_policy: str | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:  # fmt: skip
    """The parameters with which `f(xdata, *parameters)` fits `ydata` best, and their covariance, in float64.

    Both are differentiable by the data, `sigma`, the bounds and what `f` closes over. The covariance is infinite if
    the data do not determine every parameter. Points that `nan_policy="omit"` leaves out stay in `fvec`, as zeros.
    Raises `RuntimeError` if the fit does not converge; under `pb.errstate(linalg="nan")` that fit alone is NaN.

    >>> t = np.linspace(0, 2, 9)
    >>> fit = lambda y: pb.scipy.optimize.curve_fit(lambda t, size, rate: size * pb.exp(-rate * t), t, y)[0]
    >>> print(pb.vmap(fit)(3 * np.exp(-np.outer([0.5, 2.0], t))).round(6))
    [[3.  0.5]
     [3.  2. ]]
    """
    who = "curve_fit"
    require_functions(who, "The order is (f, xdata, ydata).", f)
    check_option("nan_policy", nan_policy, None, "raise", "omit")
    if "args" in kwargs:
        raise error(ValueError, f"{who}: it takes no `args`", "Let f close over them.")
    start = _default_start(f, bounds) if p0 is None else real(who, "p0", p0).astype(np.float64).reshape(-1)
    xdata, y = _coordinates(xdata), real(who, "ydata", ydata).astype(np.float64)
    if not y.size:
        raise error(ValueError, f"{who}: ydata must not be empty")
    data, kept = [y, *([xp.asarray(xdata)] if isinstance(xdata, np.ndarray | Array) else [])], None
    if check_finite or (check_finite is None and nan_policy is None):
        for part in data:
            cause = f"{who}: the data hold a NaN or an infinity"
            start = insist(xp.isfinite(part).all(), start, ValueError, cause, 'nan_policy="omit" leaves NaNs out.')
    elif nan_policy == "raise":
        for part in data:
            start = insist(~xp.isnan(part).any(), start, ValueError, f"{who}: the data hold a NaN")
    elif nan_policy == "omit":
        kept = ~xp.isnan(xp.concatenate([part.reshape(-1, y.size) for part in data])).any(0)
    whiten = _whitening(sigma, y.size, kept)

    def residuals(p: Array) -> Any:
        return whiten(vector(who, "f(xdata) - ydata", real(who, "the result of f", f(xdata, *p)) - y))

    def jacobian(p: Array) -> Any:
        rows = real(who, "the result of jac", jac(xdata, *p))
        return whiten(shaped(who, "the result of jac", rows.T if by_columns else rows, (y.size, p.size)))

    bounded, by_columns = _box(who, bounds, start) is not None, kwargs.pop("col_deriv", False)
    method, derivative = method or ("trf" if bounded else "lm"), jacobian if callable(jac) else jac or "2-point"
    if method == "lm":
        if 1 != y.size < start.size:
            raise error(TypeError, f"{who}: {start.size} parameters are more than the {y.size} data points")
        squares, start, _ = _problem(who, residuals, start, derivative, bounds, method)
        options = minpack_options(who, start, **kwargs)
    else:
        kwargs.setdefault("max_nfev", kwargs.pop("maxfev", None))
        squares, start, options = _problem(who, residuals, start, derivative, bounds, method, **kwargs)

    last = squares.search(start, options)
    found, success = _started(who, last, RuntimeError if method == "lm" else ValueError), last.status > 0
    cause = f"{who}: Optimal parameters not found in {options.max_nfev} calls of f"
    remedy = 'Give a better p0 or a larger maxfev. Under pb.errstate(linalg="nan"), a failed fit is NaN instead.'
    best = squares.minimum(insist(success, found, RuntimeError, cause, remedy), success, squares.sides(last.point))

    cost, weighted, columns = squares.linearise(best)
    spread, estimable = covariance(columns)
    if not absolute_sigma:
        freedom = (weighted.size if kept is None else kept.sum()) - best.size
        spread, estimable = spread * (2 * cost / freedom), estimable & (freedom > 0)
    warn_unless(estimable | ~success, "Covariance of the parameters could not be estimated")
    spread = xp.where(estimable, spread, xp.where(success, np.inf, np.nan)) + not_differentiable(
        squares, best, ~estimable
    )
    if not full_output:
        return best, spread
    status = minpack_status(last.status) if method == "lm" else last.status
    return best, spread, {"nfev": last.nfev, "fvec": squares.fun(best)}, message_of(MESSAGES, last.status), status
