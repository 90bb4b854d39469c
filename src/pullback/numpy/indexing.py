"""`x[key]` and `x[key] = value`, by NumPy's rules.

`_parse` turns a key into a `_Selection`: for each axis of `x` a range, a position or an array of positions.
Without arrays, reading is a window. Otherwise, and for all writing, the axes that are not taken whole go to
the front and get one index array each, all of one shape, for a single gather or scatter.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.accumulator import SMALL, is_eager
from pullback.core.array import Array, ForeignTensor
from pullback.core.devices import CPU, CUDA, device_of, mixed
from pullback.core.errors import error, user_place
from pullback.core.lengths import UnknownLengthError, any_length
from pullback.core.mixing import combines, refuse_mixing
from pullback.core.staging import StagedTracer
from pullback.core.trace import DerivativeTracer, Tracer, thread
from pullback.core.types import BOOL, DENSE, INDEX, Shape, Value, is_float, type_of
from pullback.core.views import WHOLE, link_view, take_missed_write
from pullback.numpy import kinks
from pullback.numpy.arguments import check_option, is_traced, known, refuse_out
from pullback.numpy.conversion import read
from pullback.numpy.positions import true_positions
from pullback.numpy.reductions import along
from pullback.primitives import elementwise as ops
from pullback.primitives.indexing import check_index, gather, out_of_range, scatter_set
from pullback.primitives.placement import beside
from pullback.primitives.shape import broadcast_to, iota, move_axis, permute, reshape_to, take_window, zeros_like

_WHOLE = slice(None)


class _Selection(NamedTuple):
    source: Shape  # that of `x`, with an axis of length 1 for each boolean scalar in the key
    picks: list[Any]  # for each of those axes a range, an int or an int64 value, all in range
    block: Shape | None  # the shape that the index arrays broadcast to, if there are any
    place: int  # how many of the sliced axes come before that block in the result
    shape: Shape  # that of the result


def _item(item: Any) -> Any:
    """One part of a key as None, Ellipsis, a slice, an int, or an integer or boolean value."""
    if item is None or item is Ellipsis or type(item) is int:
        return item
    if type(item) is slice:  # a view remembers its key, so a bound must not change
        changeable = type(item.start) is Array or type(item.stop) is Array or type(item.step) is Array
        return slice(*map(copy.copy, (item.start, item.stop, item.step))) if changeable else item
    if isinstance(item, Array | np.ndarray | np.bool_ | bool | list | tuple | range | ForeignTensor):
        value = read(item)
        if value.dtype.kind in "biu":
            return value
        if isinstance(item, list | tuple | range) and 0 in value.shape:
            return np.zeros(value.shape, INDEX)
        raise error(IndexError, f"an index of {type_of(value)} is neither integer nor boolean", "Use .astype(int).")
    if isinstance(item, SupportsIndex):
        return item.__index__()
    remedy = "Use integers, slices, None, ..., or arrays of integers or booleans."
    raise error(IndexError, f"a {type(item).__name__} cannot be an index", remedy)


def key_items(key: Any) -> list[Any]:
    return [_item(item) for item in key] if isinstance(key, tuple) else [_item(key)]


def is_whole(item: slice) -> bool:
    return item.start is item.stop is item.step is None


def is_mask(item: Any) -> bool:
    return hasattr(item, "dtype") and item.dtype == BOOL


def spanned_axes(items: Sequence[Any], shape: Shape) -> int:
    """How many axes an ellipsis stands for."""
    used = ellipses = 0
    for item in items:
        if item is Ellipsis:
            ellipses += 1
        elif item is not None:
            used += item.ndim if is_mask(item) else 1
    if ellipses > 1:
        raise error(IndexError, "an index has more than one ellipsis", "Write the other axes as colons.")
    if used > len(shape):
        raise error(IndexError, f"{used} indices are too many for the shape {shape}", "Give at most one for each axis.")
    return len(shape) - used


def _range(item: slice, length: int) -> range:
    if is_traced(item.start) or is_traced(item.stop) or is_traced(item.step):
        remedy = "For n elements from a traced start i, write x[i + pb.arange(n)]."
        raise error(UnknownLengthError, "a slice with a traced bound has no fixed length", remedy)
    try:
        span = range(*item.indices(length))
    except (TypeError, ValueError) as failure:
        raise error(type(failure), f"{item} is not valid", "Use integers or None, and a step other than 0.") from None
    return span if len(span) > 1 else range(span.start, span.start + 1) if span else range(0)


def _check_mask(mask: Value, lengths: Shape) -> None:
    if mask.shape != lengths:
        cause = f"a boolean index of shape {mask.shape} meets axes of shape {lengths}"
        raise error(IndexError, cause, "A mask must have the shape of the axes it selects from.")


def _nonzero(mask: Value) -> tuple[Value, ...]:
    if (value := known(mask)) is None:
        remedy = "Keep the shape with pb.where(mask, x, other), as in pb.where(mask, x, 0).sum()."
        raise error(UnknownLengthError, "a traced boolean mask selects an unknown number of elements", remedy)
    return true_positions(value)


def _checked(index: Value, length: int) -> Value:
    return check_index(index, size=length, place=user_place())


def _block(shapes: Sequence[Shape]) -> Shape:
    try:
        return shapes[0] if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        cause = f"index arrays of the shapes {' and '.join(map(str, shapes))} do not broadcast"
        raise error(IndexError, cause, "For every combination of them, write x[rows[:, None], columns].") from None


def _parse(items: list[Any], shape: Shape) -> _Selection:
    spanned, source = spanned_axes(items, shape), list(shape)
    picks: list[Any] = []
    lengths: list[int] = []  # of the result's axes, apart from the block
    arrays: list[Shape] = []
    advanced: list[tuple[int, int, int]] = []  # the position in the key, and the result and sliced axes before it
    sliced = 0
    for position, item in enumerate(items):
        axis = len(picks)
        if item is None:
            lengths.append(1)
        elif item is Ellipsis or type(item) is slice:
            spans = [*map(range, source[axis : axis + spanned])] if item is Ellipsis else [_range(item, source[axis])]
            picks += spans
            lengths += map(len, spans)
            sliced += len(spans)
        else:
            advanced.append((position, len(lengths), sliced))
            if type(item) is int and not -source[axis] <= item < source[axis]:
                if not thread.staging or abs(item) >= 2**63:
                    raise out_of_range(item, source[axis], user_place())
                item = np.int64(item)  # an error only if this code runs
            if type(item) is int:
                picks.append(item % source[axis])
                continue
            if item.dtype == BOOL:
                _check_mask(item, tuple(m and n for m, n in zip(item.shape, source[axis:], strict=False)))  # 0 fits any
                picks += _nonzero(item)
                if item.ndim == 0:
                    source.insert(axis, 1)
            else:
                picks.append(_checked(item, source[axis]))
            arrays.append(picks[-1].shape)
    lengths += source[len(picks) :]
    picks += map(range, source[len(picks) :])
    if not arrays:
        return _Selection(shape, picks, None, 0, tuple(lengths))
    # The block stands where its indices do if nothing comes between them, and else first.
    _, at, place = advanced[0] if advanced[-1][0] - advanced[0][0] < len(advanced) else (0, 0, 0)
    block = _block(arrays)
    return _Selection(tuple(source), picks, block, place, (*lengths[:at], *block, *lengths[at:]))


def _positions(span: range) -> Value:
    positions = iota(count=len(span))
    positions = positions if span.step == 1 else ops.multiply(positions, span.step)
    return ops.add(positions, span.start) if span.start else positions


def _spread(x: Value, axis: int, shape: Shape) -> Value:
    """`x` broadcast to `shape`, with its last axis at `axis`."""
    return broadcast_to(reshape_to(x, x.shape + (1,) * (len(shape) - 1 - axis)) if x.ndim else x, shape)


def _is_small_part(selection: _Selection) -> bool:
    size = math.prod(selection.source)
    return size > SMALL and 16 * math.prod(selection.shape) <= size


def _changes_by_trip(x: Value) -> bool:
    """Whether the body of a loop makes it or carries it, so that work on all of it may be repeated in each trip."""
    return isinstance(x, StagedTracer) and x.trace.trips is not None


def _layout(selection: _Selection, x: Value) -> tuple[list[int], list[Value], list[int], Shape]:
    """The order to put the axes of `x` in, indices for the leading ones, and the order and shape of the result.

    That order leads from the axes of the gathered value to those of the result, without any that None adds.
    """
    picks, block = selection.picks, selection.block or ()
    ranges = [axis for axis, pick in enumerate(picks) if type(pick) is range]
    whole = [axis for axis in ranges if picks[axis] == range(selection.source[axis])]
    # A transposed table, or its cotangent, could not be updated in place.
    if (thread.staging is None or _changes_by_trip(x)) and _is_small_part(selection):
        last = max(axis for axis in range(len(picks)) if axis not in whole)
        whole = [axis for axis in whole if axis > last]
    partial = [axis for axis in ranges if axis not in whole]
    indexed = [axis for axis in range(len(picks)) if axis not in whole]
    grid = block + tuple(len(picks[axis]) for axis in partial)
    indices = [
        _spread(_positions(picks[axis]), len(block) + partial.index(axis), grid)
        if axis in partial
        else _spread(np.int64(picks[axis]) if type(picks[axis]) is int else picks[axis], len(block) - 1, grid)
        for axis in indexed
    ]
    order = [len(block) + (partial + whole).index(axis) for axis in ranges]
    order[selection.place : selection.place] = range(len(block))
    gathered = grid + tuple(selection.source[axis] for axis in whole)
    return indexed + whole, indices, order, tuple(gathered[axis] for axis in order)


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _view(value: Value, array: Array, items: list[Any]) -> Array:
    result = Array(value, False, True)
    if value.shape or any(item is Ellipsis for item in items):  # NumPy copies a single element
        result._link = link_view(array, None, items)
    return result


@any_length
def getitem(array: Array, key: Any) -> Array:
    result = _getitem(array, key)
    if kinks.SIDES:
        kinks.rearranged(result._value, array._peek(), lambda part: _getitem(Array(part), key)._value)
    return result


def _getitem(array: Array, key: Any) -> Array:
    x, items = array._peek(), key_items(key)
    selection = _parse(items, x.shape)
    if array._link is not None and array._link.doubtful:
        array._link.read(array, items)
    if selection.block is None:
        counts = tuple([1 if type(pick) is int else len(pick) for pick in selection.picks])
        window = tuple([(pick, 1) if type(pick) is int else (pick.start, pick.step) for pick in selection.picks])
        if counts != x.shape or any(step != 1 for _, step in window):
            x = take_window(x, window=window, shape=counts)
            if thread.staging is None and _is_small_part(selection):
                x = ops.convert(x, dtype=x.dtype)  # a copy, as a view would stop assignments from working in place
        return _view(reshape_to(x, selection.shape), array, items)
    refuse_mixing(array, beside=key)
    axes, indices, order, _ = _layout(selection, x)
    result = permute(gather(permute(reshape_to(x, selection.source), axes), *indices), order)
    result = reshape_to(result, selection.shape)
    # A scalar index may stand for a Python int, with which NumPy gives a view.
    return Array(result) if selection.block else _view(result, array, items)


def _fitted(value: Value, shape: Shape) -> Value:
    extra = max(value.ndim - len(shape), 0)
    if any(n not in (1, m) for n, m in zip(value.shape[::-1], shape[::-1] + (1,) * extra, strict=False)):
        cause = f"cannot assign a value of shape {value.shape} to a selection of shape {shape}"
        raise error(ValueError, cause, "The value must broadcast to the selection.")
    return broadcast_to(reshape_to(value, value.shape[extra:]), shape)


def _masked_fill(x: Value, items: list[Any], value: Value) -> Value | None:
    """`x` after assigning one number through one mask, which needs no count of its elements; else None."""
    others = [item for item in items if item is not Ellipsis and not (type(item) is slice and is_whole(item))]
    if len(others) != 1 or not is_mask(mask := others[0]) or math.prod(value.shape) != 1:
        return None
    spanned = spanned_axes(items, x.shape)
    before = items[: [item is mask for item in items].index(True)]
    axis = sum(spanned if item is Ellipsis else 1 for item in before)
    _check_mask(mask, x.shape[axis : axis + mask.ndim])
    return ops.where(_spread(mask, axis + mask.ndim - 1, x.shape), reshape_to(value, ()), x)


def _untraced(values: Sequence[Value], like: Value) -> bool:
    """Whether no trace but that of `like` has any of the values."""
    return is_eager(*(x.primal if isinstance(like, Tracer) and like.trace.owns(x) else x for x in values))


def _scattered(array: Array, updates: Value, indices: Sequence[Value], unique: bool) -> Value:
    """The value after an assignment: the old one itself, overwritten, if nothing else holds that."""
    expendable, table = array._expendable(), array._peek()
    # A tape keeps a table that is a constant to it, or that has no derivative.
    if expendable and _untraced([updates, *indices], table) and (is_eager(table) or is_float(table.dtype)):
        thread.expendable = table.primal if isinstance(table, DerivativeTracer) else table
    try:
        return scatter_set(table, updates, *indices, unique=unique)
    finally:
        thread.expendable = None


def write_at(array: Array, updates: Value, indices: Sequence[Value], unique: bool = False) -> None:
    """Assigns at checked indices into the leading axes, in place if nothing else holds the old value."""
    array._write(_scattered(array, updates, indices, unique), indices)


def setitem(array: Array, key: Any, value: ArrayLike) -> None:
    if array._view:
        raise error(
            ValueError,
            "this array is a slice, reshape or transpose of another, which assigning to it would not change",
            "Assign to the original in one step, as in x[0, 1] = v for x[0][1] = v, or take a .copy() first.",
        )
    try:
        assign(array, key, value)
    except Exception:
        take_missed_write(array)  # of `x[key] += y`: the error says that it was not made
        raise


@any_length
def assign(array: Array, key: Any, value: ArrayLike) -> None:
    """`array[key] = value`, even if the array is a view."""
    if array._weak:
        raise error(TypeError, "this scalar stands for a Python number and cannot be assigned to", "Use pb.array(x).")
    items, new = key_items(key), beside(read(value, array.dtype), array._value)
    if device_of(array._peek()) == CPU and CUDA in map(device_of, [new, *items]):
        raise mixed("the array that it is assigned to,")
    if (result := _masked_fill(array._peek(), items, new)) is not None:
        array._write(result, items)
        return
    selection = _parse(items, array._value.shape)
    is_window = selection.block is None and math.prod(selection.shape) < array.size
    if is_window and is_eager(new, array._value, array._peek()):  # NumPy needs no index arrays for it
        fitted = _fitted(new, selection.shape)
        table = array._peek() if array._expendable() else np.array(array._peek(), order="C")
        table[(*items,)] = fitted
        array._write(table, items, value)
        return
    axes, indices, order, shape = _layout(selection, array._value)
    updates, unique = permute(reshape_to(_fitted(new, selection.shape), shape), _inverse(order)), not selection.block
    if not indices:
        cleared = array.stype != DENSE and isinstance(new, np.generic | np.ndarray) and not new.any()
        result = zeros_like(array._value) if cleared else reshape_to(updates, array.shape)
    elif axes == sorted(axes) and selection.source == array.shape:
        result = _scattered(array, updates, indices, unique)
    else:
        table = permute(reshape_to(array._peek(), selection.source), axes)
        table = scatter_set(table, updates, *indices, unique=unique)
        result = reshape_to(permute(table, _inverse(axes)), array.shape)
    array._write(result, items if indices else WHOLE, value)


def gather_along(x: Value, indices: Value, axis: int) -> Value:
    """The slices of `x` at a vector of int64 indices that are known to be in range."""
    return move_axis(gather(move_axis(x, axis, 0), indices), 0, axis)


def _integer_indices(indices: ArrayLike) -> Value:
    value = _item(indices)
    if not hasattr(value, "dtype"):
        value = read(value, INDEX)
    return ops.cast(value, INDEX) if value.dtype == BOOL else value


@combines("a", indices=["indices"])
@any_length
def take(
    a: ArrayLike, indices: ArrayLike, axis: SupportsIndex | None = None, out: None = None, mode: str = "raise"
) -> Array:
    """The slices at `indices` along the axis, by default flattened. Bad indices raise, or "wrap", or "clip"."""
    refuse_out(out)
    check_option("mode", mode, "raise", "wrap", "clip")
    x, axis = along(read(a), axis)
    index, length = _integer_indices(indices), x.shape[axis]
    if mode != "raise" and length:
        index = ops.cast(index, INDEX)
        index = ops.remainder(index, length) if mode == "wrap" else ops.minimum(ops.maximum(index, 0), length - 1)
    return Array(getitem(Array(x), (*[_WHOLE] * axis, Array(index)))._read())


@any_length
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: SupportsIndex | None = -1) -> Array:
    """For each line of `arr` along the axis, its elements at the matching line of `indices`."""
    refuse_mixing(arr, beside=indices)
    x, axis = along(read(arr), axis)
    index = read(indices)
    if index.dtype.kind not in "iu":
        raise error(IndexError, f"take_along_axis needs integer indices, not {index.dtype}", "Use .astype(int).")
    if index.ndim != x.ndim:
        cause = f"take_along_axis got indices of shape {index.shape} for an array of shape {x.shape}"
        raise error(ValueError, cause, "Give them as many axes as the array, as with indices[:, None].")
    shape = _block([(*x.shape[:axis], 1, *x.shape[axis + 1 :]), index.shape])
    grid = [_spread(iota(count=n), number, shape) for number, n in enumerate(x.shape) if number != axis]
    grid.insert(axis, broadcast_to(_checked(index, x.shape[axis]), shape))
    return Array(gather(x, *grid))
