"""Piecewise polynomials, each piece in powers of the distance from its own breakpoint."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.numpy.arguments import extremes, integer, to_axis
from pullback.numpy.conditions import required
from pullback.scipy.interpolate import samples
from pullback.scipy.interpolate.bsplines import BSpline
from pullback.scipy.interpolate.samples import STATIC, Extrapolation, widened


def _horner(c: Array, offset: Array, nu: int = 0) -> Array:
    """The derivative of the order `nu` of polynomials whose coefficients run along the first axis, highest first."""
    terms = [c[-1 - power] * math.perm(power, nu) if nu else c[-1 - power] for power in range(nu, len(c))]
    total = terms.pop() if terms else xp.zeros_like(c[0])
    for term in reversed(terms):
        total = total * widened(offset, total.ndim) + term
    return total


@dataclass(eq=False, init=False, repr=False)
class PPoly:
    """Between `x[i]` and `x[i + 1]`, the polynomial in the distance from `x[i]` with the coefficients `c[:, i]`.

    The highest power is first. Outside, `extrapolate` continues the end pieces, repeats the whole ("periodic") or, if
    false, gives NaN. Traced breakpoints must rise. It lacks SciPy's `roots`, `solve` and `extend`.
    """

    c: Array
    x: Array
    extrapolate: Extrapolation = field(metadata=STATIC)
    axis: int = field(metadata=STATIC)
    _falls: bool = field(metadata=STATIC)

    def __init__(self, c: ArrayLike, x: ArrayLike, extrapolate: Extrapolation | None = None, axis: int = 0) -> None:
        table, breaks = samples.floats(c), samples.reals("PPoly", "x", x)
        axis = to_axis(axis, max(table.ndim - 1, 1))
        if table.ndim < 2 or 0 in table.shape[axis : axis + 2] or breaks.shape != (table.shape[axis + 1] + 1,):
            cause = f"PPoly: coefficients of shape {table.shape} do not fit breakpoints of shape {breaks.shape}"
            raise error(ValueError, cause, "Give a row for each power and a column for each interval.")
        self._store(xp.moveaxis(table, (axis, axis + 1), (0, 1)), breaks, extrapolate, axis)
        ordered = xp.diff(breaks) <= 0 if self._falls else xp.diff(breaks) >= 0
        self.x = required(self.x, ordered, "PPoly: `x` must be increasing, or decreasing and not traced")

    def _store(self, c: Array, x: Array, extrapolate: Extrapolation | None, axis: int) -> None:
        self.c, self.x = c, samples.as_precise(x, c)
        self.extrapolate, self.axis = samples.extrapolation(extrapolate), axis
        self._falls = bool(extremes((x[-1] < x[0])._read()))

    @classmethod
    def construct_fast(
        cls, c: ArrayLike, x: ArrayLike, extrapolate: Extrapolation | None = None, axis: int = 0
    ) -> Self:
        """One from the attributes of another, with no checks."""
        made = object.__new__(cls)
        made._store(samples.floats(c), samples.floats(x), extrapolate, axis)
        return made

    @classmethod
    def _from_scipy(cls, given: Any) -> Self:
        return cls.construct_fast(given.c, given.x, given.extrapolate, given.axis)

    @classmethod
    def from_spline(cls, tck: Any, extrapolate: Extrapolation | None = None) -> Self:
        """The same curve as a `BSpline`, or as its `(t, c, k)`, with a piece between each two knots."""
        t, c, k = getattr(tck, "tck", tck)
        spline = BSpline.construct_fast(t, c, k)
        rows = [spline(spline.t[:-1], power) / math.factorial(power) for power in range(k, -1, -1)]
        beyond = samples.extrapolation(extrapolate, getattr(tck, "extrapolate", True))
        return cls.construct_fast(xp.stack(rows), t, beyond, getattr(tck, "axis", 0))

    def _with(self, c: Array, extrapolate: Extrapolation) -> Self:
        made = self.construct_fast(c, self.x, extrapolate, self.axis)
        made._falls = self._falls
        return made

    def __call__(self, x: ArrayLike, nu: int = 0, extrapolate: Extrapolation | None = None) -> Array:
        """The values at `x`, or their derivatives of the order `nu`. A breakpoint belongs to the piece it starts."""
        who, breaks = type(self).__name__, xp.asarray(self.x)
        at, beyond = samples.points_for(who, x, breaks), samples.extrapolation(extrapolate, self.extrapolate)
        if beyond == "periodic":
            at = samples.wrapped(at, breaks[0], breaks[-1])
        if self._falls:
            piece = xp.clip(len(breaks) - 1 - xp.searchsorted(breaks[::-1], at), 0, len(breaks) - 2)
        else:
            piece = samples.interval(breaks, at)
        y = _horner(xp.asarray(self.c)[:, piece], at - breaks[piece], samples.derivative_order(who, nu))
        low, high = (breaks[-1], breaks[0]) if self._falls else (breaks[0], breaks[-1])
        defined = ~xp.isnan(at) if beyond else (low <= at) & (at <= high)
        return samples.placed(xp.where(widened(defined, y.ndim), y, xp.nan), at, self.axis)

    def derivative(self, nu: int = 1) -> Self:
        """The piecewise polynomial that is the derivative of the order `nu`."""
        if (nu := integer(nu, "nu")) < 0:
            return self.antiderivative(-nu)
        factors = [math.perm(power, nu) for power in range(len(self.c) - 1, nu - 1, -1)]
        c = self.c[: len(factors)] * widened(xp.asarray(factors, self.c.dtype), self.c.ndim)
        return self._with(c if factors else xp.zeros_like(self.c[:1]), self.extrapolate)

    def antiderivative(self, nu: int = 1) -> Self:
        """The integral from the first breakpoint, taken `nu` times. That of a periodic one does not extrapolate."""
        if (nu := integer(nu, "nu")) <= 0:
            return self.derivative(-nu)
        c, widths = self.c, xp.diff(self.x)
        for _ in range(nu):
            c = c / widened(xp.asarray(np.arange(len(c), 0, -1), c.dtype), c.ndim)
            areas = _horner(c, widths) * widened(widths, c.ndim - 1)
            before = xp.concatenate([xp.zeros_like(areas[:1]), xp.cumsum(areas[:-1], 0)])
            c = xp.concatenate([c, before[None]])
        return self._with(c, self.extrapolate is True)

    def integrate(self, a: ArrayLike, b: ArrayLike, extrapolate: Extrapolation | None = None) -> Array:
        """The integral from `a` to `b`."""
        area, beyond = self.antiderivative(), samples.extrapolation(extrapolate, self.extrapolate)
        start, end = (samples.points_for("integrate", limit, self.x) for limit in (a, b))
        if beyond == "periodic":
            return samples.periodic_area(lambda x: area(x, 0, True), start, end, self.x[0], self.x[-1])
        return area(end, 0, beyond) - area(start, 0, beyond)
