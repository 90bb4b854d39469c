"""Sylvester's and Lyapunov's equations, by the method of Bartels and Stewart (1972).

Their derivatives are further equations of the kind, which share the Schur forms of the first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pullback import linalg
from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error, user_place
from pullback.core.mixing import refuse_mixing
from pullback.core.trace import thread
from pullback.core.types import BOOL, Type, Value, accumulator
from pullback.functional.convergence import Verdict
from pullback.linalg.operands import check_matrices
from pullback.numpy.arguments import broadcast_shapes, check_option
from pullback.numpy.conversion import in_common
from pullback.primitives.complex_numbers import conjugated
from pullback.primitives.elementwise import cast, stop_gradient, where
from pullback.primitives.linalg import adjoint, as_matrix, flipped, nan_of, product
from pullback.primitives.shape import broadcast_to
from pullback.scipy.linalg.operands import by_scipy, matrix
from pullback.transforms.control_flow.custom_call import Values
from pullback.transforms.control_flow.implicit import Equation, Matrix

_LARGEST_DIRECT = 9  # of a discrete equation that is solved as one system, as in SciPy

Schur = Sequence[Value]  # `(t, z)`, with `a == z @ t @ adjoint(z)`


def _schur(a: Any) -> Sequence[Any]:
    import scipy.linalg

    return list(scipy.linalg.schur(a, check_finite=False))


def schur_form(a: Value) -> Schur:
    """It has no derivative. The `t` of a real matrix has a block of two rows for each pair of complex eigenvalues."""
    return by_scipy(_schur, [a, a], [stop_gradient(a)])


def on_triangles(s: Any, t: Any, right: Any, trans: str = "N") -> tuple[Any, bool]:
    """In NumPy: the `y` with `s @ y + y @ t == right`, and whether there is none. "C" takes the adjoints of both."""
    from scipy.linalg import get_lapack_funcs

    y, scale, status = get_lapack_funcs("trsyl", (s, t, right))(s, t, right, trana=trans, tranb=trans)
    return y / scale, status != 0 and bool(right.any())


def unless_failed(x: Value, failed: Value, verdict: Verdict, cause: str, remedy: str) -> Value:
    """`failed` has a flag for each matrix of the batch."""
    if verdict.lenient:
        return where(as_matrix(failed), nan_of(x.dtype), x)
    return verdict.on([x], (~Array(failed).any())._read(), cause, remedy)[0]


def solve_by_schur(left: Schur, right: Schur, q: Value, transposed: bool) -> tuple[Value, Value]:
    """The `x` with `a @ x + x @ b == q`, or with the transposes of `a` and `b`, and which matrices have none."""
    (s, u), (t, v) = left, right
    turned = product(adjoint(u), conjugated(q) if transposed else q, v)
    y, failed = by_scipy(on_triangles, [q, Type(q.shape[:-2], BOOL)], [s, t, turned], "C" if transposed else "N")
    x = product(u, y, adjoint(v))
    return conjugated(x) if transposed else x, failed


def sylvester_map(a: Value, b: Value, x: Value, transposed: bool = False) -> Value:
    return product(flipped(a) if transposed else a, x) + product(x, flipped(b) if transposed else b)


def matrix_equation(
    residual: Callable[[Value, Values], Value],
    apply: Callable[[Value, Values, Value, bool], Value],
    solve: Callable[[Value, Values, Value, bool], Value],
) -> Equation:
    """For one unknown. `apply` and `solve` take it, the operands, a matrix and whether to transpose the Jacobian."""

    def jacobian(transposed: bool) -> Matrix:
        return Matrix(
            lambda x, operands, y: [apply(x[0], operands, y[0], transposed)],
            lambda x, operands, y: [solve(x[0], operands, y[0], transposed)],
        )

    return Equation(1, lambda x, operands: [residual(x[0], operands)], jacobian(False), jacobian(True))


def _operands(who: str, a: ArrayLike, b: ArrayLike, q: ArrayLike) -> list[Value]:
    """With one dtype and the same leading axes."""
    refuse_mixing(a, b, q)
    left, right, given = values = in_common([matrix(who, x, True)._read() for x in (a, b, q)])
    for x in (left, right):
        check_matrices(who, x, square=True)
    if given.shape[-2:] != (shape := (left.shape[-1], right.shape[-1])):
        raise error(ValueError, f"{who}: q has the shape {given.shape}, but the equation needs {shape}")
    batch = broadcast_shapes(f"{who}, on the leading axes", *(x.shape[:-2] for x in values))
    return [broadcast_to(x, batch + x.shape[-2:]) for x in values]


def _sylvester(who: str, cause: str, a: ArrayLike, b: ArrayLike, q: ArrayLike) -> Array:
    given, verdict = _operands(who, a, b, q), Verdict(who, user_place(), thread.lenient)
    wide = [cast(x, accumulator(x.dtype)) for x in given]

    def solve(_: Value, operands: Values, right: Value, transposed: bool) -> Value:
        x, failed = solve_by_schur(operands[3:5], operands[5:], right, transposed)
        return unless_failed(x, failed, verdict, cause, "The equation has no single solution then.")

    equation = matrix_equation(
        lambda x, operands: sylvester_map(operands[0], operands[1], x) - operands[2],
        lambda _, operands, y, transposed: sylvester_map(operands[0], operands[1], y, transposed),
        solve,
    )
    operands = [*wide, *schur_form(wide[0]), *schur_form(wide[1])]
    (x,) = equation.solved_by(lambda *values: [solve(None, values, values[2], False)], operands)
    return Array(cast(x, given[0].dtype))


def solve_sylvester(a: ArrayLike, b: ArrayLike, q: ArrayLike) -> Array:
    """The `x` with `a @ x + x @ b == q`. Raises `LinAlgError` if `a` and `-b` share an eigenvalue.

    >>> print(pb.scipy.linalg.solve_sylvester([[1.0]], [[2.0]], [[6.0]]).round(6))  # 1 * x + x * 2 == 6
    [[2.]]
    """
    return _sylvester("solve_sylvester", "a and -b have an eigenvalue in common", a, b, q)


def solve_continuous_lyapunov(a: ArrayLike, q: ArrayLike) -> Array:
    """The `x` with `a @ x + x @ a.conj().T == q`. Raises `LinAlgError` if there is no single one.

    >>> pb.grad(lambda k: pb.scipy.linalg.solve_continuous_lyapunov(-k * pb.eye(2), -np.eye(2))[0, 0])(0.5)
    Array(-2., dtype=float64)
    """
    who = "solve_continuous_lyapunov"
    x, _, right = map(Array, _operands(who, a, a, q))
    return _sylvester(who, "a and -a.conj() have an eigenvalue in common", x, x.conj().mT, right)


def solve_discrete_lyapunov(a: ArrayLike, q: ArrayLike, method: str | None = None) -> Array:
    """The `x` with `x == a @ x @ a.conj().T + q`. Raises `LinAlgError` if there is no single one.

    The "direct" method, which is the default below 10 rows, solves for all the elements as one system. The "bilinear"
    one turns the equation into a continuous one, and loses accuracy if an eigenvalue is near -1.

    >>> print(pb.scipy.linalg.solve_discrete_lyapunov([[0.5]], [[3.0]]).round(6))  # x == 0.5 * x * 0.5 + 3
    [[4.]]
    """
    who, method = "solve_discrete_lyapunov", method.lower() if isinstance(method, str) else method
    check_option("method", method, None, "direct", "bilinear")
    x, _, right = map(Array, _operands(who, a, a, q))
    *batch, n, _ = x.shape
    if method == "direct" or (method is None and n <= _LARGEST_DIRECT):
        pairs = (x[..., :, None, :, None] * x.conj()[..., None, :, None, :]).reshape(*batch, n * n, n * n)
        return linalg.solve(np.eye(n * n, dtype=x.dtype) - pairs, right.reshape(*batch, n * n, 1)).reshape(x.shape)
    inverse = linalg.inv(x + np.eye(n, dtype=x.dtype))
    mapped = xp.subtract(np.eye(n, dtype=x.dtype), 2 * inverse)
    cause = "the product of two eigenvalues of a is 1"
    return _sylvester(who, cause, mapped, mapped.conj().mT, -2 * inverse @ right @ inverse.conj().mT)
