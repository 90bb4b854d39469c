"""Functions that are known by their samples or coefficients: interpolation, filters, slopes, areas and polynomials."""

from __future__ import annotations

import math
from typing import Any, SupportsIndex

from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.lengths import any_length
from pullback.core.mixing import combines
from pullback.core.types import FLOAT64, INDEX, accumulator
from pullback.numpy.arguments import Integers, check_ndim, check_option, extremes, integer, to_axes, to_axis
from pullback.numpy.conversion import asarray, in_common, read
from pullback.numpy.creation import arange, ones, zeros
from pullback.numpy.elementwise import absolute, ceil, clip, sign
from pullback.numpy.joining import concatenate, diff
from pullback.numpy.logic import isnan, where
from pullback.numpy.promotion import floating, operand, result_type
from pullback.numpy.shapes import at_least, moveaxis, reshape
from pullback.numpy.sorting import argsort, searchsorted
from pullback.numpy.statistics import between
from pullback.primitives import linalg
from pullback.primitives.complex_numbers import conjugated
from pullback.primitives.correlation import convolved, reverse
from pullback.primitives.placement import gpu_of


@combines("x", "xp", "fp", "left", "right", "period")
@any_length
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
    period: ArrayLike | None = None,
) -> Array:
    """The straight lines through the points `(xp, fp)`, at `x`, in float64. `xp` rises, unless there is a `period`.

    Outside them it is `left` or `right`, by default the nearest value. At a point, the slope is that to its right.
    """
    at, knots, values = (asarray(given, FLOAT64) for given in (x, xp, fp))
    if knots.ndim != 1 or read(knots).shape != read(values).shape or not knots.size:
        cause = f"interp got points of shape {knots.shape} and values of shape {values.shape}"
        raise error(ValueError, cause, "Pass two equally long vectors; pb.vmap interpolates several.")
    if period is not None:
        if extremes(read(period)) == 0:
            raise error(ValueError, "interp: the period cannot be 0")
        turn = absolute(period)
        order, around = argsort(knots % turn), arange(-1, knots.size + 1)
        order = order[around % knots.size]
        return interp(at % turn, knots[order] % turn + around // knots.size * turn, values[order])
    return on_lines(at, knots, values, searchsorted(knots, at, "right"), left, right)


def on_lines(at: Array, knots: Array, values: Array, passed: Array, left: Any, right: Any) -> Array:
    """`interp`, given how many knots each point has `passed`."""
    above = clip(clip(passed, 1), None, knots.size - 1)
    below = clip(above - 1, 0)
    width = knots[above] - knots[below]
    inside = between(values[below], values[above], where(width > 0, (at - knots[below]) / width, 1))
    result = where(at < knots[0], values[0] if left is None else left, where(isnan(at), at, inside))
    return where(at > knots[-1], values[-1] if right is None else right, result)


@combines("a", "v")
def _filtered(who: str, a: ArrayLike, v: ArrayLike, mode: str) -> Array:
    check_option("mode", mode, "full", "same", "valid")
    x, y = in_common([at_least(read(a), 1), at_least(read(v), 1)])
    if x.ndim > 1 or y.ndim > 1 or 0 in x.shape + y.shape:
        cause = f"{who} needs two vectors that are not empty, not the shapes {x.shape} and {y.shape}"
        raise error(ValueError, cause, "Use pb.vmap for several, or pb.nn.conv2d for images.")
    short, long = sorted(x.shape + y.shape)
    centre = short // 2 if who == "correlate" and x.shape < y.shape else (short - 1) // 2
    parts = {"full": (0, long + short - 1), "same": (centre, long), "valid": (short - 1, long - short + 1)}
    return Array(convolved(x, reverse(conjugated(y)) if who == "correlate" else y, *parts[mode]))


@any_length
def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Array:
    """The convolution of two vectors: wherever they overlap, the "same" length as the longer, or only "valid" ones."""
    return _filtered("convolve", a, v, mode)


@any_length
def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> Array:
    """`convolve` with `v` reversed and conjugated: the dot products of `v` with the stretches of `a`."""
    return _filtered("correlate", a, v, mode)


@combines("y", "x", "dx")
def trapezoid(y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: SupportsIndex = -1) -> Array:
    """The area under the straight lines through samples that lie at `x`, or `dx` apart."""
    heights = Array(floating(y, or_complex=True)[0])
    before = (slice(None),) * to_axis(axis, heights.ndim)
    if x is None:
        steps = dx
    elif (points := asarray(x)).ndim > 1:
        steps = diff(points, axis=axis)
    else:
        steps = reshape(diff(points), (-1,) + (1,) * (heights.ndim - 1 - len(before)))
    return ((heights[*before, 1:] / 2 + heights[*before, :-1] / 2) * steps).sum(len(before))


def _slope(f: Array, spacing: Any, edge_order: int) -> Array:
    """Along the last axis, that of the parabola through each sample and its neighbours."""
    count, steps = read(f).shape[-1], asarray(spacing, FLOAT64)
    if count <= edge_order or steps.shape not in ((), (count,)):
        cause = f"gradient: an axis of {count} samples does not fit a spacing of shape {steps.shape}"
        raise error(ValueError, cause, f"It needs over {edge_order} samples, and one spacing or a position for each.")
    h = (diff(steps) if steps.ndim else steps * ones(count - 1)).astype(f.dtype)
    chords = diff(f) / h
    bend = diff(chords) / (h[:-1] + h[1:])
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - h[0] * bend[..., :1], last + h[-1] * bend[..., -1:]
    return concatenate([first, chords[..., :-1] + h[:-1] * bend, last], -1)


@combines("f", "varargs")
def gradient(f: ArrayLike, *varargs: ArrayLike, axis: Integers | None = None, edge_order: int = 1) -> Any:
    """Finite differences of samples along each axis, given a spacing or positions for each. `pb.grad` is exact."""
    check_option("edge_order", edge_order, 1, 2)
    x = Array(floating(f, or_complex=True)[0])
    axes = to_axes(axis, x.ndim)
    spacings = (varargs or (1,)) * (len(axes) if len(varargs) <= 1 else 1)
    if len(spacings) != len(axes):
        raise error(TypeError, f"gradient got {len(varargs)} spacings for {len(axes)} axes", "Give one, or one each.")
    wide = x.astype(accumulator(x.dtype))
    slopes = [_slope(moveaxis(wide, n, -1), spacing, edge_order) for n, spacing in zip(axes, spacings, strict=True)]
    results = tuple(moveaxis(slope, -1, n).astype(x.dtype) for n, slope in zip(axes, slopes, strict=True))
    return results[0] if len(results) == 1 else results


@combines("p", "discont", "period")
def unwrap(
    p: ArrayLike, discont: ArrayLike | None = None, axis: SupportsIndex = -1, *, period: ArrayLike = 2 * math.pi
) -> Array:
    """Angles, with whole periods added so that no step along the axis is over half a period, or over `discont`."""
    x = asarray(p)
    x, half = x.astype(result_type(x, period)), operand(period) / 2
    before = (slice(None),) * to_axis(axis, x.ndim)
    steps = diff(x, axis=axis)
    turns = sign(steps) * ceil((absolute(steps) - half) / period)
    turns = where(absolute(steps) < (half if discont is None else discont), 0, turns)
    return concatenate([x[*before, :1], x[*before, 1:] - (turns.cumsum(axis) * period).astype(x.dtype)], axis)


@combines("p", "x")
def polyval(p: ArrayLike, x: ArrayLike) -> Array:
    """The polynomial with the coefficients `p`, highest power first, at `x`."""
    coefficients, at = asarray(p), operand(x)
    check_ndim("polyval", coefficients, 1)
    total = zeros(asarray(at).shape, result_type(coefficients, at), device=gpu_of(read(coefficients), read(at)))
    for position, coefficient in enumerate(coefficients):
        total = (total * at if position else total) + coefficient
    return total


@combines("x")
def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    """The matrix with the first `N` powers of each element of a vector as a row, by default highest first."""
    points = asarray(x)
    check_ndim("vander", points, 1, 1)
    powers = arange(points.size if N is None else integer(N, "N"), dtype=INDEX)
    return points[:, None] ** (powers if increasing else powers[::-1])


@combines("x", "y", "w")
def polyfit(x: ArrayLike, y: ArrayLike, deg: int, *, w: ArrayLike | None = None) -> Array:
    """The coefficients, highest power first, that fit `y` or each of its columns best. `w` scales the residuals."""
    points, values, count = asarray(x), asarray(y), integer(deg, "deg") + 1
    if points.ndim != 1 or values.ndim not in (1, 2) or len(values) != len(points) or not 0 < count <= len(points):
        cause = f"polyfit: cannot fit the degree {deg} to x of shape {points.shape} and y of shape {values.shape}"
        raise error(ValueError, cause, "Pass more points than the degree, and a value or row of y for each.")
    dtype = result_type(points, values, FLOAT64)
    weights = asarray(1 if w is None else w, FLOAT64)[..., None]
    q, r = linalg.qr(read(weights * vander(points.astype(dtype), count)), mode="reduced", **linalg.leniency())
    projected = linalg.product(linalg.adjoint(q), read(weights * reshape(values, (len(points), -1)), dtype))
    (solution,) = linalg.solve_lower(linalg.flipped(r), projected, transposed=True, **linalg.leniency())
    return reshape(Array(solution), (count, *values.shape[1:]), copy=True)
