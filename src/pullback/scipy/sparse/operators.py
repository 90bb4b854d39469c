"""Matrices that are known only by what they do to a vector."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse.linalg
from numpy.typing import ArrayLike, DTypeLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.sparse import CSR, SciPyMatrix, check_stype
from pullback.core.types import DType
from pullback.functional.control import require_functions
from pullback.functional.vmap import vmap
from pullback.numpy.arguments import Integers, to_dtype, to_shape
from pullback.scipy.sparse.arrays import adopted, sparray
from pullback.transforms.autodiff.forward import or_zeros
from pullback.transforms.autodiff.reverse import vjp_flat

Product = Callable[[Array], Any]


class LinearOperator:
    """A matrix, from the function `matvec` that multiplies a vector by it. That may close over traced values.

    The product with the adjoint, `rmatvec`, need not be given: it follows from reverse mode.

    >>> differences = pb.scipy.sparse.linalg.LinearOperator((2, 3), pb.diff)
    >>> differences.T @ [1.0, 3]
    Array([-1., -2.,  3.], dtype=float64)
    """

    ndim = 2
    __array_ufunc__ = None  # NumPy's operators defer to ours

    def __init__(
        self, shape: Integers, matvec: Product, rmatvec: Product | None = None, matmat: Product | None = None,
        dtype: DTypeLike | None = None, rmatmat: Product | None = None,
    ) -> None:  # fmt: skip
        require_functions("LinearOperator", "The order is (shape, matvec). Subclasses are not supported.", matvec)
        self.shape = to_shape(shape)
        check_stype(CSR, self.shape)
        self._times_vector, self._times_matrix = matvec, matmat
        self._adjoint_times_vector, self._adjoint_times_matrix = rmatvec or self._by_reverse_mode, rmatmat
        self._dtype = None if dtype is None else to_dtype(dtype)

    @property
    def dtype(self) -> DType:
        """Unless it was given, that of the product with a vector of float32."""
        return self.matvec(xp.zeros(self.shape[1], np.float32)).dtype if self._dtype is None else self._dtype

    def __repr__(self) -> str:
        return f"LinearOperator(shape={self.shape})"

    def _by_reverse_mode(self, y: Array) -> Array:
        dtype = xp.result_type(self.dtype, y.dtype, 1.0)
        zeros = xp.zeros(self.shape[1], dtype)._read()
        pullback = vjp_flat(lambda x: [self.matvec(Array(x)).astype(dtype)._read()], [zeros], [True])[1]
        return Array(or_zeros(pullback([y.conj().astype(dtype)._read()])[0], zeros)).conj()

    def _operand(self, x: ArrayLike, fits: Callable[[Array], bool]) -> Array:
        if not fits(given := xp.asarray(x)) or given.shape[0] != self.shape[1]:
            raise error(ValueError, f"cannot multiply an operator of shape {self.shape} by the shape {given.shape}")
        return given

    def matvec(self, x: ArrayLike) -> Array:
        """The product with a vector, or with one column."""
        given = self._operand(x, lambda x: x.ndim == 1 or x.shape[1:] == (1,))
        image = xp.asarray(self._times_vector(given.flatten()))
        if image.size != self.shape[0]:
            raise error(ValueError, f"the matvec of an operator of shape {self.shape} returned the shape {image.shape}")
        return image.reshape(self.shape[0], *given.shape[1:]).copy()

    def matmat(self, X: ArrayLike) -> Array:
        """The product with a dense matrix."""
        return xp.asarray((self._times_matrix or vmap(self.matvec, 1, 1))(self._operand(X, lambda x: x.ndim == 2)))

    def rmatvec(self, x: ArrayLike) -> Array:
        """The product of the conjugate transpose with a vector."""
        return self.H.matvec(x)

    def rmatmat(self, X: ArrayLike) -> Array:
        """The product of the conjugate transpose with a matrix."""
        return self.H.matmat(X)

    def adjoint(self) -> LinearOperator:
        """The conjugate transpose, as an operator."""
        return LinearOperator(
            self.shape[::-1], self._adjoint_times_vector, self._times_vector, self._adjoint_times_matrix, self._dtype,
            self._times_matrix,
        )  # fmt: skip

    def transpose(self) -> LinearOperator:
        """The transpose, as an operator."""
        return LinearOperator(
            self.shape[::-1], lambda y: self.rmatvec(y.conj()).conj(), lambda x: self.matvec(x.conj()).conj(),
            dtype=self._dtype,
        )  # fmt: skip

    @property
    def H(self) -> LinearOperator:
        """The same as `adjoint()`."""
        return self.adjoint()

    T = property(transpose)

    def dot(self, x: Any) -> Any:
        """The product with an array, or the operator that is the product with a scalar or another matrix."""
        if isinstance(x, LinearOperator | sparray | SciPyMatrix):
            right = aslinearoperator(x)
            if right.shape[0] != self.shape[1]:
                raise error(ValueError, f"cannot multiply operators of the shapes {self.shape} and {right.shape}")
            return LinearOperator(
                (self.shape[0], right.shape[1]), lambda v: self @ (right @ v), lambda y: right.H @ (self.H @ y)
            )
        if not np.ndim(x):
            return LinearOperator(self.shape, lambda v: x * (self @ v), lambda y: x.conjugate() * (self.H @ y))
        return self.matvec(x) if np.ndim(x) == 1 else self.matmat(x)

    __call__ = __matmul__ = __mul__ = dot

    def __rmul__(self, x: Any) -> Any:
        return (self.T @ xp.asarray(x).T).T.copy() if np.ndim(x) else self.dot(x)

    __rmatmul__ = __rmul__

    def __truediv__(self, divisor: Any) -> Any:
        return NotImplemented if np.ndim(divisor) else self.dot(1 / divisor)

    def __neg__(self) -> Any:
        return self.dot(-1)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, LinearOperator):
            return NotImplemented
        if other.shape != self.shape:
            raise error(ValueError, f"cannot add operators of the shapes {self.shape} and {other.shape}")
        return LinearOperator(self.shape, lambda v: self @ v + other @ v, lambda y: self.H @ y + other.H @ y)

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, LinearOperator) else NotImplemented


def aslinearoperator(A: Any) -> LinearOperator:
    """The operator of a dense or sparse matrix, or of an object with `shape` and `matvec`."""
    if isinstance(A, LinearOperator):
        return A
    if isinstance(A, scipy.sparse.linalg.LinearOperator):
        if type(A).__name__ != "MatrixLinearOperator":
            cause = "a LinearOperator that SciPy has made cannot take traced values"
            raise error(TypeError, cause, "Make it inside the script, or with pb.scipy.sparse.linalg.LinearOperator.")
        A = A.A
    if hasattr(A, "matvec"):
        return LinearOperator(A.shape, A.matvec, getattr(A, "rmatvec", None), dtype=getattr(A, "dtype", None))
    matrix = adopted(A) if isinstance(A, sparray | SciPyMatrix) else xp.asarray(A)
    if matrix.ndim != 2:
        raise error(ValueError, f"an array of shape {matrix.shape} is no matrix", "Give it two axes.")
    product = matrix.__matmul__
    return LinearOperator(matrix.shape, product, lambda y: (y.conj() @ matrix).conj(), product, matrix.dtype)
