"""Checks the shape and the indices from which a sparse array is made, and chooses among its rows."""

from __future__ import annotations

from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.errors import error, user_place
from pullback.core.mixing import combines
from pullback.core.sparse import ROW_SPARSE, check_stype, sparse_zeros
from pullback.core.types import INDEX, Shape, Value
from pullback.numpy.arguments import Integers, extremes, to_shape
from pullback.numpy.conversion import asarray, read
from pullback.numpy.creation import arange
from pullback.numpy.logic import where
from pullback.numpy.sorting import searchsorted, sort
from pullback.primitives.indexing import check_index, scatter_add
from pullback.primitives.placement import gpu_of
from pullback.primitives.shape import sized


def index_vector(x: ArrayLike, who: str, name: str, length: int) -> Array:
    vector = asarray(x)
    if vector.size and vector.dtype.kind not in "iu":
        raise error(TypeError, f"{who}: {name} must be integers, not {vector.dtype}", "Cast with .astype(pb.int64).")
    if vector.shape != (length,):
        raise error(ValueError, f"{who}: {name} has the shape {vector.shape}, but must have {length} elements")
    return vector.astype(INDEX)


def in_range(numbers: Array, limit: int, cause: str) -> Value:
    """The value, which must lie in `range(limit)`. If it is traced, that is checked when the code runs."""
    value = extremes(numbers._read())
    if value is None:
        return check_index(read(where(numbers < 0, -limit - 1, numbers)), size=limit, place=user_place())
    if ((value < 0) | (value >= limit)).any():
        raise error(ValueError, cause)
    return numbers._read()


def checked_shape(shape: Integers, stype: str) -> Shape:
    lengths = to_shape(shape)
    check_stype(stype, lengths)
    sized(tuple(max(length, 1) for length in lengths) if 0 in lengths else lengths, INDEX)  # a 0 excuses no other axis
    return lengths


def rows_of(indptr: ArrayLike, who: str, rows: int, count: int) -> Value:
    """The row of each of `count` entries."""
    starts = index_vector(indptr, who, "indptr", rows + 1)
    falls = (starts[1:] < starts[:-1]).any()  # a difference could wrap around
    faults = (starts[0] != 0) | (starts[-1] != count) | falls
    zero = in_range(faults.astype(INDEX), 1, f"{who}: indptr must rise from 0 to {count}, the length of data")
    numbers = searchsorted(starts[1:], arange(count, device=gpu_of(starts._read())), side="right") + Array(zero)
    return read(numbers)


@combines("data", indices=["indices"])
def retain(data: Array, indices: ArrayLike) -> Array:
    """A row-sparse array that keeps only these rows of `data`, which is one too. The other rows are zeros."""
    if not isinstance(data, Array) or data.stype != ROW_SPARSE:
        raise error(TypeError, "retain takes a row-sparse array", "Make one with .tostype('row_sparse').")
    wanted = index_vector(indices, "retain", "indices", asarray(indices).size)
    rows = sort(Array(in_range(wanted, len(data), f"retain: indices must be in {range(len(data))}")))
    is_first = searchsorted(rows, rows) == arange(len(rows))  # a row that is named twice must not add up
    values = where(is_first.reshape(len(rows), *[1] * (data.ndim - 1)), data[rows], 0)
    zeros = sparse_zeros(data.shape, data.dtype, ROW_SPARSE)
    return Array(scatter_add(zeros, read(values, data.dtype), read(rows)))
