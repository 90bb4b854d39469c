"""The reductions that pass over NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import SupportsIndex

from numpy.typing import ArrayLike, DTypeLike

from pullback.core.array import Array
from pullback.core.mixing import combines
from pullback.core.tracebacks import user_facing
from pullback.core.types import is_float
from pullback.numpy import logic, reductions
from pullback.numpy.arguments import Integers, required
from pullback.numpy.conversion import asarray, read


def _without_nan(a: ArrayLike, replacement: float) -> Array:
    x = asarray(a)
    return logic.where(logic.isnan(x), replacement, x) if is_float(x.dtype) else x


def _present(a: ArrayLike, where: ArrayLike) -> Array:
    return ~logic.isnan(a) if where is True else ~logic.isnan(a) & reductions.mask_of(read(a), where)


@combines("a", "initial", "where")
def nansum(
    a: ArrayLike, axis: Integers | None = None, dtype: DTypeLike | None = None, out: None = None,
    keepdims: bool = False, initial: ArrayLike | None = None, where: ArrayLike = True,
) -> Array:  # fmt: skip
    """`sum` of the elements that are not NaN."""
    return reductions.sum(_without_nan(a, 0), axis, dtype, out, keepdims, initial=initial, where=where)


@combines("a", "initial", "where")
def nanprod(
    a: ArrayLike, axis: Integers | None = None, dtype: DTypeLike | None = None, out: None = None,
    keepdims: bool = False, initial: ArrayLike | None = None, where: ArrayLike = True,
) -> Array:  # fmt: skip
    """`prod` of the elements that are not NaN."""
    return reductions.prod(_without_nan(a, 1), axis, dtype, out, keepdims, initial=initial, where=where)


def _unless_all_nan(result: Array, a: ArrayLike, axis: Integers | None, keepdims: bool) -> Array:
    if not is_float(result.dtype):
        return result
    return logic.where(reductions.all(logic.isnan(a), axis, keepdims=keepdims), math.nan, result)


@combines("a", "initial", "where")
def nanmax(
    a: ArrayLike, axis: Integers | None = None, out: None = None, keepdims: bool = False,
    initial: ArrayLike | None = None, where: ArrayLike = True,
) -> Array:  # fmt: skip
    """`max` of the elements that are not NaN, or NaN if there are none and no `initial`."""
    result = reductions.max(_without_nan(a, -math.inf), axis, out, keepdims, initial=initial, where=where)
    return _unless_all_nan(result, a, axis, keepdims) if initial is None else result


@combines("a", "initial", "where")
def nanmin(
    a: ArrayLike, axis: Integers | None = None, out: None = None, keepdims: bool = False,
    initial: ArrayLike | None = None, where: ArrayLike = True,
) -> Array:  # fmt: skip
    """`min` of the elements that are not NaN, or NaN if there are none and no `initial`."""
    result = reductions.min(_without_nan(a, math.inf), axis, out, keepdims, initial=initial, where=where)
    return _unless_all_nan(result, a, axis, keepdims) if initial is None else result


def _position(
    extreme: Callable[..., Array], a: ArrayLike, axis: SupportsIndex | None, out: None, keepdims: bool, fill: float
) -> Array:
    found, holds = extreme(_without_nan(a, fill), axis, out, keepdims=keepdims), _present(a, True).any(axis).all()
    cause = f"nan{extreme.__name__} runs over elements that are all NaN"
    return Array(required(read(found), read(holds), cause, "Replace them first, as with pb.nan_to_num."))


@user_facing
def nanargmax(a: ArrayLike, axis: SupportsIndex | None = None, out: None = None, *, keepdims: bool = False) -> Array:
    """`argmax` of the elements that are not NaN. It raises if there are none."""
    return _position(reductions.argmax, a, axis, out, keepdims, -math.inf)


@user_facing
def nanargmin(a: ArrayLike, axis: SupportsIndex | None = None, out: None = None, *, keepdims: bool = False) -> Array:
    """`argmin` of the elements that are not NaN. It raises if there are none."""
    return _position(reductions.argmin, a, axis, out, keepdims, math.inf)


@combines("a", "where")
def nanmean(
    a: ArrayLike, axis: Integers | None = None, dtype: DTypeLike | None = None, out: None = None,
    keepdims: bool = False, *, where: ArrayLike = True,
) -> Array:  # fmt: skip
    """`mean` of the elements that are not NaN."""
    return reductions.mean(a, axis, dtype, out, keepdims, where=_present(a, where))


def _spread(
    statistic: Callable[..., Array], a: ArrayLike, axis: Integers | None, ddof: float, keepdims: bool, where: ArrayLike
) -> Array:
    present = _present(a, where)
    result = statistic(a, axis, ddof=ddof, keepdims=keepdims, where=present)
    return logic.where(present.sum(axis, keepdims=keepdims) > ddof, result, math.nan)


@combines("a", "where")
def nanvar(
    a: ArrayLike, axis: Integers | None = None, *, ddof: float = 0, keepdims: bool = False, where: ArrayLike = True,
) -> Array:  # fmt: skip
    """`var` of the elements that are not NaN."""
    return _spread(reductions.var, a, axis, ddof, keepdims, where)


@combines("a", "where")
def nanstd(
    a: ArrayLike, axis: Integers | None = None, *, ddof: float = 0, keepdims: bool = False, where: ArrayLike = True,
) -> Array:  # fmt: skip
    """`std` of the elements that are not NaN."""
    return _spread(reductions.std, a, axis, ddof, keepdims, where)
