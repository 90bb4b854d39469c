"""Arrays of indices: making them, turning flat ones into one for each axis and back, and writing through them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, SupportsIndex

from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.core.types import BOOL, INDEX, Shape
from pullback.numpy.arguments import Integers, check_option, is_sequence, is_traced, required, to_axis, to_shape
from pullback.numpy.conversion import asarray, read
from pullback.numpy.creation import arange
from pullback.numpy.elementwise import clip
from pullback.numpy.positions import flatnonzero
from pullback.numpy.shapes import ravel
from pullback.primitives.placement import beside

Entries = tuple[tuple[Array, ...], ArrayLike]  # a key, and what to assign there


def _indices(who: str, given: ArrayLike) -> Array:
    x = asarray(given, INDEX if isinstance(given, Sequence) and not given else None)
    if x.dtype.kind not in "biu":
        raise error(TypeError, f"{who} needs integer indices, not {x.dtype}", "Use .astype(int).")
    return x.astype(INDEX)


def _lengths(shape: Any) -> list[Any]:
    """They may be traced, as those of an array with run-time lengths are."""
    return [n if is_traced(n) else to_shape(n)[0] for n in (shape if is_sequence(shape) else [shape])]


def _strides(lengths: list[Any], order: str) -> list[Any]:
    check_option("order", order, "C", "F")
    return [math.prod(lengths[axis + 1 :] if order == "C" else lengths[:axis]) for axis in range(len(lengths))]


def _in_bounds(who: str, index: Array, length: Any) -> Array:
    holds = ((index >= 0) & (index < length)).all()
    return Array(required(read(index), read(holds), f"{who}: an index is out of bounds", "None may be negative."))


def ix_(*args: ArrayLike) -> tuple[Array, ...]:
    """Vectors of indices or masks, each along an axis of its own, so that `x[ix_(rows, columns)]` is a block."""
    result = []
    for axis, given in enumerate(args):
        line = asarray(given, INDEX if isinstance(given, Sequence) and not given else None)
        if line.ndim != 1:
            raise error(ValueError, f"ix_ needs vectors, not an array of shape {line.shape}")
        line = flatnonzero(line) if line.dtype == BOOL else line
        result.append(line[(None,) * axis + (slice(None),) + (None,) * (len(args) - axis - 1)].copy())
    return tuple(result)


def unravel_index(indices: ArrayLike, shape: Integers, order: str = "C") -> tuple[Array, ...]:
    """For positions in a flattened array of that shape, their index along each axis."""
    lengths = _lengths(shape)
    flat = _in_bounds("unravel_index", _indices("unravel_index", indices), math.prod(lengths))
    return tuple(flat // stride % length for stride, length in zip(_strides(lengths, order), lengths, strict=True))


@combines("multi_index")
def ravel_multi_index(multi_index: Any, dims: Integers, mode: str | Sequence[str] = "raise", order: str = "C") -> Array:
    """The inverse of `unravel_index`. Bad indices raise, or "wrap", or "clip", by one `mode` or one for each axis."""
    lengths, flat = _lengths(dims), asarray(0)
    modes = [mode] * len(lengths) if isinstance(mode, str) else mode
    if not len(multi_index) == len(modes) == len(lengths):
        raise error(ValueError, f"ravel_multi_index needs an index and a mode for each of {len(lengths)} axes")
    for given, length, stride, how in zip(multi_index, lengths, _strides(lengths, order), modes, strict=True):
        check_option("mode", how, "raise", "wrap", "clip")
        index = _indices("ravel_multi_index", given)
        index = index % length if how == "wrap" else clip(index, 0, length - 1) if how == "clip" else index
        flat = flat + stride * _in_bounds("ravel_multi_index", index, length)
    return flat


def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    """The indices of the main diagonal of an array with `ndim` axes of length `n`."""
    count, axes = to_shape((n, ndim))
    return tuple(arange(count) for _ in range(axes))


def diag_indices_from(arr: ArrayLike) -> tuple[Array, ...]:
    """`diag_indices` for an array of this shape."""
    shape = (x := read(arr)).shape
    if len(shape) < 2 or len(set(shape)) > 1:
        raise error(ValueError, f"diag_indices_from needs two or more axes of one length, not the shape {shape}")
    return tuple(Array(beside(read(index), x)) for index in diag_indices(shape[0], len(shape)))


def diagonal_entries(shape: Shape, /, val: ArrayLike, wrap: bool = False) -> Entries:
    """What `fill_diagonal` assigns."""
    if len(shape) < 2 or (len(shape) > 2 and len(set(shape)) > 1):
        raise error(ValueError, f"fill_diagonal needs a matrix, or lengths that are all equal, not the shape {shape}")
    values, key = ravel(val), diag_indices(min(shape), len(shape))
    if wrap and len(shape) == 2 and min(shape):
        key = divmod(arange(0, shape[0] * shape[1], shape[1] + 1), shape[1])
    if not values.size:
        return tuple(index[:0] for index in key), values
    return key, values[0] if values.size == 1 else values[arange(key[0].size) % values.size]


def entries_along(shape: Shape, /, indices: ArrayLike, values: ArrayLike, axis: SupportsIndex | None) -> Entries:
    """What `put_along_axis` assigns."""
    index = asarray(indices)
    if index.dtype.kind not in "iu":
        raise error(IndexError, f"put_along_axis needs integer indices, not {index.dtype}", "Use .astype(int).")
    if index.ndim != (1 if axis is None else len(shape)):
        cause = f"put_along_axis got indices of shape {index.shape} for the shape {shape} with axis={axis}"
        raise error(ValueError, cause, "Give them as many axes as the array, as with indices[:, None].")
    if axis is None:
        return unravel_index(arange(math.prod(shape))[index], shape), values
    key = list(ix_(*map(arange, shape)))
    key[to_axis(axis, len(shape))] = index
    return tuple(key), values


def _shape_to_write(who: str, a: Any) -> Shape:
    if not hasattr(a, "shape"):
        raise error(TypeError, f"{who} writes to an array, not to a {type(a).__name__}", "Convert it with pb.array.")
    return tuple(a.shape)


@combines("a", "val")
def fill_diagonal(a: Array, val: ArrayLike, wrap: bool = False) -> None:
    """Assigns `val`, repeated as needed, to the main diagonal. With `wrap`, that of a tall matrix starts again."""
    key, values = diagonal_entries(_shape_to_write("fill_diagonal", a), val, wrap)
    a[key] = values


@combines("arr", "values", indices=["indices"])
def put_along_axis(arr: Array, indices: ArrayLike, values: ArrayLike, axis: SupportsIndex | None) -> None:
    """Assigns `values` to the elements that `take_along_axis` would read."""
    key, values = entries_along(_shape_to_write("put_along_axis", arr), indices, values, axis)
    arr[key] = values
