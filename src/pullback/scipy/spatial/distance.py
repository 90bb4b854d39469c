"""Distances between the rows of matrices, in float64."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from pullback import linalg
from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.core.types import FLOAT64
from pullback.numpy.arguments import check_ndim, check_option
from pullback.numpy.conditions import required
from pullback.scipy.arguments import refuse_given

__all__ = ["cdist", "pdist", "squareform"]

_METRICS: dict[str, Callable[[Array], Array]] = {  # of differences, along their last axis
    "euclidean": lambda d: linalg.vector_norm(d, axis=-1),
    "sqeuclidean": lambda d: (d * d).sum(-1),
    "cityblock": lambda d: abs(d).sum(-1),
    "chebyshev": lambda d: abs(d).max(-1),
}


def _metric(who: str, metric: str, others: dict[str, object]) -> Callable[[Array], Array]:
    refuse_given(who, f"The metrics are {', '.join(_METRICS)}.", metric=metric not in _METRICS)
    refuse_given(who, **others)
    return _METRICS[metric]


def _points(who: str, given: ArrayLike) -> Array:
    points = xp.asarray(given, FLOAT64)
    check_ndim(who, points, 2, 2)
    return points


@combines("XA", "XB")
def cdist(XA: ArrayLike, XB: ArrayLike, metric: str = "euclidean", **kwargs: object) -> Array:
    """The matrix of distances from each row of `XA` to each of `XB`. Between equal points the gradient is zero."""
    measure, a, b = _metric("cdist", metric, kwargs), _points("cdist", XA), _points("cdist", XB)
    if a.shape[1] != b.shape[1]:
        raise error(ValueError, f"cdist: the points have {a.shape[1]} and {b.shape[1]} coordinates")
    return measure(a[:, None] - b)


def pdist(X: ArrayLike, metric: str = "euclidean", **kwargs: object) -> Array:
    """The elements of `cdist(X, X)` above the diagonal, row by row."""
    measure, points = _metric("pdist", metric, kwargs), _points("pdist", X)
    rows, columns = np.triu_indices(len(points), 1)
    return measure(points[rows] - points[columns])


def squareform(X: ArrayLike, force: str = "no", checks: bool = True) -> Array:
    """The symmetric matrix for a vector from `pdist`, or the vector for such a matrix."""
    x = xp.asarray(X)
    check_ndim("squareform", x, 1, 2)
    check_option("force", force.lower(), "no", "tomatrix" if x.ndim == 1 else "tovector")
    count = len(x) if x.ndim == 2 else math.isqrt(2 * len(x)) + 1
    above = np.triu_indices(count, 1)
    if x.shape not in ((count, count), above[0].shape):
        raise error(ValueError, f"squareform: the shape {x.shape} is not that of the distances between some points")
    if x.ndim == 2:
        is_valid = (x == x.T).all() & (xp.diagonal(x) == 0).all()
        return (
            required(x, is_valid, "squareform: the matrix must be symmetric, with a zero diagonal") if checks else x
        )[above]
    positions = np.zeros((count, count), int)
    positions[above] = np.arange(1, len(x) + 1)
    return xp.concatenate([xp.zeros(1, x.dtype), x])[positions + positions.T]
