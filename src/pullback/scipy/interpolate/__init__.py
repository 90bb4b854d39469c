"""Splines and tables, as in `scipy.interpolate`, differentiable by the points asked for, the values and the knots.

Building one costs time in proportion to its knots, and a point costs their logarithm. Each is a dataclass, so it passes
through `jit`, `vmap` and loops. Unlike in SciPy, float32 stays float32 if the knots, values and points all have it.
"""

from typing import Any as _Any

from pullback.scipy.interpolate.bsplines import BSpline
from pullback.scipy.interpolate.collocation import make_interp_spline
from pullback.scipy.interpolate.cubics import (
    Akima1DInterpolator,
    CubicHermiteSpline,
    CubicSpline,
    PchipInterpolator,
    pchip_interpolate,
)
from pullback.scipy.interpolate.fitpack import InterpolatedUnivariateSpline, splev
from pullback.scipy.interpolate.grids import RegularGridInterpolator, interpn
from pullback.scipy.interpolate.piecewise import PPoly
from pullback.scipy.interpolate.tables import interp1d

__all__ = [
    "Akima1DInterpolator",
    "BSpline",
    "CubicHermiteSpline",
    "CubicSpline",
    "InterpolatedUnivariateSpline",
    "PPoly",
    "PchipInterpolator",
    "RegularGridInterpolator",
    "interp1d",
    "interpn",
    "make_interp_spline",
    "pchip_interpolate",
    "splev",
]

_SMOOTHING = ("UnivariateSpline", "LSQUnivariateSpline")  # once fitted, they are like the one that interpolates


def _from_scipy(given: object) -> _Any:
    """Our copy of one of SciPy's objects. None for a class that we lack, and so for a user's subclass."""
    cls = type(given)
    name = "InterpolatedUnivariateSpline" if cls.__name__ in _SMOOTHING else cls.__name__
    if not cls.__module__.startswith("scipy.interpolate") or name not in __all__:
        return None
    return globals()[name]._from_scipy(given)
