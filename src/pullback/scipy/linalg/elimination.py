"""The LU factorisation, in the form that LAPACK gives it, and solves with that."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pullback import linalg
from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.trace import thread
from pullback.core.types import Type, Value
from pullback.functional.control import fori_loop
from pullback.functional.failures import with_leniency
from pullback.functional.vmap import vmap
from pullback.linalg.operands import check_matrices, matrices
from pullback.numpy.arguments import check_option, known
from pullback.primitives.linalg import PIVOT
from pullback.scipy.linalg.operands import by_scipy, checked, pair
from pullback.transforms.control_flow.custom_call import ForwardRule, call_custom


def _getrf(a: Any) -> Sequence[Any]:
    from scipy.linalg import get_lapack_funcs

    factors, pivots, _ = get_lapack_funcs("getrf", (a,))(a)
    return factors, pivots


def _row_order(pivots: Array, rows: int) -> Array:
    """The order of the rows, once each row `i` in turn has been exchanged with row `pivots[i]`."""
    if pivots.ndim > 1:
        orders: Array = vmap(lambda each: _row_order(each, rows))(pivots)
        return orders
    if isinstance(values := known(pivots._read()), np.ndarray):
        order = list(range(rows))
        for i, j in enumerate(values.tolist()):
            order[i], order[j] = order[j], order[i]
        return xp.asarray(order, dtype=np.int64)

    def exchange(i: Array, order: Array) -> Array:
        order[i], order[pivots[i]] = order[pivots[i]].copy(), order[i].copy()
        return order

    found: Array = fori_loop(0, len(pivots), exchange, xp.arange(rows)) if len(pivots) else xp.arange(rows)
    return found


def _reordered(x: Array, order: Array) -> Array:
    """The rows of each matrix. Leading axes broadcast."""
    if order.ndim == 1:
        return x[..., order, :]
    x, positions = xp.broadcast_arrays(x, order[..., None])
    return xp.take_along_axis(x, positions, -2)


def _tangent(factors: Array, change: Array) -> Array:
    """For `change == dL @ U + L @ dU`, where `dL` is zero from the diagonal up, and `dU` below it."""
    m, n = factors.shape[-2:]
    k = min(m - 1, n)  # the columns of L with something below the diagonal. No other pivot is divided by
    lower = xp.tril(factors[..., :k], -1) @ np.eye(k, m, dtype=factors.dtype) + np.eye(m, dtype=factors.dtype)
    upper, moved = xp.triu(factors[..., :k, :]), linalg.solve_triangular(lower, change, lower=True)
    below = xp.tril(linalg.solve_triangular(upper[..., :k], moved[..., :k].mT, "T").mT, -1)
    return lower @ below @ np.eye(k, n, dtype=factors.dtype) + xp.triu(moved - below @ upper)


def _factorised(a: Value, lenient: bool) -> Sequence[Value]:
    def factorise(a: Value) -> Sequence[Value]:
        return by_scipy(_getrf, [a, Type((*a.shape[:-2], min(a.shape[-2:])), PIVOT)], [a])

    def rule(operands: Sequence[Value], tangents: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
        factors, pivots = _factorised(operands[0], lenient)
        with with_leniency(lenient):
            change = _reordered(Array(tangents[0]), _row_order(Array(pivots), factors.shape[-2]))
            tangent = _tangent(Array(factors), change) if change.size else change
        return [factors, pivots], [tangent._read(), np.zeros(pivots.shape, PIVOT)]

    return call_custom(factorise, ForwardRule(rule), [a], 1)


def lu_factor(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, Array]:
    """`L` and `U` in one matrix, and the row that each row was exchanged with, as LAPACK gives them for `lu_solve`."""
    x, finish = matrices("lu_factor", checked("lu_factor", a, check_finite))
    factors, pivots = _factorised(x, thread.lenient)
    return finish(factors), Array(pivots)


def lu(
    a: ArrayLike, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True, p_indices: bool = False
) -> tuple[Array, ...]:
    """`(P, L, U)` with `a == P @ L @ U`, or `(P @ L, U)`. With `p_indices`, `P` is a vector: `a == L[P] @ U`."""
    factors, pivots = lu_factor(a, check_finite=check_finite)
    m, k = factors.shape[-2], pivots.shape[-1]
    lower, upper = xp.tril(factors[..., :k], -1) + np.eye(m, k, dtype=factors.dtype), xp.triu(factors[..., :k, :])
    places = xp.argsort(_row_order(pivots, m), axis=-1)
    if permute_l:
        return _reordered(lower, places), upper
    return places.astype(PIVOT) if p_indices else xp.eye(m, dtype=factors.real.dtype)[places], lower, upper


def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike], b: ArrayLike, trans: int = 0, overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:  # fmt: skip
    """`solve(a, b)`, given what `lu_factor(a)` or SciPy's returned. `trans=1` transposes `a`, and 2 conjugates it too.

    >>> pb.scipy.linalg.lu_solve(pb.scipy.linalg.lu_factor([[0.0, 2], [4, 0]]), [2.0, 8])
    Array([2., 1.], dtype=float64)
    """
    check_option("trans", trans, 0, 1, 2)
    factors, pivots = map(xp.asarray, pair("lu_solve", lu_and_piv, "lu_factor"))
    check_matrices("lu_solve", factors, square=True)
    pivots = pivots if pivots.size else pivots.astype(PIVOT)
    given, n = checked("lu_solve", b, check_finite), factors.shape[-1]
    right = given[:, None] if given.ndim == 1 else given
    if pivots.shape != factors.shape[:-1] or pivots.dtype.kind not in "iu" or right.shape[-2:-1] != (n,):
        shapes = f"factors of shape {factors.shape}, pivots of {pivots.dtype}{list(pivots.shape)}"
        raise error(ValueError, f"lu_solve: {shapes} and a right-hand side of shape {given.shape} do not fit")
    if isinstance(values := known(pivots._read()), np.ndarray) and ((values < 0) | (values >= n)).any():
        raise error(ValueError, f"lu_solve: the pivots must be in {range(n)}", "SciPy counts them from 0.")
    order, substitute = _row_order(pivots, n), functools.partial(linalg.solve_triangular, factors, trans=trans)
    if trans:
        x = _reordered(substitute(substitute(right), lower=True, unit_diagonal=True), xp.argsort(order, axis=-1))
    else:
        x = substitute(substitute(_reordered(right, order), lower=True, unit_diagonal=True))
    return x[..., 0].copy() if given.ndim == 1 else x
