"""Reductions over any axes, and running sums and products. `all`, `any`, `max`, `min` and `sum` here are ours.

With `where` or `initial`, a reduction is composed from plain ones, and so serves run-time lengths as they do.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pullback.core.accumulator import is_eager
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.lengths import any_length
from pullback.core.mixing import refuse_mixing
from pullback.core.tracebacks import user_facing
from pullback.core.types import (
    BOOL,
    FLOAT64,
    INDEX,
    DType,
    Value,
    accumulator,
    is_float,
    real_dtype,
    type_of,
    value_range,
)
from pullback.numpy import squares
from pullback.numpy.arguments import Integers, check_ndim, refuse_out, to_axes, to_axis, to_dtype
from pullback.numpy.conversion import join, read
from pullback.numpy.elementwise import maximum, minimum
from pullback.numpy.promotion import widened
from pullback.numpy.shapes import broadcast_to
from pullback.primitives import elementary, reduction
from pullback.primitives import elementwise as ops
from pullback.primitives.activations import less_peak
from pullback.primitives.complex_numbers import real_part, require_real, squared_magnitude
from pullback.primitives.corners import stirred, with_corner_at_zero
from pullback.primitives.kinds import Rule
from pullback.primitives.placement import beside
from pullback.primitives.shape import full, kept, reduce_sum, reduced, reshape_to

Axes = tuple[int, ...]


def _begin(a: ArrayLike, axis: Integers | None, out: None = None, where: ArrayLike = True) -> tuple[Value, Axes]:
    refuse_out(out)
    x = read(a)
    if where is not True and isinstance(a, list | tuple):  # which belongs to no device
        x = beside(x, read(where))
    return x, tuple(sorted(to_axes(axis, x.ndim)))


def _finish(result: Value, x: Value, axes: Axes, keepdims: bool) -> Array:
    return Array(beside(reshape_to(result, kept(x.shape, axes)) if keepdims else result, x))


def _over(primitive: Rule, x: Value, axes: Axes) -> Value:
    return primitive(x, axes=axes) if axes else x


def _count(x: Value, axes: Axes) -> int:
    count: int = math.prod(x.shape[axis] for axis in axes)
    return count


def summable(x: Value, dtype: DTypeLike | None) -> Value:
    """`x` in `dtype`. By default narrow integers are widened, so that totals do not overflow."""
    if dtype is not None:
        return ops.cast(x, to_dtype(dtype))
    return x if is_float(x.dtype) else ops.cast(x, np.dtype(np.uint64) if x.dtype.kind == "u" else INDEX)


def fractional(x: Value, dtype: DTypeLike | None = None) -> tuple[Value, DType]:
    """`x` in the dtype to compute a statistic in, and the dtype of the result."""
    result = (x.dtype if is_float(x.dtype) else FLOAT64) if dtype is None else to_dtype(dtype)
    if not is_float(result):
        raise error(TypeError, f"a mean or variance cannot have the dtype {result}", "Cast the result instead.")
    return ops.cast(x, accumulator(result)), result


def _check_extreme(who: str, x: Value, axes: Axes) -> None:
    require_real(x, who)
    if _count(x, axes) == 0:
        raise error(ValueError, f"{who} of {type_of(x)} runs over an empty axis", "Check .size first.")


def mask_of(x: Value, where: ArrayLike) -> Array:
    """`where`, in the shape of `x`."""
    refuse_mixing(Array(x), where)
    mask = beside(read(where, BOOL if not hasattr(where, "dtype") else None), x)
    if mask.dtype != BOOL:
        raise error(TypeError, f"where= must be boolean, not {mask.dtype}", "Compare it with 0.")
    return broadcast_to(Array(mask), Array(x).shape)


def _masked(x: Value, where: ArrayLike, fill: float) -> Array:
    return Array(x if where is True else ops.where(read(mask_of(x, where)), x, x.dtype.type(fill)))


def _starting_from(initial: ArrayLike | None, pair: Callable[[Array, Array], Array], result: Array) -> Array:
    if initial is None:
        return result
    check_ndim("initial=", start := read(initial, result.dtype), 0, 0)
    return pair(Array(start), result)


@any_length
def sum(
    a: ArrayLike, axis: Integers | None = None, dtype: DTypeLike | None = None, out: None = None,
    keepdims: bool = False, initial: ArrayLike | None = None, where: ArrayLike = True,
) -> Array:  # fmt: skip
    """The sum over the axes, by default all of them, of `initial` and the elements for which `where` holds."""
    x, axes = _begin(a, axis, out, where)
    if where is not True or initial is not None:
        total = sum(_masked(x, where, 0), axes, dtype, keepdims=keepdims)
        return _starting_from(initial, operator.add, total)
    if dtype is None and not is_float(x.dtype) and is_eager(x):  # widening first takes up to eight times its memory
        return _finish(np.add.reduce(x, axes), x, axes, keepdims)
    return _finish(_over(reduce_sum, summable(x, dtype), axes), x, axes, keepdims)


@any_length
def prod(
    a: ArrayLike, axis: Integers | None = None, dtype: DTypeLike | None = None, out: None = None,
    keepdims: bool = False, initial: ArrayLike | None = None, where: ArrayLike = True,
) -> Array:  # fmt: skip
    """The product over the axes. Its derivatives are right at zeros too."""
    x, axes = _begin(a, axis, out, where)
    if where is not True or initial is not None:
        return _starting_from(initial, operator.mul, prod(_masked(x, where, 1), axes, dtype, keepdims=keepdims))
    return _finish(widened(lambda x: _over(reduction.reduce_prod, x, axes))(summable(x, dtype)), x, axes, keepdims)


def _mean(x: Value, axes: Axes) -> Value:
    return ops.divide(_over(reduce_sum, x, axes), float(_count(x, axes)))


@any_length
def mean(
    a: ArrayLike, axis: Integers | None = None, dtype: DTypeLike | None = None, out: None = None,
    keepdims: bool = False, *, where: ArrayLike = True,
) -> Array:  # fmt: skip
    """The arithmetic mean over the axes."""
    x, axes = _begin(a, axis, out, where)
    x, result = fractional(x, dtype)
    if where is not True:
        return (sum(Array(x), axes, keepdims=keepdims, where=where) / _freedom(x, axes, where, keepdims)).astype(result)
    return _finish(ops.cast(_mean(x, axes), result), x, axes, keepdims)


def _ddof(ddof: float, correction: float | None) -> float:
    if ddof and correction is not None:
        raise error(ValueError, "ddof and correction are two names for one argument", "Pass only one.")
    return correction or ddof


def _freedom(x: Value, axes: Axes, where: ArrayLike, keepdims: bool, ddof: float = 0) -> Array:
    """How many elements count, less `ddof`."""
    count = sum(mask_of(x, where), axes, keepdims=keepdims)
    return maximum(count - ddof, 0).astype(real_dtype(x.dtype))


def _deviations(x: Value, axes: Axes, ddof: float) -> tuple[Value, float]:
    """The differences from the mean, and their degrees of freedom. That of a lone element is 0 and has no corner."""
    count, centred = _count(x, axes), ops.subtract(x, reshape_to(_mean(x, axes), kept(x.shape, axes)))
    return ops.stop_gradient(centred) if count == 1 else centred, float(count - ddof) if count > ddof else 0.0


def _masked_deviations(x: Value, axes: Axes, where: ArrayLike) -> Value:
    centred = read(_masked(ops.subtract(x, read(mean(Array(x), axes, keepdims=True, where=where))), where, 0))
    return ops.where(read(_freedom(x, axes, where, True) > 1), centred, ops.stop_gradient(centred))


def root_of_squares(x: Value, axes: Axes, divisor: float = 1) -> Value:
    """`sqrt(sum(x**2) / divisor)`. Very large or small `x` is scaled by a power of two first, which rounds nothing."""
    if _count(x, axes) == 0:
        return ops.divide(_over(reduce_sum, real_part(x), axes), divisor)
    trial, bits = _over(reduce_sum, squared_magnitude(ops.stop_gradient(x)), axes), np.finfo(x.dtype).maxexp
    limit, step = 2.0 ** (4 * bits // 5), trial.dtype.type(2.0 ** (3 * bits // 5))
    huge = ops.less(limit, trial)
    extreme = ops.bitwise_or(huge, ops.less(trial, 1 / limit))
    factor, unit = (ops.seldom(extreme, ops.where(huge, 1 / k, k), 1) for k in (step, 1 / step))
    scaled = ops.multiply(x, ops.cast(reshape_to(factor, kept(x.shape, axes)), x.dtype))
    root = ops.multiply(elementary.sqrt(ops.divide(_over(reduce_sum, squared_magnitude(scaled), axes), divisor)), unit)
    return with_corner_at_zero(root, lambda: stirred(x, axes))


def as_root_of_squares(root: Value, x: Value, axes: Axes, divisor: float, origin: squares.Origin) -> Array:
    """The result of `root_of_squares`, in its final shape and dtype, such that its square is smooth."""

    def square() -> Value:
        return reshape_to(ops.divide(_over(reduce_sum, squares.squared(x), axes), divisor), root.shape)

    return Array(squares.as_root(root, origin._replace(settings=(axes, divisor, root.shape)), square))


@any_length
def euclidean_norm(a: Array, *, axis: Axes, keepdims: bool) -> Array:
    x = read(a)
    root = read(_finish(root_of_squares(x, axis), x, axis, keepdims))
    return as_root_of_squares(root, x, axis, 1, squares.Origin("norm", [x]))


@any_length
def var(
    a: ArrayLike, axis: Integers | None = None, dtype: DTypeLike | None = None, out: None = None, ddof: float = 0,
    keepdims: bool = False, *, where: ArrayLike = True, correction: float | None = None,
) -> Array:  # fmt: skip
    """The sum of squared deviations from the mean, divided by their number less `ddof` (or `correction`)."""
    x, axes = _begin(a, axis, out, where)
    x, result = fractional(x, dtype)
    ddof = _ddof(ddof, correction)
    if where is not True:
        total = sum(Array(squared_magnitude(_masked_deviations(x, axes, where))), axes, keepdims=keepdims)
        return (total / _freedom(x, axes, where, keepdims, ddof)).astype(real_dtype(result))
    centred, freedom = _deviations(x, axes, ddof)
    variance = ops.divide(_over(reduce_sum, squared_magnitude(centred), axes), freedom)
    return _finish(ops.cast(variance, real_dtype(result)), x, axes, keepdims)


@any_length
def std(
    a: ArrayLike, axis: Integers | None = None, dtype: DTypeLike | None = None, out: None = None, ddof: float = 0,
    keepdims: bool = False, *, where: ArrayLike = True, correction: float | None = None,
) -> Array:  # fmt: skip
    """The square root of `var`. Where the entries are all equal its gradient is 0."""
    given, axes = _begin(a, axis, out, where)
    x, result = fractional(given, dtype)
    ddof = _ddof(ddof, correction)
    if where is not True:
        length = euclidean_norm(Array(_masked_deviations(x, axes, where)), axis=axes, keepdims=keepdims)
        return (length / _freedom(x, axes, where, keepdims, ddof) ** 0.5).astype(real_dtype(result))
    centred, freedom = _deviations(x, axes, ddof)
    root = _finish(ops.cast(root_of_squares(centred, axes, freedom), real_dtype(result)), x, axes, keepdims)
    return as_root_of_squares(root._read(), centred, axes, freedom, squares.Origin("std", [given]))


@any_length
def extreme_or_bound(a: Array, axes: Axes, keepdims: bool, largest: bool) -> Array:
    """`max` or `min`, which of no elements is the other end of the dtype's range."""
    x = read(a)
    if _count(x, axes) == 0:
        return _finish(full(reduced(x, axes).shape, value_range(x.dtype)[not largest], x.dtype), x, axes, keepdims)
    return (max if largest else min)(a, axes, keepdims=keepdims)


def _extreme_from(
    initial: ArrayLike | None, x: Value, axes: Axes, keepdims: bool, where: ArrayLike, largest: bool
) -> Array:
    who = "max" if largest else "min"
    if initial is None:
        raise error(ValueError, f"{who} with where= may have no element to choose", "Pass initial= too.")
    candidates = _masked(require_real(x, who), where, value_range(x.dtype)[not largest])
    return _starting_from(
        initial, maximum if largest else minimum, extreme_or_bound(candidates, axes, keepdims, largest)
    )


@any_length
def max(
    a: ArrayLike, axis: Integers | None = None, out: None = None, keepdims: bool = False,
    initial: ArrayLike | None = None, where: ArrayLike = True,
) -> Array:  # fmt: skip
    """The largest element over the axes, or NaN. Ties share the gradient equally. `where` needs an `initial`."""
    x, axes = _begin(a, axis, out, where)
    if where is not True or initial is not None:
        return _extreme_from(initial, x, axes, keepdims, where, largest=True)
    _check_extreme("max", x, axes)
    return _finish(_over(reduction.reduce_max, x, axes), x, axes, keepdims)


@any_length
def min(
    a: ArrayLike, axis: Integers | None = None, out: None = None, keepdims: bool = False,
    initial: ArrayLike | None = None, where: ArrayLike = True,
) -> Array:  # fmt: skip
    """The smallest element over the axes, or NaN. Ties share the gradient equally. `where` needs an `initial`."""
    x, axes = _begin(a, axis, out, where)
    if where is not True or initial is not None:
        return _extreme_from(initial, x, axes, keepdims, where, largest=False)
    _check_extreme("min", x, axes)
    return _finish(_over(reduction.reduce_min, x, axes), x, axes, keepdims)


def _quantify(primitive: Rule, x: Value, axes: Axes, if_empty: bool) -> Value:
    if _count(x, axes) == 0:
        return full(reduced(x, axes).shape, if_empty, BOOL)
    return _over(primitive, ops.cast(x, BOOL), axes)


@any_length
def any(
    a: ArrayLike, axis: Integers | None = None, out: None = None, keepdims: bool = False, *, where: ArrayLike = True,
) -> Array:  # fmt: skip
    """Whether some element over the axes is nonzero."""
    x, axes = _begin(a, axis, out, where)
    if where is not True:
        return any(_masked(x, where, False), axes, keepdims=keepdims)
    return _finish(_quantify(reduction.reduce_max, x, axes, False), x, axes, keepdims)


@any_length
def all(
    a: ArrayLike, axis: Integers | None = None, out: None = None, keepdims: bool = False, *, where: ArrayLike = True,
) -> Array:  # fmt: skip
    """Whether every element over the axes is nonzero."""
    x, axes = _begin(a, axis, out, where)
    if where is not True:
        return all(_masked(x, where, True), axes, keepdims=keepdims)
    return _finish(_quantify(reduction.reduce_min, x, axes, True), x, axes, keepdims)


@user_facing
def count_nonzero(a: ArrayLike, axis: Integers | None = None, *, keepdims: bool = False) -> Array:
    """How many elements over the axes are nonzero."""
    return sum(Array(ops.cast(read(a), BOOL)), axis, keepdims=keepdims)


def along(x: Value, axis: SupportsIndex | None) -> tuple[Value, int]:
    """The value and the one axis to work along. None stands for that of the flattened value."""
    if axis is None or x.ndim == 0:
        x = reshape_to(x, (math.prod(x.shape),))
    return x, 0 if axis is None else to_axis(axis, x.ndim)


def _position(primitive: Rule, a: ArrayLike, axis: SupportsIndex | None, out: None, keepdims: bool) -> Array:
    x, axes = _begin(a, axis, out)
    line, number = along(x, axis)
    _check_extreme(str(primitive), x, axes)
    return _finish(primitive(line, axis=number), x, axes, keepdims)


@any_length
def argmax(a: ArrayLike, axis: SupportsIndex | None = None, out: None = None, *, keepdims: bool = False) -> Array:
    """The index of the first largest element along the axis, by default in the flattened array."""
    return _position(reduction.argmax, a, axis, out, keepdims)


@any_length
def argmin(a: ArrayLike, axis: SupportsIndex | None = None, out: None = None, *, keepdims: bool = False) -> Array:
    """The index of the first smallest element along the axis, by default in the flattened array."""
    return _position(reduction.argmin, a, axis, out, keepdims)


@any_length
def cumsum(a: ArrayLike, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None, out: None = None) -> Array:
    """The running sum along the axis, by default of the flattened array."""
    refuse_out(out)
    x, number = along(summable(read(a), dtype), axis)
    return Array(reduction.cumsum(x, axis=number))


@any_length
def cumprod(a: ArrayLike, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None, out: None = None) -> Array:
    """The running product along the axis, by default of the flattened array."""
    refuse_out(out)
    x, number = along(summable(read(a), dtype), axis)
    return Array(widened(lambda x: reduction.cumprod(x, axis=number))(x))


def _running(
    function: Rule, start: int, x: ArrayLike, axis: SupportsIndex | None, dtype: DTypeLike | None, initial: bool
) -> Array:
    value = read(x)
    if axis is None and value.ndim > 1:
        raise error(ValueError, f"an array of shape {value.shape} has several axes to run along", "Pass axis=.")
    value, number = along(read(function(Array(value), axis, dtype)), axis)
    first = full(kept(value.shape, [number]), start, value.dtype)
    return Array(join([first, value], number) if initial else value)


@user_facing
def cumulative_sum(
    x: ArrayLike, /, *, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Array:
    """`cumsum`, with a 0 in front if `include_initial`. Only a vector needs no axis."""
    return _running(cumsum, 0, x, axis, dtype, include_initial)


@user_facing
def cumulative_prod(
    x: ArrayLike, /, *, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Array:
    """`cumprod`, with a 1 in front if `include_initial`. Only a vector needs no axis."""
    return _running(cumprod, 1, x, axis, dtype, include_initial)


@any_length
def logsumexp(x: ArrayLike, axis: Integers | None = None, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))` over the axes, without overflow. Where all are -inf it is -inf, with a gradient of zeros."""
    value, axes = _begin(x, axis)
    value, result = fractional(require_real(value, "logsumexp"))
    if _count(value, axes) == 0:
        top = full(reduced(value, axes).shape, -math.inf, value.dtype)
    else:  # Any constant shift gives the same function, so no derivative need pass through the maximum.
        top = _over(reduction.reduce_max, ops.stop_gradient(value), axes)
    shift = ops.where(ops.equal(top, -math.inf), 0, top)
    total = _over(reduce_sum, elementary.exp(less_peak(value, reshape_to(shift, kept(value.shape, axes)))), axes)
    # Where all is masked, -inf comes from the mask: `debug_nans` would object to a logarithm of zero.
    total = ops.where(ops.equal(top, -math.inf), top, ops.add(ops.log(total), shift))
    return _finish(ops.cast(total, result), value, axes, keepdims)
