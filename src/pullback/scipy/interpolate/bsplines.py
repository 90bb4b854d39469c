"""Splines as sums of B-splines, of which only `k + 1` are not zero at any point."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.numpy.arguments import integer, to_axis
from pullback.numpy.conditions import required
from pullback.scipy.interpolate import samples
from pullback.scipy.interpolate.samples import STATIC, Extrapolation, widened

if TYPE_CHECKING:
    from pullback.scipy.sparse import sparray


def basis(t: Array, k: int, x: Array, nu: int = 0) -> tuple[Array, list[Array]]:
    """For each point, the number of the first B-spline that covers it; and the values of that and the next `k`.

    This is the recurrence of Cox and de Boor. Its last `nu` steps differentiate.
    """
    piece = samples.interval(t, x, k)
    knots = {offset: t[piece + offset] for offset in range(1 - k, k + 1)}
    weights = [xp.where(xp.isnan(x), xp.nan, xp.full_like(x, nu <= k))]
    for degree in range(1, k + 1):
        raised = [xp.zeros_like(x)]
        for j, weight in enumerate(weights):
            left, right = knots[j + 1 - degree], knots[j + 1]
            share = weight / xp.where(left < right, right - left, xp.inf)
            down, up = (-degree, degree) if degree > k - nu else (right - x, x - left)
            raised[-1:] = [raised[-1] + share * down, share * up]
        weights = raised
    return piece - k, weights


def checked_knots(who: str, t: ArrayLike, k: int) -> Array:
    knots = samples.reals(who, "t", t)
    if k < 0 or knots.ndim != 1 or len(knots) < 2 * k + 2:
        cause = f"{who}: the degree {k} does not fit knots of shape {knots.shape}"
        raise error(ValueError, cause, "A degree k of 0 or more needs a vector of at least 2k + 2 knots.")
    sound = xp.isfinite(knots).all() & (knots[:-1] <= knots[1:]).all() & (knots[k] < knots[-k - 1])
    return required(knots, sound, f"{who}: the knots must be finite and sorted, with t[k] < t[-k - 1]")


@dataclass(eq=False, init=False, repr=False)
class BSpline:
    """The sum of `c[j]` times the B-spline of degree `k` on the knots `t[j : j + k + 2]`.

    Outside `t[k]` to `t[-k - 1]`, `extrapolate` continues the end pieces, repeats the whole ("periodic") or, if false,
    gives NaN. It lacks SciPy's `insert_knot` and `from_power_basis`.

    >>> hat = pb.scipy.interpolate.BSpline([0, 0, 1, 2, 2], [0.0, 3.0, 0.0], 1)
    >>> print(hat(0.5), pb.grad(lambda x: hat(x))(0.5), hat.integrate(0, 2))
    1.5 3.0 3.0
    """

    t: Array
    c: Array
    k: int = field(metadata=STATIC)
    extrapolate: Extrapolation = field(metadata=STATIC)
    axis: int = field(metadata=STATIC)

    def __init__(self, t: ArrayLike, c: ArrayLike, k: int, extrapolate: Extrapolation = True, axis: int = 0) -> None:
        self.k, self.extrapolate, table = integer(k, "k"), samples.extrapolation(extrapolate, False), samples.floats(c)
        self.t = samples.as_precise(checked_knots("BSpline", t, self.k), table)
        self.axis = to_axis(axis, table.ndim)
        self.c = xp.moveaxis(table, self.axis, 0)
        if len(self.c) < self._count:
            cause = f"BSpline: {len(self.t)} knots of degree {k} need {self._count} coefficients, not {len(self.c)}"
            raise error(ValueError, cause)

    @classmethod
    def construct_fast(
        cls, t: ArrayLike, c: ArrayLike, k: int, extrapolate: Extrapolation = True, axis: int = 0
    ) -> Self:
        """One from the attributes of another, with no checks."""
        made = object.__new__(cls)
        made.c, made.k = samples.floats(c), int(k)
        made.t = samples.as_precise(samples.floats(t), made.c)
        made.extrapolate, made.axis = samples.extrapolation(extrapolate, False), axis
        return made

    @classmethod
    def _from_scipy(cls, given: Any) -> Self:
        return cls.construct_fast(given.t, given.c, given.k, given.extrapolate, given.axis)

    @classmethod
    def basis_element(cls, t: ArrayLike, extrapolate: Extrapolation = True) -> Self:
        """The one B-spline on these knots, whose degree is `len(t) - 2`."""
        own = checked_knots("basis_element", t, 0)
        k = len(own) - 2
        knots = xp.concatenate([xp.repeat(own[:1] - 1, k), own, xp.repeat(own[-1:] + 1, k)])
        return cls.construct_fast(knots, xp.asarray(np.arange(len(knots)) == k, own.dtype), k, extrapolate)

    @classmethod
    def design_matrix(cls, x: ArrayLike, t: ArrayLike, k: int, extrapolate: Extrapolation = False) -> sparray:
        """The csr array with the value of each B-spline as a column, and a row for each of `x`."""
        from pullback.scipy.sparse import coo_array

        who, k = "design_matrix", integer(k, "k")
        knots = checked_knots(who, t, k)
        at = samples.finite(who, "x", xp.atleast_1d(samples.points_for(who, x, knots)))
        if at.ndim != 1:
            raise error(ValueError, f"{who}: `x` must be a vector, but has the shape {at.shape}")
        if extrapolate == "periodic":
            at = samples.wrapped(at, knots[k], knots[-k - 1])
        elif not extrapolate:
            inside = (knots[k] <= at) & (at <= knots[-k - 1])
            at = required(at, inside, f"{who}: a point is out of bounds", "Pass extrapolate=True.")
        first, weights = basis(knots, k, at)
        places = np.repeat(np.arange(len(at)), k + 1), xp.ravel(first[:, None] + np.arange(k + 1))
        return coo_array((xp.ravel(xp.stack(weights, 1)), places), (len(at), len(knots) - k - 1)).asformat("csr")

    @property
    def tck(self) -> tuple[Array, Array, int]:
        """The knots, the coefficients and the degree."""
        return self.t, self.c, self.k

    @property
    def _count(self) -> int:
        return len(self.t) - self.k - 1

    @property
    def _ends(self) -> tuple[Array, Array]:
        return self.t[self.k], self.t[self._count]

    def __call__(self, x: ArrayLike, nu: int = 0, extrapolate: Extrapolation | None = None) -> Array:
        """The values at `x`, or their derivatives of the order `nu`."""
        t, c, (low, high) = xp.asarray(self.t), xp.asarray(self.c), self._ends
        at, beyond = samples.points_for("BSpline", x, t), samples.extrapolation(extrapolate, self.extrapolate)
        if beyond == "periodic":
            at = samples.wrapped(at, low, high)
        first, weights = basis(t, self.k, at, samples.derivative_order("BSpline", nu))
        terms = (widened(weight, at.ndim + c.ndim - 1) * c[first + j] for j, weight in enumerate(weights))
        y = functools.reduce(operator.add, terms)
        if not beyond:
            y = xp.where(widened((low <= at) & (at <= high), y.ndim), y, xp.nan)
        return samples.placed(y, at, self.axis)

    def derivative(self, nu: int = 1) -> Self:
        """The spline that is the derivative of the order `nu`, which is at most `k`."""
        if (nu := integer(nu, "nu")) < 0:
            return self.antiderivative(-nu)
        if nu > self.k:
            raise error(ValueError, f"BSpline: the order of a derivative, {nu}, must be at most the degree, {self.k}")
        t, c = self.t, self.c[: self._count]
        for k in range(self.k, self.k - nu, -1):
            spans = t[k + 1 : -1] - t[1 : -k - 1]
            spans = required(spans, spans > 0, f"BSpline: repeated knots leave no derivative of order {nu}")
            t, c = t[1:-1], k * xp.diff(c, axis=0) / widened(spans, c.ndim)
        padded = xp.concatenate([c, xp.zeros((len(t) - len(c), *c.shape[1:]), c.dtype)])
        return self.construct_fast(t, padded, self.k - nu, self.extrapolate, self.axis)

    def antiderivative(self, nu: int = 1) -> Self:
        """The integral from the first knot, taken `nu` times. That of a periodic spline does not extrapolate."""
        if (nu := integer(nu, "nu")) <= 0:
            return self.derivative(-nu)
        t, c = self.t, self.c[: self._count]
        for k in range(self.k + 1, self.k + 1 + nu):
            totals = xp.cumsum(c * widened(t[k:] - t[:-k], c.ndim), 0) / k
            t, c = xp.concatenate([t[:1], t, t[-1:]]), xp.concatenate([xp.zeros_like(totals[:1]), totals])
        padded = xp.concatenate([c, xp.repeat(c[-1:], len(t) - len(c), 0)])
        return self.construct_fast(t, padded, self.k + nu, self.extrapolate is True, self.axis)

    def integrate(self, a: ArrayLike, b: ArrayLike, extrapolate: Extrapolation | None = None) -> Array:
        """The integral from `a` to `b`. If it does not extrapolate, the spline counts as zero outside."""
        area, beyond = self.antiderivative(), samples.extrapolation(extrapolate, self.extrapolate)
        start, end = (samples.points_for("integrate", limit, self.t) for limit in (a, b))
        if beyond == "periodic":
            return samples.periodic_area(lambda x: area(x, 0, True), start, end, *self._ends)
        if not beyond:
            start, end = self._clamped(start), self._clamped(end)
        return area(end, 0, True) - area(start, 0, True)

    def _clamped(self, x: Array) -> Array:
        """Unlike with `clip`, a point at an end keeps its whole derivative."""
        low, high = self._ends
        return xp.where(x < low, low, xp.where(x > high, high, x))
