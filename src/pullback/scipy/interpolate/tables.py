"""`interp1d`: a table of samples in any order, with a rule for between them and one for outside."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.numpy.conditions import required
from pullback.numpy.statistics import between
from pullback.scipy.interpolate import samples
from pullback.scipy.interpolate.bsplines import BSpline
from pullback.scipy.interpolate.collocation import make_interp_spline
from pullback.scipy.interpolate.samples import STATIC, widened

_DEGREES = {"zero": 0, "slinear": 1, "quadratic": 2, "cubic": 3}
_LOOKUPS = ("linear", "nearest", "nearest-up", "previous", "next")


def _filler(given: ArrayLike, like: Array) -> Array:
    value = samples.beside(given, like)
    lengths = zip(value.shape[::-1], like.shape[::-1] or (1,), strict=False)
    if value.ndim > max(like.ndim, 1) or any(own not in (1, wanted) for own, wanted in lengths):
        cause = f"interp1d: fill_value must be able to broadcast up to shape {like.shape}, but has {value.shape}"
        raise error(ValueError, cause, "Give a tuple for different values below and above.")
    return value if like.ndim else xp.reshape(value, ())


@dataclass(eq=False, init=False, repr=False)
class interp1d:
    """Interpolates the values `y` at the positions `x`, which need not be sorted.

    `kind` is "linear", "nearest", "nearest-up", "previous" or "next"; or a spline's degree, as a number or as "zero",
    "slinear", "quadratic" or "cubic". A point outside raises, in compiled code too, unless `bounds_error` is false.
    Then it gets `fill_value`, which may be a tuple for below and above, or "extrapolate".

    >>> table = pb.scipy.interpolate.interp1d([2, 0, 1], [4.0, 0.0, 1.0])
    >>> print(table(1.5), pb.grad(lambda x: table(x))(1.5))
    2.5 3.0
    """

    x: Array
    _y: Array  # with the axis of the samples first
    _spline: BSpline | None
    _fill: tuple[Array, ...] | None  # one for both sides, or below and above; None to extrapolate
    _kind: str
    axis: int = field(metadata=STATIC)
    bounds_error: bool = field(metadata=STATIC)

    def __init__(
        self, x: ArrayLike, y: ArrayLike, kind: str | int = "linear", axis: int = -1, copy: bool = True,
        bounds_error: bool | None = None, fill_value: Any = np.nan, assume_sorted: bool = False,
    ) -> None:  # fmt: skip
        degree = _DEGREES.get(kind) if isinstance(kind, str) else kind
        if degree is None and kind not in _LOOKUPS:
            remedy = f"Use a degree, or one of {', '.join([*_LOOKUPS, *_DEGREES])}."
            raise error(NotImplementedError, f"interp1d: kind={kind!r} is unsupported", remedy)
        self.x, self._y, self.axis = samples.samples("interp1d", x, y, axis, least=(degree or 0) + 1)
        if not assume_sorted:
            order = xp.argsort(self.x)
            self.x, self._y = self.x[order], self._y[order]
        self._kind = str(kind) if degree is None else "spline"
        self._spline = None if degree is None else make_interp_spline(self.x, self._y, degree, check_finite=False)
        self._set_outside(bounds_error, fill_value)

    def _set_outside(self, bounds_error: bool | None, fill_value: Any) -> None:
        if isinstance(fill_value, str) and fill_value == "extrapolate":
            if bounds_error:
                raise error(ValueError, "interp1d: cannot extrapolate and raise at once", "Leave out bounds_error.")
            self._fill, self.bounds_error = None, False
        else:
            given = fill_value if isinstance(fill_value, tuple) and len(fill_value) == 2 else [fill_value]
            self._fill = tuple(_filler(value, self._y[0]) for value in given)
            self.bounds_error = bounds_error is None or bool(bounds_error)

    @classmethod
    def _from_scipy(cls, given: Any) -> Self:
        kind = "previous" if given._kind == "spline" else given._kind  # a spline is copied, not fitted again
        made = cls(given.x, given.y, kind, given.axis, True, given.bounds_error, given.fill_value, assume_sorted=True)
        if given._kind == "spline":
            theirs = given._spline
            c = np.reshape(theirs.c, (len(theirs.c), *made._y.shape[1:]))
            if given._call.__name__ == "_call_nan_spline":  # a sample is NaN, and SciPy has fitted stand-ins
                c = c * np.nan
            made._kind, made._spline = "spline", BSpline.construct_fast(theirs.t, c, theirs.k)
        return made

    @property
    def fill_value(self) -> Any:
        """What a point outside gets, or "extrapolate". It may be assigned, like the argument."""
        return "extrapolate" if self._fill is None else self._fill[0] if len(self._fill) == 1 else self._fill

    @fill_value.setter
    def fill_value(self, given: Any) -> None:
        self._set_outside(self.bounds_error, given)

    @property
    def y(self) -> Array:
        """The values, in the order of the sorted `x`."""
        return xp.moveaxis(self._y, 0, self.axis)

    def _between(self, at: Array) -> Array:
        x, y, last = self.x, self._y, len(self.x) - 1
        ndim = at.ndim + y.ndim - 1
        if self._spline is not None:
            return self._spline(at)
        if self._kind == "previous":
            found = xp.searchsorted(x, at, "right") - 1
            return xp.where(widened(found < 0, ndim), xp.nan, y[xp.maximum(found, 0)])
        if self._kind == "next":
            found = xp.searchsorted(x, at)
            return xp.where(widened(found > last, ndim), xp.nan, y[xp.minimum(found, last)])
        if not last:
            return y[xp.zeros(at.shape, xp.int64)]
        if self._kind != "linear":
            return y[xp.searchsorted(x[:-1] / 2 + x[1:] / 2, at, "left" if self._kind == "nearest" else "right")]
        piece = samples.interval(x, at)
        left, right = x[piece], x[piece + 1]
        share = xp.where((left == right) & (at == right), 1, (at - left) / (right - left))
        return between(y[piece], y[piece + 1], widened(share, ndim))

    def __call__(self, x: ArrayLike) -> Array:
        """The values at `x`. At a sample, the slope is that to its right."""
        at = samples.points_for("interp1d", x, self.x)
        below, above = at < self.x[0], at > self.x[-1]
        if self.bounds_error:
            remedy = 'Pass bounds_error=False with a fill_value, or fill_value="extrapolate".'
            for side, beyond in (("below", below), ("above", above)):
                at = required(at, ~beyond, f"interp1d: a point is {side} the interpolation range", remedy)
        y = self._between(at)
        y = xp.where(widened(xp.isnan(at), y.ndim), xp.nan, y)
        if self._fill is not None and not self.bounds_error:
            y = xp.where(widened(below, y.ndim), self._fill[0], xp.where(widened(above, y.ndim), self._fill[-1], y))
        return samples.placed(y, at, self.axis)
