"""Copies of an array with elements added to, put in, taken out or chosen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.devices import CUDA, Resident
from pullback.core.errors import error
from pullback.core.lengths import any_length
from pullback.core.mixing import combines
from pullback.core.trace import concrete, thread
from pullback.core.tracebacks import user_facing
from pullback.core.types import BOOL, Shape, Value
from pullback.numpy.arguments import known, settled
from pullback.numpy.conversion import asarray, read
from pullback.numpy.creation import arange, meshgrid, ones
from pullback.numpy.indexing import gather_along
from pullback.numpy.joining import concatenate
from pullback.numpy.logic import where
from pullback.numpy.positions import flatnonzero
from pullback.numpy.promotion import result_type
from pullback.numpy.reductions import along
from pullback.numpy.shapes import at_least, broadcast_to
from pullback.primitives import indexing
from pullback.primitives.shape import move_axis


def selected(shape: Shape, key: Any) -> list[Value]:
    """For each axis of an array of that shape, the index of each element that the key selects."""
    return [read(grid[key]) for grid in meshgrid(*map(arange, shape), indexing="ij")]


@combines("a", "values", indices=["key"])
@any_length
def scatter_add(a: ArrayLike, key: Any, values: ArrayLike) -> Array:
    """A copy of `a` with `values` added to `a[key]`. Unlike with `+=`, an index that repeats adds each time."""
    x = asarray(a)
    if not np.can_cast(result_type(x, values), x.dtype, "same_kind"):
        raise error(TypeError, f"cannot add these values to an array of {x.dtype}", "Cast one with .astype() first.")
    if not x.ndim:
        return scatter_add(x[None], (0, *key) if isinstance(key, tuple) else (0, key), values)[0].copy()
    indices = selected(x.shape, key)
    terms = broadcast_to(asarray(values, x.dtype), indices[0].shape)
    return Array(indexing.scatter_add(read(x), read(terms), *indices))


@user_facing
def append(arr: ArrayLike, values: ArrayLike, axis: SupportsIndex | None = None) -> Array:
    """`values` joined to the end of `arr` along the axis, by default with both flattened."""
    return concatenate([arr, values], axis)


def _positions(who: str, edit: Any, length: int, obj: Any, *more: Any) -> Any:
    """What NumPy's function makes of the positions along an axis."""
    if isinstance(obj, Array):
        remedy = "Keep the shape with pb.where, or index with positions that you compute."
        obj = concrete(settled(read(obj), who, remedy), who)
    try:
        return edit(np.arange(length), obj, *more)
    except (IndexError, TypeError, ValueError) as failure:
        raise error(type(failure), f"{who}: {failure}") from None


@combines("arr", indices=["obj"])
def delete(arr: ArrayLike, obj: Any, axis: SupportsIndex | None = None) -> Array:
    """`arr` without the positions `obj` along the axis, by default flattened."""
    x, axis = along(read(arr), axis)
    if isinstance(obj, Array) and isinstance(known(obj._read()), Resident) and not thread.staging:
        kept = ones(x.shape[axis], BOOL, device=CUDA)
        kept[obj] = False
        return Array(gather_along(x, read(flatnonzero(kept)), axis))
    return Array(gather_along(x, _positions("delete", np.delete, x.shape[axis], obj), axis))


@combines("arr", "values")
def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: SupportsIndex | None = None) -> Array:
    """`arr` with `values` put in before the positions `obj` along the axis, by default flattened."""
    x, axis = along(read(arr), axis)
    new, length = at_least(read(values, x.dtype), x.ndim), x.shape[axis]
    single = isinstance(obj, int) or getattr(obj, "ndim", 1) == 0
    new = move_axis(new, 0, axis) if single else new
    count = _positions("insert", np.insert, length, obj, 0).size - length
    count = new.shape[axis] if count == 1 else count
    joined = concatenate([Array(x), broadcast_to(Array(new), (*x.shape[:axis], count, *x.shape[axis + 1 :]))], axis)
    order = _positions("insert", np.insert, length, obj, length + np.arange(count))
    return Array(gather_along(read(joined), order, axis))


@combines("condlist", "choicelist", "default")
def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Array:
    """For each element, the choice that goes with the first condition that holds, or else `default`."""
    conditions = list(map(asarray, condlist))
    if len(conditions) != len(choicelist) or not conditions:
        raise error(ValueError, "select needs at least one condition, and one choice for each")
    if any(condition.dtype != BOOL for condition in conditions):
        raise error(TypeError, "select needs boolean conditions", "Compare them with 0.")
    result = asarray(default, result_type(*choicelist, default))
    for condition, choice in zip(conditions[::-1], choicelist[::-1], strict=True):
        result = where(condition, choice, result)
    return result
