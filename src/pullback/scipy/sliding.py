"""The sliding sum of products that is behind the convolutions of `signal` and the filters of `ndimage`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.primitives.correlation import correlate
from pullback.primitives.windows import Convolution, convolution, placed

_MAX_PATCHES = 2**23  # eager code copies the window of each result: this many elements at a time


def extended(x: Array, widths: Sequence[tuple[int, int]], mode: str, fill: ArrayLike = 0) -> Array:
    """`pb.pad`, with a `fill` that only the mode "constant" uses."""
    is_zero = isinstance(fill, int | float) and fill == 0
    return xp.pad(x, widths, mode, constant_values=fill if mode == "constant" and not is_zero else None)


def _along_lines(x: Array, taps: Array, axis: int) -> Array:
    """Lays the lines end to end, and drops the results that straddle two of them."""
    lines = xp.moveaxis(x, axis, -1)
    sums = Array(placed(correlate(lines.ravel()._read(), taps._read()), [0], [x.size]))
    return xp.moveaxis(sums.reshape(lines.shape)[..., : x.shape[axis] - taps.size + 1], -1, axis).copy()


def slide(x: Array, kernel: Array) -> Array:
    """The sum of `kernel * window` for each window that fits in `x`. They have one dtype and as many axes."""
    shape = tuple(n - k + 1 for n, k in zip(x.shape, kernel.shape, strict=True))
    long_axes = [axis for axis, k in enumerate(kernel.shape) if k > 1]
    if not long_axes:
        return x * kernel
    axis = long_axes[0]
    if len(long_axes) == 1:
        return _along_lines(x, kernel.ravel(), axis)
    if math.prod(shape) * kernel.size > _MAX_PATCHES:
        before, half = (slice(None),) * axis, kernel.shape[axis] // 2
        first = slide(x[*before, : shape[axis] + half - 1], kernel[*before, :half])
        return first + slide(x[*before, half:], kernel[*before, half:])
    spec = Convolution("output", shape, (0,) * x.ndim, (1,) * x.ndim, (1,) * x.ndim)
    sums = convolution(x[None, None, None]._read(), kernel[None, None, None]._read(), **spec._asdict())
    return Array(sums).reshape(shape).copy()
