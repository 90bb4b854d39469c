"""SciPy's older classes, for which `*` and `**` are those of matrices, and every result has two axes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from pullback import numpy as xp
from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.types import Shape
from pullback.numpy.arguments import to_axis
from pullback.numpy.promotion import OPERANDS
from pullback.scipy.sparse.arrays import Compressed, Triplets, issparse, sparray


class NumPyMatrix:
    """Where SciPy gives a `numpy.matrix`. An array would give `*` another meaning, so this only gives up its array."""

    def __init__(self, array: Array) -> None:
        self.A = array

    @property
    def A1(self) -> Array:
        return self.A.flatten()

    @property
    def shape(self) -> Shape:
        return self.A.shape

    def __repr__(self) -> str:
        return f"NumPyMatrix({self.A!r})"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        cause = "SciPy's csr_matrix and its kin give a numpy.matrix here, which is not supported"
        raise error(TypeError, cause, "Take its array with .A, or flattened with .A1; or use .toarray(), or csr_array.")

    __array__ = __getitem__ = __neg__ = __pow__ = __eq__ = __ne__ = __bool__ = flatten = ravel = reshape = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse
    __hash__ = object.__hash__


tree.register(NumPyMatrix, lambda x: ((x.A,), None), lambda _, parts: NumPyMatrix(*parts), ("A",))


def _is_index(x: Any) -> bool:
    return not isinstance(x, slice) and x is not ... and not np.ndim(x)


class spmatrix(sparray):
    """The base of `coo_matrix`, `csr_matrix` and `csc_matrix`."""

    _family = "matrix"

    def __mul__(self, other: Any) -> Any:
        is_operand = isinstance(other, (sparray, *OPERANDS))
        return self @ other if is_operand and np.shape(other) else super().__mul__(other)

    def __rmul__(self, other: Any) -> Any:
        is_dense = isinstance(other, OPERANDS) and not issparse(other)
        return self.__rmatmul__(other) if is_dense and np.shape(other) else super().__rmul__(other)

    def __pow__(self, n: Any) -> Any:
        if not isinstance(n, int | np.integer) or n < 0 or self.shape[0] != self.shape[1]:
            cause = f"`**` on a {type(self).__name__} needs a square matrix and a constant integer of 0 or more"
            raise error(ValueError, cause, "The elementwise power is .power(n).")
        if n == 0:
            places = np.arange(self.shape[0])
            return self._kin("csr")((np.ones(len(places), self.dtype), (places, places)), self.shape)
        return functools.reduce(operator.matmul, [self] * (int(n) - 1), self.copy())

    def _sum(self, other: Any, combine: Callable[[Any, Any], Any]) -> Any:
        total = super()._sum(other, combine)
        return NumPyMatrix(total) if isinstance(total, Array) and not issparse(total) else total

    def _unpatterned(self) -> NoReturn:
        cause = f"with traced indices this operation gives an array, for which `*` is not that of {type(self).__name__}"
        raise error(TypeError, cause, "Convert it with csr_array(a) first, and write @ for products.")

    def todense(self) -> NumPyMatrix:
        """All the entries, zeros too, as a dense matrix for which `*` is the matrix product."""
        return NumPyMatrix(self.toarray())

    def sum(self, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None) -> Any:
        sums = super().sum(axis, dtype, out)
        return sums if axis is None else NumPyMatrix(xp.expand_dims(sums, to_axis(axis, 2)).copy())

    def __getitem__(self, key: Any) -> Any:
        """A single row or column stays a sparse matrix."""
        parts = key if isinstance(key, tuple) else (key,)
        parts = (*parts, slice(None)) if len(parts) == 1 and np.ndim(parts[0]) < 2 else parts
        found = super().__getitem__(parts)
        if not isinstance(found, Array) or not found.ndim:
            return found
        if not issparse(found) and not any(isinstance(x, slice) or _is_index(x) for x in parts):
            return NumPyMatrix(xp.atleast_2d(found))
        if found.ndim != 1 or not any(isinstance(x, int | np.integer) for x in parts):
            cause = f"this index of a {type(self).__name__} must be constant, and so must its pattern"
            raise error(TypeError, cause, "Convert it with csr_array(a) first.")
        as_slices = (slice(x, x + 1 or None) if isinstance(x, int | np.integer) else x for x in parts)
        return super().__getitem__(tuple(as_slices))


class coo_matrix(spmatrix, Triplets):
    """`coo_array`, but `*` is the matrix product and `**` its power."""


class csr_matrix(spmatrix, Compressed):
    """`csr_array`, but `*` is the matrix product and `**` its power."""

    format = "csr"


class csc_matrix(spmatrix, Compressed):
    """`csc_array`, but `*` is the matrix product and `**` its power."""

    format = "csc"
