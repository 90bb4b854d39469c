"""Diagonals and triangles."""

from __future__ import annotations

from typing import SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pullback.core.array import Array
from pullback.core.lengths import any_length
from pullback.core.types import Value
from pullback.numpy.arguments import check_ndim, integer, to_axes, to_shape
from pullback.numpy.conversion import read
from pullback.numpy.creation import arange, diagonal_numbers
from pullback.numpy.reductions import sum
from pullback.numpy.shapes import view
from pullback.primitives.elementwise import equal, less, less_equal, where
from pullback.primitives.indexing import gather
from pullback.primitives.placement import beside, gpu_of
from pullback.primitives.shape import embed, move_axis, permute, zeros_like


@any_length
def diagonal(a: ArrayLike, offset: int = 0, axis1: SupportsIndex = 0, axis2: SupportsIndex = 1) -> Array:
    """The elements `a[i, i + offset]` of two axes, along a new last axis."""
    x, offset = read(a), integer(offset, "offset")
    check_ndim("diagonal", x, 2)
    pair = to_axes((axis1, axis2), x.ndim)
    x = permute(x, [*pair, *(axis for axis in range(x.ndim) if axis not in pair)])
    row, column = max(-offset, 0), max(offset, 0)
    count = min(x.shape[0] - row, x.shape[1] - column)
    picked = gather(x, *(read(arange(start, start + count)) for start in (row, column)))
    return view(move_axis(picked, 0, picked.ndim - 1), a, _diagonal_in_numpy, offset, *pair)


def _diagonal_in_numpy(a: Value, *arguments: int) -> Value:
    """NumPy's is read-only, but whoever writes to one means the matrix to change."""
    result = a.diagonal(*arguments)
    result.flags.writeable = a.flags.writeable
    return result


def trace(
    a: ArrayLike,
    offset: int = 0,
    axis1: SupportsIndex = 0,
    axis2: SupportsIndex = 1,
    dtype: DTypeLike | None = None,
    out: None = None,
) -> Array:
    """The sum of a diagonal."""
    return sum(diagonal(a, offset, axis1, axis2), -1, dtype, out)


@any_length
def diag(v: ArrayLike, k: int = 0) -> Array:
    """Diagonal `k` of a matrix, or the square matrix that has a vector as that diagonal."""
    x, k = read(v), integer(k, "k")
    check_ndim("diag", x, 1, 2)
    if x.ndim == 2:
        return diagonal(v if isinstance(v, Array) else Array(x), k)
    side = x.shape[0] + abs(k)
    by_column = embed(x, window=((max(k, 0), 1),), shape=(side,)) if k else x
    return Array(where(equal(*diagonal_numbers(side, side, k, gpu_of(x))), by_column, x.dtype.type(0)))


@any_length
def tril(m: ArrayLike, k: int = 0) -> Array:
    """`m` with zeros above diagonal `k` of its last two axes."""
    x = read(m)
    check_ndim("tril", x, 1)
    return Array(where(less_equal(*diagonal_numbers(x.shape[-2:][0], x.shape[-1], k, gpu_of(x))), x, zeros_like(x)))


@any_length
def triu(m: ArrayLike, k: int = 0) -> Array:
    """`m` with zeros below diagonal `k` of its last two axes."""
    x = read(m)
    check_ndim("triu", x, 1)
    return Array(where(less(*diagonal_numbers(x.shape[-2:][0], x.shape[-1], k, gpu_of(x))), zeros_like(x), x))


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The rows and the columns of the entries on and below diagonal `k` of an n by m matrix."""
    rows, columns = to_shape((n, n if m is None else m))
    return tuple(map(Array, np.tril_indices(rows, integer(k, "k"), columns)))


def tril_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
    """`tril_indices` for a matrix of this shape."""
    check_ndim("tril_indices_from", x := read(arr), 2, 2)
    return tuple(Array(beside(read(index), x)) for index in tril_indices(x.shape[0], k, x.shape[1]))


def triu_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
    """`triu_indices` for a matrix of this shape."""
    check_ndim("triu_indices_from", x := read(arr), 2, 2)
    return tuple(Array(beside(read(index), x)) for index in triu_indices(x.shape[0], k, x.shape[1]))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The rows and the columns of the entries on and above diagonal `k` of an n by m matrix."""
    rows, columns = to_shape((n, n if m is None else m))
    return tuple(map(Array, np.triu_indices(rows, integer(k, "k"), columns)))
