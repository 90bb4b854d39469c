"""`interpolate`. It resizes one axis at a time: each new element is a weighted sum of a few old ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.core.types import Shape
from pullback.nn.losses import widen
from pullback.nn.spatial import per_axis
from pullback.numpy.arguments import Integers, check_ndim, check_option, is_sequence, untraced
from pullback.primitives.elementwise import scale

_NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}  # where in a new cell it looks for the old one
_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_CUBIC = -0.75  # the slope at distance 1 of Keys's cubic kernel (1981), as PyTorch and OpenCV choose it
_LONG = 2**20  # on a longer axis, float32 cannot tell places within a cell apart, and at last not even cells

Taps = tuple[NDArray[Any], NDArray[Any]]  # positions and weights, each of (taps, new length)


def _nearest(x: Array, axis: int, new: int, step: float, offset: float) -> Array:
    old = x.shape[axis]
    # In float32, as PyTorch does: the rounding decides a position that falls on the border of two cells.
    real: Any = np.float32 if max(old, new) <= _LONG else np.float64
    places = (np.arange(new, dtype=real) + real(offset)) * real(step)
    positions = np.minimum(places.astype(np.int64), old - 1)
    if new % old == 0 and np.array_equal(positions, np.arange(new) // (new // old)):
        return xp.repeat(x, new // old, axis)  # whose derivative is a sum, where that of `take` is a scatter
    return xp.take(x, positions, axis)


def _area_taps(old: int, new: int) -> Taps:
    starts, stops = np.arange(new) * old // new, -(-np.arange(1, new + 1) * old // new)
    positions = starts + np.arange((stops - starts).max())[:, None]
    return positions, (positions < stops) / (stops - starts)


def _linear_taps(places: NDArray[Any]) -> Taps:
    positions = np.floor(places) + np.array([[0], [1]])
    return positions, 1 - abs(positions - places)


def _cubic_taps(places: NDArray[Any]) -> Taps:
    positions = np.floor(places) + np.array([[-1], [0], [1], [2]])
    d = abs(positions - places)
    return positions, np.where(d <= 1, (d - 1) * ((_CUBIC + 2) * d**2 - d - 1), _CUBIC * (d - 1) * (d - 2) ** 2)


def _blended(x: Array, axis: int, new: int, step: float, mode: str, align_corners: bool) -> Array:
    old = x.shape[axis]
    if new == old and (mode != "bicubic" or step == 1):
        return x
    places = np.linspace(0, old - 1, new) if align_corners else (np.arange(new) + 0.5) * step - 0.5
    if mode == "area":
        positions, weights = _area_taps(old, new)
    else:
        positions, weights = (_cubic_taps if mode == "bicubic" else _linear_taps)(places)
    taps = xp.take(x, np.clip(positions, 0, old - 1).astype(np.int64), axis)
    factors = weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1)).astype(x.dtype)
    return Array(scale(factors, taps._read())).sum(axis)  # a weight of 0 silences an infinite neighbour


def _factors(scale_factor: Any, lengths: Shape) -> list[float]:
    given = scale_factor if is_sequence(scale_factor) else [scale_factor] * len(lengths)
    factors = [float(untraced(factor, "interpolate: scale_factor")) for factor in given]
    if len(factors) != len(lengths) or not all(1 <= n * f < math.inf for n, f in zip(lengths, factors, strict=True)):
        cause = f"interpolate: scale_factor={scale_factor} does not fit spatial axes of {lengths}"
        raise error(ValueError, cause, "Give one number, or one for each axis, that leaves at least one element.")
    return factors


@combines("input")
def interpolate(
    input: ArrayLike,
    size: Integers | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Array:
    """Resizes the one to three spatial axes of (batch, channels, ...), to `size` or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic" or "trilinear". The last four line
    up the outer edges of the old and new grids or, with `align_corners`, the centres of their corner elements.
    With `recompute_scale_factor`, the factor only chooses the size.
    """
    x = xp.asarray(input)
    check_ndim("interpolate", x, 3, 5)
    check_option("mode", mode, *_NEAREST, "area", *_RANKS)
    lengths = x.shape[2:]
    if _RANKS.get(mode, len(lengths)) != len(lengths) or 0 in lengths:
        remedy = f"Give (batch, channels) and then {_RANKS.get(mode, 'up to 3')} spatial axes, none of them empty."
        raise error(ValueError, f"interpolate: mode={mode!r} does not fit an input of shape {x.shape}", remedy)
    if align_corners is not None and mode not in _RANKS:
        raise error(ValueError, f"interpolate: mode={mode!r} has no align_corners", "Leave it out.")
    if (size is None) == (scale_factor is None):
        raise error(ValueError, "interpolate: give either size or scale_factor")
    if size is None:
        factors = _factors(scale_factor, lengths)
        sizes = tuple(int(n * factor) for n, factor in zip(lengths, factors, strict=True))
    else:
        sizes = per_axis(size, len(lengths), "interpolate", "size")
    by_factor = size is None and not recompute_scale_factor
    steps = [1 / f for f in factors] if by_factor else [old / new for old, new in zip(lengths, sizes, strict=True)]

    x, dtype = (x, x.dtype) if mode in _NEAREST else widen(x)
    for axis, new, step in reversed(list(zip(range(2, x.ndim), sizes, steps, strict=True))):
        if mode in _NEAREST:
            x = _nearest(x, axis, new, step, _NEAREST[mode])
        else:
            x = _blended(x, axis, new, step, mode, bool(align_corners))
    return x.astype(dtype)
