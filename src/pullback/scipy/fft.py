"""The transforms of `pb.fft`, under the names that `scipy.fft` gives their arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from pullback import fft as ours
from pullback.core.array import Array
from pullback.fft import fftshift, ifftshift

# fmt: off
__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]
# fmt: on

Transform = Callable[..., Array]


def fftfreq(n: int, d: ArrayLike = 1.0) -> Array:
    """The frequency of each element of `fft`, for `n` samples that lie `d` apart."""
    return ours.fftfreq(n, d)


def rfftfreq(n: int, d: ArrayLike = 1.0) -> Array:
    """The same for `rfft`."""
    return ours.rfftfreq(n, d)


def _named(wrapper: Transform, transform: Transform) -> Transform:
    """It keeps its own signature, in which `overwrite_x` and `workers` change nothing."""
    functools.update_wrapper(wrapper, transform, assigned=("__name__", "__qualname__", "__doc__"))
    del wrapper.__wrapped__  # type: ignore[attr-defined]
    return wrapper


def _along_one(transform: Transform) -> Transform:
    def wrapper(
        x: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, overwrite_x: bool = False,
        workers: int | None = None,
    ) -> Array:  # fmt: skip
        return transform(x, n, axis, norm)

    return _named(wrapper, transform)


def _along_several(transform: Transform, default: tuple[int, int] | None) -> Transform:
    def wrapper(
        x: ArrayLike, s: Any = None, axes: Any = default, norm: str | None = None, overwrite_x: bool = False,
        workers: int | None = None,
    ) -> Array:  # fmt: skip
        return transform(x, s, axes, norm)

    return _named(wrapper, transform)


fft, ifft, rfft, irfft = (_along_one(f) for f in (ours.fft, ours.ifft, ours.rfft, ours.irfft))
hfft, ihfft = _along_one(ours.hfft), _along_one(ours.ihfft)
fft2, ifft2, rfft2, irfft2 = (_along_several(f, (-2, -1)) for f in (ours.fft2, ours.ifft2, ours.rfft2, ours.irfft2))
fftn, ifftn, rfftn, irfftn = (_along_several(f, None) for f in (ours.fftn, ours.ifftn, ours.rfftn, ours.irfftn))
