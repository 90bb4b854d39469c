"""The square root, the logarithm and the polar decomposition of a matrix.

Each is differentiated through the equation that defines it, and never through eigenvectors. So derivatives of any
order exist at repeated eigenvalues, and for matrices that have no basis of eigenvectors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import user_place
from pullback.core.trace import thread
from pullback.core.types import BOOL, Type, Value, complex_dtype, is_complex
from pullback.functional.convergence import Verdict
from pullback.linalg import expm
from pullback.linalg.operands import matrices
from pullback.numpy.arguments import check_option, known
from pullback.primitives import linalg
from pullback.primitives.elementwise import cast, equal, scale, stop_gradient, where
from pullback.primitives.linalg import adjoint, flipped, mask, product
from pullback.scipy.arguments import refuse_given
from pullback.scipy.linalg.equations import (
    matrix_equation,
    on_triangles,
    schur_form,
    solve_by_schur,
    sylvester_map,
    unless_failed,
)
from pullback.scipy.linalg.operands import by_scipy, checked, matrix
from pullback.transforms.autodiff.forward import jvp_flat
from pullback.transforms.control_flow.custom_call import ForwardRule, Values, call_custom
from pullback.transforms.control_flow.implicit import Equation

_ROUNDINGS = 64  # that may pass for zero

# z / sinh(z), in powers of z**2. These terms are exact in float64 up to |z| = 1 / 8.
_OVER_SINH = (1, -1 / 6, 7 / 360, -31 / 15120, 127 / 604800, -73 / 3421440)
_NO_DERIVATIVE = "there is no derivative at a singular matrix, or where eigenvalues meet across the negative axis"
_REGULARISE = "If the matrix is singular, add a small multiple of pb.eye(n)."


def _principal(a: Any, name: str, keep_real: bool) -> tuple[Any, bool]:
    """SciPy's value, and whether it is complex by more than a rounding of `a` could make it."""
    import scipy.linalg

    x = getattr(scipy.linalg, name)(a.astype(np.promote_types(a.dtype, np.float64)))
    noise = (_ROUNDINGS * np.finfo(a.dtype).eps) ** (0.5 if name == "sqrtm" else 1)
    is_real = not np.abs(x.imag).max() > noise * np.abs(x).max()
    return x.real if keep_real else x, not is_real


def _solution(equation: Equation, verdict: Verdict, given: ArrayLike) -> Array:
    """The dtype follows the values, as in SciPy, only where those are known."""
    who = verdict.who
    a, finish = matrices(who, matrix(who, given, who == "logm"), square=True)
    flags = Type(a.shape[:-2], BOOL)
    if not math.prod(a.shape):
        return finish(a)
    if isinstance(value := known(a), np.ndarray) and not thread.staging:
        x, leaves_reals = by_scipy(_principal, [Type(a.shape, complex_dtype(a.dtype)), flags], [value], who, False)
        if is_complex(a.dtype) or leaves_reals.any():
            return Array(*equation.solved_by(lambda _: [x], [cast(a, x.dtype)]))
        return finish(*equation.solved_by(lambda _: [x.real.copy()], [a]))

    def compute(a: Value) -> Values:
        x, leaves_reals = by_scipy(_principal, [a, flags], [a], who, not is_complex(a.dtype))
        cause = "the matrix is real but has a negative eigenvalue, so the result is complex"
        remedy = f"Under jit and vmap a dtype cannot depend on values: write {who}(a.astype(complex))."
        return [x if is_complex(a.dtype) else unless_failed(x, leaves_reals, verdict, cause, remedy)]

    return finish(*equation.solved_by(compute, [a]))


def sqrtm(A: ArrayLike, disp: None = None, blocksize: int | None = None) -> Array:
    """The principal square root. It has derivatives wherever `A` is regular.

    That of a real matrix with a negative eigenvalue is complex. Under `jit` and `vmap` this raises `LinAlgError`,
    unless `A` is given as complex.

    >>> pb.jvp(pb.scipy.linalg.sqrtm, np.eye(2), np.array([[0.0, 1], [0, 0]]))[1]
    Array([[0. , 0.5],
           [0. , 0. ]], dtype=float64)
    """
    refuse_given("sqrtm", "SciPy has deprecated it too.", disp=disp is not None and not disp)
    verdict = Verdict("sqrtm", user_place(), thread.lenient)

    def solve(x: Value, _: Values, right: Value, transposed: bool) -> Value:
        form = schur_form(x)
        return unless_failed(*solve_by_schur(form, form, right, transposed), verdict, _NO_DERIVATIVE, _REGULARISE)

    equation = matrix_equation(
        lambda x, operands: product(x, x) - operands[0],
        lambda x, _, y, transposed: sylvester_map(x, x, y, transposed),
        solve,
    )
    return _solution(equation, verdict, A)


def _logarithm_tangent(x: Any, change: Any) -> tuple[Any, bool]:
    """In NumPy: the change of `x` that changes `expm(x)` by this much, and whether there is none.

    Each square root halves `x`, and takes a Sylvester equation. Once `x` is small, the derivative of the exponential is
    `expm(x / 2) @ (sinh(z) / z)(dx) @ expm(x / 2)`, where `z(dx)` is `(x @ dx - dx @ x) / 2`. A series inverts that.
    """
    import scipy.linalg

    t, basis = scipy.linalg.schur(x.astype(np.complex128), check_finite=False)
    y, failed = basis.conj().T @ change @ basis, False
    while np.linalg.norm(t) > 1 / 8:
        t = t / 2
        root = scipy.linalg.expm(t)
        y, singular = on_triangles(root, root, 2 * y)
        failed |= singular
    outer = scipy.linalg.expm(-t / 2)
    term, total = outer @ y @ outer, np.zeros_like(y)
    for coefficient in _OVER_SINH:
        total += coefficient * term
        for _ in range(2):
            term = (t @ term - term @ t) / 2
    total = basis @ total @ basis.conj().T
    return total if np.iscomplexobj(x) else total.real, failed


def _exponential(x: Value) -> Values:
    return [expm(Array(x))._read()]


def logm(A: ArrayLike, disp: None = None) -> Array:
    """The principal logarithm. For a real matrix with a negative eigenvalue it is complex, as `sqrtm` is."""
    refuse_given("logm", "SciPy has deprecated it too.", disp=disp is not None and not disp)
    verdict = Verdict("logm", user_place(), thread.lenient)

    def apply(x: Value, _: Values, y: Value, transposed: bool) -> Value:
        return jvp_flat(_exponential, [flipped(x) if transposed else x], [y])[1][0]

    def solve(x: Value, _: Values, right: Value, transposed: bool) -> Value:
        like = [x, Type(x.shape[:-2], BOOL)]
        y, failed = by_scipy(_logarithm_tangent, like, [flipped(x) if transposed else x, right])
        return unless_failed(y, failed, verdict, _NO_DERIVATIVE, _REGULARISE)

    return _solution(matrix_equation(lambda x, operands: _exponential(x)[0] - operands[0], apply, solve), verdict, A)


def _hermitian_part(x: Value) -> Value:
    return 0.5 * (x + adjoint(x))


def _turn(p: Value, right: Value) -> Value:
    """The `w` with `p @ w + w @ p == right`, where `p` is positive semidefinite and `right` is skew-Hermitian.

    If they are real, `p` may have one zero eigenvalue. The term `w + w.T`, which is zero, keeps the equation regular.
    """

    def apply(_: Value, operands: Values, w: Value, transposed: bool) -> Value:
        image = sylvester_map(operands[0], operands[0], w, transposed)
        return image if is_complex(w.dtype) else image + w + flipped(w)

    def solve(_: Value, operands: Values, right: Value, transposed: bool) -> Value:
        values, basis = linalg.eigh(flipped(operands[0]) if transposed else operands[0], vectors=True, lenient=True)[:2]
        s, y = Array(values), product(adjoint(basis), right, basis)
        sums = s[..., None, :] + s[..., None]
        is_zero = sums <= 4 * np.finfo(s.dtype).eps * s[..., -1:, None]
        weights = cast(xp.where(is_zero, math.inf, 1 / sums)._read(), y.dtype)
        if is_complex(y.dtype):
            return product(basis, scale(y, weights), adjoint(basis))
        skew = scale(where(mask(equal, y), 0, 0.5 * (y - flipped(y))), weights)
        return product(basis, skew + _hermitian_part(y) / (sums + 2)._read(), flipped(basis))

    equation = matrix_equation(lambda w, operands: apply(w, operands, w, False) - operands[1], apply, solve)
    return equation.solved_by(lambda *operands: [solve(None, operands, operands[1], False)], [p, right])[0]


def _unitary_factor(a: Value) -> Value:
    """Of a matrix with at least as many rows as columns."""
    how = linalg.leniency()
    left, _, right = linalg.svd(stop_gradient(a), vectors="reduced", **how)[:3]

    def rule(operands: Sequence[Value], tangents: Sequence[Value]) -> tuple[Values, Values]:
        a, (u,), da = operands[0], attached(*operands), tangents[0]
        p, within = _hermitian_part(product(adjoint(u), a)), product(adjoint(u), da)
        du = product(u, _turn(p, within - adjoint(within)))
        if a.shape[-2] > a.shape[-1]:
            du = du + flipped(linalg.solve(p, flipped(da - product(u, within)), transposed=True, **how)[0])
        return [u], [du]

    def attached(a: Value, u: Value) -> Values:
        return call_custom(lambda a, u: [stop_gradient(u)], ForwardRule(rule), [a, u], 1)

    return attached(a, product(left, right))[0]


def polar(a: ArrayLike, side: str = "right") -> tuple[Array, Array]:
    """`(u, p)` with `a == u @ p`, or `p @ u` for the side "left": `u` is orthonormal, and `p` positive semidefinite.

    It has derivatives wherever `u` is unique, and at a real square matrix with one singular value of zero.
    """
    check_option("side", side, "right", "left")
    x, finish = matrices("polar", checked("polar", a, True))
    u = adjoint(_unitary_factor(adjoint(x))) if x.shape[-2] < x.shape[-1] else _unitary_factor(x)
    return finish(u), finish(_hermitian_part(product(adjoint(u), x) if side == "right" else product(x, adjoint(u))))
