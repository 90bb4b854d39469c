"""Linear filters, which slide weights over an image that a `mode` continues beyond its edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.core.types import FLOAT32, FLOAT64, is_complex
from pullback.functional.control import cond
from pullback.numpy.arguments import Integers, check_option, extremes, integer, settled, to_axes
from pullback.numpy.conditions import required
from pullback.numpy.conversion import read
from pullback.scipy.ndimage.images import PADDING, dtypes, per_axis, truncated
from pullback.scipy.sliding import extended, slide

Output: TypeAlias = DTypeLike | None
Modes: TypeAlias = str | Sequence[str]

_NO_WIDTH = 1e-15  # `gaussian_filter` leaves an axis alone up to this sigma


def _slide_past_gaps(image: Array, kernel: Array) -> Array:
    """`slide`, but a NaN under a weight of zero is left out, as it is in SciPy's filters of several axes."""
    if extremes((kernel != 0).all()._read()):
        return slide(image, kernel)
    gaps = xp.isnan(image)
    sums = slide(xp.where(gaps, 0, image), kernel)

    def reached() -> Array:
        return slide(gaps.astype(FLOAT32), (kernel != 0).astype(FLOAT32)) > 0

    return xp.where(cond(gaps.any(), reached, lambda: xp.zeros(sums.shape, bool)), sums * xp.nan, sums)


@combines("input", "weights")
def _filtered(
    who: str,
    input: ArrayLike,
    weights: ArrayLike,
    axes: Integers | None,
    output: Output,
    mode: str,
    cval: ArrayLike,
    origin: Integers = 0,
    mirror: bool = False,
    sliding: Callable[[Array, Array], Array] = slide,
) -> Array:
    """The correlation with weights that have an axis for each of the `axes`, or with `mirror` the convolution."""
    check_option("mode", mode, *PADDING)
    image, kernel = xp.asarray(input), xp.asarray(weights)
    chosen, (working, dtype) = to_axes(axes, image.ndim), dtypes(who, output, image, kernel)
    if kernel.ndim != len(chosen) or not kernel.size:
        cause = f"{who}: weights of shape {kernel.shape} cannot filter {len(chosen)} axes"
        raise error(ValueError, cause, "Give them as many axes as are filtered, and at least one element.")
    kernel = xp.flip(kernel) if mirror else xp.conjugate(kernel) if is_complex(kernel.dtype) else kernel
    widths, shape = [(0, 0)] * image.ndim, [1] * image.ndim
    origins = per_axis(who, "origin", origin, len(chosen))
    # As in SciPy, the weights' axes are in the image's order, however `axes` lists them. So are origins for all axes.
    chosen = tuple(sorted(chosen)) if len(chosen) == image.ndim else chosen
    for (axis, offset), size in zip(sorted(zip(chosen, origins, strict=True)), kernel.shape, strict=True):
        before = size // 2 + integer(offset, "origin")
        if not 0 <= before < size:
            remedy = f"It runs from {-(size // 2)} to {(size - 1) // 2}."
            raise error(ValueError, f"{who}: the origin {offset} is outside {size} weights", remedy)
        widths[axis], shape[axis] = (size - 1 - before, before) if mirror else (before, size - 1 - before), size
    if not image.size:
        return image.astype(dtype)
    wider = extended(image.astype(working), widths, PADDING[mode], cval) if image.ndim else image.astype(working)
    return truncated(sliding(wider, kernel.astype(working).reshape(shape)), dtype)


def correlate(
    input: ArrayLike,
    weights: ArrayLike,
    output: Output = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
) -> Array:
    """For each element, the sum of its neighbours times the conjugated `weights`, whose middle lies on it."""
    return _filtered("correlate", input, weights, axes, output, mode, cval, origin, sliding=_slide_past_gaps)


def convolve(
    input: ArrayLike,
    weights: ArrayLike,
    output: Output = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
) -> Array:
    """`correlate` with the `weights` reversed and conjugated."""
    return _filtered(
        "convolve", input, weights, axes, output, mode, cval, origin, mirror=True, sliding=_slide_past_gaps
    )


def correlate1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: SupportsIndex = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: int = 0,
) -> Array:
    """`correlate` along one axis."""
    return _filtered("correlate1d", input, weights, axis, output, mode, cval, origin)


def convolve1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: SupportsIndex = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: int = 0,
) -> Array:
    """`convolve` along one axis."""
    return _filtered("convolve1d", input, weights, axis, output, mode, cval, origin, mirror=True)


def _each_axis(who: str, image: Array, axes: Integers | None, **settings: Any) -> list[tuple[Any, ...]]:
    """Each axis, followed by its settings."""
    chosen = to_axes(axes, image.ndim)
    return list(zip(chosen, *(per_axis(who, name, x, len(chosen)) for name, x in settings.items()), strict=True))


def _gaussian(who: str, sigma: ArrayLike, order: int, truncate: float, radius: int | None) -> Array:
    """The weights to convolve with: a derivative of the bell whose samples sum to 1. With no width, they do nothing."""
    if xp.ndim(sigma):
        raise error(ValueError, f"{who}: a sigma has the shape {xp.shape(sigma)}", "Give one number for an axis.")
    if radius is None:
        remedy = "Give `radius` too, as about 4 times the largest sigma."
        width, reach = (float(settled(read(x), f"{who}: the kernel", remedy)) for x in (sigma, truncate))
        radius = int(reach * max(width, 0) + 0.5)
    if integer(radius, "radius") < 0 or integer(order, "order") < 0:
        raise error(ValueError, f"{who}: the radius is {radius} and the order {order}", "Neither can be negative.")
    x, sigma = xp.arange(-radius, radius + 1.0), xp.asarray(sigma, FLOAT64)
    bell = xp.exp(-0.5 * (x / sigma) ** 2)
    previous, weights = xp.zeros(()), bell / bell.sum()
    for n in range(order):  # the recurrence of Hermite's polynomials
        previous, weights = weights, -(x * weights + n * previous) / sigma**2
    return xp.where(sigma <= _NO_WIDTH, x == 0, weights)


@combines("input")
def gaussian_filter1d(
    input: ArrayLike,
    sigma: ArrayLike,
    axis: SupportsIndex = -1,
    order: int = 0,
    output: Output = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    """`gaussian_filter` along one axis, for a positive `sigma`."""
    with np.errstate(all="ignore"):
        weights = _gaussian("gaussian_filter1d", sigma, order, truncate, radius)
    weights = required(weights, xp.greater(sigma, 0), "gaussian_filter1d: sigma is not positive")
    return _filtered("gaussian_filter1d", input, weights, axis, output, mode, cval, mirror=True)


@combines("input")
def gaussian_filter(
    input: ArrayLike,
    sigma: ArrayLike,
    order: Integers = 0,
    output: Output = None,
    mode: Modes = "reflect",
    cval: ArrayLike = 0.0,
    truncate: float = 4.0,
    *,
    radius: Integers | None = None,
    axes: Integers | None = None,
) -> Array:
    """The convolution with a Gaussian, or with its derivative of some `order`, cut off at `truncate` times `sigma`.

    It has a derivative by `sigma` too, which holds the radius fixed. Under `jit` or `vmap`, a traced `sigma` needs a
    `radius`.

    >>> peak = lambda sigma: pb.scipy.ndimage.gaussian_filter(np.eye(1, 41, 20)[0], sigma, radius=20)[20]
    >>> print(pb.jit(pb.grad(peak))(2.0).round(4))
    -0.0997
    """
    who, image = "gaussian_filter", xp.asarray(input)
    dtype = dtypes(who, output, image)[1]
    for axis, width, n, edge, reach in _each_axis(who, image, axes, sigma=sigma, order=order, mode=mode, radius=radius):
        with np.errstate(all="ignore"):
            weights = _gaussian(who, width, n, truncate, reach)
        blurred, is_skipped = _filtered(who, image, weights, axis, dtype, edge, cval, mirror=True), width <= _NO_WIDTH
        image = blurred if is_skipped is False else xp.where(is_skipped, image, blurred)  # a NaN must not spread
    return image.astype(dtype)


@combines("input")
def uniform_filter1d(
    input: ArrayLike,
    size: int,
    axis: SupportsIndex = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: int = 0,
) -> Array:
    """The mean of `size` neighbours along one axis."""
    who, image = "uniform_filter1d", xp.asarray(input)
    if integer(size, "size") < 1:
        raise error(ValueError, f"{who}: the size is {size}", "Give at least 1.")
    working, dtype = dtypes(who, output, image)
    sums = _filtered(who, image, np.ones(size), axis, working, mode, cval, origin)
    return truncated(sums / size, dtype)


def uniform_filter(
    input: ArrayLike,
    size: Integers = 3,
    output: Output = None,
    mode: Modes = "reflect",
    cval: ArrayLike = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
) -> Array:
    """The mean of a box of neighbours."""
    who, image = "uniform_filter", xp.asarray(input)
    dtype = dtypes(who, output, image)[1]
    for axis, length, edge, offset in _each_axis(who, image, axes, size=size, mode=mode, origin=origin):
        if length > 1:
            image = uniform_filter1d(image, length, axis, dtype, edge, cval, offset)
    return image.astype(dtype)


@combines("input")
def laplace(
    input: ArrayLike,
    output: Output = None,
    mode: Modes = "reflect",
    cval: ArrayLike = 0.0,
    *,
    axes: Integers | None = None,
) -> Array:
    """The sum of the second differences along the axes."""
    who, image = "laplace", xp.asarray(input)
    working, dtype = dtypes(who, output, image)
    lines = _each_axis(who, image, axes, mode=mode)
    terms = [_filtered(who, image, [1, -2, 1], axis, working, edge, cval) for axis, edge in lines]
    total = sum(terms[1:], terms[0]) if terms else image
    return truncated(total, dtype)
