"""SciPy's older interface to B-splines, in which `ext` says what lies outside the knots."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Self

from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.numpy.arguments import check_option, is_sequence
from pullback.numpy.conditions import required
from pullback.scipy.arguments import refuse_given
from pullback.scipy.interpolate import samples
from pullback.scipy.interpolate.bsplines import BSpline
from pullback.scipy.interpolate.collocation import make_interp_spline

_OUTSIDE = ("extrapolate", "zeros", "raise", "const")  # by the number that `ext` may be instead


def _mode(ext: int | str) -> int:
    check_option("ext", ext, *range(len(_OUTSIDE)), *_OUTSIDE)
    return _OUTSIDE.index(ext) if isinstance(ext, str) else int(ext)


def _evaluate(who: str, spline: BSpline, x: ArrayLike, nu: int, ext: int | str) -> Array:
    if not 0 <= nu <= spline.k:
        raise error(ValueError, f"{who}: the order of the derivative, {nu}, must be from 0 to the degree, {spline.k}")
    at, mode, (low, high) = samples.points_for(who, x, spline.t), _OUTSIDE[_mode(ext)], spline._ends
    outside = (at < low) | (at > high)
    if mode == "raise":
        at = required(at, ~outside, f"{who}: a point is outside the knots", "Choose another `ext`.")
    y = spline(spline._clamped(at) if mode == "const" and not nu else at, nu)  # FITPACK extrapolates derivatives
    return xp.where(outside, 0, y) if mode == "zeros" else y


def splev(x: ArrayLike, tck: Any, der: int = 0, ext: int = 0) -> Any:
    """The spline `(t, c, k)` at `x`, or its derivative of the order `der`. For a list of several `c` it gives a list.

    Outside the knots, `ext` extrapolates (0), gives zero (1), raises (2) or keeps the value at the end (3).
    """
    if hasattr(tck, "tck"):
        check_option("ext", ext, 0)
        return BSpline.construct_fast(tck.t, tck.c, tck.k, axis=tck.axis)(x, der)
    t, c, k = tck
    if is_sequence(c[0]):
        return [splev(x, (t, own, k), der, ext) for own in c]
    return _evaluate("splev", BSpline(t, c, k), x, der, ext)


@dataclass(eq=False, init=False, repr=False)
class InterpolatedUnivariateSpline:
    """The spline of degree `k` through samples, with `ext` as for `splev`. It lacks SciPy's `bbox` and `roots`."""

    _spline: BSpline
    ext: int = field(metadata=samples.STATIC)

    def __init__(
        self, x: ArrayLike, y: ArrayLike, w: ArrayLike | None = None, bbox: Any = (None, None), k: int = 3,
        ext: int | str = 0, check_finite: bool = False,
    ) -> None:  # fmt: skip
        who = "InterpolatedUnivariateSpline"
        refuse_given(who, bbox=any(end is not None for end in bbox))  # weights cannot change a curve that fits exactly
        check_option("k", k, 1, 2, 3, 4, 5)
        if (values := samples.reals(who, "y", y)).ndim != 1:
            raise error(ValueError, f"{who}: `y` has the shape {values.shape}", "Use make_interp_spline for several.")
        self._spline, self.ext = make_interp_spline(x, values, k, check_finite=check_finite), _mode(ext)

    @classmethod
    def _around(cls, spline: BSpline, ext: int) -> Self:
        made = object.__new__(cls)
        made._spline, made.ext = spline, ext
        return made

    @classmethod
    def _from_scipy(cls, given: Any) -> Self:
        return cls._around(BSpline.construct_fast(*given._eval_args), given.ext)

    def __call__(self, x: ArrayLike, nu: int = 0, ext: int | str | None = None) -> Array:
        """The values at `x`, or their derivatives of the order `nu`."""
        return _evaluate("UnivariateSpline", self._spline, x, nu, self.ext if ext is None else ext)

    def derivative(self, n: int = 1) -> Self:
        """The spline that is the derivative of the order `n`."""
        return self._around(self._spline.derivative(n), _mode("zeros") if self.ext == _mode("const") else self.ext)

    def antiderivative(self, n: int = 1) -> Self:
        """The integral from the first knot, taken `n` times."""
        return self._around(self._spline.antiderivative(n), self.ext)

    def integral(self, a: ArrayLike, b: ArrayLike) -> Array:
        """The integral from `a` to `b`, with the spline as zero outside its knots."""
        return self._spline.integrate(a, b, extrapolate=False)

    def get_knots(self) -> Array:
        """The knots, without the repeats at the ends."""
        return self._spline.t[self._spline.k : self._spline._count + 1]

    def get_coeffs(self) -> Array:
        """The coefficients of the B-splines."""
        return self._spline.c[: self._spline._count]
