"""Linear systems, inverses, determinants and least squares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines, refuse_mixing
from pullback.core.types import Value, accumulator, real_dtype
from pullback.linalg import determinants
from pullback.linalg.factorisations import triangle
from pullback.linalg.operands import check_matrices, matrices
from pullback.numpy.arguments import broadcast_shapes, check_option
from pullback.numpy.conversion import in_common, read
from pullback.numpy.promotion import floating
from pullback.primitives import linalg
from pullback.primitives.complex_numbers import conjugated, squared_magnitude
from pullback.primitives.elementwise import add, cast, divide, equal, less, multiply, stop_gradient, subtract, where
from pullback.primitives.kinds import Rule
from pullback.primitives.linalg import adjoint, as_column, as_row, flipped, mask, product, symmetric
from pullback.primitives.shape import broadcast_to, reshape_to
from pullback.transforms.batching import batch_flat
from pullback.transforms.control_flow.custom_call import ForwardRule, call_custom


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _system(who: str, a: ArrayLike, b: ArrayLike, square: bool = True) -> tuple[Value, Value, Value]:
    """Both sides as matrices of at least 32 bits, and `b` in the shape that it was given and the result's dtype."""
    refuse_mixing(a, b)
    x, y = in_common([floating(a, or_complex=True)[0], floating(b, or_complex=True)[0]])
    check_matrices(who, x, square)
    if y.shape[-2:][:1] != x.shape[-2:-1]:
        cause = f"{who}: matrices of shape {x.shape} do not fit a right-hand side of shape {y.shape}"
        remedy = f"Pass one vector of {x.shape[-2]} elements, or matrices of as many rows, as with b[..., None]."
        raise error(ValueError, cause, remedy)
    wide = accumulator(x.dtype)
    return cast(x, wide), cast(as_column(y) if y.ndim == 1 else y, wide), y


def _solved(who: str, solver: Rule, a: ArrayLike, b: ArrayLike) -> Array:
    """Broadcasts the batches for `solver(a, b)`. One matrix for many right-hand sides is factorised once."""
    x, y, given = _system(who, a, b)
    batch = broadcast_shapes(f"{who}, on the leading axes", x.shape[:-2], y.shape[:-2])

    def by_lanes(y: Value) -> list[Value]:
        return [solver(x, y)] if y.ndim == x.ndim else batch_flat(by_lanes, [y], [True])[0]

    x = broadcast_to(x, batch[len(batch) + 2 - x.ndim :] + x.shape[-2:])
    (result,) = by_lanes(broadcast_to(y, batch + y.shape[-2:]))
    return Array(cast(reshape_to(result, result.shape[:-1]) if given.ndim == 1 else result, given.dtype))


def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """The `x` with `a @ x == b`, for one vector `b` or for matrices. Raises `LinAlgError` if `a` is singular."""
    return _solved("solve", lambda a, b: linalg.solve(a, b, transposed=False, **linalg.leniency())[0], a, b)


def solve_triangular(
    a: ArrayLike, b: ArrayLike, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Array:
    """`solve` for the upper or `lower` triangle of `a`, or with `trans="T"` for the transpose of that."""
    check_option("trans", trans, 0, 1, 2, "N", "T", "C")

    def solver(a: Value, b: Value) -> Value:
        a = triangle(where(mask(equal, a), 1, a) if unit_diagonal else a, not lower, flipped)
        a = conjugated(a) if trans in (2, "C") else a
        return linalg.solve_lower(a, b, transposed=(trans in (0, "N")) != bool(lower), **linalg.leniency())[0]

    return _solved("solve_triangular", solver, a, b)


def cho_solve(c_and_lower: tuple[ArrayLike, bool], b: ArrayLike) -> Array:
    """`solve(a, b)`, given the Cholesky factor of `a` and whether that is the lower one."""
    if not isinstance(c_and_lower, tuple) or len(c_and_lower) != 2:
        raise error(TypeError, "cho_solve takes a pair first", "Write cho_solve((pb.linalg.cholesky(a), True), b).")

    def solver(factor: Value, b: Value) -> Value:
        factor = triangle(factor, not c_and_lower[1])
        (halfway,) = linalg.solve_lower(factor, b, transposed=False, **linalg.leniency())
        return linalg.solve_lower(conjugated(factor), halfway, transposed=True, **linalg.leniency())[0]

    return _solved("cho_solve", solver, c_and_lower[0], b)


def inv(a: ArrayLike) -> Array:
    """The inverse. Raises `LinAlgError` if `a` is singular."""
    x, finish = matrices("inv", a, square=True)
    return finish(linalg.inverse(x, **linalg.leniency()))


def det(a: ArrayLike) -> Array:
    """The determinant. Its derivatives are right at singular matrices too."""
    x, finish = matrices("det", a, square=True)
    return finish(*determinants.det(x))


def slogdet(a: ArrayLike) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its size, which cannot overflow."""
    x, finish = matrices("slogdet", a, square=True)
    return SlogdetResult(*map(finish, linalg.slogdet(x)))


def _significant(s: Value, x: Value, rtol: ArrayLike | None) -> Value:
    """Which singular values of `x` count. By default, those that rounding cannot have made."""
    relative = max(x.shape[-2:]) * float(np.finfo(x.dtype).eps) if rtol is None else rtol
    return less(multiply(as_column(read(relative, s.dtype)), read(Array(s)[..., :1])), s)


def _only_one(who: str, **tolerances: ArrayLike | None) -> None:
    if all(tolerance is not None for tolerance in tolerances.values()):
        raise error(ValueError, f"{who} got both {' and '.join(tolerances)}", "Pass only one.")


@combines("A", "tol", "rtol")
def matrix_rank(
    A: ArrayLike, tol: ArrayLike | None = None, hermitian: bool = False, *, rtol: ArrayLike | None = None
) -> Array:
    """How many singular values are above `tol`, or `rtol` times the largest: by default `max(m, n) * eps`."""
    _only_one("matrix_rank", tol=tol, rtol=rtol)
    x = matrices("matrix_rank", xp.atleast_2d(A), square=hermitian)[0]
    (s,) = linalg.svd(stop_gradient(symmetric(x) if hermitian else x), vectors=None, **linalg.leniency())
    return xp.sum(Array(_significant(s, x, rtol) if tol is None else less(as_column(read(tol, s.dtype)), s)), -1)


def _pseudo_inverse(x: Value, rtol: ArrayLike | None) -> Value:
    """With the derivative of Golub and Pereyra (1973), which unlike that of the SVD exists where values tie."""
    u, s, vt = linalg.svd(stop_gradient(x), vectors="reduced", **linalg.leniency())[:3]
    weights = stop_gradient(where(_significant(s, x, rtol), divide(1, s), multiply(s, 0)))
    value = product(multiply(adjoint(vt), as_row(cast(weights, x.dtype))), adjoint(u))

    def rule(operands: Sequence[Value], tangents: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        a, (p,), da = operands[0], attached(*operands), tangents[0]
        wide = a.shape[-2] < a.shape[-1]  # then transposes keep every square matrix small
        a, q, da = map(adjoint, (a, p, da)) if wide else (a, p, da)
        outside = product(q, adjoint(q), adjoint(da) - product(adjoint(da), a, q))
        unseen = product(adjoint(da), adjoint(q), q)
        dp = outside + unseen - product(q, a, unseen) - product(q, da, q)
        return [p], [adjoint(dp) if wide else dp]

    def attached(a: Value, p: Value) -> Sequence[Value]:
        return call_custom(lambda a, p: [stop_gradient(p)], ForwardRule(rule), [a, p], 1)

    return attached(x, value)[0]


@combines("a", "rcond", "rtol")
def pinv(
    a: ArrayLike, rcond: ArrayLike | None = None, hermitian: bool = False, *, rtol: ArrayLike | None = None
) -> Array:
    """The pseudo-inverse, without the singular values up to `rtol` times the largest: by default `max(m, n) * eps`."""
    _only_one("pinv", rcond=rcond, rtol=rtol)
    x, finish = matrices("pinv", a, square=hermitian)
    return finish(_pseudo_inverse(symmetric(x) if hermitian else x, rtol if rcond is None else rcond))


def lstsq(a: ArrayLike, b: ArrayLike, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """The shortest `x` that minimises `norm(a @ x - b)`, the sums of squared residuals, the rank and singular values.

    The residuals are empty unless `a` has more rows than columns. `rcond` is as for `pinv`.
    """
    x, y, given = _system("lstsq", a, b, square=False)
    if x.ndim != 2 or given.ndim > 2:
        raise error(np.linalg.LinAlgError, "lstsq takes one system, not a batch of them", "Use pb.vmap.")
    if isinstance(rcond, int | float) and rcond < 0:
        rcond = float(np.finfo(x.dtype).eps)
    inverse, (s,) = _pseudo_inverse(x, rcond), linalg.svd(x, vectors=None, **linalg.leniency())
    solution = product(inverse, y)
    # One step of refinement restores the accuracy that an explicit inverse loses.
    solution = add(solution, product(inverse, subtract(y, product(x, solution))))
    squares = xp.sum(Array(squared_magnitude(subtract(y, product(x, solution)))), 0)
    squares = squares if x.shape[0] > x.shape[1] else squares[:0]
    result = Array(cast(reshape_to(solution, x.shape[1:] + given.shape[1:]), given.dtype))
    real = real_dtype(given.dtype)
    return result, squares.astype(real), xp.sum(Array(_significant(s, x, rcond))), Array(cast(s, real))
