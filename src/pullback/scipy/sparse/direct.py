"""The direct solvers: SuperLU behind a callback, differentiated by `custom_linear_solve`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error, user_place
from pullback.core.sparse import CSR
from pullback.core.trace import thread
from pullback.core.types import BOOL, DENSE, FLOAT64, Shape, Type, Value, accumulator, is_complex, is_float
from pullback.functional.callbacks import pure_callback
from pullback.functional.convergence import Verdict
from pullback.functional.implicit import custom_linear_solve
from pullback.numpy.arguments import check_option
from pullback.scipy.sparse.arrays import adopted, csc_array, csr_array, issparse, sparray
from pullback.scipy.sparse.patterns import Pattern
from pullback.scipy.sparse.superlu import Solver
from pullback.transforms.callbacks import call_for_result
from pullback.transforms.control_flow.custom_call import ForwardRule, call_custom

_SINGULAR = "the matrix is singular, or too nearly so, or not finite"
_REMEDY = "Look for an empty row, or for unknowns that no boundary condition holds in place."


def _from_triplets(shape: Shape, data: Any, rows: Any, columns: Any) -> Any:
    return scipy.sparse.coo_array((data, (rows, columns)), shape)


def _from_parts(real: Any, *imaginary: Any) -> Any:
    return real + 1j * imaginary[0] if imaginary else real


def _one_without_derivative(operands: list[Value]) -> Array:
    def refuse(*_: Any) -> NoReturn:
        remedy = "Use it as the M of an iterative solver, which needs none, or use splu."
        raise error(TypeError, "spilu: an incomplete factorisation has no derivative by its matrix", remedy)

    return Array(*call_custom(lambda *_: [np.ones((), np.float32)], ForwardRule(refuse), operands, len(operands)))


class SuperLU:
    """What `splu` and `spilu` return: a square matrix that is factorised at its first solve, and not again."""

    def __init__(self, matrix: Any, who: str, options: dict[str, Any]) -> None:
        check_option("permc_spec", options["permc_spec"], None, "NATURAL", "MMD_ATA", "MMD_AT_PLUS_A", "COLAMD")
        is_array = isinstance(matrix, Array) and issparse(matrix) and matrix.ndim == 2
        matrix = matrix.tostype(CSR) if is_array else matrix if isinstance(matrix, sparray) else csr_array(matrix)
        if matrix.shape[0] != matrix.shape[1]:
            raise error(ValueError, f"{who}: the matrix has the shape {matrix.shape}, but must be square")
        if not is_float(matrix.dtype) and isinstance(matrix, sparray):
            matrix = matrix.tocsr()  # repeats add up in their own dtype
        self._dtype = matrix.dtype if is_float(matrix.dtype) else FLOAT64
        self._matrix, self._who = matrix.astype(accumulator(self._dtype)), who
        build: Callable[..., Any] = _from_parts if is_array else functools.partial(_from_triplets, matrix.shape)
        if not is_array and isinstance(pattern := matrix._pattern, Pattern):
            build = functools.partial(build, rows=pattern.rows, columns=pattern.columns)
        self._solver = Solver(build, options, is_incomplete=who == "spilu")

    @property
    def shape(self) -> Shape:
        """That of the matrix that was factorised."""
        shape: Shape = self._matrix.shape
        return shape

    def _operands(self) -> list[Value]:
        """What the solver builds the matrix from. A callback would make a complex csr `Array` dense."""
        matrix = self._matrix
        if isinstance(matrix, Array):
            return [x._read() for x in ((matrix.real, matrix.imag) if is_complex(matrix.dtype) else (matrix,))]
        values, *indices = matrix._entries()
        return [values._read(), *([] if isinstance(matrix._pattern, Pattern) else indices)]

    def solve(self, rhs: ArrayLike, trans: str = "N") -> Array:
        """The `x` with `a @ x == rhs`, for a vector or a matrix. `trans="T"` transposes `a`; "H" conjugates too."""
        check_option("trans", trans, "N", "T", "H")
        right = xp.asarray(rhs).tostype(DENSE)
        if right.ndim not in (1, 2) or right.shape[0] != self.shape[0]:
            cause = f"{self._who}: a matrix of shape {self.shape} does not fit a right side of shape {right.shape}"
            raise error(ValueError, cause, f"Give a vector of {self.shape[0]} elements, or a matrix of as many rows.")
        if trans == "H":
            return self.solve(right.conj(), "T").conj()
        dtype = xp.result_type(self._dtype, right.dtype)
        if not right.size:
            return right.astype(dtype)
        verdict, transposed = Verdict(self._who, user_place(), thread.lenient), trans == "T"

        def product(x: Array) -> Array:
            image: Array = (x.T @ self._matrix).T if transposed else self._matrix @ x
            return image * _one_without_derivative(self._operands()) if self._solver.is_incomplete else image

        x: Array = custom_linear_solve(
            product,
            right.astype(accumulator(dtype)),
            lambda _, y: self._substitute(y, transposed, verdict),
            lambda _, y: self._substitute(y, not transposed, verdict),
            tol=math.inf,  # the factorisation checks its own answers
        )
        return x.astype(dtype, copy=False)

    def _substitute(self, right: Array, transposed: bool, verdict: Verdict) -> Array:
        solver = self._solver

        def on_numpy(y: Any, *operands: Any) -> list[Any]:
            x = solver.factorisation(operands).solve(y.reshape(len(y), -1), transposed)
            with np.errstate(over="ignore"):
                return [y if x is None else x.reshape(y.shape).astype(y.dtype), np.bool_(x is not None)]

        types = [Type(right.shape, right.dtype), Type((), BOOL)]
        x, solved = call_for_result(on_numpy, types, right._read(), *self._operands(), takes_csr=True)
        return Array(*verdict.on([x], solved, _SINGULAR, _REMEDY))


def solve_by_scipys(factors: Any, rhs: ArrayLike, trans: str = "N") -> Array:
    """`factors.solve`, for a `SuperLU` that SciPy has made: a constant, and so a linear function of `rhs`."""
    check_option("trans", trans, "N", "T", "H")
    right, lower, upper = xp.asarray(rhs), factors.L, factors.U
    if trans == "H":
        return solve_by_scipys(factors, right.conj(), "T").conj()
    if right.ndim not in (1, 2) or len(right) != factors.shape[0] or not np.can_cast(right.dtype, upper.dtype):
        cause = f"factors of {upper.dtype}{list(factors.shape)} cannot solve for {right.dtype}{list(right.shape)}"
        raise error(ValueError, cause)

    def product(x: Array) -> Any:
        if trans == "T":
            return (csr_array(upper.T) @ (csr_array(lower.T) @ x[np.argsort(factors.perm_r)]))[factors.perm_c]
        return (csr_array(lower) @ (csr_array(upper) @ x[np.argsort(factors.perm_c)]))[factors.perm_r]

    def solver(trans: str) -> Callable[..., Any]:
        return lambda _, y: pure_callback(lambda y: factors.solve(y, trans), y, y)

    solvers = solver(trans), solver("N" if trans == "T" else "T")
    x: Array = custom_linear_solve(product, right.astype(upper.dtype), *solvers, tol=math.inf)
    return x


def splu(
    A: Any,
    permc_spec: str | None = None,
    diag_pivot_thresh: float | None = None,
    relax: int | None = None,
    panel_size: int | None = None,
    options: dict[str, Any] | None = None,
) -> SuperLU:
    """A factorisation, for several solves with one matrix. The other arguments go to SciPy's `splu`.

    >>> from pullback.scipy import sparse
    >>> factors = sparse.linalg.splu(sparse.csc_array(np.array([[2.0, 1.0], [0.0, 4.0]])))
    >>> print(factors.solve(np.array([4.0, 8.0])))
    [1. 2.]
    """
    given = {"permc_spec": permc_spec, "diag_pivot_thresh": diag_pivot_thresh, "relax": relax, "panel_size": panel_size}
    return SuperLU(A, "splu", given | {"options": dict(options or {})})


def spilu(
    A: Any, drop_tol: float | None = None, fill_factor: float | None = None, drop_rule: str | None = None,
    permc_spec: str | None = None, diag_pivot_thresh: float | None = None, relax: int | None = None,
    panel_size: int | None = None, options: dict[str, Any] | None = None,
) -> SuperLU:  # fmt: skip
    """An incomplete factorisation, for the `M` of an iterative solver. Its `solve` has no derivative by `A`."""
    dropping = {"drop_tol": drop_tol, "fill_factor": fill_factor, "drop_rule": drop_rule}
    given = {"permc_spec": permc_spec, "diag_pivot_thresh": diag_pivot_thresh, "relax": relax, "panel_size": panel_size}
    return SuperLU(A, "spilu", dropping | given | {"options": dict(options or {})})


def factorized(A: Any) -> Callable[[ArrayLike], Array]:
    """`splu(A).solve`."""
    return SuperLU(A, "factorized", {"permc_spec": None}).solve


def spsolve(A: Any, b: ArrayLike, permc_spec: str | None = None, use_umfpack: bool = True) -> Any:
    """The `x` with `A @ x == b`, by SuperLU. One factorisation serves the value and all its derivatives.

    As in SciPy, a `b` of one column gives a vector, and any other sparse `b` a sparse matrix. Raises `LinAlgError`
    if `A` is singular, in compiled code too.

    >>> from pullback.scipy import sparse
    >>> solution = lambda d: sparse.linalg.spsolve(sparse.diags_array(d).tocsr(), np.ones(2))
    >>> pb.grad(lambda d: solution(d).sum())(np.array([1.0, 2.0])).tolist()  # -1 / d**2
    [-1.0, -0.25]
    """
    x = SuperLU(A, "spsolve", {"permc_spec": permc_spec}).solve(b)
    if x.shape[1:] == (1,):
        return x.flatten()
    if x.ndim == 1 or not issparse(b):
        return x
    if isinstance(A, Array) and issparse(A):
        return x.tostype(CSR)
    return type(adopted(A))(x) if getattr(A, "format", None) in ("csr", "csc") else csc_array(x)
