"""What all the interpolators do with their arguments: convert and check them, and lay out the result."""

from __future__ import annotations

from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.types import FLOAT32, FLOAT64, is_complex, is_float
from pullback.numpy.arguments import integer, to_axis
from pullback.numpy.conditions import required

Extrapolation: TypeAlias = bool | str  # or "periodic"

STATIC = {"static": True}


def floats(given: ArrayLike) -> Array:
    """A new handle, so that a later write to what was given changes no spline. Integers become float64."""
    x = xp.asarray(given)
    return x.astype(xp.result_type(x.dtype, FLOAT32) if is_float(x.dtype) else FLOAT64)


def reals(who: str, name: str, given: ArrayLike) -> Array:
    if is_complex((x := floats(given)).dtype):
        raise error(ValueError, f"{who}: `{name}` must contain real values", "Treat the two parts separately.")
    return x


def as_precise(knots: Array, values: Array) -> Array:
    """Knots of float32 under values of float64 would round their widths, and each point that is a Python number."""
    return knots.astype(xp.result_type(knots.dtype, xp.finfo(values.dtype).dtype))


def beside(given: Any, other: Array) -> Array:
    """In the dtype that it shares with `other`. A Python number takes that of `other`."""
    weak = type(given) in (int, float) or (isinstance(given, Array) and given._weak)
    x = floats(given)
    return x.astype(xp.result_type(given if weak else x, other.dtype))


def points_for(who: str, given: ArrayLike, knots: Array) -> Array:
    return reals(who, "x", beside(given, knots))


def finite(who: str, name: str, x: Array) -> Array:
    return required(x, xp.isfinite(x), f"{who}: `{name}` must contain only finite values", "Drop those samples.")


def samples(who: str, x: ArrayLike, y: ArrayLike, axis: int, least: int) -> tuple[Array, Array, int]:
    """The positions, the values with that axis first, and the axis counted from 0."""
    knots, values = reals(who, "x", x), floats(y)
    if knots.ndim != 1 or len(knots) < least:
        cause = f"{who}: `x` must be 1-dimensional with at least {least} elements, but has the shape {knots.shape}"
        raise error(ValueError, cause)
    axis = to_axis(axis, values.ndim)
    if values.shape[axis] != len(knots):
        cause = f"{who}: `x` has {len(knots)} elements, but `y` has {values.shape[axis]} along the axis {axis}"
        raise error(ValueError, cause, "Give one value for each position, or another `axis`.")
    return as_precise(knots, values), xp.moveaxis(values, axis, 0).astype(xp.result_type(knots, values)), axis


def rising(who: str, x: Array) -> Array:
    cause = f"{who}: `x` must be a strictly increasing sequence"
    return required(x, x[:-1] < x[1:], cause, "Sort the samples, and merge those at one position.")


def extrapolation(given: Any, default: Extrapolation = True) -> Extrapolation:
    return default if given is None else given if isinstance(given, str) and given == "periodic" else bool(given)


def derivative_order(who: str, nu: Any) -> int:
    if (order := integer(nu, "the order of a derivative")) < 0:
        raise error(ValueError, f"{who}: the order of a derivative cannot be {order}", "Use .antiderivative().")
    return order


def interval(knots: Array, x: Array, margin: int = 0) -> Array:
    """The last knot at or before each point, but neither the last of all nor within `margin` of either end."""
    return xp.clip(xp.searchsorted(knots, x, "right") - 1, margin, len(knots) - 2 - margin)


def wrapped(x: Array, start: Array, end: Array) -> Array:
    return start + (x - start) % (end - start)


def widened(x: Array, ndim: int) -> Array:
    """With further axes of length 1 at the end, to meet the axes of the values."""
    return xp.reshape(x, x.shape + (1,) * (ndim - x.ndim))


def placed(y: Array, points: Array, axis: int) -> Array:
    """Moves the axes of the points, which are the first, to where the user's values had that of the knots."""
    return xp.moveaxis(y, tuple(range(points.ndim)), tuple(range(axis, axis + points.ndim))) if axis else y


def periodic_area(antiderivative: Any, a: Array, b: Array, start: Array, end: Array) -> Array:
    """The integral of a function that repeats, from its antiderivative between `start` and `end`."""
    turns = (b - start) // (end - start) - (a - start) // (end - start)
    low, high, first, last = (antiderivative(x) for x in (wrapped(a, start, end), wrapped(b, start, end), start, end))
    area: Array = turns * (last - first) + (high - low)
    return area
