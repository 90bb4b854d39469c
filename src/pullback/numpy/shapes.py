"""Functions that show the same elements in another shape or order. NumPy returns views from these."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.lengths import any_length
from pullback.core.mixing import refuse_mixing
from pullback.core.tracebacks import user_facing
from pullback.core.types import Shape, Value, type_of
from pullback.core.views import link_view
from pullback.numpy import kinks
from pullback.numpy.arguments import (
    Integers,
    broadcast_shapes,
    check_option,
    integer,
    integers,
    to_axes,
    to_axis,
    to_shape,
)
from pullback.numpy.conversion import asarray, read
from pullback.primitives import shape as ops
from pullback.primitives.placement import gpu_of, moved


def view(value: Value, base: object, function: Callable[..., Value] | None, *arguments: Any) -> Array:
    """The array that NumPy would make in the memory of `base`, by `function(base, *arguments)` or by indexing."""
    result = Array(value, False, True)
    if type(base) is Array:
        result._link = link_view(base, function, arguments)
    return result


def shape(a: ArrayLike) -> Shape:
    """The length of each axis."""
    return asarray(a).shape


def ndim(a: ArrayLike) -> int:
    """The number of axes."""
    return len(shape(a))


@user_facing
def size(a: ArrayLike, axis: Integers | None = None) -> int:
    """The number of elements, in all or along the given axes."""
    lengths = shape(a)
    return math.prod(lengths[number] for number in to_axes(axis, len(lengths)))


@any_length
def reshape(a: ArrayLike, /, shape: Integers, order: str = "C", *, copy: bool | None = None) -> Array:
    """The same elements in another shape, in which one length may be -1 for whatever is left."""
    result = _reshaped(a, shape, order)
    return asarray(Array(result), copy=True) if copy else view(result, a, np.reshape, result.shape, order)


def _reshaped(a: ArrayLike, shape: Integers, order: str) -> Value:
    check_option("order", order, "C", "F")
    x, asked = read(a), integers(shape, "the length of an axis")
    lengths, count = asked, math.prod(x.shape)
    if asked.count(-1) == 1 and (rest := -math.prod(asked)) > 0:
        lengths = tuple(count // rest if n == -1 else n for n in asked)
    if min(lengths, default=0) < 0 or math.prod(lengths) != count:
        remedy = f"The lengths must multiply to {count}; one of them may be -1."
        raise error(ValueError, f"cannot reshape {type_of(x)} to {asked}", remedy)
    if order == "C":
        return kinks.rearranged(ops.reshape_to(x, lengths), x, lambda part: ops.reshape_to(part, lengths))
    return _reversed_axes(ops.reshape_to(_reversed_axes(x), lengths[::-1]))


def _permuted(x: Value, order: Sequence[int]) -> Value:
    return kinks.rearranged(ops.permute(x, order), x, lambda part: ops.permute(part, order))


def _reversed_axes(x: Value) -> Value:
    return ops.permute(x, range(x.ndim)[::-1])


@any_length
def ravel(a: ArrayLike, order: str = "C") -> Array:
    """The elements along one axis."""
    return view(_reshaped(a, -1, order), a, np.ravel, order)


@any_length
def transpose(a: ArrayLike, axes: Integers | None = None) -> Array:
    """`a` with its axes in the given order, by default reversed."""
    x = read(a)
    order = range(x.ndim)[::-1] if axes is None else to_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise error(ValueError, f"the axes {axes} do not match {type_of(x)}", "Name every axis, or use pb.moveaxis.")
    return view(_permuted(x, order), a, np.transpose, order)


@any_length
def swapaxes(a: ArrayLike, axis1: SupportsIndex, axis2: SupportsIndex) -> Array:
    """`a` with two axes exchanged."""
    x = read(a)
    order, first, second = list(range(x.ndim)), to_axis(axis1, x.ndim), to_axis(axis2, x.ndim)
    order[first], order[second] = second, first
    return view(_permuted(x, order), a, np.transpose, order)


def matrix_transpose(x: ArrayLike, /) -> Array:
    """`x` with its last two axes exchanged."""
    return swapaxes(x, -2, -1)


@any_length
def moveaxis(a: ArrayLike, source: Integers, destination: Integers) -> Array:
    """`a` with some axes moved to new positions, and the others in their order."""
    x = read(a)
    sources, destinations = to_axes(source, x.ndim), to_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise error(ValueError, f"cannot move the axes {source} to {destination}", "Give each source one destination.")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(position, axis)
    return view(_permuted(x, order), a, np.transpose, order)


@user_facing
def rollaxis(a: ArrayLike, axis: SupportsIndex, start: SupportsIndex = 0) -> Array:
    """`a` with one axis moved to just before the axis `start`."""
    count = ndim(a)
    source, before = to_axis(axis, count), count if integer(start, "start") == count else to_axis(start, count)
    return moveaxis(a, source, before - (source < before))


@any_length
def squeeze(a: ArrayLike, axis: Integers | None = None) -> Array:
    """`a` without the given axes of length 1, by default all of them."""
    x = read(a)
    axes = [number for number, n in enumerate(x.shape) if n == 1] if axis is None else to_axes(axis, x.ndim)
    if any(x.shape[number] != 1 for number in axes):
        raise error(ValueError, f"cannot squeeze axis {axis} of {type_of(x)}", "Only axes of length 1 can be removed.")
    return view(ops.reshape_to(x, ops.reduced(x, axes).shape), a, np.squeeze, tuple(axes))


@any_length
def expand_dims(a: ArrayLike, axis: Integers = 0) -> Array:
    """`a` with axes of length 1 at these positions of the result."""
    x, added = read(a), integers(axis, "an axis")
    lengths = list(x.shape)
    for position in sorted(to_axes(added, x.ndim + len(added))):
        lengths.insert(position, 1)
    return view(ops.reshape_to(x, tuple(lengths)), a, np.reshape, lengths)


@any_length
def broadcast_to(array: ArrayLike, shape: Integers) -> Array:
    """`array` repeated along new leading axes and its axes of length 1."""
    x, lengths = read(array), to_shape(shape)
    return view(ops.broadcast_to(x, lengths), array, np.broadcast_to, lengths)


def broadcast_arrays(*args: ArrayLike) -> tuple[Array, ...]:
    """The arrays, all broadcast to one shape."""
    refuse_mixing(args)
    values = [read(x) for x in args]
    lengths = broadcast_shapes("broadcast_arrays", *(x.shape for x in values))
    device = gpu_of(*values)
    spread = [ops.broadcast_to(moved(x, device), lengths) for x in values]
    return tuple(view(x, a, _broadcast_in_numpy, lengths) for x, a in zip(spread, args, strict=True))


def _broadcast_in_numpy(a: Value, lengths: Shape) -> Value:
    """One that has the shape already stays writeable."""
    return a if a.shape == lengths else np.broadcast_to(a, lengths)


@any_length
def flip(m: ArrayLike, axis: Integers | None = None) -> Array:
    """`m` with the elements reversed along the given axes, by default all."""
    x = read(m)
    axes = to_axes(axis, x.ndim)
    window = tuple((n - 1, -1) if number in axes and n else (0, 1) for number, n in enumerate(x.shape))
    return view(ops.take_window(x, window=window, shape=x.shape) if axes else x, m, np.flip, axes)


def flipud(m: ArrayLike) -> Array:
    """`m` reversed along its first axis."""
    return flip(m, 0)


def fliplr(m: ArrayLike) -> Array:
    """`m` reversed along its second axis."""
    return flip(m, 1)


@user_facing
def rot90(m: ArrayLike, k: int = 1, axes: Integers = (0, 1)) -> Array:
    """`m` after `k` quarter turns from the first of two axes towards the second."""
    result = view(read(m), m, None, ...)
    if len(pair := to_axes(axes, result.ndim)) != 2:
        raise error(ValueError, f"rot90 turns in the plane of two axes, not of {axes}")
    for _ in range(integer(k, "k") % 4):
        result = swapaxes(flip(result, pair[1]), *pair)
    return result


def at_least(x: Value, ndim: int) -> Value:
    return ops.reshape_to(x, (1,) * (ndim - x.ndim) + x.shape)


def _each_at_least(arrays: tuple[ArrayLike, ...], ndim: int) -> Any:
    results = [a if a.ndim >= ndim else expand_dims(a, range(ndim - a.ndim)) for a in map(asarray, arrays)]
    return results[0] if len(results) == 1 else tuple(results)


def atleast_1d(*arys: ArrayLike) -> Any:
    """The array, or a tuple of them, with a scalar made a vector."""
    return _each_at_least(arys, 1)


def atleast_2d(*arys: ArrayLike) -> Any:
    """The array, or a tuple of them, with a scalar or vector made a matrix of one row."""
    return _each_at_least(arys, 2)


def atleast_3d(*arys: ArrayLike) -> Any:
    """The array, or a tuple of them, as by `atleast_2d`, and then a matrix with a last axis of length 1."""
    results = [a if a.ndim > 2 else expand_dims(a, 2) for a in map(atleast_2d, arys)]
    return results[0] if len(results) == 1 else tuple(results)
