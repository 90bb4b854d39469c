"""Interpolation on a rectangular grid, as a product of one B-spline for each axis."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.numpy.arguments import check_option, extremes, integers
from pullback.numpy.conditions import required
from pullback.scipy.interpolate import samples
from pullback.scipy.interpolate.bsplines import basis
from pullback.scipy.interpolate.collocation import make_interp_spline
from pullback.scipy.interpolate.samples import widened

_WHO = "RegularGridInterpolator"
_DEGREES = {"nearest": 0, "linear": 1, "slinear": 1, "cubic": 3, "quintic": 5}
_LACKING = ("pchip", "splinef2d", "slinear_legacy", "cubic_legacy", "quintic_legacy")


def _degree(method: str) -> int:
    if method in _LACKING:
        raise error(NotImplementedError, f"{_WHO}: method={method!r} is not supported", 'Use "linear" or "cubic".')
    check_option("method", method, *_DEGREES)
    return _DEGREES[method]


def _flipped_if(falls: Array, x: Array, axis: int) -> Array:
    known = extremes(falls._read())
    return xp.where(falls, xp.flip(x, axis), x) if known is None else xp.flip(x, axis) if known else x


def _factor(knots: Array, degree: int, x: Array, nu: int) -> tuple[Array, list[Array]]:
    """Along one axis: the first coefficient that each point takes, and the weights of that and the next ones."""
    if degree > 1:
        return basis(knots, degree, x, nu)
    if len(knots) == 1:
        return xp.zeros(x.shape, xp.int64), [xp.ones_like(x)]
    piece = samples.interval(knots, x)
    width = knots[piece + 1] - knots[piece]
    share = (x - knots[piece]) / width
    if degree == 0:
        return piece + (share > 0.5), [xp.ones_like(x)]
    return piece, [1 - share, share] if nu == 0 else [-(nu == 1) / width, (nu == 1) / width]


@dataclass(eq=False, init=False, repr=False)
class RegularGridInterpolator:
    """Interpolates `values` on the grid whose axes have the rising or falling positions `points`.

    `method` is "linear", "nearest", "slinear", "cubic" or "quintic". Further axes of `values` are kept. A point outside
    raises, in compiled code too, unless `bounds_error` is false. Then it gets `fill_value`, and None extrapolates.
    Splines are solved for exactly, where SciPy iterates to about 1e-5, so `solver` and `solver_args` have no effect.

    >>> table = pb.scipy.interpolate.RegularGridInterpolator(([0, 1], [0, 2]), [[0.0, 2.0], [1.0, 7.0]])
    >>> print(pb.grad(lambda point: table(point)[0])(np.array([0.5, 1.0])))
    [3. 2.]
    """

    grid: tuple[Array, ...]
    values: Array
    fill_value: Array | None
    _spline: tuple[tuple[Array, ...], Array] | None  # the knots and coefficients, for a degree above 1
    method: str
    bounds_error: bool = field(metadata=samples.STATIC)

    def __init__(
        self, points: Sequence[ArrayLike], values: ArrayLike, method: str = "linear", bounds_error: bool = True,
        fill_value: ArrayLike | None = np.nan, *, solver: Any = None, solver_args: Any = None,
    ) -> None:  # fmt: skip
        axes, table = [samples.reals(_WHO, "points", axis) for axis in points], samples.floats(values)
        if not axes or [x.shape for x in axes] != [(n,) for n in table.shape[: len(axes)] if n]:
            cause = f"{_WHO}: points of the shapes {[x.shape for x in axes]} do not fit values of shape {table.shape}"
            raise error(ValueError, cause, "Give a vector of positions for each leading axis of the values.")
        for number, x in enumerate(axes):
            falls = x[-1] < x[0]
            x, table = _flipped_if(falls, x, 0), _flipped_if(falls, table, number)
            cause = f"{_WHO}: the points in dimension {number} must be strictly ascending or descending"
            axes[number] = required(samples.as_precise(x, table), x[:-1] < x[1:], cause)
        self.grid, self.values, self.method, self.bounds_error = tuple(axes), table, method, bool(bounds_error)
        self.fill_value = None if fill_value is None else samples.beside(fill_value, table)
        self._spline = self._fitted(_degree(method))

    @classmethod
    def _from_scipy(cls, given: Any) -> Self:
        made = cls(given.grid, np.asarray(given.values), given.method, given.bounds_error, given.fill_value)
        if made._spline is not None:  # SciPy's own coefficients, with the error that its solver has left
            made._spline = tuple(map(samples.floats, given._spline.t)), samples.floats(given._spline.c)
        return made

    def _fitted(self, degree: int) -> tuple[tuple[Array, ...], Array] | None:
        if degree <= 1:
            return None
        knots, c = [], self.values
        for number, x in enumerate(self.grid):
            if len(x) <= degree:
                cause = f"{_WHO}: there are {len(x)} points in dimension {number}, but that method needs {degree + 1}"
                raise error(ValueError, cause, 'Use method="linear".')
            spline = make_interp_spline(x, c, degree, axis=number, check_finite=False)
            knots.append(spline.t)
            c = xp.moveaxis(spline.c, 0, number)
        return tuple(knots), c

    def _coordinates(self, xi: Any) -> list[Array]:
        """An array for each axis of the grid, all of one shape."""
        count, like = len(self.grid), self.grid[0]
        if isinstance(xi, tuple) and len(xi) != 1:
            found = list(xp.broadcast_arrays(*(samples.points_for(_WHO, x, like) for x in xi)))
        else:
            rows = xp.atleast_1d(samples.points_for(_WHO, xi[0] if isinstance(xi, tuple) else xi, like))
            found = list(xp.unstack(xp.reshape(rows, (-1, count)) if rows.ndim == 1 else rows, axis=-1))
        if len(found) != count:
            raise error(ValueError, f"{_WHO}: the points xi have dimension {len(found)}, but the grid has {count}")
        return found

    def __call__(self, xi: Any, method: str | None = None, *, nu: Sequence[int] | None = None) -> Array:
        """The values at `xi`: points along its last axis, or a tuple of coordinates. `nu` has an order per axis."""
        method = method or self.method
        degree, at = _degree(method), self._coordinates(xi)
        orders = (0,) * len(at) if nu is None else integers(nu, "the order of a derivative")
        if nu is not None and (method in ("linear", "nearest") or len(orders) != len(at) or min(orders) < 0):
            raise error(ValueError, f"{_WHO}: nu needs a spline's method, and an order of 0 or more for each axis")
        if self.bounds_error:
            for number, (x, axis) in enumerate(zip(at, self.grid, strict=True)):
                cause = f"{_WHO}: one of the requested xi is out of bounds in dimension {number}"
                at[number] = required(x, (axis[0] <= x) & (x <= axis[-1]), cause, "Pass bounds_error=False.")
        knots, c = (self._spline if method == self.method else self._fitted(degree)) or (self.grid, self.values)
        factors = [_factor(t, degree, x, order) for t, x, order in zip(knots, at, orders, strict=True)]

        # The block of coefficients around each point has an axis for each of the grid's, in front of the points' axes.
        ndim = len(at) + at[0].ndim
        y = c[tuple(first + widened(xp.arange(len(w)), ndim - n) for n, (first, w) in enumerate(factors))]
        for _, weights in factors:
            ndim = at[0].ndim + c.ndim - len(at)
            y = functools.reduce(operator.add, (widened(weight, ndim) * y[j] for j, weight in enumerate(weights)))
        if self.fill_value is not None and not self.bounds_error:
            outside = ((x < axis[0]) | (x > axis[-1]) for x, axis in zip(at, self.grid, strict=True))
            y = xp.where(widened(functools.reduce(operator.or_, outside), y.ndim), self.fill_value, y)
        return xp.where(widened(functools.reduce(operator.or_, map(xp.isnan, at)), y.ndim), xp.nan, y)


def interpn(
    points: Sequence[ArrayLike], values: ArrayLike, xi: Any, method: str = "linear", bounds_error: bool = True,
    fill_value: ArrayLike | None = np.nan,
) -> Array:  # fmt: skip
    """`RegularGridInterpolator`, built and called at `xi` in one step."""
    return RegularGridInterpolator(points, values, method, bounds_error, fill_value)(xi)
