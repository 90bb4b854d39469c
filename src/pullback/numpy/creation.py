"""New arrays. They are built from `broadcast` and `iota`, so compiled code stores no large constant for them."""

from __future__ import annotations

import math
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from pullback.core.array import Array
from pullback.core.devices import CUDA
from pullback.core.errors import error
from pullback.core.lengths import UnknownLengthError, any_length
from pullback.core.mixing import combines, refuse_mixing
from pullback.core.sparse import check_stype, sparse_zeros
from pullback.core.trace import DerivativeTracer, concrete
from pullback.core.tracebacks import user_facing
from pullback.core.types import DENSE, FLOAT64, INDEX, DType, Shape, Value, accumulator, is_float
from pullback.numpy.arguments import (
    Integers,
    broadcast_shapes,
    check_device,
    check_option,
    extremes,
    integer,
    is_traced,
    to_axis,
    to_dtype,
    to_shape,
)
from pullback.numpy.conversion import asarray, read, scalar
from pullback.numpy.promotion import promoted
from pullback.numpy.shapes import view
from pullback.primitives import elementwise as ops
from pullback.primitives.elementary import log10
from pullback.primitives.placement import counting, gpu_of, moved
from pullback.primitives.shape import broadcast_to, move_axis, reshape_to, sized, storable


@any_length
def full(shape: Integers, fill_value: ArrayLike, dtype: DTypeLike | None = None, *, device: str | None = None) -> Array:
    """An array of that shape filled with `fill_value`, by default in its dtype."""
    value = read(fill_value, None if dtype is None else to_dtype(dtype))
    lengths = to_shape(shape) if device == CUDA else storable(to_shape(shape), value.dtype)
    return Array(broadcast_to(moved(value, check_device(device)), lengths))


@user_facing
def zeros(shape: Integers, dtype: DTypeLike | None = None, *, device: str | None = None, stype: str = DENSE) -> Array:
    """An array of zeros, by default float64. With the `stype` "csr" or "row_sparse", it stores none of them."""
    if stype == DENSE:
        return full(shape, 0.0, dtype, device=device)
    shape, dtype, _ = sized(to_shape(shape), to_dtype(dtype))
    return Array(moved(sparse_zeros(shape, dtype, check_stype(stype, shape)), check_device(device)))


@user_facing
def ones(shape: Integers, dtype: DTypeLike | None = None, *, device: str | None = None) -> Array:
    """An array of ones, by default float64."""
    return full(shape, 1.0, dtype, device=device)


def empty(shape: Integers, dtype: DTypeLike | None = None, *, device: str | None = None) -> Array:
    """An array to be assigned to, by default float64. Do not rely on its elements."""
    return zeros(shape, dtype, device=device)


def _gpu_of(a: Array | NDArray[Any]) -> str | None:
    return CUDA if a.device == CUDA else None


def full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    shape: Integers | None = None,
    device: str | None = None,
) -> Array:
    """`full`, by default with the shape, dtype and device of `a`."""
    refuse_mixing(None if device else fill_value, beside=a)
    like = a if isinstance(a, Array | np.ndarray) else asarray(a)
    lengths = like.shape if shape is None else shape
    return full(lengths, fill_value, to_dtype(dtype, like.dtype), device=device or _gpu_of(like))


def zeros_like(
    a: ArrayLike, dtype: DTypeLike | None = None, *, shape: Integers | None = None, device: str | None = None
) -> Array:
    """`zeros`, by default with the shape, dtype, device and storage of `a`."""
    if isinstance(a, Array) and shape is None:
        return zeros(a.shape, to_dtype(dtype, a.dtype), device=device or _gpu_of(a), stype=a.stype)
    return full_like(a, 0, dtype, shape=shape, device=device)


def ones_like(
    a: ArrayLike, dtype: DTypeLike | None = None, *, shape: Integers | None = None, device: str | None = None
) -> Array:
    """`ones`, by default with the shape and dtype of `a`."""
    return full_like(a, 1, dtype, shape=shape, device=device)


def empty_like(
    prototype: ArrayLike, /, dtype: DTypeLike | None = None, *, shape: Integers | None = None, device: str | None = None
) -> Array:
    """`empty`, by default with the shape and dtype of `prototype`."""
    return zeros_like(prototype, dtype, shape=shape, device=device)


def _counting(count: int, device: str | None) -> Value:
    return counting(sized((count,), INDEX).size, device)


def _bound(x: ArrayLike) -> Any:
    if is_traced(x):
        raise error(UnknownLengthError, "arange of a traced value has no fixed length")
    return x if type(x) is int else Array(concrete(read(x), "arange")).item()


def _motion(bound: ArrayLike | None, dtype: DType) -> Value:
    """A zero with the derivative of the bound, or None if that has none."""
    if not isinstance(bound, Array) or not isinstance(value := bound._read(), DerivativeTracer):
        return None
    value = ops.cast(reshape_to(value, ()), dtype)
    return ops.subtract(value, ops.stop_gradient(value))


@any_length
def arange(
    start: ArrayLike,
    stop: ArrayLike | None = None,
    step: ArrayLike | None = 1,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
) -> Array:
    """The numbers from `start` in steps of `step` up to but without `stop`; `arange(n)` counts from 0."""
    check_device(device)
    first, end = (0, _bound(start)) if stop is None else (_bound(start), _bound(stop))
    stride = 1 if step is None else _bound(step)
    whole = not any(isinstance(number, float) for number in (first, end, stride))
    if stride == 0 or not math.isfinite((end - first) / stride):
        kind = ValueError if stride else ZeroDivisionError
        raise error(kind, f"arange({first}, {end}, {stride}) has no end", "Use finite bounds and a step other than 0.")
    count = max(0, -((first - end) // stride) if whole else math.ceil((end - first) / stride))
    result = to_dtype(dtype, INDEX if whole else FLOAT64)
    # As in NumPy, the step is the distance between the first two elements once they are rounded to the dtype.
    wide = accumulator(result) if result.kind != "b" else INDEX
    origin, second = (scalar(first + i * stride if i < count else 0, result).astype(wide) for i in (0, 1))
    values, delta = ops.cast(_counting(count, device), wide), ops.subtract.eagerly((second, origin), {})
    shift, stretch = (_motion(x, wide) if is_float(result) else None for x in (None if stop is None else start, step))
    if stretch is not None or delta != 1:
        values = ops.multiply(values, delta if stretch is None else ops.add(delta, stretch))
    if shift is not None or origin:
        values = ops.add(values, origin if shift is None else ops.add(origin, shift))
    return Array(ops.cast(values, result))


@combines("start", "stop")
@any_length
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: SupportsIndex = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: SupportsIndex = 0,
    *,
    device: str | None = None,
) -> Any:
    """`num` evenly spaced numbers from `start` to `stop`, differentiable in both; with `retstep`, also the spacing."""
    check_device(device)
    (count,) = to_shape(num)
    (first, last, _), _ = promoted(start, stop, 0.0)
    natural = first.dtype
    first, last = ops.cast(first, accumulator(natural)), ops.cast(last, accumulator(natural))
    span, gaps = ops.subtract(last, first), count - bool(endpoint)
    step = ops.divide(span, gaps if gaps > 0 else math.nan)
    index = reshape_to(_counting(count, device or gpu_of(span)), (count,) + (1,) * span.ndim)
    values = ops.add(ops.multiply(ops.cast(index, span.dtype), step if gaps > 0 else span), first)
    if endpoint and count > 1:
        values = ops.where(ops.equal(index, gaps), last, values)
    wanted = to_dtype(dtype, natural)
    values = moved(ops.cast(values if is_float(wanted) else ops.floor(values), wanted), device)
    result = Array(move_axis(values, 0, to_axis(axis, values.ndim)))
    return (result, Array(moved(ops.cast(step, natural), device))) if retstep else result


@combines("start", "stop", "base")
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: SupportsIndex = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: DTypeLike | None = None,
    axis: SupportsIndex = 0,
) -> Array:
    """`base ** linspace(start, stop, num)`."""
    (first, last, root, _), _ = promoted(start, stop, base, 0.0)
    shape = broadcast_shapes("logspace", first.shape, last.shape, root.shape)
    values = ops.power(root, read(linspace(Array(broadcast_to(first, shape)), Array(last), num, endpoint)))
    return Array(ops.cast(move_axis(values, 0, to_axis(axis, values.ndim)), to_dtype(dtype, values.dtype)))


@combines("start", "stop")
def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: SupportsIndex = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    axis: SupportsIndex = 0,
) -> Array:
    """`num` numbers from `start` to `stop` with a constant ratio. The two have one sign, and neither is 0."""
    first, last = read(start, FLOAT64), read(stop, FLOAT64)
    if any((value := extremes(ops.not_equal(x, 0))) is not None and not value.all() for x in (first, last)):
        raise error(ValueError, "a geometric sequence cannot start or stop at 0")
    sign = ops.sign(first)
    low, high = (Array(log10(ops.multiply(x, sign))) for x in (first, last))
    values = ops.multiply(read(logspace(low, high, num, endpoint)), sign)
    index = reshape_to(_counting(values.shape[0], gpu_of(values)), values.shape[:1] + (1,) * (values.ndim - 1))
    values = ops.where(ops.equal(index, values.shape[0] - 1), last, values) if endpoint else values
    values = ops.where(ops.equal(index, 0), first, values)
    return Array(ops.cast(move_axis(values, 0, to_axis(axis, values.ndim)), to_dtype(dtype)))


def diagonal_numbers(
    rows: SupportsIndex, columns: SupportsIndex | None, k: SupportsIndex, device: str | None = None
) -> tuple[Value, Value]:
    """A row and a column that are equal on diagonal `k` of a matrix. Below it, the row is less."""
    height, width = sized(to_shape((rows, rows if columns is None else columns)), INDEX).shape
    offset = min(max(integer(k, "k"), -height), width)  # all further diagonals are as empty, but might overflow
    return counting(width, device), reshape_to(ops.add(counting(height, device), offset), (height, 1))


@any_length
def eye(
    N: SupportsIndex,
    M: SupportsIndex | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
) -> Array:
    """An N by M matrix with ones on diagonal `k` and zeros elsewhere."""
    return Array(ops.cast(ops.equal(*diagonal_numbers(N, M, k, check_device(device))), to_dtype(dtype)))


def identity(n: SupportsIndex, dtype: DTypeLike | None = None) -> Array:
    """The n by n identity matrix."""
    return eye(n, dtype=dtype)


@any_length
def tri(
    N: SupportsIndex,
    M: SupportsIndex | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
) -> Array:
    """An N by M matrix with ones on and below diagonal `k` and zeros above."""
    return Array(ops.cast(ops.less_equal(*diagonal_numbers(N, M, k, check_device(device))), to_dtype(dtype)))


@any_length
def meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    """The coordinates of every point of a grid. With "xy" indexing the first vector runs along the second axis."""
    check_option("indexing", indexing, "xy", "ij")
    refuse_mixing(xi)
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [
        reshape_to(x, tuple(math.prod(x.shape) if other == axis else 1 for other in range(len(xi))))
        for x, axis in zip(map(read, xi), axes, strict=True)
    ]
    shape = broadcast_shapes("meshgrid", *(x.shape for x in lines))
    lines = [moved(x, gpu_of(*lines)) for x in lines]
    grids = [x if sparse else broadcast_to(x, shape) for x in lines]
    if copy:
        return tuple(map(Array, grids))
    parts = zip(grids, xi, lines, strict=True)
    return tuple(view(grid, x, _spread_in_numpy, line.shape, grid.shape) for grid, x, line in parts)


def _spread_in_numpy(x: Value, line: Shape, grid: Shape) -> Value:
    """A broadcast that can be written to."""
    x = x.reshape(line)
    return np.lib.stride_tricks.as_strided(x, grid, np.broadcast_to(x, grid).strides)
