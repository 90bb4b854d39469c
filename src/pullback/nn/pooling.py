"""Maximum and average pooling, over the last one or two axes of ([batch,] channels, ...)."""

from __future__ import annotations

import functools
import math

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.types import BOOL, Value, accumulator, value_range
from pullback.nn.spatial import check_layout, per_axis, spare_lengths
from pullback.numpy.arguments import Integers, integer
from pullback.numpy.conversion import read, stack_values
from pullback.numpy.promotion import floating
from pullback.primitives.elementwise import add, bitwise_or, cast, divide, less_equal, not_equal, where
from pullback.primitives.shape import full, reduce_sum, reshape_to, slice_axis
from pullback.primitives.windows import placed, reach, sliding, strided_taps, tap_axes, window_max
from pullback.transforms.fusion import fuse, is_worth_fusing

_FUSED_TAPS = 16


@fuse
def _first_largest(best: Value, *taps: Value) -> Value:
    """The first NaN counts as the largest."""
    for tap in taps:
        best = where(bitwise_or(less_equal(tap, best), not_equal(best, best)), best, tap)
    return best


@fuse
def _total(*taps: Value) -> Value:
    return functools.reduce(add, taps)


class _Pool:
    """Where the windows lie on one input."""

    def __init__(
        self,
        who: str,
        x: Value,
        rank: int,
        kernel_size: Integers,
        stride: Integers | None,
        padding: Integers,
        dilation: Integers,
        ceil_mode: bool,
    ) -> None:
        check_layout(who, x, rank)
        self.rank, self.lengths = rank, x.shape[-rank:]
        self.sizes = per_axis(kernel_size, rank, who, "kernel_size")
        self.strides = self.sizes if stride is None else per_axis(stride, rank, who, "stride")
        self.padding = per_axis(padding, rank, who, "padding", least=0)
        self.dilations = per_axis(dilation, rank, who, "dilation")
        if any(2 * p > k for p, k in zip(self.padding, self.sizes, strict=True)):
            raise error(ValueError, f"{who}: padding={padding} is more than half of kernel_size={kernel_size}")
        overhang = [s - 1 if ceil_mode else 0 for s in self.strides]
        both = tuple(2 * p + extra for p, extra in zip(self.padding, overhang, strict=True))
        spare = spare_lengths(who, self.lengths, both, self.sizes, self.dilations)
        # No window starts in the padding after the input.
        axes = zip(spare, self.lengths, self.padding, self.strides, strict=True)
        self.counts = tuple(min(room, n + p - 1) // s + 1 for room, n, p, s in axes)
        self.covered = reach(self.counts, self.sizes, self.strides, self.dilations)

    def _padded(self, x: Value, fill: float = 0) -> Value:
        padded = placed(x, self.padding, self.covered)
        if fill and (any(self.padding) or any(m > n for m, n in zip(self.covered, self.lengths, strict=True))):
            inside = placed(full(self.lengths, True, BOOL), self.padding, self.covered)
            return fuse(where)(inside, padded, x.dtype.type(fill))
        return padded

    def _is_fused(self, x: Value) -> bool:
        """Whether each tap had better be an operand of a fusible."""
        return math.prod(self.sizes) <= _FUSED_TAPS and is_worth_fusing([x])

    def maximum(self, x: Value) -> Array:
        padded, steps = self._padded(x, value_range(x.dtype)[0]), (self.sizes, self.strides, self.dilations)
        if self._is_fused(x):
            return Array(_first_largest(*strided_taps(padded, self.counts, *steps)))
        return Array(window_max(sliding(padded, *steps), rank=self.rank))

    def average(self, x: Value, count_include_pad: bool, divisor: int | None = None) -> Array:
        padded, steps = self._padded(cast(x, accumulator(x.dtype))), (self.sizes, self.strides, self.dilations)
        divisors = self._populations(count_include_pad).astype(padded.dtype) if divisor is None else divisor
        if self._is_fused(x):
            sums = _total(*strided_taps(padded, self.counts, *steps))
        else:
            taps = sliding(padded, *steps)
            sums = reduce_sum(taps, axes=tap_axes(taps, self.rank))
        return Array(cast(divide(sums, divisors), x.dtype))

    def _populations(self, count_include_pad: bool) -> Value:
        """How many elements each window averages; one number along an axis where all agree."""
        factors = []
        for n, p, k, s, count in zip(self.lengths, self.padding, self.sizes, self.strides, self.counts, strict=True):
            starts, margin = np.arange(count) * s - p, p if count_include_pad else 0
            inside = np.minimum(starts + k, n + margin) - np.maximum(starts, -margin)
            factors.append(inside[:1] if (inside == inside[0]).all() else inside)
        return functools.reduce(np.multiply.outer, factors)


def max_pool1d(
    input: ArrayLike,
    kernel_size: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    dilation: Integers = 1,
    ceil_mode: bool = False,
) -> Array:
    """`max_pool2d` along one axis."""
    x = read(input)
    return _Pool("max_pool1d", x, 1, kernel_size, stride, padding, dilation, ceil_mode).maximum(x)


def max_pool2d(
    input: ArrayLike,
    kernel_size: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    dilation: Integers = 1,
    ceil_mode: bool = False,
) -> Array:
    """The largest element of each window. At a tie the first, in row-major order, gets the whole gradient.

    The stride is by default the kernel's size. With `ceil_mode` a last window may hang over the edge.
    """
    x = read(input)
    return _Pool("max_pool2d", x, 2, kernel_size, stride, padding, dilation, ceil_mode).maximum(x)


def avg_pool1d(
    input: ArrayLike,
    kernel_size: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """`avg_pool2d` along one axis."""
    x = floating(input)[0]
    return _Pool("avg_pool1d", x, 1, kernel_size, stride, padding, 1, ceil_mode).average(x, count_include_pad)


def avg_pool2d(
    input: ArrayLike,
    kernel_size: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """The mean of each window, or its sum over `divisor_override`. Padding counts as zeros if `count_include_pad`."""
    x = floating(input)[0]
    divisor = None if divisor_override is None else integer(divisor_override, "avg_pool2d: divisor_override")
    if divisor == 0:
        raise error(ValueError, "avg_pool2d: divisor_override must not be 0")
    pool = _Pool("avg_pool2d", x, 2, kernel_size, stride, padding, 1, ceil_mode)
    return pool.average(x, count_include_pad, divisor)


def _bin_means(x: Value, axis: int, count: int) -> Value:
    n = x.shape[axis]
    if n % count == 0:
        bins = reshape_to(x, (*x.shape[:axis], count, n // count, *x.shape[axis + 1 :]))
        return divide(reduce_sum(bins, axes=(axis + 1,)), n // count)
    bounds = [(i * n // count, -(-(i + 1) * n // count)) for i in range(count)]
    means = [divide(reduce_sum(slice_axis(x, axis, a, b - a), axes=(axis,)), b - a) for a, b in bounds]
    return stack_values(means, axis)


def adaptive_avg_pool2d(input: ArrayLike, output_size: Integers) -> Array:
    """The means of nearly equal windows, as many as give this height and width."""
    x = floating(input)[0]
    check_layout("adaptive_avg_pool2d", x, 2)
    height, width = per_axis(output_size, 2, "adaptive_avg_pool2d", "output_size")
    rows = _bin_means(cast(x, accumulator(x.dtype)), x.ndim - 2, height)
    return Array(cast(_bin_means(rows, x.ndim - 1, width), x.dtype))
