"""An image between its samples, as a sum of B-splines whose coefficients lie on its grid."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.core.types import FLOAT64, INDEX
from pullback.numpy.arguments import Integers, check_ndim, check_option, integer, to_shape
from pullback.numpy.conditions import required
from pullback.numpy.promotion import floating
from pullback.scipy.ndimage.filters import correlate1d
from pullback.scipy.ndimage.images import PADDING, dtypes, per_axis, rounded
from pullback.scipy.sliding import extended

_MARGIN = 12  # samples that SciPy adds for the modes "nearest" and "grid-constant" before it finds the coefficients
# How the coefficients continue beyond the edges, where that is not as the image does.
_OF_COEFFICIENTS = {"constant": "mirror", "wrap": "mirror", "grid-constant": "mirror", "nearest": "reflect"}


def _splines(t: Any, order: int) -> list[Any]:
    """The `order + 1` B-splines that are not zero at a point, which is `t` past a knot, by de Boor's recurrence."""
    values: list[Any] = [1.0]
    for k in range(1, order + 1):
        rising = [(t + (k - 1 - j)) / k * value for j, value in enumerate(values)]
        falling = [((j + 1) - t) / k * value for j, value in enumerate(values)]
        values = [falling[0], *(up + down for up, down in zip(rising, falling[1:], strict=False)), rising[-1]]
    return values


@functools.cache
def _prefilter(order: int) -> NDArray[np.float64]:
    """The weights that undo a convolution with the spline's samples. They fall geometrically, below rounding."""
    samples = np.trim_zeros(np.array(_splines(0.0 if order % 2 else 0.5, order)))
    weights = np.ones(1)
    for pole in (z for z in np.roots(samples).real if abs(z) < 1):
        reach = int(np.log(np.finfo(FLOAT64).eps / 4) / np.log(-pole)) + 1
        weights = np.convolve(weights, (1 - pole) / (1 + pole) * pole ** np.abs(np.arange(-reach, reach + 1)))
    return weights


def _check(who: str, order: int, mode: str, least: int = 0) -> None:
    check_option("mode", mode, *PADDING)
    if not least <= integer(order, "order") <= 5:
        raise error(ValueError, f"{who}: the order is {order}", f"Orders run from {least} to 5.")


@combines("input")
def spline_filter(input: ArrayLike, order: int = 3, output: DTypeLike = np.float64, mode: str = "mirror") -> Array:
    """The coefficients of the spline through an image. With `prefilter=False`, `map_coordinates` takes these."""
    _check("spline_filter", order, mode, least=2)
    image = xp.asarray(input)
    working, dtype = dtypes("spline_filter", output, image)
    for axis in range(image.ndim):
        image = correlate1d(image, _prefilter(order), axis, working, _OF_COEFFICIENTS.get(mode, mode))
    return image.astype(dtype)


def _folded(x: Array, length: int, mode: str) -> Array:
    """The position on an axis that has the same value as `x`. One inside stays, and keeps its whole derivative."""
    last = length - 1
    if mode in ("nearest", "grid-constant") or not last:
        return xp.where(x < 0, 0, xp.where(x > last, last, x))
    if mode == "grid-wrap":
        return x % length
    if mode == "wrap":  # the first and the last sample lie on each other
        return xp.where(x < 0, last - -x % last, xp.where(x > last, x % last, x))
    period, twice_the_mirror = (2 * last, 2 * last) if mode == "mirror" else (2 * length, 2 * length - 1)
    x = xp.where(x < 0, twice_the_mirror - period - x, x) % period
    return xp.where(2 * x > twice_the_mirror, twice_the_mirror - x, x)


class _Taps(NamedTuple):
    """The coefficients along one axis that some points depend on. The first axis of two counts those of a point."""

    indices: Array
    weights: Array
    defined: Array  # or else the point has the value `cval`


class _Spline:
    def __init__(
        self, who: str, input: ArrayLike, output: Any, order: int, mode: str, cval: ArrayLike, prefilter: bool
    ) -> None:
        _check(who, order, mode)
        image = xp.asarray(input)
        check_ndim(who, image, 1)
        if not image.size:
            raise error(ValueError, f"{who}: an image of shape {image.shape} has no samples")
        working, self.dtype = dtypes(who, output, image)
        self.order, self.mode, self.cval, self.margin = order, mode, cval, 0
        self.coefficients = image.astype(working)
        if prefilter and order > 1:
            if mode in ("nearest", "grid-constant"):
                self._widen(_MARGIN)
            self.coefficients = spline_filter(self.coefficients, order, working, mode)
        if mode == "grid-constant":  # indices further out are then clamped to this border
            self._widen(1)

    def _widen(self, margin: int) -> None:
        widths = [(margin, margin)] * self.coefficients.ndim
        self.coefficients = extended(self.coefficients, widths, PADDING[self.mode], self.cval)
        self.margin += margin

    def taps(self, x: Array, axis: int) -> _Taps:
        order, mode, length = self.order, self.mode, self.coefficients.shape[axis]
        x = x + self.margin
        if mode in ("nearest", "grid-constant"):  # the spline is level this far out
            x = _folded(x + order, length + 2 * order, mode) - order
        elif mode != "constant":
            x = _folded(x, length, mode)
        defined = (x >= 0) & (x <= length - 1) if mode == "constant" else ~xp.isnan(x)
        x = xp.where(defined, x if order % 2 else x + 0.5, 0)
        knot = xp.floor(x)
        if order == 1 and mode in ("constant", "wrap"):  # the last sample has only a slope from the left
            knot = xp.minimum(knot, length - 2)
        indices = knot.astype(INDEX) + (xp.arange(order + 1) - order // 2).reshape(-1, *[1] * x.ndim)
        weights = xp.stack(_splines(x - knot, order)) if order else xp.ones(indices.shape)
        indices = _folded(indices, length, "mirror" if mode in ("constant", "wrap") else mode)
        return _Taps(indices, weights.astype(self.coefficients.real.dtype), defined)

    def finished(self, values: Array, defined: list[Array]) -> Array:
        return rounded(xp.where(functools.reduce(xp.logical_and, defined), values, self.cval), self.dtype)


@combines("input", "coordinates")
def map_coordinates(
    input: ArrayLike,
    coordinates: ArrayLike,
    output: DTypeLike | None = None,
    order: int = 3,
    mode: str = "constant",
    cval: ArrayLike = 0.0,
    prefilter: bool = True,
) -> Array:
    """The spline of an `order` from 0 to 5 through an image, at points that lie on axis `n` at `coordinates[n]`.

    It has derivatives by the image, the coordinates and `cval`. On a sample, order 1 has the slope of one side.

    >>> height = lambda at: pb.scipy.ndimage.map_coordinates([[0.0, 1.0], [4.0, 7.0]], at[:, None], order=1)[0]
    >>> print(pb.grad(height)(np.array([0.5, 0.25])))
    [4.5 2. ]
    """
    spline = _Spline("map_coordinates", input, output, order, mode, cval, prefilter)
    points, rank = Array(floating(coordinates)[0]).astype(FLOAT64), spline.coefficients.ndim
    if points.ndim < 2 or len(points) != rank:
        cause = f"map_coordinates: coordinates of shape {points.shape} do not fit an image of {rank} axes"
        raise error(ValueError, cause, f"Give them the shape ({rank}, number of points), or more axes after those.")
    with np.errstate(invalid="ignore"):
        taps = [spline.taps(x, axis) for axis, x in enumerate(points)]
    values = spline.coefficients[tuple(t.indices[:, *[None] * (rank - 1 - axis)] for axis, t in enumerate(taps))]
    for axis in reversed(range(rank)):
        values = (values * taps[axis].weights).sum(axis)
    return spline.finished(values, [t.defined for t in taps])


@combines("input")
def shift(
    input: ArrayLike,
    shift: ArrayLike,
    output: DTypeLike | None = None,
    order: int = 3,
    mode: str = "constant",
    cval: ArrayLike = 0.0,
    prefilter: bool = True,
) -> Array:
    """The image moved by any distance along each axis, as `map_coordinates` interpolates it."""
    spline = _Spline("shift", input, output, order, mode, cval, prefilter)
    values, defined = spline.coefficients, []
    for axis, distance in enumerate(per_axis("shift", "shift", shift, values.ndim)):
        taps = spline.taps(xp.arange(xp.shape(input)[axis], dtype=FLOAT64) - distance, axis)
        later = (..., *[None] * (values.ndim - 1 - axis))
        values = (xp.take(values, taps.indices, axis) * taps.weights[later]).sum(axis)
        defined.append(taps.defined[later])
    return spline.finished(values, defined)


@combines("input", "matrix", "offset")
def affine_transform(
    input: ArrayLike,
    matrix: ArrayLike,
    offset: ArrayLike = 0.0,
    output_shape: Integers | None = None,
    output: DTypeLike | None = None,
    order: int = 3,
    mode: str = "constant",
    cval: ArrayLike = 0.0,
    prefilter: bool = True,
) -> Array:
    """The image whose element at `p` is that of `map_coordinates` at `matrix @ p + offset`.

    A vector stands for a diagonal matrix. A further column takes the place of `offset`, and may have a homogeneous row.
    """
    linear, rank = xp.asarray(matrix, FLOAT64), xp.ndim(input)
    shape = to_shape(xp.shape(input) if output_shape is None else output_shape)
    if len(shape) != rank or linear.shape not in ((rank,), (rank, rank), (rank, rank + 1), (rank + 1, rank + 1)):
        cause = (
            f"affine_transform: a matrix of shape {linear.shape} and a result of shape {shape} do not fit {rank} axes"
        )
        raise error(ValueError, cause)
    if linear.ndim == 1:
        linear = xp.diag(linear)
    if len(linear) > rank:
        is_affine = (linear[rank] == np.eye(rank + 1)[rank]).all()
        linear = required(linear, is_affine, "affine_transform: the last row must be zeros and then a one")
    if linear.shape[1] > rank:
        linear, offset = linear[:rank, :rank], linear[:rank, rank]
    shifts = xp.asarray(per_axis("affine_transform", "offset", offset, rank), FLOAT64)
    grid = xp.stack(xp.meshgrid(*(xp.arange(n, dtype=FLOAT64) for n in shape), indexing="ij"), -1)
    points = xp.moveaxis(grid @ linear.T + shifts, -1, 0)
    return map_coordinates(input, points, output, order, mode, cval, prefilter)
