"""Piecewise cubics through samples. They differ only in how they choose the slope at each sample."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.numpy.arguments import is_sequence
from pullback.numpy.conditions import required
from pullback.scipy.interpolate import samples
from pullback.scipy.interpolate.piecewise import PPoly
from pullback.scipy.interpolate.samples import Extrapolation, widened
from pullback.scipy.linalg import solve_banded

NAMED_ENDS = {"clamped": 1, "natural": 2}  # the order of the derivative that is zero


class _Chords(NamedTuple):
    """Samples, and the straight lines between them. The first axis of each array runs along the knots."""

    x: Array
    y: Array
    axis: int
    widths: Array  # with as many axes as `y`
    slopes: Array

    @staticmethod
    def through(who: str, x: ArrayLike, y: ArrayLike, axis: int) -> _Chords:
        knots, values, axis = samples.samples(who, x, y, axis, least=2)
        knots, values = samples.rising(who, samples.finite(who, "x", knots)), samples.finite(who, "y", values)
        widths = widened(xp.diff(knots), values.ndim)
        return _Chords(knots, values, axis, widths, xp.diff(values, axis=0) / widths)


@dataclass(eq=False, init=False, repr=False)
class CubicHermiteSpline(PPoly):
    """The piecewise cubic with the values `y` and the slopes `dydx` at the rising positions `x`, along `axis`."""

    def __init__(
        self, x: ArrayLike, y: ArrayLike, dydx: ArrayLike, axis: int = 0, extrapolate: Extrapolation | None = None
    ) -> None:
        who = type(self).__name__
        chords, slopes = _Chords.through(who, x, y, axis), samples.floats(dydx)
        if slopes.shape != xp.asarray(y).shape:
            raise error(ValueError, f"{who}: `y` has the shape {xp.asarray(y).shape}, but `dydx` has {slopes.shape}")
        self._fit(chords, samples.finite(who, "dydx", xp.moveaxis(slopes, chords.axis, 0)), extrapolate)

    def _fit(self, chords: _Chords, slopes: Array, extrapolate: Extrapolation | None) -> None:
        left, right = (slopes[:-1] - chords.slopes) / chords.widths, (slopes[1:] - chords.slopes) / chords.widths
        c = xp.stack([(left + right) / chords.widths, -(2 * left + right), slopes[:-1], chords.y[:-1]])
        self._store(c, chords.x, extrapolate, chords.axis)


class _EndRow(NamedTuple):
    """The equation `own * (slope at the end) + inner * (slope at the next knot) == value`."""

    own: Any
    inner: Any
    value: Array


def _end_row(condition: Any, h: Array, m: Array, inwards: int, is_parabola: bool) -> _EndRow:
    """`h` and `m` are the widths and slopes of the chords, counted from this end."""
    if isinstance(condition, str):
        if condition in NAMED_ENDS:
            condition = NAMED_ENDS[condition], xp.zeros_like(m[0])
        elif condition != "not-a-knot":
            remedy = 'Use "not-a-knot", "clamped", "natural" or (order, value); or "periodic" for both ends at once.'
            raise error(ValueError, f"CubicSpline: bc_type={condition!r} is not allowed at one end", remedy)
        elif len(h) == 1:
            return _EndRow(1, 0, m[0])
        elif is_parabola:
            return _EndRow(1, 1, 2 * m[0])
        else:
            span = h[0] + h[1]
            return _EndRow(h[1], span, ((h[0] + 2 * span) * h[1] * m[0] + h[0] ** 2 * m[1]) / span)
    if not is_sequence(condition) or len(condition) != 2 or condition[0] not in (1, 2):
        raise error(ValueError, "CubicSpline: an end's condition must be a name, (1, slope) or (2, second derivative)")
    if (value := samples.beside(condition[1], m)).shape != m.shape[1:]:
        cause = f"CubicSpline: the derivative at an end has the shape {value.shape}, but a value has {m.shape[1:]}"
        raise error(ValueError, cause)
    return _EndRow(1, 0, value) if condition[0] == 1 else _EndRow(2, 1, 3 * m[0] - inwards * h[0] * value / 2)


def _smooth_slopes(h: Array, m: Array, first: _EndRow, last: _EndRow) -> Array:
    """The slopes that make the second derivative continuous at every inner knot."""

    def line(start: Any, middle: Array, end: Any) -> Array:
        return xp.concatenate([xp.asarray(start, h.dtype)[None], middle, xp.asarray(end, h.dtype)[None]])

    rows = line(0, h[1:], last.inner), line(first.own, 2 * (h[:-1] + h[1:]), last.own), line(first.inner, h[:-1], 0)
    band = xp.stack([xp.roll(rows[2], 1), rows[1], xp.roll(rows[0], -1)])
    wide = widened(h, m.ndim)
    right = xp.concatenate([first.value[None], 3 * (wide[1:] * m[:-1] + wide[:-1] * m[1:]), last.value[None]])
    columns = xp.reshape(right, (len(right), right.size // len(right)))
    return xp.reshape(solve_banded((1, 1), band, columns, check_finite=False), right.shape)


def _periodic_slopes(h: Array, m: Array) -> Array:
    """The slopes are affine in the one that both ends share, which the equation across the seam then settles."""
    flat, unit = _EndRow(1, 0, xp.zeros_like(m[0])), _EndRow(1, 0, xp.ones_like(h[0]))
    base, response = _smooth_slopes(h, m, flat, flat), _smooth_slopes(h, xp.zeros_like(h), unit, unit)
    excess = h[0] * (3 * m[-1] - base[-2]) + h[-1] * (3 * m[0] - base[1])
    return base + widened(response, m.ndim) * (excess / (h[0] * (2 + response[-2]) + h[-1] * (2 + response[1])))


def closing(who: str, y: Array) -> Array:
    """The values of a periodic spline, which must end as they start."""
    rounding = 5 * float(xp.finfo(y.dtype).eps)
    cause = f"{who}: the first and last values of a periodic spline must be equal"
    return required(y, abs(y[0] - y[-1]) <= rounding * (1 + abs(y[-1])), cause, "Set y[-1] = y[0].")


@dataclass(eq=False, init=False, repr=False)
class CubicSpline(CubicHermiteSpline):
    """The piecewise cubic through the samples that has two continuous derivatives.

    `bc_type` is "periodic", or one condition for both ends, or a pair: "not-a-knot", "clamped", "natural",
    `(1, slope)` or `(2, second derivative)`.

    >>> def between(y):
    ...     return pb.scipy.interpolate.CubicSpline([0, 1, 2], y)(0.5)
    >>> print(pb.grad(between)(np.array([0.0, 1.0, 4.0])))
    [ 0.375  0.75  -0.125]
    """

    def __init__(
        self, x: ArrayLike, y: ArrayLike, axis: int = 0, bc_type: Any = "not-a-knot",
        extrapolate: Extrapolation | None = None,
    ) -> None:  # fmt: skip
        chords = _Chords.through("CubicSpline", x, y, axis)
        h, m = xp.diff(chords.x), chords.slopes
        if isinstance(bc_type, str) and bc_type == "periodic":
            chords = chords._replace(y=closing("CubicSpline", chords.y))
            self._fit(chords, _periodic_slopes(h, m), samples.extrapolation(extrapolate, "periodic"))
            return
        ends = (bc_type, bc_type) if isinstance(bc_type, str) else bc_type
        if not is_sequence(ends) or len(ends) != 2:
            raise error(ValueError, "CubicSpline: bc_type must be a name, or a pair with a condition for each end")
        is_parabola = len(h) == 2 and all(isinstance(end, str) and end == "not-a-knot" for end in ends)
        first, last = _end_row(ends[0], h, m, 1, is_parabola), _end_row(ends[1], h[::-1], m[::-1], -1, is_parabola)
        self._fit(chords, _smooth_slopes(h, m, first, last), extrapolate)


def _monotone_end(h: Array, m: Array) -> Array:
    """The slope of the parabola through the three samples at an end, held to what cannot overshoot."""
    slope = m[0] + h[0] * (m[0] - m[1]) / (h[0] + h[1])
    steep = (xp.sign(m[0]) != xp.sign(m[1])) & (abs(slope) > 3 * abs(m[0]))
    return xp.where(xp.sign(slope) != xp.sign(m[0]), 0, xp.where(steep, 3 * m[0], slope))[None]


@dataclass(eq=False, init=False, repr=False)
class PchipInterpolator(CubicHermiteSpline):
    """The piecewise cubic of Fritsch and Butland, which is monotone wherever the samples are.

    Where two neighbouring values are equal it has a kink as a function of them, and the derivative holds the slopes
    there at zero.
    """

    def __init__(self, x: ArrayLike, y: ArrayLike, axis: int = 0, extrapolate: Extrapolation | None = None) -> None:
        chords = _Chords.through("PchipInterpolator", x, samples.reals("PchipInterpolator", "y", y), axis)
        h, m = chords.widths, chords.slopes
        slopes = [m, m]
        if len(m) > 1:
            before, after = 2 * h[1:] + h[:-1], h[1:] + 2 * h[:-1]
            harmonic = (before + after) * m[:-1] * (m[1:] / (before * m[1:] + after * m[:-1]))
            inner = xp.where(xp.sign(m[:-1]) * xp.sign(m[1:]) > 0, harmonic, 0)
            slopes = [_monotone_end(h, m), inner, _monotone_end(h[::-1], m[::-1])]
        self._fit(chords, xp.concatenate(slopes), extrapolate)


def pchip_interpolate(xi: ArrayLike, yi: ArrayLike, x: ArrayLike, der: Any = 0, axis: int = 0) -> Array | list[Array]:
    """`PchipInterpolator(xi, yi, axis)` at `x`: its derivative of the order `der`, or a list for several orders."""
    curve = PchipInterpolator(xi, yi, axis)
    return [curve(x, nu) for nu in der] if is_sequence(der) else curve(x, der)


@dataclass(eq=False, init=False, repr=False)
class Akima1DInterpolator(CubicHermiteSpline):
    """Akima's piecewise cubic, whose slopes follow the straighter side. By default it is NaN outside the samples."""

    def __init__(
        self, x: ArrayLike, y: ArrayLike, axis: int = 0, *, method: str = "akima", extrapolate: bool | None = None
    ) -> None:
        who = "Akima1DInterpolator"
        if method not in ("akima", "makima"):
            raise error(NotImplementedError, f"{who}: `method`={method} is unsupported", 'Use "akima" or "makima".')
        chords = _Chords.through(who, x, samples.reals(who, "y", y), axis)
        m = chords.slopes
        slopes = xp.concatenate([m, m])
        if len(m) > 1:
            for _ in range(2):
                m = xp.concatenate([2 * m[:1] - m[1:2], m, 2 * m[-1:] - m[-2:-1]])
            bends = abs(m[1:] - m[:-1]) + (abs(m[1:] + m[:-1]) / 2 if method == "makima" else 0)
            total = bends[:-2] + bends[2:]
            weighted = m[1:-2] + bends[:-2] / total * (m[2:-1] - m[1:-2])
            slopes = xp.where(total > (1e-9 * total.max() if total.size else 0), weighted, (m[:-3] + m[3:]) / 2)
        self._fit(chords, slopes, samples.extrapolation(extrapolate, False))
