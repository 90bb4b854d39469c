"""Convolutions and correlations. Each mode is a part of the full convolution: a range of positions on each axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback import fft
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.core.types import FLOAT64, is_complex, is_float
from pullback.numpy.arguments import Integers, broadcast_shapes, check_ndim, check_option, to_axes
from pullback.numpy.conversion import in_common, read
from pullback.scipy.sliding import extended, slide

_BOUNDARIES = {"fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap"}
_BOUNDARIES |= {"symm": "symmetric", "symmetric": "symmetric"}
_FFT_COST = 20  # in products of the direct sum, for each of the `n * log2(n)` steps of the transforms


def _operands(who: str, in1: ArrayLike, in2: ArrayLike) -> tuple[Array, Array]:
    x, y = map(Array, in_common([read(in1), read(in2)]))
    if x.ndim != y.ndim:
        cause = f"{who} needs arrays with the same number of axes, not the shapes {x.shape} and {y.shape}"
        raise error(ValueError, cause, "Add axes of length 1, as with kernel[None, :].")
    return x, y


def _part(who: str, mode: str, first: Sequence[int], second: Sequence[int]) -> list[range]:
    check_option("mode", mode, "full", "same", "valid")
    pairs = list(zip(first, second, strict=True))
    if 0 in (*first, *second):
        raise error(ValueError, f"{who} needs arrays that are not empty")
    if mode == "full":
        return [range(n + k - 1) for n, k in pairs]
    if mode == "same":
        return [range((k - 1) // 2, (k - 1) // 2 + n) for n, k in pairs]
    if any(n < k for n, k in pairs) and any(n > k for n, k in pairs):
        cause = f"{who}: neither of the shapes {tuple(first)} and {tuple(second)} fits inside the other"
        raise error(ValueError, cause, 'The mode "valid" needs that. Use "same" or "full".')
    return [range(min(pair) - 1, max(pair)) for pair in pairs]


def _directly(x: Array, kernel: Array, part: Sequence[range], mode: str = "constant", fill: ArrayLike = 0) -> Array:
    starts = [p.start - (k - 1) for p, k in zip(part, kernel.shape, strict=True)]
    widths = [(max(-start, 0), max(p.stop - n, 0)) for start, p, n in zip(starts, part, x.shape, strict=True)]
    reached = tuple(slice(max(start, 0), p.stop - min(start, 0)) for start, p in zip(starts, part, strict=True))
    return slide(extended(x, widths, mode, fill)[reached], xp.flip(kernel))


def _by_fft(x: Array, y: Array, part: Sequence[range], axes: Sequence[int]) -> Array:
    from scipy.fft import next_fast_len

    forward, back = (fft.fftn, fft.ifftn) if is_complex(x.dtype) else (fft.rfftn, fft.irfftn)
    lengths = [next_fast_len(x.shape[axis] + y.shape[axis] - 1, real=True) for axis in axes]
    full = back(forward(x, lengths, axes) * forward(y, lengths, axes), lengths, axes) if axes else x * y
    return full[tuple(slice(p.start, p.stop) for p in part)].copy()


def _convolved(who: str, x: Array, y: Array, mode: str, method: str) -> Array:
    check_option("method", method, "auto", "direct", "fft")
    part = _part(who, mode, x.shape, y.shape)
    if not x.ndim:
        return x * y
    if method == "auto" and is_float(x.dtype):
        size = math.prod(n + k - 1 for n, k in zip(x.shape, y.shape, strict=True))
        products = math.prod(map(len, part)) * min(x.size, y.size)
        method = "fft" if products > _FFT_COST * size * math.log2(size + 1) else "direct"
    if method != "fft":
        return _directly(x, y, part) if x.size >= y.size else _directly(y, x, part)
    if is_float(x.dtype):
        return _by_fft(x, y, part, range(x.ndim)).astype(x.dtype)
    return xp.rint(_by_fft(x.astype(FLOAT64), y.astype(FLOAT64), part, range(x.ndim))).astype(x.dtype)


def _mirrored(kernel: Array) -> Array:
    return xp.flip(xp.conjugate(kernel) if is_complex(kernel.dtype) else kernel)


@combines("in1", "in2")
def convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Array:
    """The convolution over all axes: wherever the arrays overlap, the "same" shape as `in1`, or only the "valid" part.

    The `method` "auto" takes "fft" for long kernels of floats, and otherwise the "direct" sum.

    >>> print(pb.grad(lambda k: pb.scipy.signal.convolve([1.0, 2.0, 4.0], k, "valid").sum())(np.ones(2)))
    [6. 3.]
    """
    return _convolved("convolve", *_operands("convolve", in1, in2), mode, method)


@combines("in1", "in2")
def correlate(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Array:
    """`convolve` with `in2` reversed and conjugated."""
    x, y = _operands("correlate", in1, in2)
    return _convolved("correlate", x, _mirrored(y), mode, method)


@combines("in1", "in2")
def fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Integers | None = None) -> Array:
    """`convolve` by Fourier transforms, over the `axes`. The others broadcast, and integers become floats."""
    x, y = _operands("fftconvolve", in1, in2)
    if not x.size or not y.size:
        return xp.zeros(0)
    chosen = to_axes(axes, x.ndim)
    if axes is not None and not chosen:
        raise error(ValueError, "fftconvolve: `axes` is empty", "Leave it out to convolve over all axes.")
    chosen = tuple(axis for axis in chosen if x.shape[axis] > 1 and y.shape[axis] > 1)
    others = ([1 if axis in chosen else n for axis, n in enumerate(z.shape)] for z in (x, y))
    shape = broadcast_shapes("fftconvolve, on the other axes", *map(tuple, others))
    ranges = _part("fftconvolve", mode, *([z.shape[axis] for axis in chosen] for z in (x, y)))
    # On the other axes "same" keeps the middle of what has broadcast.
    part = [
        range((n - k) // 2, (n + k) // 2) if mode == "same" else range(n) for n, k in zip(shape, x.shape, strict=True)
    ]
    for axis, kept in zip(chosen, ranges, strict=True):
        part[axis] = kept
    if chosen and not is_float(x.dtype):
        x, y = x.astype(FLOAT64), y.astype(FLOAT64)
    return _by_fft(x, y, part, chosen)


def oaconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Integers | None = None) -> Array:
    """`fftconvolve`, which has the same result."""
    return fftconvolve(in1, in2, mode, axes)


@combines("in1", "in2")
def _planar(who: str, in1: ArrayLike, in2: ArrayLike, mode: str, boundary: str, fill: ArrayLike, mirror: bool) -> Array:
    check_option("boundary", boundary, *_BOUNDARIES)
    x, y = _operands(who, in1, in2)
    check_ndim(who, x, 2, 2)
    if xp.size(fill) != 1 or (is_complex(xp.asarray(fill).dtype) and not is_complex(x.dtype)):
        raise error(ValueError, f"{who}: `fillvalue` must be one number that {x.dtype} can hold")
    part, y = _part(who, mode, x.shape, y.shape), _mirrored(y) if mirror else y
    if mode == "same" and mirror:  # SciPy centres an even kernel one further here than in `correlate`
        part = [range(k // 2, k // 2 + n) for n, k in zip(x.shape, y.shape, strict=True)]
    if mode == "valid" and x.size < y.size:
        x, y = y, x
    return _directly(x, y, part, _BOUNDARIES[boundary], fill)


def convolve2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill", fillvalue: ArrayLike = 0
) -> Array:
    """`convolve` for matrices. Beyond its edges `in1` is the `fillvalue`, or repeats ("wrap"), or mirrors ("symm")."""
    return _planar("convolve2d", in1, in2, mode, boundary, fillvalue, mirror=False)


def correlate2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill", fillvalue: ArrayLike = 0
) -> Array:
    """`convolve2d` with `in2` reversed and conjugated, also where it is the larger. There SciPy conjugates `in1`."""
    return _planar("correlate2d", in1, in2, mode, boundary, fillvalue, mirror=True)
