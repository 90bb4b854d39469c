"""Quantiles, weighted means, covariances and counts."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.lengths import any_length
from pullback.core.mixing import combines
from pullback.core.trace import unstaged
from pullback.core.tracebacks import user_facing
from pullback.core.types import FLOAT64, INDEX, accumulator, is_float, real_dtype
from pullback.numpy import reductions
from pullback.numpy.arguments import (
    Integers,
    check_ndim,
    check_option,
    extremes,
    is_sequence,
    known,
    settled,
    to_axes,
    to_shape,
)
from pullback.numpy.conversion import asarray, read
from pullback.numpy.creation import linspace, ones, zeros
from pullback.numpy.elementwise import ceil, clip, floor, maximum, rint, sqrt
from pullback.numpy.gaps import nanmax, nanmean, nanmin, nanprod, nanstd, nansum, nanvar  # noqa: F401  (as pickled)
from pullback.numpy.joining import concatenate, diff
from pullback.numpy.logic import equal, isnan, where
from pullback.numpy.matrices import diagonal
from pullback.numpy.promotion import floating, promoted, result_type
from pullback.numpy.shapes import atleast_2d, moveaxis, ravel, reshape, squeeze
from pullback.numpy.sorting import searchsorted, sort
from pullback.numpy.updates import scatter_add
from pullback.primitives.elementwise import scale, stop_gradient
from pullback.primitives.placement import beside, gpu_of
from pullback.primitives.shape import kept
from pullback.primitives.sorting import take_last


def between(low: Array, high: Array, t: Array) -> Array:
    """The straight line from `low` at 0 to `high` at 1, exact at both ends."""
    first = t < 0.5
    return where(first, low, high) + Array(scale(*promoted(where(first, t, t - 1), high - low)[0]))


@combines("a", "q")
def _quantile(a: ArrayLike, q: ArrayLike, axis: Integers | None, method: str, keepdims: bool, skip: bool) -> Array:
    check_option("method", method, "linear", "lower", "higher", "midpoint", "nearest")
    x, level = asarray(a), asarray(q, FLOAT64)
    if (given := extremes(read(level))) is not None and not np.all((given >= 0) & (given <= 1)):
        raise error(ValueError, "a quantile must lie between 0 and 1, and a percentile between 0 and 100")
    axes = to_axes(axis, x.ndim)
    shape, length = kept(read(x).shape, axes), math.prod(x.shape[n] for n in axes)
    if method in ("linear", "midpoint"):
        x = Array(floating(x)[0])
        x = x.astype(result_type(x, q))
    dtype, count = x.dtype if length else result_type(x, 0.5), math.prod(shape)
    nothing = zeros((count, 1), device=gpu_of(read(x)))
    lines = sort(reshape(moveaxis(x, axes, range(-len(axes), 0)), (count, length))) if length else nothing / 0
    lines = lines.astype(accumulator(lines.dtype))
    last = maximum(reductions.sum(~isnan(lines), 1, keepdims=True) - 1, 0) if skip else lines.shape[1] - 1
    position = last * ravel(level) + nothing

    def at(index: Array) -> Array:
        return Array(take_last(read(lines), read(clip(where(isnan(index), 0, index), 0, last), INDEX)))

    if method == "linear":
        below = clip(floor(position), 0, maximum(last - 1, 0))
        result = between(at(below), at(below + 1), (position - below).astype(lines.dtype))
    elif method == "midpoint":
        result = at(floor(position)) / 2 + at(ceil(position)) / 2
    else:
        result = at({"lower": floor, "higher": ceil, "nearest": rint}[method](position))
    if is_float(dtype):
        valid = (position >= 0) & (position <= last) & (skip | ~isnan(lines[:, -1:]))
        result = where(valid, result, math.nan)
    result = reshape(result.T, level.shape + shape)
    return (result if keepdims else squeeze(result, [level.ndim + n for n in axes])).astype(dtype)


@any_length
def quantile(
    a: ArrayLike, q: ArrayLike, axis: Integers | None = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """The value below which the fraction `q` of the elements lie. The axes of `q` come first."""
    return _quantile(a, q, axis, method, keepdims, skip=False)


@user_facing
def nanquantile(
    a: ArrayLike, q: ArrayLike, axis: Integers | None = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """`quantile` of the elements that are not NaN."""
    return _quantile(a, q, axis, method, keepdims, skip=True)


def _fraction(percent: ArrayLike) -> Array:
    return Array(*floating(percent)) / 100


@combines("a", "q")
def percentile(
    a: ArrayLike, q: ArrayLike, axis: Integers | None = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """`quantile` with `q` in percent."""
    return quantile(a, _fraction(q), axis, method=method, keepdims=keepdims)


@combines("a", "q")
def nanpercentile(
    a: ArrayLike, q: ArrayLike, axis: Integers | None = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """`percentile` of the elements that are not NaN."""
    return _quantile(a, _fraction(q), axis, method, keepdims, skip=True)


@any_length
def median(a: ArrayLike, axis: Integers | None = None, *, keepdims: bool = False) -> Array:
    """The middle element in order, or the mean of the middle two."""
    return _quantile(a, 0.5, axis, "midpoint", keepdims, skip=False)


@user_facing
def nanmedian(a: ArrayLike, axis: Integers | None = None, *, keepdims: bool = False) -> Array:
    """`median` of the elements that are not NaN."""
    return _quantile(a, 0.5, axis, "midpoint", keepdims, skip=True)


@user_facing
def ptp(a: ArrayLike, axis: Integers | None = None, out: None = None, keepdims: bool = False) -> Array:
    """The largest element less the smallest."""
    return reductions.max(a, axis, out, keepdims) - reductions.min(a, axis, out, keepdims)


@combines("a", "weights")
@any_length
def average(
    a: ArrayLike,
    axis: Integers | None = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """The mean by weights that have the shape of `a` or of its `axis`; if `returned`, also the sum of those."""
    x = Array(floating(a, or_complex=True)[0])
    w, axes = ones(x.shape, x.dtype) if weights is None else asarray(weights), to_axes(axis, x.ndim)
    if read(w).shape != read(x).shape:
        if axis is None or w.shape != tuple(x.shape[n] for n in axes):
            cause = f"average: weights of shape {w.shape} do not fit the shape {x.shape} with axis={axis}"
            raise error(ValueError, cause, "Give them the shape of the array, or of the axes that are averaged over.")
        w = moveaxis(reshape(w, w.shape + (1,) * (x.ndim - w.ndim)), range(w.ndim), axes)
    dtype = result_type(x, w)
    w = w + zeros(x.shape, accumulator(dtype), device=gpu_of(read(x)))
    total = w.sum(axes, keepdims=keepdims)
    mean = ((x * w).sum(axes, keepdims=keepdims) / total).astype(dtype)
    return (mean, total.astype(dtype)) if returned else mean


@combines("m", "y", "fweights", "aweights")
def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: float | None = None,
    fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Array:
    """The covariances of the rows of `m` and `y`, or unless `rowvar` of their columns. By default in float64."""
    parts = [asarray(part) for part in (m, y) if part is not None]
    parts = [asarray(part, dtype or result_type(FLOAT64, *parts)) for part in parts]
    for part in parts:
        check_ndim("cov", part, 0, 2)
    x = concatenate([atleast_2d(part if rowvar else part.T) for part in parts])
    x, count = x.astype(accumulator(x.dtype)), x.shape[1]
    frequency, trust = (asarray(ones(count) if w is None else w, real_dtype(x.dtype)) for w in (fweights, aweights))
    if any(w is not None and read(w).shape != read(x).shape[1:] for w in (fweights, aweights)):
        raise error(ValueError, f"cov needs one weight for each of the {count} observations")
    w = frequency * trust
    centred = x - average(x, 1, w, keepdims=True)
    freedom = w.sum() - ((not bias) if ddof is None else ddof) * (w * trust).sum() / w.sum()
    return squeeze(centred @ (centred * w).conj().T / maximum(freedom, 0)).astype(parts[0].dtype)


def corrcoef(x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, *, dtype: DTypeLike | None = None) -> Array:
    """Pearson's correlation coefficients of the variables, which are laid out as for `cov`."""
    c = atleast_2d(cov(x, y, rowvar, dtype=dtype))
    spread = sqrt(diagonal(c))
    r = c / spread[:, None] / spread
    return squeeze(r - Array(stop_gradient(read(r - clip(r, -1, 1))))).copy()


@combines("x", "weights")
@any_length
def bincount(x: ArrayLike, /, weights: ArrayLike | None = None, minlength: int = 0) -> Array:
    """How often each whole number occurs, or the sum of its weights. Where `x` is traced, `minlength` is the length."""
    bins, (length,) = asarray(x), to_shape(minlength)
    check_ndim("bincount", bins, 1, 1)
    if read(bins).shape[0] and is_float(bins.dtype):
        raise error(TypeError, f"bincount counts integers, not {bins.dtype}", "Use .astype(int), or pb.histogram.")
    bins, w = bins.astype(INDEX), ones(bins.shape, INDEX) if weights is None else asarray(weights, FLOAT64)
    if read(w).shape != bins.shape:
        raise error(ValueError, f"bincount got weights of shape {w.shape} for {bins.size} numbers")
    if not length or known(read(bins)) is not None:
        values = extremes(settled(read(bins), "bincount", "Pass minlength=n, with every number below n."))
        if values.min(initial=0) < 0:
            raise error(ValueError, f"bincount cannot count the negative number {values.min()}")
        length = max(length, int(values.max(initial=-1)) + 1)
    return scatter_add(zeros(length, w.dtype), where(bins < 0, bins - length, bins), w)


def _rises(edges: Array) -> bool:
    with unstaged():
        return bool((edges[:-1] <= edges[1:]).all())


@combines("a", "bins", "range", "weights")
def histogram(
    a: ArrayLike,
    bins: Any = 10,
    range: tuple[Any, Any] | None = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """How many elements fall in each bin, and the edges. `bins` is rising edges, or a count that divides `range`."""
    x = ravel(a)
    if is_sequence(bins):
        edges = asarray(bins)
    else:
        low, high = range or ((x.min(), x.max()) if x.size else (0, 1))
        margin = equal(low, high).astype(result_type(x, 0.5)) / 2
        edges = linspace(low - margin, high + margin, to_shape(bins)[0] + 1)
    count, w = edges.size - 1, ones(x.shape, INDEX) if weights is None else ravel(weights)
    if count < 1 or ((given := known(read(edges))) is not None and not _rises(Array(given))):
        raise error(ValueError, "histogram needs at least one bin, and edges that rise", "Leave out any NaN.")
    place = where(x == edges[-1], count, searchsorted(edges, x, "right"))
    counts = scatter_add(zeros(count + 2, w.dtype), place, w)[1:-1].copy()
    heights = counts / diff(edges).astype(FLOAT64) / counts.sum() if density else counts
    return heights, Array(beside(read(edges), read(x)))
