"""The `accumulate` of the ufuncs for which NumPy has no function of its own, as it has `cumsum` for `add`."""

from __future__ import annotations

from typing import SupportsIndex

from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.types import Value
from pullback.numpy.arguments import to_axis
from pullback.numpy.conversion import asarray, read
from pullback.numpy.elementwise import logaddexp
from pullback.numpy.joining import concatenate, stack
from pullback.numpy.reductions import fractional
from pullback.numpy.shapes import moveaxis
from pullback.primitives import reduction
from pullback.primitives.complex_numbers import require_real


def _real_line(a: ArrayLike, axis: SupportsIndex, who: str) -> tuple[Value, int]:
    x = require_real(read(a), who)
    return x, to_axis(axis, x.ndim)


def running_max(a: ArrayLike, axis: SupportsIndex = 0) -> Array:
    x, axis = _real_line(a, axis, "maximum.accumulate")
    return Array(reduction.cummax(x, axis=axis))


def running_min(a: ArrayLike, axis: SupportsIndex = 0) -> Array:
    x, axis = _real_line(a, axis, "minimum.accumulate")
    return Array(reduction.cummin(x, axis=axis))


def _by_pairs(x: Array) -> Array:
    """Every other total is a running total of the pairs, and each of the rest takes one more step."""
    length = x.shape[-1]
    if length < 2:
        return x.copy()
    odd = _by_pairs(logaddexp(x[..., :-1:2], x[..., 1::2]))
    even = concatenate([x[..., :1], logaddexp(odd[..., : (length - 1) // 2], x[..., 2::2])], -1)
    woven = stack([even[..., : length // 2], odd], -1).reshape(*x.shape[:-1], length - length % 2)
    return concatenate([woven, even[..., -1:]], -1) if length % 2 else woven


def running_logsumexp(a: ArrayLike, axis: SupportsIndex = 0) -> Array:
    x, axis = _real_line(a, axis, "logaddexp.accumulate")
    wide, dtype = fractional(x)
    return asarray(moveaxis(_by_pairs(moveaxis(Array(wide), axis, -1)), -1, axis), dtype)
