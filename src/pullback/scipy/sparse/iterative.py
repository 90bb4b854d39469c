"""The iterative solvers. They compile whole, and each derivative is another solve by the same method."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse.linalg
from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error, user_place
from pullback.core.staging import stage
from pullback.core.trace import thread
from pullback.core.types import Type, Value, accumulator
from pullback.functional.callbacks import pure_callback
from pullback.functional.control import integer
from pullback.functional.convergence import Verdict
from pullback.functional.implicit import custom_linear_solve
from pullback.numpy.arguments import is_traced
from pullback.primitives.elementwise import scale
from pullback.scipy.arguments import refuse_given
from pullback.scipy.sparse import krylov
from pullback.scipy.sparse.krylov import Method, System, length
from pullback.scipy.sparse.operators import LinearOperator, aslinearoperator
from pullback.transforms.control_flow.custom_call import ForwardRule, call_custom

Product = Callable[[Array], Array]

_LOOSEST = 1e-5  # relative tolerance that `atol` can give a derivative
_DRIFT = 1e-2  # of the right side. A method that updates its residual is not believed if the true one is larger
_REMEDY = "Raise maxiter or rtol, or give a preconditioner M. cg needs a Hermitian, positive definite matrix."


def _preconditioner(M: Any, n: int) -> LinearOperator:
    """It needs no derivative, so one of SciPy's can be called back."""
    if M is None:
        return LinearOperator((n, n), lambda x: x, lambda x: x, dtype=bool)
    if not isinstance(M, scipy.sparse.linalg.LinearOperator):
        return aslinearoperator(M)

    def on_numpy(x: Any, is_adjoint: bool) -> Any:
        with contextlib.suppress(NotImplementedError):
            if is_adjoint:
                return np.asarray(M.rmatvec(x), x.dtype)
        return np.asarray(M.matvec(x), x.dtype)

    def called_back(is_adjoint: bool) -> Product:
        return lambda x: pure_callback(functools.partial(on_numpy, is_adjoint=is_adjoint), x, x)

    return LinearOperator(M.shape, called_back(False), called_back(True), dtype=M.dtype)


def _transposed(preconditioner: LinearOperator, like: Array) -> LinearOperator:
    """If that cannot be had, the preconditioner itself gives the same solution, if perhaps in more steps."""
    transposed = preconditioner.transpose()
    try:
        stage(lambda x: [transposed.matvec(Array(x))._read()], [Type(like.shape, like.dtype)], "M")
    except TypeError:
        return preconditioner
    return transposed


def _vector(who: str, name: str, given: ArrayLike, n: int) -> Array:
    if (x := xp.asarray(given)).shape not in ((n,), (n, 1)):
        raise error(ValueError, f"{who}: {name} has the shape {x.shape}, but the matrix has {n} rows")
    return x.reshape(n)


def _without_derivative_unless(converged: Value, x: Value, verdict: Verdict) -> Value:
    def rule(operands: Sequence[Value], tangents: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
        x, converged = operands
        cause = "the iteration did not converge, so its result has no derivative"
        (one,) = verdict.on([np.ones((), x.dtype)], converged, cause, _REMEDY)
        return [_without_derivative_unless(converged, x, verdict)], [scale(tangents[0], one)]

    return call_custom(lambda x, _: [x], ForwardRule(rule), [x, converged], 1)[0]


def _solve(
    who: str, method: Method, A: Any, b: ArrayLike, x0: Any, rtol: Any, atol: Any, maxiter: int | None, M: Any
) -> tuple[Array, Array]:
    matrix, verdict = aslinearoperator(A), Verdict(who, user_place(), thread.lenient)
    preconditioner = _preconditioner(M, n := matrix.shape[0])
    if not matrix.shape == preconditioner.shape == (n, n):
        raise error(ValueError, f"{who}: A must be square and M like it, not {matrix.shape} and {preconditioner.shape}")
    limit = max(10 * n, 1) if maxiter is None else integer(maxiter, who, "maxiter")
    if limit < 1 or any(tol is None or (not is_traced(tol) and not tol >= 0) for tol in (rtol, atol)):
        raise error(ValueError, f"{who}: rtol and atol must be numbers of 0 or more, and maxiter at least 1")
    b = _vector(who, "b", b, n)
    dtype = xp.result_type(matrix.dtype, b.dtype, 1j if preconditioner.dtype.kind == "c" else 1.0)
    b, precision = b.astype(accumulator(dtype)), np.finfo(accumulator(dtype)).dtype
    if not n:
        return b, xp.zeros((), np.int64)

    def typed(operator: LinearOperator) -> Product:
        return lambda x: operator.matvec(x).astype(b.dtype)

    # The methods square their vectors, so they work in units of the largest element of `b`.
    largest = abs(b.detach()).max()
    unit, product, approximate = xp.where(largest == 0, 1, largest), typed(matrix), typed(preconditioner)
    extent = length(b.detach() / unit)
    allowed = xp.maximum(rtol * extent, atol / unit).astype(precision)
    relative = xp.maximum(rtol, xp.minimum(allowed / xp.maximum(extent, 1), _LOOSEST))

    def search() -> tuple[Array, Array]:
        start = xp.zeros_like(b) if x0 is None else approximate(b) if isinstance(x0, str) else _vector(who, "x0", x0, n)
        start = xp.where(largest == 0, 0, start / unit).astype(b.dtype)
        x, info = krylov.iterate(method, System(product, approximate, b / unit, allowed), start, limit)
        return x * unit, info

    def for_derivative(linear: Product, right: Array, approximate: Product) -> tuple[Array, Array]:
        """`x0` and `atol` are in the units of the value, and a good `x0` may be why `maxiter` was enough."""
        system = System(linear, approximate, right, (relative * length(right)).astype(precision))
        x, info = krylov.iterate(method, system, xp.zeros_like(right), max(limit, 10 * n))
        solved = (info == 0) & (length(right - linear(x)) <= system.allowed + _DRIFT * length(right))
        cause = "the solve for the derivative did not converge"
        return Array(*verdict.on_linear([x._read()], solved._read(), [right._read()], cause, _REMEDY)), info

    if isinstance(x0, str) and x0 != "Mb":
        raise error(ValueError, f"{who}: x0 is {x0!r}", 'Give a vector, or "Mb".')
    x, info = custom_linear_solve(
        product,
        b,
        lambda linear, right: search() if linear is product else for_derivative(linear, right, approximate),
        lambda linear, right: for_derivative(linear, right, typed(_transposed(preconditioner, b))),
        has_aux=True,
        tol=math.inf,  # `info` tells of a failure
    )
    return Array(_without_derivative_unless((info == 0)._read(), x._read(), verdict)).astype(dtype), info


def cg(
    A: Any, b: ArrayLike, x0: Any = None, *, rtol: float = 1e-5, atol: float = 0.0, maxiter: int | None = None,
    M: Any = None, callback: None = None,
) -> tuple[Array, Array]:  # fmt: skip
    """`(x, info)` with `A @ x == b` for a Hermitian, positive definite `A`, by conjugate gradients.

    `info` is 0 once the residual's norm is within `rtol * norm(b)` or `atol`. Otherwise it is `maxiter`, or negative
    for a breakdown, and a derivative raises `LinAlgError`. `M` is about the inverse of `A`.

    >>> pb.grad(lambda k: pb.scipy.sparse.linalg.cg(k * pb.eye(2), [1.0, 0])[0][0])(2.0)
    Array(-0.25, dtype=float64)
    """
    refuse_given("cg", callback=callback)
    return _solve("cg", krylov.conjugate_gradients, A, b, x0, rtol, atol, maxiter, M)


def bicgstab(
    A: Any, b: ArrayLike, x0: Any = None, *, rtol: float = 1e-5, atol: float = 0.0, maxiter: int | None = None,
    M: Any = None, callback: None = None,
) -> tuple[Array, Array]:  # fmt: skip
    """As `cg`, for any regular `A`, by stabilised biconjugate gradients.

    >>> pb.scipy.sparse.linalg.bicgstab([[2.0, 1], [0, 4]], [4.0, 8])[0].round(6)
    Array([1., 2.], dtype=float64)
    """
    refuse_given("bicgstab", callback=callback)
    return _solve("bicgstab", krylov.stabilised_biconjugate_gradients, A, b, x0, rtol, atol, maxiter, M)


def gmres(
    A: Any, b: ArrayLike, x0: Any = None, *, rtol: float = 1e-5, atol: float = 0.0, restart: int | None = None,
    maxiter: int | None = None, M: Any = None, callback: None = None, callback_type: str | None = None,
) -> tuple[Array, Array]:  # fmt: skip
    """As `cg`, for any regular `A`, by minimal residuals. `maxiter` counts cycles of `restart` steps: by default 20.

    >>> pb.scipy.sparse.linalg.gmres([[0.0, 1], [-1, 0]], [2.0, -1])[0].round(6)
    Array([1., 2.], dtype=float64)
    """
    refuse_given("gmres", callback=callback, callback_type=callback_type)
    if (steps := 20 if restart is None else integer(restart, "gmres", "restart")) < 1:
        raise error(ValueError, f"gmres: restart is {restart}", "Give 1 or more.")
    return _solve("gmres", functools.partial(krylov.minimal_residuals, steps), A, b, x0, rtol, atol, maxiter, M)
