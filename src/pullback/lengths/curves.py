"""Samples of a run-time length: even grids, interpolation and filters."""

from __future__ import annotations

from typing import Any

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.lengths import needs_fixed_shape
from pullback.core.types import FLOAT64, INDEX, accumulator, is_float
from pullback.functional.control import while_loop
from pullback.lengths.shapes import to_length, unless_empty
from pullback.numpy.arguments import check_ndim, required, to_dtype
from pullback.numpy.conversion import asarray
from pullback.numpy.curves import on_lines
from pullback.numpy.promotion import promoted
from pullback.primitives.checks import Refusal

_EMPTY = Refusal(ValueError, "a convolution or a correlation needs two vectors that are not empty", "")


def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None,
    axis: Any = 0, *, device: str | None = None,
) -> Any:  # fmt: skip
    *ends, _ = promoted(start, stop, 0.0)[0]
    natural, count = ends[0].dtype, to_length(num)
    first, last = (Array(x).astype(accumulator(natural)) for x in ends)
    gaps = xp.asarray(count - bool(endpoint))
    step = (last - first) / xp.maximum(gaps, 1).astype(first.dtype)
    index = xp.arange(count)[(..., *[None] * step.ndim)]
    values = xp.where((index == gaps) & (gaps > 0), last, index.astype(first.dtype) * step + first)
    wanted = to_dtype(dtype, natural)
    result = xp.moveaxis((values if is_float(wanted) else xp.floor(values)).astype(wanted), 0, axis).copy()
    return (result, xp.where(gaps > 0, step, xp.nan).astype(natural)) if retstep else result


def _interpolated(at: Array, knots: Array, values: Array, left: Any, right: Any) -> Array:
    """It bisects, as the knots may have no bound, and then could not be stored for `searchsorted`."""

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        low, width = state
        half = width // 2
        return xp.where(knots[low + half] <= at, low + half, low), width - half

    for vector in (knots, values):
        check_ndim("interp", vector, 1, 1)
    fits = xp.equal(knots.size, values.size) & xp.greater(knots.size, 0)
    cause = "interp needs as many points as values, and at least one"
    count = Array(required(xp.asarray(knots.size)._read(), fits._read(), cause, ""))
    last = while_loop(lambda state: state[1] > 1, halve, (xp.zeros_like(at, INDEX), count))[0]
    return on_lines(at, knots, values, last + 1, left, right)


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Array:
    if period is not None:
        raise needs_fixed_shape("interp with a period")
    return _interpolated(asarray(x, FLOAT64), asarray(xp, FLOAT64), asarray(fp, FLOAT64), left, right)


def _filtered(who: str, a: Any, v: Any, mode: str) -> Array:
    """Each result sums as many terms as the shorter vector has elements."""
    x, y = xp.atleast_1d(a, v)
    for vector in (x, y):
        check_ndim(who, vector, 1, 1)
    y = y[::-1].conj() if who == "correlate" else y
    n, m = (unless_empty(vector.size, _EMPTY) for vector in (x, y))
    short, long = xp.minimum(n, m), xp.maximum(n, m)
    centre = (short - 1 + (xp.less(n, m) & (who == "correlate"))) // 2
    parts: dict[str, Any] = {"full": (0, n + m - 1), "same": (centre, long), "valid": (short - 1, long - short + 1)}
    start, count = parts[mode]
    at = (xp.arange(count) + start)[:, None]
    taps = xp.maximum(at - n + 1, 0) + xp.arange(short)
    terms = xp.take(x, at - taps, mode="clip") * xp.take(y, taps, mode="clip")
    return xp.where((taps <= at) & (taps < m), terms, xp.zeros((), terms.dtype)).sum(1).astype(terms.dtype)


def convolve(a: Any, v: Any, mode: str = "full") -> Array:
    return _filtered("convolve", a, v, mode)


def correlate(a: Any, v: Any, mode: str = "valid") -> Array:
    return _filtered("correlate", a, v, mode)
