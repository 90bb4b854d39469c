"""Makes sparse arrays from their parts, and takes them apart."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.core.sparse import CSR, ROW_SPARSE, SPARSE, sparse_zeros
from pullback.numpy.arguments import Integers
from pullback.numpy.conversion import read
from pullback.numpy.sparse_parts import checked_shape, in_range, index_vector, retain, rows_of
from pullback.primitives.indexing import scatter_add
from pullback.sparse_kernels.kernels import DenseFallbackWarning

__all__ = ["DenseFallbackWarning", "csr", "parts", "retain", "row_sparse"]


@combines("data", indices=["indices", "indptr"])
def csr(data: ArrayLike, indices: ArrayLike, indptr: ArrayLike, shape: Integers) -> Array:
    """The matrix whose row `i` has `data[indptr[i]:indptr[i + 1]]` in the columns `indices[indptr[i]:indptr[i + 1]]`.

    Columns may be in any order, and repeated ones add up. It is differentiable in `data`, at the cost of the entries.
    """
    values, shape = read(data), checked_shape(shape, CSR)
    if values.ndim != 1:
        raise error(ValueError, f"csr: data has the shape {values.shape}", "Give a vector with one number per entry.")
    count = values.shape[0]
    cause = f"csr: indices must be in {range(shape[1])}"
    columns = in_range(index_vector(indices, "csr", "indices", count), shape[1], cause)
    rows = rows_of(indptr, "csr", shape[0], count)
    return Array(scatter_add(sparse_zeros(shape, values.dtype, CSR), values, rows, columns))


@combines("data", indices=["indices"])
def row_sparse(data: ArrayLike, indices: ArrayLike, shape: Integers) -> Array:
    """The array whose row `indices[i]` is `data[i]`, and whose other rows are zeros.

    Rows may be in any order, and repeated ones add up. It is differentiable in `data`.
    """
    values, shape = read(data), checked_shape(shape, ROW_SPARSE)
    if values.ndim != len(shape) or values.shape[1:] != shape[1:]:
        cause = f"row_sparse: data has the shape {values.shape}, but the rows of {shape} have {shape[1:]}"
        raise error(ValueError, cause, "Give one row for each index.")
    cause = f"row_sparse: indices must be in {range(shape[0])}"
    rows = in_range(index_vector(indices, "row_sparse", "indices", values.shape[0]), shape[0], cause)
    return Array(scatter_add(sparse_zeros(shape, values.dtype, ROW_SPARSE), values, rows))


def parts(x: Array) -> tuple[Any, ...]:
    """Copies in NumPy of `(data, indices, indptr)` or `(data, indices)`, whose indices are sorted and distinct."""
    if not isinstance(x, Array) or x.stype not in SPARSE:
        raise error(TypeError, "parts takes a sparse array", "Make one with .tostype('csr') or .tostype('row_sparse').")
    value = x._stored("pb.sparse.parts")
    return tuple(map(np.array, (value.values, *value.pattern[::-1])))
