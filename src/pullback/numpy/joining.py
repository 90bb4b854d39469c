"""Joining, splitting, repeating and padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pullback.core.array import Array
from pullback.core.devices import Resident
from pullback.core.errors import error
from pullback.core.lengths import any_length
from pullback.core.mixing import combines, refuse_mixing
from pullback.core.tracebacks import user_facing
from pullback.core.types import BOOL, INDEX, Shape, Value
from pullback.numpy.arguments import (
    Integers,
    check_ndim,
    check_option,
    extremes,
    integer,
    integers,
    is_sequence,
    is_traced,
    known,
    refuse_out,
    to_axis,
    to_dtype,
    to_shape,
    untraced,
)
from pullback.numpy.conversion import asarray, in_common, join, read, stack_values
from pullback.numpy.indexing import gather_along
from pullback.numpy.positions import repeated
from pullback.numpy.reductions import along
from pullback.numpy.shapes import at_least, atleast_3d, view
from pullback.primitives.elementwise import not_equal, remainder, subtract
from pullback.primitives.shape import broadcast_to, embed, iota, permute, reduced, reshape_to, slice_axis, storable


def _parts(who: str, arrays: Iterable[ArrayLike], dtype: DTypeLike | None = None, out: None = None) -> list[Value]:
    refuse_out(out)
    refuse_mixing(arrays)
    values = [read(x) for x in arrays]
    if not values:
        raise error(ValueError, f"{who} got no arrays", "Pass a list of at least one.")
    if dtype is None:
        return in_common(values)
    wanted = to_dtype(dtype)
    for x in values:
        if not np.can_cast(x.dtype, wanted, "same_kind"):
            raise error(TypeError, f"{who} will not cast {x.dtype} to {wanted}", "Cast the result with .astype().")
    return in_common(values, wanted)


def _with_length(x: Value, axis: int, length: int) -> Shape:
    return (*x.shape[:axis], length, *x.shape[axis + 1 :])


@any_length
def concatenate(
    arrays: Iterable[ArrayLike], /, axis: SupportsIndex | None = 0, out: None = None, *, dtype: DTypeLike | None = None
) -> Array:
    """The arrays end to end along an existing axis, or flattened if that is None."""
    parts = _parts("concatenate", arrays, dtype, out)
    if axis is None:
        return Array(join([along(x, None)[0] for x in parts], 0))
    if parts[0].ndim == 0:
        raise error(ValueError, "scalars cannot be concatenated", "Use pb.stack.")
    return Array(join(parts, to_axis(axis, parts[0].ndim)))


@any_length
def stack(
    arrays: Iterable[ArrayLike], axis: SupportsIndex = 0, out: None = None, *, dtype: DTypeLike | None = None
) -> Array:
    """Arrays of one shape side by side along a new axis."""
    parts = _parts("stack", arrays, dtype, out)
    return Array(stack_values(parts, to_axis(axis, parts[0].ndim + 1)))


@any_length
def hstack(tup: Iterable[ArrayLike], *, dtype: DTypeLike | None = None) -> Array:
    """The arrays joined along their second axis, or end to end if they are vectors or scalars."""
    parts = [at_least(x, 1) for x in _parts("hstack", tup, dtype)]
    return Array(join(parts, 0 if parts[0].ndim == 1 else 1))


@any_length
def vstack(tup: Iterable[ArrayLike], *, dtype: DTypeLike | None = None) -> Array:
    """The arrays joined along their first axis, with vectors as rows."""
    return Array(join([at_least(x, 2) for x in _parts("vstack", tup, dtype)], 0))


@any_length
def column_stack(tup: Iterable[ArrayLike]) -> Array:
    """The arrays joined along their second axis, with vectors as columns."""
    return Array(join([x if x.ndim > 1 else permute(at_least(x, 2), (1, 0)) for x in _parts("column_stack", tup)], 1))


def dstack(tup: Iterable[ArrayLike]) -> Array:
    """The arrays joined along their third axis, which vectors and matrices get at the end."""
    return Array(join([read(atleast_3d(Array(x))) for x in _parts("dstack", tup)], 2))


@combines("arrays")
def block(arrays: Any) -> Array:
    """One array from nested lists of blocks: the innermost lists join along the last axis, and so on outwards."""

    def depth(item: Any) -> int:
        depths = set(map(depth, item)) if isinstance(item, list) else {-1}
        if len(depths) != 1 or isinstance(item, tuple):
            raise error(ValueError, "block needs lists that are not empty, and all nested equally deep")
        return depths.pop() + 1

    def joined(item: Any, level: int) -> Array:
        if not level:
            return Array(read(item))
        parts = [read(joined(inner, level - 1)) for inner in item]
        return concatenate([Array(at_least(x, max(level, *(y.ndim for y in parts)))) for x in parts], -level)

    return joined(arrays, depth(arrays))


@user_facing
def array_split(ary: ArrayLike, indices_or_sections: Integers, axis: SupportsIndex = 0) -> list[Array]:
    """`split`, but where the parts cannot be equal the first few are one longer."""
    x = asarray(ary)
    if is_sequence(indices_or_sections) or (count := integer(indices_or_sections, "indices_or_sections")) <= 0:
        return split(x, indices_or_sections, axis)
    each, extra = divmod(x.shape[to_axis(axis, x.ndim)], count)
    return split(x, [each * i + min(i, extra) for i in range(1, count)], axis)


def hsplit(ary: ArrayLike, indices_or_sections: Integers) -> list[Array]:
    """`split` along the second axis, or the only one."""
    x = asarray(ary)
    return split(x, indices_or_sections, int(x.ndim > 1))


def dsplit(ary: ArrayLike, indices_or_sections: Integers) -> list[Array]:
    """`split` along the third axis."""
    check_ndim("dsplit", x := asarray(ary), 3)
    return split(x, indices_or_sections, 2)


def vsplit(ary: ArrayLike, indices_or_sections: Integers) -> list[Array]:
    """`split` of a matrix along its first axis."""
    x = asarray(ary)
    check_ndim("vsplit", x, 2)
    return split(x, indices_or_sections)


@user_facing
def split(ary: ArrayLike, indices_or_sections: Integers, axis: SupportsIndex = 0) -> list[Array]:
    """`ary` cut along the axis into that many equal parts, or before each of those indices."""
    x = read(ary)
    axis = to_axis(axis, x.ndim)
    length, cuts = x.shape[axis], integers(indices_or_sections, "indices_or_sections")
    if not is_sequence(indices_or_sections):
        (sections,) = cuts
        if sections <= 0 or length % sections:
            cause = f"an axis of length {length} does not split into {sections} equal parts"
            raise error(ValueError, cause, "Pass a list of the indices to cut at.")
        cuts = tuple(length // sections * i for i in range(1, sections))
    spans = [range(length)[start:stop] for start, stop in itertools.pairwise((0, *cuts, length))]
    before = [slice(None)] * axis
    return [
        view(
            slice_axis(x, axis, span.start if span else 0, len(span)), ary, None, *before, slice(span.start, span.stop)
        )
        for span in spans
    ]


@user_facing
def unstack(x: ArrayLike, /, *, axis: SupportsIndex = 0) -> tuple[Array, ...]:
    """The slices of `x` along the axis, each without it."""
    value = read(x)
    axis = to_axis(axis, value.ndim)
    shape = reduced(value, [axis]).shape
    base, before = x if shape else None, [slice(None)] * axis  # NumPy copies single elements
    slices = (reshape_to(slice_axis(value, axis, i, 1), shape) for i in range(value.shape[axis]))
    return tuple(view(part, base, None, *before, i) for i, part in enumerate(slices))


def _roll_axis(x: Value, shift: Any, axis: int) -> Value:
    length = x.shape[axis]
    if is_traced(shift) and shift.dtype.kind in "iu" and length:
        return gather_along(x, remainder(subtract(iota(count=length), read(shift, INDEX)), length), axis)
    moved = integer(shift, "a shift") % length if length else 0
    if not moved:
        return x
    return join([slice_axis(x, axis, length - moved, moved), slice_axis(x, axis, 0, length - moved)], axis)


@any_length
def roll(a: ArrayLike, shift: Integers, axis: Integers | None = None) -> Array:
    """`a` moved up the axes, by default flattened, with what falls off one end coming in at the other."""
    original = read(a)
    x, axes = (along(original, None)[0], (0,)) if axis is None else (original, integers(axis, "an axis"))
    shifts: Any = shift if is_sequence(shift) else [shift]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise error(ValueError, f"roll got {len(shifts)} shifts for {len(axes)} axes", "Give one, or one for each.")
    for i in range(len(axes) if len(shifts) == 1 else len(shifts)):
        x = _roll_axis(x, shifts[i % len(shifts)], to_axis(axes[i % len(axes)], x.ndim))
    return Array(reshape_to(x, original.shape))


@any_length
def tile(A: ArrayLike, reps: Integers) -> Array:
    """The whole of `A` repeated that many times along each axis."""
    counts = to_shape(reps)
    x = at_least(read(A), len(counts))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    spread = broadcast_to(reshape_to(x, sum(((1, n) for n in x.shape), ())), tuple(itertools.chain(*pairs)))
    return Array(reshape_to(spread, storable(tuple(map(math.prod, pairs)), x.dtype)))


@combines("a", indices=["repeats"])
@any_length
def repeat(a: ArrayLike, repeats: Integers, axis: SupportsIndex | None = None) -> Array:
    """Each element along the axis, by default flattened, repeated: all equally often, or each by its own count."""
    x, axis = along(read(a), axis)
    length = x.shape[axis]
    each = known(repeats._read()) if isinstance(repeats, Array) and repeats.shape == (length,) else None
    if isinstance(each, Resident) and each.dtype.kind in "iu" and extremes(each).min(initial=0) >= 0:
        return Array(gather_along(x, repeated(each), axis))
    counts = integers(repeats, "repeats")
    if len(counts) not in (1, length) or min(counts, default=0) < 0:
        cause = f"cannot repeat an axis of length {length} by {counts}"
        raise error(ValueError, cause, "Give one count, or one for each element, and none below 0.")
    if len(counts) != 1:
        return Array(gather_along(x, np.repeat(np.arange(length), np.array(counts, INDEX)), axis))
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = broadcast_to(reshape_to(x, (*before, 1, *after)), (*before, *counts, *after))
    return Array(reshape_to(spread, storable(_with_length(x, axis, length * counts[0]), x.dtype)))


def _per_side(name: str, x: Value, ndim: int) -> Value:
    if x.ndim > 2 or any(n not in (1, m) for n, m in zip(x.shape[::-1], (2, ndim), strict=False)):
        remedy = "Give one number, one (before, after) pair, or a pair for each axis."
        raise error(ValueError, f"{name} has the shape {x.shape} for an array of {ndim} dimensions", remedy)
    return x


def _untraced_widths(given: Any) -> Any:
    return list(map(_untraced_widths, given)) if isinstance(given, list | tuple) else untraced(given, "pad_width")


@combines("array", "constant_values")
@any_length
def pad(array: ArrayLike, pad_width: Any, mode: str = "constant", *, constant_values: ArrayLike | None = None) -> Array:
    """`array` extended before and after each axis by a constant, its edge, its mirror image or its other end."""
    check_option("mode", mode, "constant", "edge", "reflect", "symmetric", "wrap")
    if mode != "constant" and constant_values is not None:
        raise error(ValueError, f"constant_values has no meaning with mode={mode!r}", "Leave one of them out.")
    x = read(array)
    table = _per_side("pad_width", np.asarray(_untraced_widths(pad_width)), x.ndim)
    widths = [to_shape(pair) for pair in np.broadcast_to(table, (x.ndim, 2))]
    if mode == "constant" and constant_values is None:
        shape = tuple(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True))
        return Array(x if shape == x.shape else embed(x, window=tuple((n, 1) for n, _ in widths), shape=shape))
    if mode == "constant":
        fills = Array(broadcast_to(_per_side("constant_values", read(constant_values, x.dtype), x.ndim), (x.ndim, 2)))
    for axis, (before, after) in enumerate(widths):
        if not before and not after:
            continue
        length = x.shape[axis]
        if mode == "constant":
            ends = [broadcast_to(read(fills[axis, i]), _with_length(x, axis, n)) for i, n in enumerate((before, after))]
        elif length == 0:
            raise error(ValueError, f"an empty axis cannot be padded with mode={mode!r}", "Use mode='constant'.")
        else:
            sources = np.pad(np.arange(length), (before, after), mode)  # type: ignore[call-overload]
            ends = [gather_along(x, part, axis) for part in (sources[:before], sources[before + length :])]
        x = join([ends[0], x, ends[1]], axis)
    return Array(x)


@combines("a", "prepend", "append")
@any_length
def diff(
    a: ArrayLike,
    n: int = 1,
    axis: SupportsIndex = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Array:
    """The differences between neighbours along the axis, taken `n` times, after adding `prepend` and `append`."""
    x, n = read(a), integer(n, "n")
    if n < 0:
        raise error(ValueError, f"diff cannot be taken {n} times", "Its inverse is pb.cumsum.")
    if n == 0:
        return view(x, a, None, ...)
    check_ndim("diff", x, 1)
    axis = to_axis(axis, x.ndim)
    parts = in_common([read(part) for part in (prepend, Array(x), append) if part is not None])
    x = join([part if part.ndim else broadcast_to(part, _with_length(x, axis, 1)) for part in parts], axis)
    for count in range(x.shape[axis])[::-1][:n]:
        later, earlier = slice_axis(x, axis, min(1, count), count), slice_axis(x, axis, 0, count)
        x = not_equal(later, earlier) if x.dtype == BOOL else subtract(later, earlier)
    return Array(x)
