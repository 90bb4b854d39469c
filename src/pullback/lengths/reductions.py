"""Reductions and running sums: loops over the true lengths. `all`, `any`, `max`, `min` and `sum` here are ours."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.lengths import needs_fixed_shape
from pullback.core.types import (
    BOOL,
    COMPLEX128,
    FLOAT64,
    INDEX,
    DType,
    Value,
    is_complex,
    is_float,
    real_dtype,
    value_range,
)
from pullback.lengths.bounds import as_value, bounds, checked
from pullback.lengths.recipes import (
    Indices,
    Recipe,
    Visit,
    block_shape,
    buffered,
    finished,
    grid,
    is_fixed,
    lift,
    store,
    stored,
    streamed,
    sweep,
    varying_axes,
)
from pullback.lengths.shapes import FAR, arranged, flattened, numbered, size_of
from pullback.numpy.arguments import refuse_out, to_axes, to_axis, untraced
from pullback.numpy.conversion import read
from pullback.numpy.promotion import floating
from pullback.numpy.reductions import Axes, fractional, summable
from pullback.primitives import elementary, reduction
from pullback.primitives import elementwise as ops
from pullback.primitives import shape as shapes
from pullback.primitives.checks import Refusal
from pullback.primitives.complex_numbers import magnitude, require_real, squared_magnitude
from pullback.primitives.indexing import scatter_add
from pullback.primitives.kinds import Rule
from pullback.transforms.control_flow.loop import run_loop

_WIDEST = 8  # times the number of rows: a row of totals costs its capacity, which must not outweigh a column


class _Monoid(NamedTuple):
    pair: Rule  # joins two values
    block: Rule  # joins the elements along fixed axes
    start: float


_SUM = _Monoid(ops.add, shapes.reduce_sum, 0)
_PRODUCT = _Monoid(ops.multiply, reduction.reduce_prod, 1)
_MAX = _Monoid(ops.maximum, reduction.reduce_max, -math.inf)
_MIN = _Monoid(ops.minimum, reduction.reduce_min, math.inf)


def _start(monoid: _Monoid, dtype: DType) -> float:
    if math.isfinite(monoid.start):
        return monoid.start
    low, high = value_range(dtype)
    return low if monoid.start < 0 else high


def _fold(monoid: _Monoid, value: Value, axes: Axes) -> Value:
    """The reduction, with the axes kept at length 1."""
    x, start = lift(value), _start(monoid, value.dtype)

    def element(outer: Indices, visit: Visit) -> Value:
        shape = block_shape(index for axis, index in enumerate(outer) if axis not in axes)
        inner, block = grid([x.lengths[axis] for axis in axes], len(shape))
        if 0 in block:
            return x.dtype.type(start)

        def term(indices: Indices, carry: list[Value], visit: Visit) -> list[Value]:
            part = shapes.broadcast_to(x.at(indices, visit), block + shape)
            part = monoid.block(part, axes=tuple(range(len(block)))) if block else part
            return [monoid.pair(carry[0], part) if carry else part]

        indices = [inner[axes.index(axis)] if axis in axes else index for axis, index in enumerate(outer)]
        carry = [shapes.full(shape, start, x.dtype)] if len(block) < len(axes) else []
        return sweep(x.lengths, indices, x.streams, term, carry, visit)[0]

    result = Recipe([1 if axis in axes else n for axis, n in enumerate(x.lengths)], x.dtype, element, [x])
    result.costly = True
    return stored(result) if len(varying_axes(result.lengths)) == 1 else finished(result)


def _wide(x: Value) -> Value:
    """A running total has none of the accuracy of a pairwise sum, so it takes more digits."""
    return ops.cast(x, COMPLEX128 if is_complex(x.dtype) else FLOAT64) if is_float(x.dtype) else x


def _masked_total(x: Value, mask: Value, axes: Axes) -> Value:
    """That of `x[mask]`, without finding its positions."""
    rest = x.shape[mask.ndim :]
    terms = ops.where(shapes.reshape_to(mask, mask.shape + (1,) * len(rest)), x, 0)
    result = shapes.reduce_sum(terms, axes=(*range(mask.ndim), *(axis + mask.ndim - 1 for axis in axes[1:])))
    return shapes.reshape_to(result, (1, *(1 if axis in axes else n for axis, n in enumerate(rest, 1))))


def lies_in_rows(x: Recipe) -> bool:
    """Whether it is a matrix with a fixed number of rows, each of which is a short piece of a row in memory."""
    if x.ndim != 2 or varying_axes(x.lengths) != [1] or bounds(x.lengths[1])[1] > _WIDEST * x.lengths[0]:
        return False
    return bool(x.reads) and builtins.all(r.aligned and r.picks and r.picks[-1].axis == 1 for r in x.reads)


def _total_by_rows(x: Recipe, axis: int) -> Recipe:
    """Over the fixed axis of a matrix, a line at a time, so that the inner loop runs along the varying one."""
    length = x.lengths[1 - axis]

    def add_line(line: Value, totals: list[Value], _: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        def add(indices: Indices, totals: list[Value], visit: Visit) -> list[Value]:
            return [store(totals[0], [indices[1 - axis]], x.at(indices, visit), scatter_add)]

        return np.True_, sweep(x.lengths, [None, line] if axis else [line, None], x.streams, add, totals), []

    start, count = shapes.full((bounds(length)[1],), 0, x.dtype), x.lengths[axis]
    (totals,) = run_loop(add_line, np.int64(count), [start], [], count).carry
    return arranged(lift(totals, [length]), [0, None] if axis else [None, 0])


def total(x: Value, axes: Axes, by_rows: bool = False) -> Value:
    """With the axes kept at length 1. `by_rows` says that the terms come from a matrix that `lies_in_rows`."""
    if isinstance(x, Recipe) and x.selected and 0 in axes:
        return _masked_total(*x.selected, axes)
    if by_rows or (isinstance(x, Recipe) and axes == (0,) and lies_in_rows(x)):
        return ops.cast(_total_by_rows(_wide(x), *axes), x.dtype)
    return ops.cast(_fold(_SUM, _wide(x), axes), x.dtype)


def _begin(a: Any, axis: Any, out: None = None) -> tuple[Value, Axes]:
    refuse_out(out)
    x = read(a)
    return x, tuple(sorted(to_axes(axis, x.ndim)))


def finish(result: Value, axes: Sequence[int], keepdims: bool = False) -> Array:
    if keepdims:
        return Array(result)
    if isinstance(result, Recipe):
        return Array(arranged(result, [axis for axis in range(result.ndim) if axis not in axes]))
    return Array(shapes.reshape_to(result, shapes.reduced(result, axes).shape))


def _count(x: Value, axes: Axes) -> Value:
    return as_value(size_of([lift(x).lengths[axis] for axis in axes]))


def _unmasked(function: Rule) -> Rule:
    """With `initial` or `where`, its namesake is composed from plain reductions, and does not come here."""

    def plain(*args: Any, initial: Any = None, where: Any = True, **kwargs: Any) -> Any:
        if initial is not None or where is not True:
            raise needs_fixed_shape()
        return function(*args, **kwargs)

    return plain


@_unmasked
def sum(a: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Array:
    x, axes = _begin(a, axis, out)
    result = total(summable(x, dtype), axes)
    if x.dtype == BOOL and result.dtype == INDEX:  # which shows a bound, should the count become a length
        result = ops.minimum(ops.maximum(result, 0), _count(x, axes))
    return finish(result, axes, keepdims)


@_unmasked
def prod(a: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Array:
    x, axes = _begin(a, axis, out)
    x = summable(x, dtype)
    return finish(ops.cast(_fold(_PRODUCT, _wide(x), axes), x.dtype), axes, keepdims)


def _mean(x: Value, axes: Axes) -> Value:
    return ops.divide(total(x, axes), ops.cast(_count(x, axes), x.dtype))


@_unmasked
def mean(a: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Array:
    x, axes = _begin(a, axis, out)
    x, result = fractional(x, dtype)
    return finish(ops.cast(_mean(x, axes), result), axes, keepdims)


def _root_of_squares(x: Value, axes: Axes, divisor: Value = 1) -> Value:
    """As the one for fixed shapes, which scales by a power of two what would overflow or underflow."""
    if real_dtype(x.dtype) != FLOAT64:
        return elementary.sqrt(ops.divide(total(squared_magnitude(_wide(x)), axes), divisor))
    largest = _fold(_MAX, magnitude(ops.stop_gradient(x)), axes)
    step = np.float64(2.0**600)
    factor = ops.where(ops.less(2.0**400, largest), 1 / step, ops.where(ops.less(largest, 2.0**-400), step, 1))
    squares = total(squared_magnitude(ops.multiply(x, ops.cast(factor, x.dtype))), axes)
    return ops.divide(elementary.sqrt(ops.divide(squares, divisor)), factor)


def _spread(root: bool) -> Rule:
    def function(
        a: Any, axis: Any = None, dtype: Any = None, out: None = None, ddof: float = 0, keepdims: bool = False, *,
        correction: float | None = None,
    ) -> Array:  # fmt: skip
        if ddof and correction is not None:
            raise error(ValueError, "ddof and correction are two names for one argument", "Pass only one.")
        x, axes = _begin(a, axis, out)
        x, result = fractional(x, dtype)
        centred = ops.subtract(x, _mean(x, axes))
        freedom = ops.maximum(ops.cast(_count(x, axes), FLOAT64) - float(correction or ddof), 0)
        if root:
            spread = _root_of_squares(centred, axes, freedom)
        else:
            spread = ops.divide(total(squared_magnitude(_wide(centred)), axes), freedom)
        return finish(ops.cast(spread, real_dtype(result)), axes, keepdims)

    return _unmasked(function)


var, std = _spread(root=False), _spread(root=True)


def _nonempty(who: str, value: Value, axes: Axes) -> Value:
    x = lift(require_real(value, who))
    refusal, lengths = Refusal(ValueError, f"{who} runs over an empty axis", "Check .size first."), list(x.lengths)
    for axis in axes:
        if is_fixed(n := lengths[axis]) and n == 0:
            raise refusal.at(None)
        if bounds(n)[0] < 1:
            lengths[axis] = checked(n, ops.less(0, n), refusal)
    return finished(x.reindexed(lengths, lambda indices: indices))


def _ties(monoid: _Monoid, x: Value, axes: Axes) -> tuple[Value, Value]:
    """The extreme, with no derivative, and whether each element is it, or NaN."""
    extreme = _fold(monoid, ops.stop_gradient(x), axes)
    return extreme, ops.bitwise_or(ops.equal(x, extreme), ops.not_equal(x, x))


def _extreme(monoid: _Monoid, x: Value, axes: Axes) -> Value:
    """It is the mean of the elements that tie, so that they share the gradient. About a centre, that rounds nothing."""
    if not is_float(x.dtype):
        return _fold(monoid, x, axes)
    extreme, ties = _ties(monoid, wide := _wide(x), axes)
    centre = ops.where(ops.less(ops.absolute(extreme), math.inf), extreme, 0)
    shortfall = total(ops.where(ties, ops.subtract(centre, wide), 0), axes)
    count = ops.maximum(total(ops.cast(ties, FLOAT64), axes), 1)
    return ops.cast(ops.subtract(centre, ops.divide(shortfall, count)), x.dtype)


@_unmasked
def max(a: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    x, axes = _begin(a, axis, out)
    return finish(_extreme(_MAX, _nonempty("max", x, axes), axes), axes, keepdims)


@_unmasked
def min(a: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    x, axes = _begin(a, axis, out)
    return finish(_extreme(_MIN, _nonempty("min", x, axes), axes), axes, keepdims)


def extreme_or_bound(a: Array, axes: Axes, keepdims: bool, largest: bool) -> Array:
    x, monoid = read(a), _MAX if largest else _MIN
    bound = x.dtype.type(_start(monoid, x.dtype))
    return finish(ops.where(ops.less(0, _count(x, axes)), _extreme(monoid, x, axes), bound), axes, keepdims)


def _position(who: str, monoid: _Monoid, a: Any, axis: Any, out: None, keepdims: bool) -> Array:
    x, axes = _begin(a, axis if axis is None else to_axis(axis, a.ndim), out)
    x = _nonempty(who, x, axes)
    numbers = numbered(x, axes)
    first = _fold(_MIN, ops.where(_ties(monoid, x, axes)[1], numbers, FAR), axes)
    return finish(ops.minimum(ops.maximum(first, 0), _count(x, axes) - 1), axes, keepdims)


def argmax(a: Any, axis: Any = None, out: None = None, *, keepdims: bool = False) -> Array:
    return _position("argmax", _MAX, a, axis, out, keepdims)


def argmin(a: Any, axis: Any = None, out: None = None, *, keepdims: bool = False) -> Array:
    return _position("argmin", _MIN, a, axis, out, keepdims)


@_unmasked
def any(a: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    x, axes = _begin(a, axis, out)
    return finish(_fold(_MAX, ops.cast(x, BOOL), axes), axes, keepdims)


@_unmasked
def all(a: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    x, axes = _begin(a, axis, out)
    return finish(_fold(_MIN, ops.cast(x, BOOL), axes), axes, keepdims)


def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Array:
    value, axes = _begin(x, axis)
    value, result = fractional(require_real(value, "logsumexp"))
    top = _fold(_MAX, ops.stop_gradient(value), axes)
    shift = ops.where(ops.less(ops.absolute(top), math.inf), top, 0)
    logarithm = ops.add(ops.log(total(elementary.exp(ops.subtract(value, shift)), axes)), shift)
    return finish(ops.cast(ops.where(ops.equal(top, -math.inf), top, logarithm), result), axes, keepdims)


def _normalised(logarithm: bool) -> Rule:
    def function(x: Any, axis: Any = None) -> Array:
        value, axes = _begin(x, axis)
        value, result = fractional(require_real(value, "softmax"))
        shifted = ops.subtract(value, _fold(_MAX, ops.stop_gradient(value), axes))
        weights = elementary.exp(shifted)
        whole = total(weights, axes)
        return Array(ops.cast(ops.subtract(shifted, ops.log(whole)) if logarithm else weights / whole, result))

    return function


softmax, log_softmax = _normalised(logarithm=False), _normalised(logarithm=True)


def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Array:
    value, axes = _begin(Array(floating(x, or_complex=True)[0]), axis)
    p, sizes = float(untraced(ord, "ord")), magnitude(_wide(value))
    if p == 2:
        result = _root_of_squares(value, axes)
    elif p in (0, 1):
        result = total(sizes if p else ops.cast(ops.not_equal(sizes, 0), FLOAT64), axes)
    else:
        result = _extreme(_MAX, sizes, axes) if p > 0 else _extreme(_MIN, _nonempty("norm", sizes, axes), axes)
        if math.isfinite(p):
            unit = ops.stop_gradient(result)
            unit = ops.where(ops.bitwise_and(ops.less(0, unit), ops.less(unit, math.inf)), unit, 1)
            smooth = p % 2 == 0 and not is_complex(value.dtype)
            powers = ops.power(ops.divide(_wide(value) if smooth else sizes, unit), p)
            result = ops.multiply(ops.power(total(powers, axes), 1 / p), unit)
    return finish(ops.cast(result, real_dtype(value.dtype)), axes, keepdims)


euclidean_norm = vector_norm


def _running(monoid: _Monoid, whole: Rule, a: Any, axis: Any, dtype: Any, out: None) -> Array:
    refuse_out(out)
    value = summable(read(a), dtype)
    if not isinstance(value, Recipe):
        raise needs_fixed_shape()
    x, number = (flattened(value), 0) if axis is None else (value, to_axis(axis, value.ndim))
    if varying_axes(x.lengths) != [number]:  # what lies beyond the true lengths comes after all that is read
        return Array(lift(whole(buffered(x), axis=number), x.lengths))
    indices, shape = grid(x.lengths)
    wide = lift(_wide(x))

    def step(indices: Indices, carry: list[Value], visit: Visit) -> list[Value]:
        running = monoid.pair(carry[0], wide.at(indices, visit))
        return [running, ops.cast(running, x.dtype)]

    _, stack = sweep(x.lengths, indices, x.streams, step, [shapes.full(shape, monoid.start, wide.dtype)])
    return Array(streamed(stack, x.lengths))


def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: None = None) -> Array:
    return _running(_SUM, reduction.cumsum, a, axis, dtype, out)


def cumprod(a: Any, axis: Any = None, dtype: Any = None, out: None = None) -> Array:
    return _running(_PRODUCT, reduction.cumprod, a, axis, dtype, out)
