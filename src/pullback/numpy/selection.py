"""Functions whose results have shapes that depend on the data. They work wherever values are known: not in `jit`."""

from __future__ import annotations

from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.numpy.arguments import check_ndim, settled
from pullback.numpy.conversion import read
from pullback.numpy.indexing import gather_along
from pullback.numpy.reductions import along
from pullback.primitives.placement import beside

_MASK_INSTEAD = "Keep the shape with pb.where(mask, x, other); pb.argsort(~mask) lists the true positions first."
_SORT_INSTEAD = "Keep the shape: in s = pb.sort(x), each new value starts where s[1:] != s[:-1]."


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


def nonzero(a: ArrayLike) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are not 0."""
    x = read(a)
    check_ndim("nonzero", x, 1)
    return tuple(Array(beside(y, x)) for y in np.nonzero(settled(x, "nonzero", _MASK_INSTEAD)))


def flatnonzero(a: ArrayLike) -> Array:
    """The indices of the elements that are not 0 in the flattened array."""
    x = read(a)
    return Array(beside(np.flatnonzero(settled(x, "flatnonzero", _MASK_INSTEAD)), x))


def argwhere(a: ArrayLike) -> Array:
    """The indices of each element that is not 0, as a row."""
    x = read(a)
    return Array(beside(np.argwhere(settled(x, "argwhere", _MASK_INSTEAD)), x))


def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: SupportsIndex | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """The distinct elements, or slices along an axis, in order. The first of its equals takes the gradient.

    On request also the indices of those, the indices that rebuild `ar` from them, and how often each occurs.
    """
    whole = read(ar)
    x, number = along(whole, axis)
    values = settled(whole, "unique", _SORT_INSTEAD)
    _, *found = np.unique(values, True, True, True, None if axis is None else number, equal_nan=equal_nan)
    extras = [
        Array(beside(y, x))
        for y, wanted in zip(found, (return_index, return_inverse, return_counts), strict=True)
        if wanted
    ]
    result = Array(gather_along(x, found[0], number))
    return (result, *extras) if extras else result


def unique_all(x: ArrayLike, /) -> UniqueAllResult:
    """Everything that `unique` can give, with each NaN distinct."""
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


def unique_counts(x: ArrayLike, /) -> UniqueCountsResult:
    """The distinct elements, and how often each occurs."""
    return UniqueCountsResult(*unique_all(x)[::3])


def unique_inverse(x: ArrayLike, /) -> UniqueInverseResult:
    """The distinct elements, and the indices that rebuild `x` from them."""
    return UniqueInverseResult(*unique_all(x)[::2])


def unique_values(x: ArrayLike, /) -> Array:
    """The distinct elements, in order."""
    return unique_all(x).values
